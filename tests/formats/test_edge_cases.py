"""Non-conforming and truncated input files, and compatibility of outputs with other decoders."""

import io
import re
import struct
import subprocess
from fractions import Fraction

import numpy as np
import pytest
from animations import (
    TYPING,
    Layer,
    composite_layers,
    decode_frames,
    encode_apng,
    encode_layers,
    make_pan_frames,
    make_random_layers,
    make_recording,
)
from helpers import (
    CAT,
    INPUTS,
    encode_image,
    insert_chunks,
    make_chunk,
    make_exif_with_gps,
    make_indexed_pixels,
    make_photo,
    read_snapshot,
    run_expecting_error,
    run_for_reports,
    run_for_statuses,
    run_kmq,
    to_rgba,
    write_file,
)
from PIL import Image, PngImagePlugin

import kmq
from kmq.formats.gif.write import encode_application_extension
from kmq.formats.reader import read_still

PROFILE = Image.open(INPUTS / "p3_icc.png").info["icc_profile"]
STILL_GIF = encode_image(Image.open(CAT).convert("RGB").quantize(), "GIF")
STB_READER_SOURCE = """
#define STB_IMAGE_IMPLEMENTATION
#include <stb/stb_image.h>
int main(int argc, char **argv) {
    int width, height, channels;
    unsigned char *pixels = stbi_load(argv[1], &width, &height, &channels, 4);
    return !pixels || !fwrite(pixels, 4, width * height, stdout);
}
"""


def insert_gif_blocks(gif, *blocks):
    """Return `gif` with `blocks` inserted after its global colour table."""
    start = 13 + (6 << (gif[10] & 7))
    return b"GIF89a" + gif[6:start] + b"".join(blocks) + gif[start:]


