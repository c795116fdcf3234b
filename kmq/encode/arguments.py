"""Parsing and validation of the keyword arguments of `kmq.compress`."""

from __future__ import annotations

from typing import Any

from kmq.errors import OptionError
from kmq.formats import get_format
from kmq.options import (
    Options,
    QualityLike,
    ResizeLike,
    parse_fps,
    parse_quality,
    parse_resize,
    parse_size,
)
from kmq.palette.fixed import PaletteSource, load_palette


def make_options(
    quality: QualityLike | None = None,
    max_size: int | str | None = None,
    palette: PaletteSource | None = None,
    resize: ResizeLike | None = None,
    fps: float | str | None = None,
    **kwargs: Any,
) -> Options:
    """Parse the named arguments, and pass `kwargs` to `Options`. Raise `OptionError` if invalid."""
    options = Options(
        quality=None if quality is None else parse_quality(quality),
        max_size=None if max_size is None else parse_size(max_size),
        palette=None if palette is None else load_palette(palette),
        srgb=palette is not None,
        resize=None if resize is None else parse_resize(resize),
        fps=None if fps is None else parse_fps(fps),
        **kwargs,
    )
    if not (options.fixed_palette or get_format(options.format).stores_palette):
        raise OptionError(
            f"the {options.format} format holds no palette, so it needs --palette with all the "
            "colours; --format c holds a learned one"
        )
    return options
