"""Lanczos resizing, with cropping or padding, of a still or of each frame of an animation."""

import struct
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from kmq.arrays import UInt8Array
from kmq.image import Animation, Metadata, RgbaImage, as_packed_rgba, from_packed_rgba
from kmq.limits import check_frame_limits, check_image_size
from kmq.options import Resize

_REDUCING_GAP = 3.0  # a much larger image is first box-reduced, with no visible difference
_WHITE = 0xFFFFFFFF


class ResizeGeometry(NamedTuple):
    crop: tuple[float, float, float, float]  # left, top, right and bottom in the source
    size: tuple[int, int]  # width and height of the resampled crop
    canvas_size: tuple[int, int]  # of the output, in which that is centred

    @classmethod
    def from_request(cls, width: int, height: int, resize: Resize, fit: str) -> Self:
        """Fit a `width` × `height` source to `resize`. `fit` is "inside", "cover" or "pad"."""
        box = resize.width or width, resize.height or height
        scales = box[0] / width, box[1] / height
        if fit == "cover":
            left = max(0, width - box[0] / max(scales)) / 2
            top = max(0, height - box[1] / max(scales)) / 2
            return cls((left, top, width - left, height - top), box, box)
        scale = min(scales) if fit == "pad" else min(*scales, resize.scale or 1)
        size = max(1, round(width * scale)), max(1, round(height * scale))
        return cls((0, 0, width, height), size, box if fit == "pad" else size)

    def apply(self, pixels: UInt8Array, has_alpha: bool) -> UInt8Array:
        """Crop, resample and pad `pixels`. Padding is transparent if `has_alpha`, else white."""
        packed_rgba = as_packed_rgba(resample_pixels(pixels, self.size, self.crop))
        if self.size != self.canvas_size:
            dx, dy = np.subtract(self.canvas_size, self.size)
            margins = (dy // 2, dy - dy // 2), (dx // 2, dx - dx // 2)
            packed_rgba = np.pad(packed_rgba, margins, constant_values=0 if has_alpha else _WHITE)
        return from_packed_rgba(packed_rgba)

    def scale_dpi(self, metadata: Metadata) -> Metadata:
        """Return `metadata` with its pixel density scaled to preserve the printed size."""
        if not metadata.dpi:
            return metadata
        scale = self.size[0] / (self.crop[2] - self.crop[0])
        densities = struct.unpack(">II", metadata.chunks[b"pHYs"][:8])
        scaled = (min(2**31 - 1, max(1, round(density * scale))) for density in densities)
        chunks = {**metadata.chunks, b"pHYs": struct.pack(">IIB", *scaled, 1)}
        return metadata._replace(chunks=chunks)


def resample_pixels(
    pixels: UInt8Array, size: tuple[int, int], crop: tuple[float, float, float, float] | None = None
) -> UInt8Array:
    """Resample `crop` to `size`, premultiplied so that transparent pixels contribute no colour."""
    from PIL import Image

    height, width, _ = pixels.shape
    mode = "RGBA" if _has_alpha(pixels) else "RGBX"
    image = Image.frombuffer(mode, (width, height), np.ascontiguousarray(pixels), "raw", mode, 0, 1)
    image = image.resize(size, Image.Resampling.LANCZOS, crop, _REDUCING_GAP)
    packed_rgba = as_packed_rgba(np.asarray(image))
    if mode == "RGBA":
        return from_packed_rgba(packed_rgba * (packed_rgba >> 24 > 0))
    return from_packed_rgba(packed_rgba | np.uint32(0xFF000000))


def _has_alpha(pixels: UInt8Array) -> bool:
    return bool(as_packed_rgba(pixels).min() >> 24 < 255)


def resize_image(image: RgbaImage | Animation, resize: Resize, fit: str) -> RgbaImage | Animation:
    """Return `image` resized, or itself if its size is unchanged. Frames are resized lazily."""
    size = image.width, image.height
    geometry = ResizeGeometry.from_request(*size, resize, fit)
    if geometry == ((0, 0, *size), size, size):
        return image
    metadata, (width, height) = geometry.scale_dpi(image.metadata), geometry.canvas_size
    if isinstance(image, RgbaImage):
        check_image_size(width, height)
        pixels = geometry.apply(image.pixels, _has_alpha(image.pixels))
        return RgbaImage(pixels, metadata, None, image.notes)
    check_frame_limits(width, height, image.frame_count)

    def iter_images() -> Iterator[RgbaImage]:
        previous, pixels, has_alpha = None, None, None
        for frame in image.iter_images():
            has_alpha = _has_alpha(frame.pixels) if has_alpha is None else has_alpha
            packed_rgba = as_packed_rgba(frame.pixels)
            if previous is None or pixels is None or not np.array_equal(packed_rgba, previous):
                previous, pixels = packed_rgba, geometry.apply(frame.pixels, has_alpha)
            yield RgbaImage(pixels, metadata, None, frame.notes)

    resized = image._replace(width=width, height=height, metadata=metadata)
    return resized._replace(iter_images=iter_images, iter_selected_images=None)
