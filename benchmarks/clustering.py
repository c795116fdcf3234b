"""Compares kmq's k-means with scikit-learn's, in error and time."""

import time

import numpy as np
from common import print_table, time_interleaved
from PIL import Image
from sklearn.cluster import KMeans

import kmq


def measure_classic_method(paths):
    """Return a table row comparing `--method classic` with KMeans at 16 colours on `paths`."""
    error_ratios, times = [], []
    for path in paths:
        pixels = np.asarray(Image.open(path).convert("RGB"))
        points = pixels.reshape(-1, 3).astype(np.float64)
        start_time = time.perf_counter()
        result = kmq.compress(pixels, 16, method="classic")
        kmq_end_time = time.perf_counter()
        peer = KMeans(16, n_init=10, random_state=0).fit(points)
        times.append([kmq_end_time - start_time, time.perf_counter() - kmq_end_time])
        error_ratios.append(
            ((result.palette[result.indices.ravel()] - points) ** 2).sum() / peer.inertia_
        )
    kmq_seconds, sklearn_seconds = np.mean(times, axis=0)
    return (
        f"{len(paths)} photos",
        f"{np.mean(error_ratios):.4f}",
        f"{max(error_ratios):.4f}",
        f"{kmq_seconds:.2f} s",
        f"{sklearn_seconds:.2f} s",
    )


def measure_fit(point_count, dimensions, k, dtype, round_count):
    """Return a table row timing ten Lloyd iterations from the same initial centroids."""
    generator = np.random.default_rng(0)
    points = generator.normal(size=(point_count, dimensions)).astype(dtype)
    initial_centroids = points[:k]
    tasks = [
        lambda: kmq.kmeans.fit(points, k, init=initial_centroids, max_iter=10),
        lambda: KMeans(
            k, init=initial_centroids, n_init=1, max_iter=10, tol=0, algorithm="lloyd"
        ).fit(points),
    ]
    kmq_seconds, sklearn_seconds = np.median(time_interleaved(tasks, round_count), axis=0)
    times = f"{kmq_seconds * 1e3:.0f} ms", f"{sklearn_seconds * 1e3:.0f} ms"
    return (
        f"{point_count:,} × {dimensions}",
        dtype,
        k,
        *times,
        f"{sklearn_seconds / kmq_seconds:.2f}×",
    )


def run(image_sets, _temp_directory, round_count):
    print_table(
        "`--method classic` at 16 colours beside `KMeans(n_init=10)`",
        ["Images", "Mean ratio of squared error", "Worst", "kmq", "scikit-learn"],
        [measure_classic_method(image_sets["photos"][::4])],
    )
    print_table(
        "Ten steps of `kmq.kmeans.fit` from the same start",
        ["Points", "Type", "k", "kmq", "scikit-learn", "Speed"],
        (
            measure_fit(*shape, k, dtype, round_count)
            for shape in ((1_000_000, 3), (20_000, 256))
            for dtype in ("float64", "float32")
            for k in (8, 32, 256)
        ),
    )
