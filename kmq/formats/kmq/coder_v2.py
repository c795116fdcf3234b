"""Context-mixing binary arithmetic coder for animation frames (see docs/format.md).

Few pixels change in most frames, so it can afford a heavier model than coder_v1: 16 hashed
contexts and a logistic mixer. The model state persists across all frames.
"""

from __future__ import annotations

from typing import Any

import cython
import numpy as np

from kmq.arrays import UInt8Array
from kmq.formats.kmq.coder_v1 import order_by_distance
from kmq.image import Rect

if not cython.compiled:
    raise ImportError("kmq must be compiled before use: install it with pip")

MARGIN = cython.declare(cython.int, 4)  # zero padding around each plane
BLOCK_SIZE = cython.declare(cython.int, 8)
MAX_MISSES = cython.declare(cython.int, 24)  # missed candidates before the escape code
CONTEXT_COUNT = cython.declare(cython.int, 16)
INITIAL_WEIGHT = cython.declare(cython.int, 9000)  # of 2**16; low, since contexts correlate
_MAX_PIXEL_BYTES = 140  # 35 coded bits per pixel at most (with the mode), each up to 4 bytes
_IMPLIED_BYTES = 3  # implicit zero bytes after a stream
MODE_CODED = cython.declare(cython.int, 3)  # block modes 0 to 2 copy previous, shifted and history
MODE_SETS = cython.declare(cython.int, 64)  # first weight set for block modes
ESCAPE_SETS = cython.declare(cython.int, 67)  # first weight set for escape codes

_NEAR = (-1, 0), (0, -1), (-1, -1), (1, -1), (-2, 0), (0, -2), (-2, -1), (2, -1)
_FAR = (2, -2), (-1, -2), (1, -2), (-3, -1), (3, -1), (0, -3), (-4, 0), (-3, 0)
_AROUND = (1, 0), (0, 1), (1, 1), (-1, 1), (0, 2), (2, 0), (0, -1), (-1, 0)

_squash = cython.declare("int[4096]")
_stretch = cython.declare("int[4096]")
_learning_rate = cython.declare("int[256]")
_count_level = cython.declare("int[256]")
_log_bucket = cython.declare("unsigned char[4096]")


@cython.cfunc
def _init_tables() -> None:
    """Fill the coder's lookup tables, once at import."""
    odds: cython.ulonglong = 1 << 32
    i: cython.int
    for i in range(2048):
        _squash[2048 + i] = (1 << 48) // ((1 << 32) + odds)
        _squash[2048 - i] = 65536 - _squash[2048 + i]
        odds = odds * 65280 >> 16
    t: cython.int = -2047
    for i in range(4096):
        while t < 2047 and _squash[2048 + t] < 16 * i + 8:
            t += 1
        _stretch[i] = t
        _log_bucket[i] = int((i + 1) ** 2).bit_length() - 1
    for i in range(256):
        _learning_rate[i] = 65536 // (2 * i + 3)
        _count_level[i] = min(7, int(i * i).bit_length() + 1 >> 1)


_init_tables()


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _mix_hash(key: cython.ulonglong) -> cython.ulonglong:
    multiplier: cython.ulonglong = 0x9E3779B97F4A7C15
    return (key ^ key >> 29) * multiplier


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _gather(
    plane: cython.p_uchar, pos: cython.Py_ssize_t, offsets: cython.p_int
) -> cython.ulonglong:
    """Pack the indices at eight `offsets` from `plane[pos]`, the first in the low byte."""
    word: cython.ulonglong = 0
    i: cython.int
    for i in range(7, -1, -1):
        word = word << 8 | plane[pos + offsets[i]]
    return word


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _match_bytes(first: cython.ulonglong, second: cython.ulonglong) -> cython.uint:
    """Return a mask with bit i set if byte i of `first` equals byte i of `second`."""
    mask: cython.uint = 0
    i: cython.int
    for i in range(8):
        mask |= ((first ^ second) >> 8 * i & 255 == 0) << i
    return mask


