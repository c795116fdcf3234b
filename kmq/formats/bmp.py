"""Reads BMP with Pillow, and restores the ICC profile and grey palettes that Pillow ignores."""

import io
import struct
from typing import IO

from PIL.BmpImagePlugin import BmpImageFile

from kmq.formats.decoded import DecodedImage, make_palette, make_truncation_error
from kmq.formats.memory import from_pillow
from kmq.limits import MAX_PROFILE_BYTES

_FILE_HEADER_BYTES, _CORE_HEADER_BYTES, _V5_HEADER_BYTES = 14, 12, 124


class _StrictStream(io.BytesIO):
    """A stream that raises at its end, even if Pillow's LOAD_TRUNCATED_IMAGES is set."""

    def read(self, size: int | None = -1, /) -> bytes:
        if data := super().read(size):
            return data
        raise make_truncation_error("BMP")


def read_size(file: IO[bytes]) -> tuple[int, int]:
    return BmpImageFile(file).size


def decode(file: IO[bytes]) -> DecodedImage:
    """Decode `file`, with its V5 ICC profile, and with a grey palette as indexed samples."""
    data = file.read()
    with _StrictStream(data) as stream:
        image = BmpImageFile(stream)
        decoded = from_pillow(image)
    header = data[_FILE_HEADER_BYTES:138].ljust(_V5_HEADER_BYTES)
    length, color_count, color_space, offset, size = struct.unpack("<I28xI20x4s52xII4x", header)
    if length >= _V5_HEADER_BYTES and color_space == b"DEBM":
        start = _FILE_HEADER_BYTES + offset
        decoded = decoded._replace(profile=data[start : start + min(size, MAX_PROFILE_BYTES + 1)])
    if image.mode == "1":
        tiles = (tile._replace(samples=tile.samples & 1) for tile in decoded.tiles)
        palette = make_palette(b"\0\0\0\xff\xff\xff")
        return decoded._replace(model="indexed", tiles=tiles, palette=palette)
    if image.mode == "L":
        grays = range(min(color_count, 256) if color_count and length > _CORE_HEADER_BYTES else 256)
        palette = make_palette(bytes(gray for gray in grays for _ in range(3)))
        return decoded._replace(model="indexed", palette=palette)
    return decoded
