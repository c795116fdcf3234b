"""Compares output size with pngquant's at equal quality, and plots size against quality."""

from concurrent.futures import ProcessPoolExecutor
from itertools import product

import numpy as np
from common import compute_geometric_mean, print_table
from corpus import QUALITIES
from curves import (
    PNGQUANT_COLOR_COUNTS,
    compute_size_ratios,
    find_pareto_frontier,
    get_pngquant_points,
    measure_kmq_point,
)
from lossy import measure_lossy_points

from kmq.parallel import thread_limit

COLOR_COUNTS = (16, 64, 256)
FORMATS = ("png", "kmq")
COLUMNS = {
    "By quality": (True, "normal"),
    "At max effort": (True, "max"),
    "By colours": (False, "normal"),
    "At fast effort": (False, "fast"),
}


def measure_image(path, qualities):
    """Return measurements against pngquant, shaped (formats, columns, 3 targets, 4).

    The last axis holds the size ratios at equal score and at equal PSNR, then the score and PSNR
    margins at an equal colour count.
    """
    thread_limit.set(1)
    pngquant_points = get_pngquant_points(path)
    measurements = np.empty((len(FORMATS), len(COLUMNS), 3, 4))
    for (row, format), (column, (by_quality, effort)), target_index in product(
        enumerate(FORMATS), enumerate(COLUMNS.values()), range(3)
    ):
        target = (
            {"quality": (0, qualities[target_index])}
            if by_quality
            else {"colors": COLOR_COUNTS[target_index]}
        )
        kmq_point = measure_kmq_point(path, format=format, effort=effort, **target)
        margins = (
            kmq_point.score - pngquant_points[COLOR_COUNTS[target_index], False].score,
            kmq_point.psnr - pngquant_points[COLOR_COUNTS[target_index], True].psnr,
        )
        measurements[row, column, target_index] = *compute_size_ratios(path, kmq_point), *margins
    return measurements


def run(image_sets, _temp_directory, _round_count):
    with ProcessPoolExecutor() as pool:
        results = {
            name: np.array([*pool.map(measure_image, paths, [QUALITIES[name]] * len(paths))])
            for name, paths in image_sets.items()
            if name in QUALITIES and paths
        }

    def format_cell(measurements):
        return " / ".join(
            f"{compute_geometric_mean(measurements[..., metric_index]):.3f}"
            for metric_index in (0, 1)
        )

    print_table(
        "Bytes as a share of pngquant's, at equal score / at equal PSNR",
        ["Output", *COLUMNS],
        (
            (
                f"{format}, {len(measurements)} {name}",
                *map(format_cell, measurements[:, row].swapaxes(0, 1)),
            )
            for row, format in enumerate(FORMATS)
            for name, measurements in results.items()
        ),
    )
    print_table(
        "Mean lead at the same colours: score over `pngquant --nofs`, PSNR over pngquant",
        ["Output", *(f"{color_count} colours" for color_count in COLOR_COUNTS)],
        (
            (
                f"{format}, {name}",
                *(
                    "{:+.1f}, {:+.2f} dB".format(*margins)
                    for margins in measurements[:, row, 2, :, 2:].mean(0)
                ),
            )
            for row, format in enumerate(FORMATS)
            for name, measurements in results.items()
        ),
    )


def plot_size_against_quality(paths, output):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.2 * len(paths), 7), layout="constrained")
    for column, path in zip(figure.subplots(2, len(paths), squeeze=False).T, paths, strict=True):
        quality_ranges = [(0, target_quality) for target_quality in (40, 55, 70, 80, 86, 92)]
        curves = {
            "kmq, .kmq": [measure_kmq_point(path, quality=quality) for quality in quality_ranges],
            "kmq, PNG": [
                measure_kmq_point(path, quality=quality, format="png") for quality in quality_ranges
            ],
            "pngquant": [
                point
                for key, point in get_pngquant_points(path).items()
                if key[0] in PNGQUANT_COLOR_COUNTS[1:]
            ],
            "lossy WebP": measure_lossy_points(path, "WEBP"),
            "AVIF": measure_lossy_points(path, "AVIF"),
        }
        for metric_index, axes in enumerate(column, 1):
            for label, points in curves.items():
                frontier = find_pareto_frontier(points, metric_index)
                axes.plot(
                    frontier[:, 0] / 1000,
                    frontier[:, metric_index],
                    "o-",
                    markersize=4,
                    label=label,
                )
            axes.set(
                xlabel="KB", ylabel=["SSIMULACRA2", "PSNR, dB"][metric_index - 1], xlim=(0, None)
            )
            axes.grid(color="0.9")
        column[0].set_title(path.name)
    figure.axes[0].legend()
    figure.savefig(output, dpi=90)
