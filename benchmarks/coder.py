"""Compares the .kmq index coder with lossless JPEG XL and WebP."""

import io

import imagecodecs
import numpy as np
from common import compute_geometric_mean, print_table, run_pngquant
from PIL import Image

import kmq


def measure_row(name, paths, color_count):
    """Quantize `paths` with pngquant; return a row of .kmq's size ratios to the better peer."""
    size_ratios = []
    for path in paths:
        image = Image.open(io.BytesIO(run_pngquant(path, color_count, "--nofs")))
        pixels = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
        data = kmq.compress(pixels, color_count).to_bytes()
        restored = np.asarray(kmq.decompress(data).convert("RGBA"))
        assert (restored == np.asarray(image.convert("RGBA")))[restored[..., 3] > 0].all(), path
        jpeg_xl = imagecodecs.jpegxl_encode(pixels, lossless=True, effort=7)
        webp = imagecodecs.webp_encode(pixels, lossless=True)
        size_ratios.append(len(data) / min(len(jpeg_xl), len(webp)))
    return (
        name,
        color_count,
        f"{compute_geometric_mean(size_ratios):.3f}",
        f"{max(size_ratios):.3f}",
    )


def run(image_sets, _temp_directory, _round_count):
    print_table(
        "The same pixels, as a share of the better of lossless JPEG XL and WebP",
        ["Images", "Colours", "Geometric mean", "Worst"],
        (
            measure_row(name, image_sets[name], color_count)
            for name in ("photos", "screens")
            if image_sets[name]
            for color_count in (16, 256)
        ),
    )
