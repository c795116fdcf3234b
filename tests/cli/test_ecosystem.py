"""Integration with terminals, shells, pre-commit and third-party executors."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path

import pytest
import yaml
from helpers import (
    CAT,
    COMMAND,
    ROOT,
    SCREENSHOT,
    make_photo,
    read_snapshot,
    requires_program,
    run_kmq,
    write_file,
)

import kmq


def run_in_terminal(*arguments, **environment):
    """Run the CLI on a pseudo-terminal, and return its combined stdout and stderr."""
    termios = pytest.importorskip("termios")
    master_fd, slave_fd = os.openpty()
    termios.tcsetwinsize(slave_fd, (24, 100))
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | environment
    with subprocess.Popen(
        [*COMMAND, *map(str, arguments)], stdout=slave_fd, stderr=slave_fd, env=environment
    ):
        os.close(slave_fd)
        output = b""
        with suppress(OSError):
            while chunk := os.read(master_fd, 65536):
                output += chunk
    os.close(master_fd)
    return output


def test_swatches_require_a_terminal_and_respect_no_color(tmp_cwd):
    kmq.compress(CAT).save("cat.kmq")
    assert run_in_terminal("inspect", "cat.kmq").count(b"\x1b[48;2;") == 16
    assert b"\x1b" not in run_in_terminal("inspect", "cat.kmq", NO_COLOR="1")
    assert b"\x1b" not in run_kmq("inspect", "cat.kmq").stdout


def test_image_bytes_are_not_written_to_a_terminal():
    assert b"is a terminal" in run_in_terminal("compress", CAT, "-o", "-")


def test_long_batch_shows_progress_on_a_terminal(tmp_cwd):
    for index in range(16):
        write_file(f"{index}.png", CAT.read_bytes())
    assert b"/16 [" in run_in_terminal("compress", ".", "--check", "--effort", "max", "-j", 1)


def test_shell_completion_supports_zsh_and_bash():
    script = run_kmq(env=os.environ | {"_KMQ_COMPLETE": "zsh_source"}).stdout
    assert b"compdef" in script
    completion_variables = {
        "_KMQ_COMPLETE": "bash_complete",
        "COMP_WORDS": "kmq compress --effort m",
        "COMP_CWORD": "3",
    }
    assert run_kmq(env=os.environ | completion_variables).stdout.split() == [b"plain,max"]


@requires_program("git")
def test_pre_commit_hooks_fail_until_files_are_optimized(tmp_cwd):
    """Run the published hooks against this build of kmq instead of a fresh installation."""
    manifest = ROOT / ".pre-commit-hooks.yaml"
    hooks = [hook | {"language": "system"} for hook in yaml.safe_load(manifest.read_text())]
    Path(".pre-commit-config.yaml").write_text(
        yaml.dump({"repos": [{"repo": "local", "hooks": hooks}]})
    )
    shutil.copyfile(SCREENSHOT, "-shot.png")
    subprocess.run("git init -q . && git add .", shell=True, check=True)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PRE_COMMIT_HOME": str(tmp_cwd / ".cache")}

    def run_pre_commit(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "pre_commit", *arguments], env=environment
        ).returncode

    assert run_pre_commit("validate-manifest", manifest) == 0
    assert [
        run_pre_commit("run", hook, "-a") for hook in ("kmq-check", "kmq", "kmq-check", "kmq")
    ] == [
        1,
        1,
        0,
        0,
    ]
    assert os.path.getsize("-shot.png") < SCREENSHOT.stat().st_size / 2

    shutil.copyfile(ROOT / "sample_images" / "typing.gif", "demo.GIF")
    subprocess.run("git add demo.GIF", shell=True, check=True)
    hooks = "kmq-check", "kmq-check-indexed", "kmq-indexed", "kmq-check-indexed", "kmq-indexed"
    assert [run_pre_commit("run", hook, "-a") for hook in hooks] == [0, 1, 1, 0, 0]


def assert_executor_runs_batch(executor, tmp_cwd):
    for seed in range(6):
        write_file(tmp_cwd / "work" / "src" / f"{seed}.png", make_photo(seed))
    write_file(tmp_cwd / "work" / "src" / "bad.png", b"broken")
    os.chdir(tmp_cwd / "work")  # the workers started in another directory
    for status in "written", "unchanged":
        reports = kmq.compress_files("src", "out", colors=8, executor=executor)
        assert [report.status for report in reports] == [status] * 6 + ["error"]
    assert read_snapshot("out")["3.kmq"][0] == kmq.compress(make_photo(3), 8).to_bytes()


def test_batch_runs_on_a_process_pool(tmp_cwd):
    with ProcessPoolExecutor(2, get_context("spawn")) as executor:
        assert_executor_runs_batch(executor, tmp_cwd)


def test_batch_runs_on_a_dask_cluster(tmp_cwd):
    distributed = pytest.importorskip("distributed")
    cluster = distributed.LocalCluster(
        host="127.0.0.1", n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0"
    )
    with cluster, distributed.Client(cluster) as client:
        assert_executor_runs_batch(client.get_executor(), tmp_cwd)
