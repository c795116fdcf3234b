"""Compares paths, and locates the per-user directories of the cache and the backup store."""

import operator
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path


def count_common_parts(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the number of leading path components that `first` and `second` share."""
    return sum(takewhile(bool, map(operator.eq, first, second)))


def get_cache_directory() -> Path | None:
    from platformdirs import user_cache_path

    return _get_directory("KMQ_CACHE_DIR", lambda: user_cache_path("kmq", False))


def get_backup_directory() -> Path | None:
    from platformdirs import user_data_path

    return _get_directory("KMQ_BACKUP_DIR", lambda: user_data_path("kmq", False) / "backups")


def _get_directory(variable: str, get_default: Callable[[], Path]) -> Path | None:
    """Return the absolute path in the environment `variable`, or else the platform's default.

    Return None if the default needs a home directory and the user has none. Depending on its
    version, platformdirs then raises or returns a path that starts with a literal `~`.
    """
    if override := os.environ.get(variable):
        return Path(os.path.abspath(override))
    with suppress(RuntimeError):
        if (default := get_default()).is_absolute():
            return default
    return None
