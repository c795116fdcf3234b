# ruff: noqa: C901
"""GIF's variable-width LZW encoder, with greedy parsing or string lengths from the remapper.

The lengths are hints: a string that the dictionary lacks is split, so the stream is always valid.
"""

from __future__ import annotations

import cython
import numpy as np

from kmq.arrays import UInt8Array, UInt32Array

DICTIONARY_SIZE = cython.declare(cython.int, 4096)
MAX_CODES = 8190
"""GIF allows a deferred clear code, but stb_image keeps counting and fails at entry 8,192."""
HASH_SIZE = cython.declare(cython.int, 16384)  # keeps the load factor under 1/4


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _find_slot(table: cython.p_uint, key: cython.uint) -> cython.uint:
    """Probe linearly for `key` (prefix code << 8 | index). Entries are key << 12 | code."""
    multiplier: cython.uint = 0x9E3779B1
    slot: cython.uint = key * multiplier >> 18
    while table[slot] and table[slot] >> 12 != key:
        slot = (slot + 1) & (HASH_SIZE - 1)
    return slot


@cython.locals(
    indices="const unsigned char[::1]", lengths="const unsigned int[::1]", out="unsigned char[::1]"
)
def compress(indices: UInt8Array, root_bits: cython.int, lengths: UInt32Array) -> UInt8Array:
    """Return the LZW stream of 1-D `indices`, with a minimum code size of `root_bits`.

    A 0 in `lengths` emits a clear code. After the last length, a full dictionary is cleared.
    """
    stream = np.empty(2 * (indices.shape[0] + lengths.shape[0]) + 8, np.uint8)
    out = stream
    table = cython.declare("unsigned int[16384]")
    clear_code: cython.int = 1 << root_bits
    code_bits: cython.int = root_bits + 1
    next_code: cython.int = clear_code + 2
    bit_buffer: cython.uint = 0
    bit_count: cython.int = 0
    size: cython.Py_ssize_t = 0
    position: cython.Py_ssize_t = 0
    string_end: cython.Py_ssize_t = 0
    hint_index: cython.Py_ssize_t = 0
    max_codes: cython.int = MAX_CODES
    must_clear: cython.bint = True
    code: cython.int = -1
    i: cython.int
    with cython.nogil:
        while code != clear_code + 1:
            while position == string_end and hint_index < lengths.shape[0]:
                must_clear |= lengths[hint_index] == 0
                string_end = min(indices.shape[0], position + lengths[hint_index])
                hint_index += 1
            must_clear |= next_code > (DICTIONARY_SIZE if position >= string_end else max_codes)
            if position == indices.shape[0]:
                code = clear_code + 1
            elif must_clear:
                code = clear_code
            else:
                code = indices[position]
                position += 1
                while position < indices.shape[0]:
                    key: cython.uint = code << 8 | indices[position]
                    slot: cython.uint = _find_slot(table, key)
                    if table[slot] == 0 and next_code < DICTIONARY_SIZE:
                        table[slot] = key << 12 | next_code
                        break
                    if table[slot] == 0 or position == string_end:
                        break
                    code = table[slot] & (DICTIONARY_SIZE - 1)
                    position += 1

            bit_buffer |= code << bit_count
            bit_count += code_bits
            while bit_count >= 8:
                out[size] = bit_buffer & 255
                size, bit_buffer, bit_count = size + 1, bit_buffer >> 8, bit_count - 8
            if code == clear_code:
                for i in range(HASH_SIZE):
                    table[i] = 0
                code_bits, next_code, must_clear = root_bits + 1, clear_code + 2, False
            else:  # every string consumes a code, even a duplicate
                code_bits += next_code == 1 << code_bits and next_code < DICTIONARY_SIZE
                next_code += 1
        out[size] = bit_buffer
    return stream[: size + (bit_count > 0)]
