# ruff: noqa: C901
"""Serpentine Floyd-Steinberg error diffusion.

Each pixel's target is the nearest colour in the palette's convex hull, so error cannot build up.
A pixel whose target is an entry is *snapped* to it, and error is routed around that pixel, so
that a thin line keeps its intensity and its background gets no speckle.

With `preserves_edges`, targets close to an entry snap too, and *strokes* are not dithered. A stroke
is a short horizontal or vertical run between snapped pixels: an antialiased edge or a thin line.

A *mix* is a set of entries with fractions that average to a colour. The base class only stores
`params` and `rows`, the slice of the image that `fill_indices` must write.
"""

from __future__ import annotations

import cython
import numpy as np
from cython.cimports.kmq.remap.dither.mixes import MixSolver

from kmq.arrays import UInt8Array
from kmq.image import as_packed_rgba
from kmq.remap.dither import DitherRemapper
from kmq.remap.params import RemapParams

_WARM_UP_ROWS = 16  # dithered above each strip, to hide the seam
_MAX_COARSE_COLORS = 32  # a larger generated palette's hull covers nearly all of its image
_SNAP_FRACTION = 0.03  # of the distance to the next entry: 8 sample values for black and white
_MIN_SNAP_DISTANCE = 1.0  # absorbs rounding error
_JITTER = 0.25  # of the distance to the next entry; breaks up worm artefacts, keeps the mean

MAX_STROKE = cython.declare(cython.int, 4)  # width in pixels
RING_ROWS = cython.declare(cython.int, 16)  # a power of 2, above 2 × MAX_STROKE + 1
MAX_HUE_ERROR = cython.declare(cython.float, 0.02)  # the squared sine of 8 degrees
MAX_GRAY_CHROMA = cython.declare(cython.float, 12)  # of an entry that counts as grey
UNASSIGNED = cython.declare(cython.int, -1)


class DiffusionRemapper(DitherRemapper):
    preserves_edges = False

    def fill_indices(self, indices: UInt8Array) -> None:
        diffuser = _Diffuser(self.params, self.preserves_edges)
        diffuser.fill_indices(self.rows.start, self.rows.stop, indices)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _compute_distance_sq(a: cython.p_float, b: cython.p_float) -> cython.float:
    total: cython.float = 0
    c: cython.int
    for c in range(4):
        total += (a[c] - b[c]) * (a[c] - b[c])
    return total


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _is_blend(point: cython.p_float, bg: cython.p_float, fg: cython.p_float) -> cython.bint:
    """Return True if `point` lies in the direction from background `bg` to foreground `fg`."""
    point_sq: cython.float = _compute_distance_sq(point, bg)
    fg_sq: cython.float = _compute_distance_sq(fg, bg)
    dot: cython.float = (point_sq + fg_sq - _compute_distance_sq(point, fg)) / 2
    return dot > 0 and dot * dot >= (1 - MAX_HUE_ERROR) * point_sq * fg_sq


