"""Compression options, their parsers and valid ranges. Cheap to import, which keeps --help fast."""

import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral, Real
from typing import Literal, NamedTuple, TypeAlias, cast

from kmq.errors import OptionError, check_choice
from kmq.formats import FORMATS, get_format
from kmq.limits import MAX_COLORS

METHODS = ("perceptual", "classic")
EFFORTS = ("fast", "normal", "max")
CONTENT_TYPES = ("auto", "picture", "data")
FIT_MODES = ("inside", "cover", "pad")
AUTO = "auto"
ORDERED = "ordered"
DEFAULT_COLOR_COUNT = 16

_MIN_FPS, _MAX_FPS = 0.001, 1000
_UNIT_BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}

QualityLike: TypeAlias = float | str | Sequence[float]
ResizeLike: TypeAlias = str | Sequence[int | None]
Dither: TypeAlias = float | Literal["ordered"]


class QualityRange(NamedTuple):
    min_quality: float  # no output is written below this score
    target_quality: float  # the score that the search targets


class Resize(NamedTuple):
    """A bounding box in pixels, where None leaves a side unconstrained, or a `scale` factor."""

    width: int | None = None
    height: int | None = None
    scale: float | None = None

    def contains(self, width: int, height: int) -> bool:
        """Return True if an image of `width` × `height` pixels fits the box."""
        return width <= (self.width or width) and height <= (self.height or height)


@dataclass(frozen=True)
class Options:
    """The validated arguments of `kmq.compress`. `palette` is RGBA bytes; `max_size` is bytes."""

    colors: int | None = None
    quality: QualityRange | None = None
    max_size: int | None = None
    palette: bytes | None = None
    dither: Dither | None = None
    method: str = "perceptual"
    effort: str = "normal"
    format: str = "kmq"
    packed: bool = False
    srgb: bool = False  # `palette` is in sRGB, so the image must be converted to sRGB
    shared: bool = False  # `palette` was generated from a set of images that includes this one
    resize: Resize | Literal["auto"] | None = None
    fit: str = "inside"
    fps: Fraction | None = None

    def __post_init__(self) -> None:
        _check_range("colors", self.colors, Integral, 1, MAX_COLORS)
        if self.dither != ORDERED:
            _check_range("dither", self.dither, Real, 0, 1, f", or {ORDERED}")
        check_choice("method", self.method, METHODS)
        check_choice("effort", self.effort, EFFORTS)
        check_choice("format", self.format, FORMATS)
        if self.colors and self.colors < (entry_count := len(self.palette or b"") // 4):
            raise OptionError(
                f"colors must be at least the {entry_count} entries of palette, not {self.colors}"
            )
        if self.method == "classic" and self.dither:
            raise OptionError("the classic method does not dither")
        if self.packed and not get_format(self.format).supports_packing:
            raise OptionError(f"packed indices require the kmq format, not {self.format}")
        self._check_fit()

    def _check_fit(self) -> None:
        check_choice("fit", self.fit, FIT_MODES)
        is_box = isinstance(self.resize, Resize) and self.resize.width and self.resize.height
        if self.fit != "inside" and not is_box:
            raise OptionError(f"--fit {self.fit} needs --resize with both sides, as in 800x480")
        if self.resize == AUTO and not self.max_size:
            raise OptionError("--resize auto needs --max-size")

    @property
    def fixed_palette(self) -> bytes | None:
        """`palette`, or None if `colors` allows more entries to be generated."""
        can_extend = self.palette and self.colors and self.colors > len(self.palette) // 4
        return None if can_extend else self.palette


def _is_in_range(value: object, value_type: type, minimum: int, maximum: int) -> bool:
    return isinstance(value, value_type) and minimum <= cast(float, value) <= maximum


def _check_range(
    name: str, value: object, value_type: type, minimum: int, maximum: int, suffix: str = ""
) -> None:
    if value is not None and not _is_in_range(value, value_type, minimum, maximum):
        noun = "an integer" if value_type is Integral else "a number"
        raise OptionError(
            f"{name} must be {noun} from {minimum} to {maximum}{suffix}, not {reprlib.repr(value)}"
        )


def parse_quality(quality: QualityLike) -> QualityRange:
    """Parse a number, a (min, target) pair, or a string such as "80" or "70-85"."""
    bounds: Sequence[object] = [quality]
    if isinstance(quality, str):
        match = re.fullmatch(r"\s*(\d*\.?\d+)\.?\s*(?:-\s*(\d*\.?\d+)\s*)?", quality)
        bounds = [float(bound) for bound in match.groups() if bound] if match else ()
    elif isinstance(quality, Sequence) and len(quality) == 2:
        bounds = quality
    numbers = [float(cast(float, bound)) for bound in bounds if _is_in_range(bound, Real, 0, 100)]
    if not (bounds and len(numbers) == len(bounds) and numbers[0] <= numbers[-1]):
        raise OptionError(
            "quality must be a number from 0 to 100, or MIN-MAX as in 70-85, "
            f"not {reprlib.repr(quality)}"
        )
    return QualityRange(numbers[0], numbers[-1])


def parse_size(size: int | str) -> int:
    """Parse a byte count from a number, or a string such as "50KB", "1.5 MB" or "64KiB"."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+) ?([kmg]i?|)b?", str(size).strip().lower())
    byte_count = int(round(float(match[1]) * _UNIT_BYTES[match[2]], 3)) if match else 0
    if byte_count < 1:
        raise OptionError(f"a size must be 1 byte or more, as in 5000, 50KB or 2MiB, not {size!r}")
    return byte_count


def parse_resize(size: ResizeLike) -> Resize | Literal["auto"]:
    """Parse "800x", "x480", "800x480", "50%", "auto", or a pair with None for a free side."""
    text = size
    if isinstance(size, tuple | list) and len(size) == 2:
        text = "x".join("" if side is None else str(side) for side in size)
    text = str(text).replace(" ", "").replace("×", "x").lower()
    if text == AUTO:
        return "auto"
    if (match := re.fullmatch(r"(\d*\.?\d+)%", text)) and 0 < float(match[1]) <= 100:
        return Resize(scale=float(match[1]) / 100)
    if match := re.fullmatch(r"(?!x$)([1-9]\d{0,5})?x([1-9]\d{0,5})?", text):
        width, height = (int(side) if side else None for side in match.groups())
        return Resize(width, height)
    raise OptionError(f"resize must be 800x, x480, 800x480, N% up to 100% or auto, not {size!r}")


def parse_fps(fps: float | str | Fraction) -> Fraction:
    """Parse a frame rate from a number, or a string such as "12", "29.97" or "30000/1001"."""
    text = str(fps).strip()
    is_valid_syntax = re.fullmatch(r"\d{0,9}\.?\d{1,20}|\d{1,9}/[1-9]\d{0,8}", text)
    if not (is_valid_syntax and _MIN_FPS <= Fraction(text) <= _MAX_FPS):
        raise OptionError(f"fps must be a number from {_MIN_FPS} to {_MAX_FPS}, not {fps!r}")
    return Fraction(text).limit_denominator(1001)
