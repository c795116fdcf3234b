# Declares RowRemapper for its subclasses. error_model.py documents the fields.

from kmq.metrics.sensitivity cimport compute_normalized_error
from kmq.remap.nearest cimport NearestEntryFinder

cdef class RowRemapper:
    cdef object arrays
    cdef NearestEntryFinder finder
    cdef float entries[256][4]
    cdef float axes[4][4]
    cdef int color_count, channel_count
    cdef const unsigned int *packed_rgba
    cdef const unsigned char *repeat_counts
    cdef const float *block_weights
    cdef const short *fixed_indices
    cdef const unsigned char *sensitivity_map
    cdef const float *class_scales
    cdef const float *lab_slopes
    cdef Py_ssize_t width, height, top, bottom, repeat_stride, pitch

    cdef float inverse_lambda, correlation_weight, bias_decay
    cdef float gray_weight, rarity_penalty, max_rarity
    cdef float feedback[4]
    cdef float min_feedback[4]
    cdef float error_decay[4]
    cdef float repeat_weights[256]
    cdef int repeat_ranks[256]
    cdef int min_flat_run, min_edged_run

    cdef int window_rows
    cdef float *window_floats
    cdef int *window_ints

    cdef unsigned int *padded
    cdef int *spans
    cdef int span_count
    cdef int *locked
    cdef int *modes
    cdef float *block_values
    cdef float *targets
    cdef float *weights
    cdef float *inv_sq_tolerance
    cdef float *bias_weights
    cdef float *min_errors
    cdef float *accumulated
    cdef float *residuals
    cdef float *scratch
    cdef unsigned char *nearest
    cdef unsigned char *run_nearest
    cdef bint needs_nearest
    cdef float use_counts[256]
    cdef unsigned char is_used[256]
    cdef double sums[256][5]

    cdef void to_point(self, unsigned int rgba, float *point) noexcept nogil
    cdef void project_spans(self, const unsigned int *row, float *points) noexcept nogil
    cdef void select_row(self, Py_ssize_t y) noexcept nogil
    cdef void update_rarities(self) noexcept nogil
    cdef void expand_blocks(self, Py_ssize_t y) noexcept nogil
    cdef bint is_flat(self, Py_ssize_t y, Py_ssize_t start, Py_ssize_t end) noexcept nogil
    cdef int find_flat_entry(self, unsigned int rgba) noexcept nogil
    cdef void lock_row(self, Py_ssize_t y) noexcept nogil
    cdef void compute_weights(self, Py_ssize_t y, Py_ssize_t start, Py_ssize_t end) noexcept nogil
    cdef void compute_targets(self, Py_ssize_t start, Py_ssize_t end) noexcept nogil
    cdef void apply_tolerance(self, Py_ssize_t y, Py_ssize_t start, Py_ssize_t end) noexcept nogil
    cdef float normalize_error(self, Py_ssize_t x, Py_ssize_t entry) noexcept nogil
    cdef void find_run_entries(self) noexcept nogil
    cdef void remap_row(self, Py_ssize_t y, unsigned char *out_row) noexcept nogil
    cdef void propagate_errors(
        self, Py_ssize_t y, Py_ssize_t start, Py_ssize_t end, unsigned char *out_row
    ) noexcept nogil
    cdef void finish_row(self, Py_ssize_t y, unsigned char *out_row) noexcept nogil

cdef enum:
    PROHIBITIVE_COST = 100  # as a weight or in bits, more than any rate saving

# Return the error of `entry` at column `x` above that of the nearest entry, in bits, given the
# luma `bias` to its left. It is defined here so that the inner loops can inline it.
cdef inline float compute_excess_error(
    RowRemapper remapper, Py_ssize_t x, Py_ssize_t entry, float bias
) noexcept nogil:
    cdef Py_ssize_t pitch = remapper.pitch
    cdef float d0 = remapper.targets[x] - remapper.entries[entry][0]
    cdef float d1 = remapper.targets[pitch + x] - remapper.entries[entry][1]
    cdef float d2 = remapper.targets[2 * pitch + x] - remapper.entries[entry][2]
    cdef float d3 = remapper.targets[3 * pitch + x] - remapper.entries[entry][3]
    cdef float *weights = remapper.weights
    cdef float *scales = remapper.inv_sq_tolerance
    cdef float error = (
        d0 * (weights[x] * d0 + remapper.bias_weights[x] * bias) - remapper.min_errors[x]
    ) + (weights[pitch + x] * (d1 * d1 + d2 * d2) + weights[2 * pitch + x] * d3 * d3)
    if scales[x]:
        if compute_normalized_error(d0, d1, d2, d3, scales[x], scales[pitch + x]) > 1:
            error += PROHIBITIVE_COST
    return error
