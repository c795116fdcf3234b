"""The options --quality, --max-size, --palette, --dither and --effort."""

from itertools import product

import numpy as np
import pytest
from helpers import (
    CAT,
    CHART,
    LOGO,
    SCREENSHOT,
    make_indexed_pixels,
    make_photo,
    to_rgba,
    write_file,
)
from PIL import Image

import kmq


def test_quality_and_size_increase_with_color_count():
    results = [kmq.compress(CAT, color_count) for color_count in (8, 16, 64, 256)]
    for values in (
        [result.quality for result in results],
        [len(result.to_bytes()) for result in results],
    ):
        assert values == sorted(set(values))


@pytest.mark.parametrize("path", [CAT, SCREENSHOT, LOGO], ids=lambda path: path.stem)
@pytest.mark.parametrize("quality", [50, 70, 80])
def test_target_quality_is_reached_with_small_overshoot(path, quality):
    """Either the score or the maximum local error is close to the target quality."""
    result = kmq.compress(path, quality=quality)
    assert (
        quality <= min(result.quality, result.worst_place(99)) < quality + (100 - quality) / 5 + 1
    )


def test_quality_100_is_lossless_or_unmet():
    pixels = make_indexed_pixels(0, 200, (50, 50))
    assert (to_rgba(kmq.compress(pixels, quality=100)) == pixels).all()
    with pytest.raises(kmq.UnmetError, match="over 256 colours"):
        kmq.compress(CAT, quality=100)


@pytest.mark.parametrize("limit", [{"colors": 4}, {"max_size": 4000}, {"palette": "#000,#fff"}])
def test_quality_is_minimum_when_combined_with_another_limit(limit):
    assert kmq.compress(CAT, quality=0, **limit).to_bytes() == kmq.compress(CAT, **limit).to_bytes()
    with pytest.raises(kmq.UnmetError, match="quality 80 is out of reach"):
        kmq.compress(CAT, quality=80, **limit)


@pytest.mark.parametrize(
    ("path", "max_size", "format"),
    [
        *product([CAT], [5000, 9000, 20_000, 55_000], ["kmq", "png", "gif", "webp"]),
        *product([CHART], [18_000], ["png", "gif", "webp"]),
        (CHART, 9000, "kmq"),
    ],
    ids=lambda value: getattr(value, "stem", None),
)
def test_max_size_is_mostly_used_and_never_exceeded(path, max_size, format):
    assert (
        0.8 * max_size
        <= len(kmq.compress(path, max_size=max_size, format=format).to_bytes())
        <= max_size
    )


def test_max_size_handles_very_large_and_very_small_values():
    unconstrained = kmq.compress(CAT, max_size="1MiB")
    assert unconstrained.quality >= kmq.compress(CAT, 256).quality
    assert kmq.compress(CAT, 8, max_size="1MB").colors == 8
    assert kmq.compress(CAT, max_size="70 KB", packed=True).bits_per_index == 4
    with pytest.raises(kmq.UnmetError, match="10 bytes is out of reach"):
        kmq.compress(CAT, max_size=10)


def test_max_size_parses_units():
    for text, byte_count in ("0.01KB", "10"), ("0.01KiB", "10"), ("12", "12"), ("0.00002mib", "20"):
        with pytest.raises(kmq.UnmetError, match=f"^{byte_count} bytes"):
            kmq.compress(make_photo(), max_size=text)


COLORS = [[255, 255, 255], [0, 0, 255], [0, 0, 0], [204, 0, 0]]


@pytest.mark.parametrize(
    "palette", ["#fff,#00f,#000,#c00", " FFFFFF, 0000ff 000,#C00,", COLORS, np.array(COLORS)]
)
def test_fixed_palette_is_preserved_in_order(palette):
    result = kmq.compress(CAT, palette=palette)
    assert result.palette.tolist() == COLORS
    assert kmq.decompress(result.to_bytes()).getpalette() == np.ravel(COLORS).tolist()


@pytest.mark.parametrize("name", ["p.kmq", "p.png", "p.gif", "swatches.png"])
def test_palette_is_loaded_from_image_file(tmp_cwd, name):
    kmq.compress(CAT, palette=COLORS).save(name)
    write_file("swatches.png", np.array([COLORS], np.uint8).repeat(5, 1))
    assert kmq.compress(CHART, palette=name).palette.tolist() == COLORS


def test_fixed_palette_uses_transparent_entry_or_composites_on_white():
    transparent = to_rgba(LOGO)[..., 3] == 0
    assert transparent.any()
    assert (kmq.compress(LOGO, palette="#000,#0000,#f80").indices[transparent] == 1).all()
    flattened = kmq.compress(LOGO, palette="#000,#888,#fff")
    assert (flattened.indices[transparent] == 2).all()
    assert "composited on white" in flattened.notes[0]


def test_dithering_preserves_mean_tone():
    ramp = np.tile(np.arange(256, dtype=np.uint8), (64, 1))

    def measure_tone_error(dither):
        result = kmq.compress(ramp, palette="#000,#fff", dither=dither)
        blurred = [Image.fromarray(plane).reduce(16) for plane in (to_rgba(result)[..., 0], ramp)]
        return np.abs(np.subtract(*blurred, dtype=int)).mean()

    assert measure_tone_error(1) < 3 < measure_tone_error(0.5) < measure_tone_error(0)


def test_higher_effort_gives_smaller_png():
    pixels = to_rgba(kmq.compress(CAT, 64))
    sizes = [
        len(kmq.compress(pixels, 64, format="png", effort=effort).to_bytes())
        for effort in ("max", "normal", "fast")
    ]
    assert sizes == sorted(set(sizes))


def test_fully_transparent_image_supports_palette_quality_and_size():
    transparent = np.zeros((9, 9, 4), np.uint8)
    assert (kmq.compress(transparent, palette="#fff,#0000").indices == 1).all()
    assert kmq.compress(transparent, quality=50).psnr is None
    with pytest.raises(kmq.UnmetError):
        kmq.compress(transparent, max_size=5)
