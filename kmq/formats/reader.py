"""Detects a source's format by its signature, never by its name, and dispatches to its reader."""

from __future__ import annotations

import io
import os
import re
import struct
import threading
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from fractions import Fraction
from operator import attrgetter
from typing import IO, TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kmq.errors import AnimationError, KmqError, ReadError, describe_error
from kmq.formats import import_reader
from kmq.formats.decoded import get_file_size
from kmq.formats.kmq import container
from kmq.formats.samples import make_frame, to_rgba_image
from kmq.image import Animation, RgbaImage, is_pillow_image
from kmq.limits import MAX_STREAM_BYTES, check_frame_limits
from kmq.srgb import convert_image_to_srgb

if TYPE_CHECKING:
    from PIL import Image

    from kmq.formats.gif.rewrite import GifFile
    from kmq.formats.png.rewrite import PngFile

File: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]"
Source: TypeAlias = "File | Image.Image | NDArray[Any]"

# Decoders raise the first group deliberately, with a readable message. Python raises the second
# inside a decoder that meets a truncated or invalid field.
_DECODER_ERRORS = (OSError, SyntaxError, ValueError, RuntimeError)
_PARSE_ERRORS = EOFError, AssertionError, AttributeError, LookupError, TypeError, ArithmeticError
_ANIMATION_FORMATS = "png", "gif", "webp", "kmq", "video", "memory"
_BAD_HEADER = "a header is truncated or has an invalid value"
# Pillow releases these files on load, so an image that still has its file is unmodified.
_CLOSED_ON_LOAD = ("PNG", "JPEG", "MPO", "WEBP", "AVIF", "BMP", "PPM")

HEAD_BYTES = 512
REWRITABLE_FORMATS = "png", "gif"
DEFAULT_FPS = Fraction(10)
RAW_TAGS = frozenset({33421, 33422, 50706, 50740})  # CFA and DNG tags mark camera raw in a TIFF

_SUPPORTED_NAMES = "PNG, JPEG, WebP, AVIF, GIF, BMP, TIFF, Netpbm, .kmq, MP4, MOV, WebM and MKV"
_SIGNATURES = {
    "png": rb"\x89PNG\r\n\x1a\n",
    "kmq": rb"\x89KMQ",
    "jpeg": rb"\xff\xd8\xff",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF....WEBP",
    "avif": rb"....ftyp(avi[fs]|m[is]f1(....){1,8}?avi[fs])",
    "tiff": rb"(II[*+]\0|MM\0[*+])(?!....(CR|IIII))",
    "bmp": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "netpbm": rb"P[1-6f][\s#]",
    "video": rb"....(ftyp(?!he[ivm][cxms]|m[is]f1|crx)|moov|mdat|wide)|\x1aE\xdf\xa3",
}
_UNSUPPORTED_SIGNATURES = {
    "HEIC": rb"....ftyp(he[ivm][cxms]|m[is]f1)",
    "camera raw": rb"II\*\0....(CR|IIII)|....ftypcrx|FUJIFILMCCD|IIR[OS]|MMOR|IIU\0|FOVb|\0MRM"
    rb"|II....HEAPCCDR",
    "AVI": rb"RIFF....AVI",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "SVG": rb"(\xef\xbb\xbf)?\s*(<[?!](?!doctype html|DOCTYPE html).*)?<(!DOCTYPE )?svg",
    "HTML": rb"(\xef\xbb\xbf)?\s*<(?i:!doctype html|html)",
    "XML (such as SVG)": rb"(\xef\xbb\xbf)?\s*<\?xml",
    "PDF": rb"%PDF-",
    "PostScript (EPS)": rb"%!PS|\xc5\xd0\xd3\xc6",
    "Photoshop (PSD)": rb"8BPS",
    "GIMP (XCF)": rb"gimp xcf",
    "icon (ICO, ICNS)": rb"\0\0[\x01\x02]\0[^\0]\0|icns",
    "OpenEXR": rb"v/1\x01",
    "QOI": rb"qoif",
    "DDS": rb"DDS ",
    "PAM or colour PFM": rb"P[7F]\s",
    "Git LFS pointer": rb"version https://git-lfs",
}


def _match_signature(head: bytes) -> str:
    """Return the format of a file that starts with `head`, or raise `ReadError` if unsupported."""
    for name, pattern in _SIGNATURES.items():
        if re.match(pattern, head, re.DOTALL):
            return name
    if not head:
        raise ReadError("the file is empty")
    if head[1:4] == b"PNG":
        raise ReadError("the PNG file is damaged: wrong signature, as after a text-mode transfer")
    for name, pattern in _UNSUPPORTED_SIGNATURES.items():
        if re.match(pattern, head, re.DOTALL):
            raise make_unsupported_error(name)
    raise ReadError(f"not an image, or a damaged one; kmq reads {_SUPPORTED_NAMES}")


