"""Fuzz every kernel with seeded random images, palettes, lambdas and formats.

Usage: fuzz_kernels.py SECONDS [FIRST_SEED]. `make fuzz` runs it under AddressSanitizer, and the
test suite runs the first few seeds.
"""

import io
import itertools
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from helpers import encode_image, to_rgba, write_file
from PIL import Image

import kmq
from kmq.formats import get_format
from kmq.formats.reader import open_image, read_still
from kmq.formats.writer import WriteOptions
from kmq.image import Palette, PaletteImage, RgbaImage
from kmq.metrics.quality_metric import QualityMetric
from kmq.remap.dispatch import choose_indices, compute_block_weights
from kmq.remap.params import ALLOW_DITHER, RemapParams
from kmq.tuning import choose_params

KERNEL_FORMATS = {
    "deflate": "png",
    "lzw": "gif",
    "context": "kmq",
    "diffusion": "png",
    "ordered": "gif",
    None: "kmq",
}
EFFORTS = ["fast", "normal", "max"]


def choose(generator, choices):
    return choices[generator.integers(len(choices))]


def make_random_shape(generator):
    if generator.random() < 0.04:  # at the deflate window size, or above a 16-bit token length
        return choose(generator, [(3, 32767), (2, 32768), (2, 70_000), (3000, 1), (9, 16385)])
    return tuple(choose(generator, [1, 2, 3, 4, 5, 8, 15, 17, 33, 64, 130]) for _ in range(2))


def make_random_colors(generator, color_count):
    """Return RGBA colours, often only corners of the colour cube to maximize distances."""
    colors = generator.integers(0, 256, (color_count, 4), np.uint8)
    if generator.random() < 0.4:
        colors = np.where(colors > 127, 255, 0).astype(np.uint8)
    if generator.random() < 0.2:
        colors[:, 1:3] = colors[:, :1]
    colors[generator.random(color_count) < choose(generator, [1, 1, 0.8, 0]), 3] = 255
    return colors


