"""`--strip` removes metadata from every kind of PNG, wherever in the file it is stored."""

import io
import os
import zlib

import numpy as np
import pytest
from helpers import (
    INPUTS,
    encode_image,
    insert_chunks,
    make_chunk,
    make_exif_with_gps,
    make_indexed_pixels,
    make_photo,
    parse_chunks,
    read_snapshot,
    run_for_reports,
    run_for_statuses,
    run_kmq,
    to_rgba,
    write_file,
)
from PIL import Image, ImageOps, ImageSequence

import kmq

NOISE = np.random.default_rng(0).integers(0, 256, (40, 30, 3), np.uint8)
SAMPLE_PNGS = {
    "indexed": encode_image(
        Image.fromarray(make_photo()).quantize(), transparency=3, dpi=(144, 144)
    ),
    "deep": (INPUTS / "rgba16.png").read_bytes(),
    "animated": (INPUTS / "multiframe" / "two_png.png").read_bytes(),
    "grey profile": (INPUTS / "grey_alpha_icc.png").read_bytes(),
    "tiny": encode_image(np.zeros((2, 3), np.uint8)),
}
EXIF = make_exif_with_gps(6).tobytes()
XMP = b'<x tiff:Orientation="6" exif:GPSLatitude="secret"/>'


def append_to_idat(png):
    """Append bytes after the end of the zlib stream, in its IDAT chunk and in an extra one."""
    body = parse_chunks(png)[b"IDAT"]
    padded_chunks = make_chunk(b"IDAT", body + b"secret") + make_chunk(b"IDAT", b"secret")
    return png.replace(make_chunk(b"IDAT", body), padded_chunks)


METADATA_INSERTERS = {
    "exif": lambda png: insert_chunks(png, (b"eXIf", make_exif_with_gps(1).tobytes()[6:])),
    "text": lambda png: insert_chunks(png, (b"tEXt", b"Comment\0secret")),
    "compressed text": lambda png: insert_chunks(
        png, (b"zTXt", b"A\0\0" + zlib.compress(b"secret"))
    ),
    "late text": lambda png: png[:-12] + make_chunk(b"iTXt", b"A\0\0\0\0\0secret") + png[-12:],
    "private": lambda png: insert_chunks(png, (b"prVt", b"secret"), (b"caBX", b"secret")),
    "trailer": lambda png: png + b"secret",
    "end": lambda png: png[:-12] + make_chunk(b"IEND", b"secret"),
    "long chunk": lambda png: insert_chunks(png, (b"sRGB", b"\0secret")),
    "after zlib stream": append_to_idat,
}


@pytest.mark.parametrize("kind", SAMPLE_PNGS)
def test_strip_removes_metadata_and_preserves_all_other_chunks(tmp_cwd, kind):
    clean = write_file("clean.png", SAMPLE_PNGS[kind])
    assert kmq.compress_files(clean, check=True, strip=True)[0].exit_code == 0
    for name, insert_metadata in METADATA_INSERTERS.items():
        path = write_file(f"{name}.png", insert_metadata(SAMPLE_PNGS[kind]))
        assert kmq.compress_files(path, check=True, strip=True)[0].status == "would-change", name
        assert kmq.compress_files(path, in_place=True, strip=True)[0].status == "written", name
        stripped, expected = parse_chunks(path.read_bytes()), parse_chunks(SAMPLE_PNGS[kind])
        for chunks in stripped, expected:
            chunks[b"iCCP"] = chunks.get(b"iCCP", b"").partition(b"\0")[2]
        assert stripped == expected, name
        assert b"secret" not in path.read_bytes(), name
    run_kmq("compress", ".", "--check", "--strip")


