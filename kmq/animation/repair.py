"""Re-encodes a frame until it reaches the target quality and its local error limits."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kmq.animation.frame_encoder import FrameCandidate, FrameEncoder, FrameParams
from kmq.animation.scenes import LOSS_POWER, RESERVED_FRACTION, finalize_palette
from kmq.animation.temporal_filter import FilteredFrame
from kmq.arrays import FloatArray
from kmq.encode.constraints import ConstraintEnforcer
from kmq.encode.quantizer import QuantizerConfig
from kmq.image import PaletteImage
from kmq.metrics.tiles import BLOCK_SIZE, upscale_blocks
from kmq.options import Options
from kmq.pixel_kernels import count_index_usage

_HEADROOM = 0.1  # of the allowed loss (100 − target), left for later frames that reuse the pixels
_MAX_STEP_FACTOR = 8
_LAMBDA_PER_CUBED_LOSS = 0.06  # any higher, and small changes in a static frame are skipped
_RETRY_FACTOR = 0.6  # lambda is multiplied by at most this after a miss
_MAX_FORCED_CORRECTIONS = 3
_MAX_ATTEMPTS = 6
_MIN_RELEARN_COLORS = 8


def _get_min_lambda(params: FrameParams) -> float:
    """Return the lambda below which the palette's error dominates any gain."""
    return 0.02 * (1 + params.palette.typical_error)


def estimate_lambda(params: FrameParams, score: float, target_quality: float) -> float:
    """Return the lambda at which a frame with `score` under `params` just reaches the target."""
    max_loss = 100 - target_quality
    factor = ((1 - _HEADROOM) * max_loss / max(100 - score, 0.1)) ** (1 / LOSS_POWER)
    rd_lambda = params.rd_lambda * min(_MAX_STEP_FACTOR, max(1 / _MAX_STEP_FACTOR, factor))
    max_lambda = _LAMBDA_PER_CUBED_LOSS * max_loss ** (1 / LOSS_POWER)
    return float(max(min(rd_lambda, max_lambda), _get_min_lambda(params)))


class ScoredFrame(NamedTuple):
    candidate: FrameCandidate
    score: float | None = None
    local_quality_deficit: float = 0.0

    @property
    def effective_quality(self) -> float:
        return min(self.score or 0, 100 - self.local_quality_deficit)


class FrameEncoding(NamedTuple):
    """A candidate for `frame` and its parameters. It is a `constraints.Repairable`."""

    encoder: FrameEncoder
    frame: FilteredFrame
    params: FrameParams
    candidate: FrameCandidate
    correction_count: int = 0

    @property
    def image(self) -> PaletteImage:
        return self.candidate.image

    def reencode(self, params: FrameParams) -> FrameEncoding:
        return self._replace(params=params, candidate=self.encoder.encode_frame(self.frame, params))

    def find_protected_entries(self) -> NDArray[np.bool]:
        """Return the entries on the canvas, or all if the format cannot change its palette."""
        is_used = count_index_usage(self.image.indices, self.image.color_count) > 0
        return is_used | (not self.encoder.canvas.writer.supports_local_palette)

    def apply_corrections(self, image: PaletteImage) -> FrameEncoding:
        """Rerun the kernel with the corrections forced, or after a few tries overwrite its output.

        In a GIF, one overwritten pixel invalidates all later LZW strings.
        """
        params = self.params.add_corrections(self.candidate, image)
        encoding = self._replace(correction_count=self.correction_count + 1)
        if self.correction_count < _MAX_FORCED_CORRECTIONS:
            return encoding.reencode(params)
        candidate = self.encoder.apply_corrections(self.candidate, image, self.frame)
        return encoding._replace(params=params, candidate=candidate)

    def reencode_blocks(
        self, image: PaletteImage, weights: FloatArray, mask: NDArray[np.bool]
    ) -> FrameEncoding:
        params, mask = self.params, upscale_blocks(mask, image.indices.shape, BLOCK_SIZE)
        mask = mask if params.refresh_mask is None else mask | params.refresh_mask
        palette = self.candidate.palette.replace_colors(image.palette)
        encoding = self._replace(correction_count=0)
        return encoding.reencode(
            FrameParams(palette, params.rd_lambda, weights, params.enforcer, None, mask)
        )


class FrameRepairer:
    """Enforces the limits, and then lowers lambda or relearns the palette for as long as needed."""

    def __init__(self, config: QuantizerConfig, options: Options) -> None:
        self.config, self.options = config, options
        self.worst_quality = math.inf  # the lowest effective quality of any frame that missed
        self.has_new_palette = False  # for the last frame

    def repair(self, encoding: FrameEncoding, score: float, reset_lambda: float) -> ScoredFrame:
        """Return the first acceptable candidate, or the closest. A new palette resets lambda."""
        enforcer = encoding.params.enforcer
        attempts: list[ScoredFrame] = []
        assert enforcer
        target, self.has_new_palette = enforcer.quality, False
        for attempt_count in range(1, _MAX_ATTEMPTS + 1):
            repaired, deficit = enforcer.enforce_limits(encoding)
            if repaired is not encoding or attempts:
                score = enforcer.metric.score(repaired.image)
            attempts.append(scored := ScoredFrame(repaired.candidate, score, deficit))
            if score >= target and not deficit:
                return scored
            # Once a frame has missed the target, later frames need only match that frame.
            if scored.effective_quality >= self.worst_quality or attempt_count == _MAX_ATTEMPTS:
                break
            params = repaired.params
            if (deficit or attempts[1:]) and self._may_replace_palette(repaired):
                params = self._generate_palette(repaired, enforcer, reset_lambda)
                self.has_new_palette = True
            elif attempts[1:] and params.rd_lambda <= _get_min_lambda(params):
                break
            else:
                estimate = estimate_lambda(params, score, target)
                rd_lambda = min(estimate, _RETRY_FACTOR * params.rd_lambda)
                params = params._replace(rd_lambda=max(rd_lambda, _get_min_lambda(params)))
                if attempts[1:]:  # the error is in the skipped pixels
                    params = params._replace(
                        refresh_mask=np.ones(repaired.image.indices.shape, bool)
                    )
            encoding = repaired._replace(correction_count=0).reencode(params)
        best = max(attempts, key=lambda attempt: attempt.effective_quality)
        self.worst_quality = min(self.worst_quality, best.effective_quality)
        return best

    def _may_replace_palette(self, encoding: FrameEncoding) -> bool:
        """Return True if the palette is full, learned, and not yet replaced for this frame."""
        config = self.config
        return (
            encoding.image.color_count > config.max_colors - 3
            and encoding.encoder.canvas.writer.supports_local_palette
            and config.fixed_palette is None
            and not len(config.pinned)
            and config.max_colors >= _MIN_RELEARN_COLORS
            and not self.has_new_palette
        )

    def _generate_palette(
        self, encoding: FrameEncoding, enforcer: ConstraintEnforcer, rd_lambda: float
    ) -> FrameParams:
        """Return parameters that refresh every pixel, with a palette learned from this frame."""
        capacity = self.config.max_colors - 1  # one transparent entry, for skipped pixels
        palette = enforcer.get_palette(capacity - int(RESERVED_FRACTION * self.config.max_colors))
        palette = finalize_palette(
            palette.replace_colors(palette.colors[:capacity]),
            self.options,
            encoding.encoder.canvas.writer.prefers_blending,
        )
        weights = enforcer.quantizer.get_block_weights()
        mask = np.ones(encoding.image.indices.shape, bool)
        return FrameParams(palette, rd_lambda, weights, enforcer, None, mask)
