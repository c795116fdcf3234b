"""Reads a still AVIF: libavif decodes the samples, and the ISOBMFF boxes give their properties."""

import struct
from collections.abc import Iterator
from typing import IO

from kmq.errors import ReadError
from kmq.formats.decoded import DecodedImage, make_multi_frame_error
from kmq.limits import check_image_size
from kmq.parallel import count_usable_threads
from kmq.srgb import TRANSFERS

_HEAD_BYTES = 1 << 20
_SRGB_PRIMARIES, _UNSPECIFIED, _SRGB_TRANSFER = 1, 2, 13  # code points of ITU-T H.273
# EXIF orientation by anticlockwise quarter turns, then by mirroring: none, axis 0, axis 1.
_ORIENTATIONS = [(1, 4, 2), (8, 5, 7), (3, 2, 4), (6, 7, 5)]


def read_size(file: IO[bytes]) -> tuple[int, int]:
    return _get_size(_parse_properties(memoryview(file.read(_HEAD_BYTES))))


def decode(file: IO[bytes]) -> DecodedImage:
    """Decode the primary item of `file` to cropped 8-, 10- or 12-bit grey or RGB samples."""
    from imagecodecs import avif_decode

    data = file.read()
    sample_sizes = _find_box(memoryview(data), b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsz")
    if int.from_bytes(sample_sizes[8:12]) > 1:
        raise make_multi_frame_error()
    properties = _parse_properties(memoryview(data))
    check_image_size(*_get_size(properties))
    samples = avif_decode(data, 0, numthreads=count_usable_threads())
    if b"clap" in properties:
        samples = samples[_parse_crop(properties[b"clap"], *samples.shape[1::-1])]
    depth = 8 if samples.itemsize == 1 else 12 if properties[b"av1C"][2] & 0x20 else 10
    profile = properties.get(b"prof") or properties.get(b"rICC", b"")
    chunks, exponent = _make_hdr_chunks(properties), None
    if b"nclx" in properties and not profile:
        primaries, transfer = struct.unpack_from(">HH", properties[b"nclx"])
        primaries = _SRGB_PRIMARIES if primaries in (0, _UNSPECIFIED) else primaries
        if transfer in (0, _UNSPECIFIED, *TRANSFERS):
            # Few PNG viewers support cICP, and linear samples make poor palettes.
            exponent, transfer = TRANSFERS.get(transfer), _SRGB_TRANSFER
        if (primaries, transfer) != (_SRGB_PRIMARIES, _SRGB_TRANSFER):
            chunks[b"cICP"] = bytes([primaries, transfer, 0, 1])
    return DecodedImage.from_samples(samples)._replace(
        sample_range=(0, (1 << depth) - 1),
        exponent=exponent,
        profile=profile,
        chunks=chunks,
        orientation=_get_orientation(properties),
        notes=("colours were converted to the sRGB curve",) if exponent else (),
    )


def read_orientation(file: IO[bytes]) -> int:
    file.seek(0)
    return _get_orientation(_parse_properties(memoryview(file.read(_HEAD_BYTES))))


def _get_orientation(properties: dict[bytes, bytes]) -> int:
    """Return the EXIF orientation, from 1 to 8, that equals the rotation and mirror boxes."""
    quarter_turns = properties.get(b"irot", b"\0")[0] & 3
    mirror = 1 + (properties[b"imir"][0] & 1) if b"imir" in properties else 0
    return _ORIENTATIONS[quarter_turns][mirror]


def _iter_boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the type and body of each ISOBMFF box in `data`."""
    while len(data) >= 8:
        length, name = struct.unpack_from(">I4s", data)
        start = 16 if length == 1 else 8
        length = int.from_bytes(data[8:16]) if length == 1 else length or len(data)
        yield name, data[start:length]
        data = data[max(start, length) :]


def _find_box(data: memoryview, *path: bytes) -> memoryview:
    """Return the body of the box at the nested `path` of types, or an empty view."""
    for box_type in path:
        data = next((body for name, body in _iter_boxes(data) if name == box_type), memoryview(b""))
    return data


def _parse_properties(data: memoryview) -> dict[bytes, bytes]:
    """Return the primary item's properties by box type, and `colr` boxes by colour type."""
    meta = _find_box(data, b"meta")[4:]
    primary_item = int.from_bytes(_find_box(meta, b"pitm")[4:])
    boxes = list(_iter_boxes(_find_box(meta, b"iprp", b"ipco")))
    # A grid item has no av1C property, so default to that of its tiles.
    properties = {b"av1C": bytes(_find_box(meta, b"iprp", b"ipco", b"av1C"))}
    links = _find_box(meta, b"iprp", b"ipma")
    item_bytes, link_bytes, offset = 4 if links[0] else 2, 1 + (links[3] & 1), 8
    index_mask = (1 << 8 * link_bytes - 1) - 1
    while offset + item_bytes < len(links):
        item, start = int.from_bytes(links[offset : offset + item_bytes]), offset + item_bytes + 1
        offset = start + links[start - 1] * link_bytes
        for link in range(start, offset, link_bytes) if item == primary_item else ():
            # The top bit is the "essential" flag.
            if number := int.from_bytes(links[link : link + link_bytes]) & index_mask:
                name, body = boxes[number - 1]
                name, body = (bytes(body[:4]), body[4:]) if name == b"colr" else (name, body)
                properties[name] = bytes(body)
    return properties


def _get_size(properties: dict[bytes, bytes]) -> tuple[int, int]:
    return struct.unpack(">4xII", properties.get(b"ispe", b""))


def _parse_crop(aperture: bytes, width: int, height: int) -> tuple[slice, slice]:
    """Return (rows, columns) slices from a `clap` box: width, height and centre offset."""
    terms = struct.unpack(">8i", aperture)
    columns, rows, dx, dy = (a / b for a, b in zip(terms[::2], terms[1::2], strict=True))
    left, top = int(dx + (width - columns) / 2), int(dy + (height - rows) / 2)
    if not (0 <= left <= width - columns < width and 0 <= top <= height - rows < height):
        raise ReadError("the AVIF file is damaged: its crop lies outside the image")
    return slice(top, top + max(1, round(rows))), slice(left, left + max(1, round(columns)))


def _make_hdr_chunks(properties: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """Convert `mdcv` and `clli` to PNG chunks, which use RGB order and units of 0.0001 cd/m²."""
    chunks = {}
    if display := properties.get(b"mdcv"):
        chunks[b"mDCV"] = display[8:12] + display[:8] + display[12:]
    if content := properties.get(b"clli"):
        chunks[b"cLLI"] = struct.pack(">II", *(n * 10_000 for n in struct.unpack(">HH", content)))
    return chunks
