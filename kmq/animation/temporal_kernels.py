# ruff: noqa: C901
"""Temporal kernels: running-mean denoising, skip distortion, and static flat-area detection."""

from __future__ import annotations

from collections.abc import Sequence

import cython
import numpy as np
from cython.cimports.kmq.remap.error_model import RowRemapper
from cython.cimports.libc.math import powf
from numpy.typing import NDArray

from kmq.arrays import FloatArray, UInt8Array, UInt32Array
from kmq.image import as_packed_rgba
from kmq.remap.params import RemapParams

INFINITE_COST = cython.declare(cython.float, 1e9)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _get_sample(color: cython.uint, channel: cython.int) -> cython.int:
    return color >> 8 * channel & 255


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _classify_alpha(color: cython.uint) -> cython.int:
    """Return 0 if transparent, 1 if partial, 2 if opaque. A change of class is never skipped."""
    return (color >> 24 != 0) + (color >> 24 == 255)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _compute_norm(delta: cython.p_float) -> cython.float:
    """Return the squared norm of an RGBA difference, with luma and alpha weighted highest."""
    luma: cython.float = 0.28 * delta[0] + 0.62 * delta[1] + 0.1 * delta[2]
    return 4 * (luma * luma + delta[3] * delta[3]) + 0.5 * (
        delta[0] * delta[0] + delta[1] * delta[1] + delta[2] * delta[2]
    )


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _compute_distance(color: cython.uint, reference: cython.uint) -> cython.float:
    delta = cython.declare("float[4]")
    c: cython.int
    for c in range(4):
        delta[c] = _get_sample(color, c) - _get_sample(reference, c)
    return _compute_norm(delta)


@cython.locals(
    plane="const unsigned int[:, ::1]",
    changed="const unsigned char[:, ::1]",
    targets="unsigned int[:, ::1]",
    temporal_weights="float[:, ::1]",
)
def denoise_pixels(
    frames: Sequence[UInt32Array],
    block_means: Sequence[UInt32Array],
    frame_durations: Sequence[float],
    changed: NDArray[np.uint8],
    tolerance: cython.float,
    block_tolerance: cython.float,
    power: cython.float,
    targets: UInt32Array,
    temporal_weights: FloatArray,
) -> None:
    """Set `targets` of each `changed` pixel to its mean over `frames`, while within `tolerance`.

    `temporal_weights` receives that duration raised to `power`. `block_means` are the frames' 4×4
    means, which noise leaves within `block_tolerance` and a faint real change does not.
    """
    pixels = cython.declare("const unsigned int *[16]")
    blocks = cython.declare("const unsigned int *[16]")
    durations = cython.declare("float[16]")
    mean = cython.declare("float[4]")
    delta = cython.declare("float[4]")
    frame_count: cython.int = min(16, len(frames))
    k: cython.int
    for k in range(frame_count):
        plane = frames[k]
        pixels[k] = cython.address(plane[0, 0])
        plane = block_means[k]
        blocks[k], durations[k] = cython.address(plane[0, 0]), frame_durations[k]
    width: cython.Py_ssize_t = changed.shape[1]
    x: cython.Py_ssize_t
    y: cython.Py_ssize_t
    c: cython.int
    with cython.nogil:
        for y in range(changed.shape[0]):
            for x in range(width):
                if not changed[y, x]:
                    continue
                offset: cython.Py_ssize_t = y * width + x
                block: cython.Py_ssize_t = (y >> 2) * ((width + 3) >> 2) + (x >> 2)
                color: cython.uint = pixels[0][offset]
                duration: cython.float = durations[0]
                k = 1
                while k < frame_count and pixels[k][offset] == color:
                    duration += durations[k]
                    k += 1
                for c in range(4):
                    mean[c] = _get_sample(color, c)
                while k < frame_count:
                    for c in range(4):
                        delta[c] = _get_sample(pixels[k][offset], c) - mean[c]
                    if pixels[k][offset] != pixels[k - 1][offset] and (
                        _compute_norm(delta) > tolerance
                        or _classify_alpha(pixels[k][offset]) != _classify_alpha(color)
                        or _compute_distance(blocks[k][block], blocks[0][block]) > block_tolerance
                    ):
                        break
                    duration += durations[k]
                    for c in range(4):
                        mean[c] += delta[c] * (durations[k] / duration)
                    k += 1
                color = 0
                for c in range(4):
                    color |= cython.cast(cython.uint, mean[c] + 0.5) << 8 * c
                targets[y, x], temporal_weights[y, x] = color, powf(duration, power)


