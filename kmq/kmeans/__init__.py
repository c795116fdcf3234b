"""Weighted k-means in any number of dimensions. Points and centroids are rows."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kmq.arrays import FloatArray, IndexArray
from kmq.parallel import get_kernel_path, reuse_thread_pools

__path__ = get_kernel_path(__path__)  # before the imports below load a kernel

from kmq.kmeans.initialization import SplitTree, sample_centroids, swap_clusters
from kmq.kmeans.weighted_points import WeightedPoints

__all__ = ["Clustering", "Step", "assign", "fit", "means"]

InitMethod = Literal["split", "k-means++", "random"]


class Step(NamedTuple):
    centroids: FloatArray
    distortion: float


@dataclass(frozen=True, eq=False)
class Clustering:
    centroids: FloatArray
    labels: IndexArray
    distortion: float  # weighted mean squared distance from a point to its centroid
    history: list[Step]  # the initial state, then each iteration that led to `centroids`


def assign(points: ArrayLike, centroids: ArrayLike) -> IndexArray:
    """Return the index of each point's nearest centroid; ties go to the lowest index."""
    matrix = to_matrix(points, "points")
    targets = _to_centroids(centroids, matrix)
    labels = np.zeros(len(matrix), np.intp)
    WeightedPoints(matrix, None).assign(targets, labels)
    return labels


def means(
    points: ArrayLike, labels: ArrayLike, k: int, weights: ArrayLike | None = None
) -> FloatArray:
    """Return the mean of each of `k` clusters. Empty ones take the points of largest error."""
    point_set = WeightedPoints(to_matrix(points, "points"), weights)
    labels = np.asarray(labels)
    if labels.shape != (point_set.count,) or labels.dtype.kind not in "iu":
        raise ValueError(f"labels must be {point_set.count} integers, one per point")
    if labels.min() < 0 or labels.max() >= k:
        raise ValueError(f"labels must be from 0 to {k - 1}")
    return point_set.compute_means(labels.astype(np.intp), k)


@reuse_thread_pools()
def fit(
    points: ArrayLike,
    k: int,
    *,
    weights: ArrayLike | None = None,
    init: InitMethod | ArrayLike = "split",
    seed: int | None = 0,
    max_iter: int = 100,
    restarts: int = 1,
    swaps: int = 0,
    tolerance: float = 0.0,
) -> Clustering:
    """Cluster `points`, of shape (n, d), into `k` clusters by Lloyd's algorithm.

    `init` is `k` centroids, "random" (distinct points), "k-means++", or "split" (deterministic
    bisection along principal axes). The best of `restarts` runs is kept; after explicit centroids
    or "split", later runs use k-means++. A run ends after `max_iter` iterations, or when the
    relative decrease in distortion is at most `tolerance`. Each of `swaps` then tries to escape a
    local minimum by merging and splitting clusters, and is kept if the distortion decreases.
    """
    matrix = to_matrix(points, "points")
    if not 1 <= k <= len(matrix):
        raise ValueError(f"k must be from 1 to the number of points, {len(matrix)}, not {k}")
    if restarts < 1 or min(max_iter, swaps) < 0:
        raise ValueError("restarts must be at least 1, and max_iter and swaps at least 0")
    point_set = WeightedPoints(matrix, weights)

    def run_restart(restart_index: int) -> Clustering:
        labels = np.zeros(point_set.count, np.intp)
        if restart_index == 0 and not isinstance(init, str):
            initial = _to_centroids(init, matrix)
            if len(initial) != k:
                raise ValueError(f"init must have k = {k} centroids, not {len(initial)}")
        elif isinstance(init, str) and init not in ("split", "k-means++", "random"):
            raise ValueError(f"init must be split, k-means++, random or centroids, not {init!r}")
        elif restart_index == 0 and init == "split":
            labels = SplitTree.from_points(point_set, k).get_labels(k)
            initial = point_set.compute_means(labels, k)
        else:
            is_kmeans_pp = not (isinstance(init, str) and init == "random")
            restart_seed = None if seed is None else (seed, restart_index)
            initial = sample_centroids(point_set, k, restart_seed, is_kmeans_pp)
        return run_lloyd(point_set, initial, labels, max_iter, tolerance)

    best = min(map(run_restart, range(restarts)), key=lambda clustering: clustering.distortion)
    return run_swaps(point_set, best, swaps, max_iter, tolerance)


def run_swaps(
    point_set: WeightedPoints, best: Clustering, swaps: int, max_iter: int, tolerance: float
) -> Clustering:
    """Return `best`, improved by those of `swaps` merge-and-split steps that lower its error."""
    failure_count = 0
    for _ in range(swaps if len(best.centroids) > 2 else 0):
        labels = best.labels.copy()
        initial = swap_clusters(point_set, best.centroids, labels, failure_count)
        candidate = run_lloyd(point_set, initial, labels, max_iter, tolerance)
        if candidate.distortion < best.distortion:
            best = replace(candidate, history=[*best.history, candidate.history[-1]])
        else:
            failure_count += 1
    return best


def to_matrix(values: ArrayLike, name: str) -> FloatArray:
    """Return `values` as a finite 2-D float array, so that integer input cannot overflow."""
    matrix = np.asarray(values)
    matrix = matrix if matrix.dtype == np.float32 else matrix.astype(np.float64, copy=False)
    if matrix.ndim != 2 or matrix.size == 0:
        raise ValueError(f"{name} must be a 2-D array of one point per row, not {matrix.shape}")
    if not np.isfinite(matrix).all():
        raise ValueError(f"{name} must be finite")
    return matrix


def _to_centroids(centroids: ArrayLike, points: FloatArray) -> FloatArray:
    matrix = to_matrix(centroids, "centroids")
    if matrix.shape[1] != points.shape[1]:
        raise ValueError(f"centroids must have {points.shape[1]} columns, not {matrix.shape[1]}")
    return matrix.astype(np.float64, order="C")


def run_lloyd(
    point_set: WeightedPoints,
    centroids: FloatArray,
    labels: IndexArray,
    max_iter: int,
    tolerance: float,
) -> Clustering:
    """Run Lloyd iterations from `centroids`. `labels` is a hint, and is updated in place."""
    history: list[Step] = []
    cluster_sums = None
    while True:
        cluster_sums = point_set.run_step(centroids, labels, cluster_sums)
        distortion = cluster_sums.error / point_set.total_weight
        has_converged = bool(history) and distortion >= history[-1].distortion * (1 - tolerance)
        history.append(Step(centroids, distortion))
        if has_converged or len(history) > max_iter:
            return Clustering(centroids, labels, distortion, history)
        centroids = point_set.compute_centroids(cluster_sums.sums, labels)