def make_unsupported_error(name: str) -> ReadError:
    return ReadError(f"{name} files are not supported; kmq reads {_SUPPORTED_NAMES}")


def read_still(source: Source, orient: bool = True, keep_hidden: bool = False) -> RgbaImage:
    """Decode `source` to RGBA, or raise `AnimationError` if it is animated.

    `orient` applies the EXIF orientation. `keep_hidden` keeps colour under alpha 0.
    """
    if isinstance(source, np.ndarray):
        return to_rgba_image(import_reader("memory").from_array(source), orient, keep_hidden)
    with nullcontext(source) if is_pillow_image(source) else open_seekable(source) as opened:
        if is_animated(opened):
            raise AnimationError
        return _decode_still(opened, orient, keep_hidden)


@contextmanager
def open_image(source: Source) -> Iterator[RgbaImage | Animation]:
    """Yield a still, or an animation whose frames can be decoded until the context exits."""
    if isinstance(source, np.ndarray):
        yield read_still(source)
        return
    with nullcontext(source) if is_pillow_image(source) else open_seekable(source) as opened:
        yield read_image(opened)


def read_image(
    source: IO[bytes] | Image.Image, orient: bool = True, keep_hidden: bool = False
) -> RgbaImage | Animation:
    """Read a still as `read_still` does, or an animation, which needs `source` to stay open."""
    if is_animated(source):
        return read_animation(source)
    return _decode_still(source, orient, keep_hidden)


def is_animated(source: IO[bytes] | Image.Image) -> bool:
    """Return True if `source` is an animation or a video that `read_animation` can read."""
    format = "memory" if is_pillow_image(source) else detect_format(source)
    with translate_decoder_errors(format):
        return format in _ANIMATION_FORMATS and import_reader(format).is_animated(source)


def _decode_still(source: IO[bytes] | Image.Image, orient: bool, keep_hidden: bool) -> RgbaImage:
    if is_pillow_image(source):
        with translate_decoder_errors(source.format or "image"):
            if file := _get_unloaded_file(source):
                return read_still(file, orient, keep_hidden)
            return to_rgba_image(import_reader("memory").from_pillow(source), orient, keep_hidden)
    with translate_decoder_errors(format := detect_format(source)):
        return to_rgba_image(import_reader(format).decode(source), orient, keep_hidden)


def read_animation(source: IO[bytes] | Image.Image) -> Animation:
    """Return an animation that decodes its frames on demand from the open `source`."""
    format = "memory" if is_pillow_image(source) else detect_format(source)
    name = getattr(source, "format", None) or format
    with translate_decoder_errors(name):
        animation: Animation = import_reader(format).decode_animation(source)
    lock = threading.Lock()

    def iter_locked(images: Iterator[RgbaImage]) -> Iterator[RgbaImage]:
        """Yield `images` under `lock`, since concurrent passes share the file position."""
        position = source.tell()
        while True:
            with lock, translate_decoder_errors(name):
                source.seek(position)
                image, position = next(images, None), source.tell()
            if image is None:
                return
            yield image

    select = animation.iter_selected_images
    return animation._replace(
        iter_images=lambda: iter_locked(animation.iter_images()),
        iter_selected_images=select and (lambda indices: iter_locked(select(indices))),
    )


def check_complete(file: IO[bytes]) -> None:
    """Decode every pixel of every frame, and raise `ReadError` if any is missing."""
    if is_animated(file):
        deque(read_animation(file).iter_images(), maxlen=0)
        return
    with translate_decoder_errors(format := detect_format(file)):
        deque(import_reader(format).decode(file).tiles, maxlen=0)


