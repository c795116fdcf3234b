"""Reads PBM, PGM and PPM, in ASCII or binary, and greyscale PFM."""

import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from kmq.errors import ReadError
from kmq.formats.decoded import (
    TILE_BYTES,
    ColorModel,
    DecodedImage,
    SampleTile,
    get_file_size,
    make_multi_frame_error,
    make_truncation_error,
)
from kmq.limits import check_image_size

_COMMENT = rb"#[^\r\n]*+"
_NUMBER = rb"(?:\s|%b)++([-+.\w]++)" % _COMMENT
_HEAD_BYTES = 1 << 16
_BITMAPS, _ASCII, _COLOR = (b"1", b"4"), (b"1", b"2", b"3"), (b"3", b"6")


def read_size(file: IO[bytes]) -> tuple[int, int]:
    return _read_header(file)[1:3]


def decode(file: IO[bytes]) -> DecodedImage:
    """Validate the header and length of `file`. Binary samples are read lazily, in strips."""
    file_size = get_file_size(file)
    magic, width, height, maxval = _read_header(file)
    check_image_size(width, height)
    shape = (height, width, 3 if magic in _COLOR else 1)
    tiles: Iterator[SampleTile]
    if magic in _ASCII:
        tiles = iter([SampleTile(_parse_ascii(file.read(), magic == b"1", shape))])
    else:
        float_type, integer_type = "<f4" if maxval < 0 else ">f4", ">u2" if maxval > 255 else "u1"
        dtype = np.dtype(float_type if magic == b"f" else integer_type)
        row_bytes = (width + 7) // 8 if magic == b"4" else width * shape[2] * dtype.itemsize
        start = file.tell()
        if file.seek(start + height * row_bytes) > file_size:
            raise make_truncation_error("Netpbm")
        if re.match(rb"\s*P[1-7fF][\s#]", file.read(64)):
            raise make_multi_frame_error(pages=True)
        file.seek(start)
        tiles = _iter_strips(file, magic, shape, dtype, row_bytes)
    model: ColorModel = "RGB" if magic in _COLOR else "grey"
    sample_range = (0, 1 if magic == b"f" else int(maxval))
    return DecodedImage(width, height, tiles, model, sample_range, inverted=magic in _BITMAPS)


def _read_header(file: IO[bytes]) -> tuple[bytes, int, int, float]:
    """Return (magic character, width, height, maxval). In PFM, maxval < 0 means little-endian."""
    head = file.read(_HEAD_BYTES)
    magic = head[1:2]
    field_count = 2 if magic in _BITMAPS else 3
    if match := re.match(rb"P.%b(?:%b)?\s" % (_NUMBER * field_count, _COMMENT), head):
        file.seek(match.end())
        maxval = 1 if magic in _BITMAPS else float(match[3]) if magic == b"f" else int(match[3])
        if magic == b"f" or 0 < maxval < 1 << 16:
            return magic, int(match[1]), int(match[2]), maxval
    raise ReadError("the Netpbm file is damaged: its header is not valid")


def _parse_ascii(text: bytes, is_bitmap: bool, shape: tuple[int, int, int]) -> NDArray[Any]:
    text = re.sub(_COMMENT, b"", text)
    if re.search(rb"P[1-7]\s", text):
        raise make_multi_frame_error(pages=True)
    if is_bitmap:  # PBM digits need no separator
        samples = np.frombuffer(text.translate(None, b" \t\n\v\f\r"), np.uint8) - ord("0")
    else:
        samples = np.fromstring(text.strip(), np.uint16, sep=" ")
    count = shape[0] * shape[1] * shape[2]
    if len(samples) < count:
        raise make_truncation_error("Netpbm")
    return samples[:count].reshape(shape)


def _iter_strips(
    file: IO[bytes], magic: bytes, shape: tuple[int, int, int], dtype: np.dtype[Any], row_bytes: int
) -> Iterator[SampleTile]:
    """Yield strips of the (height, width, channels) `shape`, stored at `row_bytes` per row."""
    height, width, channels = shape
    strip_height = max(1, TILE_BYTES // row_bytes)
    for top in range(0, height, strip_height):
        row_count = min(strip_height, height - top)
        rows = np.frombuffer(file.read(row_count * row_bytes), dtype).reshape(row_count, -1)
        if magic == b"4":
            rows = np.unpackbits(rows, axis=1, count=width)
        samples = rows.reshape(row_count, width, channels)
        if magic == b"f":  # PFM stores rows bottom-up
            yield SampleTile(samples[::-1], top=height - top - row_count)
        else:
            yield SampleTile(samples, top=top)
