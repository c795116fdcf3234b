"""Quantization of one image: histogram, palette, then rate-distortion optimized indices."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kmq.arrays import FloatArray, UInt8Array
from kmq.encode.targets import needs_search
from kmq.formats import get_format
from kmq.image import Palette, PaletteImage, RgbaImage
from kmq.lazy import cached_property
from kmq.options import ORDERED, Options
from kmq.palette.fixed import unpack_palette
from kmq.palette.generate import PaletteGenerator, refit_palette
from kmq.palette.histogram import Histogram
from kmq.palette.indexing import remove_unused_entries, reorder_palette
from kmq.palette.pixel_statistics import ImageStats
from kmq.remap.blocks import remap_blocks
from kmq.remap.dispatch import choose_indices, compute_block_weights
from kmq.remap.params import RemapParams
from kmq.tuning import EffortParams, TuningParams, choose_params

if TYPE_CHECKING:
    from kmq.metrics.tolerance import Tolerance

DISPLAY_KERNEL = "display"  # the default dither for a fixed palette
LARGE_IMAGE_PIXELS = 4_000_000
_SHARED_LAMBDA_SCALE = 0.85  # compensates for a shared palette, which cannot be refitted
_ENTRY_BITS = 110  # its colour, and its effect on the code tables and on the matches
_REPAIR_DITHER = 0.9
_MAX_LZW_PASSES = 3
_HIGH_LAMBDA = 300
_BINNING_ERROR_WEIGHT = 3  # a typical pixel's weight in the histogram
_COLOR_COUNTS = np.array(sorted({round(2 ** (step / 4)) for step in range(33)}))


class QuantizerConfig(NamedTuple):
    max_colors: int
    fixed_palette: UInt8Array | None  # exactly these colours, in this order
    tuning: TuningParams
    effort: EffortParams
    kernel: str | None  # the name of the remapping kernel
    dither: float
    has_rate_model: bool  # if the kernel has none, only fewer colours reduce the size
    pinned: UInt8Array = np.zeros((0, 4), np.uint8)  # the first entries of a learned palette

    def build_histogram(self, image: RgbaImage, stats: ImageStats) -> Histogram:
        return Histogram.from_pixels(image.pixels, stats, self.max_colors, self.tuning, self.effort)


class PaletteCache:
    """Palettes of any size from one histogram, and the estimated error of each size."""

    def __init__(self, histogram: Histogram, stats: ImageStats, config: QuantizerConfig) -> None:
        self.histogram, self.stats, self.config = histogram, stats, config
        self._generator = PaletteGenerator(histogram, stats, config.tuning, config.pinned)
        self._palettes: dict[int, Palette] = {}

    def get(self, color_count: int) -> Palette:
        """Return the fixed palette, or one of `color_count` entries, learned on first use."""
        max_colors, fixed_palette, _, effort, *_, pinned = self.config
        color_count = max(color_count, min(len(pinned) + 1, max_colors))
        if color_count not in self._palettes:
            self._palettes[color_count] = (
                self._generator.generate_palette(color_count, effort)
                if fixed_palette is None
                else self._generator.create_fixed_palette(fixed_palette)
            )
        return self._palettes[color_count]

    def choose_color_counts(self, rd_lambdas: FloatArray) -> FloatArray:
        """Return the colour count that minimizes error + lambda × bits, for each lambda."""
        max_colors, fixed_palette, tuning, *_ = self.config
        is_learned = fixed_palette is None
        counts = np.minimum(_COLOR_COUNTS, max_colors) if is_learned else np.array([max_colors])
        doubling_bits = tuning.bits_per_doubling * self.stats.non_repeated_count
        # At a high lambda the indices take few bits, whatever the colour count.
        attenuation = (1 + rd_lambdas[:, None] / _HIGH_LAMBDA) ** -0.5
        bits = _ENTRY_BITS * counts + attenuation * doubling_bits * np.log2(counts)
        best: FloatArray = counts[(self.errors[counts - 1] + rd_lambdas[:, None] * bits).argmin(1)]
        return best

    @cached_property
    def errors(self) -> FloatArray:
        """The image's estimated weighted squared error with 1, 2, ..., `max_colors` colours."""
        max_colors, fixed_palette, *_ = self.config
        if fixed_palette is None:
            errors = self._generator.estimate_total_errors(max_colors)
        else:
            errors = np.full(max_colors, self.get(max_colors).total_error)
        return (
            errors
            + _BINNING_ERROR_WEIGHT * self.histogram.binning_error * self.stats.non_repeated_count
        )

    @cached_property
    def min_typical_error(self) -> float:
        """The largest palette's typical error; estimated for a graphic, which may never need it."""
        max_colors, fixed_palette, *_ = self.config
        if fixed_palette is None and not self.stats.is_photo:
            return self._generator.estimate_typical_error(max_colors)
        return self.get(max_colors).typical_error


