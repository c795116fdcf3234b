# cython: infer_types=True
# ruff: noqa: C901
"""Builds a source's sensitivity map with Gaussian high-pass, ridge and min/max filters.

Each pixel gets the flags `SMOOTH`, `NOISE_FREE`, `NEAR_FLAT` and `IN_LINE`, and above those the
contrast class of the faintest nearby line. A region's planes are flattened so that each filter is
one long loop; values that wrap around a row's end land in the margin.
"""

from __future__ import annotations

import cython
import numpy as np
from cython.cimports.kmq.metrics.blocks import HAS_ALPHA, HAS_EDGE, STALE, BlockMap, PixelReader
from cython.cimports.kmq.metrics.color_space import LabCache, composite_channel
from cython.cimports.kmq.metrics.sensitivity import (
    CONTRAST_SHIFT,
    IN_LINE,
    NEAR_FLAT,
    NOISE_FREE,
    SMOOTH,
)
from cython.cimports.libc.string import memcmp, memcpy, memset
from numpy.typing import NDArray

from kmq.arrays import IndexArray, UInt8Array
from kmq.metrics.blocks import ImagePair
from kmq.metrics.tiles import BACKGROUNDS

LINE_CONTRASTS = np.append(0, 0.25 * 1.48 ** np.arange(15))  # minimum per class, in CIELAB L

_MARGIN = cython.declare(cython.int, 20)  # pixels around a region, for the longest chain of filters
_LIGHTNESS_SCALE = cython.declare(cython.int, 256)  # fixed-point steps per unit of CIELAB L
_CLASS_BOUNDS = cython.declare("unsigned char[15]")  # of classes 1 to 15, in quarter units
_CLASS_BOUNDS[:] = np.ceil(4 * LINE_CONTRASTS[1:]).astype(int).tolist()


def _make_gaussian(sigma: float) -> list[float]:
    """Return the taps from the centre to a radius of 4 × `sigma`."""
    taps = np.exp(-0.5 * (np.arange(round(4 * sigma) + 1) / sigma) ** 2)
    return [*taps / (2 * taps.sum() - 1)]


_LUMA_WEIGHTS = cython.declare("float[3]", [0.299, 0.587, 0.114])
_FINE_TAPS = cython.declare("float[6]")
_WIDE_TAPS = cython.declare("float[7]")
_FINE_TAPS[:], _WIDE_TAPS[:] = _make_gaussian(1.2), _make_gaussian(1.5)


def is_near_flat(flags: IndexArray) -> NDArray[np.bool]:
    return flags & int(NEAR_FLAT) > 0


def is_noise_free(flags: IndexArray) -> NDArray[np.bool]:
    return flags & int(NOISE_FREE) > 0


def get_line_class(flags: IndexArray) -> IndexArray:
    """Return indices into `LINE_CONTRASTS`."""
    return flags >> int(CONTRAST_SHIFT)


def merge_sensitivity_maps(dark: UInt8Array, light: UInt8Array) -> UInt8Array:
    """Return the union of the maps for two backgrounds, keeping the fainter line class."""
    step = np.uint8(1 << CONTRAST_SHIFT)  # subtracting it wraps class 0 (no line) to the highest
    mask = step - np.uint8(1)
    line_class: UInt8Array = (np.minimum(dark - step, light - step) + step) & ~mask
    return line_class | (dark | light) & mask


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _to_quarters(contrast: cython.short) -> cython.uchar:
    """Convert a fixed-point contrast to quarter units, rounding up from a tenth of a unit."""
    quarters: cython.short = cython.cast(cython.short, contrast + 40) >> 6
    minimum: cython.short = 0
    maximum: cython.short = 255
    return max(minimum, min(maximum, quarters))


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _blur(
    center: cython.p_const_float, step: cython.int, taps: cython.p_const_float, radius: cython.int
) -> cython.float:
    """Return the convolution at `center` with symmetric `taps`, along stride `step`."""
    total: cython.float = taps[0] * center[0]
    for k in range(1, radius + 1):
        total += taps[k] * (center[-k * step] + center[k * step])
    return total


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _filter_extremum(
    plane: cython.p_uchar,
    count: cython.int,
    step: cython.int,
    window: cython.int,
    is_maximum: cython.bint,
) -> cython.void:
    """Replace each value by the extremum of the `window` values from it, along stride `step`."""
    covered: cython.int = 1
    while covered < window:
        offset: cython.Py_ssize_t = min(covered, window - covered) * step
        for i in range(count - offset):
            a, b = plane[i], plane[i + offset]
            plane[i] = max(a, b) if is_maximum else min(a, b)
        covered *= 2


