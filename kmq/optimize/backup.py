"""The backup store, which holds the original of every file that is rewritten in place.

An entry is one file: a line of JSON that identifies the rewritten file, then the original bytes.
Its name is `REPLACEMENT.ORIGINAL.PATH`, the digests of the new contents, the old contents and the
file's path. Lookup is by the first digest, so it survives a rename and never matches an edited
file. Entries are written atomically and are self-contained, so concurrent runs need no lock.
"""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path, PurePath
from typing import NamedTuple

from kmq.errors import ReadError
from kmq.files.atomic import TEMPORARY_NAME_PATTERN, write_atomically
from kmq.files.paths import count_common_parts

_DAY_SECONDS = 86_400
MAX_AGE_SECONDS = 90 * _DAY_SECONDS
MAX_STORE_BYTES = 2 << 30
_GRACE_SECONDS = _DAY_SECONDS  # protects the entries of this run and of concurrent runs
_PRUNE_INTERVAL_SECONDS = 3600
_PRUNE_TRIGGER_BYTES = 64 << 20  # a run that stores this much does not wait for the interval
_PRUNE_MARKER_NAME = "last-pruned"  # an empty file, whose modification time is that of the scan
_BLOCK_BYTES = 4096  # the least disk space that an entry takes
_ENTRY_NAME = re.compile(r"([0-9a-f]{32})\.([0-9a-f]{32})\.([0-9a-f]{32})")


def compute_digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:32]


def compute_path_digest(path: PurePath) -> str:
    return compute_digest(os.fsencode(path))


class BackupHeader(NamedTuple):
    """Identifies the rewritten file. The inode and the modification time survive a rename."""

    path: str = ""
    inode: int = 0
    mtime_ns: int = 0
    ctime_ns: int = 0


class _Rank(NamedTuple):
    """A sort key that is higher the more likely an entry belongs to a file."""

    is_same_file: bool
    is_same_path: bool
    suffix_length: int  # the trailing path components that match


class BackupEntry(NamedTuple):
    file: Path
    replacement_digest: str
    original_digest: str
    path_digest: str

    def read_original(self) -> bytes:
        """Return the original bytes, or raise `ReadError` if they fail verification."""
        original = self.file.read_bytes().partition(b"\n")[2]
        if compute_digest(original) != self.original_digest:
            raise ReadError(f"its backup is damaged: {self.file} has the wrong checksum")
        return original

    def read_header(self) -> BackupHeader:
        """Return an empty header if it is damaged. Only `read_original` verifies the entry."""
        with self.file.open("rb") as file, suppress(ValueError, TypeError):
            path, *numbers = json.loads(file.readline())
            return BackupHeader(str(path), *map(int, numbers))
        return BackupHeader()

    def may_belong_to(self, path: Path) -> bool:
        """Return False if the rewritten file is still elsewhere, so `path` is at most a copy."""
        rank = _rank_entry(self, path)
        is_match = rank is not None and (rank.is_same_file or rank.is_same_path)
        return is_match or not os.path.lexists(self.read_header().path)


