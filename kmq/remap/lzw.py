# ruff: noqa: C901
"""Rate-distortion remapping for GIF: a beam search through the LZW dictionary.

A path is a sequence of dictionary strings, each costing one code plus the error of its pixels.
The dictionary grows with the strings, so all but the last `MAX_PENDING` strings of the best path
are committed as the search advances, and paths that disagree with them are pruned.

In an animation frame, the transparent index shows the colour in `previous_indices`.

Inherited, by column: `nearest`, the best entry for the colour in `targets`; `locked`, 0 or the
remaining length of a run that must keep it. *Excess* error is in bits above that of `nearest`, and
penalizes luma error that correlates with the *bias*, the decaying sum of those to the left.
"""

from __future__ import annotations

from functools import lru_cache

import cython
import numpy as np
from cython.cimports.kmq.remap.error_model import RowRemapper, compute_excess_error
from cython.cimports.libc.math import log2f

from kmq.arrays import UInt8Array, UInt32Array
from kmq.color import PERCEPTUAL_AXES, compute_squared_distances, premultiply
from kmq.formats.gif.lzw import MAX_CODES
from kmq.image import count_index_bits
from kmq.remap.params import RemapParams

TABLE_SIZE = cython.declare(cython.int, 4096)
INFINITE_COST = cython.declare(cython.float, 3e38)  # about FLT_MAX
MAX_PENDING = cython.declare(cython.int, 2)  # strings; more would delay dictionary updates
PRUNE_CODES = cython.declare(cython.float, 1.3)  # codes behind the best path
WASTED_CODE_BITS = cython.declare(cython.float, 100)
REDRAW_BITS = cython.declare(cython.float, 0.05)  # lets long transparent strings grow
RARITY_PENALTY = cython.declare(cython.float, 0.25)  # bits per doubling of an entry's use
LONG_RUN = cython.declare(cython.int, 24)  # locked pixels; in longer runs, one path is enough
CHECK_INTERVAL = cython.declare(cython.int, 256)  # codes between checks of a full dictionary
LAST_CODE = cython.declare(cython.int, MAX_CODES - 16)  # leaves a margin for pending strings
_MAX_REPEAT_DISTANCE = 1 << 18  # pixels; about one dictionary's span in a screenshot


@lru_cache(1)  # animation frames share a palette
def _sort_by_distance(colors: bytes, luma_weight: float) -> UInt8Array:
    """Return, for each RGBA entry in `colors`, all indices by distance, starting with its own."""
    points = premultiply(np.frombuffer(colors, np.uint8).reshape(-1, 4)) @ PERCEPTUAL_AXES
    points[:, 0] *= luma_weight**0.5
    distances = compute_squared_distances(points, points)
    np.fill_diagonal(distances, -np.inf)
    order: UInt8Array = distances.argsort(1, kind="stable").astype(np.uint8)
    return order


