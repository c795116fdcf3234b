"""Copies permissions, ownership and ACLs between files without ever widening access."""

import ctypes
import errno
import os
import stat
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias

from kmq.errors import WriteError

_DACL_INFORMATION = 4
_MAX_DESCRIPTOR_BYTES = 65_536 + 20  # the largest ACL and the descriptor's header
_WINDOWS_UNSUPPORTED_ERRORS = 1, 50  # ERROR_INVALID_FUNCTION and ERROR_NOT_SUPPORTED
_ACL_TYPE_EXTENDED = 0x100
_COPYFILE_XATTR = 1 << 2
# Linux exposes an ACL as an xattr: a version, then a tag, permissions and an ID per entry.
_ACL_XATTR, _DEFAULT_ACL_XATTR = "system.posix_acl_access", "system.posix_acl_default"
_GROUP_CLASS_TAGS = (2, 4, 8)  # named users, the owning group and named groups
_UNSUPPORTED_ERRORS = OSError, AttributeError  # the OS or file system lacks or forbids the call

PathOrDescriptor: TypeAlias = Path | str | int


def copy_windows_acl(source: Path, destination: str) -> None:
    """Copy the DACL of `source` to `destination`.

    `ReplaceFileW` also does so, but with two renames, so an interruption could leave no file.
    """
    if sys.platform != "win32":
        raise NotImplementedError
    advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)
    expected, actual = (ctypes.create_string_buffer(_MAX_DESCRIPTOR_BYTES) for _ in range(2))
    size = ctypes.byref(ctypes.c_ulong())
    is_copied = (
        advapi32.GetFileSecurityW(str(source), _DACL_INFORMATION, expected, len(expected), size)
        and advapi32.GetFileSecurityW(destination, _DACL_INFORMATION, actual, len(actual), size)
        # Most files only inherit their ACL, and a network share may forbid setting one.
        and (
            expected.raw == actual.raw
            or advapi32.SetFileSecurityW(destination, _DACL_INFORMATION, expected)
        )
    )
    if not is_copied and ctypes.get_last_error() not in _WINDOWS_UNSUPPORTED_ERRORS:
        raise ctypes.WinError(ctypes.get_last_error())


def copy_macos_acl(source: Path, descriptor: int) -> None:
    """Copy exactly the ACL and extended attributes of `source` to the open file `descriptor`.

    COPYFILE_ACL is not used, since it would keep the entries inherited from the directory.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    libc.acl_get_fd_np.restype = libc.acl_init.restype = ctypes.c_void_p
    with source.open("rb") as file:
        libc.fcopyfile(file.fileno(), descriptor, None, _COPYFILE_XATTR)
        acl = libc.acl_get_fd_np(file.fileno(), _ACL_TYPE_EXTENDED)
        if not acl and ctypes.get_errno() == errno.ENOENT:  # `source` has no ACL
            acl = libc.acl_init(0)
        is_copied = acl and not libc.acl_set_fd_np(
            descriptor, ctypes.c_void_p(acl), _ACL_TYPE_EXTENDED
        )
        error_number = ctypes.get_errno()
    if acl:
        libc.acl_free(ctypes.c_void_p(acl))
    if not is_copied and error_number not in (errno.ENOTSUP, errno.EOPNOTSUPP):
        raise OSError(error_number, os.strerror(error_number))


class OwnerError(WriteError):
    def __init__(self) -> None:
        super().__init__("its owner cannot be kept")


class Access(NamedTuple):
    """The permissions of a file: its mode bits, group and Linux ACL."""

    mode: int
    group: int  # GID
    acl: bytes = b""  # raw xattr value

    @classmethod
    def from_file(cls, file: PathOrDescriptor) -> Self:
        status = os.stat(file)
        return cls(stat.S_IMODE(status.st_mode), status.st_gid, _read_xattr(file, _ACL_XATTR))

    def mask_mode(self, mask: int) -> Self:
        return self._replace(mode=self.mode & mask)

    def limit_to(self, limit: "Access") -> Self:
        """Return a copy without the group and other permissions that `limit` does not grant."""
        is_same_class = (self.group, self._group_entries) == (limit.group, limit._group_entries)
        return self.mask_mode((limit.mode if is_same_class else limit._common_mode) | ~0o077)

    def apply_to(self, file: PathOrDescriptor) -> None:
        """Set the group, ACL and mode of the still private `file`. Failures only reduce access."""
        if not hasattr(os, "chown"):  # on Windows, a mode could only make it read-only
            return
        for xattr_name in _ACL_XATTR, _DEFAULT_ACL_XATTR:
            with suppress(*_UNSUPPORTED_ERRORS):
                os.removexattr(file, xattr_name)
        mode = self._common_mode
        with suppress(*_UNSUPPORTED_ERRORS):
            os.chown(file, -1, self.group)
            if self.acl:
                os.setxattr(file, _ACL_XATTR, self.acl)
            mode = self.mode
        with suppress(OSError):
            os.chmod(file, mode)

    @property
    def _group_entries(self) -> list[tuple[int, ...]]:
        entries = struct.iter_unpack("<HHI", self.acl[4:])
        return [entry for entry in entries if entry[0] in _GROUP_CLASS_TAGS]

    @property
    def _common_mode(self) -> int:
        """The mode that is safe with any group and no ACL: only bits granted to every user."""
        common_bits = self.mode & self.mode >> 3 & 0o007
        for _, permissions, _ in self._group_entries:
            common_bits &= permissions
        return self.mode & ~(stat.S_ISGID | 0o077) | common_bits * 0o011


def set_owner(descriptor: int, uid: int) -> None:
    if os.fstat(descriptor).st_uid != uid:
        try:
            os.chown(descriptor, uid, -1)
        except OSError as error:
            raise OwnerError from error


def copy_attributes(source: Path, destination: str, descriptor: int) -> None:
    """Copy the ACL (except on Linux) and xattrs to `destination`, open as `descriptor`."""
    if sys.platform == "win32":
        copy_windows_acl(source, destination)
    elif sys.platform == "darwin":
        copy_macos_acl(source, descriptor)
    with suppress(*_UNSUPPORTED_ERRORS):
        for name in set(os.listxattr(source)) - {_ACL_XATTR}:
            with suppress(OSError):
                os.setxattr(descriptor, name, os.getxattr(source, name))


def _read_xattr(file: PathOrDescriptor, name: str) -> bytes:
    with suppress(*_UNSUPPORTED_ERRORS):
        return os.getxattr(file, name)
    return b""
