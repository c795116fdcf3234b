"""Bracketed secant root finder for an increasing function that is expensive to evaluate.

The function may be noisy, with steps and plateaus. The caller evaluates it, and passes in all the
points so far to obtain the next x.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kmq.arrays import FloatArray

_MIN_SLOPE, _MAX_SLOPE = 0.3, 6  # of measured against prior values; anything beyond is noise
_MIN_PRIOR_DELTA = 0.02  # closer prior values give no usable slope


class Point(NamedTuple):
    x: float
    value: float
    too_high: bool  # True if the root is below `x`
    min_step: float = 0  # to the next x, for when `value` understates the distance


class PriorCurve(NamedTuple):
    """A piecewise linear estimate of the function. Both arrays must be increasing."""

    xs: FloatArray
    values: FloatArray

    @classmethod
    def from_slope(cls, min_x: float, max_x: float, slope: float) -> PriorCurve:
        xs = np.array([min_x, max_x], float)
        return cls(xs, slope * xs)

    def evaluate(self, x: float) -> float:
        return float(np.interp(x, self.xs, self.values))

    def invert(self, value: float) -> float:
        """Return the x at which the curve reaches `value`."""
        return float(np.interp(value, self.values, self.xs))


def find_bracket(points: Sequence[Point]) -> tuple[float, float]:
    """Return the highest x known not to be too high, and the lowest that is; ±inf if unknown."""
    lower = max((point.x for point in points if not point.too_high), default=-math.inf)
    upper = min((point.x for point in points if point.too_high), default=math.inf)
    return lower, upper


class RootFinder(NamedTuple):
    """Search parameters. If `target_value` is None, it brackets by equal steps, then bisects.

    That takes more evaluations, but two searches then try the same xs until an outcome differs.
    """

    prior: PriorCurve  # its first and last x bound the search
    target_value: float | None
    resolution: float  # stop at this bracket width
    max_step: float

    def choose_next_x(self, points: Sequence[Point]) -> float | None:
        """Return the next x to evaluate, or None if the search has converged or hit a bound."""
        lower, upper = find_bracket(points)
        if upper - lower <= self.resolution:
            return None
        last = points[-1]
        x = last.x + max(last.min_step, self._estimate_distance(points)) * (-1) ** last.too_high
        if math.isfinite(upper - lower) and (self.target_value is None or not lower < x < upper):
            x = (lower + upper) / 2
        elif not lower < x < upper:
            x = upper - self.resolution if last.too_high else lower + self.resolution
        x = float(min(self.prior.xs[-1], max(self.prior.xs[0], x)))
        return x if lower < x < upper else None

    def _estimate_distance(self, points: Sequence[Point]) -> float:
        """Return how far the root is from the last point, on its side of it, up to `max_step`."""
        last = points[-1]
        if self.target_value is None:
            return self.max_step
        correction = (self.target_value - last.value) / self._estimate_slope(points)
        root = self.prior.invert(self.prior.evaluate(last.x) + correction)
        return min(self.max_step, last.x - root if last.too_high else root - last.x)

    def _estimate_slope(self, points: Sequence[Point]) -> float:
        """Return Δvalue ÷ Δprior of the last two consecutive points that are far enough apart."""
        for previous, point in reversed([*pairwise(points)]):
            delta = self.prior.evaluate(point.x) - self.prior.evaluate(previous.x)
            if abs(delta) > _MIN_PRIOR_DELTA:
                return min(_MAX_SLOPE, max(_MIN_SLOPE, (point.value - previous.value) / delta))
        return 1