def make_random_image(generator, shape, hidden_colors=False):
    """Return tiled RGBA pixels. With `hidden_colors`, RGB under alpha 0 is not zeroed."""
    colors = make_random_colors(generator, choose(generator, [1, 2, 3, 20, 300, 5000]))
    tile = generator.integers(0, len(colors), generator.integers(1, 40, 2))
    rows, columns = (np.arange(side) // choose(generator, [1, 1, 3, 40, 300]) for side in shape)
    pixels = colors[tile[np.ix_(rows % tile.shape[0], columns % tile.shape[1])]]
    if generator.random() < 0.3:
        ramp = np.linspace(0, 1, shape[1])[:, None]
        pixels = (pixels * ramp + colors[0] * (1 - ramp)).astype(np.uint8)
    noisy = generator.random(shape) < choose(generator, [0, 0, 0.02, 1])
    pixels[noisy] = colors[generator.integers(0, len(colors), noisy.sum())]
    return pixels if hidden_colors else to_rgba(Image.fromarray(pixels))


def check_kernel(generator):
    """Run one remapper with lambdas and weights far outside the range that a search uses."""
    pixels = make_random_image(generator, make_random_shape(generator))
    colors = make_random_colors(generator, choose(generator, [1, 2, 3, 16, 17, 255, 256]))
    kernel, effort_name = choose(generator, list(KERNEL_FORMATS)), choose(generator, EFFORTS)
    is_photo, is_search = generator.random(2) < 0.5
    tuning, effort = choose_params("perceptual", effort_name, is_photo, kernel, is_search)
    is_fixed = generator.random(len(colors)) < choose(generator, [0, 0.2, 1])
    palette = Palette(colors, is_fixed, choose(generator, [0, 1, 100, 1e5]), 0)
    weights = compute_block_weights(pixels, tuning) * np.float32(
        choose(generator, [1e-4, 1, 1, 1e3, 1e6])
    )
    weights[..., ALLOW_DITHER] = generator.random(weights.shape[:2]) < 0.1
    rd_lambda = choose(generator, [1e-6, 0.02, 1, 100, 1e7, 1e12])
    params = RemapParams(
        pixels, palette, weights, rd_lambda, tuning, effort, choose(generator, [0.1, 1.0])
    )
    if generator.random() < 0.3:  # a frame of an animation
        fixed_indices, previous_indices = generator.integers(0, len(colors), (2, *pixels.shape[:2]))
        is_free = make_random_image(generator, pixels.shape[:2])[..., 0] > 100
        params = params._replace(
            fixed_indices=np.where(is_free, -1, fixed_indices).astype(np.int16)
        )
        if colors[:, 3].min() == 0:
            params = params._replace(previous_indices=previous_indices.astype(np.uint8))
    result = choose_indices(params, kernel)
    assert result.indices.max() < len(colors)
    opaque = colors | np.array([0, 0, 0, 255], np.uint8)
    format = get_format(KERNEL_FORMATS[kernel])
    if max(pixels.shape) <= format.max_side:
        image = PaletteImage(opaque, result.indices, parse_hints=result.parse_hints)
        data = format.encode(image, WriteOptions(effort_name)).data
        assert (read_still(data).indexed.indices == result.indices).all()


def check_metrics(generator):
    """Check that a cached metric equals an uncached one while the source and the result change."""
    shape = make_random_shape(generator)
    pixels, colors = make_random_image(generator, shape), make_random_colors(generator, 256)
    result = PaletteImage(colors, make_random_image(generator, shape)[..., 0].copy())
    metric = QualityMetric(RgbaImage(pixels), use_cache=True)
    for index in generator.integers(0, 256, 3):
        uncached_metric = QualityMetric(metric.source)
        assert metric.score(result) == uncached_metric.score(result)
        ratios = metric.measure_error_ratios(result, 50)
        assert np.array_equal(ratios, uncached_metric.measure_error_ratios(result, 50))
        top, left = generator.integers(0, shape)
        rect, pixels = np.s_[top : top + 9, left : left + 9], pixels.copy()
        pixels[rect], result.indices[rect] = choose(generator, colors), index
        metric = metric.advance(RgbaImage(pixels))


def make_random_options(generator):
    options = {
        "format": choose(generator, ["kmq", "png", "gif", "gif", "webp"]),
        "effort": choose(generator, EFFORTS),
        "colors": choose(generator, [None, None, 1, 2, 3, 16, 256]),
        "quality": choose(generator, [None, None, 0, "0-30", "0-85", "0-99.9", "0-100"]),
        "dither": choose(generator, [None, None, None, 0, 1, "ordered"]),
    }
    if generator.random() < 0.3:
        options["palette"] = make_random_colors(generator, choose(generator, [1, 2, 7, 256]))
    if generator.random() < 0.1:
        options["max_size"] = choose(generator, [1, 200, 2000])
    if generator.random() < 0.1:
        options["method"] = "classic"
    return options


def check_compress(generator):
    """Run `kmq.compress` on a still or an animation, and compare the file with the result."""
    shape = tuple(min(side, 70) for side in make_random_shape(generator))
    source = make_random_image(generator, shape)
    if generator.random() < 0.3:
        frames = [source]
        for _ in range(generator.integers(1, 4)):
            changed = make_random_image(generator, shape)[..., :1] > choose(
                generator, [0, 128, 250]
            )
            frames.append(np.where(changed, make_random_image(generator, shape), frames[-1]))
        remaining_frames = [Image.fromarray(frame) for frame in frames[1:]]
        source = encode_image(source, save_all=True, append_images=remaining_frames, duration=50)
    with suppress(kmq.UnmetError, kmq.OptionError):
        options = make_random_options(generator)
        result = kmq.compress(source, **options)
        with open_image(io.BytesIO(result.to_bytes())) as image:
            frames = list(image.iter_images()) if result.duration else [image]
        assert len(frames) == result.frames
        if options["format"] != "gif":  # GIF thresholds partial alpha
            assert (frames[0].pixels == to_rgba(result)).all()


def check_in_place(generator):
    """Check that an in-place rewrite is idempotent, also with RGB under alpha 0 or lossless."""
    shape = tuple(min(side, 70) for side in make_random_shape(generator))
    pixels = make_random_image(generator, shape, hidden_colors=True)
    options = make_random_options(generator) | {"format": "png", "content": "picture"}
    options["quality"] = choose(generator, [options["quality"], 100])
    options["strip"], options["indexed"] = generator.random(2) < 0.3
    with tempfile.TemporaryDirectory() as directory, suppress(kmq.OptionError):
        path = write_file(Path(directory, "a.png"), encode_image(pixels, compress_level=0))
        (report,) = kmq.compress_files(path, in_place=True, **options)
        assert report.status != "error", report.message
        if report.quality == 100 and "palette" not in options:
            assert (read_still(path, keep_hidden=True).pixels == pixels).all()
        assert kmq.compress_files(path, check=True, **options)[0].status != "would-change"


def check_seed(seed):
    generator = np.random.default_rng(seed)
    for _ in range(4):
        check_kernel(generator)
    check_compress(generator)
    check_in_place(generator)
    check_metrics(generator)


if __name__ == "__main__":
    deadline = time.monotonic() + float(sys.argv[1])
    for seed in itertools.count(int(sys.argv[2]) if sys.argv[2:] else 0):
        print(f"seed {seed}", end="\r", flush=True)  # identifies the seed after a crash
        check_seed(seed)
        if time.monotonic() > deadline:
            break
    print()
