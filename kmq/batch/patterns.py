"""Path patterns with the syntax and semantics of gitignore(5).

Each pattern is translated to a regular expression over bytes, since git compares bytes. Atomic
groups commit every wildcard but the last to its leftmost match, which rules out exponential
backtracking.
"""

import os
import re
import reprlib
import string
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from kmq.errors import OptionError
from kmq.files.paths import count_common_parts

MAX_PATTERN_LENGTH = 4096
MAX_WILDCARD_COUNT = 10

_POSIX_CLASSES = {
    "alnum": string.ascii_letters + string.digits,
    "alpha": string.ascii_letters,
    "blank": " \t",
    "cntrl": "".join(map(chr, [*range(32), 127])),
    "digit": string.digits,
    "graph": "".join(map(chr, range(33, 127))),
    "lower": string.ascii_lowercase,
    "print": "".join(map(chr, range(32, 127))),
    "punct": string.punctuation,
    "space": " \t\n\r",
    "upper": string.ascii_uppercase,
    "xdigit": string.hexdigits,
}
_BRACKET_ITEM = re.compile(rb"\[:([^\]]{0,16}):\]|(\\.|[^\\])(?:-(\\.|[^\\\]]))?")
_BRACKET = rb"\[[!^]?+(?>%s)(?:(?!\])(?>%s))*+\]" % ((_BRACKET_ITEM.pattern,) * 2)
_TOKEN = re.compile(rb"\*+|\\.|%s|." % _BRACKET)
_ESCAPABLE = " !#*?[]\\{}"
_BRACE_EXPANSION = re.compile(r"(?<![\\\[])\{[^{},]*+,[^{}]*+\}")


class _Pattern(NamedTuple):
    regex: re.Pattern[bytes]
    is_negated: bool
    is_directory_only: bool


class Patterns:
    """An ordered list of patterns, in which the last match wins."""

    def __init__(self, lines: Sequence[str], base_directory: Path) -> None:
        """Compile `lines`, or raise `OptionError` for unsupported syntax.

        A pattern with a leading or inner slash is anchored at `base_directory`.
        """
        self._base_parts = base_directory.parts
        self._patterns = [pattern for line in lines if (pattern := _compile_pattern(line))]
        self._directory_matches: dict[bytes, bool] = {}

    def match(self, path: Path, is_directory: bool = False) -> bool:
        """Return True if the absolute `path` or one of its parent directories matches.

        As in git, a negated pattern has no effect below a matched directory. Outside the base
        directory, `path` is matched as `../rest`, so that unanchored patterns still apply.
        """
        if not self._patterns:
            return False
        common_count = count_common_parts(self._base_parts, path.parts)
        prefix = b"" if common_count == len(self._base_parts) else b"../"
        for index, name in enumerate(names := path.parts[common_count:], 1):
            prefix += _encode_name(name)
            if index == len(names) and not is_directory:
                return self._match_entry(prefix, False)
            if prefix not in self._directory_matches:
                self._directory_matches[prefix] = self._match_entry(prefix, True)
            if self._directory_matches[prefix]:
                return True
            prefix += b"/"
        return False

    def _match_entry(self, relative_path: bytes, is_directory: bool) -> bool:
        terminated_path = relative_path + b"/"
        for regex, is_negated, is_directory_only in reversed(self._patterns):
            if (is_directory or not is_directory_only) and regex.fullmatch(terminated_path):
                return not is_negated
        return False


def make_literal_pattern(path: PurePath) -> str:
    """Return an anchored pattern for the relative `path`. Unprintable bytes become `?`."""
    escaped = re.sub(r"[\\*?\[\]{}]| $", r"\\\g<0>", path.as_posix())
    return "/" + "".join(
        char if char.isprintable() else "?" * len(os.fsencode(char)) for char in escaped
    )


def check_glob(glob: str) -> None:
    """Raise `OptionError` if `glob`, an fnmatch pattern, has syntax that fnmatch would misread."""
    _check_common_syntax(glob := glob.replace(os.sep, "/"))
    # A leading / makes `glob` a gitignore pattern too, where escapes and named classes are valid.
    if not glob.startswith("/") and ("[:" in glob or "\\" in glob):
        raise _make_syntax_error(glob, "has a backslash or a named class; use / or a range")


def _make_syntax_error(line: str, cause: str) -> OptionError:
    return OptionError(f"the pattern {reprlib.repr(line)} {cause}")


