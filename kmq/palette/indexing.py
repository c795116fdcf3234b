"""Lossless indexing of images with few colours, and palette orders that make files small."""

import numpy as np
from numpy.typing import NDArray

from kmq.arrays import IndexArray, UInt8Array, UInt32Array
from kmq.color import LUMA
from kmq.image import Palette, PaletteImage, RgbaImage, as_packed_rgba, from_packed_rgba
from kmq.palette.pixel_statistics import index_colors
from kmq.pixel_kernels import renumber_indices

MAX_DRAWING_COLORS = 64  # an image with no more was likely drawn in them, and may be best lossless


def reorder_palette(palette: Palette, pixels: UInt8Array) -> Palette:
    """Sort `palette`, then move the commonest colour of the left and right edges to index 0.

    Each PNG row starts with a zero filter byte, so runs of index 0 can continue across rows.
    """
    order = order_by_alpha_and_luma(palette.colors)
    edge_pixels = np.sort(as_packed_rgba(pixels)[:: 1 + len(pixels) // 64, [0, -1]], None)
    entries = as_packed_rgba(palette.colors)[order]
    best = (edge_pixels.searchsorted(entries, "right") - edge_pixels.searchsorted(entries)).argmax()
    order[0], order[1 : best + 1] = order[best], order[:best].copy()
    return palette._replace(colors=palette.colors.take(order, 0), is_fixed=palette.is_fixed[order])


def remove_unused_entries(image: PaletteImage, used: NDArray[np.bool]) -> PaletteImage:
    """Remove unused and duplicate entries, renumbering the indices of `image` in place."""
    new_indices = np.zeros((1, len(used)), np.uint8)
    used_colors = as_packed_rgba(image.palette)[used][None]
    colors = index_colors(used_colors, new_indices, len(used))
    assert colors is not None
    renumber_indices(image.indices, new_indices[0, used.cumsum() - 1])
    return image._replace(palette=from_packed_rgba(colors))


def order_by_alpha_and_luma(colors: UInt8Array) -> IndexArray:
    """Return the sort order by alpha, then luma. PNG lists alphas only up to the last below 255."""
    return np.lexsort((as_packed_rgba(colors), colors[:, :3] @ LUMA, colors[:, 3]))


def index_losslessly(image: RgbaImage, max_colors: int = 256) -> PaletteImage | None:
    """Index `image` in order of first appearance, or return None if it exceeds `max_colors`."""
    indices = np.empty(image.pixels.shape[:2], np.uint8)
    if (colors := index_colors(as_packed_rgba(image.pixels), indices, max_colors)) is None:
        return None
    return PaletteImage(from_packed_rgba(colors), indices, image.metadata)


def index_and_sort(image: RgbaImage, max_colors: int = 256) -> PaletteImage | None:
    """Return the result of `index_losslessly` with its entries sorted by alpha and luma."""
    if not (indexed := index_losslessly(image, max_colors)):
        return None
    order = order_by_alpha_and_luma(indexed.palette)
    renumber_indices(indexed.indices, np.argsort(order).astype(np.uint8))
    return indexed._replace(palette=indexed.palette[order])


def count_colors(image: RgbaImage) -> int:
    indexed = index_losslessly(image)
    return indexed.color_count if indexed else count_distinct(as_packed_rgba(image.pixels))


def count_distinct(packed_rgba: UInt32Array) -> int:
    return len(find_distinct(packed_rgba))


def find_distinct(packed_rgba: UInt32Array) -> UInt32Array:
    """Return the sorted distinct values, several times faster than `np.unique`."""
    values = np.sort(packed_rgba, axis=None)
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])
