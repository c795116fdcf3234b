"""TIFF decoding: sample types, layouts, colour models, thumbnails and pages."""

import io

import numpy as np
import pytest
import tifffile
from helpers import encode_image, make_exif_with_gps, make_indexed_pixels, make_photo, to_rgba
from PIL import Image, ImageOps

import kmq
from kmq.formats.reader import read_still

PIXELS = make_indexed_pixels(0, 40, (20, 37), alpha=True)


def encode_tiff(samples, **options):
    file = io.BytesIO()
    if options.get("planarconfig") == "separate":
        samples = samples.transpose(2, 0, 1)
    elif "extrasamples" in options:
        options["planarconfig"] = "contig"
    tifffile.imwrite(file, samples, **options)
    return file.getvalue()


def scale_to_dtype(samples, dtype):
    """Scale 8-bit `samples` to the full range of `dtype` (0 to 1 for floats)."""
    if np.dtype(dtype).kind == "f":
        return (samples / 255).astype(dtype)
    min_value, max_value = np.iinfo(dtype).min, np.iinfo(dtype).max
    return (samples.astype(np.int64) * ((max_value - min_value) // 255) + min_value).astype(dtype)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize(
    "layout",
    [
        {"byteorder": ">"},
        {"planarconfig": "separate"},
        {"planarconfig": "separate", "byteorder": ">", "compression": "lzw"},
        {"compression": "lzw", "predictor": True, "rowsperstrip": 3},
        {"compression": "zlib", "tile": (16, 16), "bigtiff": True},
    ],
    ids=["big-endian", "planar", "planar-lzw", "predictor", "tiled-bigtiff"],
)
def test_tiff_reader_decodes_every_sample_type_and_layout(dtype, layout):
    for channels, photometric in ([0, 1, 2, 3], "rgb"), ([0, 0, 0, 3], "minisblack"):
        samples = scale_to_dtype(PIXELS if photometric == "rgb" else PIXELS[..., ::3], dtype)
        decoded = read_still(
            encode_tiff(samples, photometric=photometric, extrasamples=[2], **layout)
        )
        assert (decoded.pixels == PIXELS[..., channels]).all()
        assert not decoded.notes


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_cmyk_tiff_with_alpha_is_converted_to_srgb(dtype):
    cmyka = np.array([[[255, 0, 0, 0, 100], [0, 0, 0, 255, 255]]])
    data = encode_tiff(scale_to_dtype(cmyka, dtype), photometric="separated", extrasamples=[2])
    assert read_still(data).pixels.tolist() == [[[0, 255, 255, 100], [0, 0, 0, 255]]]
    assert read_still(data).notes == ("CMYK was converted to sRGB",)


def test_tiff_reader_unpremultiplies_alpha_and_drops_extra_channels():
    samples = np.array([[[51, 20, 0, 99, 51]]], np.uint8)
    decoded = read_still(encode_tiff(samples, photometric="rgb", extrasamples=[0, 1]))
    assert decoded.pixels.tolist() == [[[255, 100, 0, 51]]]
    assert decoded.notes == ("extra channels were dropped",)


@pytest.mark.parametrize(
    ("dtype", "channels", "layout"),
    [
        ("i2", 0, {"byteorder": ">", "compression": "zlib"}),
        ("u2", slice(3), {"planarconfig": "separate", "photometric": "rgb"}),
    ],
)
def test_tiff_opened_by_pillow_matches_direct_read(dtype, channels, layout):
    data = encode_tiff(scale_to_dtype(PIXELS[..., channels], dtype), **layout)
    assert (read_still(Image.open(io.BytesIO(data))).pixels == read_still(data).pixels).all()


def test_bit_depth_reduced_by_pillow_is_noted():
    image = Image.open(io.BytesIO(encode_tiff(np.full((2, 2, 3), 30_000, np.uint16))))
    assert read_still(image).notes == ("16-bit samples were reduced to 8 bits",)


def test_signed_8_bit_samples_span_black_to_white():
    data = encode_tiff(np.array([[-128, -1, 0, 127]], np.int8))
    for source in data, Image.open(io.BytesIO(data)):
        assert read_still(source).pixels[0, :, 0].tolist() == [0, 127, 128, 255]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("compression", ["tiff_lzw", "jpeg"])
def test_ycbcr_tiff_is_converted_and_oriented(orientation, compression):
    image = Image.fromarray(make_photo()[:40]).convert("YCbCr")
    data = encode_image(
        image, "TIFF", compression=compression, exif=make_exif_with_gps(orientation)
    )
    image.info["exif"] = make_exif_with_gps(orientation).tobytes()
    expected = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"), int)
    assert np.abs(read_still(data).pixels - expected).mean() < 3


def make_tiff_with_thumbnail(thumbnail_options, **main_options):
    """Return a TIFF whose first directory is a thumbnail and whose second is the main image."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(np.zeros((4, 4), np.uint8), subfiletype=1, metadata=None, **thumbnail_options)
        writer.write(PIXELS[..., 0], metadata=None, **main_options)
    return file.getvalue()


@pytest.mark.parametrize("thumbnail_options", [{}, {"subifds": 1}])
def test_tiff_reader_skips_leading_thumbnail(thumbnail_options):
    assert (
        read_still(make_tiff_with_thumbnail(thumbnail_options)).pixels[..., 0] == PIXELS[..., 0]
    ).all()


@pytest.mark.parametrize(
    "data",
    [
        make_tiff_with_thumbnail({"extratags": [(50706, 1, 4, b"\1\4\0\0")]}),
        make_tiff_with_thumbnail({"subifds": 1}, photometric="cfa"),
        make_tiff_with_thumbnail({}, photometric="cfa"),
        b"II*\0\x10\0\0\0CR\2\0",
        b"MMOR\0\0\0\x08",
    ],
    ids=["dng", "cfa-subifd", "cfa-page", "cr2", "orf"],
)
def test_camera_raw_is_rejected(data):
    with pytest.raises(kmq.ReadError, match="camera raw"):
        read_still(data)


@pytest.mark.parametrize("page", range(3))
def test_multi_page_pillow_image_is_rejected_and_keeps_its_page(page):
    first, *remaining_pages = (Image.new("RGB", (8, 8), color) for color in ("red", "lime", "blue"))
    image = Image.open(
        io.BytesIO(encode_image(first, "TIFF", save_all=True, append_images=remaining_pages))
    )
    image.seek(page)
    with pytest.raises(kmq.MultiFrameError):
        kmq.compress(image)
    assert kmq.compress(image.copy()).palette[0, page] == 255


def test_tiff_reader_decodes_planar_jpeg():
    pixels, file = make_photo(), io.BytesIO()
    planes = [encode_image(plane.copy(), "JPEG", quality=95) for plane in pixels.transpose(2, 0, 1)]
    tifffile.imwrite(
        file,
        iter(planes),
        shape=(3, 64, 64),
        dtype=np.uint8,
        photometric="rgb",
        planarconfig="separate",
        compression="jpeg",
        compressionargs={"outcolorspace": "rgb"},
        subsampling=(1, 1),
        rowsperstrip=64,
    )
    expected = np.dstack([to_rgba(plane)[..., 0] for plane in planes])
    assert (read_still(file.getvalue()).pixels[..., :3] == expected).all()
