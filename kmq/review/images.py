"""Renders the before and after images of one result, as sRGB pixels without metadata."""

import io
import math
from typing import NamedTuple

import numpy as np

from kmq.arrays import UInt8Array
from kmq.encode.result import Result
from kmq.image import PaletteImage, RgbaImage, as_packed_rgba, from_packed_rgba
from kmq.metrics.color_space import convert_packed_to_srgb, fit_color_space
from kmq.metrics.quality_metric import QualityMetric
from kmq.metrics.tiles import BLOCK_SIZE

_CROP_WIDTH, _CROP_HEIGHT = 64, 48
_MAX_PREVIEW_PIXELS, _MAX_PREVIEW_SIDE = 6_000_000, 16_000  # larger is downscaled
_MARGINS = 0.5, 0  # fractions of the limits; the first is much faster and usually suffices


class ImagePair(NamedTuple):
    """Two lossless WebP files."""

    before: bytes
    after: bytes

    @property
    def size(self) -> int:
        return len(self.before) + len(self.after)


class ReviewImages(NamedTuple):
    crop: ImagePair
    crop_bounds: tuple[int, int, int, int]  # left, top, width and height
    preview: ImagePair | None
    reduction: int  # the preview's downscaling factor
    frame: int | None


def make_review_images(result: Result) -> ReviewImages | None:
    """Return a crop of the worst region and a preview, or None if `result` is lossless."""
    if not (compared := result._worst_frame):
        return None
    source, image, frame = compared
    row, column = _locate_max_error(source, image, min(result.quality, 99))
    before, after = _to_srgb_pixels(source), _to_srgb_pixels(image)
    height, width, _ = before.shape
    left = max(0, min(column - _CROP_WIDTH // 2, width - _CROP_WIDTH))
    top = max(0, min(row - _CROP_HEIGHT // 2, height - _CROP_HEIGHT))
    box = slice(top, top + _CROP_HEIGHT), slice(left, left + _CROP_WIDTH)
    area_reduction = (height * width / _MAX_PREVIEW_PIXELS) ** 0.5
    reduction = math.ceil(max(area_reduction, max(height, width) / _MAX_PREVIEW_SIDE))
    return ReviewImages(
        ImagePair(_encode_webp(before[box], 1), _encode_webp(after[box], 1)),
        (left, top, min(width, _CROP_WIDTH), min(height, _CROP_HEIGHT)),
        ImagePair(_encode_webp(before, reduction), _encode_webp(after, reduction)),
        reduction,
        frame,
    )


def _locate_max_error(
    source: RgbaImage, image: RgbaImage | PaletteImage, quality: float
) -> tuple[int, int]:
    """Return the pixel row and column of the block closest to a local-error limit of `quality`."""
    metric = QualityMetric(source)
    for margin in _MARGINS:
        if (error_ratios := metric.measure_error_ratios(image, quality, margin)).any():
            break
    _, row, column = map(int, np.unravel_index(error_ratios.argmax(), error_ratios.shape))
    return BLOCK_SIZE * row + BLOCK_SIZE // 2, BLOCK_SIZE * column + BLOCK_SIZE // 2


def _to_srgb_pixels(image: RgbaImage | PaletteImage) -> UInt8Array:
    """Return RGBA pixels in sRGB. Colours under alpha 0 are zeroed, so that they cannot leak."""
    rgba_image = image if isinstance(image, RgbaImage) else image.to_rgba_image()
    color_space = fit_color_space(rgba_image.metadata)
    packed = convert_packed_to_srgb(as_packed_rgba(rgba_image.pixels), color_space)
    return from_packed_rgba(packed * (packed >> 24 > 0))


def _encode_webp(pixels: UInt8Array, reduction: int) -> bytes:
    """Encode `pixels` losslessly, downscaled by the integer factor `reduction`."""
    from PIL import Image

    file = io.BytesIO()
    image = Image.fromarray(pixels).reduce(reduction)
    image.save(file, "WEBP", lossless=True, method=1, quality=20)
    return file.getvalue()
