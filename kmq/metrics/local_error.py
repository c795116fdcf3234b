# cython: infer_types=True
# ruff: noqa: C901
"""Maximum local errors per 8×8 block, by box filters and ridge detection in CIELAB.

A score is an average and can hide one lost marker or banding. So this compares the mean colours of
3×3 squares (spot), 12×12 (patch), and 7×7 where the source is smooth (band). It also finds what
means hide: the error of a pixel near a flat area (dot), the contrast of a thin line that lost half
of it (line), and the mean lightness error of a 5×5 square in a noise-free area (shade).

CIELAB is slow, so an error is computed only where an upper bound in sRGB exceeds its threshold.
A `kind` indexes (spot, patch, band, dot, line, shade). A block is *stale* if it changed since the
last measurement. `maps` has the source's per-pixel sensitivity flags for each background.
"""

from __future__ import annotations

import cython
from cython.cimports.kmq.metrics.blocks import DIFFERS, HAS_ALPHA, STALE, BlockMap, PixelReader
from cython.cimports.kmq.metrics.color_space import LabCache, composite_channel, to_lab
from cython.cimports.kmq.metrics.sensitivity import IN_LINE, NEAR_FLAT, NOISE_FREE, SMOOTH
from cython.cimports.libc.math import sqrtf
from cython.cimports.libc.string import memcpy, memset

from kmq.arrays import FloatArray, UInt8Array
from kmq.metrics import tolerance
from kmq.metrics.blocks import ImagePair
from kmq.metrics.tiles import BACKGROUNDS

_DOT = cython.declare(cython.int, tolerance.DOT)
_LINE = cython.declare(cython.int, tolerance.LINE)
_MARGIN = cython.declare(cython.int, 24)  # pixels; covers a line, and the sensitivity map's filters
_LINE_LENGTH = cython.declare(cython.int, 16)  # minimum, in pixels
# For each kind of error: the side of the square it reads, and the sensitivity flag it requires.
_SIDES = cython.declare("int[6]", [3, 12, 7, 1, 5, 5])
_FLAGS = cython.declare("int[6]", [0, 0, SMOOTH, NEAR_FLAT, IN_LINE, NOISE_FREE])


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _filter_box(row: cython.p_float, side: cython.Py_ssize_t, means: cython.p_float) -> cython.void:
    """Write the means of the 32 squares of `side` pixels that are centred on `row` of a window."""
    column_sums = cython.declare("float[48]")
    scale: cython.float = 1.0 / (side * side)
    for x in range(48):
        total: cython.float = 0
        for i in range(side):
            total += row[48 * (i - (side >> 1)) + x]
        column_sums[x] = total
    for x in range(32):
        total = 0
        for i in range(side):
            total += column_sums[8 + x + i - (side >> 1)]
        means[x] = total * scale


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _compute_box_means(row: cython.p_float, side: cython.int, means: cython.p_float) -> cython.void:
    """Call `_filter_box` with `side` as a constant, without which it would not vectorize."""
    if side == 12:
        _filter_box(row, 12, means)
    elif side == 7:
        _filter_box(row, 7, means)
    elif side == 5:
        _filter_box(row, 5, means)
    elif side == 3:
        _filter_box(row, 3, means)
    else:
        _filter_box(row, 1, means)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _compute_error_bound(r: cython.float, g: cython.float, b: cython.float) -> cython.float:
    """Return an upper bound on the squared CIELAB error of a change by (r, g, b) sRGB levels."""
    luma_scale: cython.float = 0.6**2 / 3
    chroma_scale: cython.float = 1.45**2 / 3
    chroma: cython.float = (r - g) * (r - g) + (g - b) * (g - b) + (b - r) * (b - r)
    return luma_scale * (r + g + b) * (r + g + b) + chroma_scale * chroma


