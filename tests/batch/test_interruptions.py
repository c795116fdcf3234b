"""Behaviour under real (not mocked) signals, full disks and closed pipes."""

import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from helpers import (
    CAT,
    COMMAND,
    read_snapshot,
    require_platform,
    requires_program,
    run_for_reports,
    run_kmq,
    write_file,
)

require_platform("linux")
ORIGINAL, FILE_COUNT = CAT.read_bytes(), 30


@pytest.fixture
def running_batch(tmp_cwd):
    """Yield the process of a running in-place batch, after its first file has finished."""
    for index in range(FILE_COUNT):
        write_file(f"{index}.png", ORIGINAL)
    with subprocess.Popen(
        [*COMMAND, "compress", ".", "--in-place", "-j", "2"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        process.workers = (
            Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        )
        assert process.workers
        yield process
        process.kill()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def assert_files_are_intact(process):
    """Wait for the workers to exit; assert that each file is the original or the full result."""
    deadline = time.monotonic() + 20
    while any(map(is_running, process.workers)):
        assert time.monotonic() < deadline, "a worker outlived the command"
        time.sleep(0.02)
    contents = {path.read_bytes() for path in Path().glob("*.png")}
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory, "cat.png")
        copy.write_bytes(ORIGINAL)
        subprocess.run([*COMMAND, "compress", copy, "--in-place"], check=True, capture_output=True)
        assert contents == {ORIGINAL, copy.read_bytes()}


@pytest.mark.parametrize(
    ("send_signal", "signal_number"),
    [
        (os.killpg, signal.SIGINT),
        (os.kill, signal.SIGTERM),
        (os.kill, signal.SIGKILL),
    ],
    ids=["ctrl-c", "terminate", "kill"],
)
def test_signal_leaves_files_intact_and_no_temporary_files(
    running_batch, send_signal, signal_number
):
    send_signal(running_batch.pid, signal_number)
    assert running_batch.communicate(timeout=60)[1] == b""
    assert running_batch.returncode == -signal_number
    assert_files_are_intact(running_batch)
    assert len(os.listdir()) == FILE_COUNT


def test_killing_the_process_group_leaves_files_intact(running_batch):
    os.killpg(running_batch.pid, signal.SIGKILL)
    assert_files_are_intact(running_batch)


def test_killed_worker_does_not_stop_the_batch(running_batch):
    os.kill(int(running_batch.workers[-1]), signal.SIGKILL)
    assert running_batch.communicate(timeout=100)[1] == b""
    assert running_batch.returncode == 0
    assert [path.read_bytes() != ORIGINAL for path in Path().glob("*.png")] == [True] * FILE_COUNT


def test_closed_stdout_pipe_exits_without_traceback(running_batch):
    running_batch.stdout.close()
    assert running_batch.stderr.read() == b""
    assert running_batch.wait(60) == 3
    assert_files_are_intact(running_batch)


def test_full_stdout_device_is_an_error():
    with open("/dev/full", "wb") as full_device:
        for arguments in ["compress", CAT, "-o", "-"], ["inspect", CAT]:
            process = subprocess.run(
                [*COMMAND, *arguments], stdout=full_device, stderr=subprocess.PIPE
            )
            assert (process.returncode, process.stderr.count(b"\n")) == (3, 1)
            assert b"no space left" in process.stderr


def assert_writing_fails_cleanly(directory, expected_message, prefix=()):
    before = read_snapshot(directory)
    for flags in [], ["--in-place"]:
        reports = run_for_reports("compress", directory, *flags, code=3, prefix=prefix)
        assert reports
        for report in reports:
            assert expected_message in report["message"]
    assert read_snapshot(directory) == before


def test_full_disk_fails_without_changing_files(tmp_cwd):
    os.mkdir("disk")
    if subprocess.run(
        "mount -t tmpfs -o size=600k none disk", shell=True, capture_output=True
    ).returncode:
        pytest.skip("no permission to mount a tmpfs")
    try:
        write_file("disk/a.png", ORIGINAL)
        write_file("disk/b.png", ORIGINAL)
        disk = os.statvfs("disk")
        write_file("disk/filler", bytes((disk.f_bavail - 1) * disk.f_frsize))
        assert_writing_fails_cleanly("disk", "no space left")
    finally:
        subprocess.run(["umount", "disk"], check=True)


@requires_program("prlimit")
def test_partial_write_fails_without_changing_files(tmp_cwd):
    write_file("a.png", ORIGINAL)
    assert_writing_fails_cleanly(".", "file too large", ["prlimit", "--fsize=2000"])


@requires_program("setpriv")
def test_read_only_and_unreadable_directories_report_permission_errors(tmp_cwd):
    drop_capabilities = [
        "setpriv",
        "--bounding-set=-dac_override,-dac_read_search",
        "--inh-caps=-all",
    ]
    prefix = drop_capabilities * (os.geteuid() == 0)
    write_file("locked/a.png", ORIGINAL).parent.chmod(0o555)
    assert_writing_fails_cleanly("locked", "permission denied", prefix)
    os.chmod("locked", 0)
    assert b"locked: permission denied" in run_kmq("compress", ".", code=3, prefix=prefix).stderr
    os.chmod("locked", 0o755)
