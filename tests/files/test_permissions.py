"""No output grants more access than its source."""

import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import (
    encode_image,
    make_indexed_pixels,
    read_snapshot,
    require_platform,
    requires_command,
    requires_program,
    run_for_reports,
    run_for_statuses,
    run_kmq,
    write_file,
)

import kmq
from kmq.optimize.policy import Reason

require_platform("linux")
IMAGE = encode_image(make_indexed_pixels(0, 5, (40, 40)), compress_level=0)
AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
ROOTLESS = ["unshare", "--user", "--map-root-user"]
root_only = pytest.mark.skipif(os.geteuid() != 0, reason="changing a file's owner requires root")


def write_source(path, mode=0o644, owner=-1, group=-1):
    os.chown(write_file(path, IMAGE), owner, group)
    os.chmod(path, mode)
    return path


def get_mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def get_acl(path):
    return subprocess.check_output(["getfacl", "-cnE", path], text=True).split()


def set_acl(*arguments):
    if subprocess.run(["setfacl", *arguments]).returncode:
        pytest.skip("this file system has no ACLs")


def test_read_only_file_is_skipped(tmp_cwd):
    write_source("a.png", 0o444)
    before = read_snapshot(".")
    for mode in "--check", "--in-place":
        (report,) = run_for_reports("compress", ".", mode)
        assert report["status"] == "skipped" and report["message"].startswith("it is read-only;")
    assert read_snapshot(".") == before


def test_foreign_owner_has_its_own_reason_before_the_write(tmp_cwd, monkeypatch):
    write_source("a.png")
    monkeypatch.setattr(os, "geteuid", lambda: os.stat("a.png").st_uid + 1)
    (report,) = kmq.compress_files("a.png", in_place=True)
    assert (report.status, report.reason) == ("skipped", Reason.FOREIGN_OWNER)


@root_only
@pytest.mark.parametrize(
    "prefix",
    [
        pytest.param(
            prefix, marks=requires_command(*prefix, sys.executable, "-c", "import kmq.api")
        )
        for prefix in (AS_NOBODY, ROOTLESS, ["setpriv", "--bounding-set=-chown", "--inh-caps=-all"])
    ],
    ids=["another user", "rootless", "no chown"],
)
def test_file_is_skipped_if_its_owner_cannot_be_preserved(prefix):
    with tempfile.TemporaryDirectory() as directory:  # other users cannot access tmp_path
        os.chmod(directory, 0o777)
        write_source(Path(directory, "a.png"), 0o666, owner=1234)
        before = read_snapshot(directory)
        (report,) = run_for_reports("compress", directory, "--in-place", prefix=prefix)
        assert (report["status"], report["message"]) == ("skipped", "its owner cannot be kept")
        assert read_snapshot(directory) == before
        run_kmq("compress", directory, "--check", prefix=prefix, code=1)


@root_only
@requires_command(*ROOTLESS, "true")
@pytest.mark.parametrize(
    ("source_mode", "expected_mode"), [(0o664, 0o644), (0o640, 0o600), (0o604, 0o600)]
)
def test_output_grants_no_extra_access_if_its_group_cannot_be_set(
    tmp_cwd, source_mode, expected_mode
):
    write_source("src/a.png", source_mode, group=5678)
    os.chown("src", -1, 5678)
    os.chmod("src", 0o750)
    run_kmq("compress", "src", "-o", "out", prefix=ROOTLESS, umask=0)
    assert run_for_statuses("compress", "src", "--in-place", prefix=ROOTLESS) == {
        "a.png": "written"
    }
    assert [get_mode(path) for path in ("src/a.png", "out/a.kmq", "out")] == [
        expected_mode,
        expected_mode,
        0o700,
    ]


def test_output_tree_preserves_modes_and_groups(tmp_cwd):
    group = 5678 if os.geteuid() == 0 else os.getegid()
    write_source("src/private/open/a.png")
    write_source("src/team/b.png", 0o660, group=group)
    os.chown("src/team", -1, group)
    for directory, mode in ("src", 0o755), ("src/private", 0o700), ("src/team", 0o2770):
        os.chmod(directory, mode)
    run_kmq("compress", "src", "-o", "out", umask=0o022)
    run_kmq("decompress", "out", "-o", "back", umask=0o022)
    for root, suffix in ("out", "kmq"), ("back", "png"):
        paths = [root, f"{root}/private", f"{root}/team", f"{root}/team/b.{suffix}"]
        assert list(map(get_mode, paths)) == [0o755, 0o700, 0o2750, 0o640]
        assert [os.stat(path).st_gid for path in paths[2:]] == [group] * 2


def test_output_from_a_private_directory_is_private_in_a_public_one(tmp_cwd):
    write_source("src/a.png")
    os.chmod("src", 0o700)
    os.mkdir("out")
    os.chmod("out", 0o755)
    run_kmq("compress", "src", "-o", "out")
    assert (get_mode("out"), get_mode("out/a.kmq")) == (0o755, 0o600)


@pytest.mark.parametrize("flags", [[], ["-k", 2, "--force"]], ids=["unchanged", "replaced"])
def test_output_becomes_private_when_its_source_does(tmp_cwd, flags):
    run_kmq("compress", write_source("a.png"), umask=0o022)
    run_kmq("compress", write_source("a.png", 0o600), *flags)
    assert get_mode("a.kmq") == 0o600
    run_kmq("compress", write_source("a.png"), "-k", 3, "--force")
    assert get_mode("a.kmq") == 0o600


def test_redirected_stdin_and_plot_reference_restrict_the_output_mode(tmp_cwd):
    with open(write_source("a.png", 0o600), "rb") as file:
        run_kmq("compress", "-", "-o", "a.kmq", stdin=file)
    assert get_mode("a.kmq") == 0o600
    os.chmod("a.kmq", 0o644)
    run_kmq("inspect", "a.kmq", "--against", "a.png", "--plot", "plot.png")
    assert get_mode("plot.png") == 0o600


@requires_program("setfacl")
@pytest.mark.parametrize("acl_entries", [None, "u:4321:r,g::-", "u:4321:-,o::r"])
def test_acl_is_copied_from_the_source_and_not_inherited_from_the_directory(tmp_cwd, acl_entries):
    write_source("src/a.png", 0o640)
    if acl_entries:
        set_acl("-m", acl_entries, "src/a.png")
    os.setxattr("src/a.png", "user.tag", b"red")
    before = get_acl("src/a.png")
    set_acl("-d", "-m", "u:1234:rwx,o::rx", ".", "src")
    run_kmq("compress", "src", "-o", "out")
    assert run_for_statuses("compress", "src", "--in-place") == {"a.png": "written"}
    assert get_acl("src/a.png") == get_acl("out/a.kmq") == before
    assert not any("1234" in entry for entry in get_acl("out"))
    assert os.getxattr("src/a.png", "user.tag") == b"red"


@requires_program("setfacl")
@requires_command(*ROOTLESS, "true")
def test_output_is_private_if_its_acl_cannot_be_set(tmp_cwd):
    set_acl("-m", "u:4321:-", write_source("a.png"))
    run_kmq("compress", "a.png", prefix=ROOTLESS)
    assert get_mode("a.kmq") == 0o600
