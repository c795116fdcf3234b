"""Animation fixtures, and encoders and decoders that are independent of kmq's."""

import io
import struct
import zlib
from typing import NamedTuple

import numpy as np
from helpers import CAT, ROOT, SCREENSHOT, encode_image, make_chunk, to_rgba
from PIL import Image, ImageSequence

import kmq.pillow  # noqa: F401

TYPING = ROOT / "sample_images" / "typing.gif"
FORMATS = ["gif", "png", "webp", "kmq"]


def encode_apng(frames, duration=100, **options):
    first, *rest = map(Image.fromarray, frames)
    return encode_image(first, save_all=True, append_images=rest, duration=duration, **options)


def decode_frames(data):
    """Return (RGBA pixels, duration_ms) for each frame, as Pillow composites them."""
    image = data if isinstance(data, Image.Image) else Image.open(io.BytesIO(data))
    frames = [
        (to_rgba(frame), frame.info.get("duration")) for frame in ImageSequence.Iterator(image)
    ]
    return frames[bool(image.info.get("default_image")) :]


def sample_frames(frames, interval_ms=100):
    """Return the frame displayed at each multiple of `interval_ms`, regardless of frame merging."""
    return np.array(
        [pixels for pixels, duration_ms in frames for _ in range(round(duration_ms / interval_ms))]
    )


def make_sprite_frames(background, frame_count=8, color=(220, 40, 40, 255)):
    """Return frames in which a square moves along the top of a static `background`."""
    frames = np.repeat(background[None], frame_count, 0)
    for frame_index, frame in enumerate(frames):
        frame[4:14, 3 + 7 * frame_index :][:, :10] = color
    return frames


def make_recording(frame_count=8, noise=0):
    """Return a screen recording with a moving square and grey noise of amplitude `noise`."""
    frames = make_sprite_frames(to_rgba(SCREENSHOT)[40:160, 150:350], frame_count).astype(int)
    frames[..., :3] += np.random.default_rng(0).integers(-noise, noise + 1, frames[..., :1].shape)
    return frames.clip(0, 255).astype(np.uint8)


def make_pan_frames(frame_count=6, size=96):
    """Return `size` × `size` frames that pan across the sample photo."""
    cat = to_rgba(CAT)
    return np.array(
        [cat[60 + step :, 100 + 3 * step :][:size, :size] for step in range(frame_count)]
    )


class Layer(NamedTuple):
    """A subframe of `PALETTE` indices. `disposal` is "none", "background" or "previous"."""

    indices: np.ndarray
    left: int
    top: int
    blends: bool
    disposal: str
    duration_ms: int


CANVAS_SIZE = 24, 18
PALETTE = np.array(
    [[0, 0, 0, 0], [255, 0, 0, 255], [0, 200, 0, 255], [20, 40, 255, 255], [250, 250, 9, 128]],
    np.uint8,
)


def make_random_layers(seed, format, partial_alpha=False):
    """Return 7 random layers that use the blend and disposal modes of `format`."""
    generator = np.random.default_rng(seed)
    layers = []
    for frame_index in range(7):
        left, top = 2 * generator.integers(0, 6, 2)
        width, height = generator.integers(1, [CANVAS_SIZE[0] - left + 1, CANVAS_SIZE[1] - top + 1])
        if frame_index == 0 and format == "png":
            left, top, width, height = 0, 0, *CANVAS_SIZE
        indices = generator.integers(0, 4 + partial_alpha, (height, width), np.uint8)
        blends = format == "gif" or bool(generator.integers(2))
        disposal = generator.choice(
            ["none", "background", "previous"][: 2 if format == "webp" else 3]
        )
        layers.append(Layer(indices, left, top, blends, disposal, 100 * (1 + frame_index % 3)))
    return layers


