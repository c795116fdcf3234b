# ruff: noqa: C901
"""Finds, by greedy clustering, the entries needed to bring every pixel within its tolerance.

A *required colour* is a source colour with the tightest tolerance of any pixel that has it. Lines
add none: most survive anyway, and their entries would add 2% to a screenshot's size. `scales` are
inverse squared tolerances, in lightness and in chroma.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import cython
import numpy as np
from cython.cimports.kmq.metrics.sensitivity import (
    NEAR_FLAT,
    NOISE_FREE,
    compute_normalized_error,
    estimate_luma,
)
from numpy.typing import NDArray

from kmq.arrays import FloatArray, UInt8Array, UInt32Array
from kmq.color import PERCEPTUAL_AXES, is_gray, premultiply, round_colors, to_points
from kmq.image import as_packed_rgba, from_packed_rgba

if TYPE_CHECKING:
    from kmq.metrics.tolerance import Tolerance

MAX_COLORS = cython.declare(cython.const_int, 8192)  # no palette could cover more
RUN_BLOCK = cython.declare(cython.const_int, 32)  # pixels that are compared as SIMD vectors


class RequiredColors(NamedTuple):
    colors: UInt8Array
    scales: FloatArray  # (count, 2), per step on the perceptual axes
    counts: FloatArray

    @classmethod
    def from_pixels(cls, pixels: UInt8Array, tolerance: Tolerance) -> RequiredColors:
        packed_rgba, columns = _collect_colors(as_packed_rgba(pixels), *tolerance)
        return cls(from_packed_rgba(packed_rgba), columns[:, :2].copy(), columns[:, 2])

    def find_missing_entries(self, entries: UInt8Array, capacity: int) -> UInt8Array:
        """Return up to `capacity` entries for the colours that `entries` misses, worst first."""
        points, scales = _to_points(self.colors), self.scales
        errors = _find_min_errors(np.concatenate([points, scales], 1).T.copy(), _to_points(entries))
        unmet = (errors > 1).nonzero()[0]
        if not (len(unmet) and capacity):
            return entries[:0]
        # Rank by CIELAB error, not by normalised error: a lost dot is the most visible.
        priority = errors[unmet] / scales[unmet, 1] * np.sqrt(self.counts[unmet])
        unmet = unmet[np.argsort(-priority, kind="stable")]
        colors, points, scales = self.colors[unmet], points.take(unmet, 0), scales.take(unmet, 0)
        weights = self.counts[unmet] * scales[:, 0]
        labels = _group_colors(points, scales, weights, capacity)
        memberships = (labels == np.arange(labels.max() + 1)[:, None]) * weights.astype(float)
        means = memberships @ premultiply(colors) / memberships.sum(1)[:, None]
        return round_colors(means, means[:, 3] > 254.5, memberships @ ~is_gray(colors) == 0)


def _to_points(colors: UInt8Array) -> FloatArray:
    return to_points(premultiply(colors), PERCEPTUAL_AXES).astype(np.float32)


@cython.locals(
    pixels="const unsigned int[:, ::1]",
    sensitivity_map="const unsigned char[:, :]",
    scales="const float[:, ::1]",
    slopes="const float[::1]",
    keys="unsigned long long[::1]",
    slots="short[::1]",
    colors="unsigned int[::1]",
    columns="float[:, ::1]",
)
def _collect_colors(
    pixels: UInt32Array, sensitivity_map: UInt8Array, scales: FloatArray, slopes: FloatArray
) -> tuple[UInt32Array, FloatArray]:
    """Return packed colours, and for each a row of two scales and a pixel count.

    Colours that differ by a small fraction of their tolerance merge into the first of them.
    """
    width: cython.Py_ssize_t = pixels.shape[1]
    capacity: cython.int = min(MAX_COLORS, pixels.shape[0] * width)
    slot_bits: cython.int = int(capacity).bit_length() + 1
    slots = np.zeros(1 << slot_bits, np.short)  # of the hash table: 1 + an index into `keys`
    keys = np.empty(capacity, np.ulonglong)
    colors = color_array = np.empty(capacity, np.uint32)
    columns = column_array = np.empty((capacity, 3), np.float32)
    max_slope: cython.float = np.asarray(slopes).max()
    masks = cython.declare("unsigned int[256]")  # by flags
    limit_flags: cython.uchar = NEAR_FLAT | NOISE_FREE
    flags: cython.uchar
    for flags in range(limit_flags + 1):
        step: cython.uint = 1  # the largest power of two within a sixth of the tolerance
        while step < 16 and (12 * step) * (12 * step) * scales[flags, 0] * max_slope <= 1:
            step *= 2
        masks[flags] = (256 - step) * 0x01010101
    multiplier: cython.ulonglong = 0x9E3779B97F4A7C15
    count: cython.int = 0
    i: cython.Py_ssize_t
    y: cython.Py_ssize_t
    with cython.nogil:
        for y in range(pixels.shape[0]):
            row: cython.p_const_uint = cython.address(pixels[y, 0])
            row_flags: cython.p_const_uchar = cython.address(sensitivity_map[y, 0])
            x: cython.Py_ssize_t = 0
            while x < width:
                rgba: cython.uint = row[x]
                flags = row_flags[x] & limit_flags
                start: cython.Py_ssize_t = x
                x += 1
                if not scales[flags, 0]:
                    continue
                while x + RUN_BLOCK <= width and row[x + RUN_BLOCK - 1] == rgba:
                    difference: cython.uint = 0
                    for i in range(RUN_BLOCK):
                        difference |= (row[x + i] ^ rgba) | (row_flags[x + i] & limit_flags ^ flags)
                    if difference:
                        break
                    x += RUN_BLOCK
                while x < width and row[x] == rgba and row_flags[x] & limit_flags == flags:
                    x += 1
                key: cython.ulonglong = rgba & masks[flags]
                key = key << 9 | (masks[flags] & 255) << 1 | (rgba >> 24 == 255)
                slot: cython.int = key * multiplier >> (64 - slot_bits)
                while slots[slot] and keys[slots[slot] - 1] != key:
                    slot = (slot + 1) & ((1 << slot_bits) - 1)
                if not slots[slot]:
                    if count == capacity:
                        continue
                    keys[count], colors[count], slots[slot] = key, rgba, count + 1
                    columns[count, 0] = columns[count, 1] = columns[count, 2] = 0
                    count += 1
                column: cython.p_float = cython.address(columns[slots[slot] - 1, 0])
                slope: cython.float = slopes[estimate_luma(rgba)]
                column[0] = max(column[0], slope * scales[flags, 0])
                column[1] = max(column[1], slope * scales[flags, 1])
                column[2] += x - start
    return color_array[:count], column_array[:count]


@cython.locals(planes="const float[:, ::1]", entries="const float[:, ::1]", errors="float[::1]")
def _find_min_errors(planes: FloatArray, entries: FloatArray) -> FloatArray:
    """Return each colour's least normalised error. `planes` is (6, n): points, then scales."""
    errors = result = np.full(planes.shape[1], 1e30, np.float32)
    i: cython.Py_ssize_t
    k: cython.Py_ssize_t
    with cython.nogil:
        for k in range(entries.shape[0]):
            for i in range(planes.shape[1]):
                error: cython.float = compute_normalized_error(
                    planes[0, i] - entries[k, 0],
                    planes[1, i] - entries[k, 1],
                    planes[2, i] - entries[k, 2],
                    planes[3, i] - entries[k, 3],
                    planes[4, i],
                    planes[5, i],
                )
                errors[i] = min(error, errors[i])
    return result


