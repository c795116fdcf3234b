"""Animation decoding: compositing, timing, loop counts, corruption and limits."""

import io
import struct
import zlib

import numpy as np
import pytest
from animations import (
    FORMATS,
    TYPING,
    composite_layers,
    decode_frames,
    encode_apng,
    encode_layers,
    make_pan_frames,
    make_random_layers,
    make_recording,
    sample_frames,
)
from helpers import (
    encode_image,
    insert_chunks,
    make_chunk,
    make_exif_with_gps,
    make_indexed_pixels,
    to_rgba,
)
from parameters import parametrize_seeds
from PIL import Image

import kmq
from kmq.formats.reader import open_image

INPUT_FORMATS = ["gif", "png", "webp"]


def decode_with_kmq(source):
    """Return the (pixels, duration_ms) frames of `source` as kmq decodes them."""
    return decode_frames(kmq.compress(source, 256).to_image())


@parametrize_seeds(12, partial_alpha=[False, True])
@pytest.mark.parametrize("format", INPUT_FORMATS)
def test_reader_composites_every_blend_and_disposal_mode(format, seed, partial_alpha):
    has_partial_alpha = partial_alpha and format != "gif"
    layers = make_random_layers(seed, format, has_partial_alpha)
    actual, expected = (
        sample_frames(decode_with_kmq(encode_layers(format, layers))),
        sample_frames(composite_layers(layers)),
    )
    assert np.abs(actual.astype(int) - expected).max() <= (1 if has_partial_alpha else 0)


@pytest.mark.parametrize("play_count", [0, 1, 2, 7])
@pytest.mark.parametrize("format", INPUT_FORMATS)
def test_play_count_is_preserved_in_every_output_format(format, play_count):
    result = kmq.compress(encode_layers(format, make_random_layers(0, format), play_count))
    loop_counts = [
        Image.open(io.BytesIO(result.to_bytes(output_format))).info.get("loop")
        for output_format in FORMATS
    ]
    assert loop_counts == [
        {0: 0, 1: None}.get(play_count, play_count - 1),
        play_count,
        play_count,
        play_count,
    ]


@pytest.mark.parametrize("format", INPUT_FORMATS)
def test_frame_duration_up_to_10_ms_becomes_100_ms(format):
    layers = zip(make_random_layers(1, format), [0, 10, 20], strict=False)
    data = encode_layers(
        format, [layer._replace(duration_ms=duration_ms) for layer, duration_ms in layers]
    )
    assert [duration_ms for _, duration_ms in decode_with_kmq(data)] == [100, 100, 20]


def test_default_image_is_preserved_if_format_supports_it():
    frames = [make_indexed_pixels(seed, 5, (20, 20)) for seed in range(3)]
    result = kmq.compress(encode_apng(frames, default_image=True), format="png")
    assert (result.frames, result.notes) == (2, ())
    round_tripped = kmq.compress(result.to_bytes("kmq"), format="png").to_bytes()
    assert (to_rgba(round_tripped) == frames[0]).all()
    for data in round_tripped, result.to_bytes("gif"):
        assert (sample_frames(decode_frames(data)) == frames[1:]).all()
    assert result.notes == ("its default image was dropped",)


def test_apng_orientation_is_applied_and_metadata_preserved():
    frames = [make_indexed_pixels(seed, 5, (10, 30)) for seed in range(2)]
    data = insert_chunks(
        encode_apng(frames, exif=make_exif_with_gps(6), dpi=(144, 144)), (b"gAMA", b"\0\0\xb1\x8f")
    )
    result = kmq.compress(data, format="png")
    assert (sample_frames(decode_frames(result.to_bytes())) == np.rot90(frames, -1, (1, 2))).all()
    info = Image.open(
        io.BytesIO(kmq.compress(result.to_bytes("kmq"), format="png").to_bytes())
    ).info
    assert (round(info["dpi"][0]), info["gamma"]) == (144, 0.45455)


def test_reader_decodes_lossy_webp_frames_with_alpha():
    frames = make_pan_frames(3, 32)
    frames[:, :8, :, 3] = 0
    data = encode_apng(frames, format="WEBP", quality=80)
    actual, expected = sample_frames(decode_with_kmq(data)), sample_frames(decode_frames(data))
    assert (actual[..., 3] == expected[..., 3]).all()
    assert np.abs(actual.astype(int) - expected).mean() < 3