@cython.locals(
    targets="const unsigned int[:, ::1]",
    last_targets="const unsigned int[:, ::1]",
    canvas="const unsigned int[:, ::1]",
    changed="const unsigned char[:, ::1]",
    block_weights="const float[:, :, ::1]",
    temporal_weights="const float[:, ::1]",
    output="float[:, ::1]",
)
def compute_skip_distortion(
    targets: UInt32Array,
    last_targets: UInt32Array,
    canvas: UInt32Array,
    changed: NDArray[np.uint8],
    temporal_weights: FloatArray,
    block_weights: FloatArray,
    ghost_weight: cython.float,
) -> FloatArray:
    """Return the (height, width) cost of leaving each `changed` pixel as it is on `canvas`.

    The mean error of its 3×3 window is a ghost, not noise, and is added times `ghost_weight`.
    """
    height: cython.Py_ssize_t = targets.shape[0]
    width: cython.Py_ssize_t = targets.shape[1]
    result = np.zeros((height, width), np.float32)
    output = result
    sums = cython.declare("int[4]")
    delta = cython.declare("float[4]")
    x: cython.Py_ssize_t
    y: cython.Py_ssize_t
    i: cython.Py_ssize_t
    j: cython.Py_ssize_t
    c: cython.int
    with cython.nogil:
        for y in range(height):
            for x in range(width):
                color: cython.uint = targets[y, x]
                if not changed[y, x] or color == last_targets[y, x] or color == canvas[y, x]:
                    continue
                if _classify_alpha(color) != _classify_alpha(last_targets[y, x]):
                    output[y, x] = INFINITE_COST
                    continue
                for c in range(4):
                    sums[c] = 0
                for j in range(max(0, y - 1), min(height, y + 2)):
                    for i in range(max(0, x - 1), min(width, x + 2)):
                        for c in range(4):
                            sums[c] += _get_sample(targets[j, i], c)
                            sums[c] -= _get_sample(last_targets[j, i], c)
                for c in range(4):
                    delta[c] = sums[c] / 9.0
                base: cython.float = block_weights[y >> 2, x >> 2, 0]
                smooth: cython.float = block_weights[y >> 2, x >> 2, 1]
                error: cython.float = _compute_distance(color, last_targets[y, x])
                error = min(error, _compute_distance(color, canvas[y, x]))
                ghost: cython.float = min(_compute_norm(delta), 4 * error)
                weight: cython.float = temporal_weights[y, x] * (base + smooth)
                output[y, x] = weight * (error + ghost_weight * ghost)
    return result


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _is_linear(pixel: cython.p_const_uint, stride: cython.Py_ssize_t) -> cython.bint:
    """Return True if `pixel` is the midpoint of those at ±`stride`: a flat area or a gradient."""
    c: cython.int
    for c in range(4 * (pixel[0] != pixel[stride] or pixel[0] != pixel[-stride])):
        ends: cython.int = _get_sample(pixel[stride], c) + _get_sample(pixel[-stride], c)
        if abs(2 * _get_sample(pixel[0], c) - ends) > 1:
            return False
    return True


@cython.locals(
    packed_rgba="const unsigned int[:, ::1]",
    is_static="const unsigned char[:, ::1]",
    changed="const unsigned char[:, ::1]",
    block_mask="const unsigned char[:, ::1]",
    output="short[:, ::1]",
    remapper=RowRemapper,
)
def find_static_indices(
    params: RemapParams, is_static: UInt8Array, changed: UInt8Array, block_mask: UInt8Array
) -> NDArray[np.int16]:
    """Return the index of each static, locally linear pixel in the 4×4 `block_mask`, else -1.

    It is the index that a flat area of that colour has in any frame. An unchanged pixel must be
    linear over a radius of 2, since the gaps in text would cost many bits and hide no ghost.
    """
    packed_rgba, remapper = as_packed_rgba(params.pixels), RowRemapper(params, slice(0, 0))
    height: cython.Py_ssize_t = packed_rgba.shape[0]
    width: cython.Py_ssize_t = packed_rgba.shape[1]
    result = np.full((height, width), -1, np.int16)
    output = result
    last_color: cython.uint = 0
    index: cython.int = -1
    x: cython.Py_ssize_t
    y: cython.Py_ssize_t
    radius: cython.Py_ssize_t
    with cython.nogil:
        for y in range(height):
            for x in range(width):
                if not block_mask[y >> 2, x >> 2] or not is_static[y, x]:
                    continue
                pixel: cython.p_const_uint = cython.address(packed_rgba[y, x])
                for radius in range(1, 2 if changed[y, x] else 3):
                    dx: cython.Py_ssize_t = min(radius, x, width - 1 - x)
                    dy: cython.Py_ssize_t = min(radius, y, height - 1 - y)
                    stride: cython.Py_ssize_t = dy * width
                    if not (
                        is_static[y, x - dx] & is_static[y, x + dx]  # one may be coincidence
                        and is_static[y - dy, x] & is_static[y + dy, x]
                        and _is_linear(pixel, dx)
                        and _is_linear(pixel, stride)
                        and _is_linear(pixel, stride + dx)
                        and _is_linear(pixel, stride - dx)
                    ):
                        break
                else:
                    if index < 0 or pixel[0] != last_color:
                        last_color, index = pixel[0], remapper.find_flat_entry(pixel[0])
                    output[y, x] = index
    return result
