"""The public Python API and the Pillow plugin."""

import io
import pickle
import subprocess
import sys
from itertools import product

import numpy as np
import pytest
from helpers import CAT, LOGO, encode_image, make_indexed_pixels, make_photo, to_rgba
from PIL import Image

import kmq
import kmq.pillow

ALPHA_VALUES = {"opaque": [255], "binary": [0, 255], "mixed": [0, 9, 200, 255], "partial": [3, 77]}
OPTION_SETS = [{}, {"method": "classic"}, {"dither": 1}, {"effort": "fast"}, {"effort": "max"}]


def test_compress_gives_the_same_bytes_for_every_source_type():
    pixels = to_rgba(CAT)
    sources = [
        *(CAT, str(CAT), CAT.read_bytes(), io.BytesIO(CAT.read_bytes())),
        *(Image.open(CAT), Image.open(CAT).copy(), pixels, pixels[..., :3], pixels / 255),
        *(pixels.astype(np.uint16) * 257, pixels.astype(int), np.asfortranarray(pixels)),
    ]
    assert len({kmq.compress(source).to_bytes() for source in sources}) == 1


def test_result_reports_shapes_bit_counts_and_psnr():
    result = kmq.compress(CAT)
    assert result.palette.shape == (16, 3)
    assert result.indices.shape == (result.height, result.width) == (300, 451)
    assert (result.raw_bits, result.packed_bits) == (24 * 135_300, 24 * 16 + 4 * 135_300)
    errors = result.palette[result.indices] - to_rgba(CAT)[..., :3].astype(float)
    assert result.psnr == pytest.approx(10 * np.log10(255**2 / np.mean(errors**2)))
    alpha_result = kmq.compress(LOGO)
    assert (alpha_result.palette.shape, alpha_result.raw_bits) == ((16, 4), 32 * 256 * 256)


def test_result_can_be_pickled():
    result = kmq.compress(make_photo())
    assert pickle.loads(pickle.dumps(result)).to_bytes() == result.to_bytes()


def test_compress_does_not_modify_the_source_array():
    pixels = np.array(Image.open(LOGO))
    pixels[0, 0] = 9, 9, 9, 0
    before = pixels.copy()
    kmq.compress(pixels)
    assert (pixels == before).all()


@pytest.mark.parametrize("format", ["kmq", "png", "gif", "webp"])
def test_save_selects_the_format_by_suffix(tmp_path, format):
    result = kmq.compress(make_photo())
    result.save(tmp_path / f"out.{format}")
    assert Image.open(tmp_path / f"out.{format}").format == format.upper()
    assert (to_rgba(tmp_path / f"out.{format}") == to_rgba(result)).all()


@pytest.mark.parametrize("method", ["classic", "perceptual"])
@pytest.mark.parametrize("colors", [1, 2, 7, 16, 256])
def test_compress_is_lossless_when_all_colors_fit(method, colors):
    pixels = make_indexed_pixels(colors, colors, (40, 50), alpha=True)
    result = kmq.compress(pixels, colors, method=method, dither=method != "classic")
    assert (to_rgba(result) == pixels).all()
    assert (result.psnr, result.quality) == (None, 100)


@pytest.mark.parametrize("colors", [2, 16, 200])
def test_classic_maps_every_pixel_to_its_nearest_color(colors):
    pixels = make_photo(size=120)
    result = kmq.compress(pixels, colors, method="classic")
    distances = ((pixels[:, :, None].astype(int) - result.palette) ** 2).sum(3)
    chosen = np.take_along_axis(distances, result.indices[..., None].astype(int), 2)[..., 0]
    assert (chosen == distances.min(2)).all()
    assert result.colors == colors


@pytest.mark.parametrize(
    ("name", "reference_mse"), [("kodim05", 119.1), ("kodim15", 79.0), ("kodim23", 140.5)]
)
def test_classic_matches_the_best_of_ten_runs_of_scikit_learn(corpus, name, reference_mse):
    result = kmq.compress(corpus / "photos" / f"{name}.png", method="classic")
    assert 255**2 / 10 ** (result.psnr / 10) <= 1.01 * reference_mse


@pytest.mark.parametrize(
    ("seed", "alpha_mode", "options"),
    [(seed, *case) for seed, case in enumerate(3 * list(product(ALPHA_VALUES, OPTION_SETS)))],
    ids=str,
)
def test_compress_gives_a_valid_result_for_random_small_images(seed, alpha_mode, options):
    generator = np.random.default_rng(seed)
    pixels = generator.integers(0, 256, (*generator.integers(1, 40, 2), 4), np.uint8)
    pixels[..., 3] = generator.choice(ALPHA_VALUES[alpha_mode], pixels.shape[:2])
    pixels = pixels.repeat(generator.choice([1, 9]), 0).repeat(generator.choice([1, 9]), 1)
    colors = int(generator.choice([1, 2, 3, 4, 16, 256]))
    result = kmq.compress(pixels, colors, **options)
    assert result.indices.max() < result.colors <= colors
    alpha = to_rgba(result)[..., 3]
    if colors > 1:
        assert (alpha[pixels[..., 3] == 0] == 0).all()
        assert (alpha[pixels[..., 3] == 255] == 255).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"colors": 0}, "from 1 to 256"),
        ({"colors": 2.5}, "an integer"),
        ({"quality": float("nan")}, "from 0 to 100"),
        ({"dither": 2}, "from 0 to 1"),
        ({"max_size": "big"}, "50KB"),
        ({"max_size": 0}, "1 byte or more"),
        ({"method": "median"}, "perceptual, classic"),
        ({"palette": "#12345"}, "#rrggbb"),
        ({"palette": [(0, 0, 300)]}, "0 to 255"),
        ({"palette": []}, "from 1 to 256"),
        ({"palette": CAT}, "from 1 to 256"),
        ({"palette": "#000,#fff", "colors": 1}, "at least the 2"),
        ({"packed": True, "format": "png"}, "kmq format"),
    ],
)
def test_invalid_option_error_names_the_allowed_values(options, message):
    with pytest.raises(kmq.OptionError, match=message):
        kmq.compress(make_photo(), **options)


@pytest.mark.parametrize(
    "array",
    [np.zeros((0, 4)), np.zeros(9), np.zeros((4, 4, 5)), np.full((4, 4), 2.0), np.full((4, 4), -1)],
)
def test_compress_rejects_arrays_with_invalid_shape_or_range(array):
    with pytest.raises(kmq.ReadError):
        kmq.compress(array)


def test_pillow_plugin_opens_and_saves_kmq():
    data = encode_image(Image.open(LOGO), "KMQ", colors=32, dpi=(144, 144))
    image = Image.open(io.BytesIO(data))
    assert (image.format, image.mode, image.size) == ("KMQ", "P", (256, 256))
    assert round(image.info["dpi"][0]) == 144
    assert (to_rgba(image) == to_rgba(kmq.compress(LOGO, 32))).all()
    assert (to_rgba(encode_image(image, "KMQ")) == to_rgba(image)).all()
    assert (to_rgba(encode_image(image, "PNG")) == to_rgba(image)).all()
    with pytest.raises(OSError, match="damaged"):
        Image.open(io.BytesIO(data[:-1]))


def test_cli_import_loads_neither_numpy_nor_pillow():
    script = (
        "import sys, kmq.cli.commands; sys.exit('numpy' in sys.modules or 'PIL' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
