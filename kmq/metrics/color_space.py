# cython: infer_types=True
"""Colour conversion by lookup table and matrix: from the source space to sRGB, and on to CIELAB.

Metrics use it to compare images as they are displayed. The local error limits are in CIELAB.
"""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import cython
import numpy as np
from cython.cimports.kmq.metrics.color_space import composite_channel

from kmq.arrays import FloatArray, UInt8Array, UInt32Array
from kmq.color import to_linear
from kmq.image import Metadata
from kmq.srgb import from_linear, get_color_space, is_convertible, to_srgb

TABLE_STEPS = cython.declare(cython.int, 1 << 14)  # linear steps, each under one 8-bit level
_SRGB_CURVE = to_linear(np.arange(257) / 255)
_SRGB_TO_LINEAR = cython.declare("float[257]")
for _index, _value in enumerate(_SRGB_CURVE):
    _SRGB_TO_LINEAR[_index] = _value


def apply_lab_curve(linear: FloatArray) -> FloatArray:
    """Apply CIELAB's transfer function: a cube root, with a linear segment near black."""
    return np.where(linear > 0.008856, np.cbrt(linear), 7.787 * linear + 16.0 / 116)


_LAB_CURVE = cython.declare("float[4100]")
for _index, _value in enumerate(apply_lab_curve(np.arange(4100) / 4096).tolist()):
    _LAB_CURVE[_index] = _value


class ColorSpace(NamedTuple):
    curves: FloatArray  # (3, 257) linear value of each sample; 256 is only for interpolation
    matrix: FloatArray | None  # to linear sRGB, unclipped; None for sRGB itself


SRGB = ColorSpace(np.tile(_SRGB_CURVE, (3, 1)).astype(np.float32), None)


def fit_color_space(metadata: Metadata) -> ColorSpace:
    """Return the colour space of `metadata`. HDR cannot be converted and is treated as sRGB."""
    return _fit_to_metadata(metadata.profile, tuple(metadata.chunks.items()))


@lru_cache(1)  # all frames of an animation share one colour space
def _fit_to_metadata(profile: bytes, chunks: tuple[tuple[bytes, bytes], ...]) -> ColorSpace:
    """Fit curves and a matrix to `to_srgb`, using only in-gamut probes because it clips."""
    metadata = Metadata(profile=profile, chunks=dict(chunks))
    if not (get_color_space(metadata) and is_convertible(metadata)):
        return SRGB

    def to_linear_srgb(rgb: UInt8Array) -> FloatArray:
        rgba = np.column_stack([rgb, np.full(len(rgb), 255)]).astype(np.uint8)
        return to_linear(to_srgb(rgba, metadata)[:, :3] / 255)

    grays = to_linear_srgb(np.arange(256, dtype=np.uint8).repeat(3).reshape(-1, 3))
    # Conversion rounds each sample to 8-bit sRGB; a moving average removes that rounding error.
    encoded = np.pad(from_linear(grays), [(4, 5), (0, 0)], "reflect", reflect_type="odd")
    smoothed = np.mean([encoded[index : index + 257] for index in range(9)], axis=0)
    curves = to_linear(encoded[4:261] + (smoothed - encoded[4:261]).clip(-0.5 / 255, 0.5 / 255)).T
    probes = np.mgrid[:8, :8, :8].reshape(3, -1).T * 28 + 40
    linear_rgb = to_linear_srgb(probes)
    in_gamut = ((linear_rgb > 0) & (linear_rgb < 1)).all(1)
    matrix = np.linalg.lstsq(curves[[0, 1, 2], probes[in_gamut]], linear_rgb[in_gamut])[0].T
    # Round, because the last digits of a least-squares fit differ between machines.
    return ColorSpace(*(np.ascontiguousarray(x.round(6), np.float32) for x in (curves, matrix)))


@lru_cache(1)
def _build_srgb_table() -> UInt8Array:
    """Return the 8-bit sRGB sample for each of `TABLE_STEPS` + 1 linear values."""
    return np.rint(255 * from_linear(np.arange(TABLE_STEPS + 1) / TABLE_STEPS)).astype(np.uint8)


