"""Reads and writes WebP: libwebp codes each frame, and this module handles the RIFF container."""

import io
import struct
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import islice
from typing import IO, NamedTuple, Self

from kmq.formats import profiles
from kmq.formats.compositing import Disposal, Layer, composite_layers, to_browser_duration
from kmq.formats.decoded import DecodedImage, get_file_size, make_damaged_file_error
from kmq.formats.exif import read_exif
from kmq.formats.writer import AnimationWriter, OutputFormat, WriteOptions
from kmq.image import Animation, Metadata, PaletteImage, Subframe
from kmq.limits import check_frame_limits, check_image_size

_ANIMATED, _ALPHA, _PROFILE = 0x02, 0x10, 0x20
_RIFF_HEADER_BYTES, _FRAME_HEADER_BYTES = 12, 16
_DISPOSES, _REPLACES = 1, 2
_METHOD_AND_QUALITY = {"fast": (0, 0), "normal": (2, 25), "max": (6, 100)}


class FrameHeader(NamedTuple):
    left: int
    top: int
    width: int
    height: int
    milliseconds: int
    blends: bool
    disposes: bool

    @classmethod
    def parse(cls, body: bytes, width: int, height: int) -> Self:
        """Parse the first 16 bytes of an ANMF `body`, whose frame must fit `width` × `height`."""
        *fields, flags = struct.unpack_from("3s3s3s3s3sB", body)
        x, y, right, bottom, milliseconds = (int.from_bytes(field, "little") for field in fields)
        if 2 * x + right >= width or 2 * y + bottom >= height:
            raise make_damaged_file_error("WebP", "a frame lies outside the canvas")
        blends, disposes = not flags & _REPLACES, bool(flags & _DISPOSES)
        return cls(2 * x, 2 * y, right + 1, bottom + 1, milliseconds, blends, disposes)

    def to_bytes(self) -> bytes:
        fields = self.left // 2, self.top // 2, self.width - 1, self.height - 1, self.milliseconds
        flags = _DISPOSES * self.disposes | _REPLACES * (not self.blends)
        return _pack_uint24(fields) + bytes([flags])


def _encode_chunk(name: bytes, body: bytes) -> bytes:
    return name + len(body).to_bytes(4, "little") + body + bytes(len(body) % 2)


def _encode_vp8x(width: int, height: int, flags: int) -> bytes:
    return _encode_chunk(b"VP8X", struct.pack("<I", flags) + _pack_uint24([width - 1, height - 1]))


def _join_chunks(chunks: Sequence[bytes]) -> bytes:
    return _encode_chunk(b"RIFF", b"".join([b"WEBP", *chunks]))


def _pack_uint24(numbers: Sequence[int]) -> bytes:
    return b"".join(number.to_bytes(3, "little") for number in numbers)


def read_size(file: IO[bytes]) -> tuple[int, int]:
    fourcc, body = struct.unpack("12x4s4x10s", file.read(30).ljust(30, b"\0"))
    if fourcc == b"VP8X":
        return 1 + int.from_bytes(body[4:7], "little"), 1 + int.from_bytes(body[7:], "little")
    if fourcc == b"VP8L":
        bits = int.from_bytes(body[1:5], "little")
        return 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF)
    width, height = struct.unpack("<6xHH", body)
    return width & 0x3FFF, height & 0x3FFF


