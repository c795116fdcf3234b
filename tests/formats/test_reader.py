"""Still image reading across formats: colour types, metadata, corruption and resource limits."""

import io
import json
import os
import struct
import subprocess
import sys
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
    requires_program,
    run_expecting_error,
    run_for_reports,
    to_rgba,
    write_file,
)
from PIL import Image, ImageCms, ImageFile, ImageOps, TiffImagePlugin

import kmq
from kmq.formats.reader import probe_size, read_still

CASES = json.loads((INPUTS / "cases.json").read_text())
STILLS = [name for name, case in CASES.items() if case["expected"]]
ANIMATIONS = [f"multiframe/two_{suffix}.{suffix}" for suffix in ("gif", "png", "webp")]


def round_trip_rgba(source):
    """Return `source` as integer RGBA after compression to 256 colours."""
    return to_rgba(kmq.compress(source, 256)).astype(int)


@pytest.mark.parametrize("name", STILLS)
def test_reader_decodes_edge_case_stills(name):
    expected = to_rgba(INPUTS / CASES[name]["expected"]).astype(float)
    tolerance = CASES[name]["tolerance"]
    if name == "grey_alpha_icc.png":  # linear grey is converted to sRGB
        srgb = 255 * (1.055 * (expected[..., :3] / 255) ** (1 / 2.4) - 0.055)
        expected[..., :3], tolerance = srgb.clip(0), 1
    assert np.abs(round_trip_rgba(INPUTS / name) - expected).max() <= tolerance
    assert (
        np.abs(
            round_trip_rgba(Image.open(io.BytesIO((INPUTS / name).read_bytes()))) - expected
        ).max()
        <= tolerance
    )


@pytest.mark.parametrize("name", [name for name in CASES if name not in STILLS + ANIMATIONS])
def test_invalid_and_multi_page_files_give_one_line_error(tmp_cwd, name):
    line = run_expecting_error("compress", INPUTS / name, "-o", "out.kmq")
    messages = {
        "empty": "empty", "text": "not an image", "truncated": "damaged", "checksum": "checksum",
        "huge_header": "250 megapixels", "postscript": "PostScript", "two_tif": "several pages",
    }  # fmt: skip
    assert messages[(INPUTS / name).stem] in line.partition(f"{INPUTS / name}: ")[2]
    assert not list(tmp_cwd.iterdir())


@pytest.mark.parametrize("name", ANIMATIONS)
def test_reader_preserves_animation_frame_count(name):
    assert kmq.compress(INPUTS / name).frames == 2


@requires_program("identify")
def test_pngsuite_matches_imagemagick(corpus):
    paths = sorted((corpus / "pngsuite").glob("[!x]*.png"))
    assert len(paths) > 150
    for path in paths:
        command = [
            "convert",
            path,
            "-auto-orient",
            "-set",
            "colorspace",
            "sRGB",
            "-depth",
            "8",
            "rgba:-",
        ]
        actual = read_still(path).pixels.astype(int)
        expected = np.frombuffer(subprocess.check_output(command), np.uint8).reshape(actual.shape)
        assert np.abs(actual - expected)[..., 3].max() <= 1, path.name
        assert np.abs(actual - expected)[actual[..., 3] > 0].max() <= 1, path.name


