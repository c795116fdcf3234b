# ruff: noqa: C901
"""Encodes LZ77 tokens as dynamic Huffman deflate blocks, with recursive block splitting.

The input tokens are hints: each match is verified against the data, so the stream is always valid.
"""

from __future__ import annotations

import cython
import numpy as np
from cython.cimports.kmq.formats.deflate.symbols import (
    DISTANCE_BASE,
    END_OF_BLOCK,
    LENGTH_BASE,
    MAX_MATCH,
    SYMBOL_COUNT,
    WINDOW_SIZE,
    SymbolModel,
)
from cython.cimports.libc.math import log2f

from kmq.arrays import UInt8Array, UInt32Array

SEGMENT_SIZE = cython.declare(cython.int, 1024)  # tokens; blocks end only at segment boundaries
_CODE_LENGTH_ORDER = cython.declare("int[19]")
_CODE_LENGTH_ORDER[:] = [16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15]


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _compute_lengths(
    counts: cython.p_int, size: cython.int, max_length: cython.int, lengths: cython.p_int
) -> cython.void:
    """Fill `lengths` with the Huffman code lengths for `size` symbols; at least two get a code.

    The minimum symbol weight is doubled until no code exceeds `max_length` bits.
    """
    leaves = cython.declare("long long[286]")  # count << 9 | symbol, ascending
    weights = cython.declare("long long[572]")
    parents = cython.declare("int[572]")
    depths = cython.declare("int[572]")
    leaf_count: cython.int = 0
    i: cython.int
    j: cython.int
    for i in range(size):
        lengths[i] = 0
        leaf_count += counts[i] > 0
    padding: cython.int = 2 - leaf_count
    leaf_count = 0
    for i in range(size):
        if counts[i] > 0 or padding > 0:
            padding -= counts[i] == 0
            leaf: cython.longlong = cython.cast(cython.longlong, counts[i]) << 9 | i
            j = leaf_count
            while j and leaves[j - 1] > leaf:
                leaves[j] = leaves[j - 1]
                j -= 1
            leaves[j] = leaf
            leaf_count += 1
    min_weight: cython.longlong = 1
    max_depth: cython.int = max_length + 1
    while max_depth > max_length:
        for i in range(leaf_count):
            weights[i] = max(min_weight, leaves[i] >> 9)
        next_leaf: cython.int = 0
        next_node: cython.int = leaf_count
        for i in range(leaf_count, 2 * leaf_count - 1):
            weights[i] = 0
            for j in range(2):  # noqa: B007
                child: cython.int = next_leaf
                if next_leaf == leaf_count or (
                    next_node < i and weights[next_node] < weights[child]
                ):
                    child = next_node
                    next_node += 1
                else:
                    next_leaf += 1
                weights[i] += weights[child]
                parents[child] = i
        depths[2 * leaf_count - 2] = max_depth = 0
        for i in range(2 * leaf_count - 3, -1, -1):
            depths[i] = depths[parents[i]] + 1
            max_depth = max(max_depth, depths[i])
        min_weight *= 2
    for i in range(leaf_count):
        lengths[leaves[i] & 511] = depths[i]


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _assign_codes(lengths: cython.p_int, size: cython.int, codes: cython.p_int) -> cython.void:
    """Fill `codes` with the canonical Huffman codes, bit-reversed for LSB-first output."""
    code: cython.int = 0
    length: cython.int
    i: cython.int
    bit: cython.int
    for length in range(1, 16):
        for i in range(size):
            if lengths[i] == length:
                codes[i] = 0
                for bit in range(length):
                    codes[i] = codes[i] << 1 | (code >> bit & 1)
                code += 1
        code <<= 1


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _estimate_bits(counts: cython.p_int) -> cython.float:
    """Estimate the size of a block with these symbol `counts`, excluding extra bits."""
    totals = cython.declare("float[2]")
    totals[0] = totals[1] = 1
    bits: cython.float = 100
    i: cython.int
    for i in range(SYMBOL_COUNT):
        if counts[i]:
            totals[i >= DISTANCE_BASE] += counts[i]
            bits += 3.5 - counts[i] * log2f(counts[i])
    for i in range(2):
        bits += totals[i] * log2f(totals[i])
    return bits


