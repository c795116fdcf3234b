# cython: infer_types=True
# ruff: noqa: C901
"""SSIMULACRA2 kernels for three scales at a time: XYB conversion, Gaussian blur, SSIM and edges.

Errors are summed per cell of 16×32 samples of a scale. A cell converts the 8×8 blocks that it
needs into the planes of its tile, where its neighbours reuse them. Images are downscaled as linear
cone responses (LMS), padded to 4 floats so that a pixel is one vector.

The loops have fixed shapes so that compilers vectorize them. Constants are typed, because Cython
would widen literals to double. ssimulacra2.py combines the results.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import cython
import numpy as np
from cython.cimports.kmq.metrics.blocks import (
    DIFFERS,
    HAS_ALPHA,
    HAS_EDGE,
    STALE,
    BlockMap,
    PixelReader,
)
from cython.cimports.kmq.metrics.color_space import composite_channel
from cython.cimports.libc.string import memcpy, memset

from kmq.metrics.blocks import ImagePair
from kmq.metrics.tiles import BACKGROUNDS

if TYPE_CHECKING:
    from kmq.metrics.ssimulacra2 import Ssimulacra2

CELL_HEIGHT, CELL_WIDTH = 16, 32


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _f(value: cython.float) -> cython.float:
    """Cast a literal to single precision."""
    return value


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _apply_cone_response(lms: cython.p_float, output: cython.p_float) -> cython.void:
    """Write the biased cube roots of the 88 values of `lms`, at a stride of 4."""
    biased = cython.declare("float[88]")
    roots = cython.declare("float[88]")
    # Separate loops shorten the dependency chains, so that the divisions overlap.
    for i in range(88):
        biased[i] = max(lms[4 * i], _f(0)) + _f(0.0037930733)
    for i in range(88):  # a rational fit within 2%
        x: cython.float = biased[i]
        numerator: cython.float = _f(0.1093) + x * (_f(21.006) + x * _f(105.63))
        roots[i] = numerator / (_f(1) + x * (_f(53.348) + x * _f(74.458)))
    for i in range(88):  # one step of Halley's method
        x = biased[i]
        cube: cython.float = roots[i] * roots[i] * roots[i]
        output[i] = roots[i] * (cube + x + x) / (cube + cube + x) - _f(0.15595420)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _blur(center: cython.p_const_float, step: cython.int) -> cython.float:
    """Apply a Gaussian of σ = 1.5 along `step`, matching the reference's recursive filter."""
    return (
        _f(0.264622) * center[0]
        + _f(0.212929) * (center[-step] + center[step])
        + _f(0.109335) * (center[-2 * step] + center[2 * step])
        + _f(0.036011) * (center[-3 * step] + center[3 * step])
        + _f(0.009414) * (center[-4 * step] + center[4 * step])
    )


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _to_fourth_power(value: cython.float) -> cython.float:
    square: cython.float = value * value + _f(1e-18)  # avoids slow subnormal numbers
    return square * square


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _sum_cell_errors(
    source: cython.p_const_float,
    top: cython.int,
    left: cython.int,
    height: cython.int,
    width: cython.int,
    sums: cython.p_float,
) -> cython.void:
    """Write the six error sums of the cell at (`top`, `left`) of a `height`×`width` plane.

    They are structural dissimilarity, added edges and lost detail, then their fourth powers.
    `source` points into `ScaleComparer.planes`, 4 samples (the blur radius) above and to the left
    of the cell. Samples outside the plane count as 0.
    """
    # Planes: source, result, the sum of their squares, and their squared difference.
    planes = cython.declare("float[4][24][40]")
    vertical = cython.declare("float[4][40]")
    errors = cython.declare("float[6][32]")
    zero: cython.float = 0
    one: cython.float = 1
    changed_rows: cython.uint = 0  # one bit per row
    x: cython.int  # as wide as a float, which its comparisons need to vectorize
    for y in range(24):
        stop: cython.int = width - left + 4 if 0 <= top + y - 4 < height else 0
        differs: cython.int = 0
        for x in range(40):
            is_inside: cython.bint = (x >= 4 - left) & (x < stop)
            p: cython.float = source[288 * y + x]
            q: cython.float = source[288 * (3 * 280 + y) + x]  # the result
            p, q = p if is_inside else zero, q if is_inside else zero
            planes[0][y][x], planes[1][y][x] = p, q
            planes[2][y][x], planes[3][y][x] = p * p + q * q, (p - q) * (p - q)
            differs |= p != q
        changed_rows |= differs << y
    memset(errors, 0, cython.sizeof(errors))
    for y in range(min(16, height - top)):
        if not changed_rows >> y & 511:
            continue
        for m in range(4):
            for x in range(40):
                vertical[m][x] = _blur(cython.address(planes[m][y + 4][x]), 40)
        for x in range(32):
            mean_p: cython.float = _blur(cython.address(vertical[0][x + 4]), 1)
            mean_q: cython.float = _blur(cython.address(vertical[1][x + 4]), 1)
            bias: cython.float = (mean_p - mean_q) * (mean_p - mean_q)  # squared
            squares = _blur(cython.address(vertical[2][x + 4]), 1)
            variance = squares - (mean_p * mean_p + mean_q * mean_q)
            diff_var = _blur(cython.address(vertical[3][x + 4]), 1) - bias
            dssim: cython.float = bias + (one - bias) * diff_var / (variance + _f(0.0009))
            dssim = dssim if dssim > zero else zero
            detail: cython.float = abs(planes[0][y + 4][x + 4] - mean_p)
            edge: cython.float = (abs(planes[1][y + 4][x + 4] - mean_q) - detail) / (one + detail)
            added: cython.float = edge if edge > zero else zero
            lost: cython.float = added - edge
            errors[0][x] += dssim
            errors[1][x] += added
            errors[2][x] += lost
            errors[3][x] += _to_fourth_power(dssim)
            errors[4][x] += _to_fourth_power(added)
            errors[5][x] += _to_fourth_power(lost)
    for m in range(6):
        total: cython.float = 0
        for x in range(min(32, width - left)):
            total += errors[m][x]
        sums[m] = total


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _copy_square(plane: cython.p_float, samples: cython.p_float, side: cython.int) -> cython.void:
    """Copy (`side`, `side`) `samples` into `ScaleComparer.planes`."""
    for y in range(side):
        memcpy(cython.address(plane[288 * y]), cython.address(samples[side * y]), 4 * side)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _downscale_square(
    lms: cython.p_float, side: cython.int, height: cython.int, width: cython.int
) -> cython.void:
    """Append the 2×2 means of (`side`, `side`, 4) `lms`, repeating an odd `height` or `width`."""
    mean = cython.declare("float[4]")
    for y in range(side >> 1):
        below = 4 * side if 2 * y + 1 < height else 0
        for x in range(side >> 1):
            pixel, right = cython.address(lms[8 * (y * side + x)]), 4 if 2 * x + 1 < width else 0
            for k in range(4):
                total = pixel[k] + pixel[below + k]
                mean[k] = _f(0.25) * (total + (pixel[right + k] + pixel[below + right + k]))
            memcpy(cython.address(lms[4 * (side * side + y * (side >> 1) + x)]), mean, 16)


