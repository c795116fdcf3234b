"""Ordered dithering with a Bayer matrix: an index depends only on the pixel's colour and position.

A colour's *mix* is a set of entries with fractions that average to it. They are sorted by luma, and
the threshold selects one by cumulative fraction. The inherited `rows` is the slice to fill.
"""

from __future__ import annotations

import cython
import numpy as np
from cython.cimports.kmq.remap.dither.mixes import MixSolver

from kmq.arrays import FloatArray, UInt8Array, UInt32Array
from kmq.image import as_packed_rgba
from kmq.remap.dither import DitherRemapper


def _build_bayer_matrix() -> FloatArray:
    """Return 8×8 thresholds in (0, 1): the smallest tile size, and 65 tones between two entries."""
    ranks = np.zeros((1, 1))
    for _ in range(3):
        ranks = np.block([[4 * ranks, 4 * ranks + 2], [4 * ranks + 3, 4 * ranks + 1]])
    return ((ranks + 0.5) / ranks.size).astype(np.float32)


class OrderedRemapper(DitherRemapper):
    def fill_indices(self, indices: UInt8Array) -> None:
        _dither_rows(MixSolver(self.params), as_packed_rgba(self.params.pixels), self.rows, indices)


@cython.locals(
    packed_rgba="const unsigned int[:, ::1]",
    thresholds="const float[:, ::1]",
    indices="unsigned char[:, ::1]",
)
def _dither_rows(
    solver: MixSolver, packed_rgba: UInt32Array, rows: slice, indices: UInt8Array
) -> None:
    top: cython.Py_ssize_t = rows.start
    bottom: cython.Py_ssize_t = rows.stop
    thresholds = _build_bayer_matrix()
    ranks = cython.declare("int[256]")
    fractions = cython.declare("float[256]")  # per luma rank
    darkest: cython.int = 0
    lightest: cython.int = 255
    last_rgba: cython.uint = ~packed_rgba[top, 0]
    rank: cython.int
    x: cython.Py_ssize_t
    y: cython.Py_ssize_t
    with cython.nogil:
        for rank in range(solver.color_count):
            ranks[solver.finder.luma_order[rank]] = rank
        for y in range(top, bottom):
            for x in range(packed_rgba.shape[1]):
                if packed_rgba[y, x] != last_rgba:
                    last_rgba = packed_rgba[y, x]
                    for rank in range(darkest, lightest + 1):
                        fractions[rank] = 0
                    rank_range: cython.int = _accumulate_mix(solver, last_rgba, ranks, fractions)
                    darkest, lightest = rank_range & 255, rank_range >> 8
                remainder: cython.float = thresholds[y & 7, x & 7]
                selected: cython.int = darkest
                for rank in range(darkest, lightest):
                    remainder -= fractions[rank]
                    selected += remainder > 0
                indices[y, x] = solver.finder.luma_order[selected]


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _accumulate_mix(
    solver: MixSolver, rgba: cython.uint, ranks: cython.p_int, fractions: cython.p_float
) -> cython.int:
    """Add the colour's mix to `fractions`, by luma rank. Return min rank + 256 × max rank."""
    keys = cython.declare("int[5]")
    weights = cython.declare("float[5]")
    pinned: cython.int = solver.find_pinned_entry(rgba)
    if pinned >= 0:
        return 257 * ranks[pinned]
    darkest: cython.int = 255
    lightest: cython.int = 0
    corner: cython.int
    member: cython.int
    for corner in range(solver.find_corners(rgba, keys, weights)):
        mix: cython.p_float = solver.get_mix(keys[corner])
        for member in range(6):
            rank: cython.int = ranks[cython.cast(cython.int, mix[4 + member])]
            fractions[rank] += weights[corner] * mix[10 + member]
            darkest, lightest = min(darkest, rank), max(lightest, rank)
    return darkest + 256 * lightest