@cython.final
@cython.cclass
class _BlockWriter:
    out: cython.p_uchar
    position: cython.Py_ssize_t
    bit_buffer: cython.ulonglong
    buffered_bits: cython.int
    tokens: cython.p_uint  # a literal byte, or distance << 16 | length
    token_count: cython.Py_ssize_t
    symbols: SymbolModel

    def __init__(self) -> None:
        self.symbols = SymbolModel()

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _write_bits(self, value: cython.ulonglong, bit_count: cython.int) -> cython.void:
        """Append `value` as `bit_count` bits, at most 32."""
        self.bit_buffer |= value << self.buffered_bits
        self.buffered_bits += bit_count
        bit_buffer: cython.ulonglong = self.bit_buffer
        out: cython.p_uchar = cython.address(self.out[self.position])
        byte_count: cython.int = self.buffered_bits >> 3
        self.position += byte_count
        self.bit_buffer = bit_buffer >> 8 * byte_count
        self.buffered_bits &= 7
        i: cython.int
        for i in range(8):
            out[i] = bit_buffer >> 8 * i

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _tokenize(
        self,
        data: cython.p_const_uchar,
        pos: cython.Py_ssize_t,
        size: cython.Py_ssize_t,
        hints: cython.p_const_uint,
        hint_count: cython.Py_ssize_t,
    ) -> cython.void:
        """Fill `self.tokens` for `data[pos:size]` with literals and the verified `hints`."""
        end: cython.Py_ssize_t = pos
        i: cython.Py_ssize_t
        for i in range(hint_count + 1):
            distance: cython.Py_ssize_t = hints[i] >> 16 if i < hint_count else 0
            end = min(size, end + (hints[i] & 0xFFFF)) if i < hint_count else size
            while pos < end:
                matched: cython.Py_ssize_t = 0
                if 0 < distance <= min(pos, WINDOW_SIZE):
                    source: cython.p_const_uchar = cython.address(data[pos - distance])
                    while pos + matched < end and data[pos + matched] == source[matched]:
                        matched += 1
                if matched < 3:
                    self.tokens[self.token_count] = data[pos]
                    self.token_count += 1
                    pos += 1
                    continue
                while matched:
                    length: cython.Py_ssize_t = matched
                    if matched > MAX_MATCH:  # leave at least the minimum match length
                        length = min(MAX_MATCH, matched - 3)
                    self.tokens[self.token_count] = distance << 16 | length
                    self.token_count += 1
                    pos += length
                    matched -= length

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _write_header(self, lengths: cython.p_int) -> cython.void:
        """Write the run-length coded code `lengths` of a dynamic block (RFC 1951, 3.2.7)."""
        sequence = cython.declare("int[316]")
        runs = cython.declare("int[316]")  # extra bits << 5 | symbol
        counts = cython.declare("int[19]")
        run_code_lengths = cython.declare("int[19]")
        run_codes = cython.declare("int[19]")
        hlit: cython.int = DISTANCE_BASE  # hlit, hdist and hclen are the actual code counts
        hdist: cython.int = SYMBOL_COUNT - DISTANCE_BASE
        while not lengths[hlit - 1]:
            hlit -= 1
        while not lengths[DISTANCE_BASE + hdist - 1]:
            hdist -= 1
        i: cython.int
        for i in range(hlit + hdist):
            sequence[i] = lengths[i if i < hlit else DISTANCE_BASE + i - hlit]
        for i in range(19):
            counts[i] = 0
        run_count: cython.int = 0
        pos: cython.int = 0
        while pos < hlit + hdist:
            repeat: cython.int = 1
            while pos + repeat < hlit + hdist and sequence[pos + repeat] == sequence[pos]:
                repeat += 1
            if sequence[pos] == 0 and repeat >= 3:
                repeat = min(repeat, 138)
                runs[run_count] = (repeat - 3) << 5 | 17 if repeat < 11 else (repeat - 11) << 5 | 18
            elif pos and sequence[pos - 1] == sequence[pos] and repeat >= 3:
                repeat = min(repeat, 6)
                runs[run_count] = (repeat - 3) << 5 | 16
            else:
                repeat, runs[run_count] = 1, sequence[pos]
            counts[runs[run_count] & 31] += 1
            run_count += 1
            pos += repeat
        _compute_lengths(counts, 19, 7, run_code_lengths)
        _assign_codes(run_code_lengths, 19, run_codes)
        hclen: cython.int = 19
        while hclen > 4 and not run_code_lengths[_CODE_LENGTH_ORDER[hclen - 1]]:
            hclen -= 1
        self._write_bits((hlit - 257) | (hdist - 1) << 5 | (hclen - 4) << 10, 14)
        for i in range(hclen):
            self._write_bits(run_code_lengths[_CODE_LENGTH_ORDER[i]], 3)
        for i in range(run_count):
            symbol: cython.int = runs[i] & 31
            self._write_bits(run_codes[symbol], run_code_lengths[symbol])
            self._write_bits(runs[i] >> 5, 0 if symbol < 16 else 7 if symbol == 18 else symbol - 14)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _write_block(
        self, first: cython.int, last: cython.int, counts: cython.p_int, is_final: cython.bint
    ) -> cython.void:
        """Write segments `first` to `last`, whose symbol histogram is `counts`, as one block."""
        lengths = cython.declare("int[316]")
        codes = cython.declare("int[316]")
        counts[END_OF_BLOCK] = 1
        _compute_lengths(counts, DISTANCE_BASE, 15, lengths)
        distance_lengths: cython.p_int = cython.address(lengths[DISTANCE_BASE])
        _compute_lengths(cython.address(counts[DISTANCE_BASE]), 30, 15, distance_lengths)
        _assign_codes(lengths, DISTANCE_BASE, codes)
        _assign_codes(distance_lengths, 30, cython.address(codes[DISTANCE_BASE]))
        self._write_bits(is_final | 2 << 1, 3)
        self._write_header(lengths)
        i: cython.Py_ssize_t
        for i in range(first * SEGMENT_SIZE, min(self.token_count, last * SEGMENT_SIZE)):
            token: cython.uint = self.tokens[i]
            if token < 256:
                self._write_bits(codes[token], lengths[token])
                continue
            # The extra bits are the low bits of length - 3, or of distance - 1.
            symbol: cython.int = self.symbols.length_codes[token & 0xFFFF]
            extra_bits: cython.int = self.symbols.length_extra_bits[symbol]
            extra: cython.ulonglong = (token - 3) & ((1 << extra_bits) - 1)
            symbol += LENGTH_BASE
            self._write_bits(codes[symbol] | extra << lengths[symbol], lengths[symbol] + extra_bits)
            symbol = self.symbols.distance_codes[token >> 16]
            extra_bits = self.symbols.distance_extra_bits[symbol]
            extra = ((token >> 16) - 1) & ((1 << extra_bits) - 1)
            symbol += DISTANCE_BASE
            self._write_bits(codes[symbol] | extra << lengths[symbol], lengths[symbol] + extra_bits)
        self._write_bits(codes[END_OF_BLOCK], lengths[END_OF_BLOCK])

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _split_blocks(
        self, totals: cython.p_int, first: cython.int, last: cython.int, is_final: cython.bint
    ) -> cython.void:
        """Write segments `first` to `last` as one block, or recurse at the cheapest split."""
        counts = cython.declare("int[2][316]")
        best_split: cython.int = last
        min_bits: cython.float = 1e30
        bits: cython.float
        split: cython.int
        i: cython.int
        for split in range(first + 1, last + 1):
            if split < last and (split - first) % (1 + (last - first) // 16):
                continue
            for i in range(SYMBOL_COUNT):
                counts[0][i] = totals[split * SYMBOL_COUNT + i] - totals[first * SYMBOL_COUNT + i]
                counts[1][i] = totals[last * SYMBOL_COUNT + i] - totals[split * SYMBOL_COUNT + i]
            bits = _estimate_bits(counts[0]) + _estimate_bits(counts[1]) * (split < last)
            if bits < min_bits:
                min_bits, best_split = bits, split
        if best_split == last:
            self._write_block(first, last, counts[0], is_final)
        else:
            self._split_blocks(totals, first, best_split, False)
            self._split_blocks(totals, best_split, last, is_final)

    @cython.locals(
        data="const unsigned char[::1]",
        hints="const unsigned int[::1]",
        tokens="unsigned int[::1]",
        totals="int[:, ::1]",
        out="unsigned char[::1]",
    )
    def encode(
        self, data: UInt8Array, start: cython.Py_ssize_t, hints: UInt32Array, is_final: cython.bint
    ) -> bytes:
        """Return deflate blocks for `data` from offset `start`, using the tokens in `hints`."""
        tokens = np.empty(data.shape[0], np.uint32)
        self.tokens = cython.address(tokens[0])
        with cython.nogil:
            self._tokenize(
                cython.address(data[0]), start, len(data), cython.address(hints[0]), len(hints)
            )
        segment_count: cython.int = (self.token_count + SEGMENT_SIZE - 1) // SEGMENT_SIZE
        totals = np.zeros((segment_count + 1, SYMBOL_COUNT), np.intc)  # cumulative histograms
        output = np.empty(6 * self.token_count + 600 * segment_count + 16, np.uint8)
        out = output
        self.out = cython.address(out[0])
        segment: cython.int
        i: cython.Py_ssize_t
        with cython.nogil:
            for segment in range(1, segment_count + 1):
                counts: cython.p_int = cython.address(totals[segment, 0])
                for i in range(SYMBOL_COUNT):
                    counts[i] = totals[segment - 1, i]
                first: cython.int = (segment - 1) * SEGMENT_SIZE
                for i in range(first, min(self.token_count, first + SEGMENT_SIZE)):
                    if tokens[i] < 256:
                        counts[tokens[i]] += 1
                    else:
                        counts[LENGTH_BASE + self.symbols.length_codes[tokens[i] & 0xFFFF]] += 1
                        counts[DISTANCE_BASE + self.symbols.distance_codes[tokens[i] >> 16]] += 1
            self._split_blocks(cython.address(totals[0, 0]), 0, segment_count, is_final)
            self._write_bits(0, 3 * (not is_final))  # an empty stored block aligns to a byte
            self._write_bits(0, -self.buffered_bits & 7)
            if not is_final:
                self._write_bits(0, 16)
                self._write_bits(0xFFFF, 16)
        return output[: self.position].tobytes()


def write_blocks(data: UInt8Array, start: int, tokens: UInt32Array, is_final: bool) -> bytes:
    """Return byte-aligned deflate blocks for `data[start:]`, to follow those of `data[:start]`.

    A token is distance << 16 | length, with distance 0 for literals.
    """
    return _BlockWriter().encode(data, start, tokens, is_final)
