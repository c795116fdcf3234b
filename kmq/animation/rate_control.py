"""One lossy pass over an animation, with lambda adapted per frame to hold a target quality."""

import logging
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kmq.animation.canvas import OutputCanvas
from kmq.animation.frame_encoder import FrameEncoder, FrameParams
from kmq.animation.pass_result import PassAccumulator, PassResult
from kmq.animation.repair import FrameEncoding, FrameRepairer, ScoredFrame, estimate_lambda
from kmq.animation.scenes import PassPlan
from kmq.animation.source import FrameSource
from kmq.animation.temporal_filter import FilteredFrame, filter_frames
from kmq.arrays import FloatArray
from kmq.encode.constraints import ConstraintEnforcer
from kmq.encode.quantizer import Quantizer
from kmq.image import Palette, RgbaImage, as_packed_rgba, from_packed_rgba
from kmq.metrics.quality_metric import IncrementalQualityMetric, QualityMetric
from kmq.metrics.tolerance import compute_quality_deficit
from kmq.options import Options
from kmq.palette.pixel_statistics import ImageStats
from kmq.parallel import read_ahead

logger = logging.getLogger(__name__)

_KEYFRAME_ROUNDS = 3  # to find lambda on a blank canvas
_LAMBDA_TOLERANCE = 1.35  # the factor by which it may then be off
_GAIN, _MAX_GAIN = 3, 0.6  # of the lambda feedback, per fraction of the pixels updated


def run_lossy_pass(
    source: FrameSource, plan: PassPlan, should_abort: Callable[[], bool] = lambda: False
) -> PassResult:
    """Encode `source` by `plan`. After a missed target, truncate the result if `should_abort()`."""
    start_time = time.perf_counter()
    canvas = OutputCanvas(source.animation, source.options, has_global_palette=True)
    encoder, accumulator = FrameEncoder(canvas, plan.config), PassAccumulator()
    controller = _RateController(encoder, plan, source.options)
    median_seconds = float(sorted(durations := source.animation.durations)[len(durations) // 2])
    noise_scale = 0 if source.options.method == "classic" else math.sqrt(plan.rd_lambda)
    palette, quality, target_quality = plan.palettes[0], source.options.quality, plan.target_quality
    min_quality = min(quality.min_quality, 99.9) if quality else 0
    frames = filter_frames(iter(source), median_seconds, noise_scale)
    for index, analysis in enumerate(read_ahead(map(controller.analyze_frame, frames))):
        palette = plan.palettes.get(index, palette)
        candidate, score, deficit = controller.encode_frame(analysis, palette)
        encoder.accept_candidate(candidate, analysis.frame)
        palette = candidate.palette
        if score is not None:
            message = "frame %d: %d colours, score %.1f, next λ %.3g"
            logger.info(message, index + 1, len(palette.colors), score, controller.rd_lambda)
        if min_quality and (target_quality is None or target_quality < min_quality):
            # The limits of `min_quality` were not enforced, so measure them.
            deficit = compute_quality_deficit(
                analysis.metric.measure_error_ratios(candidate.image, min_quality), min_quality
            )
        accumulator.add_frame(analysis.frame.source, candidate.image, score, deficit)
        has_missed = target_quality is not None and not accumulator.is_acceptable(target_quality)
        if accumulator.first_image and has_missed and should_abort():
            break
    result = accumulator.finish(canvas, source)
    figures = result.frame_count, result.quality, result.size, time.perf_counter() - start_time
    logger.info("pass: %d frames, quality %.1f, %d bytes, %.1f s", *figures)
    return result


class _FrameAnalysis(NamedTuple):
    """Data that depends only on the source frame, so that another thread can compute it ahead."""

    frame: FilteredFrame
    quantizer: Quantizer
    block_weights: FloatArray
    metric: QualityMetric


class _RateController:
    """Keeps `rd_lambda` at the value at which frames just reach the target quality."""

    def __init__(self, encoder: FrameEncoder, plan: PassPlan, options: Options) -> None:
        self.encoder, self.config = encoder, plan.config
        self.rd_lambda, self.target_quality = plan.rd_lambda, plan.target_quality
        self.checks_limits = plan.target_quality is not None or options.quality is not None
        self.repairer = FrameRepairer(plan.config, options)
        self.metrics, self.fitted_metrics = IncrementalQualityMetric(), IncrementalQualityMetric()

    def analyze_frame(self, frame: FilteredFrame) -> _FrameAnalysis:
        pixels = from_packed_rgba(frame.source.packed_rgba)
        image = RgbaImage(pixels, frame.source.image.metadata)
        quantizer = Quantizer(image, ImageStats.from_pixels(pixels), self.config)
        metric = self.metrics.get_metric(frame.source.image)
        if self.checks_limits:
            metric.get_sensitivity_maps()
        return _FrameAnalysis(frame, quantizer, quantizer.get_block_weights(), metric)

    def encode_frame(self, analysis: _FrameAnalysis, palette: Palette) -> ScoredFrame:
        """Encode one frame with `palette`, to the target quality if there is one."""
        frame, quantizer, block_weights, metric = analysis
        params = FrameParams(palette, self.rd_lambda, block_weights)
        fitted, target = quantizer.image, self.target_quality
        if target is None:
            return ScoredFrame(self.encoder.encode_frame(frame, params))
        if np.array_equal(frame.source.packed_rgba, as_packed_rgba(metric.source.pixels)) or (
            metric.score(fitted) > target and not metric.measure_error_ratios(fitted, target).any()
        ):
            return self._encode_to_quality(analysis, params, target)
        # No lambda recovers the alpha that was discarded, so compare with the fitted frame instead.
        analysis = analysis._replace(metric=self.fitted_metrics.get_metric(fitted))
        candidate = self._encode_to_quality(analysis, params, target).candidate
        deficit = compute_quality_deficit(
            metric.measure_error_ratios(candidate.image, target), target
        )
        return ScoredFrame(candidate, None, deficit)

    def _encode_to_quality(
        self, analysis: _FrameAnalysis, params: FrameParams, target_quality: float
    ) -> ScoredFrame:
        """Encode the frame, update `rd_lambda` from its score, and repair it if it falls short."""
        (frame, quantizer, _, metric), initial_lambda = analysis, params.rd_lambda
        params = params._replace(enforcer=ConstraintEnforcer(quantizer, metric, target_quality))
        for remaining in reversed(range(_KEYFRAME_ROUNDS if self.encoder.canvas.is_blank else 1)):
            candidate = self.encoder.encode_frame(frame, params)
            score = metric.score(candidate.image)
            factor = estimate_lambda(params, score, target_quality) / params.rd_lambda
            if not remaining or 1 / _LAMBDA_TOLERANCE < factor < _LAMBDA_TOLERANCE:
                break
            params = params._replace(rd_lambda=params.rd_lambda * factor)
        updated_fraction = np.count_nonzero(candidate.update_mask) / candidate.update_mask.size
        self.rd_lambda = params.rd_lambda * factor ** min(_MAX_GAIN, _GAIN * updated_fraction)
        # If the palette caused the miss, later frames need no lower lambda.
        reset_lambda = max(self.rd_lambda, initial_lambda)
        encoding = FrameEncoding(self.encoder, frame, params, candidate)
        result = self.repairer.repair(encoding, score, reset_lambda)
        if self.repairer.has_new_palette:
            self.rd_lambda = reset_lambda
        return result