def test_corrupt_pngsuite_files_are_rejected(corpus, tmp_path):
    reports = run_for_reports(
        "compress", *(corpus / "pngsuite").glob("x*.png"), "-o", tmp_path, code=3
    )
    assert len(reports) == 14
    assert all(report["status"] == "error" and "damaged" in report["message"] for report in reports)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        (format, mode)
        for format, modes in {
            "PNG": "1 L LA P RGB RGBA",
            "TIFF": "1 L LA P PA RGB RGBA CMYK",
            "BMP": "1 L P RGB",
            "GIF": "L P",
            "PPM": "1 L RGB",
            "WEBP": "RGB RGBA",
        }.items()
        for mode in modes.split()
    ],
)
def test_reader_decodes_every_color_type(format, mode):
    image = Image.fromarray(make_indexed_pixels(1, 12, (20, 30), alpha="A" in mode))
    image = image.convert("RGB").quantize().convert(mode) if "P" in mode else image.convert(mode)
    assert (round_trip_rgba(encode_image(image, format, lossless=True)) == to_rgba(image)).all()


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "AVIF", "JPEG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_applied_once(format, orientation):
    data = encode_image(
        make_indexed_pixels(2, 9, (20, 30))[..., :3],
        format,
        exif=make_exif_with_gps(orientation),
        lossless=True,
    )
    assert (
        read_still(data).pixels == to_rgba(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    ).all()


@pytest.mark.parametrize("format", ["PNG", "TIFF", "JPEG"])
def test_dpi_axes_are_swapped_with_orientation(format):
    data = encode_image(make_photo(), format, exif=make_exif_with_gps(6), dpi=(100, 200))
    assert np.round(kmq.compress(data).to_image().info["dpi"]).tolist() == [200, 100]


@pytest.mark.parametrize("name", ["p3_icc.png", "p3_cicp.png", "gamma_linear.png"])
def test_color_metadata_and_dpi_round_trip_through_kmq(name):
    source = insert_chunks(
        (INPUTS / name).read_bytes(), (b"pHYs", struct.pack(">IIB", 3780, 5670, 1))
    )
    restored = kmq.compress(kmq.compress(source).to_bytes(), format="png").to_bytes()
    for name in b"gAMA", b"cICP", b"pHYs":
        assert parse_chunks(restored).get(name) == parse_chunks(source).get(name)
    profiles = [Image.open(io.BytesIO(data)).info.get("icc_profile") for data in (source, restored)]
    assert profiles[0] == profiles[1]


def test_wide_gamut_avif_gives_cicp_chunk():
    data = encode_image(make_photo(), "AVIF")
    offset = data.index(b"colrnclx") + 8
    wide_gamut_png = kmq.compress(data[:offset] + b"\0\x0c" + data[offset + 2 :]).to_bytes("png")
    assert parse_chunks(wide_gamut_png)[b"cICP"] == bytes([12, 13, 0, 1])
    assert b"cICP" not in parse_chunks(kmq.compress(data).to_bytes("png"))


def test_lab_tiff_is_converted_to_srgb():
    pixels = make_indexed_pixels(3, 5, (10, 10))[..., :3] // 2 + 64
    to_lab = ImageCms.buildTransform(
        ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB"), "RGB", "LAB"
    )
    assert (
        np.abs(
            round_trip_rgba(encode_image(to_lab.apply(Image.fromarray(pixels)), "TIFF"))[..., :3]
            - pixels
        ).max()
        <= 4
    )


@pytest.mark.parametrize(
    "extra_chunk",
    [
        make_chunk(b"tEXt", b"interlace\0yes"),
        make_chunk(b"tEXt", b"transparency\0none"),
        make_chunk(b"zTXt", b"source\0\0" + zlib.compress(bytes(5 << 20))),
        make_chunk(b"tEXt", b"Comment\0wrong checksum")[:-1] + b"!",
        make_chunk(b"eXIf", b"not EXIF"),
        make_chunk(b"iCCP", b"name\0\0not zlib"),
        make_chunk(b"zTXt", b"Raw profile type exif\0\0not zlib"),
        make_chunk(b"gAMA", bytes(4)),
    ],
    ids=[
        "interlace-keyword",
        "transparency-keyword",
        "large-zTXt",
        "bad-checksum",
        "bad-eXIf",
        "bad-iCCP",
        "bad-zTXt",
        "zero-gAMA",
    ],
)
def test_malformed_ancillary_chunks_do_not_affect_output(extra_chunk):
    original = encode_image(make_photo()[:40])
    modified = original[:33] + extra_chunk + original[33:] + b"trailing bytes"
    assert kmq.compress(modified).to_bytes() == kmq.compress(original).to_bytes()


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "I;16"])
def test_png_with_missing_rows_is_rejected(mode):
    data = encode_image(Image.fromarray(make_photo()).convert("L").convert(mode))
    extra_row_png = (
        data[:8] + make_chunk(b"IHDR", struct.pack(">II", 64, 65) + data[24:29]) + data[33:]
    )
    with pytest.raises(kmq.ReadError, match="before the last row"):
        kmq.compress(extra_row_png)


