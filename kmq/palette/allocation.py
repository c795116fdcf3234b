"""Allocates palette entries for the colours that a repair needs, in stills and in frames."""

import numpy as np
from numpy.typing import NDArray

from kmq import kmeans
from kmq.arrays import FloatArray, UInt8Array
from kmq.color import PERCEPTUAL_AXES, compute_squared_distances, premultiply
from kmq.image import PaletteImage
from kmq.parallel import split_into_strips
from kmq.pixel_kernels import count_index_usage

_MAX_EVICTIONS = 4
_SENSITIVE_WEIGHT = 100  # of a pixel that a limit covers: moving it may cause the next violation


def allocate_entries(
    image: PaletteImage,
    colors: UInt8Array,
    max_colors: int,
    is_protected: NDArray[np.bool],
    pixels: UInt8Array,
    sensitivity_map: UInt8Array,
) -> PaletteImage:
    """Return a copy of `image` with as many of the (n, 4) `colors` as fit in `max_colors` entries.

    In a full palette, a colour replaces the entry, outside `is_protected`, whose pixels lose least
    by moving to another one. They take the entry that is nearest to their colour in `pixels`.
    """
    color_count, indices = image.color_count, image.indices.copy()
    free_count = max(0, max_colors - color_count)
    palette = np.vstack([image.palette, colors[:free_count]])
    replacements = colors[free_count:][: min(_MAX_EVICTIONS, np.count_nonzero(~is_protected))]
    if not len(replacements):
        return image._replace(palette=palette, indices=indices)
    usage, strips = count_index_usage(indices, color_count), split_into_strips(indices.shape)
    for rows in strips:
        sensitive_indices = indices[rows][sensitivity_map[rows] > 0][None]
        usage += _SENSITIVE_WEIGHT * count_index_usage(sensitive_indices, color_count)
    points = _to_points(palette)
    costs = np.sqrt(usage)[:, None] * compute_squared_distances(points[:color_count], points)
    np.fill_diagonal(costs, np.inf)
    is_evicted = np.zeros(color_count, bool)
    for color in replacements:
        candidates = np.flatnonzero(~(is_protected | is_evicted))
        evicted = candidates[costs[candidates].min(1).argmin()]
        palette[evicted], is_evicted[evicted], costs[:, evicted] = color, True, np.inf
    for rows in strips:
        if (is_moved := is_evicted[indices[rows]]).any():
            moved_points = _to_points(pixels[rows][is_moved])
            indices[rows][is_moved] = kmeans.assign(moved_points, _to_points(palette))
    return image._replace(palette=palette, indices=indices)


def _to_points(colors: UInt8Array) -> FloatArray:
    """Return points on the perceptual axes, plus one that keeps opaque colours far from others."""
    return np.column_stack([premultiply(colors) @ PERCEPTUAL_AXES, 1e3 * (colors[:, 3] == 255)])
