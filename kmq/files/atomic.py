"""Atomic file creation and replacement, by writing a temporary file and renaming it."""

import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from kmq.errors import WriteError, describe_error
from kmq.files.access import Access, OwnerError, copy_attributes, set_owner

TEMPORARY_NAME_PATTERN = re.compile(r"\.kmq-[0-9a-f]{16}\.tmp")
_temporary_paths: set[str] = set()


def write_atomically(
    path: Path,
    data: bytes,
    source: Access | None = None,
    *,
    times_source: os.stat_result | None = None,
    require_owner: bool = False,
    is_private: bool = False,
    before_rename: Callable[[str], None] = lambda temporary_path: None,
) -> None:
    """Write `data` to `path` atomically, following symlinks, with no more access than `source`.

    A replaced file keeps its permissions and, if permitted, its owner; if not, `require_owner`
    raises `OwnerError`. Timestamps are copied from `times_source`. `before_rename` receives the
    path of the complete temporary file, and may raise to prevent the rename. With `is_private`,
    `path` becomes a new file of mode 0o600, even if it is a symlink, and is synced to disk.
    """
    target = path if is_private else Path(os.path.realpath(path))
    old_status = target.stat() if not is_private and target.exists() else None
    if old_status and not stat.S_ISREG(old_status.st_mode):
        raise WriteError("it is not a regular file")
    if old_status:
        old_access = Access.from_file(target)
        access: Access | None = old_access.limit_to(source) if source else old_access
    else:
        access = source and source.mask_mode(0o666 & probe_default_mode(target.parent))
    opener = partial(os.open, mode=0o600 if access or is_private else 0o666)
    with allocate_temporary_path(target.parent) as temporary:
        with open(temporary, "xb", opener=opener) as file:
            if old_status:  # first, so that an inherited ACL never exposes the data
                copy_attributes(target, temporary, file.fileno())
            file.write(data)
            file.flush()
            if old_status:
                with suppress(*[] if require_owner else [OwnerError]):
                    set_owner(file.fileno(), old_status.st_uid)
            if access:
                access.apply_to(file.fileno())
            if old_status or is_private:  # it must be on disk before the old data is unlinked
                os.fsync(file.fileno())
        if times_source:
            copy_times(times_source, temporary)
        before_rename(temporary)
        os.replace(temporary, target)


def copy_times(source: os.stat_result, path: Path | str) -> None:
    os.utime(path, ns=(source.st_atime_ns, source.st_mtime_ns))


def probe_default_mode(directory: Path | str) -> int:
    """Return the mode bits that the umask, or the default ACL of `directory`, allows a new file.

    Probe with an empty file, since reading the umask would change it for other threads.
    """
    with allocate_temporary_path(directory) as probe_path:
        os.close(os.open(probe_path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o777))
        return stat.S_IMODE(os.stat(probe_path).st_mode)


def remove_temporary_files() -> None:
    """Remove this process's temporary files before it exits."""
    for temporary in list(_temporary_paths):
        _remove_file(temporary)


@contextmanager
def allocate_temporary_path(directory: Path | str) -> Iterator[str]:
    """Yield a random path in `directory`, and remove its file afterwards, even on a signal."""
    path = os.path.join(directory, f".kmq-{os.urandom(8).hex()}.tmp")
    _temporary_paths.add(path)
    try:
        yield path
    finally:
        _remove_file(path)
        _temporary_paths.discard(path)


def _remove_file(path: str) -> None:
    with suppress(OSError):
        try:
            os.unlink(path)
        except PermissionError:  # Windows does not remove a read-only file
            os.chmod(path, 0o600)
            os.unlink(path)


def find_write_restriction(status: os.stat_result, check_owner: bool = True) -> WriteError | None:
    """Return the error that says why the file with `status` must not be replaced, or None."""
    if not stat.S_ISREG(status.st_mode):
        return WriteError("it is not a regular file")
    if not status.st_mode & stat.S_IWUSR:
        return WriteError("it is read-only; make it writable to include it")
    if check_owner and hasattr(os, "geteuid") and os.geteuid() not in (0, status.st_uid):
        return OwnerError()
    return None


def replace_if_unchanged(
    path: Path,
    data: bytes,
    expected_data: bytes,
    expected_status: os.stat_result,
    keep_times: bool,
    on_written: Callable[[str], None] = lambda temporary_path: None,
) -> None:
    """Atomically write `data` to `path` if it still has `expected_data` and `expected_status`.

    `on_written` receives the path of the complete temporary file before the rename. Raise
    `OwnerError` if the owner cannot be kept, and `WriteError` for any other failure.
    """

    def verify_unchanged(temporary_path: str) -> None:
        on_written(temporary_path)
        # The bytes are compared too, since the mtime resolution may be too coarse to show an edit.
        is_same_data = path.read_bytes() == expected_data
        if not is_same_data or _get_state(path.stat()) != _get_state(expected_status):
            raise WriteError("the file was changed during processing, so it was not replaced")

    try:
        write_atomically(
            path,
            data,
            times_source=expected_status if keep_times else None,
            require_owner=True,
            before_rename=verify_unchanged,
        )
    except OSError as error:
        raise WriteError(f"cannot rewrite the file: {describe_error(error)}") from error


def _get_state(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_mtime_ns, status.st_mode, status.st_uid, status.st_gid
