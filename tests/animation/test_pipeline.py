"""Animation encoding through the Python API."""

import io
import subprocess
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from animations import (
    FORMATS,
    TYPING,
    decode_frames,
    encode_apng,
    make_pan_frames,
    make_recording,
    make_sprite_frames,
    sample_frames,
)
from helpers import CAT, LOGO, make_indexed_pixels, requires_program, to_rgba, write_file
from parameters import parametrize_seeds
from PIL import Image, ImageColor, ImageDraw

import kmq
from kmq.image import RgbaImage
from kmq.metrics.quality_metric import QualityMetric

parametrize_formats = pytest.mark.parametrize("format", FORMATS)


def decode_result(result, format=None):
    """Return the frames of `result`, encoded in `format`, decoded and sampled every 100 ms."""
    return sample_frames(decode_frames(result.to_bytes(format)))


def count_colors(frame):
    return len(np.unique(frame.view("<u4")))


def make_partial_alpha_frames():
    logo = to_rgba(Image.open(LOGO).reduce(4))
    return np.array([np.roll(logo, 3 * step, 1) for step in range(5)])


def make_two_scenes():
    second = make_pan_frames(3, 96)[..., [2, 0, 1, 3]] // np.array([1, 3, 1, 1], np.uint8)
    return np.concatenate([make_pan_frames(3, 96), second])


@parametrize_formats
@parametrize_seeds(10, partial_alpha=[True, False, False], packed=[False] * 8 + [True] * 2)
def test_animation_with_few_colors_round_trips_losslessly(format, seed, partial_alpha, packed):
    generator = np.random.default_rng(seed)
    color_count, shape = int(generator.choice([2, 5, 16, 100, 256])), generator.integers(1, 50, 2)
    frames = [
        make_indexed_pixels(seed, color_count, shape, alpha=partial_alpha and format != "gif")
    ]
    for frame_index in range(5):
        frame = np.roll(frames[-1], generator.integers(3), 1)
        if generator.random() < 0.4:  # a frame with a different palette
            frame = make_indexed_pixels(100 * seed + frame_index + 1, color_count, shape)
        frame[(frame == frame[0, 0]).all(2) & (generator.random() < 0.4)] = 0
        frames.append(frame)
    result = kmq.compress(
        encode_apng(frames), color_count, format=format, packed=packed and format == "kmq"
    )
    assert (result.quality, result.psnr, result.duration) == (100, None, 0.6)
    # If a GIF's first frame has no transparent index, Pillow ignores those of later frames.
    assert (format, color_count) == ("gif", 256) or (decode_result(result) == frames).all()
    assert (sample_frames(decode_frames(result.to_image())) == frames).all()


@parametrize_formats
@pytest.mark.parametrize(
    "make_frames",
    [lambda: make_recording(noise=3), make_pan_frames, make_two_scenes, make_partial_alpha_frames],
)
def test_every_frame_meets_target_quality_and_local_error_limits(format, make_frames):
    frames = make_frames()
    if format == "gif":
        frames = np.where(frames[..., 3:] < 128, 0, frames | np.array([0, 0, 0, 255], np.uint8))
    result = kmq.compress(encode_apng(frames), quality=70, format=format)
    metrics, results = (
        [QualityMetric(RgbaImage(frame)) for frame in frames],
        map(RgbaImage, decode_result(result)),
    )
    scores = []
    for metric, image in zip(metrics, results, strict=True):
        scores.append(metric.score(image))
        assert metric.measure_error_ratios(image, 70).max() <= 1
    assert 70 <= result.quality <= min(scores) < result.quality + 0.2
    assert result.notes == ()


@parametrize_formats
@pytest.mark.parametrize("options", [{}, {"quality": "0-75"}, {"dither": 1}, {"method": "classic"}])
def test_static_regions_do_not_flicker_or_keep_sprite_trails(format, options):
    frames = make_sprite_frames(to_rgba(CAT)[60:140, 120:220], color=(0, 0, 255, 255))
    actual = decode_result(kmq.compress(encode_apng(frames), format=format, **options))
    assert (actual[:, 30:] == actual[0, 30:]).all()
    assert ((actual[:, :20, :, 2] > 240) == (frames[:, :20, :, 2] == 255)).all()


