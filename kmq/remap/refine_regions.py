# ruff: noqa: C901
"""Region refinement for context-coded indices: union-find labelling, then greedy border moves.

A group is a connected region of one entry, and most bits are spent on region borders. The row
search placed those without seeing the rows below, so some are cheaper when shifted by a pixel.

Inherited: `indices` and `groups` cover the `row_count` rows from `first_row`; `roots` has each
group's first pixel, and group 0 never changes. A ring buffer holds 9 planes per row in
`window_floats` (4 of targets, 3 of weights, 2 of tolerance) and 2 in `window_ints`: `locked`
(nonzero where the entry must stay) and `spans` (column ranges outside long locked runs).
"""

from __future__ import annotations

import cython
import numpy as np
from cython.cimports.kmq.metrics.sensitivity import compute_normalized_error
from cython.cimports.kmq.remap.refine import RefiningRemapper

from kmq.remap.params import RemapParams

MAX_SEGMENT = cython.declare(cython.int, 16)  # border pixels that move together
MAX_SAVED_BITS = cython.declare(cython.float, 8)  # upper bound for any likely move


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _find_root(links: cython.p_int, node: cython.int) -> cython.int:
    """Return the root of `node`, with path compression; negative if it is outside the window."""
    root: cython.int = node
    while root >= 0 and links[root] != root:
        root = links[root]
    while node >= 0 and node != root:
        link: cython.int = links[node]
        links[node] = root
        node = link
    return root


