# ruff: noqa: C901
"""Rate-distortion remapping for deflate: a shortest-path parse of each row with lossy matches.

A token is a literal, a run of one entry or a match, and costs its bits plus the error of its
pixels. Runs and near matches in the rows above are *lanes*, which advance together in one
vectorized loop. Far matches, such as glyphs, come from hash chains and are tried one at a time.

Positions index the unfiltered PNG scanline: position 0 is the filter byte, a zero.

Inherited state is indexed by column x = position − 1. Its rows are padded by 4 elements before and
at least 13 after, so the filter byte's x = −1 and a hash that reads past the row's end are valid.
- `nearest`: the best entry for the pixel's target; `run_nearest`: for the mean of the next 5.
- `locked`: 0, or the remaining length of a run that must keep `nearest`.
- `min_errors`: the error of `nearest` in bits. *Excess* error is the amount above that.
- `bias_weights`: bits per unit of luma error × *bias*, the decaying sum of those to the left.
- `spans`: (start, end) column pairs, which omit the interior of long locked runs.

Refinement gives a literal and its copies (a *group*) a better entry; group 0 never changes.
That preserves most matches but not all, so the recorded tokens are only hints to the encoder.
"""

from __future__ import annotations

import cython
import numpy as np
from cython.cimports.kmq.formats.deflate.symbols import (
    COST_SCALE,
    DISTANCE_BASE,
    LENGTH_BASE,
    MAX_MATCH,
    WINDOW_SIZE,
    SymbolModel,
)
from cython.cimports.kmq.metrics.sensitivity import compute_normalized_error
from cython.cimports.kmq.remap.error_model import compute_excess_error
from cython.cimports.kmq.remap.refine import RefiningRemapper
from cython.cimports.libc.string import memcmp, memcpy, memset

from kmq.arrays import UInt32Array
from kmq.remap.params import RemapParams

# A lane's state is 256 × its cost above the best path. With the lane id in the low bits, the
# argmin is a plain minimum. States are floats, as baseline x86-64 has no integer vector minimum.
INFINITE_COST = cython.declare(cython.float, 1000 * 32 * 256)  # 32 is `COST_SCALE`
PADDING = cython.declare(cython.int, 32)  # columns on each side of the rows above
MAX_PROBE_ERROR = cython.declare(cython.float, 5)  # bits, at the third pixel of a far match
SENTINEL = cython.declare(cython.float, 1e9)  # chroma of the padding, so that no match uses it


