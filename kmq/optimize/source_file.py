"""A PNG or GIF that is rewritten in its own format: parsed, decoded and classified on demand."""

from __future__ import annotations

import io
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import PurePath
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from kmq.arrays import UInt8Array
from kmq.encode.report_fields import get_palette_fields, get_size_fields
from kmq.encode.result import Result
from kmq.errors import ReadError, UnmetError
from kmq.formats.decoded import DecodedImage, get_file_size
from kmq.formats.png.chunks import GRAY
from kmq.formats.png.raster import deflate_rows
from kmq.formats.png.read import decode_chunks
from kmq.formats.png.rewrite import DATA_CHUNKS, PngFile
from kmq.formats.reader import check_complete, parse_container, read_image, translate_decoder_errors
from kmq.formats.samples import has_reduced_depth, to_rgba_image
from kmq.image import Animation, PaletteImage, RgbaImage
from kmq.lazy import cached_property
from kmq.optimize.data_detection import detect_data_by_pixels, is_fixed_palette, is_nearly_gray
from kmq.optimize.data_paths import detect_data_by_path, detect_data_by_weak_hint
from kmq.options import Options, Resize
from kmq.palette.indexing import MAX_DRAWING_COLORS, index_losslessly
from kmq.pipeline import compress_image
from kmq.transform import apply_transforms

if TYPE_CHECKING:
    from kmq.formats.gif.rewrite import GifFile


def check_byte_limit(size: int, max_size: int | None) -> str:
    """Return a description of the violation, or an empty string if `size` is within the limit."""
    is_over = max_size and size > max_size
    return f"{size:,} bytes is over the limit of {max_size:,}" if is_over else ""


def describe_dimension_violation(width: int, height: int) -> str:
    return f"{width}×{height} is larger than --resize allows"


class PassCache:
    """Memoizes deflate and the palette search between the passes over one file.

    Results are keyed by their complete input, so a hit never changes an outcome.
    """

    def __init__(self) -> None:
        self._streams: dict[tuple[bytes, int], bytes] = {}
        self._last_search: tuple[RgbaImage, Options, Result | UnmetError] | None = None

    def deflate_rows(self, rows: UInt8Array, level: int) -> bytes:
        key = sha256(rows.data).digest(), level
        if key not in self._streams:
            self._streams[key] = deflate_rows(rows, level)
        return self._streams[key]

    def compress_image(self, image: RgbaImage | Animation, options: Options) -> Result:
        """Compress `image`, reusing the result or error of the last call with equal input."""
        if not isinstance(image, RgbaImage) or image.indexed:
            return compress_image(image, options)
        if not self._last_search or not self._is_last_input(image, options):
            try:
                self._last_search = image, options, compress_image(image, options)
            except UnmetError as error:
                # The traceback would keep the search's buffers alive.
                self._last_search = image, options, error.with_traceback(None)
        if isinstance(outcome := self._last_search[2], UnmetError):
            raise outcome
        return outcome

    def _is_last_input(self, image: RgbaImage, options: Options) -> bool:
        assert self._last_search
        last_image, last_options, _ = self._last_search
        last_key = last_options, last_image.metadata, last_image.notes
        is_same_key = last_key == (options, image.metadata, image.notes)
        return is_same_key and np.array_equal(last_image.pixels, image.pixels)


