"""Fixed palette entries and palette files."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CAT,
    LOGO,
    SCREENSHOT,
    make_indexed_pixels,
    make_photo,
    run_expecting_error,
    run_kmq,
    to_rgba,
    write_file,
)

import kmq

COLORS = [[255, 0, 0], [0, 0, 0], [18, 52, 86]]
PALETTE_FILES = {
    "p.gpl": "GIMP Palette\nName: Été\nColumns: 4\n#\n255   0   0\tRed: 1\n0 0 0\n\n18 52 86 7\n",
    "p.PAL": "JASC-PAL\n0100\n3\n255 0 0\n# ink\n0 0 0 255\n\n18 52 86 ; sea\n",
    "p.hex": "# three\n#Colours\nFF0000\n; ink\n#000000\n\n123456 // sea",
}


@pytest.mark.parametrize("options", [{}, {"dither": 1}, {"quality": "0-80"}, {"max_size": 9000}])
@pytest.mark.parametrize("path", [CAT, LOGO, SCREENSHOT], ids=lambda path: path.stem)
def test_fixed_colors_come_first_even_if_unused(path, options):
    result = kmq.compress(path, 12, palette="#f0f,#fff,#f0f,#0f0", **options)
    assert result.palette[:4, :3].tobytes().hex() == "ff00ffffffffff00ff00ff00"
    assert 4 < result.colors <= 12
    assert not to_rgba(result)[to_rgba(path)[..., 3] == 0].any()


def test_remaining_entries_are_generated():
    assert kmq.compress(CAT, 18, palette="#f0f,#0f0").psnr > kmq.compress(CAT, 16).psnr - 0.5
    pixels = make_indexed_pixels(0, 6, (30, 30), alpha=True)
    assert (to_rgba(kmq.compress(pixels, 7, palette=[pixels[0, 3], (1, 2, 3)])) == pixels).all()


@pytest.mark.parametrize("name", PALETTE_FILES)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_palette_file_accepts_any_newline_and_encoding(tmp_cwd, name, newline, encoding):
    Path(name).write_text(PALETTE_FILES[name], encoding, newline=newline)
    assert kmq.compress(make_photo(), palette=name).palette.tolist() == COLORS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.gpl", "", "line 1 should be 'GIMP Palette'"),
        ("p.gpl", "GIMP Palette\n\n0 0 256 Blue", "line 3 should be 3 numbers"),
        ("p.gpl", "GIMP Palette\n0 0", "line 2 should be 3 numbers"),
        ("p.pal", "RIFF\0\0", "line 1 should be 'JASC-PAL'"),
        ("p.pal", "JASC-PAL\n0100\n2\n0 0 0", "line 3 should be the number of colours"),
        ("p.hex", "000000\n#ff00o0", "line 2 should be one colour"),
        ("p.hex", "000000\n#ffffgg", "line 2 should be one colour"),
        ("p.hex", "000000\n12345", "line 2 should be one colour"),
        ("p.hex", "; nothing", "from 1 to 256 colours, not 0"),
        ("p.hex", "000000\n" * 257, "from 1 to 256 colours, not 257"),
        ("p.hex", "000000\n" * 200_000, "over 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_palette_file_error_names_cause(tmp_cwd, name, text, message):
    Path(name).write_text(text)
    with pytest.raises(kmq.KmqError, match=message):
        kmq.compress(make_photo(), palette=name)


@pytest.mark.parametrize("suffix", ["gpl", "pal", "hex"])
@pytest.mark.parametrize("path", [CAT, LOGO], ids=lambda path: path.stem)
def test_saved_palette_round_trips(tmp_cwd, path, suffix):
    result = kmq.compress(path)
    result.save("a.kmq")
    run_kmq("inspect", "a.kmq", "--save-palette", f"p.{suffix}")
    assert np.array_equal(kmq.compress(path, palette=f"p.{suffix}").palette, result.palette)
    saved = Path(f"p.{suffix}").read_bytes()
    kmq.save_palette(result.palette, f"p.{suffix}")
    assert Path(f"p.{suffix}").read_bytes() == saved


def test_failed_save_palette_leaves_existing_file_unchanged(tmp_cwd):
    shutil.copy(CAT, "cat.png")
    write_file("few.png", make_indexed_pixels(0, 3, (4, 4)))
    existing_path = write_file("mine.hex", b"123456")
    assert "--force" in run_expecting_error("inspect", "few.png", "--save-palette", existing_path)
    assert "over 256" in run_expecting_error(
        "inspect", "cat.png", "--save-palette", existing_path, "-f"
    )
    assert ".gpl" in run_expecting_error(
        "inspect", "few.png", "--save-palette", "cat.png", "-f", code=2
    )
    assert existing_path.read_bytes() == b"123456"
