"""A weighted point set with multithreaded assignment and update steps of Lloyd's algorithm."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kmq.arrays import FloatArray, IndexArray
from kmq.kmeans import lloyd_kernels
from kmq.kmeans.lloyd_kernels import sum_clusters
from kmq.parallel import ResultT, map_threads

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

    AssignChunk = Callable[[slice], None]

_MAX_BLOCK_PRODUCTS = 120_000  # fits the L2 cache
_SPREAD_SAMPLE_SIZE = 64
_ORIGIN_SAMPLE_SIZE = 16  # the median of so many points is central enough, regardless of outliers
# Chunks depend only on the input and are summed in order, so the thread count affects no result.
_MAX_CHUNK_POINTS = 1 << 15
_MAX_CHUNK_VALUES = 3 << 19
# Below these ratios, incremental sums lose too many digits to cancellation and are recomputed.
_MIN_ERROR_RATIO = 1e-4  # error / the terms that were subtracted to obtain it
_MIN_WEIGHT_RATIO = 1e-6  # cluster weight / total weight


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def _split_into_chunks(point_count: int, dimensions: int) -> list[slice]:
    max_size = max(1, min(_MAX_CHUNK_POINTS, _MAX_CHUNK_VALUES // dimensions))
    chunk_count = -(-point_count // max_size)
    chunk_count += chunk_count % 2 if chunk_count > 1 else 0  # balances the load on two cores
    size = -(-point_count // chunk_count)
    return [slice(start, min(start + size, point_count)) for start in range(0, point_count, size)]


class Float32Points:
    """High-dimensional points in float32, relative to `origin`, for assignment by matrix product.

    Points that rounding leaves ambiguous are compared in float64, so labels depend neither on the
    reduced precision nor on the BLAS library.
    """

    def __init__(self, points: FloatArray, origin: FloatArray, chunks: list[slice]) -> None:
        self.points, self.origin = points, origin.astype(points.dtype)
        sample = points[:: 1 + len(points) // _SPREAD_SAMPLE_SIZE]
        spread = np.median(np.abs(sample - origin).sum(1))
        is_zero_copy = points.dtype == np.float32 and np.abs(origin).sum() < 2 * spread
        self.origin *= not is_zero_copy
        self.values = points if is_zero_copy else np.empty(points.shape, np.float32)
        self.norms = np.empty(len(points), np.float32)

        def convert_chunk(chunk: slice) -> None:
            with np.errstate(all="ignore"):
                if not is_zero_copy:
                    np.subtract(points[chunk], self.origin, out=self.values[chunk])
                self.norms[chunk] = np.vecdot(self.values[chunk], self.values[chunk])

        map_threads(convert_chunk, chunks)

    def make_assigner(self, centroids: FloatArray, labels: IndexArray) -> AssignChunk:
        """Return a function that writes the nearest-centroid `labels` of a slice of the points."""
        with np.errstate(all="ignore"):
            targets = (centroids - self.origin).astype(np.float32)
            norms = np.vecdot(targets, targets)
        block_size = max(64, _MAX_BLOCK_PRODUCTS // len(centroids))

        def assign_chunk(chunk: slice) -> None:
            for start in range(chunk.start, chunk.stop, block_size):
                rows = slice(start, min(start + block_size, chunk.stop))
                with np.errstate(all="ignore"):  # overflow triggers the exact fallback
                    products = targets @ self.values[rows].T
                lloyd_kernels.assign_from_products(
                    self.points[rows], centroids, products, self.norms[rows], norms, labels[rows]
                )

        return assign_chunk


class ClusterSums(NamedTuple):
    centroids: FloatArray
    error: float  # total weighted squared error
    sums: FloatArray  # (k, d + 1): weighted sum of offsets from the origin, then the weight sum


class WeightedPoints:
    """Points of shape (n, d) with non-negative weights, processed in chunks on threads."""

    def __init__(self, points: FloatArray, weights: ArrayLike | None) -> None:
        self.points = np.ascontiguousarray(points)
        self.count, self.dimensions = points.shape
        weights = np.ones(self.count) if weights is None else weights
        self.weights = np.asarray(weights, np.float64, order="C")
        self.total_weight = float(self.weights.sum())
        if self.weights.shape != (self.count,) or not 0 < self.total_weight < np.inf:
            raise ValueError(f"weights must be {self.count} finite numbers, not all 0")
        if self.weights.min() < 0:
            raise ValueError("weights must not be negative")
        # Sums and dot products lose precision far from the origin.
        sample = np.sort(points[:: 1 + self.count // _ORIGIN_SAMPLE_SIZE], axis=0)
        self.origin = sample[len(sample) // 2].astype(np.float64)
        self._chunks = _split_into_chunks(self.count, self.dimensions)
        self._float32_points: Float32Points | None = None

    def assign(self, centroids: FloatArray, labels: IndexArray) -> None:
        """Overwrite `labels`, which serve as a hint, with the indices of the nearest centroids."""
        self._map_chunks(self._make_assigner(centroids, labels))

    def run_step(
        self, centroids: FloatArray, labels: IndexArray, previous: ClusterSums | None
    ) -> ClusterSums:
        """Reassign `labels` and sum the clusters. `previous` holds the sums of the old labels."""
        assign_chunk = self._make_assigner(centroids, labels)
        if previous is None or len(self._chunks) == 1:
            return self._sum_clusters(centroids, labels, assign_chunk)
        updated = self._update_sums(previous, centroids, labels, assign_chunk)
        return updated or self._sum_clusters(centroids, labels)

    def compute_means(self, labels: IndexArray, k: int) -> FloatArray:
        sums = self._sum_clusters(np.zeros((k, self.dimensions)), labels).sums
        return self.compute_centroids(sums, labels)

    def compute_centroids(self, sums: FloatArray, labels: IndexArray) -> FloatArray:
        """Return cluster means from `sums`. Empty clusters take the points of largest error."""
        weights = sums[:, -1:]
        empty_count = len(weights) - np.count_nonzero(weights)
        divisors = weights + (weights == 0) if empty_count else weights
        centroids: FloatArray = sums[:, :-1] / divisors
        centroids += self.origin
        if empty_count:
            errors = self.weights * self.compute_distances(centroids[labels])
            outliers = np.argsort(-errors, kind="stable")[:empty_count]
            centroids[weights[:, 0] == 0] = self.points[np.resize(outliers, empty_count)]
        return centroids

    def compute_distances(self, targets: FloatArray) -> FloatArray:
        """Return each point's squared distance to `targets`, which has shape (n, d) or (d,)."""
        offsets = self.points - targets
        distances: FloatArray = np.einsum("ij,ij->i", offsets, offsets)
        return distances

    def _sum_clusters(
        self, centroids: FloatArray, labels: IndexArray, assign_chunk: AssignChunk | None = None
    ) -> ClusterSums:
        def process_chunk(chunk: slice) -> tuple[FloatArray, float]:
            if assign_chunk:
                assign_chunk(chunk)
            points, weights = self.points[chunk], self.weights[chunk]
            return sum_clusters(points, weights, labels[chunk], centroids, self.origin, None)

        tables, errors = zip(*self._map_chunks(process_chunk), strict=True)
        return ClusterSums(centroids, sum(errors), sum(tables[1:], tables[0]))

    def _update_sums(
        self, previous: ClusterSums, centroids: FloatArray, labels: IndexArray, assign: AssignChunk
    ) -> ClusterSums | None:
        """Update `previous` from the relabelled points only. Return None if that is imprecise."""

        def process_chunk(chunk: slice) -> FloatArray:
            old, new = labels[chunk].copy(), labels[chunk]
            assign(chunk)
            points, weights = self.points[chunk], self.weights[chunk]
            added, _ = sum_clusters(points, weights, new, centroids, self.origin, old)
            return added - sum_clusters(points, weights, old, centroids, self.origin, new)[0]

        sums = sum(self._map_chunks(process_chunk), previous.sums)
        old_gain = self._compute_gain(previous.centroids, previous.sums)
        error = previous.error + (old_gain - self._compute_gain(centroids, sums))
        is_precise = error > _MIN_ERROR_RATIO * (previous.error + abs(old_gain))
        is_precise &= bool(sums[:, -1].min() > _MIN_WEIGHT_RATIO * self.total_weight)
        return ClusterSums(centroids, error, sums) if is_precise else None

    def _compute_gain(self, centroids: FloatArray, sums: FloatArray) -> float:
        """Return the decrease in squared error relative to all centroids being at the origin."""
        offsets = centroids - self.origin
        return float((offsets * (2 * sums[:, :-1] - sums[:, -1:] * offsets)).sum())

    def _map_chunks(self, process_chunk: Callable[[slice], ResultT]) -> list[ResultT]:
        if self._float32_points is None or len(self._chunks) == 1:
            return map_threads(process_chunk, self._chunks)
        # BLAS threads would oversubscribe the cores.
        with _get_threadpool_controller().limit(limits=1, user_api="blas"):
            return map_threads(process_chunk, self._chunks)

    def _make_assigner(self, centroids: FloatArray, labels: IndexArray) -> AssignChunk:
        if self.dimensions <= lloyd_kernels.MAX_DIRECT_DIMENSIONS:
            return lambda chunk: lloyd_kernels.assign(self.points[chunk], centroids, labels[chunk])
        if self._float32_points is None:
            self._float32_points = Float32Points(self.points, self.origin, self._chunks)
        return self._float32_points.make_assigner(centroids, labels)
