"""Chooses filters for PNG samples of any colour type and depth, and compresses the rows."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from deflate import zlib_compress
from numpy.typing import NDArray

from kmq.arrays import UInt8Array
from kmq.formats.bits import pack_rows
from kmq.formats.png.chunks import Chunk, Header
from kmq.formats.png.filters import STRATEGIES, filter_rows
from kmq.parallel import map_threads

_LEVELS = {"fast": 7, "normal": 11, "max": 12}  # libdeflate level by effort
_SMALL_DATA_BYTES = 1 << 20  # indexed or grey data up to this size uses level 12: 2% smaller
_TRIAL_LEVEL = 7
_TRIAL_STRIP_BYTES = 1 << 16
_TRIAL_STRIDE = 4  # a trial on a large image samples one strip in this many
_Compressor = Callable[[UInt8Array, int], bytes]  # the signature of `deflate_rows`


class Raster(NamedTuple):
    samples: NDArray[Any]  # height × width × channels; big-endian at 16 bits
    depth: int
    color_type: int
    palette: tuple[Chunk, ...] = ()  # the PLTE and tRNS chunks, if any

    @property
    def header(self) -> Header:
        height, width, _ = self.samples.shape
        return Header(width, height, self.depth, self.color_type)

    @property
    def palette_bytes(self) -> int:
        return sum(12 + len(body) for _, body in self.palette)


class CompressedRaster(NamedTuple):
    raster: Raster
    data: bytes  # the IDAT chunk body

    @property
    def size(self) -> int:
        return len(self.data) + self.raster.palette_bytes


class RowLayout(NamedTuple):
    """A sample format and a filter strategy for one image."""

    raster: Raster
    strategy: str  # a key of STRATEGIES

    def get_rows(self, selection: NDArray[np.bool] | slice = slice(None)) -> UInt8Array:
        """Return the selected rows, bit-packed and filtered: the input to deflate."""
        raster = self.raster
        samples = np.ascontiguousarray(raster.samples[selection])
        packed = pack_rows(samples.reshape(len(samples), -1).view(np.uint8), min(8, raster.depth))
        return filter_rows(packed, max(1, raster.header.bits_per_pixel // 8), self.strategy)


def deflate_rows(rows: UInt8Array, level: int) -> bytes:
    """Return the zlib stream of the filtered `rows` at libdeflate's `level`."""
    return bytes(zlib_compress(rows.data, level))


def rank_layouts(
    rasters: Sequence[Raster],
    strategies: Collection[str] = STRATEGIES,
    deflate: _Compressor = deflate_rows,
) -> list[RowLayout]:
    """Return each pairing of `rasters` (of one image) and `strategies`, by estimated size.

    High levels are slow, so the estimate compresses a sample of the rows at a low level.
    """
    layouts = [RowLayout(raster, strategy) for raster in rasters for strategy in strategies]
    if len(layouts) == 1:
        return layouts
    row_mask = _select_trial_rows(rasters[0])

    def estimate_size(layout: RowLayout) -> float:
        stream = deflate(layout.get_rows(row_mask), _TRIAL_LEVEL)
        return len(stream) / float(row_mask.mean()) + layout.raster.palette_bytes

    sizes = map_threads(estimate_size, layouts)
    return [layouts[index] for index in np.argsort(sizes, kind="stable")]


def compress_smallest(
    rasters: Sequence[Raster], effort: str, deflate: _Compressor = deflate_rows
) -> CompressedRaster:
    """Compress the best-ranked layouts of `rasters` (of one image), and return the smallest."""

    def compress(layout: RowLayout) -> CompressedRaster:
        rows, level = layout.get_rows(), _LEVELS[effort]
        is_small = rows.size <= _SMALL_DATA_BYTES
        if effort == "normal" and is_small and layout.raster.header.bits_per_pixel <= 8:
            level = _LEVELS["max"]
        return CompressedRaster(layout.raster, deflate(rows, level))

    candidates = rank_layouts(rasters, deflate=deflate)[: 3 if effort == "max" else 1]
    best = candidates[0]
    # The trial level misses long matches, so it underrates unfiltered indices.
    is_listed = any(raster is best.raster and strategy == "none" for raster, strategy in candidates)
    if effort != "fast" and best.raster.header.is_indexed and not is_listed:
        candidates.append(RowLayout(best.raster, "none"))
    return min(map_threads(compress, candidates), key=lambda compressed: compressed.size)


def _select_trial_rows(raster: Raster) -> NDArray[np.bool]:
    """Return a row mask of evenly spaced strips, each tall enough for typical deflate matches."""
    height = len(raster.samples)
    strip_height = max(8, _TRIAL_STRIP_BYTES // raster.samples[0].nbytes)
    stride = min(_TRIAL_STRIDE, max(1, height // (4 * strip_height)))
    row_mask: NDArray[np.bool] = np.arange(height) // strip_height % stride == stride // 2
    return row_mask
