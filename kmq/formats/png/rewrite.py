"""Rewrites an existing PNG, keeping, updating or dropping each of its ancillary chunks."""

import io
import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import IO, NamedTuple, Self

from kmq.errors import ReadError
from kmq.formats import exif
from kmq.formats.png import chunks as png
from kmq.formats.png.chunks import TEXT_CHUNKS, Chunk
from kmq.formats.png.raster import CompressedRaster
from kmq.formats.png.read import METADATA_KEYWORDS, decode_text, read_orientation
from kmq.formats.reader import check_complete
from kmq.formats.writer import Encoded

# kmq's marker chunks. They are not safe-to-copy, so an editor drops them if the pixels change.
_LOSSY_MARKER = Chunk(b"kmQF", b"")  # rewritten with loss, which must not be repeated
_LOSSLESS_MARKER = Chunk(b"kmQL", b"")  # losslessly indexed, so nothing depends on its indices
_MARKER_NAMES = {_LOSSY_MARKER.name, _LOSSLESS_MARKER.name}

_IMAGE_NAMES = {b"IHDR", b"PLTE", b"IDAT", b"IEND", *png.IMAGE_CHUNKS}
_LAYOUT_DEPENDENT = {b"sBIT", b"bKGD", b"hIST", b"sPLT"}  # invalid at another colour type or depth
# Pixel size, page offset, and ImageMagick's two page size chunks: all invalid after a resize.
_GEOMETRY_DEPENDENT = frozenset({b"sCAL", b"oFFs", b"vpAg", b"caNv"})
_STREAM_DEPENDENT = {b"iDOT", *png.FRAME_CHUNKS}  # invalid for any new pixel data
_PIXEL_INDEPENDENT = {b"tIME", b"sCAL", b"pCAL", b"sTER", b"orNT"}  # valid, though not safe-to-copy
_NINE_PATCH = {b"npTc", b"npLb", b"npOl"}
DATA_CHUNKS = {  # chunks that a program requires, and the kind of file that each indicates
    b"grAb": "a game's sprite",
    b"alPh": "a game's sprite",
    b"caRt": "a game's cartridge",
    b"pCAL": "calibrated measurements",
}
_REWRITTEN = _IMAGE_NAMES | _LAYOUT_DEPENDENT | _STREAM_DEPENDENT | _MARKER_NAMES
_KNOWN = _REWRITTEN | _PIXEL_INDEPENDENT | _NINE_PATCH

# The allowlists for stripping, with maximum body sizes. The first allows one chunk of each name.
_KEPT_ONCE = {
    **png.CHUNK_SIZES,
    **png.HDR_CHUNK_SIZES,
    b"IHDR": 13,
    b"PLTE": 768,
    b"tRNS": 256,
    b"iCCP": None,
    b"sBIT": 4,
    b"bKGD": 6,
    b"acTL": 8,
    b"sTER": 1,
    **dict.fromkeys(_MARKER_NAMES, 0),
}
_KEPT = {b"fcTL": 26, b"IEND": 0} | dict.fromkeys([b"IDAT", b"fdAT", *_NINE_PATCH, *DATA_CHUNKS])
_HEADER_END = len(png.SIGNATURE) + 12 + 13
_INFLATE_STEP = 4096  # deflate expands about 1000:1 at most, so this bounds memory
_HEX_LINE_BYTES = 36  # in a "Raw profile" text chunk


