"""Extracts the fields of a report from a result or an image."""

from typing import Any

from kmq.encode.result import Result
from kmq.image import Animation, PaletteImage, RgbaImage


def get_result_fields(result: Result) -> dict[str, Any]:
    """Return all fields but the costly scores. The source size is included only after a resize."""
    names = ["width", "height", "colors", "bits_per_index", "raw_bits", "packed_bits"]
    if (result.source_width, result.source_height) != (result.width, result.height):
        names += ["source_width", "source_height"]
    return {name: getattr(result, name) for name in (*names, "frames", "duration")}


def get_palette_fields(image: PaletteImage, bits_per_index: int | None = None) -> dict[str, Any]:
    """Return the size and bit counts. `bits_per_index` defaults to the minimum for the palette."""
    bits = bits_per_index or image.bits_per_index
    size = {"width": image.width, "height": image.height, "frames": 1, "colors": image.color_count}
    bit_counts = {"raw_bits": image.raw_bits, "packed_bits": image.count_packed_bits(bits)}
    return size | bit_counts | {"bits_per_index": bits}


def get_size_fields(image: RgbaImage | Animation) -> dict[str, Any]:
    """Return the fields that are known without reading the pixels."""
    size = {"width": image.width, "height": image.height}
    if isinstance(image, RgbaImage):
        return size | {"frames": 1}
    return size | {"frames": image.frame_count, "duration": image.duration_seconds}
