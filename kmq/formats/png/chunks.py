"""Parses a PNG file into chunks, and serializes chunks into a file."""

import os
import struct
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import IO, NamedTuple, Self

from deflate import crc32

from kmq.errors import ReadError

SIGNATURE = b"\x89PNG\r\n\x1a\n"
IEND_BYTES = b"\0\0\0\0IEND\xaeB`\x82"
# Body sizes of the colour and density chunks. Their order is part of the .kmq format.
CHUNK_SIZES = {b"gAMA": 4, b"cHRM": 32, b"sRGB": 1, b"cICP": 4, b"pHYs": 9}
HDR_CHUNK_SIZES = {b"mDCV": 24, b"cLLI": 8}  # HDR light levels, which only PNG stores
IMAGE_CHUNKS = (b"tRNS", b"iCCP", *CHUNK_SIZES, *HDR_CHUNK_SIZES)  # affect rendering
FRAME_CHUNKS = (b"acTL", b"fcTL", b"fdAT")
TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")

GRAY, RGB, INDEXED, GRAY_ALPHA, RGBA = 0, 2, 3, 4, 6  # colour types
_CHANNEL_COUNTS = {GRAY: 1, RGB: 3, INDEXED: 1, GRAY_ALPHA: 2, RGBA: 4}
_DEPTHS = {GRAY: (1, 2, 4, 8, 16), INDEXED: (1, 2, 4, 8)}
_DEPTHS |= dict.fromkeys((RGB, GRAY_ALPHA, RGBA), (8, 16))
FRAME_CONTROL = struct.Struct(">4I2H2B")


class Chunk(NamedTuple):
    name: bytes
    body: bytes


MISSING_IEND = Chunk(b"IEND", b"")  # a sentinel, compared by identity


class Header(NamedTuple):
    width: int
    height: int
    depth: int
    color_type: int
    interlaced: int = 0

    @classmethod
    def from_chunk(cls, chunk: Chunk) -> Self:
        if chunk.name == b"CgBI":
            raise ReadError("Apple's CgBI variant of PNG is not supported")
        if chunk.name == b"IHDR" and len(chunk.body) == 13 and not any(chunk.body[10:12]):
            header = cls(*struct.unpack(">IIBB2xB", chunk.body))
            if header.depth in _DEPTHS.get(header.color_type, ()) and header.interlaced < 2:
                return header
        raise ReadError("the PNG file is damaged: its IHDR chunk is invalid")

    def to_chunk(self) -> Chunk:
        return Chunk(b"IHDR", struct.pack(">IIBB2xB", *self))

    @property
    def is_indexed(self) -> bool:
        return self.color_type == INDEXED

    @property
    def bits_per_pixel(self) -> int:
        return self.depth * _CHANNEL_COUNTS[self.color_type]


class FrameControl(NamedTuple):
    """The fields of an fcTL chunk after its sequence number."""

    width: int
    height: int
    left: int
    top: int
    delay_numerator: int
    delay_denominator: int
    dispose_op: int
    blend_op: int


def compute_crc(name: bytes, body: bytes) -> bytes:
    return crc32(body, crc32(name)).to_bytes(4)


def read_chunks(file: IO[bytes]) -> Iterator[Chunk]:
    """Yield each chunk up to IEND, or `MISSING_IEND` last if the file ends within that chunk.

    As in viewers, a CRC mismatch is an error only in a chunk that affects the image.
    """
    remaining = file.seek(0, os.SEEK_END) - file.seek(len(SIGNATURE))
    name, has_pixels = b"", False
    while name != b"IEND":
        if has_pixels and remaining < len(IEND_BYTES):
            if not IEND_BYTES.startswith(file.read()):
                raise ReadError("the PNG file is damaged: it is truncated")
            yield MISSING_IEND
            return
        prefix = file.read(8)
        length, name = int.from_bytes(prefix[:4]), prefix[4:]
        remaining -= 12 + length
        if remaining < 0:
            raise ReadError("the PNG file is damaged: it is truncated")
        if not name.isalpha():
            raise ReadError(f"the PNG file is damaged: invalid chunk name {name!r}")
        body = file.read(length)
        if file.read(4) != compute_crc(name, body) and _needs_valid_crc(name):
            raise ReadError(f"the PNG file is damaged: wrong checksum in its {name.decode()} chunk")
        has_pixels |= name == b"IDAT"
        yield Chunk(name, body)


def _needs_valid_crc(name: bytes) -> bool:
    is_critical = name[:1].isupper() and name != b"IEND"  # IEND has no body
    return is_critical or name in IMAGE_CHUNKS or name in FRAME_CHUNKS


def read_header(file: IO[bytes]) -> Header:
    return Header.from_chunk(next(read_chunks(file)))


def check_ancillary(name: bytes) -> None:
    """Raise ReadError if `name`, which the caller does not recognize, is a critical chunk."""
    if name[:1].isupper():
        raise ReadError(f"the PNG file has an unknown critical chunk, {name!r}")


def get_leading_chunks(chunks: Iterable[Chunk]) -> dict[bytes, bytes]:
    """Return the body of the first chunk of each name that precedes IDAT."""
    return dict(reversed([*takewhile(lambda chunk: chunk.name != b"IDAT", chunks)]))


def has_animation(chunks: Iterable[Chunk]) -> bool:
    """Return True if the chunks before IDAT declare several frames, or a default image."""
    leading = get_leading_chunks(chunks)
    control = leading.get(b"acTL")
    return control is not None and (int.from_bytes(control[:4]) > 1 or b"fcTL" not in leading)


def join_chunks(chunks: Iterable[Chunk]) -> bytes:
    parts = [SIGNATURE]
    for name, body in chunks:
        parts += [len(body).to_bytes(4), name, body, compute_crc(name, body)]
    return b"".join(parts)
