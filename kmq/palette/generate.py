"""Generates a palette by weighted k-means over the histogram's *bins* of similar colours.

A *pin* is an entry that cannot move: transparency, a large flat area's colour, or a *salient*
colour, of a small feature that would lose its hue. *Typical* error is the mean squared error
outside flat areas; *total* error is the sum over all pixels, with smooth ones weighted up.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kmq.arrays import FloatArray, IndexArray, UInt8Array
from kmq.color import (
    PERCEPTUAL_AXES,
    compute_squared_distances,
    is_gray,
    premultiply,
    round_colors,
    unpremultiply,
)
from kmq.image import Palette, as_packed_rgba
from kmq.kmeans import lloyd_kernels, run_lloyd, run_swaps
from kmq.kmeans.initialization import SplitTree
from kmq.kmeans.weighted_points import WeightedPoints
from kmq.tuning import EffortParams, TuningParams

if TYPE_CHECKING:
    from kmq.palette.histogram import Histogram
    from kmq.palette.pixel_statistics import ImageStats

_SATURATION_WEIGHT = 0.2  # of a squared saturation error, relative to a hue error
_MIN_SALIENT_PIXELS = 8
_MAX_CANDIDATES = 64
_LARGE_AREA_FRACTION = 0.01  # of the image: a flat area this large gets its exact colour
_MIN_FLAT_PIXELS = 256
_MAX_SALIENT_ENTRIES = 8  # a larger palette loses few hues, and needs entries for smooth areas
_SMALL_PALETTE_SIZE = 32
_VISIBLE_HUE_ERROR, _STRONG_HUE_ERROR = 20, 45  # in 8-bit levels
_MAX_ICON_PIXELS = 64 * 64
_MIN_BINS_PER_ENTRY = 5  # with fewer, Lloyd iterations gain nothing over splitting
_OPAQUE_OFFSET = 32  # added to opaque colours, to cluster them apart from partial alpha


def _choose_salient_entries(
    entries: UInt8Array, histogram: Histogram, tuning: TuningParams, capacity: int
) -> UInt8Array:
    """Return up to `capacity` salient colours that `entries` misses, largest hue error first."""
    axes = PERCEPTUAL_AXES[:, :3] * [tuning.luma_weight**0.5, 1, 1]  # the remapper's metric
    colors, counts = histogram.salient_colors[:, :4], histogram.salient_colors[:, 4]
    targets = premultiply(entries[entries[:, 3] == 255]) @ axes
    if capacity < 1 or not len(colors) or not len(targets):
        return entries[:0]
    # An error counts if it is well above the image's mean and a large part of the colour's chroma.
    points = colors @ axes
    errors = _compute_nearest_hue_error(points, targets)
    if errors.max() < tuning.salient_min_error**2:
        return entries[:0]
    mean_error = _compute_nearest_hue_error(histogram.colors @ axes, targets) @ histogram.counts
    mean_error /= histogram.counts.sum()
    min_error = tuning.salient_min_error**2 + tuning.salient_error_factor * mean_error
    # If all hues are slightly off, no entry is spare: only the worse of two colours gets one.
    is_colorful = mean_error > tuning.colorful_hue_error
    capacity, result_count = (min(capacity, 2), 1) if is_colorful else (capacity, capacity)
    squared_chroma = (points[:, 1:] ** 2).sum(1)
    thresholds = np.maximum(min_error, tuning.salient_chroma_fraction**2 * squared_chroma)
    if not len(lost := np.flatnonzero(errors > thresholds)):
        return entries[:0]
    lost = lost[np.argsort(-errors[lost] * counts[lost] ** 0.5)[:_MAX_CANDIDATES]]
    colors, points, counts, thresholds = colors[lost], points[lost], counts[lost], thresholds[lost]

    chosen: list[FloatArray] = []
    separation = compute_squared_distances(points, points)
    pair_errors = _compute_hue_error(points, points[:, None])
    while len(chosen) < capacity:
        distances = compute_squared_distances(points, targets)
        errors = _compute_hue_error(points, targets[distances.argmin(1)])
        # For each candidate entry: the lost colours that would map to it, and their error gain.
        improved = (errors > thresholds) & (separation < distances.min(1))
        pixel_counts = improved @ counts
        gains = improved * (errors - pair_errors) @ counts
        best = (gains / (pixel_counts + 1) ** 0.5 * (pixel_counts >= _MIN_SALIENT_PIXELS)).argmax()
        if pixel_counts[best] < _MIN_SALIENT_PIXELS:
            break
        weights = improved[best] * counts * errors**2
        chosen.append(weights @ colors / weights.sum())
        targets = np.vstack([targets, chosen[-1] @ axes])
        thresholds = np.where(weights > 0, np.inf, thresholds)
    result = np.reshape(chosen, (-1, 4))
    errors = _compute_nearest_hue_error(result @ axes, targets[: len(targets) - len(result)])
    return unpremultiply(result[np.argsort(-errors, kind="stable")[:result_count]])


def _find_nearest(points: FloatArray, targets: FloatArray) -> FloatArray:
    """Return the nearest row of the (k, d) `targets` for each of the (n, d) `points`."""
    labels = np.zeros(len(points), np.intp)
    lloyd_kernels.assign(points, targets, labels)
    return targets.take(labels, 0)


def _compute_nearest_hue_error(points: FloatArray, targets: FloatArray) -> FloatArray:
    return _compute_hue_error(points, _find_nearest(points, targets))


def _compute_hue_error(points: FloatArray, targets: FloatArray) -> FloatArray:
    """Return the squared chroma error, with saturation weighted less than hue."""
    u, v = points[..., 1], points[..., 2]
    delta_u, delta_v = u - targets[..., 1], v - targets[..., 2]
    radial = (u * delta_u + v * delta_v) ** 2 / (u * u + v * v + 1e-9)
    error: FloatArray = delta_u * delta_u + delta_v * delta_v - (1 - _SATURATION_WEIGHT) * radial
    return error


class _ClusterInput(NamedTuple):
    """The pins followed by the bins. A pin has so much weight that its centroid cannot move."""

    point_set: WeightedPoints
    features: FloatArray  # (6, n) weighted: premultiplied RGBA, is opaque, grey fraction
    tree: SplitTree
    max_size: int  # the clusters of `tree`


class PaletteGenerator:
    """Generates palettes that start with `prefix`; if not empty, it has any transparent entry."""

    def __init__(
        self, histogram: Histogram, stats: ImageStats, tuning: TuningParams, prefix: UInt8Array
    ) -> None:
        self.histogram, self.stats, self.tuning, self.prefix = histogram, stats, tuning, prefix
        self._axes = tuning.axes * [tuning.luma_weight**0.5, 1, 1, tuning.luma_weight**0.5]
        self._points = histogram.colors @ self._axes
        self._pixel_weights = histogram.weights ** (1 / tuning.weight_power)
        flat_colors, areas = _find_flat_colors(histogram, tuning)
        transparent = np.zeros((int(stats.transparent_count > 0 and not len(prefix)), 4), np.uint8)
        is_new = (as_packed_rgba(flat_colors)[:, None] != as_packed_rgba(prefix)).all(1)
        is_large = (areas >= _LARGE_AREA_FRACTION * stats.pixel_count) & is_new
        self._area_pins = np.concatenate([prefix, transparent, flat_colors[is_large]])
        self._reserved_count = len(prefix) + len(transparent)
        self._inputs: dict[bytes, _ClusterInput] = {}  # by pins

    def create_fixed_palette(self, colors: UInt8Array) -> Palette:
        """Return a palette of `colors`, all fixed. Opaque bins use only its opaque entries."""
        entries = premultiply(colors) @ self._axes
        nearest = _find_nearest(self._points, entries)
        is_opaque = self.histogram.colors[:, 3] > 254.5
        opaque_entries = entries[colors[:, 3] == 255]
        if 0 < len(opaque_entries) < len(entries):
            nearest[is_opaque] = _find_nearest(self._points[is_opaque], opaque_entries)
        return Palette(colors, np.ones(len(colors), bool), *self._measure_errors(nearest))

    def estimate_total_errors(self, size: int) -> FloatArray:
        """Estimate `Palette.total_error` for each of 1 to `size` entries."""
        return self._estimate_errors(self._pixel_weights, size)

    def estimate_typical_error(self, size: int) -> float:
        return self._to_typical_error(self._estimate_errors(self.histogram.detail_counts, size)[-1])

    def generate_palette(self, size: int, effort: EffortParams) -> Palette:
        """Return up to `size` entries, repeating k-means with pins for lost salient colours."""
        histogram, tuning, reserved = self.histogram, self.tuning, self._reserved_count
        if not len(histogram.colors):  # a fully transparent scene
            colors = self.prefix if len(self.prefix) else np.zeros((1, 4), np.uint8)
            return self.create_fixed_palette(colors)
        max_pins = self._count_max_pins(size)
        pins = self._area_pins[:max_pins]
        effort = _adjust_effort(size, self.stats, effort)
        colors, labels = self._run_kmeans(pins, size, effort)
        quota = round(tuning.salient_max_fraction * size)
        capacity = min(quota, _MAX_SALIENT_ENTRIES, max_pins - reserved)
        strong = tuning._replace(salient_min_error=_VISIBLE_HUE_ERROR)
        tuning = strong if size > _SMALL_PALETTE_SIZE else tuning  # entries hide a faint error
        salient = _choose_salient_entries(colors, histogram, tuning, capacity + (capacity > 2))
        if len(salient) > capacity:  # a colourful image, where k-means uses most entries better
            salient = salient[: capacity // 2]
            strong = tuning._replace(salient_min_error=_STRONG_HUE_ERROR)
        if len(salient):
            pins = self._add_salient_pins(salient, max_pins)
            colors, labels = self._run_kmeans(pins, size, effort)
        if len(salient) and size <= _SMALL_PALETTE_SIZE:  # they may have displaced a strong colour
            capacity = min(capacity + 1, max_pins - reserved) - len(salient)
            if len(missing := _choose_salient_entries(colors, histogram, strong, capacity)):
                pins = self._add_salient_pins(np.vstack([salient, missing]), max_pins)
                colors, labels = self._run_kmeans(pins, size, effort)
        errors = self._measure_errors((premultiply(colors) @ self._axes).take(labels, 0))
        if self.stats.opaque_count and colors[:, 3].max() < 255:
            colors = _add_opaque_entry(colors, len(pins), size)
        return Palette(colors, np.arange(len(colors)) < len(pins), *errors)

    def _add_salient_pins(self, salient: UInt8Array, max_pins: int) -> UInt8Array:
        """Return the area pins and `salient`, which takes priority over the smaller flat areas."""
        return np.vstack([self._area_pins[: max_pins - len(salient)], salient])

    def _count_max_pins(self, size: int) -> int:
        return len(self.prefix) + 3 * (size - len(self.prefix)) // 4

    def _estimate_errors(self, weights: FloatArray, size: int) -> FloatArray:
        """Return the squared error of the bins under `weights`, for each of 1 to `size` entries."""
        if not len(weights):
            return np.zeros(size)
        pins = self._area_pins[: self._count_max_pins(size)]
        points = np.concatenate([np.zeros((len(pins), 4)), self._points])
        weights = np.concatenate([np.zeros(len(pins)), weights])
        return self._get_input(pins, size).tree.compute_errors(points, weights, size)

    def _get_input(self, pins: UInt8Array, size: int) -> _ClusterInput:
        """Return the points for `pins`, split into at least `size` clusters on first use."""
        if (cached := self._inputs.get(pins.tobytes())) and cached.max_size >= size:
            return cached
        histogram, gray_offset = self.histogram, self.tuning.gray_offset
        colors = np.concatenate([premultiply(pins), histogram.colors]).T
        pin_weights = np.full(len(pins), 1e4 * histogram.weights.sum())
        weights = np.concatenate([pin_weights, histogram.weights])
        opaque = colors[3] > 254.5
        gray = np.append(1.0 * is_gray(pins), histogram.gray_fractions) * (gray_offset > 0)
        offsets = _OPAQUE_OFFSET * opaque, gray_offset * (gray > 0.5)
        columns = np.array([*self._axes.T @ colors, *offsets])
        varies = (np.arange(6) < 3) | (columns.max(1) - columns.min(1) > 1e-6)
        point_set = WeightedPoints(columns[varies].T, weights)
        tree = SplitTree.from_points(point_set, min(size, point_set.count))
        result = _ClusterInput(point_set, np.array([*colors, opaque, gray]) * weights, tree, size)
        self._inputs[pins.tobytes()] = result
        return result

    def _run_kmeans(
        self, pins: UInt8Array, size: int, effort: EffortParams
    ) -> tuple[UInt8Array, IndexArray]:
        """Return `pins` followed by the other k-means centroids as RGBA, and each bin's entry."""
        point_set, features, tree, _ = self._get_input(pins, size)
        size = min(size, point_set.count)
        labels = tree.get_labels(size)
        if point_set.count >= _MIN_BINS_PER_ENTRY * size:
            centroids = point_set.compute_means(labels, size)
            limits = effort.max_iterations, effort.tolerance
            clustering = run_lloyd(point_set, centroids, labels, *limits)
            labels = run_swaps(point_set, clustering, effort.swaps, *limits).labels
        weights = np.bincount(labels, point_set.weights, size)
        weights[labels[: len(pins)]] = 0
        free = weights.nonzero()[0][: size - len(pins)]
        means = np.array([np.bincount(labels, row, size)[free] for row in features]) / weights[free]
        colors = np.concatenate([pins, round_colors(means[:4].T, means[4] > 0.15, means[5] > 0.5)])
        entry_indices = np.zeros(size, np.intp)
        entry_indices[np.concatenate([labels[: len(pins)], free])] = np.arange(len(colors))
        return colors, entry_indices[labels[len(pins) :]]

    def _measure_errors(self, entries: FloatArray) -> tuple[float, float]:
        """Return the typical and total error, given the (bins, 4) points of each bin's entry."""
        errors = (self._points - entries) ** 2 @ np.ones(4)
        typical_error = self._to_typical_error(errors @ self.histogram.detail_counts)
        return typical_error, float(errors @ self._pixel_weights)

    def _to_typical_error(self, detail_error: float) -> float:
        detail_count = max(1, self.histogram.detail_counts.sum())
        return float(detail_error / detail_count) + self.histogram.binning_error


