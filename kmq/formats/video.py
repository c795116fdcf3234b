"""Reads MP4, MOV, WebM and MKV as animations with PyAV, which may open no other file or URL."""

from __future__ import annotations

from collections.abc import Container, Iterator
from contextlib import contextmanager
from fractions import Fraction
from importlib.util import find_spec
from itertools import pairwise
from typing import IO, TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np

from kmq.errors import ReadError
from kmq.image import Animation, Metadata, RgbaImage, as_packed_rgba, from_packed_rgba
from kmq.limits import MAX_CANVAS_PIXELS, check_frame_limits
from kmq.parallel import count_usable_threads

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

_EBML_MAGIC = b"\x1aE\xdf\xa3"
_DEFAULT_DURATION = Fraction(1, 25)  # seconds, for a single frame with no duration
_MAX_MISSING_SECONDS = 0.5  # by which the packets may end before the declared duration
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's native decoders drop alpha

# Code points of ITU-T H.273
_UNSPECIFIED = 2
_HDR_TRANSFERS = 16, 18
_WIDE_PRIMARIES = 9, 11, 12
_SRGB_TRANSFER = 13

# Maps HDR reference white to sRGB white. The perceptual intent would map it to mid-grey.
_SRGB_FILTER_ARGS = "out_primaries=bt709:out_transfer=iec61966-2-1:intent=relative_colorimetric"
_HD_SIZE = 1280, 720


def is_animated(file: IO[bytes]) -> bool:
    return True


def read_size(file: IO[bytes]) -> tuple[int, int]:
    with _open_video(file) as (_, stream):
        return stream.cctx.width, stream.cctx.height


@contextmanager
def _open_video(file: IO[bytes]) -> Iterator[tuple[InputContainer, VideoStream]]:
    """Yield the open container and its primary video stream, ignoring cover art."""
    if not find_spec("av"):
        raise ReadError(
            "reading a video needs the extra kmq[video]; install it, or run: pip install av"
        )
    import av

    file.seek(0)
    # Disable FFmpeg's format probing, since its playlist formats refer to other files.
    format = "matroska" if file.read(len(_EBML_MAGIC)) == _EBML_MAGIC else "mov"
    file.seek(0)
    options = {"protocol_whitelist": "none", "max_pixels": str(MAX_CANVAS_PIXELS)}
    try:
        with av.open(file, "r", format, options, io_open=_raise_on_open) as video:
            cover_flag = av.stream.Disposition.attached_pic
            streams = [track for track in video.streams.video if not track.disposition & cover_flag]
            if not streams:
                raise ReadError("the file has no video stream")
            best = video.streams.best("video")
            stream = next((track for track in streams if track is best), streams[0])
            if stream.cctx is None:
                raise ReadError("the video is in a codec that FFmpeg cannot decode")
            yield video, stream
    except av.FFmpegError as error:
        cause = (error.strerror or "").lower()
        raise ReadError(f"the video is damaged or unsupported: {cause}") from error


def _raise_on_open(url: str, flags: int, options: dict[str, str]) -> NoReturn:
    raise ReadError("the video refers to another file, which kmq does not open")


def decode_animation(file: IO[bytes]) -> Animation:
    """Read the timing and the first frame of `file`. Frames are decoded on iteration."""
    with _open_video(file) as (video, stream):
        timestamps, durations = _read_timing(video, stream)
        notes: tuple[str, ...] = ("its audio was dropped",) if video.streams.audio else ()
    with _open_video(file) as (video, stream):
        if (first := next(_decode_frames(video, stream), None)) is None:
            raise ReadError("the video is damaged: none of its frames can be decoded")
        display = DisplayParams.from_frame(first, float(stream.sample_aspect_ratio or 1))
    check_frame_limits(*display.size, len(timestamps))

    def iter_images(indices: Container[int] = range(len(timestamps))) -> Iterator[RgbaImage]:
        """Yield the frames at `indices`. A packet that gives no frame repeats the previous one."""
        with _open_video(file) as (video, stream):
            frames = _decode_frames(video, stream)
            current, upcoming, image = next(frames), next(frames, None), None
            for index, timestamp in enumerate(timestamps):
                while upcoming is not None and (upcoming.pts or 0) <= timestamp:
                    current, upcoming, image = upcoming, next(frames, None), None
                if index in indices:
                    yield (image := image or display.convert_frame(current))

    notes += display.notes
    return Animation(*display.size, durations, 0, display.metadata, iter_images, notes, iter_images)


