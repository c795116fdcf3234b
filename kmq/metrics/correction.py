# cython: infer_types=True
"""Tolerance enforcement: reassigns pixels whose CIELAB error is too large, by exhaustive search."""

from __future__ import annotations

import cython
import numpy as np
from cython.cimports.kmq.metrics.color_space import LabCache, SrgbConverter
from numpy.typing import NDArray

from kmq.arrays import FloatArray, UInt8Array, UInt32Array
from kmq.image import PaletteImage, as_packed_rgba, from_packed_rgba
from kmq.metrics.color_space import ColorSpace
from kmq.metrics.tiles import BACKGROUNDS

UNLIMITED = cython.declare(cython.float, 1 << 20)  # the squared radius that means no limit


def enforce_tolerance(
    image: PaletteImage,
    pixels: UInt8Array,
    space: ColorSpace,
    sensitivity_map: UInt8Array,
    radii: FloatArray,
    mask: NDArray[np.bool] | None,
    block_size: int,
    max_colors: int,
) -> PaletteImage:
    """Reassign, in place, the indices of `image` whose error against `pixels` exceeds `radii`.

    `radii` is (256, 2): the maximum lightness error and total error, in CIELAB units, for each
    value of `sensitivity_map`. `mask` selects blocks of `block_size` pixels a side (a power of
    two); None selects all. If no entry is in range, the pixel's colour is appended to the returned
    image's palette, up to `max_colors`.
    """
    corrector = _Corrector(image.palette, space, radii, max_colors)
    if mask is None:
        mask, block_size = np.ones((1, 1), np.bool), 1 << 30
    shift, selected = block_size.bit_length() - 1, np.ascontiguousarray(mask).view(np.uint8)
    corrector.correct(as_packed_rgba(pixels), sensitivity_map, image.indices, selected, shift)
    return image._replace(palette=corrector.get_palette())


@cython.final
@cython.cclass
class _Corrector:
    color_count: cython.int
    max_colors: cython.int
    packed_rgba = cython.declare("unsigned int[256]")
    labs = cython.declare("float[256][6]")  # over the dark and the light background
    limits = cython.declare("float[256][2]")  # squared radii, by sensitivity flags
    dark_cache: LabCache
    light_cache: LabCache
    converter: SrgbConverter

    def __init__(
        self, palette: UInt8Array, space: ColorSpace, radii: FloatArray, max_colors: int
    ) -> None:
        self.dark_cache, self.light_cache = (LabCache(background) for background in BACKGROUNDS)
        self.limits, self.max_colors = np.minimum(radii**2, UNLIMITED).tolist(), max_colors
        self.converter = SrgbConverter(space)
        for rgba in as_packed_rgba(palette).tolist():
            self._add_entry(rgba)

    def get_palette(self) -> UInt8Array:
        return from_packed_rgba(np.array(self.packed_rgba, np.uint32)[: self.color_count])

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _add_entry(self, rgba: cython.uint) -> cython.void:
        self.packed_rgba[self.color_count] = rgba
        self._look_up_labs(rgba, self.labs[self.color_count])
        self.color_count += 1

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _look_up_labs(self, rgba: cython.uint, labs: cython.p_float) -> cython.void:
        srgb: cython.uint = self.converter.convert(rgba)
        lab: cython.p_float = self.dark_cache.convert(srgb)
        for c in range(3):
            labs[c] = lab[c]
        if srgb >> 24 != 255:
            lab = self.light_cache.convert(srgb)
        for c in range(3):
            labs[3 + c] = lab[c]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def _compute_errors(
        self, labs: cython.p_float, entry: cython.int, errors: cython.p_float
    ) -> cython.void:
        """Write the squared lightness and total error (chroma halved), on the worse background."""
        quarter: cython.float = 0.25
        errors[0] = errors[1] = 0
        for offset in range(0, 6, 3):
            d0: cython.float = labs[offset] - self.labs[entry][offset]
            d1: cython.float = labs[offset + 1] - self.labs[entry][offset + 1]
            d2: cython.float = labs[offset + 2] - self.labs[entry][offset + 2]
            errors[0] = max(errors[0], d0 * d0)
            errors[1] = max(errors[1], d0 * d0 + quarter * (d1 * d1 + d2 * d2))

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _choose_entry(
        self, rgba: cython.uint, flags: cython.int, current: cython.int
    ) -> cython.int:
        """Return `current` if within tolerance, else the best valid entry or a new one, if any."""
        labs = cython.declare("float[6]")
        errors = cython.declare("float[2]")
        limits: cython.p_float = self.limits[flags]
        self._look_up_labs(rgba, labs)
        self._compute_errors(labs, current, errors)
        if errors[0] <= limits[0] and errors[1] <= limits[1]:
            return current
        # Do not fix lightness at a large cost in chroma, as when grey text takes a blue entry.
        min_error: cython.float = min(limits[1], errors[1] + 4 * limits[0])
        best: cython.int = -1
        for k in range(self.color_count):
            self._compute_errors(labs, k, errors)
            is_allowed: cython.bint = self.packed_rgba[k] >> 24 == 255 or rgba >> 24 != 255
            if is_allowed and errors[0] <= limits[0] and errors[1] <= min_error:
                best, min_error = k, errors[1]
        if best < 0 and self.color_count < self.max_colors:
            self._add_entry(rgba)
            return self.color_count - 1
        return current if best < 0 else best

    @cython.locals(
        packed_rgba="const unsigned int[:, ::1]",
        sensitivity_map="const unsigned char[:, ::1]",
        indices="unsigned char[:, ::1]",
        mask="const unsigned char[:, ::1]",
    )
    def correct(
        self,
        packed_rgba: UInt32Array,
        sensitivity_map: UInt8Array,
        indices: UInt8Array,
        mask: UInt8Array,
        shift: cython.int,
    ) -> None:
        """Correct `indices` where `mask`, in blocks of 2**`shift` pixels a side, is not 0."""
        width: cython.Py_ssize_t = packed_rgba.shape[1]
        with cython.nogil:
            for y in range(packed_rgba.shape[0]):
                row: cython.p_const_uint = cython.address(packed_rgba[y, 0])
                flags: cython.p_const_uchar = cython.address(sensitivity_map[y, 0])
                entries = cython.address(indices[y, 0])
                for column in range(mask.shape[1]):
                    if not mask[y >> shift, column]:
                        continue
                    for x in range(column << shift, min(width, (column + 1) << shift)):
                        is_exact: cython.bint = row[x] == self.packed_rgba[entries[x]]
                        if not is_exact and self.limits[flags[x]][0] < UNLIMITED:
                            entries[x] = self._choose_entry(row[x], flags[x], entries[x])
