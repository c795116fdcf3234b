# C declarations of color_space.py, for the kernels that cimport it.

cdef void to_lab(float *rgb, float *lab) noexcept nogil

cdef class SrgbConverter:
    cdef bint is_identity
    cdef const float[:, ::1] curves, matrix
    cdef const unsigned char[::1] table
    cdef unsigned int keys[1024]
    cdef unsigned int values[1024]

    cdef unsigned int convert(self, unsigned int rgba) noexcept nogil
    cdef void convert_row(self, unsigned int *pixels, Py_ssize_t count) noexcept nogil

cdef class LabCache:
    cdef float background
    cdef unsigned int keys[2048]
    cdef float labs[2048][4]

    cdef float *convert(self, unsigned int rgba) noexcept nogil

# Return channel `c` of `rgba` over a grey `background` (0..255). Defined here so that it is inlined.
cdef inline float composite_channel(unsigned int rgba, int c, float background) noexcept nogil:
    cdef float scale = 1.0 / 255
    cdef float sample = <int>(rgba >> 8 * c & 255)
    cdef float transparency = <int>(255 - (rgba >> 24))
    return sample + (background - sample) * (transparency * scale)