def test_tiff_thumbnail_is_not_counted_as_page():
    file = io.BytesIO()
    pixels = make_indexed_pixels(0, 9, (20, 20))
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        Image.fromarray(pixels).save(writer, "TIFF")
        writer.newFrame()
        Image.new("RGB", (4, 4)).save(writer, "TIFF", tiffinfo={254: 1})
        writer.newFrame()
    assert (round_trip_rgba(file.getvalue()) == pixels).all()


@pytest.mark.parametrize(
    ("header", "name"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>', "SVG"),
        (b"<svg/>", "SVG"),
        (b"%PDF-1.7", "PDF"),
        (b"\xff\x0a\0\0", "JPEG XL"),
        (b"8BPS\0\1", "PSD"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
    ],
)
def test_unsupported_format_is_named_in_error(header, name):
    with pytest.raises(kmq.ReadError, match=name):
        kmq.compress(header)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "TIFF", "BMP", "WEBP", "AVIF", "PPM"])
@pytest.mark.filterwarnings("ignore")
def test_corrupt_still_decodes_or_raises_read_error(format):
    data = encode_image(make_photo(size=24), format)
    generator = np.random.default_rng(0)
    for size in len(data) // 2, 20:
        with pytest.raises(kmq.ReadError):
            kmq.compress(data[:size])
    for offset in generator.integers(0, min(len(data), 200), 60):
        try:
            image = read_still(
                data[:offset] + bytes([data[offset] ^ 1 << offset % 3]) + data[offset + 1 :]
            )
        except kmq.ReadError:
            continue
        assert image.pixels.shape[2] == 4


def test_corrupt_tiff_gives_no_libtiff_output(tmp_cwd):
    data = encode_image(make_photo(), "TIFF", compression="tiff_lzw")
    assert "damaged" in run_expecting_error(
        "compress", write_file("bad.tif", data[:20] + bytes(2000) + data[2020:])
    )


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_AS")
@pytest.mark.parametrize(
    "data",
    [
        (INPUTS / "refuse" / "huge_header.png").read_bytes(),
        b"P6 20000 20000 255\n",
        b"GIF89a\xff\xff\xff\xff\0\0\0,\0\0\0\0\xff\xff\xff\xff\0\x02\x01\0\0;",
        encode_image(make_photo(), "JPEG").replace(b"\x08\0\x40\0\x40", b"\x08\xf0\0\xf0\0"),
    ],
    ids=["png", "ppm", "gif", "jpeg"],
)
def test_huge_dimensions_are_rejected_within_1_gb_address_space(tmp_cwd, data):
    line = run_expecting_error(
        "compress", write_file("huge.png", data), prefix=["prlimit", f"--as={10**9}"]
    )
    assert "250 megapixels" in line


FORMAT_OPTIONS = [
    *[(format, {}) for format in ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "AVIF", "PPM")],
    ("TIFF", {"compression": "tiff_lzw"}),
    ("JPEG", {"progressive": True}),
    ("GIF", {"disposal": 2}),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("format", "options"), FORMAT_OPTIONS)
