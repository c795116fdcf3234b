"""Converts to sRGB, for formats with no colour metadata and for fixed palettes."""

import io

import numpy as np

from kmq.arrays import FloatArray, UInt8Array
from kmq.color import to_linear
from kmq.errors import WriteError
from kmq.image import Animation, Metadata, RgbaImage
from kmq.parallel import split_into_strips

CONVERTED_NOTE = "colours were converted to sRGB"

# White, red, green and blue as x and y, by their code points in ITU-T H.273.
_D65 = (0.3127, 0.3290)
_PRIMARIES = {
    1: (*_D65, 0.640, 0.330, 0.300, 0.600, 0.150, 0.060),
    5: (*_D65, 0.640, 0.330, 0.290, 0.600, 0.150, 0.060),
    6: (*_D65, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070),
    9: (*_D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, 0.680, 0.320, 0.265, 0.690, 0.150, 0.060),
    12: (*_D65, 0.680, 0.320, 0.265, 0.690, 0.150, 0.060),
}
# Gamma by code point. None is the sRGB curve, which viewers also use for the video curves.
TRANSFERS = {1: None, 6: None, 13: None, 14: None, 15: None, 4: 2.2, 5: 2.8, 8: 1.0}
_UNIT_SAMPLES = np.arange(256) / 255
_D50 = np.array([0.9642, 1.0, 0.8249])
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)


def get_color_space(metadata: Metadata) -> tuple[bytes, ...]:
    """Return the profile and chunks that define the colour space; empty if equivalent to sRGB."""
    chunks = [metadata.chunks.get(name, b"") for name in (b"cICP", b"sRGB", b"gAMA", b"cHRM")]
    if not (metadata.profile or any(chunks)):
        return ()
    return () if is_same_color_space(metadata, Metadata()) else (metadata.profile, *chunks)


def is_same_color_space(first: Metadata, second: Metadata) -> bool:
    """Return True if equal samples are displayed alike, whichever tags define the two spaces."""
    if not (is_convertible(first) and is_convertible(second)):
        return first.chunks.get(b"cICP") == second.chunks.get(b"cICP")
    samples = np.array([0, 8, 32, 64, 128, 192, 255], np.uint8)
    probe = np.stack(np.meshgrid(samples, samples, samples, samples[-1:]), -1).reshape(-1, 4)
    # Different vendors' sRGB profiles disagree by one level.
    return bool(np.abs(to_srgb(probe, first).astype(int) - to_srgb(probe, second)).max() <= 1)


def convert_frames_to_srgb(animation: Animation) -> Animation:
    """Return `animation` with `convert_image_to_srgb` applied lazily to each frame."""
    sample = convert_image_to_srgb(RgbaImage(np.zeros((1, 1, 4), np.uint8), animation.metadata))
    return animation._replace(
        metadata=sample.metadata,
        iter_images=lambda: map(convert_image_to_srgb, animation.iter_images()),
        iter_selected_images=None,
    )


def convert_image_to_srgb(image: RgbaImage) -> RgbaImage:
    """Return `image` in sRGB with only its DPI metadata, and a note if pixels were converted."""
    metadata, indexed = image.metadata, image.indexed
    dpi_only = Metadata(
        chunks={key: body for key, body in metadata.chunks.items() if key == b"pHYs"}
    )
    indexed = indexed and indexed._replace(metadata=dpi_only)
    if not get_color_space(metadata):
        return image._replace(metadata=dpi_only, indexed=indexed)
    if not is_convertible(metadata):
        raise WriteError("the palette is sRGB, and kmq cannot convert this HDR or unusual space")
    pixels = image.pixels.copy()
    for rows in split_into_strips(pixels.shape):
        strip = pixels[rows].reshape(-1, 4)
        np.copyto(strip, to_srgb(strip, metadata), where=strip[:, 3:] > 0)
    indexed = indexed and indexed._replace(palette=to_srgb(indexed.palette, metadata))
    return RgbaImage(pixels, dpi_only, indexed, (*image.notes, CONVERTED_NOTE))


