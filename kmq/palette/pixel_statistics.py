# ruff: noqa: C901
"""Pixel counting by hash table: image statistics, lossless indexing, binning, salient colours."""

from __future__ import annotations

from typing import NamedTuple

import cython
import numpy as np
from cython.cimports.libc.string import memset

from kmq.arrays import FloatArray, UInt8Array, UInt32Array
from kmq.image import as_packed_rgba
from kmq.parallel import map_threads, split_into_strips

if not cython.compiled:
    raise ImportError("kmq must be compiled before use: install it with pip")

BIN_COLUMNS = cython.declare(cython.const_int, 8)  # see `bin_colors`
MAX_FLAT_COLORS = cython.declare(cython.const_int, 8192)
MAX_CELL_SAMPLES = cython.declare(cython.const_int, 1024)  # a commoner colour is no small feature
RUN_BLOCK = cython.declare(cython.const_int, 32)  # pixels that are compared as SIMD vectors
MIN_CHROMA = cython.declare(cython.const_int, 8)  # 8-bit levels


class ImageStats(NamedTuple):
    """Pixel counts. A non-repeated pixel differs from its left or its upper neighbour."""

    pixel_count: int
    non_repeated_count: int
    opaque_count: int
    transparent_count: int
    hidden_color_count: int  # transparent, with nonzero RGB

    @property
    def is_photo(self) -> bool:
        """True if few pixels repeat, which is rare even in scaled or photo-filled screenshots."""
        return self.non_repeated_count > 0.7 * self.pixel_count

    @classmethod
    def from_pixels(cls, pixels: UInt8Array) -> ImageStats:
        packed_rgba = as_packed_rgba(pixels)
        strips = split_into_strips(packed_rgba.shape, 1 << 22)
        counts = map_threads(lambda rows: _count_pixels(packed_rgba[rows]), strips)
        return cls(packed_rgba.size, *map(sum, zip(*counts, strict=True)))


@cython.locals(packed_rgba="const unsigned int[:, ::1]")
def _count_pixels(packed_rgba: UInt32Array) -> tuple[int, int, int, int]:
    """Return the counts of non-repeated, opaque, transparent and hidden-colour pixels."""
    non_repeated: cython.int = 0
    opaque: cython.int = 0
    transparent: cython.int = 0
    zero: cython.int = 0
    x: cython.Py_ssize_t
    y: cython.Py_ssize_t
    with cython.nogil:
        for y in range(packed_rgba.shape[0]):
            row: cython.p_const_uint = cython.address(packed_rgba[y, 0])
            above: cython.p_const_uint = cython.address(packed_rgba[max(y - 1, 0), 0])
            non_repeated += row[0] != above[0]
            common_bits: cython.uint = row[0]
            for x in range(1, packed_rgba.shape[1]):
                non_repeated += (row[x] != row[x - 1]) | (row[x] != above[x])
                common_bits &= row[x]
            if common_bits >> 24 == 255:
                opaque += packed_rgba.shape[1]
                continue
            for x in range(packed_rgba.shape[1]):
                opaque += row[x] >> 24 == 255
                transparent += row[x] >> 24 == 0
                zero += row[x] == 0
    return non_repeated, opaque, transparent, transparent - zero


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _find_run_end(
    row: cython.p_const_uint,
    above: cython.p_const_uint,
    below: cython.p_const_uint,
    x: cython.Py_ssize_t,
    width: cython.Py_ssize_t,
) -> cython.Py_ssize_t:
    """Return the first column from `x` in which any of three rows differs from `row[x]`."""
    rgba: cython.uint = row[x]
    i: cython.Py_ssize_t
    while x + RUN_BLOCK <= width and rgba == above[x] == row[x + RUN_BLOCK - 1]:
        difference: cython.uint = 0
        for i in range(RUN_BLOCK):
            difference |= (row[x + i] ^ rgba) | (above[x + i] ^ rgba) | (below[x + i] ^ rgba)
        if difference:
            break
        x += RUN_BLOCK
    while x < width and rgba == row[x] == above[x] == below[x]:
        x += 1
    return x


