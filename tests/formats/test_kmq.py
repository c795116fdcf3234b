"""Version 1 of the .kmq format (still images)."""

import hashlib
import json
import struct
import zlib

import numpy as np
import pytest
import reference_decoder
from helpers import (
    ROOT,
    append_checksum,
    encode_image,
    insert_chunks,
    make_indexed_pixels,
    make_photo,
    to_rgba,
)
from parameters import parametrize_seeds

import kmq

GOLDEN = ROOT / "tests" / "golden"
EXPECTED = json.loads((GOLDEN / "expected.json").read_text())


def compute_sha256(pixels):
    return hashlib.sha256(np.asarray(pixels, np.uint8).tobytes()).hexdigest()


@pytest.mark.platform
@pytest.mark.parametrize("name", EXPECTED)
def test_golden_stills_decode_with_expected_pixels_and_metadata(name):
    image, expected = kmq.decompress(GOLDEN / name), EXPECTED[name]
    assert list(image.size) == expected["size"]
    assert compute_sha256(image.convert("RGBA")) == expected["rgba_sha256"]
    assert image.info.get("icc_profile", b"").hex() == expected.get("profile", "")
    assert [round(dpi) for dpi in image.info.get("dpi", [])] == expected.get("dpi", [])
    chunks = {name.decode(): body.hex() for name, body in image.info.get("png_chunks", {}).items()}
    assert chunks == expected.get("chunks", {})


@pytest.mark.parametrize("name", EXPECTED)
def test_reference_decoder_decodes_golden_stills(name):
    palette, rows, metadata = reference_decoder.decode((GOLDEN / name).read_bytes())
    assert compute_sha256(np.array(palette)[np.array(rows)]) == EXPECTED[name]["rgba_sha256"]
    assert metadata.get("profile", b"").hex() == EXPECTED[name].get("profile", "")


@parametrize_seeds(40, has_alpha=[False, True])
@pytest.mark.platform
def test_kmq_round_trip_is_lossless_and_matches_reference_decoder(seed, has_alpha):
    generator = np.random.default_rng(seed)
    color_count = int(generator.choice([1, 2, 3, 5, 9, 16, 17, 33, 100, 256]))
    pixels = make_indexed_pixels(seed, color_count, generator.integers(1, 60, 2), alpha=has_alpha)
    for packed in False, True:
        data = kmq.compress(pixels, color_count, packed=packed).to_bytes()
        assert (to_rgba(kmq.decompress(data)) == pixels).all()
        palette, rows, _ = reference_decoder.decode(data)
        assert (np.array(palette)[np.array(rows)] == pixels).all()


@pytest.mark.parametrize("shape", [(1, 1), (1, 100_000), (100_000, 1), (1300, 1300)])
def test_kmq_round_trips_extreme_shapes_and_multiple_strips(shape):
    pixels = np.resize(make_photo(size=100), (*shape, 3))
    result = kmq.compress(pixels)
    assert (np.asarray(kmq.decompress(result.to_bytes())) == result.indices).all()
    assert result.psnr is None or result.psnr > 25


@pytest.mark.parametrize(
    ("color_count", "bits_per_index"), [(1, 1), (2, 1), (3, 2), (16, 4), (17, 5), (256, 8)]
)
def test_packed_size_is_header_plus_palette_plus_indices(color_count, bits_per_index):
    result = kmq.compress(make_indexed_pixels(0, color_count, (33, 31)), color_count, packed=True)
    assert result.bits_per_index == bits_per_index
    assert len(result.to_bytes()) == 20 + 3 * color_count + (33 * 31 * bits_per_index + 7) // 8


def test_coder_falls_back_to_packed_on_noise():
    noise = np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)
    assert kmq.compress(noise, 256).to_bytes() == kmq.compress(noise, 256, packed=True).to_bytes()


def test_metadata_without_profile_fits_in_64_bytes():
    chromaticities = struct.pack(">8I", 31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000)
    source = insert_chunks(
        encode_image(make_photo(), dpi=(300, 300)),
        (b"gAMA", (45455).to_bytes(4)),
        (b"cHRM", chromaticities),
        (b"sRGB", b"\0"),
        (b"cICP", bytes([1, 13, 0, 1])),
    )
    result = kmq.compress(source, packed=True)
    assert len(result.to_bytes()) - result.packed_bits // 8 == 62


def test_bird_image_has_expected_bit_counts_and_file_sizes(corpus):
    bird = corpus / "course" / "bird_small.png"
    packed = kmq.compress(bird, packed=True)
    assert (packed.raw_bits, packed.packed_bits) == (393_216, 65_920)
    assert 8240 < len(packed.to_bytes()) <= 8240 + 64
    for method in "classic", "perceptual":
        assert len(kmq.compress(bird, method=method).to_bytes()) <= 3000


@pytest.mark.parametrize("packed", [False, True])
def test_decoder_rejects_every_truncation_and_bit_flip(packed):
    data = kmq.compress(make_photo(size=16), 5, packed=packed).to_bytes()
    data_as_int = int.from_bytes(data)
    flipped = [(data_as_int ^ 1 << bit).to_bytes(len(data)) for bit in range(8 * len(data))]
    for corrupt in [data[:size] for size in range(len(data))] + flipped + [data + b"\0"]:
        with pytest.raises(kmq.ReadError, match=r"damaged|not a \.kmq"):
            kmq.decompress(corrupt)


def test_newer_format_version_is_distinguished_from_corruption():
    data = kmq.compress(make_photo()).to_bytes()
    with pytest.raises(kmq.ReadError, match=r"^format version 3 is newer"):
        kmq.decompress(append_checksum(data[:4] + b"\3" + data[5:-4]))


@parametrize_seeds(8, color_count=[3, 16, 40, 200], packed=[False] * 6 + [True] * 2)
def test_mutated_still_with_valid_checksum_is_rejected_or_valid(seed, color_count, packed):
    generator = np.random.default_rng(seed)
    body = kmq.compress(
        make_indexed_pixels(seed, color_count, (30, 40)), color_count, packed=packed
    ).to_bytes()[:-4]
    error_count = 0
    for _ in range(300):
        mutant = bytearray(body)
        for offset in generator.integers(4, len(body), generator.integers(1, 4)):
            mutant[offset] = generator.integers(256)
        try:
            image = kmq.decompress(append_checksum(mutant))
        except kmq.ReadError:
            error_count += 1
        else:
            assert np.asarray(image).max() < len(image.getpalette()) // 3
    assert error_count


def make_header(flags, width, height, coding=1):
    return struct.pack(">4sBBBBII", b"\x89KMQ", 1, coding, flags, 0, width, height)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (make_header(0, 20_000, 20_000) + bytes(40), "250 megapixels"),
        (make_header(0, 2_000_000, 1) + bytes(40), "1,000,000 pixels per side"),
        (make_header(0, 0, 5) + bytes(40), "empty"),
        (make_header(0, 1, 1000) + bytes(3) + (1).to_bytes(4) + bytes(4000), "strip height"),
        (make_header(0, 15_000, 15_000, coding=0) + bytes(40), "truncated"),
        (make_header(0, 8, 1, coding=0) + bytes(3) + b"\1", "outside its palette"),
        (make_header(128, 1, 1) + bytes(40), "header"),
        (
            make_header(2, 1, 1)
            + len(profile := zlib.compress(bytes(17 << 20))).to_bytes(4)
            + profile,
            "16 MiB",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_header_exceeding_limits_is_rejected(body, message):
    with pytest.raises(kmq.ReadError, match=message):
        kmq.decompress(append_checksum(body))
