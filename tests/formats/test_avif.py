"""AVIF decoding: item properties, transfer functions, bit depths and chroma layouts."""

import struct

import imagecodecs
import numpy as np
import pytest
from helpers import encode_image, make_indexed_pixels, make_photo, to_rgba
from PIL import Image

import kmq
from kmq.formats.reader import read_still


def add_item_property(data, name, body, essential=True):
    """Return the single-item AVIF `data`, as Pillow writes it, with property box `name` added."""
    data, box = bytearray(data), struct.pack(">I4s", 8 + len(body), name) + body

    def add_to_uint32(offset, increment):
        data[offset : offset + 4] = (
            int.from_bytes(data[offset : offset + 4]) + increment
        ).to_bytes(4)

    ipma_offset = data.index(b"ipma") - 4
    property_count = data[ipma_offset + 18]
    for parent, increment in (b"meta", 1), (b"iprp", 1), (b"ipco", 0):
        add_to_uint32(data.index(parent) - 4, len(box) + increment)
    add_to_uint32(data.index(b"iloc") + 18, len(box) + 1)
    add_to_uint32(ipma_offset, 1)
    data[ipma_offset + 18] += 1
    data.insert(ipma_offset + 19 + property_count, property_count + 1 | 128 * essential)
    return bytes(data[:ipma_offset] + box + data[ipma_offset:])


def test_avif_crop_is_applied_before_rotation():
    data = encode_image(make_photo(), "AVIF")
    cropped = add_item_property(data, b"clap", struct.pack(">8i", 32, 1, 48, 2, -4, 1, 4, 2))
    expected = to_rgba(data)[22:46, 12:44]
    assert (read_still(cropped).pixels == expected).all()
    assert (
        read_still(add_item_property(cropped, b"irot", b"\1")).pixels == np.rot90(expected)
    ).all()


@pytest.mark.parametrize(("transfer", "expected_value"), [(8, 137), (4, 62), (13, 64), (1, 64)])
def test_avif_transfer_function_is_applied(transfer, expected_value):
    data = encode_image(Image.new("RGB", (16, 16), (64, 64, 64)), "AVIF")
    offset = data.index(b"colrnclx") + 11
    image = read_still(data[:offset] + bytes([transfer]) + data[offset + 1 :])
    assert (image.pixels[..., :3] == expected_value).all()
    assert not image.metadata.chunks


def test_avif_content_light_levels_are_preserved():
    data = add_item_property(
        encode_image(make_photo(), "AVIF"), b"clli", struct.pack(">HH", 900, 40), False
    )
    assert read_still(data).metadata.chunks[b"cLLI"] == struct.pack(">II", 9_000_000, 400_000)


@pytest.mark.parametrize("bit_depth", [10, 12])
def test_avif_high_bit_depth_is_scaled_with_note(bit_depth):
    samples = np.random.default_rng(0).integers(0, 1 << bit_depth, (16, 16, 3), np.uint16)
    image = read_still(imagecodecs.avif_encode(samples, 100, bitspersample=bit_depth))
    assert np.abs(image.pixels[..., :3] - samples * (255 / ((1 << bit_depth) - 1))).max() < 1
    assert image.notes == (f"{bit_depth}-bit samples were reduced to 8 bits",)


@pytest.mark.parametrize("subsampling", ["4:0:0", "4:2:0", "4:4:4"])
@pytest.mark.parametrize("color_range", ["full", "limited"])
@pytest.mark.parametrize("premultiplied", [False, True])
def test_avif_reader_matches_pillow_for_every_layout(subsampling, color_range, premultiplied):
    pixels = make_indexed_pixels(0, 9, (16, 16), alpha=True)
    options = {
        "subsampling": subsampling,
        "range": color_range,
        "alpha_premultiplied": premultiplied,
    }
    data = encode_image(pixels, "AVIF", **options)
    actual, expected = read_still(data).pixels, to_rgba(data).astype(int)
    assert (actual[..., 3] == expected[..., 3]).all()
    assert np.abs((actual - expected) * expected[..., 3:] / 255).max() <= 3


def test_animated_avif_is_rejected():
    data = encode_image(
        make_photo(), "AVIF", save_all=True, append_images=[Image.fromarray(make_photo(1))]
    )
    with pytest.raises(kmq.MultiFrameError):
        read_still(data)
