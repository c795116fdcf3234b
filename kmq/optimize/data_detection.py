"""Detects images that a program reads as numbers, from the statistics of their pixels.

A false positive only costs bytes, so each test prefers one to a miss. `pixels` and `rows` are
height × width × 4 RGBA arrays; `rows` is a sample of the image's rows.
"""

import math
from collections.abc import Iterator
from itertools import permutations

import numpy as np

from kmq.arrays import UInt8Array, UInt32Array
from kmq.image import PaletteImage, RgbaImage, as_packed_rgba, from_packed_rgba
from kmq.palette.indexing import MAX_DRAWING_COLORS, count_distinct, find_distinct
from kmq.pixel_kernels import count_index_usage

_MIN_SOLID_FRACTION = 0.75  # of the colours; the rest may be slivers and outlines
_MAX_GRADIENT_STEP = 2  # sample values, between the bands of a gradient
_MIN_HARD_EDGE_FRACTION = 0.2  # of the borders; where IDs count along rows, about half are hard


def is_label_map(pixels: UInt8Array) -> bool:
    """Return True for many flat regions with hard edges, in more colours than a drawing has.

    Anti-aliasing and noise produce colours that fill no 3×3 block. The bands of a gradient do
    fill one, but differ from their neighbours by only one or two sample values.
    """
    packed = as_packed_rgba(pixels)
    differs_x, differs_y = packed[:, 1:] != packed[:, :-1], packed[1:] != packed[:-1]
    if 2 * np.count_nonzero(differs_x) > differs_x.size:
        return False
    # Every region has a pixel that differs from the one to its left and the one above.
    corner = np.ones(packed.shape, bool)
    corner[:, 1:] &= differs_x
    corner[1:] &= differs_y
    color_count = count_distinct(packed[corner])
    if color_count <= MAX_DRAWING_COLORS:
        return False

    row = ~(differs_x[:, 1:] | differs_x[:, :-1])
    solid = row[:-2] & row[1:-1] & row[2:] & ~(differs_y[1:, 1:-1] | differs_y[:-1, 1:-1])
    solid[:, 1:] &= ~solid[:, :-1]  # one block of each run is enough
    if count_distinct(packed[1:-1, 1:-1][solid]) < _MIN_SOLID_FRACTION * color_count:
        return False

    changes = np.hstack([_find_changes(packed), _find_changes(packed.T)])
    steps = np.ptp(from_packed_rgba(changes), axis=0).max(1)
    return bool(np.mean(steps > _MAX_GRADIENT_STEP) >= _MIN_HARD_EDGE_FRACTION)


_SAMPLED_PIXELS = 1 << 15
_CARTRIDGE_SHAPE = 205, 160  # PICO-8's
_MIN_FLIPS = 64  # changes between neighbours, to tell a message from chance
_LOW_BITS, _OPAQUE = np.uint32(0x03030303), np.uint32(0xFF000000)


def detect_data_by_pixels(image: RgbaImage) -> str | None:
    pixels = image.pixels
    rows = _sample_rows(pixels)
    if pixels.shape[:2] == _CARTRIDGE_SHAPE:
        return "a game's cartridge"
    if _has_alpha_payload(pixels) or _has_low_bit_payload(pixels):
        return "a message in its low bits"
    if _is_black_mask(pixels) or is_label_map(pixels):
        return "a label map"
    if _has_carries(rows):
        return "numbers spread over several channels"
    if _has_one_varying_channel(rows):
        return "numbers in one channel"
    if _is_normal_map(rows):
        return "a normal map"
    if _is_color_table(pixels):
        return "a colour table"
    return None


def is_nearly_gray(pixels: UInt8Array) -> bool:
    """Return True for grey with at most a faint cast, which other programs may have added."""
    rows = _sample_rows(pixels)
    red, green, blue = (rows[..., channel].astype(np.int16) for channel in range(3))
    is_gray = np.maximum(abs(red - green), abs(blue - green)) <= 8
    return bool(np.count_nonzero(is_gray) > 0.98 * is_gray.size)