@cython.final
@cython.cclass
class LzwRemapper(RowRemapper):
    buffers: object
    transparent: cython.int  # the transparent index in an animation frame, else -1
    previous_indices: cython.p_const_uchar
    previous_row: cython.p_const_uchar
    visible_row: cython.p_uchar  # the row's indices, with transparent ones resolved
    alternatives = cython.declare("unsigned char[256][16]")  # each entry's nearest entries
    alternative_count: cython.int

    # The dictionary, as a trie
    children: cython.p_ushort  # 256 per code
    first_child = cython.declare("short[4096]")
    sibling = cython.declare("short[4096]")
    parent = cython.declare("short[4096]")
    symbol = cython.declare("unsigned char[4096]")
    depth = cython.declare("int[4096]")
    first_code: cython.int
    next_code: cython.int
    code_bits: cython.float
    start_counts = cython.declare("float[256]")  # strings started by each entry
    rarity = cython.declare("float[256]")

    # Bits and activity (index changes) since the last reset, and at the last check
    bits: cython.float
    activity: cython.float
    checked_bits: cython.float
    checked_activity: cython.float
    code_count: cython.int
    needs_reset: cython.bint

    # The beam: current paths from slot 0, new paths in slots [64, new_end)
    beam_width: cython.int
    path_count: cython.int
    new_end: cython.int
    worst_path: cython.int
    cost_limit: cython.float
    nodes = cython.declare("int[128]")  # the unfinished string
    links = cython.declare("int[128]")  # its predecessor in `strings`
    costs = cython.declare("float[128]")
    biases = cython.declare("float[128]")

    # The row's completed strings: (code, link, end column, next symbol, sequence number)
    strings: cython.p_int
    string_count: cython.int
    committed: cython.int

    lengths: cython.p_uint
    length_count: cython.Py_ssize_t

    @cython.locals(
        previous_indices="const unsigned char[:, ::1]",
        visible_row="unsigned char[::1]",
        children="unsigned short[::1]",
        strings="int[::1]",
        lengths="unsigned int[::1]",
        alternatives="const unsigned char[:, :]",
        i=cython.int,
        j=cython.int,
    )
    def __init__(self, params: RemapParams, rows: slice) -> None:
        super().__init__(params, rows, _MAX_REPEAT_DISTANCE)
        visible_row = np.zeros(self.width, np.uint8)
        children = np.zeros(TABLE_SIZE * 256, np.uint16)
        in_frame = params.previous_indices is not None  # then two symbols can produce a colour
        self.beam_width = min(64, params.effort.beam_width * (1 + in_frame))
        self.alternative_count = min(
            self.color_count, 16, params.effort.lzw_alternatives + 2 * in_frame
        )
        strings = np.empty(5 * (self.alternative_count + 1) * (self.width + 1), np.intc)
        lengths = np.empty(2 * self.width * (self.bottom - self.top) + 2, np.uint32)
        self.visible_row = cython.address(visible_row[0])
        self.children = cython.address(children[0])
        self.strings, self.lengths = cython.address(strings[0]), cython.address(lengths[0])
        self.buffers = [lengths, visible_row, children, strings, params.previous_indices]
        self.transparent = -1
        if params.previous_indices is not None:
            previous_indices = params.previous_indices
            self.previous_indices = cython.address(previous_indices[0, 0])
            self.transparent = int(params.palette.colors[:, 3].argmin())
        alternatives = _sort_by_distance(params.palette.colors.tobytes(), params.tuning.luma_weight)
        for i in range(self.color_count):
            self.symbol[i], self.depth[i] = i, 1
            for j in range(self.alternative_count):
                self.alternatives[i][j] = alternatives[i, j]
        self.first_code = self.next_code = (1 << max(2, count_index_bits(self.color_count))) + 2
        self._reset_dictionary()

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _reset_dictionary(self) -> cython.void:
        code: cython.int
        for code in range(self.first_code, self.next_code):
            self.children[self.parent[code] << 8 | self.symbol[code]] = 0
        for code in range(self.color_count):
            self.first_child[code] = 0
        self.next_code, self.code_bits = self.first_code, log2f(self.first_code) + 0.5
        self.bits = self.activity = self.checked_bits = self.checked_activity = self.code_count = 0
        self.needs_reset = False
        self._add_length(0)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _add_length(self, length: cython.int) -> cython.void:
        self.lengths[self.length_count] = length
        self.length_count += 1

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _add_string(self, node: cython.int, symbol: cython.int) -> cython.void:
        """Update the dictionary as the decoder does for string `node` followed by `symbol`."""
        self._add_length(self.depth[node])
        self.bits += self.code_bits
        self.code_count += 1
        self.start_counts[symbol] += 1
        code: cython.int = self.next_code
        if code < TABLE_SIZE:
            self.parent[code], self.symbol[code] = node, symbol
            self.depth[code], self.first_child[code] = self.depth[node] + 1, 0
            if not self.children[node << 8 | symbol]:
                self.children[node << 8 | symbol] = code
                self.sibling[code], self.first_child[node] = self.first_child[node], code
            self.next_code += 1
            if code & (code - 1) == 0:
                self.code_bits = log2f(code) + 1
        self.needs_reset |= self.first_code + self.code_count >= LAST_CODE
        if self.code_count % CHECK_INTERVAL == 0:
            # Keep a full dictionary while it beats its average rate, warm-up included.
            recent_cost: cython.float = (self.bits - self.checked_bits) * self.activity
            self.needs_reset |= code == TABLE_SIZE and recent_cost > self.bits * (
                self.activity - self.checked_activity
            )
            self.checked_bits, self.checked_activity = self.bits, self.activity
            for code in range(self.color_count):
                self.rarity[code] = -RARITY_PENALTY * log2f(1 + self.start_counts[code])

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _write_string(
        self, node: cython.int, end: cython.int, out_row: cython.p_uchar
    ) -> cython.void:
        """Write the part of string `node` that lies in this row, ending before column `end`."""
        x: cython.int
        for x in range(end - 1, max(0, end - self.depth[node]) - 1, -1):
            out_row[x] = self.symbol[node]
            node = self.parent[node]

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _commit_string(self, link: cython.int, out_row: cython.p_uchar) -> cython.void:
        """Commit the completed string `link`, after its uncommitted predecessors."""
        if link != self.committed:
            string: cython.p_int = cython.address(self.strings[5 * link])
            self._commit_string(string[1], out_row)
            self._write_string(string[0], string[2], out_row)
            self._add_string(string[0], string[3])
            self.committed = link

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _keep_only_path(self, path: cython.int) -> cython.void:
        self.path_count = 0
        self._keep_path(path)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _keep_path(self, path: cython.int) -> cython.void:
        slot: cython.int = self.path_count
        self.nodes[slot], self.links[slot] = self.nodes[path], self.links[path]
        self.costs[slot], self.biases[slot] = self.costs[path], self.biases[path]
        self.path_count += 1

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _try_extend(
        self,
        x: cython.int,
        path: cython.int,
        node: cython.int,
        bits: cython.float,
        link: cython.int,
    ) -> cython.bint:
        """Extend `path` to `node` at column `x`; return whether the result entered the beam.

        The first candidate for a pixel is accepted at any cost, so that one path always survives.
        """
        entry: cython.int = self.symbol[node]
        cost: cython.float = self.costs[path] + bits
        bias: cython.float = 0
        if entry == self.transparent and self.nearest[x] != entry:
            entry = self.previous_row[x]
            if entry == self.transparent:
                return False
        if not self.locked[x]:
            cost += compute_excess_error(self, x, entry, self.biases[path])
            bias = self.bias_decay * self.biases[path] + self.targets[x] - self.entries[entry][0]
        elif entry != self.nearest[x]:
            if self.nearest[x] != self.transparent or entry != self.previous_row[x]:
                return False
            cost += REDRAW_BITS
        if cost >= self.cost_limit and self.new_end > 64:
            return False
        self.cost_limit = min(self.cost_limit, cost + PRUNE_CODES * self.code_bits)
        slot: cython.int = self.new_end if self.new_end < 64 + self.beam_width else self.worst_path
        self.nodes[slot], self.links[slot] = node, link
        self.costs[slot], self.biases[slot] = cost, bias
        self.new_end += slot == self.new_end
        if self.new_end == 64 + self.beam_width:
            self.worst_path = 64
            for slot in range(65, self.new_end):
                if self.costs[slot] > self.costs[self.worst_path]:
                    self.worst_path = slot
            self.cost_limit = min(self.cost_limit, self.costs[self.worst_path])
        return True

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _start_string(self, x: cython.int, symbol: cython.int) -> cython.void:
        """End the cheapest string that `symbol` cannot extend, and start a new one with it.

        Ending any other would waste a code on a string that is already in the dictionary.
        """
        best: cython.int = 0
        min_cost: cython.float = INFINITE_COST
        path: cython.int
        for path in range(self.path_count):
            cost: cython.float = self.costs[path]
            if self.children[self.nodes[path] << 8 | symbol]:
                cost += WASTED_CODE_BITS * (self.next_code < TABLE_SIZE)
            if cost < min_cost:
                best, min_cost = path, cost
        min_cost += (
            self.code_bits + self.rarity[symbol] - self.rarity[self.nearest[x]] - self.costs[best]
        )
        if self._try_extend(x, best, symbol, min_cost, self.string_count):
            string: cython.p_int = cython.address(self.strings[5 * self.string_count])
            string[0], string[1] = self.nodes[best], self.links[best]
            string[2], string[3] = x, symbol
            string[4] = self.strings[5 * self.links[best] + 4] + 1
            self.string_count += 1

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _extend_paths(self, x: cython.int) -> cython.int:
        """Extend all paths to column `x`, and return the slot of the cheapest new path."""
        self.new_end, self.cost_limit = 64, INFINITE_COST
        nearest: cython.int = self.nearest[x]
        equivalent: cython.int = nearest  # another symbol that shows the same colour
        if self.transparent >= 0:
            equivalent = self.previous_row[x] if nearest == self.transparent else self.transparent
        path: cython.int
        node: cython.int
        self._start_string(x, nearest)
        for path in range(self.path_count):
            if self.locked[x]:
                node = self.children[self.nodes[path] << 8 | nearest]
                if node:
                    self._try_extend(x, path, node, 0, self.links[path])
                node = self.children[self.nodes[path] << 8 | equivalent]
                if node and equivalent != nearest:
                    self._try_extend(x, path, node, 0, self.links[path])
                continue
            node = self.first_child[self.nodes[path]]
            while node:
                self._try_extend(x, path, node, 0, self.links[path])
                node = self.sibling[node]
        if equivalent != nearest:
            self._start_string(x, equivalent)
        for node in range(1, self.alternative_count * (not self.locked[x])):
            self._start_string(x, self.alternatives[nearest][node])
        best: cython.int = 64
        for path in range(65, self.new_end):
            if self.costs[path] < self.costs[best]:
                best = path
        return best

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _advance_beam(self, x: cython.int, out_row: cython.p_uchar) -> cython.void:
        """Extend the beam to column `x`, commit the best path's older strings, and prune."""
        best: cython.int = self._extend_paths(x)
        link: cython.int = self.links[best]
        at_start: cython.bint = self.depth[self.nodes[best]] == 1
        min_cost: cython.float = self.costs[best]
        if x + 1 == self.width or (at_start and (self.needs_reset or self.locked[x] > LONG_RUN)):
            self._commit_string(link, out_row)
            self.costs[best] = 0
            self._keep_only_path(best)
            if at_start and self.needs_reset:
                self._reset_dictionary()
            return
        path: cython.int
        for path in range(MAX_PENDING):  # noqa: B007
            if link != self.committed:
                link = self.strings[5 * link + 1]
        self._commit_string(link, out_row)
        self.path_count = 0
        for path in range(64, self.new_end):
            link = self.links[path]
            while self.strings[5 * link + 4] > self.strings[5 * self.committed + 4]:
                link = self.strings[5 * link + 1]
            if path == best or (link == self.committed and self.costs[path] <= self.cost_limit):
                self.costs[path] -= min_cost
                self._keep_path(path)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def remap_row(self, y: cython.Py_ssize_t, out_row: cython.p_uchar) -> cython.void:
        """Choose the LZW strings that cover row `y`, and write their indices to `out_row`."""
        self.previous_row = out_row
        if self.transparent >= 0:
            self.previous_row = cython.address(self.previous_indices[y * self.width])
        self.string_count, self.committed, self.links[0], self.strings[4] = 1, 0, 0, 0
        x: cython.int = 0
        if y == self.top:
            self.nodes[0], self.path_count, x = self.nearest[0], 1, 1
        while x < self.width:
            self.activity += 0.01 + (x > 0 and self.nearest[x] != self.nearest[x - 1])
            node: cython.int = self.children[self.nodes[0] << 8 | self.nearest[x]]
            if self.path_count == 1 and node and self.locked[x] > LONG_RUN:
                self.nodes[0] = node
            else:
                self._advance_beam(x, out_row)
            x += 1
        self._write_string(self.nodes[0], self.width, out_row)
        if y + 1 == self.bottom:
            self._add_length(self.depth[self.nodes[0]])

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def propagate_errors(
        self,
        y: cython.Py_ssize_t,
        start: cython.Py_ssize_t,
        end: cython.Py_ssize_t,
        out_row: cython.p_uchar,
    ) -> cython.void:
        """Store, for the next row's targets, the residuals of the colours that a span shows."""
        x: cython.Py_ssize_t
        for x in range(start, end):
            entry: cython.uchar = out_row[x]
            self.visible_row[x] = self.previous_row[x] if entry == self.transparent else entry
        RowRemapper.propagate_errors(self, y, start, end, self.visible_row)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def finish_row(self, y: cython.Py_ssize_t, out_row: cython.p_uchar) -> cython.void:
        """Add the row's targets to the sums from which the entries that it shows are refitted."""
        RowRemapper.finish_row(self, y, self.visible_row)

    def get_tokens(self) -> UInt32Array | None:
        """Return the length of each string, with 0 for a dictionary reset."""
        lengths: UInt32Array = np.array(self.buffers[0][: self.length_count])  # type: ignore[index]
        return lengths
