"""Reads JPEG. libjpeg gets only the segments that affect pixels, so its warnings are errors."""

import re
import struct
from collections.abc import Iterator
from itertools import takewhile
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from simplejpeg import decode_jpeg  # type: ignore[import-untyped]

from kmq.errors import ReadError
from kmq.formats import profiles
from kmq.formats.decoded import DecodedImage, make_dpi_chunks, make_truncation_error
from kmq.formats.exif import compute_dpi, read_exif
from kmq.limits import check_image_size

_START, _END = b"\xff\xd8", b"\xff\xd9"
_SCAN, _APP0, _APP1, _APP2, _APP14 = 0xDA, 0xE0, 0xE1, 0xE2, 0xEE
_TABLE_MARKERS = {0xC4, 0xCC, 0xDB, 0xDD}
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - _TABLE_MARKERS - {0xC8}
_PROGRESSIVE, _FIRST_ARITHMETIC = {0xC2, 0xCA}, 0xC9
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")  # not stuffing, a restart or fill bytes
_JFIF, _EXIF, _PROFILE = (_APP0, b"JFIF\0"), (_APP1, b"Exif\0"), (_APP2, b"ICC_PROFILE\0")
_XMP = (_APP1, b"http://ns.adobe.com/xap/1.0/\0")
_HEAD_BYTES = 1 << 16, 1 << 24  # most headers fit the first


def read_size(file: IO[bytes]) -> tuple[int, int] | None:
    for byte_count in _HEAD_BYTES:
        file.seek(0)
        for marker, segment in iter_segments(file.read(byte_count)):
            if marker in _FRAME_MARKERS:
                return _Frame(marker, segment).size
    return None


def decode(file: IO[bytes]) -> DecodedImage:
    """Decode `file` to grey, RGB or CMYK samples, with its profile, DPI and orientation."""
    frame, stream, app_segments = _parse_stream(file.read())
    samples = _decode_samples(frame, stream)
    exif = read_exif(*_join_exif_and_xmp(app_segments))
    # The first byte of each ICC segment is its sequence number.
    profile = b"".join(body[2:] for body in sorted(_find_payloads(app_segments, _PROFILE)))
    jfif = next(iter(_find_payloads(app_segments, _JFIF)), b"")
    dpi = None
    if len(jfif) >= 7:
        unit, x, y = struct.unpack_from(">2xBHH", jfif)
        dpi = compute_dpi(x, y, unit + 1)  # TIFF numbers the same units from 1
    decoded = DecodedImage.from_samples(samples)._replace(
        sample_range=(0, (1 << frame.depth) - 1),
        profile=profiles.resolve_profile(profile, exif.adobe_rgb),
        chunks=make_dpi_chunks(dpi or exif.dpi),
        orientation=exif.orientation,
    )
    # Photoshop stores CMYK inverted, and other encoders follow it.
    return decoded._replace(model="CMYK", inverted=True) if frame.channel_count == 4 else decoded


def read_exif_and_xmp(file: IO[bytes]) -> tuple[bytes, bytes]:
    file.seek(0)
    headers = takewhile(lambda pair: pair[0] != _SCAN, iter_segments(file.read(_HEAD_BYTES[-1])))
    return _join_exif_and_xmp([(marker, bytes(segment[4:])) for marker, segment in headers])


def _join_exif_and_xmp(app_segments: list[tuple[int, bytes]]) -> tuple[bytes, bytes]:
    exif = b"".join(payload[1:] for payload in _find_payloads(app_segments, _EXIF))
    return exif, b"".join(_find_payloads(app_segments, _XMP))


def _find_payloads(app_segments: list[tuple[int, bytes]], kind: tuple[int, bytes]) -> list[bytes]:
    """Return what follows the identifier in each segment of `kind`, a marker and an identifier."""
    bodies = (body for marker, body in app_segments if marker == kind[0])
    return [body.removeprefix(kind[1]) for body in bodies if body.startswith(kind[1])]


