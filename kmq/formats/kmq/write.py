"""Encodes .kmq still images and animations."""

from fractions import Fraction

import numpy as np

from kmq.arrays import UInt8Array
from kmq.color import LUMA
from kmq.formats.kmq import container
from kmq.formats.kmq.read import NEW_DURATION, NEW_PALETTE, SHIFTED, FrameState
from kmq.formats.writer import AnimationWriter, OutputFormat, WriteOptions
from kmq.image import PaletteImage, Subframe

_MIN_CHANGED_PIXELS = 1000  # with fewer, shift estimation is not worth its time
_MAX_CROP_SIDE = 512  # of the central crop that is correlated
_MIN_PEAK = 8  # standard deviations; noise alone reaches about 5


def _estimate_shift(
    palette: UInt8Array, previous: UInt8Array, current: UInt8Array
) -> tuple[int, int]:
    """Return the (dx, dy) between two index planes by phase correlation; (0, 0) if no peak."""
    sides = [min(_MAX_CROP_SIDE, side // 16 * 16) for side in current.shape]  # fast FFT sizes
    top, left = (np.array(current.shape) - sides) // 2
    crop = np.s_[top : top + sides[0], left : left + sides[1]]
    changed = previous[crop] != current[crop]
    if np.count_nonzero(changed) < _MIN_CHANGED_PIXELS:
        return 0, 0
    luma = (palette[:, :3] @ LUMA * palette[:, 3]).astype(np.float32)
    previous_fft, current_fft = (
        np.fft.rfft2((plane - plane.mean()) * changed)
        for plane in (luma[previous[crop]], luma[current[crop]])
    )
    cross_power = current_fft * previous_fft.conj()
    correlation = np.fft.irfft2(cross_power / (np.abs(cross_power) + 1), sides)
    correlation[0, 0] = 0
    if correlation.max() < _MIN_PEAK * correlation.std() or not correlation.any():
        return 0, 0
    peak = np.unravel_index(correlation.argmax(), sides)
    dy, dx = (int((i + side // 2) % side - side // 2) for i, side in zip(peak, sides, strict=True))
    return dx, dy


def _encode_varints(*values: int) -> bytes:
    """Return `values` as unsigned LEB128 integers."""
    data = bytearray()
    for value in values:
        while value > 127:
            data.append(128 | value & 127)
            value >>= 7
        data.append(value)
    return bytes(data)


def _write(image: PaletteImage, options: WriteOptions) -> bytes:
    return container.encode(image, options.packed)


class KmqAnimationWriter(AnimationWriter):
    name = ".kmq"
    supports_default_image = True
    prefers_blending = False
    duration = Fraction()  # of the previous frame

    def add_subframe(self, subframe: Subframe, duration: Fraction) -> None:
        """Encode `subframe`, with its `duration` in seconds and its palette if they changed."""
        image, rect = subframe.image, subframe.rect
        palette = image.palette
        if not self.encoded_frames:
            self.first_palette = palette
            self.state = FrameState(*self.animation[:2], palette, is_decoding=False)
        flags, fields = 0, b""
        if duration != self.duration:
            flags, fields = NEW_DURATION, _encode_varints(*duration.as_integer_ratio())
        if not np.array_equal(palette, previous := self.state.palette):
            kept_count = len(previous) * np.array_equal(palette[: len(previous)], previous)
            flags |= NEW_PALETTE
            added = palette[kept_count:]
            fields += _encode_varints(kept_count, len(added)) + added.tobytes()
        self.state.set_palette(palette)
        self.duration = duration
        if self.options.packed:
            stream = container.pack_indices(image)
        else:
            dx, dy = _estimate_shift(palette, self.state.coder.canvas[rect], image.indices)
            shift = dx % self.animation.width, dy % self.animation.height
            stream = self.state.coder.encode(rect, shift, image.indices)
            if any(shift):
                flags, fields = flags | SHIFTED, fields + _encode_varints(*shift)
        fields += _encode_varints(*rect.bounds, len(stream))
        self.append_frame(bytes([flags]) + fields + stream)

    def finish(self) -> bytes:
        animation = self.animation
        shape = animation.height, animation.width
        stub = PaletteImage(self.first_palette, np.broadcast_to(0, shape), animation.metadata)
        coding = container.CODING_PACKED if self.options.packed else container.CODING_CONTEXT
        counts = _encode_varints(len(self.encoded_frames), animation.play_count)
        body = b"".join([counts, *self.encoded_frames])
        return container.build_file(stub, container.VERSION_ANIMATED, coding, body)


FORMAT = OutputFormat("kmq", (".kmq",), _write, cost_model="context", supports_packing=True)
ANIMATION_WRITER = KmqAnimationWriter