@cython.final
@cython.cclass
class ScaleComparer:
    """Updates the error sums of `state` for up to three scales from `first_scale` (0 or 3).

    Its `coarse` image is the output of the first three scales, and the input of the others.
    """

    source: PixelReader
    result: PixelReader
    blocks: BlockMap
    curves = cython.declare("float[3][257][4]")
    coarse = cython.declare("float[:, :, :, ::1]")
    sums = cython.declare("float *[3]")  # by scale
    channel_counts = cython.declare("int[3]")
    first_scale: cython.int
    height: cython.int  # in samples of `first_scale`, like all coordinates
    width: cython.int
    background_index: cython.int
    background: cython.float
    palette = cython.declare("float[256][4]")  # LMS
    # A converted block is 8×8, 4×4 and 2×2 samples of each XYB channel; Y ends with the mean LMS.
    converted = cython.declare("float[2][3][88]")  # the last non-flat and the last flat block
    flat_color: cython.longlong  # of the last flat block, or -1
    # The current tile is 128×256 samples, with a margin of 16: the blur radius at the third scale.
    top: cython.int  # of the margin
    left: cython.int
    is_converted = cython.declare("unsigned char[20][36]")  # by block
    planes = cython.declare("float[::1]")  # (2 images, 3 channels, 160 + 80 + 40 rows, 288)

    @cython.locals(curves="float[:, :, ::1]", sums="float[:, :, :, :, ::1]")
    def __init__(self, state: Ssimulacra2, pair: ImagePair, blocks: BlockMap, scale: int) -> None:
        self.source, self.result = PixelReader(pair.source), PixelReader(pair.result)
        self.blocks, self.coarse, curves = blocks, state.coarse, state.curves
        memcpy(self.curves, cython.address(curves[0, 0, 0]), cython.sizeof(self.curves))
        self.first_scale, (self.height, self.width) = scale, state.sizes[scale]
        self.planes = np.empty(2 * 3 * 280 * 288, np.float32)
        for i, sums in enumerate(state.sums[scale : scale + 3]):
            self.sums[i] = cython.address(sums[0, 0, 0, 0, 0])
            self.channel_counts[i] = sums.shape[3]

    def compare_rows(self, start: cython.int, stop: cython.int) -> None:
        """Update the cells near stale blocks, in the rows from `start` to `stop`."""
        for index in range(self.coarse.shape[0]):
            self.background_index, self.background, self.flat_color = index, BACKGROUNDS[index], -1
            with cython.nogil:
                self._convert_to_lms(self.result.palette, 256, self.palette[0])
                for top in range(start, stop, 128):
                    for left in range(0, self.width, 256):
                        self._compare_tile(top, left)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _compare_tile(self, top: cython.int, left: cython.int) -> cython.void:
        """Update `coarse` for the stale blocks of a tile, then the sums of its stale cells."""
        unit = 1 << self.first_scale  # pixels per sample
        y, x = top * unit, left * unit
        if not self.blocks.combine_flags(y, x, 128 * unit, 256 * unit, 16 * unit) & STALE:
            return
        self.top, self.left = top - 16, left - 16
        bottom, right = min(self.height, top + 128), min(self.width, left + 256)
        memset(self.is_converted, 0, cython.sizeof(self.is_converted))
        for y in range(top >> 3, 0 if self.first_scale else (bottom + 7) >> 3):
            for x in range(left >> 3, (right + 7) >> 3):
                flags = self.blocks.flags[y, x]
                means = cython.address(self.coarse[self.background_index, y, x, 0])
                if flags & STALE and (flags & HAS_ALPHA or not self.background_index):
                    self._convert_block(8 * y, 8 * x, means)
                elif flags & STALE:
                    memcpy(means, cython.address(self.coarse[0, y, x, 0]), 4 * 6)
        for scale in range(3):
            for y in range(top >> scale + 4, ((bottom - 1) >> scale + 4) + 1):
                for x in range(left >> scale + 5, ((right - 1) >> scale + 5) + 1):
                    self._compare_cell(scale, 16 * y, 32 * x)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _compare_cell(self, scale: cython.int, top: cython.int, left: cython.int) -> cython.void:
        """Update the sums of the cell at (`top`, `left`), in samples of `scale`, if it is stale."""
        unit = 1 << self.first_scale + scale
        flags = self.blocks.combine_flags(top * unit, left * unit, 16 * unit, 32 * unit, 4 * unit)
        if not (flags & STALE and self.channel_counts[scale]):
            return
        height, width = ((self.height - 1) >> scale) + 1, ((self.width - 1) >> scale) + 1
        count: cython.Py_ssize_t = 6 * self.channel_counts[scale]
        cell = (top >> 4) * ((width + 31) >> 5) + (left >> 5)
        first_sums = cython.address(self.sums[scale][cell * self.coarse.shape[0] * count])
        sums = cython.address(first_sums[self.background_index * count])
        if not flags & DIFFERS:
            memset(sums, 0, 4 * count)
        elif self.background_index and not flags & HAS_ALPHA:
            memcpy(sums, first_sums, 4 * count)
        else:
            y0, x0 = (top - 4) * (1 << scale), (left - 4) * (1 << scale)  # with the blur radius
            for y in range(max(0, y0) & -8, min(self.height, y0 + (24 << scale)), 8):
                for x in range(max(0, x0) & -8, min(self.width, x0 + (40 << scale)), 8):
                    if not self.is_converted[(y - self.top) >> 3][(x - self.left) >> 3]:
                        self._convert_block(y, x, cython.NULL)
            for c in range(self.channel_counts[scale]):
                plane, output = self._locate(0, c, scale, y0, x0), cython.address(sums[6 * c])
                _sum_cell_errors(plane, top, left, height, width, output)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _locate(
        self, image: cython.int, c: cython.int, scale: cython.int, y: cython.int, x: cython.int
    ) -> cython.p_float:
        """Return the address in `planes` of the sample of `scale` that covers (`y`, `x`)."""
        row = 280 * (3 * image + c) + 320 - (320 >> scale) + ((y - self.top) >> scale)
        sample: cython.p_float = cython.address(self.planes[288 * row + ((x - self.left) >> scale)])
        return sample

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _convert_block(self, y: cython.int, x: cython.int, means: cython.p_float) -> cython.void:
        """Write the block at (`y`, `x`) to `planes`, and its (2, 3) LMS to `means` unless NULL."""
        self.is_converted[(y - self.top) >> 3][(x - self.left) >> 3] = True
        flags = DIFFERS | HAS_EDGE if self.first_scale else self.blocks.flags[y >> 3, x >> 3]
        slot: cython.int = not flags & HAS_EDGE
        if slot == 0 or self.flat_color != self.source.pixels[y, x]:
            self.flat_color = self.source.pixels[y, x] if slot else self.flat_color
            self._compute_block(0, y, x, self.converted[slot][0])
        for image in range(2):
            if image and flags & DIFFERS:
                slot = 0
                self._compute_block(1, y, x, self.converted[0][0])
            for c in range(3):
                samples = self.converted[slot][c]
                if c < self.channel_counts[0]:
                    _copy_square(self._locate(image, c, 0, y, x), samples, 8)
                if c < self.channel_counts[1]:
                    _copy_square(self._locate(image, c, 1, y, x), cython.address(samples[64]), 4)
                if c < self.channel_counts[2]:
                    _copy_square(self._locate(image, c, 2, y, x), cython.address(samples[80]), 2)
            if means:
                for c in range(3):
                    means[3 * image + c] = self.converted[slot][0][84 + c]

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _compute_block(
        self, image: cython.int, top: cython.int, left: cython.int, output: cython.p_float
    ) -> cython.void:
        """Write the converted block of the source (`image` 0) or of the result to `output`."""
        lms = cython.declare("float[89][4]")  # 8×8, 4×4, 2×2 and 1 pixel, then padding
        pixels = cython.declare("unsigned int[64]")
        cones = cython.declare("float[3][88]")
        height = self.coarse.shape[1] if self.first_scale else self.source.height
        last = (self.coarse.shape[2] if self.first_scale else self.source.width) - 1 - left
        memset(lms[85], 0, 4 * 16)
        for y in range(8):  # the last row and column of the image are repeated
            row = min(top + y, height - 1)
            if self.first_scale:
                means = cython.address(self.coarse[self.background_index, row, left, 3 * image])
                for x in range(8):
                    lms[8 * y + x][3] = 0
                    memcpy(lms[8 * y + x], cython.address(means[6 * min(x, last)]), 12)
            elif image and self.result.is_indexed:
                indices = cython.address(self.result.indices[row, left])
                for x in range(8):
                    memcpy(lms[8 * y + x], self.palette[indices[min(x, last)]], 16)
            else:
                rgba: cython.p_const_uint = cython.address(self.source.pixels[row, left])
                rgba = cython.address(self.result.pixels[row, left]) if image else rgba
                for x in range(8):
                    pixels[8 * y + x] = rgba[min(x, last)]
        if not (self.first_scale or (image and self.result.is_indexed)):
            self._convert_to_lms(pixels, 64, lms[0])
        _downscale_square(lms[0], 8, 8, 8)
        _downscale_square(lms[64], 4, (self.height - top + 1) >> 1, (self.width - left + 1) >> 1)
        _downscale_square(lms[80], 2, (self.height - top + 3) >> 2, (self.width - left + 3) >> 2)
        cone_count = max(2, self.channel_counts[0], self.channel_counts[1], self.channel_counts[2])
        for c in range(cone_count):
            _apply_cone_response(cython.address(lms[0][c]), cones[c])
        for i in range(88):
            output[i] = (cones[0][i] + cones[1][i]) * _f(0.5) + _f(0.01)
            output[88 + i] = (cones[0][i] - cones[1][i]) * _f(7) + _f(0.42)
        for i in range(88 if cone_count == 3 else 0):
            output[176 + i] = cones[2][i] - output[i] + _f(0.56)
        memcpy(cython.address(output[84]), lms[84], 12)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _convert_to_lms(
        self, pixels: cython.p_uint, count: cython.int, lms: cython.p_float
    ) -> cython.void:
        """Write the (`count`, 4) LMS of packed RGBA `pixels` over the background."""
        total = cython.declare("float[4]")  # local, so that it aliases nothing
        alphas: cython.uint = 255 << 24
        for i in range(count):
            rgba, alphas = pixels[i], alphas & pixels[i]
            red, green = self.curves[0][rgba & 255], self.curves[1][rgba >> 8 & 255]
            blue = self.curves[2][rgba >> 16 & 255]
            for k in range(4):
                total[k] = red[k] + green[k] + blue[k]
            for k in range(4):
                lms[4 * i + k] = total[k]
        for i in range(0 if alphas >> 24 == 255 else count):
            if pixels[i] >> 24 == 255:
                continue
            if i == 0 or pixels[i] != pixels[i - 1]:
                memset(total, 0, 16)
                for c in range(3):
                    sample = composite_channel(pixels[i], c, self.background)
                    index = cython.cast(cython.int, sample)
                    low, high = self.curves[c][index], self.curves[c][index + 1]
                    for k in range(4):
                        total[k] += low[k] + (high[k] - low[k]) * (sample - index)
            memcpy(cython.address(lms[4 * i]), total, 16)
