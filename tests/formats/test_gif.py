"""The GIF writer and the LZW remapper."""

import io

import imagecodecs
import numpy as np
import pytest
from helpers import CAT, SCREENSHOT, encode_image, make_indexed_pixels, to_rgba
from parameters import parametrize_seeds
from PIL import Image

import kmq
from kmq.formats import get_format
from kmq.formats.writer import WriteOptions
from kmq.image import PaletteImage, ParseHints


@parametrize_seeds(30, min_length=[0, 1], has_hints=[False, True, True])
def test_gif_writer_round_trips_with_any_parse_hints(seed, min_length, has_hints):
    generator = np.random.default_rng(seed)
    color_count = int(generator.choice([1, 2, 3, 4, 5, 16, 100, 256]))
    shape = generator.integers(1, 250, 2)
    indices = generator.integers(0, color_count, shape, np.uint8)
    indices *= generator.random(shape) < generator.choice([0.02, 0.3, 1])
    lengths = generator.integers(min_length, generator.integers(2, 40), generator.integers(30_000))
    parse_hints = (
        ParseHints("lzw", [(slice(0, shape[0]), lengths.astype(np.uint32))]) if has_hints else None
    )
    image = PaletteImage(np.full((color_count, 4), 255, np.uint8), indices, parse_hints=parse_hints)
    image.palette[:, 0] = np.arange(color_count)
    data = get_format("gif").write(image, WriteOptions())
    assert (np.asarray(Image.open(io.BytesIO(data))) == indices).all()
    assert (imagecodecs.gif_decode(data, 0, asrgb=False) == indices).all()


@pytest.mark.parametrize(
    ("shape", "effort"),
    [((1, 1), "max"), ((1, 3000), "normal"), ((3000, 1), "max"), ((1100, 1000), "fast")],
)
def test_gif_decodes_to_result_pixels(effort, shape):
    pixels = np.resize(to_rgba(CAT)[:100, :333], (*shape, 4))
    pixels[: shape[0] // 3, : shape[1] // 2] = 0
    result = kmq.compress(pixels, 40, format="gif", effort=effort)
    assert (to_rgba(result.to_bytes()) == to_rgba(result)).all()


def test_lossless_gif_size_is_within_one_percent_of_pillow():
    result = kmq.compress(make_indexed_pixels(1, 60, (300, 300)), 60, format="gif")
    assert len(result.to_bytes()) <= 1.01 * len(encode_image(result.to_image(), "GIF"))


@pytest.mark.parametrize("path", [CAT, SCREENSHOT], ids=lambda path: path.stem)
def test_lzw_remapper_gives_smaller_gif_than_deflate_remapper(path):
    lzw_result, deflate_result = (
        kmq.compress(path, quality=75, format=format) for format in ("gif", "png")
    )
    assert len(lzw_result.to_bytes()) < len(deflate_result.to_bytes("gif"))
