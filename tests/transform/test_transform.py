"""The options --resize, --fit, --fps and --animate."""

import io
import os
from pathlib import Path

import numpy as np
import pytest
import reference_metrics
import scenes
from animations import decode_frames, encode_apng, make_pan_frames
from helpers import (
    CAT,
    LOGO,
    SCREENSHOT,
    encode_image,
    make_exif_with_gps,
    make_indexed_pixels,
    posix_only,
    run_expecting_error,
    run_for_reports,
    run_for_statuses,
    run_kmq,
    to_rgba,
    write_file,
)
from PIL import Image

import kmq


@pytest.mark.parametrize(
    ("resize", "fit", "size"),
    [
        ("200x", "inside", (200, 133)),
        ("x150", "inside", (226, 150)),
        ("200X100", "inside", (150, 100)),
        ((None, 30), "inside", (45, 30)),
        ("50%", "inside", (226, 150)),
        ("9000x9000", "inside", (451, 300)),
        ("1x", "inside", (1, 1)),
        ("100x100", "cover", (100, 100)),
        ("600x601", "cover", (600, 601)),
        ("600x601", "pad", (600, 601)),
    ],
)
def test_resize_and_fit_give_expected_dimensions(resize, fit, size):
    result = kmq.compress(CAT, resize=resize, fit=fit)
    assert (result.width, result.height, result.source_width) == (*size, 451)


@pytest.mark.parametrize(
    "options",
    [
        *({"resize": size} for size in ("800", "x", "0x5", "0%", "150%", "-3x", "auto", (1, 2, 3))),
        *({"fps": fps} for fps in (0, -1, "fast", "1/0", "1e999999999", float("nan"))),
        {"resize": "80x", "fit": "cover"},
        {"fit": "stretch"},
    ],
)
def test_invalid_transform_options_are_rejected(options):
    with pytest.raises(kmq.OptionError):
        kmq.compress(CAT, **options)


def test_quality_and_dpi_refer_to_resized_oriented_image(tmp_cwd):
    write_file("a.png", encode_image(to_rgba(CAT), exif=make_exif_with_gps(6), dpi=(300, 300)))
    (report,) = run_for_reports(
        "compress", "a.png", "-o", "b.png", "--resize", "150x", "--quality", 70
    )
    assert (report["source_width"], report["source_height"]) == (300, 451)
    assert (report["width"], report["height"]) == (150, 226)
    expected = Image.fromarray(np.rot90(to_rgba(CAT), -1)).resize(
        (150, 226), Image.Resampling.LANCZOS
    )
    assert report["quality"] == pytest.approx(
        reference_metrics.compute_score(to_rgba(expected), to_rgba("b.png")), abs=0.2
    )
    assert Image.open("b.png").info["dpi"] == pytest.approx((150, 150), abs=0.1)


def test_cover_crops_center_and_pad_adds_white_or_transparent():
    pixels = np.full((20, 60, 3), 90, np.uint8)
    pixels[:, :10] = pixels[:, -10:] = 255, 0, 0
    assert (to_rgba(kmq.compress(pixels, resize="40x40", fit="cover"))[..., :3] == 90).all()
    padded = to_rgba(kmq.compress(pixels, resize="60x40", fit="pad"))
    assert (padded[10:30, :, :3] == pixels).all()
    assert (padded[:10] == 255).all()
    assert not to_rgba(kmq.compress(LOGO, resize="90x30", fit="pad"))[:, :30].any()


def test_resize_does_not_bleed_rgb_from_transparent_pixels(tmp_cwd):
    pixels = np.full((60, 60, 4), [255, 0, 0, 0], np.uint8)
    pixels[15:45, 15:45] = 0, 0, 255, 255
    write_file("a.png", pixels)
    run_kmq("compress", "a.png", "--in-place", "--resize", "23x")
    assert to_rgba("a.png").shape == (23, 23, 4)
    assert to_rgba("a.png")[..., 0].max() <= 2


def test_png_is_resized_even_if_larger_or_lossless(tmp_cwd):
    write_file(
        "a.png",
        encode_image(make_indexed_pixels(0, 2, (20, 20)).repeat(9, 0).repeat(9, 1), optimize=True),
    )
    run_kmq("compress", "a.png", "-o", "b.png", "--resize", "170x")
    assert to_rgba("b.png").shape == (170, 170, 4)
    run_kmq("compress", CAT, "-o", "c.png", "--resize", "100x", "--quality", 100)
    assert (
        to_rgba("c.png") == to_rgba(Image.open(CAT).resize((100, 67), Image.Resampling.LANCZOS))
    ).all()


