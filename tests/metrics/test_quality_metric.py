"""The compiled quality metrics, checked against `reference_metrics`."""

import inspect
import re

import numpy as np
import pytest
import reference_metrics
import scenes
from helpers import (
    CAT,
    LOGO,
    SCREENSHOT,
    encode_image,
    insert_chunks,
    run_for_reports,
    to_rgba,
    write_file,
)
from parameters import parametrize_seeds

import kmq
from kmq.image import PaletteImage, RgbaImage
from kmq.metrics.quality_metric import IncrementalQualityMetric, QualityMetric, compute_psnr
from kmq.metrics.tolerance import compute_quality_deficit, get_error_limits
from kmq.parallel import thread_limit

OPAQUE = np.array([0, 0, 0, 255])
SOURCES = {
    "cat": lambda: to_rgba(CAT),
    "logo": lambda: to_rgba(LOGO),
    "shadow": scenes.make_shadow,
    "screenshot": lambda: to_rgba(SCREENSHOT)[150:],
}


def get_reported_quality(original, result):
    """Return the quality that `kmq inspect --against` reports for `result`."""
    write_file("original.png", original)
    write_file("result.png", result)
    return run_for_reports("inspect", "result.png", "--against", "original.png")[0]["quality"]


def test_reference_metrics_import_nothing_from_kmq():
    source_code = inspect.getsource(reference_metrics)
    assert {*re.findall(r"^ *(?:from|import) (\w+)", source_code, re.M)} == {"numpy", "scipy"}


@parametrize_seeds(12, source_name=list(SOURCES), max_side=[20, 140, 300])
def test_metric_matches_reference_for_any_size_and_alpha(seed, source_name, max_side):
    generator = np.random.default_rng(seed)
    full_image = SOURCES[source_name]()
    height, width = generator.integers(8, max_side, 2)
    source = full_image[-height - 40 : -40 or None, 30 : 30 + width].copy()
    result = to_rgba(kmq.compress(source, int(generator.choice([4, 16, 64]))))
    metric = QualityMetric(RgbaImage(source), use_cache=True)
    for _ in range(2):  # the second call uses the cache
        assert metric.score(RgbaImage(result)) == pytest.approx(
            reference_metrics.compute_score(source, result), abs=0.1
        )
    local_errors = metric.measure_error_ratios(RgbaImage(result), 99.9).max(
        (1, 2)
    ) * get_error_limits(99.9)
    assert local_errors == pytest.approx(
        reference_metrics.compute_local_errors(source, result), abs=0.11
    )


@parametrize_seeds(4, corner_alpha=[255, 128])
def test_cached_metric_matches_uncached_after_each_change(seed, corner_alpha):
    generator = np.random.default_rng(seed)
    source = np.tile(to_rgba(CAT), (2, 2, 1))
    source[:50, :50, 3] = corner_alpha
    metric, result = (
        QualityMetric(RgbaImage(source), use_cache=True),
        source | np.uint8([1, 1, 1, 0]),
    )
    for channel in 0, 3, 1, 3:
        top, left = generator.integers(0, 550, 2)
        result[top : top + 30, left : left + 30, channel] ^= 64
        uncached_metric = QualityMetric(RgbaImage(source))
        assert metric.score(RgbaImage(result)) == uncached_metric.score(RgbaImage(result))
        assert (
            metric.measure_error_ratios(RgbaImage(result), 85)
            == uncached_metric.measure_error_ratios(RgbaImage(result), 85)
        ).all()


@pytest.mark.parametrize("size", [5, 300])
def test_incremental_metric_matches_uncached_across_frames(size):
    generator, incremental_metric = np.random.default_rng(size), IncrementalQualityMetric()
    frame = to_rgba(SCREENSHOT)[:size, : 2 * size].copy()
    result = RgbaImage(frame & 0xF8 | np.uint8([4, 4, 4, 7]))
    for channel in 0, 1, 3, 3, 2:
        frame, (top, left) = frame.copy(), generator.integers(0, size, 2)
        frame[top : top + 30, left : left + 30, channel] ^= 64
        metric, uncached_metric = (
            incremental_metric.get_metric(RgbaImage(frame)),
            QualityMetric(RgbaImage(frame)),
        )
        assert np.array_equal(metric.get_sensitivity_maps(), uncached_metric.get_sensitivity_maps())
        assert metric.score(result) == uncached_metric.score(result)
        assert (
            metric.measure_error_ratios(result, 60)
            == uncached_metric.measure_error_ratios(result, 60)
        ).all()


def quantize_uniformly(source):
    """Return a `PaletteImage` with 4 levels of red, green and blue, and 2 levels of alpha."""
    levels = (source >> np.uint8([6, 6, 6, 7])).reshape(-1, 4)
    palette, indices = np.unique(levels * np.uint8([85, 85, 85, 255]), axis=0, return_inverse=True)
    return PaletteImage(palette, indices.reshape(source.shape[:2]).astype(np.uint8))


@pytest.mark.parametrize("source_name", ["cat", "shadow"])
@pytest.mark.parametrize(
    "shape", [(1, 1), (1, 300), (300, 1), (7, 9), (33, 5000), (1100, 3), (129, 257)], ids=str
)
def test_metric_matches_reference_for_odd_sizes(shape, source_name):
    corner = SOURCES[source_name]()[20:, 20:]
    source = corner.take(range(shape[0]), 0, mode="wrap").take(range(shape[1]), 1, mode="wrap")
    result, metric = quantize_uniformly(source), QualityMetric(RgbaImage(source))
    pair = source, result.palette[result.indices]
    padding = [(0, max(0, 8 - side)) for side in shape] + [(0, 0)]
    expected = reference_metrics.compute_score(*(np.pad(x, padding, "edge") for x in pair))
    assert metric.score(result) == pytest.approx(expected, abs=0.1)
    errors = metric.measure_error_ratios(result, 99.9).max((1, 2)) * get_error_limits(99.9)
    assert errors == pytest.approx(reference_metrics.compute_local_errors(*pair), abs=0.11)


