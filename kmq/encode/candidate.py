"""Immutable candidate encodings of a still image, and the two rules that select one from a pool."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kmq.formats import get_format
from kmq.formats.writer import Encoded, WriteOptions
from kmq.image import PaletteImage
from kmq.lazy import cached_property
from kmq.metrics.quality_metric import QualityMetric, compute_psnr, to_quality
from kmq.options import QualityRange


@dataclass(frozen=True, eq=False)
class Candidate:
    """An encoding of `metric.source`. Its file and its metrics are computed on first use."""

    image: PaletteImage
    metric: QualityMetric
    format: str
    write_options: WriteOptions
    known_score: float | None = None
    checked_quality: float = 0.0  # whose local error limits were enforced
    local_quality_deficit: float = 0.0  # 0 if they hold, else 100 − the quality whose limits do
    lossless: bool = False  # known in advance, so that no metric need run

    @cached_property
    def encoded(self) -> Encoded:
        """The final file, which is never larger than `size`."""
        if self._draft_options == self.write_options:
            return self._draft
        final = get_format(self.format).encode(self.image, self.write_options)
        return final if len(final.data) <= self.size else self._draft

    @property
    def size(self) -> int:
        return len(self._draft.data)

    @cached_property
    def _draft(self) -> Encoded:
        return get_format(self.format).encode(self.image, self._draft_options)

    @property
    def _draft_options(self) -> WriteOptions:
        is_slow = (
            self.write_options.effort == "max" and get_format(self.format).is_slow_at_max_effort
        )
        return self.write_options._replace(effort="normal") if is_slow else self.write_options

    @cached_property
    def psnr(self) -> float | None:
        return None if self.lossless else compute_psnr(self.metric.source, self.image)

    @cached_property
    def score(self) -> float:
        if self.known_score is not None:
            return self.known_score
        return 100.0 if self.lossless else self.metric.score(self.image)

    @property
    def quality(self) -> float:
        return 100.0 if self.score > 99.5 and self.psnr is None else to_quality(self.score)

    @cached_property
    def effective_quality(self) -> float:
        """The lower of the score and the highest quality whose local error limits hold."""
        return self.measure_local_quality(self.score)

    def measure_local_quality(self, max_quality: float) -> float:
        """Return the highest quality, up to `max_quality`, whose local error limits hold."""
        if self.lossless or self.local_quality_deficit or max_quality <= self.checked_quality:
            return min(max_quality, 100 - self.local_quality_deficit)
        return self.metric.measure_local_quality(self.image, max_quality)

    def meets_quality(self, quality: float) -> bool:
        is_checked = self.checked_quality >= quality and not self.local_quality_deficit
        return self.lossless or (is_checked and self.quality >= quality)


def select_for_quality(pool: Sequence[Candidate], quality: QualityRange) -> Candidate:
    """Return the smallest candidate that meets the target quality, or else the closest to it."""
    if passing := [candidate for candidate in pool if candidate.meets_quality(quality[1])]:
        return min(passing, key=lambda candidate: len(passing) > 1 and candidate.size)
    acceptable = [candidate for candidate in pool if candidate.quality >= quality.min_quality]
    if not acceptable:
        return max(pool, key=lambda candidate: candidate.score)
    return max(acceptable, key=lambda candidate: candidate.effective_quality)


def select_for_size(pool: Sequence[Candidate], max_size: int) -> Candidate:
    """Return the candidate of highest effective quality within `max_size`, or else the smallest."""
    if fitting := [candidate for candidate in pool if candidate.size <= max_size]:
        return max(fitting, key=lambda best: (max(0, best.effective_quality), best.score))
    return min(pool, key=lambda candidate: candidate.size)
