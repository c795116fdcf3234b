"""Patterns in settings select the same files as git."""

import os
import random
from pathlib import Path, PurePath

import pytest
from helpers import posix_only, requires_program, run_git, write_file

from kmq import OptionError
from kmq.batch.patterns import Patterns, make_literal_pattern

pytestmark = [posix_only, requires_program("git")]

DIRECTORIES = ["", "art/", "art/raw/", "a/", "a/art/", "a/b/art/", "x1/"]
NAMES = ["keep.png", "x1.png", "xa.png", "ab", "é.png", "a b ", "[a]", "-", "]", "#x", "!x", "*"]
PATHS = [directory + name for directory in DIRECTORIES for name in NAMES]
SEGMENTS = [
    *["art", "raw", "a", "b", "keep.png", "*", "*", "**", "**", "***", "*.png", "**.png", "a*"],
    *["?", "??.png", "?.png", "x?.png", "*a*", "*a*b*", "x[[:digit:]].png", "x[![:alpha:]]*"],
    *["[a-c]*", "[^a]", "[]]", "[]-a]", "[x-a]*", "[a-]", "[[]a]", r"\[a]", r"[\]-]", r"\*"],
    *["a b ", r"a b\ ", "#x", r"\#x", r"\!x", "[[:punct:]]", "[a-c-x]*", "[é]*", "a[/b]"],
]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    run_git("init", root)
    for path in PATHS:
        write_file(root / path, b"")
    return root


def assert_matches_like_git(root, lines):
    """Assert that the patterns in `lines` select the same PATHS as `git ls-files --ignored`."""
    write_file(root / ".git/patterns", "\n".join(lines).encode())
    options = "--others", "--ignored", "--exclude-from=.git/patterns", "-z"
    expected = set(os.fsdecode(run_git("ls-files", *options, cwd=root)).split("\0")[:-1])
    patterns = Patterns(lines, root)
    assert {path for path in PATHS if patterns.match(root / path)} == expected, lines


def make_random_pattern(generator):
    body = "/".join(generator.choices(SEGMENTS, k=generator.choice([1, 1, 2, 2, 3])))
    return generator.choice(["", "", "/", "!", "!/"]) + body + generator.choice(["", "", "/"])


@pytest.mark.parametrize(
    "lines",
    [["art/**", "!art/keep.png"], ["art", "!art/keep.png"], ["art/**/"], ["*", "!*/", "!keep.png"]]
    + [[segment] for segment in SEGMENTS],
    ids=" ".join,
)
def test_patterns_match_like_git(repository, lines):
    assert_matches_like_git(repository, lines)


@pytest.mark.parametrize("seed", range(4))
def test_random_patterns_match_like_git(repository, seed):
    generator = random.Random(seed)
    for _ in range(100):
        lines = [make_random_pattern(generator) for _ in range(generator.randint(1, 5))]
        assert_matches_like_git(repository, lines)


@pytest.mark.parametrize(
    "line", ["a\\b", "a\\", "{a,b}", "[a", "[[:word:]]", "../a", "a//b", "a**/b", "a\nb"]
)
def test_unsupported_syntax_is_rejected(line):
    with pytest.raises(OptionError, match="the pattern"):
        Patterns([line], Path("/"))


@pytest.mark.parametrize("line", ["*a" * 9 + "*b", "**/a/" * 9 + "**/b"])
def test_wildcards_do_not_backtrack_exponentially(line):
    assert not Patterns([line], Path("/")).match(Path("/" + "a/" * 100 + "a" * 255))


@pytest.mark.parametrize("name", [*NAMES, "{a,b}", "a\\b", "a\nb", "a\u200bb", "a\udcffb"])
def test_literal_pattern_matches_its_path(name):
    patterns = Patterns([make_literal_pattern(PurePath("d", name))], Path("/"))
    assert [patterns.match(Path(parent, name)) for parent in ("/d", "/e/d")] == [True, False]