def iter_chunks(file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """Yield the name and length of each chunk, with `file` positioned at its body."""
    size = get_file_size(file)
    offset, end = 12, min(size, 8 + int.from_bytes(file.read(8)[4:], "little"))
    while offset + 8 <= end:
        file.seek(offset)
        name, length = struct.unpack("<4sI", file.read(8))
        yield name, min(length, end - offset - 8)
        offset += 8 + length + length % 2


def is_animated(file: IO[bytes]) -> bool:
    return len([*islice((name for name, _ in iter_chunks(file) if name == b"ANMF"), 2)]) > 1


def decode(file: IO[bytes]) -> DecodedImage:
    from imagecodecs import webp_decode

    check_image_size(*(canvas := read_size(file)))
    if body := _read_chunk(file, b"ANMF"):
        header, frame = _decode_frame(body, *canvas)
        return _add_metadata(frame.pad_to_canvas(header.left, header.top, *canvas), file)
    file.seek(0)
    return _add_metadata(DecodedImage.from_samples(webp_decode(file.read())), file)


def _decode_frame(body: bytes, width: int, height: int) -> tuple[FrameHeader, DecodedImage]:
    """Decode an ANMF chunk's `body` by wrapping it as a standalone WebP file."""
    from imagecodecs import webp_decode

    header = FrameHeader.parse(body, width, height)
    # With this header, libwebp rejects a bitstream of another size before it allocates.
    chunks = [_encode_vp8x(header.width, header.height, _ALPHA), body[_FRAME_HEADER_BYTES:]]
    return header, DecodedImage.from_samples(webp_decode(_join_chunks(chunks)))


def read_exif_and_xmp(file: IO[bytes]) -> tuple[bytes, bytes]:
    return _read_chunk(file, b"EXIF"), _read_chunk(file, b"XMP ")


def _read_chunk(file: IO[bytes], name: bytes) -> bytes:
    """Return the body of the first non-empty chunk with `name`, or empty bytes."""
    bodies = (file.read(size) for fourcc, size in iter_chunks(file) if fourcc == name and size)
    return next(bodies, b"")


def _add_metadata(decoded: DecodedImage, file: IO[bytes]) -> DecodedImage:
    """Return `decoded` with the ICC profile and the orientation of `file`."""
    profile, exif = _read_chunk(file, b"ICCP"), read_exif(*read_exif_and_xmp(file))
    profile = profiles.resolve_profile(profile, exif.adobe_rgb)
    return decoded._replace(profile=profile, orientation=exif.orientation)


def decode_animation(file: IO[bytes]) -> Animation:
    """Validate the ANIM and ANMF chunks of `file`. Frames are decoded on iteration."""
    width, height = read_size(file)
    if get_file_size(file) < 8 + int.from_bytes(file.read(8)[4:], "little"):
        raise make_damaged_file_error("WebP", "it is truncated")
    durations = []
    play_count = None
    for name, length in iter_chunks(file):
        if name == b"ANIM":
            play_count = int.from_bytes(file.read(length)[4:6], "little")
        elif name == b"ANMF":
            header = FrameHeader.parse(file.read(min(length, _FRAME_HEADER_BYTES)), width, height)
            durations.append(to_browser_duration(Fraction(header.milliseconds, 1000)))
            check_frame_limits(width, height, len(durations))
    if play_count is None:
        raise make_damaged_file_error("WebP", "it has frames, but no ANIM chunk")

    def iter_layers() -> Iterator[Layer]:
        for name, length in iter_chunks(file):
            if name == b"ANMF":
                header, decoded = _decode_frame(file.read(length), width, height)
                disposal: Disposal = "clear" if header.disposes else "keep"
                yield Layer(decoded, header.left, header.top, header.blends, disposal)

    canvas = _add_metadata(DecodedImage(width, height, [], "RGB"), file)
    return composite_layers(canvas, durations, play_count, iter_layers)


def _write(image: PaletteImage, options: WriteOptions) -> bytes:
    from PIL import WebPImagePlugin  # by name, or Pillow would import every plugin

    method, quality = _METHOD_AND_QUALITY[options.effort]
    file = io.BytesIO()
    image.to_pillow().convert("RGBA"[: image.channel_count]).save(
        file,
        WebPImagePlugin.WebPImageFile.format,
        lossless=True,
        method=method,
        quality=quality,
        icc_profile=image.metadata.profile,
    )
    return file.getvalue()


FORMAT = OutputFormat(
    "webp",
    (".webp",),
    _write,
    max_side=16383,
    is_slow_at_max_effort=True,
    supports_color_chunks=False,
    supports_dpi=False,
)


class WebpAnimationWriter(AnimationWriter):
    name = "WebP"
    time_unit = Fraction(1, 1000)
    max_duration = 16_000
    max_play_count = (1 << 16) - 1
    alignment = 2
    has_alpha = False  # of any subframe so far

    def add_subframe(self, subframe: Subframe, duration: Fraction) -> None:
        bounds, milliseconds = subframe.rect.bounds, int(1000 * duration)
        header = FrameHeader(*bounds, milliseconds, subframe.blends, subframe.disposes)
        still = FORMAT.write(subframe.image._replace(metadata=Metadata()), self.options)
        self.append_frame(_encode_chunk(b"ANMF", header.to_bytes() + still[_RIFF_HEADER_BYTES:]))
        self.has_alpha |= subframe.image.has_alpha

    def finish(self) -> bytes:
        width, height, profile = *self.animation[:2], self.animation.metadata.profile
        flags = _ANIMATED | _ALPHA * self.has_alpha | _PROFILE * bool(profile)
        chunks = [
            _encode_vp8x(width, height, flags),
            _encode_chunk(b"ICCP", profile) if profile else b"",
            _encode_chunk(b"ANIM", struct.pack("<4xH", self.animation.play_count)),
        ]
        return _join_chunks(chunks + self.encoded_frames)


ANIMATION_WRITER = WebpAnimationWriter
