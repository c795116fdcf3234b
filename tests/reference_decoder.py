"""A reference .kmq still decoder that follows docs/format.md and shares no code with kmq."""

import io
import zlib
from collections import defaultdict

NEAR_OFFSETS = [(-2, -1), (-1, -1), (0, -1), (1, -1), (2, -1), (0, -2), (-2, 0), (-1, 0)]
FAR_OFFSETS = [(-2, -2), (-1, -2), (0, -3), (1, -2), (2, -2), (-3, -1), (3, -1), (-3, 0)]
METADATA = {4: ("gAMA", 4), 8: ("cHRM", 24), 16: ("sRGB", 1), 32: ("cICP", 4), 64: ("pHYs", 9)}

PROBABILITY = {}
odds = 2**32
for logit in range(2048):
    PROBABILITY[logit] = min(65535, 2**48 // (2**32 + odds))
    PROBABILITY[-logit] = 65536 - PROBABILITY[logit]
    odds = odds * 65152 >> 16


def read_header(data, version):
    """Verify the checksum and parse the header; the returned file is positioned after it."""
    assert zlib.crc32(data[:-4]) == int.from_bytes(data[-4:])
    file = io.BytesIO(data[:-4])

    def read_uint(size):
        return int.from_bytes(file.read(size))

    assert file.read(5) == b"\x89KMQ" + bytes([version])
    coding, flags, color_count, width, height = (
        read_uint(1),
        read_uint(1),
        read_uint(1) + 1,
        read_uint(4),
        read_uint(4),
    )
    metadata = {"profile": zlib.decompress(file.read(read_uint(4)))} if flags & 2 else {}
    metadata |= {name: file.read(size) for flag, (name, size) in METADATA.items() if flags & flag}
    palette = [(*file.read(3), read_uint(1) if flags & 1 else 255) for _ in range(color_count)]
    return file, coding, width, height, palette, metadata


def unpack_indices(data, color_count, count):
    """Return `count` bit-packed indices for a palette of `color_count` entries."""
    bits_per_index = max(1, (color_count - 1).bit_length())
    bits = "".join(f"{byte:08b}" for byte in data)
    return [
        int(bits[position * bits_per_index : (position + 1) * bits_per_index], 2)
        for position in range(count)
    ]


def decode(data):
    """Return the palette as RGBA tuples, the rows of indices, and the metadata by name."""
    file, coding, width, height, palette, metadata = read_header(data, version=1)
    if coding == 0:
        indices = unpack_indices(file.read(), len(palette), width * height)
        return palette, [indices[y * width : (y + 1) * width] for y in range(height)], metadata
    strip_rows = int.from_bytes(file.read(4))
    lengths = {top: int.from_bytes(file.read(4)) for top in range(0, height, strip_rows)}
    rows = []
    for top, length in lengths.items():
        rows += StripDecoder(file.read(length), palette).decode(
            width, min(strip_rows, height - top)
        )
    assert not file.read()
    return palette, rows, metadata


def hash_context(key):
    """Return a 14-bit multiplicative hash of `key`."""
    return (key * 0x9E3779B1 % 2**32) >> 18


def mix_hash(value):
    value %= 2**64
    return (value ^ value >> 32) * 0x2545F4914F6CDD1D % 2**64


def quantize_log(value):
    """Quantize `value` to half-octave buckets."""
    biased = min(value, 4095) + 2
    shift = biased.bit_length() - 2
    return 2 * shift + (biased >> shift & 1)


def compute_squared_distance(a, b):
    return sum((p - q) ** 2 for p, q in zip(a, b, strict=True))


def pack_indices(indices):
    return int.from_bytes(bytes(indices), "little")


def make_match_mask(indices, candidate):
    """Return a bit mask of the positions in `indices` that equal `candidate`."""
    return sum(1 << i for i, index in enumerate(indices) if index == candidate)


class StripDecoder:
    """The arithmetic decoder and context model of one strip."""

    def __init__(self, stream, palette):
        self.stream = iter(stream[4:])
        self.low, self.high, self.code = 0, 2**32 - 1, int.from_bytes(stream[:4])
        self.palette = palette
        self.weights = defaultdict(int)
        self.match_table = {}
        self.pixels = {}
        self.successors = [
            [
                [j, 0]
                for _, j in sorted(
                    (compute_squared_distance(a, b), j) for j, b in enumerate(palette)
                )
            ]
            for a in palette
        ]

    def decode_bit(self, *contexts):
        """Decode one bit from the summed weights of `contexts`, and update those weights."""
        probability = PROBABILITY[
            max(-2047, min(2047, sum(self.weights[context] for context in contexts) >> 18))
        ]
        middle = self.low + ((self.high - self.low) * probability >> 16)
        bit = self.code <= middle
        self.low, self.high = (self.low, middle) if bit else (middle + 1, self.high)
        while self.low >> 24 == self.high >> 24:
            self.low = (self.low << 8) % 2**32
            self.high = (self.high << 8 | 255) % 2**32
            self.code = (self.code << 8 | next(self.stream)) % 2**32
        error = 65536 * bit - probability
        for context in contexts:
            weight = self.weights[context]
            update_count = weight & 127
            weight += ((error * (100 + 20000 // (update_count + 8)) + 1024) >> 11) * 128
            weight += abs(error) > 30000 and update_count < 127
            self.weights[context] = (weight + 2**31) % 2**32 - 2**31
        return bit

    def decode(self, width, height):
        for y in range(height):
            if y % 8 == 0:
                use_matches = self.decode_bit("switch")
            for x in range(width):
                if (x, y) not in self.pixels:
                    self.pixels[x, y] = self.decode_pixel(x, y, width, use_matches)
        assert next(self.stream, None) is None
        return [[self.pixels[x, y] for x in range(width)] for y in range(height)]

    def decode_pixel(self, x, y, width, use_matches):
        def gather(offsets):
            return [self.pixels.get((x + dx, y + dy), 0) for dx, dy in offsets]

        left = gather((dx, 0) for dx in range(-8, 0))
        up1, up2, up3 = (gather((dx, -k) for dx in range(-4, 4)) for k in (1, 2, 3))
        is_flat = len({*left, *up1, *up2, *up3}) == 1
        may_run = is_flat and x % 16 == 0 and x + 16 <= width
        if (
            may_run
            and {*gather((dx, -1) for dx in range(16))} == {left[-1]}
            and self.decode_bit(("run", left[-1]))
        ):
            self.pixels |= {(x + dx, y): left[-1] for dx in range(16)}
            return left[-1]
        if is_flat and self.decode_bit(("flat", left[-1])):
            return left[-1]
        near, far = gather(NEAR_OFFSETS), gather(FAR_OFFSETS)
        long_hash = mix_hash(
            mix_hash(mix_hash(mix_hash(pack_indices(up3)) + pack_indices(up2)) + pack_indices(up1))
            + pack_indices(left)
        )
        short_hash = mix_hash(pack_indices(near))
        keys = (
            {("short", short_hash >> 48): short_hash, ("long", long_hash >> 47): long_hash}
            if use_matches
            else {}
        )
        matches = [self.lookup_match(slot, key) for slot, key in keys.items()]
        index = self.decode_index(near, far, (x >> 5) << 8 | (y >> 5 & 255), matches, is_flat)
        for (slot, key), match in zip(keys.items(), matches, strict=True):
            confidence = (
                2 if not match else 1 if match[1] != index else max(3, min(7, match[0] + 1))
            )
            self.match_table[slot] = key >> 24 & 0xFFFFF, confidence, index
        return index

    def lookup_match(self, slot, key):
        """Return the (confidence, index) in match table `slot`, or None if `key` does not match."""
        checksum, *match = self.match_table.get(slot, [None])
        return match if checksum == key >> 24 & 0xFFFFF else None

    def decode_index(self, near, far, block, matches, is_flat):
        """Decode an index as one binary decision per candidate, with an escape after 12 misses."""
        _, north_west, north, _, _, north_north, west_west, west = near
        predicted = [
            (
                13 * (value[west] + value[north])
                - 6 * value[north_west]
                - 2 * (value[west_west] + value[north_north])
                + 8
            )
            >> 4
            for value in ({i: self.palette[i][channel] for i in near} for channel in range(4))
        ]
        west_distance, north_distance = (
            compute_squared_distance(predicted, self.palette[west]),
            compute_squared_distance(predicted, self.palette[north]),
        )
        anchor, alternative = (west, north) if west_distance <= north_distance else (north, west)
        spread = quantize_log((west_distance + north_distance) >> 3) >> 1
        rejected, rejected_mask, previous = {west} if is_flat else set(), 255 * is_flat, anchor
        first = [matches[1][1]] if matches and matches[1] else []
        candidates = [(candidate, 0) for candidate in [*first, anchor, alternative]]
        candidates += [
            (candidate, position + 1)
            for position, (candidate, _) in enumerate(self.successors[anchor])
        ]
        for candidate, rank in candidates:
            if candidate in rejected:
                continue
            rejected_count, near_mask = len(rejected), make_match_mask(near, candidate)
            adjacent_mask, is_retry = near_mask & 0b10001110, rejected_count > 0
            distance_bucket = quantize_log(
                compute_squared_distance(predicted, self.palette[candidate]) >> 2
            )
            contexts = [
                distance_bucket << 7 | spread << 3 | min(rejected_count, 7),
                hash_context(
                    candidate << 16 | previous << 8 | min(rejected_count, 3) << 1 | (near_mask != 0)
                ),
                hash_context(candidate << 16 | west << 8 | north),
                hash_context(near_mask << 8 | rejected_mask),
                make_match_mask(far, candidate) << 6 | adjacent_mask >> 2 | is_retry << 2,
                hash_context(block << 8 | adjacent_mask | is_retry),
            ]
            if matches:
                short_state, long_state = (
                    match[0] << 2 | (match[1] in rejected) << 1 | (match[1] == candidate)
                    if match
                    else 0
                    for match in matches
                )
                contexts.append(short_state << 6 | long_state << 1 | is_retry)
            if self.decode_bit(*enumerate(contexts)):
                return self.update_successor(anchor, rank - 1) if rank else candidate
            rejected.add(candidate)
            rejected_mask, previous = rejected_mask | near_mask, candidate
            if len(rejected) == 12:
                return self.update_successor(anchor, self.decode_escape(anchor, spread) - 16 + rank)
        raise AssertionError("out of candidates")

    def decode_escape(self, anchor, spread):
        """Decode an escaped rank in the successor list as an Elias gamma code."""

        def decode_escape_bit(k):
            return self.decode_bit(
                (7, hash_context(spread << 9 | k)), (8, hash_context(anchor << 9 | k))
            )

        length = 4
        while length < 8 and decode_escape_bit(length):
            length += 1
        number = 1
        for _ in range(length):
            number = 2 * number + decode_escape_bit((1 << length) + number)
        return number

    def update_successor(self, anchor, rank):
        """Count a use of successor `rank` of `anchor`, re-sort the list, and return its index."""
        successors = self.successors[anchor]
        promoted = successors[rank]
        promoted[1] += 1
        successors.sort(key=lambda successor: -successor[1])
        return promoted[0]