@parametrize_formats
@pytest.mark.parametrize("options", [{"colors": 16}, {"quality": "0-60"}, {"quality": 85}])
@pytest.mark.parametrize("background", ["white", "#282a36"])
def test_faded_out_text_leaves_no_ghosting(format, options, background):
    def make_frame(opacity):
        image = Image.new("RGBA", (160, 90), background)
        image.paste(Image.fromarray(to_rgba(CAT)[100:140, 100:260]))
        empty = image.copy()
        ImageDraw.Draw(image).text((20, 52), "PIN 4711", "#888", font_size=22)
        return np.array(Image.blend(empty, image, opacity))

    frames = np.array([make_frame(opacity) for opacity in (1, 0.5, 0.2, 0.06, 0.03, 0.01, 0, 0)])
    last_frame = decode_result(kmq.compress(encode_apng(frames), format=format, **options))[-1]
    assert count_colors(last_frame[48:]) == 1


def test_text_in_similar_colors_keeps_its_hues():
    text_colors = "#f8f8f2", "#50fa7b", "#ff5555", "#f1fa8c", "#8be9fd", "#bd93f9", "#ffb86c"
    image, frames = Image.new("RGBA", (300, 160), "#282a36"), []
    for line, text_color in enumerate(text_colors):
        text = "cedar ember amber knoll fjord" if line % 4 == 0 else "juniper"
        ImageDraw.Draw(image).text((8, 4 + 22 * line), text, text_color, font_size=16)
        frames.append(np.array(image))
    last_frame = decode_result(kmq.compress(encode_apng(frames), format="gif"))[-1].astype(int)
    for text_color in text_colors:
        color = np.array(ImageColor.getrgb(text_color))
        actual = last_frame[np.abs(frames[-1][..., :3] - color).max(2) < 20][:, :3].mean(0)
        assert np.ptp(actual - color) < 30, text_color


@parametrize_formats
def test_quality_search_handles_fully_transparent_frames(format):
    frames = np.zeros((3, 20, 20, 4), np.uint8)
    frames[1, ..., 0] = 9
    assert not decode_result(kmq.compress(encode_apng(frames), quality=70, format=format))[0][
        ..., 3
    ].any()


def test_temporal_filter_suppresses_noise():
    clean, noisy = (
        kmq.compress(encode_apng(make_recording(16, noise)), quality="0-70", format="gif")
        for noise in (0, 2)
    )
    assert len(noisy.to_bytes()) < 2.5 * len(clean.to_bytes())
    assert (
        np.mean(
            [
                (previous != current)[30:].any(2)
                for previous, current in pairwise(decode_result(noisy))
            ]
        )
        < 0.01
    )


@parametrize_formats
def test_low_contrast_change_appears_in_correct_frame(format):
    frames = make_recording(6)
    frames[3:, 60:90, 20:180, :3] -= np.minimum(frames[3:, 60:90, 20:180, :3], 9)
    actual = decode_result(kmq.compress(encode_apng(frames), quality=85, format=format))
    means = actual[:, 60:90, 20:180, :3].mean((1, 2, 3))
    assert np.abs(means - frames[:, 60:90, 20:180, :3].mean((1, 2, 3))).max() < 2


@parametrize_formats
@pytest.mark.parametrize("color_count", [1, 2, 16])
@pytest.mark.parametrize("make_frames", [make_two_scenes, make_partial_alpha_frames])
def test_color_count_limit_applies_per_frame(format, color_count, make_frames):
    result = kmq.compress(encode_apng(make_frames()), color_count, format=format)
    assert max(map(count_colors, decode_result(result))) == result.colors <= color_count
    assert (result.palette[result.indices][..., :3] == decode_result(result)[0, ..., :3]).all()


OPTIONS = [
    {"quality": "0-80"},
    {"quality": "0-20", "effort": "fast"},
    {"colors": 3},
    {"palette": "#000,#fff"},
    {"palette": "#000,#fff,#f008,#0000"},
    {"palette": "#123,#fff", "colors": 9},
    {"dither": "ordered"},
]


