"""Temporal denoising over a look-ahead window, so that a stable pixel is coded only once."""

from collections import deque
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kmq.animation.source import SourceFrame
from kmq.animation.temporal_kernels import denoise_pixels
from kmq.arrays import FloatArray, UInt32Array
from kmq.image import as_packed_rgba
from kmq.metrics.tiles import upscale_blocks

BLOCK_SIDE = 4
_PIXEL_TOLERANCE, _BLOCK_TOLERANCE = 40, 3  # squared differences that are noise, per sqrt(lambda)
_DURATION_POWER = 0.35  # well below 1, since even the shortest frame must reach the target quality
_STATIC_SECONDS = 0.35  # long enough to be read
_WINDOW_FRAMES = 16
_WINDOW_PIXELS = 16_000_000  # over all the frames in the window


class FilteredFrame(NamedTuple):
    source: SourceFrame
    changed: NDArray[np.bool]  # pixels that differ from the previous frame
    static: NDArray[np.bool]  # pixels that stay identical for `_STATIC_SECONDS`
    target_colors: UInt32Array  # each pixel's mean from its last change, while within tolerance
    temporal_weights: FloatArray  # grow with that duration, and are 1 for a median frame's


def filter_frames(
    frames: Iterator[SourceFrame], median_seconds: float, noise_scale: float
) -> Iterator[FilteredFrame]:
    """Yield each of `frames`, denoised. `noise_scale` multiplies the noise tolerances."""
    incoming = ((frame, compute_block_means(frame.packed_rgba)) for frame in frames)
    window = deque(islice(incoming, 1))
    targets = window[0][0].packed_rgba
    length = max(2, min(_WINDOW_FRAMES, _WINDOW_PIXELS // targets.size))
    weights, changed = np.zeros(targets.shape, np.float32), np.ones(targets.shape, bool)
    while True:
        window.extend(islice(incoming, length - len(window)))
        current = window[0][0]
        lookahead, means = zip(*islice(window, length if current.duration else 1), strict=True)
        targets, weights = targets.copy(), weights.copy()  # the previous frame may still be in use
        denoise_pixels(
            [frame.packed_rgba for frame in lookahead],
            means,
            [min(length, float(frame.duration) / median_seconds or 1) for frame in lookahead],
            changed.view(np.uint8),
            noise_scale * _PIXEL_TOLERANCE,
            noise_scale * _BLOCK_TOLERANCE,
            _DURATION_POWER,
            targets,
            weights,
        )
        yield FilteredFrame(current, changed, _find_static_pixels(lookahead), targets, weights)
        window.popleft()
        if not window:
            return
        changed = window[0][0].packed_rgba != current.packed_rgba


def _find_static_pixels(frames: tuple[SourceFrame, ...]) -> NDArray[np.bool]:
    static, seconds = np.ones(frames[0].packed_rgba.shape, bool), 0.0
    for frame, next_frame in pairwise(frames):
        if (seconds := seconds + float(frame.duration)) >= _STATIC_SECONDS:
            break
        static &= frames[0].packed_rgba == next_frame.packed_rgba
    return static


def compute_block_means(packed_rgba: UInt32Array) -> UInt32Array:
    """Return each 4×4 block's mean colour. The mode is CMYK, as Pillow weights RGBA by alpha."""
    image = Image.frombuffer("CMYK", packed_rgba.shape[::-1], packed_rgba, "raw", "CMYK", 0, 1)
    return as_packed_rgba(np.asarray(image.reduce(BLOCK_SIDE)))


def sum_blocks(plane: NDArray[Any]) -> FloatArray:
    """Return the sum of each 4×4 block of the 2-D `plane`, padded with zeros."""
    height, width = plane.shape
    padded = np.zeros((height + -height % BLOCK_SIDE, width + -width % BLOCK_SIDE), np.float32)
    padded[:height, :width] = plane
    rows = padded[::4] + padded[1::4] + padded[2::4] + padded[3::4]
    sums: FloatArray = rows[:, ::4] + rows[:, 1::4] + rows[:, 2::4] + rows[:, 3::4]
    return sums


def sum_neighborhoods(plane: NDArray[Any]) -> FloatArray:
    """Return, for each 4×4 block of `plane`, the sum over it and its eight neighbours."""
    blocks = sum_blocks(plane)
    for _ in range(2):
        sums = blocks.copy()
        sums[1:] += blocks[:-1]
        sums[:-1] += blocks[1:]
        blocks = sums.T
    return blocks


def find_dense_pixels(mask: NDArray[np.bool], fraction: float) -> NDArray[np.bool]:
    """Return the pixels whose 3×3 block neighbourhood has more than `fraction` of `mask` set."""
    is_dense = sum_neighborhoods(mask) > fraction * (3 * BLOCK_SIDE) ** 2
    return upscale_blocks(is_dense, mask.shape, BLOCK_SIDE)
