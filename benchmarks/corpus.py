"""The benchmark image sets, each divided into a tuning split and a held-out split."""

import os
from pathlib import Path

from common import IMAGE_SUFFIXES, convert_to_png, get_cache_path, list_images
from PIL import Image

from kmq.formats.reader import read_still
from kmq.palette.pixel_statistics import ImageStats

ICON_DIRECTORY = Path("/usr/share/icons/Adwaita")  # Debian's adwaita-icon-theme
MAX_SCREEN_SIZE = 1280, 800
QUALITIES = {"photos": (50, 60, 70), "screens": (70, 80, 88)}


def get_corpus_directory():
    if not os.environ.get("KMQ_CORPUS"):
        raise SystemExit("set KMQ_CORPUS to the directory of public test images")
    return Path(os.environ["KMQ_CORPUS"])


def select_split(directory, held_out, suffixes=IMAGE_SUFFIXES):
    """Return the held-out split of `directory` (every third file by name), or the tuning split."""
    return [
        path
        for index, path in enumerate(list_images(directory, suffixes))
        if (index % 3 == 2) == held_out
    ]


def make_normalized_copy(path, is_screen=False):
    """Return a cached PNG copy without colour metadata, which pngquant would convert.

    With `is_screen`, composite it on white and centre-crop it to `MAX_SCREEN_SIZE`.
    """
    copy_path = get_cache_path(path.read_bytes(), bytes(is_screen)) / f"{path.stem}.png"
    if not copy_path.exists():
        image = Image.open(path).convert("RGBA")
        if is_screen:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
            width, height = map(min, image.size, MAX_SCREEN_SIZE)
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
        image.info.clear()
        copy_path.parent.mkdir(exist_ok=True)
        (image.convert("RGB") if image.getextrema()[3][0] == 255 else image).save(copy_path)
    return copy_path


def list_photos(held_out):
    directories = get_corpus_directory() / "cid22", get_corpus_directory() / "photos"
    return [
        make_normalized_copy(path)
        for directory in directories
        for path in select_split(directory, held_out)
    ]


def list_screens(held_out):
    """Return the screenshots, plus those of the 20 largest documentation images in the split."""
    largest = sorted(
        list_images(get_corpus_directory() / "docs"), key=lambda path: -path.stat().st_size
    )[:20]
    documents = [
        path for path in select_split(get_corpus_directory() / "docs", held_out) if path in largest
    ]
    paths = select_split(get_corpus_directory() / "screens", held_out) + documents
    return [make_normalized_copy(path, is_screen=True) for path in paths]


def list_repository_images(held_out):
    return select_split(get_corpus_directory() / "docs", held_out)


def list_color_icons():
    """Return Adwaita's 48×48 icons, except the monochrome ones and the symlinks."""
    paths = sorted((ICON_DIRECTORY / "48x48").rglob("*.png"))
    return [path for path in paths if "symbolic" not in path.name and not path.is_symlink()]


def get_held_out_sets():
    """Return a map from set name to the held-out paths of the corpus."""
    large = [
        convert_to_png(path) for path in list_images(get_corpus_directory() / "large")
    ]  # used only for timing
    return {
        "photos": list_photos(True),
        "screens": list_screens(True),
        "websites": select_split(get_corpus_directory() / "websites", True),
        "all websites": list_images(get_corpus_directory() / "websites"),
        "repository": list_repository_images(True),
        "icons": list_color_icons(),
        "sprites": select_split(get_corpus_directory() / "sprites", True),
        "large": large,
    }


def classify_images(directories):
    """Return a map from set name to paths for all images in the user's `directories`."""
    paths = [path for directory in directories for path in list_images(directory)]
    stats = {path: ImageStats.from_pixels(read_still(path).pixels) for path in paths}
    return {
        "photos": [make_normalized_copy(path) for path in paths if stats[path].is_photo],
        "screens": [
            make_normalized_copy(path, is_screen=True) for path in paths if not stats[path].is_photo
        ],
        "repository": [path for path in paths if path.suffix.lower() == ".png"],
        "sprites": [
            path for path in paths if stats[path].transparent_count and path.suffix == ".png"
        ],
        "large": [convert_to_png(max(paths, key=lambda path: stats[path].pixel_count))],
    }
