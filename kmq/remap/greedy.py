"""Greedy remapping for any format: extend a run or a match with the row above while it pays.

Every format codes both cheaply. The palette is searched only where one of them ends.

Inherited, by column: planar `targets` and `weights` (bits per squared error); `modes`, flags for
`finder`; `locked`, 0 or the remaining length of a run whose entry is already set. `bias_weights`
penalizes luma error × *bias*, the decaying sum of the luma errors to the left.
"""

from __future__ import annotations

import cython
import numpy as np
from cython.cimports.kmq.formats.deflate.symbols import WINDOW_SIZE
from cython.cimports.kmq.remap.error_model import RowRemapper

from kmq.arrays import UInt32Array
from kmq.remap.params import RemapParams


@cython.final
@cython.cclass
class GreedyRemapper(RowRemapper):
    run_saving: cython.float  # bits that each pixel of a run saves
    bias: cython.float  # decaying sum of the luma errors to the left
    tokens: cython.p_uint
    token_count: cython.Py_ssize_t
    token_array: object

    @cython.locals(tokens="unsigned int[::1]")
    def __init__(self, params: RemapParams, rows: slice) -> None:
        super().__init__(params, rows)
        self.needs_nearest = False
        self.run_saving = params.tuning.run_saving
        if self.width < WINDOW_SIZE:
            capacity = (self.width + 1) * (rows.stop - rows.start)
            tokens = self.token_array = np.empty(capacity, np.uint32)
            self.tokens = cython.address(tokens[0])

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _extend_match(
        self,
        start: cython.Py_ssize_t,
        entries: cython.p_const_uchar,
        stride: cython.Py_ssize_t,
        budget: cython.float,
        gain: cython.p_float,
    ) -> cython.Py_ssize_t:
        """Return the column up to which `entries` stay within `budget` bits per pixel.

        Write the bits saved to `gain[0]` and the final bias to `gain[2]`.
        """
        pitch: cython.Py_ssize_t = self.pitch
        targets: cython.p_float = self.targets
        weights: cython.p_float = self.weights
        credit: cython.float = self.run_saving
        total: cython.float = 0
        bias: cython.float = self.bias
        x: cython.Py_ssize_t = start
        while x < self.width and not self.locked[x]:
            color: cython.p_float = self.entries[entries[(x - start) * stride]]
            d0: cython.float = targets[x] - color[0]
            d1: cython.float = targets[pitch + x] - color[1]
            d2: cython.float = targets[2 * pitch + x] - color[2]
            d3: cython.float = targets[3 * pitch + x] - color[3]
            saved: cython.float = (budget - weights[pitch + x] * (d1 * d1 + d2 * d2)) - (
                d0 * (weights[x] * d0 + self.bias_weights[x] * bias)
                + weights[2 * pitch + x] * d3 * d3
            )
            credit = min(self.run_saving, credit + saved)
            if credit < 0:
                break
            total += saved
            bias = self.bias_decay * bias + d0
            x += 1
        gain[0], gain[2] = total, bias
        return x

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _find_entry(self, x: cython.Py_ssize_t, entry: cython.p_uchar) -> cython.float:
        """Set `entry` from the mean of up to four similar pixels at `x`. Return its error."""
        pitch: cython.Py_ssize_t = self.pitch
        targets: cython.p_float = cython.address(self.targets[x])
        mean = cython.declare("float[4]")
        mask = cython.declare("float[4]")
        is_similar: cython.float = 1
        count: cython.float = 0
        i: cython.Py_ssize_t
        c: cython.Py_ssize_t
        for i in range(4):
            step: cython.float = targets[i] - targets[0]
            is_similar *= (
                (self.weights[x] * step * step < 2 * self.run_saving)
                & (self.locked[x + i] == 0)
                & (x + i < self.width)
                & (targets[3 * pitch + i] == targets[3 * pitch])
            )
            mask[i] = is_similar
            count += is_similar
        for c in range(4):
            mean[c] = 0
            for i in range(4):
                mean[c] += mask[i] * targets[c * pitch + i]
            mean[c] /= count
        mean[3] = targets[3 * pitch]
        bias_shift: cython.float = self.bias_weights[x] * self.bias / (2 * self.weights[x])
        mean[0] += bias_shift
        self.finder.find_nearest_cached(mean, 1, cython.address(self.modes[x]), 1, entry)
        mean[0] -= bias_shift
        error: cython.float = (
            (mean[0] - self.entries[entry[0]][0]) * self.bias_weights[x] * self.bias
        )
        for c in range(4):
            mean[c] = (mean[c] - self.entries[entry[0]][c]) * (mean[c] - self.entries[entry[0]][c])
        error += self.weights[x] * mean[0] + self.weights[2 * pitch + x] * mean[3]
        chroma: cython.float = self.weights[pitch + x] * (mean[1] + mean[2])
        total: cython.float = error + chroma
        return total

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def remap_row(self, y: cython.Py_ssize_t, out_row: cython.p_uchar) -> cython.void:
        """Cover row `y` greedily with runs and matches, and write its indices to `out_row`."""
        gains = cython.declare("float[4]")
        entry: cython.uchar = 0
        x: cython.Py_ssize_t = 0
        i: cython.Py_ssize_t
        self.bias = 0
        self._add_token(0, 1)  # a PNG row's filter byte
        while x < self.width:
            if self.locked[x]:
                self._add_token(1, self.locked[x])
                x += self.locked[x]
                continue
            budget: cython.float = self.run_saving + self._find_entry(x, cython.address(entry))
            end: cython.Py_ssize_t = self._extend_match(x, cython.address(entry), 0, budget, gains)
            if end == x:
                end += 1
                gains[2] = self.bias_decay * self.bias + self.targets[x] - self.entries[entry][0]
            if y > self.top:
                above: cython.p_uchar = cython.address(out_row[x - self.width])
                match_end: cython.Py_ssize_t = self._extend_match(
                    x, above, 1, budget, cython.address(gains[1])
                )
                if match_end > x and gains[1] > gains[0]:
                    for i in range(match_end - x):
                        out_row[x + i] = above[i]
                    self._add_token(self.width + 1, match_end - x)
                    x, self.bias = match_end, gains[3]
                    continue
            for i in range(x, end):
                out_row[i] = entry
            self._add_token(1, end - x)
            x, self.bias = end, gains[2]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _add_token(self, distance: cython.uint, length: cython.uint) -> cython.void:
        if self.tokens:
            if distance and self.tokens[self.token_count - 1] >> 16 == distance:
                self.tokens[self.token_count - 1] += length
            else:
                self.tokens[self.token_count] = distance << 16 | length
                self.token_count += 1

    def get_tokens(self) -> UInt32Array | None:
        """Return the tokens as distance << 16 | length, with distance 0 for literals."""
        if not self.tokens:
            return None
        tokens: UInt32Array = np.array(self.token_array[: self.token_count])  # type: ignore[index]
        return tokens
