"""The jobs that compress, animate or decompress into a new file, and the first pass of --shared."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from kmq.batch.job import Job, OutputJob, RunJobs
from kmq.batch.report import Report
from kmq.encode.report_fields import get_palette_fields, get_result_fields
from kmq.encode.shared_palette import ColorSummary, SharedPalette
from kmq.encode.targets import get_max_colors
from kmq.errors import ReadError, UnmetError
from kmq.formats import get_format
from kmq.formats.ancillary_metadata import describe_dropped_metadata
from kmq.formats.kmq import container
from kmq.formats.reader import (
    REWRITABLE_FORMATS,
    create_animation,
    detect_format,
    open_image,
    read_animation,
    read_kmq_bytes,
)
from kmq.formats.writer import WriteOptions
from kmq.image import Animation, RgbaImage
from kmq.options import Options
from kmq.pipeline import compress_image
from kmq.transform import apply_transforms


class CompressJob(OutputJob):
    __slots__ = ()

    def process_file(self, file: IO[bytes], size: int) -> Report:
        metadata_message = "" if self.quiet else describe_dropped_metadata(file)
        if (format := detect_format(file)) == self.options.format and format in REWRITABLE_FORMATS:
            return self._rewrite_same_format(file, metadata_message)
        with open_image(file) as image:
            result = compress_image(image, self.options, self.name)
            data = result.to_bytes()
            return self.report_result(self.write_output(data), result, len(data), metadata_message)

    def _rewrite_same_format(self, file: IO[bytes], metadata_message: str) -> Report:
        """Compress a PNG or GIF to its own format, where a copy of the source may be smallest."""
        from kmq.optimize.rewrite import Rewritten, rewrite_file
        from kmq.optimize.source_file import SourceFile

        source = SourceFile(file, self.options, self.paths_in_project, self.content, in_place=False)
        if isinstance(outcome := rewrite_file(source), Rewritten):
            return self.report_rewritten(self.write_output(outcome.data), outcome, metadata_message)
        if violation := source.limit_violation:
            raise UnmetError(violation, outcome.message)
        # Either property may detect damage, so both precede the write.
        fields, stripped_data = source.report_fields, source.stripped_data
        file.seek(0)
        status = self.write_output(stripped_data or file.read())
        return self.make_report(
            "kept" if status == "written" else status,
            f"{outcome.message}, so the pixel data was copied",
            metadata_message,
            **fields,
            output_bytes=source.size,
            quality=100.0,
        )


@dataclass(frozen=True, slots=True)
class AnimateJob(OutputJob):
    """Joins the stills at `frame_paths` into one animation."""

    frame_paths: tuple[str, ...] = ()

    @property
    def other_sources(self) -> list[Path]:
        return [Path(self.working_directory, name) for name in self.frame_paths]

    def process_file(self, file: IO[bytes], size: int) -> Report:
        paths = self.other_sources
        animation = create_animation(paths, self.frame_paths, self.options.fps)
        result = compress_image(animation, self.options)
        data = result.to_bytes()
        report = self.report_result(self.write_output(data), result, len(data))
        return replace(report, input_bytes=sum(path.stat().st_size for path in paths))


class DecompressJob(OutputJob):
    __slots__ = ()
    overwrite_hint = "name another output with -o, or overwrite it with -o and --force"

    def process_file(self, file: IO[bytes], size: int) -> Report:
        if container.is_animated(contents := read_kmq_bytes(file)):
            from kmq.animation.result import transcode_animation

            result = transcode_animation(read_animation(file), self.options)
            data = result.to_bytes()
            notes, fields = result.notes, get_result_fields(result)
        else:
            image, format = container.decode(contents), get_format(self.options.format)
            data, notes = format.encode(image, WriteOptions(name=self.name))
            fields = get_palette_fields(image, format.get_bits_per_index(image))
        return self.make_report(self.write_output(data), *notes, **fields, output_bytes=len(data))


class HistogramJob(Job):
    """Collects one image's colours for a shared palette, and returns them in `Report.details`."""

    __slots__ = ()

    def process_file(self, file: IO[bytes], size: int) -> Report:
        if not self.path.is_file():
            raise ReadError("--shared reads each input twice, so it cannot take a pipe")
        with open_image(file) as image:
            colors = self._collect_colors(apply_transforms(image, self.options))
        return self.make_report("ok", details={"colors": colors})

    def _collect_colors(self, image: RgbaImage | Animation) -> ColorSummary:
        if isinstance(image, RgbaImage):
            return ColorSummary.from_image(image, self.options)
        from kmq.animation.lossless import find_global_palette
        from kmq.animation.scenes import build_tile_atlas
        from kmq.animation.source import FrameSource

        # The sample of the frames may miss a rare colour, so exact colours are counted too.
        colors = find_global_palette(FrameSource(image, self.options), get_max_colors(self.options))
        atlas = build_tile_atlas(image, self.options)
        return ColorSummary.from_image(atlas, self.options)._replace(colors=colors)


def apply_shared_palette(jobs: Sequence[Job], options: Options, run_jobs: RunJobs) -> list[Job]:
    """Learn one palette from all inputs, and return `jobs` with it in their options.

    A job whose file cannot be read gets that failure as its early report.
    """
    shared_palette, checked_jobs = SharedPalette(options), []
    reports = run_jobs(
        [HistogramJob(job.source, job.working_directory, options=options) for job in jobs]
    )
    for job, report in zip(jobs, reports, strict=True):
        if report.details:
            shared_palette.add_summary(report.details["colors"])
        else:
            early_report = report.status, report.message or ""
            job = replace(job, source=job.source._replace(early_report=early_report))
        checked_jobs.append(job)
    if shared_palette.has_mixed_color_spaces and not options.srgb:
        return apply_shared_palette(checked_jobs, replace(options, srgb=True), run_jobs)
    if len(palette := shared_palette.build_palette()):
        colors = options.colors and len(palette)
        options = replace(options, palette=palette.tobytes(), colors=colors, shared=True)
    return [replace(job, options=options) for job in checked_jobs]
