"""Reads in-memory sources: numpy arrays, and still or animated Pillow images."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageSequence

from kmq.arrays import UInt8Array
from kmq.errors import ReadError
from kmq.formats import profiles
from kmq.formats.compositing import to_browser_duration
from kmq.formats.decoded import (
    TILE_BYTES,
    ColorModel,
    DecodedImage,
    SampleTile,
    get_sample_range,
    make_dpi_chunks,
    make_multi_frame_error,
    make_palette,
)
from kmq.formats.exif import ORIENTATION_TAG, Exif, decode_raw_profile, read_exif
from kmq.formats.reader import RAW_TAGS, make_unsupported_error, read_animation
from kmq.formats.samples import format_depth_note, make_frame, to_rgba_image
from kmq.image import Animation, RgbaImage
from kmq.limits import check_frame_limits, check_image_size
from kmq.parallel import split_into_strips

_SUBFILE_TYPE, _DEPTH, _PHOTOMETRIC, _SAMPLE_FORMAT = 254, 258, 262, 339
_MODELS: dict[str, ColorModel] = {"P": "indexed", "PA": "indexed", "CMYK": "CMYK", "LAB": "Lab"}
_ANIMATION_FORMATS = "GIF", "PNG", "WEBP", "KMQ"
_MODE_CONVERSIONS = {"1": "L", "RGBX": "RGB", "YCbCr": "RGB", "HSV": "RGB"}


def from_array(array: NDArray[Any]) -> DecodedImage:
    """Wrap 1 to 4 channels of uint16, other integers up to 255, floats up to 1 or booleans."""
    if array.ndim not in (2, 3) or (array.ndim == 3 and not 1 <= array.shape[2] <= 4):
        raise ReadError(f"an array must be height × width (× 1 to 4), not {array.shape}")
    check_image_size(array.shape[1], array.shape[0])
    if array.dtype.kind not in "biuf":
        raise ReadError(f"an array must hold numbers, not {array.dtype}")
    max_value = 1 if array.dtype.kind in "bf" else 65535 if array.dtype.str[1:] == "u2" else 255
    if array.dtype != np.uint8 and not (array.min() >= 0 and array.max() <= max_value):
        raise ReadError(f"an array of {array.dtype} must have values from 0 to {max_value}")
    return DecodedImage.from_samples(np.asarray(array))._replace(sample_range=(0, max_value))


def is_animated(image: Image.Image) -> bool:
    return image.format in _ANIMATION_FORMATS and getattr(image, "is_animated", False)


def from_pillow(image: Image.Image) -> DecodedImage:
    """Wrap a still `image`, or raise `MultiFrameError` if it has several frames or pages."""
    if _has_more_frames(image):
        raise make_multi_frame_error(pages=image.format == "TIFF")
    return from_current_frame(image)


def from_current_frame(image: Image.Image) -> DecodedImage:
    """Convert the current frame of a Pillow `image`, with its profile, DPI and orientation."""
    check_image_size(*image.size)
    tags = dict(getattr(image, "tag_v2", {}))
    if tags.keys() & RAW_TAGS:
        raise make_unsupported_error("camera raw")
    image.load()
    info = image.info
    model = _MODELS.get(image.mode, "grey" if Image.getmodebase(image.mode) == "L" else "RGB")
    exif = Exif() if tags else read_exif(*_get_exif_and_xmp(info))
    color_key = info.get("transparency") if len(image.getbands()) in (1, 3) else None
    sample_range, dtype = _get_range_and_dtype(image.mode, tags)
    # Pillow keeps only the high bytes of 16-bit colour, so assume that precision was lost.
    depth = tags.get(_DEPTH, (8,))[0]
    is_reduced = depth > 8 and sample_range == (0, 255)
    return DecodedImage(
        *image.size,
        _iter_strips(image, dtype),
        model,
        sample_range,
        inverted=sample_range != (0, 255) and tags.get(_PHOTOMETRIC) == 0,
        premultiplied=image.mode in ("La", "RGBa"),
        palette=_get_palette(image) if model == "indexed" else None,
        color_key=() if color_key is None else tuple(np.ravel(color_key).tolist()),
        profile=profiles.resolve_profile(info.get("icc_profile"), exif.adobe_rgb),
        chunks=_get_color_chunks(info) | make_dpi_chunks(_get_dpi(info, tags, exif)),
        orientation=exif.orientation,
        notes=(format_depth_note(depth),) if is_reduced else (),
    )


def _get_dpi(info: dict[Any, Any], tags: dict[int, Any], exif: Exif) -> Any:
    dpi = info.get("dpi")
    if tags.get(ORIENTATION_TAG, 1) in (5, 6, 7, 8) and dpi:  # Pillow rotates a TIFF on load
        return dpi[::-1]
    # Pillow defaults to 72 DPI for a JPEG that specifies none.
    is_default = dpi == (72, 72) and info.get("jfif_unit", 0) == 0 and info.get("exif")
    return None if is_default and not exif.dpi else dpi


def _has_more_frames(image: Image.Image) -> bool:
    """Return True if `image` has further frames or pages, ignoring thumbnails."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    if image.format != "TIFF" or image.tell():
        return True
    try:  # reduced-resolution subfiles are not pages
        while True:
            image.seek(image.tell() + 1)
            if not image.getexif().get(_SUBFILE_TYPE, 0) & 1:
                return True
    except EOFError:
        return False
    finally:
        image.seek(0)


