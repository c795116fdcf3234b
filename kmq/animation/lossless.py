"""Lossless encoding of an animation whose frames each fit a palette."""

import numpy as np

from kmq.animation.canvas import OutputCanvas, SubframeLayout
from kmq.animation.pass_result import PassAccumulator, PassResult
from kmq.animation.source import FrameSource
from kmq.arrays import UInt8Array
from kmq.image import Animation, Palette, PaletteImage, RgbaImage, as_packed_rgba, from_packed_rgba
from kmq.limits import MAX_COLORS
from kmq.options import Options
from kmq.palette.fixed import apply_palette_prefix, unpack_palette
from kmq.palette.indexing import MAX_DRAWING_COLORS, index_and_sort, index_losslessly
from kmq.remap.dispatch import choose_indices, compute_block_weights
from kmq.remap.params import RemapParams
from kmq.tuning import choose_params


def find_global_palette(source: FrameSource, max_colors: int) -> UInt8Array | None:
    """Return all frames' colours if they fit one palette and no frame exceeds `max_colors`."""
    colors: set[int] = set()
    for frame in source:
        if not (
            image := index_losslessly(RgbaImage(from_packed_rgba(frame.packed_rgba)), max_colors)
        ):
            return None
        if len(colors := colors | {*as_packed_rgba(image.palette).tolist()}) > MAX_COLORS:
            return None
    image = index_and_sort(RgbaImage(from_packed_rgba(np.array([[*colors]], np.uint32))))
    if image and source.options.palette:
        image = apply_palette_prefix(unpack_palette(source.options.palette), image, max_colors)
    return image and image.palette


def is_drawing(animation: Animation, options: Options) -> bool:
    """Return True if each frame has as few colours as a drawing, and all fit one palette."""
    return find_global_palette(FrameSource(animation, options), MAX_DRAWING_COLORS) is not None


def run_lossless_pass(
    source: FrameSource, max_colors: int, palette: UInt8Array | None, max_size: int | None = None
) -> PassResult | None:
    """Encode with a global `palette`, or one per frame. Return None once a maximum is exceeded."""
    options, accumulator = source.options, PassAccumulator()
    canvas = OutputCanvas(source.animation, options, palette is not None)
    for frame in source:
        if not (
            indexed := index_and_sort(RgbaImage(from_packed_rgba(frame.packed_rgba)), max_colors)
        ):
            return None
        colors = indexed.palette if palette is None else palette
        if canvas.writer.prefers_blending and len(colors) < MAX_COLORS and colors[:, 3].min() > 0:
            colors = np.insert(colors, len(colors) if options.palette else 0, 0, axis=0)
        visible = as_packed_rgba(colors * (colors[:, 3:] > 0))
        index_map = (as_packed_rgba(indexed.palette)[:, None] == visible).argmax(1).astype(np.uint8)
        image = PaletteImage(colors, index_map[indexed.indices])
        layout = canvas.plan_subframe(frame.packed_rgba != canvas.packed_rgba, frame, colors)
        cropped = PaletteImage(colors, layout.extract_indices(image.indices))
        if canvas.format.cost_model == "lzw" and layout.transparent_index is not None:
            cropped = _optimize_for_lzw(cropped, image, layout, options.effort)
        canvas.add_subframe(layout.make_subframe(cropped), image, frame)
        accumulator.add_frame(frame, image, score=None, deficit=0)
        if max_size and canvas.writer.byte_count > max_size:
            return None
    result = accumulator.finish(canvas, source)
    return None if max_size and result.size > max_size else result


def _optimize_for_lzw(
    cropped: PaletteImage, canvas: PaletteImage, layout: SubframeLayout, effort_name: str
) -> PaletteImage:
    """Code each unchanged pixel as transparent or as its colour, whichever LZW matches better."""
    pixels, indices = cropped.to_rgba_image().pixels, cropped.indices.astype(np.int16)
    tuning, effort = choose_params("perceptual", effort_name, False, "lzw")
    palette = Palette(cropped.palette, np.ones(cropped.color_count, bool), 0, 0)
    transparent_index = np.uint8(layout.transparent_index or 0)
    previous = np.where(layout.coded_mask, transparent_index, canvas.indices[layout.rect])
    params = RemapParams(pixels, palette, compute_block_weights(pixels, tuning), 1, tuning, effort)
    remapped = choose_indices(
        params._replace(fixed_indices=indices, previous_indices=previous), "lzw"
    )
    return cropped._replace(indices=remapped.indices, parse_hints=remapped.parse_hints)