class PngFile(NamedTuple):
    header: png.Header
    chunks: list[Chunk]
    names: frozenset[bytes]  # of its chunks
    trailer: bytes  # the bytes after IEND
    animated: bool

    @classmethod
    def parse(cls, file: IO[bytes]) -> Self:
        chunk_iterator = png.read_chunks(file)
        header = png.Header.from_chunk(first := next(chunk_iterator))
        chunks = [first, *chunk_iterator]
        trailer, names = file.read(), frozenset(chunk.name for chunk in chunks)
        if b"IDAT" not in names:
            raise ReadError("the PNG file is damaged: it has no pixel data")
        if chunks[-1] is png.MISSING_IEND:  # only decoding can detect further truncation
            check_complete(file)
        return cls(header, chunks, names, trailer, png.has_animation(chunks))

    @property
    def pixel_data_size(self) -> int:
        return sum(len(body) for name, body in self.chunks if name == b"IDAT")

    @property
    def metadata_size(self) -> int:
        """An upper bound on the bytes that `replace_image` adds to the new image."""
        copied = [_LOSSY_MARKER, *(chunk for chunk in self.chunks if chunk.name not in _REWRITTEN)]
        return sum(12 + len(body) for _, body in copied) + len(self.trailer)

    @property
    def width(self) -> int:
        return self.header.width

    @property
    def height(self) -> int:
        return self.header.height

    @property
    def is_compiled_nine_patch(self) -> bool:
        return bool(self.names & _NINE_PATCH)

    @property
    def has_gray_profile(self) -> bool:
        return self.header.color_type in (png.GRAY, png.GRAY_ALPHA) and b"iCCP" in self.names

    @property
    def has_lossy_marker(self) -> bool:
        return _LOSSY_MARKER.name in self.names and (self.animated or self.header.is_indexed)

    @property
    def has_own_palette(self) -> bool:
        """True if the file is indexed, unless by a lossless rewrite by kmq."""
        return self.header.is_indexed and _LOSSLESS_MARKER.name not in self.names

    @property
    def browser_orientation(self) -> int:
        """The orientation that browsers apply: unlike other viewers, only from eXIf before IDAT."""
        return exif.read_exif(png.get_leading_chunks(self.chunks).get(b"eXIf", b"")).orientation

    @property
    def is_transposed(self) -> bool:
        """True if browsers swap the width and height."""
        return self.browser_orientation > 4

    def find_skip_reason(self, strip: bool) -> str | None:
        """Return why a rewrite would invalidate the file's metadata, or None."""
        if strip:
            return None
        if self.animated and read_orientation(self.chunks) > 1:
            return "it is an APNG with orientation metadata; --strip rotates the frames instead"
        if unsafe := [name for name in self.names - _KNOWN if name[3:].isupper()]:
            return f"its {min(unsafe).decode()} chunk depends on its pixel data; --strip drops it"
        return None

    def get_decodable_bytes(self, in_srgb: bool) -> bytes:
        """Return the whole file. Only `GifFile` uses `in_srgb` (convert the pixels to sRGB)."""
        return png.join_chunks(self.chunks)

    def replace_image(self, encoded: bytes, strip: bool, lossy: bool, in_srgb: bool) -> Encoded:
        """Return the PNG `encoded` with this file's ancillary chunks and trailer, and a marker.

        `strip` keeps only the chunks that affect rendering. Only `GifFile` uses `in_srgb`.
        """
        destination = before = [_LOSSY_MARKER] if lossy else self._get_lossless_markers()
        after: list[Chunk] = []
        chunks = [*self._iter_rendering_chunks()] if strip else self.chunks
        dropped = self.names & _LAYOUT_DEPENDENT
        size = png.read_header(io.BytesIO(encoded))[:2]
        if not strip and size != (self.width, self.height):
            scale = Fraction(max(size), max(self.width, self.height))
            chunks = [*filter(None, (_rescale_chunk(chunk, size, scale) for chunk in chunks))]
            dropped |= self.names & _GEOMETRY_DEPENDENT
        for chunk in chunks:
            if chunk.name == b"IDAT":
                destination = after
            elif chunk.name not in _REWRITTEN:
                destination.append(chunk)
        front, back = (png.join_chunks(part)[len(png.SIGNATURE) :] for part in (before, after))
        header, body = encoded[:_HEADER_END], encoded[_HEADER_END : -len(png.IEND_BYTES)]
        data = b"".join([header, front, body, back, png.IEND_BYTES, self.trailer])
        return Encoded(data, _describe_dropped(dropped))

    def replace_samples(self, compressed: CompressedRaster, add_marker: bool) -> Encoded:
        """Return the file with `compressed` as its pixel data, and a marker if `add_marker`."""
        header, dropped = compressed.raster.header, {b"IHDR", b"IDAT", *_STREAM_DEPENDENT}
        image_chunks = [Chunk(b"IDAT", compressed.data)]
        if not self.header.is_indexed and header[:4] != self.header[:4]:
            dropped |= {b"PLTE", b"tRNS", *_LAYOUT_DEPENDENT, *_MARKER_NAMES}
            markers = self._get_lossless_markers() if header.is_indexed and add_marker else []
            image_chunks = [*markers, *compressed.raster.palette, *image_chunks]
        chunks = [header.to_chunk()]
        for chunk in self.chunks:
            if chunk.name == b"IDAT":
                chunks, image_chunks = chunks + image_chunks, []
            elif chunk.name not in dropped:
                chunks.append(chunk)
        notes = _describe_dropped(self.names & dropped & _LAYOUT_DEPENDENT)
        return Encoded(png.join_chunks(chunks) + self.trailer, notes)

    def _get_lossless_markers(self) -> list[Chunk]:
        """Return the marker chunks to add when the file is indexed without loss."""
        return [] if self.has_own_palette or self.animated else [_LOSSLESS_MARKER]

    def strip_metadata(self, in_place: bool) -> bytes | None:
        """Return the file with only the chunks that affect rendering, or None if it has no others.

        With `in_place`, keep the orientation that browsers apply, so that pages do not change.
        Otherwise keep the orientation that kmq applies to all of its outputs.
        """
        header, *rest = _trim_zlib_streams(self._iter_rendering_chunks())
        orientation = self.browser_orientation if in_place else read_orientation(self.chunks)
        if orientation > 1:
            fields = b"MM", 42, 8, 1, exif.ORIENTATION_TAG, 3, 1, orientation
            rest.insert(0, Chunk(b"eXIf", struct.pack(">2sHIHHHIH6x", *fields)))
        if not self.trailer and sorted([header, *rest]) == sorted(self.chunks):
            return None
        return png.join_chunks([header, *map(_reset_profile_name, rest)])

    def _iter_rendering_chunks(self) -> Iterator[Chunk]:
        """Yield the chunks on the allowlists, truncated to their maximum sizes."""
        seen = set()
        for name, body in self.chunks:
            if name in _KEPT:
                if b"acTL" in self.names or name not in (b"fcTL", b"fdAT"):
                    yield Chunk(name, body[: _KEPT[name]])
            elif name in _KEPT_ONCE:
                truncated = body[: _KEPT_ONCE[name]]
                # Viewers ignore an oversized colour chunk, so truncating it would activate it.
                if name not in seen and (truncated == body or name in (b"PLTE", b"tRNS")):
                    yield Chunk(name, truncated)
            else:
                png.check_ancillary(name)
            seen.add(name)


