"""Redraws the figures in docs/. Run `make figures`."""

import io
import shutil
import subprocess
import tempfile
from pathlib import Path

import size
from common import ROOT, find_program, run_pngquant
from curves import measure_point
from PIL import Image, ImageDraw, ImageFont
from playwright.sync_api import sync_playwright

import kmq
from kmq.formats.reader import read_still

SAMPLES, FIGURES = ROOT / "sample_images", ROOT / "docs" / "figures"
COLOR_COUNTS = {"cat.png": 128, "screenshot.png": 16}
CROPS = {"cat.png": (110, 50, 400, 230), "screenshot.png": (110, 56, 400, 236)}


def format_caption(label, data, score):
    return f"{label}: {len(data):,} bytes, score {score:.0f}"


def draw_comparison(output):
    """Draw each sample next to pngquant's result and kmq's results at the same score."""
    canvas = Image.new("RGB", (4 * 296, 212 * len(CROPS)), "white")
    for row, (name, crop) in enumerate(CROPS.items()):
        path = SAMPLES / name
        pngquant_data = run_pngquant(path, COLOR_COUNTS[name])
        score = measure_point(read_still(path), pngquant_data).score
        results = [
            kmq.compress(path, quality=(0, score), format=format) for format in ("png", "kmq")
        ]
        panels = {
            f"original: {path.stat().st_size:,} bytes": Image.open(path),
            format_caption("pngquant", pngquant_data, score): Image.open(io.BytesIO(pngquant_data)),
            **{
                format_caption(label, result.to_bytes(), result.quality): result.to_image()
                for label, result in zip(("kmq's PNG", ".kmq"), results, strict=True)
            },
        }
        for column, (label, image) in enumerate(panels.items()):
            canvas.paste(image.convert("RGB").crop(crop), (296 * column + 3, 212 * row + 26))
            label_position = 296 * column + 3, 212 * row + 5
            ImageDraw.Draw(canvas).text(label_position, label, "black", ImageFont.load_default(15))
    canvas.save(output, optimize=True)  # truecolour, since quantizing would alter the comparison


def render_review_page(output):
    """Save a Chromium screenshot of the top of the review page for the sample images."""
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as driver:
        shutil.copytree(SAMPLES, Path(directory, "images"), ignore=shutil.ignore_patterns("cat*"))
        command = [find_program("kmq"), "compress", "images", "--check", "--review", "review.html"]
        subprocess.run(command, cwd=directory, check=False)
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1160, "height": 740})
        page.goto(Path(directory, "review.html").as_uri())
        kmq.compress(page.screenshot(), quality="0-90", format="png").save(output)


def main():
    build_directory = ROOT / "build" / "examples"
    size.plot_size_against_quality(
        [SAMPLES / "screenshot.png", SAMPLES / "cat.png"], build_directory / "size_and_quality.png"
    )
    kmq.compress(SAMPLES / "cat.png").save(build_directory / "cat.kmq")
    inspect_command = [find_program("kmq"), "inspect", "cat.kmq", "--against", SAMPLES / "cat.png"]
    subprocess.run([*inspect_command, "--plot", "inspect.png"], cwd=build_directory, check=True)
    for path in build_directory.glob("*.png"):
        kmq.compress(path, 256, format="png", effort="max").save(FIGURES / path.name)
    draw_comparison(FIGURES / "comparison.png")
    render_review_page(FIGURES / "review.png")


if __name__ == "__main__":
    main()
