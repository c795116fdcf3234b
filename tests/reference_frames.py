"""A reference .kmq animation decoder that follows docs/format.md and shares no code with kmq."""

from bisect import bisect_left
from collections import defaultdict
from fractions import Fraction

from reference_decoder import read_header, unpack_indices

NEAR_OFFSETS = [(-1, 0), (0, -1), (-1, -1), (1, -1), (-2, 0), (0, -2), (-2, -1), (2, -1)]
FAR_OFFSETS = [(2, -2), (-1, -2), (1, -2), (-3, -1), (3, -1), (0, -3), (-4, 0), (-3, 0)]
TEMPORAL_OFFSETS = [(1, 0), (0, 1), (1, 1), (-1, 1), (0, 2), (2, 0), (0, -1), (-1, 0)]

SQUASH = {}
odds = 2**32
for logit in range(2048):
    SQUASH[logit] = 2**48 // (2**32 + odds)
    SQUASH[-logit] = 65536 - SQUASH[logit]
    odds = odds * 65280 >> 16
SQUASH_ASCENDING = [SQUASH[logit] for logit in range(-2047, 2047)]
STRETCH = [bisect_left(SQUASH_ASCENDING, 16 * i + 8) - 2047 for i in range(4096)]


def decode(data):
    """Return the play count, and (duration in seconds, rows of RGBA tuples) for each frame."""
    file, coding, width, height, palette, _ = read_header(data, version=2)

    def read_varint():
        byte = file.read(1)[0]
        return byte if byte < 128 else byte - 128 + 128 * read_varint()

    frame_count, play_count = read_varint(), read_varint()
    decoder, seconds, frames = FrameDecoder(width, height), 0, []
    for _ in range(frame_count):
        flags = file.read(1)[0]
        if flags & 1:
            seconds = Fraction(read_varint(), read_varint())
        if flags & 2:
            new_palette = palette[: read_varint()] + [
                tuple(file.read(4)) for _ in range(read_varint())
            ]
            nearest = [
                min(
                    range(len(new_palette)),
                    key=lambda i, old=old: sum(map(abs, subtract(old, new_palette[i]))),
                )
                for old in palette
            ]
            for plane in decoder.current, decoder.older:
                plane.update({position: nearest[index] for position, index in plane.items()})
            palette = new_palette
        shift = (read_varint(), read_varint()) if flags & 4 else (0, 0)
        left, top, columns, rows = read_varint(), read_varint(), read_varint(), read_varint()
        stream = file.read(read_varint())
        positions = [(x, y) for y in range(top, top + rows) for x in range(left, left + columns)]
        if coding == 0:
            decoder.current.update(
                zip(positions, unpack_indices(stream, len(palette), len(positions)), strict=True)
            )
        else:
            decoder.decode(stream, palette, shift, left, top, columns, rows)
        pixels = [[palette[decoder.current[x, y]] for x in range(width)] for y in range(height)]
        frames.append((seconds, pixels))
    assert not file.read()
    return play_count, frames


def subtract(first, second):
    return [a - b for a, b in zip(first, second, strict=True)]


def mix_hash(key):
    key %= 2**64
    return (key ^ key >> 29) * 0x9E3779B97F4A7C15 % 2**64


def pack_indices(indices):
    return int.from_bytes(bytes(indices), "little")


def make_match_mask(first, second):
    """Return a bit mask of the positions at which `first` and `second` are equal."""
    return sum((a == b) << i for i, (a, b) in enumerate(zip(first, second, strict=True)))


def pack_fields(first, *rest):
    """Concatenate bit fields; `rest` alternates between a value and its width in bits."""
    for value, bits in zip(rest[::2], rest[1::2], strict=True):
        first = first << bits | value
    return first


