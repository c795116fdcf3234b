"""Decodes .kmq still images and animations."""

from collections.abc import Iterator
from fractions import Fraction
from typing import IO, NamedTuple

import numpy as np

from kmq.arrays import UInt8Array
from kmq.formats.decoded import DecodedImage
from kmq.formats.kmq import container
from kmq.formats.kmq.coder_v2 import FrameCoder
from kmq.formats.kmq.container import CODING_PACKED, ByteReader, make_corrupt_error
from kmq.formats.reader import read_kmq_bytes
from kmq.image import Animation, PaletteImage, Rect, RgbaImage
from kmq.limits import MAX_COLORS, check_frame_limits

NEW_DURATION, NEW_PALETTE, SHIFTED = 1, 2, 4  # the flags of a frame


def read_size(file: IO[bytes]) -> tuple[int, int] | None:
    """Return the width and height in the header, without validation."""
    return container.HEADER.unpack(file.read(container.HEADER.size))[-2:]


def is_animated(file: IO[bytes]) -> bool:
    return container.is_animated(file.read(len(container.MAGIC) + 1))


def decode(file: IO[bytes]) -> DecodedImage:
    image = container.decode(read_kmq_bytes(file))
    profile, chunks = image.metadata
    return DecodedImage.from_samples(image.indices)._replace(
        model="indexed", palette=image.palette, profile=profile, chunks=chunks
    )


class FrameState:
    """The coder and the palette, which persist between frames. The writer mirrors this state."""

    def __init__(self, width: int, height: int, palette: UInt8Array, is_decoding: bool) -> None:
        self.coder = FrameCoder(width, height, is_decoding)
        self.coder.set_palette(palette, np.zeros(1, np.uint8))
        self.palette = palette

    def set_palette(self, palette: UInt8Array) -> None:
        """Switch to `palette`, remapping each pixel to the entry nearest to its colour (L1)."""
        if not np.array_equal(palette, self.palette):
            differences = self.palette[:, None].astype(np.int32) - palette
            self.coder.set_palette(palette, np.abs(differences).sum(2).argmin(1).astype(np.uint8))
            self.palette = palette


class _FrameRecord(NamedTuple):
    duration: Fraction
    palette: UInt8Array
    rect: Rect
    shift: tuple[int, int]
    stream: memoryview


def decode_animation(file: IO[bytes]) -> Animation:
    reader = AnimationReader(read_kmq_bytes(file))
    width, height, _, _, metadata, *_ = reader.header

    def iter_images() -> Iterator[RgbaImage]:
        return (image.to_rgba_image() for image in reader.iter_images())

    return Animation(width, height, reader.durations, reader.play_count, metadata, iter_images)


class AnimationReader:
    """Validates a file except for its coded indices, which `iter_images` decodes on demand."""

    def __init__(self, data: bytes) -> None:
        self.header = header = container.parse_header(data)
        self.frame_count, self.play_count = header.reader.read_varint(), header.reader.read_varint()
        self.frames_offset = header.reader.position
        check_frame_limits(header.width, header.height, self.frame_count)
        self.durations = tuple(record.duration for record in self._iter_records())
        if not any(self.durations) or not all(self.durations[1:]):
            raise make_corrupt_error("a frame has a duration of 0")

    def iter_images(self) -> Iterator[PaletteImage]:
        """Yield the whole canvas after each frame."""
        header = self.header
        state = FrameState(header.width, header.height, header.palette, is_decoding=True)
        for _, palette, rect, shift, stream in self._iter_records():
            state.set_palette(palette)
            if header.coding == CODING_PACKED:
                reader, size = ByteReader(stream), rect.bounds[2:]
                state.coder.canvas[rect] = container.unpack_indices(reader, len(palette), *size)
            elif not stream or not state.coder.decode(rect, shift, np.asarray(stream)):
                raise make_corrupt_error("its coded indices are invalid")
            yield PaletteImage(palette, state.coder.canvas.copy(), header.metadata)

    def _iter_records(self) -> Iterator[_FrameRecord]:
        """Parse and validate each frame's header, and yield it with the undecoded stream."""
        header = self.header
        reader = ByteReader(header.reader.data[self.frames_offset :])
        duration, palette = Fraction(), header.palette
        for _ in range(self.frame_count):
            (flags,) = reader.read(1)
            if flags & NEW_DURATION:
                numerator, denominator = reader.read_varint(), reader.read_varint()
                if not denominator or numerator > denominator << 16:
                    raise make_corrupt_error("a frame's duration is invalid")
                duration = Fraction(numerator, denominator)
            if flags & NEW_PALETTE:
                kept_count, added_count = reader.read_varint(), reader.read_varint()
                if kept_count > len(palette) or not 0 < kept_count + added_count <= MAX_COLORS:
                    raise make_corrupt_error("a frame's palette is invalid")
                added = np.reshape(reader.read(4 * added_count), (-1, 4))
                palette = np.vstack([palette[:kept_count], added])
            shift = (reader.read_varint(), reader.read_varint()) if flags & SHIFTED else (0, 0)
            left, top, width, height, length = (reader.read_varint() for _ in range(5))
            is_in_bounds = 0 < width <= header.width - left and 0 < height <= header.height - top
            is_shift_valid = shift[0] < header.width and shift[1] < header.height
            if flags >= 2 * SHIFTED or not is_in_bounds or not is_shift_valid:
                raise make_corrupt_error("a frame's header is invalid")
            rect = Rect.from_bounds(left, top, width, height)
            yield _FrameRecord(duration, palette, rect, shift, reader.read(length))
        reader.check_end()
