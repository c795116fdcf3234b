"""Selection of the encoding mode for a quality or size target, for stills and animations."""

from typing import Protocol, TypeVar

from kmq.errors import QualityError, UnmetError
from kmq.formats.writer import Encoded
from kmq.image import PaletteImage
from kmq.limits import MAX_COLORS
from kmq.options import DEFAULT_COLOR_COUNT, Options, QualityRange


class Encoding(Protocol):
    """A still's `Candidate` or an animation's `PassResult`."""

    @property
    def image(self) -> PaletteImage: ...
    @property
    def encoded(self) -> Encoded: ...
    @property
    def size(self) -> int: ...
    @property
    def quality(self) -> float: ...
    @property
    def psnr(self) -> float | None: ...
    @property
    def local_quality_deficit(self) -> float: ...


EncodingT = TypeVar("EncodingT", bound=Encoding, covariant=True)


class Encoder(Protocol[EncodingT]):
    @property
    def notes(self) -> tuple[str, ...]:
        """The losses that the format or the palette forced."""

    def encode_lossless(self) -> EncodingT | None:
        """Return None if the image has too many colours."""

    def encode_fixed(self) -> EncodingT:
        """Encode once, with the requested colour count and the default lambda."""

    def encode_to_quality(self, quality: QualityRange) -> EncodingT:
        """Return the smallest encoding that reaches a target below 100, or else the closest."""

    def encode_to_size(self, max_size: int) -> EncodingT:
        """Return the best encoding of at most `max_size` bytes, or else the smallest."""


def has_target(options: Options) -> bool:
    return options.quality is not None or options.max_size is not None


def get_max_colors(options: Options) -> int:
    if options.fixed_palette:
        return len(options.fixed_palette) // 4
    return int(options.colors or (MAX_COLORS if has_target(options) else DEFAULT_COLOR_COUNT))


def needs_search(options: Options) -> bool:
    """Return True if lambda is searched. With explicit colours, a single quality is a minimum."""
    quality = options.quality
    has_colors = options.colors or (options.palette and not options.shared)
    is_target = quality and (quality.target_quality > quality.min_quality or not has_colors)
    return bool(options.max_size or is_target)


def encode_to_target(encoder: Encoder[EncodingT], options: Options) -> EncodingT:
    """Encode to `options.quality` and `options.max_size`. Raise `UnmetError` if either is unmet."""
    quality, max_size = options.quality, options.max_size
    is_range = quality and quality.target_quality > quality.min_quality
    if max_size is not None:
        encoding = _encode_to_quality(encoder, quality, options) if quality and is_range else None
        if not encoding or encoding.size > max_size:
            encoding = encoder.encode_to_size(max_size)
        if encoding.size > max_size:
            raise UnmetError(
                f"{max_size:,} bytes is out of reach: the minimum is {encoding.size:,}",
                f"--max-size {encoding.size} would work",
                encoding.quality,
            )
    elif quality and needs_search(options):
        encoding = _encode_to_quality(encoder, quality, options)
    else:
        encoding = encoder.encode_fixed()
        if quality and encoding.quality < quality.min_quality:
            encoding = _encode_to_quality(encoder, quality, options)
    if quality and encoding.quality < quality.min_quality:
        raise _make_quality_error(encoding, options, quality.min_quality, encoder.notes)
    return encoding


def _encode_to_quality(
    encoder: Encoder[EncodingT], quality: QualityRange, options: Options
) -> EncodingT:
    """Encode losslessly for a target of 100 if possible, or else search for at most 99.9."""
    if quality.target_quality == 100 and (lossless := encoder.encode_lossless()):
        return lossless
    if quality.min_quality == 100 and not options.fixed_palette:
        raise UnmetError(
            f"quality 100 is lossless, and the image has over {get_max_colors(options)} colours",
            "--quality 0-100 gives the best lossy result",
            0,
        )
    target_quality = min(quality.target_quality, 99.9)
    return encoder.encode_to_quality(quality._replace(target_quality=target_quality))


def _make_quality_error(
    best: Encoding, options: Options, min_quality: float, notes: tuple[str, ...]
) -> QualityError:
    """Return an error that names the option that limits the quality, and how to relax it."""
    if options.max_size:
        cause, hint = f"in {options.max_size:,} bytes", "a larger --max-size"
    elif options.shared:
        cause, hint = "with the shared palette", "no --shared"
    elif options.fixed_palette:
        cause, hint = "with this palette", "no --palette"
    elif options.colors and options.colors < MAX_COLORS:
        cause, hint = f"with {options.colors} colours", "more --colors"
    elif notes:
        cause, hint = f"since {notes[0]}", "--format png"
    else:
        cause, hint = f"with {MAX_COLORS} colours, the maximum palette size", ""
    error = QualityError(
        f"quality {min_quality:g} is out of reach {cause}: the best is {best.quality:g}",
        f"use --quality {int(best.quality)}-{min_quality:g}" + (f" or {hint}" if hint else ""),
        best.quality,
    )
    error.best_bytes = best.size
    return error
