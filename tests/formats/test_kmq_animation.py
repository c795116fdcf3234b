"""Version 2 of the .kmq format (animations)."""

import hashlib
import json

import numpy as np
import pytest
import reference_frames
from animations import decode_frames, encode_apng, make_pan_frames, make_recording, sample_frames
from helpers import ROOT, append_checksum, make_indexed_pixels
from parameters import parametrize_seeds

import kmq

GOLDEN = ROOT / "tests" / "golden"
EXPECTED = json.loads((GOLDEN / "animations.json").read_text())


def compute_sha256(frames):
    return hashlib.sha256(np.array(frames, np.uint8).tobytes()).hexdigest()


@pytest.mark.platform
@pytest.mark.parametrize("name", EXPECTED)
def test_golden_animations_decode_with_expected_frames_and_timing(name):
    image, expected = kmq.decompress(GOLDEN / name), EXPECTED[name]
    frames = decode_frames(image)
    assert compute_sha256([pixels for pixels, _ in frames]) == expected["rgba_sha256"]
    assert [round(duration_ms, 3) for _, duration_ms in frames] == expected["milliseconds"]
    assert image.info["loop"] == expected["plays"]


@pytest.mark.parametrize("name", EXPECTED)
def test_reference_decoder_decodes_golden_animations(name):
    play_count, frames = reference_frames.decode((GOLDEN / name).read_bytes())
    assert (
        compute_sha256([rows for seconds, rows in frames if seconds])
        == EXPECTED[name]["rgba_sha256"]
    )
    assert play_count == EXPECTED[name]["plays"]


@parametrize_seeds(10, has_alpha=[False, True], packed=[False] * 9 + [True])
@pytest.mark.platform
def test_animation_round_trip_matches_reference_decoder(seed, has_alpha, packed):
    generator = np.random.default_rng(seed)
    color_count, shape = int(generator.choice([2, 9, 60, 256])), generator.integers(1, 30, 2)
    first, second = (
        make_indexed_pixels(seed + seed_offset, color_count, shape, alpha=has_alpha)
        for seed_offset in (0, 50)
    )
    frames = [first, np.roll(first, 2, 0), first, second]
    data = kmq.compress(encode_apng(frames), color_count, packed=packed).to_bytes()
    decoded = [(rows, 1000 * seconds) for seconds, rows in reference_frames.decode(data)[1]]
    assert (sample_frames(decoded) == frames).all()


def test_stills_use_version_1_and_animations_version_2():
    assert kmq.compress(make_pan_frames(1)[0]).to_bytes()[4] == 1
    assert kmq.compress(encode_apng(make_pan_frames(2, 16))).to_bytes()[4] == 2


def test_coder_compresses_scrolling_and_recurring_frames():
    page = np.random.default_rng(0).integers(0, 16, (200, 96), np.uint8) * 17
    single_frame_size = len(kmq.compress(page[:96]).to_bytes())
    scrolled = kmq.compress(encode_apng([page[4 * step :][:96] for step in range(8)]))
    blinking = kmq.compress(encode_apng([page[:96], page[100:196]] * 4))
    assert len(scrolled.to_bytes()) < 1.6 * single_frame_size
    assert len(blinking.to_bytes()) < 2.3 * single_frame_size


def test_animation_decoder_rejects_every_truncation_and_bit_flip():
    data = kmq.compress(encode_apng(make_recording(3)[:, :16, :24]), 4).to_bytes()
    flipped = [
        data[:offset] + bytes([data[offset] ^ 1 << offset % 8]) + data[offset + 1 :]
        for offset in range(len(data))
    ]
    for corrupt in [data[:offset] for offset in range(len(data))] + flipped + [data + b"\0"]:
        with pytest.raises(kmq.ReadError):
            kmq.decompress(corrupt)


@pytest.mark.parametrize("name", ["v2-palettes.kmq", "v2-packed.kmq"])
def test_mutated_animation_with_valid_checksum_decodes_or_raises_read_error(name):
    body = (GOLDEN / name).read_bytes()[:-4]
    generator = np.random.default_rng(0)
    error_count = 0
    for offset, value in generator.integers([16, 0], [len(body), 256], (150, 2)):
        try:
            kmq.compress(append_checksum(body[:offset] + bytes([value]) + body[offset + 1 :]), 256)
        except kmq.ReadError:
            error_count += 1
    assert error_count
