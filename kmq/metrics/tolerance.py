"""The six local error limits of a quality (see docs/quality.md), and per-pixel tolerances.

A tolerance bounds each pixel's error so that a result meets `dot`, `line` and `shade`. The
*normalised error* is the squared error divided by the squared tolerance, so 1 is the limit. It is
measured on the perceptual axes, which only approximate CIELAB; `enforce_tolerance` corrects the few
pixels that still exceed a limit.
"""

from typing import NamedTuple, Self

import numpy as np

from kmq.arrays import FloatArray, UInt8Array
from kmq.color import LUMA
from kmq.metrics.color_space import ColorSpace, apply_lab_curve
from kmq.metrics.source_analysis import LINE_CONTRASTS, get_line_class, is_near_flat, is_noise_free
from kmq.metrics.tiles import BACKGROUNDS

SPOT, PATCH, BAND, DOT, LINE, SHADE = range(6)
LIMIT_NAMES = "spot", "patch", "band", "dot", "line", "shade"
_POINTS_PER_LAB_UNIT = np.array([1, 3, 7.5, 1.5, 10, 20], np.float32)  # by limit
_LIMIT_SCALE = 0.995  # safety factor, because other programs round differently
_LINE_FRACTION = 0.7  # of its contrast: the error allowed to a line and to each of its sides
_CHROMA_PER_LIGHTNESS = 1.3  # CIELAB distance of a chroma step, relative to a luma step
_MAX_CHROMA_RATIO = 4  # to the lightness tolerance, where only lightness has a limit
_SUBFRAME_SCALE = 0.85  # applied to each radius
_RADIUS_SCALE = 0.995  # safety factor for rounding
_ALL_FLAGS = np.arange(256)
_STEPS_PER_LEVEL = LUMA.sum() / np.linalg.norm(LUMA)  # along the luma axis, per 8-bit level


def get_error_limits(quality: float) -> FloatArray:
    """Return the limits of spot, patch, band, dot, line and shade at `quality`, in CIELAB units."""
    return np.float32((100 - min(quality, 99.9)) * _LIMIT_SCALE) / _POINTS_PER_LAB_UNIT


def compute_quality_deficit(error_ratios: FloatArray, quality: float) -> float:
    """Return 0 if no ratio exceeds 1, else 100 minus the highest quality that they satisfy."""
    max_ratio = float(error_ratios.max())
    return max_ratio * (100 - quality) if max_ratio > 1 else 0


class Tolerance(NamedTuple):
    sensitivity_map: UInt8Array  # (height, width) flags of the source; see sensitivity.pxd
    inverse_squared_tolerance: FloatArray  # (256, 2) by flags: lightness, chroma; 0 is no limit
    slopes: FloatArray  # (257,) by luma: squared CIELAB units per step on the perceptual axes

    @classmethod
    def from_map(cls, sensitivity_map: UInt8Array, space: ColorSpace, quality: float) -> Self:
        radii = get_dot_radii(quality)
        # A line class extends up to the next class. Constraining fainter lines costs many bytes.
        is_strong = np.append(LINE_CONTRASTS[1:], np.inf) > get_error_limits(quality)[LINE]
        is_limited = is_near_flat(_ALL_FLAGS) & is_strong[get_line_class(_ALL_FLAGS)]
        line_limits = np.where(is_limited, get_line_radii(quality, _LINE_FRACTION), np.inf)
        lightness = np.minimum.reduce([radii, line_limits, get_shade_radii(quality, 1)])
        chroma = np.minimum(radii, _MAX_CHROMA_RATIO * lightness) / _CHROMA_PER_LIGHTNESS
        inverse_squares = np.column_stack([lightness, chroma]) ** -2.0
        return cls(sensitivity_map, inverse_squares.astype(np.float32), _compute_slopes(space))

    def crop_to_subframe(self, rect: tuple[slice, slice]) -> Self:
        """Crop to `rect` and tighten slightly, as a frame's pixels target their temporal mean."""
        scales = self.inverse_squared_tolerance / np.float32(_SUBFRAME_SCALE**2)
        return type(self)(np.ascontiguousarray(self.sensitivity_map[rect]), scales, self.slopes)


def get_dot_radii(quality: float) -> FloatArray:
    """Return the CIELAB error that `dot` allows for each of the 256 sensitivity flag values."""
    return np.where(
        is_near_flat(_ALL_FLAGS), _RADIUS_SCALE * get_error_limits(quality)[DOT], np.inf
    )


def get_line_radii(quality: float, fraction: float) -> FloatArray:
    """Return, by flag value, `fraction` of the line's contrast or of the `line` limit if larger.

    With `fraction` 0.25, no line can lose half its contrast. A pixel's flags hold the faintest of
    its lines, so even a line below the limit gets a radius.
    """
    radii = fraction * np.maximum(LINE_CONTRASTS, get_error_limits(quality)[LINE])
    return np.where(LINE_CONTRASTS > 0, _RADIUS_SCALE * radii, np.inf)[get_line_class(_ALL_FLAGS)]


def get_shade_radii(quality: float, fraction: float) -> FloatArray:
    """Return, by flag value, `fraction` of the `shade` limit. At 1, no mean can exceed it."""
    radius = _RADIUS_SCALE * fraction * get_error_limits(quality)[SHADE]
    return np.where(is_noise_free(_ALL_FLAGS), radius, np.inf)


def _compute_slopes(space: ColorSpace) -> FloatArray:
    """Return `Tolerance.slopes`. The last is for partial alpha, which may show any luma."""
    lightness = 116 * apply_lab_curve(np.array(space.curves[1], float))
    # Take the running maximum: a dark pixel with a large error crosses the steepest levels.
    slopes = np.maximum.accumulate(np.diff(lightness)[::-1])[::-1] / _STEPS_PER_LEVEL
    return np.array(np.append(slopes, slopes[int(BACKGROUNDS[0])]) ** 2, np.float32)
