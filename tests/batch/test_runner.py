"""The batch runner respects container limits, read from a mocked cgroup."""

import os
import threading
import time

import numpy as np
import pytest
from helpers import make_photo, read_snapshot, requires_command, run_kmq, write_file

import kmq
from kmq.batch import runner

NO_SHARED_MEMORY = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o ro - /dev/shm && "$@"', "-"]


@pytest.fixture
def measure_concurrency(tmp_cwd, monkeypatch):
    """Return a function that measures peak concurrency on four 4 MP images under a given cgroup."""
    monkeypatch.setattr(runner, "OWN_CGROUPS", "membership")
    monkeypatch.setattr(runner, "CGROUP_ROOT", "groups")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)
    image = write_file("src/0.png", np.zeros((2000, 2000), np.uint8)).read_bytes() + bytes(1 << 16)
    for index in range(4):
        write_file(f"src/{index}.png", image)
    active_threads, thread_counts = set(), []

    def process_file(job, file, size):
        active_threads.add(threading.get_ident())
        time.sleep(0.2)
        thread_counts.append(len(active_threads))
        active_threads.discard(threading.get_ident())
        return job.make_report("written")

    def measure(membership, cgroup_files):
        write_file("membership", membership.encode())
        for name, text in cgroup_files.items():
            write_file(f"groups/{name}", f"{text}\n".encode())
        assert [report.status for report in kmq.compress_files("src")] == ["written"] * 4
        return max(thread_counts)

    monkeypatch.setattr("kmq.batch.convert.CompressJob.process_file", process_file)
    return measure


@pytest.mark.parametrize(
    ("membership", "cgroup_files", "expected"),
    [
        ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, 4),
        ("0::/\n", {"cpu.max": "150000 100000"}, 2),
        ("0::/a/b\n", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("2:cpu,cpuacct:/x\n", {"cpu/cpu.cfs_quota_us": 200, "cpu/cpu.cfs_period_us": 100}, 2),
        ("2:cpu:/\n", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 4),
        ("0::/a\n", {"a/memory.max": 400 << 20}, 1),
        ("4:memory:/x\n", {"memory/memory.limit_in_bytes": 400 << 20}, 1),
        ("0::/\n", {"memory.max": 1 << 20}, 1),
    ],
)
def test_concurrency_respects_cgroup_cpu_and_memory_limits(
    measure_concurrency, membership, cgroup_files, expected
):
    assert measure_concurrency(membership, cgroup_files) == expected


@requires_command(*NO_SHARED_MEMORY, "true")
def test_batch_runs_without_shared_memory(tmp_cwd):
    for seed in range(3):
        write_file(f"src/{seed}.png", make_photo(seed))
    run_kmq("compress", "src", "-o", "out", "-j", 2, prefix=NO_SHARED_MEMORY)
    assert len(read_snapshot("out")) == 3


def test_batch_leaves_no_temporary_files(tmp_cwd):
    for seed in range(3):
        write_file(f"src/{seed}.png", make_photo(seed))
    os.mkdir("tmp")
    process = run_kmq("compress", "src", "-j", 2, env=os.environ | {"TMPDIR": str(tmp_cwd / "tmp")})
    assert (os.listdir("tmp"), process.stderr) == ([], b"")