@cython.final
@cython.cclass
class FrameCoder:
    planes: Any  # current, previous, shifted, history and source, without margins
    stride: cython.Py_ssize_t
    near_offsets = cython.declare("int[8]")
    far_offsets = cython.declare("int[8]")
    around_offsets = cython.declare("int[8]")
    current: cython.p_uchar
    previous: cython.p_uchar  # the previous frame
    shifted: cython.p_uchar  # the previous frame after motion compensation
    history: cython.p_uchar  # each pixel's index before its last change
    source: cython.p_uchar  # the frame being encoded

    is_decoding: cython.bint
    failed: cython.bint
    stream: cython.p_uchar
    capacity: cython.Py_ssize_t
    position: cython.Py_ssize_t
    low: cython.uint
    high: cython.uint
    code: cython.uint

    color_count: cython.int
    palette = cython.declare("int[256][4]")
    rankings = cython.declare("unsigned char[256][256]")
    keys = cython.declare("unsigned long long[16]")
    counters = cython.declare("unsigned int[1048576]")  # (p - 2**15) << 16 | count
    weights = cython.declare("int[80][16][8]")
    match_models = cython.declare("unsigned int[2][262144]")  # check:22, confidence:2, index:8

    @cython.locals(planes="unsigned char[:, :, ::1]", i=cython.int)
    def __init__(self, width: int, height: int, is_decoding: bool) -> None:
        self.is_decoding = is_decoding
        padded = np.zeros((5, height + 2 * MARGIN, width + 2 * MARGIN), np.uint8)
        planes = padded
        self.planes = padded[:, MARGIN : MARGIN + height, MARGIN : MARGIN + width]
        self.current = cython.address(planes[0, MARGIN, MARGIN])
        self.previous = cython.address(planes[1, MARGIN, MARGIN])
        self.shifted = cython.address(planes[2, MARGIN, MARGIN])
        self.history = cython.address(planes[3, MARGIN, MARGIN])
        self.source = cython.address(planes[4, MARGIN, MARGIN])
        self.stride = width + 2 * MARGIN
        for i in range(8):
            self.near_offsets[i] = _NEAR[i][0] + _NEAR[i][1] * self.stride
            self.far_offsets[i] = _FAR[i][0] + _FAR[i][1] * self.stride
            self.around_offsets[i] = _AROUND[i][0] + _AROUND[i][1] * self.stride
        for i in range(80 * 16 * 8):
            self.weights[i >> 7][i >> 3 & 15][i & 7] = INITIAL_WEIGHT

    @property
    def canvas(self) -> UInt8Array:
        """The height × width indices of the last coded frame."""
        current: UInt8Array = self.planes[0]
        return current

    @cython.locals(entries="const unsigned char[:, ::1]", order="const unsigned char[:, ::1]")
    def set_palette(self, palette: UInt8Array, mapping: UInt8Array) -> None:
        """Switch to the RGBA `palette`. `mapping` gives the new index for each old index."""
        self.planes[0], self.planes[3] = mapping[self.planes[0]], mapping[self.planes[3]]
        entries, order = palette, order_by_distance(palette)
        self.color_count = len(palette)
        i: cython.int
        j: cython.int
        for i in range(256):  # the match models may still hold indices beyond the palette
            for j in range(4):
                self.palette[i][j] = entries[i, j] if i < self.color_count else 0
        for i in range(self.color_count):
            for j in range(self.color_count):
                self.rankings[i][j] = order[i, j]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _shift_byte(self) -> cython.void:
        """Renormalize the range by one byte, reading or writing that byte."""
        if not self.is_decoding:
            self.stream[self.position] = self.low >> 24
        elif self.position < self.capacity:
            self.code = self.code << 8 | self.stream[self.position]
        else:
            self.code <<= 8
            self.failed |= self.position > self.capacity + 2
        self.position += 1
        self.low, self.high = self.low << 8, self.high << 8 | 255

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _code_bit(self, count: cython.int, weight_set: cython.int, bit: cython.int) -> cython.int:
        """Code and return `bit` by mixing the counters of the first `count` keys, then update."""
        slots = cython.declare("unsigned int[16]")
        inputs = cython.declare("int[16]")
        levels = cython.declare("int[16]")
        logit: cython.longlong = 0
        i: cython.int
        for i in range(count):
            slots[i] = i << 16 | _mix_hash(self.keys[i] * 2 + (weight_set >= MODE_SETS)) >> 48
        for i in range(count):
            counter: cython.uint = self.counters[slots[i]]
            levels[i] = _count_level[counter & 255]
            inputs[i] = _stretch[counter >> 20 ^ 2048] if levels[i] else 0
            stretched: cython.longlong = inputs[i]
            logit += stretched * self.weights[weight_set][i][levels[i]]
        probability: cython.int = _squash[2048 + max(-2047, min(2047, logit >> 16))]
        range_size: cython.ulonglong = self.high - self.low
        split: cython.uint = self.low + (range_size * probability >> 16)
        bit = self.code <= split if self.is_decoding else bit
        self.low, self.high = self.low if bit else split + 1, split if bit else self.high
        while self.low >> 24 == self.high >> 24:
            self._shift_byte()

        error: cython.int = (bit << 16) - probability
        for i in range(count):
            weight: cython.int = self.weights[weight_set][i][levels[i]]
            weight += (inputs[i] * error + (1 << 15)) >> 16
            self.weights[weight_set][i][levels[i]] = max(-(1 << 20), min(1 << 20, weight))
            update_count: cython.int = self.counters[slots[i]] & 255
            estimate: cython.int = self.counters[slots[i]] >> 16 ^ 0x8000
            estimate += (65535 * bit - estimate) * _learning_rate[update_count] >> 15
            biased: cython.uint = estimate ^ 0x8000
            self.counters[slots[i]] = biased << 16 | min(255, update_count + 1)
        return bit

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _get_log_distance(self, color: cython.p_int, index: cython.int) -> cython.int:
        """Return the L1 distance from `color` to palette entry `index`, in half octaves."""
        entry: cython.p_int = self.palette[index]
        total: cython.int = abs(color[0] - entry[0]) + abs(color[1] - entry[1])
        total += abs(color[2] - entry[2]) + abs(color[3] - entry[3])
        bucket: cython.int = _log_bucket[total]
        return bucket

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _code_pixel(self, pos: cython.Py_ssize_t) -> cython.int:
        """Code and return the index at `pos` with one hit-or-miss bit per candidate `c`."""
        offsets: cython.p_int = self.near_offsets
        near: cython.ulonglong = _gather(self.current, pos, offsets)
        far: cython.ulonglong = _gather(self.current, pos, self.far_offsets)
        west: cython.int = near & 255
        north: cython.int = near >> 8 & 255
        north_west: cython.int = near >> 16 & 255
        north_east: cython.int = near >> 24 & 255
        previous: cython.int = self.previous[pos]
        shifted: cython.int = self.shifted[pos]
        history: cython.int = self.history[pos]
        previous_mask: cython.uint = _match_bytes(near, _gather(self.previous, pos, offsets))
        shifted_mask: cython.uint = _match_bytes(near, _gather(self.shifted, pos, offsets))
        history_mask: cython.uint = _match_bytes(near, _gather(self.history, pos, offsets))
        around: cython.ulonglong = _gather(self.shifted, pos, self.around_offsets)

        hashes = cython.declare("unsigned long long[2]")
        matches = cython.declare("int[2]")
        hashes[0] = _mix_hash(_mix_hash(near))
        hashes[1] = _mix_hash(_mix_hash(hashes[0] + far))
        i: cython.int
        for i in range(2):
            entry: cython.uint = self.match_models[i][hashes[i] >> 46]
            is_valid: cython.bint = entry >> 10 == hashes[i] >> 24 & 0x3FFFFF
            matches[i] = entry & 1023 if is_valid and entry & 255 < self.color_count else 0

        spatial = cython.declare("int[4]")  # the colour predicted from the neighbours
        temporal = cython.declare("int[4]")  # the colour predicted from the shifted frame
        for i in range(4):
            delta: cython.int = self.palette[west][i] + self.palette[north][i]
            spatial[i] = (3 * delta - 2 * self.palette[north_west][i]) >> 2
            delta -= self.palette[around >> 56][i] + self.palette[around >> 48 & 255][i]
            temporal[i] = self.palette[shifted][i] + (delta >> 1)
        west_error: cython.int = self._get_log_distance(spatial, west)
        north_error: cython.int = self._get_log_distance(spatial, north)
        base: cython.int = west if west_error <= north_error else north
        activity: cython.int = max(west_error, north_error) >> 1
        motion_error: cython.int = self._get_log_distance(temporal, shifted) >> 1

        candidates = cython.declare("int[8]")
        candidates[0] = shifted if shifted_mask & 3 == 3 else base
        candidates[1] = matches[1] & 255 if matches[1] else base
        candidates[2] = previous if previous_mask & 3 else base
        candidates[3] = history if history_mask & 3 else base
        candidates[4] = shifted if shifted_mask & 3 else base
        candidates[5] = matches[0] & 255 if matches[0] else base
        candidates[6], candidates[7] = base, west + north - base
        excluded = cython.declare("unsigned long long[4]")
        excluded[0] = excluded[1] = excluded[2] = excluded[3] = 0
        byte_ones: cython.ulonglong = 0x0101010101010101
        low_bit: cython.ulonglong = 1
        index: cython.int = self.source[pos]
        miss_count: cython.int = 0
        excluded_mask: cython.uint = 0
        cursor: cython.int = 0
        c: cython.ulonglong = 0
        while True:
            if cursor >= 8 + self.color_count:
                self.failed = True
                return 0
            if miss_count == MAX_MISSES:
                c = self._code_escape(base, cursor - 8, activity, index)
                break
            c = candidates[cursor] if cursor < 8 else self.rankings[base][cursor - 8]
            cursor += 1
            if excluded[c >> 6] >> (c & 63) & 1:
                continue
            near_mask: cython.uint = _match_bytes(near, c * byte_ones)
            adjacent: cython.uint = near_mask & 3  # west and north
            miss_level: cython.int = min(miss_count, 3)
            plane_mask: cython.int = (c == previous) | (c == shifted) << 1 | (c == history) << 2
            match_state: cython.int = 0
            for i in range(2):
                is_predicted: cython.int = matches[i] > 0 and matches[i] & 255 == c
                match_state = match_state << 3 | matches[i] >> 8 << 1 | is_predicted
            error: cython.int = self._get_log_distance(spatial, c)
            is_retry: cython.int = miss_count > 0
            self.keys[0] = ((error << 4 | activity) << 5 | miss_count) << 1 | (near_mask != 0)
            temporal_key: cython.int = self._get_log_distance(temporal, c) << 4 | motion_error
            self.keys[1] = (temporal_key << 2 | miss_level) << 4 | error >> 1
            self.keys[2] = (c << 8 | west) << 1 | is_retry
            self.keys[3] = (c << 8 | north) << 1 | is_retry
            self.keys[4] = (near & 0xFFFF) << 8 | c
            self.keys[5] = near << 32 | c
            self.keys[6] = near_mask << 8 | excluded_mask
            self.keys[7] = (_match_bytes(far, c * byte_ones) << 4 | near_mask & 15) << 1 | is_retry
            self.keys[8] = ((match_state << 3 | plane_mask) << 2 | miss_level) << 2 | adjacent
            self.keys[9] = ((previous_mask << 3 | plane_mask) << 2 | adjacent) << 1 | is_retry
            self.keys[10] = ((shifted_mask << 3 | plane_mask) << 2 | adjacent) << 1 | is_retry
            history_key: cython.uint = history_mask << 3 | plane_mask
            self.keys[11] = (history_key << 2 | previous_mask & 3) << 1 | is_retry
            self.keys[12] = (c << 8 | shifted) << 2 | shifted_mask & 3
            around_mask: cython.uint = _match_bytes(around, c * byte_ones)
            self.keys[13] = ((around_mask << 2 | adjacent) << 3 | plane_mask) << 1 | is_retry
            self.keys[14] = (c << 4 | activity) << 2 | miss_level
            self.keys[15] = ((c << 8 | north) << 8 | north_east) << 8 | near >> 40 & 255
            weight_set: cython.int = miss_level << 4 | (match_state & 1) << 3
            weight_set |= (adjacent != 0) << 2 | plane_mask & 3
            if self._code_bit(CONTEXT_COUNT, weight_set, c == index):
                break
            excluded[c >> 6] |= low_bit << (c & 63)
            excluded_mask |= near_mask
            miss_count += 1

        for i in range(2):
            confidence: cython.uint = min(3, (matches[i] >> 8) + 1) if matches[i] & 255 == c else 1
            entry = (hashes[i] >> 24 & 0x3FFFFF) << 10 | confidence << 8 | c
            self.match_models[i][hashes[i] >> 46] = entry
        return c

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _code_escape(
        self, base: cython.int, first_rank: cython.int, activity: cython.int, index: cython.int
    ) -> cython.int:
        """Code and return `index` as an 8-bit offset from `first_rank` in `rankings[base]`."""
        offset: cython.int = 0
        while not self.is_decoding and self.rankings[base][first_rank + offset] != index:
            offset += 1
        node: cython.int = 1
        shift: cython.int
        for shift in range(7, -1, -1):
            self.keys[0] = 1 << 24 | node << 8 | activity
            self.keys[1] = 1 << 24 | (node << 8 | base) << 8 | first_rank
            node = 2 * node + self._code_bit(2, ESCAPE_SETS + shift, offset >> shift & 1)
        self.failed |= first_rank + node - 256 >= self.color_count
        return 0 if self.failed else self.rankings[base][first_rank + node - 256]

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _code_mode(
        self, pos: cython.Py_ssize_t, width: cython.int, height: cython.int, neighbors: cython.int
    ) -> cython.int:
        """Code and return the mode of the block at `pos`, and apply it if it is a copy mode."""
        mode: cython.int
        x: cython.int
        y: cython.int
        for mode in range(MODE_CODED):
            plane: cython.p_uchar = (
                self.previous if mode == 0 else self.shifted if mode == 1 else self.history
            )
            diff: cython.int = 0
            is_distinct: cython.int = mode == 0
            is_textured: cython.int = 0
            for y in range(height):
                row: cython.Py_ssize_t = pos + y * self.stride
                for x in range(width):
                    diff |= plane[row + x] ^ self.source[row + x]
                    is_distinct |= plane[row + x] ^ self.previous[row + x]
                    is_textured |= plane[row + x] ^ plane[pos]
            if not is_distinct:
                continue
            edge_matches: cython.int = 0
            for x in range(width):
                edge_matches += self.current[pos - self.stride + x] == plane[pos - self.stride + x]
            self.keys[0] = ((neighbors << 2 | mode) << 4 | edge_matches) << 1 | (is_textured != 0)
            self.keys[1] = (neighbors << 2 | mode) << 8 | plane[pos]
            coordinates: cython.ulonglong = (pos // self.stride) << 20 | pos % self.stride
            self.keys[2] = (coordinates << 2 | mode) << 1 | (neighbors & 15 != 0)
            if self._code_bit(3, MODE_SETS + mode, diff == 0):
                for y in range(height):
                    for x in range(width):
                        self.current[pos + y * self.stride + x] = plane[pos + y * self.stride + x]
                return mode
        return MODE_CODED

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _code_block_row(
        self, pos: cython.Py_ssize_t, width: cython.int, height: cython.int, modes: cython.p_uchar
    ) -> cython.void:
        """Code a row of blocks. `modes` holds the row above, padded by one entry at each end."""
        x: cython.int
        y: cython.int
        for x in range((width + BLOCK_SIZE - 1) // BLOCK_SIZE):
            neighbors: cython.int = modes[x + 2] << 4 | modes[x + 1] << 2 | modes[x]  # NE, N, W
            block_width: cython.int = min(BLOCK_SIZE, width - BLOCK_SIZE * x)
            modes[x + 1] = self._code_mode(pos + BLOCK_SIZE * x, block_width, height, neighbors)
        for y in range(height):
            row: cython.Py_ssize_t = pos + y * self.stride
            for x in range(width):
                if modes[1 + x // BLOCK_SIZE] == MODE_CODED and not self.failed:
                    self.current[row + x] = self._code_pixel(row + x)

    @cython.locals(stream="const unsigned char[::1]", modes="unsigned char[::1]")
    def _code_rect(self, rect: Rect, shift: tuple[int, int], stream: UInt8Array) -> bytes:
        """Code `rect` in either direction. Return the bytes written, if encoding."""
        current, previous, shifted, history, _ = self.planes
        previous[:] = current
        shifted[:] = np.roll(current, (shift[1], shift[0]), (0, 1))
        left, top, width, height = rect.bounds
        modes = np.zeros(width // BLOCK_SIZE + 3, np.uint8)
        self.stream = cython.cast(cython.p_uchar, cython.address(stream[0]))
        self.capacity, self.position, self.low, self.high = len(stream), 0, 0, 0xFFFFFFFF
        for _ in range(4 * self.is_decoding):
            self._shift_byte()
        parts = []
        rect_width: cython.int = width
        for y in range(top, top + height, BLOCK_SIZE):
            pos: cython.Py_ssize_t = y * self.stride + left
            row_count: cython.int = min(BLOCK_SIZE, top + height - y)
            with cython.nogil:
                self._code_block_row(pos, rect_width, row_count, cython.address(modes[0]))
            if not self.is_decoding:
                parts.append(bytes(stream[: self.position]))
                self.position = 0
        np.copyto(history[rect], previous[rect], where=previous[rect] != current[rect])
        return b"".join(parts)

    def encode(self, rect: Rect, shift: tuple[int, int], indices: UInt8Array) -> bytes:
        """Return the stream for the `indices` of `rect`, with motion vector `shift` (dx, dy)."""
        self.planes[4][rect] = indices
        buffer = np.empty(_MAX_PIXEL_BYTES * BLOCK_SIZE * indices.shape[1], np.uint8)
        return self._code_rect(rect, shift, buffer) + bytes([(self.low >> 24) + 1])

    def decode(self, rect: Rect, shift: tuple[int, int], stream: UInt8Array) -> bool:
        """Update `rect` of `canvas`, and return True if `stream` is exactly one valid frame."""
        self._code_rect(rect, shift, stream)
        return not self.failed and self.position == self.capacity + _IMPLIED_BYTES