class _Frame:
    """A frame header, and the DCT coefficients that its scans have not yet completed."""

    def __init__(self, marker: int, segment: memoryview) -> None:
        self.depth, height, width, self.channel_count = struct.unpack_from(">BHHB", segment, 4)
        self.size: tuple[int, int] = width, height
        self.progressive, self.arithmetic = marker in _PROGRESSIVE, marker >= _FIRST_ARITHMETIC
        # A bit for each of the 64 coefficients of a block, for each component.
        self.pending_masks = dict.fromkeys(segment[10::3], (1 << 64) - 1)

    def record_scan(self, segment: memoryview) -> None:
        """Mark the coefficients that the scan in `segment` codes to full precision."""
        end = 5 + 2 * segment[4]
        first, last, approximation = segment[end : end + 3] if self.progressive else (0, 63, 0)
        if not approximation & 15:
            for component in segment[5:end:2]:
                pending = self.pending_masks.get(component, 0)
                self.pending_masks[component] = pending & ~((2 << last) - (1 << first))


def iter_segments(data: bytes) -> Iterator[tuple[int, memoryview]]:
    """Yield each marker and its segment, which for a scan includes the entropy-coded data."""
    view, offset = memoryview(data), len(_START)
    while (match := _MARKER.search(data, offset)) and match[0] not in (_START, _END):
        start, marker = match.start(), match[0][1]
        offset = match.end() + max(2, int.from_bytes(data[start + 2 : start + 4]))
        if offset > len(data):
            return
        if marker == _SCAN:
            offset = scan_end.start() if (scan_end := _MARKER.search(data, offset)) else len(data)
        yield marker, view[start:offset]


def _parse_stream(data: bytes) -> tuple[_Frame, bytes, list[tuple[int, bytes]]]:
    """Return the frame, a stream that ends after its last scan, and the application segments.

    This tolerates a missing end marker and trailing data, both of which phones write.
    """
    frame = None
    parts: list[bytes | memoryview] = [_START]
    app_segments = []
    for marker, segment in iter_segments(data):
        if marker >= _APP0:
            app_segments.append((marker, bytes(segment[4:])))
        if marker <= _APP0 or marker == _APP14:  # APP0 and APP14 distinguish RGB from YCbCr
            parts.append(segment)
        if marker in _FRAME_MARKERS:
            frame = _Frame(marker, segment)
            check_image_size(*frame.size)
        elif marker == _SCAN and frame:
            frame.record_scan(segment)
            if not any(frame.pending_masks.values()):
                stream = b"".join([*parts, _END])
                # Huffman coding takes at least 1 bit per block. Arithmetic coding has no such
                # bound, so only the end marker proves that its data is complete.
                block_count = frame.size[0] * frame.size[1] // 64
                if stream[-16:] in data if frame.arithmetic else 8 * len(stream) >= block_count:
                    return frame, stream, app_segments
                break
    raise make_truncation_error("JPEG")


def _decode_samples(frame: _Frame, stream: bytes) -> NDArray[Any]:
    """Decode `stream` strictly, and fall back to the lenient decoder unless it is damaged."""
    color_space = {1: "GRAY", 4: "CMYK"}.get(frame.channel_count, "RGB")
    try:
        return np.asarray(decode_jpeg(stream, color_space))
    except ValueError as error:
        message = str(error)
        if "premature end" in message.lower() or "0xd9 instead of RST" in message:
            raise make_truncation_error("JPEG") from error
        if "Corrupt" in message and "extraneous" not in message:
            raise ReadError(f"the JPEG file is damaged: {message}") from error
    return _decode_leniently(frame, stream)


def _decode_leniently(frame: _Frame, stream: bytes) -> NDArray[Any]:
    """Decode what viewers accept but the strict decoder rejects: padding, rare subsampling.

    The lenient decoder hides truncation, so detect it by whether appended bytes change the pixels.
    """
    from imagecodecs import jpeg8_decode

    samples = jpeg8_decode(stream)
    padded = stream[: -len(_END)] + bytes(range(0x51, 0xF1)) + _END
    if not frame.arithmetic and not np.array_equal(samples, jpeg8_decode(padded)):
        raise make_truncation_error("JPEG")
    return samples