@parametrize_seeds(28, format=FORMATS, options=OPTIONS)
def test_reported_quality_matches_decoded_frames_with_changing_transparency(seed, format, options):
    generator = np.random.default_rng(seed)
    height, width = generator.integers(2, 60, 2)
    frames = make_pan_frames(4)[:, :height, :width].copy()
    for frame in frames[1:]:
        frame[generator.integers(1, 2 * height) :, generator.integers(width) :] = 0
    result = kmq.compress(encode_apng(frames), format=format, **options)
    pairs = zip(frames, decode_result(result, "kmq"), strict=True)
    min_score = min(
        QualityMetric(RgbaImage(source)).score(RgbaImage(actual)) for source, actual in pairs
    )
    assert result.quality == pytest.approx(max(0, min_score), abs=0.15)


def test_each_scene_gets_separate_palette():
    both_scenes, first_scene = (
        kmq.compress(encode_apng(make_two_scenes()[:frame_count]), 8) for frame_count in (6, 3)
    )
    assert (
        np.unique(decode_result(both_scenes)[:3].view("<u4"))
        == np.unique(decode_result(first_scene).view("<u4"))
    ).all()


@parametrize_formats
def test_animation_uses_only_fixed_palette_colors(format):
    actual = decode_result(
        kmq.compress(
            encode_apng(make_pan_frames()), palette=["#000", "#643", "#c84"], format=format
        )
    )
    assert {*map(tuple, actual.reshape(-1, 4)[:, :3])} == {(0, 0, 0), (102, 68, 51), (204, 136, 68)}


@parametrize_formats
def test_animation_has_same_pixels_in_every_output_format(format):
    result = kmq.compress(encode_apng(make_two_scenes()), 200, format=format)
    for output_format in FORMATS:
        assert (decode_result(result, output_format) == decode_result(result)).all()


