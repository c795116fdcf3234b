"""ICC profiles that are applied while reading, and a built-in Adobe RGB profile."""

from __future__ import annotations

import io
import struct
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from kmq.arrays import UInt8Array
from kmq.srgb import compute_xyz_d50_matrix

if TYPE_CHECKING:
    from PIL import Image

_ADOBE_PRIMARIES = (0.3127, 0.3290, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06)
_ADOBE_EXPONENT = 563  # in 256ths


def get_color_space(profile: bytes) -> bytes:
    """Return the 4-byte colour space signature of `profile`, or b"" if it is not ICC."""
    return profile[16:20] if profile[36:40] == b"acsp" else b""


def compute_gray_table(profile: bytes) -> UInt8Array | None:
    """Return the sRGB value of each of the 256 greys, or None without a usable grey `profile`."""
    transform = _build_srgb_transform(profile, "L") if get_color_space(profile) == b"GRAY" else None
    if not transform:
        return None
    from PIL import Image

    ramp = Image.frombytes("L", (256, 1), bytes(range(256)))
    return np.asarray(transform(ramp), np.uint8)[0, :, 1]


def make_srgb_converter(model: str, profile: bytes) -> Callable[[UInt8Array], UInt8Array]:
    """Return a converter from 8-bit CMYK or Lab (signed a and b) to sRGB. It preserves alpha."""
    mode = model.upper()
    usable = mode == "LAB" or get_color_space(profile) == b"CMYK"
    transform = _build_srgb_transform(profile, mode) if usable else None

    def convert(samples: UInt8Array) -> UInt8Array:
        color, alpha = np.split(samples, [len(mode)], axis=2)
        from PIL import Image

        image = Image.frombytes(mode, color.shape[1::-1], color.tobytes())
        rgb = np.asarray(transform(image) if transform else image.convert("RGB"))
        return np.dstack([rgb, alpha]) if alpha.size else rgb

    return convert


def _build_srgb_transform(profile: bytes, mode: str) -> Callable[[Image.Image], Image.Image] | None:
    from PIL import ImageCms

    try:
        source = ImageCms.createProfile("LAB") if mode == "LAB" else io.BytesIO(profile)
        profiles = ImageCms.ImageCmsProfile(source), ImageCms.createProfile("sRGB")
        # NOCACHE lets threads share the transform.
        flags = ImageCms.Flags.NOCACHE | ImageCms.Flags.NOOPTIMIZE * (mode == "L")
        return ImageCms.buildTransform(*profiles, mode, "RGB", flags=flags).apply
    except (OSError, ImageCms.PyCMSError):
        return None  # viewers ignore a damaged profile


def resolve_profile(embedded: bytes | None, is_adobe_rgb: bool) -> bytes:
    return embedded or (_build_adobe_rgb() if is_adobe_rgb else b"")


@cache
def _build_adobe_rgb() -> bytes:
    """Return an ICC v2 display profile with the primaries and the curve of Adobe RGB (1998)."""
    matrix = compute_xyz_d50_matrix(_ADOBE_PRIMARIES)
    white, red, green, blue = (
        np.rint(xyz * 65536).astype(">i4").tobytes() for xyz in (matrix.sum(axis=1), *matrix.T)
    )
    title = b"Compatible with Adobe RGB (1998)\0"
    curve = struct.pack(">4s4xIH", b"curv", 1, _ADOBE_EXPONENT)
    points = {b"wtpt": white, b"rXYZ": red, b"gXYZ": green, b"bXYZ": blue}
    tags = {
        b"desc": struct.pack(">4s4xI", b"desc", len(title)) + title + bytes(78),
        b"cprt": b"text\0\0\0\0No copyright\0",
        **{name: b"XYZ \0\0\0\0" + xyz for name, xyz in points.items()},
        **dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), curve),
    }
    start = 128 + 4 + 12 * len(tags)
    table, bodies = len(tags).to_bytes(4), b""
    for name, body in tags.items():
        table += struct.pack(">4sII", name, start + len(bodies), len(body))
        bodies += body + bytes(-len(body) % 4)
    fields = (2, 0x10, b"mntrRGB XYZ ", 2000, 1, 1, b"acsp")
    header = struct.pack(">I4xBB2x12s3H6x4s28x12s48x", start + len(bodies), *fields, white)
    return header + table + bodies
