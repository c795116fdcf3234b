"""The public k-means API."""

from contextvars import copy_context

import numpy as np
import pytest

from kmq import kmeans
from kmq.kmeans.initialization import SplitTree
from kmq.kmeans.weighted_points import WeightedPoints
from kmq.parallel import thread_limit

INIT_METHODS = ["split", "k-means++", "random"]


def make_blobs(seed, cluster_count=6, dimension_count=3, cluster_size=40):
    """Return `cluster_count` unit-variance Gaussian clusters of `cluster_size` points each."""
    generator = np.random.default_rng(seed)
    centers = generator.uniform(0, 100, (cluster_count, dimension_count)).repeat(cluster_size, 0)
    return centers + generator.normal(0, 1, centers.shape)


def compute_squared_distances(points, centroids):
    return ((np.asarray(points, float)[:, None] - centroids) ** 2).sum(2)


def test_assign_matches_known_labels():
    points = np.sin(np.arange(1, 51)).reshape(10, 5, order="F")
    assert kmeans.assign(points, points[-4:]).tolist() == [0, 1, 2, 3, 3, 0, 0, 1, 2, 3]


def test_means_matches_known_values():
    means = kmeans.means(np.arange(1, 25).reshape(8, 3, order="F"), [0, 0, 2, 2, 3, 3, 1, 1], 4)
    assert means.tolist() == [
        [1.5, 9.5, 17.5],
        [7.5, 15.5, 23.5],
        [3.5, 11.5, 19.5],
        [5.5, 13.5, 21.5],
    ]


def test_fit_matches_known_centroids(corpus):
    from scipy.io import loadmat

    points, initial_centroids = (
        loadmat(corpus / "course" / "ex7data2.mat")["X"],
        [[3, 3], [6, 2], [8, 5]],
    )
    assert kmeans.assign(points, initial_centroids)[:3].tolist() == [0, 2, 1]
    result = kmeans.fit(points, 3, init=initial_centroids, max_iter=10)
    after_one_iteration = [[2.428301, 3.157924], [5.813503, 2.633656], [7.119387, 3.616684]]
    after_ten_iterations = [[1.953995, 5.025570], [3.043671, 1.015410], [6.033667, 3.000525]]
    np.testing.assert_allclose(result.history[1].centroids, after_one_iteration, atol=1e-6)
    np.testing.assert_allclose(
        kmeans.fit(points, 3, init=initial_centroids, max_iter=1).centroids,
        after_one_iteration,
        atol=1e-6,
    )
    np.testing.assert_allclose(result.centroids, after_ten_iterations, atol=1e-6)


@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.parametrize("dimension_count", [1, 3, 40])
def test_assign_matches_naive_search(dimension_count, offset):
    points = np.random.default_rng(0).normal(size=(3000, dimension_count)) + offset
    expected = compute_squared_distances(points, points[:50]).argmin(1)
    assert (kmeans.assign(points, points[:50]) == expected).all()


def test_uint8_input_does_not_overflow():
    points = np.array([[0], [10], [250], [255]], np.uint8)
    assert kmeans.assign(points, points[[1, 2]]).tolist() == [0, 0, 1, 1]
    assert kmeans.means(points, np.array([0, 0, 1, 1], np.uint8), 2).tolist() == [[5], [252.5]]
    assert sorted(kmeans.fit(points, 2).centroids.tolist()) == [[5], [252.5]]


@pytest.mark.parametrize("init", INIT_METHODS)
@pytest.mark.parametrize("dimension_count", [1, 2, 30])
def test_fit_is_consistent_and_distortion_never_increases(init, dimension_count):
    points = make_blobs(1, dimension_count=dimension_count)
    result = kmeans.fit(points, 5, init=init, swaps=2)
    distances = compute_squared_distances(points, result.centroids)
    assert (result.labels == distances.argmin(1)).all()
    assert result.distortion == pytest.approx(distances.min(1).mean())
    assert (np.diff([step.distortion for step in result.history]) <= 1e-9).all()
    assert (result.history[-1].centroids == result.centroids).all()


