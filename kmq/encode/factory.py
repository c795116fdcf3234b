"""Creates the lossy candidates of a still: quantization, then enforcement of the local limits.

A candidate depends only on its `log_lambda` (see schedule.py) and on the quality whose limits it
keeps, never on the candidates before it.
"""

import logging
import time
from collections.abc import Callable

from kmq.encode.candidate import Candidate
from kmq.encode.constraints import ConstraintEnforcer
from kmq.encode.quantizer import Quantization, Quantizer
from kmq.encode.schedule import LambdaSchedule
from kmq.metrics.quality_metric import QualityMetric, to_quality
from kmq.options import QualityRange

logger = logging.getLogger(__name__)

REPAIRABLE_LOSS_FACTOR = 1.25  # times the allowed loss; repairs seldom win back more


class CandidateFactory:
    def __init__(
        self, quantizer: Quantizer, metric: QualityMetric, make_candidate: Callable[..., Candidate]
    ) -> None:
        """`make_candidate` takes a quantized image, and other fields of `Candidate` by keyword."""
        self.quantizer, self.metric, self._make_candidate = quantizer, metric, make_candidate
        self.schedule = LambdaSchedule(quantizer)
        self._enforcer = ConstraintEnforcer(quantizer, metric, 0)

    def create_for_target(self, log_lambda: float, quality: QualityRange) -> Candidate:
        """Enforce the limits of the target, unless only a lower lambda could reach that score.

        There is none below `log_lambda` 0, which then keeps the limits of its own score, provided
        that this is near the minimum quality.
        """
        start_time, (min_quality, target) = time.perf_counter(), quality
        quantized, score = self._quantize(log_lambda, target)
        is_near = 100 - score <= REPAIRABLE_LOSS_FACTOR * (100 - target)
        if log_lambda:
            is_worthwhile = is_near and not self._enforcer.is_banded(quantized.image)
        else:
            is_worthwhile, target = (
                score > min_quality - 1,
                target if is_near else to_quality(score),
            )
        candidate = self._finish(quantized, score, target if is_worthwhile else None, start_time)
        if log_lambda or not candidate.quality < min_quality <= to_quality(score):
            return candidate
        # The repairs cost the minimum quality, which an error's hint may have promised.
        deficit = 100 - self.metric.measure_local_quality(quantized.image, target)
        return self._make_candidate(
            quantized.image, known_score=score, local_quality_deficit=deficit
        )

    def create_for_size(self, log_lambda: float, expected_score: float) -> Candidate:
        """Enforce the limits of the score reached, or the tightest that suit `log_lambda`."""
        start_time = time.perf_counter()
        max_quality = self.schedule.get_max_quality(log_lambda)
        quantized, score = self._quantize(log_lambda, min(max_quality, expected_score))
        return self._finish(quantized, score, min(max_quality, to_quality(score)), start_time)

    def _quantize(self, log_lambda: float, quality: float) -> tuple[Quantization, float]:
        """Quantize within the tolerances of `quality`, and also return the score."""
        rd_lambda, color_count = self.schedule.get_point(log_lambda)
        enforcer = self._get_enforcer(quality)
        palette = enforcer.get_palette(color_count)
        quantized = self.quantizer.quantize(palette, rd_lambda, enforcer.tolerance)
        return quantized, self.metric.score(quantized.image)

    def _finish(
        self, quantized: Quantization, score: float, quality: float | None, start_time: float
    ) -> Candidate:
        """Enforce the limits of `quality`, if any, on `quantized`, and log the candidate."""
        repaired, deficit = quantized, 0.0
        if quality is not None:
            repaired, deficit = self._get_enforcer(quality).enforce_limits(quantized)
        candidate = self._make_candidate(
            repaired.image,
            known_score=score if repaired is quantized else self.metric.score(repaired.image),
            checked_quality=max(0, quality or 0),
            local_quality_deficit=deficit,
        )
        if logger.isEnabledFor(logging.INFO):  # the size and the effective quality are costly
            logger.info(
                "candidate: λ %.3g, %d colours, score %.1f, effective %.1f, %d bytes, %d ms",
                *(quantized.rd_lambda, candidate.image.color_count, candidate.score),
                *(candidate.effective_quality, candidate.size),
                1000 * (time.perf_counter() - start_time),
            )
        return candidate

    def _get_enforcer(self, quality: float) -> ConstraintEnforcer:
        if self._enforcer.quality != quality:
            self._enforcer = ConstraintEnforcer(self.quantizer, self.metric, quality)
        return self._enforcer
