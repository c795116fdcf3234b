"""The registry of formats. Each is one module, or a package with `read.py` and `write.py`.

A reader defines `read_size` and `decode`, and for animations `is_animated` and `decode_animation`.
A writer defines `FORMAT`, and for animations `ANIMATION_WRITER`. Each is imported on first use.
"""

from __future__ import annotations

from importlib import import_module
from pathlib import PurePath
from types import ModuleType
from typing import TYPE_CHECKING

from kmq.errors import OptionError, check_choice

if TYPE_CHECKING:
    from kmq.formats.writer import OutputFormat

FORMATS = ("kmq", "png", "gif", "webp", "raw", "c")
_PACKAGES = ("kmq", "png", "gif")


def import_reader(name: str) -> ModuleType:
    return import_module(f"kmq.formats.{name}" + ".read" * (name in _PACKAGES))


def import_writer(name: str) -> ModuleType:
    return import_module(f"kmq.formats.{name}" + ".write" * (name in _PACKAGES))


def get_format(name: str) -> OutputFormat:
    check_choice("format", name, FORMATS)
    output_format: OutputFormat = import_writer(name).FORMAT
    return output_format


def resolve_format(
    path: PurePath, format: str | None, choices: tuple[str, ...] = FORMATS
) -> str | None:
    """Return the format among `choices` that `format` and the suffix of `path` agree on, if any."""
    if not path.suffix:
        return format
    for name in choices:
        if path.suffix.lower() in get_format(name).suffixes:
            if format and format != name:
                raise OptionError(f"format {format} contradicts the output suffix {path.suffix}")
            return name
    suffixes = ", ".join(get_format(name).suffixes[0] for name in choices)
    raise OptionError(f"the output's suffix must be one of {suffixes}, not {path.suffix}")
