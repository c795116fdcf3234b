# Declares MixSolver for the dithering kernels. mixes.py documents the fields.

from kmq.remap.nearest cimport NearestEntryFinder

cdef class MixSolver:
    cdef object arrays
    cdef NearestEntryFinder finder
    cdef int color_count, cache_bits
    cdef double variance_weight
    cdef float entries[256][4]
    cdef float axes[4][4]
    cdef bint opaque[256]
    cdef bint has_opaque
    cdef unsigned int *keys
    cdef float *mixes

    cdef int find_pinned_entry(self, unsigned int rgba) noexcept nogil
    cdef void to_point(self, float *color, bint opaque, float *point) noexcept nogil
    cdef int find_corners(self, unsigned int rgba, int *keys, float *weights) noexcept nogil
    cdef float *get_mix(self, unsigned int key) noexcept nogil
    cdef void solve_mix(self, unsigned int key, float *mix) noexcept nogil
    cdef int project_to_hull(self, unsigned int rgba, float *point) noexcept nogil
