"""Reads and rescales the display properties in EXIF and XMP. Damaged data is ignored.

Edits preserve the length of the data, so maker notes and other offsets stay valid.
"""

from __future__ import annotations

import re
import struct
from contextlib import suppress
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from PIL import Image

ORIENTATION_TAG = 274
_X_RESOLUTION, _Y_RESOLUTION, _RESOLUTION_UNIT = 282, 283, 296
_EXIF_IFD, _INTEROP_IFD, _COLOR_SPACE, _INTEROP_INDEX = 0x8769, 0xA005, 0xA001, 1
_GPS_IFD, _GPS_LATITUDE, _CHROMA_POSITION = 0x8825, 2, 531
_DISPLAY_TAGS = {ORIENTATION_TAG, _X_RESOLUTION, _Y_RESOLUTION, _RESOLUTION_UNIT, _CHROMA_POSITION}
_MAX_DISPLAY_BYTES = 128  # those tags take 96 bytes; a longer block may hold a thumbnail
_PARSE_ERRORS = SyntaxError, OSError, ValueError, TypeError, LookupError, struct.error
_XMP_ORIENTATION = rb"""tiff:Orientation\s*(?:=\s*["']|>)\s*([1-8])\s*["'<]"""
_UNITS_PER_INCH = {2: 1.0, 3: 2.54}
GEOMETRY_PROPERTY = (
    rb"(?:tiff|exif):(?:Image(?:Width|Length|Height)|ExifImage(?:Width|Length)|Pixel[XY]Dimension"
    rb"|(?:FocalPlane)?[XY]Resolution)"
)
"""Matches the names of EXIF's dimension and resolution tags in XMP and ImageMagick text."""
_XMP_GEOMETRY = re.compile(
    rb"""(?<=\s)%s\s*=\s*(?:"[^"<]*"|'[^'<]*')|<(%s)(?:\s[^<>]*)?>[^<]*</\1>"""
    % (GEOMETRY_PROPERTY, GEOMETRY_PROPERTY)
)
_SHORT, _LONG, _RATIONAL = 3, 4, 5
_DIMENSION_AXES = {256: 0, 257: 1, 0xA002: 0, 0xA003: 1}  # 0 for a width tag, 1 for a height tag
_RESOLUTION_TAGS = 282, 283, 0xA20E, 0xA20F  # of the image and of the focal plane
_COORDINATE_TAGS = 0x9214, 0xA214  # SubjectArea and SubjectLocation
_ENTRY_BYTES = 12
_MAX_LONG = 2**32 - 1


class Exif(NamedTuple):
    orientation: int = 1  # 1 to 8
    dpi: tuple[float, float] | None = None
    adobe_rgb: bool = False


def read_exif(exif: bytes, xmp: bytes = b"") -> Exif:
    """Parse `exif`. The orientation falls back to `xmp` if EXIF has none."""
    orientation, dpi, adobe_rgb = None, None, False
    if exif:
        with suppress(*_PARSE_ERRORS):
            tags = _load_tags(exif)
            orientation = tags.get(ORIENTATION_TAG)
            resolution = tags.get(_X_RESOLUTION), tags.get(_Y_RESOLUTION)
            dpi = compute_dpi(*resolution, tags.get(_RESOLUTION_UNIT, 2))
            if (camera := tags.get_ifd(_EXIF_IFD)).get(_COLOR_SPACE) != 1:
                index = _INTEROP_IFD in camera and tags.get_ifd(_INTEROP_IFD).get(_INTEROP_INDEX)
                adobe_rgb = is_adobe_rgb(camera.get(_COLOR_SPACE), index)
    return Exif(resolve_orientation(orientation, xmp), dpi, adobe_rgb)


def has_gps_position(exif: bytes) -> bool:
    with suppress(*_PARSE_ERRORS):
        return _GPS_LATITUDE in _load_tags(exif).get_ifd(_GPS_IFD)
    return False


