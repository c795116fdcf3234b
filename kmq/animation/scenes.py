"""The analysis pass: detects scene cuts, and plans a palette per scene and an initial lambda."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kmq.animation.source import FrameSource, SourceFrame
from kmq.animation.temporal_filter import BLOCK_SIDE, compute_block_means
from kmq.arrays import FloatArray, UInt32Array
from kmq.color import threshold_alpha
from kmq.encode.quantizer import PaletteCache, QuantizerConfig, make_quantizer_config
from kmq.encode.targets import get_max_colors
from kmq.formats import get_format
from kmq.image import Animation, Palette, RgbaImage, as_packed_rgba, from_packed_rgba
from kmq.limits import MAX_COLORS
from kmq.options import Options
from kmq.palette.indexing import order_by_alpha_and_luma
from kmq.palette.pixel_statistics import ImageStats
from kmq.tuning import MIN_LAMBDA

LOSS_POWER = 1 / 3  # the loss, 100 − score, grows as about this power of lambda
RESERVED_FRACTION = 1 / 8  # of the palette, for colours that repairs add
_TILE_SIDE = 16
_MAX_TILES = 4096
_ATLAS_COLUMNS = 32  # tiles
_NOISE_THRESHOLD = 6  # the largest change in a block's mean sample value that counts as noise
_CUT_FRACTION = 0.9  # of the blocks must change; a new palette would make static ones flicker
_MIN_OVERLAP = 0.5  # histogram intersection with a scene's first frame; less allows a cut
_TYPICAL_LOSS, _GRAPHIC_LAMBDA, _PHOTO_LAMBDA = 15, 150, 15  # the first frame corrects these
_LAMBDA_MARGIN = 4  # lambda may still fall by this factor after the palette is learned


class Scene(NamedTuple):
    start_index: int
    atlas: RgbaImage  # a uniform sample of the tiles that change
    min_alpha: int


def detect_scenes(frames: Iterable[SourceFrame], may_cut: bool) -> Iterator[Scene]:
    """Yield the scenes of `frames`: exactly one, unless `may_cut`."""
    sampler, reference = None, np.zeros(0, np.uint32)
    for index, frame in enumerate(frames):
        means = compute_block_means(frame.packed_rgba)
        changed = _find_changes(means, reference) if sampler else np.ones(means.shape, bool)
        if sampler and may_cut and changed.mean() >= _CUT_FRACTION and sampler.is_dissimilar(means):
            yield sampler.build_scene()
            sampler, changed[:] = None, True
        sampler = sampler or _TileSampler(index, means)
        sampler.add_frame(frame.packed_rgba, changed)
        reference = means if changed.all() else np.where(changed, means, reference)
    assert sampler
    yield sampler.build_scene()


def build_tile_atlas(animation: Animation, options: Options) -> RgbaImage:
    """Return one image of tiles sampled from all frames, in the source's colour space."""
    source = FrameSource(animation, replace(options, srgb=False))
    return next(detect_scenes(source, may_cut=False)).atlas._replace(metadata=animation.metadata)


def _find_changes(means: UInt32Array, reference: UInt32Array) -> NDArray[np.bool]:
    """Return the mask of blocks in which any channel differs by more than `_NOISE_THRESHOLD`."""
    deltas = np.abs(from_packed_rgba(means).astype(np.int16) - from_packed_rgba(reference))
    changed: NDArray[np.bool] = as_packed_rgba((deltas > _NOISE_THRESHOLD).view(np.uint8)) != 0
    return changed


def _compute_histogram(means: UInt32Array) -> FloatArray:
    """Return the normalized 8×8×8 RGB histogram of packed colours."""
    bins = means >> 5 & 7 | means >> 10 & 0o70 | means >> 15 & 0o700
    return np.bincount(bins.ravel(), minlength=512) / bins.size


