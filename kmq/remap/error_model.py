# ruff: noqa: C901
"""Base remapper: a perceptually weighted error model with vertical error feedback.

Colours are points (luma, two chroma axes, alpha). Each pixel of a row gets a target and a weight
per axis, so that a palette entry costs Σ weight × (target − entry)² bits. Subclasses add a
format's rate model and search. With a tolerance, a normalized error above 1 is prohibited.

An error in the local mean is more visible than noise, above all in smooth regions. So the target
compensates for the residuals of the rows above, and `bias_weights` penalizes luma error that
correlates with the *bias*, the decaying sum of the luma errors to the left.

Flat runs and pixels of a pinned colour are *locked* to their nearest entry. A row is processed
in *spans*, which exclude the interior of long locked runs.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
import numpy as np
from cython.cimports.kmq.metrics.sensitivity import compute_normalized_error, estimate_luma
from cython.cimports.kmq.remap.error_model import PROHIBITIVE_COST, compute_excess_error
from cython.cimports.kmq.remap.nearest import (
    MAX_RANK,
    MUST_BE_OPAQUE,
    PENALIZE_CHROMA,
    RANK_SHIFT,
    RANK_WITHOUT_RARITY,
    RUN_RANK_BONUS,
    NearestEntryFinder,
)
from cython.cimports.libc.math import log2f, powf
from cython.cimports.libc.string import memcpy, memset

from kmq.arrays import FloatArray, UInt8Array, UInt32Array
from kmq.color import OPAQUE_GAP
from kmq.image import as_packed_rgba
from kmq.remap.params import RemapParams

OPAQUE_OFFSET = cython.declare(cython.float, OPAQUE_GAP)
MIN_EDGE_STEP = cython.declare(cython.int, 6)  # sample values; less is a gradient step
MIN_FLAT_HEIGHT = cython.declare(cython.int, 8)  # rows; fewer may be a gradient step
MIN_SKIPPED_RUN = cython.declare(cython.int, 16)  # pixels; such a locked run ends a span


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _get_chroma_bits(rgba: cython.uint) -> cython.uint:
    """Return 0 if and only if R = G = B."""
    return (rgba ^ rgba >> 8) & 0xFFFF


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _is_edge(rgba: cython.uint, neighbor: cython.uint) -> cython.bint:
    """Return True if any channel differs by at least `MIN_EDGE_STEP`."""
    c: cython.int
    for c in range(4):
        sample: cython.int = rgba >> 8 * c & 255
        if abs(sample - cython.cast(cython.int, neighbor >> 8 * c & 255)) >= MIN_EDGE_STEP:
            return True
    return False


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _project_to_axis(rgba: cython.uint, axis: cython.p_float, offset: cython.float) -> cython.float:
    """Return the premultiplied colour's coordinate on `axis`, plus `offset` if it is opaque."""
    scale: cython.float = 1.0 / 255
    red: cython.float = cython.cast(cython.int, rgba & 255)
    green: cython.float = cython.cast(cython.int, rgba >> 8 & 255)
    blue: cython.float = cython.cast(cython.int, rgba >> 16 & 255)
    alpha: cython.float = cython.cast(cython.int, rgba >> 24)
    color: cython.float = axis[0] * red + axis[1] * green + axis[2] * blue
    return alpha * (color * scale + axis[3]) + (offset if rgba >> 24 == 255 else 0)


