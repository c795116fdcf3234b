"""Every remapper returns valid indices for extreme inputs and costs."""

import fuzz_kernels
import numpy as np
import pytest
from helpers import encode_image, run_kmq, to_rgba, write_file

pytestmark = pytest.mark.platform


@pytest.mark.parametrize("seed", range(40))
def test_kernels_handle_random_extreme_inputs(seed):
    fuzz_kernels.check_seed(seed)


def test_in_place_keeps_image_with_hidden_color_at_one_color(tmp_cwd):
    write_file(
        "a.png", np.random.default_rng(0).integers(0, 2, (64, 64, 4), np.uint8) * np.uint8(255)
    )
    assert b"kept" in run_kmq("compress", "a.png", "--in-place", "--colors", 1).stdout


@pytest.mark.parametrize("format", ["gif", "png", "kmq"])
def test_remapper_handles_palette_far_from_every_pixel(tmp_cwd, format):
    write_file("red.png", encode_image(np.full((64, 64, 3), (255, 0, 0), np.uint8)))
    run_kmq(
        "compress", "red.png", "-o", f"x.{format}", "--palette", "#000,#fff", "--quality", "0-85"
    )
    run_kmq("compress", f"x.{format}", "-o", "decoded.png")
    assert set(np.unique(to_rgba("decoded.png"))) <= {0, 255}
