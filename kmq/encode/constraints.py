"""Enforcement of the six local error limits in a still or a frame, without lowering its lambda.

The per-pixel limits (`dot`, `line`, `shade`) mostly hold by construction: the palette covers each
pixel's tolerance, and the kernels stay within it. They only approximate CIELAB, so a few pixels are
corrected afterwards. The limits on local means (`spot`, `patch`, `band`) can be met by dither where
no single entry does, so their blocks are encoded again with more weight and with new entries.

`ratios` is always local error ÷ limit, with shape (6 limits, block rows, block columns).
"""

from __future__ import annotations

import logging
from typing import Protocol, Self, TypeVar

import numpy as np
from deflate import crc32
from numpy.typing import NDArray

from kmq import kmeans
from kmq.arrays import FloatArray, UInt8Array
from kmq.color import PERCEPTUAL_AXES, premultiply, unpremultiply
from kmq.encode.quantizer import Quantizer
from kmq.image import Palette, PaletteImage, as_packed_rgba
from kmq.lazy import cached_property
from kmq.metrics.correction import enforce_tolerance
from kmq.metrics.quality_metric import QualityMetric
from kmq.metrics.tiles import BLOCK_SIZE, dilate_blocks
from kmq.metrics.tolerance import (
    BAND,
    DOT,
    LIMIT_NAMES,
    SPOT,
    compute_quality_deficit,
    get_dot_radii,
    get_error_limits,
    get_line_radii,
    get_shade_radii,
)
from kmq.palette.allocation import allocate_entries
from kmq.palette.required_colors import RequiredColors
from kmq.tuning import CLASSIC

logger = logging.getLogger(__name__)

# From this quality, nine tenths of the blocks must keep `band` under this fraction of its limit.
_STRICT_QUALITY, _STRICT_BAND_RATIO = 80, 0.65
_MAX_ROUNDS = 16
_MAX_STALLS = 4  # rounds that do not lower the largest error
_FIRST_CORRECTION_SCALE = 1.6  # of the radii that always suffice; this changes fewer pixels
_BOOST_FACTOR = 2.2  # of a block's weight, times the cube of its ratio
_BOOSTED_RATIO = _BOOST_FACTOR ** (-1 / 3)  # the lowest ratio that raises a weight
_MAX_REQUIRED_FRACTION = 0.1  # of a full palette
_RESERVED_FRACTION = 1 / 64  # of the palette, for corrections
_MAX_NEW_ENTRIES = 16  # per round


class Repairable(Protocol):
    """An immutable encoding of a still or a frame, from which a repaired one can be derived."""

    @property
    def image(self) -> PaletteImage: ...

    def find_protected_entries(self) -> NDArray[np.bool]:
        """Return the mask of the entries of `image` that must not be evicted."""

    def apply_corrections(self, image: PaletteImage) -> Self:
        """Return an encoding that keeps the indices and the appended entries of `image`."""

    def reencode_blocks(
        self, image: PaletteImage, weights: FloatArray, mask: NDArray[np.bool]
    ) -> Self:
        """Remap the 8×8 blocks in `mask` to the palette of `image`, with 4×4 block `weights`.

        The result may take over `image.indices`.
        """


RepairableT = TypeVar("RepairableT", bound=Repairable)


