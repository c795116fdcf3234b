"""The base class of the dithering kernels, which have no rate term."""

import numpy as np

from kmq.arrays import FloatArray, UInt8Array
from kmq.remap.params import RemapParams


class DitherRemapper:
    """Returns no point sums for a palette refit, since dithering needs the extreme entries."""

    def __init__(self, params: RemapParams, rows: slice) -> None:
        self.params, self.rows = params, rows

    def fill_indices(self, indices: UInt8Array) -> None:
        raise NotImplementedError

    def remap_strip(self, indices: UInt8Array) -> FloatArray:
        """Fill the strip's `indices`. Return (entries, 5): four zeros, then the pixel count."""
        self.fill_indices(indices)
        strip = indices[self.rows]
        if self.params.fixed_indices is not None:
            fixed_indices = self.params.fixed_indices[self.rows]
            np.copyto(strip, fixed_indices, "unsafe", fixed_indices >= 0)
        sums = np.zeros((len(self.params.palette.colors), 5))
        sums[:, 4] = np.bincount(strip.ravel(), minlength=len(sums))
        return sums

    def get_tokens(self) -> None:
        return None
