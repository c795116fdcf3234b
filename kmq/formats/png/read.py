"""Decodes PNG and APNG. Each APNG frame is wrapped in a PNG and decoded as a still image."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import IO, NamedTuple

import numpy as np
from deflate import DeflateError, zlib_decompress

from kmq.arrays import UInt8Array
from kmq.formats.bits import unpack_bit_fields
from kmq.formats.compositing import Disposal, Layer, composite_layers, to_browser_duration
from kmq.formats.decoded import (
    COLOR_CHANNELS,
    TILE_BYTES,
    ColorModel,
    DecodedImage,
    SampleTile,
    make_damaged_file_error,
    make_palette,
)
from kmq.formats.exif import decode_raw_profile, read_exif
from kmq.formats.png import chunks as png
from kmq.formats.png.filters import unfilter_rows
from kmq.image import Animation
from kmq.limits import MAX_PROFILE_BYTES, check_frame_limits, check_image_size

_MODELS: dict[int, ColorModel] = {0: "grey", 2: "RGB", 3: "indexed", 4: "grey", 6: "RGB"}
# The (left, top, dx, dy) of each interlace pass.
_ADAM7 = [
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
]
METADATA_KEYWORDS = {
    b"raw profile type exif": b"exif",
    b"raw profile type app1": b"exif",
    b"raw profile type xmp": b"xmp",
    b"xml:com.adobe.xmp": b"xmp",
}
_DISPOSALS: tuple[Disposal, ...] = "keep", "clear", "restore"  # by dispose_op
_FRAME_CHUNKS = b"IDAT", b"fcTL", b"fdAT", b"IEND"
_Frame = tuple[png.FrameControl | None, bytes]  # fcTL (None for a default image) and zlib stream


class _Pass(NamedTuple):
    grid: tuple[int, int, int, int]  # as in _ADAM7
    width: int
    height: int
    row_bytes: int  # including the filter type byte


def read_size(file: IO[bytes]) -> tuple[int, int]:
    return png.read_header(file)[:2]


def is_animated(file: IO[bytes]) -> bool:
    return png.has_animation(png.read_chunks(file))


def decode(file: IO[bytes]) -> DecodedImage:
    return decode_chunks(lambda: png.read_chunks(file))


def decode_chunks(iter_chunks: Callable[[], Iterator[png.Chunk]]) -> DecodedImage:
    """Decode a still image. `iter_chunks` is called again if the rows must be streamed."""
    chunks = iter_chunks()
    header = png.Header.from_chunk(next(chunks))
    check_image_size(header.width, header.height)
    passes = _list_passes(header)
    raw_bytes = sum(height * row_bytes for _, _, height, row_bytes in passes)
    # libdeflate is faster but cannot stream, which would take too much memory at 16 bits.
    is_buffered = raw_bytes <= 4 * header.width * header.height + 4 * TILE_BYTES
    bodies, compressed, metadata_chunks = _partition_chunks(chunks, keep_pixels=is_buffered)
    if b"IDAT" not in bodies or (header.is_indexed and len(bodies.get(b"PLTE", b"")) < 3):
        raise make_damaged_file_error("PNG", "its pixel data or palette is missing")
    buffer = _try_inflate(compressed, raw_bytes) if is_buffered else None
    model, max_value = _MODELS[header.color_type], (1 << header.depth) - 1
    alphas = bodies.get(b"tRNS", b"")
    has_color_key = header.color_type in (0, 2) and len(alphas) == 2 * COLOR_CHANNELS[model]
    color_key = np.frombuffer(alphas if has_color_key else b"", ">u2") & max_value
    compressed_profile = bodies.get(b"iCCP", b"").partition(b"\0")[2][1:]
    return DecodedImage(
        header.width,
        header.height,
        _iter_pieces(header, passes, _RowReader(iter_chunks, buffer)),
        model,
        sample_range=(0, max_value),
        palette=make_palette(bodies[b"PLTE"], alphas) if header.is_indexed else None,
        color_key=tuple(color_key.tolist()),
        profile=_inflate_metadata(compressed_profile),
        chunks=bodies,
        orientation=read_orientation(metadata_chunks),
    )


def _partition_chunks(
    chunks: Iterable[png.Chunk], keep_pixels: bool
) -> tuple[dict[bytes, bytes], bytearray, list[png.Chunk]]:
    """Return the bodies before IDAT by name, the pixel data, and the text and eXIf chunks."""
    bodies: dict[bytes, bytes] = {}
    compressed, metadata_chunks = bytearray(), []
    for name, body in chunks:
        if name == b"IDAT":
            bodies[name] = b""
            if keep_pixels:
                compressed += body
        elif name == b"eXIf" or name in png.TEXT_CHUNKS:
            metadata_chunks.append(png.Chunk(name, body))
        else:
            if name not in (b"PLTE", b"IEND"):
                png.check_ancillary(name)
            if b"IDAT" not in bodies:  # viewers ignore later chunks, having started to render
                bodies.setdefault(name, body)
    return bodies, compressed, metadata_chunks


def _list_passes(header: png.Header) -> list[_Pass]:
    """Return the non-empty Adam7 passes, or a single pass if the image is not interlaced."""
    passes = []
    for grid in _ADAM7 if header.interlaced else [(0, 0, 1, 1)]:
        left, top, dx, dy = grid
        width, height = len(range(left, header.width, dx)), len(range(top, header.height, dy))
        if width and height:
            passes.append(_Pass(grid, width, height, 1 + (width * header.bits_per_pixel + 7) // 8))
    return passes


def _try_inflate(compressed: bytearray, raw_bytes: int) -> bytearray | None:
    """Inflate exactly `raw_bytes`, or return None so that zlib skips excess data or raises."""
    try:
        raw = zlib_decompress(compressed, raw_bytes)
    except DeflateError:
        return None
    return raw if len(raw) == raw_bytes else None


class _RowReader:
    """Reads filtered rows from `buffer`, or if that is None by streaming the IDAT chunks."""

    def __init__(
        self, iter_chunks: Callable[[], Iterator[png.Chunk]], buffer: bytearray | None
    ) -> None:
        self.buffer = None if buffer is None else np.frombuffer(buffer, np.uint8)
        self.inflater = zlib.decompressobj()
        self.compressed = (
            body[offset : offset + (1 << 16)]
            for name, body in iter_chunks()
            if name == b"IDAT"
            for offset in range(0, len(body), 1 << 16)
        )

    def read(self, size: int) -> UInt8Array:
        if self.buffer is not None:
            rows, self.buffer = self.buffer[:size], self.buffer[size:]
            return rows
        raw = bytearray()
        while len(raw) < size:
            compressed = self.inflater.unconsumed_tail or next(self.compressed, b"")
            inflated = self.inflater.decompress(compressed, size - len(raw))
            if not inflated and (self.inflater.eof or not compressed):
                raise make_damaged_file_error("PNG", "its pixel data ends before the last row")
            raw += inflated
        return np.frombuffer(raw, np.uint8)


def _iter_pieces(
    header: png.Header, passes: list[_Pass], reader: _RowReader
) -> Iterator[SampleTile]:
    """Yield the unfiltered, unpacked samples of each pass, a strip of rows at a time."""
    for (left, top, dx, dy), width, height, row_bytes in passes:
        above = np.zeros(row_bytes, np.uint8)
        strip_height = height if reader.buffer is not None else max(1, TILE_BYTES // row_bytes)
        for y in range(0, height, strip_height):
            row_count = min(strip_height, height - y)
            rows = reader.read(row_count * row_bytes).reshape(row_count, row_bytes)
            if not unfilter_rows(rows, above, max(1, header.bits_per_pixel // 8)):
                raise make_damaged_file_error("PNG", "a row has an unknown filter type")
            above, samples = rows[-1], rows[:, 1:]
            if header.depth == 16:
                samples = samples.view(">u2")
            elif header.depth < 8:
                value_count = samples.size * 8 // header.depth
                values = unpack_bit_fields(samples.ravel(), header.depth, value_count)
                samples = values.reshape(row_count, -1)[:, :width]
            yield SampleTile(samples.reshape(row_count, width, -1), left, top + y * dy, dx, dy)


def read_orientation(chunks: Iterable[png.Chunk]) -> int:
    """Return the orientation (1 to 8) from the eXIf chunk, else from EXIF or XMP in text chunks."""
    metadata: dict[bytes, bytes] = {}
    for name, body in chunks:
        if name == b"eXIf":
            metadata.setdefault(name, body)
        elif name in png.TEXT_CHUNKS:
            keyword, _, payload = body.partition(b"\0")
            kind = METADATA_KEYWORDS.get(keyword.lower())
            if kind and kind not in metadata and (text := decode_text(name, payload)):
                metadata[kind] = decode_raw_profile(text) if keyword[0] in b"Rr" else text
    exif = metadata.get(b"eXIf") or metadata.get(b"exif", b"")
    return read_exif(exif, metadata.get(b"xmp", b"")).orientation


def decode_text(name: bytes, payload: bytes) -> bytes:
    """Return the text of a tEXt, zTXt or iTXt chunk, given the `payload` after its keyword."""
    if name == b"tEXt":
        return payload
    text = payload[1:] if name == b"zTXt" else b"".join(payload[2:].split(b"\0", 2)[2:])
    return text if name == b"iTXt" and payload[:1] == b"\0" else _inflate_metadata(text)


def _inflate_metadata(compressed: bytes) -> bytes:
    try:
        return zlib.decompressobj().decompress(compressed, MAX_PROFILE_BYTES + 1)
    except zlib.error:
        return b""  # viewers render the image without it


def decode_animation(file: IO[bytes]) -> Animation:
    """Validate the chunks of the APNG `file`. Frames are decoded on iteration."""
    header = png.read_header(file)
    leading = png.get_leading_chunks(png.read_chunks(file))
    frame_count = int.from_bytes(leading[b"acTL"][:4])
    play_count = int.from_bytes(leading[b"acTL"][4:8])
    check_frame_limits(header.width, header.height, frame_count)
    durations = []
    for control, _ in _iter_frames(file, header):
        durations.append(_get_duration(control))
        check_frame_limits(header.width, header.height, len(durations) - (durations[0] == 0))
    if sum(map(bool, durations)) != frame_count or not frame_count:
        raise make_damaged_file_error(
            "PNG", f"its frames do not match the acTL frame count, {frame_count}"
        )
    metadata_chunks = []
    for chunk in png.read_chunks(file):
        if chunk.name not in (*_FRAME_CHUNKS, b"IHDR", b"PLTE"):
            png.check_ancillary(chunk.name)
            metadata_chunks.append(chunk)
    shared_names = b"PLTE", b"tRNS", b"iCCP"
    shared = [png.Chunk(name, leading[name]) for name in shared_names if name in leading]

    def decode_frame(width: int, height: int, data: bytes) -> DecodedImage:
        ihdr = header._replace(width=width, height=height).to_chunk()
        return decode_chunks(lambda: iter([ihdr, *shared, png.Chunk(b"IDAT", data)]))

    def iter_layers() -> Iterator[Layer]:
        for control, data in _iter_frames(file, header):
            if control is None:
                yield Layer(decode_frame(header.width, header.height, data), 0, 0, False, "clear")
            else:
                decoded = decode_frame(control.width, control.height, data)
                disposal = _DISPOSALS[control.dispose_op]
                yield Layer(decoded, control.left, control.top, bool(control.blend_op), disposal)

    orientation = read_orientation(metadata_chunks)
    canvas = decode_frame(1, 1, b"")._replace(
        width=header.width, height=header.height, chunks=leading, orientation=orientation
    )
    return composite_layers(canvas, durations, play_count, iter_layers)


def _get_duration(control: png.FrameControl | None) -> Fraction:
    """Return the frame's duration in seconds, which is 0 for the default image."""
    if control is None:
        return Fraction()
    return to_browser_duration(Fraction(control.delay_numerator, control.delay_denominator or 100))