@cython.final
@cython.cclass
class _KeyTable:
    """An open-addressing hash table that assigns the indices 0, 1, 2... in insertion order."""

    size: cython.int
    shift: cython.int
    keys: cython.p_uint
    slots: cython.p_int
    key_array: UInt32Array
    slot_array: UInt32Array

    @cython.locals(keys="unsigned int[::1]", slots="unsigned int[::1]")
    def __init__(self, capacity: int) -> None:
        bits = (3 * max(1, capacity)).bit_length()
        self.shift = 32 - bits
        keys = self.key_array = np.zeros(capacity + 1, np.uint32)
        slots = self.slot_array = np.zeros(1 << bits, np.uint32)
        self.keys = cython.address(keys[0])
        self.slots = cython.cast(cython.p_int, cython.address(slots[0]))

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def get_index(self, key: cython.uint) -> cython.int:
        """Return the index of `key`, inserting it if it is new."""
        multiplier: cython.uint = 0x9E3779B1
        slot: cython.uint = (key ^ key >> 15) * multiplier >> self.shift
        while self.slots[slot]:
            if self.keys[self.slots[slot] - 1] == key:
                return self.slots[slot] - 1
            slot = (slot + 1) & ((1 << (32 - self.shift)) - 1)
        self.keys[self.size] = key
        self.size += 1
        self.slots[slot] = self.size
        return self.size - 1

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def clear(self) -> cython.void:
        self.size = 0
        memset(self.slots, 0, cython.sizeof(cython.int) << (32 - self.shift))


@cython.locals(pixels="const unsigned int[:, ::1]", indices="unsigned char[:, ::1]")
def index_colors(pixels: UInt32Array, indices: UInt8Array, limit: cython.int) -> UInt32Array | None:
    """Fill `indices` and return the distinct colours, or None if there are more than `limit`."""
    colors: _KeyTable = _KeyTable(limit)
    width: cython.Py_ssize_t = pixels.shape[1]
    start: cython.Py_ssize_t
    i: cython.Py_ssize_t
    x: cython.Py_ssize_t
    y: cython.Py_ssize_t
    with cython.nogil:
        for y in range(pixels.shape[0]):
            row: cython.p_const_uint = cython.address(pixels[y, 0])
            output: cython.p_uchar = cython.address(indices[y, 0])
            x = 0
            while x < width and colors.size <= limit:
                index: cython.uchar = colors.get_index(row[x])
                output[x], x = index, x + 1
                if x < width and row[x] == row[x - 1]:
                    start, x = x, _find_run_end(row, row, row, x, width)
                    for i in range(start, x):
                        output[i] = index
    return None if colors.size > limit else colors.key_array[: colors.size]


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _mask_key(key: cython.uint, mask: cython.uint) -> cython.uint:
    """Mask `key`. Opaque colours keep their alpha, so they never share a bin with partial alpha."""
    alpha: cython.uint = 255
    return key & (mask | (alpha << 24) * (key >> 24 == alpha))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _merge_bins(bins: _KeyTable, sums: cython.p_double, mask: cython.uint) -> cython.void:
    old_size: cython.int = bins.size
    bins.clear()
    old: cython.int
    c: cython.int
    for old in range(old_size):
        new: cython.int = bins.get_index(_mask_key(bins.keys[old], mask))
        for c in range(BIN_COLUMNS if new != old else 0):
            sums[new * BIN_COLUMNS + c] += sums[old * BIN_COLUMNS + c]
            sums[old * BIN_COLUMNS + c] = 0


