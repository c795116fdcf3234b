"""Draws the figures of docs/displays.md."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import kmq

ROOT = Path(__file__).resolve().parent.parent
PANEL_PALETTE = "191e21 e8e8e8 125f20 2157ba b21318 efde44 d06a28"
BALL_COLORS = (230, 60, 50), (240, 190, 40), (60, 170, 80), (50, 110, 220), (160, 160, 170)
SPRITE_SIDE, SPRITE_ZOOM = 32, 3


def crop_sample(name, box):
    return Image.open(ROOT / "sample_images" / f"{name}.png").convert("RGB").crop(box)


def quantize(image, **options):
    return kmq.compress(image, **options).to_image().convert("RGB")


def draw_ball(color):
    """Return the RGBA pixels of a shaded ball sprite."""
    y, x = np.mgrid[-1 : 1 : SPRITE_SIDE * 1j, -1 : 1 : SPRITE_SIDE * 1j]
    shading = 1.15 - 0.55 * np.hypot(x + 0.4, y + 0.4)
    pixels = np.dstack([shading[..., None] * color, 255 * (np.hypot(x, y) < 0.95)])
    return pixels.clip(0, 255).astype(np.uint8)


def make_sprite_rows():
    """Return two RGBA arrays: a row of the original sprites, and one with a shared palette."""
    with tempfile.TemporaryDirectory() as directory:
        for index, color in enumerate(BALL_COLORS):
            Image.fromarray(draw_ball(color)).save(f"{directory}/{index}.png")
        reports = kmq.compress_files(directory, f"{directory}/out", shared=True, format="png")
        paths = [report.input for report in reports], [report.output for report in reports]
        return [np.hstack([Image.open(path).convert("RGBA") for path in row]) for row in paths]


def save_figure(name, pixels, **options):
    path = ROOT / "docs" / "figures" / f"display_{name}.png"
    kmq.compress(pixels, 256, format="png", effort="max", **options).save(path)


def main():
    cat, chart = crop_sample("cat", (60, 40, 380, 280)), crop_sample("chart", (0, 0, 320, 240))
    save_figure(
        "color", np.hstack([quantize(image, palette=PANEL_PALETTE) for image in (cat, chart)])
    )
    screen = crop_sample("screenshot", (0, 0, 300, 200))
    dithered = [
        quantize(screen, palette="#000,#fff", dither=dither) for dither in (None, "ordered")
    ]
    save_figure("mono", np.hstack([screen, *dithered]), method="classic")
    sprites = np.vstack(make_sprite_rows()).repeat(SPRITE_ZOOM, 0).repeat(SPRITE_ZOOM, 1)
    save_figure("sprites", sprites, method="classic")


if __name__ == "__main__":
    main()
