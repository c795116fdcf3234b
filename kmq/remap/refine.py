"""Group refinement: reassigns the entry of pixels that share one, over a sliding window of rows.

The row search picks an entry for a few pixels, and later rows repeat it at almost no cost. Such
a *group* pays for its entry once, at its first pixel, the *root*. So the entry can be replaced
by the one nearest to the group's weighted mean. The row search continues from the result.

The inherited `select_row` sets a row's planar `targets` and `weights` (bits per squared error),
`locked` (nonzero where the entry must stay) and `spans` (column ranges outside long locked runs).
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
import numpy as np
from cython.cimports.kmq.remap.error_model import RowRemapper
from cython.cimports.libc.math import log2f

from kmq.remap.params import RemapParams

_WINDOW_ROWS, _MAX_WINDOW_PIXELS = (32, 16, 8), 1 << 15  # to fit in the CPU cache
_MAX_WIDTH = 1 << 14  # above it, even 8 rows would use too much memory


class RefiningRemapper(RowRemapper):
    if TYPE_CHECKING:  # C arrays, declared in the .pxd
        root_counts: Any
        planes: Any

    @cython.locals(ints="int[:, ::1]", totals="float[::1]", k=cython.int, c=cython.int)
    def __init__(self, params: RemapParams, rows: slice, max_distance: int) -> None:
        width = params.pixels.shape[1]
        passes = params.effort.refine_count * (width <= _MAX_WIDTH)
        window_rows = next((size for size in _WINDOW_ROWS if size * width <= _MAX_WINDOW_PIXELS), 8)
        super().__init__(params, rows, max_distance, window_rows if passes else 1)
        self.interval = passes and window_rows // passes  # in rows
        capacity = 2 + window_rows * width * bool(passes)
        ints, totals = np.empty((2, capacity), np.intc), np.empty(8 * capacity, np.float32)
        self.refine_buffers = [ints, totals]
        self.groups: cython.p_int = cython.address(ints[0, 0])  # per window pixel
        self.roots: cython.p_int = cython.address(ints[1, 0])
        self.totals: cython.p_float = cython.address(totals[0])  # 4 weighted targets, 4 weights
        for k in range(256):  # one plane per axis, then each entry's cost in bits at a root
            for c in range(4):
                self.planes[c][k] = self.entries[k][c]
            self.planes[4][k] = 1e9

    def finish_row(self, y: cython.Py_ssize_t, out_row: cython.p_uchar) -> cython.void:
        """Refine the window every `interval` rows, and accumulate the rows that leave it."""
        if not self.interval:
            RowRemapper.finish_row(self, y, out_row)
            return
        rows_done: cython.Py_ssize_t = y + 1 - self.top
        rows_until_due: cython.Py_ssize_t = -rows_done & (self.interval - 1)
        if rows_until_due and y + 1 < self.bottom:
            return
        self.row_count = min(rows_done, self.window_rows - rows_until_due)
        self.first_row = y + 1 - self.row_count
        self.indices: cython.p_uchar = cython.address(out_row[(1 - self.row_count) * self.width])
        self.refine_window()
        self.copy_refined_rows()
        self.select_row(y)
        span: cython.int
        for span in range(self.span_count):
            self.propagate_errors(y, self.spans[2 * span], self.spans[2 * span + 1], out_row)
        kept_rows: cython.Py_ssize_t = (self.window_rows - self.interval) * (y + 1 < self.bottom)
        for y in range(self.row_count - kept_rows):
            self.select_row(self.first_row + y)
            RowRemapper.finish_row(
                self, self.first_row + y, cython.address(self.indices[y * self.width])
            )

    def find_groups(self) -> cython.int:
        """Fill `groups` and `roots` and return the group count. Group 0 is never changed."""
        return 0

    def copy_refined_rows(self) -> cython.void:
        """Update the subclass's own copies of the window's indices after refinement."""

    def refine_window(self) -> cython.void:
        """Give each group its best entry, unless that exceeds a member's tolerance."""
        group_count: cython.int = self.find_groups()
        RefiningRemapper.sum_groups(self, group_count)
        RefiningRemapper.update_root_costs(self, group_count)
        entries: cython.p_int = self.roots
        span: cython.int
        x: cython.Py_ssize_t
        y: cython.Py_ssize_t
        for x in range(group_count):
            if self.roots[x] >= 0:
                total: cython.p_float = cython.address(self.totals[8 * x])
                entries[x] = RefiningRemapper.find_best_entry(
                    self, total, self.indices[self.roots[x]]
                )
        groups: cython.p_int
        row: cython.p_uchar
        for y in range(self.row_count if self.sensitivity_map else 0):
            self.select_row(self.first_row + y)
            groups = cython.address(self.groups[y * self.width])
            row = cython.address(self.indices[y * self.width])
            for span in range(self.span_count):
                for x in range(self.spans[2 * span], self.spans[2 * span + 1]):
                    entry: cython.int = entries[groups[x]]
                    if (
                        entry >= 0
                        and entry != row[x]
                        and RowRemapper.normalize_error(self, x, entry) > 1
                    ):
                        entries[groups[x]] = -1
        for y in range(self.row_count):
            self.select_row(self.first_row + y)
            groups = cython.address(self.groups[y * self.width])
            row = cython.address(self.indices[y * self.width])
            for span in range(self.span_count):
                for x in range(self.spans[2 * span], self.spans[2 * span + 1]):
                    row[x] = row[x] if entries[groups[x]] < 0 else entries[groups[x]]

    def sum_groups(self, group_count: cython.int) -> cython.void:
        """Fill `totals`, and set the root of each group with a locked pixel to -1."""
        pitch: cython.Py_ssize_t = self.pitch
        totals: cython.p_float = self.totals
        terms = cython.declare("float[8]")
        span: cython.int
        x: cython.Py_ssize_t
        y: cython.Py_ssize_t
        c: cython.Py_ssize_t
        for x in range(8 * group_count):
            totals[x] = 0
        self.roots[0] = -1
        for y in range(self.row_count):
            self.select_row(self.first_row + y)
            groups: cython.p_int = cython.address(self.groups[y * self.width])
            targets: cython.p_float = self.targets
            weights: cython.p_float = self.weights
            for span in range(self.span_count):
                for x in range(self.spans[2 * span], self.spans[2 * span + 1]):
                    terms[4], terms[7] = weights[x], weights[2 * pitch + x]
                    terms[5] = terms[6] = weights[pitch + x]
                    for c in range(4):
                        terms[c] = terms[4 + c] * targets[c * pitch + x]
                    total: cython.p_float = cython.address(totals[8 * groups[x]])
                    for c in range(8):
                        total[c] += terms[c]
                    if self.locked[x]:
                        self.roots[groups[x]] = -1

    def update_root_costs(self, group_count: cython.int) -> cython.void:
        """Set each entry's cost in bits from its recent frequency at roots."""
        max_count: cython.float = 0
        k: cython.int
        for k in range(group_count):
            if self.roots[k] >= 0:
                self.root_counts[self.indices[self.roots[k]]] += 1
        for k in range(self.color_count):
            max_count = max(max_count, self.root_counts[k])
        for k in range(self.color_count):
            self.planes[4][k] = log2f((max_count + 0.5) / (self.root_counts[k] + 0.5))
            self.root_counts[k] *= 0.8

    def find_best_entry(self, total: cython.p_float, current: cython.int) -> cython.int:
        """Return the cheapest entry for a group with the sums `total` and the entry `current`."""
        mean = cython.declare("float[4]")
        cost: cython.float = self.planes[4][current]
        c: cython.int
        k: cython.int
        for c in range(4):
            delta: cython.float = (
                total[c] / total[4 + c] - self.planes[c][current] if total[4 + c] else 0
            )
            mean[c] = self.planes[c][current] + delta
            cost += total[4 + c] * delta * delta
        if cost <= 0:
            return current
        # With the index in the low bits of the cost, the argmin is a plain minimum.
        max_cost: cython.float = 32768
        scale: cython.float = max_cost / cost
        best: cython.float = 256 * max_cost
        for k in range((self.color_count + 7) & ~7):
            d0: cython.float = mean[0] - self.planes[0][k]
            d1: cython.float = mean[1] - self.planes[1][k]
            d2: cython.float = mean[2] - self.planes[2][k]
            d3: cython.float = mean[3] - self.planes[3][k]
            cost = total[4] * d0 * d0 + total[5] * (d1 * d1 + d2 * d2)
            cost += total[7] * d3 * d3 + self.planes[4][k]
            sort_key: cython.float = cython.cast(cython.int, min(scale * cost, max_cost)) << 8 | k
            best = min(best, sort_key)
        return current if best >= 256 * max_cost else cython.cast(cython.int, best) & 255