@cython.final
@cython.cclass
class SensitivityMapper:
    """Writes the (height, width) sensitivity map of a source on each background to `maps`."""

    source: PixelReader
    blocks: BlockMap
    cache: LabCache
    maps: list[UInt8Array]
    first_map = cython.declare("unsigned char[:, ::1]")
    output = cython.declare("unsigned char[:, ::1]")
    # The planes of one region, which is at most a tile of 128×256 pixels and its margin.
    stride: cython.int
    count: cython.int
    floats = cython.declare("float[:, ::1]")  # luma, and two horizontally blurred planes
    lightness = cython.declare("short[::1]")
    masks = cython.declare("unsigned char[:, ::1]")  # smooth, flat, 2 of lines, and a spare one

    def __init__(self, pair: ImagePair, blocks: BlockMap, maps: list[UInt8Array]) -> None:
        self.source = PixelReader(pair.source, pair.space)
        self.blocks, self.maps, self.first_map = blocks, maps, maps[0]
        size = (min(128, self.source.height) + 2 * _MARGIN) * (256 + 2 * _MARGIN)
        self.floats, self.lightness = np.empty((3, size), np.float32), np.empty(size, np.int16)
        self.masks = np.empty((5, size), np.uint8)

    def map_rows(self, start: cython.int, stop: cython.int) -> None:
        """Update the maps near stale blocks, in the pixel rows from `start` to `stop`."""
        for index in range(len(self.maps)):
            self.output, self.cache = self.maps[index], LabCache(BACKGROUNDS[index])
            with cython.nogil:
                for top in range(start, stop, 128):
                    for left in range(0, self.source.width, 256):
                        self._map_tile(top, left, index == 1)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _map_tile(
        self, tile_top: cython.int, tile_left: cython.int, is_second: cython.bint
    ) -> cython.void:
        """Fill the tile's stale 32×32 cells, filtering the bounding box of those that need it."""
        tile_bottom: cython.int = min(self.source.height, tile_top + 128)
        tile_right: cython.int = min(self.source.width, tile_left + 256)
        top, left, bottom, right = tile_bottom, tile_right, 0, 0  # empty
        for y in range(tile_top, tile_bottom, 32):
            for x in range(tile_left, tile_right, 32):
                flags: cython.int = self.blocks.combine_flags(y, x, 32, 32, _MARGIN)
                if not flags & STALE:
                    continue
                if flags & HAS_EDGE and (flags & HAS_ALPHA or not is_second):
                    top, bottom = min(top, y), min(tile_bottom, y + 32)
                    left, right = min(left, x), max(right, min(tile_right, x + 32))
                    continue
                for row in range(y, min(tile_bottom, y + 32)):
                    cell, width = cython.address(self.output[row, x]), min(32, tile_right - x)
                    if is_second:  # the second map differs from the first only near alpha
                        memcpy(cell, cython.address(self.first_map[row, x]), width)
                    else:
                        memset(cell, SMOOTH | NOISE_FREE | NEAR_FLAT, width)
        if top < bottom:
            self.stride = right - left + 2 * _MARGIN
            self.count = (bottom - top + 2 * _MARGIN) * self.stride
            self._find_smooth(top - _MARGIN, left - _MARGIN)
            self._find_flat()
            self._find_lines(cython.address(self.masks[2, 0]), 1, self.stride)
            self._find_lines(cython.address(self.masks[3, 0]), self.stride, 1)
            for y in range(top, bottom):
                self._write_row(y - top, cython.address(self.output[y, left]))

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _find_smooth(self, top: cython.int, left: cython.int) -> cython.void:
        """Read the region's lightness, and flag it by the RMS of the high-passed luma.

        `SMOOTH` is under 2 levels and `NOISE_FREE` under 0.5. Each stage keeps its last row of
        output, which stays valid while the source rows that it depends on repeat.
        """
        pixels = cython.declare("unsigned int[2][296]")  # this row and the last, alternating
        rows = cython.declare("float[4][296]")  # the last row of each of `floats`, and the detail
        lightness = cython.declare("short[296]")
        flags = cython.declare("unsigned char[296]")
        max_smooth: cython.float = 4.001  # squared, with a margin so that rounding misses no pixel
        max_noise: cython.float = 0.2501
        width: cython.int = self.stride
        repeat_count: cython.int = 0
        for y in range(self.count // width):
            self.source.read_row(top + y, left, width, pixels[y & 1])
            is_repeat: cython.bint = y > 0 and memcmp(pixels[0], pixels[1], 4 * width) == 0
            repeat_count = repeat_count + 1 if is_repeat else 0
            if not is_repeat:
                row, background = pixels[y & 1], self.cache.background
                previous: cython.uint = ~row[0]
                for x in range(width):
                    if row[x] != previous:  # convert each run once
                        previous, value = row[x], self.cache.convert(row[x])[0]
                        scaled = cython.cast(cython.short, _LIGHTNESS_SCALE * value)
                    lightness[x] = scaled
                for x in range(width):
                    total: cython.float = 0
                    for c in range(3):
                        total += _LUMA_WEIGHTS[c] * composite_channel(row[x], c, background)
                    rows[0][x] = total
                for x in range(5, width - 5):
                    rows[1][x] = _blur(cython.address(rows[0][x]), 1, _FINE_TAPS, 5)
            memcpy(cython.address(self.lightness[y * width]), lightness, 2 * width)
            memcpy(cython.address(self.floats[0, y * width]), rows[0], 4 * width)
            memcpy(cython.address(self.floats[1, y * width]), rows[1], 4 * width)
            if repeat_count <= 10 <= y:
                luma = cython.address(self.floats[0, (y - 5) * width])
                blurred = cython.address(self.floats[1, (y - 5) * width])
                for x in range(5, width - 5):
                    detail: cython.float = _blur(cython.address(blurred[x]), width, _FINE_TAPS, 5)
                    rows[3][x] = (luma[x] - detail) * (luma[x] - detail)
                for x in range(12, width - 12):
                    rows[2][x] = _blur(cython.address(rows[3][x]), 1, _WIDE_TAPS, 6)
            if y >= 10:
                memcpy(cython.address(self.floats[2, (y - 5) * width]), rows[2], 4 * width)
            if repeat_count <= 22 <= y:
                blurred = cython.address(self.floats[2, (y - 11) * width])
                for x in range(12, width - 12):
                    rows[3][x] = _blur(cython.address(blurred[x]), width, _WIDE_TAPS, 6)
                for x in range(12, width - 12):
                    flags[x] = (rows[3][x] < max_smooth) * SMOOTH
                    flags[x] |= (rows[3][x] < max_noise) * NOISE_FREE
            if y >= 22:
                memcpy(cython.address(self.masks[0, (y - 11) * width]), flags, width)
        _filter_extremum(cython.address(self.masks[0, 0]), self.count, 1, 15, False)
        _filter_extremum(cython.address(self.masks[0, 0]), self.count, width, 15, False)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _find_flat(self) -> cython.void:
        """Flag `NEAR_FLAT` within 4 pixels of a 3×3 square that spans half a unit of lightness."""
        # Conversion to sRGB can round one step into two.
        max_range: cython.short = _LIGHTNESS_SCALE >> self.source.converter.is_identity
        values: cython.p_const_short = cython.address(self.lightness[0])
        flat = cython.address(self.masks[1, 0])
        width: cython.Py_ssize_t = self.stride
        for i in range(width + 1, self.count - width - 1):
            low: cython.short = values[i]
            high: cython.short = low
            for k in range(9):
                value: cython.short = values[i + (k // 3 - 1) * width + k % 3 - 1]
                low, high = min(low, value), max(high, value)
            flat[i] = NEAR_FLAT if cython.cast(cython.short, high - low) <= max_range else 0
        _filter_extremum(flat, self.count, 1, 9, True)
        _filter_extremum(flat, self.count, width, 9, True)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _find_lines(
        self, lines: cython.p_uchar, cross_step: cython.Py_ssize_t, line_step: cython.int
    ) -> cython.void:
        """Write the contrast, in quarter units, of the strongest 16-pixel line through each pixel.

        A pixel's value is stored 16 × `line_step` before it.
        """
        values: cython.p_const_short = cython.address(self.lightness[0])
        dark_lines = cython.address(self.masks[4, 0])
        count: cython.Py_ssize_t = self.count
        for i in range(2 * cross_step, count - 2 * cross_step):
            a: cython.short = values[i] - values[i - 2 * cross_step]
            b: cython.short = values[i] - values[i + 2 * cross_step]
            lines[i], dark_lines[i] = _to_quarters(min(a, b)), _to_quarters(-max(a, b))
        _filter_extremum(lines, count, line_step, 16, False)
        _filter_extremum(dark_lines, count, line_step, 16, False)
        for i in range(count):
            lines[i] = max(lines[i], dark_lines[i])
        _filter_extremum(lines, count, line_step, 17, True)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _write_row(self, y: cython.int, output: cython.p_uchar) -> cython.void:
        """Combine `masks` into the flags of row `y` of the region, without its margin."""
        flags = cython.declare("unsigned char[256]")  # local, so that it aliases nothing
        width: cython.Py_ssize_t = self.stride
        # Each extremum filter has moved its plane back by its radius.
        start: cython.Py_ssize_t = (y + _MARGIN) * width + _MARGIN
        smooth = cython.address(self.masks[0, start - 7 * (width + 1)])
        flat = cython.address(self.masks[1, start - 4 * (width + 1)])
        vertical = cython.address(self.masks[2, start - 16 * width])
        horizontal = cython.address(self.masks[3, start - 16])
        for x in range(width - 2 * _MARGIN):
            faintest: cython.uchar = 255  # contrast − 1, which wraps 0 (no line) to the highest
            for k in range(-2, 3, 2):
                faintest = min(faintest, cython.cast(cython.uchar, vertical[x + k] - 1))
                faintest = min(faintest, cython.cast(cython.uchar, horizontal[x + k * width] - 1))
            contrast: cython.uchar = faintest + 1
            line_class: cython.uchar = 0
            for k in range(15):
                line_class += contrast >= _CLASS_BOUNDS[k]
            in_line: cython.uchar = IN_LINE if vertical[x] | horizontal[x] else 0
            flags[x] = smooth[x] | flat[x] | in_line | line_class << CONTRAST_SHIFT
        memcpy(output, flags, width - 2 * _MARGIN)
