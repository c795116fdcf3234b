"""The jobs of `kmq inspect`: describe an image, compare it, or save its palette."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple

import numpy as np

from kmq.batch.discovery import InputFile
from kmq.batch.job import Job, OutputJob
from kmq.batch.plan import IoOptions, Output, check_output_conflicts
from kmq.batch.report import Report
from kmq.color import to_hex
from kmq.encode.report_fields import get_palette_fields
from kmq.errors import OptionError, ReadError, WriteError, describe_error
from kmq.formats.kmq import container
from kmq.formats.reader import detect_format, open_image, read_kmq_bytes
from kmq.image import Animation, Metadata, PaletteImage, RgbaImage, as_packed_rgba, count_index_bits
from kmq.limits import MAX_COLORS
from kmq.metrics.quality_metric import QualityMetric, compute_psnr, to_quality
from kmq.palette.fixed import get_srgb_palette
from kmq.palette.indexing import count_colors, index_and_sort
from kmq.palette.palette_file import check_suffix, serialize_palette
from kmq.parallel import report_progress, split_into_strips
from kmq.srgb import (
    convert_frames_to_srgb,
    convert_image_to_srgb,
    is_convertible,
    is_same_color_space,
)

_DURATION_TOLERANCE = 0.05  # seconds; formats round frame durations differently


def get_first_frame(animation: Animation) -> RgbaImage:
    """Return the first frame that is shown, which skips an APNG's default image."""
    return next(image for image, duration in animation.iter_frames() if duration)


def get_animation_fields(animation: Animation) -> dict[str, Any]:
    """Decode every frame, which detects damage. `colors` is the maximum in any frame."""
    color_count, channel_count = 0, 3
    for frame_number, image in enumerate(animation.iter_images(), 1):
        report_progress(frame_number, len(animation.durations))
        color_count = max(color_count, count_colors(image))
        channel_count = max(channel_count, 3 + int(image.pixels[..., 3].min() < 255))
    pixel_count = animation.width * animation.height * animation.frame_count
    bits = count_index_bits(color_count) if color_count <= MAX_COLORS else None
    return {
        "colors": color_count,
        "bits_per_index": bits,
        "raw_bits": 8 * channel_count * pixel_count,
        "packed_bits": bits and 8 * channel_count * color_count + bits * pixel_count,
        "frames": animation.frame_count,
        "duration": animation.duration_seconds,
    }


def _requires_conversion(original: Metadata, result: Metadata) -> bool:
    """Return True if the colour spaces differ, so that both images must be compared in sRGB."""
    if is_same_color_space(original, result):
        return False
    if not (is_convertible(original) and is_convertible(result)):
        raise ReadError("its colour space differs from the original's, and one is HDR or unusual")
    return True


def compare_animations(original: Animation, result: Animation) -> dict[str, Any]:
    """Return the PSNR and quality of `result`, sampled at the midpoint of each original frame."""
    from kmq.animation.pass_result import SequenceMetrics

    if abs(original.duration_seconds - result.duration_seconds) > _DURATION_TOLERANCE:
        lengths = (f"{animation.duration_seconds:g} s" for animation in (result, original))
        raise ReadError("it lasts {}, but the original lasts {}".format(*lengths))
    if is_converted := _requires_conversion(original.metadata, result.metadata):
        original, result = convert_frames_to_srgb(original), convert_frames_to_srgb(result)
    metrics, result_frames = SequenceMetrics(), _iter_timed_frames(result)
    result_frame, _, result_end = next(result_frames)
    for image, start, end in _iter_timed_frames(original):
        while result_end <= (start + end) / 2 and (next_frame := next(result_frames, None)):
            result_frame, _, result_end = next_frame
        metrics.add_frame(image, result_frame)
    quality = to_quality(metrics.min_score) if is_converted else metrics.quality
    return {"psnr": metrics.psnr, "quality": quality}


def _iter_timed_frames(animation: Animation) -> Iterator[tuple[RgbaImage, float, float]]:
    """Yield each shown frame with its start and end time in seconds."""
    time = 0.0
    for image, duration in animation.iter_frames():
        if duration:
            yield image, time, time + duration
        time += duration


class Inspection(NamedTuple):
    image: PaletteImage | RgbaImage
    index_fractions: list[float]
    original: RgbaImage | None
    report: Report


