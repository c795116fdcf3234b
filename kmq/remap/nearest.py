"""Nearest palette entry by weighted distance plus a rarity penalty.

The search scans luma-sorted groups of 16 entries with early termination, behind a direct-mapped
cache of quantized points. nearest.pxd defines the `mode` bit field of a lookup.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
import numpy as np
from cython.cimports.kmq.metrics.sensitivity import compute_normalized_error
from cython.cimports.kmq.remap.nearest import (
    MUST_BE_OPAQUE,
    PENALIZE_CHROMA,
    RANK_SHIFT,
    RANK_WITHOUT_RARITY,
)
from cython.cimports.libc.string import memset

from kmq.color import premultiply, to_points
from kmq.image import as_packed_rgba
from kmq.remap.params import RemapParams

_MIN_CELL_SIZE = 0.25  # puts the points of 8-bit RGB at the centres of their cells


class NearestEntryFinder:
    if TYPE_CHECKING:  # C arrays, declared in the .pxd
        entries: Any
        planes: Any
        luma_order: Any
        pinned_colors: Any
        pinned_indices: Any

    @cython.locals(
        points="const double[:, ::1]",
        order="const Py_ssize_t[::1]",
        entry_rgba="const unsigned int[::1]",
        is_fixed="const unsigned char[::1]",
        cache="unsigned long long[::1]",
        c=cython.int,
        k=cython.int,
        slot=cython.int,
    )
    def __init__(self, params: RemapParams) -> None:
        tuning, palette = params.tuning, params.palette
        points = to_points(premultiply(palette.colors), tuning.axes)
        order = np.argsort(np.asarray(points)[:, 0], kind="stable")
        self.color_count = points.shape[0]
        # `planes` holds the entries sorted by luma: one plane per axis, then the rarities.
        for k in range(256):
            self.luma_order[k] = order[min(k, self.color_count - 1)]
            for c in range(4):
                self.entries[k][c] = points[min(k, self.color_count - 1), c]
                self.planes[c][k] = points[self.luma_order[k], c]
        self.luma_weight, self.gray_weight = tuning.luma_weight, tuning.gray_weight
        self.rd_lambda = params.rd_lambda

        entry_rgba = as_packed_rgba(palette.colors * (palette.colors[:, 3:] > 0))
        is_fixed = palette.is_fixed.view(np.uint8)
        for k in range(self.color_count - 1, -1, -1):  # the first of duplicate entries wins
            if is_fixed[k]:
                slot = self.find_pinned_slot(entry_rgba[k])
                self.pinned_colors[slot], self.pinned_indices[slot] = entry_rgba[k], k + 1

        error_floor = palette.typical_error + tuning.cache_error_bits * params.rd_lambda
        self.cell_size = max(_MIN_CELL_SIZE, tuning.cache_cell_size * error_floor**0.5)
        self.cache_bits = min(15, int(params.pixels.size).bit_length() - 2)
        cache = self.cache_array = np.zeros(1 << self.cache_bits, np.uint64)
        self.cache: cython.p_ulonglong = cython.address(cache[0])

    def find_pinned_slot(self, rgba: cython.uint) -> cython.int:
        """Return the hash slot where `pinned_indices` holds the colour's index + 1, or else 0."""
        multiplier: cython.uint = 0x9E3779B1
        slot: cython.int = rgba * multiplier >> 20
        while self.pinned_indices[slot] and self.pinned_colors[slot] != rgba:
            slot = (slot + 1) & 4095
        return slot

    def set_rarities(self, bits: cython.p_float) -> cython.void:
        """Set each entry's cost in `bits` relative to the most used, and clear the cache."""
        k: cython.int
        for k in range(256):
            self.planes[4][k] = bits[self.luma_order[k]]
        memset(self.cache, 0, 8 << self.cache_bits)

    def find_nearest(self, point: cython.p_float, mode: cython.int) -> cython.int:
        """Return the entry with the lowest cost for `point`; ties go to the lowest index."""
        # Costs are 8 × the squared distance, so that truncating them to integers loses little.
        luma: cython.float = 8 * self.luma_weight
        chroma: cython.float = 8 * self.gray_weight if mode & PENALIZE_CHROMA else 8
        alpha: cython.float = 1e6 if mode & MUST_BE_OPAQUE else luma
        rank: cython.int = mode >> RANK_SHIFT
        rarity: cython.float = 0
        if rank < RANK_WITHOUT_RARITY:
            rarity = 8 * 16 * self.rd_lambda / (1 << rank)
        max_cost: cython.float = (1 << 23) - 1
        p0: cython.float = point[0]
        p1: cython.float = point[1]
        p2: cython.float = point[2]
        p3: cython.float = point[3]
        best: cython.int = 0x7FFFFFFF
        # Scan groups downward from the point's group, then upward, until luma alone is too far.
        group_count: cython.int = (self.color_count + 15) >> 4
        middle: cython.int = 0
        group: cython.int
        j: cython.Py_ssize_t
        for group in range(1, group_count):
            middle += self.planes[0][16 * group] <= p0
        group = middle
        while group < group_count:
            first: cython.Py_ssize_t = 16 * group
            gap: cython.float = p0 - self.planes[0][first + 15 * (group < middle)]
            too_far: cython.bint = group != middle and luma * gap * gap > (best >> 8) + 1
            if too_far and group > middle:
                break
            for j in range(first, (first + 16) * (not too_far)):
                d0: cython.float = p0 - self.planes[0][j]
                d1: cython.float = p1 - self.planes[1][j]
                d2: cython.float = p2 - self.planes[2][j]
                d3: cython.float = p3 - self.planes[3][j]
                cost: cython.float = (luma * d0 * d0 + chroma * (d1 * d1 + d2 * d2)) + (
                    alpha * d3 * d3 + rarity * self.planes[4][j]
                )
                key: cython.int = (
                    cython.cast(cython.int, cost if cost < max_cost else max_cost) << 8
                )
                best = min(best, key | self.luma_order[j])
            if group > middle:
                group += 1
            else:
                group = middle + 1 if too_far or group == 0 else group - 1
        return best & 255

    def find_min_normalized_error(
        self,
        point: cython.p_float,
        luma_scale: cython.float,
        chroma_scale: cython.float,
        mode: cython.int,
    ) -> cython.int:
        """Return the entry with the smallest error relative to the tolerance at `point`."""
        alpha: cython.float = 1e6 if mode & MUST_BE_OPAQUE else 0
        max_cost: cython.float = (1 << 23) - 1
        best: cython.int = 0x7FFFFFFF
        j: cython.Py_ssize_t
        for j in range((self.color_count + 7) & ~7):
            d0: cython.float = point[0] - self.planes[0][j]
            d1: cython.float = point[1] - self.planes[1][j]
            d2: cython.float = point[2] - self.planes[2][j]
            d3: cython.float = point[3] - self.planes[3][j]
            cost: cython.float = 256 * compute_normalized_error(
                d0, d1, d2, d3, luma_scale, chroma_scale
            )
            key: cython.int = cython.cast(cython.int, min(cost + alpha * d3 * d3, max_cost)) << 8
            best = min(best, key | self.luma_order[j])
        return best & 255

    def find_nearest_cached(
        self,
        points: cython.p_float,
        pitch: cython.Py_ssize_t,
        modes: cython.p_int,
        count: cython.Py_ssize_t,
        out_entries: cython.p_uchar,
    ) -> cython.void:
        """Write, for each of `count` planar `points`, the entry nearest to its cell's centre."""
        lows = cython.declare("unsigned int[64]")
        highs = cython.declare("unsigned int[64]")
        center = cython.declare("float[4]")
        rounding: cython.float = 4096.5
        scale: cython.float = 1 / self.cell_size
        multiplier: cython.ulonglong = 0x2545F4914F6CDD1D
        cache: cython.p_ulonglong = self.cache
        shift: cython.int = 64 - self.cache_bits
        start: cython.Py_ssize_t
        i: cython.Py_ssize_t
        for start in range(0, count, 64):
            batch_size: cython.Py_ssize_t = min(64, count - start)
            for i in range(batch_size):
                j: cython.Py_ssize_t = start + i
                lows[i] = cython.cast(cython.int, points[j] * scale + rounding) + (
                    cython.cast(cython.int, points[pitch + j] * scale + rounding) << 13
                )
                highs[i] = (
                    cython.cast(cython.int, points[2 * pitch + j] * scale + rounding)
                    + (cython.cast(cython.int, points[3 * pitch + j] * scale + rounding) << 13)
                    + (modes[j] << 26)
                )
            for i in range(batch_size):
                key: cython.ulonglong = (cython.cast(cython.ulonglong, highs[i]) << 26) + lows[i]
                key *= multiplier
                cached: cython.ulonglong = cache[key >> shift]
                if cached >> 8 != key << 8 >> 8:
                    center[0] = (cython.cast(cython.int, lows[i] & 8191) - 4096) * self.cell_size
                    center[1] = (cython.cast(cython.int, lows[i] >> 13) - 4096) * self.cell_size
                    center[2] = (cython.cast(cython.int, highs[i] & 8191) - 4096) * self.cell_size
                    center[3] = (
                        cython.cast(cython.int, highs[i] >> 13 & 8191) - 4096
                    ) * self.cell_size
                    mode: cython.int = modes[start + i]
                    if mode & MUST_BE_OPAQUE:
                        center[3] = points[3 * pitch + start + i]
                    cached = key << 8 | NearestEntryFinder.find_nearest(self, center, mode)
                    cache[key >> shift] = cached
                out_entries[start + i] = cached & 255
