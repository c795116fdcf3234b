"""Parses a GIF into blocks, and decodes it. A still keeps its palette and indices."""

import struct
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice
from typing import IO, NamedTuple

from kmq.formats.compositing import Disposal, Layer, composite_layers, to_browser_duration
from kmq.formats.decoded import DecodedImage, make_palette, make_truncation_error
from kmq.image import Animation
from kmq.limits import check_frame_limits, check_image_size

EXTENSION, IMAGE, END = b"!", b",", b";"  # block introducers
HAS_PALETTE, _INTERLACED = 0x80, 0x40
CONTROL, APPLICATION = b"\xf9", b"\xff"  # extension labels
PROFILE, XMP, LOSSY_MARKER = b"ICCRGBG1012", b"XMP DataXMP", b"kmq-done1.0"
"""Application identifiers. `LOSSY_MARKER` marks a file that kmq rewrote with loss."""
_GRAY_RAMP = bytes(gray for gray in range(256) for _ in range(3))
# Some old encoders wrote disposal 4 for 3, and browsers accept it.
_DISPOSALS: dict[int, Disposal] = {2: "clear", 3: "restore", 4: "restore"}


class Extension(NamedTuple):
    label: bytes
    blocks: bytes  # sub-blocks, with their length bytes and terminator

    def to_bytes(self) -> bytes:
        return EXTENSION + self.label + self.blocks

    @property
    def application(self) -> bytes:
        """The application identifier, or b"" for another type of extension."""
        return self.blocks[1:12] if self.label == APPLICATION else b""

    @property
    def profile(self) -> bytes:
        """The ICC profile, or b"" for another type of extension."""
        parts, offset = [], 12
        while self.application == PROFILE and offset < len(self.blocks):
            parts.append(self.blocks[offset + 1 : offset + 1 + self.blocks[offset]])
            offset += 1 + self.blocks[offset]
        return b"".join(parts)

    @property
    def loop_count(self) -> int | None:
        """The number of repeats (0 is infinite), or None if this is not a loop extension."""
        prefixes = b"\x0bNETSCAPE2.0\x03\x01", b"\x0bANIMEXTS1.0\x03\x01"
        is_loop = self.label == APPLICATION and self.blocks.startswith(prefixes)
        return int.from_bytes(self.blocks[14:16], "little") if is_loop else None


class ImageBlock(NamedTuple):
    """An image descriptor and its data, with the fields of its graphic control extension."""

    left: int
    top: int
    width: int
    height: int
    flags: int
    rgb: bytes  # the local or global colour table
    data: bytes  # the LZW minimum code size and sub-blocks
    disposal: int = 0
    centiseconds: int = 0
    transparent_index: int | None = None

    def decode(self) -> DecodedImage:
        """Return the (height, width) indices of the block, with its RGBA palette."""
        from imagecodecs import gif_decode

        # Wrap the block as a standalone file, since giflib is strict about the other blocks.
        header = struct.pack("<6sHHB8x", b"GIF89a", self.width, self.height, HAS_PALETTE)
        header += struct.pack("<c4xHHB", IMAGE, self.width, self.height, self.flags & _INTERLACED)
        indices = gif_decode(header + self.data + END, 0, asrgb=False)
        rgb, alphas, key = self.rgb or _GRAY_RAMP, b"", self.transparent_index
        if key is not None and (3 * key < len(rgb) or (indices == key).any()):
            rgb, alphas = rgb.ljust(3 * key + 3, b"\0"), b"\xff" * key + b"\0"
        palette = make_palette(rgb, alphas)
        return DecodedImage.from_samples(indices)._replace(model="indexed", palette=palette)


def read_size(file: IO[bytes]) -> tuple[int, int]:
    return struct.unpack("<6xHH", _read_exactly(file, 10))


def get_header_length(data: bytes) -> int:
    """Return the length in bytes of the header of `data`, including the global colour table."""
    flags = int.from_bytes(data[10:11])
    return 13 + (6 << (flags & 7) if flags & HAS_PALETTE else 0)


