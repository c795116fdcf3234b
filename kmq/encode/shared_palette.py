"""Learning of one palette from any number of images, in bounded memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kmq import kmeans
from kmq.arrays import UInt8Array
from kmq.color import premultiply, to_points
from kmq.encode.quantizer import make_quantizer_config
from kmq.encode.targets import get_max_colors
from kmq.encode.transparency import fit_transparency
from kmq.image import Palette, RgbaImage
from kmq.options import Options
from kmq.palette.fixed import extend_palette, unpack_palette
from kmq.palette.generate import generate_palette, refit_palette
from kmq.palette.histogram import Histogram, merge_histograms
from kmq.palette.indexing import index_losslessly, order_by_alpha_and_luma
from kmq.palette.pixel_statistics import ImageStats
from kmq.srgb import convert_image_to_srgb, get_color_space
from kmq.tuning import TuningParams

_MERGED_BINS = 1 << 15  # more than the palette is learned from, so that merging loses no precision
_EFFORT_FACTOR = 3  # the palette is learned once for many images
_REFIT_COUNT = 3
_MAX_PENDING_HISTOGRAMS = 64  # merging in batches is faster


class ColorSummary(NamedTuple):
    """One image's contribution to a shared palette."""

    stats: ImageStats
    histogram: Histogram
    colors: UInt8Array | None  # its unique colours, or None if they exceed the palette size
    color_space: tuple[bytes, ...]

    @classmethod
    def from_image(cls, image: RgbaImage, options: Options) -> ColorSummary:
        image = convert_image_to_srgb(image) if options.srgb else image
        image, _ = fit_transparency(image, ImageStats.from_pixels(image.pixels), options)
        stats, max_colors = ImageStats.from_pixels(image.pixels), get_max_colors(options)
        config = make_quantizer_config(options, stats, max_colors)
        tuning = config.tuning._replace(weight_power=1)
        histogram = Histogram.from_pixels(image.pixels, stats, max_colors, tuning, config.effort)
        indexed = index_losslessly(image, max_colors)
        return cls(stats, histogram, indexed and indexed.palette, get_color_space(image.metadata))


class SharedPalette:
    def __init__(self, options: Options) -> None:
        self._options, self._max_colors = options, get_max_colors(options)
        self._stats = np.zeros(len(ImageStats._fields), np.int64)
        self._histograms: list[Histogram] = []
        self._pinned = unpack_palette(options.palette or b"")
        self._unique_colors: UInt8Array | None = self._pinned  # None once they do not fit
        self._color_space: tuple[bytes, ...] | None = None
        self.has_mixed_color_spaces = False

    def add_summary(self, summary: ColorSummary) -> None:
        """Add one image's histogram and colours, merging histograms to bound the memory."""
        self.has_mixed_color_spaces |= self._color_space not in (None, summary.color_space)
        self._color_space = summary.color_space
        self._stats += summary.stats
        self._histograms.append(summary.histogram)
        bin_count = sum(len(histogram.colors) for histogram in self._histograms)
        if bin_count > 3 * _MERGED_BINS or len(self._histograms) > _MAX_PENDING_HISTOGRAMS:
            self._histograms = [merge_histograms(self._histograms, _MERGED_BINS)]
        if self._unique_colors is None or summary.colors is None:
            self._unique_colors = None
        else:
            self._unique_colors = extend_palette(
                self._unique_colors, summary.colors, self._max_colors
            )

    def build_palette(self) -> UInt8Array:
        """Return (n, 4) RGBA entries: the pinned ones, then those of the added images, sorted."""
        colors = self._generate_colors() if self._unique_colors is None else self._unique_colors
        pinned, unpinned = np.split(colors, [len(self._pinned)])
        return np.vstack([pinned, unpinned[order_by_alpha_and_luma(unpinned)]])

    def _generate_colors(self) -> UInt8Array:
        """Run k-means on the merged histogram."""
        stats, max_colors = ImageStats(*self._stats.tolist()), self._max_colors
        config = make_quantizer_config(self._options, stats, max_colors)
        tuning, effort = config.tuning, config.effort
        bin_count = effort.bins + _EFFORT_FACTOR * effort.bins_per_color * max_colors
        histogram = merge_histograms(self._histograms, bin_count)
        histogram = histogram._replace(weights=histogram.weights**tuning.weight_power)
        effort = effort._replace(
            max_iterations=_EFFORT_FACTOR * effort.max_iterations,
            swaps=_EFFORT_FACTOR * effort.swaps,
            tolerance=effort.tolerance / _EFFORT_FACTOR,
        )
        palette = generate_palette(histogram, stats, max_colors, tuning, effort, config.pinned)
        for _ in range(0 if config.dither else _REFIT_COUNT):  # dither needs the extreme colours
            palette = _refit_to_histogram(palette, histogram, tuning)
        return palette.colors


def _refit_to_histogram(palette: Palette, histogram: Histogram, tuning: TuningParams) -> Palette:
    """Move each entry to the mean of its histogram bins, which substitute for the pixels."""
    size, counts = len(palette.colors), histogram.counts
    entries = to_points(premultiply(palette.colors), tuning.axes)
    labels = kmeans.assign(to_points(histogram.colors, tuning.axes), entries)
    sums = np.column_stack([np.bincount(labels, counts * c, size) for c in histogram.colors.T])
    weights = np.bincount(labels, counts, size).astype(float)
    return refit_palette(palette, sums / np.maximum(weights, 1)[:, None], weights)
