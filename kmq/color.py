"""Colour conversions and distances, in premultiplied RGBA, where averaging is linear."""

import re

import numpy as np
from numpy.typing import NDArray

from kmq.arrays import FloatArray, UInt8Array

LUMA = np.array([0.28, 0.62, 0.10])
_PREMULTIPLIERS = np.where([True, True, True, False], np.arange(256)[:, None] / 255, 1)  # by alpha


def premultiply(rgba: UInt8Array) -> FloatArray:
    colors: FloatArray = _PREMULTIPLIERS.take(rgba[:, 3], 0) * rgba
    return colors


def unpremultiply(colors: FloatArray) -> UInt8Array:
    alpha = colors[:, 3]
    straight = colors * (255 / np.maximum(alpha, 0.5) * (alpha > 0.5))[:, None]
    straight[:, 3] = alpha
    rgba: UInt8Array = np.minimum(np.maximum(np.rint(straight), 0), 255).astype(np.uint8)
    return rgba


def to_hex(rgba: UInt8Array) -> str:
    return "#" + rgba[: 3 if rgba[3] == 255 else 4].tobytes().hex()


def from_hex(text: str) -> list[int] | None:
    """Parse 3, 4, 6 or 8 hex digits, with an optional #, into RGBA. Return None if invalid."""
    match = re.fullmatch(r"#?([0-9a-f]{3,4}|[0-9a-f]{6}|[0-9a-f]{8})", text.strip().lower())
    if not match:
        return None
    digits = match[1] if len(match[1]) > 4 else "".join(digit * 2 for digit in match[1])
    return [*bytes.fromhex(digits), 255][:4]


def is_gray(colors: UInt8Array) -> NDArray[np.bool]:
    gray: NDArray[np.bool] = (colors[:, 0] == colors[:, 1]) & (colors[:, 1] == colors[:, 2])
    return gray


def round_colors(means: FloatArray, opaque: NDArray[np.bool], gray: NDArray[np.bool]) -> UInt8Array:
    """Convert premultiplied `means` to RGBA. Only `opaque` rows get alpha 255; `gray` are grey."""
    means = means.copy()
    np.copyto(means.T[:3], means[:, :3] @ LUMA, where=gray)
    colors = unpremultiply(means)
    colors[:, 3] = np.where(opaque, 255, np.minimum(colors[:, 3], 254))
    return colors


def has_partial_alpha(rgba: UInt8Array) -> bool:
    return bool((rgba[..., 3] + np.uint8(1) > 1).any())


def threshold_alpha(rgba: UInt8Array) -> UInt8Array:
    """Return `rgba` with binary alpha: opaque from 128 up, otherwise RGBA 0."""
    result: UInt8Array = (rgba | np.array([0, 0, 0, 255], np.uint8)) * (rgba[..., 3:] >= 128)
    return result


def to_linear(encoded: FloatArray) -> FloatArray:
    """Convert sRGB to linear RGB, both from 0 to 1."""
    return np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)


def compute_perceptual_axes(luma: FloatArray) -> FloatArray:
    """Return a 4×4 matrix from premultiplied RGBA to luma, two chromas (0 for grey) and alpha."""
    chroma = np.eye(3) - luma
    variances, directions = np.linalg.eigh(chroma.T @ chroma)
    luma_axis = luma / np.linalg.norm(luma)
    return _add_alpha_axis(np.column_stack([luma_axis, directions[:, 1:] * variances[1:] ** 0.5]))


def _add_alpha_axis(axes: FloatArray) -> FloatArray:
    """Extend `axes` so that a distance is the RMS of those over black and over white."""
    white = axes.sum(0)
    return np.block([[axes, np.zeros((3, 1))], [-white / 2, np.linalg.norm(white) / 2]])


# Matrices from premultiplied RGBA to points. The last axis is alpha.
RGB_AXES = _add_alpha_axis(np.eye(3))
PERCEPTUAL_AXES = compute_perceptual_axes(LUMA)  # distances are close to those in RGB
OPAQUE_GAP = 3.0  # offset of opaque colours along the alpha axis


def compute_squared_distances(points: FloatArray, others: FloatArray) -> FloatArray:
    distances: FloatArray = (points**2).sum(1)[:, None] + (others**2).sum(1) - 2 * points @ others.T
    return distances


def to_points(colors: FloatArray, axes: FloatArray) -> FloatArray:
    """Project premultiplied `colors` onto `axes`, offsetting opaque ones by `OPAQUE_GAP`."""
    points: FloatArray = colors @ axes
    points[:, 3] += OPAQUE_GAP * (colors[:, 3] > 254.5)
    return points


def from_points(points: FloatArray, axes: FloatArray) -> FloatArray:
    colors: FloatArray = np.minimum(points, [np.inf] * 3 + [255 * axes[3, 3]]) @ np.linalg.inv(axes)
    return colors
