# ruff: noqa: C901
"""Divisive clustering: bisects clusters along the principal axis, found by power iteration."""

from __future__ import annotations

import cython
import numpy as np
from cython.cimports.libc.math import sqrt

from kmq.arrays import FloatArray, IndexArray

_BIN_COUNT = cython.declare(cython.const_int, 16)  # splits fall between bins; more gain nothing
_POWER_ITERATIONS = cython.declare(cython.const_int, 2)  # from the dimension of maximum variance
# Minimum split gain / merge cost. Below 1, since later iterations recover much of the merge cost.
_MIN_GAIN_RATIO = cython.declare(cython.const_double, 0.6)
_SPLITS_PER_MERGE = cython.declare(cython.const_int, 3)  # splits tried before the next merge
_INFINITY = cython.declare(cython.double, float("inf"))


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _compute_dot(
    left: cython.p_double, right: cython.p_double, count: cython.Py_ssize_t
) -> cython.double:
    # Four accumulators, since the compiler may not reorder one sum to pipeline its additions.
    a: cython.double = 0
    b: cython.double = 0
    c: cython.double = 0
    d: cython.double = 0
    i: cython.Py_ssize_t
    for i in range(0, count - 3, 4):
        a += left[i] * right[i]
        b += left[i + 1] * right[i + 1]
        c += left[i + 2] * right[i + 2]
        d += left[i + 3] * right[i + 3]
    for i in range(count & ~3, count):
        a += left[i] * right[i]
    return (a + b) + (c + d)