@dataclass(frozen=True, slots=True)
class InspectJob(OutputJob):
    against: str | None = None

    def process_file(self, file: IO[bytes], size: int) -> Report:
        return self.inspect(file).report

    def inspect(self, file: IO[bytes]) -> Inspection:
        """Decode `file`, and return its report together with the images that a plot needs."""
        with open_image(file) as source, self._open_original() as original:
            if isinstance(source, RgbaImage) and (
                original is None or isinstance(original, RgbaImage)
            ):
                return self._inspect_still(file, source, original)
            if isinstance(source, RgbaImage) or isinstance(original, RgbaImage):
                raise ReadError(f"only one of it and {self.against} is an animation")
            return self._inspect_animation(file, source, original)

    def _inspect_animation(
        self, file: IO[bytes], animation: Animation, original: Animation | None
    ) -> Inspection:
        """Inspect all frames. The palette and the returned images are those of the first."""
        first = get_first_frame(animation)._replace(indexed=None)
        inspection = self._inspect_still(file, first, original and get_first_frame(original))
        fields = get_animation_fields(animation) | (
            compare_animations(original, animation) if original else {}
        )
        details = (inspection.report.details or {}) | {"plays": animation.play_count}
        return inspection._replace(report=replace(inspection.report, **fields, details=details))

    def _inspect_still(
        self, file: IO[bytes], source: RgbaImage, original: RgbaImage | None
    ) -> Inspection:
        """Describe `source` and its palette, and score it against `original` if given."""
        image = source.indexed or index_and_sort(source) or source
        notes = tuple(f"in reading it, {note}" for note in source.notes if not source.indexed)
        details = _get_file_details(file, image.metadata)
        fractions: list[float] = []
        if isinstance(image, PaletteImage):
            fields, fractions = get_palette_fields(image), _compute_index_fractions(image)
            entries = zip(map(to_hex, image.palette), fractions, strict=True)
            details["palette"] = [{"color": color, "share": share} for color, share in entries]
        else:
            fields, details["palette"] = _get_truecolor_fields(image), None
        if original:
            if original.pixels.shape != source.pixels.shape:
                raise ReadError(
                    f"it is {_format_size(source)}, but {self.against} is {_format_size(original)}"
                )
            notes += tuple(f"in reading the original, {note}" for note in original.notes)
            if is_converted := _requires_conversion(original.metadata, source.metadata):
                notes += ("the colour spaces differ, so both images were compared in sRGB",)
                original = convert_image_to_srgb(original)
                source = convert_image_to_srgb(
                    image.to_rgba_image() if isinstance(image, PaletteImage) else image
                )
                image = source.indexed or source
            psnr_db = fields["psnr"] = compute_psnr(original, image)
            lossless = psnr_db is None and not is_converted  # conversion rounds and clips
            fields["quality"] = (
                100.0 if lossless else to_quality(QualityMetric(original).score(image))
            )
        report = self.make_report("ok", *notes, **fields, details=details)
        return Inspection(image, fractions, original, report)

    @contextmanager
    def _open_original(self) -> Iterator[RgbaImage | Animation | None]:
        """Yield the image named by `against`, or None without that option."""
        with ExitStack() as stack:
            try:
                path = self.against and Path(self.working_directory, self.against)
                original = stack.enter_context(open_image(path)) if path else None
            except (ReadError, OSError) as error:
                raise ReadError(f"the original {self.against}: {describe_error(error)}") from error
            yield original


def _get_file_details(file: IO[bytes], metadata: Metadata) -> dict[str, Any]:
    details: dict[str, Any] = {"format": detect_format(file)}
    if details["format"] == "kmq":
        packed = container.parse_header(read_kmq_bytes(file)).coding == container.CODING_PACKED
        details["coding"] = "packed" if packed else "context"
    details["dpi"] = metadata.dpi and [round(value, 1) for value in metadata.dpi]
    details["profile_bytes"] = len(metadata.profile)
    details["color_chunks"] = [name.decode() for name in metadata.chunks if name != b"pHYs"]
    return details


def _format_size(image: RgbaImage) -> str:
    return "{1}×{0}".format(*image.pixels.shape)


def _compute_index_fractions(image: PaletteImage) -> list[float]:
    counts = np.zeros(image.color_count)
    for rows in split_into_strips(image.indices.shape):
        counts += np.bincount(image.indices[rows].ravel(), minlength=image.color_count)
    fractions: list[float] = (counts / image.indices.size).tolist()
    return fractions


def _get_truecolor_fields(image: RgbaImage) -> dict[str, Any]:
    height, width, _ = image.pixels.shape
    packed_rgba = as_packed_rgba(image.pixels)
    return {
        "width": width,
        "height": height,
        "frames": 1,
        "colors": count_colors(image),
        "raw_bits": (24 if packed_rgba.min() >> 24 == 255 else 32) * packed_rgba.size,
    }


def plan_save_palette(
    io_options: IoOptions, files: list[InputFile], against: str | None
) -> list[Job]:
    if io_options.is_batch:
        raise OptionError("--save-palette takes one image")
    output = io_options.output or ""
    check_suffix(PurePath(output))
    check_output_conflicts([Output(file, output) for file in files], [against] if against else [])
    working_directory = os.getcwd()
    return [
        SavePaletteJob(file, working_directory, output, force=io_options.force, against=against)
        for file in files
    ]


class SavePaletteJob(InspectJob):
    __slots__ = ()

    def process_file(self, file: IO[bytes], size: int) -> Report:
        image, *_, report = self.inspect(file)
        if not isinstance(image, PaletteImage):
            raise WriteError(
                f"it has over {MAX_COLORS} colours, so no palette to save; compress it first"
            )
        self.write_output(serialize_palette(get_srgb_palette(image), PurePath(self.output or "")))
        return report
