"""Dithering to a fixed palette: mean tone, text rendering and ordered patterns."""

import numpy as np
import pytest
from helpers import CAT, LOGO, SCREENSHOT, encode_image, insert_chunks, make_photo, to_rgba
from PIL import Image, ImageDraw, ImageFont
from scipy.optimize import nnls

import kmq

MONOCHROME_PALETTE = "#191e21,#e8e8e8"
SEVEN_COLOR_PALETTE = "#000,#fff,#0f0,#00f,#f00,#ff0,#ff8000"
REC_601 = np.array([0.299, 0.587, 0.114])
parametrize_dither = pytest.mark.parametrize("dither", [None, 1, "ordered"])


def make_flat_image(color, side=64):
    return np.full((side, side, len(color)), color, np.uint8)


def render_text(font_size, color="black"):
    page = Image.new("RGB", (30 * font_size, 3 * font_size), "white")
    sentence = "Tuesday 14:00, fill the little jug with milk"
    ImageDraw.Draw(page).text(
        (font_size, font_size), sentence, color, ImageFont.load_default(font_size)
    )
    return np.asarray(page)


@parametrize_dither
def test_black_and_white_dither_preserves_luma(dither):
    for color in [*np.random.default_rng(0).integers(0, 256, (40, 3)), (0, 255, 0), (255, 0, 255)]:
        white_fraction = kmq.compress(
            make_flat_image(color), palette="#000,#fff", dither=dither
        ).indices.mean()
        assert abs(255 * white_fraction - REC_601 @ color) < 8


@pytest.mark.parametrize("dither", [1, "ordered"])
@pytest.mark.parametrize("color_count", [3, 7, 32])
def test_dither_mean_is_nearest_color_in_palette_hull(dither, color_count):
    generator = np.random.default_rng(color_count)
    palette = generator.integers(0, 256, (color_count, 3))
    axes = np.column_stack([1.5 * REC_601 / np.linalg.norm(REC_601), (np.eye(3) - REC_601).T])
    for color in generator.integers(0, 256, (12, 3)):
        # The heavily weighted last row constrains the fractions to sum to 1.
        system = np.vstack([(palette @ axes).T, np.full(color_count, 1e5)])
        fractions, _ = nnls(system, np.append(color @ axes, 1e5))
        result = kmq.compress(make_flat_image(color, 96), palette=palette, dither=dither)
        assert np.abs(palette[result.indices].mean((0, 1)) - fractions @ palette).max() < 5


@parametrize_dither
@pytest.mark.parametrize("font_size", [11, 16, 30])
def test_dithered_text_keeps_coverage_and_clean_background(dither, font_size):
    page = render_text(font_size)
    foreground = kmq.compress(page, palette=MONOCHROME_PALETTE, dither=dither).indices == 0
    assert 0.95 < foreground.sum() / (1 - page[..., 0] / 255).sum() < 1.25
    assert not foreground[page[..., 0] == 255].any()


def test_default_dither_renders_text_solid_and_neutral():
    page = render_text(24)
    indices = kmq.compress(page, palette=SEVEN_COLOR_PALETTE).indices
    assert set(np.unique(indices)) == {0, 1}
    assert ((indices == 0) != (page[..., 0] < 128)).sum() < 0.03 * (indices == 0).sum()


@pytest.mark.parametrize("quarter_turns", [0, 1])
def test_default_dither_preserves_thin_lines(quarter_turns):
    page = make_flat_image([255] * 3, 200)
    page[20], page[40:42], page[60] = 100, 160, 220
    foreground = np.rot90(
        kmq.compress(np.rot90(page, quarter_turns), palette="#000,#fff").indices == 0,
        -quarter_turns,
    )
    assert foreground[20].all()
    assert (foreground[40:42].sum(0) == 1).all()
    assert foreground[60].mean() == pytest.approx(35 / 255, abs=0.02)


def test_default_dither_adds_no_noise_near_palette_color():
    near_white = np.random.default_rng(0).integers(250, 256, (99, 99, 3), np.uint8)
    assert kmq.compress(near_white, palette="#000,#fff").indices.all()
    assert not kmq.compress(near_white, palette="#000,#fff", dither=1).indices.all()


def test_dither_has_no_seam_between_strips():
    foreground = kmq.compress(make_flat_image([235] * 3, 1100), palette="#000,#fff").indices == 0
    strip_means = foreground[16:].reshape(-1, 4 * 1100).mean(1)
    assert np.abs(strip_means - 20 / 255).max() < 0.02


@pytest.mark.parametrize("path", [CAT, LOGO, SCREENSHOT], ids=lambda path: path.stem)
@pytest.mark.parametrize(
    "palette", [MONOCHROME_PALETTE, SEVEN_COLOR_PALETTE, SEVEN_COLOR_PALETTE + ",#0000,#f008"]
)
def test_ordered_dither_depends_only_on_color_and_position(path, palette):
    def dither_ordered(pixels):
        return kmq.compress(pixels, palette=palette, dither="ordered").indices

    pixels = to_rgba(path)
    full_indices = dither_ordered(pixels)
    assert (dither_ordered(pixels[40:77, 64:101]) == full_indices[40:77, 64:101]).all()
    changed = np.random.default_rng(0).random(full_indices.shape) < 0.5
    pixels[changed] = 200
    assert (dither_ordered(pixels) == full_indices)[~changed].all()


@pytest.mark.parametrize("dither", [0.5, 1, "ordered"])
@pytest.mark.parametrize("color_count", [8, 200])
def test_generated_palette_leaves_large_flat_area_undithered(dither, color_count):
    pixels = make_photo(size=128)
    pixels[:, 64:] = 31, 119, 180
    result = kmq.compress(pixels, color_count, dither=dither)
    assert (result.palette[result.indices][:, 64:] == (31, 119, 180)).all()


@pytest.mark.parametrize("dither", [None, 0, 1, "ordered"])
def test_dither_preserves_opaque_and_transparent_alpha(dither):
    alpha = to_rgba(LOGO)[..., 3]
    after = to_rgba(kmq.compress(LOGO, palette="#000,#f0f0,#fff,#f808", dither=dither))[..., 3]
    assert (alpha == 0).any() and (alpha == 255).any()
    assert (after == alpha)[(alpha == 0) | (alpha == 255)].all()


def test_sprite_outline_stays_opaque():
    sprite = np.zeros((12, 12, 4), np.uint8)
    sprite[2:10, 2:10], sprite[3:9, 3:9] = (90, 90, 90, 255), 255
    assert (
        to_rgba(kmq.compress(sprite, palette="#0000,#000,#fff"))[..., 3] == sprite[..., 3]
    ).all()


def test_fixed_palette_is_interpreted_as_srgb():
    linear = insert_chunks(
        encode_image(make_flat_image([63] * 3)), (b"gAMA", (100_000).to_bytes(4))
    )
    result = kmq.compress(linear, palette="#3f3f3f,#888", format="png")
    assert result.indices.all()
    assert b"gAMA" not in result.to_bytes()
    assert result.notes == ("colours were converted to sRGB",)


def test_large_max_size_does_not_change_dither():
    unconstrained = kmq.compress(CAT, palette=MONOCHROME_PALETTE).to_bytes()
    assert kmq.compress(CAT, palette=MONOCHROME_PALETTE, max_size="1MB").to_bytes() == unconstrained
    assert (
        len(kmq.compress(CAT, palette=MONOCHROME_PALETTE, max_size=3000).to_bytes())
        <= 3000
        < len(unconstrained)
    )