@cython.final
@cython.cclass
class LocalErrorMeter:
    """Writes the CIELAB errors that exceed the 6 `thresholds` to (6, block rows, columns) `errors`.

    If `maximum_only`, the thresholds rise together as errors are found. Then only the error that is
    the largest relative to its threshold is certain to be written.
    """

    source: PixelReader
    result: PixelReader
    blocks: BlockMap
    cache: LabCache
    maps: list[UInt8Array]
    sensitivity_map = cython.declare("const unsigned char[:, ::1]")
    errors = cython.declare("float[:, :, ::1]")
    thresholds = cython.declare("float[6]")
    maximum_only: cython.bint
    # The window: the current cell of 32×32 pixels, with margins of 6 rows and 8 columns.
    top: cython.int
    left: cython.int
    pixels = cython.declare("unsigned int[2][44][48]")  # source and result
    colors = cython.declare("float[3][44][48]")  # of the source, in sRGB levels
    deltas = cython.declare("float[3][44][48]")  # result − source
    bounds = cython.declare("float[44][48]")  # on each pixel's CIELAB error
    row_bounds = cython.declare("float[45]")  # prefix sums of each row's largest bound
    lightness_deltas = cython.declare("float[44][48]")  # computed on demand
    has_lightness = cython.declare("unsigned char[44]")  # by row

    def __init__(
        self, pair: ImagePair, blocks: BlockMap, maps: list[UInt8Array], errors: FloatArray
    ) -> None:
        self.source = PixelReader(pair.source, pair.space)
        self.result = PixelReader(pair.result, pair.space)
        self.blocks, self.maps, self.errors = blocks, maps, errors

    def measure_rows(
        self, start: cython.int, stop: cython.int, thresholds: list[float], maximum_only: bool
    ) -> None:
        """Update the errors near stale blocks, in the pixel rows from `start` to `stop`."""
        self.thresholds[:], self.maximum_only, width = thresholds, maximum_only, self.source.width
        for index in range(2):
            self.sensitivity_map = self.maps[index % len(self.maps)]
            self.cache, required = LabCache(BACKGROUNDS[index]), STALE | HAS_ALPHA * index
            with cython.nogil:
                for y in range(start, stop, 32):
                    if required & ~self.blocks.combine_flags(y, 0, 32, width, _MARGIN):
                        continue
                    for x in range(0, width, 32):
                        if not required & ~self.blocks.combine_flags(y, x, 32, 32, _MARGIN):
                            self.top, self.left = y, x
                            self._measure_cell(index == 0)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _measure_cell(self, clears_errors: cython.bint) -> cython.void:
        """Record the errors of the current cell, replacing its old ones if `clears_errors`."""
        flags = cython.declare("unsigned char[32]")
        bounds = cython.declare("float[32]")
        height = min(32, self.source.height - self.top)
        width = min(32, self.source.width - self.left)
        for kind in range(6 if clears_errors else 0):
            for y in range(self.top >> 3, (self.top + height + 7) >> 3):
                for x in range(self.left >> 3, (self.left + width + 7) >> 3):
                    if self.errors[kind, y, x]:  # a write would make untouched memory resident
                        self.errors[kind, y, x] = 0
        if not self.blocks.combine_flags(self.top, self.left, 32, 32, 6) & DIFFERS:
            return
        self._read_window(height + 12)
        memset(flags, 0, 32)
        for y in range(6, 6 + height):
            if self.row_bounds[y + 6] == self.row_bounds[y - 6]:
                continue
            memcpy(flags, cython.address(self.sensitivity_map[self.top + y - 6, self.left]), width)
            row_flags: cython.uchar = 0
            for x in range(32):
                row_flags |= flags[x]
            for kind in range(6):
                # The error of a mean is at most the mean of the bounds. A line's contrast takes at
                # most twice each of the 25 pixels in its square.
                side, first = _SIDES[kind], y - (_SIDES[kind] >> 1)
                threshold = self.thresholds[kind] / (2 * 25 if kind == _LINE else 1)
                row_sum = self.row_bounds[first + side] - self.row_bounds[first]
                if _FLAGS[kind] & ~row_flags or row_sum <= side * threshold:
                    continue
                _compute_box_means(self.bounds[y], side, bounds)
                may_exceed: cython.int = 0
                for x in range(32):
                    may_exceed |= (bounds[x] > threshold) & (_FLAGS[kind] & ~flags[x] == 0)
                if may_exceed and kind <= _DOT:
                    self._measure_means(kind, y, width, flags)
                elif may_exceed:
                    self._measure_lightness(kind, y, width, flags)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _read_window(self, height: cython.int) -> cython.void:
        """Fill the first `height` rows of the window."""
        background = self.cache.background
        for y in range(height):
            source, result, self.has_lightness[y] = self.pixels[0][y], self.pixels[1][y], False
            self.source.read_row(self.top + y - 6, self.left - 8, 48, source)
            self.result.read_row(self.top + y - 6, self.left - 8, 48, result)
            bound: cython.float = 0
            for x in range(48):
                for c in range(3):
                    color = composite_channel(source[x], c, background)
                    self.colors[c][y][x] = color
                    self.deltas[c][y][x] = composite_channel(result[x], c, background) - color
                r, g, b = self.deltas[0][y][x], self.deltas[1][y][x], self.deltas[2][y][x]
                self.bounds[y][x] = sqrtf(_compute_error_bound(r, g, b))
                bound = max(bound, self.bounds[y][x])
            self.row_bounds[y + 1] = self.row_bounds[y] + bound

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _record(
        self, kind: cython.int, y: cython.int, x: cython.int, error: cython.float
    ) -> cython.void:
        """Keep `error`, of window row `y` and cell column `x`, if it exceeds its threshold."""
        if error > self.thresholds[kind]:
            row, column = (self.top + y - 6) >> 3, (self.left + x) >> 3
            self.errors[kind, row, column] = max(self.errors[kind, row, column], error)
            ratio = 0.999 * error / self.thresholds[kind]  # under 1, so that a near tie is recorded
            for k in range(6 if self.maximum_only and ratio > 1 else 0):
                self.thresholds[k] *= ratio

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _measure_means(
        self, kind: cython.int, y: cython.int, width: cython.int, flags: cython.p_uchar
    ) -> cython.void:
        """Record the spot, patch, band or dot errors of window row `y`."""
        deltas = cython.declare("float[3][32]")
        colors = cython.declare("float[3][32]")
        is_suspect = cython.declare("int[32]")
        rgb = cython.declare("float[2][3]")
        lab = cython.declare("float[2][3]")
        threshold = self.thresholds[kind] * self.thresholds[kind]
        suspect_count: cython.int = 0
        for c in range(3):
            _compute_box_means(self.deltas[c][y], _SIDES[kind], deltas[c])
        for x in range(32):
            bound = _compute_error_bound(deltas[0][x], deltas[1][x], deltas[2][x])
            is_suspect[x] = (bound > threshold) & (_FLAGS[kind] & ~flags[x] == 0)
            suspect_count += is_suspect[x]
        if not suspect_count:
            return
        for c in range(3):
            _compute_box_means(self.colors[c][y], _SIDES[kind], colors[c])
        for x in range(width):
            if is_suspect[x]:
                for c in range(3):
                    rgb[0][c], rgb[1][c] = colors[c][x], colors[c][x] + deltas[c][x]
                to_lab(rgb[0], lab[0])
                to_lab(rgb[1], lab[1])
                dl, da, db = lab[0][0] - lab[1][0], lab[0][1] - lab[1][1], lab[0][2] - lab[1][2]
                chroma = (da * da + db * db) / (4 if kind == _DOT else 1)
                self._record(kind, y, x, sqrtf(dl * dl + chroma))

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _measure_lightness(
        self, kind: cython.int, y: cython.int, width: cython.int, flags: cython.p_uchar
    ) -> cython.void:
        """Record the line or shade errors of window row `y`."""
        means = cython.declare("float[32]")
        for row in range(y - 2, y + 3):
            for x in range(6, 6 if self.has_lightness[row] else 42):
                delta: cython.float = 0
                if self.pixels[0][row][x] != self.pixels[1][row][x]:
                    delta = self.cache.convert(self.pixels[1][row][x])[0]
                    delta -= self.cache.convert(self.pixels[0][row][x])[0]
                self.lightness_deltas[row][x] = delta
            self.has_lightness[row] = True
        deltas = self.lightness_deltas[y]
        if kind != _LINE:
            _compute_box_means(deltas, _SIDES[kind], means)
            for x in range(width):
                if abs(means[x]) > self.thresholds[kind] and flags[x] & NOISE_FREE:
                    self._record(kind, y, x, abs(means[x]))
            return
        for x in range(width):
            for is_vertical in range(2 if flags[x] & IN_LINE else 0):
                # A line can lose half its contrast only if the errors across it are as large.
                offset = 2 if is_vertical else 2 * 48
                sides = deltas[x + 8 - offset] + deltas[x + 8 + offset]
                if abs(2 * deltas[x + 8] - sides) > self.thresholds[kind]:
                    error = self._measure_lost_line(self.top + y - 6, self.left + x, is_vertical)
                    self._record(kind, y, x, error)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _measure_ridge(
        self, y: cython.int, x: cython.int, is_vertical: cython.int, surplus: cython.p_float
    ) -> cython.float:
        """Return the source's signed contrast at (`y`, `x`) against the pixels 2 to each side.

        `surplus` receives the result's contrast minus half the source's; negative means lost.
        """
        lightness = cython.declare("float[2][3]")  # source and result, across the line
        for i in range(3):
            row: cython.int = y if is_vertical else y + 2 * i - 2
            column: cython.int = x + 2 * i - 2 if is_vertical else x
            lightness[0][i] = self.cache.convert(self.source.read_pixel(row, column))[0]
            lightness[1][i] = self.cache.convert(self.result.read_pixel(row, column))[0]
        a: cython.float = lightness[0][1] - lightness[0][0]
        b: cython.float = lightness[0][1] - lightness[0][2]
        retained: cython.float = 2 * lightness[1][1] - lightness[1][0] - lightness[1][2]
        surplus[0] = (retained if a > 0 else -retained) - abs(a + b) / 2
        return 0 if a * b <= 0 else min(a, b) if a > 0 else max(a, b)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _measure_lost_line(
        self, y: cython.int, x: cython.int, is_vertical: cython.int
    ) -> cython.float:
        """Return the contrast of the strongest lost line through (`y`, `x`), or else 0."""
        ridges = cython.declare("float[31]")
        surpluses = cython.declare("float[31]")
        contrast: cython.float = self._measure_ridge(y, x, is_vertical, surpluses)
        minimum: cython.float = max(self.thresholds[_LINE], self.errors[_LINE, y >> 3, x >> 3])
        if abs(contrast) <= minimum or surpluses[0] >= 0:
            return 0
        for i in range(2 * _LINE_LENGTH - 1):
            row: cython.int = y + (i + 1 - _LINE_LENGTH) * is_vertical
            column: cython.int = x + (i + 1 - _LINE_LENGTH) * (1 - is_vertical)
            ridge: cython.float = self._measure_ridge(
                row, column, is_vertical, cython.address(surpluses[i])
            )
            ridges[i] = ridge if contrast > 0 else -ridge
        max_contrast: cython.float = 0
        for start in range(_LINE_LENGTH):
            min_ridge: cython.float = abs(contrast)
            surplus: cython.float = 0
            for i in range(start, start + _LINE_LENGTH):
                min_ridge, surplus = min(min_ridge, ridges[i]), surplus + surpluses[i]
            max_contrast = max(max_contrast, min_ridge if surplus < 0 else 0)
        return max_contrast
