"""Initial centroids for k-means: divisive splitting, merge-and-split swaps, and random sampling."""

from typing import NamedTuple, Self

import numpy as np

from kmq.arrays import FloatArray, IndexArray
from kmq.kmeans.splitting import ClusterSplitter
from kmq.kmeans.weighted_points import WeightedPoints


class SplitTree(NamedTuple):
    """The bisections of a point set, best first. Its first k − 1 splits give k clusters."""

    order: IndexArray  # the points of positive weight, sorted so that each cluster is a range
    splits: IndexArray  # (3, split count) indices into `order`: a range's start, split and end
    point_count: int

    @classmethod
    def from_points(cls, point_set: WeightedPoints, k: int) -> Self:
        """Split `point_set` into `k` clusters, or into fewer if it has fewer distinct points."""
        labels = np.zeros(point_set.count, np.intp)
        return cls(*_load_clusters(point_set, labels, k).build_split_tree(), point_set.count)

    def get_labels(self, k: int) -> IndexArray:
        """Return the cluster of each point after `k` − 1 splits."""
        is_start, labels = np.zeros(len(self.order), np.intp), np.zeros(self.point_count, np.intp)
        is_start[self.splits[1, : k - 1]] = 1
        labels[self.order] = is_start.cumsum()
        return labels

    def compute_errors(self, points: FloatArray, weights: FloatArray, k: int) -> FloatArray:
        """Return the squared error at 1 to `k` clusters of any (n, d) `points` with `weights`."""
        points, weights = points.take(self.order, 0), weights[self.order]
        moments = np.zeros((points.shape[1] + 1, len(points) + 1))
        moments[0, 1:], moments[1:, 1:] = weights, weights * points.T
        total = np.vdot(moments[1:, 1:], points.T)
        sums = moments.cumsum(1)

        def compute_gains(sums: FloatArray) -> FloatArray:  # of a mean over the origin
            return np.asarray((sums[1:] ** 2).sum(0) / np.maximum(sums[0], 1e-9))

        start, split, end = (sums.take(indices[: k - 1], 1) for indices in self.splits)
        gains = np.zeros(k)
        gains[0] = compute_gains(sums[:, -1])
        gains[1 : 1 + start.shape[1]] = (
            compute_gains(split - start) + compute_gains(end - split) - compute_gains(end - start)
        )
        errors: FloatArray = np.maximum(total - gains.cumsum(), 0)
        return errors


def swap_clusters(
    point_set: WeightedPoints, centroids: FloatArray, labels: IndexArray, failure_count: int
) -> FloatArray:
    """Merge close clusters, split high-variance ones, update `labels`, and return the centroids."""
    splitter = _load_clusters(point_set, labels, len(centroids))
    splitter.swap_clusters(centroids.T.copy(), failure_count)
    return point_set.compute_means(labels, len(centroids))


def sample_centroids(
    point_set: WeightedPoints, k: int, seed: tuple[int, int] | None, is_kmeans_pp: bool
) -> FloatArray:
    """Sample `k` distinct points by weight, times squared distance if `is_kmeans_pp`."""
    generator = np.random.default_rng(seed)
    distances = np.full(point_set.count, np.inf)
    sample_weights = point_set.weights
    indices = []
    for _ in range(k):
        indices.append(generator.choice(point_set.count, p=sample_weights / sample_weights.sum()))
        centroid = point_set.points[indices[-1]]
        distances = np.minimum(distances, point_set.compute_distances(centroid))
        sample_weights = point_set.weights * (distances if is_kmeans_pp else distances > 0)
        if not sample_weights.any():  # fewer distinct points than clusters
            sample_weights = point_set.weights
    return point_set.points[indices].astype(np.float64)


def _load_clusters(point_set: WeightedPoints, labels: IndexArray, k: int) -> ClusterSplitter:
    splitter = ClusterSplitter()
    splitter.load_points(point_set.points, point_set.weights, labels, k)
    return splitter
