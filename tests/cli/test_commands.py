"""CLI commands on single images and pipes."""

import json
import os
import shutil

import numpy as np
import pytest
from helpers import (
    CAT,
    LOGO,
    encode_image,
    make_exif_with_gps,
    make_indexed_pixels,
    make_photo,
    parse_chunks,
    posix_only,
    run_expecting_error,
    run_for_reports,
    run_kmq,
    to_rgba,
    write_file,
)
from PIL import Image, ImageOps

import kmq


@pytest.fixture(autouse=True)
def copy_sample_photo(tmp_cwd):
    shutil.copy(CAT, "cat.png")


def test_compress_and_decompress_round_trip_matches_the_api(tmp_cwd):
    write_file("bird.jpg", encode_image(make_photo(size=128), "JPEG"))
    report = run_kmq("compress", "bird.jpg").stdout.decode()
    assert "393,216 → 65,920 bits, 6.0×" in report
    assert (tmp_cwd / "bird.kmq").read_bytes() == kmq.compress("bird.jpg").to_bytes()
    run_kmq("decompress", "bird.kmq")
    assert (to_rgba("bird.png") == to_rgba(kmq.compress("bird.jpg"))).all()


def test_json_report_has_every_field():
    result = kmq.compress(CAT, 5)
    assert run_for_reports("compress", "cat.png", "-k", 5) == [
        {
            "input": "cat.png", "output": "cat.kmq", "status": "written", "message": None,
            "width": 451, "height": 300, "colors": 5, "bits_per_index": 3,
            "raw_bits": 24 * 135_300, "packed_bits": 24 * 5 + 3 * 135_300,
            "input_bytes": CAT.stat().st_size, "output_bytes": os.path.getsize("cat.kmq"),
            "psnr": result.psnr, "quality": result.quality, "frames": 1, "duration": None,
            "source_width": None, "source_height": None,
        }
    ]  # fmt: skip


def test_stdout_contains_only_image_bytes_when_piped():
    packed = run_kmq("compress", "-", "--json", input=CAT.read_bytes())
    assert packed.stdout == kmq.compress(CAT).to_bytes()
    assert json.loads(packed.stderr)["output"] == "-"
    restored = run_kmq("decompress", "-", "-o", "-", "--format", "webp", input=packed.stdout)
    assert (to_rgba(restored.stdout) == to_rgba(kmq.compress(CAT))).all()
    assert run_for_reports("inspect", "-", input=packed.stdout)[0]["colors"] == 16


def test_existing_output_is_unchanged_or_requires_force(tmp_cwd):
    run_kmq("compress", "cat.png")
    before = os.stat("cat.kmq")
    assert run_for_reports("compress", "cat.png")[0]["status"] == "unchanged"
    assert "--force" in run_expecting_error("compress", "cat.png", "-k", 4)
    assert os.stat("cat.kmq").st_mtime_ns == before.st_mtime_ns
    run_kmq("compress", "cat.png", "-k", 4, "--force")
    assert len(kmq.decompress("cat.kmq").getcolors()) == 4


def test_decompress_does_not_overwrite_the_original_by_default(tmp_cwd):
    run_kmq("compress", "cat.png")
    for flags in [], ["--force"], ["-o", "cat.png"]:
        assert "-o" in run_expecting_error("decompress", "cat.kmq", *flags)
    assert (tmp_cwd / "cat.png").read_bytes() == CAT.read_bytes()
    run_kmq("decompress", "cat.kmq", "-o", "cat.png", "--force")
    assert Image.open("cat.png").mode == "P"


@pytest.mark.parametrize("output", ["cat.png", "./cat.png", "link.png", "hard.png", "palette.png"])
def test_input_is_never_overwritten(tmp_cwd, output):
    (os.symlink if os.name == "posix" else os.link)("cat.png", "link.png")
    os.link("cat.png", "hard.png")
    write_file("palette.png", make_indexed_pixels(0, 3, (4, 4)))
    assert "is an input" in run_expecting_error(
        "compress", "cat.png", "--palette", "palette.png", "-o", output, "-f"
    )
    assert (tmp_cwd / "cat.png").read_bytes() == CAT.read_bytes()