@cython.final
@cython.cclass
class _Diffuser:
    solver: MixSolver
    arrays: object
    packed_rgba: cython.p_const_uint
    width: cython.Py_ssize_t
    height: cython.Py_ssize_t
    stride: cython.Py_ssize_t  # rows are padded by MAX_STROKE on each side
    preserves_edges: cython.bint
    uses_hull: cython.bint
    strength: cython.float
    limits: cython.p_float  # maximum error per axis
    snap_limits: cython.p_float  # squared snap distance per entry
    jitters: cython.p_float  # amplitude per entry
    # Ring buffers of rows
    targets: cython.p_float
    dominants: cython.p_int  # the dominant entry of each target's mix
    snapped: cython.p_int  # the entry, or UNASSIGNED
    assigned: cython.p_int  # as `snapped`, plus the strokes
    errors: cython.p_float

    @cython.locals(
        packed_rgba="const unsigned int[:, ::1]",
        table_view="float[:, ::1]",
        points="float[:, :, ::1]",
        ints="int[:, :, ::1]",
    )
    def __init__(self, params: RemapParams, preserves_edges: bool) -> None:
        self.solver = MixSolver(params)
        self.preserves_edges, self.strength = preserves_edges, params.dither
        packed_rgba = as_packed_rgba(params.pixels)
        self.height, self.width = packed_rgba.shape[0], packed_rgba.shape[1]
        self.stride = self.width + 2 * MAX_STROKE
        palette = params.palette
        is_coarse = palette.is_fixed.all() or len(palette.is_fixed) <= _MAX_COARSE_COLORS
        self.uses_hull = bool(params.dither and is_coarse)

        entries = np.array(self.solver.entries)[: self.solver.color_count]
        distances = np.sqrt(sum(np.square(axis[:, None] - axis) for axis in entries.T))
        spacings = np.where(distances > 0, distances, distances.max()).min(1)
        table = np.zeros((3, 256), np.float32)
        table[0, :4] = np.ptp(entries, axis=0)
        if not self.uses_hull:  # then only a tight limit stops error from building up
            table[0] = np.minimum(table[0], 6 * palette.typical_error**0.5)
        snap_distances = np.maximum(_MIN_SNAP_DISTANCE, preserves_edges * _SNAP_FRACTION * spacings)
        table[1, : len(entries)] = snap_distances**2
        table[2, : len(entries)] = _JITTER * params.dither * self.uses_hull * spacings

        table_view = table
        points = np.zeros((2, RING_ROWS * self.stride, 4), np.float32)
        ints = np.full((3, RING_ROWS, self.stride), UNASSIGNED, np.intc)
        self.arrays = [packed_rgba, table_view, points, ints]
        self.packed_rgba = cython.address(packed_rgba[0, 0])
        self.limits = cython.address(table_view[0, 0])
        self.snap_limits = cython.address(table_view[1, 0])
        self.jitters = cython.address(table_view[2, 0])
        self.targets = cython.address(points[0, 0, 0])
        self.errors = cython.address(points[1, 0, 0])
        self.dominants = cython.address(ints[0, 0, 0])
        self.snapped = cython.address(ints[1, 0, 0])
        self.assigned = cython.address(ints[2, 0, 0])

    @cython.locals(indices="unsigned char[:, ::1]", scratch_row="unsigned char[::1]")
    def fill_indices(
        self, top: cython.Py_ssize_t, bottom: cython.Py_ssize_t, indices: UInt8Array
    ) -> None:
        """Dither rows `top` to `bottom` into `indices`, after warm-up rows that are discarded."""
        scratch_row = np.empty(self.width, np.uint8)
        start: cython.Py_ssize_t = max(0, top - _WARM_UP_ROWS)
        y: cython.Py_ssize_t
        with cython.nogil:
            for y in range(start - MAX_STROKE - 1, bottom):
                self.compute_targets(y + MAX_STROKE + 1)
                if y + 1 >= start:
                    self.assign_row(y + 1)
                if y >= top:
                    self.diffuse_row(y, cython.address(indices[y, 0]))
                elif y >= start:
                    self.diffuse_row(y, cython.address(scratch_row[0]))

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def locate(self, x: cython.Py_ssize_t, y: cython.Py_ssize_t) -> cython.Py_ssize_t:
        """Return the offset of pixel (x, y) in the ring buffers."""
        return (y & RING_ROWS - 1) * self.stride + MAX_STROKE + x

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def find_nearest(
        self, point: cython.p_float, rgba: cython.uint, penalize_chroma: cython.bint
    ) -> cython.int:
        """Return the nearest entry, with no rarity penalty (mode 60), opaque if `rgba` is."""
        opaque: cython.int = rgba >> 24 == 255 and self.solver.has_opaque
        return self.solver.finder.find_nearest(point, 60 + 2 * penalize_chroma + opaque)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def compute_targets(self, y: cython.Py_ssize_t) -> cython.void:
        """Fill `targets`, `dominants` and `snapped` for row `y`."""
        color = cython.declare("float[4]")
        target = cython.declare("float[4]")
        start: cython.Py_ssize_t = self.locate(0, y)
        dominant: cython.int = 0
        snapped: cython.int = UNASSIGNED
        x: cython.Py_ssize_t
        c: cython.int
        if y >= self.height:
            for x in range(self.width):
                self.snapped[start + x] = UNASSIGNED
            return
        row: cython.p_const_uint = cython.address(self.packed_rgba[y * self.width])
        for x in range(self.width):
            rgba: cython.uint = row[x]
            if x == 0 or rgba != row[x - 1]:
                snapped = self.solver.find_pinned_entry(rgba)
                if snapped == UNASSIGNED and self.uses_hull:
                    dominant = self.solver.project_to_hull(rgba, target)
                    if (
                        _compute_distance_sq(target, self.solver.entries[dominant])
                        <= self.snap_limits[dominant]
                    ):
                        snapped = dominant
                elif snapped == UNASSIGNED:
                    color[3] = rgba >> 24
                    for c in range(3):
                        color[c] = (rgba >> 8 * c & 255) * (color[3] / 255)
                    self.solver.to_point(color, rgba >> 24 == 255, target)
            self.snapped[start + x], self.dominants[start + x] = snapped, dominant
            if snapped == UNASSIGNED:
                for c in range(4):
                    self.targets[4 * (start + x) + c] = target[c]

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def assign_row(self, y: cython.Py_ssize_t) -> cython.void:
        """Fill `assigned` for row `y`, and reset its `errors` (faint strokes then seed them)."""
        start: cython.Py_ssize_t = self.locate(0, y)
        x: cython.Py_ssize_t
        for x in range(-4, 4 * self.width + 4):
            self.errors[4 * start + x] = 0
        for x in range(self.width):
            self.assigned[start + x] = self.snapped[start + x]
        for x in range(self.width * (self.preserves_edges and y < self.height)):
            if self.snapped[start + x] == UNASSIGNED:
                self.assign_stroke(x, y)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def find_stroke(
        self, x: cython.Py_ssize_t, y: cython.Py_ssize_t, dy: cython.int, offsets: cython.p_int
    ) -> cython.int:
        """Return the length of the stroke through (x, y), or 0; vertical if `dy` is 1.

        `offsets` receives its pixels, including the snapped one at each end.
        """
        dx: cython.int = 1 - dy
        first: cython.int = -1
        last: cython.int = 1
        i: cython.int
        while self.snapped[self.locate(x + first * dx, y + first * dy)] == UNASSIGNED:
            first -= 1
            if first < -MAX_STROKE:
                return 0
        while self.snapped[self.locate(x + last * dx, y + last * dy)] == UNASSIGNED:
            last += 1
            if last - first - 1 > MAX_STROKE:
                return 0
        for i in range(first, last + 1):
            offsets[i - first] = self.locate(x + i * dx, y + i * dy)
        return last - first - 1

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def assign_stroke(self, x: cython.Py_ssize_t, y: cython.Py_ssize_t) -> cython.void:
        """Assign a stroke pixel to background or foreground, unless no entry has its hue."""
        offsets = cython.declare("int[6]")
        stroke_sum = cython.declare("float[4]")  # the stroke's total contrast, in one pixel
        offset: cython.Py_ssize_t = self.locate(x, y)
        target: cython.p_float = cython.address(self.targets[4 * offset])
        rgba: cython.uint = self.packed_rgba[y * self.width + x]
        bg_entry: cython.int = UNASSIGNED
        max_contrast: cython.float = -1
        peak: cython.Py_ssize_t = offset
        vertical: cython.int
        i: cython.int
        c: cython.int
        for vertical in range(2 * (rgba >> 24 == 255)):
            length: cython.int = self.find_stroke(x, y, vertical, offsets)
            if not length:
                continue
            before: cython.int = self.snapped[offsets[0]]
            after: cython.int = self.snapped[offsets[length + 1]]
            if not (self.solver.opaque[before] and self.solver.opaque[after]):
                continue  # a sprite's outline is not a blend with its transparent surroundings
            bg: cython.p_float = self.solver.entries[before]
            if before != after:
                fg: cython.p_float = self.solver.entries[after]
                if _is_blend(target, bg, fg) or _is_blend(target, fg, bg):
                    self.assigned[offset] = (
                        before
                        if _compute_distance_sq(target, bg) < _compute_distance_sq(target, fg)
                        else after
                    )
                return
            # Of the two directions, the one that crosses the stroke has the highest contrast.
            previous_max: cython.float = max_contrast
            for i in range(1, length + 1):
                contrast: cython.float = _compute_distance_sq(
                    cython.address(self.targets[4 * offsets[i]]), bg
                )
                if contrast > max_contrast:
                    max_contrast, peak, bg_entry = contrast, offsets[i], before
            for c in range(4 * (max_contrast > previous_max)):
                stroke_sum[c] = bg[c]
                for i in range(1, length + 1):
                    stroke_sum[c] += self.targets[4 * offsets[i] + c] - bg[c]
        if bg_entry == UNASSIGNED:
            return
        peak_target: cython.p_float = cython.address(self.targets[4 * peak])
        entry: cython.int = self.find_nearest(peak_target, rgba, True)
        if entry == bg_entry:
            entry = self.find_nearest(stroke_sum, rgba, True)
        bg, fg = self.solver.entries[bg_entry], self.solver.entries[entry]
        if entry != bg_entry and not (self.solver.opaque[entry] and _is_blend(peak_target, bg, fg)):
            return
        if peak != offset:
            self.assigned[offset] = (
                entry
                if _compute_distance_sq(target, fg) < _compute_distance_sq(target, bg)
                else bg_entry
            )
        elif entry != bg_entry:
            self.assigned[offset] = entry
        else:  # too faint for a solid line, so diffuse it into a dotted one
            for c in range(4):
                self.errors[4 * offset + c] = stroke_sum[c] - target[c]

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def diffuse_row(self, y: cython.Py_ssize_t, out_row: cython.p_uchar) -> cython.void:
        """Write row `y`'s indices to `out_row`, and diffuse each error to later pixels."""
        value = cython.declare("float[4]")
        point = cython.declare("float[4]")
        limits = cython.declare("float[4]")
        noise_scale: cython.float = 1.0 / 65536
        step: cython.Py_ssize_t = 1 - 2 * (y & 1)
        start: cython.Py_ssize_t = self.locate(0, y)
        next_start: cython.Py_ssize_t = self.locate(0, y + 1)
        assigned: cython.p_int = self.assigned
        errors: cython.p_float = self.errors
        i: cython.Py_ssize_t
        c: cython.int
        for c in range(4):
            limits[c] = self.limits[c]
        for i in range(self.width):
            x: cython.Py_ssize_t = i if step > 0 else self.width - 1 - i
            offset: cython.Py_ssize_t = start + x
            if assigned[offset] != UNASSIGNED:
                out_row[x] = assigned[offset]
                continue
            rgba: cython.uint = self.packed_rgba[y * self.width + x]
            for c in range(4):
                error: cython.float = max(-limits[c], min(limits[c], errors[4 * offset + c]))
                value[c] = self.targets[4 * offset + c] + error
            if rgba >> 24 == 255:
                value[3] = self.targets[4 * offset + 3]
            is_gray: cython.bint = (rgba ^ rgba >> 8) & 0xFFFF == 0 and self.uses_hull
            dominant: cython.p_float = self.solver.entries[self.dominants[offset]]
            chroma_sq: cython.float = dominant[1] * dominant[1] + dominant[2] * dominant[2]
            if is_gray and chroma_sq < MAX_GRAY_CHROMA * MAX_GRAY_CHROMA:
                # A grey line would carry its neighbours' chroma error without ever cancelling it.
                value[1], value[2] = self.targets[4 * offset + 1], self.targets[4 * offset + 2]
            for c in range(4):
                point[c] = value[c]
            point[0] += self.jitters[self.dominants[offset]] * noise_scale * _hash_noise(x, y)
            entry: cython.int = self.find_nearest(point, rgba, is_gray)
            out_row[x] = entry

            below: cython.Py_ssize_t = next_start + x
            ahead: cython.float = 7 * (assigned[offset + step] == UNASSIGNED)
            behind: cython.float = 3 * (assigned[below - step] == UNASSIGNED)
            down: cython.float = 5 * (assigned[below] == UNASSIGNED)
            diagonal: cython.float = assigned[below + step] == UNASSIGNED
            scale: cython.float = self.strength / max(1, ahead + behind + down + diagonal)
            for c in range(4):
                value[c] = scale * (value[c] - self.solver.entries[entry][c])
            _add_scaled(cython.address(errors[4 * (offset + step)]), ahead, value)
            _add_scaled(cython.address(errors[4 * (below - step)]), behind, value)
            _add_scaled(cython.address(errors[4 * below]), down, value)
            _add_scaled(cython.address(errors[4 * (below + step)]), diagonal, value)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _add_scaled(total: cython.p_float, weight: cython.float, point: cython.p_float) -> cython.void:
    c: cython.int
    for c in range(4):
        total[c] += weight * point[c]


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _hash_noise(x: cython.uint, y: cython.uint) -> cython.int:
    """Return a hash of the position, from −32768 to 32767."""
    multiplier: cython.uint = 0x9E3779B1
    state: cython.uint = (x + (y << 16)) * multiplier
    state = (state ^ state >> 15) * multiplier
    return cython.cast(cython.int, state >> 16) - 32768


class DisplayRemapper(DiffusionRemapper):
    """The default for a fixed palette: dithers all but text, lines and near-palette colours."""

    preserves_edges = True