@cython.locals(
    points="const float[:, ::1]",
    scales="const float[:, ::1]",
    weights="const float[::1]",
    labels="int[::1]",
    members="int[::1]",
)
def _group_colors(
    points: FloatArray, scales: FloatArray, weights: FloatArray, capacity: cython.int
) -> NDArray[np.intc]:
    """Label up to `capacity` groups whose weighted mean suits all members. The rest get -1."""
    result = np.full(points.shape[0], -1, np.intc)
    labels, members = result, np.empty(points.shape[0], np.intc)
    mean = cython.declare("float[4]")
    new_mean = cython.declare("float[4]")
    group_count: cython.int = 0
    first: cython.int
    i: cython.int
    j: cython.int
    c: cython.int
    with cython.nogil:
        for first in range(points.shape[0]):
            if labels[first] >= 0 or group_count == capacity:
                continue
            count: cython.int = 0
            total: cython.float = 0
            for c in range(4):
                mean[c] = 0
            for i in range(first, points.shape[0]):
                if labels[i] >= 0:
                    continue
                fraction: cython.float = weights[i] / (total + weights[i])
                for c in range(4):
                    new_mean[c] = mean[c] + fraction * (points[i, c] - mean[c])
                members[count] = i
                for j in range(count, -1, -1):
                    k: cython.int = members[j]
                    error: cython.float = compute_normalized_error(
                        points[k, 0] - new_mean[0],
                        points[k, 1] - new_mean[1],
                        points[k, 2] - new_mean[2],
                        points[k, 3] - new_mean[3],
                        scales[k, 0],
                        scales[k, 1],
                    )
                    if error > 1:
                        break
                else:
                    labels[i], count, total = group_count, count + 1, total + weights[i]
                    for c in range(4):
                        mean[c] = new_mean[c]
            group_count += 1
    return result
