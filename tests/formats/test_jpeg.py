"""JPEG decoding: truncation, EXIF colour space, DPI and ICC profiles."""

import io
import re
import struct
import tracemalloc

import numpy as np
import pytest
from helpers import encode_image, make_exif_with_gps, make_photo, to_rgba
from PIL import Image

import kmq
from kmq.formats.reader import read_still

END_OF_IMAGE = b"\xff\xd9"
TRAILER = np.random.default_rng(0).bytes(5000)


@pytest.fixture(
    params=[
        ("RGB", {}),
        ("RGB", {"progressive": True}),
        ("RGB", {"restart_marker_rows": 1, "subsampling": 0}),
        ("L", {"progressive": True}),
        ("CMYK", {}),
    ],
    ids=["baseline", "progressive", "restarts", "grey", "cmyk"],
)
def jpeg(request):
    mode, options = request.param
    return encode_image(Image.fromarray(make_photo(size=128)).convert(mode), "JPEG", **options)


def set_unknown_jfif_version(jpeg):
    """Return `jpeg` with an unknown JFIF version, a harmless warning that masks later ones.

    libjpeg reports only its first warning.
    """
    return jpeg.replace(b"JFIF\0\1", b"JFIF\0\7")


def test_jpeg_with_complete_scans_tolerates_malformed_framing(jpeg):
    padded = jpeg.replace(b"\xff\xdb", b"\0\0\0\xff\xff\xdb", 1)
    suffixes = b"", TRAILER, END_OF_IMAGE + TRAILER, bytes(40) + END_OF_IMAGE
    for data in (
        padded,
        set_unknown_jfif_version(jpeg),
        *(jpeg[:-2] + suffix for suffix in suffixes),
    ):
        assert (read_still(data).pixels == to_rgba(jpeg)).all()


@pytest.mark.parametrize("suffix", [b"", END_OF_IMAGE])
def test_truncated_jpeg_is_rejected(jpeg, suffix):
    scan_offsets = [match.start() for match in re.finditer(b"\xff\xda", jpeg)]
    for size in *scan_offsets, len(jpeg) // 2, len(jpeg) - 30:
        for data in jpeg[:size] + suffix, set_unknown_jfif_version(jpeg)[:size] + suffix:
            with pytest.raises(kmq.ReadError, match="truncated"):
                read_still(data)


def test_jpeg_opened_by_pillow_is_checked_for_truncation():
    data = encode_image(make_photo(), "JPEG")
    with pytest.raises(kmq.ReadError, match="truncated"):
        read_still(Image.open(io.BytesIO(data[:-200] + END_OF_IMAGE)))
    draft = Image.open(io.BytesIO(data))
    draft.draft("RGB", (16, 16))
    assert read_still(draft).pixels.shape == (16, 16, 4)


def test_jpeg_with_false_dimensions_is_rejected_before_allocation(jpeg):
    oversized = jpeg.replace(struct.pack(">BHH", 8, 128, 128), struct.pack(">BHH", 8, 15000, 15000))
    tracemalloc.start()
    with pytest.raises(kmq.ReadError, match="truncated"):
        read_still(oversized)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10e6


def make_camera_exif(color_space, interop_index):
    """Return an EXIF block with the given ColorSpace and InteroperabilityIndex tags."""
    entry = struct.Struct(">HHII")
    exif = b"MM\0*\0\0\0\x08\0\1" + entry.pack(0x8769, 4, 1, 26) + bytes(4)
    exif += b"\0\2" + entry.pack(0xA001, 3, 1, color_space << 16) + entry.pack(0xA005, 4, 1, 56)
    return b"Exif\0\0" + exif + bytes(4) + b"\0\1\0\1\0\2\0\0\0\4" + interop_index + bytes(5)


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("color_space", "interop_index", "expected_rgb"),
    [(65535, b"R03", (0, 161, 60)), (1, b"R98", (60, 160, 70))],
)
def test_adobe_rgb_is_detected_from_exif(format, color_space, interop_index, expected_rgb):
    exif = make_camera_exif(color_space, interop_index)
    data = encode_image(Image.new("RGB", (16, 16), (60, 160, 70)), format, exif=exif, lossless=True)
    if format == "TIFF":  # Pillow copies the pointer to the last directory, but not the directory
        pointer = struct.pack("<HHI", 0xA005, 4, 1)
        data = data.replace(pointer + struct.pack("<I", 56), pointer + struct.pack("<I", len(data)))
        data += struct.pack("<HHHI8s", 1, 1, 2, 4, interop_index)
    assert np.abs(to_rgba(kmq.compress(data).to_bytes("gif"))[0, 0, :3] - expected_rgb).max() <= 1


@pytest.mark.parametrize(("tags", "dpi"), [({}, None), ({282: 100, 283: 50, 296: 3}, (254, 127))])
def test_jpeg_dpi_comes_only_from_explicit_tags(tags, dpi):
    exif = make_exif_with_gps(1)
    exif.update(tags)
    data = encode_image(make_photo(), "JPEG", exif=exif)
    assert read_still(data).metadata.dpi == (dpi and pytest.approx(dpi))
    assert bool(read_still(Image.open(io.BytesIO(data)).copy()).metadata.dpi) == bool(dpi)


def test_multi_segment_icc_profile_is_concatenated():
    profile = bytes(16) + b"RGB " + bytes(16) + b"acsp" + TRAILER * 30
    assert (
        read_still(encode_image(make_photo(), "JPEG", icc_profile=profile)).metadata.profile
        == profile
    )
