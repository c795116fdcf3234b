"""Measures results against one source: SSIMULACRA2 score, PSNR and local errors.

Local errors are the maxima per 8×8 block of spot, patch, band, dot, line and shade error. The
*sensitivity map* flags the source pixels where they apply. Only *stale* (changed) blocks are
measured again. Images with alpha are measured over a dark and a light *background*.
"""

import math
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from kmq.arrays import FloatArray, UInt8Array, UInt32Array
from kmq.image import PaletteImage, RgbaImage
from kmq.metrics.blocks import BlockMap, ImagePair, hash_blocks
from kmq.metrics.color_space import fit_color_space
from kmq.metrics.local_error import LocalErrorMeter
from kmq.metrics.psnr import sum_squared_error
from kmq.metrics.source_analysis import SensitivityMapper, merge_sensitivity_maps
from kmq.metrics.ssimulacra2 import Ssimulacra2
from kmq.metrics.tolerance import Tolerance, compute_quality_deficit, get_error_limits
from kmq.parallel import map_threads, split_into_strips

_NARROW_WIDTH = 32  # pixels


class ComparedImages(NamedTuple):
    source: RgbaImage
    result: RgbaImage | PaletteImage
    frame: int | None = None  # number in an animation, from 1


def compute_psnr(source: RgbaImage, result: RgbaImage | PaletteImage) -> float | None:
    """Return the PSNR in decibels, or None if the visible pixels are equal."""
    height, width, _ = source.pixels.shape
    _check_size(source, result)
    strips = split_into_strips((height, width), 1 << 20)
    total = sum(map_threads(lambda rows: sum_squared_error(source, result, rows), strips))
    return 10 * math.log10(255**2 * 3 * height * width / total) if total else None


def to_quality(score: float) -> float:
    """Clamp `score` to 0..99.9 and round it down to a tenth; 100 is reserved for lossless."""
    return min(999, max(0, math.floor(10 * score))) / 10


def _check_size(source: RgbaImage, result: RgbaImage | PaletteImage) -> None:
    if (result.height, result.width) != (source.height, source.width):
        raise ValueError("result and source must have the same width and height")


def _transpose(image: RgbaImage | PaletteImage) -> RgbaImage:
    rgba_image = image if isinstance(image, RgbaImage) else image.to_rgba_image()
    return RgbaImage(np.ascontiguousarray(rgba_image.pixels.swapaxes(0, 1)))


class _SparseErrors(NamedTuple):
    """The local errors above `thresholds` of the pair of images that `blocks` describes."""

    blocks: BlockMap
    thresholds: FloatArray
    indices: UInt32Array  # into the flattened (6, block rows, block columns) errors
    values: FloatArray


@dataclass
class _Cache:
    """The last measurements, of which the next recompute only the blocks that changed."""

    blocks: BlockMap | None = None
    ssimulacra2: Ssimulacra2 | None = None
    errors: _SparseErrors | None = None


