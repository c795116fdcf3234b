"""`--in-place` and `--check`: which files are rewritten, and what a rewrite preserves."""

import os
import shutil

import numpy as np
import pytest
from helpers import (
    CAT,
    INPUTS,
    LOGO,
    SCREENSHOT,
    encode_image,
    insert_chunks,
    make_chunk,
    make_exif_with_gps,
    make_indexed_pixels,
    make_photo,
    parse_chunks,
    posix_only,
    read_snapshot,
    run_for_reports,
    run_for_statuses,
    run_kmq,
    to_rgba,
    write_file,
)
from PIL import Image, ImageOps

import kmq


@pytest.fixture
def repository(tmp_cwd):
    for path in CAT, LOGO, SCREENSHOT, INPUTS / "rgba16.png", INPUTS / "multiframe" / "two_png.png":
        shutil.copyfile(path, path.name)
    write_file("indexed.png", encode_image(Image.open(CAT).quantize(), compress_level=0))
    write_file("noise.png", np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    write_file("tiny.png", np.zeros((2, 2), np.uint8))
    write_file("photo.jpg", encode_image(make_photo(), "JPEG"))
    write_file("misnamed.png", encode_image(make_photo(), "JPEG"))


def test_check_fails_before_in_place_and_passes_after(repository):
    before = read_snapshot(".")
    stdout = run_kmq("compress", ".", "--check", "-q", code=1).stdout.decode()
    assert [line.split()[1][2:] for line in stdout.splitlines()] == [
        "cat.png",
        "logo.png",
        "screenshot.png",
    ]
    assert read_snapshot(".") == before

    statuses = run_for_statuses("compress", ".", "--in-place")
    assert [name for name in statuses if statuses[name] == "kept"] == [
        "noise.png",
        "rgba16.png",
        "tiny.png",
    ]
    after = read_snapshot(".")
    for name, (data, _) in before.items():
        if statuses[name] == "written":
            assert len(after[name][0]) < len(data)
            assert (
                run_for_reports("inspect", name, "--against", CAT.with_name(name))[0]["quality"]
                >= 80
            )
        else:
            assert after[name] == before[name]

    run_kmq("compress", ".", "--check")
    run_kmq("compress", ".", "--in-place")
    assert read_snapshot(".") == after


def test_low_color_images_are_rewritten_losslessly_unless_quality_is_set(tmp_cwd):
    gray = np.asarray(Image.open(CAT).convert("L"))
    for name, pixels in (
        ("grey.png", gray),
        ("art.png", make_indexed_pixels(0, 200, (80, 80), alpha=True)),
    ):
        before = to_rgba(write_file(name, encode_image(pixels, compress_level=0)))
        assert run_for_statuses("compress", name, "--in-place") == {name: "written"}
        assert (to_rgba(name) == before).all()
    (report,) = run_for_reports(
        "compress", write_file("grey.png", gray), "--in-place", "--quality", 70
    )
    assert 70 <= report["quality"] < 75


def test_colors_respects_min_quality_and_max_size_can_be_unmet(tmp_cwd):
    shutil.copyfile(CAT, "cat.png")
    assert run_for_statuses("compress", "cat.png", "--in-place", "-k", 4) == {"cat.png": "kept"}
    assert run_for_statuses("compress", "cat.png", "--in-place", "--max-size", 2000, code=1) == {
        "cat.png": "unmet"
    }


@posix_only
def test_permissions_owner_and_symlinks_are_kept(tmp_cwd):
    write_file("real/a.png", SCREENSHOT.read_bytes()).chmod(0o640)
    if os.geteuid() == 0:
        os.chown("real/a.png", 1234, 5678)
    os.symlink("real/a.png", "link.png")
    before = os.stat("real/a.png")
    assert run_for_statuses("compress", "link.png", "--in-place") == {"link.png": "written"}
    after = os.stat("real/a.png")
    assert os.path.islink("link.png")
    assert after.st_size < before.st_size
    assert (after.st_mode, after.st_uid, after.st_gid) == (
        before.st_mode,
        before.st_uid,
        before.st_gid,
    )
    assert run_for_statuses("compress", ".", "--check") == {"a.png": "skipped"}


@posix_only
def test_symlink_is_followed_only_when_named(tmp_cwd):
    for name in "site/vendor/a.png", "site/.cache/b.png", "outside.png":
        write_file(name, SCREENSHOT.read_bytes())
        os.symlink(tmp_cwd / name, f"site/to-{os.path.basename(name)}")
    os.symlink("nowhere", "site/broken.png")
    before = read_snapshot(".")
    for mode in "--check", "--in-place":
        reports = run_for_reports("compress", "site", mode, "--exclude", "vendor")
        assert [(report["status"], "symlink" in report["message"]) for report in reports] == [
            ("skipped", True)
        ] * 4
    assert read_snapshot(".") == before
    statuses = run_for_statuses(
        "compress", "site", "site/to-outside.png", "--in-place", "--exclude", "vendor"
    )
    assert [name for name in statuses if statuses[name] == "written"] == ["to-outside.png"]


def make_padded_png(pixels, saving, total=0):
    """Return a PNG that a lossless rewrite shrinks by `saving` bytes, padded to `total` bytes."""
    path = write_file(
        "a.png",
        encode_image(pixels)[:-12] + make_chunk(b"iDOT", bytes(999)) + make_chunk(b"IEND", b""),
    )
    kmq.compress_files(path, in_place=True)
    optimized = path.read_bytes()
    original = encode_image(pixels)
    original = (
        original[:-12]
        + make_chunk(b"iDOT", bytes(len(optimized) + saving - len(original) - 12))
        + original[-12:]
    )
    return original + bytes(max(0, total - len(original)))


@pytest.mark.parametrize(
    ("saving", "total", "status"),
    [
        (255, 0, "kept"),
        (256, 0, "would-change"),
        (999, 20_000, "kept"),
        (1000, 20_000, "would-change"),
    ],
)
def test_rewrite_must_save_five_percent_and_256_bytes(tmp_cwd, saving, total, status):
    write_file("a.png", make_padded_png(make_indexed_pixels(0, 2, (8, 8)), saving, total))
    assert [report.status for report in kmq.compress_files("a.png", check=True)] == [status]


def test_small_saving_is_written_when_max_size_requires_it(tmp_cwd):
    size = (
        write_file("a.png", make_padded_png(make_indexed_pixels(0, 2, (8, 8)), 100)).stat().st_size
    )
    assert kmq.compress_files("a.png", in_place=True, max_size=size)[0].status == "kept"
    assert kmq.compress_files("a.png", in_place=True, max_size=size - 1)[0].status == "written"


def test_max_size_applies_to_files_that_cannot_be_rewritten(repository):
    write_file("layers.png", insert_chunks(SCREENSHOT.read_bytes(), (b"mkBF", b"layers")))
    os.chmod("logo.png", 0o444)
    names = ["indexed.png", "rgba16.png", "two_png.png", "layers.png", "noise.png", "logo.png"]
    before = read_snapshot(".")
    for mode in "--check", "--in-place":
        statuses = run_for_statuses("compress", *names, "photo.jpg", mode, "--max-size", 60, code=1)
        assert statuses == dict.fromkeys([*names, "photo.jpg"], "unmet")
    assert read_snapshot(".") == before
    run_kmq("compress", "indexed.png", "--check", "--max-size", os.path.getsize("indexed.png"))


@pytest.mark.parametrize("edit", ["overwrite", "replace", "remove", "chmod"])
def test_concurrent_edit_is_not_overwritten(tmp_cwd, monkeypatch, edit):
    path = write_file("a.png", SCREENSHOT.read_bytes())
    original_stat, expected_snapshot = path.stat(), {}

    def edit_during_fsync(_):
        if edit == "overwrite":  # of the same size, within one tick of a coarse clock
            path.write_bytes(bytes(original_stat.st_size))
            os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
        elif edit == "replace":
            write_file("b.png", b"new work").replace(path)
        elif edit == "remove":
            path.unlink()
        else:
            path.chmod(0o400)
        expected_snapshot.update(
            {name: data for name, data in read_snapshot(".").items() if name == "a.png"}
        )

    monkeypatch.setattr(os, "fsync", edit_during_fsync)
    assert kmq.compress_files(path, in_place=True)[0].status == "error"
    assert read_snapshot(".") == expected_snapshot


@pytest.mark.parametrize("strip", [False, True])
def test_text_and_exif_are_kept_unless_stripped_and_orientation_is_preserved(tmp_cwd, strip):
    extra_chunks = {b"tEXt": b"mxfile\0<diagram/>", b"edIt": b"an editor's source"}
    data = insert_chunks(
        encode_image(to_rgba(CAT), exif=make_exif_with_gps(6), dpi=(72, 144)), *extra_chunks.items()
    )
    trailing_chunk = make_chunk(b"iTXt", b"Note\0\0\0\0\0after the pixels")
    path = write_file("a.png", data[:-12] + trailing_chunk + data[-12:])
    expected_pixels = to_rgba(ImageOps.exif_transpose(Image.open(path)))
    run_kmq("compress", path, "--in-place", *["--strip"] * strip)
    chunks = parse_chunks(path.read_bytes())
    assert chunks[b"IHDR"][9] == 3
    for name in *extra_chunks, b"eXIf":
        assert chunks.get(name) == (None if strip else parse_chunks(data)[name])
    assert (trailing_chunk in path.read_bytes()) != strip
    assert (
        np.abs(
            to_rgba(ImageOps.exif_transpose(Image.open(path))) - expected_pixels.astype(int)
        ).mean()
        < 4
    )


def test_unsafe_to_copy_chunk_blocks_a_rewrite_unless_stripped(tmp_cwd):
    write_file("layers.png", insert_chunks(SCREENSHOT.read_bytes(), (b"mkBF", b"layers")))
    assert "mkBF" in run_for_reports("compress", "layers.png", "--in-place")[0]["message"]
    assert run_for_statuses("compress", "layers.png", "--in-place", "--strip") == {
        "layers.png": "written"
    }


def test_check_reports_a_corrupt_png_as_an_error(tmp_cwd):
    write_file("a.png", SCREENSHOT.read_bytes()[:-50])
    write_file("b.png", b"text")
    assert [report.status for report in kmq.compress_files(".", check=True)] == ["error", "error"]
