"""The base classes for the work on one file. A job is picklable, and reports instead of raising."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import IO, TYPE_CHECKING, Any, ClassVar

from kmq.batch.discovery import STREAM, InputFile
from kmq.batch.report import Report, Status
from kmq.encode.report_fields import get_result_fields
from kmq.encode.result import Result
from kmq.errors import KmqError, MultiFrameError, UnmetError, WriteError, describe_error
from kmq.files.access import Access
from kmq.files.atomic import copy_times, probe_default_mode, write_atomically
from kmq.formats.reader import open_seekable
from kmq.options import AUTO, Options
from kmq.parallel import current_input, thread_limit

if TYPE_CHECKING:
    from kmq.optimize.rewrite import Rewritten

_DEFAULTS = Options()
_LOW_QUALITY, _MEDIUM_QUALITY = 30, 50  # "low" and "medium" on the SSIMULACRA2 scale


@dataclass(frozen=True, slots=True)
class Job:
    source: InputFile
    working_directory: str  # the base of relative paths, since a worker's own may differ
    output: str | None = None
    options: Options = _DEFAULTS
    keep_times: bool = False
    quiet: bool = False  # a successful report is not printed, so its scores are not computed
    output_note: str = ""  # appended to the report's message
    content: str = "auto"
    is_reviewed: bool = False  # the report carries images for the review page
    settings_file: Path | None = None

    def run(self, thread_count: int) -> Report:
        if self.source.early_report:
            return self.make_report(*self.source.early_report)
        token = thread_limit.set(thread_count)
        current_input.set(self.source.path)
        try:
            source = sys.stdin.buffer if self.source.path == STREAM else self.path
            with open_seekable(source) as file:
                size = file.seek(0, os.SEEK_END)
                report = self.process_file(file, size)
                return replace(report, input_bytes=report.input_bytes or size)
        except MultiFrameError as error:
            return self.make_report("error" if self.source.is_named else "skipped", str(error))
        except UnmetError as error:
            return self.make_report("unmet", str(error))
        except (KmqError, OSError, MemoryError) as error:
            return self.make_report("error", describe_error(error))
        except Exception as error:  # even a bug in kmq must not stop the other files
            message = f"unexpected {type(error).__name__}: {describe_error(error)}"
            return self.make_report("error", message)
        finally:
            thread_limit.reset(token)

    def process_file(self, file: IO[bytes], size: int) -> Report:
        """Do the job's work on the open `file` of `size` bytes."""
        raise NotImplementedError

    @property
    def path(self) -> Path:
        return Path(self.working_directory, self.source.path)

    @property
    def other_sources(self) -> list[Path]:
        """Further files that the output shows, whose permissions therefore limit its own."""
        return []

    @property
    def paths_in_project(self) -> tuple[PurePath, ...]:
        """The project-relative path of the source and, for a symlink, of its target."""
        from kmq.optimize.data_paths import get_project_path

        paths = [self.path, self.path.resolve()] if self.path.is_symlink() else [self.path]
        return tuple(
            get_project_path(path, self.working_directory, self.source.depth) for path in paths
        )

    def make_report(self, status: Status, *notes: str, **fields: Any) -> Report:
        """Return a report whose message joins the non-empty `notes`."""
        output = None if status in ("error", "skipped", "unmet") else self.output
        message = "; ".join(filter(None, [*notes, output and self.output_note]))
        return Report(self.source.path, output, status, message or None, **fields)

    def report_rewritten(self, status: Status, rewritten: Rewritten, *notes: str) -> Report:
        result, size = rewritten.result, len(rewritten.data)
        if isinstance(result, Result):
            return self.report_result(status, result, size, *rewritten.notes, *notes)
        fields = result | {"output_bytes": size, "quality": 100.0}
        return self.make_report(status, rewritten.message, *rewritten.notes, *notes, **fields)

    def report_result(self, status: Status, result: Result, size: int, *notes: str) -> Report:
        """Report `result`, whose file has `size` bytes. It is scored only if the report is read."""
        report = self.make_report(
            status, *result.notes, *notes, **get_result_fields(result), output_bytes=size
        )
        if self.is_reviewed:
            from kmq.review.images import make_review_images

            report = replace(report, review_images=make_review_images(result))
        elif self.quiet and not report.exit_code:
            return report
        quality_note = self._describe_low_quality(result.quality)
        message = "; ".join(filter(None, [report.message, quality_note]))
        return replace(report, message=message or None, psnr=result.psnr, quality=result.quality)

    def _describe_low_quality(self, quality: float) -> str:
        """Return an explanation or a hint for a low `quality`, or an empty string."""
        options = self.options
        if options.fixed_palette and not options.shared:
            # Such a palette serves a display, on which the image may still look correct.
            cause = "the quality is low because the given colours cannot match the source's"
            return cause if quality < _LOW_QUALITY else ""
        can_resize = options.max_size and options.resize != AUTO and options.fit == "inside"
        is_new_file = self.output == STREAM or self.output != self.source.path
        is_poor = can_resize and quality < _MEDIUM_QUALITY and is_new_file
        return "--resize auto may look better in these bytes" if is_poor else ""


