"""Reads a single-page TIFF of any depth, layout and compression with tifffile."""

import logging
import math
import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage, TiffPages

from kmq.errors import ReadError
from kmq.formats import profiles
from kmq.formats.decoded import (
    COLOR_CHANNELS,
    TILE_BYTES,
    ColorModel,
    DecodedImage,
    SampleTile,
    get_file_size,
    get_sample_range,
    make_dpi_chunks,
    make_multi_frame_error,
    make_palette,
    make_truncation_error,
)
from kmq.formats.exif import compute_dpi, is_adobe_rgb, resolve_orientation
from kmq.formats.reader import RAW_TAGS, make_unsupported_error
from kmq.formats.samples import format_depth_note
from kmq.limits import MAX_COLORS, MAX_PIXELS, check_image_size

# tifffile's warnings would otherwise go to standard error.
_LOGGER = logging.getLogger("tifffile")
_LOGGER.addHandler(logging.NullHandler())

_MODELS: dict[int, ColorModel] = {
    PHOTOMETRIC.MINISWHITE: "grey",
    PHOTOMETRIC.MINISBLACK: "grey",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.PALETTE: "indexed",
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.YCBCR: "RGB",
    PHOTOMETRIC.CIELAB: "Lab",
    PHOTOMETRIC.ICCLAB: "Lab",
}
_SENSOR_MODELS = (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)
# The private compressions of Sony, Epson, Samsung, Nikon, Kodak and Pentax.
_SENSOR_COMPRESSIONS = (32767, 32769, 32770, 32772, 34713, 65000, 65535)
_MAX_CHANNELS = 64


def read_size(file: IO[bytes]) -> tuple[int, int]:
    page = _get_single_page(file)
    return page.imagewidth, page.imagelength


def decode(file: IO[bytes]) -> DecodedImage:
    """Validate the single page of `file`, and return its colour and alpha samples as tiles."""
    file_size = get_file_size(file)
    page = _get_single_page(file)
    _validate_page(page, file_size)
    model, get_tag = _MODELS[page.photometric], page.tags.valueof
    color_channels = COLOR_CHANNELS[model]
    alpha = _find_alpha_channel(page, color_channels)
    channels = list(range(color_channels)) + ([] if alpha is None else [alpha])
    profile = page.iccprofile or profiles.resolve_profile(b"", _is_tagged_adobe_rgb(page, file))
    xmp = value if isinstance(value := get_tag("XMP"), bytes) else b""
    decoded = DecodedImage(
        page.imagewidth,
        page.imagelength,
        _iter_tiles(page, channels, file),
        model,
        sample_range=get_sample_range(page.sampleformat, page.bitspersample),
        inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
        premultiplied=alpha is not None and EXTRASAMPLE.ASSOCALPHA in page.extrasamples,
        profile=bytes(profile),
        chunks=make_dpi_chunks(_get_dpi(page)),
        orientation=resolve_orientation(get_tag("Orientation"), xmp),
        notes=("extra channels were dropped",) if page.samplesperpixel > len(channels) else (),
    )
    if page.compression == COMPRESSION.OJPEG or (
        page.photometric == PHOTOMETRIC.YCBCR
        and (page.compression != COMPRESSION.JPEG or page.shaped[0] > 1)
    ):
        return _decode_ycbcr(decoded, page, file)
    if model == "indexed":
        return _apply_palette(decoded, np.asarray(page.colormap).T)
    return _convert_lab(decoded, page) if model == "Lab" else decoded


def _get_single_page(file: IO[bytes]) -> TiffPage:
    """Return the single page of `file`. Reduced-resolution copies and masks are not pages."""
    tiff = TiffFile(file, name="image.tif")
    first = tiff.pages.first
    children = [child.aspage() for child in TiffPages(first)] if first.subifds else []
    pages = []
    for frame in tiff.pages:
        page = frame.aspage()
        if any(_is_camera_raw(candidate) for candidate in (page, *children)):
            raise make_unsupported_error("camera raw")
        if not page.is_reduced and not page.is_mask:
            pages.append(page)
        if len(pages) > 1:
            raise make_multi_frame_error(pages=True)
    return pages[0] if pages else max([first, *children], key=lambda page: page.imagewidth)


