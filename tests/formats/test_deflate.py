"""The deflate encoder, checked against zlib."""

import zlib

import numpy as np
import pytest
from parameters import parametrize_seeds

from kmq.formats.deflate.blocks import write_blocks
from kmq.formats.deflate.parse import find_optimal_tokens


def make_data_and_tokens(generator):
    """Return random bytes and the tokens (distance << 16 | length) that encode them.

    Matches have any length and distance. Literal frequencies are skewed to force long codes.
    """
    data, tokens = [], []
    for _ in range(generator.choice([1, 5, 300, 3000])):
        length = int(
            generator.choice(
                [1, 2, 3, 10, 257, 258, 259, 260, 261, 1000], p=[0.19] * 5 + [0.01] * 5
            )
        )
        distance = min(len(data), int(2 ** generator.uniform(0, 15.2)), 32768) * (
            generator.random() < 0.6
        )
        for _ in range(length if distance else min(length, 20)):
            data.append(data[-distance] if distance else min(255, generator.geometric(0.45) - 1))
        tokens.append(distance << 16 | (length if distance else min(length, 20)))
    return np.array(data, np.uint8), np.array(tokens, np.uint32)


@parametrize_seeds(30, part_count=[1, 2, 3], corrupt_tokens=[False, True])
def test_deflate_round_trips_with_any_tokens(seed, part_count, corrupt_tokens):
    generator = np.random.default_rng(seed)
    parts = [make_data_and_tokens(generator) for _ in range(part_count)]
    if corrupt_tokens:  # tokens are only hints, so invalid ones must not corrupt the stream
        data, tokens = parts[0]
        data[generator.integers(len(data), size=9)] ^= 77
        tokens[generator.integers(len(tokens), size=3)] = generator.integers(1 << 32, size=3)
    blocks = [write_blocks(data, 0, tokens, data is parts[-1][0]) for data, tokens in parts]
    inflater = zlib.decompressobj(-15)
    assert inflater.decompress(b"".join(blocks)) == b"".join(data.tobytes() for data, _ in parts)
    assert inflater.eof
    assert not inflater.unused_data


def test_huffman_codes_are_limited_to_15_bits():
    fibonacci = [1, 1]
    while len(fibonacci) < 25:
        fibonacci.append(sum(fibonacci[-2:]))
    data = np.random.default_rng(0).permutation(np.repeat(np.arange(25, dtype=np.uint8), fibonacci))
    compressed = write_blocks(data, 0, np.zeros(1, np.uint32), True)
    assert zlib.decompress(compressed, -15) == data.tobytes()
    assert len(compressed) < 0.33 * len(data)


@parametrize_seeds(
    30, split=[False, True], hint_kind=["none", "valid", "random"], thorough=[True] + [False] * 4
)
def test_optimal_parse_round_trips_and_matches_zlib_size(seed, split, hint_kind, thorough):
    generator = np.random.default_rng(seed)
    data, tokens = make_data_and_tokens(generator)
    hints = {
        "none": np.zeros(1, np.uint32),
        "valid": tokens,
        "random": generator.integers(1 << 32, size=99, dtype=np.uint32),
    }
    split_offset = len(data) // 2 if split else 0  # matches in the second part refer to the first
    compressed = b"".join(
        write_blocks(
            data[:end],
            start,
            find_optimal_tokens(data[:end], start, hints[hint_kind], high_effort=thorough),
            end == len(data),
        )
        for start, end in ((0, split_offset), (split_offset, len(data)))
        if end > start
    )
    assert zlib.decompress(compressed, -15) == data.tobytes()
    assert len(compressed) < len(zlib.compress(data, 9)) + 60


@pytest.mark.parametrize("size", [1, 2, 3, 258, 259, 260, 261, 1 << 17, (1 << 17) + 1, 400_000])
@pytest.mark.parametrize("period", [1, 2, 300])
def test_deflate_compresses_periodic_data_of_any_size(size, period):
    data = (np.arange(size) % period).astype(np.uint8)
    tokens = find_optimal_tokens(data, 0, np.zeros(1, np.uint32), high_effort=False)
    compressed = write_blocks(data, 0, tokens, True)
    assert zlib.decompress(compressed, -15) == data.tobytes()
    assert len(compressed) < 30 + 1.2 * period + size / 200
