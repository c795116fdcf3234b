"""Image compression with k-means palettes."""

from importlib import import_module
from typing import TYPE_CHECKING

from kmq.errors import KmqError, MultiFrameError, OptionError, ReadError, UnmetError, WriteError

if TYPE_CHECKING:
    from kmq import kmeans, pca
    from kmq.api import (
        compress,
        compress_files,
        decompress,
        decompress_files,
        restore_files,
        save_palette,
    )
    from kmq.batch.report import Report
    from kmq.encode.result import Result

__version__ = "2.1.0"
__all__ = [
    "KmqError",
    "MultiFrameError",
    "OptionError",
    "ReadError",
    "Report",
    "Result",
    "UnmetError",
    "WriteError",
    "compress",
    "compress_files",
    "decompress",
    "decompress_files",
    "kmeans",
    "pca",
    "restore_files",
    "save_palette",
]

_MODULE_NAMES = {"Report": "kmq.batch.report", "Result": "kmq.encode.result"}


def __getattr__(name: str) -> object:
    """Import public names lazily, so that the command can start without numpy."""
    if name not in __all__:
        raise AttributeError(f"module 'kmq' has no attribute {name!r}")
    if name in ("kmeans", "pca"):
        return import_module(f"kmq.{name}")
    return getattr(import_module(_MODULE_NAMES.get(name, "kmq.api")), name)


def __dir__() -> list[str]:
    return __all__