def is_convertible(metadata: Metadata) -> bool:
    code_points = metadata.chunks.get(b"cICP")
    return not code_points or (code_points[0] in _PRIMARIES and code_points[1] in TRANSFERS)


def to_srgb(palette: UInt8Array, metadata: Metadata) -> UInt8Array:
    """Convert (count, 4) RGBA to sRGB. Metadata applies in PNG's order of precedence."""
    converted = palette.copy()
    chunks = metadata.chunks
    if code_points := chunks.get(b"cICP"):
        if not is_convertible(metadata):
            raise WriteError("only PNG and .kmq can hold this image's HDR or unusual colour space")
        # In video's narrow range, 16 is black and 235 white.
        encoded = _UNIT_SAMPLES if code_points[3] else ((255 * _UNIT_SAMPLES - 16) / 219).clip(0, 1)
        primaries, exponent = _PRIMARIES[code_points[0]], TRANSFERS[code_points[1]]
        converted[:, :3] = _convert_primaries(palette, primaries, exponent, encoded)
    elif metadata.profile:
        converted[:, :3] = _apply_profile(palette, metadata.profile)
    elif b"sRGB" not in chunks:
        stored_gamma = int.from_bytes(chunks.get(b"gAMA", b"")) / 1e5
        exponent = 1 / stored_gamma if stored_gamma and abs(stored_gamma - 0.45) > 0.01 else None
        primaries = tuple(np.frombuffer(chunks.get(b"cHRM", b""), ">u4") / 1e5)
        is_valid = primaries and abs(np.linalg.det(_to_xyz(primaries)[:, 1:])) > 1e-3 < primaries[1]
        primaries = primaries if is_valid else _PRIMARIES[1]
        converted[:, :3] = _convert_primaries(palette, primaries, exponent)
    return converted


def _apply_profile(palette: UInt8Array, profile: bytes) -> UInt8Array:
    from PIL import Image, ImageCms

    colors = Image.fromarray(palette[None, :, :3].copy())
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        ImageCms.profileToProfile(colors, source, ImageCms.createProfile("sRGB"), inPlace=True)
    except (OSError, ImageCms.PyCMSError):
        return palette[:, :3]  # viewers also ignore a corrupt profile
    converted: UInt8Array = np.asarray(colors)[0]
    return converted


def _convert_primaries(
    palette: UInt8Array,
    primaries: tuple[float, ...],
    exponent: float | None,
    encoded: FloatArray = _UNIT_SAMPLES,
) -> FloatArray:
    """Return sRGB samples. `encoded` maps each of the 256 input samples to 0..1."""
    linear = (to_linear(encoded) if exponent is None else encoded**exponent)[palette[:, :3]]
    matrix = np.linalg.solve(_to_cones(_PRIMARIES[1]), _to_cones(primaries))
    samples: FloatArray = np.rint(255 * from_linear((linear @ matrix.T).clip(0, 1)))
    return samples


def from_linear(linear: FloatArray) -> FloatArray:
    """Convert linear RGB to sRGB, both from 0 to 1."""
    return np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)


def compute_xyz_d50_matrix(primaries: tuple[float, ...]) -> FloatArray:
    """Return the matrix from linear RGB to the XYZ of ICC profiles, whose white point is D50."""
    return np.linalg.solve(_BRADFORD, (_BRADFORD @ _D50)[:, None] * _to_cones(primaries))


def _to_xyz(primaries: tuple[float, ...]) -> FloatArray:
    x, y = np.reshape(primaries, (4, 2)).T
    return np.array([x, y, 1 - x - y])


def _to_cones(primaries: tuple[float, ...]) -> FloatArray:
    """Return the matrix from linear RGB to cone responses, scaled so that white is (1, 1, 1)."""
    cones = _BRADFORD @ _to_xyz(primaries)
    white, colors = cones[:, 0], cones[:, 1:]
    matrix: FloatArray = colors * np.linalg.solve(colors, white) / white[:, None]
    return matrix
