# Declares RefiningRemapper for its subclasses. refine.py documents the fields.

from kmq.remap.error_model cimport RowRemapper

cdef class RefiningRemapper(RowRemapper):
    cdef object refine_buffers
    cdef int interval
    cdef Py_ssize_t first_row, row_count
    cdef unsigned char *indices
    cdef int *groups
    cdef int *roots
    cdef float *totals
    cdef float root_counts[256]
    cdef float planes[5][256]

    cdef void finish_row(self, Py_ssize_t y, unsigned char *out_row) noexcept nogil
    cdef int find_groups(self) noexcept nogil
    cdef void copy_refined_rows(self) noexcept nogil
    cdef void refine_window(self) noexcept nogil
    cdef void sum_groups(self, int group_count) noexcept nogil
    cdef void update_root_costs(self, int group_count) noexcept nogil
    cdef int find_best_entry(self, float *total, int current) noexcept nogil
