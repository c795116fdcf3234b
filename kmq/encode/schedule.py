"""Maps the search variable `log_lambda` to a lambda, a colour count and a predicted loss.

`log_lambda` is log(rd_lambda ÷ min_lambda), so 0 gives the highest fidelity. Loss is 100 − score.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from kmq.arrays import FloatArray
from kmq.encode.quantizer import Quantizer
from kmq.encode.root_finder import PriorCurve
from kmq.tuning import MIN_LAMBDA

_MAX_LAMBDA = 1e7  # at which a single colour is optimal
_LAMBDA_PER_SQUARED_LOSS = 0.8
_COLOR_DECAY_LENGTH = 1.3  # without a rate model, this much log_lambda divides the colours by e


class Features(NamedTuple):
    """The predictor's inputs, with one array element for each `log_lambda`."""

    palette_errors: FloatArray  # mean per pixel
    rd_lambdas: FloatArray
    non_repeated_fraction: float
    max_loss: float  # that the enforced limits allow
    relative_size: float  # up to 1; the score weights the scales of a small image differently
    is_kmq: bool


class ScorePredictor(NamedTuple):
    """A power-law model of the loss, from which a search starts. A benchmark script fits it."""

    scale: float
    error_per_lambda: float
    error_power: float
    lambda_power: float
    max_loss_power: float
    size_power: float
    kmq_factor: float

    def predict_log_losses(self, features: Features) -> FloatArray:
        errors, rd_lambdas, non_repeated_fraction, max_loss, relative_size, is_kmq = features
        errors = errors + self.error_per_lambda * rd_lambdas * non_repeated_fraction + 1e-3
        losses = self.scale * errors**self.error_power * rd_lambdas**self.lambda_power
        losses *= max_loss**self.max_loss_power * relative_size**self.size_power
        log_losses: FloatArray = np.log(losses * self.kmq_factor**is_kmq)
        return log_losses


PHOTO_PREDICTOR = ScorePredictor(2.19, 8.31, 0.44, 0, 0.02, 0, 0.91)
GRAPHIC_PREDICTOR = ScorePredictor(2.99, 0.19, 0.43, 0.03, 0.1, 0.16, 0.95)


class LambdaSchedule:
    def __init__(self, quantizer: Quantizer) -> None:
        self.quantizer, self.config = quantizer, quantizer.config
        non_repeated_fraction = quantizer.stats.non_repeated_count / quantizer.stats.pixel_count
        self.size_slope = 0.1 + 0.25 * non_repeated_fraction**2  # the size falls as this power of λ
        min_error = quantizer.palettes.min_typical_error
        self.min_lambda = MIN_LAMBDA + self.config.tuning.min_lambda_factor * min_error
        if self.config.has_rate_model:
            self.max_log_lambda = math.log(_MAX_LAMBDA / self.min_lambda)
        elif self.config.fixed_palette is None:
            self.max_log_lambda = _COLOR_DECAY_LENGTH * math.log(self.config.max_colors)
        else:  # neither lambda nor the colour count can vary
            self.max_log_lambda = 0

    def predict_log_losses(
        self, quality: float, log_lambdas: FloatArray | None = None
    ) -> PriorCurve:
        """Return log losses under the limits of `quality`, by default at each lambda it allows."""
        if log_lambdas is None:
            log_lambdas = np.linspace(0, self.get_max_log_lambda(quality), 40)
        predictor = PHOTO_PREDICTOR if self.quantizer.stats.is_photo else GRAPHIC_PREDICTOR
        log_losses = predictor.predict_log_losses(self.extract_features(log_lambdas, quality))
        return PriorCurve(log_lambdas, log_losses + 1e-3 * log_lambdas)  # strictly increasing

    def extract_features(self, log_lambdas: FloatArray, quality: float) -> Features:
        pixel_count, non_repeated_count, *_ = self.quantizer.stats
        color_counts = self.get_color_counts(log_lambdas).astype(int)
        return Features(
            self.quantizer.palettes.errors[color_counts - 1] / pixel_count,
            self.get_lambdas(log_lambdas),
            (non_repeated_count + 1) / pixel_count,
            100 - quality,
            min(1, pixel_count / 100_000),
            self.config.kernel == "context",
        )

    def get_max_log_lambda(self, quality: float) -> float:
        """Return the log_lambda above which the limits of `quality` stop the size from falling."""
        if not self.config.has_rate_model:
            return self.max_log_lambda
        rd_lambda = _LAMBDA_PER_SQUARED_LOSS * (100 - quality) ** 2
        return min(self.max_log_lambda, max(0, math.log(rd_lambda / self.min_lambda)))

    def get_max_quality(self, log_lambda: float) -> float:
        """Return the highest quality that suits `log_lambda`: see `get_max_log_lambda`."""
        rd_lambda = self.get_point(log_lambda)[0] * self.config.has_rate_model
        return round(100 - math.sqrt(rd_lambda / _LAMBDA_PER_SQUARED_LOSS), 3)

    def list_log_lambdas(self) -> FloatArray:
        """Return the grid of a size search, whose steps change a score by about 2 points.

        Where limits decide the size, the grid has the maximum lambda of each round quality.
        """
        if not self.config.has_rate_model:
            grid = np.linspace(0, self.max_log_lambda, 100)
            return grid[np.diff(self.get_color_counts(grid), prepend=0).nonzero()]
        losses = [np.geomspace(0.1, 15, 116), np.arange(15, 30, 1.25), np.arange(30, 100, 2.5)]
        losses.append(np.geomspace(100, math.sqrt(_MAX_LAMBDA), 16))
        rd_lambdas = _LAMBDA_PER_SQUARED_LOSS * np.concatenate(losses) ** 2
        return np.unique(np.log(rd_lambdas / self.min_lambda).clip(0))

    def get_point(self, log_lambda: float) -> tuple[float, int]:
        """Return the lambda and the colour count at `log_lambda`."""
        log_lambdas = np.array([log_lambda])
        return float(self.get_lambdas(log_lambdas)[0]), int(self.get_color_counts(log_lambdas)[0])

    def get_lambdas(self, log_lambdas: FloatArray) -> FloatArray:
        rd_lambdas: FloatArray = self.min_lambda * np.exp(log_lambdas * self.config.has_rate_model)
        return rd_lambdas

    def get_color_counts(self, log_lambdas: FloatArray) -> FloatArray:
        if self.config.has_rate_model:
            return self.quantizer.palettes.choose_color_counts(self.get_lambdas(log_lambdas))
        counts = np.rint(self.config.max_colors * np.exp(-log_lambdas / _COLOR_DECAY_LENGTH))
        return np.array(counts.clip(1))