def test_animation_respects_max_size():
    source = encode_apng(make_pan_frames(4, 64))
    quality_result = kmq.compress(source, quality=70, format="gif")
    size = len(quality_result.to_bytes())
    results = [
        kmq.compress(source, max_size=max_size, format="gif") for max_size in (size // 2, size)
    ]
    assert len(results[0].to_bytes()) <= size // 2 < len(results[1].to_bytes()) <= size
    assert results[0].quality < quality_result.quality - 4 <= results[1].quality
    with pytest.raises(kmq.UnmetError, match="the minimum is"):
        kmq.compress(source, max_size=20)


def test_gif_size_does_not_grow_from_thresholded_partial_alpha():
    frames = make_partial_alpha_frames()
    binary_alpha_frames = np.where(
        frames[..., 3:] < 128, 0, frames | np.array([0, 0, 0, 255], np.uint8)
    )
    results = [
        kmq.compress(encode_apng(source_frames), quality="0-70", format="gif")
        for source_frames in (frames, binary_alpha_frames)
    ]
    assert len(results[0].to_bytes()) < 1.2 * len(results[1].to_bytes())
    assert results[0].quality < 70
    assert "alpha was thresholded" in results[0].notes[0]


def test_unreachable_animation_quality_raises_unmet_error():
    with pytest.raises(kmq.UnmetError, match="with 4 colours"):
        kmq.compress(encode_apng(make_pan_frames(3)), 4, quality=90)
    with pytest.raises(kmq.UnmetError, match="lossless"):
        kmq.compress(encode_apng(make_pan_frames(3)), quality=100)
    assert 70 < kmq.compress(encode_apng(make_pan_frames(3)), quality="0-100").quality < 100


def test_classic_method_reduces_color_count_for_lower_quality():
    result = kmq.compress(encode_apng(make_pan_frames(3, 64)), quality=50, method="classic")
    assert result.quality >= 50
    assert result.colors < 128


@parametrize_formats
def test_identical_frames_merge_but_output_stays_animated(format):
    frames = make_pan_frames(2, 20)[[0, 0, 0, 1, 1]]
    frames[1::2, 0, 0, 0] ^= 1  # prevents Pillow from merging the frames
    data = kmq.compress(encode_apng(frames), 4, format=format).to_bytes()
    assert [duration_ms for _, duration_ms in decode_frames(data)] == [300, 200]
    assert kmq.compress(encode_apng(frames[:3]), 4, format=format).frames == 2


def test_duration_rounding_error_does_not_accumulate():
    frames = [make_indexed_pixels(seed, 3, (8, 8)) for seed in range(30)]
    result = kmq.compress(encode_apng(frames, 1000 / 30), format="gif")
    assert {duration_ms for _, duration_ms in decode_frames(result.to_bytes())} == {30, 40}
    assert (result.duration, result.quality) == (1, 100)
    for format in "png", "kmq":
        data = kmq.compress(encode_apng(frames, 1000 / 30), format=format).to_bytes()
        assert [duration_ms for _, duration_ms in decode_frames(data)] == pytest.approx(
            [1000 / 30] * 30
        )


def test_gif_drops_frames_above_50_fps_to_preserve_duration():
    frames = [make_indexed_pixels(seed, 3, (8, 8)) for seed in range(30)]
    result = kmq.compress(encode_apng(frames, 12), format="gif")
    assert min(duration_ms for _, duration_ms in decode_frames(result.to_bytes())) == 20
    assert result.duration == pytest.approx(0.36, abs=0.021)
    assert "50 frames a second" in result.notes[0]
    assert (decode_frames(result.to_bytes())[-1][0] == frames[-1]).all()


@parametrize_formats
def test_very_long_frame_duration_is_preserved(format):
    frames = [make_indexed_pixels(seed, 3, (8, 8)) for seed in range(2)]
    data = kmq.compress(encode_apng(frames, [2_000_000, 100]), format=format).to_bytes()
    assert sum(duration_ms for _, duration_ms in decode_frames(data)) == 2_000_100


def test_peak_memory_is_independent_of_frame_count():
    def measure_peak_bytes(repeat_count):
        source = encode_apng(np.tile(make_recording(20), (repeat_count, 1, 1, 1)))
        tracemalloc.start()
        kmq.compress(source, format="gif")
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_bytes(1)
    assert measure_peak_bytes(10) < measure_peak_bytes(1) + 40 * make_recording(1).nbytes


@requires_program("pngcheck")
@pytest.mark.parametrize("color_count", [16, 256])
def test_apng_output_passes_pngcheck(tmp_path, color_count):
    data = kmq.compress(TYPING, color_count, format="png").to_bytes()
    assert subprocess.run(["pngcheck", write_file(tmp_path / "a.png", data)]).returncode == 0


def test_pillow_plugin_saves_and_seeks_frames():
    first, *rest = map(
        Image.fromarray, frames := [make_indexed_pixels(seed, 9, (9, 9)) for seed in range(3)]
    )
    file = io.BytesIO()
    first.save(file, "KMQ", save_all=True, append_images=rest, duration=[50, 60, 70], loop=2)
    with Image.open(file) as image:
        assert (image.n_frames, image.is_animated, image.info["loop"]) == (3, True, 2)
        for frame_index in 2, 0, 1, 1:
            image.seek(frame_index)
            assert (image.tell(), image.info["duration"]) == (frame_index, 50 + 10 * frame_index)
            assert (to_rgba(image) == frames[frame_index]).all()
        with pytest.raises(EOFError):
            image.seek(3)
        image.save(still := io.BytesIO(), "KMQ")
    assert (to_rgba(kmq.decompress(still.getvalue())) == frames[1]).all()
    assert kmq.decompress(file.getvalue()).n_frames == 3


@pytest.mark.parametrize(
    ("format", "max_size"), [("gif", 12_000), ("png", 9000), ("webp", 8500), ("kmq", 3700)]
)
def test_sample_animation_stays_within_size_baseline(format, max_size):
    result = kmq.compress(TYPING, quality=80, format=format)
    assert result.quality >= 80
    assert len(result.to_bytes()) <= max_size


@pytest.mark.parametrize("color_count", [16, 64])
def test_palette_is_regenerated_within_color_count_on_gradual_change(color_count):
    """The hue rotates too slowly for any frame to be detected as a scene cut."""
    hsv = np.array(Image.open(CAT).convert("RGB").reduce(4).convert("HSV"))
    rotated_frames = (hsv + np.array([8 * step, 0, 0], np.uint8) for step in range(24))
    frames = [
        to_rgba(Image.fromarray(hsv_frame, "HSV").convert("RGB")) for hsv_frame in rotated_frames
    ]
    result = kmq.compress(encode_apng(frames), format="gif", colors=color_count, quality=(0, 70))
    decoded = decode_result(result)
    assert max(map(count_colors, decoded)) <= color_count
    assert len({color for frame in decoded for color in frame.view("<u4").flat}) > 2 * color_count
