"""The block grid of local error maps, and the backgrounds on which alpha is measured."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BLOCK_SIZE = 8  # pixels per side of a block in a local error map
# Images with alpha are measured over a dark and a light grey, and the worse result counts.
BACKGROUNDS = (0.1 * 255, 0.9 * 255)


def dilate_blocks(blocks: NDArray[Any]) -> NDArray[Any]:
    """Return the maximum of each block's 3×3 neighbourhood."""
    for _ in range(2):
        dilated = blocks.copy()
        np.maximum(dilated[1:], blocks[:-1], out=dilated[1:])
        np.maximum(dilated[:-1], blocks[1:], out=dilated[:-1])
        blocks = dilated.T
    return blocks


def upscale_blocks(blocks: NDArray[Any], shape: tuple[int, ...], block_size: int) -> NDArray[Any]:
    """Upscale per-block values to per-pixel values for an image of `shape`."""
    return blocks.repeat(block_size, 1)[:, : shape[1]].repeat(block_size, 0)[: shape[0]]
