"""Remaps scattered blocks of an image again, at a cost that follows their number."""

import numpy as np
from numpy.typing import NDArray

from kmq.arrays import IndexArray, UInt8Array
from kmq.image import as_packed_rgba, from_packed_rgba
from kmq.metrics.tiles import BLOCK_SIZE, dilate_blocks, upscale_blocks
from kmq.remap.dispatch import choose_indices
from kmq.remap.params import RemapParams

_STRIP_BLOCKS = 16  # rows of blocks that share one kernel call


def remap_blocks(
    params: RemapParams, kernel: str | None, indices: UInt8Array, mask: NDArray[np.bool]
) -> None:
    """Choose `indices` again, in place, in the 8×8 blocks of `mask`.

    The kernel gets each strip without its unaffected rows and columns. One ring of blocks around
    the masked ones stays, with fixed indices, so that runs and matches can continue from it.
    """
    for top in range(0, len(mask), _STRIP_BLOCKS):
        if not mask[top : top + _STRIP_BLOCKS].any():
            continue
        strip_mask = np.zeros_like(mask)
        strip_mask[top : top + _STRIP_BLOCKS] = mask[top : top + _STRIP_BLOCKS]
        context = dilate_blocks(strip_mask)
        blocks = np.flatnonzero(context.any(1)), np.flatnonzero(context.any(0))
        rect, tolerance = _index_blocks(blocks, BLOCK_SIZE, indices.shape), params.tolerance
        is_free = upscale_blocks(strip_mask[np.ix_(*blocks)], indices[rect].shape, BLOCK_SIZE)
        if tolerance:
            tolerance = tolerance._replace(sensitivity_map=tolerance.sensitivity_map[rect])
        weights = params.block_weights
        strip_params = params._replace(
            pixels=from_packed_rgba(as_packed_rgba(params.pixels)[rect]),
            block_weights=weights[_index_blocks(blocks, BLOCK_SIZE // 4, weights.shape)],
            tolerance=tolerance,
            fixed_indices=np.where(is_free, np.int16(-1), indices[rect]).copy(),
        )
        indices[rect] = choose_indices(strip_params, kernel).indices


def _index_blocks(
    blocks: tuple[IndexArray, IndexArray], side: int, shape: tuple[int, ...]
) -> tuple[IndexArray, ...]:
    """Return the index of the rows and columns of `blocks` in an array with `side`² per block."""
    rows, columns = ((side * numbers[:, None] + np.arange(side)).ravel() for numbers in blocks)
    return np.ix_(rows[rows < shape[0]], columns[columns < shape[1]])
