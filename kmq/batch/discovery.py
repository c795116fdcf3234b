"""Expands a command's inputs into the image files to process."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path, PurePath
from typing import NamedTuple

from kmq.batch.patterns import Patterns, check_glob
from kmq.batch.report import Status
from kmq.errors import describe_error
from kmq.limits import check_directory_depth

STREAM = "-"
# The last three are unsupported, but are often a photo's only copy, so omitting them is an error.
IMAGE_SUFFIXES = frozenset().union(
    (".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".avif", ".gif", ".bmp"),
    (".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".pnm", ".pfm", ".heic", ".heif", ".jxl"),
)
OTHER_IMAGE_SUFFIXES = frozenset().union(
    (".tga", ".pcx", ".dds", ".ktx", ".ktx2", ".qoi", ".exr", ".hdr", ".pam", ".xbm", ".xpm"),
    (".jp2", ".j2k", ".j2c", ".jpf", ".jpx", ".jpm", ".jxr", ".wdp", ".hif", ".bpg", ".avifs"),
    (".ico", ".cur", ".icns", ".sgi", ".ras", ".pict", ".pct", ".wbmp", ".dib", ".jif", ".mng"),
    (".psd", ".psb", ".xcf", ".kra", ".ora", ".svg", ".svgz", ".eps", ".wmf", ".emf"),
    (".dcm", ".fits", ".fts", ".dpx", ".iff", ".lbm"),
    (".dng", ".raw", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".srf", ".sr2", ".raf"),
    (".orf", ".rw2", ".rwl", ".pef", ".srw", ".x3f", ".3fr", ".fff", ".iiq", ".erf", ".mrw"),
    (".kdc", ".dcr", ".mef", ".mos", ".gpr"),
)
KMQ_SUFFIXES = frozenset([".kmq"])

_ANCHOR = Path("/")  # stands for the directory at which patterns are anchored
_APPLE_DOUBLE_PREFIX = "._"  # of the file in which macOS keeps another's attributes
_APPLE_DOUBLE_SIGNATURE = b"\0\x05\x16\x07"
_SYMLINK_REPORT: tuple[Status, str] = "skipped", "it is a symlink; name it to rewrite its target"


class InputFile(NamedTuple):
    path: str
    relative_path: str  # below the output directory
    depth: int = 0  # the number of walked directories above it
    early_report: tuple[Status, str] | None = None  # status and message, if known before opening

    @property
    def is_named(self) -> bool:
        """Whether it was an input itself, rather than a file in a directory."""
        return not self.depth


class FileSearch:
    """One walk over the inputs. Files with `unsupported_suffixes` are reported as skipped."""

    def __init__(
        self,
        suffixes: frozenset[str],
        exclude: Sequence[str],
        output: str | None,
        unsupported_suffixes: frozenset[str] = frozenset(),
    ) -> None:
        """Validate the `exclude` patterns. The walk does not enter the directory `output`."""
        self.suffixes, self.unsupported_suffixes = suffixes, unsupported_suffixes
        for glob in exclude:
            check_glob(glob)
        self.globs = [glob.removeprefix("./").removeprefix("**/").rstrip("/") for glob in exclude]
        # An absolute path is a pattern too, for inputs that are given that way.
        self.anchored_patterns = Patterns([glob for glob in exclude if glob[:1] == "/"], _ANCHOR)
        self.output = output and os.path.realpath(output)
        self.omitted_counts: Counter[str] = Counter()  # paths without a report, by reason

    def find_files(self, inputs: Sequence[str]) -> list[InputFile]:
        """Return each file once, in the order of `inputs` and by name within a directory."""
        files: dict[str, InputFile] = {}
        for input_path in inputs:
            for file in self._expand_input(input_path, keep_name=len(inputs) > 1):
                files.setdefault(os.path.abspath(file.path), file)
        return list(files.values())

    def find_unique_targets(self, inputs: Sequence[str]) -> list[InputFile]:
        """Return one file per target, and skip symlinks that are not among `inputs`.

        A symlink may lead out of the directory or to an excluded file, so it must be named.
        """
        files, named = self.find_files(inputs), set(map(os.path.abspath, inputs))
        links = {file for file in files if os.path.islink(file.path)}
        unnamed_links = {file for file in links if os.path.abspath(file.path) not in named}
        targets: dict[str, InputFile] = {}
        for file in sorted(files, key=lambda file: (file in links, file in unnamed_links)):
            targets.setdefault(os.path.realpath(file.path), file)
        selected = set(targets.values())
        return [
            file._replace(early_report=_SYMLINK_REPORT) if file in unnamed_links else file
            for file in files
            if file in selected
        ]

    def _expand_input(self, input_path: str, keep_name: bool) -> Iterable[InputFile]:
        """Return the files of one input. With `keep_name`, output paths include its name."""
        check_directory_depth(os.path.abspath(input_path))
        if reason := self.classify_named_path(input_path):
            self.omitted_counts[reason] += 1
            return []
        name = os.path.basename(os.path.abspath(input_path))
        if input_path != STREAM and os.path.isdir(input_path):
            return self._walk(input_path, name if keep_name else "")
        if name.startswith(_APPLE_DOUBLE_PREFIX) and _is_apple_double(input_path):
            return [InputFile(input_path, name, 0, ("skipped", "it is a macOS side file"))]
        return [InputFile(input_path, name)]

    def _walk(self, root: str, mirror_root: str) -> Iterator[InputFile]:
        """Yield the files below `root`, depth first, with output paths below `mirror_root`."""
        matchable_path = self.get_matchable_path(root)
        stack = [("", 1)]
        while stack:
            subdirectory, depth = stack.pop()
            directory = os.path.join(root, subdirectory) if subdirectory else root
            check_directory_depth(os.path.abspath(directory))
            try:
                with os.scandir(directory) as listing:
                    entries = sorted(listing, key=lambda entry: entry.name)
            except OSError as error:
                relative_output = os.path.join(mirror_root, subdirectory)
                yield InputFile(directory, relative_output, depth, ("error", describe_error(error)))
                continue
            directories = []
            for entry in entries:
                relative = os.path.join(subdirectory, entry.name)
                if self.globs and self._is_excluded(root, matchable_path, relative, entry):
                    self.omitted_counts["excluded path"] += 1
                elif reason := self.classify_entry(entry):
                    self.omitted_counts[reason] += 1
                elif not entry.is_dir(follow_symlinks=False):
                    relative_output = os.path.join(mirror_root, relative)
                    yield InputFile(entry.path, relative_output, depth, self._check_entry(entry))
                elif os.path.realpath(entry.path) != self.output:
                    directories.append((relative, depth + 1))
            stack += reversed(directories)

    @staticmethod
    def get_matchable_path(input_path: str) -> PurePath:
        """Return `input_path` relative to the current directory, or else its last component."""
        path = PurePath(os.path.abspath(input_path))
        return path.relative_to(os.getcwd() if path.is_relative_to(os.getcwd()) else path.parent)

    def _is_excluded(
        self, root: str, matchable_path: PurePath, relative: str, entry: os.DirEntry[str]
    ) -> bool:
        """Match `entry` against --exclude. A `root` outside the current directory anchors it."""
        is_inside = PurePath(os.path.abspath(root)).is_relative_to(os.getcwd())
        anchored_path = matchable_path / relative if is_inside else relative
        if _matches_glob(matchable_path / relative, entry.path, self.globs):
            return True
        is_directory = entry.is_dir(follow_symlinks=False)
        return self.anchored_patterns.match(_ANCHOR / anchored_path, is_directory)

    def classify_named_path(self, input_path: str) -> str | None:
        """Return why an input is omitted, or None. Hooks also name files that are excluded."""
        if not self.globs:
            return None
        matchable_path = self.get_matchable_path(input_path)
        paths = matchable_path, *matchable_path.parents
        is_excluded = any(_matches_glob(path, input_path, self.globs) for path in paths)
        is_excluded |= self.anchored_patterns.match(_ANCHOR / paths[0], os.path.isdir(input_path))
        return "excluded path" if is_excluded else None

    def classify_entry(self, entry: os.DirEntry[str]) -> str | None:
        """Return why a walk omits `entry`, as a noun for the totals, or None to include it."""
        if entry.is_dir(follow_symlinks=False):
            return "hidden directory" if entry.name.startswith(".") else None
        if entry.is_symlink() and os.path.isdir(entry.path):
            return "directory link"
        suffix = _get_suffix(entry.name)
        is_image = suffix in self.suffixes or suffix in self.unsupported_suffixes
        is_side_file = entry.name.startswith(_APPLE_DOUBLE_PREFIX)
        return None if is_image and not is_side_file else "other file"

    def _check_entry(self, entry: os.DirEntry[str]) -> tuple[Status, str] | None:
        """Return the status and message of a file that must not be opened, or None."""
        if (suffix := _get_suffix(entry.name)) in self.unsupported_suffixes:
            return "skipped", f"kmq does not read {suffix} files"
        if not os.path.isfile(entry.path):  # opening a named pipe would wait forever
            return "error", "not a regular file, or a broken link"
        return None


def _get_suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _is_apple_double(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(len(_APPLE_DOUBLE_SIGNATURE)) == _APPLE_DOUBLE_SIGNATURE
    return False


def _matches_glob(matchable_path: PurePath, path: str, globs: Sequence[str]) -> bool:
    """Return True if one of `globs` matches a suffix of `matchable_path`, or all of `path`."""
    parts = matchable_path.parts
    path_suffixes = ["/".join(parts[start:]) for start in range(len(parts))]
    full_path = PurePath(path).as_posix()
    return any(
        fnmatch(name, pattern)
        for pattern in globs
        for name in path_suffixes + [full_path] * ("/" in pattern)
    )
