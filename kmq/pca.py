"""Principal component analysis. Samples are rows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from kmq.arrays import FloatArray
from kmq.kmeans import to_matrix

__all__ = ["Model", "fit", "normalize"]


@dataclass(frozen=True, eq=False)
class Model:
    mean: FloatArray
    scale: FloatArray  # divisor of each centred feature; all ones unless standardized
    components: FloatArray  # unit row vectors, in order of decreasing variance
    variances: FloatArray  # variance along each component
    variance_retained: float  # fraction of the total variance, from 0 to 1

    def project(self, points: ArrayLike) -> FloatArray:
        """Return the component coordinates of one sample, or of each row of `points`."""
        centered = _to_array(points, len(self.mean), "points") - self.mean
        return centered / self.scale @ self.components.T

    def recover(self, projected: ArrayLike) -> FloatArray:
        """Reconstruct samples, in their original units, from the coordinates `projected`."""
        coordinates = _to_array(projected, len(self.components), "projected points")
        return coordinates @ self.components * self.scale + self.mean


def normalize(points: ArrayLike) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return `points` with zero mean and unit sample standard deviation, the mean and the scale.

    A constant feature becomes 0, and its scale is 1.
    """
    matrix = to_matrix(points, "points").astype(np.float64, copy=False)
    # The mean of a constant feature has rounding error, which the division would amplify.
    is_constant = (matrix == matrix[0]).all(0)
    mean = np.where(is_constant, matrix[0], matrix.mean(0))
    centered = matrix - mean
    scale = np.where(is_constant, 1, np.sqrt((centered**2).sum(0) / max(1, len(matrix) - 1)))
    return centered / scale, mean, scale


def fit(
    points: ArrayLike, components: int | float | None = None, standardize: bool = False
) -> Model:
    """Compute the principal components of `points` from the covariance XᵀX/m.

    `components` is a count, a float fraction of the variance to retain, or None for all.
    """
    centered, mean, scale = normalize(points)
    if not standardize:
        centered, scale = centered * scale, np.ones_like(scale)
    sample_count, feature_count = centered.shape
    # XXᵀ has the same non-zero eigenvalues as XᵀX, so solve whichever is smaller.
    is_wide = feature_count > sample_count
    gram = centered @ centered.T if is_wide else centered.T @ centered
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    variances = np.maximum(eigenvalues[::-1], 0) / sample_count
    cumulative = np.cumsum(variances)
    fractions = cumulative / cumulative[-1] if cumulative[-1] > 0 else np.ones_like(cumulative)
    count = _resolve_component_count(components, fractions)
    axes = eigenvectors[:, ::-1][:, :count]
    if is_wide:  # QR also yields unit vectors for directions of zero variance
        axes = np.linalg.qr(centered.T @ axes)[0]
    signs = np.sign(axes[np.abs(axes).argmax(0), np.arange(count)])
    return Model(mean, scale, (axes * signs).T, variances[:count], float(fractions[count - 1]))


def _resolve_component_count(components: int | float | None, fractions: FloatArray) -> int:
    if components is None:
        return len(fractions)
    if isinstance(components, float | np.floating):
        if not 0 < components <= 1:
            raise ValueError(f"a variance fraction must be in (0, 1], not {components}")
        return int(np.searchsorted(fractions, components - 1e-12)) + 1
    if not 1 <= components <= len(fractions):
        raise ValueError(f"components must be from 1 to {len(fractions)}, not {components}")
    return components


def _to_array(values: ArrayLike, column_count: int, name: str) -> FloatArray:
    array = np.asarray(values, np.float64)
    if array.shape[-1:] != (column_count,):
        raise ValueError(f"{name} must have {column_count} columns, not shape {array.shape}")
    return array
