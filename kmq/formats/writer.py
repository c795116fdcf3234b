"""The interfaces of output formats: `OutputFormat` for stills, `AnimationWriter` for frames."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from itertools import repeat
from typing import ClassVar, NamedTuple

from kmq.color import has_partial_alpha
from kmq.errors import MultiFrameError, WriteError
from kmq.formats import import_writer
from kmq.formats.bits import round_up_bit_depth
from kmq.image import Animation, Metadata, PaletteImage, RgbaImage, Subframe
from kmq.limits import MAX_SIDE_PIXELS, is_within_frame_limits
from kmq.srgb import CONVERTED_NOTE, to_srgb

_ANIMATION_FORMATS = "kmq", "png", "gif", "webp"
_MAX_TIME_DENOMINATOR = 1 << 19


class WriteOptions(NamedTuple):
    effort: str = "normal"
    packed: bool = False
    name: str = ""  # the file's stem, from which the C format derives identifiers


class Encoded(NamedTuple):
    data: bytes
    notes: tuple[str, ...] = ()  # what was lost to the format's limits


class OutputFormat(NamedTuple):
    name: str
    suffixes: tuple[str, ...]  # the first is the default
    write: Callable[[PaletteImage, WriteOptions], bytes]  # gets only supported metadata
    cost_model: str | None = "deflate"  # the `kmq.remap` kernel that models its bit costs, if any
    max_side: int = MAX_SIDE_PIXELS
    is_slow_at_max_effort: bool = False  # effort "max" is so slow that searches use "normal"
    supports_packing: bool = False  # supports `WriteOptions.packed`
    stores_palette: bool = True
    stores_raw_indices: bool = False  # the file is only indices, of 1, 2, 4 or 8 bits each
    stores_name: bool = False  # uses `WriteOptions.name`
    supports_partial_alpha: bool = True
    supports_profile: bool = True
    supports_color_chunks: bool = True
    supports_dpi: bool = True
    supports_light_levels: bool = False

    @property
    def binary_alpha_note(self) -> str:
        return f"{self.name.upper()} has no partial transparency, so alpha was thresholded"

    def get_bits_per_index(self, image: PaletteImage) -> int:
        """Return the bits per index that reports show for `image` in this format."""
        bits = image.bits_per_index
        return round_up_bit_depth(bits) if self.stores_raw_indices else bits

    def check_dimensions(self, width: int, height: int) -> None:
        if max(width, height) > self.max_side:
            limit = f"at most {self.max_side:,} pixels a side"
            raise WriteError(f"{self.name.upper()} supports {limit}, not {width}×{height}")

    def encode(self, image: PaletteImage, options: WriteOptions) -> Encoded:
        """Convert `image` to what this format supports, and serialise it."""
        self.check_dimensions(image.width, image.height)
        fitted, notes = self.adapt_image(image)
        return Encoded(self.write(fitted, options), notes)

    def stores_color_space(self, metadata: Metadata) -> bool:
        # cICP overrides a profile, so the profile alone would change the colours.
        uses_profile = bool(metadata.profile) and b"cICP" not in metadata.chunks
        return self.supports_color_chunks or (self.supports_profile and uses_profile)

    def adapt_image(self, image: PaletteImage) -> tuple[PaletteImage, tuple[str, ...]]:
        """Return `image` with only supported colours and metadata, and a note for each loss."""
        notes = []
        palette, metadata = image.palette, image.metadata
        if not self.supports_color_chunks:
            profile = metadata.profile if self.stores_color_space(metadata) else b""
            if not profile:
                palette = to_srgb(palette, metadata)
                if metadata.profile or (palette != image.palette).any():
                    notes.append(CONVERTED_NOTE)
            metadata = Metadata(profile)
        if image.metadata.has_light_levels and not self.supports_light_levels:
            notes.append("the HDR light levels were dropped")
        if image.metadata.dpi and not self.supports_dpi:
            notes.append("the DPI was dropped")
        if not self.supports_partial_alpha and has_partial_alpha(palette):
            notes.append(self.binary_alpha_note)
        return image._replace(palette=palette, metadata=metadata), tuple(notes)


def add_durations(first: Fraction, second: Fraction) -> Fraction:
    """Add two durations, rounding so that the denominator of a long sum stays bounded."""
    return (first + second).limit_denominator(_MAX_TIME_DENOMINATOR)


class AnimationWriter:
    """Encodes an animation one subframe at a time, and retains only the compressed bytes."""

    name: ClassVar[str]
    time_unit: ClassVar[Fraction | None] = None  # seconds; None if any duration is exact
    min_duration: ClassVar = Fraction(11, 1000)  # seconds; browsers ignore shorter durations
    max_duration: ClassVar = 65_534  # seconds; a longer frame is repeated
    max_play_count: ClassVar = 2**31 - 1
    supports_default_image: ClassVar = False
    alignment: ClassVar = 1  # of a subframe's left and top, in pixels
    prefers_blending: ClassVar = True  # unchanged pixels are cheapest as transparent
    supports_replace: ClassVar = True  # a subframe can erase pixels without a disposal
    supports_local_palette: ClassVar = True  # a frame can cheaply have its own palette

    def __init__(self, animation: Animation, options: WriteOptions, shared_palette: bool) -> None:
        """With `shared_palette`, each subframe's palette extends that of the previous one."""
        self.animation, self.options, self.shared_palette = animation, options, shared_palette
        self.encoded_frames: list[bytes] = []
        self.byte_count = 0  # total length of `encoded_frames`

    def append_frame(self, data: bytes) -> None:
        self.encoded_frames.append(data)
        self.byte_count += len(data)

    def add_subframe(self, subframe: Subframe, duration: Fraction) -> None:
        """Encode `subframe`, to be displayed for `duration` seconds."""
        raise NotImplementedError

    def finish(self) -> bytes:
        """Return the complete file."""
        raise NotImplementedError

    @classmethod
    def quantize_durations(cls, animation: Animation) -> Animation:
        """Round, split or drop frames to fit the format's durations, without cumulative error."""
        notes = list(animation.notes)
        durations: list[Fraction] = []
        repeat_counts = []
        lag = Fraction()  # source time minus output time so far
        for number, duration in enumerate(animation.durations, 1):
            lag = add_durations(lag, duration)
            rounded = round(lag / cls.time_unit) * cls.time_unit if cls.time_unit else lag
            if duration and number == len(animation.durations):  # stays on screen: never drop it
                rounded = max(rounded, cls.min_duration)
            is_kept = rounded >= cls.min_duration or (duration == 0 and cls.supports_default_image)
            repeats = max(1, -(-rounded // cls.max_duration)) * is_kept
            repeat_counts.append(repeats)
            if is_kept:
                step = rounded // repeats if repeats > 1 else 0
                durations += [*[Fraction(step)] * (repeats - 1), rounded - step * (repeats - 1)]
                lag -= rounded
            frame_count = len(durations) - (durations[:1] == [0])
            if not is_within_frame_limits(animation.width, animation.height, frame_count):
                raise WriteError(
                    f"{cls.name} allows {cls.max_duration:,} seconds a frame, so the animation "
                    "would need more frames than kmq can read"
                )
        if drop_count := repeat_counts[animation.has_default_image :].count(0):
            limit = f"at most {round(1 / cls.min_duration)} frames a second"
            notes.append(f"{cls.name} supports {limit}, so {drop_count} were dropped")
        if animation.has_default_image and not cls.supports_default_image:
            notes.append("its default image was dropped")
        if animation.play_count > cls.max_play_count:
            notes.append(f"{cls.name} plays {cls.max_play_count:,} times at most")

        def iter_images() -> Iterator[RgbaImage]:
            for image, count in zip(animation.iter_images(), repeat_counts, strict=True):
                yield from repeat(image, count)

        return animation._replace(
            durations=tuple(durations),
            play_count=min(animation.play_count, cls.max_play_count),
            iter_images=iter_images,
            notes=tuple(notes),
        )


def get_animation_writer(format: str) -> type[AnimationWriter]:
    if format not in _ANIMATION_FORMATS:
        raise MultiFrameError(f"the image is an animation, but {format} output holds one still")
    writer: type[AnimationWriter] = import_writer(format).ANIMATION_WRITER
    return writer
