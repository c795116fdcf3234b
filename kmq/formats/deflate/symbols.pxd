# Constants and the symbol model that the deflate kernels share. See symbols.py.

cdef enum:
    COST_SCALE = 32  # integer cost units per bit
    MAX_MATCH = 258  # bytes
    WINDOW_SIZE = 32768  # bytes
    # One table holds both alphabets: literals, end of block, lengths, then distances.
    END_OF_BLOCK = 256
    LENGTH_BASE = 257
    DISTANCE_BASE = 286
    SYMBOL_COUNT = 316

cdef class SymbolModel:
    cdef const int *length_codes  # by match length
    cdef const signed char *distance_codes  # by match distance
    cdef const int *length_extra_bits  # by length code
    cdef const int *distance_extra_bits  # by distance code
    cdef float counts[316]  # by symbol
    cdef int literal_costs[256]
    cdef int length_costs[259]  # by match length
    cdef int distance_costs[30]  # by distance code

    cdef void count_match(self, int distance, int length) noexcept nogil
    cdef void decay_counts(self, float factor) noexcept nogil
    cdef void update_costs(self) noexcept nogil
