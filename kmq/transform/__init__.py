"""Transforms applied before encoding: frame rate reduction and resizing."""

import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import accumulate, pairwise

from kmq.formats.writer import add_durations
from kmq.image import Animation, RgbaImage
from kmq.options import Options, Resize

_TIME_TOLERANCE = Fraction(1, 1000)  # seconds; many formats store durations in milliseconds


def apply_transforms(image: RgbaImage | Animation, options: Options) -> RgbaImage | Animation:
    """Apply `options.fps` and `options.resize`. Return `image` itself if they change nothing."""
    if options.fps and not isinstance(image, RgbaImage):
        image = limit_frame_rate(image, options.fps)
    if isinstance(options.resize, Resize):
        from kmq.transform.resize import resize_image

        image = resize_image(image, options.resize, options.fit)
    return image


def limit_frame_rate(animation: Animation, fps: Fraction) -> Animation:
    """Keep the frame displayed at each 1/`fps` tick, and the last frame at the last tick."""
    durations = [duration for duration in animation.durations if duration]
    if min(durations[:-1], default=1 / fps) >= 1 / fps - _TIME_TOLERANCE:
        return animation
    *starts, total = accumulate(durations, add_durations, initial=Fraction())
    last_tick = max(0, round(total * fps) - 1)
    index_by_tick = {  # a later frame overwrites an earlier one with the same tick
        min(last_tick, max(0, math.ceil((start - _TIME_TOLERANCE) * fps))): index
        for index, start in enumerate(starts, animation.has_default_image)
    }
    times = [*(tick / fps for tick in index_by_tick), total]
    durations, selected = [end - start for start, end in pairwise(times)], {*index_by_tick.values()}
    if animation.has_default_image:
        durations, selected = [Fraction(), *durations], selected | {0}

    def iter_images() -> Iterator[RgbaImage]:
        if animation.iter_selected_images:
            return animation.iter_selected_images(selected)
        return (image for index, image in enumerate(animation.iter_images()) if index in selected)

    return animation._replace(
        durations=tuple(durations), iter_images=iter_images, iter_selected_images=None
    )
