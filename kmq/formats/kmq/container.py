"""Serializes and parses the .kmq container and its still images. See docs/format.md."""

import struct
import zlib
from typing import NamedTuple

import numpy as np
from deflate import crc32

from kmq.arrays import UInt8Array
from kmq.errors import AnimationError, ReadError, WriteError
from kmq.formats.bits import pack_rows, unpack_bit_fields
from kmq.formats.kmq import coder_v1
from kmq.formats.png.chunks import CHUNK_SIZES
from kmq.image import Metadata, PaletteImage, count_index_bits
from kmq.limits import MAX_PROFILE_BYTES, check_image_size, check_profile_size
from kmq.parallel import map_threads, split_into_strips

MAGIC = b"\x89KMQ"
VERSION_STILL, VERSION_ANIMATED = 1, 2
CODING_PACKED, CODING_CONTEXT = 0, 1
MAX_STRIPS = 256
MAX_FILE_BYTES = 400_000_000

HEADER = struct.Struct(">4sBBBBII")
_ALPHA_FLAG, _PROFILE_FLAG, _CHUNK_FLAG = 1, 2, 4  # then one bit for each of CHUNK_SIZES
_MAX_VERSION = VERSION_ANIMATED
_MAX_VARINT_BYTES = 5
_STRIP_PIXELS = 3 << 19  # each strip resets the model, so smaller strips cost bytes


def encode(image: PaletteImage, packed: bool = False) -> bytes:
    """Return the file for a still image, bit-packed if `packed` is set or that is no larger."""
    coding, body = CODING_CONTEXT, None if packed else _encode_strips(image)
    if body is None or len(body) >= (image.bits_per_index * image.indices.size + 7) // 8:
        coding, body = CODING_PACKED, pack_indices(image)
    return build_file(image, VERSION_STILL, coding, body)


def build_file(image: PaletteImage, version: int, coding: int, body: bytes) -> bytes:
    """Return the header, metadata and palette of `image`, followed by `body` and the CRC-32."""
    flags, metadata = _encode_metadata(image.metadata)
    flags |= _ALPHA_FLAG * image.has_alpha
    fields = MAGIC, version, coding, flags, image.color_count - 1, image.width, image.height
    prefix = HEADER.pack(*fields) + metadata + image.palette[:, : image.channel_count].tobytes()
    if len(prefix) + len(body) + 4 > MAX_FILE_BYTES:
        raise WriteError(f"a .kmq file holds at most {MAX_FILE_BYTES:,} bytes")
    return b"".join([prefix, body, crc32(body, crc32(prefix)).to_bytes(4)])


class ByteReader:
    """A sequential, bounds-checked reader of a buffer."""

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.position = 0

    def read(self, size: int) -> memoryview:
        self.position += size
        if self.position > len(self.data):
            raise make_corrupt_error("it is truncated")
        return self.data[self.position - size : self.position]

    def read_uint32(self) -> int:
        return int.from_bytes(self.read(4))

    def read_varint(self) -> int:
        """Read an unsigned LEB128 integer."""
        value = 0
        for index in range(_MAX_VARINT_BYTES):
            (byte,) = self.read(1)
            value |= (byte & 127) << 7 * index
            if byte < 128:
                return value
        raise make_corrupt_error(f"a varint is longer than {_MAX_VARINT_BYTES} bytes")

    def check_end(self) -> None:
        if self.position < len(self.data):
            raise make_corrupt_error("it has trailing bytes after its indices")


class FileHeader(NamedTuple):
    width: int
    height: int
    coding: int
    palette: UInt8Array
    metadata: Metadata
    reader: ByteReader  # positioned after the palette
    version: int


def decode(data: bytes) -> PaletteImage:
    header = parse_header(data)
    if header.version == VERSION_ANIMATED:
        raise AnimationError
    if header.coding == CODING_PACKED:
        indices = unpack_indices(header.reader, len(header.palette), header.width, header.height)
    else:
        indices = _decode_strips(header)
    return PaletteImage(header.palette, indices, header.metadata)


def is_animated(data: bytes) -> bool:
    """Return True if the file that starts with `data` has the version number of an animation."""
    return data.startswith(MAGIC + bytes([VERSION_ANIMATED]))


