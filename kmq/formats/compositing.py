"""Composites the subframes of an animation onto its canvas, as browsers do."""

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np

from kmq.arrays import UInt32Array
from kmq.formats.decoded import DecodedImage, SampleTile
from kmq.formats.samples import make_frame, to_rgba_image
from kmq.image import Animation, Rect, RgbaImage, as_packed_rgba, from_packed_rgba

Disposal = Literal["keep", "clear", "restore"]


class Layer(NamedTuple):
    decoded: DecodedImage
    left: int
    top: int
    blends: bool
    disposal: Disposal


def to_browser_duration(seconds: Fraction) -> Fraction:
    """Return the duration that browsers use: 100 ms for any of 10 ms or less."""
    return seconds if seconds >= Fraction(11, 1000) else Fraction(1, 10)


def composite_layers(
    canvas: DecodedImage,
    durations: Sequence[Fraction],
    play_count: int,
    iter_layers: Callable[[], Iterator[Layer]],
) -> Animation:
    """Return `iter_layers` composited, with the size, orientation and metadata of `canvas`."""
    probe = to_rgba_image(canvas._replace(width=1, height=1, tiles=[]))

    def iter_images() -> Iterator[RgbaImage]:
        """Yield the oriented (height, width, 4) canvas after each layer, before its disposal."""
        packed = np.zeros((canvas.height, canvas.width), np.uint32)
        for decoded, left, top, blends, disposal in iter_layers():
            image = to_rgba_image(decoded, orient=False)
            rect = Rect.from_bounds(left, top, decoded.width, decoded.height)
            previous, packed = packed, packed.copy()
            _composite(packed[rect], as_packed_rgba(image.pixels), blends)
            pixels = from_packed_rgba(packed)
            if canvas.orientation > 1:
                stored = DecodedImage(canvas.width, canvas.height, [SampleTile(pixels)], "RGB")
                pixels = to_rgba_image(stored._replace(orientation=canvas.orientation)).pixels
            yield make_frame(image._replace(pixels=pixels), probe.metadata)
            if disposal == "restore":
                packed = previous
            elif disposal == "clear":
                packed = packed.copy()
                packed[rect] = 0

    width, height = (canvas.width, canvas.height)[:: -1 if canvas.orientation > 4 else 1]
    return Animation(width, height, tuple(durations), play_count, probe.metadata, iter_images)


def _composite(target: UInt32Array, source: UInt32Array, blends: bool) -> None:
    """Copy packed RGBA `source` onto `target`, or alpha-composite it if `blends`."""
    from PIL import Image

    source = source[: target.shape[0], : target.shape[1]]  # clip to the canvas
    if not blends:
        target[:] = source
        return
    opaque = source >= 0xFF000000
    if np.count_nonzero(opaque) == np.count_nonzero(source):
        np.copyto(target, source, where=opaque)
    else:
        below, above = (Image.fromarray(from_packed_rgba(packed)) for packed in (target, source))
        target[:] = as_packed_rgba(np.asarray(Image.alpha_composite(below, above)))
