"""Assigns every job its output path before anything is written."""

from __future__ import annotations

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

from kmq.batch.convert import DecompressJob, apply_shared_palette
from kmq.batch.discovery import IMAGE_SUFFIXES, KMQ_SUFFIXES, STREAM, FileSearch, InputFile
from kmq.batch.job import Job, OutputJob, RunJobs
from kmq.batch.report import Report
from kmq.errors import OptionError, WriteError, check_choice
from kmq.files.atomic import allocate_temporary_path
from kmq.formats import FORMATS, get_format, resolve_format
from kmq.options import Options

if TYPE_CHECKING:
    from kmq.batch.review_writer import ReviewWriter
    from kmq.optimize.backup import BackupStore


class Output(NamedTuple):
    source: InputFile
    path: str
    note: str = ""


def assign_output_paths(
    files: Sequence[InputFile], directory: str | None, suffix: str
) -> list[Output]:
    """Return an output with `suffix` for each of `files`, in `directory` or beside its source.

    Sources whose outputs would have the same path keep their own suffix in front of `suffix`.
    """
    full_paths = [
        os.path.join(directory, file.relative_path) if directory else file.path for file in files
    ]
    stems = [os.path.splitext(path)[0] for path in full_paths]
    paths_by_stem: defaultdict[str, set[str]] = defaultdict(set)
    for path, stem in zip(full_paths, stems, strict=True):
        paths_by_stem[_normalize_case(stem)].add(_normalize_case(path))
    paths, alternative_paths = [], []
    for path, stem in zip(full_paths, stems, strict=True):
        has_conflict = len(paths_by_stem[_normalize_case(stem)]) > 1
        paths.append((path if has_conflict else stem) + suffix)
        alternative_paths.append((stem if has_conflict else path) + suffix)
    in_use = set(map(_normalize_case, [*paths, *(file.path for file in files)]))
    notes = [
        f"{path} is stale, since the output's name has changed"
        if os.path.isfile(path) and _normalize_case(path) not in in_use
        else ""
        for path in alternative_paths
    ]
    return list(map(Output, files, paths, notes))


def check_output_conflicts(outputs: Sequence[Output], protected_paths: Sequence[str]) -> None:
    """Raise `WriteError` if an output equals another, an input or one of `protected_paths`."""
    inputs = {
        _get_file_identity(path)
        for path in [*protected_paths, *(output.source.path for output in outputs)]
    }
    real_paths = [os.path.realpath(output.path) for output in outputs]
    case_fold_counts = Counter(map(_normalize_case, real_paths))
    writers: dict[str, str] = {}
    for (file, output, _), real_path in zip(outputs, real_paths, strict=True):
        if os.path.exists(output) and _get_file_identity(output) in inputs:
            raise WriteError(
                f"{file.path}: its output, {output}, is an input; "
                "give -o another path, or use --in-place"
            )
        if case_fold_counts[_normalize_case(real_path)] > 1 and _is_case_insensitive(real_path):
            real_path = _normalize_case(real_path)
        if (first := writers.setdefault(real_path, file.path)) != file.path:
            raise WriteError(f"{first} and {file.path} would both be written to {output}")


def _normalize_case(path: str) -> str:
    """Return a key that is equal for all paths that macOS or Windows treat as the same."""
    if not path.isascii():
        from unicodedata import normalize

        path = normalize("NFD", path)
    return os.path.normpath(path).casefold()


def _is_case_insensitive(path: str) -> bool:
    """Probe the directory that will hold `path` with a temporary file."""
    directory = next(directory for directory in Path(path).parents if directory.is_dir())
    with suppress(OSError), allocate_temporary_path(directory) as probe:
        Path(probe).touch(exist_ok=False)
        return os.path.exists(directory / os.path.basename(probe).upper())
    return False


def _get_file_identity(path: str) -> int | None:
    """Return the device and inode numbers as one integer, or None if `path` does not exist."""
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return status.st_dev << 128 | status.st_ino
    return None


class BatchPlan(NamedTuple):
    jobs: list[Job]
    omitted_counts: Counter[str]  # the paths without a report, by reason
    shared_options: Options | None = None  # for learning a palette that all jobs share
    uses_cache: bool = False
    review: ReviewWriter | None = None
    backup_store: BackupStore | None = None  # pruned after the last job

    def replace_job_fields(self, **fields: Any) -> BatchPlan:
        """Return a copy in which every job has these dataclass `fields`."""
        return self._replace(jobs=[replace(job, **fields) for job in self.jobs])

    def run(self, run_jobs: RunJobs) -> Iterator[Report]:
        """Yield the jobs' reports in order. `run_jobs` executes a list of jobs."""
        jobs = self.jobs
        if self.shared_options:
            jobs = apply_shared_palette(jobs, self.shared_options, run_jobs)
        if self.uses_cache:
            from kmq.batch.cache import run_uncached

            run_jobs = partial(run_uncached, run_jobs=run_jobs)
        if self.review:
            run_jobs = partial(self.review.run_and_write, run_jobs, self.omitted_counts)
        start_time, stored_bytes = time.time(), 0
        for report in run_jobs(jobs):
            stored_bytes += (report.input_bytes or 0) * report.is_backed_up
            yield report
        if self.backup_store:
            with suppress(OSError):  # the jobs have reported a store that cannot be written
                self.backup_store.prune_if_due(start_time, stored_bytes)


