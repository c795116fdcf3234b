"""Test videos, encoded with PyAV."""

from fractions import Fraction

import av
import numpy as np


def write_video(
    path,
    frames,
    codec="libx264",
    pixel_format="yuv420p",
    timestamps_ms=None,
    configure_stream=None,
    **options,
):
    """Encode the RGBA `frames` to `path`, and return `path`.

    `timestamps_ms` are the presentation times (default: 25 fps). `configure_stream` is called
    with the stream before encoding. `options` go to the container.
    """
    timestamps_ms = timestamps_ms or [40 * index for index in range(len(frames))]
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 25, {"crf": "4"} if codec.startswith("lib") else {})
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        stream.cctx.pix_fmt, stream.cctx.time_base = pixel_format, Fraction(1, 1000)
        if configure_stream:
            configure_stream(stream)
        for pixels, timestamp_ms in zip(frames, timestamps_ms, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgba").reformat(
                format=pixel_format,
                dst_colorspace={1: "ITU709"}.get(stream.cctx.colorspace, "ITU601"),
                dst_color_range=stream.cctx.color_range or 1,
            )
            frame.pts, frame.time_base, frame.duration = timestamp_ms, Fraction(1, 1000), 40
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def make_quadrants(shape=(48, 64)):
    """Return four flat quadrants, which reveal a wrong rotation, flip or colour matrix."""
    colors = [[(200, 30, 40), (30, 180, 60)], [(255, 255, 255), (20, 40, 200)]]
    pixels = np.pad(np.array(colors, np.uint8), [(0, 0), (0, 0), (0, 1)], constant_values=255)
    return pixels.repeat(shape[0] // 2, 0).repeat(shape[1] // 2, 1)