def test_reader_neither_uses_nor_changes_pillow_globals(monkeypatch, format, options):
    data = encode_image(make_photo(), format, **options)
    expected = to_rgba(data)
    loaded = Image.open(io.BytesIO(data)).copy()

    settings_during_read = set()

    class MonitoredStream(io.BytesIO):
        def read(self, *size):
            settings_during_read.add((Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES))
            return super().read(*size)

    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert (read_still(MonitoredStream(data)).pixels == expected).all()
    assert settings_during_read == {(10, True)}
    assert (read_still(loaded).pixels == expected).all()
    for output_format in "kmq", "png", "gif", "webp":
        assert kmq.compress(data, format=output_format).width == 64
    with pytest.raises(kmq.ReadError, match="damaged"):
        read_still(data[: len(data) * 3 // 4])


@pytest.mark.parametrize(("format", "options"), [*FORMAT_OPTIONS, ("WEBP", {"lossless": True})])
def test_peek_size_reads_dimensions_from_header(tmp_cwd, format, options):
    data = encode_image(make_photo()[:30], format, **options)
    assert probe_size(write_file("a", data)) == (64, 30)
    assert probe_size(write_file("b", kmq.compress("a").to_bytes())) == (64, 30)
    for path in write_file("c", b"GIF89a"), "absent", tmp_cwd:
        assert probe_size(path) is None


class InfiniteStream(io.RawIOBase):
    """An infinite stream: `prefix` in reads of at most 3 bytes, then zeros."""

    def __init__(self, prefix):
        self.prefix, self.bytes_read = prefix, 0

    def read(self, size):
        data = self.prefix[self.bytes_read :][: min(size, 3)] or bytes(size)
        self.bytes_read += len(data)
        return data


def test_infinite_stream_is_rejected(monkeypatch):
    monkeypatch.setattr("kmq.formats.reader.MAX_STREAM_BYTES", 1 << 22)
    with pytest.raises(kmq.ReadError, match="GiB for a pipe"):
        read_still(InfiniteStream(encode_image(make_photo())))
    with pytest.raises(kmq.ReadError, match="not an image"):
        read_still(text_stream := InfiniteStream(b"y\n"))
    assert text_stream.bytes_read < 1000


def test_postscript_input_does_not_start_ghostscript(tmp_cwd):
    write_file("bin/gs", b"#!/bin/sh\ntouch started\n").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_cwd / 'bin'}:{os.environ['PATH']}"}
    run_expecting_error("inspect", INPUTS / "refuse" / "postscript.png", env=environment)
    assert not (tmp_cwd / "started").exists()


@requires_program("identify")
@pytest.mark.parametrize(
    "options",
    [
        "-depth 16 -interlace plane -compress none tif",
        "-depth 16 -interlace plane -compress none -define tiff:endian=msb tif",
        "-depth 16 -interlace plane -compress lzw tif",
        "-colorspace Gray -depth 12 tif",
        "-colorspace Gray -depth 32 tif",
        "-colorspace Gray -depth 16 -define quantum:format=signed tif",
        "-colorspace Gray -depth 4 -compress lzw tif",
        "-colorspace Gray -depth 16 -define quantum:polarity=min-is-white tif",
        "-depth 32 -define quantum:format=floating-point -compress lzw tif",
        "-depth 16 -define tiff:tile-geometry=48x48 -compress zip tif",
        "-monochrome -compress group4 tif",
        "-monochrome -compress fax tif",
        "-compress jpeg tif",
        "-colorspace CMYK -depth 16 tif",
        "-colors 9 -type palette tif",
        "-sampling-factor 4x2 jpg",
        "-colorspace Gray jpg",
        "-colors 99 -interlace line gif",
        "-monochrome pbm",
        "-monochrome -compress none pbm",
        "-monochrome bmp",
        "-colorspace Gray pfm",
        "-depth 16 -interlace line png",
        "-colorspace CMYK jpg",
        "-interlace plane jpg",
        "-depth 10 ppm",
        "-compress none -depth 16 pgm",
        "-colors 99 -compress rle bmp",
    ],
)
def test_reader_matches_imagemagick_for_other_layouts(tmp_cwd, options):
    *flags, suffix = options.split()
    subprocess.run(
        ["convert", write_file("in.png", make_photo()), *flags, f"out.{suffix}"], check=True
    )
    expected_ppm = subprocess.check_output(
        ["convert", f"out.{suffix}", "-colorspace", "sRGB", "-depth", "8", "ppm:-"]
    )
    assert np.abs(read_still(f"out.{suffix}").pixels - to_rgba(expected_ppm).astype(int)).max() <= 1


def test_bmp_icc_profile_is_preserved():
    profile = Image.open(INPUTS / "p3_icc.png").info["icc_profile"]
    info = struct.pack("<IiiHH40x4s52xII4x", 124, 1, 1, 1, 24, b"DEBM", 128, len(profile))
    data = b"BM" + struct.pack("<I4xI", 142 + len(profile), 138) + info + b"\1\2\3\0" + profile
    assert kmq.compress(data).to_image().info["icc_profile"] == profile


def test_integer_samples_of_unknown_scale_are_rejected():
    with pytest.raises(kmq.ReadError, match="32-bit samples"):
        kmq.compress(encode_image(Image.fromarray(make_photo()).convert("I"), "TIFF"))