def _read_timing(
    video: InputContainer, stream: VideoStream
) -> tuple[list[int], tuple[Fraction, ...]]:
    """Return the frames' timestamps (ticks) and durations (seconds), without decoding."""
    size = stream.cctx.width, stream.cctx.height
    time_base = Fraction(stream.time_base.numerator, stream.time_base.denominator)
    ticks_by_pts: dict[int, int] = {}
    last_end = 0.0  # of any stream
    for packet in video.demux():
        if packet.pts is None or not packet.size:
            continue
        last_end = max(last_end, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
        if packet.stream is stream and not packet.is_discard:
            if packet.is_corrupt:
                raise ReadError("the video is damaged: it is truncated in the middle of a frame")
            ticks_by_pts[packet.pts] = packet.duration or 0
            check_frame_limits(*size, len(ticks_by_pts))
    if not ticks_by_pts:
        raise ReadError("the video has no frames")
    if (declared := (video.duration or 0) / 1e6) > last_end + _MAX_MISSING_SECONDS:
        raise ReadError(f"the video is truncated after {last_end:.1f} of {declared:.1f} seconds")
    timestamps = sorted(ticks_by_pts)
    durations = [(after - before) * time_base for before, after in pairwise(timestamps)]
    # With reordered frames, a packet's duration belongs to another frame.
    remaining = max(0, (stream.start_time or 0) + (stream.duration or 0) - timestamps[-1])
    last = (remaining or ticks_by_pts[timestamps[-1]]) * time_base
    return timestamps, (*durations, last or (durations[-1] if durations else _DEFAULT_DURATION))


def _decode_frames(video: InputContainer, stream: VideoStream) -> Iterator[VideoFrame]:
    import av

    decoder = stream.cctx
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and decoder.name in _ALPHA_DECODERS:
        decoder = av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")  # type: ignore[assignment]
    decoder.thread_type, decoder.thread_count = "AUTO", count_usable_threads()
    for packet in video.demux(stream):
        yield from decoder.decode(packet)


class DisplayParams(NamedTuple):
    """The display parameters of a video, taken from its first frame."""

    width: int
    height: int  # both in square pixels, before rotation
    matrix: tuple[int, int, int, int]  # signs of a, b, c, d in (x, y) -> (ax + cy, bx + dy)
    metadata: Metadata
    is_hdr: bool

    @classmethod
    def from_frame(cls, frame: VideoFrame, pixel_aspect: float) -> DisplayParams:
        """Derive the display size, rotation and colour space from a first `frame`."""
        matrix = 1, 0, 0, 1
        if (side_data := frame.side_data.get("DISPLAYMATRIX")) is not None:
            a, b, _, c, d = np.frombuffer(bytes(side_data), np.int32)[:5].tolist()
            is_transposed = abs(b) > abs(a)
            a, b, c, d = np.sign([0, b, c, 0] if is_transposed else [a, 0, 0, d]).tolist()
            matrix = a, b, c, d
        is_hdr, metadata = frame.color_trc in _HDR_TRANSFERS, Metadata()
        if frame.color_primaries in _WIDE_PRIMARIES and not is_hdr:
            cicp = bytes([frame.color_primaries, _SRGB_TRANSFER, 0, 1])
            metadata = Metadata(chunks={b"cICP": cicp})
        width = max(1, round(frame.width * pixel_aspect))
        return cls(width, frame.height, matrix, metadata, is_hdr)

    @property
    def size(self) -> tuple[int, int]:
        return (self.height, self.width) if self.matrix[1] else (self.width, self.height)

    @property
    def notes(self) -> tuple[str, ...]:
        return ("its HDR was converted to sRGB, which clips the highlights",) if self.is_hdr else ()

    def convert_frame(self, frame: VideoFrame) -> RgbaImage:
        """Return `frame` as upright RGBA, with the colour of transparent pixels zeroed."""
        from av.video.reformatter import Interpolation as Flags

        has_alpha = any(component.is_alpha for component in frame.format.components)
        frame = _convert_hdr_to_srgb(frame) if self.is_hdr else frame
        colorspace = None
        if frame.colorspace == _UNSPECIFIED:  # players then infer it from the size
            is_hd = frame.width >= _HD_SIZE[0] or frame.height >= _HD_SIZE[1]
            colorspace = "ITU709" if is_hd else "ITU601"
        rgba = frame.reformat(
            self.width,
            self.height,
            "rgba",
            src_colorspace=colorspace,
            src_color_range=frame.color_range,
            interpolation=Flags.BILINEAR | Flags.ACCURATE_RND | Flags.FULL_CHR_H_INT,
            threads=1,
        )
        packed = as_packed_rgba(np.asarray(rgba.to_ndarray(), np.uint8))
        a, b, c, d = self.matrix
        packed = packed.T[:: b or 1, :: c or 1] if b else packed[:: d or 1, :: a or 1]
        packed = np.ascontiguousarray(packed)
        if has_alpha or frame.format.has_palette:
            packed = packed * (packed >> 24 > 0)
        return RgbaImage(from_packed_rgba(packed), self.metadata)


def _convert_hdr_to_srgb(frame: VideoFrame) -> VideoFrame:
    """Convert an HDR `frame` to sRGB RGBA with FFmpeg's scale filter."""
    from av.filter import Graph

    graph = Graph()
    graph.link_nodes(
        graph.add_buffer(
            width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
        ),
        graph.add("scale", _SRGB_FILTER_ARGS),
        graph.add("format", "rgba"),
        graph.add("buffersink"),
    ).configure()
    graph.vpush(frame)
    return graph.vpull()
