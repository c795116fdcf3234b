"""Invariants of the indices that hold for every format's remapper."""

import os

import numpy as np
import pytest
import reference_metrics
import scenes
from helpers import CAT, LOGO, SCREENSHOT, run_kmq, to_rgba
from parameters import parametrize_seeds

import kmq
from kmq.parallel import HAS_AVX2, thread_limit

FORMATS = ["kmq", "png", "gif", "webp"]


def round_trip_result(result, format):
    """Return the RGBA pixels of `result` after a round trip through `format`."""
    data = result.to_bytes(format)
    return to_rgba(kmq.decompress(data) if format == "kmq" else data)


@parametrize_seeds(
    48,
    shape=[(1, 300), (300, 1), (2, 2), (61, 5), (3, 33_000), (40, 700)],
    format=["png"] * 6 + ["kmq"] * 6,
    target=["colors"] * 24 + ["quality"] * 24,
)
def test_remapped_indices_round_trip_for_any_shape_and_effort(seed, shape, format, target):
    generator = np.random.default_rng(seed)
    images = [to_rgba(CAT), scenes.make_page(), scenes.make_shadow()]
    scene = images[generator.integers(3)][40:, 30:]
    source = np.tile(scene, (2, 1 + shape[1] // 200, 1))[: shape[0], : shape[1]].copy()
    color_count = int(generator.choice([2, 3, 16, 200]))
    options = {"colors": color_count} if target == "colors" else {"quality": (0, 70)}
    effort = ["fast", "normal", "max"][generator.integers(3)]
    result = kmq.compress(source, format=format, effort=effort, **options)
    for output_format in "png", "kmq":
        assert (round_trip_result(result, output_format) == to_rgba(result)).all()
    assert len(np.unique(result.indices)) == result.colors
    if target == "quality":
        assert result.quality >= 70


@pytest.mark.parametrize("format", FORMATS)
def test_flat_areas_use_single_index(format):
    source = np.tile(to_rgba(CAT), (1, 2, 1))
    colors = np.random.default_rng(0).integers(0, 256, (30, 3))
    boxes = [
        np.s_[20 + 50 * (box_index // 6) :, 30 + 140 * (box_index % 6) :] for box_index in range(30)
    ]
    for box, color in zip(boxes, colors, strict=True):
        source[box][:14, :40, :3] = color
    for options in {}, {"quality": 70}:
        indices = kmq.compress(source, format=format, **options).indices
        assert max(len(np.unique(indices[box][:14, :40])) for box in boxes) == 1


@pytest.mark.parametrize("format", ["kmq", "png"])
def test_repeated_glyphs_get_identical_indices(format):
    word = scenes.make_page()[4:25, 20:120]
    source = np.tile(word, (6, 5, 1))
    source[-21:, -100:] = to_rgba(CAT)[100:121, 100:200]
    word_indices = kmq.compress(source, format=format).indices.reshape(6, 21, 5, 100).swapaxes(1, 2)
    assert (word_indices.reshape(30, 21, 100)[:-1] == word_indices[0, 0]).mean() > 0.995


@pytest.mark.parametrize("format", FORMATS)
def test_stripe_ratio_of_smooth_images_is_bounded(format):
    sky = scenes.make_gradient((90, 140, 220), (200, 215, 235), noise_sigma=1.5)
    stripe_ratios = [
        reference_metrics.measure_stripes(
            source, to_rgba(kmq.compress(source, format=format, **options))
        )
        for source in (
            sky,
            scenes.make_banner(),
            scenes.make_pastel(),
            scenes.make_shadow(),
            scenes.make_night(),
        )
        for options in ({}, {"colors": 256}, {"quality": (0, 60)}, {"effort": "fast"})
    ]
    assert np.quantile(stripe_ratios, 0.9) < 2
    assert max(stripe_ratios) < 3


@pytest.mark.parametrize(("is_animated", "format"), [(False, "kmq"), (False, "png"), (True, "gif")])
def test_output_is_independent_of_thread_count(is_animated, format):
    source = CAT.with_name("typing.gif") if is_animated else np.tile(to_rgba(CAT), (4, 3, 1))
    outputs = set()
    for thread_count in 1, 2, 5:
        token = thread_limit.set(thread_count)
        outputs.add(kmq.compress(source, quality=70, format=format).to_bytes())
        thread_limit.reset(token)
    assert len(outputs) == 1


@pytest.mark.parametrize("format", ["kmq", "png"])
def test_max_effort_gives_smaller_file_at_same_quality(format):
    normal_result, max_result = (
        kmq.compress(CAT, quality=70, format=format, effort=effort) for effort in ("normal", "max")
    )
    assert len(max_result.to_bytes()) < 0.97 * len(normal_result.to_bytes())


@pytest.mark.skipif(not HAS_AVX2, reason="requires a processor with AVX2")
@pytest.mark.parametrize("format", ["kmq", "png", "gif"])
@pytest.mark.parametrize("source", [CAT, LOGO, SCREENSHOT], ids=lambda path: path.stem)
def test_avx2_and_baseline_builds_give_identical_output(source, format):
    """numpy's AVX-512 routines round differently, so both runs disable them."""
    avx512 = "AVX512F AVX512CD AVX512_SKX AVX512_CLX AVX512_CNL AVX512_ICL AVX512_SPR X86_V4"
    arguments = "compress", source, "-o", "-", "--format", format, "--quality", "0-80"
    with_avx2, without_avx2 = (
        run_kmq(*arguments, env=os.environ | {"NPY_DISABLE_CPU_FEATURES": features}).stdout
        for features in (avx512, f"{avx512} AVX2 X86_V3")
    )
    assert with_avx2 == without_avx2