RunJobs = Callable[[Sequence[Job]], Iterator[Report]]  # yields one report per job, in order


@dataclass(frozen=True, slots=True)
class OutputJob(Job):
    """Writes a new file, never overwriting by accident or granting more than the source does."""

    force: bool = False

    overwrite_hint: ClassVar[str] = "use --force to overwrite it"

    @property
    def name(self) -> str:
        """The stem of the output path, or of the source's when writing to standard output."""
        return Path(self.output if self.output and self.output != STREAM else self.source.path).stem

    def write_output(self, data: bytes) -> Status:
        """Write `data`. Return "written", or "unchanged" if the file has those bytes already."""
        try:
            if self.output == STREAM:
                with open(sys.stdout.fileno(), "wb", closefd=False) as stream:
                    stream.write(data)
                return "written"
            return self._write_file(Path(self.working_directory, self.output or ""), data)
        except (OSError, WriteError) as error:
            raise WriteError(f"cannot write {self.output}: {describe_error(error)}") from error

    def _write_file(self, target: Path, data: bytes) -> Status:
        """Write `data` to `target`, limited to the access that every source grants."""

        def check_overwrite(_temporary_path: str = "") -> None:
            if not self.force and target.is_file():
                raise WriteError(f"it exists; {self.overwrite_hint}")

        source = 0 if self.source.path == STREAM else self.path
        status = os.stat(source)
        is_file = stat.S_ISREG(status.st_mode)  # a pipe has no permissions or times to copy
        times = status if self.keep_times and is_file else None
        mask = self._create_mirror_directories(target)
        access = Access.from_file(source).mask_mode(mask) if is_file else None
        for other_access in map(Access.from_file, filter(Path.is_file, self.other_sources)):
            access = (access or other_access).limit_to(other_access)
        if target.is_file() and target.stat().st_size == len(data) and target.read_bytes() == data:
            _update_attributes(target, access, times)
            return "unchanged"
        check_overwrite()
        write_atomically(target, data, access, times_source=times, before_rename=check_overwrite)
        return "written"

    def _create_mirror_directories(self, target: Path) -> int:
        """Create the directories above `target`, and return a mask for its mode.

        An existing directory is not modified. If it admits more users than the source's directory
        does, the mask denies them access to the file.
        """
        source_directories, output_directories = (
            _list_parent_directories(path, self.source.depth) for path in (self.path, target)
        )
        if not os.path.isdir(output_directories[0]):
            os.makedirs(output_directories[0], exist_ok=True)
        mask = 0o777
        for source_directory, output_directory in zip(
            source_directories[1:], output_directories[1:], strict=True
        ):
            source_access = Access.from_file(source_directory)
            with suppress(FileExistsError):
                os.mkdir(output_directory, 0o700)
                default_mode = probe_default_mode(output_directory)
                mode = source_access.mode & (default_mode | stat.S_ISGID | stat.S_ISVTX)
                source_access._replace(mode=mode | 0o700).apply_to(output_directory)
            actual = Access.from_file(output_directory)
            extra_search_bits = actual.mode & ~actual.limit_to(source_access).mode & 0o011
            mask &= ~(extra_search_bits * 0o7)
        return mask


def _list_parent_directories(path: Path, depth: int) -> list[str]:
    """Return the `depth` + 1 directories above `path`, outermost first."""
    directories = [os.path.dirname(path)]
    for _ in range(depth):
        directories.insert(0, os.path.dirname(directories[0]))
    return directories


def _update_attributes(
    output: Path, source_access: Access | None, source_status: os.stat_result | None
) -> None:
    """Restrict an unchanged `output` to `source_access`, and copy the source's times."""
    actual = Access.from_file(output)
    if source_access and (expected := actual.limit_to(source_access)) != actual:
        with suppress(OSError):  # as on FAT, which has no permissions
            output.chmod(expected.mode)
    if source_status and output.stat().st_mtime_ns != source_status.st_mtime_ns:
        copy_times(source_status, output)
