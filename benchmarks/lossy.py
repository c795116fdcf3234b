"""Compares the size of lossy WebP and AVIF with kmq's PNG at equal score."""

import io
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from common import compute_geometric_mean, print_table
from corpus import QUALITIES
from curves import find_pareto_frontier, measure_kmq_point, measure_point
from PIL import Image

from kmq.formats.reader import read_still

FORMATS = ("WEBP", "AVIF")
ENCODER_QUALITIES = (20, 40, 60, 75, 90, 97)


def measure_lossy_points(path, format):
    source, image, points = read_still(path), Image.open(path).convert("RGB"), []
    for quality in ENCODER_QUALITIES:
        file = io.BytesIO()
        image.save(file, format, quality=quality)
        points.append(measure_point(source, file.getvalue()))
    return points


def measure_size_ratios(path, quality):
    """Return each lossy format's size divided by that of kmq's PNG at `quality`, at equal score."""
    kmq_point = measure_kmq_point(path, format="png", quality=(0, quality))
    curves = [find_pareto_frontier(measure_lossy_points(path, format), 1) for format in FORMATS]
    return [
        np.exp(np.interp(kmq_point.score, curve[:, 1], np.log(curve[:, 0]))) / kmq_point.size
        for curve in curves
    ]


def run(image_sets, _temp_directory, _round_count):
    def iter_rows(pool):
        for name, (*_, quality) in QUALITIES.items():
            if paths := image_sets[name]:
                ratios = np.array([*pool.map(measure_size_ratios, paths, [quality] * len(paths))])
                yield (
                    name,
                    quality,
                    *(f"{compute_geometric_mean(column):.2f}" for column in ratios.T),
                )

    with ProcessPoolExecutor() as pool:
        print_table(
            "Bytes as a share of kmq's PNG", ["Images", "Quality", "WebP", "AVIF"], iter_rows(pool)
        )
