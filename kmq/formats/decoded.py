"""The output of every reader: samples as stored, and the parameters needed to display them."""

import os
import struct
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import IO, Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kmq.arrays import UInt8Array
from kmq.errors import MultiFrameError, ReadError
from kmq.image import METRES_PER_INCH

ColorModel: TypeAlias = Literal["grey", "indexed", "RGB", "CMYK", "Lab"]
COLOR_CHANNELS: dict[ColorModel, int] = {"grey": 1, "indexed": 1, "RGB": 3, "CMYK": 4, "Lab": 3}
TILE_BYTES = 1 << 22  # bytes per tile, so that a large image is never held whole as samples


class SampleTile(NamedTuple):
    """A (rows, columns, channels) block of samples, with its origin and pixel step in the image."""

    samples: NDArray[Any]
    left: int = 0
    top: int = 0
    dx: int = 1
    dy: int = 1


class DecodedImage(NamedTuple):
    width: int
    height: int
    tiles: Iterable[SampleTile]
    model: ColorModel  # a channel after those of the model is alpha
    sample_range: tuple[int, int] = (0, 255)  # the sample values of zero and full intensity
    inverted: bool = False
    premultiplied: bool = False
    exponent: float | None = None  # samples ** exponent is linear light, to be encoded as sRGB
    palette: UInt8Array | None = None
    color_key: tuple[int, ...] = ()  # the samples of the transparent colour
    profile: bytes = b""
    chunks: Mapping[bytes, bytes] = MappingProxyType({})
    orientation: int = 1
    notes: tuple[str, ...] = ()

    @classmethod
    def from_samples(cls, samples: NDArray[Any]) -> Self:
        """Wrap a whole image of grey or RGB samples, with or without alpha."""
        samples = np.atleast_3d(samples)
        height, width, channels = samples.shape
        return cls(width, height, [SampleTile(samples)], "grey" if channels < 3 else "RGB")

    def pad_to_canvas(self, left: int, top: int, width: int, height: int) -> Self:
        """Place this RGB or indexed image at (`left`, `top`) on a transparent canvas."""
        if (self.width, self.height) == (width, height):
            return self
        if self.palette is None:
            background = np.zeros((height, width, 4), np.uint8)
        elif self.palette[:, 3].min() == 0:
            background = np.full((height, width, 1), self.palette[:, 3].argmin(), np.uint8)
        else:  # no palette entry is transparent
            colors = make_palette(self.palette[:, :3].tobytes().ljust(768, b"\0"))
            tiles = [tile._replace(samples=colors[tile.samples[..., 0]]) for tile in self.tiles]
            rgb_image = self._replace(model="RGB", palette=None, tiles=tiles)
            return rgb_image.pad_to_canvas(left, top, width, height)
        moved = (tile._replace(left=left, top=top) for tile in self.tiles)
        return self._replace(width=width, height=height, tiles=[SampleTile(background), *moved])


def make_palette(rgb: bytes, alphas: bytes = b"") -> UInt8Array:
    """Return a (count, 4) RGBA palette. Entries beyond the end of `alphas` are opaque."""
    count = min(len(rgb) // 3, 256)
    palette = np.full((count, 4), 255, np.uint8)
    palette[:, :3] = np.frombuffer(rgb, np.uint8, 3 * count).reshape(count, 3)
    palette[: len(alphas), 3] = np.frombuffer(alphas[:count], np.uint8)
    return palette


def get_sample_range(sample_format: int, depth: int) -> tuple[int, int]:
    """Return (black, white) for a TIFF `sample_format`: 1 unsigned, 2 signed or 3 float."""
    if sample_format == 3:
        return 0, 1
    low = -(1 << depth - 1) if sample_format == 2 else 0
    return low, low + (1 << depth) - 1


def make_dpi_chunks(dpi: Any) -> dict[bytes, bytes]:
    """Return the pHYs chunk by name for an (x, y) `dpi`, or {} if that is implausible."""
    try:
        x, y = (round(float(value) / METRES_PER_INCH) for value in dpi)
        # Many programs write 1 DPI for "unknown".
        return {b"pHYs": struct.pack(">IIB", x, y, 1)} if min(x, y) > 40 else {}
    except (TypeError, ValueError, ArithmeticError, struct.error):
        return {}


def get_file_size(file: IO[bytes]) -> int:
    """Return the size of `file` in bytes, and rewind it."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return size


def make_damaged_file_error(format_name: str, cause: str) -> ReadError:
    return ReadError(f"the {format_name} file is damaged: {cause}")


def make_truncation_error(format_name: str) -> ReadError:
    return make_damaged_file_error(format_name, "it is truncated before the last row")


def make_multi_frame_error(pages: bool = False) -> MultiFrameError:
    kind = "has several pages" if pages else "is an animation"
    return MultiFrameError(f"the image {kind}, and kmq would keep only the first frame")
