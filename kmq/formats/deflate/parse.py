# ruff: noqa: C901
"""Near-optimal LZ77 parsing for deflate: hash chains, then a shortest-path search over tokens.

Indexed images consist mostly of long runs, where a general match finder spends most of its time.
Matches are therefore searched only at *anchors*: positions whose next 3 bytes are not all equal.
A match that starts inside a run is found at the end of the run, and extended backward.
The path is evaluated only where a token may start, so a long run or match costs one step.

A *token* is distance << 16 | length, so a literal is 1. *Hints* are the remapper's tokens, whose
distances are verified here. An *edge* is a match on the path whose length is not yet chosen.
"""

from __future__ import annotations

import cython
import numpy as np
from cython.cimports.kmq.formats.deflate.symbols import (
    COST_SCALE,
    DISTANCE_BASE,
    LENGTH_BASE,
    MAX_MATCH,
    SYMBOL_COUNT,
    WINDOW_SIZE,
    SymbolModel,
)
from cython.cimports.libc.string import memcpy, memset

from kmq.arrays import UInt8Array, UInt32Array

# Parsing in chunks bounds memory and lets the costs adapt.
CHUNK_BYTES = cython.declare(cython.int, 1 << 16)
CHUNK_MATCHES = cython.declare(cython.int, 1 << 15)
MAX_ANCHOR_MATCHES = cython.declare(cython.int, 16)  # per anchor
PADDING = cython.declare(cython.int, 16)  # bytes that a hash or comparison may read past the end
INFINITE_COST = cython.declare(cython.int, 1 << 29)
LONG_MATCH = cython.declare(cython.int, 32)  # only anchors in its tail are searched
TAIL_BYTES = cython.declare(cython.int, 8)
# Path costs exclude a match's length code, so a token that ends within the furthest edge
# is pruned only if it costs this much more.
MATCH_MARGIN = cython.declare(cython.int, 4 * COST_SCALE)
LITERAL_MARGIN = cython.declare(cython.int, 12 * COST_SCALE)
COUNT_DECAY = cython.declare(cython.float, 0.2)  # applied to symbol counts between passes


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _load_u64(pointer: cython.p_const_uchar) -> cython.ulonglong:
    word: cython.ulonglong = 0
    memcpy(cython.address(word), pointer, 8)
    return word


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _count_zero_bytes(word: cython.ulonglong) -> cython.int:
    """Count the trailing (least significant) zero bytes of `word`."""
    ones: cython.ulonglong = 0x0101010101010101
    trailing_mask: cython.ulonglong = (word - 1) & ~word
    return (trailing_mask >> 7 & ones) * ones >> 56


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _measure_match(
    data: cython.p_const_uchar, distance: cython.int, limit: cython.int
) -> cython.int:
    length: cython.int = 0
    diff: cython.ulonglong = _load_u64(data) ^ _load_u64(cython.address(data[-distance]))
    while not diff and length + 8 < limit:
        length += 8
        diff = _load_u64(cython.address(data[length])) ^ _load_u64(
            cython.address(data[length - distance])
        )
    return min(limit, length + _count_zero_bytes(diff))


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _extend_back(data: cython.p_const_uchar, distance: cython.int, limit: cython.int) -> cython.int:
    """Count the bytes equal to `data[0]` just before the match source, at most `limit`."""
    length: cython.int = 0
    run: cython.ulonglong = 0x0101010101010101
    run *= data[0]
    while length + 8 <= limit and _load_u64(cython.address(data[-8 - length - distance])) == run:
        length += 8
    while length < limit and data[-1 - length - distance] == data[0]:
        length += 1
    return length