@dataclass
class SourceFile:
    """Each property is computed at most once, and only if a policy rule needs it."""

    file: IO[bytes]
    options: Options  # its `format` is the file's own
    paths: tuple[PurePath, ...]  # relative to the project; a symlink adds its target's
    content: str
    in_place: bool
    strip: bool = True
    indexed: bool = True
    pass_cache: PassCache = field(default_factory=PassCache)  # survives `dataclasses.replace`
    _samples: DecodedImage | None = field(default=None, init=False)

    # The options

    @property
    def requests_palette(self) -> bool:
        return bool(self.options.colors or self.options.palette)

    @property
    def requests_lossless(self) -> bool:
        quality = self.options.quality
        return bool(quality and quality.min_quality == 100 and not self.requests_palette)

    @property
    def has_default_options(self) -> bool:
        return not (self.options.quality or self.options.max_size or self.requests_palette)

    @property
    def meets_max_size(self) -> bool:
        """Whether the file is within `max_size`, and no other option requires a new palette."""
        quality, max_size = self.options.quality, self.options.max_size
        is_range = not self.in_place and quality and quality.target_quality > quality.min_quality
        needs_palette = self.requests_palette or is_range
        return bool(max_size and not needs_palette and self.is_within(max_size))

    @cached_property
    def unrotated_options(self) -> Options:
        """The options, with `resize` transposed if the pixels stay rotated by 90 degrees."""
        resize = self.options.resize
        if isinstance(resize, Resize) and self.in_place and not self.strip and self._is_transposed:
            return replace(self.options, resize=Resize(resize.height, resize.width))
        return self.options

    # The container

    @cached_property
    def container(self) -> PngFile | GifFile:
        return parse_container(self.file, self.options.format)

    @cached_property
    def stripped_data(self) -> bytes | None:
        """The file without its metadata, or None if it has none or `strip` is off."""
        return self.container.strip_metadata(self.in_place) if self.strip else None

    @cached_property
    def stripped_container(self) -> PngFile | GifFile:
        """The container that a rewrite starts from."""
        data = self.stripped_data
        return parse_container(io.BytesIO(data), self.options.format) if data else self.container

    @property
    def size(self) -> int:
        """The file's size in bytes after any stripping."""
        return len(self.stripped_data) if self.stripped_data else get_file_size(self.file)

    def is_within(self, max_bytes: int) -> bool:
        # Stripping takes time, and most files are too large by their pixel data alone.
        return self.container.pixel_data_size <= max_bytes and self.size <= max_bytes

    @property
    def limit_violation(self) -> str:
        """A description of how it exceeds `resize` or `max_size`, or an empty string."""
        if self._exceeds_dimensions:
            return describe_dimension_violation(self.container.width, self.container.height)
        return check_byte_limit(self.size, self.options.max_size)

    @property
    def needs_transform(self) -> bool:
        """Whether its size or frame rate must change, so that its pixel data cannot be kept."""
        if self.in_place:
            return self._exceeds_dimensions
        is_requested = bool(self.options.resize or self.options.fps)
        return is_requested and apply_transforms(self.image, self.options) is not self.image

    @property
    def _exceeds_dimensions(self) -> bool:
        """Whether it is larger than `resize`, which in place is a maximum that exempts data."""
        if not (self.in_place and isinstance(resize := self.options.resize, Resize)):
            return False
        size = (self.container.width, self.container.height)[:: -1 if self._is_transposed else 1]
        return not (resize.contains(*size) or self._is_nine_patch or self.data_kind)

    @property
    def _is_transposed(self) -> bool:
        return isinstance(self.container, PngFile) and self.container.is_transposed

    @property
    def _is_nine_patch(self) -> bool:
        png, has_suffix = self.container, any(p.name.lower().endswith(".9.png") for p in self.paths)
        return isinstance(png, PngFile) and (png.is_compiled_nine_patch or has_suffix)

    @property
    def is_still_png(self) -> bool:
        return isinstance(self.container, PngFile) and not self.container.animated

    @property
    def allows_lossless_fallback(self) -> bool:
        return self.is_still_png and not self.requests_palette

    @property
    def indexed_kind(self) -> str | None:
        """A message that says why it is rewritten only with --indexed, or None."""
        if not isinstance(self.container, PngFile):
            return "it is a GIF"
        if self.container.animated:
            return "it is an animation"
        return "it is indexed already" if self.container.has_own_palette else None

    @property
    def skip_reason(self) -> str | None:
        """A message that names what a rewrite would invalidate, or None."""
        return self.container.find_skip_reason(self.strip)

    @property
    def truecolor_reason(self) -> str | None:
        """A message that says why no palette of any quality may be used, or None."""
        if not isinstance(png := self.container, PngFile):
            return None
        if self._is_nine_patch:
            return "it is a nine-patch"
        if self._needs_16_bits:
            return "it has 16 bits a channel"
        return "it has a grey profile" if png.has_gray_profile else None

    # The pixels

    def read_samples(self) -> DecodedImage:
        """Decode a still PNG once for both `image` and a lossless rewrite.

        16-bit samples are streamed on each call instead, since they would triple the peak memory.
        """
        if self._samples:
            return self._samples
        png = self.stripped_container if self.in_place else self.container
        assert isinstance(png, PngFile)
        with translate_decoder_errors("png"):
            samples = decode_chunks(lambda: iter(png.chunks))
            if png.header.depth <= 8:
                self._samples = samples = samples._replace(tiles=list(samples.tiles))
        return samples

    def release_samples(self) -> None:
        self._samples = None

    def load_image(self) -> RgbaImage | Animation:
        """Return `image`, and free the cached samples, since a search needs the memory."""
        image = self.image
        self.release_samples()
        return image

    @cached_property
    def image(self) -> RgbaImage | Animation:
        """Without `strip`, EXIF stays, so the pixels keep their orientation and hidden colours."""
        upright, keep_hidden = self.strip, not self.strip
        if self.is_still_png:
            with translate_decoder_errors("png"):
                return to_rgba_image(self.read_samples(), upright, keep_hidden)
        file = self.file
        if self.in_place:
            file = io.BytesIO(self.stripped_container.get_decodable_bytes(self.options.srgb))
        return read_image(file, upright, keep_hidden)

    @cached_property
    def lossless_image(self) -> PaletteImage | None:
        """The still indexed with its own colours, or None if it has more than 256."""
        return index_losslessly(self.image) if isinstance(self.image, RgbaImage) else None

    @property
    def report_fields(self) -> dict[str, Any]:
        """The fields of the report on an unmodified copy."""
        if self.truecolor_reason:
            return {"width": self.container.width, "height": self.container.height}
        indexed = self.lossless_image
        return get_palette_fields(indexed) if indexed else get_size_fields(self.image)

    @property
    def is_drawing(self) -> bool:
        """Whether it was created with few colours, rather than quantized from more."""
        if not isinstance(self.image, RgbaImage):
            from kmq.animation.lossless import is_drawing

            return is_drawing(self.image, self.options)
        indexed = self.lossless_image
        return bool(
            indexed and (indexed.color_count <= MAX_DRAWING_COLORS or not self.indexed_kind)
        )

    @cached_property
    def data_kind(self) -> str | None:
        """The kind of data that it was detected as, or None if it is an ordinary image."""
        kind, png = detect_data_by_path(self.paths, self.content), self.container
        if kind or self.content != "auto" or not isinstance(png, PngFile) or png.animated:
            return kind
        if chunk_names := png.names & DATA_CHUNKS.keys():
            return DATA_CHUNKS[min(chunk_names)]
        if self._needs_16_bits and (png.header.color_type == GRAY or not self._is_displayable):
            return "measurements of 16 bits"
        image = self.image
        assert isinstance(image, RgbaImage)
        if png.has_own_palette and image.indexed and is_fixed_palette(image.indexed):
            return "indices into a fixed palette"
        is_gray, has_few_colors = is_nearly_gray(image.pixels), bool(self.lossless_image)
        kind = detect_data_by_pixels(image)
        return kind or detect_data_by_weak_hint(self.paths, is_gray, has_few_colors)

    @cached_property
    def _needs_16_bits(self) -> bool:
        """Whether it has 16-bit samples that are not just 8-bit values multiplied by 257."""
        if not isinstance(self.container, PngFile) or self.container.header.depth < 16:
            return False
        if not self._is_displayable:
            return True
        frames = [self.image] if isinstance(self.image, RgbaImage) else self.image.iter_images()
        return any(map(has_reduced_depth, frames))

    @property
    def _is_displayable(self) -> bool:
        """False if the file is intact, but its samples are not on a scale from black to white."""
        try:
            return bool(self.image)
        except ReadError:
            check_complete(self.file)
            return False
