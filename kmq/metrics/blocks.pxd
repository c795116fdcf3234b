# C declarations of blocks.py, for the kernels that cimport it.

from kmq.metrics.color_space cimport SrgbConverter

# The flags of a block in a `BlockMap`.
cdef enum:
    STALE = 1  # cached measurements of the block are outdated
    DIFFERS = 2  # the result differs from the source
    HAS_ALPHA = 4  # a pixel of either image is not opaque
    HAS_EDGE = 8  # a source pixel differs from its left or upper neighbour

cdef class PixelReader:
    cdef int height, width
    cdef bint is_indexed
    cdef const unsigned int[:, ::1] pixels
    cdef const unsigned char[:, ::1] indices
    cdef unsigned int palette[256]
    cdef SrgbConverter converter

    cdef unsigned int read_pixel(self, int y, int x) noexcept nogil
    cdef void read_row(self, int y, int left, int count, unsigned int *output) noexcept nogil

cdef class BlockMap:
    cdef readonly object array, hashes
    cdef bytes palette
    cdef unsigned char[:, ::1] flags

    cdef int combine_flags(self, int y, int x, int h, int w, int margin) noexcept nogil
    cdef void _classify(self, PixelReader source, PixelReader result) noexcept nogil

# Return `index` reflected into range(`size`), with the edge sample repeated.
cdef inline int mirror_index(int index, int size) noexcept nogil:
    if 0 <= index < size:
        return index
    index = -1 - index if index < 0 else index
    index = index if index < 2 * size else index % (2 * size)
    return index if index < size else 2 * size - 1 - index