class RowRemapper:
    """Remaps one strip of rows. The base class minimizes error and has no rate term."""

    if TYPE_CHECKING:  # C arrays, declared in the .pxd
        entries: Any
        axes: Any
        feedback: Any
        min_feedback: Any
        error_decay: Any
        repeat_weights: Any
        repeat_ranks: Any
        use_counts: Any
        is_used: Any
        sums: Any

    @cython.locals(
        packed_rgba="const unsigned int[:, ::1]",
        repeat_counts="const unsigned char[:, ::1]",
        block_weights="const float[:, :, ::1]",
        fixed_indices="const short[:, ::1]",
        sensitivity_map="const unsigned char[:, ::1]",
        class_scales="const float[:, ::1]",
        lab_slopes="const float[::1]",
        floats="float[:, ::1]",
        uint8s="unsigned char[:, ::1]",
        ints="int[:, ::1]",
        window_floats="float[:, :, ::1]",
        window_ints="int[:, :, ::1]",
        axes="const double[:, ::1]",
        c=cython.int,
        k=cython.int,
    )
    def __init__(
        self, params: RemapParams, rows: slice, max_distance: int = 0, window_rows: int = 1
    ) -> None:
        """`max_distance` is how far back, in pixels, the format codes a repeat cheaply.

        Targets, weights and locks are kept for the last `window_rows` rows, a power of two.
        """
        tuning = params.tuning
        packed_rgba, block_weights = as_packed_rgba(params.pixels), params.block_weights
        self.width, self.top, self.bottom = packed_rgba.shape[1], rows.start, rows.stop
        self.height = packed_rgba.shape[0]
        self.packed_rgba: cython.p_const_uint = cython.address(packed_rgba[0, 0])
        self.block_weights: cython.p_const_float = cython.address(block_weights[0, 0, 0])
        repeat_counts = params.compute_repeat_counts(rows, max_distance)
        self.repeat_counts: cython.p_const_uchar = cython.address(repeat_counts[0, 0])
        self.repeat_stride = self.width * (repeat_counts.shape[0] > 1)
        if (fixed_indices := params.fixed_indices) is not None:
            self.fixed_indices: cython.p_const_short = cython.address(fixed_indices[0, 0])
        if params.tolerance:
            sensitivity_map, class_scales, lab_slopes = params.tolerance
            self.sensitivity_map: cython.p_const_uchar = cython.address(sensitivity_map[0, 0])
            self.class_scales: cython.p_const_float = cython.address(class_scales[0, 0])
            self.lab_slopes: cython.p_const_float = cython.address(lab_slopes[0])

        # Rows are padded at both ends. Points are planar, with `pitch` elements per axis.
        self.pitch = (self.width + 28) // 16 * 16 + 4
        floats = np.zeros((20, self.pitch), np.float32)
        uint8s = np.zeros((2, self.pitch), np.uint8)
        ints = np.zeros((2, self.pitch), np.intc)
        window_floats = np.zeros((window_rows, 9, self.pitch), np.float32)
        window_ints = np.zeros((window_rows, 2, self.pitch), np.intc)
        self.arrays = [packed_rgba, repeat_counts, block_weights]  # keeps the pointers valid
        self.arrays += [floats, uint8s, ints, window_floats, window_ints]
        self.window_rows = window_rows
        self.window_floats: cython.p_float = cython.address(window_floats[0, 0, 4])
        self.window_ints: cython.p_int = cython.address(window_ints[0, 0, 4])
        self.bias_weights: cython.p_float = cython.address(floats[0, 4])
        self.min_errors: cython.p_float = cython.address(floats[1, 4])  # the error of `nearest`
        self.accumulated: cython.p_float = cython.address(floats[2, 4])  # source + decayed residual
        self.residuals: cython.p_float = cython.address(floats[6, 4])  # of the row above
        self.scratch: cython.p_float = cython.address(floats[10, 4])
        self.block_values: cython.p_float = cython.address(floats[14, 4])
        self.nearest: cython.p_uchar = cython.address(uint8s[0, 4])  # entry per target
        self.run_nearest: cython.p_uchar = cython.address(uint8s[1, 4])  # entry per run start
        self.modes: cython.p_int = cython.address(ints[0, 4])  # see nearest.pxd
        self.padded: cython.p_uint = cython.cast(cython.p_uint, cython.address(ints[1, 4]))

        self.finder = NearestEntryFinder(params)
        self.color_count, self.channel_count = self.finder.color_count, 3 + params.has_alpha
        axes = tuning.axes
        for c in range(4):
            is_chroma = c in (1, 2)
            self.feedback[c] = tuning.chroma_feedback if is_chroma else tuning.luma_feedback
            self.min_feedback[c] = (
                tuning.chroma_feedback * tuning.texture_chroma_factor if is_chroma else 0
            )
            self.error_decay[c] = (
                tuning.chroma_error_decay if is_chroma else tuning.luma_error_decay
            )
            for k in range(4):
                self.axes[c][k] = axes[k, c]
            for k in range(256):
                self.entries[k][c] = self.finder.entries[k][c]
        np.asarray(window_floats)[:, 3] = self.entries[0][3]

        self.needs_nearest = True  # False if the subclass does its own lookups
        self.inverse_lambda = 1 / params.rd_lambda
        self.correlation_weight = tuning.error_correlation_weight
        self.bias_decay = tuning.luma_error_decay
        self.gray_weight, self.rarity_penalty = tuning.gray_weight, tuning.rarity_penalty
        self.max_rarity = tuning.max_rarity
        self.min_flat_run = tuning.min_flat_run
        # No run is longer than the row, so width + 1 disables locking.
        self.min_edged_run = tuning.min_bounded_run if tuning.is_perceptual else self.width + 1
        power: cython.float = tuning.repeat_power
        for k in range(256 if power else 1):
            self.repeat_weights[k] = powf(1 + k, power)
            self.repeat_ranks[k] = cython.cast(cython.int, log2f(self.repeat_weights[k]) + 0.5)

    def to_point(self, rgba: cython.uint, point: cython.p_float) -> cython.void:
        c: cython.int
        for c in range(4):
            point[c] = _project_to_axis(rgba, self.axes[c], OPAQUE_OFFSET * (c == 3))

    def project_spans(self, row: cython.p_const_uint, points: cython.p_float) -> cython.void:
        """Write the planar `points` of the pixels of `row` that are in the current spans."""
        axis = cython.declare("float[4]")
        span: cython.int
        x: cython.Py_ssize_t
        c: cython.Py_ssize_t
        for c in range(self.channel_count):
            memcpy(axis, self.axes[c], cython.sizeof(axis))
            offset: cython.float = OPAQUE_OFFSET * (c == 3)
            for span in range(self.span_count):
                for x in range(self.spans[2 * span], self.spans[2 * span + 1]):
                    points[c * self.pitch + x] = _project_to_axis(row[x], axis, offset)

    def select_row(self, y: cython.Py_ssize_t) -> cython.void:
        """Point the per-row arrays at the ring buffer slot of row `y`."""
        slot: cython.Py_ssize_t = (y & (self.window_rows - 1)) * self.pitch
        self.targets: cython.p_float = cython.address(self.window_floats[9 * slot])
        # Three planes: luma, chroma, alpha
        self.weights: cython.p_float = cython.address(self.targets[4 * self.pitch])
        # Two planes: the normalized error of a unit step in luma and in chroma
        self.inv_sq_tolerance: cython.p_float = cython.address(self.targets[7 * self.pitch])
        # The remaining length of a locked run, or -1 where only refinement is prohibited
        self.locked: cython.p_int = cython.address(self.window_ints[2 * slot])
        self.spans: cython.p_int = cython.address(self.locked[self.pitch])  # (start, end) pairs
        self.span_count = self.locked[self.pitch - 1]

    def update_rarities(self) -> cython.void:
        """Penalize rarely used entries, which cost more bits in every format."""
        bits = cython.declare("float[256]")
        max_count: cython.float = 0
        k: cython.int
        for k in range(self.color_count):
            max_count = max(max_count, self.use_counts[k])
        for k in range(self.color_count):
            bits[k] = self.rarity_penalty * min(
                self.max_rarity, log2f((max_count + 1) / (self.use_counts[k] + 1))
            )
            self.use_counts[k] *= 0.7
        self.finder.set_rarities(bits)

    def expand_blocks(self, y: cython.Py_ssize_t) -> cython.void:
        """Expand the 4×4 block weights of row `y` to six per-pixel planes in `block_values`.

        The planes: base weight, smooth weight, smooth fraction, rank, dither flag, luma weight.
        """
        blocks: cython.p_const_float = cython.address(
            self.block_weights[(y >> 2) * ((self.width + 3) >> 2) * 4]
        )
        values = cython.declare("float[6]")
        previous_luma: cython.float = -1
        x: cython.Py_ssize_t
        c: cython.Py_ssize_t
        i: cython.Py_ssize_t
        for x in range((self.width + 3) >> 2):
            base: cython.float = blocks[4 * x]
            smooth: cython.float = blocks[4 * x + 1]
            luma: cython.float = base + smooth + blocks[4 * x + 2]
            values[4] = blocks[4 * x + 3]
            if luma != previous_luma:
                previous_luma = values[5] = luma
                values[0], values[1], values[2] = base, smooth, smooth / luma
                values[3] = log2f(max(1, 12 * base + 4 * luma)) + 0.5
            for c in range(6):
                for i in range(4):
                    self.block_values[c * self.pitch + 4 * x + i] = values[c]

    def is_flat(
        self, y: cython.Py_ssize_t, start: cython.Py_ssize_t, end: cython.Py_ssize_t
    ) -> cython.bint:
        """Return True if the run [start, end) belongs to a flat region, not to a gradient."""
        row: cython.p_const_uint = cython.address(self.packed_rgba[y * self.width])
        rgba: cython.uint = row[start]
        middle: cython.Py_ssize_t = (start + end) // 2
        x: cython.Py_ssize_t
        if end - start < self.min_edged_run:
            return False
        for x in range(start, end, 4):
            if self.block_values[4 * self.pitch + x]:
                return False
        if (start == 0 or _is_edge(rgba, row[start - 1])) and (
            end == self.width or _is_edge(rgba, row[end])
        ):
            return True
        return end - start >= self.min_flat_run and (
            row[middle - min(y, MIN_FLAT_HEIGHT) * self.width] == rgba
            or row[middle + min(self.height - 1 - y, MIN_FLAT_HEIGHT) * self.width] == rgba
        )

    def find_flat_entry(self, rgba: cython.uint) -> cython.int:
        """Return the nearest entry to a flat region's colour, without the rarity penalty."""
        point = cython.declare("float[4]")
        RowRemapper.to_point(self, rgba, point)
        mode: cython.int = RANK_WITHOUT_RARITY << RANK_SHIFT
        mode |= PENALIZE_CHROMA if self.gray_weight != 1 and _get_chroma_bits(rgba) == 0 else 0
        mode |= MUST_BE_OPAQUE if rgba >> 24 == 255 else 0
        return self.finder.find_nearest(point, mode)

    def lock_row(self, y: cython.Py_ssize_t) -> cython.void:
        """Fill `locked` and `spans` for row `y`, and zero the residuals between spans."""
        row: cython.p_const_uint = cython.address(self.packed_rgba[y * self.width])
        width: cython.Py_ssize_t = self.width
        locked: cython.p_int = self.locked
        padded: cython.p_uint = self.padded
        point = cython.declare("float[4]")
        i: cython.Py_ssize_t
        c: cython.Py_ssize_t
        memcpy(padded, row, 4 * width)
        memset(locked, 0, 4 * width)
        i = -1
        padded[i], padded[width] = row[0], row[width - 1]
        self.span_count = 0
        self.spans[0] = 0
        x: cython.Py_ssize_t = 0
        fixed_index: cython.int = -1  # the value of `fixed_indices` up to column `limit`
        limit: cython.Py_ssize_t = 0 if self.fixed_indices else width
        while x < width:
            rgba: cython.uint = row[x]
            start: cython.Py_ssize_t = x
            if x == limit:
                fixed_index = self.fixed_indices[y * width + x]
                while limit < width and self.fixed_indices[y * width + limit] == fixed_index:
                    limit += 1
            x = limit if fixed_index >= 0 else x + 1
            while x < limit and row[x] == rgba:
                x += 1
                while x + 4 < limit and not (
                    (row[x] ^ rgba)
                    | (row[x + 1] ^ rgba)
                    | (row[x + 2] ^ rgba)
                    | (row[x + 3] ^ rgba)
                ):
                    x += 4
            multiplier: cython.uint = 0x9E3779B1
            index: cython.int = fixed_index
            if index < 0 and self.finder.pinned_indices[rgba * multiplier >> 20]:
                index = self.finder.pinned_indices[self.finder.find_pinned_slot(rgba)] - 1
            if index < 0 and x - start < self.min_edged_run:
                continue
            if index < 0 and not RowRemapper.is_flat(self, y, start, x):
                continue
            RowRemapper.to_point(self, rgba, point)
            index = index if index >= 0 else RowRemapper.find_flat_entry(self, rgba)
            for i in range(start, x):
                locked[i] = x - i
            memset(cython.address(self.nearest[start]), index, x - start)
            for c in range(4):
                self.sums[index][c] += (x - start) * point[c]
            self.sums[index][4] += x - start
            if x - start >= MIN_SKIPPED_RUN:
                self.spans[2 * self.span_count + 1] = start + 2
                self.span_count += 1
                self.spans[2 * self.span_count] = x - 2
                for c in range(self.channel_count):
                    i = c * self.pitch + start + 2
                    memset(cython.address(self.residuals[i]), 0, 4 * (x - start - 4))
        self.spans[2 * self.span_count + 1] = width
        self.span_count += 1
        locked[self.pitch - 1] = self.span_count

    def compute_weights(
        self, y: cython.Py_ssize_t, start: cython.Py_ssize_t, end: cython.Py_ssize_t
    ) -> cython.void:
        """Fill `weights`, `bias_weights` and `modes` for columns [start, end) of row `y`."""
        padded: cython.p_uint = self.padded
        modes: cython.p_int = self.modes
        pitch: cython.Py_ssize_t = self.pitch
        block_values: cython.p_float = self.block_values
        weights: cython.p_float = self.weights
        bias_weights: cython.p_float = self.bias_weights
        importance: cython.p_float = self.scratch
        repeat_counts: cython.p_const_uchar = cython.address(
            self.repeat_counts[(y - self.top) * self.repeat_stride]
        )
        inverse_lambda: cython.float = self.inverse_lambda
        correlation_weight: cython.float = self.correlation_weight
        gray_weight: cython.float = self.gray_weight
        opaque_weight: cython.float = PROHIBITIVE_COST * (self.channel_count - 3)
        gray_flag: cython.int = PENALIZE_CHROMA if gray_weight != 1 else 0
        x: cython.Py_ssize_t
        for x in range(start, end):
            importance[x] = inverse_lambda
        for x in range(start, end):
            # An isolated grey pixel in a coloured region does not count as grey.
            chroma_bits: cython.uint = (
                _get_chroma_bits(padded[x - 1])
                | _get_chroma_bits(padded[x])
                | _get_chroma_bits(padded[x + 1])
            )
            rank: cython.int = cython.cast(cython.int, block_values[3 * pitch + x])
            opaque: cython.int = MUST_BE_OPAQUE if padded[x] >> 24 == 255 else 0
            modes[x] = (
                opaque | (gray_flag if chroma_bits == 0 else 0) | min(MAX_RANK, rank) << RANK_SHIFT
            )
        for x in range(start, end * (self.repeat_stride > 0)):
            importance[x] *= self.repeat_weights[repeat_counts[x]]
            rank = min(MAX_RANK - (modes[x] >> RANK_SHIFT), self.repeat_ranks[repeat_counts[x]])
            modes[x] += rank << RANK_SHIFT
        for x in range(start, end):
            luma: cython.float = importance[x] * block_values[5 * pitch + x]
            weights[x] = luma
            weights[2 * pitch + x] = opaque_weight if modes[x] & MUST_BE_OPAQUE else luma
        for x in range(start, end):
            chroma: cython.float = importance[x] * block_values[x]
            weights[pitch + x] = chroma * gray_weight if modes[x] & PENALIZE_CHROMA else chroma
            bias_weights[x] = importance[x] * block_values[pitch + x] * correlation_weight

    def compute_targets(self, start: cython.Py_ssize_t, end: cython.Py_ssize_t) -> cython.void:
        """Fill `targets` (`accumulated` plus feedback), `nearest` and `min_errors` for a span."""
        modes: cython.p_int = self.modes
        pitch: cython.Py_ssize_t = self.pitch
        fractions: cython.p_float = cython.address(self.block_values[2 * pitch])
        weights: cython.p_float = self.weights
        targets: cython.p_float = self.targets
        quarter: cython.float = 0.25
        x: cython.Py_ssize_t
        c: cython.Py_ssize_t
        for c in range(self.channel_count):
            target: cython.p_float = cython.address(targets[c * pitch])
            accumulated: cython.p_float = cython.address(self.accumulated[c * pitch])
            residuals: cython.p_float = cython.address(self.residuals[c * pitch])
            feedback: cython.float = self.feedback[c]
            min_feedback: cython.float = self.min_feedback[c]
            error_decay: cython.float = self.error_decay[c]
            exempt: cython.int = 0 if c == 0 else MUST_BE_OPAQUE if c == 3 else PENALIZE_CHROMA
            for x in range(start, end):
                inherited: cython.float = quarter * (
                    (residuals[x - 1] + residuals[x + 1]) + (residuals[x] + residuals[x])
                )
                inherited = 0 if modes[x] & exempt else inherited
                target[x] = accumulated[x] + (min_feedback + feedback * fractions[x]) * inherited
                accumulated[x] += error_decay * inherited

        lookups: cython.p_uchar = self.run_nearest
        self.finder.find_nearest_cached(
            cython.address(targets[start]),
            pitch,
            cython.address(modes[start]),
            (end - start) * self.needs_nearest,
            cython.address(lookups[start]),
        )
        locked: cython.p_int = self.locked
        nearest: cython.p_uchar = self.nearest
        min_errors: cython.p_float = self.min_errors
        for x in range(start, end):
            if locked[x]:
                for c in range(4):
                    value: cython.float = self.entries[nearest[x]][c]
                    targets[c * pitch + x] = self.accumulated[c * pitch + x] = value
                for c in range(3):
                    weights[c * pitch + x] = PROHIBITIVE_COST
                self.bias_weights[x] = min_errors[x] = 0
            elif self.needs_nearest:
                min_errors[x] = self.inv_sq_tolerance[x] = 0
                min_errors[x] = compute_excess_error(self, x, lookups[x], 0)
                nearest[x] = lookups[x]

    def apply_tolerance(
        self, y: cython.Py_ssize_t, start: cython.Py_ssize_t, end: cython.Py_ssize_t
    ) -> cython.void:
        """Fill `inv_sq_tolerance` for a span, relaxing it where no entry would satisfy it."""
        sensitivity_map: cython.p_const_uchar = cython.address(self.sensitivity_map[y * self.width])
        luma_scale: cython.p_float = self.inv_sq_tolerance
        chroma_scale: cython.p_float = cython.address(self.inv_sq_tolerance[self.pitch])
        point = cython.declare("float[4]")
        x: cython.Py_ssize_t
        c: cython.Py_ssize_t
        for x in range(start, end):
            scales: cython.p_const_float = cython.address(self.class_scales[2 * sensitivity_map[x]])
            if self.locked[x] or not scales[0]:
                luma_scale[x] = chroma_scale[x] = 0
                continue
            slope: cython.float = self.lab_slopes[estimate_luma(self.padded[x])]
            luma_scale[x], chroma_scale[x] = slope * scales[0], slope * scales[1]
            if not self.needs_nearest or RowRemapper.normalize_error(self, x, self.nearest[x]) <= 1:
                continue
            for c in range(4):
                point[c] = self.targets[c * self.pitch + x]
            entry: cython.int = self.finder.find_min_normalized_error(
                point, luma_scale[x], chroma_scale[x], self.modes[x]
            )
            relaxation: cython.float = 1 / max(
                1, 1.01 * RowRemapper.normalize_error(self, x, entry)
            )
            luma_scale[x] *= relaxation
            chroma_scale[x] *= relaxation
            self.min_errors[x] += compute_excess_error(self, x, entry, 0)
            self.nearest[x] = entry

    def normalize_error(self, x: cython.Py_ssize_t, entry: cython.Py_ssize_t) -> cython.float:
        """Return the squared error of `entry` at column `x`, where 1 is the tolerance."""
        pitch: cython.Py_ssize_t = self.pitch
        return compute_normalized_error(
            self.targets[x] - self.entries[entry][0],
            self.targets[pitch + x] - self.entries[entry][1],
            self.targets[2 * pitch + x] - self.entries[entry][2],
            self.targets[3 * pitch + x] - self.entries[entry][3],
            self.inv_sq_tolerance[x],
            self.inv_sq_tolerance[pitch + x],
        )

    def find_run_entries(self) -> cython.void:
        """Fill `run_nearest` within the spans, from the mean target of the next five pixels."""
        pitch: cython.Py_ssize_t = self.pitch
        locked: cython.p_int = self.locked
        modes: cython.p_int = self.modes
        fifth: cython.float = 0.2
        span: cython.int
        x: cython.Py_ssize_t
        c: cython.Py_ssize_t
        for span in range(self.span_count):
            start: cython.Py_ssize_t = self.spans[2 * span]
            end: cython.Py_ssize_t = self.spans[2 * span + 1]
            for c in range(4):
                target: cython.p_float = cython.address(self.targets[c * pitch])
                mean: cython.p_float = cython.address(self.scratch[c * pitch])
                exempt: cython.int = MUST_BE_OPAQUE if c == 3 else 0
                for x in range(start, end):
                    total: cython.float = (
                        (target[x] + target[x + 1])
                        + (target[x + 2] + target[x + 3])
                        + target[x + 4]
                    )
                    any_locked: cython.int = (
                        locked[x + 1] | locked[x + 2] | locked[x + 3] | locked[x + 4]
                    )
                    mean[x] = target[x] if any_locked | (modes[x] & exempt) else total * fifth
            for x in range(start, end):
                modes[x] += RUN_RANK_BONUS << RANK_SHIFT
            self.finder.find_nearest_cached(
                cython.address(self.scratch[start]),
                pitch,
                cython.address(modes[start]),
                end - start,
                cython.address(self.run_nearest[start]),
            )
            run_nearest: cython.p_uchar = self.run_nearest
            nearest: cython.p_uchar = self.nearest
            for x in range(start, end):
                pixel_entry: cython.uchar = nearest[x]
                run_entry: cython.uchar = run_nearest[x]
                run_nearest[x] = pixel_entry if locked[x] | (x + 5 > end) else run_entry

    def remap_row(self, y: cython.Py_ssize_t, out_row: cython.p_uchar) -> cython.void:
        """Choose the indices of row `y`'s unlocked pixels. `out_row` starts as `nearest`."""

    def propagate_errors(
        self,
        y: cython.Py_ssize_t,
        start: cython.Py_ssize_t,
        end: cython.Py_ssize_t,
        out_row: cython.p_uchar,
    ) -> cython.void:
        """Store a span's residuals for the next row, and update `use_counts`."""
        pitch: cython.Py_ssize_t = self.pitch
        residuals: cython.p_float = self.residuals
        accumulated: cython.p_float = self.accumulated
        locked: cython.p_int = self.locked
        nearest: cython.p_uchar = self.nearest
        colors = cython.declare("float[256]")  # of 64 pixels, interleaved
        x: cython.Py_ssize_t
        c: cython.Py_ssize_t
        first: cython.Py_ssize_t
        for x in range(start, end):
            out_row[x] ^= (out_row[x] ^ nearest[x]) & -(locked[x] != 0)
        for first in range(start, end, 64):
            for x in range(min(64, end - first)):
                memcpy(cython.address(colors[4 * x]), self.entries[out_row[first + x]], 16)
            for c in range(self.channel_count):
                for x in range(min(64, end - first)):
                    i: cython.Py_ssize_t = c * pitch + first + x
                    residuals[i] = accumulated[i] - colors[4 * x + c]
        previous: cython.Py_ssize_t = -1
        # Half of the pixels is a sufficient sample.
        for x in range(start + (y & 1), end * (self.rarity_penalty > 0), 2):
            self.use_counts[out_row[x]] += 2 * (out_row[x] != previous)
            previous = out_row[x]

    def finish_row(self, y: cython.Py_ssize_t, out_row: cython.p_uchar) -> cython.void:
        """Add the weighted targets of row `y` to the `sums` of their entries."""
        pitch: cython.Py_ssize_t = self.pitch
        targets: cython.p_float = self.targets
        locked: cython.p_int = self.locked
        rd_lambda: cython.float = 1 / self.inverse_lambda
        weights: cython.p_float = self.weights
        total = cython.declare("float[5]")
        span: cython.int
        x: cython.Py_ssize_t
        c: cython.Py_ssize_t
        for span in range(self.span_count):
            start: cython.Py_ssize_t = self.spans[2 * span]
            end: cython.Py_ssize_t = self.spans[2 * span + 1]
            for x in range(start + (y & 1), end, 2):
                index: cython.Py_ssize_t = out_row[x]
                weight: cython.float = 0 if locked[x] > 0 else 2 * rd_lambda * weights[x]
                for c in range(4):
                    total[c] = weight * targets[c * pitch + x]
                for c in range(4):
                    self.sums[index][c] += total[c]
                self.sums[index][4] += weight
            for x in range(start, end):
                self.is_used[out_row[x]] = 1

    @cython.locals(indices="unsigned char[:, ::1]")
    def remap_strip(self, indices: UInt8Array) -> FloatArray:
        """Fill the strip's `indices`. Return (entries, 5): weighted point sum, then weight sum."""
        pixel_count: cython.Py_ssize_t = 0  # pixels in spans
        next_update: cython.Py_ssize_t = 2048
        span: cython.int
        x: cython.Py_ssize_t
        y: cython.Py_ssize_t
        with cython.nogil:
            for y in range(self.top, self.bottom):
                if self.rarity_penalty and pixel_count >= next_update:
                    RowRemapper.update_rarities(self)
                    next_update = pixel_count + min(pixel_count, 1 << 16)
                if y & 3 == 0 or y == self.top:
                    RowRemapper.expand_blocks(self, y)
                RowRemapper.select_row(self, y)
                RowRemapper.lock_row(self, y)
                RowRemapper.project_spans(self, self.padded, self.accumulated)
                for span in range(self.span_count):
                    start: cython.Py_ssize_t = self.spans[2 * span]
                    end: cython.Py_ssize_t = self.spans[2 * span + 1]
                    RowRemapper.compute_weights(self, y, start, end)
                    RowRemapper.compute_targets(self, start, end)
                    if self.sensitivity_map:
                        RowRemapper.apply_tolerance(self, y, start, end)
                    pixel_count += end - start
                out_row: cython.p_uchar = cython.address(indices[y, 0])
                memcpy(out_row, self.nearest, self.width)
                self.remap_row(y, out_row)
                for span in range(self.span_count):
                    self.propagate_errors(
                        y, self.spans[2 * span], self.spans[2 * span + 1], out_row
                    )
                self.finish_row(y, out_row)
        for x in range(self.color_count):
            if self.is_used[x] and not self.sums[x][4]:
                for span in range(4):
                    self.sums[x][span] = self.entries[x][span]
                self.sums[x][4] = 1
        return np.array(self.sums)[: self.color_count]

    def get_tokens(self) -> UInt32Array | None:
        """Return the tokens that the search chose, so that the encoder can reuse them."""
        return None
