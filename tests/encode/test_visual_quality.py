"""Perceptual properties of the output, at the default of 16 colours."""

import numpy as np
import pytest
import reference_metrics
import scenes
from helpers import CAT, CHART, LOGO, SCREENSHOT, encode_image, to_rgba
from PIL import Image, ImageDraw
from scipy import ndimage

import kmq


def compress_to_pixel_pair(source, **options):
    """Return the integer RGBA pixels of `source` before and after compression."""
    before = source if isinstance(source, np.ndarray) else to_rgba(source)
    return before.astype(int), to_rgba(kmq.compress(before, **options)).astype(int)


def mask_color(pixels, color):
    """Return the mask of pixels equal to the hex `color`, which must occur in `pixels`."""
    mask = (pixels[..., :3] == tuple(bytes.fromhex(color))).all(2)
    assert mask.any(), f"no pixel has colour {color}"
    return mask


@pytest.mark.parametrize("dither", [None, 1])
def test_large_flat_areas_keep_exact_color(dither):
    pixels = to_rgba(SCREENSHOT)
    pixels[200:500, 349:800] = to_rgba(CAT)
    before, after = compress_to_pixel_pair(pixels, dither=dither)
    for color in "ffffff", "f1f3f6", "24364b":
        assert (after == before)[mask_color(before, color)].all()


def test_similar_flat_colors_stay_distinct():
    pixels = np.pad(to_rgba(CAT), ((0, 200), (0, 0), (0, 0)), constant_values=255)
    pixels[400:, :, :3] = 252
    before, after = compress_to_pixel_pair(pixels)
    assert (after == before)[300:].all()


def test_text_keeps_contrast_and_stays_neutral():
    image = Image.new("RGBA", (500, 200), "white")
    for line in range(8):
        ImageDraw.Draw(image).text(
            (5, 22 * line), "Sphinx of black quartz, judge my vow", "black", font_size=17
        )
    image.paste(Image.open(CHART).resize((150, 200)), (350, 0))
    before, after = (pixels[:, :340, :3] for pixels in compress_to_pixel_pair(to_rgba(image)))
    assert (after[before == 255] == 255).all()
    assert after[before < 10].max() < 50
    assert np.abs(after - before)[before < 255].mean() < 16
    assert np.ptp(after, axis=2).max() <= 3


def compress_badge(pixels):
    """Draw a 12×12 red badge into `pixels`, and return its RGB after compression."""
    pixels[60:72, 400:412] = 224, 27, 36, 255
    return to_rgba(kmq.compress(pixels))[60:72, 400:412, :3].astype(int)


def test_small_badge_stays_red():
    composite = np.tile(to_rgba(SCREENSHOT)[100:], (3, 2, 1))
    composite[300:600, 300:751] = to_rgba(CAT)
    for pixels in to_rgba(SCREENSHOT), composite, to_rgba(CAT):
        assert np.abs(compress_badge(pixels) - (224, 27, 36)).max() < 40


@pytest.mark.parametrize("name", ["codec_wiki", "graph", "gui", "imac_dark", "imessage"])
def test_small_badge_stays_red_on_corpus_screenshots(corpus, name):
    assert (
        np.abs(compress_badge(to_rgba(corpus / "screens" / f"{name}.png")) - (224, 27, 36)).max()
        < 50
    )


def test_chart_series_keep_their_colors():
    before, after = compress_to_pixel_pair(CHART)
    for color in "1f77b4", "ff7f0e", "2ca02c", "d62728", "9467bd", "17becf":
        assert np.abs(after - before)[mask_color(before, color)].max() < 30


def test_yellow_region_in_kodim05_stays_yellow(corpus):
    before, after = compress_to_pixel_pair(corpus / "photos" / "kodim05.png")
    yellow = (before[..., 0] > 180) & (before[..., 1] > 140) & (before[..., 2] < 70)
    red, green, blue, _ = after[yellow].mean(0)
    assert min(red, green) - blue > 100


@pytest.mark.parametrize("options", [{}, {"dither": 1}, {"method": "classic"}, {"colors": 4}])
def test_transparent_and_opaque_pixels_keep_their_alpha(options):
    before, after = compress_to_pixel_pair(LOGO, **options)
    for alpha in 0, 255:
        assert (before[..., 3] == alpha).any()
        assert (after[before[..., 3] == alpha, 3] == alpha).all()


@pytest.mark.parametrize("background", [0, 128, 255])
def test_partial_alpha_edges_have_no_dark_fringe(background):
    pixels = np.zeros((120, 120, 4), np.uint8)
    pixels[..., :3] = 255, 230, 160
    pixels[..., 2] += np.arange(120, dtype=np.uint8) // 2
    pixels[..., 3] = (700 - 12 * np.hypot(*np.indices((120, 120)) - 60)).clip(0, 255)
    pixels[pixels[..., 3] == 0] = 0
    before, after = (
        rgba[..., :3] * rgba[..., 3:] / 255 + background * (1 - rgba[..., 3:] / 255)
        for rgba in compress_to_pixel_pair(pixels)
    )
    assert (before - after).max() < 30
    assert to_rgba(kmq.compress(pixels))[to_rgba(kmq.compress(pixels))[..., 3] > 0, 0].min() > 245


