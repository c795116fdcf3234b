"""The `Result` of `kmq.compress` for an animation."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING

from kmq.animation.lossless import find_global_palette, run_lossless_pass
from kmq.animation.pass_result import PassResult
from kmq.animation.source import FrameSource
from kmq.encode.result import Result
from kmq.formats.reader import read_animation
from kmq.image import Animation, count_index_bits
from kmq.limits import MAX_COLORS
from kmq.metrics.quality_metric import ComparedImages, to_quality
from kmq.options import Options

if TYPE_CHECKING:
    from PIL import Image


class AnimatedResult(Result):
    """Stores the file, not the frames. `palette` and `indices` are those of the first frame."""

    _encoding: PassResult

    def __init__(self, encoding: PassResult, options: Options) -> None:
        color_count, index_bits = encoding.color_count, count_index_bits(encoding.color_count)
        timing = encoding.frame_count, encoding.duration_seconds
        super().__init__(encoding, options.format, encoding.notes, color_count, index_bits, *timing)
        self._effort = options.effort

    def worst_place(self, quality: float) -> float:
        """Return the local quality, which was measured only up to the requested quality."""
        deficit = self._encoding.local_quality_deficit
        return min(quality, to_quality(100 - deficit)) if deficit else quality

    def to_image(self) -> Image.Image:
        from kmq.formats.kmq.image_file import open_animation

        return open_animation(self.to_bytes("kmq"))

    @property
    def _worst_frame(self) -> ComparedImages | None:
        return self._encoding.metrics.worst_frame

    def _encode_file(self, format: str, name: str) -> bytes:
        data = self._encoding.encoded.data
        if format == self._format:
            return data
        options = Options(format=format, effort=self._effort)
        result = transcode_animation(read_animation(io.BytesIO(data)), options)
        self._notes += result.notes
        return result.to_bytes()


def transcode_animation(animation: Animation, options: Options) -> AnimatedResult:
    """Re-encode `animation` losslessly in `options.format`. Each frame must fit a palette."""
    source = FrameSource(animation, options)
    encoding = run_lossless_pass(source, MAX_COLORS, find_global_palette(source, MAX_COLORS))
    assert encoding
    return AnimatedResult(encoding, options)
