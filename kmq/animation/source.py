"""An animation's decoded frames, with timing, colour space and alpha fitted to the output."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from kmq.arrays import UInt32Array
from kmq.encode.transparency import fit_transparency
from kmq.formats import get_format
from kmq.formats.writer import get_animation_writer
from kmq.image import Animation, RgbaImage, as_packed_rgba
from kmq.options import Options
from kmq.palette.pixel_statistics import ImageStats
from kmq.parallel import read_ahead, report_progress
from kmq.srgb import convert_image_to_srgb


class SourceFrame(NamedTuple):
    image: RgbaImage  # with its original alpha
    duration: Fraction
    packed_rgba: UInt32Array  # with alpha reduced to what the output supports
    next_rgba: UInt32Array | None = None  # the next frame's `packed_rgba`


class FrameSource:
    """An iterable of frames. Each iteration decodes them again."""

    def __init__(self, animation: Animation, options: Options) -> None:
        get_format(options.format).check_dimensions(animation.width, animation.height)
        self.writer, self.options = get_animation_writer(options.format), options
        if options.srgb:
            sample = RgbaImage(np.zeros((1, 1, 4), np.uint8), animation.metadata)
            animation = animation._replace(metadata=convert_image_to_srgb(sample).metadata)
        self.animation = self.writer.quantize_durations(animation)
        self.decoding_notes: dict[str, None] = {}  # ordered sets of the losses so far
        self.alpha_notes: dict[str, None] = {}

    def __iter__(self) -> Iterator[SourceFrame]:
        pairs = pairwise(chain(read_ahead(self._decode_frames()), [None]))
        for frame_number, (frame, next_frame) in enumerate(pairs, 1):
            assert frame
            report_progress(frame_number, len(self.animation.durations))
            yield frame._replace(next_rgba=next_frame.packed_rgba) if next_frame else frame

    def _decode_frames(self) -> Iterator[SourceFrame]:
        for image, duration in self.animation.iter_frames():
            image = convert_image_to_srgb(image) if self.options.srgb else image
            stats = ImageStats.from_pixels(image.pixels)
            fitted, notes = fit_transparency(image, stats, self.options)
            self.decoding_notes |= dict.fromkeys(image.notes)
            self.alpha_notes |= dict.fromkeys(notes)
            yield SourceFrame(image, duration, as_packed_rgba(fitted.pixels))
