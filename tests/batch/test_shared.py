"""--shared: one palette for all the inputs."""

import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CAT,
    CHART,
    SCREENSHOT,
    encode_image,
    insert_chunks,
    make_indexed_pixels,
    make_photo,
    run_expecting_error,
    run_for_statuses,
    run_kmq,
    to_rgba,
    write_file,
)
from PIL import Image

import kmq

LINEAR_GAMMA_CHUNK = b"gAMA", (100_000).to_bytes(4)


def write_inputs(images):
    for index, pixels in enumerate(images):
        write_file(f"in/{index:03}.png", pixels)


def compress_shared(output="out", format="png", **options):
    """Compress the directory `in` with a shared palette, and return the sorted output paths."""
    kmq.compress_files("in", output, shared=True, format=format, **options)
    return sorted(Path(output).iterdir())


def read_shared_palette(paths):
    """Assert that all `paths` have the same palette, and return it as a flat RGB list."""
    (palette,) = {tuple(Image.open(path).getpalette()) for path in paths}
    return list(palette)


@pytest.mark.parametrize("options", [{}, {"dither": "ordered"}, {"method": "classic"}])
def test_shared_palette_is_lossless_when_all_colors_fit(tmp_cwd, options):
    sprites = [make_indexed_pixels(seed, 5, (16, 16), alpha=seed == 1) for seed in range(3)]
    sprites[0][:4], sprites[2][8:] = 0, 0
    write_inputs(sprites)
    outputs = compress_shared(colors=16, **options)
    assert len(read_shared_palette(outputs)) <= 3 * 16
    assert np.array_equal([to_rgba(path) for path in outputs], sprites)


@pytest.mark.parametrize("colors", [4, 16, 256])
@pytest.mark.parametrize(
    "paths", [[CAT], [CHART, SCREENSHOT], [CAT, SCREENSHOT]], ids=["photo", "graphics", "both"]
)
def test_shared_palette_matches_the_psnr_of_a_single_atlas(tmp_cwd, paths, colors):
    tiles = [tile for path in paths for tile in np.split(to_rgba(path)[:288, :400, :3], 3)]
    write_inputs(tiles)
    outputs = [
        to_rgba(kmq.decompress(path))[..., :3]
        for path in compress_shared(format="kmq", colors=colors)
    ]
    errors = np.vstack(outputs) - np.vstack(tiles).astype(float)
    atlas_result = kmq.compress(np.vstack(tiles), colors)
    assert 10 * np.log10(255**2 / (errors**2).mean()) > atlas_result.psnr - 0.3


def test_shared_output_is_independent_of_workers_and_survives_an_invalid_file(tmp_cwd):
    write_inputs(map(make_photo, range(9)))
    write_file("in/003.png", b"\x89PNG broken")
    arguments = "compress", "in", "--shared", "--format", "png"
    statuses = run_for_statuses(*arguments, "-o", "one", "-j1", code=3)
    assert list(statuses.values()) == ["written"] * 3 + ["error"] + ["written"] * 5
    run_kmq(*arguments, "-o", "two", "-j2", code=3)
    with ProcessPoolExecutor(2) as executor:
        outputs = compress_shared(executor=executor)
    assert len(outputs) == 8
    for path in outputs:
        assert {Path(directory, path.name).read_bytes() for directory in ("one", "two")} == {
            path.read_bytes()
        }


def test_shared_run_with_only_invalid_files_returns_error_reports(tmp_cwd):
    write_file("in/a.png", b"broken")
    assert [report.status for report in kmq.compress_files("in", "out", shared=True)] == ["error"]


def test_pinned_colors_come_first_in_the_shared_palette(tmp_cwd):
    write_inputs(map(make_photo, range(3)))
    palette = read_shared_palette(compress_shared(palette="#f0f,#000", colors=8))
    assert (palette[:6], len(palette)) == ([255, 0, 255, 0, 0, 0], 24)


def test_common_color_space_is_kept_and_mixed_spaces_convert_to_srgb(tmp_cwd):
    gray = encode_image(np.full((8, 8, 3), 63, np.uint8))
    write_inputs([insert_chunks(gray, LINEAR_GAMMA_CHUNK)] * 2)
    assert read_shared_palette(compress_shared("same")) == [63] * 3
    assert Image.open("same/000.png").info["gamma"] == 1
    write_file("in/000.png", gray)
    assert read_shared_palette(compress_shared("mixed")) == [63] * 3 + [136] * 3
    assert "gamma" not in Image.open("mixed/001.png").info


def test_shared_palette_memory_does_not_grow_with_file_count(tmp_cwd):
    def measure_peak_memory(file_count):
        write_inputs(make_photo(seed % 10, 48) for seed in range(file_count))
        tracemalloc.start()
        try:
            compress_shared(f"out{file_count}")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_memory(140) * 1.3 > measure_peak_memory(420)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [([CAT, "--check"], "-o"), (["-"], "twice"), ([CAT, "--palette", "#000"], "--colors")],
)
def test_shared_rejects_incompatible_arguments(tmp_cwd, arguments, expected_message):
    assert expected_message in run_expecting_error("compress", "--shared", *arguments, code=2)
