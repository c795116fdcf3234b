"""Deflate's length and distance codes (RFC 1951, 3.2.5), and an adaptive entropy cost model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
import numpy as np
from cython.cimports.kmq.formats.deflate.symbols import (
    COST_SCALE,
    DISTANCE_BASE,
    END_OF_BLOCK,
    LENGTH_BASE,
    MAX_MATCH,
    SYMBOL_COUNT,
)
from cython.cimports.libc.math import log2f

_LENGTH_EXTRA_BITS = np.array([0] * 8 + sorted([1, 2, 3, 4, 5] * 4) + [0], np.intc)
_DISTANCE_EXTRA_BITS = np.array([0, 0, *sorted([*range(14)] * 2)], np.intc)
# The code of each length and distance. Its symbol is the code plus LENGTH_BASE or DISTANCE_BASE.
_LENGTH_CODES = np.repeat(np.arange(-1, 29, dtype=np.intc), [3, *1 << _LENGTH_EXTRA_BITS])
_LENGTH_CODES[MAX_MATCH] = 28  # length 258 has a dedicated code
_DISTANCE_CODES = np.repeat(np.arange(-1, 30, dtype=np.int8), [1, *1 << _DISTANCE_EXTRA_BITS])


class SymbolModel:
    """Counts the symbols of a stream, and estimates the cost of each from its frequency."""

    if TYPE_CHECKING:  # arrays, which the .pxd declares
        counts: Any
        literal_costs: Any
        length_costs: Any
        distance_costs: Any

    @cython.locals(table="const int[::1]", byte_table="const signed char[::1]")
    def __init__(self) -> None:
        table = _LENGTH_CODES
        self.length_codes: cython.p_const_int = cython.address(table[0])
        byte_table = _DISTANCE_CODES
        self.distance_codes: cython.p_const_schar = cython.address(byte_table[0])
        table = _LENGTH_EXTRA_BITS
        self.length_extra_bits: cython.p_const_int = cython.address(table[0])
        table = _DISTANCE_EXTRA_BITS
        self.distance_extra_bits: cython.p_const_int = cython.address(table[0])

    def count_match(self, distance: cython.int, length: cython.int) -> cython.void:
        """Count a match, as several if `length` exceeds MAX_MATCH."""
        while length >= 3:
            self.counts[LENGTH_BASE + self.length_codes[min(length, MAX_MATCH)]] += 1
            self.counts[DISTANCE_BASE + self.distance_codes[distance]] += 1
            length -= MAX_MATCH

    def decay_counts(self, factor: cython.float) -> cython.void:
        """Multiply the counts by `factor`, so that later symbols have more weight."""
        i: cython.int
        for i in range(SYMBOL_COUNT):
            self.counts[i] *= factor

    def update_costs(self) -> cython.void:
        """Recompute the cost tables, extra bits included, in units of 1 / COST_SCALE bits."""
        bits = cython.declare("float[316]")
        totals = cython.declare("float[2]")
        totals[0] = totals[1] = 1
        pseudocount: cython.float = 0.3
        i: cython.int
        for i in range(SYMBOL_COUNT):
            totals[i >= DISTANCE_BASE] += self.counts[i]
        for i in range(SYMBOL_COUNT):  # no Huffman code is shorter than a bit
            bits[i] = max(1, log2f(totals[i >= DISTANCE_BASE] / (self.counts[i] + pseudocount)))
        for i in range(END_OF_BLOCK):
            self.literal_costs[i] = cython.cast(cython.int, COST_SCALE * bits[i])
        for i in range(3, MAX_MATCH + 1):
            code: cython.int = self.length_codes[i]
            cost: cython.float = bits[LENGTH_BASE + code] + self.length_extra_bits[code]
            self.length_costs[i] = cython.cast(cython.int, COST_SCALE * cost)
        for i in range(SYMBOL_COUNT - DISTANCE_BASE):
            cost = bits[DISTANCE_BASE + i] + self.distance_extra_bits[i]
            self.distance_costs[i] = cython.cast(cython.int, COST_SCALE * cost)
