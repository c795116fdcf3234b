# ruff: noqa: C901
"""Assignment and accumulation kernels of Lloyd's algorithm. All distances are squared.

Assignment prunes centroids by a bounding box in low dimensions, and ranks them by float32 dot
products, with an exact fallback, in high dimensions.
"""

from __future__ import annotations

import cython
import numpy as np

from kmq.arrays import FloatArray, IndexArray

# Above this, a matrix product is faster. It and _TILE_SIZE determine the C array sizes below.
MAX_DIRECT_DIMENSIONS = 8
_TILE_SIZE = cython.declare(cython.const_int, 128)  # points per tile; fits the L1 cache
_ROUNDING_MARGIN = cython.declare(cython.const_double, 1e-9)  # keeps rounding from pruning a tie
_EPSILON = cython.declare(cython.double, 2.0**-23)  # float32 machine epsilon
_MIN_NORMAL = cython.declare(cython.double, 2.0**-126)  # smallest normal float32
_INFINITY = cython.declare(cython.double, float("inf"))


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _update_nearest(
    tile: cython.p_double,
    count: cython.Py_ssize_t,
    centroid: cython.p_double,
    label: cython.double,
    width: cython.int,
) -> cython.void:
    """Give `label` to those of `count` points that are nearer to `centroid` than to any before.

    `tile` has rows of `_TILE_SIZE` values: minimum distances, labels, then `width` coordinates.
    """
    i: cython.Py_ssize_t
    j: cython.int
    for i in range(count):
        offset: cython.double = tile[2 * _TILE_SIZE + i] - centroid[0]
        distance: cython.double = offset * offset
        for j in range(1, width):
            offset = tile[(2 + j) * _TILE_SIZE + i] - centroid[j]
            distance += offset * offset
        # Labels ascend, so a maximum replaces a branch. GCC vectorizes this order.
        previous: cython.double = tile[i]
        tile[i] = min(distance, previous)
        new_label: cython.double = label if distance < previous else 0.0
        tile[_TILE_SIZE + i] = max(new_label, tile[_TILE_SIZE + i])


@cython.locals(
    points="const cython.floating[:, ::1]",
    centroids="const double[:, ::1]",
    labels="Py_ssize_t[::1]",
)
def assign(points: FloatArray, centroids: FloatArray, labels: IndexArray) -> None:
    """Overwrite `labels` with the index of each low-dimensional point's nearest centroid.

    Points are tiled by their current label and compared only with centroids near that one, so
    accurate initial labels are faster, but any labels give the same result.
    """
    point_count: cython.Py_ssize_t = points.shape[0]
    dimensions: cython.Py_ssize_t = points.shape[1]
    k: cython.Py_ssize_t = centroids.shape[0]
    floats = cython.declare("double[::1]")
    indices = cython.declare("Py_ssize_t[::1]")
    floats, indices = np.empty((9 + dimensions) * k), np.zeros(2 * k + 1 + point_count, np.intp)
    rows: cython.p_double = cython.address(floats[0])  # (k, 8) centroids, padded with zeros
    columns: cython.p_double = cython.address(rows[8 * k])  # (dimensions, k) centroids
    # The least that a centroid's distance exceeds the current one's, within the tile's box
    margins: cython.p_double = cython.address(columns[dimensions * k])
    ends: cython.p_Py_ssize_t = cython.address(indices[0])
    candidates: cython.p_Py_ssize_t = cython.address(ends[k + 1])
    order: cython.p_Py_ssize_t = cython.address(candidates[k])
    tile = cython.declare("double[1280]")
    i: cython.Py_ssize_t
    j: cython.Py_ssize_t
    c: cython.Py_ssize_t
    with cython.nogil:
        for c in range(k):
            for j in range(8):
                rows[8 * c + j] = 0
            for j in range(dimensions):
                rows[8 * c + j] = columns[j * k + c] = centroids[c, j]
        for i in range(10 * _TILE_SIZE):
            tile[i] = 0
        for i in range(point_count):
            ends[labels[i] + 1] += 1
        for c in range(k):
            ends[c + 1] += ends[c]
        for i in range(point_count):
            c = labels[i]
            ends[c] += 1
            order[ends[c] - 1] = i

        start: cython.Py_ssize_t = 0
        current: cython.Py_ssize_t = 0
        while start < point_count:
            while ends[current] == start:
                current += 1
            count: cython.Py_ssize_t = min(ends[current] - start, _TILE_SIZE)
            for c in range(k):
                margins[c] = 0
            max_margin: cython.double = 0
            for j in range(dimensions):
                center: cython.double = centroids[current, j]
                low: cython.double = _INFINITY
                high: cython.double = -_INFINITY
                for i in range(count):
                    value: cython.double = points[order[start + i], j]
                    tile[(2 + j) * _TILE_SIZE + i] = value
                    low, high = min(value, low), max(value, high)
                low, high = 2 * (low - center), 2 * (high - center)
                max_margin += _ROUNDING_MARGIN * (low * low + high * high)
                for c in range(k):
                    delta: cython.double = columns[j * k + c] - center
                    margins[c] += min(delta * (delta - low), delta * (delta - high))
            candidate_count: cython.Py_ssize_t = 0
            for c in range(k):
                candidates[candidate_count] = c
                candidate_count += not margins[c] > max_margin
            padded_count: cython.Py_ssize_t = (count + 3) >> 2 << 2  # full SIMD vectors
            for i in range(padded_count):
                tile[i], tile[_TILE_SIZE + i] = _INFINITY, 0
            for i in range(candidate_count):
                c = candidates[i]
                centroid: cython.p_double = cython.address(rows[8 * c])
                if dimensions <= 3:  # a constant width lets the loop over points vectorize
                    _update_nearest(tile, padded_count, centroid, c, 3)
                elif dimensions == 4:
                    _update_nearest(tile, padded_count, centroid, c, 4)
                elif dimensions <= 6:
                    _update_nearest(tile, padded_count, centroid, c, 6)
                else:
                    _update_nearest(tile, padded_count, centroid, c, 8)
            for i in range(count):
                labels[order[start + i]] = cython.cast(cython.Py_ssize_t, tile[_TILE_SIZE + i])
            start += count


