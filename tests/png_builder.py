"""Builds PNG files of every colour type and bit depth."""

import struct
import zlib
from itertools import product

import numpy as np
from helpers import make_chunk

CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
LAYOUTS = [*product([0, 3], [1, 2, 4, 8]), (0, 16), *product([2, 4, 6], [8, 16])]
TRANSPARENCY_CASES = list(product(["opaque", "binary", "partial"], [False, True]))


def make_stored_png(samples, color_type, depth, *chunks):
    """Encode (H, W, channels) `samples` as an unfiltered, uncompressed PNG with extra `chunks`."""
    rows = samples.reshape(len(samples), -1)
    if depth < 16:
        bits = np.unpackbits(rows.astype(np.uint8)[..., None], axis=2)[..., 8 - depth :]
        rows = np.packbits(bits.reshape(len(rows), -1), axis=1)
    raw = b"".join(b"\0" + row.astype(">u2" if depth == 16 else "u1").tobytes() for row in rows)
    header = struct.pack(">IIBB3x", *samples.shape[1::-1], depth, color_type)
    parts = (b"IHDR", header), *chunks, (b"IDAT", zlib.compress(raw, 0)), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(make_chunk(*part) for part in parts)


def make_random_png(seed, color_type, depth, alpha_mode, has_trns):
    """Return a PNG with random redundancy: grey RGB, few colours, or 8-bit values in 16 bits.

    `alpha_mode` applies to colour types with an alpha channel, and `has_trns` to the others.
    """
    generator = np.random.default_rng(seed)
    max_sample = (1 << depth) - 1
    colors = generator.integers(
        0, max_sample + 1, (generator.choice([2, 9, 999]), CHANNELS[color_type])
    )
    if depth == 16 and generator.random() < 0.5:
        colors = colors // 257 * 257
    if color_type in (4, 6):
        alphas = {"opaque": [max_sample], "binary": [0, max_sample], "partial": [0, 9, max_sample]}[
            alpha_mode
        ]
        colors[:, -1] = generator.choice(alphas, len(colors))
    if color_type in (2, 6) and generator.random() < 0.3:
        colors[:, 1:3] = colors[:, :1]
    samples = colors[generator.integers(0, len(colors), (20, 31))].repeat(5, 0).repeat(4, 1)
    chunks = [(b"PLTE", generator.bytes(3 << depth))] if color_type == 3 else []
    if color_type < 4 and has_trns:
        transparency = generator.bytes(2) if color_type == 3 else colors[0].astype(">u2").tobytes()
        chunks.append((b"tRNS", transparency))
    return make_stored_png(samples, color_type, depth, *chunks)
