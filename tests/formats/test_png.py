"""PNG decoding: row filters, memory use, orientation and colour chunks."""

import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from helpers import encode_image, insert_chunks, make_chunk, make_photo, parse_chunks, to_rgba
from PIL import Image

import kmq
from kmq.formats.reader import read_still


def make_png(width, height, bit_depth, color_type, stream):
    """Return a PNG whose zlib `stream` is split into IDAT chunks of 5000 bytes."""
    header = struct.pack(">IIBB3x", width, height, bit_depth, color_type)
    idat_chunks = [
        make_chunk(b"IDAT", stream[offset : offset + 5000])
        for offset in range(0, len(stream), 5000)
    ]
    return b"".join(
        [b"\x89PNG\r\n\x1a\n", make_chunk(b"IHDR", header), *idat_chunks, make_chunk(b"IEND", b"")]
    )


def make_random_rows(height, row_bytes):
    """Return `height` random scanlines, each prefixed with a valid filter type."""
    rows = np.random.default_rng(0).integers(0, 256, (height, 1 + row_bytes), np.uint8)
    rows[:, 0] %= 5
    return rows


@pytest.mark.parametrize("width", [1, 2, 501])
@pytest.mark.parametrize(("color_type", "channel_count"), [(0, 1), (4, 2), (2, 3), (6, 4)])
def test_png_reader_matches_pillow_for_every_filter(width, color_type, channel_count):
    data = make_png(
        width, 300, 8, color_type, zlib.compress(make_random_rows(300, width * channel_count))
    )
    assert (read_still(data).pixels == to_rgba(data)).all()


def test_large_16_bit_png_is_read_in_bounded_memory():
    data = make_png(2500, 2000, 16, 6, zlib.compress(make_random_rows(2000, 2500 * 8), 0))
    tracemalloc.start()
    pixels = read_still(data, keep_hidden=True).pixels
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2 * pixels.nbytes + 15e6
    high_bytes = np.asarray(Image.open(io.BytesIO(data)))
    assert np.abs(pixels.astype(np.int16) - high_bytes).max() == 1


def test_png_reader_ignores_extra_rows():
    stream = zlib.compress(make_random_rows(12, 30))
    assert (
        read_still(make_png(10, 9, 8, 2, stream)).pixels
        == to_rgba(make_png(10, 12, 8, 2, stream))[:9]
    ).all()


@pytest.mark.parametrize(
    "stream", [zlib.compress(b"\5\0"), b"not zlib", zlib.compress(b"\0\0")[:-1] + b"!", b"x"]
)
def test_invalid_idat_stream_is_rejected(stream):
    with pytest.raises(kmq.ReadError, match="damaged"):
        read_still(make_png(1, 1, 8, 0, stream))


EXIF = b"Exif\0\0MM\0*\0\0\0\x08\0\1\x01\x12\0\3\0\0\0\1\0\6\0\0\0\0\0\0"
RAW_EXIF_PROFILE = b"\nexif\n      32\n" + EXIF.hex("\n", 10).encode() + b"\n"
XMP = b"<rdf:Description tiff:Orientation='6'/>"


@pytest.mark.parametrize(
    "text_chunk",
    [
        (b"tEXt", b"Raw profile type exif\0" + RAW_EXIF_PROFILE),
        (b"zTXt", b"Raw profile type APP1\0\0" + zlib.compress(RAW_EXIF_PROFILE)),
        (b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP),
        (b"iTXt", b"XML:com.adobe.xmp\0\1\0en\0\0" + zlib.compress(XMP)),
        (b"tEXt", b"XML:com.adobe.xmp\0<tiff:Orientation>6</tiff:Orientation>"),
    ],
    ids=["exif-tEXt", "exif-zTXt", "xmp-iTXt", "xmp-compressed-iTXt", "xmp-tEXt"],
)
def test_orientation_is_read_from_text_chunk_before_or_after_idat(text_chunk):
    original = encode_image(make_photo()[:30])
    for data in (
        insert_chunks(original, text_chunk),
        original[:-12] + make_chunk(*text_chunk) + original[-12:],
    ):
        assert (read_still(data).pixels == np.rot90(to_rgba(original), -1)).all()


def test_exif_orientation_overrides_xmp():
    upright_exif = (b"eXIf", EXIF[6:].replace(b"\6", b"\1"))
    data = insert_chunks(
        encode_image(make_photo()[:30]), (b"tEXt", b"XML:com.adobe.xmp\0" + XMP), upright_exif
    )
    assert read_still(data).pixels.shape == (30, 64, 4)


@pytest.mark.parametrize(
    "color_chunk",
    [(b"gAMA", (100_000).to_bytes(4)), (b"cICP", bytes([12, 8, 0, 1])), (b"sRGB", b"\0")],
)
def test_color_chunks_after_idat_are_ignored(color_chunk):
    original = encode_image(make_photo())
    assert not read_still(
        original[:-12] + make_chunk(*color_chunk) + original[-12:]
    ).metadata.chunks


@pytest.mark.parametrize("format", ["gif", "webp"])
def test_limited_range_is_expanded_for_formats_without_cicp(format):
    data = insert_chunks(
        encode_image(np.array([[16, 235, 250]], np.uint8)), (b"cICP", b"\1\x0d\0\0")
    )
    assert to_rgba(kmq.compress(data, format=format).to_bytes())[0, :, 0].tolist() == [0, 255, 255]


def test_hdr_metadata_is_preserved_in_png_and_dropped_with_note_in_kmq():
    hdr = {b"cICP": bytes([9, 16, 0, 1]), b"mDCV": bytes(range(24)), b"cLLI": bytes(range(8))}
    data = insert_chunks(encode_image(make_photo()), *hdr.items())
    result = kmq.compress(data, format="png")
    assert parse_chunks(result.to_bytes()).items() >= hdr.items()
    assert not result.notes
    assert kmq.compress(data).notes == ("the HDR light levels were dropped",)
