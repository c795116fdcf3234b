"""Texture analysis: repeated 3×3 neighbourhoods by hashing, and block smoothness by variance.

The index chosen for the first occurrence of a neighbourhood (a glyph, a straight edge) is cheap
to repeat, so its error counts many times. Texture masks errors that smooth regions reveal.
"""

from __future__ import annotations

import cython
import numpy as np
from cython.cimports.libc.string import memcmp, memset

from kmq.arrays import FloatArray, UInt8Array, UInt32Array
from kmq.image import as_packed_rgba
from kmq.parallel import map_threads, split_into_strips

_VARIANCE_FLOOR = 41  # in squared sample values; SSIMULACRA2 ignores less


def hash_neighborhoods(
    image: cython.p_const_uint,
    width: cython.Py_ssize_t,
    height: cython.Py_ssize_t,
    y: cython.Py_ssize_t,
    keys: cython.p_uint,
) -> cython.void:
    """Write a 24-bit hash of each 3×3 neighbourhood in row `y` to `keys`; 0 inside a run."""
    above: cython.p_const_uint = cython.address(image[max(y - 1, 0) * width])
    row: cython.p_const_uint = cython.address(image[y * width])
    below: cython.p_const_uint = cython.address(image[min(y + 1, height - 1) * width])
    multiplier: cython.uint = 0x9E3779B1
    start: cython.Py_ssize_t
    x: cython.Py_ssize_t
    i: cython.Py_ssize_t
    memset(keys, 0, 4 * width)
    for start in range(1, width - 1, 32):
        end: cython.Py_ssize_t = min(start + 32, width - 1)
        size: cython.Py_ssize_t = 4 * (end + 1 - start)
        if memcmp(cython.address(row[start - 1]), cython.address(row[start]), size):  # not a run
            for x in range(start, end):
                state: cython.uint = 0
                for i in range(3):
                    state = ((state ^ state >> 15) + above[x + i - 1]) * multiplier
                    state = ((state ^ state >> 15) + row[x + i - 1]) * multiplier
                    state = ((state ^ state >> 15) + below[x + i - 1]) * multiplier
                state = (state ^ state >> 15) * multiplier
                keys[x] = state >> 8 if (row[x] ^ row[x - 1]) | (row[x] ^ row[x + 1]) else 0


@cython.locals(
    image="const unsigned int[:, ::1]",
    counts="unsigned char[:, ::1]",
    table="unsigned int[:, ::1]",
    keys="unsigned int[::1]",
)
def count_repeats(image: UInt32Array, max_distance: cython.uint) -> UInt8Array:
    """Return, as (height, width), how often each pixel's 3×3 neighbourhood occurs again.

    An occurrence counts if it is at most `max_distance` pixels after the previous one.
    """
    height: cython.Py_ssize_t = image.shape[0]
    width: cython.Py_ssize_t = image.shape[1]
    result = np.zeros((height, width), np.uint8)
    counts = result
    max_live_keys = min(max_distance, height * width, 1 << 16)
    slot_mask: cython.uint = (1 << int(max_live_keys - 1).bit_length()) - 1
    table = np.zeros((slot_mask + 1, 2), np.uint32)  # (last key << 8 | count, position)
    keys = np.zeros(width, np.uint32)
    x: cython.Py_ssize_t
    y: cython.Py_ssize_t
    with cython.nogil:
        for y in range(height - 1, -1, -1):
            hash_neighborhoods(
                cython.address(image[0, 0]), width, height, y, cython.address(keys[0])
            )
            for x in range(width - 2, 0, -1):
                key: cython.uint = keys[x]
                if not key:
                    continue
                slot: cython.uint = key & slot_mask
                position: cython.uint = y * width + x
                count: cython.uint = 0
                if table[slot, 0] >> 8 == key and table[slot, 1] - position <= max_distance:
                    count = min(255, (table[slot, 0] & 255) + 1)
                counts[y, x], table[slot, 0], table[slot, 1] = count, key << 8 | count, position
    return result


def compute_smoothness(pixels: UInt8Array, neighbor_weight: float) -> tuple[FloatArray, FloatArray]:
    """Return coarse and fine smoothness per 4×4 block, from 0 to 1.

    Coarse is from the luma variance of block means, each neighbour weighing `neighbor_weight`.
    Fine is from the variance within blocks.
    """
    image = as_packed_rgba(pixels)
    means, variances = np.hstack(
        map_threads(
            lambda rows: _compute_block_moments(image[rows]),
            split_into_strips(image.shape, 1 << 21),  # aligned to 4 rows, so no block is split
        )
    )
    coarse = np.abs(_blur(means * means, neighbor_weight) - _blur(means, neighbor_weight) ** 2)
    floor = _VARIANCE_FLOOR
    return _blur(floor / (coarse + floor), 0.2), floor / (_blur(variances, 0.1) + floor)


def _blur(plane: FloatArray, neighbor_weight: float) -> FloatArray:
    """Apply a separable 3-tap blur."""
    for _ in range(2):
        flux = np.diff(plane, axis=0) * neighbor_weight
        plane = plane.copy("K")
        plane[1:] -= flux
        plane[: len(flux)] += flux
        plane = plane.T
    return plane


@cython.locals(image="const unsigned int[:, ::1]", moments="float[:, :, ::1]", sums="float[:, ::1]")
def _compute_block_moments(image: UInt32Array) -> FloatArray:
    """Return the luma mean and variance of each 4×4 block, composited on dark grey."""
    height: cython.Py_ssize_t = image.shape[0]
    width: cython.Py_ssize_t = image.shape[1]
    result = np.empty((2, (height + 3) // 4, (width + 3) // 4), np.float32)
    moments = result
    sums = np.zeros((2, width + 3), np.float32)
    totals: cython.p_float = cython.address(sums[0, 0])
    squares: cython.p_float = cython.address(sums[1, 0])
    scale: cython.float = 1.0 / (8 * 255)
    sixteenth: cython.float = 1.0 / 16
    x: cython.Py_ssize_t
    y: cython.Py_ssize_t
    i: cython.Py_ssize_t
    with cython.nogil:
        for y in range(moments.shape[1]):
            for x in range(width):
                totals[x] = squares[x] = 0
            for i in range(4):
                row: cython.p_const_uint = cython.address(image[min(4 * y + i, height - 1), 0])
                for x in range(width):
                    rgba: cython.uint = row[x]
                    luma_x8: cython.int = (
                        2 * (rgba & 255) + 5 * (rgba >> 8 & 255) + (rgba >> 16 & 255)
                    )
                    luma: cython.float = (
                        scale * (luma_x8 - 200) * cython.cast(cython.int, rgba >> 24)
                    )
                    totals[x] += luma
                    squares[x] += luma * luma
            for x in range(width, width + 3):
                totals[x], squares[x] = totals[width - 1], squares[width - 1]
            for x in range(moments.shape[2]):
                i = 4 * x
                mean: cython.float = sixteenth * (
                    totals[i] + totals[i + 1] + totals[i + 2] + totals[i + 3]
                )
                sum_sq: cython.float = squares[i] + squares[i + 1] + squares[i + 2] + squares[i + 3]
                moments[0, y, x], moments[1, y, x] = mean, abs(sixteenth * sum_sq - mean * mean)
    return result