def has_only_display_tags(exif: bytes) -> bool:
    """Return True if `exif` holds an orientation or a resolution, and nothing else."""
    with suppress(*_PARSE_ERRORS):
        tags = set(_load_tags(exif))
        return bool(tags) and tags <= _DISPLAY_TAGS and len(exif) <= _MAX_DISPLAY_BYTES
    return False


def _load_tags(exif: bytes) -> Image.Exif:
    from PIL import Image

    tags = Image.Exif()
    tags.load(exif)
    return tags


def decode_raw_profile(text: bytes) -> bytes:
    """Decode ImageMagick's raw profile `text`: a name, a length, then hexadecimal digits."""
    try:
        return bytes.fromhex(text.split(None, 2)[2].decode())
    except (ValueError, IndexError):
        return b""


def resolve_orientation(tag: object, xmp: bytes) -> int:
    """Return the EXIF orientation `tag` if valid, else the one in `xmp`, else 1."""
    if isinstance(tag, int) and 1 <= tag <= 8:
        return int(tag)
    match = re.search(_XMP_ORIENTATION, xmp) if xmp else None
    return int(match[1]) if match else 1


def compute_dpi(x: Any, y: Any, unit: Any) -> tuple[float, float] | None:
    """Return the (x, y) DPI from TIFF resolution tags. `unit` is 2 (inch) or 3 (centimetre)."""
    try:
        return float(x) * _UNITS_PER_INCH[unit], float(y or x) * _UNITS_PER_INCH[unit]
    except (TypeError, ValueError, LookupError, ArithmeticError):
        return None


def is_adobe_rgb(color_space: object, interop_index: object) -> bool:
    """Return True for interoperability index R03 or colour space 2: cameras embed no profile."""
    return color_space == 2 or (color_space != 1 and interop_index == "R03")


def remove_xmp_geometry(xmp: bytes) -> bytes:
    """Overwrite the dimension and resolution properties with spaces."""
    return _XMP_GEOMETRY.sub(lambda match: b" " * len(match[0]), xmp)


def rescale_exif(exif: bytes, size: tuple[int, int], scale: Fraction) -> bytes:
    """Return `exif` for an image scaled by `scale` (at most 1) to `size` (width, height)."""
    source = exif.removeprefix(b"Exif\0\0")
    result, order = bytearray(source), "<" if source.startswith(b"II") else ">"
    with suppress(struct.error):
        directories = [*struct.unpack_from(order + "I", source, 4)]
        for directory in directories:
            (entry_count,) = struct.unpack_from(order + "H", source, directory)
            for index in range(entry_count):
                offset = directory + 2 + _ENTRY_BYTES * index
                tag, field_type, count, value = struct.unpack_from(order + "HHII", source, offset)
                if tag == _EXIF_IFD and len(directories) == 1:
                    directories.append(value)
                elif tag in _DIMENSION_AXES:
                    dimension = size[_DIMENSION_AXES[tag]]
                    struct.pack_into(order + "HHII", result, offset, tag, _LONG, 1, dimension)
                elif tag in _RESOLUTION_TAGS and field_type == _RATIONAL:
                    rational = struct.unpack_from(order + "II", source, value)
                    struct.pack_into(order + "II", result, value, *_scale_rational(rational, scale))
                elif tag in _COORDINATE_TAGS and field_type == _SHORT and count <= 4:
                    layout, start = f"{order}{count}H", value if count > 2 else offset + 8
                    coordinates = struct.unpack_from(layout, source, start)
                    scaled = (round(coordinate * scale) for coordinate in coordinates)
                    struct.pack_into(layout, result, start, *scaled)
    return exif[: len(exif) - len(source)] + result


def _scale_rational(rational: tuple[int, ...], scale: Fraction) -> tuple[int, int]:
    value = Fraction(rational[0], rational[1] or 1) * scale
    return value.limit_denominator(_MAX_LONG // (int(value) + 1) or 1).as_integer_ratio()