@cython.final
@cython.cclass
class _Parser:
    buffers: object  # keeps the memory behind the pointers alive
    data: cython.p_const_uchar
    symbols: SymbolModel
    max_chain: cython.int  # candidates per hash chain

    # Three hash chains of anchors, keyed by their first 3, 5 and 10 bytes
    hash_head = cython.declare("int[3][16384]")
    hash_prev = cython.declare("unsigned short[32768][3]")  # distance to the previous anchor

    hints: cython.p_const_uint
    hint_count: cython.Py_ssize_t
    hint_end: cython.int  # the position at which hints[0] ends

    # Four ints per match of this chunk: anchor position, distance, backward and forward length
    matches: cython.p_int
    match_count: cython.int

    # Four ints per edge that may still end at a later position: start, end, path cost, distance
    edges: cython.p_int
    edge_count: cython.Py_ssize_t
    furthest_end: cython.int  # of any edge
    furthest_cost: cython.int  # the path cost of that edge

    # Per position in the chunk: the cheapest path's last token, and whether a token may start
    last_tokens: cython.p_uint
    can_start: cython.p_uchar

    @cython.locals(
        data="const unsigned char[::1]",
        hints="const unsigned int[::1]",
        last_tokens="unsigned int[::1]",
        edges="int[::1]",
        matches="int[::1]",
        can_start="unsigned char[::1]",
    )
    def __init__(self, data: UInt8Array, start: int, hints: UInt32Array, max_chain: int) -> None:
        capacity = min(CHUNK_BYTES, data.shape[0]) + 1
        last_tokens, can_start = np.empty(capacity, np.uint32), np.empty(capacity + 8, np.uint8)
        matches = np.empty(4 * (CHUNK_MATCHES + MAX_ANCHOR_MATCHES + 1), np.intc)
        edges = np.empty(4 * (MAX_MATCH + 1) * (MAX_ANCHOR_MATCHES + 2), np.intc)
        self.buffers = [data, hints, last_tokens, edges, matches, can_start]
        self.data, self.symbols = cython.address(data[0]), SymbolModel()
        self.hints, self.hint_count = cython.address(hints[0]), hints.shape[0]
        self.hint_end = start + (hints[0] & 0xFFFF)
        self.matches, self.can_start = cython.address(matches[0]), cython.address(can_start[0])
        self.last_tokens, self.edges = cython.address(last_tokens[0]), cython.address(edges[0])
        self.max_chain = max_chain
        self.symbols.length_costs[1] = self.symbols.length_costs[2] = INFINITE_COST

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _get_hint(self, pos: cython.int) -> cython.int:
        """Return the distance of the hint token that covers `pos`, which must never decrease."""
        while self.hint_end <= pos and self.hint_count > 1:
            self.hints = cython.address(self.hints[1])
            self.hint_count -= 1
            self.hint_end += self.hints[0] & 0xFFFF
        return self.hints[0] >> 16

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _add_match(
        self, pos: cython.int, distance: cython.int, back: cython.int, length: cython.int
    ) -> cython.void:
        match: cython.p_int = cython.address(self.matches[4 * self.match_count])
        match[0], match[1], match[2], match[3] = pos, distance, back, length
        self.match_count += 1

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _find_matches(self, begin: cython.int, end: cython.int, search: cython.bint) -> cython.int:
        """Insert anchors into the chains, store their matches if `search`, and return the end."""
        data: cython.p_const_uchar = self.data
        keys = cython.declare("unsigned long long[3]")
        distances = cython.declare("int[3]")
        multiplier: cython.ulonglong = 0x9E3779B97F4A7C15
        skip_until: cython.int = begin if search else end
        self.match_count = 0
        chain: cython.int
        i: cython.int
        pos: cython.int = begin - 1
        while (pos := pos + 1) < end and self.match_count < CHUNK_MATCHES:
            run_length: cython.int = 0  # of the run that precedes the anchor
            if data[pos] == data[pos + 1] == data[pos + 2]:
                run_length = _measure_match(cython.address(data[pos + 1]), 1, end - pos) - 1
                pos += run_length
                if pos + 3 > end:
                    return end
            word: cython.ulonglong = _load_u64(cython.address(data[pos]))
            keys[0], keys[1] = word << 40, word << 24
            keys[2] = word * multiplier ^ _load_u64(cython.address(data[pos + 2]))
            for chain in range(3):
                bucket: cython.int = keys[chain] * multiplier >> 50
                distances[chain] = min(pos - self.hash_head[chain][bucket], WINDOW_SIZE)
                self.hash_prev[pos & (WINDOW_SIZE - 1)][chain] = distances[chain]
                self.hash_head[chain][bucket] = pos
            if pos < skip_until:
                continue

            current: cython.p_const_uchar = cython.address(data[pos])
            limit: cython.int = min(MAX_MATCH, end - pos)
            match_limit: cython.int = self.match_count + MAX_ANCHOR_MATCHES
            best_length: cython.int = 2
            best_back: cython.int = 0
            run_length = min(run_length, MAX_MATCH - 3)
            hint_distance: cython.int = self._get_hint(pos + 2)
            hint_length: cython.int = 0
            back: cython.int
            if 1 < hint_distance <= min(pos, WINDOW_SIZE):
                hint_length = _measure_match(current, hint_distance, limit)
            if hint_length >= 3:
                back = _extend_back(current, hint_distance, min(run_length, pos - hint_distance))
                self._add_match(pos, hint_distance, back, hint_length)
            for i in range(3 * self.max_chain):
                distance: cython.int = distances[(i >= self.max_chain) + (i >= 2 * self.max_chain)]
                if distance >= min(pos, WINDOW_SIZE) or self.match_count == match_limit:
                    break
                steps: cython.p_ushort = self.hash_prev[(pos - distance) & (WINDOW_SIZE - 1)]
                for chain in range(3):  # no chain visits this candidate again
                    distances[chain] += steps[chain] * (distances[chain] == distance)
                length: cython.int = _measure_match(current, distance, limit)
                back = _extend_back(current, distance, min(run_length, pos - distance))
                if length > best_length or (back > best_back and length >= 3):
                    best_length, best_back = max(best_length, length), max(best_back, back)
                    if distance != hint_distance:
                        self._add_match(pos, distance, back, length)
            if max(best_length, hint_length) >= LONG_MATCH:
                skip_until = pos + max(best_length, hint_length) - TAIL_BYTES
        return min(pos, end)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _add_edge(
        self, pos: cython.int, cost: cython.int, distance: cython.int, max_length: cython.int
    ) -> cython.void:
        """Add a match of any length up to `max_length` to the path that reaches `pos` at `cost`."""
        edge: cython.p_int = cython.address(self.edges[4 * self.edge_count])
        cost += self.symbols.distance_costs[self.symbols.distance_codes[distance]]
        end: cython.int = pos + max_length
        edge[0], edge[1], edge[2], edge[3] = pos, end, cost, distance
        token: cython.uint = self.last_tokens[pos]
        is_useful: cython.bint = end > self.furthest_end
        is_useful |= cost < self.furthest_cost + MATCH_MARGIN
        # Extending the previous token is cheaper for every length.
        is_useful &= (token >> 16 != distance) | (token & 0xFFFF == MAX_MATCH)
        self.can_start[end] |= is_useful
        self.edge_count += is_useful
        if is_useful & (end > self.furthest_end):
            self.furthest_end, self.furthest_cost = end, cost

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _relax_edges(self, pos: cython.int, literal_cost: cython.int) -> cython.int:
        """Return the minimum path cost to `pos`, store its last token, and drop finished edges."""
        best: cython.longlong = cython.cast(cython.longlong, literal_cost) << 32 | 1
        kept_count: cython.Py_ssize_t = 0
        edge = cython.declare("int[4]")
        i: cython.Py_ssize_t
        for i in range(self.edge_count):
            memcpy(edge, cython.address(self.edges[4 * i]), 16)
            memcpy(cython.address(self.edges[4 * kept_count]), edge, 16)
            kept_count += edge[1] > pos
            length: cython.int = pos - edge[0]
            cost: cython.longlong = edge[2] + self.symbols.length_costs[length]
            best = min(best, cost << 32 | cython.cast(cython.uint, edge[3] << 16 | length))
        self.edge_count, self.last_tokens[pos] = kept_count, best
        return best >> 32

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _find_path(self, begin: cython.int, size: cython.int) -> cython.void:
        """Fill `last_tokens` for the `size` bytes from `begin`, in one forward pass."""
        data: cython.p_const_uchar = cython.address(self.data[begin])
        can_start: cython.p_uchar = self.can_start
        memset(can_start, 0, size)
        memset(cython.address(can_start[size]), 1, 8)
        match: cython.p_int
        i: cython.int
        for i in range(self.match_count):
            match = cython.address(self.matches[4 * i])
            can_start[match[0] - begin] = can_start[match[0] - begin - match[2]] = 1
        self.matches[4 * self.match_count] = begin + size + WINDOW_SIZE  # a sentinel
        self.matches[4 * self.match_count + 2] = 0
        self.edge_count = self.furthest_end = 0
        literal_end: cython.int = 0
        literal_cost: cython.int = 0  # of the path that ends there with a literal
        can_start[0] = 1
        next_match: cython.p_int = self.matches
        pos: cython.int = -1
        while True:
            pos += 1
            while not can_start[pos]:
                pos += _count_zero_bytes(_load_u64(cython.address(can_start[pos])))
            cost: cython.int = self._relax_edges(
                pos, literal_cost if pos == literal_end else INFINITE_COST
            )
            if pos >= size:
                break
            if cost >= INFINITE_COST:
                continue
            literal_end, literal_cost = pos + 1, cost + self.symbols.literal_costs[data[pos]]
            limit: cython.int = min(MAX_MATCH, size - pos)
            length: cython.int = 0
            if begin + pos and data[pos - 1] == data[pos]:
                length = _measure_match(cython.address(data[pos]), 1, limit)
            if length >= 3:
                self._add_edge(pos, cost, 1, length)
            elif pos + 3 > self.furthest_end or literal_cost < self.furthest_cost + LITERAL_MARGIN:
                can_start[pos + 1] = 1
            if self.last_tokens[pos] & 0xFFFF == MAX_MATCH and self.last_tokens[pos] >> 16 > 1:
                distance: cython.int = self.last_tokens[pos] >> 16
                if (length := _measure_match(cython.address(data[pos]), distance, limit)) >= 3:
                    self._add_edge(pos, cost, distance, length)

            while next_match[0] < begin + pos:
                next_match = cython.address(next_match[4])
            anchor_offset: cython.int = next_match[0] - begin - pos
            match = next_match
            while match[0] == next_match[0] and anchor_offset < MAX_MATCH:
                if match[2] >= anchor_offset:
                    self._add_edge(pos, cost, match[1], min(limit, anchor_offset + match[3]))
                match = cython.address(match[4])

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _trace_path(self, begin: cython.int, size: cython.int, tokens: cython.p_uint) -> cython.int:
        """Backtrack the path into `tokens`, count their symbols, and return the token count."""
        counts: cython.p_float = self.symbols.counts
        count: cython.int = 0
        pos: cython.int = size
        while pos:
            token: cython.uint = self.last_tokens[pos]
            pos -= token & 0xFFFF
            tokens[count] = token
            count += 1
            if token == 1:
                counts[self.data[begin + pos]] += 1
            else:
                self.symbols.count_match(token >> 16, token & 0xFFFF)
        for pos in range(count // 2):
            tokens[pos], tokens[count - 1 - pos] = tokens[count - 1 - pos], tokens[pos]
        return count

    @cython.locals(tokens="unsigned int[::1]")
    def parse(self, begin: cython.int, end: cython.int, pass_count: cython.int) -> UInt32Array:
        """Return the tokens for `data[begin:end]`, refining the costs in `pass_count` passes."""
        result = np.empty(end - begin, np.uint32)
        tokens = result
        symbols: SymbolModel = self.symbols
        token_count: cython.Py_ssize_t = 0
        added: cython.int = 0
        i: cython.int
        with cython.nogil:
            self._find_matches(0, begin, False)
            for i in range(SYMBOL_COUNT):
                symbols.counts[i] = 4 if LENGTH_BASE <= i < DISTANCE_BASE else 1
            for i in range(begin, min(end, begin + 4096)):
                symbols.counts[self.data[i]] += 0.05
            extra_passes: cython.int = 1  # the first chunk has no prior statistics
            while begin < end:
                size: cython.int = self._find_matches(begin, min(end, begin + CHUNK_BYTES), True)
                size -= begin
                for i in range(pass_count + extra_passes):  # noqa: B007
                    symbols.update_costs()
                    self._find_path(begin, size)
                    symbols.decay_counts(COUNT_DECAY)
                    added = self._trace_path(begin, size, cython.address(tokens[token_count]))
                begin, token_count, extra_passes = begin + size, token_count + added, 0
        return result[:token_count]


def find_optimal_tokens(
    data: UInt8Array, start: int, hints: UInt32Array, high_effort: bool
) -> UInt32Array:
    """Return near-optimal tokens for `data[start:]`. Matches may refer to `data[:start]`."""
    padded = np.concatenate([data, np.zeros(PADDING, np.uint8)])
    max_chain, pass_count = (48, 3) if high_effort else (3, 1)
    return _Parser(padded, start, hints, max_chain).parse(start, len(data), pass_count)