def _describe_dropped(names: frozenset[bytes]) -> tuple[str, ...]:
    name_list = ", ".join(sorted(name.decode() for name in names))
    verb = "chunks were" if len(names) > 1 else "chunk was"
    return (f"its {name_list} {verb} dropped",) if names else ()


def _reset_profile_name(chunk: Chunk) -> Chunk:
    """Replace the profile name in an iCCP chunk, which is free text that viewers ignore."""
    if chunk.name != b"iCCP":
        return chunk
    return chunk._replace(body=b"ICC\0" + chunk.body.partition(b"\0")[2])


def _trim_zlib_streams(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Yield `chunks` without the bytes after each frame's zlib stream, which viewers ignore."""
    inflater = zlib.decompressobj()
    for name, body in chunks:
        if name == b"fcTL":
            inflater = zlib.decompressobj()
        if name not in (b"IDAT", b"fdAT"):
            yield Chunk(name, body)
            continue
        was_at_eof = inflater.eof
        end = 4 * (name == b"fdAT")  # skip the sequence number
        try:
            while end < len(body) and not inflater.eof:
                inflater.decompress(block := body[end : end + _INFLATE_STEP])
                end += len(block) - len(inflater.unused_data)
        except zlib.error:  # viewers tolerate a wrong Adler-32, so keep all data they may use
            end = len(body)
        if not (was_at_eof and name == b"IDAT" and body):
            yield Chunk(name, body[:end])


def _rescale_chunk(chunk: Chunk, size: tuple[int, int], scale: Fraction) -> Chunk | None:
    """Return `chunk` for an image scaled by `scale` to `size` (width, height). None drops it."""
    if chunk.name in _GEOMETRY_DEPENDENT:
        return None
    if chunk.name == b"eXIf":
        return chunk._replace(body=exif.rescale_exif(chunk.body, size, scale))
    if chunk.name not in TEXT_CHUNKS:
        return chunk
    keyword, _, payload = chunk.body.partition(b"\0")
    if re.fullmatch(exif.GEOMETRY_PROPERTY, keyword):
        return None
    if not (kind := METADATA_KEYWORDS.get(keyword.lower())):
        return chunk
    text, is_hex = decode_text(chunk.name, payload), keyword.lower().startswith(b"raw")
    data = exif.decode_raw_profile(text) if is_hex else text
    is_exif = kind == b"exif" and not data.startswith(b"http")  # an APP1 profile may hold XMP
    rescaled = exif.rescale_exif(data, size, scale) if is_exif else exif.remove_xmp_geometry(data)
    if rescaled == data:
        return chunk
    if not is_hex:  # the XMP specification requires an uncompressed iTXt chunk
        return Chunk(b"iTXt", keyword + bytes(5) + rescaled)
    hex_lines = rescaled.hex("\n", -_HEX_LINE_BYTES).encode()
    text = b"\n%s\n%8d\n%s\n" % (text.split(None, 1)[0], len(rescaled), hex_lines)
    return Chunk(b"zTXt", keyword + bytes(2) + zlib.compress(text, 9))
