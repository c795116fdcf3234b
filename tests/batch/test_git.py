"""Directory walks apply git's ignore rules or fail, and never run a repository's commands."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import (
    make_screenshot,
    posix_only,
    requires_program,
    run_expecting_error,
    run_for_statuses,
    run_git,
    run_kmq,
    write_file,
)

pytestmark = requires_program("git")
SCREENSHOT_PNG = make_screenshot()


@pytest.fixture
def repository(tmp_cwd):
    for name in "a.png", "build/ignored.png":
        write_file(name, SCREENSHOT_PNG)
    write_file(".gitignore", b"/build\n*.tmp.png")
    run_git("init")
    run_git("add", ".")
    run_git("commit", "-m", "Add images")
    return tmp_cwd


def write_marker_script(path):
    """Write a script that creates the file `marker` when it runs, and return that file's path."""
    marker = Path("marker").resolve()
    write_file(path, f"#!/bin/sh\n: > '{marker}'\nexit 1\n".encode()).chmod(0o755)
    return marker


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        ("missing gitdir", "not a git repository"),
        ("damaged index", "index file"),
        ("damaged config", "bad config"),
        ("no git", "git is not on PATH"),
    ],
)
def test_git_failure_stops_the_run_before_any_change(
    repository, monkeypatch, fault, expected_message
):
    if fault == "missing gitdir":
        Path(".git").rename(".moved")
        write_file(".git", b"gitdir: missing")
    elif fault == "no git":
        monkeypatch.setenv("PATH", "")
    else:
        write_file(".git/" + fault.removeprefix("damaged "), b"[junk" * 9)
    message = run_expecting_error("compress", ".", "--in-place")
    assert expected_message in message and "--no-ignore" in message
    assert Path("a.png").read_bytes() == Path("build/ignored.png").read_bytes() == SCREENSHOT_PNG
    assert set(run_for_statuses("compress", ".", "--check", "--no-ignore", code=1)) == {
        "a.png",
        "ignored.png",
    }


@pytest.mark.parametrize("directory", [".hg", "other"])
def test_git_is_not_needed_outside_a_git_repository(tmp_cwd, monkeypatch, directory):
    write_file("a.png", SCREENSHOT_PNG)
    os.mkdir(directory)
    monkeypatch.setenv("PATH", "")
    assert run_for_statuses("compress", ".", "--in-place") == {"a.png": "written"}


def test_named_directory_with_only_ignored_files_is_not_treated_as_ignored(repository):
    write_file("new/b.tmp.png", SCREENSHOT_PNG)
    assert run_for_statuses("compress", "new", "--check") == {}
    assert run_for_statuses("compress", "build", "--check", code=1) == {
        "ignored.png": "would-change"
    }


@pytest.mark.parametrize("setting", ["core.worktree=..", "core.bare=true"])
def test_repository_config_does_not_redirect_the_query(repository, setting):
    write_file("inner/b.tmp.png", SCREENSHOT_PNG)
    run_git("config", *setting.replace("..", "../inner").split("="))
    assert run_for_statuses("compress", ".", "--check", code=1) == {"a.png": "would-change"}


def test_submodule_is_counted_and_processed_only_when_named(repository):
    run_git("submodule", "add", repository, "vendor/library")
    for flags in [], ["--no-ignore"]:
        output = run_kmq("compress", "vendor", "--check", *flags).stdout
        assert b"0 images; passed over 1 submodule" in output
    assert run_for_statuses("compress", "vendor/library", "--check", code=1) == {
        "a.png": "would-change"
    }


@posix_only
def test_partial_clone_does_not_fetch_a_missing_gitignore(repository, tmp_path_factory):
    write_file("docs/.gitignore", b"*.png")
    run_git("add", ".")
    run_git("commit", "-m", "Ignore images")
    run_git("config", "uploadpack.allowFilter", "true")
    clone = tmp_path_factory.mktemp("clone")
    environment = {name: value for name, value in os.environ.items() if "LAZY_FETCH" not in name}
    run_git("clone", "--filter=blob:none", "--sparse", repository.as_uri(), clone, env=environment)
    write_file(clone / "docs/b.png", SCREENSHOT_PNG)
    marker = write_marker_script("upload-pack")
    run_git("config", "remote.origin.uploadpack", repository / "upload-pack", cwd=clone)
    assert "--no-ignore" in run_expecting_error("compress", clone, "--in-place", env=environment)
    assert not marker.exists()
    assert (clone / "docs/b.png").read_bytes() == SCREENSHOT_PNG


@posix_only
@pytest.mark.parametrize("key", ["core.fsmonitor", "core.pager", "pager.ls-files"])
def test_command_in_repository_config_is_not_run(repository, key):
    marker = write_marker_script("script")
    run_git("config", key, repository / "script")
    assert run_for_statuses("compress", ".", "--check", code=1) == {"a.png": "would-change"}
    assert not marker.exists()


@posix_only
def test_git_executable_in_the_checkout_is_not_run(repository, monkeypatch):
    monkeypatch.setenv("PATH", f".::{os.path.dirname(shutil.which('git'))}")
    marker = write_marker_script("git")
    assert run_for_statuses("compress", ".", "--check", code=1) == {"a.png": "would-change"}
    assert not marker.exists()