def _is_camera_raw(page: TiffPage) -> bool:
    return (
        page.photometric in _SENSOR_MODELS
        or page.compression in _SENSOR_COMPRESSIONS
        or any(code in page.tags for code in RAW_TAGS)
    )


def _validate_page(page: TiffPage, file_size: int) -> None:
    """Raise `ReadError` if `page` is too large, unsupported or truncated."""
    check_image_size(page.imagewidth, page.imagelength)
    if page.is_tiled:
        check_image_size(page.tilewidth, page.tilelength)
    if page.imagedepth > 1:
        raise make_multi_frame_error(pages=True)
    model = _MODELS.get(page.photometric)
    if (
        model is None
        or page.dtype is None
        or page.dtype.kind not in "biuf"
        or not isinstance(page.bitspersample, int)
        or not COLOR_CHANNELS[model] <= page.samplesperpixel <= _MAX_CHANNELS
        or page.size > 8 * MAX_PIXELS
    ):
        raise ReadError("the TIFF file is damaged, or its sample format is not supported")
    # tifffile would silently fill in missing strips.
    ends = [*map(operator.add, page.dataoffsets, page.databytecounts)]
    if len(ends) < math.prod(page.chunked) or max(ends) > file_size or not any(page.databytecounts):
        raise make_truncation_error("TIFF")


def _get_dpi(page: TiffPage) -> tuple[float, float] | None:
    fractions = (page.tags.valueof(f"{axis}Resolution") for axis in "XY")
    x, y = (f[0] / f[1] if isinstance(f, tuple) and f[1] else f for f in fractions)
    return compute_dpi(x, y, page.tags.valueof("ResolutionUnit", 2))


def _is_tagged_adobe_rgb(page: TiffPage, file: IO[bytes]) -> bool:
    camera, index = page.tags.valueof("ExifTag"), None
    if not isinstance(camera, dict):
        return False
    if isinstance(directory := camera.get("InteroperabilityTag"), int):
        file.seek(directory + 10)  # tifffile skips this IFD; the index is its first value
        index = file.read(3).decode("latin-1")
    return is_adobe_rgb(camera.get("ColorSpace"), index)


def _find_alpha_channel(page: TiffPage, color_channels: int) -> int | None:
    if not page.extrasamples:  # a fourth channel beside RGB is often not declared
        undeclared = page.photometric == PHOTOMETRIC.RGB and page.samplesperpixel == 4
        return color_channels if undeclared else None
    first = max(color_channels, page.samplesperpixel - len(page.extrasamples))
    kinds = zip(range(first, page.samplesperpixel), page.extrasamples, strict=False)
    return next((index for index, kind in kinds if kind != EXTRASAMPLE.UNSPECIFIED), None)


def _iter_tiles(page: TiffPage, channels: list[int], file: IO[bytes]) -> Iterator[SampleTile]:
    """Yield each segment, cropped to the image and reduced to `channels`."""
    with _raise_on_truncation():
        for samples, left, top in _iter_segments(page, file):
            cropped = samples[: page.imagelength - top, : page.imagewidth - left]
            cropped = cropped.view(np.uint8) if cropped.dtype == bool else cropped
            cropped = cropped if cropped.shape[2] == len(channels) else cropped[..., channels]
            yield SampleTile(cropped, left, top)


def _iter_segments(page: TiffPage, file: IO[bytes]) -> Iterator[tuple[NDArray[Any], int, int]]:
    """Yield (samples, left, top) for each strip or tile, or once for a planar image."""
    if page.shaped[0] == 1:
        segments = page.segments(maxworkers=1, buffersize=TILE_BYTES)
        for samples, (_, _, top, left, _), shape in segments:
            yield (np.zeros(shape, page.dtype) if samples is None else samples)[0], left, top
    elif page.compression == COMPRESSION.JPEG:
        yield _decode_jpeg_planes(page, file).transpose(1, 2, 0), 0, 0
    else:
        yield page.asarray(squeeze=False, maxworkers=1)[:, 0, :, :, 0].transpose(1, 2, 0), 0, 0


