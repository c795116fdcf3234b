"""Writes still and animated GIFs."""

import struct
from fractions import Fraction

import numpy as np

from kmq.arrays import UInt8Array
from kmq.color import threshold_alpha
from kmq.formats.gif.lzw import compress
from kmq.formats.gif.read import APPLICATION, CONTROL, END, EXTENSION, HAS_PALETTE, IMAGE
from kmq.formats.writer import AnimationWriter, OutputFormat, WriteOptions
from kmq.image import PaletteImage, Subframe, count_index_bits
from kmq.pixel_kernels import count_index_usage, renumber_indices

_COLOR_RESOLUTION_8_BITS = 0x70
_MAX_BLOCK_BYTES = 255
_MAX_SAVING = 0.3  # the fraction of a subframe that shorter codes can save
_DISPOSE_NONE, _DISPOSE_BACKGROUND = 1, 2


def _merge_transparent_entries(image: PaletteImage) -> tuple[PaletteImage, int | None]:
    """Map all transparent entries to the first, and return the image and that index or None."""
    transparent = np.flatnonzero(threshold_alpha(image.palette)[:, 3] == 0)
    if len(transparent) > 1:
        index_map = np.arange(image.color_count, dtype=np.uint8)
        index_map[transparent] = transparent[0]
        image = image._replace(indices=index_map[image.indices])
    return image, int(transparent[0]) if len(transparent) else None


def _encode_header(width: int, height: int, palette: UInt8Array) -> bytes:
    flags, table = _encode_color_table(palette)
    flags |= _COLOR_RESOLUTION_8_BITS
    return struct.pack("<6sHHB2x", b"GIF89a", width, height, flags) + table


def _encode_control(transparent: int | None, disposal: int = 0, centiseconds: int = 0) -> bytes:
    """Return a graphic control extension. `transparent` is a palette index."""
    flags = disposal << 2 | (transparent is not None)
    return struct.pack("<ccBBHBx", EXTENSION, CONTROL, 4, flags, centiseconds, transparent or 0)


def encode_application_extension(name: bytes, data: bytes = b"") -> bytes:
    return EXTENSION + APPLICATION + bytes([len(name)]) + name + _encode_sub_blocks(data)


def _encode_image(
    image: PaletteImage, left: int = 0, top: int = 0, is_local: bool = False
) -> bytes:
    """Return the descriptor, the colour table if `is_local`, and the LZW data of `image`."""
    flags, table = _encode_color_table(image.palette) if is_local else (0, b"")
    lengths = np.zeros(0, np.uint32)
    if image.parse_hints and image.parse_hints.cost_model == "lzw":
        lengths = np.concatenate([hints for _, hints in image.parse_hints.strips])
    root_bits = max(2, int(image.indices.max()).bit_length())
    stream = compress(image.indices.ravel(), root_bits, lengths).tobytes()
    descriptor = struct.pack("<c4HB", IMAGE, left, top, image.width, image.height, flags)
    return b"".join([descriptor, table, bytes([root_bits]), _encode_sub_blocks(stream)])


def _encode_color_table(palette: UInt8Array) -> tuple[int, bytes]:
    """Return the descriptor flags and the RGB table, padded to a power of two entries."""
    bits = count_index_bits(len(palette))
    return HAS_PALETTE | bits - 1, palette[:, :3].tobytes().ljust(3 << bits, b"\0")


def _encode_sub_blocks(data: bytes) -> bytes:
    blocks = (data[i : i + _MAX_BLOCK_BYTES] for i in range(0, len(data), _MAX_BLOCK_BYTES))
    return b"".join(bytes([len(block)]) + block for block in blocks) + b"\0"


def _write(image: PaletteImage, _options: WriteOptions) -> bytes:
    image, transparent = _merge_transparent_entries(image)
    control = b"" if transparent is None else _encode_control(transparent)
    header = _encode_header(image.width, image.height, image.palette)
    return b"".join([header, control, _encode_image(image), END])


FORMAT = OutputFormat(
    "gif",
    (".gif",),
    _write,
    cost_model="lzw",
    max_side=65535,
    supports_partial_alpha=False,
    supports_profile=False,
    supports_color_chunks=False,
    supports_dpi=False,
)


class GifAnimationWriter(AnimationWriter):
    name = "GIF"
    time_unit = Fraction(1, 100)
    min_duration = Fraction(2, 100)
    max_duration = 650
    max_play_count = 1 << 16
    supports_replace = False
    palette = np.zeros((0, 4), np.uint8)  # the global colour table so far

    def add_subframe(self, subframe: Subframe, duration: Fraction) -> None:
        """Encode `subframe` for `duration` seconds, with a local colour table if smaller."""

        def encode_frame(image: PaletteImage, is_local: bool) -> bytes:
            image, transparent = _merge_transparent_entries(image)
            disposal = _DISPOSE_BACKGROUND if subframe.disposes else _DISPOSE_NONE
            control = _encode_control(transparent, disposal, int(100 * duration))
            return control + _encode_image(image, *subframe.rect.bounds[:2], is_local)

        # Fewer colours give shorter codes, which can outweigh the cost of a local colour table.
        compact = _remove_unused_entries(subframe.image)
        candidates = []
        if np.array_equal(subframe.image.palette[: len(self.palette)], self.palette):
            self.palette = subframe.image.palette
            candidates.append(encode_frame(subframe.image, False))
        if not candidates or 3 * compact.color_count < _MAX_SAVING * len(candidates[0]):
            candidates.append(encode_frame(compact, True))
        self.append_frame(min(candidates, key=len))

    def finish(self) -> bytes:
        animation = self.animation
        loop_count = max(0, animation.play_count - 1).to_bytes(2, "little")
        loop = b""
        if animation.play_count != 1:
            loop = encode_application_extension(b"NETSCAPE2.0", b"\1" + loop_count)
        header = _encode_header(animation.width, animation.height, self.palette)
        return b"".join([header, loop, *self.encoded_frames, END])


ANIMATION_WRITER = GifAnimationWriter


def _remove_unused_entries(image: PaletteImage) -> PaletteImage:
    """Drop unused entries except transparent ones, without which some viewers dispose to opaque."""
    used = (image.palette[:, 3] == 0) | (count_index_usage(image.indices, image.color_count) > 0)
    indices = image.indices.copy()
    renumber_indices(indices, (np.cumsum(used) - 1).astype(np.uint8))
    return image._replace(palette=image.palette[used], indices=indices)
