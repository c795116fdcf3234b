# cython: infer_types=True
# ruff: noqa: C901
"""Reads images row by row, and finds the 8×8 blocks that a metric can skip.

Block flags: `STALE`, changed since it was measured; `DIFFERS`, result unequal to source;
`HAS_ALPHA`, in either image; `HAS_EDGE`, a source pixel differs from its left or upper neighbour.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import cython
import numpy as np
from cython.cimports.kmq.metrics.blocks import DIFFERS, HAS_ALPHA, HAS_EDGE, STALE, mirror_index
from cython.cimports.kmq.metrics.color_space import SrgbConverter
from cython.cimports.libc.string import memcpy

from kmq.arrays import UInt32Array
from kmq.image import PaletteImage, RgbaImage, as_packed_rgba
from kmq.metrics.color_space import SRGB, ColorSpace
from kmq.parallel import map_threads

_STRIP_HEIGHT = 128  # pixel rows per thread task; a multiple of every kernel's tile height
_MAX_SERIAL_BLOCKS = 1 << 14  # stale blocks that are processed without threads


class ImagePair(NamedTuple):
    source: RgbaImage
    result: RgbaImage | PaletteImage  # of the same size
    space: ColorSpace  # of both


class PixelReader:
    """Reads packed RGBA from `image`, converted from `space` to sRGB."""

    if TYPE_CHECKING:  # a C array declared in blocks.pxd
        palette: Any

    @cython.locals(colors="const unsigned int[:]")
    def __init__(self, image: RgbaImage | PaletteImage, space: ColorSpace = SRGB) -> None:
        self.height, self.width = image.height, image.width
        self.converter, self.is_indexed = SrgbConverter(space), isinstance(image, PaletteImage)
        if isinstance(image, PaletteImage):
            self.indices = np.ascontiguousarray(image.indices)
            colors = as_packed_rgba(image.palette)
            for k in range(min(256, colors.shape[0])):
                self.palette[k] = self.converter.convert(colors[k])
        else:
            self.pixels = as_packed_rgba(np.ascontiguousarray(image.pixels))

    def read_pixel(self, y: cython.int, x: cython.int) -> cython.uint:
        """Return the pixel at (`y`, `x`). The image is mirrored at its edges."""
        y, x = mirror_index(y, self.height), mirror_index(x, self.width)
        if self.is_indexed:
            return cython.cast(cython.uint, self.palette[self.indices[y, x]])
        return self.converter.convert(self.pixels[y, x])

    def read_row(
        self, y: cython.int, left: cython.int, count: cython.int, output: cython.p_uint
    ) -> cython.void:
        """Write `count` pixels from (`y`, `left`), mirroring as many as were read at each edge."""
        y, start = mirror_index(y, self.height), max(0, -left)
        length: cython.Py_ssize_t = min(count, self.width - left) - start
        inside = cython.address(output[start])
        if self.is_indexed:
            indices = cython.address(self.indices[y, left + start])
            for group in range(length >> 3):  # in eights, which compilers unroll
                for i in range(8):
                    inside[8 * group + i] = self.palette[indices[8 * group + i]]
            for i in range(length & -8, length):
                inside[i] = self.palette[indices[i]]
        else:
            memcpy(inside, cython.address(self.pixels[y, left + start]), 4 * length)
            self.converter.convert_row(inside, length)
        for i in range(start):
            output[i] = inside[mirror_index(left + i, self.width)]
        for i in range(count - start - length):
            inside[length + i] = inside[max(-start, length - 1 - i)]


@cython.locals(samples="const unsigned char[:, ::1]", output="unsigned int[:, ::1]")
def hash_blocks(image: RgbaImage | PaletteImage) -> UInt32Array:
    """Return a (block rows, block columns) hash of the indices, or else of the RGBA pixels."""
    array = image.indices if isinstance(image, PaletteImage) else image.pixels
    samples = np.ascontiguousarray(array).reshape(image.height, -1)
    output = hashes = np.zeros(((image.height + 7) // 8, (image.width + 7) // 8), np.uint32)
    word_shift: cython.int = 1 if array.ndim == 2 else 3  # log2 of the words in a block's row
    words = cython.declare("unsigned int[512]")
    states = cython.declare("unsigned int[512]")  # a running hash for each column of words
    multiplier: cython.uint = 0x9E3779B1
    with cython.nogil:
        for row in range(output.shape[0]):
            for start in range(0, samples.shape[1], 2048):
                byte_count: cython.int = min(2048, samples.shape[1] - start)
                word_count: cython.int = (byte_count + 3) >> 2
                for i in range(word_count):
                    states[i], words[i] = multiplier * cython.cast(cython.uint, i + 1), 0
                for y in range(8 * row, min(8 * row + 8, samples.shape[0])):
                    memcpy(words, cython.address(samples[y, start]), byte_count)
                    for i in range(word_count):
                        state: cython.uint = (states[i] ^ words[i]) * multiplier
                        state = (state ^ state >> 15) * multiplier
                        states[i] = state ^ state >> 13
                for i in range(word_count):
                    output[row, ((start >> 2) + i) >> word_shift] += states[i]
    return hashes


class BlockMap:
    """The flags of each block of `pair`, given its source's `hashes`. It keeps no image alive.

    Blocks that are unchanged since `previous` keep their flags from it.
    """

    if TYPE_CHECKING:  # declared in blocks.pxd
        array: Any
        flags: Any

    def __init__(self, pair: ImagePair, hashes: UInt32Array, previous: BlockMap | None) -> None:
        source, result, _ = pair
        self.palette = result.palette.tobytes() if isinstance(result, PaletteImage) else b""
        self.hashes = hashes if result is source else 3 * hashes + hash_blocks(result)
        array = np.zeros(self.hashes.shape, np.uint8) if previous is None else previous.array.copy()
        self.flags = self.array = array
        self.mark_stale(previous)
        source_reader, result_reader = PixelReader(source), PixelReader(result)
        with cython.nogil:
            self._classify(source_reader, result_reader)

    def _classify(self, source: PixelReader, result: PixelReader) -> cython.void:
        """Set the flags of the stale blocks, in runs of up to 32."""
        expected = cython.declare("unsigned int[9][257]")  # from one pixel above and to the left
        actual = cython.declare("unsigned int[8][256]")
        flags = cython.declare("unsigned char[256]")  # by pixel column
        for row in range(self.flags.shape[0]):
            start: cython.Py_ssize_t = 0
            blocks = cython.address(self.flags[row, 0])
            while start < self.flags.shape[1]:
                count, max_count = 0, min(32, self.flags.shape[1] - start)
                while count < max_count and blocks[start + count] & STALE:
                    count += 1
                if not count:
                    start += 1
                    continue
                for y in range(9):
                    source.read_row(8 * row + y - 1, 8 * start - 1, 8 * count + 1, expected[y])
                for y in range(8):
                    result.read_row(8 * row + y, 8 * start, 8 * count, actual[y])
                for x in range(8 * count):
                    changes: cython.uint = 0
                    edges: cython.uint = 0
                    alphas: cython.uint = 255 << 24
                    for y in range(8):
                        rgba = expected[y + 1][x + 1]
                        changes |= rgba ^ actual[y][x]
                        edges |= rgba ^ expected[y][x + 1] | rgba ^ expected[y + 1][x]
                        alphas &= rgba & actual[y][x]
                    flags[x] = DIFFERS * (changes != 0) | HAS_EDGE * (edges != 0)
                    flags[x] |= HAS_ALPHA * (alphas >> 24 != 255)
                for x in range(count):
                    blocks[start + x] = STALE
                    for i in range(8):
                        blocks[start + x] |= flags[8 * x + i]
                start += count

    def mark_stale(self, previous: BlockMap | None) -> None:
        """Set `STALE` on exactly the blocks that changed since `previous`, or on all if None."""
        self.array |= STALE
        if previous is None:
            return
        # Appending entries to a palette changes the colour of no existing index.
        if self.palette.startswith(previous.palette) or previous.palette.startswith(self.palette):
            self.array ^= self.hashes == previous.hashes

    def combine_flags(
        self, y: cython.int, x: cython.int, h: cython.int, w: cython.int, margin: cython.int
    ) -> cython.int:
        """Return the union of the flags within `margin` of the `h`×`w` pixels from (`y`, `x`)."""
        bottom = min(self.flags.shape[0], (y + h + margin + 7) >> 3)
        right = min(self.flags.shape[1], (x + w + margin + 7) >> 3)
        combined: cython.uchar = 0
        for row in range(max(0, y - margin) >> 3, bottom):
            for column in range(max(0, x - margin) >> 3, right):
                combined |= self.flags[row, column]
        return combined

    def count_backgrounds(self) -> int:
        """Return 1 if both images are opaque, else 2."""
        return 2 if np.count_nonzero(self.array & HAS_ALPHA) else 1

    def map_strips(self, function: Callable[[int, int], None], height: int) -> None:
        """Call `function(top, bottom)` to cover `height` rows, on threads if many are stale."""
        is_serial = np.count_nonzero(self.array & STALE) <= _MAX_SERIAL_BLOCKS
        step = height if is_serial else _STRIP_HEIGHT
        map_threads(lambda top: function(top, min(height, top + step)), range(0, height, step))