class ConstraintEnforcer:
    """The local error limits of one image at one `quality`."""

    def __init__(self, quantizer: Quantizer, metric: QualityMetric, quality: float) -> None:
        self.quantizer, self.metric, self.quality = quantizer, metric, quality
        config = quantizer.config
        # Quality 0 has no limits, and dither and plain nearest-entry remapping ignore tolerances.
        has_tolerance = quality > 0 and config.kernel and not config.dither
        is_used = has_tolerance and config.tuning is not CLASSIC
        self.tolerance = metric.compute_tolerance(quality) if is_used else None

    @cached_property
    def _required_colors(self) -> RequiredColors | None:
        if not self.tolerance or self.quantizer.config.fixed_palette is not None:
            return None
        return RequiredColors.from_pixels(self.quantizer.image.pixels, self.tolerance)

    def get_palette(self, color_count: int) -> Palette:
        """Return `color_count` entries, plus those needed to keep every pixel within tolerance.

        Use fewer base entries if the total would not fit.
        """
        palettes, max_colors = self.quantizer.palettes, self.quantizer.config.max_colors
        if not (required := self._required_colors) or not len(required.counts):
            return palettes.get(color_count)
        capacity = max_colors - int(_RESERVED_FRACTION * max_colors)
        palette = palettes.get(min(color_count, capacity))
        max_missing = int(_MAX_REQUIRED_FRACTION * capacity)
        free_count = max(0, capacity - len(palette.colors))
        missing = required.find_missing_entries(palette.colors, max(free_count, max_missing))
        if len(missing) > free_count:
            palette = palettes.get(capacity - min(max_missing, len(missing) * 5 // 4))
            free_count = max(0, capacity - len(palette.colors))
            missing = required.find_missing_entries(palette.colors, free_count)
        return palette.replace_colors(np.vstack([palette.colors, missing]))

    def enforce_limits(self, encoding: RepairableT) -> tuple[RepairableT, float]:
        """Repair the worst violation of `encoding` until none is left or repairs stop helping.

        Return the best encoding, and 0 if it meets the limits, else 100 − the quality it meets.
        """
        best, min_deficit, stall_count = encoding, np.inf, 0
        initial_palette, boosts = encoding.image.palette, np.ones((1, 1), np.float32)
        history: list[int | None] = []  # the limit that each round corrected, or None for a boost
        while True:
            ratios = self._measure_ratios(encoding.image)
            deficit = compute_quality_deficit(ratios, self.quality)
            if is_stalled := deficit >= min_deficit:
                stall_count += 1
            else:
                best, min_deficit = encoding, deficit
            if not deficit or stall_count > _MAX_STALLS or len(history) == _MAX_ROUNDS:
                return best, min_deficit
            violations, kind = ratios * (ratios > 1), int(ratios.max((1, 2)).argmax())
            figures = LIMIT_NAMES[kind], ratios[kind].max(), np.count_nonzero(violations[kind])
            logger.info("repair: %s is %.2f times its limit, in %d blocks", *figures)

            # If two corrections have not helped, the palette lacks an entry that only a boost adds.
            if kind >= DOT and not (is_stalled and history[-2:] == [kind, kind]):
                scale = 1 if any(history) else _FIRST_CORRECTION_SCALE
                if image := self._correct_pixels(encoding.image, violations, scale):
                    encoding = encoding.apply_corrections(image)
                    history.append(kind)
                    continue
            history.append(None)
            # A window overlaps the neighbouring blocks. A mean near its limit may exceed it next.
            max_ratios = dilate_blocks(np.maximum(violations.max(0), ratios[:DOT].max(0)))
            boosts = boosts * np.maximum(1, _BOOST_FACTOR * np.minimum(max_ratios, 2) ** 3)
            image = self._add_colors(encoding, violations, history.count(None), initial_palette)
            encoding = encoding.reencode_blocks(image, self._boost_weights(boosts), max_ratios > 1)

    def is_banded(self, image: PaletteImage) -> bool:
        """Return True if bands near their limit cover over a tenth of `image`."""
        if self.quality < _STRICT_QUALITY:
            return False
        bands = self._measure_ratios(image)[BAND]
        return bool(np.count_nonzero(bands) > bands.size / 10)

    def _measure_ratios(self, image: PaletteImage) -> FloatArray:
        if self.quality <= 0:
            return np.zeros(1)
        min_ratio = _STRICT_BAND_RATIO if self.quality >= _STRICT_QUALITY else _BOOSTED_RATIO
        return self.metric.measure_error_ratios(image, self.quality, min_ratio)

    def correct_dots(self, image: PaletteImage, mask: NDArray[np.bool]) -> PaletteImage:
        """Enforce the `dot` limit on the pixels in `mask`, modifying `image.indices` in place."""
        return self._enforce_radii(image, get_dot_radii(self.quality), mask, 1)

    def _correct_pixels(
        self, image: PaletteImage, ratios: FloatArray, scale: float
    ) -> PaletteImage | None:
        """Return a copy with `dot`, `line` and `shade` corrected, or None if no pixel can be."""
        dots, lines, shades = ratios[DOT:] > 0
        corrected = image._replace(indices=image.indices.copy())
        for radii, blocks in (
            (get_dot_radii(self.quality), dots),
            (get_line_radii(self.quality, scale / 4), dilate_blocks(lines)),
            (get_shade_radii(self.quality, scale), dilate_blocks(shades)),
        ):
            if blocks.any():
                corrected = self._enforce_radii(corrected, radii, blocks, BLOCK_SIZE)
        if crc32(corrected.indices.data) != crc32(image.indices.data):  # needs no temporary array
            return corrected
        return self._correct_pixels(image, ratios, 1) if scale > 1 else None

    def _enforce_radii(
        self, image: PaletteImage, radii: FloatArray, mask: NDArray[np.bool], side: int
    ) -> PaletteImage:
        """Reassign pixels whose error exceeds `radii`. A `mask` cell covers `side`² pixels."""
        if not self.tolerance:
            return image
        pixels, config = self.quantizer.image.pixels, self.quantizer.config
        capacity = config.max_colors if config.fixed_palette is None else 0
        radii = np.column_stack([radii, get_dot_radii(self.quality)])
        sensitivity = self.tolerance.sensitivity_map
        return enforce_tolerance(
            image, pixels, self.metric.space, sensitivity, radii, mask, side, capacity
        )

    def _boost_weights(self, boosts: FloatArray) -> FloatArray:
        """Return the quantizer's 4×4 block weights, raised by the factor of each 8×8 block."""
        weights = self.quantizer.get_block_weights()
        is_boosted = (boosts > 1).repeat(2, 0).repeat(2, 1)
        rows, columns = np.nonzero(is_boosted[: len(weights), : weights.shape[1]])
        factors = np.minimum(boosts[rows // 2, columns // 2], 1000)
        base, smooth, fine, _ = weights[rows, columns].T * factors
        # Here the local mean matters most, and its chroma counts for more than in the score. After
        # two violations or a severe one, even a flat area may be dithered.
        weights[rows, columns] = np.column_stack(
            [base * np.minimum(factors, 2), base + smooth + fine, fine, factors > 5]
        )
        return weights

    def _add_colors(
        self,
        encoding: Repairable,
        ratios: FloatArray,
        boost_count: int,
        initial_palette: UInt8Array,
    ) -> PaletteImage:
        """Give entries to the colours of violating blocks that are far from every entry.

        Far means beyond the violated limit, and each further boost halves that squared distance.
        Entries that earlier repairs added to `initial_palette` are never evicted.
        """
        image, config = encoding.image, self.quantizer.config
        if config.fixed_palette is not None:
            return image._replace(indices=image.indices.copy())
        max_ratios = ratios.max(0).ravel()
        blocks = np.flatnonzero(max_ratios)
        blocks = blocks[np.argsort(-max_ratios[blocks], kind="stable")]
        blocks = blocks[np.unique(np.geomspace(1, len(blocks), 200).astype(int)) - 1]
        entries = premultiply(image.palette) @ PERCEPTUAL_AXES
        colors = _find_worst_colors(
            self.quantizer.image.pixels, blocks, entries, -(-6 // boost_count)
        )
        points = colors @ PERCEPTUAL_AXES
        limits = get_error_limits(self.quality)[ratios.reshape(6, -1)[:, blocks].argmax(0)]
        thresholds = limits**2 / 2 ** (boost_count - 1)
        errors = _compute_errors(points, entries) / thresholds
        selected: list[int] = []
        while errors.max() > 1 and len(selected) < _MAX_NEW_ENTRIES:
            selected.append(int((errors * (errors > 1) * max_ratios[blocks] ** 4).argmax()))
            errors = np.minimum(errors, ((points - points[selected[-1]]) ** 2).sum(1) / thresholds)
        is_protected = encoding.find_protected_entries() | (image.palette[:, 3] == 0)
        is_protected |= ~np.isin(as_packed_rgba(image.palette), as_packed_rgba(initial_palette))
        is_protected[: len(config.pinned)] = True
        # A first try with the present entries costs less than an eviction, unless a colour is lost.
        is_protected |= boost_count == 1 and not ratios[[SPOT, DOT]].any()
        sensitivity_map = (self.tolerance or self.metric.compute_tolerance(0)).sensitivity_map
        missing = unpremultiply(colors[selected])
        return allocate_entries(
            image,
            missing,
            config.max_colors,
            is_protected,
            self.quantizer.image.pixels,
            sensitivity_map,
        )


def _find_worst_colors(
    pixels: UInt8Array, blocks: NDArray[np.intp], entries: FloatArray, pixel_count: int
) -> FloatArray:
    """Return a premultiplied colour for each of `blocks`, which are indices in row-major order.

    It is the mean of the `pixel_count` pixels most like the one farthest from the points `entries`.
    """
    height, width, _ = pixels.shape
    block_rows, block_columns = np.divmod(blocks[:, None, None], -(-width // BLOCK_SIZE))
    rows = np.minimum(BLOCK_SIZE * block_rows + np.arange(BLOCK_SIZE)[:, None], height - 1)
    columns = np.minimum(BLOCK_SIZE * block_columns + np.arange(BLOCK_SIZE), width - 1)
    colors = premultiply(pixels[rows, columns].reshape(-1, 4)).reshape(len(blocks), -1, 4)
    points, block_indices = colors @ PERCEPTUAL_AXES, np.arange(len(blocks))
    errors = _compute_errors(points.reshape(-1, 4), entries).reshape(len(blocks), -1)
    outliers = points[block_indices, errors.argmax(1)]
    nearest = np.argsort(((points - outliers[:, None]) ** 2).sum(2), axis=1, kind="stable")
    means: FloatArray = colors[block_indices[:, None], nearest[:, :pixel_count]].mean(1)
    return means


def _compute_errors(points: FloatArray, entries: FloatArray) -> FloatArray:
    """Return the squared distance from each of `points` to the nearest of `entries`."""
    errors: FloatArray = ((points - entries[kmeans.assign(points, entries)]) ** 2).sum(1)
    return errors