@cython.final
@cython.cclass
class ClusterSplitter:
    """Up to `k` clusters and the best split of each. `swap_clusters` updates `labels` in place.

    Points are stored dimension-major, and each cluster is a contiguous range of them.
    """

    point_count: cython.Py_ssize_t
    dimension_count: cython.Py_ssize_t
    k: cython.Py_ssize_t
    buffers: tuple[IndexArray, ...]  # the arrays behind the pointers below
    # Per point:
    labels: cython.p_Py_ssize_t  # in the caller's order
    point_indices: cython.p_Py_ssize_t  # index in that order
    permutation: cython.p_Py_ssize_t
    columns: cython.p_double  # offsets from the cluster mean
    weights: cython.p_double
    projections: cython.p_double  # position on the principal axis, in bins
    scratch: cython.p_double
    # Per cluster:
    starts: cython.p_Py_ssize_t
    counts: cython.p_Py_ssize_t
    weight_sums: cython.p_double
    gains: cython.p_double  # decrease in squared error from the best split
    thresholds: cython.p_double  # position of that split, in bins
    axis: cython.p_double

    @cython.locals(
        points="const cython.floating[:, ::1]",
        weights="const double[::1]",
        labels="Py_ssize_t[::1]",
    )
    def load_points(
        self, points: FloatArray, weights: FloatArray, labels: IndexArray, k: cython.Py_ssize_t
    ) -> None:
        """Copy the (n, d) `points`, grouped by `labels`, and find each cluster's best split."""
        point_count: cython.Py_ssize_t = points.shape[0]
        dimension_count: cython.Py_ssize_t = points.shape[1]
        float_buffer = cython.declare("double[::1]")
        indices = cython.declare("Py_ssize_t[::1]")
        float_buffer = np.empty((dimension_count + 3) * point_count + 3 * k + dimension_count)
        indices = index_array = np.zeros(2 * point_count + 2 * k, np.intp)
        self.point_count, self.dimension_count, self.k = point_count, dimension_count, k
        self.buffers = index_array, labels, np.asarray(float_buffer)
        self.labels = cython.address(labels[0])
        self.point_indices = cython.address(indices[0])
        self.permutation = cython.address(self.point_indices[point_count])
        self.starts = cython.address(self.permutation[point_count])
        self.counts = cython.address(self.starts[k])
        self.columns = cython.address(float_buffer[0])
        self.weights = cython.address(self.columns[dimension_count * point_count])
        self.projections = cython.address(self.weights[point_count])
        self.scratch = cython.address(self.projections[point_count])
        self.weight_sums = cython.address(self.scratch[point_count])
        self.gains = cython.address(self.weight_sums[k])
        self.thresholds = cython.address(self.gains[k])
        self.axis = cython.address(self.thresholds[k])
        i: cython.Py_ssize_t
        j: cython.Py_ssize_t
        c: cython.Py_ssize_t
        with cython.nogil:
            # Zero-weight points are excluded, so that they cannot affect a split.
            for i in range(point_count):
                self.starts[labels[i]] += weights[i] > 0
            offset: cython.Py_ssize_t = 0
            for c in range(k):
                self.starts[c], offset = offset, offset + self.starts[c]
            for i in range(point_count):
                if weights[i] > 0:
                    c = labels[i]
                    offset = self.starts[c] + self.counts[c]
                    self.counts[c] += 1
                    self.point_indices[offset] = i
                    self.weights[offset] = weights[i]
                    for j in range(dimension_count):
                        self.columns[j * point_count + offset] = points[i, j]
            for c in range(k):
                self._find_best_split(c)

    @cython.locals(splits="Py_ssize_t[:, ::1]")
    def build_split_tree(self) -> tuple[IndexArray, IndexArray]:
        """Split one cluster greedily into `k`. Return the `order` and `splits` of a `SplitTree`."""
        splits = result = np.empty((3, self.k), np.intp)
        weighted_count: cython.Py_ssize_t = self.counts[0]
        cluster_count: cython.Py_ssize_t = 1
        c: cython.Py_ssize_t
        with cython.nogil:
            while cluster_count < self.k:
                best: cython.Py_ssize_t = 0
                max_gain: cython.double = 0
                for c in range(cluster_count):
                    if self.gains[c] > max_gain:
                        best, max_gain = c, self.gains[c]
                if max_gain == 0:
                    break
                splits[0, cluster_count - 1] = self.starts[best]
                splits[2, cluster_count - 1] = self.starts[best] + self.counts[best]
                self._split_cluster(best, cluster_count)
                splits[1, cluster_count - 1] = self.starts[cluster_count]
                self._find_best_split(best)
                self._find_best_split(cluster_count)
                cluster_count += 1
        return self.buffers[0][:weighted_count], result[:, : cluster_count - 1]

    @cython.locals(
        columns="const double[:, ::1]",
        table_view="double[:, ::1]",
        nearest_clusters="Py_ssize_t[::1]",
        is_used="Py_ssize_t[::1]",
        ranks="Py_ssize_t[:, ::1]",
    )
    def swap_clusters(self, columns: FloatArray, failure_count: cython.Py_ssize_t) -> None:
        """Merge the cheapest pairs of clusters, and split as many clusters of highest gain.

        `columns` holds the (d, k) centroids. `failure_count` counts the earlier swaps that the
        caller discarded, as they did not lower the error. It offsets both rankings, and multiplies
        the gain required of each swap but the first by 1 + `failure_count`.
        """
        k: cython.Py_ssize_t = self.k
        table_view = table = np.empty((3, k))  # rows: merge cost, negated split gain, scratch
        costs: cython.p_double = cython.address(table_view[0, 0])
        pair_costs: cython.p_double = cython.address(table_view[2, 0])
        nearest_clusters, is_used = np.zeros(k, np.intp), np.zeros(k, np.intp)
        a: cython.Py_ssize_t
        b: cython.Py_ssize_t
        j: cython.Py_ssize_t
        with cython.nogil:
            for a in range(k):
                table_view[1, a] = -self.gains[a]
                for b in range(k):
                    pair_costs[b] = 0
                for j in range(self.dimension_count):
                    coordinate: cython.double = columns[j, a]
                    for b in range(k):
                        pair_costs[b] += (columns[j, b] - coordinate) * (columns[j, b] - coordinate)
                weight_sum: cython.double = self.weight_sums[a]
                if weight_sum > 0:
                    for b in range(k):
                        pair_costs[b] *= self.weight_sums[b] / (weight_sum + self.weight_sums[b])
                pair_costs[a] = _INFINITY
                min_cost: cython.double = _INFINITY
                for b in range(k):
                    if pair_costs[b] < min_cost:
                        min_cost, nearest_clusters[a] = pair_costs[b], b
                costs[a] = min_cost * weight_sum
        ranks = table[:2].argsort(1, kind="stable")

        with cython.nogil:
            swap_count: cython.Py_ssize_t = 0
            split_rank: cython.Py_ssize_t = 0
            for j in range(k):
                # Both clusters of a pair are ranked, so the next pair is two ranks later.
                a = ranks[0, (j + 2 * (failure_count // _SPLITS_PER_MERGE)) % k]
                b = nearest_clusters[a]
                if is_used[a] or is_used[b]:
                    continue
                is_used[a] = is_used[b] = True
                to_split: cython.Py_ssize_t = a
                while is_used[to_split] and split_rank < k:
                    to_split = ranks[1, (split_rank + failure_count % _SPLITS_PER_MERGE) % k]
                    split_rank += 1
                if is_used[to_split] or (
                    swap_count
                    and self.gains[to_split] <= _MIN_GAIN_RATIO * (1 + failure_count) * costs[a]
                ):
                    break
                is_used[to_split] = True
                self._set_labels(a, b)
                self._split_cluster(to_split, a)
                self._set_labels(a, a)
                swap_count += 1

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _find_best_split(self, c: cython.Py_ssize_t) -> cython.void:
        """Set the weight sum, split gain and split threshold of cluster `c`."""
        start: cython.Py_ssize_t = self.starts[c]
        count: cython.Py_ssize_t = self.counts[c]
        weights: cython.p_double = cython.address(self.weights[start])
        projections: cython.p_double = cython.address(self.projections[start])
        i: cython.Py_ssize_t
        weight_sum: cython.double = 0
        for i in range(count):
            weight_sum += weights[i]
        self.weight_sums[c], self.gains[c], self.thresholds[c] = weight_sum, 0, _INFINITY
        if count < 2 or not self._project_cluster(c):
            return
        low: cython.double = projections[0]
        high: cython.double = projections[0]
        for i in range(count):
            low = min(low, projections[i])
            high = max(high, projections[i])
        if not high > low:
            return

        bin_weights = cython.declare("double[16]")
        bin_moments = cython.declare("double[16]")
        lower_gains = cython.declare("double[16]")
        for i in range(_BIN_COUNT):
            bin_weights[i] = bin_moments[i] = 0
        scale: cython.double = _BIN_COUNT / (high - low)
        for i in range(count):
            position: cython.double = (projections[i] - low) * scale
            bin_index: cython.int = cython.cast(
                cython.int, position if position < _BIN_COUNT else _BIN_COUNT - 1
            )
            bin_weights[bin_index] += weights[i]
            bin_moments[bin_index] += weights[i] * projections[i]
            projections[i] = position
        # The gain of each side is its weight times the squared shift of its mean.
        moment: cython.double = 0
        weight_sum = 0
        for i in range(_BIN_COUNT):
            weight_sum += bin_weights[i]
            moment += bin_moments[i]
            lower_gains[i] = moment / weight_sum * moment
        weight_sum = moment = 0
        max_gain: cython.double = 0
        threshold: cython.Py_ssize_t = _BIN_COUNT
        for i in range(_BIN_COUNT - 1, 0, -1):
            weight_sum += bin_weights[i]
            moment += bin_moments[i]
            gain: cython.double = lower_gains[i - 1] + moment / weight_sum * moment
            threshold = i if gain > max_gain else threshold
            max_gain = max(max_gain, gain)
        self.gains[c], self.thresholds[c] = max_gain, threshold

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _project_cluster(self, c: cython.Py_ssize_t) -> cython.bint:
        """Centre cluster `c` and project it on its principal axis. Return False if it has none."""
        start: cython.Py_ssize_t = self.starts[c]
        count: cython.Py_ssize_t = self.counts[c]
        weights: cython.p_double = cython.address(self.weights[start])
        projections: cython.p_double = cython.address(self.projections[start])
        weighted: cython.p_double = self.scratch
        column: cython.p_double
        i: cython.Py_ssize_t
        j: cython.Py_ssize_t
        direction: cython.p_double = projections
        max_variance: cython.double = 0
        for j in range(self.dimension_count):
            column = cython.address(self.columns[j * self.point_count + start])
            mean: cython.double = _compute_dot(column, weights, count) / self.weight_sums[c]
            for i in range(count):
                column[i] -= mean
                weighted[i] = weights[i] * column[i]
            variance: cython.double = _compute_dot(column, weighted, count)
            if variance > max_variance:
                direction, max_variance = column, variance
        if max_variance == 0:
            return False
        for _ in range(_POWER_ITERATIONS):
            for i in range(count):
                weighted[i] = weights[i] * direction[i]
                projections[i] = 0
            norm: cython.double = 0
            for j in range(self.dimension_count):
                column = cython.address(self.columns[j * self.point_count + start])
                self.axis[j] = _compute_dot(column, weighted, count) / max_variance
                norm += self.axis[j] * self.axis[j]
            norm = sqrt(norm)
            for j in range(self.dimension_count):
                column = cython.address(self.columns[j * self.point_count + start])
                component: cython.double = self.axis[j] / norm
                for i in range(count):
                    projections[i] += component * column[i]
            direction = projections
        return True

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _split_cluster(self, c: cython.Py_ssize_t, new_cluster: cython.Py_ssize_t) -> cython.void:
        """Move the points at or above the threshold of cluster `c` to `new_cluster`."""
        start: cython.Py_ssize_t = self.starts[c]
        count: cython.Py_ssize_t = self.counts[c] if self.gains[c] > 0 else 0
        threshold: cython.double = self.thresholds[c]
        permutation: cython.p_Py_ssize_t = self.permutation
        i: cython.Py_ssize_t
        j: cython.Py_ssize_t
        # Branchless partition: each index is written at both ends and kept at one.
        lower_count: cython.Py_ssize_t = 0
        for i in range(count):
            permutation[lower_count] = permutation[count - 1 - i + lower_count] = start + i
            lower_count += self.projections[start + i] < threshold
        for j in range(self.dimension_count + 1):  # the weights follow the last dimension
            column: cython.p_double = cython.address(self.columns[j * self.point_count])
            for i in range(count):
                self.scratch[i] = column[permutation[i]]
            for i in range(count):
                column[start + i] = self.scratch[i]
        for i in range(count):
            permutation[i] = self.point_indices[permutation[i]]
        for i in range(count):
            self.point_indices[start + i] = permutation[i]
        self.starts[new_cluster] = start + lower_count
        self.counts[new_cluster] = count - lower_count
        self.counts[c] -= count - lower_count

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _set_labels(self, c: cython.Py_ssize_t, label: cython.Py_ssize_t) -> cython.void:
        i: cython.Py_ssize_t
        for i in range(self.starts[c], self.starts[c] + self.counts[c]):
            self.labels[self.point_indices[i]] = label