@parametrize_seeds(4, source_name=list(SOURCES))
def test_cached_metric_matches_uncached_after_palette_repairs(seed, source_name):
    generator = np.random.default_rng(seed)
    source = RgbaImage(SOURCES[source_name]())
    metric, result = QualityMetric(source, use_cache=True), quantize_uniformly(source.pixels)
    for action in "keep", "append", "append", "modify", "append":
        color = generator.integers(0, 256, (1, 4), np.uint8)
        if action == "append":
            top, left = generator.integers(0, result.indices.shape)
            result.indices[top : top + 3, left : left + 20] = result.color_count
            result = result._replace(palette=np.vstack([result.palette, color]))
        elif action == "modify":
            result.palette[result.indices[0, 0]] = color
        uncached_metric = QualityMetric(source)
        assert metric.score(result) == uncached_metric.score(result)
        ratios = uncached_metric.measure_error_ratios(result, 70, 0.65)
        assert np.array_equal(metric.measure_error_ratios(result, 70, 0.65), ratios)
        assert metric.measure_local_quality(result, 70) == 100 - compute_quality_deficit(ratios, 70)


@pytest.mark.parametrize("source_name", SOURCES)
@pytest.mark.parametrize("max_quality", [0, 60, 95])
def test_local_quality_matches_error_ratios(source_name, max_quality):
    source = SOURCES[source_name]()
    metric, result = QualityMetric(RgbaImage(source)), RgbaImage(to_rgba(kmq.compress(source, 32)))
    deficit = compute_quality_deficit(metric.measure_error_ratios(result, max_quality), max_quality)
    expected = 100 - deficit if deficit else max_quality
    assert metric.measure_local_quality(result, max_quality) == expected


def test_thread_count_changes_no_result():
    source = np.tile(scenes.make_shadow(), (8, 8, 1))[:1100, :1050].copy()
    result, outputs = quantize_uniformly(source), []
    for thread_count in 1, 3:
        token, metric = thread_limit.set(thread_count), QualityMetric(RgbaImage(source))
        ratios = metric.measure_error_ratios(result, 20).tobytes()
        outputs.append((metric.score(result), metric.measure_local_quality(result, 90), ratios))
        thread_limit.reset(token)
    assert source.shape[:2] == (1100, 1050)  # large enough for threads
    assert outputs[0] == outputs[1]


def test_result_of_another_size_is_rejected():
    source, result = RgbaImage(to_rgba(CAT)), RgbaImage(to_rgba(CAT)[1:])
    with pytest.raises(ValueError, match="same width and height"):
        QualityMetric(source).score(result)
    with pytest.raises(ValueError, match="same width and height"):
        compute_psnr(source, result)


def test_metric_converts_linear_image_to_srgb():
    """In linear RGB, a difference of 1 between dark samples is large after conversion to sRGB."""
    linear_rgb = reference_metrics.to_linear_rgb(to_rgba(CAT) / 255)
    source = np.rint(255 * linear_rgb).astype(np.uint8)
    result = kmq.compress(insert_chunks(encode_image(source), (b"gAMA", (100_000).to_bytes(4))), 64)

    def to_srgb(pixels):
        return 255 * np.interp(
            pixels / 255,
            reference_metrics.to_linear_rgb(np.arange(256) / 255),
            np.arange(256) / 255,
        )

    unconverted_score = reference_metrics.compute_score(
        source, stored := result.palette[result.indices] @ np.eye(3, 4) + OPAQUE
    )
    assert result.quality == pytest.approx(
        reference_metrics.compute_score(to_srgb(source), to_srgb(stored)), abs=1
    )
    assert result.quality < unconverted_score - 3


def test_score_matches_published_ssimulacra2():
    """The expected score comes from an implementation with all 108 weights."""
    source = to_rgba(CAT)
    assert QualityMetric(RgbaImage(source)).score(
        RgbaImage(source & 0xF8 | np.uint8([4, 4, 4, 7]))
    ) == pytest.approx(85.38, abs=0.05)


def test_tiled_score_matches_untiled_reference():
    source = np.tile(to_rgba(CAT), (2, 2, 1))[:531, :777].copy()
    result = kmq.compress(source, 64)
    assert result.quality == pytest.approx(
        reference_metrics.compute_score(source, to_rgba(result)), abs=0.15
    )


def test_reported_quality_is_clamped_to_0_through_100(tmp_cwd):
    source = to_rgba(CAT)
    near_copy = source.copy()
    near_copy[0, 0, 2] ^= 1
    assert get_reported_quality(source, source) == 100
    assert 99 < get_reported_quality(source, near_copy) < 100
    assert get_reported_quality(source, source[::-1].copy()) == 0


@pytest.mark.parametrize("shape", [(1, 40), (7, 7), (40, 2)])
def test_tiny_image_is_scored_with_edge_padding(shape):
    source = to_rgba(CAT)[100:, 150:][: shape[0], : shape[1]].copy()
    result = kmq.compress(source, 12)
    padding = [(0, max(0, 8 - side)) for side in shape] + [(0, 0)]
    expected = reference_metrics.compute_score(
        *(np.pad(pixels, padding, "edge") for pixels in (source, to_rgba(result)))
    )
    assert result.quality == pytest.approx(expected, abs=0.15)