@cython.locals(
    points="const cython.floating[:, ::1]",
    centroids="const double[:, ::1]",
    products="const float[:, ::1]",
    point_norms="const float[::1]",
    norms="const float[::1]",
    labels="Py_ssize_t[::1]",
)
def assign_from_products(
    points: FloatArray,
    centroids: FloatArray,
    products: FloatArray,
    point_norms: FloatArray,
    norms: FloatArray,
    labels: IndexArray,
) -> None:
    """Write nearest-centroid `labels` from approximate dot `products` of shape (k, n).

    `point_norms` and `norms` are the squared norms of the same float32 points and centroids.
    """
    best = cython.declare("float[128]")
    second_best = cython.declare("float[128]")
    best_labels = cython.declare("int[128]")
    i: cython.Py_ssize_t
    j: cython.Py_ssize_t
    start: cython.Py_ssize_t
    c: cython.int
    with cython.nogil:
        min_norm: cython.float = norms[0]
        max_norm: cython.float = norms[0]
        for c in range(centroids.shape[0]):
            min_norm, max_norm = min(min_norm, norms[c]), max(max_norm, norms[c])
        for start in range(0, points.shape[0], 128):
            count: cython.Py_ssize_t = min(points.shape[0] - start, _TILE_SIZE)
            for i in range(count):
                best[i] = second_best[i] = _INFINITY
                best_labels[i] = 0
            for c in range(centroids.shape[0]):
                half_norm: cython.float = norms[c] / 2
                for i in range(count):
                    score: cython.float = half_norm - products[c, start + i]
                    best_labels[i] = c if score < best[i] else best_labels[i]
                    worse: cython.float = max(best[i], score)
                    second_best[i] = min(second_best[i], worse)
                    best[i] = min(best[i], score)
            for i in range(count):
                labels[start + i] = best_labels[i]
                # The nearest centroid is no farther than the one of minimum norm. That bounds its
                # norm, so an outlying centroid does not widen every point's error bound.
                point_norm: cython.float = point_norms[start + i]
                magnitude: cython.float = point_norm + min(max_norm, 8 * point_norm + 2 * min_norm)
                # Rounding error bound over each term of the product, its factors and the score.
                term_error: cython.double = magnitude * _EPSILON + _MIN_NORMAL
                limit: cython.double = best[i] + term_error * (points.shape[1] + 4)
                if second_best[i] > limit:
                    continue
                min_distance: cython.double = _INFINITY
                for c in range(centroids.shape[0]):
                    if norms[c] / 2 - products[c, start + i] > limit:
                        continue
                    distance: cython.double = 0
                    for j in range(points.shape[1]):
                        offset: cython.double = points[start + i, j] - centroids[c, j]
                        distance += offset * offset
                    if distance < min_distance:
                        min_distance = distance
                        labels[start + i] = c


@cython.locals(
    points="const cython.floating[:, ::1]",
    weights="const double[::1]",
    labels="const Py_ssize_t[::1]",
    centroids="const double[:, ::1]",
    origin="const double[::1]",
    other_labels="const Py_ssize_t[::1]",
)
def sum_clusters(
    points: FloatArray,
    weights: FloatArray,
    labels: IndexArray,
    centroids: FloatArray,
    origin: FloatArray,
    other_labels: IndexArray | None,
) -> tuple[FloatArray, float]:
    """Return each cluster's weighted offsets from `origin` and weight as (k, d + 1), and the error.

    With `other_labels`, only the points whose two labels differ are included.
    """
    dimensions: cython.Py_ssize_t = points.shape[1]
    sums = cython.declare("double[:, ::1]")
    sums = result = np.zeros((centroids.shape[0], dimensions + 1))
    error: cython.double = 0
    i: cython.Py_ssize_t
    j: cython.Py_ssize_t
    with cython.nogil:
        for i in range(points.shape[0]):
            c: cython.Py_ssize_t = labels[i]
            if other_labels is not None and other_labels[i] == c:
                continue
            weight: cython.double = weights[i]
            row: cython.p_double = cython.address(sums[c, 0])
            row[dimensions] += weight
            distance: cython.double = 0
            for j in range(dimensions):
                value: cython.double = points[i, j]
                offset: cython.double = value - centroids[c, j]
                row[j] += weight * (value - origin[j])
                distance += offset * offset
            error += weight * distance
    return result, error