class SrgbConverter:
    """Converts packed RGBA from `space` to sRGB, through a direct-mapped cache."""

    if TYPE_CHECKING:  # C arrays declared in color_space.pxd
        keys: Any
        values: Any

    def __init__(self, space: ColorSpace) -> None:
        self.is_identity = space.matrix is None
        if space.matrix is not None:
            self.curves, self.matrix, self.table = space.curves, space.matrix, _build_srgb_table()

    def convert(self, rgba: cython.uint) -> cython.uint:
        if self.is_identity:
            return rgba
        multiplier: cython.uint = 0x9E3779B1
        slot: cython.int = rgba * multiplier >> 22
        if self.keys[slot] != rgba:
            self.keys[slot], self.values[slot] = rgba, rgba >> 24 << 24
            for c in range(3):
                linear: cython.float = 0
                for k in range(3):
                    linear += self.matrix[c, k] * self.curves[k, rgba >> 8 * k & 255]
                step: cython.int = cython.cast(cython.int, TABLE_STEPS * linear + 0.5)
                self.values[slot] |= self.table[max(0, min(TABLE_STEPS, step))] << 8 * c
        return cython.cast(cython.uint, self.values[slot])

    def convert_row(self, pixels: cython.p_uint, count: cython.Py_ssize_t) -> cython.void:
        """Convert `count` pixels in place, once for each run of one colour."""
        previous: cython.uint = 0
        converted: cython.uint = 0
        for i in range(0 if self.is_identity else count):
            if pixels[i] != previous:
                previous, converted = pixels[i], self.convert(pixels[i])
            pixels[i] = converted


@cython.locals(pixels="unsigned int[::1]", converter=SrgbConverter)
def convert_packed_to_srgb(packed_rgba: UInt32Array, space: ColorSpace) -> UInt32Array:
    """Convert (height, width) packed RGBA from `space` to sRGB. An sRGB input is not copied."""
    if space.matrix is None:
        return packed_rgba
    pixels = result = packed_rgba.flatten()
    converter = SrgbConverter(space)
    with cython.nogil:
        converter.convert_row(cython.address(pixels[0]), pixels.shape[0])
    return result.reshape(packed_rgba.shape)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _interpolate(table: cython.p_float, position: cython.float) -> cython.float:
    index: cython.int = cython.cast(cython.int, position)
    return table[index] + (table[index + 1] - table[index]) * (position - index)


def to_lab(rgb: cython.p_float, lab: cython.p_float) -> cython.void:
    """Convert fractional sRGB samples (0..255) to CIELAB, without the -16 offset of L."""
    r: cython.float = 4096 * _interpolate(_SRGB_TO_LINEAR, rgb[0])
    g: cython.float = 4096 * _interpolate(_SRGB_TO_LINEAR, rgb[1])
    b: cython.float = 4096 * _interpolate(_SRGB_TO_LINEAR, rgb[2])
    x: cython.float = _interpolate(_LAB_CURVE, 0.4339 * r + 0.3762 * g + 0.1899 * b)
    y: cython.float = _interpolate(_LAB_CURVE, 0.2126 * r + 0.7152 * g + 0.0722 * b)
    z: cython.float = _interpolate(_LAB_CURVE, 0.0178 * r + 0.1095 * g + 0.8727 * b)
    lab[0], lab[1], lab[2] = 116 * y, 500 * (x - y), 200 * (y - z)


class LabCache:
    """A direct-mapped cache of CIELAB conversions, since a graphic has few distinct colours."""

    if TYPE_CHECKING:  # C arrays declared in color_space.pxd
        keys: Any
        labs: Any

    def __init__(self, background: float) -> None:
        self.background = background
        self.keys[0] = 1  # marks slot 0 empty; the initial key 0 hashes to no other slot

    def convert(self, rgba: cython.uint) -> cython.p_float:
        """Return the CIELAB of `rgba` over the background. The next call may overwrite it."""
        multiplier: cython.uint = 0x9E3779B1
        slot: cython.int = rgba * multiplier >> 21
        rgb = cython.declare("float[3]")
        if self.keys[slot] != rgba:
            self.keys[slot] = rgba
            for c in range(3):
                rgb[c] = composite_channel(rgba, c, self.background)
            to_lab(rgb, self.labs[slot])
        lab: cython.p_float = self.labs[slot]
        return lab
