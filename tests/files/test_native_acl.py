"""A replaced file keeps its own ACL on Windows and macOS, instead of its directory's."""

import ctypes
import errno
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
from helpers import make_screenshot, write_file

import kmq
from kmq.files.access import copy_macos_acl, copy_windows_acl


@pytest.mark.skipif(sys.platform != "darwin", reason="needs macOS")
def test_macos_file_does_not_inherit_the_directory_acl(tmp_cwd):
    path = write_file("a.png", make_screenshot())
    subprocess.run(["chmod", "+a", "everyone deny execute", path], check=True)
    subprocess.run(["chmod", "+a", "everyone allow read,file_inherit", "."], check=True)
    expected = subprocess.check_output(["ls", "-le", path]).splitlines()[1:]
    assert kmq.compress_files(path, in_place=True)[0].status == "written"
    assert subprocess.check_output(["ls", "-le", path]).splitlines()[1:] == expected


@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
def test_windows_file_does_not_inherit_the_directory_acl(tmp_cwd):
    path = write_file("a.png", make_screenshot())
    subprocess.run(["icacls", path, "/inheritance:r", "/grant:r", f"{os.getlogin()}:F"])
    if not (expected := subprocess.run(["icacls", path], capture_output=True).stdout):
        pytest.skip("icacls is a stub under Wine")
    assert kmq.compress_files(path, in_place=True)[0].status == "written"
    assert subprocess.check_output(["icacls", path]) == expected


@pytest.mark.parametrize(
    ("source_acl", "expected_acl"), [(11, 11), (None, 22)], ids=["explicit", "none"]
)
def test_macos_acl_replaces_the_inherited_one(tmp_cwd, monkeypatch, source_acl, expected_acl):
    libc = Mock(**{"acl_get_fd_np.return_value": source_acl, "acl_init.return_value": 22})
    libc.acl_set_fd_np.return_value = 0
    monkeypatch.setattr(ctypes, "CDLL", lambda *_, **__: libc)
    monkeypatch.setattr(ctypes, "get_errno", lambda: errno.ENOENT)
    copy_macos_acl(write_file("a.png", b""), 99)
    descriptor, acl, _ = libc.acl_set_fd_np.call_args.args
    assert (descriptor, acl.value) == (99, expected_acl)
    libc.acl_set_fd_np.return_value = -1
    with pytest.raises(OSError):
        copy_macos_acl(tmp_cwd / "a.png", 99)


@pytest.mark.parametrize(("source_acl", "expected_calls"), [(b"explicit", 1), (b"inherited", 0)])
def test_windows_acl_is_set_only_if_it_differs(tmp_cwd, monkeypatch, source_acl, expected_calls):
    def get_security(path, _, buffer, *__):
        buffer.value = b"inherited" if path == "a.tmp" else source_acl
        return True

    advapi32 = Mock(GetFileSecurityW=get_security)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(ctypes, "WinDLL", Mock(return_value=advapi32), raising=False)
        copy_windows_acl(tmp_cwd / "a.png", "a.tmp")
    calls = [(call.args[0], call.args[2].value) for call in advapi32.SetFileSecurityW.mock_calls]
    assert calls == [("a.tmp", source_acl)] * expected_calls
