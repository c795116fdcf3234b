"""`--check` fails for every image that violates a limit, and lists only what fails."""

import re

import pytest
import yaml
from helpers import (
    ROOT,
    encode_image,
    make_photo,
    make_screenshot,
    read_files,
    run_for_reports,
    run_for_statuses,
    run_kmq,
    write_file,
)
from PIL import Image

import kmq
from kmq.batch.in_place import CHECKED_SUFFIXES

PIXELS = make_photo()[:32]  # 64×32
FORMATS = ["jpeg", "webp", "avif"]


def check_file(path, **options):
    (report,) = kmq.compress_files(path, check=True, **options)
    return report


@pytest.mark.parametrize("mode", ["check", "in_place"])
@pytest.mark.parametrize("format", [*FORMATS, "gif"])
@pytest.mark.parametrize(
    ("options", "expected_cause"),
    [
        ({"max_size": 100}, "over the limit of 100"),
        ({"resize": "63x"}, "64×32 is larger than --resize allows"),
        ({"strip": True}, "it has metadata"),
    ],
    ids=["max_size", "resize", "strip"],
)
def test_violation_is_unmet_and_the_file_is_unchanged(
    tmp_cwd, mode, format, options, expected_cause
):
    exif = Image.Exif()
    exif[271] = "Camera"
    write_file(f"a.{format}", encode_image(PIXELS, format, exif=exif, comment=b"text"))
    originals = read_files()
    (report,) = kmq.compress_files(".", **{mode: True}, **options)
    assert (report.status, report.exit_code) == ("unmet", 1)
    assert expected_cause in report.message
    assert read_files() == originals


@pytest.mark.parametrize("format", [*FORMATS, "gif"])
def test_file_exactly_at_the_limits_passes(tmp_cwd, format):
    path = write_file(f"a.{format}", encode_image(PIXELS, format))
    report = check_file(path, max_size=path.stat().st_size, resize="64x32", strip=True)
    assert report.status == "skipped"


@pytest.mark.parametrize("format", FORMATS)
def test_orientation_decides_the_size_and_is_not_metadata(tmp_cwd, format):
    exif = Image.Exif()
    exif[274] = 6
    path = write_file(f"a.{format}", encode_image(PIXELS, format, exif=exif))
    assert check_file(path, resize="32x", strip=True).status == "skipped"
    assert check_file(path, resize="x32").message.startswith("32×64 is larger")


def test_gps_position_is_reported(tmp_cwd):
    exif = Image.Exif()
    exif.get_ifd(0x8825)[2] = (48.0, 51.0, 0.0)
    path = write_file("a.jpg", encode_image(PIXELS, "JPEG", exif=exif))
    assert "EXIF, GPS position" in check_file(path, strip=True).message


def test_data_is_exempt_from_resize_and_misnamed_files_are_not(tmp_cwd):
    for name in "tests/expected.jpg", "misnamed.png":
        write_file(name, encode_image(PIXELS, "JPEG"))
    assert run_for_statuses("compress", ".", "--check", "--resize", "9x", code=1) == {
        "expected.jpg": "skipped",
        "misnamed.png": "unmet",
    }


def test_unreadable_file_cannot_pass_a_limit(tmp_cwd):
    path = write_file("a.jpg", b"version https://git-lfs.github.com/spec/v1\n")
    assert check_file(path).status == "skipped"
    assert (
        "Git LFS pointer"
        in run_for_reports("compress", path, "--check", "--strip", code=3)[0]["message"]
    )


def test_hooks_receive_every_checked_suffix():
    hooks = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    assert hooks and CHECKED_SUFFIXES
    for hook in hooks:
        assert all(re.search(hook["files"], f"a{suffix}") for suffix in CHECKED_SUFFIXES)


def test_check_lists_passing_files_only_when_verbose(tmp_cwd):
    write_file("tests/data.png", make_screenshot())
    write_file("tiny.png", PIXELS[:2, :2])
    (totals,) = run_kmq("compress", ".", "--check").stdout.splitlines()
    assert totals.startswith(b"2 images: 1 kept, 1 skipped")
    assert b"--content picture to override" in run_kmq("compress", ".", "--check", "-v").stdout
    write_file("new.png", make_screenshot())
    lines = run_kmq("compress", ".", "--check", code=1).stdout.splitlines()
    assert [line.split()[0] for line in lines] == [b"would-change", b"3"]
