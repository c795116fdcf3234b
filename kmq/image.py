"""The image, palette and animation types that pass between the stages."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from fractions import Fraction
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kmq.arrays import UInt8Array, UInt32Array

if TYPE_CHECKING:
    from PIL import Image
    from typing_extensions import TypeIs

METRES_PER_INCH = 0.0254
HIDDEN_COLOR_NOTE = "colour under full transparency was dropped"


def is_pillow_image(source: object) -> TypeIs[Image.Image]:
    """Check the type without importing Pillow, which PNG and .kmq files do not need."""
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(source, module.Image)


def as_packed_rgba(rgba: UInt8Array) -> UInt32Array:
    """View (..., 4) RGBA as one uint32 per colour, with red in the low byte."""
    return rgba.view("<u4")[..., 0].astype(np.uint32, copy=False)


def from_packed_rgba(packed_rgba: UInt32Array) -> UInt8Array:
    return packed_rgba.astype("<u4", copy=False)[..., None].view(np.uint8)


class Metadata(NamedTuple):
    """Display metadata: the ICC profile, and the bodies of PNG chunks by chunk type."""

    profile: bytes = b""  # an RGB ICC profile
    chunks: Mapping[bytes, bytes] = MappingProxyType({})  # gAMA, cHRM, sRGB, cICP, pHYs, mDCV, cLLI

    @property
    def has_light_levels(self) -> bool:
        """True if there is HDR light level metadata, which only PNG stores."""
        return b"mDCV" in self.chunks or b"cLLI" in self.chunks

    @property
    def dpi(self) -> tuple[float, float] | None:
        body = self.chunks.get(b"pHYs")
        if body is None or body[8] != 1:
            return None
        x, y = int.from_bytes(body[:4]), int.from_bytes(body[4:8])
        return x * METRES_PER_INCH, y * METRES_PER_INCH


class RgbaImage(NamedTuple):
    """A (height, width, 4) image. RGB is 0 where alpha is 0, unless read with hidden colour."""

    pixels: UInt8Array
    metadata: Metadata = Metadata()
    indexed: PaletteImage | None = None  # the file's palette and indices, if it was indexed
    notes: tuple[str, ...] = ()  # information lost in decoding

    @property
    def width(self) -> int:
        return int(self.pixels.shape[1])

    @property
    def height(self) -> int:
        return int(self.pixels.shape[0])


class Palette(NamedTuple):
    """Up to 256 RGBA colours, before pixels are mapped to them."""

    colors: UInt8Array
    is_fixed: NDArray[np.bool]  # entries that never move, and keep the pixels of their colour
    typical_error: float  # mean squared distance to the nearest entry, outside flat areas
    total_error: float  # sum of squared distances over all pixels, with smooth ones weighted up

    def replace_colors(self, colors: UInt8Array) -> Palette:
        """Return a palette of `colors`, in which those that are fixed here stay fixed."""
        is_equal = as_packed_rgba(colors)[:, None] == as_packed_rgba(self.colors[self.is_fixed])
        return self._replace(colors=colors, is_fixed=is_equal.any(1))


class ParseHints(NamedTuple):
    """The remapper's tokens for each strip of rows, which save the writer a second search."""

    cost_model: str  # the remapper's cost model; writers for other models ignore the hints
    strips: list[tuple[slice, UInt32Array]]