class BackupStore(NamedTuple):
    directory: Path | None
    """None if the user has no home directory. The store is then empty and cannot be written."""

    def save(self, path: Path, original: bytes, replacement: bytes, new_file: str) -> None:
        """Store `original`, the contents of `path`, before `new_file` is renamed over it.

        If `original` is itself the result of a rewrite, the entry inherits the first original.
        Raise `OSError` if the store cannot be written.
        """
        if not self.directory:
            raise OSError("the user has no home directory")
        with suppress(ReadError, OSError):
            earlier_entry = self.find_entry(path, compute_digest(original))
            if earlier_entry and earlier_entry.may_belong_to(path):
                original = earlier_entry.read_original()
        digests = compute_digest(replacement), compute_digest(original), compute_path_digest(path)
        shard = self.directory / digests[0][:2]
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        shard.mkdir(0o700, exist_ok=True)
        if not _is_owned_by_user(shard):
            raise OSError(f"{shard} belongs to another user")
        status = os.stat(new_file)
        header = json.dumps(
            BackupHeader(str(path), status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
        )
        contents = header.encode() + b"\n" + original
        write_atomically(shard / ".".join(digests), contents, is_private=True)

    def find_entry(self, path: Path, digest: str) -> BackupEntry | None:
        """Return the backup of the file at the resolved `path`, whose contents have `digest`.

        Different originals can have one replacement, for example if they differ only in stripped
        metadata. The inode then decides, and after it the longest common suffix of the paths.
        Raise `ReadError` if that leaves a tie.
        """
        ranks = {
            entry: rank
            for entry in self.iter_entries(digest[:2])
            if entry.replacement_digest == digest and (rank := _rank_entry(entry, path))
        }
        best_rank = max(ranks.values(), default=None)
        tied = [entry for entry, rank in ranks.items() if rank == best_rank]
        is_one_path = len({entry.path_digest for entry in tied}) == 1
        if not is_one_path and len({entry.original_digest for entry in tied}) > 1:
            paths = " or ".join(sorted({entry.read_header().path for entry in tied}))
            raise ReadError(f"several originals match its contents; move it back to {paths}")
        return max(tied, key=lambda entry: entry.read_header().ctime_ns, default=None)

    def iter_entries(self, shard_name: str | None = None) -> Iterator[BackupEntry]:
        """Yield the entries of one shard, or of all if `shard_name` is None."""
        for shard, name in self._iter_files(shard_name):
            if match := _ENTRY_NAME.fullmatch(name):
                yield BackupEntry(shard / name, *match.groups())

    def prune_if_due(self, run_start_time: float, stored_bytes: int) -> None:
        """Prune once per interval, since that stats every entry, or for large `stored_bytes`."""
        if not self.directory:
            return
        marker = self.directory / _PRUNE_MARKER_NAME
        elapsed_seconds = time.time() - (marker.stat().st_mtime if marker.exists() else 0)
        if abs(elapsed_seconds) > _PRUNE_INTERVAL_SECONDS or stored_bytes >= _PRUNE_TRIGGER_BYTES:
            self._prune(run_start_time)
            if _is_owned_by_user(self.directory):  # another user could make the marker a symlink
                marker.touch(0o600)

    def _prune(self, run_start_time: float) -> None:
        """Evict entries beyond the age and size limits, oldest first, and stale temporary files."""
        files = []
        for shard, name in self._iter_files():
            if _ENTRY_NAME.fullmatch(name) or TEMPORARY_NAME_PATTERN.fullmatch(name):
                with suppress(FileNotFoundError):  # a concurrent run removed it
                    status = os.stat(os.path.join(shard, name))
                    files.append((status.st_mtime, max(status.st_size, _BLOCK_BYTES), shard, name))
        total_bytes, expiry_time = 0, time.time() - MAX_AGE_SECONDS
        for save_time, size, shard, name in sorted(files, reverse=True):
            total_bytes += size
            is_over_limit = total_bytes > MAX_STORE_BYTES or save_time < expiry_time
            is_evictable = save_time < run_start_time - _GRACE_SECONDS
            if is_evictable and (is_over_limit or not _ENTRY_NAME.fullmatch(name)):
                (shard / name).unlink(missing_ok=True)

    def _iter_files(self, shard_name: str | None = None) -> Iterator[tuple[Path, str]]:
        """Yield (shard, file name) pairs. Another user's shard is not trusted."""
        if not self.directory:
            return
        for name in [shard_name] if shard_name else (f"{index:02x}" for index in range(256)):
            with suppress(FileNotFoundError, NotADirectoryError):
                if _is_owned_by_user(shard := self.directory / name):
                    yield from ((shard, file_name) for file_name in os.listdir(shard))


def _rank_entry(entry: BackupEntry, path: Path) -> _Rank | None:
    """Rank `entry` as the backup of the file at `path`.

    Return None for an unrelated file with the same contents. It predates the rewrite, so it cannot
    be a copy of the rewritten file.
    """
    header, status = entry.read_header(), path.stat()
    is_same_file = (header.inode, header.mtime_ns) == (status.st_ino, status.st_mtime_ns)
    is_same_path = entry.path_digest == compute_path_digest(path)
    if not (is_same_file or is_same_path) and status.st_ctime_ns < header.ctime_ns:
        return None
    suffix_length = count_common_parts(PurePath(header.path).parts[::-1], path.parts[::-1])
    return _Rank(is_same_file, is_same_path, suffix_length)


def _is_owned_by_user(directory: Path) -> bool:
    return not hasattr(os, "geteuid") or directory.stat().st_uid == os.geteuid()
