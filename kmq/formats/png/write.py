"""Encodes indexed PNG, and APNG (indexed if all frames share a palette, otherwise RGBA)."""

import zlib
from fractions import Fraction

import numpy as np
from deflate import adler32, zlib_compress

from kmq.arrays import UInt8Array, UInt32Array
from kmq.formats.bits import round_up_bit_depth
from kmq.formats.deflate.blocks import write_blocks
from kmq.formats.deflate.parse import find_optimal_tokens
from kmq.formats.png import chunks as png
from kmq.formats.png.chunks import INDEXED, RGBA, Chunk, Header, join_chunks
from kmq.formats.png.raster import Raster, RowLayout, rank_layouts
from kmq.formats.writer import AnimationWriter, OutputFormat, WriteOptions
from kmq.image import Animation, Metadata, PaletteImage, Subframe
from kmq.parallel import map_threads, split_into_strips

_ZLIB_HEADER = b"\x78\xda"  # deflate with a 32 KiB window
_ADLER_MODULUS = 65521
_WINDOW_BYTES = 1 << 15
_STRIP_PIXELS = 1 << 20
_NO_HINTS = np.zeros(1, np.uint32)
_TINY_IMAGE_PIXELS = 64 * 64  # libdeflate's level 12 is fast here, and fixed Huffman may win
_SPARSE_BITS_PER_PIXEL = 0.5  # above this, the layout that the remapper assumed is best
_MAX_DELAY_TERM = 0xFFFF  # limit on the numerator and denominator of a frame delay
_Strip = tuple[slice, UInt32Array]  # a range of rows and its deflate tokens


def encode(image: PaletteImage, options: WriteOptions) -> bytes:
    depth, pixel_data = _compress_pixel_data(image, options.effort)
    chunks = make_header_chunks(image.width, image.height, depth, image.palette, image.metadata)
    return join_chunks([*chunks, Chunk(b"IDAT", pixel_data), Chunk(b"IEND", b"")])


def make_header_chunks(
    width: int, height: int, depth: int, palette: UInt8Array | None, metadata: Metadata
) -> list[Chunk]:
    """Return the chunks that precede IDAT. The colour type is RGBA if `palette` is None."""
    chunks = [Header(width, height, depth, RGBA if palette is None else INDEXED).to_chunk()]
    if metadata.profile:
        chunks.append(Chunk(b"iCCP", b"ICC\0\0" + zlib.compress(metadata.profile, 9)))
    chunks += [Chunk(*chunk) for chunk in metadata.chunks.items()]
    return chunks if palette is None else chunks + make_palette_chunks(palette)


def make_palette_chunks(palette: UInt8Array) -> list[Chunk]:
    """Return the PLTE chunk of an RGBA `palette`, and a tRNS chunk unless it is opaque."""
    colors = Chunk(b"PLTE", palette[:, :3].tobytes())
    alphas = palette[:, 3].tobytes().rstrip(b"\xff")
    return [colors, Chunk(b"tRNS", alphas)] if alphas else [colors]


def _deflate_indices(image: PaletteImage, effort: str) -> bytes:
    """Return the zlib stream of the unfiltered rows of `image`, at 8 bits per index."""
    return _deflate(RowLayout(_make_raster(image, 8), "none"), effort, _get_token_strips(image))


def _get_token_strips(image: PaletteImage) -> list[_Strip]:
    """Return the strips and tokens that the remapper produced, if it optimized for deflate."""
    hints = image.parse_hints
    return hints.strips if hints and hints.cost_model == "deflate" else []


def _make_raster(image: PaletteImage, depth: int) -> Raster:
    return Raster(image.indices[..., None], depth, INDEXED)


def _compress_pixel_data(image: PaletteImage, effort: str) -> tuple[int, bytes]:
    """Return the bit depth and zlib stream of the smallest layout that `effort` tries."""
    candidates, strategies = [], ["none", "pairs"]
    if has_tokens := bool(_get_token_strips(image)):
        candidates.append((8, _deflate_indices(image, effort)))
        is_sparse = 8 * len(candidates[0][1]) < _SPARSE_BITS_PER_PIXEL * image.indices.size
        if effort == "fast" or not (is_sparse or effort == "max"):
            return candidates[0]
    if effort != "max" and (has_tokens or image.indices.size <= _TINY_IMAGE_PIXELS):
        strategies = ["none"]  # filters help only on gradients of indices
    depths = sorted({round_up_bit_depth(image.bits_per_index), 8})
    layouts = rank_layouts([_make_raster(image, depth) for depth in depths], strategies)
    for layout in layouts[: 2 if effort == "max" else 1]:
        if not (has_tokens and (layout.raster.depth, layout.strategy) == (8, "none")):
            candidates.append((layout.raster.depth, _deflate(layout, effort, [])))
    return min(candidates, key=lambda candidate: len(candidate[1]))


