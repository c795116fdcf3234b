"""The searches for a target quality and for a maximum size."""

import logging
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import reference_metrics
import scenes
from helpers import (
    CAT,
    CHART,
    LOGO,
    SCREENSHOT,
    encode_image,
    make_photo,
    run_expecting_error,
    run_for_reports,
    run_kmq,
    to_rgba,
    write_file,
)

import kmq

SOURCES = {
    "cat": lambda: make_photo(size=150),
    "chart": lambda: to_rgba(CHART)[100:350, 100:450].copy(),
    "logo": lambda: to_rgba(LOGO),
    "shadow": scenes.make_shadow,
    "pastel": scenes.make_pastel,
}


@pytest.mark.parametrize("make_scene", scenes.SENSITIVE_SCENES)
def test_in_place_rewrite_meets_default_quality_on_sensitive_scenes(tmp_cwd, make_scene):
    source = make_scene()
    write_file("a.png", encode_image(source, compress_level=1))
    assert kmq.compress_files("a.png", in_place=True)[0].status == "written"
    assert reference_metrics.compute_effective_quality(source, to_rgba("a.png")) >= 80


@pytest.mark.parametrize("format", ["kmq", "png", "gif", "webp"])
@pytest.mark.parametrize("quality", [60, 85])
def test_quality_search_meets_every_local_error_limit(format, quality):
    for source in (
        scenes.make_pastel(),
        scenes.make_page([((5, 9, 9, 13), "#1a7f37")]),
        scenes.make_table(),
    ):
        result = kmq.compress(source, quality=quality, format=format)
        stored = kmq.decompress(result.to_bytes()) if format == "kmq" else result.to_bytes()
        assert reference_metrics.compute_effective_quality(source, to_rgba(stored)) >= quality


@pytest.mark.parametrize("target_quality", [55, 72])
def test_size_search_matches_quality_search_when_corrections_raise_score(target_quality):
    quality_result = kmq.compress(scenes.make_wordmark(), quality=target_quality, format="png")
    size_result = kmq.compress(
        scenes.make_wordmark(), max_size=len(quality_result.to_bytes()), format="png"
    )
    assert size_result.quality >= quality_result.quality - 5


def test_quality_search_exceeds_target_when_size_cost_is_small():
    assert kmq.compress(scenes.make_digits(), quality=70, format="png").quality > 85


def test_local_error_is_repaired_even_if_score_meets_target():
    source = np.tile(to_rgba(CAT), (2, 2, 1))
    source[400:403, 100:104] = 150, 150, 160, 255  # too little chroma to be a salient colour
    result = kmq.compress(source, quality=80, format="png")
    assert result.quality < 83
    assert reference_metrics.compute_effective_quality(source, to_rgba(result)) >= 80


def make_rainbow():
    rows, columns = np.indices((200, 256))
    return scenes.quantize_with_noise(
        np.dstack([columns, rows * 1.27, 255 - (rows + columns) / 1.8]), noise_sigma=1
    )


def test_quality_unreachable_with_256_colors_is_reported_or_lossless(tmp_cwd):
    write_file("a.png", make_rainbow())
    assert kmq.compress_files("a.png", in_place=True)[0].quality == 100
    assert (to_rgba("a.png") == to_rgba(encode_image(make_rainbow()))).all()
    best = kmq.compress("a.png", quality="0-95")
    assert 50 < best.quality < 95
    assert "95 is out of reach" in best.notes[0]
    line = run_expecting_error("compress", "a.png", "--quality", 95, code=1)
    assert "256 colours" in line
    run_kmq("compress", "a.png", "--quality", line.split("--quality ")[1].split()[0])


@pytest.mark.parametrize("quality", ["70-80", (70, 80), [70.0, 80], " 70 - 80.0"])
def test_quality_range_targets_its_maximum(quality):
    expected = kmq.compress(make_photo(), quality=80).to_bytes()
    assert kmq.compress(make_photo(), quality=quality).to_bytes() == expected


@pytest.mark.parametrize(
    "quality", ["80-70", "-5", "70-", "a", "", (1, 2, 3), ("1", 2), "0-101", np.nan]
)
def test_invalid_quality_is_rejected(quality):
    with pytest.raises(kmq.OptionError, match="MIN-MAX"):
        kmq.compress(make_photo(), quality=quality)


def get_effective_quality(result):
    return result.worst_place(result.quality)


@pytest.mark.parametrize("format", ["kmq", "png"])
@pytest.mark.parametrize("name", SOURCES)
def test_effective_quality_is_monotonic_in_max_size(name, format):
    source = SOURCES[name]()
    reference_size = len(kmq.compress(source, quality="0-90", format=format).to_bytes())
    fractions = np.sort(np.random.default_rng(0).uniform(0.25, 1.5, 4))
    results = [
        kmq.compress(source, max_size=int(fraction * reference_size), format=format)
        for fraction in fractions
    ]
    qualities = [get_effective_quality(result) for result in results]
    assert qualities == sorted(qualities)


@pytest.mark.parametrize("format", ["kmq", "png"])
@pytest.mark.parametrize("name", SOURCES)
def test_size_search_is_within_3_points_of_round_quality_that_fits(name, format):
    source, sizes = SOURCES[name](), []
    for quality in 55, 70, 85:
        by_quality = kmq.compress(source, quality=(0, quality), format=format)
        sizes.append(len(by_quality.to_bytes()))
        by_size = kmq.compress(source, max_size=sizes[-1], format=format)
        assert get_effective_quality(by_size) >= get_effective_quality(by_quality) - 3
    # Files of a few hundred bytes vary by some tens of bytes at random.
    assert (np.diff(sizes) > -np.maximum(0.03 * np.array(sizes[1:]), 64)).all()