class Quantizer:
    """Quantizes one image repeatedly, caching whatever does not depend on lambda."""

    def __init__(self, image: RgbaImage, stats: ImageStats, config: QuantizerConfig) -> None:
        self.image, self.stats, self.config = image, stats, config
        self.is_large = stats.pixel_count > LARGE_IMAGE_PIXELS  # then memory outweighs time

    @cached_property
    def palettes(self) -> PaletteCache:
        histogram = self.config.build_histogram(self.image, self.stats)
        return PaletteCache(histogram, self.stats, self.config)

    def get_block_weights(self) -> FloatArray:
        """Return the error weights of each 4×4 block, in an array that the caller may modify."""
        if self.is_large:
            return compute_block_weights(self.image.pixels, self.config.tuning)
        return self._block_weights.copy()

    @cached_property
    def _block_weights(self) -> FloatArray:
        return compute_block_weights(self.image.pixels, self.config.tuning)

    def quantize(
        self,
        palette: Palette,
        rd_lambda: float,
        tolerance: Tolerance | None = None,
        block_weights: FloatArray | None = None,
    ) -> Quantization:
        """Remap the image to `palette`, minimizing error + `rd_lambda` × bits, and refit it."""
        _, fixed_palette, tuning, effort, kernel, dither, _, pinned = self.config
        pixels, is_learned = self.image.pixels, fixed_palette is None
        weights = self.get_block_weights() if block_weights is None else block_weights
        may_reorder = is_learned and not len(pinned)
        palette = reorder_palette(palette, pixels) if may_reorder else palette
        # Dither needs the extreme colours.
        may_refit = is_learned and tuning.is_perceptual and not dither
        for _ in range(effort.passes if may_refit else 1):
            params = self.make_remap_params(pixels, palette, weights, rd_lambda, tolerance)
            remapped = choose_indices(params, kernel)
            if may_refit:
                palette = refit_palette(palette, remapped.means, remapped.weights)
        image = PaletteImage(
            palette.colors, remapped.indices, self.image.metadata, remapped.parse_hints
        )
        image = remove_unused_entries(image, remapped.weights > 0) if may_reorder else image
        return Quantization(self, image, palette, rd_lambda, tolerance)

    def make_remap_params(
        self,
        pixels: UInt8Array,
        palette: Palette,
        block_weights: FloatArray,
        rd_lambda: float,
        tolerance: Tolerance | None,
    ) -> RemapParams:
        _, _, tuning, effort, _, dither, *_ = self.config
        # When lambda is small relative to the palette's error, only dither can raise the score.
        boost = 1 + tuning.dither_boost * max(0, 1 - 3 * rd_lambda / (palette.typical_error + 1e-9))
        tuning = tuning._replace(
            luma_feedback=boost * tuning.luma_feedback,
            chroma_feedback=boost * tuning.chroma_feedback,
        )
        return RemapParams(
            pixels, palette, block_weights, rd_lambda, tuning, effort, dither, tolerance
        )


