"""Reads settings files, and resolves their options for each image. docs/ci.md has the format."""

import os
import re
import reprlib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from kmq.batch.patterns import Patterns
from kmq.encode.arguments import make_options
from kmq.errors import KmqError, OptionError, check_choice, describe_error
from kmq.options import CONTENT_TYPES

KMQ_TOML, PYPROJECT = "kmq.toml", "pyproject.toml"
_MAX_FILE_BYTES = 4 << 20
MAX_PATTERN_COUNT = 10_000
MAX_KEY_PARTS = 16  # tomllib needs quadratic time and memory for a dotted key
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = rf"(?m)(?:^|[\[{{,])(?:{_KEY_PART}\.){{{MAX_KEY_PARTS}}}"

_NUMBER_TYPES = int, float
_OPTION_TYPES: dict[str, tuple[type, ...]] = {
    "quality": (str, list, *_NUMBER_TYPES),
    "max-size": (str, int),
    "colors": (int,),
    "palette": (str, list),
    "dither": (str, *_NUMBER_TYPES),
    "method": (str,),
    "effort": (str,),
    "resize": (str,),
}
_FLAGS = "strip", "indexed", "keep-times", "lossless"
_RULE_KEY_TYPES = {**_OPTION_TYPES, "content": (str,), **dict.fromkeys(_FLAGS, (bool,))}
_TYPE_NAMES = {str: "text in quotes", list: "a list", bool: "true or false"}


class PathRule(NamedTuple):
    paths: Patterns
    values: dict[str, Any]


class SettingsFile(NamedTuple):
    path: Path
    exclude: Patterns
    values: dict[str, Any]  # by argument name; None unsets an earlier value
    rules: list[PathRule]

    def match_rules(self, image: Path) -> tuple[int, ...]:
        """Return the indices of the rules whose patterns match the absolute path `image`."""
        return tuple(number for number, rule in enumerate(self.rules) if rule.paths.match(image))

    def merge_values(self, rules: tuple[int, ...]) -> dict[str, Any]:
        """Return the top-level values, overridden by the rules with the indices `rules`."""
        values = dict(self.values)
        for number in rules:
            values |= self.rules[number].values
        return {name: value for name, value in values.items() if value is not None}


class SettingsResolver:
    """Finds the settings files above a path, unless `explicit_path` or `isolated` is given."""

    def __init__(self, explicit_path: str | None = None, isolated: bool = False) -> None:
        if explicit_path is not None and isolated:
            raise OptionError("give --config or --isolated, not both")
        self._is_fixed = isolated or explicit_path is not None
        self._explicit_file = None if explicit_path is None else _read_explicit_file(explicit_path)
        self._files: dict[Path, tuple[SettingsFile, ...]] = {}
        self._excluded: dict[Path, bool] = {}

    def find_nearest(self, directory: Path) -> SettingsFile | None:
        """Return the settings file whose options apply to the files in `directory`."""
        return next(reversed(self._find_files(directory)), None)

    def is_excluded(self, path: Path, is_directory: bool) -> bool:
        """Return True if any settings file above `path` excludes it.

        Parent directories are tested first, so a settings file in an excluded one is not read.
        """
        if path == path.parent:
            return False
        if path not in self._excluded:
            self._excluded[path] = self.is_excluded(path.parent, True) or any(
                file.exclude.match(path, is_directory) for file in self._find_files(path.parent)
            )
        return self._excluded[path]

    def _find_files(self, directory: Path) -> tuple[SettingsFile, ...]:
        """Return the settings files in and above `directory`, outermost first."""
        if self._is_fixed:
            return (self._explicit_file,) if self._explicit_file else ()
        if directory not in self._files:
            files = () if directory == directory.parent else self._find_files(directory.parent)
            file = _read_directory_settings(directory)
            self._files[directory] = (*files, file) if file else files
        return self._files[directory]


def _read_directory_settings(directory: Path) -> SettingsFile | None:
    """Read kmq.toml in `directory`, or else a pyproject.toml that has settings for kmq."""
    for path in directory / KMQ_TOML, directory / PYPROJECT:
        if os.path.isfile(path):
            if file := _read_settings(path):
                return file
        elif os.path.lexists(path):
            raise OptionError(
                f"{to_display_path(path)}: it is a broken symlink, or not a regular file"
            )
    return None


def _read_explicit_file(name: str) -> SettingsFile:
    path = Path(os.path.abspath(name))
    if file := _read_settings(Path(os.path.realpath(path.parent), path.name)):
        return file
    raise OptionError(f"{name}: it has no [tool.kmq] table")


def _read_settings(path: Path) -> SettingsFile | None:
    """Parse the file at `path`. Return None for a pyproject.toml without a [tool.kmq] table."""
    try:
        table = _load_table(path)
        return None if table is None else _parse_settings(table, path)
    except UnicodeDecodeError as error:
        raise OptionError(f"{to_display_path(path)}: it is not saved as UTF-8") from error
    except (ValueError, OSError, RecursionError) as error:
        raise OptionError(f"{to_display_path(path)}: {describe_error(error)}") from error