def _get_exif_and_xmp(info: dict[Any, Any]) -> tuple[bytes, bytes]:
    exif, xmp = info.get("exif"), info.get("xmp")
    if not exif and isinstance(text := info.get("Raw profile type exif"), str):
        exif = decode_raw_profile(text.encode())
    return exif if isinstance(exif, bytes) else b"", xmp if isinstance(xmp, bytes) else b""


def _get_range_and_dtype(mode: str, tags: dict[int, Any]) -> tuple[tuple[int, int], str | None]:
    """Return the sample range, and the true dtype if Pillow gives a TIFF's the wrong sign."""
    if mode == "F":
        return (0, 1), None
    sample_format, is_wide = tags.get(_SAMPLE_FORMAT, (1,))[0], mode.startswith("I")
    if mode == "L" and sample_format == 2:
        return get_sample_range(sample_format, 8), "i1"
    depth = tags.get(_DEPTH, (16,))[0] if is_wide else 8
    dtype = "u4" if (sample_format, depth) == (1, 32) else None
    return get_sample_range(sample_format if is_wide else 1, depth), dtype


def _iter_strips(image: Image.Image, dtype: str | None) -> Iterator[SampleTile]:
    for rows in split_into_strips(image.size[::-1], TILE_BYTES // 4):
        # `crop` would enforce the host program's MAX_IMAGE_PIXELS.
        strip = Image.new(image.mode, (image.width, rows.stop - rows.start), None)
        strip.paste(image, (0, -rows.start))
        if image.mode in _MODE_CONVERSIONS:
            strip = strip.convert(_MODE_CONVERSIONS[image.mode])
        samples = np.atleast_3d(np.asarray(strip))
        yield SampleTile(samples.view(dtype) if dtype else samples, top=rows.start)


def _get_palette(image: Image.Image) -> UInt8Array:
    """Return the (count, 4) RGBA palette of `image`, with its `transparency` applied."""
    palette = np.array(image.getpalette("RGBA") or [0, 0, 0, 255], np.uint8).reshape(-1, 4)
    transparency = image.info.get("transparency")
    if transparency is None:
        return palette
    if isinstance(transparency, bytes):
        return make_palette(palette[:, :3].tobytes(), transparency)
    palette = np.vstack([palette, make_palette(bytes(3 * max(0, transparency + 1 - len(palette))))])
    palette[transparency, 3] = 0
    return palette


def _get_color_chunks(info: dict[Any, Any]) -> dict[bytes, bytes]:
    """Return the PNG colour chunks, by name, that Pillow's `info` describes."""
    chunks = dict(info.get("png_chunks", {}))
    for name, key in (b"gAMA", "gamma"), (b"cHRM", "chromaticity"):
        with suppress(KeyError, TypeError):
            chunks[name] = np.rint(np.multiply(info[key], 1e5)).astype(">u4").tobytes()
    with suppress(KeyError, TypeError, ValueError):
        chunks[b"sRGB"] = bytes([info["srgb"]])
    return chunks


def decode_animation(image: Image.Image) -> Animation:
    """Read `image` from its file if that is open, since Pillow composites unlike browsers."""
    if (file := getattr(image, "fp", None)) is None:
        return from_images([image])
    position = file.tell()
    file.seek(0)
    copy = io.BytesIO(file.read())
    file.seek(position)
    return read_animation(copy)


def from_images(
    images: Sequence[Image.Image],
    milliseconds: float | Sequence[float] | None = None,
    play_count: int | None = None,
) -> Animation:
    """Concatenate all frames of `images`. Timing defaults to the values in their `info`."""
    first = images[0]
    delays = []  # milliseconds
    for frame in _iter_frames(images):
        frame.load()  # some formats set the duration only on load
        delays.append(frame.info.get("duration", 0))
        check_frame_limits(*frame.size, len(delays))
    if milliseconds is not None:
        overrides = np.asarray(milliseconds, float)
        if overrides.ndim and len(overrides) < len(delays):
            raise ReadError(f"{len(delays)} frames need as many durations, not {len(overrides)}")
        delays = np.resize(overrides, len(delays)).tolist()
    durations = [
        to_browser_duration(Fraction(ms / 1000).limit_denominator(10_000)) for ms in delays
    ]
    if first.info.get("default_image"):
        durations[0] = Fraction()
    if play_count is None:
        play_count = first.info.get("loop", int(first.format == "GIF"))
        play_count += first.format == "GIF" and first.info.get("loop", 0) > 0  # GIF counts repeats
    first_frame = to_rgba_image(from_current_frame(first))
    height, width, _ = first_frame.pixels.shape

    def iter_images() -> Iterator[RgbaImage]:
        for frame in _iter_frames(images):
            image = to_rgba_image(from_current_frame(frame))
            if image.pixels.shape != first_frame.pixels.shape:
                raise ReadError("the frames of an animation must all have the same size")
            yield make_frame(image, first_frame.metadata)

    return Animation(width, height, tuple(durations), play_count, first_frame.metadata, iter_images)


def _iter_frames(images: Iterable[Image.Image]) -> Iterator[Image.Image]:
    """Yield every frame of every image, and restore each image's position."""
    for image in images:
        position = image.tell()
        try:
            yield from ImageSequence.Iterator(image)
        finally:
            image.seek(position)
