"""`--in-place` is idempotent, and `kmq restore` reverts it."""

import random

import numpy as np
import pytest
from animations import TYPING, encode_apng, make_recording
from helpers import (
    CHART,
    LOGO,
    encode_image,
    insert_chunks,
    make_exif_with_gps,
    make_indexed_pixels,
    make_photo,
    parse_chunks,
    read_files,
    to_rgba,
    write_file,
)
from PIL import Image
from png_builder import CHANNELS, LAYOUTS, make_random_png, make_stored_png

import kmq

OPTION_VALUES = {
    "quality": [100, 90, 60, "0-70", "95-100"],
    "max_size": [400, 1500, 4000, 100_000],
    "colors": [2, 16, 256],
    "palette": ["#000,#fff"],
    "resize": ["40x", "x33", "1000x"],
    "dither": [0, 0.5, "ordered"],
    "effort": ["fast", "max"],
    "content": ["picture", "picture", "data"],
    "strip": [True],
    "indexed": [True],
}


def choose_options(seed):
    """Return a random valid combination of one to four options."""
    generator = random.Random(seed)
    names = generator.sample(sorted(OPTION_VALUES), generator.randint(1, 4))
    return {name: generator.choice(OPTION_VALUES[name]) for name in names}


def make_photo_png(color_type, depth, is_widened):
    """Return a photo. With `is_widened`, 16-bit samples hold only 8-bit values."""
    pixels = np.dstack(
        [make_photo(size=48), np.linspace(0, 255, 48, dtype=np.uint8)[None].repeat(48, 0)]
    )
    samples = pixels[..., {4: [1, 3]}.get(color_type, slice(CHANNELS[color_type]))].astype(int)
    samples = samples * 257 ^ (not is_widened) if depth == 16 else samples >> 8 - depth
    ramp = np.linspace(0, 255, 3 << min(depth, 8), dtype=np.uint8).tobytes()
    return make_stored_png(samples, color_type, depth, *[(b"PLTE", ramp)] * (color_type == 3))


def assert_idempotent_and_reversible(options):
    options = options | {"no_cache": True}
    originals = read_files()
    first_reports = kmq.compress_files(".", in_place=True, **options)
    assert first_reports
    files = read_files()
    for first_report, check_report in zip(
        first_reports, kmq.compress_files(".", check=True, **options), strict=True
    ):
        expected = ["unmet"] if first_report.status == "unmet" else ["kept", "skipped"]
        assert check_report.status in expected, (options, first_report, check_report)
        assert first_report.output_bytes in (None, check_report.input_bytes)
    kmq.compress_files(".", in_place=True, **options)
    assert read_files() == files, options
    kmq.restore_files(".")
    assert read_files() == originals, options


@pytest.mark.parametrize(
    ("seed", "alpha_mode", "has_trns", "is_widened", "has_options"),
    [
        (0, "opaque", False, True, False),
        (1, "binary", True, False, True),
        (2, "partial", False, True, True),
        (3, "opaque", True, False, True),
        (4, "binary", False, True, True),
        (5, "partial", True, False, True),
    ],
)
@pytest.mark.parametrize(("color_type", "depth"), LAYOUTS)
def test_in_place_is_idempotent_for_every_color_type_and_depth(
    tmp_cwd, color_type, depth, seed, alpha_mode, has_trns, is_widened, has_options
):
    write_file("random.png", make_random_png(seed, color_type, depth, alpha_mode, has_trns))
    data = make_photo_png(color_type, depth, is_widened)
    write_file("photo.png", insert_chunks(data, (b"eXIf", make_exif_with_gps(6).tobytes()[6:])))
    options = choose_options(hash((seed, color_type, depth))) if has_options else {}
    assert_idempotent_and_reversible(options)


@pytest.mark.parametrize("options", [{}, *map(choose_options, range(1, 10))], ids=str)
def test_in_place_is_idempotent_for_gif_and_apng(tmp_cwd, options):
    write_file("recording.png", encode_apng([frame[:60, :80] for frame in make_recording(3)]))
    write_file(
        "drawing.png", encode_apng([make_indexed_pixels(index, 9, (50, 50)) for index in range(2)])
    )
    write_file(
        "still.gif", encode_image(Image.open(TYPING).crop((0, 0, 90, 60)), "GIF", comment=b"text")
    )
    assert_idempotent_and_reversible(options | {"indexed": True})


@pytest.mark.parametrize("channels", [slice(4), slice(3), slice(1, 2)], ids=["RGBA", "RGB", "grey"])
def test_widened_16_bit_samples_give_the_result_of_8_bit_samples(tmp_cwd, channels):
    samples = to_rgba(LOGO)[::2, ::2, channels].astype(int)
    color_type = {4: 6, 3: 2, 1: 0}[samples.shape[2]]
    write_file("8.png", make_stored_png(samples, color_type, 8))
    write_file("16.png", make_stored_png(samples * 257, color_type, 16))
    assert [report.status for report in kmq.compress_files(".", in_place=True)] == ["written"] * 2
    assert len(set(read_files().values())) == 1


def test_lossless_rewrite_of_a_chart_is_as_small_as_a_second_repack(tmp_cwd):
    pixels = to_rgba(Image.open(CHART).convert("RGB").quantize(200, dither=Image.Dither.NONE))
    path = write_file("chart.png", pixels)
    (report,) = kmq.compress_files(path, in_place=True)
    assert (report.quality, parse_chunks(path.read_bytes())[b"IHDR"][9]) == (100, 3)
    (best,) = kmq.compress_files(path, "best.png", quality=100, effort="max")
    assert report.output_bytes <= 1.03 * best.output_bytes