@posix_only
def test_only_regular_files_are_replaced(tmp_cwd):
    os.mkfifo("pipe.kmq")
    assert "not a regular file" in run_expecting_error(
        "compress", "cat.png", "-o", "pipe.kmq", "-f"
    )


@posix_only
def test_output_inherits_private_mode_from_its_source():
    os.chmod("cat.png", 0o600)
    run_kmq("compress", "cat.png", umask=0o022)
    assert os.stat("cat.kmq").st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("compress cat.png -k 257", "from 1 to 256"),
        ("compress cat.png -k many", "--colors"),
        ("compress cat.png --quality 101", "from 0 to 100"),
        ("compress cat.png --dither -1", "from 0 to 1"),
        ("compress cat.png --effort huge", "'fast', 'normal', 'max'"),
        ("compress cat.png -j 0", "1<=x"),
        ("compress cat.png --palette red", "#rrggbb"),
        ("compress cat.png -o out.jpg", ".kmq, .png, .gif, .webp"),
        ("compress cat.png -o out.png --format gif", "contradicts"),
        ("compress cat.png -o out.png --in-place", "cannot be combined"),
        ("compress cat.png --in-place --format gif", "PNG files only"),
        ("compress . --format png", "needs -o"),
        ("compress . -o -", "one image"),
        ("compress cat.png -", "only input"),
        ("decompress cat.kmq -o out.kmq", ".png, .gif, .webp"),
        ("inspect cat.png --plot out.txt", ".png, .svg or .pdf"),
        ("compress", "Missing argument"),
    ],
)
def test_invalid_usage_exits_with_code_2_and_writes_nothing(tmp_cwd, arguments, expected_message):
    assert expected_message in run_expecting_error(*arguments.split(), code=2)
    assert os.listdir() == ["cat.png"]


def test_missing_or_invalid_input_is_reported():
    assert "gone.png: no such file" in run_expecting_error("compress", "gone.png")
    assert "not a .kmq file" in run_expecting_error("decompress", "cat.png", "-o", "out.png")
    assert "the palette gone.png" in run_expecting_error(
        "compress", "cat.png", "--palette", "gone.png"
    )


def test_unmet_limit_writes_nothing():
    assert "out of reach" in run_expecting_error(
        "compress", "cat.png", "-k", 2, "--quality", 90, code=1
    )
    assert run_for_reports("compress", "cat.png", "--max-size", 9, code=1)[0]["status"] == "unmet"
    assert os.listdir() == ["cat.png"]


def test_report_states_when_the_output_is_larger_than_the_source():
    write_file("small.jpg", encode_image(to_rgba(CAT)[..., :3], "JPEG", quality=10))
    assert b"larger than the source" in run_kmq("compress", "small.jpg").stdout


def test_new_outputs_drop_private_metadata(tmp_cwd):
    write_file(
        "trip.jpg",
        encode_image(make_photo(), "JPEG", exif=make_exif_with_gps(1), comment="secret place"),
    )
    for format in "kmq", "png", "gif", "webp":
        assert (
            b"secret" not in run_kmq("compress", "trip.jpg", "-o", "-", "--format", format).stdout
        )


def test_png_to_png_never_grows(tmp_cwd):
    smooth = np.dstack([*np.indices((200, 250), np.uint8), np.zeros((200, 250), np.uint8)])
    source = write_file(
        "smooth.png", encode_image(smooth, exif=make_exif_with_gps(6), optimize=True)
    )
    assert (
        run_for_reports("compress", source, "-o", "out.png", "--quality", 70)[0]["status"] == "kept"
    )
    output = (tmp_cwd / "out.png").read_bytes()
    assert parse_chunks(output)[b"IDAT"] == parse_chunks(source.read_bytes())[b"IDAT"]
    assert b"secret" not in output
    assert ImageOps.exif_transpose(Image.open("out.png")).size == (200, 250)
    assert (
        run_for_reports("compress", source, "-o", "out.png", "--quality", 70)[0]["status"]
        == "unchanged"
    )
    assert run_for_reports("compress", source, "-o", "few.png", "-k", 200)[0]["status"] == "written"


