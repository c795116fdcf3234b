# Declares RegionRemapper for its subclass. refine_regions.py documents the fields.

from kmq.remap.refine cimport RefiningRemapper

cdef class RegionRemapper(RefiningRemapper):
    cdef object bits_array
    cdef float *bits
    cdef bint moves_segments

    cdef float count_bits(
        self, unsigned char *indices, Py_ssize_t count, float *bits
    ) noexcept nogil
    cdef int find_groups(self) noexcept nogil
    cdef void refine_window(self) noexcept nogil
    cdef void move_borders(self, Py_ssize_t x, Py_ssize_t y) noexcept nogil
    cdef bint try_fill(
        self, Py_ssize_t left, Py_ssize_t top, Py_ssize_t columns, Py_ssize_t rows, int entry
    ) noexcept nogil
    cdef float compute_error_delta(self, Py_ssize_t x, Py_ssize_t y, int entry) noexcept nogil
