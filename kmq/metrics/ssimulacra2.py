"""SSIMULACRA2, the perceptual similarity metric by Jon Sneyers of Cloudinary.

It compares two images at up to six scales in the XYB colour space, in two passes of three scales.
"""

from functools import partial

import numpy as np

from kmq.metrics.blocks import BlockMap, ImagePair
from kmq.metrics.color_space import ColorSpace
from kmq.metrics.ssimulacra2_kernels import CELL_HEIGHT, CELL_WIDTH, ScaleComparer

_MIN_SIDE = 8  # a smaller image has its edges repeated
_RGB_TO_LMS = np.array(
    [[0.3, 0.622, 0.078], [0.23, 0.692, 0.078], [0.24342269, 0.20476744, 0.55180987], [0, 0, 0]]
)

# The published weights, for X, Y and B in turn. A row has the six errors of one scale.
# Weights under 0.003 are omitted: together they change a score by less than 0.05.
WEIGHTS = np.array(
    [
        [0, 0, 0, 0, 0, 0],
        [0, 0, 0, 1.104173, 0, 0],
        [0, 0, 0, 1.842246, 11.441173, 0],
        [0, 0, 0, 1.878759, 10.949070, 0],
        [0, 0.967794, 0, 0, 0.998177, 0],
        [0, 0, 0, 0, 0, 0],
        [0, 0, 0, 7.466890, 0, 17.445834],
        [0, 0, 0, 6.683678, 0, 1.027890],
        [225.205153, 0, 0, 19.213238, 0, 0],
        [176.393176, 0, 0, 24.433010, 0.285208, 0],
        [0, 0, 0, 34.779063, 44.835625, 0],
        [0, 0, 0, 0, 0, 0],
        [0, 0, 0, 0, 0, 0],
        [0, 0, 0, 0, 0, 0],
        [0, 0, 0, 0, 0, 0],
        [0, 0, 0, 8.826983, 23.192433, 0],
        [95.108050, 0.986398, 0.983438, 0, 171.266726, 0.980786],
        [0, 0, 0, 0, 0, 0],
    ]
)


class Ssimulacra2:
    """Scores pairs of `height`×`width` images, recomputing only what changed since the last."""

    def __init__(self, height: int, width: int, space: ColorSpace, background_count: int) -> None:
        self.background_count = background_count
        self.blocks: BlockMap | None = None  # of the pair that `sums` and `coarse` describe
        matrix = (
            _RGB_TO_LMS[..., None] * (np.eye(3) if space.matrix is None else space.matrix)
        ).sum(1)
        # (3, 257, 4): the LMS that each value of a red, green or blue sample contributes.
        self.curves = (space.curves[..., None] * matrix.T[:, None]).astype(np.float32, "C")
        # The mean LMS of each 8×8 block of the source, then of the result.
        self.coarse = np.empty((background_count, -(-height // 8), -(-width // 8), 6), np.float32)
        self.sizes = [(max(height, _MIN_SIDE), max(width, _MIN_SIDE))]
        while len(self.sizes) < 6 and min(size := self.sizes[-1]) >= _MIN_SIDE:
            self.sizes.append((-(-size[0] // 2), -(-size[1] // 2)))
        # With fewer scales, the reference implementation still consumes the weights sequentially.
        self.weights = WEIGHTS[: 3 * len(self.sizes)].reshape(3, -1, 6)[[1, 0, 2]].swapaxes(0, 1)
        channel_counts = np.where(self.weights.any(2), [1, 2, 3], 0).max(1).tolist()
        self.sums = [  # by scale: (cell rows, cell columns, backgrounds, channels Y X B, 6)
            np.empty((-(-h // CELL_HEIGHT), -(-w // CELL_WIDTH), background_count, count, 6), "f")
            for (h, w), count in zip(self.sizes, channel_counts, strict=True)
        ]

    def score(self, pair: ImagePair, blocks: BlockMap) -> float:
        """Return the score: about 100 for identical images, with no lower bound."""

        def compare_rows(scale: int, top: int, bottom: int) -> None:
            ScaleComparer(self, pair, blocks, scale).compare_rows(top, bottom)

        blocks.mark_stale(self.blocks)
        self.blocks = None  # an interrupted update leaves nothing valid
        for scale in range(0, len(self.sizes), 3):
            blocks.map_strips(partial(compare_rows, scale), self.sizes[scale][0])
        self.blocks = blocks
        means = np.zeros((self.background_count, *self.weights.shape))
        for scale, (height, width) in enumerate(self.sizes):
            totals = self.sums[scale].sum(0, np.float64).sum(0)
            means[:, scale, : totals.shape[1]] = totals / (height * width)
        means[..., 3:] **= 0.25
        error = 0.9562382617 * float((means * self.weights).sum((1, 2, 3)).max())
        curved = 2.3267656429 * error - 0.0208845212 * error**2 + 6.2484966e-5 * error**3
        return float(100 - 10 * curved**0.6276336468)