def test_integer_weights_equal_repeated_points():
    points = make_blobs(2)
    weights = np.random.default_rng(0).integers(1, 5, len(points))
    weighted, repeated = (
        kmeans.fit(points, 8, weights=weights),
        kmeans.fit(points.repeat(weights, 0), 8),
    )
    np.testing.assert_allclose(weighted.centroids, repeated.centroids)
    assert weighted.distortion == pytest.approx(repeated.distortion)


def test_empty_cluster_is_reseeded():
    assert kmeans.means([[0], [1], [8]], [0, 0, 0], 2).tolist() == [[3], [8]]
    result = kmeans.fit([[0], [1], [8]], 2, init=[[0], [1000]])
    assert result.centroids.tolist() == [[0.5], [8]]


@pytest.mark.parametrize("init", INIT_METHODS)
def test_fit_handles_fewer_distinct_points_than_clusters(init):
    result = kmeans.fit([[1, 1]] * 5 + [[2, 2]] * 5, 4, init=init, swaps=2)
    assert np.isfinite(result.centroids).all()
    assert result.distortion == 0


def test_random_init_selects_distinct_points_and_depends_on_seed():
    points = [[0]] * 200 + [[1], [2]]
    for seed in range(5):
        initial_centroids = kmeans.fit(points, 3, init="random", seed=seed, max_iter=0).centroids
        assert sorted(initial_centroids.tolist()) == [[0], [1], [2]]
    first, same_seed, different_seed = (
        kmeans.fit(make_blobs(0), 4, init="random", seed=seed, max_iter=0).centroids
        for seed in (1, 1, 2)
    )
    assert (first == same_seed).all()
    assert (first != different_seed).any()


def test_restarts_and_swaps_escape_local_minimum():
    points = make_blobs(3)
    poor_centroids = points[[0, 1, 2, 40, 80, 120]]
    assert kmeans.fit(points, 6, init=poor_centroids).distortion > 50
    assert kmeans.fit(points, 6, init=poor_centroids, restarts=5).distortion < 4
    assert kmeans.fit(points, 6, init=poor_centroids, swaps=4).distortion < 4


@pytest.mark.parametrize(
    "options",
    [
        {"k": 0},
        {"k": 4},
        {"init": "best"},
        {"init": [[1, 2], [3, 4]]},
        {"weights": [1, -1, 1]},
        {"weights": [0, 0, 0]},
        {"restarts": 0},
        {"points": [[1], [np.nan], [2]]},
        {"points": [1, 2, 3]},
    ],
)
def test_fit_rejects_invalid_arguments(options):
    with pytest.raises(ValueError, match=r"must|dimensions"):
        kmeans.fit(**{"points": [[1], [2], [3]], "k": 2} | options)


def iter_naive_steps(points, weights, centroids, step_count):
    """Yield (centroids, distortion, labels) initially and after each of Lloyd's iterations."""
    for _ in range(step_count + 1):
        distances = compute_squared_distances(points, centroids)
        labels = distances.argmin(1)
        yield centroids, np.average(distances.min(1), weights=weights), labels
        member_weights = (labels == np.arange(len(centroids))[:, None]) * weights
        centroids = member_weights @ points / member_weights.sum(1, keepdims=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("point_count", "dimension_count", "k"),
    [(999, 1, 7), (999, 2, 100), (40_001, 3, 9), (2000, 5, 64), (999, 8, 20), (3001, 400, 19)],
)
def test_each_iteration_matches_naive_lloyd(point_count, dimension_count, k, dtype):
    generator = np.random.default_rng(k)
    points = generator.normal(50, 1, (point_count, dimension_count)).astype(dtype)
    weights = generator.uniform(0.1, 9, point_count)
    result = kmeans.fit(points, k, weights=weights, init=points[:k], max_iter=6)
    expected = list(iter_naive_steps(points, weights, points[:k], 6))
    for step, (centroids, distortion, _) in zip(result.history, expected, strict=True):
        np.testing.assert_allclose(step.centroids, centroids, rtol=1e-12)
        assert step.distortion == pytest.approx(distortion, rel=1e-10)
    assert (result.labels == expected[-1][2]).all()