def test_in_place_resize_is_maximum_size(tmp_cwd):
    write_file("finished.png", SCREENSHOT.read_bytes())
    run_kmq("compress", ".", "--in-place")
    rows, columns = np.indices((200, 500))
    write_file(
        "rainbow.png",
        scenes.quantize_with_noise(
            np.dstack([columns / 2, rows * 1.27, 255 - (rows + columns) / 3]), 1
        ),
    )
    write_file("turned.png", encode_image(to_rgba(SCREENSHOT), exif=make_exif_with_gps(6)))
    write_file("small.png", make_indexed_pixels(0, 4, (9, 9)))
    for name in "tests/a.png", "button.9.png":
        write_file(name, SCREENSHOT.read_bytes())
    write_file("kmq.toml", b'resize = "400x"')
    assert run_for_statuses("compress", ".", "--check", code=1)["finished.png"] == "would-change"
    run_kmq("compress", ".", "--in-place")
    assert {path.name: Image.open(path).size for path in tmp_cwd.rglob("*.png")} == {
        "finished.png": (400, 250),
        "rainbow.png": (400, 160),
        "turned.png": (640, 400),
        "small.png": (9, 9),
        "a.png": (800, 500),
        "button.9.png": (800, 500),
    }
    assert Image.open("turned.png").getexif()[274] == 6
    run_kmq("compress", ".", "--check")
    write_file("indexed.png", encode_image(Image.open(CAT).quantize()))
    assert "--indexed" in run_expecting_error("compress", "indexed.png", "--check", code=1)
    assert "largest size" in run_expecting_error(
        "compress", ".", "--in-place", "--resize", "50%", code=2
    )


def test_auto_resize_downscales_only_when_max_size_is_small(tmp_cwd):
    def score_at_source_size(**options):
        result = kmq.compress(CAT, max_size=5000, format="png", **options)
        assert len(result.to_bytes()) <= 5000
        upscaled = result.to_image().convert("RGB").resize((451, 300), Image.Resampling.LANCZOS)
        return reference_metrics.compute_score(to_rgba(CAT), to_rgba(upscaled))

    assert score_at_source_size(resize="auto") > score_at_source_size() + 5
    assert kmq.compress(SCREENSHOT, max_size=12_000, format="png", resize="auto").width == 800
    assert b"--resize auto" in run_kmq("compress", CAT, "-o", "a.gif", "--max-size", 8000).stdout
    assert b"--resize" not in run_kmq("compress", CAT, "-o", "b.gif", "--max-size", "50KB").stdout
    animation = kmq.compress(
        encode_apng(make_pan_frames(6, 96)), max_size=2500, format="gif", resize="auto"
    )
    assert animation.width < 96
    assert len(animation.to_bytes()) <= 2500


@pytest.mark.parametrize("seed", range(20))
def test_fps_preserves_duration_and_last_frame_without_adding_frames(seed):
    generator = np.random.default_rng(seed)
    durations_ms = generator.choice([20, 30, 40, 100, 700], generator.integers(2, 30)).tolist()
    frames = [
        np.full((4, 4, 4), [frame_number, 0, 0, 255], np.uint8)
        for frame_number in range(len(durations_ms))
    ]
    fps = generator.choice([0.5, 5, 12, 29.97, 60])
    result = kmq.compress(encode_apng(frames, durations_ms), 256, fps=fps, format="png")
    frame_numbers = [frame[0, 0, 0] for frame, _ in decode_frames(result.to_bytes())]
    assert result.duration == pytest.approx(sum(durations_ms) / 1000, abs=0.002)
    assert frame_numbers == sorted(set(frame_numbers))
    assert frame_numbers[-1] == len(durations_ms) - 1
    assert len(frame_numbers) <= fps * result.duration + 1


def test_fps_is_applied_to_gif_within_max_size(tmp_cwd):
    write_file("a.gif", kmq.compress(encode_apng(make_pan_frames(6), 50), format="gif").to_bytes())
    run_kmq("compress", "a.gif", "-o", "b.gif", "--fps", 10, "--max-size", "1MB")
    assert [duration_ms for _, duration_ms in decode_frames(Path("b.gif").read_bytes())] == [
        100
    ] * 3


def test_animate_sorts_frames_in_natural_order(tmp_cwd):
    names = [f"frames/f{frame_number}.png" for frame_number in (1, 2, 10)]
    for frame_number, name in enumerate(names):
        write_file(name, np.full((6, 8, 4), [frame_number, 0, 0, 255], np.uint8))
    for inputs in ["frames"], ["frames"], sorted(names):
        (report,) = run_for_reports(
            "compress", *inputs, "--animate", "--fps", 4, "-o", "frames/all.gif"
        )
        decoded = decode_frames(Path("frames/all.gif").read_bytes())
        assert [(frame[0, 0, 0], duration_ms) for frame, duration_ms in decoded] == [
            (0, 250),
            (1, 250),
            (2, 250),
        ]
        assert report["input_bytes"] == sum(map(os.path.getsize, names))
    assert (
        kmq.compress(names, fps=4, format="gif").to_bytes() == Path("frames/all.gif").read_bytes()
    )
    assert kmq.compress([io.BytesIO(CAT.read_bytes()), CAT], resize="40x").duration == 0.2
    assert "is an input" in run_expecting_error(
        "compress", "frames", "--animate", "-o", names[0], "-f"
    )
    write_file("frames/f3.png", np.zeros((7, 8, 4), np.uint8))
    assert "f3.png is 8×7" in run_expecting_error(
        "compress", *names, "frames/f3.png", "--animate", "-o", "b.gif"
    )
    assert "-o FILE" in run_expecting_error("compress", "frames", "--animate", code=2)


@posix_only
def test_animation_gets_strictest_frame_permissions(tmp_cwd):
    for name, mode in ("f/1.png", 0o644), ("f/2.png", 0o600):
        write_file(name, make_indexed_pixels(mode, 4, (9, 9))).chmod(mode)
    kmq.compress_files("f", "a.gif", animate=True)
    assert os.stat("a.gif").st_mode & 0o077 == 0
