# ruff: noqa: C901
"""Rate-distortion remapping for .kmq: a beam search along each row.

The rate model is a fast adaptive approximation of the index coder. An index is cheap if a
neighbour has it, more so where the neighbours agree; costlier if it has only often been adjacent
to them; and nearly free if the same 3×3 neighbourhood had it before, as in a repeated glyph.

Inherited, by column: `nearest` and `run_nearest`, the best entries for the pixel's target and for
the mean of the next 5; `locked`, the remaining length of a run that must keep `nearest`, or −1 to
prohibit only refinement. *Excess* error is in bits above that of `nearest`. `bias_weights`
penalizes luma error × *bias*, the decaying sum of the luma errors to the left.
"""

from __future__ import annotations

import cython
import numpy as np
from cython.cimports.kmq.remap.error_model import compute_excess_error
from cython.cimports.kmq.remap.refine_regions import RegionRemapper
from cython.cimports.kmq.remap.texture import hash_neighborhoods
from cython.cimports.libc.math import log2f

from kmq.formats.kmq.coder_v1 import order_by_distance
from kmq.remap.params import RemapParams

MAX_BEAM = cython.declare(cython.int, 8)
MAX_PAIR_TOTAL = cython.declare(cython.int, 4095)  # above it, an entry's counts are halved
WEST = cython.declare(cython.int, -1)
PRUNE_BITS = cython.declare(cython.float, 16)  # behind the best path; never recovered later

_LOG2 = cython.declare("float[4200]")
for _count, _bits in enumerate(np.log2(np.arange(4200).clip(0.3)).tolist()):
    _LOG2[_count] = _bits


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _get_upper_context(above: cython.p_uchar, above2: cython.p_uchar) -> cython.int:
    """Return context bits 4 to 6: whether north equals north-east, north-west and north-north."""
    return (
        (above[0] == above[1]) << 4 | (above[0] == above[WEST]) << 5 | (above[0] == above2[0]) << 6
    )


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _match_above(entry: cython.int, above: cython.p_uchar) -> cython.int:
    """Return a bit mask of which of north, north-east and north-west equal `entry`."""
    return (entry == above[0]) | (entry == above[1]) << 1 | (entry == above[WEST]) << 2


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _get_context(
    pixel: cython.p_uchar, above: cython.p_uchar, above2: cython.p_uchar
) -> cython.int:
    """Return the 7-bit context of `pixel`: which of its causal neighbours are equal."""
    west: cython.int = pixel[WEST]
    context: cython.int = _get_upper_context(above, above2) | _match_above(west, above)
    return context | (west == pixel[2 * WEST]) << 3


