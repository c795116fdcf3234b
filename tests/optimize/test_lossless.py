"""Every still PNG can be shrunk without changing a sample."""

import re
from itertools import product

import imagecodecs
import numpy as np
import pytest
from helpers import (
    CAT,
    INPUTS,
    encode_image,
    insert_chunks,
    make_chunk,
    make_indexed_pixels,
    make_photo,
    parse_chunks,
    read_snapshot,
    run_for_reports,
    run_for_statuses,
    to_rgba,
    write_file,
)
from PIL import Image
from png_builder import LAYOUTS, TRANSPARENCY_CASES, make_random_png

import kmq
from kmq.formats.png.filters import STRATEGIES, filter_rows, unfilter_rows


def decode_rgba16(data):
    """Decode a PNG with libpng to 16-bit (H, W, 4), keeping the colour under alpha 0."""
    samples = np.atleast_3d(imagecodecs.png_decode(data))
    samples = samples.astype(np.uint16) * (257 if samples.itemsize == 1 else 1)
    colors = samples[..., :3] if samples.shape[2] > 2 else samples[..., :1].repeat(3, 2)
    opaque = np.full(samples.shape[:2], 65535)
    return np.dstack([colors, opaque if samples.shape[2] % 2 else samples[..., -1]])


@pytest.mark.parametrize(("color_type", "depth"), LAYOUTS)
@pytest.mark.parametrize("content", ["picture", "data"])
def test_lossless_rewrite_preserves_samples_and_is_idempotent(tmp_cwd, color_type, depth, content):
    before = {
        f"{seed}.png": make_random_png(seed, color_type, depth, alpha_mode, has_trns)
        for seed, (alpha_mode, has_trns) in enumerate(TRANSPARENCY_CASES)
    }
    for name, data in before.items():
        write_file(f"a/{name}", data)
    options = {"quality": 100, "content": content}
    assert {report.status for report in kmq.compress_files("a", "b", format="png", **options)} == {
        "written"
    }
    assert {report.status for report in kmq.compress_files("a", in_place=True, **options)} == {
        "written"
    }
    for directory, (name, original) in product("ab", before.items()):
        data = (tmp_cwd / directory / name).read_bytes()
        assert (decode_rgba16(data) == decode_rgba16(original)).all()
        new_chunks, old_chunks = parse_chunks(data), parse_chunks(original)
        if content == "data":
            assert new_chunks[b"IHDR"] == old_chunks[b"IHDR"]
        if content == "data" or color_type == 3:
            assert all(new_chunks.get(name) == old_chunks.get(name) for name in (b"PLTE", b"tRNS"))
    assert {report.status for report in kmq.compress_files("a", check=True, **options)} == {"kept"}


def test_lossless_rewrite_preserves_pngsuite_samples(corpus, tmp_cwd):
    paths = [path for path in (corpus / "pngsuite").glob("*.png") if path.name[0] != "x"]
    assert paths
    for path in paths:  # padding lets even the smallest file reach the minimum saving
        data = path.read_bytes()
        write_file(path.name, data[:-12] + make_chunk(b"iDOT", bytes(9999)) + data[-12:])
    reports = kmq.compress_files(".", in_place=True, quality=100)
    assert [report.status for report in reports] == ["written"] * len(paths)
    for path in paths:
        assert (
            decode_rgba16((tmp_cwd / path.name).read_bytes()) == decode_rgba16(path.read_bytes())
        ).all()


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("pixel_bytes", [1, 2, 3, 4, 6, 8])
def test_unfilter_inverts_every_filter_strategy(strategy, pixel_bytes):
    rows = np.vstack(
        [make_photo(size=48).reshape(48, -1), make_indexed_pixels(0, 9, (9, 36)).reshape(9, -1)]
    )
    stored = filter_rows(rows, pixel_bytes, strategy)
    assert unfilter_rows(stored, np.zeros(stored.shape[1], np.uint8), pixel_bytes)
    assert (stored[:, 1:] == rows).all()


def test_lossless_rewrite_keeps_metadata_and_a_color_type_that_suits_the_profile(tmp_cwd):
    gray = np.asarray(Image.open(CAT).convert("L"))
    profile, text = Image.open(INPUTS / "p3_icc.png").info["icc_profile"], (b"tEXt", b"A\0b")
    path = write_file(
        "a.png", insert_chunks(encode_image(np.dstack([gray] * 3), icc_profile=profile), text)
    )
    path.write_bytes(path.read_bytes() + b"trailer")
    assert run_for_statuses("compress", path, "--in-place", "--quality", 100) == {
        "a.png": "written"
    }
    image = Image.open(path)
    assert (image.mode, image.info["icc_profile"], image.info["A"]) == ("P", profile, "b")
    assert path.read_bytes().endswith(b"trailer")


@pytest.mark.parametrize("first_flags", [[], ["--quality", 100]])
def test_lossless_rewrite_does_not_prevent_a_later_lossy_one(tmp_cwd, first_flags):
    pixels = np.asarray(Image.open(CAT).quantize(200).convert("RGB"))
    write_file("a.png", pixels)
    assert run_for_reports("compress", ".", "--in-place", *first_flags)[0]["quality"] == 100
    assert Image.open("a.png").mode == "P" and (to_rgba("a.png")[..., :3] == pixels).all()
    after = read_snapshot(".")
    assert run_for_statuses("compress", ".", "--in-place", "--indexed", *first_flags) == {
        "a.png": "kept"
    }
    assert read_snapshot(".") == after
    assert 70 <= run_for_reports("compress", ".", "--in-place", "--quality", 70)[0]["quality"] < 80
    assert run_for_statuses("compress", ".", "--in-place", "--quality", 50) == {"a.png": "skipped"}


def test_in_place_never_suggests_a_quality_below_50(tmp_cwd):
    write_file("a.png", make_photo())
    write_file("b.png", np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    suggested_qualities = []
    for options in {"colors": 2}, {"colors": 64}, {"max_size": 400}, {"colors": 9, "quality": 100}:
        for report in kmq.compress_files(".", check=True, **options):
            suggested_qualities += re.findall(r"--quality (\d+)", report.message or "")
    assert suggested_qualities and min(map(int, suggested_qualities)) >= 50
