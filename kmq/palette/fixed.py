"""Loads a user-supplied fixed palette, and fits images to its leading entries."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kmq.arrays import UInt8Array
from kmq.color import from_hex
from kmq.errors import OptionError, ReadError, WriteError, describe_error
from kmq.formats.reader import read_still
from kmq.image import PaletteImage, as_packed_rgba, is_pillow_image
from kmq.limits import MAX_COLORS
from kmq.palette.indexing import index_losslessly
from kmq.pixel_kernels import renumber_indices
from kmq.srgb import get_color_space, to_srgb

if TYPE_CHECKING:
    from PIL import Image

PaletteSource: TypeAlias = (
    "str | os.PathLike[str] | Image.Image | Sequence[str] | Sequence[Sequence[int]] | NDArray[Any]"
)


def load_palette(source: PaletteSource) -> bytes:
    """Return RGBA bytes from hex colours, RGB or RGBA rows, a palette file or an image."""
    if isinstance(source, str) and not os.path.exists(source) and not re.search(r"[./\\]", source):
        source = source.replace(",", " ").split()
    if isinstance(source, str | os.PathLike) or is_pillow_image(source):
        try:
            colors = _read_colors(source)
        except (ReadError, WriteError, OSError) as error:
            raise ReadError(f"the palette {source}: {describe_error(error)}") from error
    else:
        colors = np.array([_parse_color(color) for color in source], np.uint8)
    if not 1 <= len(colors) <= MAX_COLORS:
        raise OptionError(f"a palette must have from 1 to {MAX_COLORS} colours, not {len(colors)}")
    return colors.tobytes()


def unpack_palette(palette: bytes) -> UInt8Array:
    """View the bytes from `load_palette` as a (count, 4) RGBA array."""
    return np.frombuffer(palette, np.uint8).reshape(-1, 4)


def _parse_color(color: str | Sequence[int]) -> list[int]:
    if isinstance(color, str):
        if (rgba := from_hex(color)) is None:
            raise OptionError(f"a palette colour is #rgb, #rrggbb or #rrggbbaa, not {color!r}")
        return rgba
    values = np.asarray(color)
    if values.shape not in ((3,), (4,)) or not np.isin(values, range(256)).all():
        raise OptionError(f"a palette colour is 3 or 4 integers from 0 to 255, not {color!r}")
    return [*values.astype(int).tolist(), 255][:4]


def _read_colors(source: str | os.PathLike[str] | Image.Image) -> UInt8Array:
    """Return a file's palette or, for an unindexed image, its colours in order of appearance."""
    from kmq.palette.palette_file import SUFFIXES, read_palette

    if not is_pillow_image(source) and Path(source).suffix.lower() in SUFFIXES:
        return np.array(read_palette(Path(source)), np.uint8)
    still = read_still(source)
    if (image := still.indexed or index_losslessly(still)) is None:
        raise OptionError(f"a palette image must have from 1 to {MAX_COLORS} colours, not more")
    return get_srgb_palette(image)


def get_srgb_palette(image: PaletteImage) -> UInt8Array:
    palette, _, metadata, _ = image
    return to_srgb(palette, metadata) if get_color_space(metadata) else palette


def extend_palette(prefix: UInt8Array, colors: UInt8Array, max_colors: int) -> UInt8Array | None:
    """Return `prefix` followed by the `colors` that it lacks, or None if over `max_colors`."""
    palette = np.vstack([prefix, colors[~_match_colors(colors, prefix).any(1)]])
    return palette if len(palette) <= max_colors else None


def apply_palette_prefix(
    prefix: UInt8Array, image: PaletteImage, max_colors: int
) -> PaletteImage | None:
    """Renumber `image` in place for a palette that starts with `prefix`; None if too large."""
    if (palette := extend_palette(prefix, image.palette, max_colors)) is None:
        return None
    new_indices = _match_colors(image.palette, palette).argmax(1).astype(np.uint8)
    renumber_indices(image.indices, new_indices)
    return image._replace(palette=palette)


def _match_colors(colors: UInt8Array, entries: UInt8Array) -> NDArray[np.bool]:
    """Return a (colors, entries) match matrix. RGBA 0 matches every transparent entry."""
    packed = as_packed_rgba(colors)[:, None]
    is_transparent = (packed == 0) & (entries[:, 3] == 0)
    matches: NDArray[np.bool] = (packed == as_packed_rgba(entries)) | is_transparent
    return matches