def _iter_frames(file: IO[bytes], header: png.Header) -> Iterator[_Frame]:
    """Yield each frame of an APNG, validating the order of its chunks."""
    parts: list[bytes] = []
    control, sequence_number, is_first = None, 0, True
    for name, body in png.read_chunks(file):
        if name in (b"fcTL", b"fdAT"):
            if body[:4] != sequence_number.to_bytes(4):
                raise make_damaged_file_error("PNG", "its frames are out of order")
            sequence_number += 1
        if name in (b"IDAT", b"fdAT"):
            if is_first != (name == b"IDAT"):
                raise make_damaged_file_error("PNG", "its frames are out of order")
            parts.append(body if is_first else body[4:])
        elif name in _FRAME_CHUNKS:
            if parts:
                yield control, b"".join(parts)
                parts, is_first = [], False
            elif control:
                raise make_damaged_file_error("PNG", "a frame has no pixel data")
            if name == b"fcTL":
                control = _parse_control(body, header, is_first)


def _parse_control(body: bytes, header: png.Header, is_first: bool) -> png.FrameControl:
    control = png.FrameControl(*png.FRAME_CONTROL.unpack_from(body, 4))
    is_in_bounds = (
        0 < control.width <= header.width - control.left
        and 0 < control.height <= header.height - control.top
        and (not is_first or control[:2] == header[:2])
    )
    if not is_in_bounds or control.dispose_op >= len(_DISPOSALS) or control.blend_op > 1:
        raise make_damaged_file_error("PNG", "an fcTL chunk is invalid")
    return control