def generate_palette(
    histogram: Histogram,
    stats: ImageStats,
    size: int,
    tuning: TuningParams,
    effort: EffortParams,
    prefix: UInt8Array,
) -> Palette:
    """Return one palette of up to `size` entries; see `PaletteGenerator`."""
    return PaletteGenerator(histogram, stats, tuning, prefix).generate_palette(size, effort)


def _adjust_effort(size: int, stats: ImageStats, effort: EffortParams) -> EffortParams:
    """Return `effort` with its k-means swaps and iterations scaled for `size` entries."""
    if size <= _SMALL_PALETTE_SIZE and stats.pixel_count > 1 << 16:
        # Each entry matters more, and an iteration is cheap relative to the per-pixel work.
        return effort._replace(swaps=3 * effort.swaps, tolerance=effort.tolerance / 3)
    if size > 16 and stats.pixel_count <= _MAX_ICON_PIXELS:  # or k-means dominates the time
        return effort._replace(swaps=effort.swaps // 2, max_iterations=effort.max_iterations // 4)
    # In a large palette, one swap moves many entries.
    return effort._replace(swaps=effort.swaps // 2) if size > 128 else effort


def _find_flat_colors(histogram: Histogram, tuning: TuningParams) -> tuple[UInt8Array, FloatArray]:
    """Return the colours and pixel counts of flat areas, except the steps of a slow gradient."""
    colors, areas = histogram.flat_colors, histogram.flat_counts
    large = np.flatnonzero((areas >= _MIN_FLAT_PIXELS) & tuning.is_perceptual)[:64]
    is_close = (
        np.abs(colors.T[:, large, None] - colors.T.astype(np.int16, "C")[:, None]).max(0) <= 2
    )
    neighbors = (is_close & (areas >= areas[large, None] / 4)).sum(1) - 1
    return colors[large[neighbors < 2]], areas[large[neighbors < 2]]


def _add_opaque_entry(colors: UInt8Array, pin_count: int, size: int) -> UInt8Array:
    """Add an opaque entry, for an image with too few opaque pixels to have formed a cluster."""
    index = colors[:, 3].argmax()
    entry = colors[index] | np.array([0, 0, 0, 255], np.uint8)
    if len(colors) == size:
        colors = np.delete(colors, index if index >= pin_count else -1, axis=0)
    return np.vstack([colors, entry])


def refit_palette(palette: Palette, means: FloatArray, weights: FloatArray) -> Palette:
    """Move free entries to the premultiplied `means`, keeping greys grey and opaque ones opaque."""
    old = palette.colors
    new = round_colors(means, old[:, 3] == 255, is_gray(old))
    return palette._replace(colors=np.where((palette.is_fixed | (weights <= 0))[:, None], old, new))
