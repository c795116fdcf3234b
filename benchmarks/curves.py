"""Rate-distortion curves of pngquant, and the size of other results relative to them."""

import json
from functools import cache
from typing import NamedTuple

import numpy as np
from common import get_cache_path, run_pngquant

import kmq
from kmq.formats.reader import read_still
from kmq.metrics.quality_metric import QualityMetric, compute_psnr

PNGQUANT_COLOR_COUNTS = (4, 8, 16, 32, 64, 128, 256)
LOSSLESS_PSNR = 99.0


class Point(NamedTuple):
    size: int
    score: float
    psnr: float


def measure_point(source, data):
    """Decode the file `data`, and return its size, score and PSNR against `source`."""
    result = read_still(data)
    return Point(
        len(data),
        QualityMetric(source).score(result),
        compute_psnr(source, result) or LOSSLESS_PSNR,
    )


def measure_kmq_point(path, **options):
    return measure_point(read_still(path), kmq.compress(path, **options).to_bytes())


@cache
def get_pngquant_points(path):
    """Return pngquant's points for `path`, keyed by (color_count, dithered) and cached on disk."""
    settings = [
        (color_count, dithered)
        for color_count in PNGQUANT_COLOR_COUNTS
        for dithered in (True, False)
    ]
    cache_path = get_cache_path(path.read_bytes(), b"pngquant").with_suffix(".json")
    if not cache_path.exists():
        source = read_still(path)
        files = [
            run_pngquant(path, color_count, *["--nofs"] * (not dithered))
            for color_count, dithered in settings
        ]
        cache_path.write_text(json.dumps([measure_point(source, data) for data in files]))
    return dict(zip(settings, map(Point._make, json.loads(cache_path.read_text())), strict=True))


def find_pareto_frontier(points, metric_index):
    """Return the points that exceed all smaller files in field `metric_index`, as an array."""
    frontier = []
    for point in sorted(points):
        if not frontier or point[metric_index] > frontier[-1][metric_index]:
            frontier.append(point)
    return np.array(frontier)


def compute_size_ratios(path, point):
    """Return the size of `point` divided by pngquant's, at equal score and at equal PSNR."""
    curves = {
        metric_index: find_pareto_frontier(get_pngquant_points(path).values(), metric_index)
        for metric_index in (1, 2)
    }
    return [
        point[0]
        / np.exp(np.interp(point[metric_index], curve[:, metric_index], np.log(curve[:, 0])))
        for metric_index, curve in curves.items()
    ]