@pytest.mark.parametrize("format", INPUT_FORMATS)
def test_reader_loads_all_frames_of_pillow_image(format):
    layers = [layer._replace(disposal="none") for layer in make_random_layers(3, format)]
    image = Image.open(io.BytesIO(encode_layers(format, layers)))
    assert (sample_frames(decode_with_kmq(image)) == sample_frames(composite_layers(layers))).all()
    image.seek(2)
    image.load()  # Pillow releases the file here
    expected = sample_frames(decode_frames(encode_layers(format, layers)))
    assert (sample_frames(decode_with_kmq(image)) == expected).all()
    assert image.tell() == 2
    assert kmq.compress(image.copy()).frames == 1


def test_reader_ignores_pillow_pixel_limit(monkeypatch):
    files = [
        encode_layers(format, make_random_layers(0, format, format != "gif"))
        for format in INPUT_FORMATS
    ]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1)
    for data in files:
        assert kmq.compress(data, 2, format="webp").duration == 1.3
    assert Image.MAX_IMAGE_PIXELS == 1


@pytest.mark.parametrize("format", INPUT_FORMATS)
def test_corrupt_animation_decodes_or_raises_read_error(format):
    data = encode_layers(format, make_random_layers(2, format)[:3])
    generator = np.random.default_rng(0)
    error_count = 0
    for offset in generator.integers(30, len(data), 60):
        try:
            kmq.compress(
                data[:offset] + bytes([data[offset] ^ 1 << offset % 8]) + data[offset + 1 :]
            )
        except kmq.ReadError:
            error_count += 1
    assert error_count
    with pytest.raises(kmq.ReadError, match="damaged"):
        kmq.compress(data[:-20])


def test_apng_with_wrong_frame_count_or_sequence_is_rejected():
    data = encode_apng(make_recording(3))
    offset = data.index(b"acTL") - 4
    with pytest.raises(kmq.ReadError, match="acTL frame count"):
        kmq.compress(
            data[:offset] + make_chunk(b"acTL", struct.pack(">II", 4, 0)) + data[offset + 20 :]
        )
    offset = data.rindex(b"fcTL") - 4
    with pytest.raises(kmq.ReadError, match="out of order"):
        kmq.compress(
            data[:offset]
            + make_chunk(b"fcTL", bytes(4) + data[offset + 12 :][:22])
            + data[offset + 38 :]
        )


def make_gif_with_tiny_frames(width, height, frame_count):
    """Return a GIF with a `width` × `height` canvas and `frame_count` frames of 1×1 pixels."""
    frame = struct.pack("<c4HB", b",", 0, 0, 1, 1, 0) + b"\2\2\x44\1\0"
    return struct.pack("<6sHHB8x", b"GIF89a", width, height, 0x80) + frame * frame_count + b";"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (make_gif_with_tiny_frames(1, 1, 100_001), "100,000 frames"),
        (make_gif_with_tiny_frames(6000, 6000, 600), "20 gigapixels"),
        (make_gif_with_tiny_frames(7000, 7000, 2), "40 megapixels"),
        (
            insert_chunks(
                encode_image(make_pan_frames(1)[0]), (b"acTL", struct.pack(">II", 1 << 30, 0))
            ),
            "too long",
        ),
        (
            (body := b"\x89KMQ\2\1\0\0\0\0\0\1\0\0\0\1rgb\xff\xff\x7f\0")
            + zlib.crc32(body).to_bytes(4),
            "too long",
        ),
    ],
    ids=["frame-count", "total-pixels", "frame-pixels", "apng-frame-count", "kmq-frame-count"],
)
def test_animation_exceeding_limits_is_rejected(data, message):
    with pytest.raises(kmq.ReadError, match=message):
        kmq.compress(data)


@pytest.mark.parametrize("format", FORMATS)
def test_concurrent_frame_iterators_are_independent(format):
    with open_image(kmq.compress(TYPING, format=format, quality=100).to_bytes()) as animation:
        expected_frames = list(animation.iter_images())
        assert len(expected_frames) > 1
        for actual, expected in zip(animation.iter_images(), expected_frames, strict=True):
            next(animation.iter_images())
            assert (actual.pixels == expected.pixels).all()
