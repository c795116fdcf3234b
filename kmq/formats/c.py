"""Writes a C or C++ header with the dimensions, the palette and the raw format's indices."""

import re
import zlib

from kmq.formats import raw
from kmq.formats.bits import round_up_bit_depth
from kmq.formats.writer import WriteOptions
from kmq.image import PaletteImage

_BYTES_PER_LINE = 16


def _write(image: PaletteImage, options: WriteOptions) -> bytes:
    """Return a C header with the size, the palette and the packed indices of `image`."""
    name = _make_identifier(options.name)
    macro, data = name.upper(), raw.FORMAT.write(image, options)
    palette = image.palette[:, : image.channel_count]
    constants = {
        "WIDTH": image.width,
        "HEIGHT": image.height,
        "COLORS": image.color_count,
        "BITS": round_up_bit_depth(image.bits_per_index),
        "STRIDE": len(data) // image.height,
    }
    line_starts = range(0, len(data), _BYTES_PER_LINE)
    lines = [
        *(f"#define {macro}_{key} {value}" for key, value in constants.items()),
        "",
        f"/* {'Red, green, blue and alpha' if image.has_alpha else 'Red, green and blue'}. */",
        f"static const unsigned char {name}_palette[{len(palette)}][{image.channel_count}] = {{",
        *(f"    {{{_format_hex(color.tobytes())}}}," for color in palette),
        "};",
        "",
        "/* Rows of STRIDE bytes, from the top. A byte's first pixel is in its high bits. */",
        f"static const unsigned char {name}_data[{len(data)}] = {{",
        *(f"    {_format_hex(data[start : start + _BYTES_PER_LINE])}," for start in line_starts),
        "};",
    ]
    body = "\n".join(lines).encode()
    # With the checksum, two images of one name fail to compile, instead of one being skipped.
    guard = f"{macro}_{zlib.crc32(body):08X}_H".encode()
    return b"#ifndef %s\n#define %s\n\n%s\n\n#endif\n" % (guard, guard, body)


def _format_hex(data: bytes) -> str:
    return "0x" + data.hex(" ").replace(" ", ", 0x")


def _make_identifier(name: str) -> str:
    """Return `name` as a C identifier. The prefix avoids leading digits and, say, INT_WIDTH."""
    escaped = "".join(char if char.isascii() else f"_u{ord(char):04x}_" for char in name)
    return "_".join(["kmq", *(re.findall("[a-z0-9]+", escaped.lower()) or ["image"])])


FORMAT = raw.FORMAT._replace(
    name="c", suffixes=(".h",), write=_write, stores_palette=True, stores_name=True
)
