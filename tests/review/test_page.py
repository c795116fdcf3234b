"""The page that --review writes."""

import base64
import os
import re
from pathlib import Path

import numpy as np
import pytest
from animations import TYPING
from helpers import (
    CAT,
    LOGO,
    SCREENSHOT,
    encode_image,
    insert_chunks,
    make_indexed_pixels,
    posix_only,
    read_snapshot,
    run_expecting_error,
    run_for_reports,
    run_kmq,
    to_rgba,
    write_file,
)

import kmq

MARKUP_NAME = (
    "site/<img src=x onerror=alert(1)>[a]*\"'.png" if os.name == "posix" else "site/[a]'.png"
)


@pytest.fixture
def site(tmp_cwd):
    write_file(
        "site/shot.png", insert_chunks(SCREENSHOT.read_bytes(), (b"tEXt", b"Author\0a secret"))
    )
    write_file(MARKUP_NAME, LOGO.read_bytes())
    write_file("site/tests/expected.png", make_indexed_pixels(0, 9, (30, 30)))
    write_file("site/typing.gif", TYPING.read_bytes())


def extract_images(page):
    """Return the WebP files that are embedded in the HTML file `page`, in document order."""
    files = re.findall(r"data:image/webp;base64,([^\"]+)", Path(page).read_text("utf-8"))
    return [base64.b64decode(file) for file in files]


def test_check_review_changes_nothing_and_previews_the_in_place_result(site):
    before = read_snapshot(Path("site"))
    run_kmq("compress", "site/shot.png", "--check", "--quiet", "--review", "out/a.html", code=1)
    assert read_snapshot(Path("site")) == before
    *crops, full_before, full_after = extract_images("out/a.html")
    (report,) = run_for_reports("compress", "site/shot.png", "--in-place", "--review", "out/a.html")
    assert "exhibit" not in report
    assert (to_rgba(full_before) == to_rgba(SCREENSHOT)).all()
    assert (to_rgba(full_after) == to_rgba("site/shot.png")).all()
    assert (to_rgba(crops[0]) != to_rgba(crops[1])).any()
    assert not any(b"secret" in data for data in [Path("out/a.html").read_bytes(), full_before])


def test_crop_shows_the_region_of_maximum_local_error(tmp_cwd):
    pixels = np.full((200, 300, 3), 200, np.uint8)
    pixels[:, :100], pixels[150:154, 250:254] = 0, (255, 0, 0)
    write_file("a.png", encode_image(pixels))
    kmq.compress_files("a.png", "b.png", palette="#000,#c8c8c8", review="a.html")
    assert (to_rgba(extract_images("a.html")[0]) == [255, 0, 0, 255]).all(2).sum() == 16


def test_preview_size_limit_keeps_full_images_only_for_the_lowest_quality(tmp_cwd, monkeypatch):
    monkeypatch.setattr("kmq.review.page._MAX_PREVIEW_BYTES", 350_000)
    for name, path in ("a", SCREENSHOT), ("b", CAT), ("c", CAT):
        write_file(f"in/{name}.png", path.read_bytes())
    kmq.compress_files("in", "out", review="a.html")
    assert "only 1 of the worst" in Path("a.html").read_text("utf-8")
    assert [to_rgba(data).shape[1] for data in extract_images("a.html")[4:7]] == [451, 451, 64]


def test_invalid_review_path_fails_before_any_change(site):
    write_file("index.html", b"mine")
    before = read_snapshot(Path())
    assert "--force" in run_expecting_error(
        "compress", "site", "--in-place", "--review", "index.html"
    )
    assert ".html" in run_expecting_error(
        "compress", "site", "--in-place", "--review", "site/shot.png", code=2
    )
    assert "directory" in run_expecting_error(
        "compress", "site", "--in-place", "--review", "index.html/a.html"
    )
    assert read_snapshot(Path()) == before


@posix_only
@pytest.mark.parametrize("private_path", [None, "site/shot.png", "site"])
def test_page_grants_no_more_access_than_its_sources(site, private_path):
    if private_path:
        Path(private_path).chmod(Path(private_path).stat().st_mode & 0o700)
    kmq.compress_files("site", check=True, review="a.html")
    expected = 0 if private_path else os.stat("site/shot.png").st_mode & 0o077
    assert os.stat("a.html").st_mode & 0o077 == expected
