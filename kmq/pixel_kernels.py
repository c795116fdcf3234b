"""Per-pixel table lookups, index counting, and packing of 8-bit samples into RGBA."""

from __future__ import annotations

import cython
import numpy as np

from kmq.arrays import IndexArray, UInt8Array, UInt32Array
from kmq.parallel import map_threads, split_into_strips


def renumber_indices(indices: UInt8Array, new_indices: UInt8Array) -> None:
    """Replace each index i by `new_indices[i]`, in place."""
    if (new_indices != np.arange(len(new_indices))).any():
        strips = split_into_strips(indices.shape, 1 << 21)
        map_threads(lambda rows: _renumber_strip(indices[rows], new_indices), strips)


@cython.locals(indices="unsigned char[:, ::1]", new_indices="const unsigned char[::1]")
def _renumber_strip(indices: UInt8Array, new_indices: UInt8Array) -> None:
    x: cython.Py_ssize_t
    y: cython.Py_ssize_t
    with cython.nogil:
        for y in range(indices.shape[0]):
            for x in range(indices.shape[1]):
                indices[y, x] = new_indices[indices[y, x]]


@cython.locals(
    indices="const unsigned char[:, :]",
    table="const unsigned int[::1]",
    packed_rgba="unsigned int[:, ::1]",
)
def look_up_colors(indices: UInt8Array, table: UInt32Array) -> UInt32Array:
    """Return `table[indices]`. Rows must be contiguous, and every index within `table`."""
    result = np.empty((indices.shape[0], indices.shape[1]), np.uint32)
    packed_rgba = result
    entries: cython.p_const_uint = cython.address(table[0])
    x: cython.Py_ssize_t
    y: cython.Py_ssize_t
    with cython.nogil:
        for y in range(indices.shape[0]):
            row: cython.p_const_uchar = cython.address(indices[y, 0])
            output: cython.p_uint = cython.address(packed_rgba[y, 0])
            for x in range(indices.shape[1]):
                output[x] = entries[row[x]]
    return result


@cython.locals(indices="const unsigned char[:, ::1]", counts="Py_ssize_t[:, ::1]")
def count_index_usage(indices: UInt8Array, color_count: int) -> IndexArray:
    counts = np.zeros((4, 256), np.intp)  # four tables, so that a run does not stall on one counter
    x: cython.Py_ssize_t
    y: cython.Py_ssize_t
    with cython.nogil:
        for y in range(indices.shape[0]):
            for x in range(indices.shape[1]):
                counts[x & 3, indices[y, x]] += 1
    totals: IndexArray = np.sum(counts, axis=0)[:color_count]
    return totals


@cython.locals(
    samples="const unsigned char[:, :]",
    table="const unsigned int[::1]",
    packed_rgba="unsigned int[:, :]",
)
def pack_samples(  # noqa: C901
    samples: UInt8Array, table: UInt32Array, keep_hidden: cython.bint, packed_rgba: UInt32Array
) -> bool:
    """Fill `packed_rgba` from `samples`, and return True if colour under alpha 0 was dropped.

    With one channel, or one plus alpha, that channel indexes the 256 colours of `table`. Rows may
    have any stride, but each must be contiguous.
    """
    width: cython.Py_ssize_t = packed_rgba.shape[1]
    channels: cython.Py_ssize_t = samples.shape[1] // width
    colors: cython.p_const_uint = cython.address(table[0])
    opaque: cython.uint = 0xFF000000
    dropped: cython.uint = 0
    rgba: cython.uint
    x: cython.Py_ssize_t
    y: cython.Py_ssize_t
    with cython.nogil:
        for y in range(packed_rgba.shape[0]):
            row: cython.p_const_uchar = cython.address(samples[y, 0])
            output: cython.p_uint = cython.address(packed_rgba[y, 0])
            if channels == 1:
                for x in range(width):
                    output[x] = colors[row[x]]
            elif channels == 2:
                for x in range(width):
                    rgba = row[2 * x + 1]
                    output[x] = colors[row[2 * x]] & ~opaque | rgba << 24
            elif channels == 3:
                # Load four bytes at once; the fourth is the next pixel's, and alpha overwrites it.
                for x in range(width - 1):
                    output[x] = _load_uint32(cython.address(row[3 * x])) | opaque
                x = 3 * (width - 1)
                output[width - 1] = row[x] | row[x + 1] << 8 | row[x + 2] << 16 | opaque
            else:
                for x in range(width):
                    output[x] = _load_uint32(cython.address(row[4 * x]))
            if channels != 3 and not keep_hidden:
                for x in range(width):
                    rgba = output[x] if output[x] & opaque else 0
                    dropped |= output[x] ^ rgba
                    output[x] = rgba
    return dropped != 0


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _load_uint32(data: cython.p_const_uchar) -> cython.uint:
    return data[0] | data[1] << 8 | data[2] << 16 | cython.cast(cython.uint, data[3]) << 24
