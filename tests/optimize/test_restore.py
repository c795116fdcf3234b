"""The backup store and `kmq restore`."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from animations import TYPING
from helpers import (
    encode_image,
    insert_chunks,
    make_indexed_pixels,
    make_photo,
    make_screenshot,
    posix_only,
    read_files,
    run_for_reports,
    run_for_statuses,
    run_kmq,
    write_file,
)

import kmq

ORIGINAL = make_screenshot()
DAY_SECONDS = 86_400


def write_variant(path, comment):
    """Write an image that `--strip` makes identical to the other variants, and return its bytes."""
    return write_file(path, insert_chunks(ORIGINAL, (b"tEXt", b"Comment\0" + comment))).read_bytes()


def list_entries(backup_directory):
    return sorted(backup_directory.glob("*/*"))


def restore_for_statuses(inputs="."):
    """Restore `inputs`, and return a map from file name to status."""
    return {Path(report.input).name: report.status for report in kmq.restore_files(inputs)}


@pytest.fixture
def rewritten_path(tmp_cwd):
    path = write_file("a.png", ORIGINAL)
    assert kmq.compress_files(path, in_place=True)[0].quality < 100
    return path


def test_restore_returns_every_byte_of_a_directory(tmp_cwd):
    write_variant("site/lossy.png", b"text")
    write_file(
        "site/lossless.png", encode_image(make_indexed_pixels(0, 9, (60, 60)), compress_level=0)
    )
    write_file("site/node_modules/typing.gif", TYPING.read_bytes())
    write_file("site/.hidden/named.png", ORIGINAL)
    write_variant("site/tests/data.png", b"only stripped")
    write_file("site/photo.jpg", encode_image(make_photo(), "JPEG"))
    originals = read_files()
    run_kmq("compress", "site", "site/.hidden", "--in-place", "--indexed", "--strip", "--no-ignore")
    assert [name for name, data in read_files().items() if data == originals[name]] == [
        "site/photo.jpg"
    ]
    assert b"6 images: 5 restored, 1 skipped" in run_kmq("restore", "site").stdout
    assert read_files() == originals
    assert set(run_for_statuses("restore", "site").values()) == {"unchanged", "skipped"}


def test_restore_survives_a_rename_and_several_rewrites(tmp_cwd):
    original = write_variant("a.png", b"text")
    for options in {"quality": 100}, {"quality": 80}, {"resize": "200x"}, {"strip": True}:
        assert kmq.compress_files(".", in_place=True, **options)[0].status == "written"
        (path,) = tmp_cwd.iterdir()
        path = path.rename("x" + path.name)
    (report,) = run_for_reports("restore", path)
    assert (report["status"], report["output_bytes"]) == ("restored", len(original))
    assert path.read_bytes() == original


@pytest.mark.parametrize("operation", ["none", "rename", "swap", "copy tree"])
def test_identical_results_get_their_own_originals(tmp_cwd, operation):
    expected = {name: write_variant(f"site/{name}", name.encode()) for name in ("a.png", "b.png")}
    kmq.compress_files("site", in_place=True, strip=True)
    assert len(set(read_files("site").values())) == 1
    if operation == "copy tree":
        shutil.copytree(Path("site").rename("moved"), "site2")
    elif operation != "none":
        renames = ["ac"] if operation == "rename" else ["ac", "ba", "cb"]
        for old, new in renames:
            os.rename(f"site/{old}.png", f"site/{new}.png")
            expected[f"{new}.png"] = expected.pop(f"{old}.png")
    directory = "site2" if operation == "copy tree" else "site"
    kmq.restore_files(directory)
    assert read_files(directory) == expected


def test_ambiguous_original_is_reported_and_not_guessed(tmp_cwd):
    for name in "a.png", "b.png":
        write_variant(name, name.encode())
    kmq.compress_files(".", in_place=True, strip=True)
    shutil.copyfile("a.png", "c.png")
    (report,) = run_for_reports("restore", "c.png", code=3)
    assert "several originals" in report["message"] and "b.png" in report["message"]
    assert Path("c.png").read_bytes() == Path("a.png").read_bytes()


def test_older_file_with_the_contents_of_a_result_is_not_restored(tmp_cwd):
    write_file("tests/clean.png", ORIGINAL)
    write_file("clean.png", ORIGINAL)
    write_variant("tests/with_text.png", b"text")
    originals = read_files()
    run_kmq("compress", "tests", "--in-place", "--strip")
    assert Path("tests/with_text.png").read_bytes() == ORIGINAL
    run_kmq("compress", "clean.png", "--in-place")
    kmq.restore_files(".")
    assert read_files() == originals


def test_edited_file_is_reported_and_not_restored(rewritten_path):
    edited = write_file(rewritten_path, rewritten_path.read_bytes() + b"edit").read_bytes()
    assert b"edited after" in run_kmq("restore", ".", code=1).stderr
    assert rewritten_path.read_bytes() == edited


def test_file_without_backup_fails_only_if_named_or_lossy(tmp_cwd, backup_directory):
    write_file("lossy.png", ORIGINAL)
    assert b"undo" not in run_kmq("compress", ".", "--in-place", "--no-backup").stdout
    write_file("untouched.png", ORIGINAL)
    run_kmq("compress", ".", "--check", code=1)
    assert not backup_directory.exists()
    assert run_for_statuses("restore", ".", code=1) == {
        "lossy.png": "unmet",
        "untouched.png": "skipped",
    }
    assert run_for_statuses("restore", "untouched.png", code=1) == {"untouched.png": "unmet"}
    assert run_for_statuses("restore", "missing.png", code=3) == {"missing.png": "error"}


@pytest.mark.parametrize("damage", ["truncate", "flip", "empty"])
def test_damaged_backup_is_an_error_and_changes_nothing(rewritten_path, backup_directory, damage):
    (entry,) = list_entries(backup_directory)
    data, expected = entry.read_bytes(), rewritten_path.read_bytes()
    entry.write_bytes({"truncate": data[:-1], "flip": data[:-1] + b"x", "empty": b""}[damage])
    assert b"backup is damaged" in run_kmq("restore", ".", code=3).stderr
    assert rewritten_path.read_bytes() == expected


@posix_only
def test_store_is_private_and_restore_keeps_permissions(rewritten_path, backup_directory):
    paths = [backup_directory, *backup_directory.rglob("*")]
    assert sorted(path.stat().st_mode & 0o777 for path in paths) == [0o600, 0o600, 0o700, 0o700]
    rewritten_path.chmod(0o440)
    assert restore_for_statuses() == {"a.png": "unmet"}
    rewritten_path.chmod(0o640)
    assert restore_for_statuses() == {"a.png": "restored"}
    assert rewritten_path.stat().st_mode & 0o777 == 0o640


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="changes a file's owner")
def test_shard_of_another_user_is_not_trusted(rewritten_path, backup_directory):
    os.chown(list_entries(backup_directory)[0].parent, 1234, -1)
    assert restore_for_statuses() == {"a.png": "unmet"}


@posix_only
@pytest.mark.parametrize("inputs", [["."], ["--", "-b c.png"], ["a.png", "./-b c.png"]], ids=str)
def test_undo_hint_restores_this_run_only(rewritten_path, inputs):
    write_file("-b c.png", ORIGINAL)
    expected = read_files()
    hint = run_kmq("compress", "--in-place", *inputs).stdout.decode().splitlines()[-1]
    assert read_files() != expected
    run_kmq(*shlex.split(hint.partition("to undo: kmq ")[2]))
    assert read_files() == expected


def test_unwritable_store_warns_once_and_the_run_continues(tmp_cwd, monkeypatch):
    monkeypatch.setenv("KMQ_BACKUP_DIR", str(write_file("file", b"") / "backups"))
    for name in "a.png", "b.png", "python/c.png", "python/d.png":
        write_file(name, ORIGINAL)
    process = run_kmq("compress", "a.png", "b.png", "--in-place")
    assert b"2 written" in process.stdout and b"undo" not in process.stdout
    (warning,) = process.stderr.splitlines()
    assert b"cannot store backups" in warning
    with pytest.warns(RuntimeWarning, match="cannot store backups") as warnings:
        kmq.compress_files("python", in_place=True)
    assert len(warnings) == 1


@posix_only
@pytest.mark.parametrize(("mode", "expected_code"), [("--check", 1), ("--in-place", 0)])
def test_user_without_home_directory_needs_no_cache_or_store(tmp_cwd, mode, expected_code):
    write_file("a.png", ORIGINAL)
    script = "import pwd; pwd.getpwuid = {}.__getitem__; from kmq.__main__ import main; main()"
    process = subprocess.run(
        [sys.executable, "-c", script, "compress", ".", mode], env={}, capture_output=True
    )
    assert (process.returncode, os.listdir()) == (expected_code, ["a.png"])
    assert process.stderr.count(b"\n") == process.stderr.count(b"no home") == (mode != "--check")


@pytest.mark.parametrize(
    ("max_bytes", "expected_names"),
    [(2**30, {"0", "10", "80", "new"}), (1, {"0", "new"})],
    ids=["age limit", "size limit"],
)
def test_eviction_keeps_recent_entries_and_unrelated_files(
    tmp_cwd, backup_directory, monkeypatch, max_bytes, expected_names
):
    save_times = {}
    for age_days in 0, 10, 80, 100:
        write_variant(f"{age_days}.png", b"%d" % age_days)
        kmq.compress_files(".", in_place=True)
        (entry,) = set(list_entries(backup_directory)) - set(save_times)
        save_times[entry] = time.time() - age_days * DAY_SECONDS
    foreign_file = write_file(entry.with_name("notes.txt"), b"not an entry")
    stale_file = write_file(entry.with_name(".kmq-0123456789abcdef.tmp"), b"interrupted")
    for path, save_time in (save_times | {foreign_file: 0, stale_file: save_times[entry]}).items():
        os.utime(path, (save_time, save_time))
    monkeypatch.setattr("kmq.optimize.backup.MAX_STORE_BYTES", max_bytes)
    os.utime(backup_directory / "last-pruned", (0, 0))
    write_variant("new.png", b"new")
    kmq.compress_files(".", in_place=True)
    restored = {name for name, status in restore_for_statuses().items() if status == "restored"}
    assert restored == {f"{name}.png" for name in expected_names}
    assert (foreign_file.exists(), stale_file.exists()) == (True, False)


@pytest.mark.parametrize(
    ("elapsed_seconds", "trigger_bytes", "is_evicted"),
    [(60, 2**26, False), (4000, 2**26, True), (-DAY_SECONDS, 2**26, True), (60, 1, True)],
    ids=["pruned recently", "interval elapsed", "clock set back", "large run"],
)
def test_store_is_pruned_hourly_or_after_a_large_run(
    rewritten_path, backup_directory, monkeypatch, elapsed_seconds, trigger_bytes, is_evicted
):
    (expired_entry,) = list_entries(backup_directory)
    os.utime(expired_entry, (0, 0))
    os.utime(backup_directory / "last-pruned", (time.time() - elapsed_seconds,) * 2)
    monkeypatch.setattr("kmq.optimize.backup._PRUNE_TRIGGER_BYTES", trigger_bytes)
    write_variant("new.png", b"new")
    kmq.compress_files("new.png", in_place=True)
    assert expired_entry.exists() != is_evicted


def test_concurrent_runs_share_the_store(tmp_cwd):
    for index in range(12):
        write_variant(f"{index % 3}/{index}.png", b"%d" % index)
    originals = read_files()
    with ThreadPoolExecutor(3) as pool:
        processes = list(
            pool.map(lambda name: run_kmq("compress", name, "--in-place", "--strip"), "012")
        )
    assert [process.stderr for process in processes] == [b""] * 3
    assert set(restore_for_statuses().values()) == {"restored"}
    assert read_files() == originals
