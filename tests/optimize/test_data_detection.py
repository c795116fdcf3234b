"""In-place optimization preserves pixels that encode data."""

import numpy as np
import pytest
from helpers import (
    CHART,
    LOGO,
    SCREENSHOT,
    encode_image,
    insert_chunks,
    make_indexed_pixels,
    make_photo,
    write_file,
)
from PIL import Image

import kmq

OPTIONS = [{}, {"colors": 2}, {"quality": 1}, {"palette": "#000,#fff0", "quality": 0}]
OPTIONS += [{"strip": True}, {"max_size": "1MB", "quality": 1}, {"dither": 1, "quality": 1}]


def optimize_in_place(name, pixels, *chunks, **options):
    """Write `pixels` with `chunks`, optimize in place, and return the report and the new RGBA."""
    path = write_file(name, insert_chunks(encode_image(pixels, compress_level=0), *chunks))
    (report,) = kmq.compress_files(path, in_place=True, **options)
    return report, np.asarray(Image.open(path).convert("RGBA"))


def to_opaque_rgba(pixels):
    return np.array(Image.fromarray(pixels).convert("RGBA"))


@pytest.mark.parametrize(
    "visible_pixels",
    [make_indexed_pixels(0, 9, (64, 64)), to_opaque_rgba(make_photo())],
    ids=["art", "photo"],
)
def test_few_colors_under_zero_alpha_are_preserved(tmp_cwd, visible_pixels):
    pixels = visible_pixels.copy()
    pixels[:8], pixels[8:12] = (255, 0, 255, 0), (1, 2, 3, 0)
    report, after = optimize_in_place("a.png", pixels, quality=30)
    assert report.status == "written"
    assert (after[:12] == pixels[:12]).all()


def test_many_colors_under_zero_alpha_are_preserved_unless_stripped(tmp_cwd):
    pixels = to_opaque_rgba(make_photo())
    pixels[2:, :, 3] = 0
    report, after = optimize_in_place("a.png", pixels)
    assert (report.status, report.quality) == ("written", 100)
    assert (after == pixels).all()
    pixels[:40, :, 3] = 255
    report, after = optimize_in_place("a.png", pixels, strip=True)
    assert report.status == "written"
    assert "transparency" in report.message
    assert report.quality < 100
    assert not after[40:].any()


def test_dropped_chunk_is_reported(tmp_cwd):
    report, _ = optimize_in_place("a.png", make_indexed_pixels(0, 9, (64, 64)), (b"bKGD", bytes(6)))
    assert (report.status, report.message) == ("written", "its bKGD chunk was dropped")


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(("name", "chunks"), [("a.9.PNG", []), ("a.png", [(b"npTc", bytes(32))])])
def test_nine_patch_is_rewritten_losslessly(tmp_cwd, name, chunks, options):
    for interior in make_indexed_pixels(0, 49, (64, 64)), to_opaque_rgba(make_photo()):
        pixels = np.pad(interior, [(1, 1), (1, 1), (0, 0)])
        pixels[0, 20:40, 3] = pixels[20:40, 0, 3] = 255
        report, after = optimize_in_place(name, pixels, *chunks, **options)
        assert report.status == "written"
        assert (after == pixels).all()
        assert (b"npTc" in (tmp_cwd / name).read_bytes()) == bool(chunks)


def make_label_maps():
    """Return RGB label maps: four region layouts, each with sequential and random colours."""
    generator = np.random.default_rng(0)
    rows, columns = np.indices((200, 240))
    grid = 1 + rows // 10 * 24 + columns // 10
    seeds = generator.integers(0, 200, (2, 400))
    cells = ((rows[..., None] - seeds[0]) ** 2 + (columns[..., None] - seeds[1]) ** 2).argmin(2)
    outlined = grid * (rows % 10 > 0) * (columns % 10 > 0)
    scattered = grid * (rows % 10 < 4) * (columns % 10 < 4)
    sequential_colors = np.arange(500, dtype="<u4").view(np.uint8).reshape(-1, 4)[:, :3]
    random_colors = generator.integers(0, 256, (500, 3), np.uint8)
    return [
        colors[labels]
        for colors in (sequential_colors, random_colors)
        for labels in (grid, cells, outlined, scattered)
    ]


def test_label_map_is_skipped(tmp_cwd):
    for pixels in make_label_maps():
        for options in OPTIONS:
            report, after = optimize_in_place("a.png", pixels, **options)
            assert (report.status, "label map" in report.message) == ("skipped", True)
            assert (after[..., :3] == pixels).all()


def test_gradients_and_screenshots_are_not_detected_as_label_maps(tmp_cwd):
    rows, columns = np.indices((200, 1600))
    ramp = np.dstack([columns / 7, 255 - columns / 17, columns / 23]).astype(np.uint8)
    boxed = ramp.copy()
    boxed[80:120, 100:1500] = 255
    tiles = np.dstack([columns // 16, rows // 8, rows * 0]).astype(np.uint8)
    images = [np.asarray(Image.open(path).convert("RGBA")) for path in (CHART, LOGO, SCREENSHOT)]
    for pixels in ramp, boxed, tiles, *images, images[1].repeat(2, 0).repeat(2, 1):
        assert optimize_in_place("a.png", pixels, colors=4, quality=0)[0].status == "written"
