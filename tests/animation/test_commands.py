"""Command-line handling of animations and indexed files."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from animations import (
    TYPING,
    decode_frames,
    encode_apng,
    make_pan_frames,
    make_recording,
    sample_frames,
)
from helpers import (
    CAT,
    encode_image,
    insert_chunks,
    make_exif_with_gps,
    make_indexed_pixels,
    parse_chunks,
    read_snapshot,
    run_expecting_error,
    run_for_reports,
    run_for_statuses,
    run_kmq,
    to_rgba,
    write_file,
)
from PIL import Image

import kmq
from kmq.parallel import progress_callback


def test_animation_round_trips_through_compress_inspect_and_decompress(tmp_cwd):
    (compress_report,) = run_for_reports("compress", TYPING, "-o", "a.kmq", "--quality", 75)
    assert (compress_report["frames"], compress_report["duration"]) == (17, 3.42)
    (inspect_report,) = run_for_reports("inspect", "a.kmq", "--against", TYPING)
    for name in "frames", "duration", "colors", "quality", "raw_bits", "packed_bits":
        assert inspect_report[name] == compress_report[name], name
    assert (inspect_report["psnr"], inspect_report["plays"]) == (
        pytest.approx(compress_report["psnr"]),
        0,
    )
    assert b"17 frames in 3.42 s, for ever" in run_kmq("inspect", "a.kmq").stdout
    for name in "b.gif", "b.png", "b.webp":
        run_kmq("decompress", "a.kmq", "-o", name)
        assert run_for_reports("inspect", name, "--against", "a.kmq")[0]["quality"] == 100
    (still_report,) = run_for_reports("inspect", CAT)
    assert (still_report["frames"], still_report["duration"]) == (1, None)


def test_animation_round_trips_through_pipes():
    source = encode_apng(frames := [make_indexed_pixels(seed, 7, (20, 30)) for seed in range(3)])
    compressed = run_kmq("compress", "-", input=source).stdout
    restored = run_kmq("decompress", "-", "--format", "webp", input=compressed).stdout
    assert (sample_frames(decode_frames(restored)) == frames).all()


def test_unsupported_animation_operations_give_errors(tmp_cwd):
    write_file("long.png", encode_apng(make_pan_frames(3, 16)))
    write_file("short.png", encode_apng(make_pan_frames(2, 16)))
    assert "lasts 0.2 s" in run_expecting_error("inspect", "short.png", "--against", "long.png")
    assert "only one of" in run_expecting_error("inspect", "short.png", "--against", CAT)
    assert "holds one still" in run_expecting_error("compress", "long.png", "-o", "a.h")
    assert "--in-place or --check" in run_expecting_error(
        "compress", "long.png", "--indexed", code=2
    )


def test_shared_palette_covers_animations_and_stills(tmp_cwd):
    write_file("src/a.png", encode_apng(make_pan_frames(3, 32)))
    write_file("src/b.png", make_recording(1)[0])
    run_kmq("compress", "src", "--shared", "-k", 12, "--format", "png", "-o", "out")
    frames = decode_frames(Path("out/a.png").read_bytes())
    colors = np.vstack(
        [pixels.reshape(-1, 4) for pixels, _ in [*frames, (to_rgba("out/b.png"), 0)]]
    )
    assert len(frames) == 3
    assert len(np.unique(colors, axis=0)) <= 12


def test_recompressed_gif_does_not_grow(tmp_cwd):
    compressed_gif = kmq.compress(TYPING, quality=40, format="gif").to_bytes()
    (report,) = run_for_reports(
        "compress", write_file("a.gif", compressed_gif), "-o", "b.gif", "--quality", "0-99"
    )
    assert report["output_bytes"] <= len(compressed_gif)
    assert (report["quality"], report["frames"]) == (100, len(decode_frames(compressed_gif)))


@pytest.fixture
def repository(tmp_cwd):
    comment = b"!\xfe\5hello\0"
    write_file("demo.gif", TYPING.read_bytes()[:-1] + comment + b";trailer")
    write_file(
        "clip.png",
        insert_chunks(encode_apng(make_recording(5, 1), loop=3), (b"tEXt", b"Author\0someone")),
    )
    write_file("indexed.png", encode_image(Image.open(CAT).quantize()))
    write_file("still.gif", encode_image(Image.open(CAT).quantize(), "GIF"))
    shutil.copyfile(CAT, "cat.png")


def test_in_place_skips_indexed_files_without_indexed_flag(repository):
    before = read_snapshot(".")
    total_bytes = sum(len(data) for name, (data, _) in before.items() if name != "cat.png")
    summary = run_kmq("compress", ".", "--in-place").stdout.decode().splitlines()[-1]
    assert (
        f"4 indexed or animated files of {total_bytes:,} bytes; --indexed includes them" in summary
    )
    assert {name for name, state in read_snapshot(".").items() if state != before[name]} == {
        "cat.png"
    }
    assert run_for_statuses("compress", "cat.png", "--in-place", "--indexed") == {
        "cat.png": "skipped"
    }


def test_in_place_shrinks_each_file_once_and_keeps_its_format(repository, tmp_path_factory):
    shutil.copytree(".", original_directory := tmp_path_factory.mktemp("before") / "files")
    before = read_snapshot(".")
    statuses = run_for_statuses("compress", ".", "--check", "--indexed", code=1)
    assert (set(statuses.values()), read_snapshot(".")) == ({"would-change"}, before)
    assert set(run_for_statuses("compress", ".", "--in-place", "--indexed").values()) == {"written"}
    after = read_snapshot(".")
    for name, (data, _) in after.items():
        assert data[:4] == before[name][0][:4]
        assert len(data) < len(before[name][0])
        assert (
            run_for_reports("inspect", name, "--against", original_directory / name)[0]["quality"]
            >= 80
        )
    assert b"hello" in after["demo.gif"][0]
    assert after["demo.gif"][0].endswith(b";trailer")
    assert parse_chunks(after["clip.png"][0])[b"tEXt"] == b"Author\0someone"
    assert Image.open(io.BytesIO(after["clip.png"][0])).info["loop"] == 3

    run_kmq("compress", ".", "--check", "--indexed")
    run_kmq("compress", ".", "--in-place", "--indexed", "--quality", 30)
    assert b"--indexed" not in run_kmq("compress", ".", "--in-place").stdout
    assert read_snapshot(".") == after

    run_kmq("compress", ".", "--in-place", "--indexed", "--strip")
    stripped = read_snapshot(".")
    assert not any(b"hello" in data or b"someone" in data for data, _ in stripped.values())
    for name in "demo.gif", "clip.png":
        assert (
            sample_frames(decode_frames(stripped[name][0]), 20)
            == sample_frames(decode_frames(after[name][0]), 20)
        ).all()
    run_kmq("compress", ".", "--check", "--indexed", "--strip")


def test_in_place_preserves_pixel_art_and_label_maps(tmp_cwd):
    frames = [make_indexed_pixels(seed, 20, (90, 90)) for seed in range(3)]
    write_file("art.png", encode_apng(frames, compress_level=0))
    label_ids = np.arange(200, dtype=np.uint8).reshape(10, 20).repeat(9, 0).repeat(9, 1)
    labels = Image.fromarray(label_ids)
    labels.putpalette(np.random.default_rng(0).integers(0, 256, 768, np.uint8).tobytes())
    write_file("labels.png", encode_image(labels, compress_level=0))
    assert run_for_statuses("compress", ".", "--in-place", "--indexed") == {
        "art.png": "written",
        "labels.png": "skipped",
    }
    assert (sample_frames(decode_frames(Path("art.png").read_bytes())) == frames).all()
    assert (np.asarray(Image.open("labels.png")) == label_ids).all()


def test_in_place_leaves_rotated_and_corrupt_animations_unchanged(tmp_cwd):
    write_file("turned.png", encode_apng(make_recording(3), exif=make_exif_with_gps(6)))
    write_file("cut.gif", TYPING.read_bytes()[:9000])
    write_file("stub.gif", b"GIF89a")
    before = read_snapshot(".")
    assert set(run_for_statuses("compress", ".", "--in-place").values()) == {"skipped"}
    statuses = run_for_statuses("compress", ".", "--in-place", "--indexed", code=3)
    assert statuses == {"turned.png": "skipped", "cut.gif": "error", "stub.gif": "error"}
    assert read_snapshot(".") == before


def test_progress_callback_receives_frame_number_and_count():
    calls = []
    token = progress_callback.set(lambda *arguments: calls.append(arguments))
    kmq.compress(encode_apng(make_pan_frames(3, 16)))
    progress_callback.reset(token)
    assert calls[-3:] == [(1, 3), (2, 3), (3, 3)]