def _deflate(layout: RowLayout, effort: str, strips: list[_Strip]) -> bytes:
    """Return the zlib stream of `layout`. `strips` has the remapper's tokens, or is empty."""
    height, width, _ = layout.raster.samples.shape
    if effort == "fast" and not strips:
        return bytes(zlib_compress(layout.get_rows().data, 6))
    if height * width <= _TINY_IMAGE_PIXELS and effort != "fast":
        return bytes(zlib_compress(layout.get_rows().data, 12))

    def encode_strip(strip: _Strip) -> tuple[bytes, int, int]:
        """Return the strip's deflate blocks, and the Adler-32 and length of its input."""
        rows, tokens = strip
        # Prepend a window of rows, minus the first, which is filtered without its prior row.
        first_row = max(0, rows.start - 2 - _WINDOW_BYTES * 8 // (width * layout.raster.depth))
        scanlines = layout.get_rows(slice(first_row, rows.stop))[first_row > 0 :]
        data, start = scanlines.ravel(), scanlines[: rows.start - rows.stop].size
        if effort != "fast":
            tokens = find_optimal_tokens(data, start, tokens, high_effort=effort == "max")
        blocks = write_blocks(data, start, tokens, is_final=rows.stop == height)
        return blocks, adler32(data[start:].data), len(data) - start

    if not strips:
        strips = [(rows, _NO_HINTS) for rows in split_into_strips((height, width), _STRIP_PIXELS)]
    parts, checksum = [_ZLIB_HEADER], 1
    for blocks, strip_checksum, length in map_threads(encode_strip, strips):
        parts.append(blocks)
        checksum = _combine_adler32(checksum, strip_checksum, length)  # so no rows are retained
    return b"".join([*parts, checksum.to_bytes(4)])


def _combine_adler32(first: int, second: int, second_length: int) -> int:
    """Return the Adler-32 (RFC 1950) of two concatenated buffers from the checksum of each."""
    carry = (first & 0xFFFF) - 1
    low = (carry + (second & 0xFFFF)) % _ADLER_MODULUS
    high = ((first >> 16) + (second >> 16) + second_length * carry) % _ADLER_MODULUS
    return high << 16 | low


class ApngWriter(AnimationWriter):
    name = "APNG"
    supports_default_image = True
    supports_local_palette = False

    def __init__(self, animation: Animation, options: WriteOptions, shared_palette: bool) -> None:
        super().__init__(animation, options, shared_palette)
        self.sequence_number = self.frame_count = 0

    def add_subframe(self, subframe: Subframe, duration: Fraction) -> None:
        is_first = not self.encoded_frames
        if duration:
            delay = duration.limit_denominator(_MAX_DELAY_TERM // (int(duration) + 1))
            left, top, width, height = subframe.rect.bounds
            ratio, operations = delay.as_integer_ratio(), (subframe.disposes, subframe.blends)
            control = png.FrameControl(width, height, left, top, *ratio, *operations)
            self._add_sequenced(b"fcTL", png.FRAME_CONTROL.pack(*control))
            self.frame_count += 1
        image = subframe.image
        self.palette = image.palette
        if not self.shared_palette:  # deflate an RGBA row as an index row of four times the width
            samples = image.palette[image.indices].reshape(image.height, -1)
            image = image._replace(indices=samples, parse_hints=None)
        data = _deflate_indices(image, self.options.effort)
        if is_first:
            self._add_chunk(b"IDAT", data)
        else:
            self._add_sequenced(b"fdAT", data)

    def _add_sequenced(self, name: bytes, body: bytes) -> None:
        self._add_chunk(name, self.sequence_number.to_bytes(4) + body)
        self.sequence_number += 1

    def _add_chunk(self, name: bytes, body: bytes) -> None:
        self.append_frame(join_chunks([Chunk(name, body)]).removeprefix(png.SIGNATURE))

    def finish(self) -> bytes:
        width, height, _, play_count, metadata, *_ = self.animation
        palette = self.palette if self.shared_palette else None
        animation_control = Chunk(b"acTL", self.frame_count.to_bytes(4) + play_count.to_bytes(4))
        header_chunks = make_header_chunks(width, height, 8, palette, metadata)
        self._add_chunk(b"IEND", b"")
        return b"".join([join_chunks([*header_chunks, animation_control]), *self.encoded_frames])


FORMAT = OutputFormat("png", (".png",), encode, supports_light_levels=True)
ANIMATION_WRITER = ApngWriter