class RegionRemapper(RefiningRemapper):
    @cython.locals(bits="float[::1]")
    def __init__(self, params: RemapParams, rows: slice, max_distance: int) -> None:
        super().__init__(params, rows, max_distance)
        bits = self.bits_array = np.empty(self.window_rows * self.width, np.float32)
        self.bits: cython.p_float = cython.address(bits[0])  # per window pixel
        self.moves_segments = params.effort.refine_count > 1

    def count_bits(
        self, indices: cython.p_uchar, count: cython.Py_ssize_t, bits: cython.p_float
    ) -> cython.float:
        """Write the cost of `count` pixels from `indices` to `bits`, and return the sum.

        A cost may depend on two pixels to the left, two above, and the two diagonally above.
        """
        return 0

    def find_groups(self) -> cython.int:
        """Label the 8-connected regions of equal index, and return the group count."""
        width: cython.Py_ssize_t = self.width
        indices: cython.p_uchar = self.indices
        groups: cython.p_int = self.groups  # initially an earlier pixel of the region, or -1
        span: cython.int
        i: cython.Py_ssize_t
        x: cython.Py_ssize_t
        y: cython.Py_ssize_t
        for i in range(self.row_count * width):
            groups[i] = -1
        for y in range(self.row_count):
            self.select_row(self.first_row + y)
            has_above: cython.bint = self.first_row + y > self.top
            for span in range(self.span_count):
                for x in range(self.spans[2 * span], self.spans[2 * span + 1]):
                    i = y * width + x
                    # A neighbour outside the strip is replaced by one inside it.
                    west: cython.Py_ssize_t = i - (x > 0)
                    up: cython.Py_ssize_t = i - width if has_above else west
                    up_west: cython.Py_ssize_t = up - (has_above & (x > 0))
                    up_east: cython.Py_ssize_t = up + (has_above & (x + 1 < width))
                    entry: cython.int = indices[i]
                    link: cython.int = up_east if indices[up_east] == entry else i
                    link = up_west if indices[up_west] == entry else link
                    link = west if (indices[west] == entry) & (x > 0) else link
                    groups[i] = link = up if indices[up] == entry else link
                    if (indices[up_east] == entry) & (link != up) & (link != up_east):
                        root: cython.int = _find_root(groups, link)
                        east_root: cython.int = _find_root(groups, up_east)
                        if max(root, east_root) >= 0:
                            groups[max(root, east_root)] = min(root, east_root)
        count: cython.int = 1
        for i in range(self.row_count * width):
            link = groups[i]
            self.roots[count] = i
            groups[i] = 0 if link < 0 else count if link == i else groups[link]
            count += link == i
        return count

    def refine_window(self) -> cython.void:
        """Refine the groups, then try to move each border pixel."""
        RefiningRemapper.refine_window(self)
        width: cython.Py_ssize_t = self.width
        span: cython.int
        x: cython.Py_ssize_t
        y: cython.Py_ssize_t
        for x in range(self.row_count * width):
            self.bits[x] = -1  # computed on demand
        for y in range(max(0, self.top + 3 - self.first_row), self.row_count - 1):
            self.select_row(self.first_row + y)
            row: cython.p_uchar = cython.address(self.indices[y * width])
            for span in range(self.span_count):
                end: cython.Py_ssize_t = min(width - 4, self.spans[2 * span + 1])
                for x in range(max(4, self.spans[2 * span]), end):
                    differs_x: cython.bint = (row[x - 1] != row[x]) | (row[x + 1] != row[x])
                    differs_y: cython.bint = (row[x - width] != row[x]) | (row[x + width] != row[x])
                    if (differs_x | differs_y) if self.moves_segments else (differs_x & differs_y):
                        RegionRemapper.move_borders(self, x, y)

    def move_borders(self, x: cython.Py_ssize_t, y: cython.Py_ssize_t) -> cython.void:
        """Try each neighbour's entry on a border segment, a 2×2 block or the pixel at (x, y)."""
        width: cython.Py_ssize_t = self.width
        pixel: cython.p_uchar = cython.address(self.indices[y * width + x])
        side: cython.int  # west, east, north, south
        for side in range(4 * (not self.locked[x])):
            is_vertical: cython.bint = side < 2
            normal: cython.Py_ssize_t = (1 if is_vertical else width) * (2 * (side & 1) - 1)
            tangent: cython.Py_ssize_t = width if is_vertical else 1
            current: cython.int = pixel[0]
            entry: cython.int = pixel[normal]
            if entry == current:
                continue
            if self.moves_segments:
                max_length: cython.int = min(
                    MAX_SEGMENT, self.row_count - 1 - y if is_vertical else width - 4 - x
                )
                if pixel[-tangent] == current and pixel[normal - tangent] == entry:
                    max_length = 0  # already tried from the segment's start
                length: cython.int = 1
                while length < max_length and pixel[length * tangent] == current:
                    if pixel[length * tangent + normal] != entry:
                        break
                    length += 1
                if length > 1 and RegionRemapper.try_fill(
                    self, x, y, 1 if is_vertical else length, length if is_vertical else 1, entry
                ):
                    continue
                if 0 < y < self.row_count - 2 and RegionRemapper.try_fill(
                    self, x - (side == 1), y - (side == 3), 2, 2, entry
                ):
                    continue
            # A single pixel is worth moving only at a corner, whose two sides give the same move.
            if is_vertical and (pixel[-tangent] == entry) | (pixel[tangent] == entry):
                RegionRemapper.try_fill(self, x, y, 1, 1, entry)

    def try_fill(
        self,
        left: cython.Py_ssize_t,
        top: cython.Py_ssize_t,
        columns: cython.Py_ssize_t,
        rows: cython.Py_ssize_t,
        entry: cython.int,
    ) -> cython.bint:
        """Fill a rect of the window with `entry` if the bits saved exceed the added error."""
        width: cython.Py_ssize_t = self.width
        corner: cython.p_uchar = cython.address(self.indices[top * width + left])
        cached_bits: cython.p_float = cython.address(self.bits[top * width + left])
        saved = cython.declare("unsigned char[16]")
        bits = cython.declare("float[18][20]")
        cost: cython.float = 0
        x: cython.Py_ssize_t
        y: cython.Py_ssize_t
        for y in range(rows):
            for x in range(columns):
                saved[y * columns + x] = corner[y * width + x]
                cost += RegionRemapper.compute_error_delta(self, left + x, top + y, entry)
        if cost > MAX_SAVED_BITS:
            return False

        # Per row, the column range whose cost depends on the rect.
        starts = cython.declare("int[18]")
        ends = cython.declare("int[18]")
        affected_rows: cython.Py_ssize_t = min(rows + 2, self.row_count - top)
        for y in range(affected_rows):
            starts[y], ends[y] = -(0 < y <= rows), columns + min(2, rows + 1 - y)
            for x in range(y * width + starts[y], y * width + ends[y]):
                if cached_bits[x] < 0:
                    self.count_bits(cython.address(corner[x]), 1, cython.address(cached_bits[x]))
                cost -= cached_bits[x]
        if cost > -1:
            return False
        for y in range(rows):
            for x in range(columns):
                corner[y * width + x] = entry
        for y in range(affected_rows):
            row: cython.p_uchar = cython.address(corner[y * width + starts[y]])
            cost += self.count_bits(row, (ends[y] - starts[y]) * (cost < 0), bits[y])
        if cost < 0:
            for y in range(affected_rows):
                for x in range(starts[y], ends[y]):
                    cached_bits[y * width + x] = bits[y][x - starts[y]]
        else:
            for y in range(rows):
                for x in range(columns):
                    corner[y * width + x] = saved[y * columns + x]
        return cost < 0

    def compute_error_delta(
        self, x: cython.Py_ssize_t, y: cython.Py_ssize_t, entry: cython.int
    ) -> cython.float:
        """Return the change in error, in bits, if window pixel (x, y) took `entry`."""
        pitch: cython.Py_ssize_t = self.pitch
        # The ring buffer layout is that of `select_row`.
        slot: cython.Py_ssize_t = ((self.first_row + y) & (self.window_rows - 1)) * pitch
        current: cython.int = self.indices[y * self.width + x]
        if self.window_ints[2 * slot + x]:
            return 1e6 * (current != entry)
        targets: cython.p_float = cython.address(self.window_floats[9 * slot + x])
        weights: cython.p_float = cython.address(targets[4 * pitch])
        deltas = cython.declare("float[4]")
        new = cython.declare("float[4]")
        c: cython.Py_ssize_t
        for c in range(4):
            old: cython.float = targets[c * pitch] - self.entries[current][c]
            new[c] = targets[c * pitch] - self.entries[entry][c]
            deltas[c] = (new[c] - old) * (new[c] + old)
        if (
            compute_normalized_error(
                new[0], new[1], new[2], new[3], targets[7 * pitch], targets[8 * pitch]
            )
            > 1
        ):
            return 1e6
        chroma: cython.float = weights[pitch] * (deltas[1] + deltas[2])
        luma_alpha: cython.float = weights[0] * deltas[0] + weights[2 * pitch] * deltas[3]
        return luma_alpha + chroma