def test_report_says_lossless_only_when_nothing_was_dropped():
    pixels = make_indexed_pixels(0, 5, (20, 20))
    assert b"lossless" in run_kmq("compress", write_file("plain.png", pixels)).stdout
    write_file("dpi.png", encode_image(pixels, dpi=(300, 300)))
    pixels[0, 0] = 255, 0, 255, 0
    write_file("hidden.png", pixels)
    write_file("deep.png", np.array([[0, 30_001, 65_535]], np.uint16))
    for name, dropped in ("dpi", b"DPI"), ("hidden", b"transparency"), ("deep", b"bits"):
        stdout = run_kmq("compress", f"{name}.png", "-o", f"{name}.webp").stdout
        assert dropped in stdout.partition(b"note")[2]
        assert b"lossless" not in stdout


def test_inspect_reports_the_stored_palette_of_an_indexed_file():
    image = Image.fromarray(np.array([[3, 3, 0, 1]], np.uint8))
    image.putpalette(bytes.fromhex("ffffff 000000 123456 ffffff"))
    (report,) = run_for_reports("inspect", write_file("mask.png", encode_image(image)))
    assert [tuple(entry.values()) for entry in report["palette"]] == [
        ("#ffffff", 0.25),
        ("#000000", 0.25),
        ("#123456", 0),
        ("#ffffff", 0.5),
    ]


def test_inspect_matches_the_compress_report():
    (compressed,) = run_for_reports("compress", "cat.png")
    (report,) = run_for_reports("inspect", "cat.kmq", "--against", "cat.png")
    for field in "width", "colors", "packed_bits", "psnr", "quality":
        assert report[field] == compressed[field]
    fractions = np.bincount(kmq.compress(CAT).indices.ravel()) / 135_300
    assert [entry["share"] for entry in report["palette"]] == fractions.tolist()
    assert report["palette"][0]["color"] in run_kmq("inspect", "cat.kmq").stdout.decode()
    assert run_for_reports("inspect", "cat.png")[0]["colors"] == len(
        Image.open(CAT).getcolors(1 << 24)
    )
    assert "451×300" in run_expecting_error("inspect", "cat.kmq", "--against", LOGO)


def test_inspect_plot_draws_a_figure_and_protects_existing_files(tmp_cwd):
    name = "$a_b^{$\x7f.kmq"
    kmq.compress(CAT).save(name)
    write_file("dot.png", make_photo(size=1))
    for arguments in [name, "--against", "cat.png"], [LOGO], ["dot.png"]:
        run_kmq("inspect", *arguments, "--plot", "plot.png")
        assert np.asarray(Image.open("plot.png")).std() > 10
    assert "--force" in run_expecting_error("inspect", name, "--plot", "cat.png")
    assert "is an input" in run_expecting_error(
        "inspect", name, "--against", "cat.png", "--plot", "cat.png", "-f"
    )


def test_plot_without_matplotlib_suggests_installing_it():
    write_file("hide/sitecustomize.py", b"import sys; sys.modules['matplotlib'] = None")
    environment = os.environ | {"PYTHONPATH": "hide"}
    assert "pip install" in run_expecting_error(
        "inspect", "cat.png", "--plot", "p.png", code=2, env=environment
    )


def test_decompress_does_not_report_the_output_as_larger():
    run_kmq("compress", CAT, "-o", "kept/")
    for source, output in ("kept/cat.kmq", "one.png"), ("kept", "all"):
        stdout = run_kmq("decompress", source, "-o", output).stdout
        assert b" bytes" in stdout
        assert b"larger" not in stdout


def test_help_groups_the_options():
    groups = run_kmq("compress", "--help").stdout.decode().replace("\r", "").split("\n\n")
    (in_place,) = (group for group in groups if group.startswith("Shrinking in place:"))
    assert "--check" in in_place
    assert "--colors" not in in_place


def test_help_shows_examples():
    for command in [], ["compress"], ["decompress"], ["inspect"]:
        assert b"Examples:" in run_kmq(*command, "--help").stdout


@pytest.mark.parametrize(("encoding", "size"), [("cp1252", "451×300"), ("ascii", "451x300")])
def test_output_is_escaped_on_a_non_unicode_console(encoding, size):
    os.rename("cat.png", "猫.png")
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    process = run_kmq("compress", "猫.png", env=environment)
    assert r"\u732b.png -> \u732b.kmq" in process.stdout.decode(encoding)
    assert size in process.stdout.decode(encoding)
    assert r"\u72ac.png: no such file" in run_expecting_error("compress", "犬.png", env=environment)