class _TileSampler:
    """Samples one scene's changed tiles, with a probability that halves at `_MAX_TILES`."""

    def __init__(self, start_index: int, means: UInt32Array) -> None:
        self.start_index, self.histogram = start_index, _compute_histogram(means)
        self.tiles = np.zeros((0, _TILE_SIDE, _TILE_SIDE), np.uint32)
        self.probability, self.min_alpha = 1.0, 255
        self.generator = np.random.default_rng(0)

    def is_dissimilar(self, means: UInt32Array) -> bool:
        return bool(np.minimum(self.histogram, _compute_histogram(means)).sum() < _MIN_OVERLAP)

    def add_frame(self, packed_rgba: UInt32Array, changed_blocks: NDArray[np.bool]) -> None:
        """Add random tiles from the `changed_blocks` of a frame to a sample of bounded size."""
        height, width = packed_rgba.shape
        self.min_alpha = min(self.min_alpha, int(packed_rgba.min()) >> 24)
        rows, columns = np.nonzero(changed_blocks)
        changed_tiles = np.zeros((height // _TILE_SIDE + 1, width // _TILE_SIDE + 1), bool)
        changed_tiles[rows * BLOCK_SIDE // _TILE_SIDE, columns * BLOCK_SIDE // _TILE_SIDE] = True
        corners = _TILE_SIDE * np.argwhere(changed_tiles)
        corners = corners[self.generator.random(len(corners)) < self.probability]
        if len(corners):
            y, x = np.moveaxis(corners[..., None] + np.arange(_TILE_SIDE), 1, 0)
            tiles = packed_rgba[(y % height)[:, :, None], (x % width)[:, None]]
            self.tiles = np.concatenate([self.tiles, tiles])
        while len(self.tiles) > _MAX_TILES:
            self.tiles = self.tiles[self.generator.random(len(self.tiles)) < 0.5]
            self.probability /= 2

    def build_scene(self) -> Scene:
        columns = min(_ATLAS_COLUMNS, len(self.tiles))
        shape = -(-len(self.tiles) // columns), columns, _TILE_SIDE, _TILE_SIDE
        atlas = np.resize(self.tiles, shape).swapaxes(1, 2).reshape(-1, columns * _TILE_SIDE).copy()
        return Scene(self.start_index, RgbaImage(from_packed_rgba(atlas)), self.min_alpha)


class PassPlan(NamedTuple):
    config: QuantizerConfig
    palettes: dict[int, Palette]  # by the index of each scene's first frame
    rd_lambda: float
    target_quality: float | None
    has_reduced_palette: bool  # more colours were allowed, but estimated not to repay their bits


class PassPlanner:
    """Samples the scenes once, and plans a pass for any target quality from those samples."""

    def __init__(self, source: FrameSource) -> None:
        may_cut = source.writer.supports_local_palette and not source.options.fixed_palette
        self.scenes = [_ScenePlanner(source, scene) for scene in detect_scenes(source, may_cut)]

    def plan(self, max_colors: int, quality: float | None, may_reduce: bool = True) -> PassPlan:
        """Plan for the target `quality`. `may_reduce` allows palettes below `max_colors`."""
        plans = [scene.plan(max_colors, quality, may_reduce) for scene in self.scenes]
        return plans[0]._replace(
            palettes={index: palette for plan in plans for index, palette in plan.palettes.items()},
            has_reduced_palette=any(plan.has_reduced_palette for plan in plans),
        )


class _ScenePlanner:
    """Plans one scene. It retains the histogram of the atlas, which is much smaller than it."""

    def __init__(self, source: FrameSource, scene: Scene) -> None:
        self.options, self.start_index = source.options, scene.start_index
        stats = ImageStats.from_pixels(scene.atlas.pixels)
        self.stats = stats._replace(
            transparent_count=max(stats.transparent_count, scene.min_alpha == 0)
        )
        # An opaque frame also needs a transparent entry, for skipped pixels.
        self.needs_skip_entry = source.writer.prefers_blending and scene.min_alpha == 255
        config = make_quantizer_config(self.options, self.stats, get_max_colors(self.options))
        self.histogram = config.build_histogram(scene.atlas, self.stats)

    def plan(self, max_colors: int, quality: float | None, may_reduce: bool) -> PassPlan:
        """Choose the palette and the initial lambda of this scene for the target `quality`."""
        options, stats = self.options, self.stats
        capacity = min(max_colors + self.needs_skip_entry, MAX_COLORS)
        reserved = 0 if quality is None or options.palette else int(max_colors * RESERVED_FRACTION)
        config = make_quantizer_config(options, stats, capacity - self.needs_skip_entry - reserved)
        palettes = PaletteCache(self.histogram, stats, config)
        count, rd_lambda = config.max_colors, MIN_LAMBDA
        if quality is not None and config.has_rate_model:
            rd_lambda = _PHOTO_LAMBDA if stats.is_photo else _GRAPHIC_LAMBDA
            rd_lambda *= ((100 - quality) / _TYPICAL_LOSS) ** (1 / LOSS_POWER)
            if may_reduce:
                count = int(palettes.choose_color_counts(np.array([rd_lambda / _LAMBDA_MARGIN]))[0])
        elif options.method != "classic":
            rd_lambda = config.tuning.get_lambda(palettes.get(count))
        palette = finalize_palette(palettes.get(count), options, self.needs_skip_entry)
        is_reduced, config = count < config.max_colors, config._replace(max_colors=capacity)
        return PassPlan(config, {self.start_index: palette}, rd_lambda, quality, is_reduced)


def finalize_palette(palette: Palette, options: Options, needs_skip_entry: bool) -> Palette:
    """Return `palette` in its final order, with a transparent entry if `needs_skip_entry`."""
    colors, is_fixed = palette.colors, palette.is_fixed
    if not options.palette:
        order = order_by_alpha_and_luma(colors)
        colors, is_fixed = colors[order], is_fixed[order]
    elif not get_format(options.format).supports_partial_alpha:
        colors = np.where(colors[:, 3:] == 0, colors, threshold_alpha(colors))
    if needs_skip_entry and len(colors) < MAX_COLORS and colors[:, 3].min() > 0:
        index = len(colors) if options.palette else 0
        colors, is_fixed = np.insert(colors, index, 0, axis=0), np.insert(is_fixed, index, True)
    return palette._replace(colors=colors, is_fixed=is_fixed)
