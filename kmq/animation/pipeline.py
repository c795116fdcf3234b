"""Compression of one animation, in as many encoding passes as its target needs."""

import math
from collections.abc import Callable

from kmq.animation.lossless import find_global_palette, run_lossless_pass
from kmq.animation.pass_result import PassResult
from kmq.animation.rate_control import run_lossy_pass
from kmq.animation.result import AnimatedResult
from kmq.animation.scenes import PassPlanner
from kmq.animation.source import FrameSource
from kmq.arrays import UInt8Array
from kmq.encode.root_finder import Point, PriorCurve, RootFinder
from kmq.encode.targets import encode_to_target, get_max_colors
from kmq.image import Animation
from kmq.lazy import cached_property
from kmq.options import Options, QualityRange
from kmq.palette.indexing import MAX_DRAWING_COLORS

_LOG_LOSS_RANGE = math.log(0.3), math.log(3000)  # loss is 100 − target quality
_LOSS_RESOLUTION = 0.03  # in log loss
_INITIAL_LOSS = 25
_SIZE_SLOPE = 0.5  # the size falls as about this power of the loss
_TARGET_FILL = 0.96  # of `max_size`
_ACCEPTED_FILLS = 0.93, 0.93, 0.88, 0.8, 0.7, 0  # of `max_size`, after each pass
_COLOR_RESOLUTION = 0.13  # in log colour count: about an eighth of the colours


def compress_animation(animation: Animation, options: Options) -> AnimatedResult:
    """Compress `animation`. Raise `UnmetError` if the quality or size in `options` is unmet."""
    encoder = AnimationEncoder(FrameSource(animation, options))
    return AnimatedResult(encode_to_target(encoder, options), options)


class AnimationEncoder:
    """The `targets.Encoder` for an animation."""

    def __init__(self, source: FrameSource) -> None:
        self.source, self.options = source, source.options
        self.max_colors = get_max_colors(self.options)

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(self.source.alpha_notes)

    @cached_property
    def planner(self) -> PassPlanner:
        return PassPlanner(self.source)

    @cached_property
    def global_palette(self) -> UInt8Array | None:
        return find_global_palette(self.source, self.max_colors)

    @cached_property
    def _lossless(self) -> PassResult | None:
        return self._try_lossless(None)

    def _try_lossless(self, max_size: int | None) -> PassResult | None:
        if self.options.palette and self.global_palette is None:
            return None
        return run_lossless_pass(self.source, self.max_colors, self.global_palette, max_size)

    def encode_lossless(self) -> PassResult | None:
        return self._lossless

    def encode_fixed(self) -> PassResult:
        if self._lossless:
            return self._lossless
        return run_lossy_pass(self.source, self.planner.plan(self.max_colors, None))

    def encode_to_quality(self, quality: QualityRange) -> PassResult:
        result = self._encode_lossy(quality.target_quality, lambda: self._lossless is not None)
        if not result.is_acceptable(quality.target_quality):
            return self._lossless or result
        is_drawing = find_global_palette(self.source, MAX_DRAWING_COLORS) is not None
        return (self._try_lossless(result.size) if is_drawing else None) or result

    def encode_to_size(self, max_size: int) -> PassResult:
        """Search the target quality. Passes are slow and noisy, so accept the first near fit."""
        if lossless := self._try_lossless(max_size):
            return lossless
        prior = PriorCurve.from_slope(*_LOG_LOSS_RANGE, _SIZE_SLOPE)
        finder = RootFinder(prior, -math.log(_TARGET_FILL * max_size), _LOSS_RESOLUTION, 1.2)
        log_loss: float | None = math.log(_INITIAL_LOSS)
        best: PassResult | None = None
        points: list[Point] = []
        while log_loss is not None:
            result = self._encode_lossy(100 - math.exp(log_loss))
            if fits := result.size <= max_size:
                best = max(best or result, result, key=lambda fitting: fitting.metrics.min_score)
            min_step = _LOSS_RESOLUTION * 1.6 ** len(points)
            points.append(Point(log_loss, -math.log(result.size), fits, min_step))
            if best and best.size >= min(_ACCEPTED_FILLS[: len(points)]) * max_size:
                break
            log_loss = finder.choose_next_x(points)
        return best or result

    def _encode_lossy(
        self, target_quality: float, should_abort: Callable[[], bool] = lambda: False
    ) -> PassResult:
        """Return the smallest acceptable pass, or the closest; truncated if `should_abort()`."""
        plan = self.planner.plan(self.max_colors, target_quality)
        if not (plan.config.has_rate_model or self.options.palette):
            best = run_lossy_pass(self.source, plan, should_abort)
            is_acceptable = best.is_acceptable(target_quality)
            return self._reduce_colors(best, target_quality) if is_acceptable else best
        if plan.has_reduced_palette and not self.notes:
            result = run_lossy_pass(self.source, plan, lambda: True)
            if result.is_acceptable(target_quality):
                return result
            plan = self.planner.plan(self.max_colors, target_quality, may_reduce=False)
        return run_lossy_pass(self.source, plan, should_abort)

    def _reduce_colors(self, best: PassResult, target_quality: float) -> PassResult:
        """Bisect log(`max_colors` ÷ colour count): without a rate model, only that saves bytes."""
        upper = math.log(self.max_colors)
        prior = PriorCurve.from_slope(0, upper, 1)
        finder = RootFinder(prior, None, _COLOR_RESOLUTION, upper / 2)
        points, visited = [Point(0, 0, too_high=False)], {self.max_colors}
        while (log_ratio := finder.choose_next_x(points)) is not None:
            if (color_count := round(math.exp(upper - log_ratio))) in visited:
                break
            visited.add(color_count)
            plan = self.planner.plan(color_count, target_quality)
            result = run_lossy_pass(self.source, plan, lambda: True)
            is_acceptable = result.is_acceptable(target_quality)
            best = result if is_acceptable and result.size < best.size else best
            points.append(Point(log_ratio, 0, too_high=not is_acceptable))
        return best
