"""Eigenfaces: the leading principal components of a set of images, and their reconstructions."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFilter

from kmq import pca

COLUMN_COUNT = 8


def generate_faces(count=400):
    faces = []
    parameters = np.random.default_rng(0).random((count, 7))
    for width, eyes, eye_spacing, mouth, smile, skin, hair in parameters:
        face = Image.new("L", (256, 256), 30)
        draw = ImageDraw.Draw(face)
        draw.ellipse([52 - 24 * width, 16, 204 + 24 * width, 244], int(140 + 90 * skin))
        draw.chord([52 - 24 * width, 16, 204 + 24 * width, 244], 225, 315, int(40 + 120 * hair))
        for x in 98 - 16 * eye_spacing, 158 + 16 * eye_spacing:
            draw.ellipse([x - 14, 90 + 16 * eyes, x + 14, 108 + 16 * eyes], 20)
        draw.line([128, 120, 120, 156, 134, 156], 90, 5)
        draw.arc(
            [100 - 20 * mouth, 176 - 24 * smile, 156 + 20 * mouth, 196 + 12 * smile], 10, 170, 40, 8
        )
        faces.append(face.filter(ImageFilter.GaussianBlur(4)).reduce(4))
    return np.array(faces)


def load_faces(directory):
    suffixes = Image.registered_extensions()
    paths = sorted(path for path in directory.iterdir() if path.suffix.lower() in suffixes)
    faces = [np.asarray(Image.open(path).convert("L")) for path in paths]
    if len(faces) < 2 or len({face.shape for face in faces}) != 1:
        raise SystemExit(f"{directory}: expected two or more images of the same size")
    return np.array(faces)


def draw_row(figure, title, rows, shape, **limits):
    figure.suptitle(title)
    panels = figure.subplots(1, COLUMN_COUNT)
    for axes in panels:
        axes.set_axis_off()
    for axes, row in zip(panels, rows, strict=False):
        axes.imshow(row.reshape(shape), cmap="gray", **limits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "directory", nargs="?", type=Path, help="same-sized images. Default: generated"
    )
    parser.add_argument("--components", type=int, default=36)
    parser.add_argument("-o", "--output", type=Path, default=Path("eigenfaces.png"))
    arguments = parser.parse_args()
    faces = load_faces(arguments.directory) if arguments.directory else generate_faces()
    samples, shape = faces.reshape(len(faces), -1), faces.shape[1:]

    count = min(arguments.components, *samples.shape)
    model = pca.fit(samples, count)
    projected = model.project(samples)
    stored_count = projected.size + model.components.size + model.mean.size
    summary = (
        f"{count} components keep {model.variance_retained:.1%} of the variance, "
        f"in {stored_count:,} numbers instead of {samples.size:,}"
    )

    figure = Figure(figsize=(11, 8), layout="constrained")
    top, middle, lower, bottom = figure.subfigures(4, height_ratios=[1, 1, 1, 1.6])
    selection = slice(None, None, max(1, len(faces) // COLUMN_COUNT))
    draw_row(top, "The leading components", model.components, shape)
    draw_row(middle, "Originals", samples[selection], shape, vmin=0, vmax=255)
    reconstructed = model.recover(projected[selection])
    draw_row(lower, f"Rebuilt from {count} numbers each", reconstructed, shape, vmin=0, vmax=255)
    variances = pca.fit(samples).variances
    axes = bottom.subplots()
    axes.semilogx(np.arange(len(variances)) + 1, variances.cumsum() / variances.sum())
    axes.plot(count, model.variance_retained, "o")
    axes.set(title=summary, xlabel="components", ylabel="variance retained")
    figure.savefig(arguments.output, dpi=80)
    print(f"{summary}; wrote {arguments.output}")


if __name__ == "__main__":
    main()