@contextmanager
def _raise_on_truncation() -> Iterator[None]:
    """Raise on a truncated strip, which newer versions of tifffile pad and only log."""
    thread = threading.get_ident()

    def check_record(record: logging.LogRecord) -> bool:
        if threading.get_ident() == thread and "truncated" in record.getMessage():
            raise make_truncation_error("TIFF")
        return True

    _LOGGER.addFilter(check_record)
    try:
        yield
    finally:
        _LOGGER.removeFilter(check_record)


def _decode_jpeg_planes(page: TiffPage, file: IO[bytes]) -> NDArray[Any]:
    """Decode planar JPEG. Each strip is a grey JPEG, which tifffile would decode as RGB."""
    from imagecodecs import jpeg8_decode

    planes = np.zeros((page.samplesperpixel, page.imagelength, page.imagewidth), page.dtype)
    for index, (offset, size) in enumerate(zip(page.dataoffsets, page.databytecounts, strict=True)):
        _, (plane, _, top, left, _), (_, rows, columns, _) = page.decode(None, index)
        file.seek(offset)
        samples = jpeg8_decode(file.read(size), tables=page.jpegtables)
        target = planes[plane, top : top + rows, left : left + columns]
        target[:] = samples[: target.shape[0], : target.shape[1]]
    return planes


def _decode_ycbcr(decoded: DecodedImage, page: TiffPage, file: IO[bytes]) -> DecodedImage:
    """Convert YCbCr with libtiff, which applies the orientation's flips but never transposes."""
    from imagecodecs import tiff_decode

    file.seek(0)
    pixels = tiff_decode(file.read(), page.index, asrgb=True)
    orientation = decoded.orientation
    if "Orientation" in page.tags:
        orientation = {5: 5, 6: 7, 7: 5, 8: 7}.get(orientation, 1)
    return decoded._replace(
        tiles=[SampleTile(pixels)],
        model="RGB",
        sample_range=(0, 255),
        inverted=False,
        orientation=orientation,
    )


def _apply_palette(decoded: DecodedImage, colors: NDArray[np.uint16]) -> DecodedImage:
    """Attach the (count, 3) colour map, or expand to RGB if it exceeds `MAX_COLORS`."""
    if len(colors) > MAX_COLORS:
        tiles = (
            tile._replace(samples=np.dstack([colors[tile.samples[..., 0]], tile.samples[..., 1:]]))
            for tile in decoded.tiles
        )
        return decoded._replace(tiles=tiles, model="RGB", sample_range=(0, 65535))
    # Encoders scale 8-bit entries by 257, by 256, or (incorrectly) not at all.
    high, low = np.divmod(colors, 256)
    is_16_bit = high.any() and ((low != high) & (low != 0)).any()
    return decoded._replace(
        palette=make_palette((high if high.any() else low).astype(np.uint8).tobytes()),
        notes=(*decoded.notes, format_depth_note(16)) if is_16_bit else decoded.notes,
    )


def _convert_lab(decoded: DecodedImage, page: TiffPage) -> DecodedImage:
    """Keep the high bytes of Lab samples, since scaling would split signed a and b at zero."""
    if page.sampleformat != 1 or page.bitspersample not in (8, 16):
        raise ReadError("Lab TIFF files are supported only with 8 or 16 bits a channel")
    sign_bit = 128 * (page.photometric == PHOTOMETRIC.ICCLAB)

    def to_signed(tile: SampleTile) -> SampleTile:
        samples = (tile.samples >> page.bitspersample - 8).astype(np.uint8)
        samples[..., 1:3] ^= sign_bit
        return tile._replace(samples=samples)

    return decoded._replace(
        tiles=map(to_signed, decoded.tiles),
        sample_range=(0, 255),
        notes=(*decoded.notes, format_depth_note(16)) if page.bitspersample > 8 else decoded.notes,
    )
