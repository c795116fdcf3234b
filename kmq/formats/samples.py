"""Converts decoded samples of any depth, colour model and orientation to 8-bit RGBA."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kmq.arrays import UInt8Array, UInt32Array
from kmq.color import is_gray
from kmq.errors import ReadError
from kmq.formats import profiles
from kmq.formats.decoded import COLOR_CHANNELS, DecodedImage, SampleTile
from kmq.formats.png.chunks import CHUNK_SIZES, HDR_CHUNK_SIZES
from kmq.image import (
    HIDDEN_COLOR_NOTE,
    Metadata,
    PaletteImage,
    RgbaImage,
    as_packed_rgba,
    from_packed_rgba,
)
from kmq.limits import MAX_COLORS, check_profile_size
from kmq.parallel import map_threads, split_into_strips
from kmq.pixel_kernels import pack_samples
from kmq.srgb import from_linear

# Resampling leaves floats slightly outside [0, 1]. A larger overshoot means data or HDR.
_MAX_OVERSHOOT = 1 / 8
# A peak below this fraction of white means labels or 12-bit counts, not a dark image.
_MIN_INTEGER_PEAK, _MIN_FLOAT_PEAK = 1 / 16, 1 / 256
# Rounding error in 8-bit units, by the float's size in bytes.
_FLOAT_ERROR = {2: 0.07}
_SCALING_ERROR = 2e-4
_OPAQUE = np.uint32(0xFF000000)
_GRAYS = np.arange(256, dtype=np.uint32) * np.uint32(0x010101) | _OPAQUE
_ALL_CHUNK_SIZES = CHUNK_SIZES | HDR_CHUNK_SIZES


class _DepthNote(str):
    """A note of lost precision, which is recognized by its type rather than by its text."""


def format_depth_note(bits: int) -> str:
    return _DepthNote(f"{bits}-bit samples were reduced to 8 bits")


def has_reduced_depth(image: RgbaImage) -> bool:
    """Return True if decoding `image` to 8 bits lost precision."""
    return any(isinstance(note, _DepthNote) for note in image.notes)


class _SampleScaler:
    """Scales strips of samples to 8 bits, from any thread, and detects lost precision."""

    def __init__(self, decoded: DecodedImage) -> None:
        self.decoded = decoded
        self.color_channels = COLOR_CHANNELS[decoded.model]
        self.extrema: list[Any] = []  # minimum and maximum colour sample of each strip
        self.is_lossy = False
        self.bits = (decoded.sample_range[1] - decoded.sample_range[0]).bit_length()
        self.is_float = False

    def to_uint8(self, samples: NDArray[Any]) -> UInt8Array:
        """Return (rows, columns, channels) `samples` as uint8 with straight alpha."""
        decoded = self.decoded
        low, high = decoded.sample_range
        is_8_bit = decoded.sample_range == (0, 255) and samples.dtype == np.uint8
        if is_8_bit and not (decoded.premultiplied or decoded.exponent):
            if decoded.inverted:
                samples = samples.copy()
                samples[..., : self.color_channels] ^= 255
            return samples
        if samples.dtype.kind == "f":
            self.is_float, self.bits = True, 8 * samples.itemsize
        with np.errstate(all="ignore"):  # floats may be NaN or infinite
            values = samples.astype(np.float32)
            values -= low
            values *= np.float32(255 / (high - low))
        if self.bits > 8:
            self._track_precision(samples, values)
        color, alpha = values[..., : self.color_channels], values[..., self.color_channels :]
        if decoded.premultiplied:
            color *= 255 / np.where(alpha > 0, alpha, 255)
        values.clip(0, 255, out=values)
        if decoded.inverted:
            np.subtract(255, color, out=color)
        if decoded.exponent:
            color[:] = 255 * from_linear((color / 255) ** decoded.exponent)
        return np.asarray(np.rint(values, out=values), np.uint8)

    def _track_precision(self, samples: NDArray[Any], values: NDArray[np.float32]) -> None:
        """Record the range of `samples`, and whether rounding their scaled `values` is lossy."""
        color = samples[..., : self.color_channels]
        self.extrema += [np.fmin.reduce(color, None), np.fmax.reduce(color, None)]
        if self.is_float:
            self.is_lossy |= not np.isfinite(values).all()
            np.nan_to_num(values, copy=False)
        if not self.is_lossy:
            low, high = self.decoded.sample_range
            # A sample that was widened from 8 bits is within half a step of its 8-bit value.
            float_error = _FLOAT_ERROR.get(samples.itemsize, 0)
            tolerance = float_error if self.is_float else 127.5 / (high - low)
            if np.abs(np.rint(values).clip(0, 255) - values).max() > tolerance + _SCALING_ERROR:
                self.is_lossy = True

    def finish(self) -> tuple[str, ...]:
        """Return a note if precision was lost. Raise `ReadError` if the range is implausible."""
        if not self.is_lossy:
            return ()
        low, high = float(np.fmin.reduce(self.extrema)), float(np.fmax.reduce(self.extrema))
        white = self.decoded.sample_range[1]
        min_peak = _MIN_FLOAT_PEAK if self.is_float else _MIN_INTEGER_PEAK * (self.bits >= 16)
        is_too_dark = low < high and max(-low, high) < white * min_peak
        if is_too_dark or (self.is_float and (low < -_MAX_OVERSHOOT or high > 1 + _MAX_OVERSHOOT)):
            raise ReadError(
                f"its {self.bits}-bit samples range from {low:.10g} to {high:.10g}, on a scale of "
                f"{self.decoded.sample_range[0]} to {white}; rescale them to that range"
            )
        return (format_depth_note(self.bits),)


def to_rgba_image(
    decoded: DecodedImage, orient: bool = True, keep_hidden: bool = False
) -> RgbaImage:
    """Convert `decoded` to RGBA. `keep_hidden` keeps the colour of pixels with alpha 0."""
    check_profile_size(decoded.profile)
    canvas = _Canvas(decoded, decoded.orientation if orient else 1, keep_hidden)
    for tile in decoded.tiles:
        map_threads(partial(canvas.draw, tile), split_into_strips(tile.samples.shape, 1 << 19))
    notes = decoded.notes + canvas.scaler.finish()
    if canvas.converted_from:
        notes += (f"{canvas.converted_from} was converted to sRGB",)
    if canvas.dropped_hidden:
        notes += (HIDDEN_COLOR_NOTE,)
    metadata = _build_metadata(decoded, bool(canvas.converted_from), canvas.orientation > 4)
    indexed = None
    if decoded.palette is not None and canvas.indices is not None:
        count = max(len(decoded.palette), int(canvas.indices.max()) + 1)
        indexed = PaletteImage(from_packed_rgba(canvas.table[:count]), canvas.indices, metadata)
    return RgbaImage(from_packed_rgba(canvas.packed_rgba), metadata, indexed, notes)


def make_frame(image: RgbaImage, metadata: Metadata) -> RgbaImage:
    """Return `image` as a frame with `metadata`, and without its palette or hidden-colour note."""
    notes = tuple(note for note in image.notes if note != HIDDEN_COLOR_NOTE)
    return RgbaImage(image.pixels, metadata, notes=notes)


class _Canvas:
    """The oriented output image. It is filled in strips, so that no step copies all of it."""

    def __init__(self, decoded: DecodedImage, orientation: int, keep_hidden: bool) -> None:
        self.decoded, self.orientation, self.keep_hidden = decoded, orientation, keep_hidden
        shape = (decoded.height, decoded.width)[:: -1 if orientation > 4 else 1]
        self.packed_rgba: UInt32Array = np.empty(shape, np.uint32)
        self.indices = None if decoded.palette is None else np.empty(shape, np.uint8)
        self.scaler = _SampleScaler(decoded)
        self.dropped_hidden = False
        self.converted_from = ""  # the colour space that was converted to sRGB, if any
        self.convert = None
        if decoded.model in ("CMYK", "Lab"):
            self.converted_from = decoded.model
            self.convert = profiles.make_srgb_converter(decoded.model, decoded.profile)
        self.table = self._build_color_table() if decoded.model in ("grey", "indexed") else _GRAYS

    def _build_color_table(self) -> UInt32Array:
        """Return packed RGBA by grey or index. As in viewers, invalid indices are black."""
        table, palette = _GRAYS, self.decoded.palette
        if palette is not None:
            table = np.full(MAX_COLORS, _OPAQUE)
            table[: len(palette)] = as_packed_rgba(palette)
        grays = profiles.compute_gray_table(self.decoded.profile)
        if grays is not None and is_gray(from_packed_rgba(table)).all():
            self.converted_from = "the grey profile"
            table = _GRAYS[grays[table & 255]] & (table | ~_OPAQUE)
        return table

    def draw(self, tile: SampleTile, rows: slice) -> None:
        """Convert `rows` of `tile` to packed RGBA, and store them and any palette indices."""
        stored = tile.samples[rows]
        if self.decoded.palette is None:
            samples = self._to_srgb_bytes(stored)
        else:
            samples = stored
            if stored.shape[2] > 1:
                self.indices = None  # indices cannot represent a separate alpha channel
            elif self.indices is not None:
                self._get_view(self.indices, tile)[rows] = stored[..., 0]
        target = self._get_view(self.packed_rgba, tile)[rows]
        is_contiguous = target.strides[1] == target.itemsize
        packed = target if is_contiguous else np.empty(target.shape, np.uint32)
        lines = samples.reshape(len(samples), -1)
        lines = lines if lines.strides[1] == 1 else lines.copy()
        if pack_samples(lines, self.table, self.keep_hidden, packed):
            self.dropped_hidden = True
        if not is_contiguous:
            target[:] = packed

    def _to_srgb_bytes(self, stored: NDArray[Any]) -> UInt8Array:
        samples = self.scaler.to_uint8(stored)
        if key := self.decoded.color_key:
            opaque = np.any([stored[..., index] != value for index, value in enumerate(key)], 0)
            samples = np.dstack([samples, opaque * np.uint8(255)])
        return self.convert(samples) if self.convert else samples

    def _get_view(self, oriented: NDArray[Any], tile: SampleTile) -> NDArray[Any]:
        """Return the view of the `oriented` array that corresponds to `tile.samples`."""
        stored = oriented.T if self.orientation > 4 else oriented
        dy = -1 if self.orientation in (3, 4, 6, 7) else 1
        dx = -1 if self.orientation in (2, 3, 7, 8) else 1
        view = stored[::dy, ::dx][tile.top :: tile.dy, tile.left :: tile.dx]
        return view[: tile.samples.shape[0], : tile.samples.shape[1]]


def _build_metadata(decoded: DecodedImage, converted: bool, transposed: bool) -> Metadata:
    """Return the profile and chunks of `decoded` that are valid and apply to the RGBA output."""
    keeps_profile = profiles.get_color_space(decoded.profile) == b"RGB " and not converted
    chunks = {
        name: decoded.chunks[name]
        for name in _ALL_CHUNK_SIZES
        if name in decoded.chunks
        and _is_valid_chunk(name, decoded.chunks[name])
        and (name == b"pHYs" or not converted)
        and not (name == b"sRGB" and keeps_profile)
    }
    if transposed and (body := chunks.get(b"pHYs", b"")):
        chunks[b"pHYs"] = body[4:8] + body[:4] + body[8:]
    return Metadata(decoded.profile if keeps_profile else b"", chunks)


def _is_valid_chunk(name: bytes, body: bytes) -> bool:
    if len(body) != _ALL_CHUNK_SIZES[name]:
        return False
    if name == b"sRGB":
        return body[0] < 4
    return name in HDR_CHUNK_SIZES or (any(body) and not (name == b"cHRM" and any(body[::4])))
