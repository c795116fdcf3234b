"""`kmq inspect --against` reads each image in its own colour space."""

import os
import struct

import numpy as np
import pytest
import reference_metrics
from helpers import (
    INPUTS,
    encode_image,
    insert_chunks,
    make_photo,
    run_expecting_error,
    run_for_reports,
    to_rgba,
    write_file,
)
from PIL import Image

import kmq
from kmq.batch.discovery import InputFile
from kmq.batch.inspection import InspectJob

pytestmark = pytest.mark.usefixtures("tmp_cwd")

GAMMA_18 = b"gAMA", (55_556).to_bytes(4)
P3_PRIMARIES = 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000
P3_PROFILE = Image.open(INPUTS / "p3_icc.png").info["icc_profile"]
HDR = b"cICP", bytes([9, 16, 0, 1])
TAGS = {  # the ICC profile and the chunks of each colour space
    "gamma": (None, [GAMMA_18]),
    "primaries": (None, [(b"cHRM", struct.pack(">8I", *P3_PRIMARIES))]),
    "srgb_overrides_gamma": (None, [(b"sRGB", b"\0"), GAMMA_18]),
    "cicp": (None, [(b"cICP", bytes([12, 13, 0, 1]))]),
    "profile": (P3_PROFILE, []),
    "profile_overrides_gamma": (P3_PROFILE, [GAMMA_18]),
    "cicp_overrides_profile": (P3_PROFILE, [(b"cICP", bytes([1, 8, 0, 1]))]),
}


def write_tagged_png(path, tag_name, *frames):
    profile, chunks = TAGS[tag_name]
    first, *others = map(Image.fromarray, frames)
    png = encode_image(
        first, icc_profile=profile, save_all=bool(others), append_images=others, duration=100
    )
    write_file(path, insert_chunks(png, *chunks))


def compare_files(result_path, original_path):
    job = InspectJob(InputFile(result_path, result_path), os.getcwd(), against=original_path)
    return job.run(thread_count=1)


def convert_gamma_18_to_srgb(pixels):
    displayed = to_rgba(Image.fromarray(pixels))
    srgb_curve = reference_metrics.to_linear_rgb(np.arange(256) / 255)
    displayed[..., :3] = np.interp((pixels[..., :3] / 255) ** 1.8, srgb_curve, range(256)).round()
    return displayed


@pytest.mark.parametrize("frame_count", [1, 2])
@pytest.mark.parametrize("format", ["webp", "gif", "png"])
@pytest.mark.parametrize("tag_name", TAGS)
def test_inspect_matches_compress_report(tag_name, format, frame_count):
    write_tagged_png("source.png", tag_name, *map(make_photo, range(frame_count)))
    result = kmq.compress("source.png", format=format)
    result.save(f"result.{format}")
    report = compare_files(f"result.{format}", "source.png")
    assert report.quality == result.quality
    assert report.psnr == pytest.approx(result.psnr, abs=0.01)


@pytest.mark.parametrize("frame_count", [1, 2])
@pytest.mark.parametrize(("format", "expected"), [("webp", 99.9), ("png", 100)])
def test_only_unconverted_output_has_quality_100(format, expected, frame_count):
    write_tagged_png("source.png", "gamma", *(make_photo(seed, 15) for seed in range(frame_count)))
    (report,) = run_for_reports("compress", "source.png", "-o", f"out.{format}", "--quality", 100)
    assert report["quality"] == compare_files(f"out.{format}", "source.png").quality == expected


@pytest.mark.parametrize("tagged_side", [0, 1])
def test_equal_samples_in_different_color_spaces_match_reference(tagged_side):
    pixels = to_rgba(Image.fromarray(make_photo()))
    paths, images = ["original.png", "result.png"], [pixels, pixels]
    write_tagged_png(paths[tagged_side], "gamma", pixels)
    write_file(paths[1 - tagged_side], pixels)
    images[tagged_side] = convert_gamma_18_to_srgb(pixels)
    expected = reference_metrics.compute_score(*images)
    assert compare_files("result.png", "original.png").quality == pytest.approx(expected, abs=0.3)


def test_same_color_space_with_different_tags_is_lossless():
    write_tagged_png("original.png", "primaries", make_photo())
    write_tagged_png("result.png", "cicp", make_photo())
    assert compare_files("result.png", "original.png").quality == 100


def test_hdr_is_comparable_only_with_the_same_color_space():
    write_file("hdr.png", insert_chunks(encode_image(make_photo()), HDR))
    write_file("srgb.png", make_photo())
    assert compare_files("hdr.png", "hdr.png").quality == 100
    assert "HDR" in run_expecting_error("inspect", "srgb.png", "--against", "hdr.png")


def test_conversion_keeps_source_indices():
    image = Image.fromarray(make_photo()).quantize(16)
    result = kmq.compress(insert_chunks(encode_image(image), GAMMA_18), format="c")
    assert (result.indices == np.asarray(image)).all()


def test_local_quality_describes_the_converted_output():
    write_tagged_png("source.png", "gamma", make_photo())
    result = kmq.compress("source.png", 32, format="webp")
    displayed = convert_gamma_18_to_srgb(make_photo())
    expected = reference_metrics.compute_local_quality(displayed, to_rgba(result.to_bytes()))
    assert result.worst_place(99) == pytest.approx(expected, abs=0.3)