@cython.final
@cython.cclass
class ContextRemapper(RegionRemapper):
    buffers: object
    beam_width: cython.int
    above: cython.p_uchar
    above2: cython.p_uchar
    # Per pixel and path: parent path << 8 | entry
    backpointers: cython.p_ushort

    # Indexed by context, then by the mask of neighbours that equal the entry
    counts = cython.declare("float[128][16]")
    costs = cython.declare("float[128][16]")
    pending_count: cython.int
    update_interval: cython.int
    # [neighbour][entry]: how often an entry that matched no neighbour was adjacent to it
    pair_counts = cython.declare("unsigned short[256][256]")
    pair_totals = cython.declare("int[256]")
    pair_weight: cython.float
    escape_cost: cython.float
    hash_table = cython.declare("unsigned int[65536]")  # key << 8 | entry
    keys: cython.p_uint  # neighbourhood hashes of the current row
    row_repeats: cython.p_const_uchar
    hit_cost: cython.float
    below_weight: cython.float
    max_below_cost: cython.float
    extra_count: cython.int
    similar = cython.declare("unsigned char[256][4]")
    miss_cost: cython.float

    @cython.locals(
        lines="unsigned char[:, ::1]",
        backpointers="unsigned short[::1]",
        keys="unsigned int[::1]",
        order="const unsigned char[:, ::1]",
        i=cython.int,
        j=cython.int,
    )
    def __init__(self, params: RemapParams, rows: slice) -> None:
        super().__init__(params, rows, 1 << 30)
        tuning = params.tuning
        self.beam_width = min(MAX_BEAM, params.effort.beam_width)
        lines = np.zeros((2, self.width + 2), np.uint8)
        backpointers = np.zeros(self.width * MAX_BEAM, np.uint16)
        self.above, self.above2 = cython.address(lines[0, 1]), cython.address(lines[1, 1])
        self.backpointers = cython.address(backpointers[0])
        keys = np.zeros(self.width, np.uint32)
        self.keys = cython.address(keys[0])
        self.buffers = [lines, backpointers, keys]
        self.pair_weight, self.escape_cost = tuning.neighbor_weight, tuning.new_entry_cost
        self.hit_cost, self.miss_cost = tuning.context_hit_cost, tuning.context_miss_cost

        order = order_by_distance(params.palette.colors)
        self.below_weight, self.max_below_cost = tuning.lookahead_weight, tuning.max_lookahead_cost
        self.extra_count = params.effort.extra_candidates
        for i in range(self.color_count):
            for j in range(4):
                self.similar[i][j] = order[i, min(j + 1, self.color_count - 1)]
            for j in range(1, min(25, self.color_count)):
                self.pair_counts[i][order[i, j]] = 24 // j
                self.pair_totals[i] += 24 // j
        for i in range(128):
            for j in range(16):
                match_count: cython.int = (j & 1) + (j >> 1 & 1) + (j >> 2 & 1) + (j >> 3)
                self.counts[i][j] = (
                    1 if j == 0 else 0.5 * match_count * match_count / (1 + 3 * (j & 9 == 0))
                )
        self.update_interval = 1024
        self._update_costs()

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _update_costs(self) -> cython.void:
        """Recompute `costs` from `counts`, and decay large counts."""
        i: cython.int
        j: cython.int
        for i in range(128):
            total: cython.float = 0
            for j in range(16):
                total += self.counts[i][j]
            for j in range(16):
                self.costs[i][j] = log2f(total / self.counts[i][j])
                if total > 400:
                    self.counts[i][j] = 0.1 + 0.7 * self.counts[i][j]
            self.costs[i][0] += self.escape_cost
        self.pending_count = 0

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _get_pair_cost(self, neighbor: cython.int, entry: cython.int) -> cython.float:
        bits: cython.float = (
            _LOG2[self.pair_totals[neighbor]] - _LOG2[self.pair_counts[neighbor][entry]]
        )
        return self.pair_weight * bits

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _estimate_below(self, x: cython.Py_ssize_t, entry: cython.int) -> cython.float:
        """Return a capped cost for the error of `entry` at the pixel below, which may reuse it."""
        d0: cython.float = self.scratch[x] - self.entries[entry][0]
        d1: cython.float = self.scratch[self.pitch + x] - self.entries[entry][1]
        d2: cython.float = self.scratch[2 * self.pitch + x] - self.entries[entry][2]
        error: cython.float = self.weights[self.pitch + x] * (d1 * d1 + d2 * d2)
        return min(self.below_weight * (error + self.weights[x] * d0 * d0), self.max_below_cost)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _count_pair(self, neighbor: cython.int, entry: cython.int) -> cython.void:
        k: cython.int
        self.pair_counts[neighbor][entry] += 2
        self.pair_totals[neighbor] += 2
        if self.pair_totals[neighbor] > MAX_PAIR_TOTAL:
            self.pair_totals[neighbor] = 0
            for k in range(self.color_count):
                self.pair_counts[neighbor][k] >>= 1
                self.pair_totals[neighbor] += self.pair_counts[neighbor][k]

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _commit_path(
        self,
        start: cython.Py_ssize_t,
        end: cython.Py_ssize_t,
        path: cython.int,
        out_row: cython.p_uchar,
    ) -> cython.void:
        """Backtrack `path` over [start, end) into `out_row`, and update the rate model."""
        x: cython.Py_ssize_t
        for x in range(end - 1, start - 1, -1):
            link: cython.int = self.backpointers[x * MAX_BEAM + path]
            out_row[x], path = link & 255, link >> 8
        for x in range(start, end):
            entry: cython.int = out_row[x]
            key: cython.uint = self.keys[x]
            if key:
                is_hit: cython.bint = self.hash_table[key & 0xFFFF] == key << 8 | entry
                if is_hit or self.row_repeats[x]:  # refinement would make repeats differ
                    self.locked[x], self.nearest[x] = -1, entry
                self.hash_table[key & 0xFFFF] = key << 8 | entry
                if is_hit:
                    continue
            if x < 2:
                continue
            above: cython.p_uchar = cython.address(self.above[x])
            west: cython.int = out_row[x - 1]
            context: cython.int = _get_context(
                cython.address(out_row[x]), above, cython.address(self.above2[x])
            )
            match_mask: cython.int = _match_above(entry, above) | (entry == west) << 3
            self.counts[context][match_mask] += 1
            if not match_mask:
                self._count_pair(west, entry)
                self._count_pair(above[0], entry)
        self.pending_count += end - start

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    @cython.locals(key=cython.uint)
    def _search_segment(
        self, start: cython.Py_ssize_t, out_row: cython.p_uchar
    ) -> cython.Py_ssize_t:
        """Choose indices from `start` up to the next locked pixel, and return its column."""
        # The surviving paths, cheapest first
        totals = cython.declare("float[9]")
        biases = cython.declare("float[9]")
        tails = cython.declare("int[9]")  # last entry, plus 256 if it repeats the previous one
        contexts = cython.declare("int[9]")
        sort_keys = cython.declare("int[9]")
        candidates = cython.declare("int[16]")
        new_totals = cython.declare("float[16]")
        new_biases = cython.declare("float[16]")
        new_tails = cython.declare("int[16]")
        new_links = cython.declare("int[16]")
        is_listed = cython.declare("unsigned char[256]")
        i: cython.int
        j: cython.int
        for i in range(256):
            is_listed[i] = 0
        path_count: cython.int = 1
        totals[0] = biases[0] = 0
        tails[0] = out_row[start - 1] if start else self.above[0]
        tails[0] |= 256 * (start < 2 or out_row[start - 2] == tails[0])
        x: cython.Py_ssize_t = start
        while x < self.width and not self.locked[x]:
            above: cython.p_uchar = cython.address(self.above[x])
            context: cython.int = _get_upper_context(above, cython.address(self.above2[x]))
            key = self.keys[x]
            predicted: cython.int = -1
            if key and self.hash_table[key & 0xFFFF] >> 8 == key:
                predicted = self.hash_table[key & 0xFFFF] & 255
            candidates[0], candidates[1] = self.nearest[x], self.run_nearest[x]
            candidates[2], candidates[3] = above[0], above[1]
            candidates[4] = above[WEST] if predicted < 0 else predicted
            for j in range(path_count):
                candidates[5 + j] = tails[j] & 255
                contexts[j] = context | _match_above(tails[j] & 255, above) | tails[j] >> 8 << 3
            for j in range(self.extra_count):
                candidates[5 + path_count + j] = self.similar[self.run_nearest[x]][j]
            unique_count: cython.int = 0
            for i in range(5 + path_count + self.extra_count):
                entry: cython.int = candidates[i]
                candidates[unique_count] = entry
                unique_count += not is_listed[entry]
                is_listed[entry] = 1

            for j in range(MAX_BEAM):
                sort_keys[j] = 0x7FFFFFFF
            for i in range(unique_count):
                entry = candidates[i]
                is_listed[entry] = 0
                error: cython.float = compute_excess_error(self, x, entry, 0)
                error += self._estimate_below(x, entry)
                luma_error: cython.float = self.targets[x] - self.entries[entry][0]
                bias_slope: cython.float = self.bias_weights[x] * luma_error
                match_mask: cython.int = _match_above(entry, above)
                pair_cost: cython.float = self._get_pair_cost(above[0], entry)
                min_total: cython.float = 1e30
                parent: cython.int = 0
                for j in range(path_count):
                    west: cython.int = tails[j] & 255
                    full_mask: cython.int = match_mask | (entry == west) << 3
                    total: cython.float = self.costs[contexts[j]][full_mask]
                    total += (pair_cost + self._get_pair_cost(west, entry)) * (full_mask == 0)
                    if entry == predicted:
                        total = min(total, self.hit_cost)
                    elif predicted >= 0:
                        total += self.miss_cost
                    total += totals[j] + bias_slope * biases[j]
                    parent = j if total < min_total else parent
                    min_total = min(min_total, total)
                new_totals[i] = min_total + error
                new_biases[i] = self.bias_decay * biases[parent] + luma_error
                new_tails[i] = entry | (entry == tails[parent] & 255) << 8
                new_links[i] = entry | parent << 8
                # Branchless insertion sort, with the candidate's index in the key's low bits.
                sort_key: cython.int = (
                    cython.cast(cython.int, 64 * max(-1e5, min(1e5, min_total + error))) * 16 + i
                )
                for j in range(self.beam_width):
                    lower: cython.int = min(sort_key, sort_keys[j])
                    sort_key = max(sort_key, sort_keys[j])
                    sort_keys[j] = lower

            path_count = 0
            min_total = new_totals[sort_keys[0] & 15]
            for j in range(min(unique_count, self.beam_width)):
                i = sort_keys[j] & 15
                totals[j] = new_totals[i] - min_total
                biases[j], tails[j] = new_biases[i], new_tails[i]
                self.backpointers[x * MAX_BEAM + j] = new_links[i]
                path_count += totals[j] < PRUNE_BITS
            x += 1

        best: cython.int = 0
        if x < self.width:  # continuing into the locked pixel is cheaper than switching entry
            for j in range(path_count):
                if tails[j] & 255 == self.nearest[x] and totals[j] < 2:
                    best = j
        self._commit_path(start, x, best, out_row)
        return x

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def remap_row(self, y: cython.Py_ssize_t, out_row: cython.p_uchar) -> cython.void:
        """Choose the indices of row `y` by beam search, and write them to `out_row`."""
        self.find_run_entries()
        below: cython.Py_ssize_t = min(y + 1, self.height - 1) * self.width
        self.project_spans(cython.address(self.packed_rgba[below]), self.scratch)
        self.row_repeats = cython.address(self.repeat_counts[(y - self.top) * self.repeat_stride])
        if self.repeat_stride:
            hash_neighborhoods(self.packed_rgba, self.width, self.height, y, self.keys)
        width: cython.Py_ssize_t = self.width
        x: cython.Py_ssize_t = 0
        while x < width:
            x = x + self.locked[x] if self.locked[x] else self._search_segment(x, out_row)
        self._push_row(out_row)
        if self.pending_count >= self.update_interval:
            self.update_interval = min(2 * self.update_interval, 16384)
            self._update_costs()

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _push_row(self, row: cython.p_uchar) -> cython.void:
        width: cython.Py_ssize_t = self.width
        above: cython.p_uchar = self.above2
        self.above, self.above2 = above, self.above
        x: cython.Py_ssize_t
        for x in range(width):
            above[x] = row[x]
        above[WEST], above[width] = above[0], above[width - 1]

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def copy_refined_rows(self) -> cython.void:
        y: cython.Py_ssize_t
        for y in range(max(0, self.row_count - 2), self.row_count):
            self._push_row(cython.address(self.indices[y * self.width]))

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def count_bits(
        self, indices: cython.p_uchar, count: cython.Py_ssize_t, bits: cython.p_float
    ) -> cython.float:
        """Estimate the bits of `count` consecutive `indices` into `bits`, and return their sum."""
        total: cython.float = 0
        x: cython.Py_ssize_t
        for x in range(count):
            above: cython.p_uchar = cython.address(indices[x - self.width])
            entry: cython.int = indices[x]
            west: cython.int = indices[x - 1]
            context: cython.int = _get_context(
                cython.address(indices[x]), above, cython.address(above[-self.width])
            )
            match_mask: cython.int = _match_above(entry, above) | (entry == west) << 3
            cost: cython.float = self.costs[context][match_mask]
            if not match_mask:
                cost += self._get_pair_cost(west, entry) + self._get_pair_cost(above[0], entry)
            bits[x] = cost
            total += cost
        return total
