"""The public PCA API."""

import numpy as np
import pytest

from kmq import pca


def make_correlated_points(sample_count, feature_count):
    generator = np.random.default_rng(0)
    return (
        generator.normal(size=(sample_count, feature_count))
        @ generator.normal(size=(feature_count, feature_count))
        + 5
    )


def test_pca_matches_known_values(corpus):
    from scipy.io import loadmat

    points = loadmat(corpus / "course" / "ex7data1.mat")["X"]
    model = pca.fit(points, 1, standardize=True)
    projected = model.project(points)
    np.testing.assert_allclose(abs(model.components[0]), [0.707107, 0.707107], atol=1e-6)
    np.testing.assert_allclose(abs(projected[0]), [1.481274], atol=1e-6)
    recovered = (model.recover(projected)[0] - points.mean(0)) / points.std(0, ddof=1)
    np.testing.assert_allclose(recovered, [-1.047419, -1.047419], atol=1e-6)


@pytest.mark.parametrize("shape", [(50, 6), (8, 40)])
def test_components_are_covariance_eigenvectors(shape):
    points = make_correlated_points(*shape)
    model = pca.fit(points, 4)
    eigenvalues, eigenvectors = np.linalg.eigh(np.cov(points.T, bias=True))
    np.testing.assert_allclose(model.variances, eigenvalues[::-1][:4])
    np.testing.assert_allclose(
        abs(model.components @ eigenvectors[:, ::-1][:, :4]), np.eye(4), atol=1e-8
    )
    residual_variance = ((model.recover(model.project(points)) - points) ** 2).sum(1).mean()
    assert model.variance_retained == pytest.approx(1 - residual_variance / eigenvalues.sum())


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("shape", [(50, 6), (8, 40), (1, 3)])
def test_recover_inverts_project_with_all_components(shape, standardize):
    points = make_correlated_points(*shape)
    model = pca.fit(points, standardize=standardize)
    np.testing.assert_allclose(model.recover(model.project(points)), points)
    np.testing.assert_allclose(model.components @ model.components.T, np.eye(min(shape)), atol=1e-9)


def test_normalize_uses_sample_deviation_and_handles_constant_feature():
    normalized, mean, scale = pca.normalize([[1, 0.1], [2, 0.1], [3, 0.1]])
    assert normalized.tolist() == [[-1, 0], [0, 0], [1, 0]]
    assert (mean.tolist(), scale.tolist()) == ([2, 0.1], [1, 1])


def test_variance_fraction_selects_fewest_components():
    points = make_correlated_points(60, 10)
    model = pca.fit(points, 0.9)
    assert (
        pca.fit(points, len(model.components) - 1).variance_retained
        < 0.9
        <= model.variance_retained
    )
    assert len(pca.fit(points, 1.0).components) == 10


def test_pca_handles_far_more_features_than_samples():
    points = np.random.default_rng(0).integers(0, 256, (10, 300_000), np.uint8)
    assert pca.fit(points, 3).project(points[0]).shape == (3,)


@pytest.mark.parametrize("components", [0, 7, 1.5, 0.0])
def test_invalid_component_count_is_rejected(components):
    with pytest.raises(ValueError, match="must be"):
        pca.fit(make_correlated_points(20, 6), components)
