"""In-place optimization detects data images by their pixels and paths, and skips them."""

import os
import shutil

import numpy as np
import pytest
from helpers import (
    encode_image,
    insert_chunks,
    make_indexed_pixels,
    make_photo,
    read_snapshot,
    run_for_reports,
    run_for_statuses,
    write_file,
)
from PIL import Image

import kmq

GENERATOR = np.random.default_rng(0)
PHOTO_PNG = encode_image(make_photo(), compress_level=0)
GRAY_PNG = encode_image(Image.fromarray(make_photo()).convert("L"), compress_level=0)
FLAT_PNG = encode_image(make_indexed_pixels(0, 5, (64, 64)), compress_level=0)


def make_height_map(size=128):
    """Return a smooth random (size, size) height map with values of about 0 to 1."""
    noise = Image.fromarray(GENERATOR.random((8, 8), np.float32))
    return np.asarray(noise.resize((size, size), Image.Resampling.BICUBIC), float)


def to_uint8(values):
    return np.rint(values).clip(0, 255).astype(np.uint8)


def make_normals(steepness):
    """Return the (H, W, 3) unit normals of a random height map scaled by `steepness`."""
    dy, dx = np.gradient(steepness * make_height_map())
    vectors = np.dstack([dx, dy, np.ones_like(dy)])
    return vectors / np.linalg.norm(vectors, axis=2, keepdims=True)


def pack_into_rgb(numbers):
    """Return `numbers` as 24-bit big-endian integers in the R, G and B channels."""
    return numbers.astype(">u4")[..., None].view(np.uint8)[..., 1:].copy()


def embed_message(pixels, bit_count, sample_count):
    """Randomize the low `bit_count` bits of the first `sample_count` samples."""
    samples = pixels.ravel().copy()
    samples[:sample_count] = samples[:sample_count] >> bit_count << bit_count | GENERATOR.integers(
        0, 1 << bit_count, sample_count
    )
    return samples.reshape(pixels.shape)


def make_color_lut(side):
    """Return a (side, side, side, 3) colour grading LUT, indexed by blue, green and red."""
    cube = np.stack(np.indices((side,) * 3)[::-1], axis=-1) / (side - 1)
    return to_uint8(255 * (cube @ [[0.6, 0.2, 0.1], [0.3, 0.7, 0.2], [0.1, 0.1, 0.5]]) ** 0.8)


def tile_lut_slices(cube, column_count):
    """Arrange the slices of a 3D LUT in a grid with `column_count` columns."""
    side = len(cube)
    return (
        cube.reshape(-1, column_count, side, side, 3)
        .swapaxes(1, 2)
        .reshape(-1, column_count * side, 3)
    )


def make_indexed_image(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.asarray(palette, np.uint8).tobytes())
    return image


def make_alpha_steganogram():
    """Return an RGBA photo with random bits in the alpha of its first two columns."""
    alpha = np.full((64, 64), 255, np.uint8)
    alpha[:, :2] -= GENERATOR.integers(0, 2, (64, 2), np.uint8)
    return np.dstack([make_photo(), alpha])


