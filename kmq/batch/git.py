"""Queries git for ignored paths, tracked directories and submodules.

A checkout is untrusted: no query may run a command from its configuration or start a fetch.
"""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from kmq.errors import ReadError
from kmq.lazy import cached_property

_SUBMODULE_MODE = "160000"
# git exits with 0 after these messages, but its list of ignored paths is then incomplete.
_INCOMPLETE_RESULT = re.compile(
    r"^(error|fatal):|lazy fetch|\.gitignore|info/exclude", re.MULTILINE
)
_ENVIRONMENT = {
    # A partial clone would fetch a missing .gitignore with `remote.*.uploadpack` or `sshCommand`.
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "",
    "LC_ALL": "C",
}


class GitError(ReadError):
    """git is missing, or cannot read the repository."""


class Checkout:
    """git's view of the files below one directory. All paths are absolute and resolved.

    Outside a repository every set is empty, and git is not run.
    """

    def __init__(self, directory: Path, is_required: bool) -> None:
        """If git fails, a query raises `GitError` when `is_required`, and is otherwise empty."""
        self._directory, self._is_required = directory, is_required
        ancestors = directory, *directory.parents
        self._root = next((path for path in ancestors if _has_git_entry(path)), None)

    @cached_property
    def ignored_paths(self) -> frozenset[Path]:
        """The ignored paths. Empty if the directory itself is ignored, as a built site is."""
        is_root = self._directory == self._root
        if not is_root and self._run_query("check-ignore", "--no-index", "--stdin"):
            return frozenset()
        names = self._run_query(
            "ls-files", "--others", "--ignored", "--exclude-standard", "--directory"
        )
        return frozenset(self._directory / name for name in names)

    @cached_property
    def tracked_directories(self) -> frozenset[Path]:
        names = {os.path.dirname(name) for _, name in self._index_entries}
        directories = {self._directory / name for name in names}
        return frozenset(directories).union(*(directory.parents for directory in directories))

    @cached_property
    def submodules(self) -> frozenset[Path]:
        return frozenset(
            self._directory / name for mode, name in self._index_entries if mode == _SUBMODULE_MODE
        )

    @cached_property
    def _index_entries(self) -> list[tuple[str, str]]:
        """The octal mode and the relative path of each tracked file."""
        lines = self._run_query("ls-files", "--stage")
        return [(line[:6], line.partition("\t")[2]) for line in lines]

    def _run_query(self, *arguments: str) -> list[str]:
        """Return the records that git prints for `arguments`, or none outside a repository."""
        if not self._root:
            return []
        try:
            return _run_git(self._root, self._directory, arguments)
        except GitError as error:
            if not self._is_required:
                return []
            raise GitError(
                f"cannot list the files that git ignores in {self._directory}: {error}; "
                "use --no-ignore to include ignored files"
            ) from error


def _has_git_entry(directory: Path) -> bool:
    """Return True if `directory` has a `.git` entry other than an empty directory."""
    with suppress(OSError), os.scandir(directory / ".git") as entries:
        return any(entries)
    return os.path.lexists(directory / ".git")


def _run_git(root: Path, directory: Path, arguments: tuple[str, ...]) -> list[str]:
    """Run git in `directory` of the work tree `root`, and return its NUL-separated records."""
    import subprocess

    # A hook inherits variables such as GIT_INDEX_FILE, which describe another repository.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or name.startswith("GIT_CONFIG")
    }
    # Explicit paths override `core.worktree`, skip any bare repository that the checkout embeds,
    # and work when another user owns the checkout, as in a container.
    options = f"--git-dir={root / '.git'}", f"--work-tree={root}", "-c", "core.fsmonitor="
    process = subprocess.run(
        [_find_git(), "-C", directory, *options, *arguments, "-z"],
        input=os.fsencode(directory),  # only check-ignore reads it
        capture_output=True,
        env=environment | _ENVIRONMENT,
    )
    message = os.fsdecode(process.stderr)
    success_codes = (0, 1) if arguments[0] == "check-ignore" else (0,)
    if process.returncode not in success_codes or _INCOMPLETE_RESULT.search(message):
        raise GitError(" ".join(message.split()) or f"git exited with code {process.returncode}")
    return os.fsdecode(process.stdout).split("\0")[:-1]


def _find_git() -> str:
    """Search only absolute PATH entries, since the current directory may be the checkout."""
    name = "git.exe" if sys.platform == "win32" else "git"
    for directory in filter(os.path.isabs, os.get_exec_path()):
        if os.path.isfile(path := os.path.join(directory, name)) and os.access(path, os.X_OK):
            return path
    raise GitError("git is not on PATH")