class FrameDecoder:
    """The arithmetic decoder, context mixer and index planes, which persist across frames."""

    def __init__(self, width, height):
        self.size = width, height
        self.current = {(x, y): 0 for x in range(width) for y in range(height)}
        self.older = dict(self.current)
        self.counters = defaultdict(lambda: (32768, 0))
        self.weights = defaultdict(lambda: 9000)
        self.match_tables = [{}, {}]

    def decode_bit(self, group, *keys):
        """Decode one bit by mixing the counters of `keys` with weight set `group`; update both."""
        slots = [(i, mix_hash(2 * key + (group >= 64)) >> 48) for i, key in enumerate(keys)]
        counters = [self.counters[slot] for slot in slots]
        inputs = [
            STRETCH[counter_probability >> 4] if update_count else 0
            for counter_probability, update_count in counters
        ]
        weight_keys = [
            (group, i, min(7, (update_count * update_count).bit_length() + 1 >> 1))
            for i, (_, update_count) in enumerate(counters)
        ]
        total = sum(
            stretched * self.weights[weight_key]
            for stretched, weight_key in zip(inputs, weight_keys, strict=True)
        )
        probability = SQUASH[max(-2047, min(2047, total >> 16))]
        middle = self.low + ((self.high - self.low) * probability >> 16)
        bit = self.code <= middle
        self.low, self.high = (self.low, middle) if bit else (middle + 1, self.high)
        while self.low >> 24 == self.high >> 24:
            self.low, self.high = self.low << 8 & 0xFFFFFFFF, (self.high << 8 | 255) & 0xFFFFFFFF
            self.code = (self.code << 8 | next(self.stream)) & 0xFFFFFFFF
        for slot, (counter_probability, update_count), stretched, weight_key in zip(
            slots, counters, inputs, weight_keys, strict=True
        ):
            weight = self.weights[weight_key] + (
                stretched * (65536 * bit - probability) + 32768 >> 16
            )
            self.weights[weight_key] = max(-(2**20), min(2**20, weight))
            counter_probability += (65535 * bit - counter_probability) * (
                65536 // (2 * update_count + 3)
            ) >> 15
            self.counters[slot] = counter_probability, min(255, update_count + 1)
        return bit

    def decode(self, stream, palette, shift, left, top, columns, rows):
        self.palette, self.stream = palette, iter(stream + bytes(3))
        self.low, self.high = 0, 2**32 - 1
        self.code = int.from_bytes(bytes(next(self.stream) for _ in range(4)))
        self.previous = dict(self.current)
        self.shifted = {
            ((x + shift[0]) % self.size[0], (y + shift[1]) % self.size[1]): index
            for (x, y), index in self.current.items()
        }
        modes = defaultdict(int)
        for y in range(top, top + rows, 8):
            block_rows = range(y, min(y + 8, top + rows))
            for x in range(left, left + columns, 8):
                neighbor_modes = pack_fields(
                    modes[x + 8, y - 8], modes[x, y - 8], 2, modes[x - 8, y], 2
                )
                modes[x, y] = self.decode_block_mode(
                    range(x, min(x + 8, left + columns)), block_rows, neighbor_modes
                )
            for row in block_rows:
                for x in range(left, left + columns):
                    if modes[x - (x - left) % 8, y] == 3:
                        self.current[x, row] = self.decode_pixel(x, row)
        assert next(self.stream, None) is None
        self.older.update(
            {
                position: old
                for position, old in self.previous.items()
                if old != self.current[position]
            }
        )

    def decode_block_mode(self, columns, rows, neighbor_modes):
        """Decode a block's mode: 0-2 copy the previous, shifted or older plane; 3 codes pixels."""
        positions, x, y = [(x, y) for y in rows for x in columns], columns[0], rows[0]
        for mode, plane in enumerate([self.previous, self.shifted, self.older]):
            if mode and all(plane[position] == self.previous[position] for position in positions):
                continue
            match_count = sum(
                self.current.get((column, y - 1), 0) == plane.get((column, y - 1), 0)
                for column in columns
            )
            is_varied = any(plane[position] != plane[x, y] for position in positions)
            if self.decode_bit(
                64 + mode,
                pack_fields(neighbor_modes, mode, 2, match_count, 4, is_varied, 1),
                pack_fields(neighbor_modes, mode, 2, plane[x, y], 8),
                pack_fields(y, x, 20, mode, 2, neighbor_modes & 15 != 0, 1),
            ):
                self.current.update({position: plane[position] for position in positions})
                return mode
        return 3

    def quantize_distance(self, color, index):
        """Return the log-quantized L1 distance between `color` and palette entry `index`."""
        return ((sum(map(abs, subtract(color, self.palette[index]))) + 1) ** 2).bit_length() - 1

    def decode_pixel(self, x, y):
        """Decode an index as one binary decision per candidate, with an escape after 24 misses."""

        def gather(plane, offsets):
            return [plane.get((x + dx, y + dy), 0) for dx, dy in offsets]

        near, far, temporal = (
            gather(self.current, NEAR_OFFSETS),
            gather(self.current, FAR_OFFSETS),
            gather(self.shifted, TEMPORAL_OFFSETS),
        )
        w, n, nw, ne, _, nn, *_ = near  # neighbours by compass direction
        planes = self.previous, self.shifted, self.older
        previous_index, shifted_index, older_index = (plane[x, y] for plane in planes)
        previous_mask, shifted_mask, older_mask = (
            make_match_mask(near, gather(plane, NEAR_OFFSETS)) for plane in planes
        )
        short_hash = mix_hash(mix_hash(pack_indices(near)))
        keys = short_hash, mix_hash(mix_hash(short_hash + pack_indices(far)))
        matches = []
        for match_table, key in zip(self.match_tables, keys, strict=True):
            checksum, confidence, index = match_table.get(key >> 46, (0, 0, 0))
            is_valid = checksum == key >> 24 & 0x3FFFFF and index < len(self.palette)
            matches.append((confidence, index) if is_valid else (0, 0))

        colors = [self.palette[i] for i in (w, n, nw, shifted_index, temporal[7], temporal[6])]
        channels = list(zip(*colors, strict=True))
        # Per channel: c* is the current frame and m* the shifted one; cm is the shifted pixel.
        spatial_prediction = [3 * (cw + cn) - 2 * cnw >> 2 for cw, cn, cnw, *_ in channels]
        temporal_prediction = [cm + (cw + cn - mw - mn >> 1) for cw, cn, _, cm, mw, mn in channels]
        w_distance, n_distance = (self.quantize_distance(spatial_prediction, i) for i in (w, n))
        anchor = w if w_distance <= n_distance else n
        spatial_error = max(w_distance, n_distance) >> 1
        temporal_error = self.quantize_distance(temporal_prediction, shifted_index) >> 1
        by_distance = sorted(
            range(len(self.palette)),
            key=lambda i: sum(d * d for d in subtract(self.palette[i], self.palette[anchor])),
        )
        first_candidates = [
            shifted_index if shifted_mask & 3 == 3 else anchor,
            matches[1][1] if matches[1][0] else anchor,
            previous_index if previous_mask & 3 else anchor,
            older_index if older_mask & 3 else anchor,
            shifted_index if shifted_mask & 3 else anchor,
            matches[0][1] if matches[0][0] else anchor,
            anchor,
            w + n - anchor,
        ]
        rejected, rejected_mask = set(), 0
        for rank, candidate in enumerate(first_candidates + by_distance):
            if len(rejected) == 24:
                node = 1
                for bit_index in reversed(range(8)):
                    first, second = (
                        pack_fields(node, spatial_error, 8),
                        pack_fields(node, anchor, 8, rank - 8, 8),
                    )
                    node = 2 * node + self.decode_bit(67 + bit_index, first | 2**24, second | 2**24)
                candidate = by_distance[rank - 8 + node - 256]
                break
            if candidate in rejected:
                continue
            rejected_count, near_mask = len(rejected), make_match_mask(near, [candidate] * 8)
            distance = self.quantize_distance(spatial_prediction, candidate)
            temporal_distance = self.quantize_distance(temporal_prediction, candidate)
            capped_count, is_retry = min(rejected_count, 3), rejected_count > 0
            adjacent_mask = near_mask & 3
            source_mask = make_match_mask(
                [previous_index, shifted_index, older_index], [candidate] * 3
            )
            short_state, long_state = (
                2 * confidence + (confidence > 0 and index == candidate)
                for confidence, index in matches
            )
            if self.decode_bit(
                pack_fields(
                    capped_count, long_state & 1, 1, adjacent_mask != 0, 1, source_mask & 3, 2
                ),
                pack_fields(distance, spatial_error, 4, rejected_count, 5, near_mask != 0, 1),
                pack_fields(
                    temporal_distance, temporal_error, 4, capped_count, 2, distance >> 1, 4
                ),
                pack_fields(candidate, w, 8, is_retry, 1),
                pack_fields(candidate, n, 8, is_retry, 1),
                pack_fields(n, w, 8, candidate, 8),
                pack_fields(ne, nw, 8, n, 8, w, 8, candidate, 32),
                pack_fields(near_mask, rejected_mask, 8),
                pack_fields(make_match_mask(far, [candidate] * 8), near_mask & 15, 4, is_retry, 1),
                pack_fields(
                    short_state, long_state, 3, source_mask, 3, capped_count, 2, adjacent_mask, 2
                ),
                pack_fields(previous_mask, source_mask, 3, adjacent_mask, 2, is_retry, 1),
                pack_fields(shifted_mask, source_mask, 3, adjacent_mask, 2, is_retry, 1),
                pack_fields(older_mask, source_mask, 3, previous_mask & 3, 2, is_retry, 1),
                pack_fields(candidate, shifted_index, 8, shifted_mask & 3, 2),
                pack_fields(
                    make_match_mask(temporal, [candidate] * 8),
                    adjacent_mask,
                    2,
                    source_mask,
                    3,
                    is_retry,
                    1,
                ),
                pack_fields(candidate, spatial_error, 4, capped_count, 2),
                pack_fields(candidate, n, 8, ne, 8, nn, 8),
            ):
                break
            rejected.add(candidate)
            rejected_mask |= near_mask
        else:
            raise AssertionError("out of candidates")
        for match_table, key, (confidence, index) in zip(
            self.match_tables, keys, matches, strict=True
        ):
            match_table[key >> 46] = (
                key >> 24 & 0x3FFFFF,
                min(3, confidence + 1) if index == candidate else 1,
                candidate,
            )
        return candidate