@pytest.mark.parametrize(
    "orientation_chunk",
    [
        (b"eXIf", EXIF[6:]),
        (b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP),
        (b"tEXt", b"Raw profile type exif\0\nexif\n%d\n%s" % (len(EXIF), EXIF.hex().encode())),
    ],
    ids=["exif", "xmp", "raw"],
)
def test_lossless_copy_keeps_orientation_as_minimal_exif(tmp_cwd, orientation_chunk):
    path = write_file("a.png", insert_chunks(encode_image(NOISE), orientation_chunk))
    run_kmq("compress", path, "-o", "b.png", "--quality", 100)
    assert (to_rgba("b.png")[..., :3] == NOISE).all()
    assert set(parse_chunks((tmp_cwd / "b.png").read_bytes())) == {
        b"IHDR",
        b"eXIf",
        b"IDAT",
        b"IEND",
    }
    assert dict(Image.open("b.png").getexif()) == {274: 6}


@pytest.mark.parametrize("pixels", [NOISE, make_photo()[:40]], ids=["kept", "rewritten"])
@pytest.mark.parametrize("location", ["early exif", "late exif", "xmp"])
def test_strip_preserves_the_orientation_that_browsers_display(tmp_cwd, pixels, location):
    """Browsers obey only an eXIf chunk that comes before the pixels."""
    png, exif = encode_image(pixels), (b"eXIf", EXIF[6:])
    path = write_file(
        "a.png",
        {
            "early exif": insert_chunks(png, exif),
            "late exif": png[:-12] + make_chunk(*exif) + png[-12:],
            "xmp": insert_chunks(png, (b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP)),
        }[location],
    )
    assert b"a.png" in run_kmq("compress", ".", "--check", "--strip", "-q", code=1).stdout
    (report,) = run_for_reports("compress", path, "--in-place", "--strip")
    assert "stripped" in report["message"] and b"secret" not in path.read_bytes()
    expected = np.rot90(pixels, -1) if location == "early exif" else pixels
    after = to_rgba(ImageOps.exif_transpose(Image.open(path)))[..., :3]
    assert np.abs(after - expected.astype(int)).mean() < 4
    run_kmq("compress", path, "--check", "--strip")


def test_strip_preserves_animation_frames(tmp_cwd):
    def decode_frames(data):
        return [
            to_rgba(frame).tolist()
            for frame in ImageSequence.Iterator(Image.open(io.BytesIO(data)))
        ]

    path = write_file("a.png", METADATA_INSERTERS["late text"](SAMPLE_PNGS["animated"]))
    run_kmq("compress", path, "--in-place", "--strip")
    assert decode_frames(path.read_bytes()) == decode_frames(SAMPLE_PNGS["animated"])


@pytest.mark.parametrize("location", METADATA_INSERTERS)
def test_copied_pixel_data_carries_no_metadata(tmp_cwd, location):
    smooth = encode_image(np.dstack([*np.indices((99, 99), np.uint8)] * 2)[..., :3], optimize=True)
    write_file("a.png", METADATA_INSERTERS[location](smooth))
    assert kmq.compress_files("a.png", "b.png", quality=70)[0].status == "kept"
    assert (tmp_cwd / "b.png").read_bytes() == smooth


def test_file_over_max_size_is_still_stripped(tmp_cwd):
    path = write_file("a.png", METADATA_INSERTERS["text"](SAMPLE_PNGS["indexed"]))
    statuses = run_for_statuses("compress", path, "--in-place", "--strip", "--max-size", 99, code=1)
    assert statuses == {"a.png": "unmet"}
    assert path.read_bytes() == SAMPLE_PNGS["indexed"]


def test_check_reports_metadata_that_cannot_be_stripped(tmp_cwd):
    os.chmod(
        write_file(
            "a.png", METADATA_INSERTERS["text"](encode_image(make_indexed_pixels(0, 2, (4, 4))))
        ),
        0o444,
    )
    before = read_snapshot(".")
    assert b"read-only" in run_kmq("compress", ".", "--check", "--strip", "-q", code=1).stderr
    assert (
        "metadata stays" in run_for_reports("compress", ".", "--in-place", "--strip")[0]["message"]
    )
    assert read_snapshot(".") == before
