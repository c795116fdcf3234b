"""PNG scanline filters (None, Sub, Up, Average, Paeth), and adaptive per-row filter selection."""

from __future__ import annotations

import cython
import numpy as np
from cython.cimports.libc.math import log2f
from cython.cimports.libc.string import memcmp, memcpy, memset

from kmq.arrays import UInt8Array

SUB = cython.declare(cython.int, 1)
UP = cython.declare(cython.int, 2)
AVERAGE = cython.declare(cython.int, 3)
PAETH = cython.declare(cython.int, 4)
BY_ENTROPY = cython.declare(cython.int, 5)

# "none" and "sub" use one filter type throughout. The others are heuristics applied to each row.
STRATEGIES = {"none": 0, "sub": SUB, "entropy": BY_ENTROPY, "pairs": BY_ENTROPY + 1}


@cython.locals(rows="unsigned char[:, ::1]", prior_row="const unsigned char[::1]")
def unfilter_rows(rows: UInt8Array, prior_row: UInt8Array, pixel_bytes: cython.int) -> bool:
    """Unfilter `rows` in place, and return False if one has an unknown filter type.

    Each row starts with its filter type byte. `prior_row` is the unfiltered row above the first.
    """
    size: cython.Py_ssize_t = rows.shape[1] - 1
    above: cython.p_const_uchar = cython.address(prior_row[1])
    filter_type: cython.int = 0
    x: cython.Py_ssize_t
    y: cython.Py_ssize_t
    with cython.nogil:
        for y in range(rows.shape[0]):
            row: cython.p_uchar = cython.address(rows[y, 1])
            filter_type = rows[y, 0]
            if filter_type > PAETH:
                break
            if filter_type == UP:
                for x in range(size):
                    row[x] += above[x]
            # With a constant pixel size, the compiler keeps the left pixel in registers.
            elif filter_type and pixel_bytes == 1:
                _unfilter_row(filter_type, row, above, size, 1)
            elif filter_type and pixel_bytes == 3:
                _unfilter_row(filter_type, row, above, size, 3)
            elif filter_type and pixel_bytes == 4:
                _unfilter_row(filter_type, row, above, size, 4)
            elif filter_type:
                _unfilter_row(filter_type, row, above, size, pixel_bytes)
            above = row
    return filter_type <= PAETH


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _unfilter_row(
    filter_type: cython.int,
    row: cython.p_uchar,
    above: cython.p_const_uchar,
    size: cython.Py_ssize_t,
    bpp: cython.int,
) -> cython.void:
    """Reverse the Sub, Average or Paeth filter on `size` bytes, at `bpp` bytes per pixel."""
    left = cython.declare("int[8]")
    up_left = cython.declare("int[8]")
    x: cython.Py_ssize_t
    c: cython.int
    up: cython.int
    for c in range(8):
        left[c] = 0
        up_left[c] = 0
    if filter_type == SUB:
        for x in range(size // bpp):
            for c in range(bpp):
                left[c] = (row[x * bpp + c] + left[c]) & 255
                row[x * bpp + c] = left[c]
    elif filter_type == AVERAGE:
        for x in range(size // bpp):
            for c in range(bpp):
                left[c] = (row[x * bpp + c] + ((left[c] + above[x * bpp + c]) >> 1)) & 255
                row[x * bpp + c] = left[c]
    else:
        for x in range(size // bpp):
            for c in range(bpp):
                up = above[x * bpp + c]
                left[c] = (row[x * bpp + c] + _predict_paeth(left[c], up, up_left[c])) & 255
                row[x * bpp + c] = left[c]
                up_left[c] = up


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _predict_paeth(left: cython.int, up: cython.int, up_left: cython.int) -> cython.int:
    """Return the Paeth predictor: the neighbour nearest to left + up - up_left.

    That is `up_left` if it is in the middle third between the other two, otherwise the one
    farther from it. Selection is branchless, since branches mispredict on photographs.
    """
    low: cython.int = min(left, up)
    high: cython.int = max(left, up)
    threshold: cython.int = 3 * up_left - left - up
    choice: cython.int = low ^ ((low ^ up_left) & (threshold - high) >> 31)
    return high ^ ((high ^ choice) & (low - threshold) >> 31)


@cython.locals(
    rows="const unsigned char[:, ::1]", out="unsigned char[:, ::1]", scratch="unsigned char[:, ::1]"
)
def filter_rows(rows: UInt8Array, pixel_bytes: cython.int, strategy: str) -> UInt8Array:
    """Return `rows` (height × bytes) filtered by `strategy`, each prefixed by its filter type."""
    strategy_id: cython.int = STRATEGIES[strategy]
    size: cython.Py_ssize_t = rows.shape[1]
    result = np.empty((rows.shape[0], 1 + size), np.uint8)
    out = result
    scratch = np.zeros((2, size), np.uint8)
    above: cython.p_const_uchar = cython.address(scratch[0, 0])
    candidate: cython.p_uchar = cython.address(scratch[1, 0])
    filter_type: cython.int
    y: cython.Py_ssize_t
    with cython.nogil:
        for y in range(rows.shape[0]):
            row: cython.p_const_uchar = cython.address(rows[y, 0])
            best_type: cython.int = strategy_id
            if strategy_id > PAETH:
                best_type, min_cost = UP, cython.cast(cython.float, 1e30)
                # A row equal to the one above is all zeros under UP, which is optimal.
                for filter_type in range(PAETH + 1 if memcmp(row, above, size) else 0):
                    _filter_row(filter_type, row, above, size, pixel_bytes, candidate)
                    if strategy_id == BY_ENTROPY:
                        cost = _compute_entropy(candidate, size)
                    else:
                        cost = _count_pairs(candidate, size)
                    if cost < min_cost:
                        best_type, min_cost = filter_type, cost
            out[y, 0] = best_type
            _filter_row(best_type, row, above, size, pixel_bytes, cython.address(out[y, 1]))
            above = row
    return result


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _filter_row(
    filter_type: cython.int,
    row: cython.p_const_uchar,
    above: cython.p_const_uchar,
    size: cython.Py_ssize_t,
    bpp: cython.Py_ssize_t,
    out: cython.p_uchar,
) -> cython.void:
    """Write the `size` residuals of `row` to `out`, at `bpp` bytes per pixel."""
    x: cython.Py_ssize_t
    for x in range(bpp):  # the first pixel has zeros to its left
        out[x] = row[x] - (0 if filter_type < UP else above[x] >> (filter_type == AVERAGE))
    if filter_type == SUB:
        for x in range(bpp, size):
            out[x] = row[x] - row[x - bpp]
    elif filter_type == UP:
        for x in range(bpp, size):
            out[x] = row[x] - above[x]
    elif filter_type == AVERAGE:
        for x in range(bpp, size):
            out[x] = row[x] - ((row[x - bpp] + above[x]) >> 1)
    elif filter_type == PAETH:
        for x in range(bpp, size):
            out[x] = row[x] - _predict_paeth(row[x - bpp], above[x], above[x - bpp])
    else:
        memcpy(out, row, size)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _compute_entropy(row: cython.p_const_uchar, size: cython.Py_ssize_t) -> cython.float:
    """Return the order-0 entropy of `row` in bits, minus a term that depends only on `size`."""
    counts = cython.declare("int[4][256]")  # four histograms avoid store stalls in runs
    bits: cython.float = 0
    x: cython.Py_ssize_t
    memset(counts, 0, cython.sizeof(counts))
    for x in range(size):
        counts[x & 3][row[x]] += 1
    for x in range(256):
        count: cython.int = counts[0][x] + counts[1][x] + counts[2][x] + counts[3][x]
        if count > 1:
            bits -= count * log2f(count)
    return bits


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _count_pairs(row: cython.p_const_uchar, size: cython.Py_ssize_t) -> cython.float:
    """Count the distinct byte pairs in `row`. With fewer, deflate finds more matches."""
    seen = cython.declare("unsigned char[8192]")  # a bitset of pairs
    count: cython.int = 0
    previous_pair: cython.int = -1
    x: cython.Py_ssize_t
    memset(seen, 0, cython.sizeof(seen))
    for x in range(1, size):
        pair: cython.int = row[x - 1] << 8 | row[x]
        if pair != previous_pair:
            count += ~seen[pair >> 3] >> (pair & 7) & 1
            seen[pair >> 3] |= 1 << (pair & 7)
            previous_pair = pair
    return count
