"""The return type of `kmq.compress`, and its implementation for still images."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING

from kmq.arrays import UInt8Array
from kmq.files import write_atomically
from kmq.formats import get_format, resolve_format
from kmq.formats.writer import WriteOptions
from kmq.metrics.quality_metric import ComparedImages, to_quality

if TYPE_CHECKING:
    from PIL import Image

    from kmq.encode.candidate import Candidate
    from kmq.encode.targets import Encoding


class Result(ABC):
    """A compressed image or animation, with its metrics."""

    def __init__(
        self,
        encoding: Encoding,
        format: str,
        notes: tuple[str, ...],
        color_count: int,
        bits_per_index: int,
        frame_count: int = 1,
        duration: float | None = None,
    ) -> None:
        """Wrap `encoding`. `notes` describe losses that its score does not measure."""
        self._encoding, self._format, self._notes = encoding, format, notes
        self._max_quality = 99.9 if notes else 100
        if deficit := encoding.local_quality_deficit:
            limits = f"the limits of quality {to_quality(100 - deficit):g}"
            self._notes += (f"{color_count} colours keep the local error only within {limits}",)
        self._image = image = encoding.image
        self.palette: UInt8Array = image.palette[:, : image.channel_count]  # (n, 3) or (n, 4)
        self.indices: UInt8Array = image.indices
        self.width, self.height, self.colors = image.width, image.height, color_count
        self.source_width, self.source_height = self.width, self.height  # before any resizing
        self.frames, self.duration = frame_count, duration  # seconds per loop of an animation
        self.bits_per_index, self.raw_bits = bits_per_index, image.raw_bits * frame_count
        index_bits = bits_per_index * image.indices.size * frame_count
        self.packed_bits = 8 * image.channel_count * color_count + index_bits

    def __repr__(self) -> str:
        size = f"{self.width}×{self.height}"
        return f"<kmq.Result {size}, {self.colors} colours, quality {self.quality}>"

    @property
    def psnr(self) -> float | None:
        return self._encoding.psnr

    @property
    def quality(self) -> float:
        return min(self._max_quality, self._encoding.quality)

    @property
    def notes(self) -> tuple[str, ...]:
        """Losses from decoding, from quantization, and from each format written so far."""
        return tuple(dict.fromkeys(self._notes + self._encoding.encoded.notes))

    @abstractmethod
    def worst_place(self, quality: float) -> float:
        """Return the highest quality, up to `quality`, whose six local error limits are met."""

    @abstractmethod
    def to_image(self) -> Image.Image: ...

    def to_bytes(self, format: str | None = None) -> bytes:
        """Return the file in `format`, which defaults to the one passed to `compress`."""
        return self._encode_file(format or self._format, "")

    def save(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Write the file atomically, in `format` or else the one that the suffix names."""
        path = Path(path)
        format = resolve_format(path, format) or self._format
        write_atomically(path, self._encode_file(format, path.stem))

    @property
    @abstractmethod
    def _worst_frame(self) -> ComparedImages | None:
        """The lowest-scoring frame and its source, for the review page. None if lossless."""

    @abstractmethod
    def _encode_file(self, format: str, name: str) -> bytes:
        """Return the file in `format`. `name` is the identifier for formats that store one."""


class StillResult(Result):
    _encoding: Candidate

    def __init__(self, candidate: Candidate, notes: tuple[str, ...]) -> None:
        image, format = candidate.image, candidate.format
        bits_per_index = get_format(format).get_bits_per_index(image)
        super().__init__(candidate, format, notes, image.color_count, bits_per_index)

    def worst_place(self, quality: float) -> float:
        local_quality = self._encoding.measure_local_quality(quality)
        return to_quality(local_quality) if local_quality < quality else quality

    def to_image(self) -> Image.Image:
        return self._image.to_pillow()

    @property
    def _worst_frame(self) -> ComparedImages | None:
        source = self._encoding.metric.source
        return None if self.psnr is None else ComparedImages(source, self._image)

    def _encode_file(self, format: str, name: str) -> bytes:
        output_format, effort = get_format(format), self._encoding.write_options.effort
        if format == self._format and not (name and output_format.stores_name):
            return self._encoding.encoded.data
        data, notes = output_format.encode(self._image, WriteOptions(effort, name=name))
        self._notes += notes
        return data
