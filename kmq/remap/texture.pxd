cdef void hash_neighborhoods(
    const unsigned int *packed_rgba, Py_ssize_t width, Py_ssize_t height, Py_ssize_t y, unsigned int
    *keys
) noexcept nogil
