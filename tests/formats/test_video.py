"""Video input."""

import sys
from pathlib import Path

import numpy as np
import pytest
from animations import decode_frames, make_pan_frames
from helpers import run_expecting_error, run_for_reports, run_for_statuses, run_kmq, to_rgba

import kmq
from kmq.encode.arguments import make_options
from kmq.formats.reader import open_image
from kmq.transform import apply_transforms

pytest.importorskip("av")
from videos import make_quadrants, write_video


def decode_first_frame(path, **options):
    """Return the first frame of the video at `path` as integer RGBA."""
    return to_rgba(kmq.compress(path, 256, format="png", **options).to_bytes()).astype(int)


def sample_corners(pixels):
    """Return one pixel from near each of the four corners."""
    return pixels[[5, 5, -5, -5], [5, -5, 5, -5]]


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("a.mp4", "libx264", "yuv420p"),
        ("a.mov", "libx265", "yuv420p10le"),
        ("a.webm", "libvpx-vp9", "yuv420p"),
        ("a.mkv", "ffv1", "yuv444p"),
    ],
)
def test_video_reader_preserves_frames_and_variable_durations(tmp_cwd, name, codec, pixel_format):
    write_video(name, make_pan_frames(4, 64), codec, pixel_format, timestamps_ms=[0, 40, 340, 400])
    (report,) = run_for_reports("compress", name, "-o", "a.webp", "-k", 256)
    assert (report["frames"], report["duration"]) == pytest.approx((4, 0.44), abs=0.025)
    actual = decode_frames(Path("a.webp").read_bytes())
    assert [duration_ms for _, duration_ms in actual[:3]] == [40, 300, 60]
    assert np.abs(actual[2][0].astype(int) - make_pan_frames(4, 64)[2]).mean() < 4


@pytest.mark.parametrize("matrix", [1, 6], ids=["709", "601"])
@pytest.mark.parametrize("full_range", [False, True])
def test_video_reader_applies_color_matrix_and_range(tmp_cwd, matrix, full_range):
    def configure_stream(stream):
        stream.cctx.colorspace, stream.cctx.color_range = matrix, 1 + full_range

    actual = decode_first_frame(
        write_video("a.mp4", [make_quadrants()] * 2, configure_stream=configure_stream)
    )
    assert np.abs(sample_corners(actual) - sample_corners(make_quadrants())).max() <= 3


@pytest.mark.parametrize("degrees", [90, 180, 270])
@pytest.mark.parametrize("flipped", [False, True])
def test_video_reader_applies_display_rotation(tmp_cwd, degrees, flipped):
    write_video(
        "a.mov",
        [make_quadrants()] * 2,
        configure_stream=lambda stream: stream.set_display_rotation(degrees, hflip=flipped),
    )
    expected = np.rot90(make_quadrants(), degrees // 90)[:, :: -1 if flipped else 1]
    assert (actual := decode_first_frame("a.mov")).shape == expected.shape
    assert np.abs(sample_corners(actual) - sample_corners(expected)).max() <= 3


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [("a.webm", "libvpx-vp9", "yuva420p"), ("a.mov", "qtrle", "argb")],
)
def test_video_reader_preserves_alpha(tmp_cwd, name, codec, pixel_format):
    pixels = make_quadrants()
    pixels[:24, :32, 3], pixels[24:, 32:, 3] = 0, 128
    actual = decode_first_frame(write_video(name, [pixels] * 2, codec, pixel_format))
    assert sample_corners(actual)[:, 3] == pytest.approx([0, 255, 255, 128], abs=2)


def test_hdr_video_is_tone_mapped(tmp_cwd):
    def configure_stream(stream):
        stream.cctx.color_primaries, stream.cctx.color_trc = 9, 16

    gray = np.full((48, 64, 4), [148, 148, 148, 255], np.uint8)  # PQ reference white
    result = kmq.compress(
        write_video(
            "a.mp4", [gray] * 2, "libx265", "yuv420p10le", configure_stream=configure_stream
        )
    )
    assert result.palette[result.indices[0, 0], 1] > 245
    assert "HDR" in result.notes[0]


@pytest.mark.parametrize("name", ["a.mp4", "b.mp4", "a.mkv"])
def test_truncated_video_is_rejected(tmp_cwd, name):
    options = {"movflags": "faststart"} if name == "b.mp4" else {}
    complete = Path(
        write_video(name, np.tile(make_pan_frames(6, 64), (10, 1, 1, 1)), **options)
    ).read_bytes()
    Path(name).write_bytes(complete[: len(complete) // 2])
    assert "video" in run_expecting_error("compress", name, "-o", "a.gif")
    assert not Path("a.gif").exists()


def test_playlist_with_video_suffix_is_rejected(tmp_cwd):
    write_video("other.mp4", [make_quadrants()] * 2)
    for text in "ffconcat version 1.0\nfile other.mp4\n", "#EXTM3U\n#EXTINF:1,\nother.mp4\n":
        for header in b"", b"\0\0\0\x08ftyp":
            Path("a.mp4").write_bytes(header + text.encode())
            run_expecting_error("compress", "a.mp4", "-o", "a.gif")


def test_video_converts_with_size_limit_and_is_ignored_in_directories(tmp_cwd):
    write_video("a.mp4", np.repeat(make_pan_frames(6, 96), 5, 0))
    options = "--resize", "48x", "--fps", 5, "--max-size", "6KB"
    (report,) = run_for_reports("compress", "a.mp4", "-o", "a.gif", *options)
    assert (report["source_width"], report["width"], report["duration"]) == (96, 48, 1.2)
    assert report["frames"] <= 6
    assert report["output_bytes"] <= 6000
    piped = run_kmq("compress", "-", "--format", "gif", *options, input=Path("a.mp4").read_bytes())
    assert piped.stdout == Path("a.gif").read_bytes()
    assert run_for_statuses("compress", ".", "-o", "out") == {"a.gif": "written"}


def test_missing_video_extra_is_named_in_error(tmp_cwd, monkeypatch):
    write_video("a.mp4", [make_quadrants()] * 2)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(kmq.ReadError, match=r"kmq\[video\]"):
        kmq.compress("a.mp4")


def test_concurrent_video_iterators_are_independent(tmp_cwd):
    """A frame below the target quality starts a lossless pass during the lossy pass."""
    noise = np.random.default_rng(0).integers(0, 256, (12, 160, 160, 4), np.uint8)
    path = write_video("a.mkv", noise, "ffv1", "yuv444p")
    with open_image(path) as source:
        resampled = apply_transforms(source, make_options(fps=12.5))
        expected_frames = [image.pixels for image in resampled.iter_images()]
        assert len(expected_frames) > 1
        for expected, image in zip(expected_frames, resampled.iter_images(), strict=True):
            assert (image.pixels == expected).all()
            assert (next(resampled.iter_images()).pixels == expected_frames[0]).all()