@cython.locals(
    pixels="const unsigned int[:, ::1]", sums="double[:, ::1]", areas="unsigned int[::1]"
)
def bin_colors(
    pixels: UInt32Array,
    step: cython.int,
    max_bins: cython.int,
    smooth_extra_weight: cython.float,
    smooth_contrast: cython.float,
    flat_weight: cython.float,
) -> tuple[FloatArray, int, UInt32Array, UInt32Array]:
    """Bin every `step`-th visible pixel, dropping low bits until the bins fit `max_bins`.

    Return the bins, the number of bits dropped, and the colours of flat areas with their counts. A
    bin holds weighted sums of premultiplied R, G, B and A, the weight, its part in grey areas, and
    counts of all pixels and of non-flat ones. Pixels that differ from their neighbours by less than
    about `smooth_contrast` gain up to `smooth_extra_weight`.
    """
    height: cython.Py_ssize_t = pixels.shape[0]
    width: cython.Py_ssize_t = pixels.shape[1]
    max_bins = min(max_bins, height * width)
    max_flat_colors: cython.int = min(MAX_FLAT_COLORS, height * width)
    bins: _KeyTable = _KeyTable(max_bins)
    flat_colors: _KeyTable = _KeyTable(max_flat_colors)
    sums = sum_array = np.zeros((max_bins + 1, BIN_COLUMNS))
    areas = area_array = np.zeros(max_flat_colors + 1, np.uint32)
    contrast_scale: cython.float = smooth_contrast * smooth_contrast
    mask: cython.uint = 0xFFFFFFFF
    dropped: cython.int = 0
    jitter: cython.uint = 0
    neighbors = cython.declare("unsigned int[4]")
    x: cython.Py_ssize_t
    y: cython.Py_ssize_t
    i: cython.int
    with cython.nogil:
        for y in range(height):
            row: cython.p_const_uint = cython.address(pixels[y, 0])
            above: cython.p_const_uint = cython.address(pixels[max(y - 2, 0), 0])
            below: cython.p_const_uint = cython.address(pixels[min(y + 2, height - 1), 0])
            x = (jitter >> 16) % min(step, width) - step
            jitter = jitter * 1664525 + 1013904223
            while (x := x + step) < width:
                rgba: cython.uint = row[x]
                alpha: cython.int = rgba >> 24
                if alpha == 0:
                    x += (_find_run_end(row, row, row, x, width) - x - 1) // step * step
                    continue
                neighbors[0], neighbors[1] = row[max(x - 2, 0)], row[min(x + 2, width - 1)]
                neighbors[2], neighbors[3] = above[x], below[x]
                green: cython.int = rgba >> 8 & 255
                difference: cython.uint = 0
                chroma: cython.uint = rgba ^ rgba >> 8
                contrast: cython.int = 0
                for i in range(4):
                    difference |= neighbors[i] ^ rgba
                    chroma |= neighbors[i] ^ neighbors[i] >> 8
                    contrast += abs(green - cython.cast(cython.int, neighbors[i] >> 8 & 255))
                for i in range(4 if difference >> 24 else 0):
                    contrast += abs(alpha - cython.cast(cython.int, neighbors[i] >> 24))
                weight: cython.double = 1 + smooth_extra_weight * contrast_scale / (
                    contrast_scale + contrast * contrast
                )
                count: cython.int = 1
                if not difference:
                    if row[max(x - 1, 0)] == rgba:  # take all the samples of this flat run at once
                        count += max(0, _find_run_end(row, above, below, x, width) - x - 3) // step
                    weight, x = weight * flat_weight * count, x + (count - 1) * step
                    if flat_colors.size == MAX_FLAT_COLORS:
                        _evict_rare(flat_colors, cython.address(areas[0]))
                    areas[flat_colors.get_index(rgba)] += count

                key: cython.uint = rgba >> 24 << 24 | (green * (alpha + 1) & 0xFF00)
                key |= (rgba & 0xFF00FF) * (alpha + 1) >> 8 & 0xFF00FF  # premultiplied
                key = _mask_key(key, mask)
                total: cython.p_double = cython.address(sums[bins.get_index(key), 0])
                coverage: cython.double = weight * (alpha / 255.0)
                for i in range(3):
                    total[i] += coverage * (rgba >> 8 * i & 255)
                total[3] += coverage * 255
                total[4] += weight
                total[5] += 0 if chroma & 0xFFFF else weight
                total[6] += count
                total[7] += difference != 0
                while bins.size > max_bins:
                    # Alpha, blue, red, green in turn: the eye is most sensitive to green.
                    mask &= ~(1 << (8 * (0x1023 >> 4 * (dropped & 3) & 3) + (dropped >> 2)))
                    dropped += 1
                    _merge_bins(bins, cython.address(sums[0, 0]), mask)
    flat_rgba = flat_colors.key_array[: flat_colors.size]
    return sum_array[: bins.size], dropped, flat_rgba, area_array[: flat_colors.size]


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _evict_rare(flat_colors: _KeyTable, areas: cython.p_uint) -> cython.void:
    """Free table slots by keeping only the colours with over twice the mean area."""
    old_size: cython.int = flat_colors.size
    total: cython.longlong = 0
    old: cython.int
    for old in range(old_size):
        total += areas[old]
    flat_colors.clear()
    for old in range(old_size):
        area: cython.uint = areas[old]
        areas[old] = 0
        if area > 2 * total // old_size:
            areas[flat_colors.get_index(flat_colors.keys[old])] = area


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _project_chroma(rgba: cython.uint, red: cython.int, blue: cython.int) -> cython.int:
    """Return the dot product of (R − G, B − G) with (`red`, `blue`)."""
    green: cython.uint = rgba >> 8 & 255
    return red * ((rgba & 255) - green) + blue * ((rgba >> 16 & 255) - green)


