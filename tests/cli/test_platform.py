"""Platform-dependent behaviour. `make test-windows` and `make test-arm` also run these tests."""

import json
import os
import sys
from pathlib import Path

import pytest
from helpers import (
    CHART,
    ROOT,
    encode_image,
    make_photo,
    read_snapshot,
    run_for_reports,
    run_for_statuses,
    run_kmq,
    to_rgba,
    write_file,
)

import kmq

pytestmark = pytest.mark.platform
windows_only = pytest.mark.skipif(sys.platform != "win32", reason="requires Windows")
NAMES = ["a b.png", "Größe.png", "图片.PNG", "Ελλάδα/😀.png"]


@pytest.mark.parametrize("format", ["kmq", "png", "gif", "webp"])
def test_compress_inspect_and_decompress_round_trip(tmp_cwd, format):
    (compress_report,) = run_for_reports(
        "compress", CHART, "-o", f"é.{format}", "--quality", "0-70"
    )
    (inspect_report,) = run_for_reports("inspect", f"é.{format}", "--against", CHART)
    assert inspect_report["quality"] == compress_report["quality"] >= 70
    run_kmq("compress", f"é.{format}", "-o", "again.kmq", "--quality", 100)
    run_kmq("decompress", "again.kmq", "-o", "back.png")
    assert (to_rgba("back.png") == to_rgba(kmq.compress(f"é.{format}", 256))).all()


def test_pipes_are_binary_safe(tmp_cwd):
    source = encode_image(make_photo())
    assert b"\r\n" in source and b"\x1a" in source  # bytes that a text-mode stream would alter
    assert run_kmq("compress", "-", input=source).stdout == kmq.compress(source).to_bytes()


def test_parallel_batch_handles_unicode_names(tmp_cwd):
    for seed, name in enumerate(NAMES):
        write_file(Path("bilder", name), make_photo(seed))
    reports = run_for_reports("compress", "bilder", "-o", "输出", "-j", 2)
    assert {Path(report["input"]) for report in reports} == {Path("bilder", name) for name in NAMES}
    assert {name: data for name, (data, _) in read_snapshot("输出").items()} == {
        f"{name[:-4]}.kmq": kmq.compress(make_photo(seed)).to_bytes()
        for seed, name in enumerate(NAMES)
    }
    stdout = run_kmq("decompress", "输出", "-o", "zurück", "-j", 2).stdout.decode()
    assert "😀.kmq → zurück" in stdout and "4 images: 4 written" in stdout


def test_names_differing_in_case_collide_on_case_insensitive_file_systems(tmp_cwd):
    names = write_file("a/Logo.png", make_photo(1)), write_file("b/logo.png", make_photo(2))
    if os.path.exists("a/LOGO.png"):
        with pytest.raises(kmq.WriteError, match="would both be written"):
            kmq.compress_files(names, "out", force=True)
        assert sorted(os.listdir()) == ["a", "b"]
    else:
        assert [report.status for report in kmq.compress_files(names, "out")] == ["written"] * 2


def test_in_place_shrinks_every_file_and_check_then_passes(tmp_cwd):
    for seed, name in enumerate(NAMES):
        write_file(name, encode_image(make_photo(seed), compress_level=0))
    write_file("démo.gif", (ROOT / "sample_images" / "typing.gif").read_bytes())
    before, flags = read_snapshot("."), ["--indexed", "-j", 2]
    assert set(run_for_statuses("compress", ".", "--check", *flags, code=1).values()) == {
        "would-change"
    }
    assert read_snapshot(".") == before
    assert set(run_for_statuses("compress", ".", "--in-place", *flags).values()) == {"written"}
    after = read_snapshot(".")
    assert after.keys() == before.keys()
    assert all(len(after[name][0]) < len(before[name][0]) for name in before)
    run_kmq("compress", ".", "--check", *flags)


@windows_only
def test_wildcards_are_expanded_in_inputs_only(tmp_cwd):
    for name in "a.png", "b[1].png", "b1.png", "old.png", "deep/old2.png", "deep/c.png":
        write_file(name, make_photo(size=4))
    statuses = run_for_statuses(
        "compress", "?.png", "b[1].*", "deep", "*.gif", "--exclude", "old*", code=3
    )
    assert statuses == dict.fromkeys(["a.png", "b[1].png", "c.png"], "written") | {"*.gif": "error"}


@windows_only
def test_pool_accepts_more_workers_than_the_windows_wait_limit():
    from kmq.cli.signals import create_worker_pool

    with create_worker_pool(128) as pool:
        assert pool.submit(json.dumps, 1).result() == "1"


@windows_only
def test_locked_file_stays_intact_and_leaves_no_temporary_file(tmp_cwd):
    original = encode_image(make_photo(), compress_level=0)
    with open(write_file("a.png", original), "rb"):
        (report,) = run_for_reports("compress", "a.png", "--in-place", code=3)
    assert report["message"].startswith("cannot rewrite the file")
    assert os.listdir() == ["a.png"] and Path("a.png").read_bytes() == original
