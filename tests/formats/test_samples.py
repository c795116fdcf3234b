"""Reading preserves palette indices and RGB under alpha 0, and notes lossy conversions."""

import io

import numpy as np
import pytest
from helpers import (
    INPUTS,
    encode_image,
    make_chunk,
    make_exif_with_gps,
    make_photo,
    parse_chunks,
    to_rgba,
)
from PIL import Image

import kmq
import kmq.pillow
from kmq.formats.reader import read_still
from kmq.image import HIDDEN_COLOR_NOTE

INDICES = np.random.default_rng(0).choice(np.array([0, 1, 3, 7], np.uint8), (9, 13))
PALETTES = [
    [200, 0, 0, 9, 9, 9, 0, 0, 0, 200, 0, 0, *range(12)],  # duplicate and unused entries
    [value for value in range(256) for _ in range(3)],  # Pillow opens this as greyscale
]


def make_indexed_image(palette=PALETTES[0]):
    image = Image.fromarray(INDICES)
    image.putpalette(palette)
    return image


@pytest.mark.parametrize("palette", PALETTES, ids=["colours", "greys"])
@pytest.mark.parametrize("format", ["PNG", "GIF", "BMP", "TIFF", "KMQ", None])
def test_reader_preserves_file_indices_and_palette(format, palette):
    image = make_indexed_image(palette)
    decoded = read_still(encode_image(image, format, optimize=False) if format else image)
    assert (decoded.indexed.indices == INDICES).all()
    assert decoded.indexed.palette[:, :3].ravel().tolist()[: len(palette)] == palette
    assert (decoded.pixels == to_rgba(image)).all()
    assert not decoded.notes


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_orientation_is_applied_to_indices(format, orientation):
    decoded = read_still(
        encode_image(make_indexed_image(), format, exif=make_exif_with_gps(orientation))
    )
    assert (decoded.indexed.palette[decoded.indexed.indices] == decoded.pixels).all()


def test_index_outside_palette_decodes_as_black():
    data = encode_image(make_indexed_image())
    palette_bytes = parse_chunks(data)[b"PLTE"]
    decoded = read_still(
        data.replace(make_chunk(b"PLTE", palette_bytes), make_chunk(b"PLTE", palette_bytes[:6]))
    )
    assert decoded.indexed.palette[2:].tolist() == [[0, 0, 0, 255]] * 6


def test_gif_frame_is_composited_on_transparent_canvas():
    data = encode_image(make_indexed_image(), "GIF", optimize=False, transparency=2)
    decoded = read_still(data[:6] + b"\x10\0\x10\0" + data[10:-1])
    assert (decoded.indexed.indices[:9, :13] == INDICES).all()
    assert not decoded.pixels[9:].any()


def test_rgb_under_alpha_0_is_preserved_or_noted():
    pixels = np.array([[[255, 0, 255, 0], [1, 2, 3, 255]]], np.uint8)
    sprite = Image.fromarray(np.array([[0, 1]], np.uint8))
    sprite.putpalette(pixels[..., :3].tobytes())
    sprite.info["transparency"] = 0
    sources = [
        pixels,
        Image.fromarray(pixels),
        sprite,
        *(
            encode_image(pixels, format, lossless=True, exact=True)
            for format in ("PNG", "TIFF", "WEBP")
        ),
        *(encode_image(sprite, format) for format in ("PNG", "GIF", "KMQ")),
        encode_image(pixels[..., :3], transparency=(255, 0, 255)),
    ]
    for source in sources:
        kept, dropped = read_still(source, keep_hidden=True), read_still(source)
        assert (kept.pixels.tolist(), kept.notes) == (pixels.tolist(), ())
        assert (dropped.pixels[0, 0].tolist(), dropped.notes) == ([0] * 4, (HIDDEN_COLOR_NOTE,))
    assert not read_still(read_still(pixels).pixels).notes


def make_sources(samples):
    """Return the 16-bit grey `samples` as an array, a Pillow image, a PNG, a TIFF and a PGM."""
    pgm = b"P5 %d %d 65535\n" % samples.shape[::-1] + samples.astype(">u2").tobytes()
    return (
        samples,
        Image.fromarray(samples),
        encode_image(samples),
        encode_image(samples, "TIFF"),
        pgm,
    )


def test_bit_depth_reduction_is_noted_only_if_lossy():
    samples_8_bit = make_photo()[..., 0]
    samples_16_bit = samples_8_bit.astype(np.uint16) * 257
    for source in *make_sources(samples_16_bit), samples_8_bit / 255, samples_8_bit.astype(int):
        assert (read_still(source).pixels[..., 0] == samples_8_bit).all()
        assert not read_still(source).notes
    samples_16_bit[5, 5] += 1
    for source in make_sources(samples_16_bit):
        assert read_still(source).notes == ("16-bit samples were reduced to 8 bits",)
    assert read_still(samples_16_bit / 65535).notes == ("64-bit samples were reduced to 8 bits",)


@pytest.mark.parametrize("max_value", [64, 1000, 4095])
def test_low_range_16_bit_samples_are_rejected(max_value):
    for source in make_sources(np.array([[1, max_value]], np.uint16)):
        with pytest.raises(kmq.ReadError, match=f"from 1 to {max_value},"):
            read_still(source)


@pytest.mark.parametrize(("min_value", "max_value"), [(0, 1000), (0, 255), (-1, 1), (0, 2)])
def test_float_samples_outside_unit_range_are_rejected(min_value, max_value):
    samples = np.array([[min_value, np.nan, max_value]], np.float32)
    for source in (
        encode_image(samples, "TIFF"),
        encode_image(samples, "PPM"),
        Image.fromarray(samples),
    ):
        with pytest.raises(kmq.ReadError, match=f"from {min_value} to {max_value},"):
            read_still(source)


@pytest.mark.parametrize(
    ("name", "source_description"),
    [("cmyk.jpg", "CMYK"), ("grey_alpha_icc.png", "the grey profile")],
)
def test_color_conversions_are_noted(name, source_description):
    assert f"{source_description} was converted to sRGB" in read_still(INPUTS / name).notes


@pytest.mark.parametrize(
    "single_image",
    [b"P6 1 1 255\n\1\2\3", b"P5 1 1 999\n\1\2", b"P4 3 1\n\xa0", b"P2 1 1 9 # P1 \n4\n"],
)
def test_concatenated_netpbm_images_are_rejected_as_pages(single_image):
    assert read_still(single_image + b"\n").pixels.shape[0] == 1
    with pytest.raises(kmq.MultiFrameError, match="pages"):
        read_still(io.BytesIO(single_image + single_image))