def make_icon_with_shadow():
    """Return an icon in which white at alpha 0 borders black at alpha 1."""
    pixels = np.full((64, 64, 4), (255, 255, 255, 0), np.uint8)
    pixels[4:60, 4:60] = 0, 0, 0, 1
    pixels[8:56, 8:56] = np.dstack([make_photo(size=48) // 2, np.full((48, 48), 120, np.uint8)])
    return pixels


ART = make_indexed_pixels(1, 9, (100, 120))[..., :3].repeat(4, 1)
DIRECTIONS = np.dstack([make_height_map() - 0.5 for _ in range(3)])
PALETTE = GENERATOR.integers(0, 256, (256, 3))
DATA_BY_PIXELS = {
    "gentle normals": (to_uint8(127.5 + 127.5 * make_normals(5)), "normal map"),
    "steep normals": (to_uint8(127.5 + 127.5 * make_normals(80)), "normal map"),
    "inexact normals": (to_uint8(127.5 + [110, 110, 127] * make_normals(40)), "normal map"),
    "two channels": (
        to_uint8(127.5 + 127.5 * make_normals(30)) * np.uint8([1, 1, 0]),
        "normal map",
    ),
    "object space": (
        to_uint8(127.5 + 127.5 * DIRECTIONS / np.linalg.norm(DIRECTIONS, axis=2, keepdims=True)),
        "normal map",
    ),
    "decimetres": (pack_into_rgb(100_000 + 3000 * make_height_map()), "several channels"),
    "lowlands": (pack_into_rgb(256 * (32_800 + 9 * make_height_map())), "several channels"),
    "plains": (pack_into_rgb(0x018600 + 200 * make_height_map().clip(0, 1)), "one channel"),
    "alpha": (make_alpha_steganogram(), "message"),
    "one bit": (embed_message(ART, 1, 2000), "message"),
    "two bits": (embed_message(ART, 2, 90_000), "message"),
    "cartridge": (np.resize(make_photo(), (205, 160, 3)), "cartridge"),
    "strip": (tile_lut_slices(make_color_lut(16), 16), "colour table"),
    "column": (tile_lut_slices(make_color_lut(17), 1), "colour table"),
    "squares": (tile_lut_slices(make_color_lut(64), 8), "colour table"),
    "hald": (make_color_lut(36).reshape(216, 216, 3), "colour table"),
    "classes": (to_uint8(9 * make_height_map()), "label map"),
    "deep": ((65535 * make_height_map()).clip(0, 65535).astype(np.uint16), "measurements"),
    "unused entries": (
        make_indexed_image(100 * make_height_map().clip(0, 1), PALETTE),
        "fixed palette",
    ),
    "equal entries": (
        make_indexed_image(np.indices((64, 64))[0], PALETTE[np.arange(64) % 60]),
        "fixed",
    ),
}
DATA_BY_PATH = {
    **dict.fromkeys(
        [
            "tests/a.png",
            "app/src/androidTest/res/a.png",
            "src/__image_snapshots__/a.png",
            "ui/list.spec.ts-snapshots/a.png",
            "ui/__screenshots__/a.png",
            "lib/baseline_images/plot/a.png",
            "pkg/testdata/a.png",
            "goldens/a.png",
            "testimages/a.png",
            "e2e/a.png",
            "Page.Renders.verified.png",
            "chart-expected.png",
            "src-tauri/icons/a.png",
            "game.p8.png",
            "fonts/Roboto-MSDF.png",
            "fonts/robotoSDF.png",
            "LUTs/warm.png",
            "terrarium/3/4/5.png",
            "rock_ORM.png",
            "RockNormalMap.png",
            "fastlane/metadata/android/en-US/images/icon.png",
            "fastlane/screenshots/de-DE/1.png",
            "metadata/en-US/images/icon.png",
            "app/src/main/ic_launcher-playstore.png",
            "app/src/main/ic_launcher-web.png",
            "app/src/main/play/listings/en-US/graphics/icon/1.png",
            "store/featureGraphic.png",
        ],
        PHOTO_PNG,
    ),
    **dict.fromkeys(
        ["rock_height.png", "RockRoughness.png", "depth/1.png", "wall-ao.png"], GRAY_PNG
    ),
    **dict.fromkeys(["masks/1.png", "street_labels.png"], FLAT_PNG),
    "sprite.png": insert_chunks(PHOTO_PNG, (b"grAb", bytes(8))),
}
ORDINARY_IMAGES = {
    **dict.fromkeys(
        [
            "button_normal.png",
            "line-height.png",
            "labels.png",
            "docs/reference/a.png",
            "docs/testing/test-results.png",
            "latest/contest.png",
            "solution.png",
            "terrain/grass.png",
            "account_verified.png",
            "google-play-badge.png",
            "docs/metadata/images/a.png",
        ],
        PHOTO_PNG,
    ),
    "portrait.png": GRAY_PNG,
    "icon.png": encode_image(make_icon_with_shadow(), compress_level=0),
    "flag.png": FLAT_PNG,
}


@pytest.mark.parametrize("name", DATA_BY_PIXELS)
def test_data_is_detected_by_pixels(tmp_cwd, name):
    image, expected_message = DATA_BY_PIXELS[name]
    original = write_file("a.png", encode_image(image, compress_level=0)).read_bytes()
    (report,) = kmq.compress_files(".", in_place=True, indexed=True)
    assert report.status == "skipped" and expected_message in report.message
    assert (tmp_cwd / "a.png").read_bytes() == original

    assert kmq.compress_files(".", in_place=True, quality=100)[0].status == "written"
    assert (tmp_cwd / "a.png").read_bytes()[:33] == original[:33]
    assert (np.asarray(Image.open("a.png")) == np.asarray(image)).all()


def test_data_is_detected_by_path_and_ordinary_images_are_not(tmp_cwd):
    for name, data in (DATA_BY_PATH | ORDINARY_IMAGES).items():
        write_file(name, data)
    statuses = {
        os.path.relpath(report.input).replace(os.sep, "/"): report.status
        for report in kmq.compress_files(".", check=True)
    }
    assert statuses == dict.fromkeys(DATA_BY_PATH, "skipped") | dict.fromkeys(
        ORDINARY_IMAGES, "would-change"
    )


def test_path_detection_ignores_directories_above_the_project(tmp_cwd):
    for name in "tests/site/docs/a.png", "tests/site/tests/deep/b.png":
        write_file(name, PHOTO_PNG)
    expected = {"a.png": "would-change", "b.png": "skipped"}
    assert run_for_statuses("compress", ".", "--check", cwd="tests/site", code=1) == expected
    os.mkdir("elsewhere")
    assert (
        run_for_statuses("compress", "../tests/site", "--check", cwd="elsewhere", code=1)
        == expected
    )
    os.mkdir("tests/site/.git")
    assert run_for_statuses("compress", ".", "--check", code=1) == expected
    assert run_for_statuses("compress", "b.png", "--check", cwd="tests/site/tests/deep") == {
        "b.png": "skipped"
    }


def test_content_option_overrides_detection_and_explicit_output_bypasses_it(tmp_cwd):
    write_file("a.png", PHOTO_PNG), write_file("tests/b.png", PHOTO_PNG)
    before = read_snapshot(".")
    assert set(run_for_statuses("compress", ".", "--in-place", "--content", "data").values()) == {
        "skipped"
    }
    assert read_snapshot(".") == before
    assert run_for_reports("compress", "tests/b.png", "-o", "c.png")[0]["colors"] == 16
    assert run_for_statuses("compress", "tests", "--in-place", "--content", "picture") == {
        "b.png": "written"
    }
    with pytest.raises(kmq.OptionError, match="content"):
        kmq.compress_files(".", check=True, content="photo")


def test_strip_keeps_chunks_that_programs_read(tmp_cwd):
    data = DATA_BY_PATH["sprite.png"]
    write_file("a.png", insert_chunks(data, (b"tEXt", b"A\0secret")))
    kmq.compress_files("a.png", in_place=True, strip=True)
    assert (tmp_cwd / "a.png").read_bytes() == data


def test_corpus_images_are_rarely_detected_as_data(corpus, tmp_cwd):
    for directory in "docs", "sprites":
        shutil.copytree(corpus / directory, directory, copy_function=shutil.copyfile)
    reports = kmq.compress_files(".", check=True, colors=1, effort="fast")
    assert len(reports) > 100
    assert sum(report.status == "skipped" for report in reports) <= 0.01 * len(reports)
