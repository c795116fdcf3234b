"""Detects images that a program reads as numbers, from their file and directory names."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path, PurePath

REPOSITORY_MARKERS = ".git", ".hg", ".jj", ".svn"

# Each pattern must match a whole name, spelled as lower-case words with a space between them.
_DIRECTORY_PATTERNS = {
    "a test's image": r"(.* )?(tests?|testdata|reftests?|fixtures?|snapshots?|goldens?|baselines?)"
    r"|(tests?|reference|baseline|golden|expected|snapshot|approved) ?"
    r"(data|images?|files|assets|resources|cases|results?|outputs?|screenshots)( \d+)?"
    r"|spec|e 2 e|cypress|expected|expectations|bitmaps reference|backstop data"
    r"|visual regressions?",
    "an icon that a build reads": r"src tauri|.* (app)?iconset",
}
_TEST_FILE = re.compile(r".*([-_.](snap|snapshot|expected|golden|baseline)|\.(approved|verified))")
_CARTRIDGE = re.compile(r".*\.(p8|p64|tic)")
# Google Play requires RGBA for an icon, and RGB for a feature graphic or a screenshot.
_STORE_LISTING = re.compile(
    r"(^|/)(fastlane/(.*/)?(metadata|screenshots)|play/listings|metadata/android"
    r"|metadata/[a-z]{2,3}(-\w+)?/images)/"
)
_STORE_IMAGE = (
    r"(play ?store|google ?play)(?!.*\b(badge|button)\b)|ic launcher web|feature ?graphic"
)
_TERRAIN_TILE = re.compile(r"(terrain|terrarium|elevation|\bdem\b).*/\d+/\d+/\d+[^/]*$")

# These may stand anywhere in the name of the file or of a directory.
_KEYWORD_PATTERNS = {
    "a distance field": r"(m|mt)?sdfs?|distance fields?",
    "a colour table": r"c?luts?|hald ?(clut)?|look ?up",
    "a texture that a shader reads": r"(normal|height|bump|flow|splat) ?maps?|blue ?noise"
    r"|metal(lic)? ?roughness|orm$",
}
# These are common in the names of ordinary images too, so they count only where the pixels agree.
_GRAY_KEYWORDS = (
    r"(depth|height|bump|disp|displacement|disparity|elevation|dem|rough|roughness|smoothness"
    r"|gloss|glossiness|metallic|metalness|spec|specular|ao|occlusion|opacity|noise)(s| ?maps?)?"
)
_MASK_KEYWORDS = r"(mask|label|seg|segmentation|annotation|trimap|gt|ground ?truth)s?"


def get_project_path(path: Path, working_directory: str, walk_depth: int) -> PurePath:
    """Return `path` relative to its project, since the directories above say nothing about it.

    The project is the enclosing repository, or else `working_directory`. Outside both, only the
    `walk_depth` walked directories count, or the parent directory of a named file.
    """
    absolute_path = Path(os.path.abspath(path))
    for root in find_repository_root(absolute_path.parent), Path(working_directory):
        if root and absolute_path.is_relative_to(root):
            return absolute_path.relative_to(root)
    return PurePath(*absolute_path.parts[1:][-1 - max(1, walk_depth) :])


def find_repository_root(directory: Path) -> Path | None:
    for ancestor in directory, *directory.parents:
        if any(os.path.lexists(os.path.join(ancestor, name)) for name in REPOSITORY_MARKERS):
            return ancestor
    return None


def detect_data_by_path(paths: Sequence[PurePath], content: str) -> str | None:
    """Return the kind of data that the `content` option or one of `paths` indicates, if any."""
    if content != "auto":
        return "as --content says" if content == "data" else None
    return next(filter(None, map(_classify_path, paths)), None)


def _classify_path(path: PurePath) -> str | None:
    """Return the kind of data that `path` alone indicates, or None."""
    stem, directories = path.stem.lower(), path.parts[:-1]
    if _CARTRIDGE.fullmatch(stem):
        return "a game's cartridge"
    if _TEST_FILE.fullmatch(stem) or "__screenshots__" in directories:
        return "a test's image"
    if _TERRAIN_TILE.search(path.as_posix().lower()):
        return "a tile of heights"
    if _STORE_LISTING.search(path.as_posix().lower()) or _contains_keyword(path, _STORE_IMAGE):
        return "an image for an app store"
    for kind, pattern in _DIRECTORY_PATTERNS.items():
        if any(re.fullmatch(pattern, _split_identifier(directory)) for directory in directories):
            return kind
    kinds = (kind for kind, words in _KEYWORD_PATTERNS.items() if _contains_keyword(path, words))
    return next(kinds, None)


def detect_data_by_weak_hint(
    paths: Sequence[PurePath], is_gray: bool, has_few_colors: bool
) -> str | None:
    """Return the kind of data that a common word in `paths` and the pixels indicate together."""
    for path in paths:
        if is_gray and _contains_keyword(path, _GRAY_KEYWORDS):
            return "a map of heights or of a material"
        if has_few_colors and _contains_keyword(path, _MASK_KEYWORDS):
            return "a mask or a label map"
    return None


def _contains_keyword(path: PurePath, keywords: str) -> bool:
    names = (*path.parts[:-1], path.stem)
    return any(re.search(rf"\b({keywords})\b", _split_identifier(name)) for name in names)


@lru_cache(1024)
def _split_identifier(name: str) -> str:
    """Split `name` into lower-case words, as in "rock height 2" for RockHeight_2."""
    return " ".join(re.findall(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+|\d+", name)).lower()
