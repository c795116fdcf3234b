"""Lists a file's ancillary metadata, which does not affect display, without decoding pixels."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from kmq.errors import ReadError
from kmq.formats import import_reader
from kmq.formats.decoded import make_truncation_error
from kmq.formats.exif import has_gps_position, has_only_display_tags, read_exif
from kmq.formats.gif import read as gif
from kmq.formats.png import chunks as png
from kmq.formats.reader import detect_format, translate_decoder_errors

_PNG_KINDS = {b"eXIf": "EXIF", b"tIME": "time", b"caBX": "C2PA manifest"}
_PNG_KEYWORDS = {b"xml:com.adobe.xmp": "XMP", b"raw profile type exif": "EXIF"}
_PNG_IGNORED = b"kmQF", b"kmQL", b"iDOT", *png.IMAGE_CHUNKS, *png.FRAME_CHUNKS
_JPEG_KINDS = {0xEB: "C2PA manifest", 0xED: "IPTC", 0xFE: "text"}
_JPEG_APP1, _JPEG_SCAN = 0xE1, 0xDA
_WEBP_KINDS = {b"EXIF": "EXIF", b"XMP ": "XMP", b"C2PA": "C2PA manifest"}
_TIFF_KINDS = {34665: "EXIF", 34853: "EXIF", 700: "XMP", 33723: "IPTC"}
_TIFF_TEXT_TAGS = 269, 270, 271, 272, 305, 306, 315, 33432  # description, camera, author, etc.
_HEAD_BYTES = 1 << 20


def describe_dropped_metadata(file: IO[bytes]) -> str:
    """Return a note such as "its metadata was dropped: EXIF and text", or "" if there is none."""
    format = detect_format(file)
    kinds: set[str] = set()
    with suppress(ReadError), translate_decoder_errors(format):  # the decoder reports damage
        kinds = list_metadata_kinds(file)
    if not kinds:
        return ""
    *leading, last = sorted(kinds)
    listed = f"{', '.join(leading)} and {last}" if leading else last
    return f"its metadata was dropped: {listed}"


def list_metadata_kinds(file: IO[bytes]) -> set[str]:
    format = detect_format(file)
    return set(filter(None, _SCANNERS[format](file))) if format in _SCANNERS else set()


def _scan_png(file: IO[bytes]) -> Iterator[str | None]:
    for name, body in png.read_chunks(file):
        if name in png.TEXT_CHUNKS:
            yield _PNG_KEYWORDS.get(body[:80].partition(b"\0")[0].lower(), "text")
        elif name[1:2].islower() and name not in _PNG_IGNORED:
            yield _PNG_KINDS.get(name, "private chunks")
        else:
            yield _PNG_KINDS.get(name)
    yield "trailing bytes" if file.read(1) else None


def _scan_gif(file: IO[bytes]) -> Iterator[str | None]:
    for block in gif.iter_blocks(file):
        if isinstance(block, gif.Extension) and block.loop_count is None:
            kinds = {gif.PROFILE: None, gif.LOSSY_MARKER: None, gif.XMP: "XMP", b"": "text"}
            yield kinds.get(block.application, "application blocks")
    yield "trailing bytes" if file.read(1) else None


def _scan_jpeg(file: IO[bytes]) -> Iterator[str | None]:
    from kmq.formats.jpeg import iter_segments

    for marker, segment in iter_segments(file.read(_HEAD_BYTES)):
        if marker == _JPEG_SCAN:
            return
        if marker == _JPEG_APP1:
            yield "EXIF" if bytes(segment[4:8]) == b"Exif" else "XMP"
        yield _JPEG_KINDS.get(marker)


def _scan_webp(file: IO[bytes]) -> Iterator[str | None]:
    from kmq.formats.webp import iter_chunks

    return (_WEBP_KINDS.get(name) for name, _ in iter_chunks(file))


def _scan_tiff(file: IO[bytes]) -> Iterator[str | None]:
    from tifffile import TiffFile

    for tag in TiffFile(file, name="image.tif").pages.first.tags:
        yield "text" if tag.code in _TIFF_TEXT_TAGS else _TIFF_KINDS.get(tag.code)


def _scan_avif(file: IO[bytes]) -> Iterator[str | None]:
    """Yield the kinds by the item types in the `infe` boxes."""
    for item_type in re.findall(rb"infe.{8,10}?(Exif|mime)", file.read(_HEAD_BYTES), re.DOTALL):
        yield "EXIF" if item_type == b"Exif" else "XMP"


_SCANNERS = {
    "png": _scan_png,
    "gif": _scan_gif,
    "jpeg": _scan_jpeg,
    "webp": _scan_webp,
    "tiff": _scan_tiff,
    "avif": _scan_avif,
}


def read_header(file: IO[bytes]) -> tuple[int, int, set[str]]:
    """Return the oriented width and height and the metadata kinds of a JPEG, WebP, AVIF or GIF.

    EXIF with only the orientation and resolution does not count. Raise `ReadError` if damaged.
    """
    format = detect_format(file)
    reader = import_reader(format)
    exif, orientation = b"", 1
    with translate_decoder_errors(format):
        if not (size := reader.read_size(file)):
            raise make_truncation_error(format.upper())
        if format == "avif":
            orientation = reader.read_orientation(file)
        elif format != "gif":
            exif, xmp = reader.read_exif_and_xmp(file)
            orientation = read_exif(exif, xmp).orientation
        kinds = list_metadata_kinds(file)
    if has_gps_position(exif):
        kinds.add("GPS position")
    elif has_only_display_tags(exif):
        kinds.discard("EXIF")
    width, height = size[::-1] if orientation > 4 else size
    return width, height, kinds
