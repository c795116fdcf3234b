"""Reads and writes text palette files: GIMP's .gpl, JASC's .pal and Lospec's .hex."""

import re
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import NamedTuple

from kmq.arrays import UInt8Array
from kmq.color import from_hex, to_hex
from kmq.errors import OptionError, ReadError

_MAX_FILE_BYTES = 1 << 20  # 4 KiB for each of 256 colours
_MAX_QUOTED_CHARACTERS = 40  # of an invalid line
# In "#ff0000" and the mistyped "#ff00o0", the "#" starts a colour, not a comment.
_COMMENT = re.compile(
    r";|//|#(?![0-9a-f]{3,8}\b(?!\s+\w)|[0-9a-f]{4}\w{2}\b|[0-9a-f]{8}\b|\w*\d)", re.IGNORECASE
)


class _Line(NamedTuple):
    number: int
    text: str

    def make_error(self, expected: str) -> ReadError:
        actual = repr(self.text[:_MAX_QUOTED_CHARACTERS]) if self.text else "the end of the file"
        return ReadError(f"line {self.number} should be {expected}, not {actual}")


def read_palette(path: Path) -> list[list[int]]:
    """Return the RGBA rows of `path`, whose suffix must be in `SUFFIXES`."""
    with open(path, "rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise ReadError("the file is over 1 MiB, the size limit for a palette")
    # Colour names may be in any encoding, and are ignored.
    texts = [line.decode("utf-8-sig", "replace").strip() for line in data.splitlines()]
    lines = [_Line(number, text) for number, text in enumerate(texts, 1) if text]
    return _FORMATS[path.suffix.lower()].read(lines)


def serialize_palette(colors: UInt8Array, path: PurePath) -> bytes:
    """Serialize RGBA `colors` in the format that the suffix of `path` selects."""
    check_suffix(path)
    return _FORMATS[path.suffix.lower()].write(colors, path.stem).encode(errors="replace")


def check_suffix(path: PurePath) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise OptionError(f"a palette file must end in one of {', '.join(SUFFIXES)}: {path}")


def _drop_comments(lines: list[_Line], min_count: int) -> list[_Line]:
    """Return the lines that are not comments, padded with empty ones to `min_count`."""
    kept = [line for line in lines if not line.text.startswith(("#", ";", "//"))]
    return kept + [_Line(lines[-1].number + 1 if lines else 1, "")] * (min_count - len(kept))


def _parse_color(line: _Line, fields: list[str], field_counts: tuple[int, ...]) -> list[int]:
    valid = all(re.fullmatch("[0-9]{1,3}", field) and int(field) < 256 for field in fields)
    if not valid or len(fields) not in field_counts:
        raise line.make_error(f"{field_counts[0]} numbers from 0 to 255")
    return [*map(int, fields), 255][:4]


def _read_gpl(lines: list[_Line]) -> list[list[int]]:
    first, *rest = _drop_comments(lines, 1)
    if first.text.lower() != "gimp palette":
        raise first.make_error("'GIMP Palette'")
    colors, channels = [], 3
    for line in rest:
        key, colon, value = line.text.lower().partition(":")
        if not colon or key not in ("name", "columns", "channels"):
            colors.append(_parse_color(line, line.text.split()[:channels], (channels,)))
        elif (key, value.strip()) == ("channels", "rgba"):  # Aseprite's extension
            channels = 4
    return colors


def _read_pal(lines: list[_Line]) -> list[list[int]]:
    first, version, count, *rest = _drop_comments(lines, 3)
    if first.text.upper() != "JASC-PAL":
        raise first.make_error("'JASC-PAL'")
    if version.text != "0100":
        raise version.make_error("the version, 0100")
    colors = [_parse_color(line, re.split("[#;/]", line.text)[0].split(), (3, 4)) for line in rest]
    if count.text.lstrip("0") != str(len(colors)).lstrip("0") or not count.text:
        raise count.make_error(f"the number of colours that follow, {len(colors)}")
    return colors


def _read_hex(lines: list[_Line]) -> list[list[int]]:
    colors = []
    for line in lines:
        if not _COMMENT.match(line.text):
            color = from_hex(re.split(r"\s+#\s|;|//", line.text)[0])
            if color is None:
                raise line.make_error("one colour, as rrggbb or rrggbbaa")
            colors.append(color)
    return colors


def _to_rows(colors: UInt8Array) -> list[list[int]]:
    """Return RGB rows, or RGBA only if needed, since few programs read alpha."""
    rows: list[list[int]] = colors[:, : 3 if colors[:, 3].min() == 255 else 4].tolist()
    return rows


def _write_gpl(colors: UInt8Array, name: str) -> str:
    rows = _to_rows(colors)
    lines = ["GIMP Palette", f"Name: {' '.join(name.split())}"]
    lines += ["Channels: RGBA"] * (len(rows[0]) == 4)
    for row, color in zip(rows, colors, strict=True):
        lines.append(" ".join(f"{sample:3}" for sample in row) + f"\t{to_hex(color)[1:]}")
    return "\n".join([*lines, ""])


def _write_pal(colors: UInt8Array, _name: str) -> str:
    rows = (" ".join(map(str, row)) for row in _to_rows(colors))
    # Game tools that read this format require CRLF line endings.
    return "\r\n".join(["JASC-PAL", "0100", str(len(colors)), *rows, ""])


def _write_hex(colors: UInt8Array, _name: str) -> str:
    return "".join(f"{to_hex(color)[1:]}\n" for color in colors)


class _PaletteFormat(NamedTuple):
    read: Callable[[list[_Line]], list[list[int]]]
    write: Callable[[UInt8Array, str], str]


_FORMATS = {
    ".gpl": _PaletteFormat(_read_gpl, _write_gpl),
    ".pal": _PaletteFormat(_read_pal, _write_pal),
    ".hex": _PaletteFormat(_read_hex, _write_hex),
}
SUFFIXES = tuple(_FORMATS)