class QualityMetric:
    """Compares results with `source`. `use_cache` lets a call reuse the last one's work."""

    def __init__(self, source: RgbaImage, use_cache: bool = False) -> None:
        self.space = fit_color_space(source.metadata)
        # Transposing changes no metric, and gives the kernels long rows.
        self._is_transposed = source.width < _NARROW_WIDTH and source.height > _NARROW_WIDTH**2
        self._cache = _Cache() if use_cache else None
        self._maps: list[UInt8Array] = []
        self._mapped_blocks: BlockMap | None = None  # of the source that `_maps` describes
        self._set_source(source)

    def _set_source(self, source: RgbaImage) -> None:
        self.source, self._source = source, _transpose(source) if self._is_transposed else source
        self._source_hashes: UInt32Array | None = None
        self._is_mapped = False

    def advance(self, frame: RgbaImage) -> Self:
        """Return a metric for the next `frame` that shares cached data for the unchanged blocks.

        After `get_sensitivity_maps`, this metric can keep measuring while another thread creates
        and maps the next. Only one of them may measure at a time.
        """
        _check_size(self.source, frame)
        metric = copy(self)
        metric._set_source(frame)
        return metric

    def _map_blocks(self, pair: ImagePair, previous: BlockMap | None) -> BlockMap:
        if self._source_hashes is None:
            self._source_hashes = hash_blocks(self._source)
        return BlockMap(pair, self._source_hashes, previous)

    def _prepare(self, result: RgbaImage | PaletteImage) -> tuple[ImagePair, BlockMap, _Cache]:
        """Return the images as the kernels read them, their flags, and the cache to update."""
        _check_size(self.source, result)
        result = _transpose(result) if self._is_transposed else result
        pair, cache = ImagePair(self._source, result, self.space), self._cache or _Cache()
        cache.blocks = self._map_blocks(pair, cache.blocks)
        return pair, cache.blocks, cache

    def score(self, result: RgbaImage | PaletteImage) -> float:
        """Return the SSIMULACRA2 score of `result`: at most 100, with no lower bound."""
        pair, blocks, cache = self._prepare(result)
        count = blocks.count_backgrounds()
        if cache.ssimulacra2 is None or cache.ssimulacra2.background_count < count:
            cache.ssimulacra2 = Ssimulacra2(
                pair.source.height, pair.source.width, self.space, count
            )
        return cache.ssimulacra2.score(pair, blocks)

    def measure_error_ratios(
        self, result: RgbaImage | PaletteImage, quality: float, min_ratio: float = 1
    ) -> FloatArray:
        """Return (6, block rows, block columns) ratios of local error to the limits of `quality`.

        Ratios up to `min_ratio` are reported as 0.
        """
        ratios = self._measure_ratios(result, quality, min_ratio, maximum_only=False)
        return ratios.swapaxes(1, 2) if self._is_transposed else ratios

    def measure_local_quality(self, result: RgbaImage | PaletteImage, max_quality: float) -> float:
        """Return the highest quality, up to `max_quality`, whose six local error limits hold."""
        ratios = self._measure_ratios(result, max_quality, 1, maximum_only=True)
        deficit = compute_quality_deficit(ratios, max_quality)
        return 100 - deficit if deficit else max_quality

    def _measure_ratios(
        self, result: RgbaImage | PaletteImage, quality: float, min_ratio: float, maximum_only: bool
    ) -> FloatArray:
        """Return the untransposed error ratios. `maximum_only` may omit all but the largest."""
        maps, limits = self.get_sensitivity_maps(), get_error_limits(quality)
        pair, blocks, cache = self._prepare(result)
        thresholds, last = limits * np.float32(min_ratio), cache.errors
        errors = np.zeros((6, *blocks.hashes.shape), np.float32)
        # Errors that were cached at lower thresholds include the maximum.
        is_reusable = np.less_equal if maximum_only else np.equal
        if last and is_reusable(last.thresholds, thresholds).all():
            errors.put(last.indices, last.values)
            blocks.mark_stale(last.blocks)
        else:
            blocks.mark_stale(None)

        def measure_rows(top: int, bottom: int) -> None:
            meter = LocalErrorMeter(pair, blocks, maps, errors)
            meter.measure_rows(top, bottom, thresholds.tolist(), maximum_only)

        blocks.map_strips(measure_rows, pair.source.height)
        values = errors.take(indices := np.flatnonzero(errors > 0))
        if not maximum_only:
            cache.errors = _SparseErrors(blocks, thresholds, indices.astype(np.uint32), values)
        errors.put(indices, values / limits[indices // errors[0].size])
        return errors

    def compute_tolerance(self, quality: float) -> Tolerance:
        maps = self.get_sensitivity_maps()
        merged = merge_sensitivity_maps(*maps) if len(maps) > 1 else maps[0]
        oriented = np.ascontiguousarray(merged.T) if self._is_transposed else merged
        return Tolerance.from_map(oriented, self.space, quality)

    def get_sensitivity_maps(self) -> list[UInt8Array]:
        """Return the source's sensitivity map for each background (only one if it is opaque)."""
        if self._is_mapped:
            return self._maps
        pair = ImagePair(source := self._source, source, self.space)
        blocks = self._map_blocks(pair, None)
        if blocks.count_backgrounds() == len(self._maps):
            maps = [flags.copy() for flags in self._maps]  # the previous frame still uses its own
            blocks.mark_stale(self._mapped_blocks)
        else:
            maps = [*np.empty((blocks.count_backgrounds(), source.height, source.width), np.uint8)]

        def map_rows(top: int, bottom: int) -> None:
            SensitivityMapper(pair, blocks, maps).map_rows(top, bottom)

        blocks.map_strips(map_rows, source.height)
        self._maps, self._mapped_blocks, self._is_mapped = maps, blocks, True
        return maps


class IncrementalQualityMetric:
    """Reuses cached blocks across the frames of an animation, which mostly differ in few."""

    def __init__(self) -> None:
        self._metric: QualityMetric | None = None

    def get_metric(self, frame: RgbaImage) -> QualityMetric:
        if self._metric is None:
            self._metric = QualityMetric(frame, use_cache=True)
        elif self._metric.source is not frame:
            self._metric = self._metric.advance(frame)
        return self._metric