def parse_header(data: bytes) -> FileHeader:
    """Verify the CRC-32 of the whole file, then parse its header, metadata and palette."""
    if not data.startswith(MAGIC):
        raise ReadError("not a .kmq file")
    reader = ByteReader(memoryview(data)[:-4])
    _, version, coding, flags, max_index, width, height = HEADER.unpack(reader.read(HEADER.size))
    too_new = f"format version {version} is newer than this kmq reads ({_MAX_VERSION}): upgrade kmq"
    if crc32(reader.data) != int.from_bytes(data[-4:]):
        alternative = f"; if not, {too_new}" if version > _MAX_VERSION else ""
        raise make_corrupt_error(f"its checksum is wrong{alternative}")
    if version > _MAX_VERSION:
        raise ReadError(too_new)
    if version == 0 or coding > CODING_CONTEXT or flags >= _CHUNK_FLAG << len(CHUNK_SIZES):
        raise make_corrupt_error("its header is invalid")
    check_image_size(width, height)
    metadata = _decode_metadata(reader, flags)
    color_count, channel_count = max_index + 1, 4 if flags & _ALPHA_FLAG else 3
    palette = np.full((color_count, 4), 255, np.uint8)
    entries = reader.read(color_count * channel_count)
    palette[:, :channel_count] = np.reshape(entries, (color_count, channel_count))
    return FileHeader(width, height, coding, palette, metadata, reader, version)


def make_corrupt_error(cause: str) -> ReadError:
    return ReadError(f"the .kmq file is damaged: {cause}")


def _encode_metadata(metadata: Metadata) -> tuple[int, bytes]:
    """Return the header flags and the serialized fields of `metadata`."""
    flags, parts = 0, []
    if metadata.profile:
        profile = zlib.compress(metadata.profile, 9)
        flags |= _PROFILE_FLAG
        parts += [len(profile).to_bytes(4), profile]
    for bit, name in enumerate(CHUNK_SIZES):
        if body := metadata.chunks.get(name):
            flags |= _CHUNK_FLAG << bit
            # Omit the high byte of each chromaticity (always 0), so the overhead fits 64 bytes.
            parts.append(bytes(v for i, v in enumerate(body) if name != b"cHRM" or i % 4))
    return flags, b"".join(parts)


def _decode_metadata(reader: ByteReader, flags: int) -> Metadata:
    """Read the ICC profile and the chunks that the header `flags` declare from `reader`."""
    profile = b""
    if flags & _PROFILE_FLAG:
        inflater = zlib.decompressobj()
        try:
            profile = inflater.decompress(reader.read(reader.read_uint32()), MAX_PROFILE_BYTES + 1)
        except zlib.error as error:
            raise make_corrupt_error("its colour profile is invalid") from error
        check_profile_size(profile)
        if not inflater.eof or inflater.unused_data:
            raise make_corrupt_error("its colour profile is invalid")
    chunks = {}
    for bit, (name, size) in enumerate(CHUNK_SIZES.items()):
        if flags & _CHUNK_FLAG << bit and name == b"cHRM":
            chunks[name] = b"".join(b"\0" + reader.read(3) for _ in range(8))
        elif flags & _CHUNK_FLAG << bit:
            chunks[name] = bytes(reader.read(size))
    return Metadata(profile, chunks)


def pack_indices(image: PaletteImage) -> bytes:
    return pack_rows(image.indices.reshape(1, -1), image.bits_per_index).tobytes()


def unpack_indices(reader: ByteReader, color_count: int, width: int, height: int) -> UInt8Array:
    """Return the height × width bit-packed indices that make up the rest of `reader`."""
    bits = count_index_bits(color_count)
    packed = np.asarray(reader.read((bits * width * height + 7) // 8))
    reader.check_end()
    indices = unpack_bit_fields(packed, bits, width * height).reshape(height, width)
    if indices.max() >= color_count:
        raise make_corrupt_error(f"index {indices.max()} is outside its palette")
    return indices


def _encode_strips(image: PaletteImage) -> bytes | None:
    """Return the strip table and the coded strips, or None if a strip is incompressible."""
    indices, palette = image.indices, image.palette
    strips = split_into_strips(indices.shape, _STRIP_PIXELS)
    order = coder_v1.order_by_distance(palette)
    coded = map_threads(lambda rows: coder_v1.encode_strip(indices[rows], palette, order), strips)
    streams = [stream for stream in coded if stream is not None]
    if len(streams) < len(strips):
        return None
    table = [strips[0].stop, *map(len, streams)]
    return b"".join([struct.pack(f">{len(table)}I", *table), *streams])


def _decode_strips(header: FileHeader) -> UInt8Array:
    """Decode the strips that follow `header`, in parallel, to (height, width) indices."""
    width, height, _, palette, _, reader, _ = header
    strip_height = reader.read_uint32()
    if not 0 < strip_height <= height or height > strip_height * MAX_STRIPS:
        raise make_corrupt_error(f"its strip height, {strip_height}, is invalid")
    tops = range(0, height, strip_height)
    lengths = [reader.read_uint32() for _ in tops]
    streams = [np.asarray(reader.read(length)) for length in lengths]
    reader.check_end()
    indices = np.empty((height, width), np.uint8)
    order = coder_v1.order_by_distance(palette)

    def decode_strip(top: int) -> None:
        stream, strip = streams[top // strip_height], indices[top:][:strip_height]
        if len(stream) < 4 or not coder_v1.decode_strip(stream, palette, order, strip):
            raise make_corrupt_error("its coded indices are invalid")

    map_threads(decode_strip, tops)
    return indices
