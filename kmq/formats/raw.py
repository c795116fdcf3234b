"""Writes packed palette indices with no header, as in a display's frame buffer."""

from kmq.formats.bits import pack_rows, round_up_bit_depth
from kmq.formats.writer import OutputFormat, WriteOptions
from kmq.image import PaletteImage


def _write(image: PaletteImage, _options: WriteOptions) -> bytes:
    return pack_rows(image.indices, round_up_bit_depth(image.bits_per_index)).tobytes()


FORMAT = OutputFormat(
    "raw",
    (".bin",),
    _write,
    cost_model=None,
    stores_palette=False,
    stores_raw_indices=True,
    supports_profile=False,
    supports_color_chunks=False,
    supports_dpi=False,
)