def composite_layers(layers):
    """Return the (RGBA pixels, duration_ms) frames that a viewer displays for `layers`."""
    canvas, frames = np.zeros((CANVAS_SIZE[1], CANVAS_SIZE[0], 4)), []
    for indices, left, top, blends, disposal, duration_ms in layers:
        previous_canvas = canvas.copy()
        for (y, x), index in np.ndenumerate(indices):
            source, destination = PALETTE[index].astype(float), canvas[top + y, left + x]
            if blends and (residual_alpha := destination[3] * (1 - source[3] / 255)):
                source = np.append(
                    (source[:3] * source[3] + destination[:3] * residual_alpha)
                    / (source[3] + residual_alpha),
                    source[3] + residual_alpha,
                )
            canvas[top + y, left + x] = source.round()
        frames.append((canvas.astype(np.uint8), duration_ms))
        if disposal == "previous":
            canvas = previous_canvas
        elif disposal == "background":
            canvas[top:, left:][: len(indices), : indices.shape[1]] = 0
    return frames


def encode_layers(format, layers, play_count=0):
    """Return `layers` as an animation in `format`. A `play_count` of 0 loops forever."""
    return {"gif": _encode_gif, "png": _encode_png, "webp": _encode_webp}[format](
        layers, play_count
    )


def _encode_gif(layers, play_count):
    data = struct.pack("<6sHHBBB", b"GIF89a", *CANVAS_SIZE, 0x81, 2, 0) + PALETTE[:4, :3].tobytes()
    if play_count != 1:
        data += b"!\xff\x0bNETSCAPE2.0\3\1" + struct.pack("<Hx", max(0, play_count - 1))
    for indices, left, top, _, disposal, duration_ms in layers:
        flags = ["", "none", "background", "previous"].index(disposal) << 2 | 1
        data += struct.pack("<3sBHxx", b"!\xf9\4", flags, duration_ms // 10)
        # A clear code before each row keeps the LZW codes at 8 bits.
        codes = b"".join(b"\x80" + row.tobytes() for row in indices) + b"\x81"
        data += struct.pack("<c4HBB", b",", left, top, *indices.shape[::-1], 0, 7)
        data += b"".join(bytes([1, code]) for code in codes) + b"\0"
    return data + b";"


def _encode_png(layers, play_count):
    data = b"\x89PNG\r\n\x1a\n" + make_chunk(b"IHDR", struct.pack(">IIBB3x", *CANVAS_SIZE, 8, 6))
    data += make_chunk(b"acTL", struct.pack(">II", len(layers), play_count))
    for frame_index, (indices, left, top, blends, disposal, duration_ms) in enumerate(layers):
        dispose_op = ["none", "background", "previous"].index(disposal)
        fields = max(0, 2 * frame_index - 1), *indices.shape[::-1], left, top, duration_ms, 1000
        data += make_chunk(b"fcTL", struct.pack(">5I2H2B", *fields, dispose_op, blends))
        rows = zlib.compress(b"".join(b"\0" + PALETTE[row].tobytes() for row in indices))
        data += (
            make_chunk(b"fdAT", (2 * frame_index).to_bytes(4) + rows)
            if frame_index
            else make_chunk(b"IDAT", rows)
        )
    return data + make_chunk(b"IEND", b"")


def _encode_webp(layers, play_count):
    def make_riff_chunk(name, body):
        return name + struct.pack("<I", len(body)) + body + bytes(len(body) % 2)

    def pack_uint24(*values):
        return b"".join(int(value).to_bytes(3, "little") for value in values)

    data = make_riff_chunk(
        b"VP8X", b"\x12\0\0\0" + pack_uint24(CANVAS_SIZE[0] - 1, CANVAS_SIZE[1] - 1)
    )
    data += make_riff_chunk(b"ANIM", struct.pack("<IH", 0xFF123456, play_count))
    for indices, left, top, blends, disposal, duration_ms in layers:
        header = pack_uint24(
            left // 2, top // 2, indices.shape[1] - 1, len(indices) - 1, duration_ms
        )
        flags = bytes([2 * (not blends) + (disposal == "background")])
        data += make_riff_chunk(
            b"ANMF", header + flags + encode_image(PALETTE[indices], "WEBP", lossless=True)[12:]
        )
    return make_riff_chunk(b"RIFF", b"WEBP" + data)