@pytest.mark.parametrize("scale", [2.0**-300, 2.0**-70, 1, 2.0**70, 2.0**300])
@pytest.mark.parametrize("dimension_count", [2, 4, 12])
def test_ties_resolve_to_lowest_index_at_any_scale(dimension_count, scale):
    points = np.random.default_rng(0).integers(0, 4, (2000, dimension_count)) * scale
    expected = compute_squared_distances(points, points[:40]).argmin(1)
    assert (kmeans.assign(points, points[:40]) == expected).all()
    assert kmeans.fit(points, 9, swaps=1).distortion == pytest.approx(
        kmeans.fit(points / scale, 9, swaps=1).distortion * scale**2, abs=0, rel=1e-6
    )


@pytest.mark.parametrize("separation", [100, 1e8])
@pytest.mark.parametrize("shape", [(900, 3), (900, 40), (33_000, 3), (33_000, 9)])
def test_widely_separated_clusters_keep_precision(shape, separation):
    points = np.random.default_rng(0).normal(size=shape)
    points[::2] += separation
    result = kmeans.fit(points, 8, max_iter=20)
    distances = compute_squared_distances(points, result.centroids)
    assert (result.labels == distances.argmin(1)).all()
    assert result.distortion == pytest.approx(distances.min(1).mean(), rel=1e-9)


def test_large_fit_reseeds_and_converges():
    points = make_blobs(5, cluster_size=6000)
    result = kmeans.fit(points, 6, init=[*points[:30_000:6000], [1e9] * 3])
    assert result.distortion == pytest.approx(3, rel=0.02)
    assert len(result.history) < 9
    np.testing.assert_allclose(kmeans.means(points, result.labels, 6), result.centroids)


@pytest.mark.parametrize("shape", [(100_000, 3), (9000, 200)])
def test_fit_is_independent_of_thread_count(shape):
    points = np.random.default_rng(0).normal(size=shape)

    def fit_with_threads(thread_count):
        thread_limit.set(thread_count)
        return kmeans.fit(points, 6, max_iter=4, swaps=1)

    single_threaded, multi_threaded = (
        copy_context().run(fit_with_threads, thread_count) for thread_count in (1, 3)
    )
    assert (single_threaded.centroids == multi_threaded.centroids).all()
    assert single_threaded.distortion == multi_threaded.distortion


def test_fit_accepts_any_memory_layout():
    points, weights = make_blobs(4), np.arange(480.0)[::2]
    expected = kmeans.fit(points, 4, weights=weights.copy(), init=points[:4], swaps=1)
    for variant in np.asfortranarray(points), points.repeat(2, 1)[:, ::2], points.astype(">f8"):
        variant.flags.writeable = False
        result = kmeans.fit(variant, 4, weights=weights, init=variant[:4], swaps=1)
        assert (result.centroids == expected.centroids).all()


def test_split_init_maximizes_gain_and_ignores_zero_weights():
    points = [[0], [1], [2], [3], [4], [5], [6], [7], [20], [999]]
    result = kmeans.fit(points, 2, weights=[1] * 9 + [0], max_iter=0)
    assert result.centroids.tolist() == [[3.5], [20]]


@pytest.mark.parametrize("k", [1, 2, 7, 20])
def test_split_tree_gives_labels_and_error_of_each_size(k):
    points, weights = make_blobs(6), np.arange(1.0, 241)
    tree = SplitTree.from_points(WeightedPoints(points, None), 20)
    labels = tree.get_labels(k)
    assert (labels == SplitTree.from_points(WeightedPoints(points, None), k).get_labels(k)).all()
    errors = ((points - kmeans.means(points, labels, k, weights)[labels]) ** 2).sum(1)
    assert tree.compute_errors(points, weights, 20)[k - 1] == pytest.approx(errors @ weights)


def test_fit_is_consistent_on_small_degenerate_inputs():
    generator = np.random.default_rng(0)
    for _ in range(300):
        point_count, dimension_count = generator.integers(1, 20), generator.integers(1, 12)
        points = generator.integers(0, 3, (point_count, dimension_count))
        weights = np.append(1, generator.choice([0, 1, 1e9], point_count - 1))
        result = kmeans.fit(points, generator.integers(point_count) + 1, weights=weights, swaps=7)
        distances = compute_squared_distances(points, result.centroids)
        np.testing.assert_allclose(
            distances[np.arange(point_count), result.labels], distances.min(1)
        )
        assert result.distortion == pytest.approx(np.average(distances.min(1), weights=weights))
