"""Alpha handling around quantization: unsupported transparency, and colours under alpha 0."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kmq.arrays import UInt8Array
from kmq.color import threshold_alpha
from kmq.formats import get_format
from kmq.image import PaletteImage, RgbaImage, as_packed_rgba, from_packed_rgba
from kmq.options import Options
from kmq.palette.indexing import index_losslessly
from kmq.palette.pixel_statistics import ImageStats
from kmq.parallel import split_into_strips
from kmq.pixel_kernels import renumber_indices

MAX_HIDDEN_COLORS = 32  # more would leave too few entries for the visible pixels


def fit_transparency(
    image: RgbaImage, stats: ImageStats, options: Options
) -> tuple[RgbaImage, tuple[str, ...]]:
    """Reduce alpha to what the format and any fixed palette support, with a note if it changed."""
    if stats.opaque_count == stats.pixel_count:
        return image, ()
    alphas = set((options.fixed_palette or b"")[3::4])
    if alphas == {255}:
        from PIL import Image

        layer = Image.fromarray(image.pixels)
        pixels = np.asarray(Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer))
        note = "the palette has no transparent colour, so the image was composited on white"
        return image._replace(pixels=pixels), (note,)
    if stats.opaque_count + stats.transparent_count == stats.pixel_count:
        return image, ()
    if not (output_format := get_format(options.format)).supports_partial_alpha:
        note = output_format.binary_alpha_note
    elif alphas == {0, 255} and options.dither is None:  # dithered alpha would make edges ragged
        note = "the palette has no partial alpha, so alpha was thresholded"
    else:
        return image, ()
    return image._replace(pixels=threshold_alpha(image.pixels)), (note,)


class HiddenColors(NamedTuple):
    """RGB values under alpha 0: invisible, but game textures and packed channels depend on them."""

    colors: UInt8Array
    mask: NDArray[np.bool]  # the transparent pixels
    indices: UInt8Array  # into `colors`, one per pixel in `mask`

    @classmethod
    def from_image(cls, image: RgbaImage, max_colors: int) -> HiddenColors | None:
        """Return None if they exceed `MAX_HIDDEN_COLORS` or half of `max_colors`."""
        mask = image.pixels[..., 3] == 0
        row = RgbaImage(from_packed_rgba(as_packed_rgba(image.pixels)[mask][None]))
        indexed = index_losslessly(row, min(MAX_HIDDEN_COLORS, max_colors // 2))
        return indexed and cls(indexed.palette, mask, indexed.indices[0])

    def restore(self, image: PaletteImage) -> PaletteImage:
        """Return a copy of `image` with `colors` replacing its transparent entry."""
        is_visible = image.palette[:, 3] > 0
        indices = image.indices.copy()
        index_map = (np.cumsum(is_visible) + len(self.colors) - 1) * is_visible
        renumber_indices(indices, index_map.astype(np.uint8))
        indices[self.mask] = self.indices
        palette = np.vstack([self.colors, image.palette[is_visible]])
        return image._replace(palette=palette, indices=indices)


def remove_hidden_colors(image: RgbaImage) -> RgbaImage:
    """Return a copy in which every pixel with alpha 0 has RGB 0."""
    packed_rgba = as_packed_rgba(image.pixels).copy()
    for rows in split_into_strips(packed_rgba.shape):
        packed_rgba[rows] *= packed_rgba[rows] > 0xFFFFFF
    return image._replace(pixels=from_packed_rgba(packed_rgba))
