"""The Pillow image class for .kmq files, which `kmq.pillow` registers with `Image.open`."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImagePalette

from kmq.arrays import UInt8Array
from kmq.errors import ReadError
from kmq.formats.kmq import container
from kmq.image import PaletteImage


@contextmanager
def _convert_read_error() -> Iterator[None]:
    """Convert ReadError to OSError, which Pillow's callers expect for an invalid file."""
    try:
        yield
    except ReadError as error:
        raise OSError(str(error)) from error


class _Tile(NamedTuple):
    """A tile descriptor, with the fields that Pillow documents for plugins."""

    codec_name: str
    extents: tuple[int, int, int, int]
    offset: int
    args: tuple[Callable[[], UInt8Array]]


class KmqImageFile(ImageFile.SeekableImageFile):
    """Validates the file when opened, and decodes the indices on demand."""

    format = "KMQ"
    format_description = "k-means palette image"
    n_frames, is_animated = 1, False

    def _open(self) -> None:
        """Validate the file, set its size and `info`, and prepare the first frame."""
        assert self.fp is not None
        self._data, self._frame_index = self.fp.read(container.MAX_FILE_BYTES), 0
        with _convert_read_error():
            header = container.parse_header(self._data)
            self._mode, self._size = "P", (header.width, header.height)
            stub = PaletteImage(header.palette, np.zeros((1, 1), np.uint8), header.metadata)
            self.info = stub.to_pillow().info
            if header.version == container.VERSION_STILL:
                self._prepare_tile(stub, lambda: container.decode(self._data).indices)
                return
            from kmq.formats.kmq.read import AnimationReader

            self._reader = reader = AnimationReader(self._data)
            self.n_frames, self.is_animated = reader.frame_count, True
            self.info["loop"] = reader.play_count
            if not reader.durations[0]:
                self.info["default_image"] = True
            self._images, self._next_index = reader.iter_images(), 0
            self._prepare_frame(0)

    def tell(self) -> int:
        return self._frame_index

    def _seek_to(self, frame: int) -> None:
        self.fp = self.fp or io.BytesIO(self._data)  # Pillow releases fp after each load
        with _convert_read_error():
            self._prepare_frame(frame)

    def _prepare_frame(self, index: int) -> None:
        """Decode frame `index`. Frames are inter-coded, so a backward seek restarts from 0."""
        if index < self._next_index:
            self._images, self._next_index = self._reader.iter_images(), 0
        image = next(islice(self._images, index - self._next_index, None))
        self._frame_index, self._next_index = index, index + 1
        self.info["duration"] = float(1000 * self._reader.durations[index])
        self._prepare_tile(image, lambda: image.indices)

    def _prepare_tile(self, image: PaletteImage, get_indices: Callable[[], UInt8Array]) -> None:
        """Set the palette from `image`, and a tile that calls `get_indices` on load."""
        mode = "RGBA"[: image.channel_count]
        self.palette = ImagePalette.raw(mode, image.palette[:, : image.channel_count].tobytes())
        self.palette.mode = mode
        self.tile = [_Tile("kmq", (0, 0, *self.size), 0, (get_indices,))]  # type: ignore[list-item]


def open_animation(data: bytes) -> KmqImageFile:
    """Open the file `data`, raising ReadError instead of OSError if it is corrupt."""
    try:
        return KmqImageFile(io.BytesIO(data))
    except OSError as error:
        raise ReadError(str(error)) from error


class _Decoder(ImageFile.PyDecoder):
    _pulls_fd = True

    def decode(self, buffer: Any) -> tuple[int, int]:
        with _convert_read_error():
            self.set_as_raw(self.args[0]().tobytes())
        return -1, 0


Image.register_decoder("kmq", _Decoder)
