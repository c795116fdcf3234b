"""Synthetic RGBA images that are sensitive to quantization artefacts."""

import numpy as np
from helpers import CAT, to_rgba
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

SENTENCE = "Sphinx of black quartz, judge my vow, and pack my box with five dozen jugs"


def quantize_with_noise(pixels, noise_sigma=0.0):
    """Add Gaussian noise of standard deviation `noise_sigma`, and round to 8-bit RGBA."""
    noise = np.random.default_rng(0).normal(0, noise_sigma, pixels.shape)
    return to_rgba(Image.fromarray(np.rint(pixels + noise).clip(0, 255).astype(np.uint8)))


def make_gradient(start_color, end_color, shape=(200, 320), noise_sigma=0.0):
    rows, columns = np.indices(shape)
    fraction = (columns / shape[1] * 0.7 + rows / shape[0] * 0.3)[..., None]
    return quantize_with_noise(
        np.add(start_color, fraction * np.subtract(end_color, start_color)), noise_sigma
    )


def make_watermark():
    mask = Image.new("L", (320, 200))
    ImageDraw.Draw(mask).text((30, 60), "DRAFT", 255, font_size=80)
    return quantize_with_noise(
        np.repeat(246 - np.asarray(mask)[..., None] / 255 * 9, 3, 2), noise_sigma=1
    )


def make_night():
    return quantize_with_noise(to_rgba(CAT)[..., :3] / 9)


def make_pastel():
    return make_gradient((250, 226, 232), (224, 236, 252), noise_sigma=0.7)


def make_banner():
    return make_gradient((20, 60, 160), (220, 90, 60))


def make_wordmark():
    """Return flat, antialiased shapes on a mostly white background."""
    image = Image.new("RGBA", (500, 160), "white")
    draw = ImageDraw.Draw(image)
    draw.text((10, 10), "Sphinx", "#303030", ImageFont.load_default(100))
    draw.ellipse((380, 30, 480, 130), "#c01010")
    return to_rgba(image)


def make_shadow():
    """Return an opaque card with a drop shadow in partial alpha."""
    card = np.pad(np.ones((100, 160)), 50)
    pixels = make_gradient((255, 255, 255), (200, 220, 250), card.shape) * card[..., None]
    pixels[..., 3] = np.maximum(255 * card, 140 * ndimage.gaussian_filter(card, 12))
    return pixels.astype(np.uint8)


def make_page(rectangles=(), background="white", text_colors=("#222", "#0969da", "#8250df")):
    """Return lines of text drawn over `rectangles`, a sequence of (box, colour)."""
    image = Image.new("RGBA", (560, 330), background)
    draw = ImageDraw.Draw(image)
    for box, color in rectangles:
        draw.rectangle(box, color)
    for line in range(15):
        draw.text(
            (24, 6 + 21 * line), SENTENCE[line:], text_colors[line % len(text_colors)], font_size=15
        )
    return np.array(image)


def make_digits():
    """Return small numbers, whose commas differ from full stops by one low-contrast pixel."""
    image = Image.new("RGB", (700, 400), "white")
    ImageDraw.Draw(image).text((20, 20), "62, 160; 3.5, 7.25", "#333", font_size=11)
    return to_rgba(image)


def make_table():
    """Return text between low-contrast grid lines."""
    pixels = make_page()
    pixels[20::21, :, :3] = pixels[:, 15::60, :3] = 247
    return pixels


def make_dialog():
    """Return a window with a wide, noise-free shadow."""
    pixels, window = make_page(background="#eee"), np.pad(np.ones((130, 300)), [(100,), (130,)])
    shade = 1 - 0.35 * ndimage.gaussian_filter(window, 22)[..., None]
    return quantize_with_noise(np.where(window[..., None], pixels[..., :3], 238 * shade))


SENSITIVE_SCENES = [
    make_watermark,
    make_night,
    make_pastel,
    make_banner,
    make_shadow,
    make_digits,
    make_table,
    make_dialog,
]