def to_display_path(path: Path) -> Path:
    """Return `path` relative to the current directory, if it is below it."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _load_table(path: Path) -> Any:
    """Return kmq's TOML table from the file at `path`, or None if it has none."""
    import tomllib

    with path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise OptionError(f"it is over the limit of {_MAX_FILE_BYTES >> 20} MiB for settings")
    if path.name == PYPROJECT and b"kmq" not in data.replace(b"\0", b""):
        return None  # errors in other tools' settings are not reported
    text = data.decode("utf-8-sig")
    if match := re.search(_LONG_KEY, text):
        key = reprlib.repr(match[0].lstrip("[{, \t"))
        raise OptionError(f"the key {key} exceeds the limit of {MAX_KEY_PARTS} dotted parts")
    if path.name != PYPROJECT:
        return tomllib.loads(text)
    tools = tomllib.loads(text).get("tool")
    return tools.get("kmq") if isinstance(tools, dict) else None


def _parse_settings(table: Any, path: Path) -> SettingsFile:
    """Validate the TOML `table` of the file at `path`, and compile its patterns."""
    _check_table(table, _RULE_KEY_TYPES | {"exclude": (list,), "rules": (list,)})
    _check_pattern_count(table)
    rules = []
    for number, rule in enumerate(table.get("rules") or [], 1):
        try:
            _check_table(rule, _RULE_KEY_TYPES | {"paths": (list,)})
            if "paths" not in rule:
                raise OptionError("paths is missing")
            rules.append(PathRule(_parse_patterns(rule, "paths", path), _parse_values(rule, path)))
        except OptionError as error:
            raise OptionError(f"rule {number}: {error}") from error
    exclude = _parse_patterns(table, "exclude", path)
    return SettingsFile(path, exclude, _parse_values(table, path), rules)


def _check_pattern_count(table: dict[str, Any]) -> None:
    lists = [table.get("exclude", [])]
    lists += [rule.get("paths") for rule in table.get("rules", []) if isinstance(rule, dict)]
    if sum(len(lines) for lines in lists if isinstance(lines, list)) > MAX_PATTERN_COUNT:
        raise OptionError(f"it exceeds the limit of {MAX_PATTERN_COUNT:,} patterns")


def _check_table(table: Any, key_types: Mapping[str, tuple[type, ...]]) -> None:
    """Raise `OptionError` unless each key of `table` is in `key_types` and has a listed type."""
    if not isinstance(table, dict):
        raise OptionError(f"settings must be a table, not {table!r}")
    for key, value in table.items():
        if key not in key_types:
            raise OptionError(f"unknown key {key!r}; {_format_key_hint(key, key_types)}")
        if type(value) not in key_types[key] and not (value is False and key in _OPTION_TYPES):
            names = dict.fromkeys(_TYPE_NAMES.get(kind, "a number") for kind in key_types[key])
            raise OptionError(f"{key} must be {' or '.join(names)}, not {reprlib.repr(value)}")


def _format_key_hint(key: str, known_keys: Mapping[str, object]) -> str:
    if key == "exclude":
        return "it belongs above the first [[rules]]"
    if key == "tool":
        return f"only {PYPROJECT} has a [tool.kmq] table"
    if matches := get_close_matches(key.lower(), known_keys, 1):
        return f"did you mean {matches[0]!r}?"
    return f"the keys are {', '.join(known_keys)}"


def _parse_patterns(table: dict[str, Any], key: str, path: Path) -> Patterns:
    lines = table.get(key, [])
    if not all(isinstance(line, str) for line in lines):
        raise OptionError(f"{key} must be a list of patterns in quotes")
    try:
        return Patterns(lines, path.parent)
    except OptionError as error:
        raise OptionError(f"{key}: {error}") from error


def _contains_boolean(value: object) -> bool:
    """Return True for a boolean at any depth of `value`, which Python would take for 0 or 1."""
    return any(map(_contains_boolean, value)) if isinstance(value, list) else type(value) is bool


def _parse_values(table: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the options in `table` by argument name, each validated alone to name its key."""
    values = {}
    for key in table.keys() & _RULE_KEY_TYPES.keys():
        name, value = key.replace("-", "_"), table[key]
        if key == "palette" and isinstance(value, str) and "#" not in value:
            value = str(path.parent / value)
            if os.path.exists(value) and not os.path.isfile(value):  # a pipe would block the run
                raise OptionError(f"{key}: {value} is not a regular file")
        try:
            if isinstance(value, list) and _contains_boolean(value):
                raise OptionError(f"must not contain true or false, as {reprlib.repr(value)} does")
            if key == "content":
                check_choice(key, value, CONTENT_TYPES)
            elif key == "resize" and value is not False and not re.search("[xX×]", value):
                raise OptionError(f'must be a largest size such as "1600x", not {value!r}')
            elif key in _OPTION_TYPES and value is not False:
                make_options(**{name: value})
        except (KmqError, OSError, TypeError, ValueError) as error:
            raise OptionError(f"{key}: {describe_error(error).removeprefix(f'{key} ')}") from error
        values[name] = None if value is False else value
    return values