def iter_blocks(file: IO[bytes]) -> Iterator[ImageBlock | Extension]:
    """Yield each block, and leave `file` after the end marker, which may be missing."""
    file.seek(10)
    rgb = _read_color_table(file, _read_exactly(file, 3)[0])
    control: tuple[int, int, int | None] | None = None
    while (introducer := file.read(1)) not in (END, b""):
        if introducer == EXTENSION:
            label, blocks = _read_exactly(file, 1), _read_sub_blocks(file)
            if label != CONTROL:
                yield Extension(label, blocks)
            else:
                flags, delay, transparent = struct.unpack_from("<xBHB", blocks)
                control = flags >> 2 & 7, delay, transparent if flags & 1 else None
        elif introducer == IMAGE:
            left, top, width, height, flags = struct.unpack("<4HB", _read_exactly(file, 9))
            colors = _read_color_table(file, flags) or rgb
            data = _read_exactly(file, 1) + _read_sub_blocks(file)
            yield ImageBlock(left, top, width, height, flags, colors, data, *control or ())
            control = None
    if control and not introducer:  # a control extension without its image
        raise make_truncation_error("GIF")


def _read_exactly(file: IO[bytes], count: int) -> bytes:
    if len(data := file.read(count)) < count:
        raise make_truncation_error("GIF")
    return data


def _read_color_table(file: IO[bytes], flags: int) -> bytes:
    return _read_exactly(file, 6 << (flags & 7)) if flags & HAS_PALETTE else b""


def _read_sub_blocks(file: IO[bytes]) -> bytes:
    """Read sub-blocks up to and including the terminator, with their length bytes."""
    parts = []
    while (length := _read_exactly(file, 1)) != b"\0":
        parts += [length, _read_exactly(file, length[0])]
    return b"".join([*parts, b"\0"])


def is_animated(file: IO[bytes]) -> bool:
    frames = (block for block in iter_blocks(file) if not isinstance(block, Extension))
    return len([*islice(frames, 2)]) > 1


def decode(file: IO[bytes]) -> DecodedImage:
    """Decode the one image block of `file`, padded to the canvas with transparent pixels."""
    width, height = read_size(file)
    image, profile = None, b""
    for block in iter_blocks(file):
        if isinstance(block, Extension):
            profile = profile or block.profile
        else:
            image = block
    if not image:
        raise make_truncation_error("GIF")
    width, height = max(width, image.left + image.width), max(height, image.top + image.height)
    check_image_size(width, height)
    frame = image.decode()._replace(profile=profile)
    return frame.pad_to_canvas(image.left, image.top, width, height)


def decode_animation(file: IO[bytes]) -> Animation:
    """Scan `file` for its canvas size and timing. Frames are decoded on iteration."""
    width, height = read_size(file)
    durations: list[Fraction] = []
    play_count, profile = 1, b""
    for block in iter_blocks(file):
        if isinstance(block, Extension):
            if block.loop_count is not None:
                play_count = block.loop_count and block.loop_count + 1
            profile = profile or block.profile
            continue
        if not durations:  # only the first frame can enlarge the canvas
            width = max(width, block.left + block.width)
            height = max(height, block.top + block.height)
        durations.append(to_browser_duration(Fraction(block.centiseconds, 100)))
        check_frame_limits(max(width, block.width), max(height, block.height), len(durations))

    def iter_layers() -> Iterator[Layer]:
        for block in iter_blocks(file):
            if isinstance(block, ImageBlock):
                image = DecodedImage(0, 0, [], "RGB")  # an empty block only adds a delay
                if block.width * block.height:
                    image = block.decode()
                disposal = _DISPOSALS.get(block.disposal, "keep")
                yield Layer(image, block.left, block.top, True, disposal)

    canvas = DecodedImage(width, height, [], "RGB", profile=profile)
    return composite_layers(canvas, durations, play_count, iter_layers)
