"""The inputs of a remapping kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kmq.arrays import FloatArray, UInt8Array
from kmq.color import premultiply, to_points
from kmq.image import Palette, as_packed_rgba
from kmq.remap.texture import count_repeats
from kmq.tuning import EffortParams, TuningParams

if TYPE_CHECKING:
    from kmq.metrics.tolerance import Tolerance

# The channels of `RemapParams.block_weights`
BASE_WEIGHT = 0  # of any error
SMOOTH_WEIGHT = 1  # added for error in the local mean of luma
FINE_WEIGHT = 2  # added for per-pixel luma error
ALLOW_DITHER = 3  # above 0 where even a flat region may be dithered


class RemapParams(NamedTuple):
    pixels: UInt8Array  # (height, width, 4) RGBA
    palette: Palette
    block_weights: FloatArray  # (block rows, block columns, 4), for 4×4 blocks
    rd_lambda: float  # the weighted squared error that one bit is worth
    tuning: TuningParams
    effort: EffortParams
    dither: float = 0.0
    tolerance: Tolerance | None = None  # per pixel; exceeded only if no entry satisfies it
    fixed_indices: NDArray[np.int16] | None = None  # animation: each pixel's required index, or -1
    previous_indices: UInt8Array | None = None  # animation: what a transparent pixel shows

    @property
    def has_alpha(self) -> bool:
        return bool(self.palette.colors[:, 3].min() < 255)

    def compute_repeat_counts(self, rows: slice, max_distance: int) -> UInt8Array:
        """Return `count_repeats` of `rows`, or one row of zeros if repeats are not weighted."""
        if self.tuning.repeat_power and max_distance:
            return count_repeats(as_packed_rgba(self.pixels)[rows], max_distance)
        return np.zeros((1, self.pixels.shape[1]), np.uint8)

    def compute_entry_classes(self) -> UInt8Array:
        """Return each entry's cell on a coarse grid, which most interchangeable entries share."""
        step = self.tuning.hash_step * (self.rd_lambda + self.palette.typical_error) ** 0.5 + 1
        points = to_points(premultiply(self.palette.colors), self.tuning.axes)
        cells = np.rint(points / step / [1, 2, 2, 1]) @ [1, 1 << 10, 1 << 20, 1 << 30]
        return np.unique(cells, return_inverse=True)[1].astype(np.uint8)
