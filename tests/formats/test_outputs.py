"""The PNG, GIF and WebP writers."""

import io
import subprocess

import numpy as np
import pytest
from helpers import (
    CAT,
    INPUTS,
    LOGO,
    encode_image,
    make_indexed_pixels,
    make_photo,
    parse_chunks,
    requires_program,
    to_rgba,
)
from PIL import Image

import kmq


@pytest.mark.parametrize("format", ["png", "gif", "webp"])
@pytest.mark.parametrize("color_count", [1, 2, 3, 5, 16, 17, 256])
def test_pillow_decodes_output_to_source_pixels(format, color_count):
    pixels = make_indexed_pixels(color_count, color_count, (37, 53), alpha=format != "gif")
    result = kmq.compress(pixels, color_count, format=format)
    assert (to_rgba(result.to_bytes()) == pixels).all()
    assert result.notes == ()


def test_png_with_filtered_rows_round_trips():
    ramp = (np.add.outer(np.arange(200) ** 2 // 160, np.arange(200) ** 2 // 290) % 256).astype(
        np.uint8
    )
    for pixels in ramp, ramp.T, np.asarray(Image.open(CAT).convert("L")):
        data = kmq.compress(pixels, 256, format="png").to_bytes()
        assert (to_rgba(data)[..., 0] == pixels).all()


@pytest.mark.parametrize(("color_count", "bit_depth"), [(2, 1), (4, 2), (16, 4), (64, 8)])
def test_png_uses_minimal_bit_depth_and_unpadded_palette(color_count, bit_depth):
    # Use noise: an image with runs or rare colours may be smaller at 8 bits per index.
    gray_values = np.random.default_rng(0).integers(color_count, size=(30, 30), dtype=np.uint8)
    chunks = parse_chunks(kmq.compress(np.dstack([gray_values] * 3), color_count).to_bytes("png"))
    assert (chunks[b"IHDR"][8], len(chunks[b"PLTE"])) == (bit_depth, 3 * color_count)
    assert b"tRNS" not in chunks


def test_translucent_entries_come_first_and_trns_is_trimmed():
    result = kmq.compress(LOGO)
    alphas = parse_chunks(result.to_bytes("png"))[b"tRNS"]
    assert list(alphas) == sorted(alpha for alpha in result.palette[:, 3] if alpha < 255)


@requires_program("pngcheck")
def test_png_output_passes_pngcheck(tmp_path):
    names = "p3_icc.png", "gamma_linear.png", "grey_alpha_icc.png", "grey1_trns.png", "cmyk.jpg"
    for index, path in enumerate([CAT, LOGO, *(INPUTS / name for name in names)]):
        kmq.compress(path).save(tmp_path / f"{index}.png")
    assert subprocess.run(["pngcheck", "-q", *tmp_path.iterdir()]).returncode == 0


def test_gif_thresholds_partial_alpha_with_note():
    source = to_rgba(LOGO)
    direct = kmq.compress(LOGO, format="gif")
    assert "partial transparency" in direct.notes[0]
    assert ((to_rgba(direct.to_bytes())[..., 3] == 255) == (source[..., 3] >= 128)).all()
    assert direct.quality < kmq.compress(LOGO).quality
    converted = to_rgba(kmq.compress(LOGO).to_bytes("gif"))
    assert (converted[source[..., 3] == 0, 3] == 0).all()
    assert (converted[source[..., 3] == 255, 3] == 255).all()


def test_formats_without_color_metadata_are_converted_to_srgb():
    icc_result = kmq.compress(INPUTS / "p3_icc.png", format="gif")
    cicp_result = kmq.compress(INPUTS / "p3_cicp.png", format="gif")
    assert "colours were converted to sRGB" in icc_result.notes
    icc_pixels, cicp_pixels = (
        to_rgba(result.to_bytes()).astype(int) for result in (icc_result, cicp_result)
    )
    assert np.abs(icc_pixels - cicp_pixels)[icc_pixels[..., 3] > 0].max() <= 2
    assert np.abs(cicp_pixels - to_rgba(INPUTS / "p3_cicp.png")).max() > 10

    linear = to_rgba(INPUTS / "gamma_linear.png")[..., :3] / 255
    actual = to_rgba(kmq.compress(INPUTS / "gamma_linear.png").to_bytes("webp"))[..., :3]
    assert np.abs(actual - 255 * (1.055 * linear ** (1 / 2.4) - 0.055)).max() < 1


def test_webp_preserves_profile_and_notes_dropped_dpi():
    source = Image.open(INPUTS / "p3_icc.png")
    result = kmq.compress(encode_image(source, dpi=(300, 300)), format="webp")
    assert (
        Image.open(io.BytesIO(result.to_bytes())).info["icc_profile"] == source.info["icc_profile"]
    )
    assert result.notes[-1] == "the DPI was dropped"


@pytest.mark.parametrize(("format", "side_length"), [("webp", 16_384), ("gif", 65_536)])
def test_side_exceeding_format_limit_is_rejected(format, side_length):
    with pytest.raises(kmq.WriteError, match=f"{side_length - 1:,} pixels a side"):
        kmq.compress(np.resize(make_photo(), (1, side_length, 3)), format=format)