def test_stb_image_decodes_gif_with_full_lzw_dictionary(tmp_cwd):
    write_file("reader.c", STB_READER_SOURCE.encode())
    try:
        subprocess.run(["cc", "reader.c", "-o", "reader", "-lm"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("stb_image.h or a compiler is not installed")
    noise = np.random.default_rng(0).integers(0, 256, (400, 500, 3), np.uint8)
    for source, options in (noise, {}), (noise, {"colors": 256}), (CAT, {"dither": 1}):
        result = kmq.compress(source, format="gif", **options)
        result.save("a.gif")
        assert subprocess.check_output(["./reader", "a.gif"]) == to_rgba(result).tobytes()


@pytest.mark.parametrize("format", ["gif", "webp"])
def test_canvas_outside_single_frame_is_transparent(format):
    layer = Layer(np.full((5, 7), 2, np.uint8), 4, 6, True, "none", 100)
    data = encode_layers(format, [layer])
    for variant in data, data.replace(b"!\xf9\4\5", b"!\xf9\4\4"):  # no transparent index
        assert (read_still(variant).pixels == composite_layers([layer])[0][0]).all()
        assert kmq.compress(variant).quality == 100


def test_truncated_gif_is_accepted_only_at_frame_boundaries(tmp_cwd):
    layers = make_random_layers(0, "gif")[:3]
    complete = encode_layers("gif", layers)
    frame_end_offsets = {
        len(encode_layers("gif", layers[:frame_count])) - 1 for frame_count in (1, 2, 3)
    }
    for size in range(6, len(complete)):
        write_file(f"{size}.gif", complete[:size])
    for options in {}, {"strip": True}:
        reports = kmq.compress_files(".", check=True, indexed=True, **options)
        assert {
            int(report.input[2:-4]) for report in reports if report.status != "error"
        } == frame_end_offsets
    assert kmq.compress(complete[:-1]).to_bytes() == kmq.compress(complete).to_bytes()


def test_gif_with_frames_after_trailer_is_skipped(tmp_cwd):
    data = TYPING.read_bytes()
    second_frame_offset = data.index(b"\0!\xf9\4", data.index(b"!\xf9\4") + 9) + 1
    write_file("a.gif", data[:second_frame_offset] + b";" + data[second_frame_offset:])
    before = read_snapshot(".")
    for flags in [], ["--strip"]:
        assert run_for_statuses("compress", ".", "--in-place", "--indexed", *flags) == {
            "a.gif": "skipped"
        }
    assert read_snapshot(".") == before


@pytest.mark.parametrize("name", [b"acTL", b"fcTL", b"fdAT"])
def test_apng_frame_chunk_checksums_are_verified(name):
    data = bytearray(encode_apng(make_recording(3)))
    offset = data.rindex(name)
    data[offset + 4 + int.from_bytes(data[offset - 4 : offset])] ^= 1
    with pytest.raises(kmq.ReadError, match=f"checksum in its {name.decode()}"):
        kmq.compress(data)


def test_corrupt_critical_chunk_is_error_even_in_skipped_file(tmp_cwd):
    data = encode_image(make_photo())
    write_file(
        "a.png", data[:-12] + make_chunk(b"IDAT", b"").replace(b"IDAT", b"IDAU") + data[-12:]
    )
    assert "checksum" in kmq.compress_files("a.png", check=True, content="data")[0].message


def test_truncated_png_is_accepted_only_with_complete_pixel_data(tmp_cwd):
    pixels = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    complete = insert_chunks(encode_image(pixels), (b"tEXt", b"A\0b"))
    for missing_byte_count in 1, 4, 12:
        assert (read_still(complete[:-missing_byte_count]).pixels[..., :3] == pixels).all()
    write_file("a.png", complete[:-12])
    write_file("b.png", complete[: complete.rindex(b"IDAT") - 4])
    statuses = run_for_statuses(
        "compress", ".", "--in-place", "--strip", "--content", "data", code=3
    )
    assert statuses == {"a.png": "written", "b.png": "error"}


@pytest.mark.parametrize("source", [STILL_GIF, TYPING.read_bytes()], ids=["still", "animation"])
def test_gif_icc_profile_is_preserved_before_image_data(tmp_cwd, source):
    blocks = encode_application_extension(b"ICCRGBG1012", PROFILE), b"!\xfe\5hello\0"
    path = write_file("a.gif", insert_gif_blocks(source, *blocks))
    run_kmq("compress", path, "-o", "a.png")
    assert Image.open("a.png").info["icc_profile"] == PROFILE
    path_without_blocks = write_file("b.gif", source)
    assert set(
        run_for_statuses("compress", path, path_without_blocks, "--in-place", "--indexed").values()
    ) == {"written"}
    data = path.read_bytes()
    assert all(data.index(block) < 800 + len(blocks[0]) for block in blocks)
    assert (
        data.replace(b"".join(blocks), b"") == path_without_blocks.read_bytes()
    )  # no colour was converted


def test_gif_with_c2pa_manifest_is_skipped(tmp_cwd):
    write_file(
        "a.gif",
        insert_gif_blocks(STILL_GIF, encode_application_extension(b"C2PA_GIF\1\0\0", b"signed")),
    )
    assert "C2PA" in run_for_reports("compress", ".", "--in-place", "--indexed")[0]["message"]
    assert run_for_statuses("compress", ".", "--in-place", "--indexed", "--strip") == {
        "a.gif": "written"
    }


def test_report_lists_dropped_metadata(tmp_cwd):
    text = PngImagePlugin.PngInfo()
    text.add_text("parameters", "a cat")
    exif, xmp = make_exif_with_gps(1).tobytes(), b"<x/>"
    cases = {
        "a.png": (
            encode_image(make_photo(), pnginfo=text, exif=exif) + b"!",
            "EXIF, text and trailing bytes",
        ),
        "b.png": (insert_chunks(encode_image(make_photo()), (b"mkBF", b"")), "private chunks"),
        "c.jpg": (encode_image(make_photo(), "JPEG", exif=exif, comment="a cat"), "EXIF and text"),
        "d.webp": (encode_image(make_photo(), "WEBP", xmp=xmp), "XMP"),
        "e.gif": (encode_image(make_photo(), "GIF", comment="a cat"), "text"),
        "f.tif": (encode_image(make_photo(), "TIFF", description="a cat"), "text"),
        "g.avif": (encode_image(make_photo(), "AVIF", exif=exif, xmp=xmp), "EXIF and XMP"),
    }
    for name, (data, kinds) in cases.items():
        (report,) = kmq.compress_files(write_file(name, data), f"{name}.png")
        assert report.message == f"its metadata was dropped: {kinds}"
    assert kmq.compress_files(write_file("plain.png", make_photo()), "out.png")[0].message is None


def test_result_notes_merged_frames():
    layers = [
        Layer(np.full((5, 7), 1 + index // 3, np.uint8), 0, 0, True, "none", 100)
        for index in range(6)
    ]
    result = kmq.compress(encode_layers("gif", layers), format="gif")
    assert result.notes == ("equal frames were merged, so 6 became 2",)


def make_apng_with_durations(frames):
    """Return a 1×1 greyscale APNG with one frame for each (seconds, grey value) in `frames`."""
    data = b"\x89PNG\r\n\x1a\n" + make_chunk(b"IHDR", struct.pack(">IIBB3x", 1, 1, 8, 0))
    parts = [data, make_chunk(b"acTL", struct.pack(">II", len(frames), 0))]
    for index, (duration, gray) in enumerate(frames):
        fields = max(0, 2 * index - 1), 1, 1, 0, 0, *duration.as_integer_ratio(), 0, 0
        parts.append(make_chunk(b"fcTL", struct.pack(">5I2H2B", *fields)))
        rows = (
            b"x\x01\x01\x02\0\xfd\xff\0" + bytes([gray]) + (2 + gray << 16 | 1 + gray).to_bytes(4)
        )
        parts.append(
            make_chunk(b"fdAT", (2 * index).to_bytes(4) + rows)
            if index
            else make_chunk(b"IDAT", rows)
        )
    return b"".join([*parts, make_chunk(b"IEND", b"")])


def test_extreme_frame_durations_round_trip_or_raise_write_error():
    long_apng = make_apng_with_durations([(Fraction(65535), index % 2) for index in range(1000)])
    irregular_apng = make_apng_with_durations(
        [(Fraction(1000, 60001 + index), index // 20) for index in range(40)]
    )
    for source, seconds in (long_apng, 65_535_000), (irregular_apng, 0.666):
        for format in "kmq", "png", "webp":
            data = kmq.compress(source, format=format).to_bytes()
            assert kmq.compress(data).duration == pytest.approx(seconds, abs=0.002)
    with pytest.raises(kmq.WriteError, match="more frames"):
        kmq.compress(long_apng, format="gif")


def test_pillow_save_preserves_per_scene_palettes():
    frames = [make_indexed_pixels(seed, 200, (30, 40)) for seed in range(3)]
    image = Image.open(io.BytesIO(kmq.compress(encode_apng(frames), 256).to_bytes()))
    assert (
        np.array([frame for frame, _ in decode_frames(encode_image(image, save_all=True))])
        == frames
    ).all()
    saved = encode_image(image, "KMQ", save_all=True, duration=np.array([20, 40, 60]))
    assert [duration for _, duration in decode_frames(saved)] == [20, 40, 60]


def test_shared_palette_includes_colors_of_every_frame(tmp_cwd):
    frames = np.full((3, 32, 32, 4), 255, np.uint8)
    frames[1, 5, 5], frames[2, :9] = (250, 255, 255, 255), (0, 0, 0, 255)
    write_file("src/a.png", encode_apng(frames)), write_file("src/b.png", frames[2])
    reports = kmq.compress_files("src", "out", shared=True, format="png")
    assert [report.quality for report in reports] == [100, 100]


@pytest.mark.parametrize("shared", [False, True])
def test_fixed_transparent_entry_keeps_its_rgb_in_animation(tmp_cwd, shared):
    write_file("a.png", encode_apng(make_pan_frames(3, 32)))
    kmq.compress_files("a.png", "a.gif", palette="#ff00ff00", colors=16, shared=shared)
    data = (tmp_cwd / "a.gif").read_bytes()
    assert (2 << (data[10] & 7), data[13:16]) == (16, b"\xff\0\xff")


def test_multiple_inputs_reject_output_directory_named_like_file(tmp_cwd):
    write_file("a.png", make_photo(1)), write_file("b.png", make_photo(2))
    assert "must be a directory" in run_expecting_error(
        "compress", "a.png", "b.png", "-o", "anim.gif", code=2
    )
    run_kmq("compress", "a.png", "b.png", "-o", "anim.gif/")
    run_kmq("compress", "a.png", "b.png", "-o", "v1.2")


def test_fixed_palette_report_shows_stored_bit_depth_and_omits_quality(tmp_cwd):
    palette = "#000,#fff,#0f0,#00f,#f00,#ff0,#f80"
    (report,) = run_for_reports("compress", CAT, "--palette", palette, "-o", "a.bin")
    assert (report["bits_per_index"], report["output_bytes"]) == (4, 226 * 300)
    stdout = run_kmq("compress", CAT, "--palette", palette, "-o", "a.bin").stdout
    assert b"quality  0.0" not in stdout and b"given colours" in stdout


@pytest.mark.parametrize("format", ["GIF", "PNG", "JPEG", "WEBP", "TIFF", "BMP", "AVIF", "APNG"])
def test_read_errors_do_not_expose_internal_exception_text(format):
    complete = (
        encode_apng(make_pan_frames(2, 8))
        if format == "APNG"
        else encode_image(make_photo(size=8), format)
    )
    generator = np.random.default_rng(0)
    variants = [complete[:size] for size in range(min(len(complete), 200))]
    for offset in range(min(len(complete), 300)):
        variants.append(
            complete[:offset] + generator.choice([b"\1", b"\xff"]) + complete[offset + 1 :]
        )
    errors = {}
    for data in variants:
        try:
            read_still(data) if format != "APNG" else kmq.compress(data, effort="fast")
        except kmq.ReadError as error:
            errors[data] = str(error)
    for size in range(min(len(complete) // 2, 200)):
        assert complete[:size] in errors, f"truncation to {size} bytes raised no error"
    internal_text = re.compile("unpack|index out|NoneType|reshape|broadcast|returned|<|array")
    assert {message for message in errors.values() if internal_text.search(message)} == set()
