"""Selects a remapping kernel by name, and runs it on the strips of an image in parallel."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from kmq.arrays import FloatArray, UInt8Array, UInt32Array
from kmq.color import from_points
from kmq.image import ParseHints
from kmq.parallel import map_threads, split_into_strips
from kmq.remap.params import BASE_WEIGHT, FINE_WEIGHT, SMOOTH_WEIGHT, RemapParams
from kmq.remap.texture import compute_smoothness
from kmq.tuning import TuningParams

_STRIP_PIXELS = 1 << 20  # each strip relearns its costs, and cannot match against the one above
_MIN_SMOOTHNESS = 0.05  # even the strongest texture does not mask all error


class Remapper(Protocol):
    def remap_strip(self, indices: UInt8Array) -> FloatArray:
        """Fill the strip's `indices`. Return (entries, 5): weighted point sum, then weight sum."""

    def get_tokens(self) -> UInt32Array | None:
        """Return the tokens that the search chose, so that the encoder can reuse them."""


class RemapResult(NamedTuple):
    indices: UInt8Array
    parse_hints: ParseHints | None
    means: FloatArray  # the premultiplied mean of each entry's pixels
    weights: FloatArray  # the total weight of each entry's pixels; 0 if it is unused


def _load_remapper(kernel: str | None) -> Callable[[RemapParams, slice], Remapper]:
    """Import only the class for `kernel`, to keep start-up time short."""
    match kernel:
        case "deflate":  # PNG and WebP
            from kmq.remap.deflate import DeflateRemapper

            return DeflateRemapper
        case "context":  # .kmq
            from kmq.remap.context import ContextRemapper

            return ContextRemapper
        case "lzw":  # GIF
            from kmq.remap.lzw import LzwRemapper

            return LzwRemapper
        case "greedy":  # replaces "deflate" and "context" for photos at fast effort
            from kmq.remap.greedy import GreedyRemapper

            return GreedyRemapper
        case "diffusion" | "display":  # a numeric --dither; a fixed palette
            from kmq.remap.dither.diffusion import DiffusionRemapper, DisplayRemapper

            return DisplayRemapper if kernel == "display" else DiffusionRemapper
        case "ordered":  # --dither ordered
            from kmq.remap.dither.ordered import OrderedRemapper

            return OrderedRemapper
        case _:  # the nearest entry, with no rate term
            from kmq.remap.error_model import RowRemapper

            return RowRemapper


def compute_block_weights(pixels: UInt8Array, tuning: TuningParams) -> FloatArray:
    """Return `RemapParams.block_weights`, from the smoothness of each 4×4 block."""
    coarse, fine = compute_smoothness(pixels, tuning.smooth_neighbor_weight)
    weights = np.zeros((*coarse.shape, 4), np.float32)
    weights[..., BASE_WEIGHT] = (coarse + _MIN_SMOOTHNESS) ** tuning.masking
    weights[..., SMOOTH_WEIGHT] = tuning.smooth_weight * coarse
    weights[..., FINE_WEIGHT] = tuning.fine_weight * fine
    return weights


def choose_indices(params: RemapParams, kernel: str | None) -> RemapResult:
    """Remap `params.pixels` with the named `kernel`, or to the nearest entries if it is None."""
    is_greedy = params.effort.greedy and kernel in ("deflate", "context")
    remapper_class = _load_remapper("greedy" if is_greedy else kernel)
    indices = np.empty(params.pixels.shape[:2], np.uint8)

    def remap_rows(rows: slice) -> tuple[slice, FloatArray, UInt32Array | None]:
        remapper = remapper_class(params, rows)
        return rows, remapper.remap_strip(indices), remapper.get_tokens()

    results = map_threads(remap_rows, split_into_strips(indices.shape, _STRIP_PIXELS))
    sums = np.sum([strip_sums for _, strip_sums, _ in results], axis=0)
    strip_tokens = [(rows, tokens) for rows, _, tokens in results if tokens is not None]
    hints = ParseHints(kernel, strip_tokens) if kernel and strip_tokens else None
    means = from_points(sums[:, :4] / np.maximum(sums[:, 4:], 1e-30), params.tuning.axes)
    return RemapResult(indices, hints, means, sums[:, 4])