def _sample_rows(pixels: UInt8Array) -> UInt8Array:
    """Return evenly spaced rows that hold about `_SAMPLED_PIXELS` pixels."""
    return pixels[:: max(1, pixels.size // (4 * _SAMPLED_PIXELS))]


def is_fixed_palette(image: PaletteImage) -> bool:
    """Return True if unused or duplicate entries suggest that a program depends on the indices.

    Encoders pad a palette with one colour and may add a background, so two unused colours pass.
    """
    packed = as_packed_rgba(image.palette)
    used = count_index_usage(image.indices, image.color_count) > 0
    unused_colors = np.setdiff1d(packed[~used], packed[used])
    return len(unused_colors) > 2 or count_distinct(packed[used]) < len(packed[used])


def _has_alpha_payload(pixels: UInt8Array) -> bool:
    """Return True if alpha is almost opaque but varies often, which is invisible."""
    packed = as_packed_rgba(pixels)
    if not 252 <= packed.min() >> 24 < 255:
        return False
    alpha = pixels[..., 3]
    differs_x, differs_y = alpha[:, 1:] != alpha[:, :-1], alpha[1:] != alpha[:-1]
    return bool(min(np.count_nonzero(differs_x), np.count_nonzero(differs_y)) >= 16)


def _has_low_bit_payload(pixels: UInt8Array) -> bool:
    """Return True for noise confined to the low bits. Real noise carries into the higher bits.

    A payload starts in the first row and may be short, so increasing row counts are tested.
    """
    packed = as_packed_rgba(pixels)
    for row_count in 1, 8, max(8, _SAMPLED_PIXELS // packed.shape[1]):
        left, right = _find_changes(packed[:row_count])
        if len(left) < _MIN_FLIPS:
            continue
        steps = np.abs(from_packed_rgba(left).astype(np.int16) - from_packed_rgba(right))
        flips = (left ^ right)[as_packed_rgba((steps > 3).view(np.uint8)) == 0]
        if len(flips) < _MIN_FLIPS or np.count_nonzero(flips & ~_LOW_BITS) >= 0.02 * len(flips):
            continue
        # The bits of a message flip in every combination of red, green and blue. Dither does not.
        combinations = from_packed_rgba(flips & 0x010101)[:, :3] @ [1, 2, 4]
        if np.bincount(combinations, minlength=8)[1:].min() > 0.04 * len(flips):
            return True
    return False


def _find_changes(packed: UInt32Array) -> tuple[UInt32Array, UInt32Array]:
    """Return the left and the right colours of the horizontal neighbours that differ."""
    left, right = packed[:, :-1], packed[:, 1:]
    differs = left != right
    return left[differs], right[differs]


def _is_normal_map(rows: UInt8Array) -> bool:
    """Return True if the distinct colours are unit vectors; each counts once, whatever its area."""
    packed = as_packed_rgba(rows)
    colors = from_packed_rgba(find_distinct(packed[packed > 0xFFFFFF] | _OPAQUE))
    if len(colors) < 8:
        return False
    vectors = colors.T[:3].astype(float, "C") / 127.5 - 1
    length_errors = np.abs(np.sqrt((vectors * vectors).sum(0)) - 1)
    x, y, z = np.sort(vectors)[:, len(colors) // 2]  # the medians
    is_centered = max(abs(x), abs(y)) < 0.15 and vectors[:2].std(1).min() > 0.005
    if is_centered and abs(z) > 0.99 and np.ptp(colors[:, 2]) == 0:  # the shader computes z
        return True
    # These face the viewer, and editors leave their lengths inexact.
    is_frontal = is_centered and z > 0.4
    is_unit = np.count_nonzero(length_errors < (0.25 if is_frontal else 0.04)) > 0.8 * len(colors)
    return bool(is_unit and (is_frontal or vectors.std(1).max() > 0.1))


def _has_carries(rows: UInt8Array) -> bool:
    """Return True if one channel wraps around where another steps by one, like digits."""
    left, right = map(from_packed_rgba, _find_changes(as_packed_rgba(rows)))
    steps = (right.astype(np.int16) - left).T[:3].copy()  # not alpha: it steps by one at soft edges
    wraps = (steps < -128).astype(np.int16) - (steps > 128)  # the carry that each step implies
    is_wrap = wraps != 0
    for high, low in permutations(range(3), 2):
        carry_count = np.count_nonzero((steps[high] == wraps[low]) & is_wrap[low])
        # The edge between two flat colours could do that once, but always by the same step.
        is_consistent = carry_count >= 16 and 2 * carry_count > np.count_nonzero(is_wrap[low])
        if is_consistent and count_distinct(rows[..., low].astype(np.uint32)) > 32:
            return True
    return False


def _has_one_varying_channel(rows: UInt8Array) -> bool:
    """Detect, for example, an elevation tile too flat to carry into a second channel."""
    packed = as_packed_rgba(rows)
    varying_bits = np.bitwise_or.reduce(packed ^ packed[0, 0], None)
    channels = [channel for channel in range(3) if varying_bits >> 8 * channel & 255]
    return len(channels) == 1 and bool(np.ptp(rows[..., channels[0]]) > 32)


def _is_color_table(pixels: UInt8Array) -> bool:
    """Return True if `pixels` reshape to a 3D LUT that is monotonic along each axis."""

    def is_monotonic(cube: UInt8Array, axis: int) -> bool:
        steps = np.diff(np.moveaxis(cube[..., :3], axis, 0).astype(np.int16), axis=0)
        slice_changes = steps.sum((1, 2))
        net_change = slice_changes.sum(0)
        is_unidirectional = np.abs(net_change) > 0.5 * np.abs(steps).sum((0, 1, 2))
        is_consistent = np.mean(slice_changes * net_change > 0, axis=0) > 0.7
        return bool((is_unidirectional & is_consistent).any())

    return any(
        all(is_monotonic(cube, axis) for axis in range(3)) for cube in _iter_lut_cubes(pixels)
    )


def _iter_lut_cubes(pixels: UInt8Array) -> Iterator[UInt8Array]:
    """Yield a subsampled side³ × 4 cube for each common LUT layout that fits the image's size."""
    height, width, _ = pixels.shape
    side = round(math.cbrt(height * width))
    if side < 8 or side**3 != height * width:
        return
    stride = slice(None, None, max(1, side // 16))
    if height == width:  # row after row, as in a Hald table
        yield pixels.reshape(side, side, side, 4)[stride, stride, stride]
    if height % side == width % side == 0:  # a square for each slice
        squares = pixels.reshape(height // side, side, width // side, side, 4)[:, stride, :, stride]
        yield squares.swapaxes(1, 2).reshape(side, *squares.shape[1::2], 4)[stride]


def _is_black_mask(pixels: UInt8Array) -> bool:
    """Return True for class masks: only dark greys (small IDs) and white ("unknown")."""
    packed = as_packed_rgba(pixels)
    for part in packed[:: 1 + len(packed) // 4], packed:  # most images fail in a few rows
        is_small = part & 0xFFC0C0C0 == 0xFF000000
        if not (is_small & ((part ^ part >> 8) & 0xFFFF == 0) | (part == 0xFFFFFFFF)).all():
            return False
    return bool((packed[is_small] & 63).any())