class IoOptions(NamedTuple):
    inputs: tuple[str, ...]
    output: str | None = None
    exclude: tuple[str, ...] = ()
    force: bool = False
    keep_times: bool = False
    is_joined: bool = False  # all inputs make one output

    @classmethod
    def from_arguments(
        cls,
        inputs: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        output: str | os.PathLike[str] | None = None,
        exclude: Iterable[str] = (),
        force: bool = False,
        keep_times: bool = False,
        is_joined: bool = False,
    ) -> IoOptions:
        """Validate the arguments, and convert `inputs` and `exclude` to tuples of strings."""
        paths = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        names = tuple(os.fspath(name) for name in paths)
        if STREAM in names and len(names) > 1:
            raise OptionError("standard input (-) must be the only input")
        if output == "":
            raise OptionError("the output's name is empty")
        patterns = (exclude,) if isinstance(exclude, str) else tuple(exclude)
        output_path = None if output is None else os.fspath(output)
        return cls(names, output_path, patterns, force, keep_times, is_joined)

    @property
    def has_directory(self) -> bool:
        return any(name != STREAM and os.path.isdir(name) for name in self.inputs)

    @property
    def is_batch(self) -> bool:
        return not self.is_joined and (len(self.inputs) != 1 or self.has_directory)

    @property
    def writes_to_stream(self) -> bool:
        return (self.output or next(iter(self.inputs), None)) == STREAM

    @property
    def writes_to_directory(self) -> bool:
        if self.output is None or self.output == STREAM:
            return False
        return self.is_batch or os.path.isdir(self.output) or self.output.endswith(("/", os.sep))

    def resolve_format(self, requested: str | None, default: str) -> str:
        """Return the output format from `requested`, the output's suffix, or `default`."""
        choices = FORMATS[FORMATS.index(default) :]
        if self.output and not self.writes_to_directory:
            requested = resolve_format(PurePath(self.output), requested, choices)
        check_choice("format", requested or default, choices)
        return requested or default

    def find_files(
        self, suffixes: frozenset[str], unsupported_suffixes: frozenset[str] = frozenset()
    ) -> tuple[list[InputFile], Counter[str]]:
        """Return the input files with `suffixes`, and the counts of the omitted paths by reason."""
        search = FileSearch(suffixes, self.exclude, self.output, unsupported_suffixes)
        return search.find_files(self.inputs), search.omitted_counts


def plan_decompression(io_options: IoOptions, format: str | None) -> BatchPlan:
    options = Options(format=io_options.resolve_format(format, "png"))
    files, omitted_counts = io_options.find_files(KMQ_SUFFIXES)
    # The default output, beside the .kmq file, may be the user's original.
    io_options = io_options._replace(force=io_options.force and io_options.output is not None)
    return BatchPlan(make_output_jobs(DecompressJob, io_options, files, options), omitted_counts)


def make_output_jobs(
    job_type: type[OutputJob],
    io_options: IoOptions,
    files: list[InputFile],
    options: Options,
    protected_paths: Sequence[str] = (),
    content: str = "auto",
) -> list[Job]:
    # Skipped files get no output: a photo's raw file must not rename its JPEG's output.
    unskipped = [
        file for file in files if not file.early_report or file.early_report[0] != "skipped"
    ]
    outputs = _resolve_outputs(io_options, unskipped, options.format)
    if not io_options.writes_to_stream:
        check_output_conflicts(
            [output for output in outputs if not output.source.early_report], protected_paths
        )
    by_source = {output.source: output for output in outputs}
    working_directory = os.getcwd()
    make_job = partial(job_type, options=options, keep_times=io_options.keep_times, content=content)
    return [
        make_job(file, working_directory, path, output_note=note, force=io_options.force)
        for file, path, note in (by_source.get(file) or Output(file, "") for file in files)
    ]


def _resolve_outputs(io_options: IoOptions, files: list[InputFile], format: str) -> list[Output]:
    """Return the output of each of `files`: standard output, one file, or a directory entry."""
    if io_options.writes_to_stream and io_options.is_batch:
        raise OptionError("standard output (-o -) takes one image; give a directory for several")
    if io_options.writes_to_stream:
        return [Output(file, STREAM) for file in files]
    if io_options.writes_to_directory and STREAM in io_options.inputs:
        raise OptionError("standard input has no name, so -o must be a file")
    if io_options.output and io_options.writes_to_directory and _is_file_name(io_options.output):
        raise OptionError(
            f"with a directory or several inputs, -o must be a directory, and {io_options.output} "
            "names a file; end a new directory's name with /"
        )
    if io_options.output and not io_options.writes_to_directory:
        return [Output(file, io_options.output) for file in files]
    return assign_output_paths(files, io_options.output, get_format(format).suffixes[0])


def _is_file_name(output: str) -> bool:
    """Return True if `output` is an existing file, or a new path with an image suffix."""
    if os.path.exists(output):
        return os.path.isfile(output)
    suffix = os.path.splitext(output)[1].lower()
    return bool(suffix) and (
        suffix in IMAGE_SUFFIXES or any(suffix in get_format(name).suffixes for name in FORMATS)
    )
