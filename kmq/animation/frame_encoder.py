"""Conditional replenishment: selects the pixels of a frame to update, and remaps only those."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kmq.animation.canvas import OutputCanvas
from kmq.animation.temporal_filter import (
    BLOCK_SIDE,
    FilteredFrame,
    find_dense_pixels,
    sum_blocks,
    sum_neighborhoods,
)
from kmq.animation.temporal_kernels import compute_skip_distortion, find_static_indices
from kmq.arrays import FloatArray, UInt8Array, UInt32Array
from kmq.encode.constraints import ConstraintEnforcer
from kmq.encode.quantizer import QuantizerConfig
from kmq.image import Palette, PaletteImage, Subframe, as_packed_rgba, from_packed_rgba
from kmq.metrics.tiles import upscale_blocks
from kmq.remap.dispatch import choose_indices
from kmq.remap.params import RemapParams

_GHOST_WEIGHT = 6  # of the mean error in a 3×3 window, relative to the pixel's error
_PIXEL_BITS, _REGION_BITS = 40, 100  # the cost of updating a pixel, and of ending a skipped run
_DENSE_FRACTION = 0.1  # of the nearby pixels that are updated


class FrameParams(NamedTuple):
    palette: Palette
    rd_lambda: float
    block_weights: FloatArray
    enforcer: ConstraintEnforcer | None = None
    forced_indices: NDArray[np.int16] | None = None  # per pixel, from corrections, or -1
    refresh_mask: NDArray[np.bool] | None = None  # unfiltered, and updatable even if unchanged

    def add_corrections(self, candidate: FrameCandidate, image: PaletteImage) -> FrameParams:
        """Return a copy that forces the indices and entries that `image` changes in `candidate`."""
        forced = np.int16(-1) if self.forced_indices is None else self.forced_indices
        indices = np.where(image.indices != candidate.image.indices, image.indices, forced)
        palette = self.palette.replace_colors(image.palette)
        return self._replace(palette=palette, forced_indices=indices)


class FrameCandidate(NamedTuple):
    subframe: Subframe
    image: PaletteImage  # the whole canvas
    palette: Palette
    update_mask: NDArray[np.bool]
    target_colors: UInt32Array


class FrameEncoder:
    def __init__(self, canvas: OutputCanvas, config: QuantizerConfig) -> None:
        self.canvas, self.config = canvas, config
        shape = canvas.packed_rgba.shape
        self.image = PaletteImage(np.zeros((1, 4), np.uint8), np.zeros(shape, np.uint8))
        self.last_targets = np.zeros(shape, np.uint32)  # each pixel's target at its last update

    def encode_frame(self, frame: FilteredFrame, params: FrameParams) -> FrameCandidate:
        """Return a candidate for `frame`. The canvas is unchanged until `accept_candidate`."""
        canvas, config, colors = self.canvas, self.config, params.palette.colors
        indices, is_evicted = self._translate_indices(colors)
        targets, last_targets, updatable = frame.target_colors, self.last_targets, frame.changed
        if (refresh := params.refresh_mask) is not None:
            targets = np.where(refresh, frame.source.packed_rgba, targets)
            last_targets = np.where(refresh, canvas.packed_rgba, last_targets)
            updatable = updatable | refresh
        if canvas.is_blank:
            update = np.ones(indices.shape, bool)
        else:
            update = self._select_updates(targets, last_targets, updatable, frame, params)
            update |= is_evicted
        tolerance = params.enforcer.tolerance if params.enforcer else None
        if params.enforcer and tolerance:  # a pixel out of tolerance is updated at any lambda
            skipped = PaletteImage(colors, indices.copy())
            corrected = params.enforcer.correct_dots(skipped, frame.changed & ~update)
            violates = corrected.indices != indices
            targets = np.where(violates, frame.source.packed_rgba, targets)
            update |= violates
        forced = self._find_static_indices(frame, params)
        if params.forced_indices is not None:
            forced = np.where(params.forced_indices < 0, forced, params.forced_indices)
        update |= (forced >= 0) & (as_packed_rgba(colors)[forced] != canvas.packed_rgba)
        layout = canvas.plan_subframe(update, frame.source, colors)
        rect, transparent_index = layout.rect, np.uint8(colors[:, 3].argmin())
        fixed_indices = np.where(update[rect], forced[rect], layout.extract_indices(indices))
        if canvas.disposed_rect:
            indices[canvas.disposed_rect] = transparent_index
        previous_indices = None
        if layout.transparent_index is not None:
            previous_indices = np.where(is_evicted, transparent_index, indices)[rect].copy()

        # The kernel's blocks start at the subframe's corner, at most 3 pixels off the frame's grid.
        left, top, _, _ = rect.bounds
        inverse_sums = sum_blocks(update[rect] / frame.temporal_weights[rect])
        scales = (sum_blocks(update[rect]) + 1e-3) / (inverse_sums + 1e-3)  # harmonic means
        weights = params.block_weights[top // BLOCK_SIDE :, left // BLOCK_SIDE :]
        remap_params = RemapParams(
            from_packed_rgba(targets[rect].copy()),
            params.palette,
            np.ascontiguousarray(weights[: len(scales), : scales.shape[1]] * scales[..., None]),
            params.rd_lambda,
            config.tuning,
            config.effort,
            config.dither,
            tolerance and tolerance.crop_to_subframe(rect),
            fixed_indices=fixed_indices,
            previous_indices=previous_indices,
        )
        remapped = choose_indices(remap_params, config.kernel)

        indices[rect] = remapped.indices
        if previous_indices is not None:
            np.copyto(indices[rect], previous_indices, where=remapped.indices == transparent_index)
        image = PaletteImage(colors, remapped.indices, parse_hints=remapped.parse_hints)
        subframe, image = layout.make_subframe(image), PaletteImage(colors, indices)
        return FrameCandidate(subframe, image, params.palette, update, targets)

    def apply_corrections(
        self, candidate: FrameCandidate, image: PaletteImage, frame: FilteredFrame
    ) -> FrameCandidate:
        """Return `candidate` with the corrected canvas `image`, without running the kernel."""
        changed = image.indices != candidate.image.indices
        if not changed.any():
            return candidate
        subframe, coded_mask = candidate.subframe, changed.copy()
        is_coded = not subframe.blends or subframe.image.palette[subframe.image.indices, 3] > 0
        coded_mask[subframe.rect] |= candidate.update_mask[subframe.rect] & is_coded
        layout = self.canvas.plan_subframe(coded_mask, frame.source, image.palette)
        hints = subframe.image.parse_hints if layout.rect == subframe.rect else None
        indices = layout.extract_indices(image.indices)
        return FrameCandidate(
            layout.make_subframe(PaletteImage(image.palette, indices, parse_hints=hints)),
            image,
            candidate.palette.replace_colors(image.palette),
            candidate.update_mask | changed,
            np.where(changed, frame.source.packed_rgba, candidate.target_colors),
        )

    def accept_candidate(self, candidate: FrameCandidate, frame: FilteredFrame) -> None:
        """Write `candidate` to the canvas, as the reference for the next frame."""
        self.image = candidate.image
        np.copyto(self.last_targets, candidate.target_colors, where=candidate.update_mask)
        self.canvas.add_subframe(candidate.subframe, candidate.image, frame.source)

    def _find_static_indices(self, frame: FilteredFrame, params: FrameParams) -> NDArray[np.int16]:
        """Return the index to force on each pixel, or -1, to prevent ghosts where motion stops."""
        if self.canvas.is_blank:
            return np.full(frame.changed.shape, -1, np.int16)
        stopped = sum_neighborhoods(frame.changed & frame.static) > 0
        pixels = from_packed_rgba(frame.source.packed_rgba)
        tuning, effort = self.config.tuning, self.config.effort
        remap_params = RemapParams(
            pixels, params.palette, params.block_weights, params.rd_lambda, tuning, effort
        )
        masks = frame.static, frame.changed, np.ascontiguousarray(stopped)
        return find_static_indices(remap_params, *(mask.view(np.uint8) for mask in masks))

    def _translate_indices(self, colors: UInt8Array) -> tuple[UInt8Array, NDArray[np.bool]]:
        """Return the canvas as indices into `colors`, and a mask of the pixels with no entry."""
        old_colors, indices = self.image.palette, self.image.indices
        if np.array_equal(colors[: len(old_colors)], old_colors):
            return indices.copy(), np.zeros(indices.shape, bool)
        is_equal = as_packed_rgba(old_colors)[:, None] == as_packed_rgba(colors)
        return is_equal.argmax(1).astype(np.uint8)[indices], ~is_equal.any(1)[indices]

    def _select_updates(
        self,
        targets: UInt32Array,
        last_targets: UInt32Array,
        updatable: NDArray[np.bool],
        frame: FilteredFrame,
        params: FrameParams,
    ) -> NDArray[np.bool]:
        """Return the mask of pixels whose skip distortion exceeds lambda × their update's bits."""
        planes = targets, last_targets, self.canvas.packed_rgba, updatable.view(np.uint8)
        weights = frame.temporal_weights, params.block_weights
        costs = compute_skip_distortion(*planes, *weights, _GHOST_WEIGHT)
        gains = np.maximum(costs * np.float32(1 / params.rd_lambda) - np.float32(_PIXEL_BITS), 0)
        update: NDArray[np.bool] = gains > 0
        update &= upscale_blocks(sum_neighborhoods(gains) > _REGION_BITS, gains.shape, BLOCK_SIDE)
        # Among dense updates, the kernel does best if it may choose every pixel.
        return update | (find_dense_pixels(update, _DENSE_FRACTION) & updatable)
