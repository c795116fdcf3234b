"""A model of the decoder's canvas, which passes only the changed rectangles to the writer."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kmq.animation.source import SourceFrame
from kmq.animation.temporal_filter import find_dense_pixels
from kmq.arrays import UInt8Array, UInt32Array
from kmq.formats import get_format
from kmq.formats.writer import WriteOptions, add_durations, get_animation_writer
from kmq.image import Animation, PaletteImage, Rect, Subframe, as_packed_rgba
from kmq.options import ORDERED, Options
from kmq.pixel_kernels import look_up_colors

_OPAQUE = 0xFF000000
_DITHER_PERIOD = 8  # ordered dither restarts at each subframe's corner, so corners must align
_DENSE_FRACTION = 0.3  # of the nearby pixels that change


class SubframeLayout(NamedTuple):
    rect: Rect
    coded_mask: NDArray[np.bool]  # pixels of `rect` that store a colour; the rest are transparent
    transparent_index: int | None  # None unless the subframe blends with the canvas
    disposes: bool

    def make_subframe(self, image: PaletteImage) -> Subframe:
        return Subframe(self.rect, image, self.transparent_index is not None, self.disposes)

    def extract_indices(self, indices: UInt8Array) -> UInt8Array:
        """Return the subframe indices that give the whole canvas `indices`."""
        return np.where(self.coded_mask, indices[self.rect], np.uint8(self.transparent_index or 0))


class OutputCanvas:
    def __init__(self, animation: Animation, options: Options, has_global_palette: bool) -> None:
        self.format, self.metadata = get_format(options.format), animation.metadata
        sample = PaletteImage(np.full((1, 4), 255, np.uint8), np.zeros((1, 1), np.uint8))
        fitted, _ = self.format.adapt_image(sample._replace(metadata=self.metadata))
        animation = animation._replace(metadata=fitted.metadata)
        write_options = WriteOptions(options.effort, options.packed)
        self.writer = get_animation_writer(options.format)(
            animation, write_options, has_global_palette
        )
        self.alignment = _DITHER_PERIOD if options.dither == ORDERED else self.writer.alignment
        self.packed_rgba: UInt32Array = np.zeros((animation.height, animation.width), np.uint32)
        self.full_rect = Rect.from_bounds(0, 0, animation.width, animation.height)
        self.disposed_rect: Rect | None = self.full_rect  # cleared before the next frame is drawn
        self.is_blank = True
        self.pending: tuple[Subframe, Fraction] | None = None  # its duration may still grow
        self.frame_count = self.merged_count = 0
        self.notes: dict[str, None] = {}

    def plan_subframe(
        self, changed: NDArray[np.bool], frame: SourceFrame, palette: UInt8Array
    ) -> SubframeLayout:
        """Choose the rectangle, blending and disposal that update the pixels in `changed`."""
        writer, packed_rgba = self.writer, frame.packed_rgba
        if self.disposed_rect:
            changed = changed.copy()
            changed[self.disposed_rect] = packed_rgba[self.disposed_rect] != 0
        covered, disposes = changed, False
        if (
            not writer.supports_replace
            and frame.next_rgba is not None
            and not frame.next_rgba.all()
        ):
            turns_transparent = (packed_rgba != 0) & (frame.next_rgba == 0)
            covered, disposes = changed | turns_transparent, bool(turns_transparent.any())
        rect = self.full_rect if self.is_blank else Rect.from_mask(covered, self.alignment)
        changed, alphas = changed[rect], palette[:, 3]
        blends = writer.prefers_blending and alphas.min() == 0 and alphas.max() == 255
        if blends and writer.supports_replace:  # blending requires every changed pixel to be opaque
            opaque = packed_rgba[rect] >= _OPAQUE
            blends = not self.is_blank and not (changed > opaque).any()
            # Among dense changes, transparent pixels would only break up runs and glyphs.
            changed = changed | (find_dense_pixels(changed, _DENSE_FRACTION) & opaque)
        if blends:
            return SubframeLayout(rect, changed, int(alphas.argmin()), disposes)
        return SubframeLayout(rect, np.ones_like(changed), None, disposes)

    def add_subframe(self, subframe: Subframe, image: PaletteImage, frame: SourceFrame) -> None:
        """Queue `subframe`, which makes the canvas `image`, or merge it if nothing changes."""
        colors = as_packed_rgba(image.palette * (image.palette[:, 3:] > 0))
        packed_rgba = look_up_colors(image.indices, colors)
        has_disposal = self.disposed_rect or subframe.disposes
        is_duplicate = not has_disposal and np.array_equal(packed_rgba, self.packed_rgba)
        self.packed_rgba, self.is_blank = packed_rgba, frame.duration == 0
        self.disposed_rect = subframe.rect if subframe.disposes or self.is_blank else None
        if self.pending:
            stays_animated = self.frame_count > 1 or frame.next_rgba is not None
            total_duration = add_durations(self.pending[1], frame.duration)
            if is_duplicate and stays_animated and total_duration <= self.writer.max_duration:
                self.pending = self.pending[0], total_duration
                self.merged_count += 1
                return
            self._flush_pending()
        self.pending = subframe, frame.duration
        self.frame_count += frame.duration > 0

    def _flush_pending(self) -> None:
        assert self.pending
        subframe, duration = self.pending
        image, notes = self.format.adapt_image(subframe.image._replace(metadata=self.metadata))
        self.notes |= dict.fromkeys(notes)
        self.writer.add_subframe(subframe._replace(image=image), duration)

    def finish(self) -> bytes:
        """Write the last subframe, and return the complete file."""
        self._flush_pending()
        if self.merged_count:
            counts = f"{self.frame_count + self.merged_count:,} became {self.frame_count:,}"
            self.notes[f"equal frames were merged, so {counts}"] = None
        return self.writer.finish()
