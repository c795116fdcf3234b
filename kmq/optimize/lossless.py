"""Recompresses a still PNG of any colour type and depth without changing a sample."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kmq.formats.bits import round_up_bit_depth
from kmq.formats.decoded import DecodedImage
from kmq.formats.png.chunks import GRAY, GRAY_ALPHA, INDEXED, RGB, RGBA, Chunk, Header, join_chunks
from kmq.formats.png.raster import CompressedRaster, Raster, compress_smallest
from kmq.formats.png.rewrite import PngFile
from kmq.formats.png.write import make_header_chunks, make_palette_chunks
from kmq.formats.reader import translate_decoder_errors
from kmq.formats.samples import to_rgba_image
from kmq.image import RgbaImage, count_index_bits
from kmq.optimize.source_file import SourceFile
from kmq.palette.indexing import index_and_sort

_TYPES_BY_CHANNELS = {1: GRAY, 2: GRAY_ALPHA, 3: RGB, 4: RGBA}


def repack_png(source: SourceFile, png: PngFile, keep_layout: bool) -> CompressedRaster:
    """Compress the samples of `source`, whose container is `png`, in their smallest layout.

    With `keep_layout`, they keep their colour type and depth. Indices and their palette always
    stay as they are, since a program may depend on them.
    """
    raster = _build_raster(source.read_samples(), png.header)
    source.release_samples()
    rasters = [raster] if keep_layout else _list_layouts(raster, png)
    return compress_smallest(rasters, source.options.effort, source.pass_cache.deflate_rows)


def encode_lossless_png(image: RgbaImage, effort: str) -> bytes:
    """Return the smallest lossless PNG of `image`, which has no source file."""
    chunks = make_header_chunks(image.width, image.height, 8, None, image.metadata)
    chunks += [Chunk(b"IDAT", b""), Chunk(b"IEND", b"")]
    empty = PngFile.parse(io.BytesIO(join_chunks(chunks)))
    compressed = compress_smallest(_list_layouts(Raster(image.pixels, 8, RGBA), empty), effort)
    return empty.replace_samples(compressed, add_marker=False).data


def _build_raster(decoded: DecodedImage, header: Header) -> Raster:
    """Copy the decoded strips or Adam7 passes into one array of stored samples."""
    shape = header.height, header.width, header.bits_per_pixel // header.depth
    samples = np.empty(shape, ">u2" if header.depth == 16 else np.uint8)
    with translate_decoder_errors("png"):
        for piece, left, top, dx, dy in decoded.tiles:
            samples[top::dy, left::dx][: len(piece)] = piece
    names = (name for name in (b"PLTE", b"tRNS") if name in decoded.chunks)
    palette = tuple(Chunk(name, decoded.chunks[name]) for name in names)
    return Raster(samples, header.depth, header.color_type, palette)


def _list_layouts(raster: Raster, source: PngFile) -> list[Raster]:
    """Return the equivalent colour types and depths of `raster` that may be smallest."""
    if raster.color_type == INDEXED:
        return _list_index_depths(raster)
    if raster.depth < 8 or any(chunk.name == b"tRNS" for chunk in raster.palette):
        return [raster]
    # A profile is either for grey or for colour, and a palette counts as colour.
    samples = _drop_opaque_alpha(_reduce_16_bit(raster.samples))
    samples = samples if b"iCCP" in source.names else _reduce_to_gray(samples)
    truecolor_or_gray = Raster(samples, 8 * samples.itemsize, _TYPES_BY_CHANNELS[samples.shape[2]])
    if truecolor_or_gray.depth == 16 or source.has_gray_profile:
        return [truecolor_or_gray]
    low_depth_layouts = _list_low_depth_layouts(truecolor_or_gray)
    return [truecolor_or_gray, *low_depth_layouts, *_list_indexed_layouts(samples)]


def _reduce_16_bit(samples: NDArray[Any]) -> NDArray[Any]:
    """Return 8-bit samples if the two bytes of every 16-bit sample are equal."""
    if samples.itemsize == 1:
        return samples
    high, low = samples.view(np.uint8)[..., ::2], samples.view(np.uint8)[..., 1::2]
    return high if np.array_equal(high, low) else samples


def _drop_opaque_alpha(samples: NDArray[Any]) -> NDArray[Any]:
    has_alpha = samples.shape[2] in (2, 4)
    opaque = has_alpha and samples[..., -1].min() == np.iinfo(samples.dtype).max
    return samples[..., :-1] if opaque else samples


def _reduce_to_gray(samples: NDArray[Any]) -> NDArray[Any]:
    if samples.shape[2] < 3:
        return samples
    red, green, blue = (samples[..., channel] for channel in range(3))
    return samples[..., 2:] if np.array_equal(red, green) and np.array_equal(red, blue) else samples


def _list_low_depth_layouts(raster: Raster) -> list[Raster]:
    """Return a grey `raster` at 1, 2 or 4 bits, if that depth represents all its values."""
    if raster.color_type == GRAY:
        for depth in 1, 2, 4:
            step = 255 // (2**depth - 1)
            if not (raster.samples % step).any():
                return [Raster(raster.samples // step, depth, GRAY)]
    return []


def _list_indexed_layouts(samples: NDArray[Any]) -> list[Raster]:
    """Return the indexed forms of `samples`, or none if they have over 256 colours."""
    rgba_image = to_rgba_image(DecodedImage.from_samples(samples), keep_hidden=True)
    if (image := index_and_sort(rgba_image)) is None:
        return []
    palette = tuple(make_palette_chunks(image.palette))
    return _list_index_depths(Raster(image.indices[..., None], 8, INDEXED, palette))


def _list_index_depths(raster: Raster) -> list[Raster]:
    """Return `raster` at the lowest depth and at 8 bits, where deflate may find more matches."""
    entry_count = max(len(raster.palette[0].body) // 3, int(raster.samples.max()) + 1)
    depths = {min(8, round_up_bit_depth(count_index_bits(entry_count))), 8}
    return [raster._replace(depth=depth) for depth in sorted(depths)]
