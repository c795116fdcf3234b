# ruff: noqa: C901
"""Projection onto the palette's convex hull, by an active-set quadratic solver on a lazy lattice.

Dithering can reproduce only colours inside the hull. A *mix* is a few entries with weights whose
mean is the nearest point in the hull; of those with that mean, it has the least variance. Mixes
are solved on demand at the corners of a premultiplied RGBA lattice, and interpolated in between.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
import numpy as np
from cython.cimports.kmq.remap.nearest import NearestEntryFinder

from kmq.color import OPAQUE_GAP, compute_perceptual_axes
from kmq.image import as_packed_rgba
from kmq.remap.params import RemapParams

# Rec. 601 luma, as in other programs' greyscale conversion. It has extra weight, so that a
# colour outside the hull loses saturation before luma.
_AXES = compute_perceptual_axes(np.array([0.299, 0.587, 0.114])) * [1.5, 1, 1, 1.5]
_GRAY_WEIGHT = 16  # of chroma in a grey pixel: black and white mix a better grey than colours
# The weight of a mix's variance relative to the error of its mean. With few colours it only breaks
# ties. With many, a speck of a distant entry is worse than the small error that it corrects.
_FEW_COLORS, _VARIANCE_WEIGHT_FEW, _VARIANCE_WEIGHT_MANY = 32, 0.001, 0.1

OPAQUE_OFFSET = cython.declare(cython.float, OPAQUE_GAP)
LATTICE_STEPS = cython.declare(cython.int, 32)  # per channel
MAX_MEMBERS = cython.declare(cython.int, 6)  # five span four axes, plus one entering
GRAY_CHROMA_WEIGHT = cython.declare(cython.double, 12)  # avoids mixing greys from colours
RIDGE = cython.declare(cython.double, 1e-6)  # avoids division by zero for coplanar members
MIN_GAIN = cython.declare(cython.double, 1e-3)  # well above ridge and rounding error
MAX_ITERATIONS = cython.declare(cython.int, 40)  # about six are typical


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _compute_dot(a: cython.p_double, b: cython.p_double) -> cython.double:
    return (a[0] * b[0] + a[1] * b[1]) + (a[2] * b[2] + a[3] * b[3])


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _solve_weights(
    offsets: cython.p_double, members: cython.p_int, count: cython.int, weights: cython.p_double
) -> cython.void:
    """Solve for optimal `weights` that sum to 1, of any sign. An offset is 4 axes and a cost."""
    edges = cython.declare("double[6][5]")
    system = cython.declare("double[6][7]")
    first: cython.p_double = cython.address(offsets[5 * members[0]])
    i: cython.int
    j: cython.int
    c: cython.int
    for i in range(1, count):
        for c in range(5):
            edges[i][c] = offsets[5 * members[i] + c] - first[c]
    for i in range(1, count):
        system[i][0] = -_compute_dot(edges[i], first) - edges[i][4] / 2
        for j in range(1, count):
            system[i][j] = _compute_dot(edges[i], edges[j]) + RIDGE * (i == j)
    for i in range(1, count):  # Gauss-Jordan; the matrix is positive definite
        for j in range(1, count):
            factor: cython.double = system[j][i] / system[i][i] if j != i else 0
            for c in range(count):
                system[j][c] -= factor * system[i][c]
    weights[0] = 1
    for i in range(1, count):
        weights[i] = system[i][0] / system[i][i]
        weights[0] -= weights[i]


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _step_active_set(
    offsets: cython.p_double, members: cython.p_int, count: cython.int, weights: cython.p_double
) -> cython.int:
    """Move `weights` to the optimum, dropping members that reach 0. Return the new count."""
    optimum = cython.declare("double[6]")
    i: cython.int
    while True:
        _solve_weights(offsets, members, count, optimum)
        step: cython.double = 1
        blocking: cython.int = -1
        for i in range(count):
            if optimum[i] < 0 and weights[i] <= step * (weights[i] - optimum[i]):
                step, blocking = weights[i] / (weights[i] - optimum[i]), i
        for i in range(count):
            weights[i] = max(0, weights[i] + step * (optimum[i] - weights[i]))
        if blocking < 0:
            return count
        count -= 1
        members[blocking], weights[blocking] = members[count], weights[count]


class MixSolver:
    if TYPE_CHECKING:  # C arrays, declared in the .pxd
        entries: Any
        axes: Any
        opaque: Any

    @cython.locals(keys="unsigned int[::1]", mixes="float[:, ::1]", c=cython.int, k=cython.int)
    def __init__(self, params: RemapParams) -> None:
        tuning = params.tuning._replace(axes=_AXES, luma_weight=1, gray_weight=_GRAY_WEIGHT)
        self.finder = NearestEntryFinder(params._replace(tuning=tuning))
        self.color_count = self.finder.color_count
        # Palettes are often padded with duplicates.
        unique_count = len(set(as_packed_rgba(params.palette.colors).tolist()))
        self.variance_weight = (
            _VARIANCE_WEIGHT_FEW if unique_count <= _FEW_COLORS else _VARIANCE_WEIGHT_MANY
        )
        opaque = (params.palette.colors[:, 3] == 255).tolist()
        self.has_opaque = any(opaque)
        for k in range(self.color_count):
            self.opaque[k] = opaque[k]
            for c in range(4):
                self.entries[k][c] = self.finder.entries[k][c]
        for c in range(4):
            for k in range(4):
                self.axes[c][k] = _AXES[k, c]
        self.cache_bits = min(15, int(params.pixels.size).bit_length())
        keys = np.zeros(1 << self.cache_bits, np.uint32)
        mixes = np.empty((1 << self.cache_bits, 4 + 2 * MAX_MEMBERS), np.float32)
        self.arrays = [keys, mixes]
        self.keys: cython.p_uint = cython.address(keys[0])  # key + 1, or 0 if empty
        self.mixes: cython.p_float = cython.address(mixes[0, 0])  # mean, members, weights

    def find_pinned_entry(self, rgba: cython.uint) -> cython.int:
        """Return the fixed entry whose colour is exactly `rgba`, or -1."""
        index_plus_one: cython.int = self.finder.pinned_indices[self.finder.find_pinned_slot(rgba)]
        return index_plus_one - 1

    def to_point(
        self, color: cython.p_float, opaque: cython.bint, point: cython.p_float
    ) -> cython.void:
        """Convert the premultiplied RGBA `color` to perceptual coordinates in `point`."""
        c: cython.int
        for c in range(4):
            point[c] = (self.axes[c][0] * color[0] + self.axes[c][1] * color[1]) + (
                self.axes[c][2] * color[2] + self.axes[c][3] * color[3]
            )
        point[3] += OPAQUE_OFFSET * opaque

    def find_corners(
        self, rgba: cython.uint, keys: cython.p_int, weights: cython.p_float
    ) -> cython.int:
        """Write the lattice simplex around `rgba` (grey for a grey); return its corner count."""
        moves = cython.declare("int[5]")  # fraction along a channel << 20 | key increment
        alpha: cython.uint = rgba >> 24
        scale: cython.float = 1.0 / 256
        key: cython.int = 0
        c: cython.int
        i: cython.int
        for c in range(4):
            sample: cython.uint = rgba >> 8 * c & 255 if c < 3 else 255
            coordinate: cython.int = sample * alpha * (256 * LATTICE_STEPS) // (255 * 255)
            key += coordinate >> 8 << 6 * c
            moves[c] = (coordinate & 255) << 20 | 1 << 6 * c
        moves[4] = 0
        for c in range(3):
            for i in range(3 - c):
                moves[i], moves[i + 1] = max(moves[i], moves[i + 1]), min(moves[i], moves[i + 1])
        count: cython.int = 0
        previous: cython.int = 256
        for c in range(5):
            keys[count], weights[count] = key, (previous - (moves[c] >> 20)) * scale
            count += previous != moves[c] >> 20
            key, previous = key + (moves[c] & 0xFFFFF), moves[c] >> 20
        return count

    def get_mix(self, key: cython.uint) -> cython.p_float:
        """Return the cached mix of lattice corner `key`, valid until the next call."""
        multiplier: cython.uint = 0x9E3779B1
        slot: cython.uint = key * multiplier >> (32 - self.cache_bits)
        mix: cython.p_float = cython.address(self.mixes[(4 + 2 * MAX_MEMBERS) * slot])
        if self.keys[slot] != key + 1:
            self.keys[slot] = key + 1
            MixSolver.solve_mix(self, key, mix)
        return mix

    def solve_mix(self, key: cython.uint, mix: cython.p_float) -> cython.void:
        """Solve corner `key`: add the entry of steepest descent and reweight, until none helps."""
        offsets = cython.declare("double[1280]")  # of each candidate from the corner
        candidates = cython.declare("int[256]")
        members = cython.declare("int[6]")
        weights = cython.declare("double[6]")
        mean = cython.declare("double[4]")
        color = cython.declare("float[4]")
        opaque: cython.bint = key >> 18 == LATTICE_STEPS
        is_gray: cython.bint = (key ^ key >> 6) & 0xFFF == 0
        c: cython.int
        i: cython.int
        k: cython.int
        for c in range(4):
            color[c] = (key >> 6 * c & 63) * 255.0 / LATTICE_STEPS
        MixSolver.to_point(self, color, opaque, mix)
        candidate_count: cython.int = 0
        members[0], weights[0] = 0, 1
        for k in range(self.color_count):
            if self.opaque[k] or not (opaque and self.has_opaque):
                offset: cython.p_double = cython.address(offsets[5 * candidate_count])
                for c in range(4):
                    offset[c] = self.entries[k][c] - mix[c]
                chroma: cython.double = offset[1] * offset[1] + offset[2] * offset[2]
                offset[4] = self.variance_weight * (
                    _compute_dot(offset, offset) + GRAY_CHROMA_WEIGHT * is_gray * chroma
                )
                if offset[4] < offsets[5 * members[0] + 4]:
                    members[0] = candidate_count
                candidates[candidate_count] = k
                candidate_count += 1

        count: cython.int = 1
        iteration: cython.int
        for iteration in range(MAX_ITERATIONS + 1):
            for c in range(4):
                mean[c] = 0
                for i in range(count):
                    mean[c] += weights[i] * offsets[5 * members[i] + c]
            offset = cython.address(offsets[5 * members[0]])
            min_slope: cython.double = 2 * _compute_dot(mean, offset) + offset[4] - MIN_GAIN
            entering: cython.int = -1
            for k in range(candidate_count):
                offset = cython.address(offsets[5 * k])
                slope: cython.double = 2 * _compute_dot(mean, offset) + offset[4]
                if slope < min_slope:
                    min_slope, entering = slope, k
            if entering < 0 or count == MAX_MEMBERS or iteration == MAX_ITERATIONS:
                break
            members[count], weights[count] = entering, 0
            count = _step_active_set(offsets, members, count + 1, weights)

        for c in range(4):
            mix[c] += mean[c]
        for i in range(1, count):  # move the largest weight to the front
            if weights[i] > weights[0]:
                weights[0], weights[i] = weights[i], weights[0]
                members[0], members[i] = members[i], members[0]
        for i in range(MAX_MEMBERS):
            mix[4 + i] = candidates[members[i if i < count else 0]]
            mix[4 + MAX_MEMBERS + i] = weights[i] if i < count else 0

    def project_to_hull(self, rgba: cython.uint, point: cython.p_float) -> cython.int:
        """Set `point` to the mean of the colour's mix, and return its dominant entry."""
        keys = cython.declare("int[5]")
        weights = cython.declare("float[5]")
        mean = cython.declare("float[4]")
        max_weight: cython.float = -1
        dominant: cython.float = 0
        c: cython.int
        i: cython.int
        for c in range(4):
            mean[c] = 0
        for i in range(MixSolver.find_corners(self, rgba, keys, weights)):
            mix: cython.p_float = MixSolver.get_mix(self, keys[i])
            for c in range(4):
                mean[c] += weights[i] * mix[c]
            dominant = mix[4] if weights[i] > max_weight else dominant
            max_weight = max(max_weight, weights[i])
        for c in range(4):
            point[c] = mean[c]
        return cython.cast(cython.int, dominant)