class Quantization(NamedTuple):
    """A quantized still and its parameters. It is a `constraints.Repairable`."""

    quantizer: Quantizer
    image: PaletteImage
    palette: Palette  # tells which colours are fixed
    rd_lambda: float
    tolerance: Tolerance | None
    reencode_count: int = 0

    def find_protected_entries(self) -> NDArray[np.bool]:
        return self.palette.replace_colors(self.image.palette).is_fixed

    def apply_corrections(self, image: PaletteImage) -> Quantization:
        return self._replace(image=image)

    def reencode_blocks(
        self, image: PaletteImage, weights: FloatArray, mask: NDArray[np.bool]
    ) -> Quantization:
        """Remap the blocks in `mask` with the rate model first, and after that with dither."""
        quantizer, kernel = self.quantizer, self.quantizer.config.kernel
        palette = self.palette.replace_colors(image.palette)
        # A local change breaks the pattern of a dither, and invalidates all later LZW strings.
        if not quantizer.config.has_rate_model or (
            kernel == "lzw" and self.reencode_count < _MAX_LZW_PASSES
        ):
            whole = quantizer.quantize(palette, self.rd_lambda, self.tolerance, weights)
            return whole._replace(reencode_count=self.reencode_count + 1)
        params = quantizer.make_remap_params(
            quantizer.image.pixels, palette, weights, self.rd_lambda, self.tolerance
        )
        if self.reencode_count:  # more weight did not suffice, so dither at any cost in bits
            tuning = params.tuning._replace(
                luma_feedback=0, chroma_feedback=0, rarity_penalty=0, repeat_power=0
            )
            params = params._replace(tuning=tuning, dither=_REPAIR_DITHER, tolerance=None)
            kernel = "diffusion"
        remap_blocks(params, kernel, image.indices, mask)
        return self._replace(image=image, reencode_count=self.reencode_count + 1)


def select_kernel(options: Options) -> str | None:
    """Return the name of the remapping kernel, or None for plain nearest-entry remapping."""
    if options.dither:
        return "ordered" if options.dither == ORDERED else "diffusion"
    if options.method == "classic":
        return None
    rate_kernel = None if options.packed else get_format(options.format).cost_model
    searches_lambda = rate_kernel and needs_search(options)
    if options.fixed_palette and not (options.shared or searches_lambda):
        return DISPLAY_KERNEL if options.dither is None else "diffusion"
    return rate_kernel


def make_quantizer_config(options: Options, stats: ImageStats, max_colors: int) -> QuantizerConfig:
    """Derive the quantizer's configuration from `options` and the image's `stats`."""
    kernel = select_kernel(options)
    has_rate_model = kernel is not None and kernel == get_format(options.format).cost_model
    tuning, effort = choose_params(
        options.method, options.effort, stats.is_photo, kernel, needs_search(options)
    )
    if options.dither is not None:  # an explicit strength disables all implicit dithering
        tuning = tuning._replace(luma_feedback=0, chroma_feedback=0, error_correlation_weight=0)
    if not has_rate_model:
        tuning = tuning._replace(rarity_penalty=0)
    if options.shared:
        tuning = tuning._replace(lambda_factor=_SHARED_LAMBDA_SCALE * tuning.lambda_factor)
    is_full_strength = options.dither == ORDERED or kernel == DISPLAY_KERNEL
    dither = 1.0 if is_full_strength else float(options.dither or 0)
    config = QuantizerConfig(max_colors, None, tuning, effort, kernel, dither, has_rate_model)
    if options.palette is None:
        return config
    colors = unpack_palette(options.palette)
    if options.fixed_palette:
        return config._replace(fixed_palette=colors)
    if stats.transparent_count and colors[:, 3].all():
        colors = np.vstack([colors, np.zeros((1, 4), np.uint8)])
    return config._replace(pinned=colors)
