"""Builds and merges the colour histograms from which palettes are generated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kmq.arrays import FloatArray, IndexArray, UInt8Array
from kmq.image import as_packed_rgba, from_packed_rgba
from kmq.palette.pixel_statistics import ImageStats, bin_colors, find_salient_colors
from kmq.tuning import EffortParams, TuningParams

_MAX_SAMPLE_STEP = 24  # a 12×12 feature is still sampled about six times
_MAX_FLAT_COLORS = 2048  # far more than a palette can pin, so that small areas can accumulate
_CELL_SIZE = 16  # 8-bit levels per channel, as in `find_salient_colors`
_BIT_DROP_ORDER = (3, 2, 0, 1)  # alpha, blue, red, green: the eye is most sensitive to green


class Histogram(NamedTuple):
    """Bins of similar visible colours. Counts are estimates for the whole image."""

    colors: FloatArray  # (bins, 4) premultiplied mean
    weights: FloatArray
    gray_fractions: FloatArray
    counts: FloatArray
    detail_counts: FloatArray  # pixels outside flat areas
    binning_error: float  # mean squared error within the bins
    flat_colors: UInt8Array  # RGBA colours of flat areas, largest area first
    flat_counts: FloatArray
    salient_colors: FloatArray = np.zeros((0, 5))  # rows from `find_salient_colors`

    @classmethod
    def from_pixels(
        cls,
        pixels: UInt8Array,
        stats: ImageStats,
        color_count: int,
        tuning: TuningParams,
        effort: EffortParams,
    ) -> Histogram:
        """Sample and bin `pixels` for a palette of `color_count` entries."""
        step = min(
            _MAX_SAMPLE_STEP,
            pixels.shape[1],
            max(1, stats.non_repeated_count // effort.min_samples),
        )
        if stats.pixel_count - stats.transparent_count < step * effort.min_samples // 8:
            step = 1
        packed_rgba = as_packed_rgba(pixels)
        bins = min(effort.bins, effort.bins * stats.pixel_count >> 14)
        bins += effort.bins_per_color * color_count
        weighting = tuning.smooth_extra_weight, tuning.smooth_contrast, tuning.flat_weight
        sums, dropped_bits, flat_rgba, flat_counts = bin_colors(packed_rgba, step, bins, *weighting)
        salient_source = packed_rgba if tuning.salient_max_fraction else packed_rgba[:1]
        weights, gray, counts, detail = sums[:, 4:].T
        largest = np.argsort(-flat_counts.astype(np.int64), kind="stable")[:512]
        return cls(
            colors=sums[:, :4] / weights[:, None],
            weights=(weights * step) ** tuning.weight_power,
            gray_fractions=gray / weights,
            counts=counts * step,
            detail_counts=detail * step,
            binning_error=sum(4.0 ** ((dropped_bits + channel) // 4) - 1 for channel in range(3))
            / 24,
            flat_colors=from_packed_rgba(flat_rgba[largest]),
            flat_counts=flat_counts[largest] * float(step),
            salient_colors=find_salient_colors(salient_source, 2 + (stats.pixel_count > 1 << 21)),
        )


def merge_histograms(parts: Sequence[Histogram], max_bins: int) -> Histogram:
    """Merge `parts` into at most `max_bins` bins. Their weights must have an exponent of 1."""
    columns = {name: [getattr(part, name) for part in parts] for name in Histogram._fields}
    flat_rgba = np.concatenate([as_packed_rgba(colors) for colors in columns.pop("flat_colors")])
    flat_colors, flat_indices = np.unique(flat_rgba, return_inverse=True)
    areas = np.bincount(flat_indices, np.concatenate(columns.pop("flat_counts")))
    largest = np.argsort(-areas, kind="stable")[:_MAX_FLAT_COLORS]
    fields: dict[str, Any] = {
        "flat_colors": from_packed_rgba(flat_colors[largest]),
        "flat_counts": areas[largest],
        "salient_colors": _merge_salient_colors(np.vstack(columns.pop("salient_colors"))),
    }

    colors, weights = np.vstack(columns.pop("colors")), np.concatenate(columns["weights"])
    bins = _assign_bins(colors, max_bins)

    def compute_means(values: FloatArray) -> FloatArray:
        return np.bincount(bins, values * weights) / np.bincount(bins, weights)

    fields["colors"] = np.column_stack([compute_means(channel) for channel in colors.T])
    sizes = [part.counts.sum() + 1 for part in parts]
    for name, values in columns.items():
        if np.ndim(values[0]) == 0:
            fields[name] = float(np.average(values, weights=sizes))
        elif name.endswith(("weights", "counts")):
            fields[name] = np.bincount(bins, np.concatenate(values))
        else:
            fields[name] = compute_means(np.concatenate(values))
    return Histogram(**fields)


def _merge_salient_colors(rows: FloatArray) -> FloatArray:
    """Merge `rows` (mean RGBA, then counts) that fall in the same coarse colour cell."""
    cells = np.unique(rows[:, :3] // _CELL_SIZE @ [1, 1 << 8, 1 << 16], return_inverse=True)[1]
    weights = rows[:, 4]
    means = [np.bincount(cells, c * weights) / np.bincount(cells, weights) for c in rows.T[:4]]
    return np.column_stack([*means, *(np.bincount(cells, counts) for counts in rows.T[4:])])


def _assign_bins(colors: FloatArray, max_bins: int) -> IndexArray:
    """Return bin indices, dropping low bits to fit `max_bins`. Opaque colours get separate bins."""
    levels = np.rint(colors).astype(np.uint8)
    keys = as_packed_rgba(levels).astype(np.int64) | (levels[:, 3] == 255).astype(np.int64) << 32
    distinct, dropped = np.unique(keys), 0
    mask = -1
    while len(distinct) > max_bins:
        mask &= ~(1 << 8 * _BIT_DROP_ORDER[dropped % 4] + dropped // 4)
        distinct, dropped = np.unique(distinct & mask), dropped + 1
    bins: IndexArray = np.searchsorted(distinct, keys & mask)
    return bins
