# ruff: noqa: C901
"""Context-modelling binary arithmetic coder for one strip of indices (see docs/format.md).

Encoding and decoding share one traversal of the pixels, so their models cannot diverge:
every binary decision passes through `_code_bit`, which either writes or reads it.
"""

from __future__ import annotations

import cython
import numpy as np

from kmq.arrays import UInt8Array

if not cython.compiled:
    raise ImportError("kmq must be compiled before use: install it with pip")

MARGIN = cython.declare(cython.int, 4)  # zero columns beside each buffered row
RUN_LENGTH = cython.declare(cython.int, 16)  # flat pixels covered by one run bit
MAX_MISSES = cython.declare(cython.int, 12)  # missed candidates before the escape code

_squash = cython.declare("int[4096]")
_learning_rate = cython.declare("int[128]")
_log_bucket = cython.declare("unsigned char[4096]")


@cython.cfunc
def _init_tables() -> None:
    """Fill the logistic, learning-rate and log-bucket tables with integer arithmetic."""
    odds: cython.ulonglong = 1 << 32
    i: cython.int
    for i in range(2048):
        _squash[2048 + i] = min(65535, (1 << 48) // ((1 << 32) + odds))
        _squash[2048 - i] = 65536 - _squash[2048 + i]
        odds = odds * 65152 >> 16
    for i in range(128):
        _learning_rate[i] = 100 + 20000 // (i + 8)
    exponent: cython.int = 0
    for i in range(4096):
        exponent += (i + 2) >> exponent == 4
        _log_bucket[i] = 2 * exponent + ((i + 2) >> exponent & 1)


_init_tables()


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _repeat_byte(index: cython.ulonglong) -> cython.ulonglong:
    """Return `index` in each of eight bytes."""
    ones: cython.ulonglong = 0x0101010101010101
    return index * ones


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _match_bytes(indices: cython.ulonglong, index: cython.int) -> cython.uint:
    """Return a mask with bit i set if byte i of `indices` equals `index`."""
    low_bits: cython.ulonglong = _repeat_byte(0x7F)
    diff: cython.ulonglong = indices ^ _repeat_byte(index)
    gather: cython.ulonglong = 0x0002040810204081
    return ~(((diff & low_bits) + low_bits) | diff | low_bits) * gather >> 56


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _is_run(row: cython.p_const_uchar, start: cython.Py_ssize_t, index: cython.int) -> cython.int:
    diff: cython.int = 0
    i: cython.Py_ssize_t
    for i in range(RUN_LENGTH):
        diff |= row[start + i] ^ index
    return diff == 0


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _hash_slot(table: cython.uint, key: cython.uint) -> cython.uint:
    """Return the slot in `weights` of the context `key`, hashed into table number `table`."""
    multiplier: cython.uint = 0x9E3779B1
    return table << 14 | key * multiplier >> 18


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _mix_hash(value: cython.ulonglong) -> cython.ulonglong:
    multiplier: cython.ulonglong = 0x2545F4914F6CDD1D
    return (value ^ value >> 32) * multiplier


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _predict(entry: cython.uint, key: cython.ulonglong) -> cython.int:
    """Return confidence << 8 | index from a match model `entry`, or 0 if its check fails."""
    return (entry & 0xFFF) * (entry >> 12 == key >> 24 & 0xFFFFF)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _make_entry(prediction: cython.int, key: cython.ulonglong, index: cython.int) -> cython.uint:
    """Return the match model entry for `key` after `prediction` was followed by `index`."""
    confidence: cython.int = prediction >> 8
    if confidence == 0:
        confidence = 2
    elif prediction & 255 == index:
        confidence = min(7, max(3, confidence + 1))
    else:
        confidence = 1
    return (key >> 24 & 0xFFFFF) << 12 | confidence << 8 | index


@cython.final
@cython.cclass
class _StripCoder:
    is_decoding: cython.bint
    failed: cython.bint  # the stream is corrupt, or the output buffer is full
    stream: cython.p_uchar
    capacity: cython.Py_ssize_t
    position: cython.Py_ssize_t
    low: cython.uint
    high: cython.uint
    code: cython.uint

    color_count: cython.int
    pixel_id: cython.uint
    match_enabled: cython.bint
    lookup_count: cython.longlong
    match_gain: cython.longlong  # long match hits that differ from both west and north
    weights = cython.declare("unsigned int[147456]")  # nine tables of 2**14
    flag_weights = cython.declare("unsigned int[513]")  # flat[256], run[256], match_enable
    short_model = cython.declare("unsigned int[65536]")
    long_model = cython.declare("unsigned int[131072]")
    palette = cython.declare("long long[256][4]")
    rankings = cython.declare("unsigned char[256][256]")  # candidate order, per base entry
    rank_counts = cython.declare("unsigned int[256][256]")
    excluded_id = cython.declare("unsigned int[256]")  # pixel_id of each entry's last miss

    @cython.locals(palette="const unsigned char[:, ::1]", order="const unsigned char[:, ::1]")
    def __init__(self, palette: UInt8Array, order: UInt8Array, is_decoding: bool) -> None:
        self.is_decoding = is_decoding
        self.high = 0xFFFFFFFF
        self.color_count = palette.shape[0]
        i: cython.int
        j: cython.int
        for i in range(self.color_count):
            for j in range(4):
                self.palette[i][j] = palette[i, j]
            for j in range(self.color_count):
                self.rankings[i][j] = order[i, j]

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _shift_byte(self) -> cython.void:
        """Renormalize the range by one byte, reading or writing that byte."""
        if self.position >= self.capacity:
            self.failed = True
        elif self.is_decoding:
            self.code = self.code << 8 | self.stream[self.position]
        else:
            self.stream[self.position] = self.low >> 24
        self.position += 1
        self.low <<= 8
        self.high = self.high << 8 | 255

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _code_bit(
        self, weights: cython.p_uint, slots: cython.p_uint, count: cython.int, bit: cython.int
    ) -> cython.int:
        """Code and return `bit`, using the sum of `count` log-odds weights, then update them."""
        logit: cython.longlong = 0
        i: cython.int
        for i in range(count):
            logit += cython.cast(cython.int, weights[slots[i]])
        probability: cython.int = _squash[2048 + max(-2047, min(2047, logit >> 18))]
        range_size: cython.ulonglong = self.high - self.low
        split: cython.uint = self.low + (range_size * probability >> 16)
        if self.is_decoding:
            bit = self.code <= split
        self.high = split if bit else self.high
        self.low = self.low if bit else split + 1
        while (self.low ^ self.high) >> 24 == 0:
            self._shift_byte()

        error: cython.int = (bit << 16) - probability
        # A weight's low 7 bits count its large errors, each of which lowers its learning rate.
        is_large_error: cython.int = error > 30000 or error < -30000
        for i in range(count):
            weight: cython.uint = weights[slots[i]]
            weight += ((error * _learning_rate[weight & 127] + 1024) >> 11) * 128
            if is_large_error:
                weight += weight & 127 != 127
            weights[slots[i]] = weight
        return bit

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _measure_distance(self, color: cython.p_longlong, index: cython.int) -> cython.int:
        """Return the squared RGBA distance from `color` to palette entry `index`."""
        total: cython.longlong = 0
        c: cython.int
        for c in range(4):
            diff: cython.longlong = color[c] - self.palette[index][c]
            total += diff * diff
        return total

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _get_match_state(self, prediction: cython.int, candidate: cython.int) -> cython.int:
        """Return a context: the confidence, and whether the prediction is excluded or matches."""
        predicted: cython.int = prediction & 255
        excluded: cython.int = self.excluded_id[predicted] == self.pixel_id
        return (prediction >> 8 << 2 | excluded << 1 | (predicted == candidate)) * (prediction != 0)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _code_escape(
        self, base: cython.int, activity: cython.int, first_rank: cython.int, index: cython.int
    ) -> cython.int:
        """Code and return the rank of `index` in `rankings[base]` as an Exp-Golomb offset."""
        rank: cython.int = first_rank
        while not self.is_decoding and self.rankings[base][rank] != index:
            rank += 1
        value: cython.int = rank - first_rank + 16
        slots = cython.declare("unsigned int[2]")
        length: cython.int = 4
        while length < 8:
            slots[0] = _hash_slot(7, activity << 9 | length)
            slots[1] = _hash_slot(8, base << 9 | length)
            if not self._code_bit(self.weights, slots, 2, value >> (length + 1) != 0):
                break
            length += 1
        prefix: cython.int = 1
        shift: cython.int
        for shift in range(length - 1, -1, -1):
            slots[0] = _hash_slot(7, activity << 9 | ((1 << length) + prefix))
            slots[1] = _hash_slot(8, base << 9 | ((1 << length) + prefix))
            prefix = 2 * prefix + self._code_bit(self.weights, slots, 2, value >> shift & 1)
        rank = prefix - 16 + first_rank
        if rank >= self.color_count:
            self.failed = True
            return 0
        return rank

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _update_rank(self, base: cython.int, rank: cython.int) -> cython.int:
        """Count and return the entry at `rank`, keeping frequent entries first to reduce misses."""
        order: cython.p_uchar = self.rankings[base]
        counts: cython.p_uint = self.rank_counts[base]
        index: cython.int = order[rank]
        count: cython.uint = counts[rank] + 1
        while rank > 0 and counts[rank - 1] < count:
            order[rank] = order[rank - 1]
            counts[rank] = counts[rank - 1]
            rank -= 1
        order[rank] = index
        counts[rank] = count
        return index

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _code_index(
        self,
        near: cython.ulonglong,
        far: cython.ulonglong,
        short_match: cython.int,
        long_match: cython.int,
        block: cython.uint,
        miss_count: cython.int,
        index: cython.int,
    ) -> cython.int:
        """Code and return `index` with one hit-or-miss bit per candidate, most probable first."""
        north_west: cython.int = near >> 8 & 255
        north: cython.int = near >> 16 & 255
        north_north: cython.int = near >> 40 & 255
        west_west: cython.int = near >> 48 & 255
        west: cython.int = near >> 56
        predicted = cython.declare("long long[4]")
        c: cython.int
        for c in range(4):
            predicted[c] = (
                13 * (self.palette[west][c] + self.palette[north][c])
                - 6 * self.palette[north_west][c]
                - 2 * (self.palette[west_west][c] + self.palette[north_north][c])
                + 8
            ) >> 4
        west_error: cython.int = self._measure_distance(predicted, west)
        north_error: cython.int = self._measure_distance(predicted, north)
        base: cython.int = west if west_error <= north_error else north
        activity: cython.int = _log_bucket[min(4095, (west_error + north_error) >> 3)] >> 1

        candidate: cython.int = long_match & 255 if long_match else base
        previous: cython.int = base
        excluded_mask: cython.uint = 255 * miss_count
        rank: cython.int = -1
        is_hit: cython.int
        slots = cython.declare("unsigned int[7]")
        while True:
            if self.excluded_id[candidate] != self.pixel_id:
                near_mask: cython.uint = _match_bytes(near, candidate)
                adjacent: cython.uint = near_mask & 0b10001110
                is_retry: cython.uint = miss_count > 0
                distance: cython.int = self._measure_distance(predicted, candidate)
                bucket: cython.int = _log_bucket[min(4095, distance >> 2)]
                slots[0] = bucket << 7 | activity << 3 | min(miss_count, 7)
                slots[1] = _hash_slot(
                    1, candidate << 16 | previous << 8 | min(miss_count, 3) << 1 | (near_mask != 0)
                )
                slots[2] = _hash_slot(2, candidate << 16 | west << 8 | north)
                slots[3] = _hash_slot(3, near_mask << 8 | excluded_mask)
                far_mask: cython.uint = _match_bytes(far, candidate)
                slots[4] = 4 << 14 | far_mask << 6 | adjacent >> 2 | is_retry << 2
                slots[5] = _hash_slot(5, block << 8 | adjacent | is_retry)
                if self.match_enabled:
                    slots[6] = 6 << 14 | self._get_match_state(short_match, candidate) << 6
                    slots[6] |= self._get_match_state(long_match, candidate) << 1 | is_retry
                    is_hit = self._code_bit(self.weights, slots, 7, candidate == index)
                else:
                    is_hit = self._code_bit(self.weights, slots, 6, candidate == index)
                if is_hit:
                    return candidate if rank < 0 else self._update_rank(base, rank)
                self.excluded_id[candidate] = self.pixel_id
                excluded_mask |= near_mask
                previous = candidate
                miss_count += 1
                if miss_count == MAX_MISSES:
                    rank = self._code_escape(base, activity, rank + 1, index)
                    return self._update_rank(base, rank)
            if self.excluded_id[base] != self.pixel_id:
                candidate = base
            elif self.excluded_id[west + north - base] != self.pixel_id:
                candidate = west + north - base
            else:
                rank += 1
                if rank == self.color_count:
                    self.failed = True
                    return 0
                candidate = self.rankings[base][rank]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _code_flag(self, slot: cython.uint, bit: cython.int) -> cython.int:
        """Code and return `bit` with the single weight `flag_weights[slot]`."""
        return self._code_bit(self.flag_weights, cython.address(slot), 1, bit)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _code_row(
        self, rows: cython.p_uchar, width: cython.int, y: cython.int, source: cython.p_const_uchar
    ) -> cython.p_uchar:
        """Code row `y`, and return its address in `rows`, a ring buffer of four rows."""
        if y & 7 == 0:  # the match models take 25% of the time, so enable them only if they help
            is_useful: cython.bint = self.match_gain * 256 > self.lookup_count - 16384
            self.match_enabled = self._code_flag(512, is_useful or y & 127 == 0)
        stride: cython.Py_ssize_t = width + MARGIN
        row: cython.p_uchar = cython.address(rows[(y & 3) * stride])
        row1: cython.p_uchar = cython.address(rows[((y + 3) & 3) * stride])
        row2: cython.p_uchar = cython.address(rows[((y + 2) & 3) * stride])
        row3: cython.p_uchar = cython.address(rows[((y + 1) & 3) * stride])
        # Sliding windows, leftmost in the low byte: columns x-8..x-1 here, x-4..x+3 above.
        left: cython.ulonglong = 0
        up1: cython.ulonglong = 0
        up2: cython.ulonglong = 0
        up3: cython.ulonglong = 0
        column: cython.int
        run_end: cython.int = 0  # earlier columns are already coded
        x: cython.int
        for x in range(-3, width):
            up1 = up1 >> 8 | cython.cast(cython.ulonglong, row1[x + 3]) << 56
            up2 = up2 >> 8 | cython.cast(cython.ulonglong, row2[x + 3]) << 56
            up3 = up3 >> 8 | cython.cast(cython.ulonglong, row3[x + 3]) << 56
            if x < run_end:
                continue
            index: cython.int = source[x]
            west: cython.uint = left >> 56
            diff: cython.ulonglong = (left ^ up1) | (left ^ up2) | (left ^ up3)
            is_flat: cython.int = diff | (left ^ _repeat_byte(west)) == 0
            is_aligned: cython.int = x & (RUN_LENGTH - 1) == 0 and x + RUN_LENGTH <= width
            may_run: cython.int = is_flat and is_aligned and _is_run(row1, x, west)
            if may_run and self._code_flag(256 + west, _is_run(source, x, west)):
                run_end = x + RUN_LENGTH
                for column in range(x, run_end):
                    row[column] = west
                continue
            if is_flat and self._code_flag(west, index == west):
                row[x] = west
                continue

            near: cython.ulonglong = up1 << 8 >> 24 | (up2 >> 32 & 255) << 40 | left >> 48 << 48
            far: cython.ulonglong = (
                (up2 >> 16 & 0xFFFF)
                | (up2 >> 40 & 0xFFFF) << 24
                | (up3 >> 32 & 255) << 16
                | (up1 >> 8 & 255) << 40
                | up1 >> 56 << 48
                | left >> 40 << 56
            )
            block: cython.uint = (x >> 5) << 8 | (y >> 5 & 255)
            self.pixel_id += 1
            if is_flat:
                self.excluded_id[west] = self.pixel_id

            short_hash: cython.ulonglong = 0
            long_hash: cython.ulonglong = 0
            short_match: cython.int = 0
            long_match: cython.int = 0
            if self.match_enabled:
                short_hash = _mix_hash(near)
                long_hash = _mix_hash(_mix_hash(_mix_hash(_mix_hash(up3) + up2) + up1) + left)
                short_match = _predict(self.short_model[short_hash >> 48], short_hash)
                long_match = _predict(self.long_model[long_hash >> 47], long_hash)

            index = self._code_index(near, far, short_match, long_match, block, is_flat, index)

            if self.match_enabled:
                self.short_model[short_hash >> 48] = _make_entry(short_match, short_hash, index)
                self.long_model[long_hash >> 47] = _make_entry(long_match, long_hash, index)
                self.lookup_count += 1
                if long_match and long_match & 255 == index:
                    self.match_gain += index != west and index != row1[x]
            row[x] = index
            left = left >> 8 | cython.cast(cython.ulonglong, index) << 56
        return row

    @cython.locals(
        indices="const unsigned char[:, ::1]",
        stream="const unsigned char[::1]",
        rows="unsigned char[::1]",
    )
    def code_strip(self, indices: UInt8Array, stream: UInt8Array) -> int | None:
        """Decode `stream` into `indices`, or encode the reverse. Return the byte count or None."""
        width: cython.int = indices.shape[1]
        rows = np.zeros(4 * (width + MARGIN), np.uint8)
        self.stream = cython.cast(cython.p_uchar, cython.address(stream[0]))
        self.capacity = stream.shape[0]
        x: cython.int
        y: cython.int
        with cython.nogil:
            for x in range(4 * self.is_decoding):  # noqa: B007
                self._shift_byte()
            for y in range(indices.shape[0]):
                pixels: cython.p_uchar = cython.cast(cython.p_uchar, cython.address(indices[y, 0]))
                row: cython.p_uchar = self._code_row(cython.address(rows[0]), width, y, pixels)
                if self.failed:
                    break
                for x in range(width * self.is_decoding):
                    pixels[x] = row[x]
            for x in range(4 * (not self.is_decoding)):  # noqa: B007
                self._shift_byte()
        return None if self.failed else self.position


def order_by_distance(palette: UInt8Array) -> UInt8Array:
    """Return n × n indices: row i sorts the RGBA `palette` by distance from entry i, then index."""
    channels = palette.T.astype(np.int32)
    distances = sum((channel[:, None] - channel) ** 2 for channel in channels)
    return np.sort(distances * 256 + np.arange(len(palette), dtype=np.int32)).astype(np.uint8)


def encode_strip(indices: UInt8Array, palette: UInt8Array, order: UInt8Array) -> bytes | None:
    """Return the coded `indices`, or None if they need more than about 1.25 bytes per pixel."""
    stream = np.empty(indices.size + indices.size // 4 + 16, np.uint8)
    size = _StripCoder(palette, order, is_decoding=False).code_strip(indices, stream)
    return None if size is None else stream[:size].tobytes()


def decode_strip(
    stream: UInt8Array, palette: UInt8Array, order: UInt8Array, indices: UInt8Array
) -> bool:
    """Fill `indices`, and return True if `stream` is exactly one valid strip."""
    return _StripCoder(palette, order, is_decoding=True).code_strip(indices, stream) == len(stream)
