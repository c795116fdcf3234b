# Declares NearestEntryFinder, and the `mode` bit field of a lookup, which is part of the cache key.

cdef enum:
    MUST_BE_OPAQUE = 1
    PENALIZE_CHROMA = 2
    # The higher bits hold a rank. Each step doubles the weight of error relative to rarity.
    RANK_SHIFT = 2
    MAX_RANK = 13  # of a single pixel
    RUN_RANK_BONUS = 2  # added for a run, whose error counts about four times
    RANK_WITHOUT_RARITY = 15

cdef class NearestEntryFinder:
    cdef object cache_array
    cdef int color_count
    cdef float entries[256][4]
    cdef float planes[5][256]
    cdef int luma_order[256]
    cdef float luma_weight, gray_weight, rd_lambda, cell_size
    cdef unsigned long long *cache
    cdef int cache_bits
    cdef unsigned int pinned_colors[4096]
    cdef short pinned_indices[4096]

    cdef int find_pinned_slot(self, unsigned int rgba) noexcept nogil
    cdef void set_rarities(self, float *bits) noexcept nogil
    cdef int find_nearest(self, float *point, int mode) noexcept nogil
    cdef int find_min_normalized_error(
        self, float *point, float luma_scale, float chroma_scale, int mode
    ) noexcept nogil
    cdef void find_nearest_cached(
        self, float *points, Py_ssize_t pitch, int *modes, Py_ssize_t count,
        unsigned char *out_entries
    ) noexcept nogil