@pytest.mark.parametrize("make_scene", [scenes.make_table, scenes.make_dialog])
def test_size_search_keeps_the_limits_that_it_reports(make_scene):
    source = make_scene()
    max_size = int(0.8 * len(kmq.compress(source, quality=90, format="png").to_bytes()))
    result = kmq.compress(source, max_size=max_size, format="png")
    effective_quality = reference_metrics.compute_effective_quality(source, to_rgba(result))
    assert effective_quality >= get_effective_quality(result) - 0.1 > 30


def test_screenshot_size_falls_with_target_and_max_size_finds_it():
    sizes = [len(kmq.compress(SCREENSHOT, quality=q, format="png").to_bytes()) for q in (10, 30)]
    assert sizes[0] <= sizes[1] <= 5900
    assert kmq.compress(SCREENSHOT, max_size=5900, quality=50, format="png").quality >= 60


@pytest.mark.parametrize("options", [{}, {"dither": 1}, {"method": "classic"}, {"colors": 3}])
@pytest.mark.parametrize("format", ["kmq", "png", "gif", "webp"])
def test_any_max_size_gives_a_result_or_a_working_minimum(format, options):
    generator = np.random.default_rng(1)
    for channel_count, max_value in (3, 256), (4, 256), (3, 3):
        shape = *generator.integers(1, 24, 2), channel_count
        source = generator.integers(0, max_value, shape, np.uint8)
        max_size = int(generator.integers(30, 400))
        try:
            result = kmq.compress(source, max_size=max_size, format=format, **options)
        except kmq.UnmetError as error:
            max_size = int(re.search(r"--max-size (\d+)", str(error))[1])
            result = kmq.compress(source, max_size=max_size, format=format, **options)
        assert len(result.to_bytes()) <= max_size


def test_search_logs_each_candidate_and_decision(caplog):
    with caplog.at_level(logging.INFO, "kmq"):
        result = kmq.compress(make_photo(), quality=70, format="png")
    pattern = r"candidate: λ [\d.]+, (\d+) colours, score [\d.]+, .* (\d+) bytes, \d+ ms"
    candidates = re.findall(pattern, caplog.text)
    assert (str(result.colors), str(len(result.to_bytes()))) in candidates
    assert len(re.findall("it (meets|misses) quality 70", caplog.text)) == len(candidates)


def test_verbose_names_each_input_and_changes_no_output(tmp_cwd):
    for name in "a.png", "b.png":
        write_file(f"in/{name}", encode_image(make_photo()))
    arguments = "compress", "in", "--format", "png", "--quality", 70, "--jobs", 2
    assert b"candidate" not in run_kmq(*arguments, "-o", "quiet").stderr
    log = run_kmq(*arguments, "-o", "verbose", "-v").stderr
    assert b"a.png: candidate" in log and b"b.png: candidate" in log
    assert (tmp_cwd / "quiet/a.png").read_bytes() == (tmp_cwd / "verbose/a.png").read_bytes()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_compresses_while_another_thread_is_in_a_search():
    script = """if True:
        import os, signal, threading, kmq
        from kmq.encode.quantizer import QuantizerConfig

        entered, original = threading.Event(), QuantizerConfig.build_histogram

        def block_forever(*_):
            QuantizerConfig.build_histogram = original
            entered.set()
            threading.Event().wait()

        QuantizerConfig.build_histogram = block_forever
        threading.Thread(target=kmq.compress, args=(PATH,), daemon=True).start()
        entered.wait()
        if not os.fork():
            signal.alarm(20)
            os._exit(kmq.compress(PATH, quality=50).quality < 50)
        os._exit(os.wait()[1] != 0)
    """
    command = [sys.executable, "-c", script.replace("PATH", repr(str(LOGO)))]
    assert subprocess.run(command, timeout=60).returncode == 0


def test_png_within_max_size_is_kept_unchanged(tmp_cwd):
    ramp = scenes.quantize_with_noise(np.dstack([*np.indices((128, 256)), np.zeros((128, 256))]))
    size = write_file("ramp.png", encode_image(ramp, optimize=True)).stat().st_size
    for arguments in ("-o", "out.png"), ("--in-place",):
        assert (
            run_for_reports("compress", "ramp.png", *arguments, "--max-size", size + 99)[0][
                "status"
            ]
            == "kept"
        )
    assert (to_rgba("out.png") == ramp).all()
    assert (to_rgba("ramp.png") == ramp).all()


def test_size_search_matches_default_quality_at_default_size():
    for path in CAT, SCREENSHOT, LOGO:
        default = kmq.compress(path)
        result = kmq.compress(path, max_size=len(default.to_bytes()))
        assert get_effective_quality(result) >= get_effective_quality(default)


def test_low_default_quality_prints_one_hint(tmp_cwd):
    assert run_kmq("compress", CAT, "-o", "a.kmq").stdout.count(b"--quality") == 1
    for arguments in (CAT, "-k", 16), (CAT, "--json"), (SCREENSHOT,):
        assert b"--quality" not in run_kmq("compress", *arguments, "-o", "a.kmq", "-f").stdout