def probe_size(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    """Return the stored (width, height) from a regular file's header, or None on any failure."""
    with suppress(Exception):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                size: tuple[int, int] | None = import_reader(detect_format(file)).read_size(file)
                return size
    return None


def read_kmq_bytes(source: File) -> bytes:
    with open_seekable(source) as file:
        if (size := get_file_size(file)) > container.MAX_FILE_BYTES:
            raise ReadError(f"larger than any .kmq file ({container.MAX_FILE_BYTES:,} bytes)")
        return file.read(size)


def detect_format(file: IO[bytes]) -> str:
    file.seek(0)
    head = file.read(HEAD_BYTES)
    file.seek(0)
    return _match_signature(head)


@contextmanager
def open_seekable(source: File) -> Iterator[IO[bytes]]:
    """Yield `source` as a seekable file. A pipe is buffered in memory."""
    if isinstance(source, bytes | bytearray | memoryview):
        yield io.BytesIO(source)
    elif isinstance(source, str | os.PathLike):
        with open(source, "rb") as file, open_seekable(file) as seekable:
            yield seekable
    elif not hasattr(source, "read"):
        raise TypeError(f"expected a path, bytes, a file, a Pillow image or an array: {source!r}")
    else:
        yield source if source.seekable() else _buffer_stream(source)


def _buffer_stream(stream: IO[bytes]) -> IO[bytes]:
    """Copy `stream` into memory, but fail early if its signature is not supported."""
    buffer = io.BytesIO()
    while buffer.tell() < HEAD_BYTES and buffer.write(stream.read(HEAD_BYTES - buffer.tell())):
        pass
    _match_signature(buffer.getvalue())
    while buffer.write(stream.read(1 << 20)):
        if buffer.tell() > MAX_STREAM_BYTES:
            buffer.close()
            raise ReadError(f"input exceeds the limit of {MAX_STREAM_BYTES >> 30} GiB for a pipe")
    buffer.seek(0)
    return buffer


def _get_unloaded_file(image: Image.Image) -> IO[bytes] | None:
    """Return the file of an opened but unloaded `image`. It has data that Pillow would discard."""
    from PIL import Image

    file: IO[bytes] | None = getattr(image, "fp", None)
    if file is None or image.format not in _CLOSED_ON_LOAD or getattr(image, "is_animated", False):
        return None
    file.seek(0)
    try:
        reopened = type(image)(file)  # type: ignore[call-arg]
    except Image.DecompressionBombError:
        return file
    # `draft` and edits of `info` modify an image without loading it.
    get_state = attrgetter("size", "mode", "info")
    return file if get_state(reopened) == get_state(image) else None


@contextmanager
def translate_decoder_errors(format: str) -> Iterator[None]:
    """Convert a decoder's exceptions to a `ReadError` that names `format`."""
    try:
        yield
    except KmqError:
        raise
    except zlib.error as error:
        raise ReadError(f"the {format.upper()} file is damaged: invalid compressed data") from error
    except (*_PARSE_ERRORS, struct.error) as error:
        raise ReadError(f"the {format.upper()} file is damaged: {_BAD_HEADER}") from error
    except _DECODER_ERRORS as error:
        cause = _simplify_message(describe_error(error))
        raise ReadError(f"the {format.upper()} file is damaged or unsupported: {cause}") from error


def _simplify_message(message: str) -> str:
    """Return a decoder's `message` without the names of its functions and variables."""
    if quoted := re.search(r"returned '(?!unknown)([^']+)'", message):
        return quoted[1]
    if re.search(r"returned|reshape|broadcast", message):
        return "its pixel data does not match its header"
    if re.search(r"self\.|must be in range|this driver", message):
        return _BAD_HEADER
    return message


def create_animation(
    stills: Sequence[Source], names: Sequence[str], fps: Fraction | None
) -> Animation:
    """Return `stills` as a looping animation, in sRGB since their profiles may differ."""
    if not stills:
        raise ReadError("there are no images to animate")

    def read_frame(index: int) -> RgbaImage:
        try:
            return convert_image_to_srgb(read_still(stills[index]))
        except (KmqError, OSError) as error:
            raise ReadError(f"{names[index]}: {describe_error(error)}") from error

    first = read_frame(0)
    width, height, metadata = first.width, first.height, first.metadata
    check_frame_limits(width, height, len(stills))

    def iter_images() -> Iterator[RgbaImage]:
        for index, name in enumerate(names):
            image = read_frame(index)
            if (image.width, image.height) != (width, height):
                raise ReadError(
                    f"{name} is {image.width}×{image.height}, but the first frame, "
                    f"{names[0]}, is {width}×{height}"
                )
            yield make_frame(image, metadata)

    durations = (1 / (fps or DEFAULT_FPS),) * len(stills)
    return Animation(width, height, durations, 0, metadata, iter_images)


def parse_container(file: IO[bytes], format: str) -> PngFile | GifFile:
    """Parse a PNG or GIF for copying, stripping or rewriting with its metadata intact."""
    if format == "gif":
        from kmq.formats.gif.rewrite import GifFile

        return GifFile.parse(file)
    from kmq.formats.png.rewrite import PngFile

    return PngFile.parse(file)


def has_lossy_marker(file: IO[bytes]) -> bool:
    """Return True if kmq has rewritten the PNG or GIF `file` with loss, and False if damaged."""
    with suppress(ReadError):
        return parse_container(file, detect_format(file)).has_lossy_marker
    return False
