"""The file and the metrics that one encoding pass over an animation accumulates."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from kmq.formats.writer import Encoded
from kmq.image import PaletteImage, RgbaImage
from kmq.metrics.quality_metric import (
    ComparedImages,
    IncrementalQualityMetric,
    compute_psnr,
    to_quality,
)
from kmq.palette.indexing import remove_unused_entries
from kmq.pixel_kernels import count_index_usage

if TYPE_CHECKING:
    from kmq.animation.canvas import OutputCanvas
    from kmq.animation.source import FrameSource, SourceFrame


class SequenceMetrics:
    """The minimum score over the frames so far, and their overall PSNR."""

    def __init__(self) -> None:
        self.min_score, self.error_sum, self.frame_count = 100.0, 0.0, 0
        self.worst_frame: ComparedImages | None = None
        self._metric = IncrementalQualityMetric()

    def add_frame(
        self, source: RgbaImage, result: RgbaImage | PaletteImage, score: float | None = None
    ) -> None:
        """Compare one frame with its `source`. Pass `score` if it is already known."""
        self.frame_count += 1
        if (decibels := compute_psnr(source, result)) is not None:
            self.error_sum += 10 ** (-decibels / 10)
            score = self._metric.get_metric(source).score(result) if score is None else score
            if self.worst_frame is None or score < self.min_score:
                self.min_score = min(100, score)
                self.worst_frame = ComparedImages(source, result, self.frame_count)

    @property
    def quality(self) -> float:
        return to_quality(self.min_score) if self.error_sum else 100.0

    @property
    def psnr(self) -> float | None:
        return -10 * math.log10(self.error_sum / self.frame_count) if self.error_sum else None

    def is_acceptable(self, target_quality: float) -> bool:
        return (self.min_score if target_quality <= 0 else self.quality) >= target_quality


class PassResult(NamedTuple):
    encoded: Encoded
    image: PaletteImage  # the first frame
    color_count: int  # the maximum over the frames
    frame_count: int
    duration_seconds: float
    metrics: SequenceMetrics
    local_quality_deficit: float  # 0 within the local error limits, else 100 − the quality met
    notes: tuple[str, ...]  # losses before quantization

    @property
    def size(self) -> int:
        return len(self.encoded.data)

    @property
    def quality(self) -> float:
        return self.metrics.quality

    @property
    def psnr(self) -> float | None:
        return self.metrics.psnr

    def is_acceptable(self, target_quality: float) -> bool:
        return self.metrics.is_acceptable(target_quality) and not self.local_quality_deficit


class PassAccumulator:
    def __init__(self) -> None:
        self.metrics = SequenceMetrics()
        self.first_image: PaletteImage | None = None
        self.color_count, self.local_quality_deficit = 0, 0.0

    def add_frame(
        self, frame: SourceFrame, image: PaletteImage, score: float | None, deficit: float
    ) -> None:
        self.metrics.add_frame(frame.image, image, score)
        used = count_index_usage(image.indices, image.color_count) > 0
        self.color_count = max(self.color_count, int(used.sum()))
        self.local_quality_deficit = max(self.local_quality_deficit, deficit)
        if self.first_image is None and frame.duration:
            image = PaletteImage(image.palette, image.indices.copy())
            self.first_image = remove_unused_entries(image, used)

    def is_acceptable(self, target_quality: float) -> bool:
        return self.metrics.is_acceptable(target_quality) and not self.local_quality_deficit

    def finish(self, canvas: OutputCanvas, source: FrameSource) -> PassResult:
        assert self.first_image
        return PassResult(
            Encoded(canvas.finish(), tuple(canvas.notes)),
            self.first_image,
            self.color_count,
            canvas.frame_count,
            source.animation.duration_seconds,
            self.metrics,
            self.local_quality_deficit,
            (*source.decoding_notes, *source.animation.notes, *source.alpha_notes),
        )