@cython.final
@cython.cclass
class DeflateRemapper(RefiningRemapper):
    buffers: object
    stride: cython.Py_ssize_t
    stream: cython.p_uchar  # the strip's scanlines
    row_start: cython.Py_ssize_t  # offset in `stream`

    symbols: SymbolModel  # adaptive symbol counts and costs
    pending_count: cython.int
    update_interval: cython.int
    base_length_cost: cython.int

    # Colours of the rows above, interleaved so that a pixel's lanes are contiguous
    rows_above: cython.int
    columns_above: cython.int
    above: cython.p_float
    above_pitch: cython.Py_ssize_t

    # The float arrays have 8 elements of padding, since a stride of 1 KiB causes cache conflicts.
    lane_count: cython.int  # a multiple of 8, the vector width
    run_lane_count: cython.int  # a power of two; these lanes come first
    states = cython.declare("float[264]")
    start_costs = cython.declare("float[264]")  # the state of a lane that starts here
    biases = cython.declare("float[264]")  # decaying sum of luma errors
    ages = cython.declare("float[264]")  # in search steps
    lengths = cython.declare("float[264]")  # in search steps, if the lane ends here
    lane_ids = cython.declare("float[264]")
    min_lengths = cython.declare("float[264]")
    run_colors = cython.declare("float[4][264]")  # 0 in the lanes of matches
    is_match = cython.declare("float[264]")
    distances = cython.declare("int[256]")
    run_entries = cython.declare("int[16]")
    run_start_cost: cython.float  # excluding the literal
    last_distance: cython.int

    # The cheapest path to each position of the row, and its last token
    costs: cython.p_int
    token_starts: cython.p_int
    token_distances: cython.p_int  # 0 for a literal, 1 for a run
    token_entries: cython.p_int  # the last byte
    positions: cython.p_int  # of each search step
    step_count: cython.int
    path: cython.p_int
    path_length: cython.int

    # Far matches
    max_chain: cython.int
    max_match_error: cython.float
    covered_end: cython.int  # end of the furthest low-error match in this row
    covered_margin: cython.int
    miss_count: cython.int  # searches since the last long match
    max_misses: cython.int
    classes = cython.declare("unsigned char[256]")  # per entry: its cell on a coarse colour grid
    hash_head = cython.declare("int[2][8192]")
    hash_prev = cython.declare("unsigned short[32768][2]")  # distance to the previous position
    tried_matches = cython.declare("int[512][2]")  # direct-mapped: distance, end in `stream`
    far_distances: cython.p_ushort  # token distances of the row above

    window_distances: cython.p_ushort  # token distance per position, for the window's rows

    tokens: cython.p_uint
    token_count: cython.Py_ssize_t

    @cython.locals(
        stream="unsigned char[::1]",
        above="float[:, ::1]",
        ints="int[:, ::1]",
        tokens="unsigned int[::1]",
        window_distances="unsigned short[::1]",
        classes="const unsigned char[::1]",
    )
    def __init__(self, params: RemapParams, rows: slice) -> None:
        super().__init__(params, rows, WINDOW_SIZE)
        tuning, effort = params.tuning, params.effort
        self.stride = self.width + 1
        self.rows_above = min(
            effort.near_match_rows, max(1, (WINDOW_SIZE - PADDING) // self.stride)
        )
        self.columns_above = 8 * (1 + effort.near_match_rows // 4)  # whole vectors
        stream = np.zeros(self.stride * (self.bottom - self.top) + 8, np.uint8)  # read in words
        match_lane_count = self.rows_above * self.columns_above
        self.run_lane_count = min(16, match_lane_count)
        self.lane_count = self.run_lane_count + match_lane_count
        self.above_pitch = (self.stride + 2 * PADDING) * self.rows_above
        initial = np.zeros((4, self.above_pitch), np.float32)
        initial[1] = SENTINEL
        above = initial
        ints = np.zeros((6, self.stride + 2), np.intc)
        tokens = np.empty(stream.shape[0] + 1, np.uint32)
        self.stream, self.above = cython.address(stream[0]), cython.address(above[0, 0])
        self.tokens = cython.address(tokens[0])
        self.costs = cython.address(ints[0, 0])
        self.token_starts = cython.address(ints[1, 0])
        self.token_distances = cython.address(ints[2, 0])
        self.token_entries = cython.address(ints[3, 0])
        self.positions = cython.address(ints[4, 0])
        self.path = cython.address(ints[5, 0])
        window_distances = np.zeros(self.window_rows * self.stride, np.uint16)
        self.window_distances = self.far_distances = cython.address(window_distances[0])
        self.buffers = [stream, above, ints, tokens, window_distances]

        self.symbols = SymbolModel()
        self.max_chain = effort.max_chain_length
        self.max_match_error = tuning.max_match_error * COST_SCALE
        self.covered_margin, self.max_misses = (
            2 * effort.max_chain_length,
            6 * effort.max_chain_length,
        )
        classes = params.compute_entry_classes()
        counts: cython.p_float = self.symbols.counts
        i: cython.int
        for i in range(self.color_count):
            self.classes[i] = classes[i]
            counts[i] = 150.0 / self.color_count
        for i in range(29):
            counts[LENGTH_BASE + i] = 30 * 0.8**i
        for i in range(30):
            counts[DISTANCE_BASE + i] = 2
        counts[DISTANCE_BASE] = 60
        for i in range(self.rows_above):
            symbol: cython.int = self.symbols.distance_codes[
                min(WINDOW_SIZE, (i + 1) * self.stride)
            ]
            counts[DISTANCE_BASE + symbol] += 30 / (i + 1)
        self.update_interval = 256
        self._update_costs()

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _update_costs(self) -> cython.void:
        self.symbols.update_costs()
        costs: cython.p_int = self.symbols.length_costs
        self.base_length_cost = min(costs[3], costs[4], costs[5], costs[6], costs[7])
        self.pending_count = 0

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _get_match_cost(self, distance: cython.int) -> cython.int:
        """Return the cost of a short match at `distance`, in units of 1 / `COST_SCALE` bits."""
        cost: cython.int = self.symbols.distance_costs[self.symbols.distance_codes[distance]]
        return self.base_length_cost + cost

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _relax(
        self,
        end: cython.int,
        cost: cython.int,
        start: cython.int,
        distance: cython.int,
        entry: cython.int,
    ) -> cython.void:
        """Record the token [start, end) if it gives the cheapest path to `end` so far."""
        if cost < self.costs[end]:
            self.costs[end] = cost
            self.token_starts[end] = start
            self.token_distances[end] = distance
            self.token_entries[end] = entry

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _try_match(self, pos: cython.int, distance: cython.int) -> cython.void:
        """Relax the path with each useful length of the match at `distance` that covers `pos`."""
        if distance < 2 or distance > min(WINDOW_SIZE, self.row_start + pos):
            return
        tried: cython.p_int = self.tried_matches[distance & 511]
        if (tried[0] == distance) & (tried[1] > self.row_start + pos):
            return
        source: cython.p_uchar = cython.address(self.stream[self.row_start - distance])
        shift: cython.int = -1  # positions count from the filter byte
        nearest: cython.p_uchar = cython.address(self.nearest[shift])
        locked: cython.p_int = cython.address(self.locked[shift])
        ends = cython.declare("int[259]")  # positions at which the match may end
        errors = cython.declare("int[259]")  # up to each of those
        end_count: cython.int = 0
        error: cython.float = 0
        allowance: cython.float = self.max_match_error
        bias: cython.float = 0
        limit: cython.int = min(pos + MAX_MATCH, self.stride)
        end: cython.int = min(limit - 1, pos + 2)
        if source[end] != nearest[end] and (
            locked[end] or compute_excess_error(self, end - 1, source[end], 0) > MAX_PROBE_ERROR
        ):
            return
        end = pos
        while end < limit:
            entry: cython.int = source[end]
            if entry != nearest[end]:
                if locked[end]:
                    break
                excess: cython.float = COST_SCALE * compute_excess_error(self, end - 1, entry, bias)
                bias = self.bias_decay * bias + self.targets[end - 1] - self.entries[entry][0]
                allowance -= excess
                if allowance < 0:
                    break
                error += max(excess, -self.max_match_error)
            is_edge: cython.bint = nearest[end] != nearest[end - 1]
            allowance = min(self.max_match_error, allowance + 3 * COST_SCALE * is_edge)
            end_count += is_edge | (nearest[end - 1] != nearest[end - 2])  # never inside a run
            end += 1
            while min(locked[end - 1], limit - end) > 8 and not memcmp(
                cython.address(source[end]), cython.address(nearest[end]), 8
            ):
                end += 8
            ends[end_count], errors[end_count] = end, cython.cast(cython.int, error)
        if end < pos + 2:
            return
        tried[0], tried[1] = distance, self.row_start + end - 1
        if error < self.max_match_error / 2:
            self.covered_end = max(self.covered_end, end)
        if end >= pos + 6:
            self.miss_count = 0

        # Extend the match backward over the search steps whose bytes equal the nearest entries.
        first: cython.int = pos
        min_start: cython.int = max(0, distance - self.row_start, end - min(distance, MAX_MATCH))
        i: cython.int
        for i in range(self.step_count - 2, -1, -1):
            x: cython.int = self.positions[i]
            size: cython.int = self.positions[i + 1] - x
            if x < min_start or source[x] != nearest[x]:
                break
            if size > 1 and memcmp(cython.address(source[x]), cython.address(nearest[x]), size):
                break
            first = x if self.costs[x] < self.costs[first] else first
        start_cost: cython.int = self.costs[first] + self._get_match_cost(distance)
        for i in range(1, end_count + 1):
            if ends[i] >= first + 3:
                self._relax(ends[i], start_cost + errors[i], first, distance, source[ends[i] - 1])

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _search_hash_chain(self, pos: cython.int) -> cython.void:
        """Insert `pos` in two hash chains (exact indices, entry classes) and try their matches."""
        nearest: cython.p_uchar = cython.address(self.nearest[pos - 1])
        keys = cython.declare("unsigned int[2]")
        multiplier: cython.uint = 0x9E3779B1
        keys[0] = keys[1] = 0
        i: cython.int
        chain: cython.int
        for i in range(6):
            keys[0] = (keys[0] + nearest[i] + 1) * multiplier
        for i in range(4):
            keys[1] = (keys[1] + self.classes[nearest[i]] + 1) * multiplier
        position: cython.int = self.row_start + pos
        # Searching gains nothing deep inside a good match, and finds nothing in noise.
        skip_search: cython.bint = pos + self.covered_margin < self.covered_end or (
            self.miss_count > self.max_misses and self.miss_count & 3 != 0
        )
        self.miss_count += 1
        if not skip_search:
            self._try_match(pos, self.far_distances[pos])
        is_edge: cython.bint = self.classes[nearest[0]] != self.classes[self.nearest[pos - 2]]
        for chain in range(1 + is_edge):
            distance: cython.int = position - self.hash_head[chain][keys[chain] >> 19]
            self.hash_head[chain][keys[chain] >> 19] = position
            self.hash_prev[position & (WINDOW_SIZE - 1)][chain] = min(distance, WINDOW_SIZE)
            if skip_search:
                continue
            for i in range(self.max_chain if chain else 1 + self.max_chain // 2):  # noqa: B007
                if distance >= min(position, WINDOW_SIZE):
                    break
                self._try_match(pos, distance)
                distance += self.hash_prev[(position - distance) & (WINDOW_SIZE - 1)][chain]

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _write_path(self, end: cython.int) -> cython.void:
        """Write the cheapest path to `end` into `stream`, so that later matches can refer to it."""
        row: cython.p_uchar = cython.address(self.stream[self.row_start])
        shared_count: cython.int = self.path_length
        new_count: cython.int = 0
        pos: cython.int = end
        while True:
            while self.path[shared_count] > pos:
                shared_count -= 1
            if self.path[shared_count] == pos:
                break
            new_count += 1
            pos = self.token_starts[pos]
        self.path_length = shared_count + new_count
        i: cython.int
        x: cython.int
        for i in range(self.path_length, shared_count, -1):
            self.path[i] = end
            end = self.token_starts[end]
        for i in range(shared_count, self.path_length):
            end = self.path[i + 1]
            distance: cython.int = self.token_distances[end]
            pos = self.path[i]
            if distance < 2:
                entry: cython.uchar = self.token_entries[end]
                for x in range(pos, end):
                    row[x] = entry
            elif distance >= end:
                for x in range(pos, end):
                    row[x] = row[x - distance]
            else:  # the source is in this row, and may have changed since it was evaluated
                for x in range(pos, end):
                    row[x] = row[x - distance]
                    if row[x] != self.nearest[x - 1] and (
                        self.locked[x - 1]
                        or COST_SCALE * compute_excess_error(self, x - 1, row[x], 0)
                        > 2 * self.max_match_error
                    ):
                        row[x] = self.nearest[x - 1]
            row[0] = 0

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _init_lanes(self, y: cython.int) -> cython.void:
        """Reset the lanes and assign their match distances for strip row `y`."""
        rows: cython.int = self.rows_above
        j: cython.int
        for j in range(self.lane_count):
            self.states[j] = self.start_costs[j] = INFINITE_COST
            self.biases[j] = self.ages[j] = 0
            self.min_lengths[j], self.lane_ids[j] = SENTINEL, j
            self.is_match[j] = j >= self.run_lane_count
            if j < self.run_lane_count:
                self.distances[j], self.run_entries[j] = 1, -1
                continue
            dy: cython.int = 1 + (y + rows - 1 - (j - self.run_lane_count) % rows) % rows
            dx: cython.int = (j - self.run_lane_count) // rows - self.columns_above // 2
            distance: cython.int = dy * self.stride - dx
            self.distances[j] = distance
            if 1 < distance <= WINDOW_SIZE:
                self.start_costs[j], self.min_lengths[j] = 256 * self._get_match_cost(distance), 3
                if distance == self.last_distance:  # continues from the previous row
                    self.states[j] = 0
        if self.last_distance == 1 and self.stream[self.row_start - 1] == 0:
            self._assign_run_lane(0)
            self.states[0] = 0

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _assign_run_lane(self, entry: cython.int) -> cython.void:
        """Assign a run lane to `entry`, unless that lane holds a competitive run."""
        j: cython.int = entry & (self.run_lane_count - 1)
        c: cython.int
        if self.run_entries[j] != entry and self.states[j] > self.run_start_cost:
            self.run_entries[j], self.min_lengths[j] = entry, 4  # a literal plus a minimum match
            self.start_costs[j] = self.run_start_cost + 256 * self.symbols.literal_costs[entry]
            self.states[j], self.biases[j] = INFINITE_COST, 0
            for c in range(4):
                self.run_colors[c][j] = self.entries[entry][c]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _advance_lanes(self, x: cython.Py_ssize_t, best_delta: cython.float) -> cython.float:
        """Extend all lanes over column `x`. Return the cheapest state that is long enough to end.

        `best_delta` is the best path's last cost increase. A lane restarts from that path if
        this is cheaper than continuing.
        """
        pitch: cython.Py_ssize_t = self.pitch
        unit: cython.float = 32 * 256  # `COST_SCALE` × 256: one bit as a lane state
        luma: cython.float = unit * self.weights[x]
        chroma: cython.float = unit * self.weights[pitch + x]
        alpha: cython.float = unit * self.weights[2 * pitch + x]
        min_error: cython.float = unit * self.min_errors[x]
        scales: cython.p_float = self.inv_sq_tolerance
        column: cython.Py_ssize_t = x + 1 + PADDING - self.columns_above // 2
        above: cython.p_float = cython.address(
            self.above[column * self.rows_above - self.run_lane_count]
        )
        errors = cython.declare("float[264]")  # local, so that they cannot alias `above`
        d = cython.declare("float[3][264]")  # target minus lane colour
        j: cython.Py_ssize_t
        c: cython.Py_ssize_t
        for j in range(self.lane_count & ~7):
            for c in range(3):
                d[c][j] = self.targets[c * pitch + x] - self.run_colors[c][j]
                d[c][j] -= self.is_match[j] * above[c * self.above_pitch + j]
            errors[j] = chroma * (d[1][j] * d[1][j] + d[2][j] * d[2][j]) - min_error
            errors[j] += luma * d[0][j] * d[0][j]
        if self.channel_count == 4 or self.sensitivity_map:
            for j in range(self.lane_count & ~7):
                d3: cython.float = self.targets[3 * pitch + x] - self.run_colors[3][j]
                d3 -= self.is_match[j] * above[3 * self.above_pitch + j]
                normalized_error: cython.float = compute_normalized_error(
                    d[0][j], d[1][j], d[2][j], d3, scales[x], scales[pitch + x]
                )
                errors[j] += alpha * d3 * d3 + (INFINITE_COST if normalized_error > 1 else 0)

        bias_weight: cython.float = unit * self.bias_weights[x]
        decay: cython.float = self.bias_decay
        min_state: cython.float = -500 * unit
        rounding: cython.float = 1.5 * (1 << 30) * 2  # adding it rounds to a multiple of 256
        unreachable: cython.float = 1e9
        one: cython.float = 1
        best: cython.float = unreachable
        for j in range(self.lane_count & ~7):
            bias: cython.float = self.biases[j]
            # `end_cost` does not depend on `best_delta`, so the CPU can overlap two pixels.
            state: cython.float = self.states[j] + errors[j] + bias_weight * bias * d[0][j]
            age: cython.float = self.ages[j] + one
            lane_id: cython.float = self.lane_ids[j]
            end_cost: cython.float = (max(state, min_state) + rounding) - rounding
            end_cost += lane_id + (unreachable if age < self.min_lengths[j] else 0)
            best = min(best, end_cost)
            state -= best_delta
            restart: cython.float = self.start_costs[j] + errors[j]
            continues: cython.float = one if state < restart else 0
            self.states[j] = min(state, restart)
            self.lengths[j] = age
            self.ages[j] = one + continues * (age - one)
            self.biases[j] = d[0][j] + continues * decay * bias
        return best - best_delta

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _skip_locked_run(
        self, pos: cython.int, end: cython.int, best_delta: cython.float
    ) -> cython.float:
        """Advance the lanes over a locked run's interior [pos, end), and return the best state.

        Only its run and the match directly above survive, paying once per maximum match length.
        """
        row: cython.p_uchar = cython.address(self.stream[self.row_start])
        entry: cython.uchar = row[pos]
        differs: cython.uchar = self.row_start == 0 or self.stride > WINDOW_SIZE
        best: cython.float = INFINITE_COST
        j: cython.Py_ssize_t
        for j in range(pos - self.stride, end - self.stride if not differs else pos - self.stride):
            differs |= row[j] ^ entry
        for j in range(self.lane_count):
            state: cython.float = min(self.states[j] - best_delta, INFINITE_COST)
            state = max(-INFINITE_COST, state)
            self.states[j], self.biases[j] = INFINITE_COST, 0
            if (
                (self.run_entries[j] == entry)
                if j < self.run_lane_count
                else (self.distances[j] == self.stride and not differs)
            ):
                extra_cost: cython.int = (
                    self._get_match_cost(self.distances[j]) * (end - pos) // MAX_MATCH
                )
                self.states[j] = state + 256 * min(extra_cost, 200 * COST_SCALE)
                self.lengths[j] = self.ages[j] = self.ages[j] + 1
                best = min(best, 256 * cython.cast(cython.int, self.states[j] / 256) + j)
        return best

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _search_row(self) -> cython.void:
        """Fill `costs` and the `token_*` arrays with the cheapest path to each position."""
        row: cython.p_uchar = cython.address(self.stream[self.row_start])
        self.step_count = 0
        run_mask: cython.int = self.run_lane_count - 1
        written_end: cython.int = 0
        assigned_end: cython.int = 0  # run lanes are assigned up to this position
        cost: cython.int = 0
        best_delta: cython.float = 0
        last_entry: cython.int = 256
        pos: cython.int = 0
        i: cython.int
        self.costs[0] = 0
        while pos < self.stride:
            x: cython.int = pos - 1
            self.positions[self.step_count] = pos
            self.step_count += 1
            nearest: cython.int = self.nearest[x]
            end: cython.int = pos + 1
            distance: cython.int = 0
            token_cost: cython.int = self.symbols.literal_costs[nearest]
            if self.locked[x] > 3 and x > 1 and self.locked[x - 2] == self.locked[x] + 2:
                end, distance = pos + self.locked[x] - 1, 1
                best: cython.float = self._skip_locked_run(pos, end, best_delta)
                token_cost = token_cost * (last_entry != nearest) + self._get_match_cost(1)
                token_cost += min(
                    200 * COST_SCALE, self._get_match_cost(1) * (end - pos) // MAX_MATCH
                )
            else:
                if self.max_chain and pos > 1 and nearest != self.nearest[x - 1]:
                    if pos - written_end > 16:
                        self._write_path(pos)
                        written_end = pos
                    self._search_hash_chain(pos)
                if pos >= assigned_end:
                    assigned_end = pos + 4
                    for i in range(x + 3, x - 1, -1):
                        self._assign_run_lane(self.run_nearest[i])
                i = last_entry & run_mask
                is_same_run: cython.bint = last_entry == nearest == self.run_entries[i]
                state_without_literal: cython.float = self.run_start_cost + best_delta
                if self.locked[x] and is_same_run and state_without_literal < self.states[i]:
                    self.states[i], self.ages[i] = state_without_literal, 0
                best = self._advance_lanes(x, best_delta)

            # The last token is the best lane's, the default literal or run, or a far match.
            state: cython.int = cython.cast(cython.int, min(best, INFINITE_COST))
            lane: cython.int = state & 255
            start: cython.int = self.positions[
                max(0, self.step_count - cython.cast(cython.int, self.lengths[lane]))
            ]
            lane_cost: cython.int = state >> 8
            lane_distance: cython.int = self.distances[lane]
            lane_entry: cython.int = row[max(-self.row_start, end - 1 - lane_distance)]
            run_entry: cython.int = self.run_entries[lane & run_mask]
            lane_entry = run_entry if lane <= run_mask else lane_entry
            lane_mask: cython.int = -(
                (lane_cost < token_cost)
                & (best < INFINITE_COST)
                & (self.row_start + start >= lane_distance * (lane > run_mask))
            )
            token_cost += (lane_cost - token_cost) & lane_mask
            self._relax(
                end,
                cost + token_cost,
                pos + ((start - pos) & lane_mask),
                distance + ((lane_distance - distance) & lane_mask),
                nearest + ((lane_entry - nearest) & lane_mask),
            )
            best_delta = 256 * max(-400 * COST_SCALE, self.costs[end] - cost)
            cost, last_entry, pos = self.costs[end], self.token_entries[end], end

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _record_path(self) -> cython.void:
        """Append the row's path to `tokens`, and update the symbol counts."""
        distances: cython.p_ushort = cython.address(
            self.window_distances[self.row_start % (self.window_rows * self.stride)]
        )
        self.far_distances = distances
        counts: cython.p_float = self.symbols.counts
        row: cython.p_uchar = cython.address(self.stream[self.row_start])
        i: cython.int
        x: cython.int
        for i in range(self.path_length):
            pos: cython.int = self.path[i]
            end: cython.int = self.path[i + 1]
            distance: cython.int = self.token_distances[end]
            for x in range(pos, end):
                distances[x] = distance
            x = pos
            while x < end:
                length: cython.int = min(end - x, 0xFFFF)
                last_token: cython.uint = self.tokens[self.token_count]
                if last_token >> 16 == distance and (last_token & 0xFFFF) + length <= 0xFFFF:
                    self.tokens[self.token_count] += length
                else:
                    self.token_count += 1
                    self.tokens[self.token_count] = distance << 16 | length
                x += length
            if distance == 0 or (distance == 1 and (pos == 0 or row[pos] != row[pos - 1])):
                counts[row[pos]] += 1
                pos += 1
            self.symbols.count_match(distance, end - pos)
            self.last_distance = distance
        self.pending_count += self.path_length
        if self.pending_count >= self.update_interval:
            self.update_interval = min(2 * self.update_interval, 2048)
            self._update_costs()

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def remap_row(self, y: cython.Py_ssize_t, out_row: cython.p_uchar) -> cython.void:
        """Find the cheapest token path through row `y`, and write its indices to `out_row`."""
        self.find_run_entries()
        y -= self.top
        self.row_start = y * self.stride
        stride: cython.Py_ssize_t = self.stride
        row: cython.p_uchar = cython.address(self.stream[self.row_start])
        costs: cython.p_int = self.costs
        x: cython.Py_ssize_t
        c: cython.int
        for c in range(4):  # the filter byte is a pixel that is locked to entry 0
            self.targets[c * self.pitch - 1] = self.entries[0][c]
        for c in range(3):
            self.weights[c * self.pitch - 1] = 100
        x = -1
        self.locked[x] = 1
        memcpy(row, cython.address(self.nearest[x]), stride)
        for x in range(stride + 1):
            costs[x] = 0x7FFFFFFF
        self.path_length = self.covered_end = 0
        if y == 0:
            self.tokens[0] = 0
        self.run_start_cost = 256 * self._get_match_cost(1)
        self._init_lanes(y)
        self._search_row()
        self._write_path(stride)
        self._record_path()
        memcpy(out_row, cython.address(row[1]), self.width)
        self._store_above(y, y >= self.rows_above)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _store_above(self, y: cython.Py_ssize_t, is_incremental: cython.bint) -> cython.void:
        """Copy the colours of strip row `y` into `above`, which the lanes read.

        If `is_incremental`, skip the pixels that equal those of the row that it replaces.
        """
        rows_above: cython.Py_ssize_t = self.rows_above
        pitch: cython.Py_ssize_t = self.above_pitch
        row: cython.p_uchar = cython.address(self.stream[y * self.stride])
        above: cython.p_float = cython.address(self.above[PADDING * rows_above + y % rows_above])
        color = cython.declare("float[4]")
        x: cython.Py_ssize_t
        c: cython.Py_ssize_t
        start: cython.Py_ssize_t
        for start in range(0, self.stride, 8):
            old: cython.Py_ssize_t = start - rows_above * self.stride
            if is_incremental and not memcmp(
                cython.address(row[start]), cython.address(row[old]), 8
            ):
                continue
            for x in range(start, min(start + 8, self.stride)):
                memcpy(color, self.entries[row[x]], 16)
                for c in range(4):
                    above[c * pitch + x * rows_above] = color[c]

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def find_groups(self) -> cython.int:
        """Group each literal with all pixels copied from it, and return the group count."""
        width: cython.Py_ssize_t = self.width
        groups: cython.p_int = self.groups
        top: cython.Py_ssize_t = self.first_row - self.top
        count: cython.int = 1
        span: cython.int
        x: cython.Py_ssize_t
        y: cython.Py_ssize_t
        memset(groups, 0, 4 * self.row_count * width)
        for y in range(self.row_count):
            self.select_row(self.first_row + y)
            distances: cython.p_ushort = cython.address(
                self.window_distances[(top + y) % self.window_rows * self.stride + 1]
            )
            row: cython.p_uchar = cython.address(self.stream[(top + y) * self.stride + 1])
            distance: cython.int = 0
            dy: cython.int = 0
            dx: cython.int = 0
            for span in range(self.span_count):
                for x in range(self.spans[2 * span], self.spans[2 * span + 1]):
                    i: cython.Py_ssize_t = y * width + x
                    if distances[x] != distance:
                        distance = distances[x]
                        dy = distance // cython.cast(cython.int, self.stride)
                        dx = distance - dy * self.stride
                    if not distance or row[x] != row[x - distance]:
                        groups[i], self.roots[count] = count, i
                        count += 1
                    elif x + 1 != dx and dy + (x < dx) <= y:  # else outside the window
                        groups[i] = groups[i - distance + dy + (x < dx)]
        return count

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def copy_refined_rows(self) -> cython.void:
        top: cython.Py_ssize_t = self.first_row - self.top
        y: cython.Py_ssize_t
        for y in range(self.row_count):
            row: cython.p_uchar = cython.address(self.stream[(top + y) * self.stride + 1])
            memcpy(row, cython.address(self.indices[y * self.width]), self.width)
            if y + self.rows_above >= self.row_count:
                self._store_above(top + y, False)

    def get_tokens(self) -> UInt32Array | None:
        """Return the tokens as distance << 16 | length, with distance 0 for literals."""
        tokens: UInt32Array = np.array(self.buffers[3][: self.token_count + 1])  # type: ignore[index]
        return tokens
