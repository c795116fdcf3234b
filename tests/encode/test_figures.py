"""Regression baselines for size and quality on the sample images, to detect a disabled stage.

After an intended change, run this file to print a new figures.json.
"""

import json
from itertools import product
from pathlib import Path

import pytest

import kmq

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "sample_images"
BASELINE_PATH = Path(__file__).with_name("figures.json")
OPTIONS = {
    "default": {},
    "256 colours": {"colors": 256},
    "fast": {"effort": "fast"},
    "quality 80": {"quality": (0, 80)},
}
CASES = [*product(["cat", "screenshot", "logo"], ["kmq", "png", "gif", "webp"], OPTIONS)]


def measure_compression(name, format, options_name):
    """Return (size in bytes, quality, PSNR in dB) for the sample image `name`."""
    result = kmq.compress(SAMPLE_DIRECTORY / f"{name}.png", format=format, **OPTIONS[options_name])
    return len(result.to_bytes()), result.quality, round(result.psnr, 1)


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_size_quality_and_psnr_match_baseline(case):
    """The tolerances allow for floating-point differences between processors."""
    size, quality, psnr = json.loads(BASELINE_PATH.read_text())[" ".join(case)]
    assert measure_compression(*case) == (
        pytest.approx(size, rel=0.04, abs=40),
        pytest.approx(quality, abs=1.5),
        pytest.approx(psnr, abs=0.5),
    )


if __name__ == "__main__":
    lines = (f'  "{" ".join(case)}": {list(measure_compression(*case))}' for case in CASES)
    print("{", ",\n".join(lines), "}", sep="\n")
