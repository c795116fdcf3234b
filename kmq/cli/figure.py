"""Renders the inspection figure: the images, an error map, the palette and a PCA scatter plot."""

import io
import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from kmq import pca
from kmq.arrays import FloatArray, UInt8Array
from kmq.batch.inspection import Inspection
from kmq.color import RGB_AXES, premultiply, to_hex
from kmq.image import PaletteImage
from kmq.parallel import split_into_strips
from kmq.text import escape_unprintable

_MAX_PANEL_PIXELS = 900
_MAX_SCATTER_POINTS = 8000


def render_figure(inspection: Inspection, format: str, creator: str) -> bytes:
    image, original, report = inspection.image, inspection.original, inspection.report
    palette = image.palette if isinstance(image, PaletteImage) else None
    pixels = (image.to_rgba_image() if isinstance(image, PaletteImage) else image).pixels
    top = ["original"] * 2 + ["result"] * 2 + ["error"] * 2 if original else ["result"] * 6
    bottom = ["scatter"] * 6 if palette is None else ["palette"] * 3 + ["scatter"] * 3
    top_height = min(5.0, max(2.0, 4.4 * pixels.shape[0] / pixels.shape[1] + 0.5))
    figure = Figure(figsize=(14, top_height + 5), layout="constrained")
    axes = figure.subplot_mosaic([[*top], [*bottom]], height_ratios=[top_height, 4.6])

    title = f"{escape_unprintable(report.input)[-80:]}: {report.width}×{report.height}"
    if report.psnr is not None:
        title += f", PSNR {report.psnr:.1f} dB"
    if report.quality is not None:
        title += f", quality {report.quality:g}"
    figure.suptitle(title, parse_math=False, usetex=False, fontsize=14)
    result_title = f"{'Result' if original else 'Image'}, {report.colors:,} colours"
    _draw_image(axes["result"], pixels, result_title)
    if original:
        _draw_image(axes["original"], original.pixels, "Original")
        _draw_error_map(figure, axes["error"], original.pixels, pixels)
    if palette is not None:
        _draw_palette(axes["palette"], palette, np.array(inspection.index_fractions))
    _draw_color_scatter(axes["scatter"], original.pixels if original else pixels, palette)

    file = io.BytesIO()
    figure.savefig(file, format=format, dpi=100, metadata={"Creator": creator})
    return file.getvalue()


def _compute_downscale_factor(pixels: UInt8Array) -> int:
    return math.ceil(int(max(pixels.shape[:2])) / _MAX_PANEL_PIXELS)


def _draw_image(axes: Axes, pixels: UInt8Array, title: str) -> None:
    thumbnail = np.asarray(Image.fromarray(pixels).reduce(_compute_downscale_factor(pixels)))
    rows, columns = np.indices(thumbnail.shape[:2]) // max(1, max(thumbnail.shape[:2]) // 32)
    axes.imshow((rows + columns) % 2, cmap="gray", vmin=-6, vmax=1)  # checkerboard
    axes.imshow(thumbnail)
    axes.set(title=title, xticks=[], yticks=[])


def _draw_error_map(figure: Figure, axes: Axes, original: UInt8Array, result: UInt8Array) -> None:
    height, width = original.shape[:2]
    mse = np.empty((height, width), np.float32)
    for rows in split_into_strips(mse.shape):
        expected, actual = (premultiply(rgba[rows].reshape(-1, 4)) for rgba in (original, result))
        mse[rows] = (((expected - actual) @ RGB_AXES) ** 2).sum(1).reshape(-1, width) / 3
    errors = np.sqrt(np.asarray(Image.fromarray(mse).reduce(_compute_downscale_factor(original))))
    max_error = max(1, float(np.percentile(errors, 99.9)))
    heatmap = axes.imshow(errors, cmap="magma", vmin=0, vmax=max_error)
    axes.set(title="Where the error lies", xticks=[], yticks=[])
    colorbar_axes = axes.inset_axes((1.02, 0, 0.035, 1))
    figure.colorbar(heatmap, cax=colorbar_axes, label="RMS error, 8-bit levels")


def _draw_palette(axes: Axes, palette: UInt8Array, fractions: FloatArray) -> None:
    """Draw a bar per palette entry, sorted by the `fractions` of pixels that use each."""
    order = np.argsort(-fractions, kind="stable")
    is_small = len(palette) <= 32
    positions = np.arange(len(palette))
    bar_width, colors = 0.85 if is_small else 1, palette[order]
    axes.bar(
        positions, fractions[order], bar_width, color=colors / 255, ec="0.3", lw=0.5 * is_small
    )
    if fractions.max() > 30 * np.median(fractions):
        axes.set_yscale("log")
    axes.yaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")
    axes.set_xticks(positions if is_small else positions[:0])
    labels = [to_hex(color) for color in colors if is_small]
    axes.set_xticklabels(labels, rotation=90, family="monospace")
    axes.set(title="The palette", ylabel="share of pixels")


def _draw_color_scatter(axes: Axes, pixels: UInt8Array, palette: UInt8Array | None) -> None:
    """Plot sampled RGBA `pixels` and the `palette` on their first two principal components."""
    flat = pixels.reshape(-1, 4)
    samples = flat[np.random.default_rng(0).integers(len(flat), size=40 * _MAX_SCATTER_POINTS)]
    # Deduplicate the colours, so that a background does not dominate the sample.
    first_indices = np.unique(samples.view(np.uint32), return_index=True)[1]
    samples = samples[np.sort(first_indices)[:_MAX_SCATTER_POINTS]]
    model = pca.fit(premultiply(samples) @ RGB_AXES, min(2, len(samples)))

    def project_colors(colors: UInt8Array) -> FloatArray:
        coordinates = model.project(premultiply(colors) @ RGB_AXES).T
        return np.vstack([coordinates, np.zeros(len(colors))])[:2]

    x, y = project_colors(samples)
    axes.scatter(x, y, s=7, c=samples[:, :3] / 255, linewidths=0, rasterized=True)
    if palette is not None:
        x, y = project_colors(palette)
        size = 130 if len(palette) <= 32 else 28
        axes.scatter(x, y, s=size, c=palette[:, :3] / 255, edgecolors="black", label="centroids")
        axes.legend(loc="best")
    title = f"Colours on two principal components, {model.variance_retained:.0%} of the variance"
    axes.set(title=title, xlabel="first component", ylabel="second component", facecolor="0.9")