@cython.locals(pixels="const unsigned int[:, ::1]", cells="int[:, ::1]")
def find_salient_colors(pixels: UInt32Array, step: cython.int) -> FloatArray:
    """Return a row (mean RGBA, pixel count) per coarse colour of the image's small features.

    A sampled histogram can miss a status dot or a highlight, and k-means would trade it for one
    more grey. A pixel counts if its 3×3 square shares its chroma, which excludes text fringes, and
    no nearby pixel has much more of that chroma, which excludes blends at a feature's edge.
    """
    height: cython.Py_ssize_t = pixels.shape[0]
    width: cython.Py_ssize_t = pixels.shape[1]
    cell_keys: _KeyTable = _KeyTable(min(4096, (height // step + 1) * (width // step + 1)))
    cells = totals = np.zeros((len(cell_keys.key_array), 5), np.intc)  # RGB, counted, examined
    window = cython.declare("unsigned int[56]")  # 7×7 pixels, each row padded to a SIMD vector
    dots = cython.declare("int[56]")
    x: cython.Py_ssize_t
    y: cython.Py_ssize_t
    i: cython.int
    j: cython.int
    with cython.nogil:
        y = 3 - step
        while (y := y + step) < height - 3:
            row: cython.p_const_uint = cython.address(pixels[y, 0])
            x = 3 - step
            while (x := x + step) < width - 4:
                rgba: cython.uint = row[x]
                red: cython.int = _project_chroma(rgba, 1, 0)
                blue: cython.int = _project_chroma(rgba, 0, 1)
                cell: cython.int = -1
                if rgba >> 24 == 255 and (abs(red) >= MIN_CHROMA or abs(blue) >= MIN_CHROMA):
                    cell = cell_keys.get_index(rgba & 0xF0F0F0)
                if cell < 0 or cells[cell, 4] >= MAX_CELL_SAMPLES:
                    if row[x + 1] == rgba:
                        x += (_find_run_end(row, row, row, x, width) - x - 1) // step * step
                    continue
                for j in range(7):
                    source: cython.p_const_uint = cython.address(pixels[y + j - 3, x - 3])
                    for i in range(8):
                        window[8 * j + i] = source[i]
                for i in range(56):
                    dots[i] = _project_chroma(window[i], red, blue)
                box_dot: cython.int = 0
                for i in range(9):
                    box_dot += dots[8 * (2 + i // 3) + 2 + i % 3]
                norm: cython.int = red * red + blue * blue
                if box_dot < 4 * norm:  # under four pixels' worth
                    continue
                cells[cell, 4] += 1
                stronger_count: cython.int = 0
                for i in range(56):
                    stronger_count += (7 * dots[i] > 8 * norm) & (i & 7 != 7)
                if not stronger_count:
                    for i in range(3):
                        cells[cell, i] += rgba >> 8 * i & 255
                    cells[cell, 3] += 1
    sums = totals.take(totals[:, 3].nonzero()[0], 0)
    result = sums / sums[:, 3:4]
    result[:, 3], result[:, 4] = 255, sums[:, 3] * step * step
    return result