def test_rgb_under_alpha_0_does_not_affect_output():
    noisy = to_rgba(LOGO)
    transparent = noisy[..., 3] == 0
    noisy[transparent, :3] = np.random.default_rng(0).integers(0, 256, (transparent.sum(), 3))
    assert kmq.compress(noisy).to_bytes() == kmq.compress(LOGO).to_bytes()


@pytest.mark.parametrize("options", [{}, {"dither": 1}, {"method": "classic"}, {"colors": 100}])
def test_gray_image_gets_neutral_palette(options):
    assert np.ptp(kmq.compress(Image.open(CAT).convert("L"), **options).palette, axis=1).max() == 0


def test_gray_region_stays_neutral_beside_color():
    pixels = np.hstack([to_rgba(CAT), to_rgba(Image.open(CAT).convert("L"))])
    assert np.ptp(compress_to_pixel_pair(pixels)[1][:, 460:, :3], axis=2).mean() < 2


def test_opaque_rgba_and_rgb_give_identical_output():
    assert kmq.compress(to_rgba(CAT)).to_bytes() == kmq.compress(to_rgba(CAT)[..., :3]).to_bytes()


def compute_mean_chroma(pixels):
    """Return the mean (R − G, B − G) of `pixels`."""
    red, green, blue = pixels[..., :3].reshape(-1, 3).mean(0)
    return np.array([red - green, blue - green])


@pytest.mark.parametrize("format", ["kmq", "png"])
def test_dots_and_highlights_keep_their_hues(format):
    rectangles = [((6, 10, 12, 16), "#2da44e"), ((6, 31, 12, 37), "#cf222e")]
    rectangles += [((200, 88, 290, 108), "#e6ffec"), ((200, 109, 290, 129), "#ffebe9")]
    before, after = compress_to_pixel_pair(scenes.make_page(rectangles), format=format)
    for _, color in rectangles:
        mask = mask_color(before, color[1:])
        assert (
            np.abs(compute_mean_chroma(after[mask]) - compute_mean_chroma(before[mask])).max()
            < 0.3 * np.abs(compute_mean_chroma(before[mask])).max()
        )


def test_scanned_signature_stays_blue_beside_red_stamp():
    image = Image.fromarray(
        scenes.quantize_with_noise(
            scenes.make_page(background="#ece7d6", text_colors=["#333"])[..., :3], noise_sigma=3
        )
    )
    ImageDraw.Draw(image).line([(420, 315), (450, 290), (470, 320), (520, 295)], "#3c3c96", 2)
    ImageDraw.Draw(image).ellipse((300, 270, 360, 330), outline="#c03038", width=3)
    before, after = compress_to_pixel_pair(
        to_rgba(encode_image(image.convert("RGB"), "JPEG", quality=85))
    )
    signature_mask = before[..., 2] - before[..., 1] > 50
    assert (
        compute_mean_chroma(after[signature_mask])[1]
        > 0.7 * compute_mean_chroma(before[signature_mask])[1]
    )


def test_perceptual_method_preserves_rare_hue_better_than_classic():
    before, after = compress_to_pixel_pair(CAT)
    eyes = (before[..., 0] - before[..., 1] < 22) & (before[..., 1] - before[..., 2] > 45)
    assert eyes.sum() > 100
    classic = compress_to_pixel_pair(CAT, method="classic")[1]
    chroma_errors = [
        np.linalg.norm(compute_mean_chroma(pixels[eyes]) - compute_mean_chroma(before[eyes]))
        for pixels in (after, classic)
    ]
    assert chroma_errors[0] < 0.55 * chroma_errors[1]


def test_small_dot_in_large_photo_keeps_its_hue():
    pixels = np.tile(to_rgba(CAT), (4, 3, 1))
    pixels[400:404, 101:105] = 0, 60, 224, 255
    assert (
        np.abs(np.subtract(*compress_to_pixel_pair(pixels, colors=256))[400:404, 101:105]).max()
        < 30
    )


@pytest.mark.parametrize("effort", ["fast", "normal", "max"])
@pytest.mark.parametrize("format", ["kmq", "png"])
def test_smooth_photo_has_no_stripe_artifacts(effort, format):
    source = scenes.quantize_with_noise(
        ndimage.zoom(to_rgba(CAT)[60:200, 100:300, :3] * 1.0, (2, 2, 1)), noise_sigma=1
    )
    assert (
        reference_metrics.measure_stripes(
            source, to_rgba(kmq.compress(source, effort=effort, format=format))
        )
        <= 2
    )