class PaletteImage(NamedTuple):
    """Up to 256 RGBA colours, and (height, width) indices into them."""

    palette: UInt8Array
    indices: UInt8Array
    metadata: Metadata = Metadata()
    parse_hints: ParseHints | None = None

    @property
    def width(self) -> int:
        return int(self.indices.shape[1])

    @property
    def height(self) -> int:
        return int(self.indices.shape[0])

    @property
    def color_count(self) -> int:
        return len(self.palette)

    @property
    def has_alpha(self) -> bool:
        return bool(self.palette[:, 3].min() < 255)

    @property
    def channel_count(self) -> int:
        return 4 if self.has_alpha else 3

    @property
    def bits_per_index(self) -> int:
        return count_index_bits(self.color_count)

    @property
    def raw_bits(self) -> int:
        return 8 * self.channel_count * self.indices.size

    def count_packed_bits(self, bits_per_index: int) -> int:
        return 8 * self.channel_count * self.color_count + bits_per_index * self.indices.size

    def to_rgba_image(self) -> RgbaImage:
        visible = as_packed_rgba(self.palette * (self.palette[:, 3:] > 0))
        return RgbaImage(from_packed_rgba(visible[self.indices]), self.metadata, self)

    def to_pillow(self) -> Image.Image:
        """Return a mode P image with the palette's alpha, the ICC profile and the DPI."""
        from PIL import Image

        image = Image.frombytes("P", (self.width, self.height), self.indices.data)
        mode = "RGBA"[: self.channel_count]
        image.putpalette(self.palette[:, : len(mode)].tobytes(), mode)
        if self.metadata.profile:
            image.info["icc_profile"] = self.metadata.profile
        if self.metadata.dpi:
            image.info["dpi"] = self.metadata.dpi
        if chunks := {name: body for name, body in self.metadata.chunks.items() if name != b"pHYs"}:
            image.info["png_chunks"] = chunks
        return image


def count_index_bits(color_count: int) -> int:
    return max(1, (color_count - 1).bit_length())


class Frame(NamedTuple):
    """The composited canvas as a browser shows it, and its duration in seconds."""

    image: RgbaImage
    duration: Fraction


class Animation(NamedTuple):
    width: int
    height: int
    durations: tuple[Fraction, ...]  # seconds; a first of 0 marks an APNG's default image
    play_count: int  # 0 loops forever
    metadata: Metadata
    iter_images: Callable[[], Iterator[RgbaImage]]  # decodes from the start, one at a time
    notes: tuple[str, ...] = ()
    # Decodes only the given frame indices, if the reader can skip the others faster.
    iter_selected_images: Callable[[Container[int]], Iterator[RgbaImage]] | None = None

    def iter_frames(self) -> Iterator[Frame]:
        return map(Frame, self.iter_images(), self.durations)

    @property
    def has_default_image(self) -> bool:
        """True if the first image is shown only by viewers without APNG support."""
        return self.durations[0] == 0

    @property
    def frame_count(self) -> int:
        return len(self.durations) - self.has_default_image

    @property
    def duration_seconds(self) -> float:
        """The duration of one loop, rounded to a millisecond."""
        return round(math.fsum(self.durations), 3)


class Rect(NamedTuple):
    """A rectangle of the canvas, usable as an array index."""

    rows: slice
    columns: slice

    @classmethod
    def from_bounds(cls, left: int, top: int, width: int, height: int) -> Rect:
        return cls(slice(top, top + height), slice(left, left + width))

    @classmethod
    def from_mask(cls, mask: NDArray[np.bool], alignment: int = 1) -> Rect:
        """Return the bounding box of `mask` (one pixel if empty), with its origin aligned."""
        rows = np.flatnonzero(mask.any(1)).tolist()
        if not rows:
            return cls.from_bounds(0, 0, 1, 1)
        columns = np.flatnonzero(mask[rows[0] : rows[-1] + 1].any(0)).tolist()
        return cls(
            *(
                slice(indices[0] // alignment * alignment, indices[-1] + 1)
                for indices in (rows, columns)
            )
        )

    @property
    def bounds(self) -> tuple[int, int, int, int]:
        """The left, top, width and height, in pixels."""
        rows, columns = self
        return columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start


class Subframe(NamedTuple):
    """A stored frame: the rectangle in which it differs from the previous one."""

    rect: Rect
    image: PaletteImage
    blends: bool = False  # transparent pixels keep the canvas instead of replacing it
    disposes: bool = False  # `rect` is cleared after the frame's duration