def _check_common_syntax(line: str) -> None:
    """Reject syntax from shells and Windows, which would silently match nothing."""
    if len(line) > MAX_PATTERN_LENGTH:
        raise _make_syntax_error(line, f"exceeds the limit of {MAX_PATTERN_LENGTH:,} characters")
    if "\n" in line or "\r" in line:
        raise _make_syntax_error(line, "has a line break; give each pattern as its own string")
    if _BRACE_EXPANSION.search(line):
        raise _make_syntax_error(line, "has {a,b}, which is not expanded; list each alternative")
    if any(not char or char not in _ESCAPABLE for char in re.findall(r"\\(.?)", line)):
        raise _make_syntax_error(line, "has a backslash; separate directories with /")


def _encode_name(name: str) -> bytes:
    """Encode `name` as git does, which precomposes Unicode on macOS."""
    return os.fsencode(unicodedata.normalize("NFC", name) if sys.platform == "darwin" else name)


def _compile_pattern(line: str) -> _Pattern | None:
    """Compile one line. Return None for a comment or a blank line."""
    if line.startswith("#"):
        return None
    _check_common_syntax(line)
    tokens = [match[0] for match in _TOKEN.finditer(_encode_name(line.removeprefix("!")))]
    if sum(token.startswith(b"*") for token in tokens) > MAX_WILDCARD_COUNT:
        raise _make_syntax_error(line, f"exceeds the limit of {MAX_WILDCARD_COUNT} * wildcards")
    while tokens[-1:] == [b" "]:
        tokens.pop()
    is_directory_only = tokens[-1:] == [b"/"]
    if is_directory_only:
        tokens.pop()
    if not tokens:
        return None
    try:
        regex = _translate_segments(_split_segments(tokens))
    except ValueError as error:
        raise _make_syntax_error(line, str(error)) from error
    return _Pattern(re.compile(regex), line.startswith("!"), is_directory_only)


def _split_segments(tokens: list[bytes]) -> list[list[bytes]]:
    """Split `tokens` at slashes. An unanchored pattern gains a leading `**` segment."""
    segments: list[list[bytes]] = [[]]
    for token in tokens:
        if token == b"/":
            segments.append([])
        else:
            segments[-1].append(token)
    if not any(b"/" in token for token in tokens):
        return [[b"**"], *segments]
    if segments[0] in ([], [b"."]):
        del segments[0]
    if any(b"".join(segment) in (b"", b".", b"..") for segment in segments):
        raise ValueError("has an empty, . or .. component, which matches no path")
    if any(len(segment) > 1 and segment[-1].startswith(b"**") for segment in segments[:-1]):
        raise ValueError("has **/ after a name, which git versions read differently; use /**/")
    return segments


def _translate_segments(segments: list[list[bytes]]) -> bytes:
    """Return a regular expression for a path in which each component ends with a slash."""
    runs = [b""]
    for index, segment in enumerate(segments, 1):
        if len(segment) == 1 and segment[0].startswith(b"**"):
            runs.append(b"[^/]+/" if index == len(segments) else b"")
        else:
            runs[-1] += b"(?>%s/)" % _translate_segment(segment)
    return _join_runs(runs, b"(?:[^/]++/)")


def _translate_segment(tokens: list[bytes]) -> bytes:
    runs = [b""]
    for token in tokens:
        if token.startswith(b"*"):
            runs.append(b"")
        elif token.startswith(b"["):
            runs[-1] += _translate_bracket(token)
        else:
            runs[-1] += b"[^/]" if token == b"?" else re.escape(token[-1:])
    return _join_runs(runs, b"[^/]")


def _join_runs(runs: list[bytes], unit: bytes) -> bytes:
    """Join fixed-length `runs` with wildcards that each match any number of `unit`."""
    inner_runs = b"".join(b"(?>%s*?%s)" % (unit, run) for run in runs[1:-1])
    return runs[0] + inner_runs + (unit + b"*" + runs[-1] if len(runs) > 1 else b"")


def _translate_bracket(token: bytes) -> bytes:
    """Translate a bracket expression such as [!a-z] to a class that never matches a slash."""
    if token == b"[":
        raise ValueError(r"has an unclosed [; write \[ for a literal bracket")
    is_negated = token[1] in b"!^"
    members: set[int] = set()
    for class_name, low, high in _BRACKET_ITEM.findall(token[1 + is_negated : -1]):
        if low:  # git matches the first character even if the range is reversed
            members |= {low[-1], *range(low[-1], (high or low)[-1] + 1)}
        elif (name := os.fsdecode(class_name)) in _POSIX_CLASSES:
            members.update(_POSIX_CLASSES[name].encode())
        else:
            raise ValueError(f"has the unknown character class [:{name}:]")
    return b"(?!/)[%s%s]" % (b"^" * is_negated, re.escape(bytes(sorted(members))))
