"""Compression of one still image, losslessly or through the quantizer and the searches."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kmq.encode.candidate import Candidate, select_for_quality, select_for_size
from kmq.encode.quantizer import DISPLAY_KERNEL, Quantizer, make_quantizer_config, select_kernel
from kmq.encode.result import Result, StillResult
from kmq.encode.targets import encode_to_target, get_max_colors, has_target, needs_search
from kmq.encode.transparency import HiddenColors, fit_transparency, remove_hidden_colors
from kmq.errors import UnmetError
from kmq.formats import get_format
from kmq.formats.writer import WriteOptions
from kmq.image import HIDDEN_COLOR_NOTE, PaletteImage, RgbaImage
from kmq.lazy import cached_property
from kmq.limits import MAX_COLORS
from kmq.metrics.quality_metric import QualityMetric
from kmq.options import Options, QualityRange
from kmq.palette.fixed import apply_palette_prefix, unpack_palette
from kmq.palette.indexing import index_and_sort
from kmq.palette.pixel_statistics import ImageStats
from kmq.srgb import convert_image_to_srgb
from kmq.tuning import SMALL_IMAGE_AXES, SMALL_SIDE

if TYPE_CHECKING:
    from kmq.encode.factory import CandidateFactory


def compress_still(image: RgbaImage, options: Options, name: str = "") -> Result:
    """Compress `image`, or raise `UnmetError`. `name` is for formats that store an identifier."""
    get_format(options.format).check_dimensions(image.width, image.height)
    image = convert_image_to_srgb(image) if options.srgb else image
    encoder = StillEncoder(image, options, name)
    candidate = encode_to_target(encoder, options)
    keeps_indices = image.indexed and candidate.image.indices is image.indexed.indices
    notes = tuple(note for note in image.notes if not (keeps_indices and note == HIDDEN_COLOR_NOTE))
    target = options.quality and options.quality.target_quality
    if target and candidate.quality < target:
        notes += (f"quality {target:g} is out of reach, so this is the best that was found",)
    return StillResult(candidate, notes + encoder.notes)


class StillEncoder:
    """The `targets.Encoder` for a still image."""

    def __init__(self, source: RgbaImage, options: Options, name: str) -> None:
        self.source, self.options, self.max_colors = source, options, get_max_colors(options)
        self.write_options = WriteOptions(options.effort, options.packed, name)
        self.metric = QualityMetric(source, use_cache=has_target(options))
        self.stats = ImageStats.from_pixels(source.pixels)
        self.image, self.notes = fit_transparency(source, self.stats, options)
        self.lossless = self._create_lossless_candidate()
        hidden = None
        if self.stats.hidden_color_count and options.palette is None:
            hidden = HiddenColors.from_image(source, self.max_colors)
        if self.stats.hidden_color_count and not (hidden or self.lossless):
            raise UnmetError(
                "the palette cannot hold the colours under alpha 0; --strip drops them"
            )
        self.hidden = hidden

    def _create_lossless_candidate(self) -> Candidate | None:
        """Index `image` exactly, reusing any source indices. Return None for too many colours."""
        image = index_and_sort(self.image, self.max_colors)
        indexed, capacity = self.source.indexed, self.options.colors or MAX_COLORS
        is_unchanged = self.image is self.source
        if image and self.options.palette:
            image = apply_palette_prefix(
                unpack_palette(self.options.palette), image, self.max_colors
            )
        elif image and indexed and is_unchanged and indexed.indices.max() < capacity:
            image = indexed._replace(palette=indexed.palette[:capacity])
        return image and Candidate(
            image, self.metric, self.options.format, self.write_options, lossless=is_unchanged
        )

    @cached_property
    def quantizer(self) -> Quantizer:
        image, max_colors = self.image, self.max_colors
        if hidden := self.hidden:
            image, max_colors = remove_hidden_colors(image), max_colors + 1 - len(hidden.colors)
        stats = self.stats if image is self.source else ImageStats.from_pixels(image.pixels)
        config = make_quantizer_config(self.options, stats, max_colors)
        if needs_search(self.options) and min(image.width, image.height) < SMALL_SIDE:
            config = config._replace(tuning=config.tuning._replace(axes=SMALL_IMAGE_AXES))
        return Quantizer(image, stats, config)

    def _requires_lossless(self, lossless: Candidate) -> bool:
        """Return True if the image is uniform, or if quantization would drop hidden colours."""
        is_uniform = (
            lossless.image.color_count == 1
            or self.stats.transparent_count == self.stats.pixel_count
        )
        return is_uniform or bool(self.stats.hidden_color_count and not self.hidden)

    def encode_lossless(self) -> Candidate | None:
        return self.lossless

    def encode_fixed(self) -> Candidate:
        if self.lossless:
            return self.lossless
        palette = self.quantizer.palettes.get(self.quantizer.config.max_colors)
        rd_lambda = self.quantizer.config.tuning.get_lambda(palette)
        return self._make_candidate(self.quantizer.quantize(palette, rd_lambda).image)

    def encode_to_quality(self, quality: QualityRange) -> Candidate:
        from kmq.encode.search import search_quality

        if self.lossless and self._requires_lossless(self.lossless):
            return self.lossless
        pool = [search_quality(self.make_factory(), quality)]
        if self.lossless:
            pool.insert(0, self.lossless)
        elif self._dithers_by_default and pool[0].quality < quality.target_quality:
            pool.insert(0, self._encode_default())
        return select_for_quality(pool, quality)

    def encode_to_size(self, max_size: int) -> Candidate:
        from kmq.encode.search import estimate_cost, search_size

        lossless = self.lossless
        if lossless and (lossless.size <= max_size or self._requires_lossless(lossless)):
            return lossless
        # The default encoding has a lower lambda for its colours, which suits some small images.
        is_cheap = estimate_cost(self.stats) < 0.5 and not (self.options.palette or self.hidden)
        pool = [self._encode_default()] if is_cheap or self._dithers_by_default else []
        return select_for_size([*pool, search_size(self.make_factory(), max_size)], max_size)

    def make_factory(self) -> "CandidateFactory":
        from kmq.encode.factory import CandidateFactory

        return CandidateFactory(self.quantizer, self.metric, self._make_candidate)

    def _make_candidate(self, image: PaletteImage, **fields: Any) -> Candidate:
        """Return a candidate for the quantized `image`, with any hidden colours restored."""
        image = self.hidden.restore(image) if self.hidden else image
        return Candidate(image, self.metric, self.options.format, self.write_options, **fields)

    @property
    def _default_options(self) -> Options:
        return replace(self.options, quality=None, max_size=None)

    def _encode_default(self) -> Candidate:
        encoder = StillEncoder(self.source, self._default_options, self.write_options.name)
        return encoder.encode_fixed()

    @property
    def _dithers_by_default(self) -> bool:
        """True for a fixed palette, which may be too ill-matched to score well at any lambda."""
        return select_kernel(self._default_options) == DISPLAY_KERNEL != select_kernel(self.options)
