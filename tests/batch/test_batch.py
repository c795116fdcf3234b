"""Batch processing of directories and multiple inputs."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    INPUTS,
    encode_image,
    make_photo,
    posix_only,
    read_files,
    read_snapshot,
    run_expecting_error,
    run_for_reports,
    run_for_statuses,
    run_kmq,
    to_rgba,
    write_file,
)

import kmq


@pytest.fixture
def source_tree(tmp_cwd):
    write_file("src/a.png", make_photo(1))
    write_file("src/a.jpg", encode_image(make_photo(2), "JPEG"))
    write_file("src/deep/er/B.PNG", make_photo(3))
    write_file("src/deep/a.png", make_photo(4))
    write_file("src/notes.txt", b"no image")
    write_file("src/.git/hidden.png", make_photo(5))
    write_file("elsewhere/linked.png", make_photo(6))
    if os.name == "posix":
        os.symlink("../elsewhere", "src/link")
    shutil.copy(INPUTS / "multiframe" / "two_tif.tif", "src")


@pytest.mark.parametrize("format", ["kmq", "png"])
def test_compress_mirrors_the_input_tree_and_a_second_run_changes_nothing(source_tree, format):
    first_reports = run_for_reports("compress", "src", "-o", "src/out", "--format", format)
    assert [report["status"] for report in first_reports] == ["written"] * 2 + ["skipped"] + [
        "written"
    ] * 2
    assert "several pages" in first_reports[2]["message"]
    snapshot = read_snapshot("src/out")
    assert set(snapshot) == {
        f"{name}.{format}" for name in ("a.png", "a.jpg", "deep/a", "deep/er/B")
    }
    second_statuses = run_for_statuses("compress", "src", "-o", "src/out", "--format", format)
    assert set(second_statuses.values()) == {"unchanged", "skipped"}
    assert read_snapshot("src/out") == snapshot


def test_decompress_mirrors_the_input_tree(source_tree):
    run_kmq("compress", "src", "-o", "out")
    assert b"4 images: 4 written" in run_kmq("decompress", "out", "-o", "back").stdout
    assert set(read_snapshot("back")) == {"a.png.png", "a.jpg.png", "deep/a.png", "deep/er/B.png"}
    assert (to_rgba("back/deep/a.png") == to_rgba(kmq.compress(make_photo(4)))).all()
    assert set(run_for_statuses("decompress", "out", "-o", "back").values()) == {"unchanged"}
    assert len(run_for_reports("inspect", "out")) == 4


def test_outputs_default_to_the_directory_of_their_input(source_tree):
    run_kmq("compress", "src")
    assert os.path.isfile("src/deep/er/B.kmq")
    assert set(run_for_statuses("compress", "src").values()) == {"unchanged", "skipped"}


def test_multiple_inputs_keep_their_directory_names(source_tree):
    run_kmq("compress", "src/deep", "elsewhere", "src/a.png", "src/a.png", "-o", "out")
    assert set(read_snapshot("out")) == {
        "deep/a.kmq",
        "deep/er/B.kmq",
        "elsewhere/linked.kmq",
        "a.kmq",
    }


def test_output_collision_fails_before_any_write(source_tree):
    line = run_expecting_error(
        "compress", "src/a.jpg", "src/a.png", "src/deep/a.png", "-o", "out", "-f"
    )
    assert "would both be written" in line
    assert not os.path.exists("out")


@pytest.mark.parametrize("pattern", ["deep", "deep/", "deep/*", "src/deep/**", "**/deep", "d??p"])
def test_exclude_applies_to_discovered_and_explicit_inputs(source_tree, pattern):
    files = ["src/a.jpg", "src/a.png"]
    for inputs in ["src"], [*files, "src/deep/a.png"], [*files, "src/deep"]:
        reports = run_for_reports("inspect", *inputs, "--exclude", pattern, "--exclude", "*.tif")
        assert [Path(report["input"]).as_posix() for report in reports] == files


@posix_only
@pytest.mark.parametrize("job_count", [1, 2])
def test_invalid_file_is_reported_and_the_batch_continues(tmp_cwd, job_count):
    write_file("src/1.png", b"broken")
    os.symlink("nowhere", "src/2.png")
    os.mkfifo("src/3.png")
    write_file("src/4.png", make_photo())
    write_file("src/5.png", np.zeros((9, 9), np.uint8))
    statuses = run_for_statuses("compress", "src", "-j", job_count, "--quality", 100, code=3)
    assert list(statuses.values()) == ["error", "error", "error", "unmet", "written"]
    quiet_process = run_kmq("compress", "src", "-q", "-f", code=3)
    assert (quiet_process.stdout, len(quiet_process.stderr.splitlines())) == (b"", 3)


@posix_only
def test_totals_count_every_skipped_path(source_tree):
    for name in "deep/a.CR2", "b.tga", "c.jp2", "d.svg":
        write_file(f"src/{name}", b"an image")
    write_file("src/draft.png", make_photo())
    *lines, totals = run_kmq("compress", "src", "-o", "out", "--exclude", "dr*").stdout.splitlines()
    assert sum(line.startswith(b"skipped") and b"does not read" in line for line in lines) == 4
    assert totals.endswith(b"1 directory link, 1 excluded path, 1 hidden directory, 1 other file")
    assert "deep/a.kmq" in read_snapshot("out")


def test_appledouble_files_are_not_treated_as_images(tmp_cwd):
    write_file("a.png", np.zeros((2, 2), np.uint8))
    write_file("._a.png", b"\0\x05\x16\x07\0\x02\0\0Mac OS X        ")
    assert run_for_statuses("compress", ".", "--check") == {"a.png": "kept"}
    assert run_for_statuses("compress", "._a.png", "--check") == {"._a.png": "skipped"}
    assert run_for_statuses("compress", write_file("._real.png", make_photo())) == {
        "._real.png": "written"
    }


@pytest.mark.parametrize(
    ("first_name", "second_name"), [("Logo", "logo"), ("caf\xe9", "cafe\u0301")]
)
def test_names_equal_after_case_folding_or_normalization_get_distinct_outputs(
    tmp_cwd, first_name, second_name
):
    write_file(f"src/{first_name}.png", make_photo(1))
    write_file(f"src/{second_name}.apng", make_photo(2))
    kmq.compress_files("src", "out")
    assert set(read_snapshot("out")) == {f"{first_name}.png.kmq", f"{second_name}.apng.kmq"}


def test_changed_output_name_reports_the_stale_output(tmp_cwd):
    write_file("src/c.png", make_photo(1))
    assert kmq.compress_files("src", "out")[0].message is None
    write_file("src/c.bmp", encode_image(make_photo(2), "BMP"))
    reports = kmq.compress_files("src", "out")
    assert ["c.kmq is stale" in report.message for report in reports] == [True, True]
    os.remove("src/c.bmp")
    assert "c.png.kmq is stale" in kmq.compress_files("src", "out")[0].message


def test_keep_times_copies_the_source_mtime(tmp_cwd):
    mtime_ns = 1_234_567_890_123_456_700  # Windows counts in steps of 100 ns
    os.utime(
        write_file("src/a.png", encode_image(make_photo(), compress_level=0)),
        ns=(mtime_ns, mtime_ns),
    )
    run_kmq("compress", "src", "-o", "out")
    assert os.stat("out/a.kmq").st_mtime_ns > mtime_ns
    assert kmq.compress_files("src", "out", keep_times=True)[0].status == "unchanged"
    run_kmq("decompress", "out", "-o", "back", "--keep-times")
    kmq.decompress_files("out", "back", format="gif", keep_times=True)
    assert run_for_statuses("compress", "src", "--in-place", "--keep-times", "--quality", 1) == {
        "a.png": "written"
    }
    assert [mtime for _, mtime in read_snapshot(".").values()] == [mtime_ns] * 4


def test_empty_directory_succeeds_with_zero_images(tmp_cwd):
    assert run_kmq("compress", ".").stdout.splitlines() == [b"0 images"]


def test_output_bytes_do_not_depend_on_job_count(tmp_cwd):
    write_file(
        "src/large.png",
        np.random.default_rng(0).integers(0, 9, (1300, 1300, 3), np.uint8).cumsum(1, np.uint8),
    )
    write_file("src/small.png", make_photo())
    for job_count in 1, 2, 5:
        run_kmq("compress", "src", "-o", f"out{job_count}", "-j", job_count)
    assert len(read_files("out1")) == 2
    assert read_files("out1") == read_files("out2") == read_files("out5")


SPECIAL_NAMES = [
    "a b.png",
    "图片.PNG",
    "-dash.png",
    "red\x1b[31m\n.png",
    "back\u202e.png",
    "\udcff\udcfe.png",  # bytes that are not valid UTF-8
    "x" * 251 + ".png",
]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid some of these names")
def test_special_file_names_are_processed_and_escaped_in_output(tmp_cwd):
    for name in SPECIAL_NAMES:
        write_file(name, make_photo())
    write_file("bad\x1b]0;title\a.png", b"broken")
    process = run_kmq("compress", ".", code=3)
    assert len(process.stdout.splitlines()) == len(SPECIAL_NAMES) + 1
    assert (process.stdout + process.stderr).decode().replace("\n", "").isprintable()
    assert [
        report["input"] for report in run_for_reports("compress", "--", *SPECIAL_NAMES)
    ] == SPECIAL_NAMES
    assert all(os.path.isfile(name[:-4] + ".kmq") for name in SPECIAL_NAMES)


def test_python_batch_functions_match_the_cli(source_tree):
    run_kmq("compress", "src", "-o", "by-command", "-k", 8)
    reports = kmq.compress_files("src", "by-python", colors=8)
    assert [report.status for report in reports].count("written") == 4
    assert read_files("by-command") == read_files("by-python")
    reports = kmq.decompress_files(["by-python", "missing.kmq"], "back")
    assert [report.exit_code for report in reports] == [0, 0, 0, 0, 3]
