"""Collects a batch's reports, and writes the review page after the last one."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import NamedTuple, Self

from kmq.batch.config import KMQ_TOML, PYPROJECT, SettingsResolver
from kmq.batch.discovery import STREAM
from kmq.batch.job import Job, RunJobs
from kmq.batch.patterns import make_literal_pattern
from kmq.batch.report import Report, Totals
from kmq.errors import OptionError, WriteError, describe_error
from kmq.files.access import Access
from kmq.files.atomic import write_atomically
from kmq.optimize.data_paths import find_repository_root
from kmq.review.page import SIGNATURE, Exemption, ReviewEntry, ReviewPage


class ReviewWriter(NamedTuple):
    path: Path
    mode: str  # "check", "in-place" or "output"
    is_isolated: bool

    @classmethod
    def from_path(
        cls, name: str, mode: str, force: bool, jobs: Sequence[Job], isolated: bool
    ) -> Self:
        """Validate the output path `name` now, so that it cannot fail after files have changed."""
        path = Path(os.path.realpath(name))
        if Path(name).suffix.lower() not in (".html", ".htm"):
            raise OptionError(f"--review takes the name of an .html file, not {name}")
        if path.exists():
            image_paths = (
                os.path.realpath(output) for job in jobs for output in (job.path, job.output or "")
            )
            if not path.is_file() or str(path) in image_paths:
                raise WriteError(f"cannot write {name}: it is a directory or one of the images")
            with path.open("rb") as file:
                if not force and file.read(len(SIGNATURE)) != SIGNATURE:
                    raise WriteError(
                        f"{name} exists, and is no review; use --force to overwrite it"
                    )
        nearest = next(directory for directory in path.parents if directory.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise WriteError(f"cannot write {name}: {nearest} is not a writable directory")
        return cls(path, mode, isolated)

    def run_and_write(
        self, run_jobs: RunJobs, omitted_counts: Mapping[str, int], jobs: Sequence[Job]
    ) -> Iterator[Report]:
        """Yield the reports of `jobs` without their images, and then write the page."""
        review, totals, settings = ReviewPage(), Totals(), SettingsResolver()
        for job, report in zip(jobs, run_jobs(jobs), strict=True):
            review.add(_make_entry(job, report, settings))
            totals.add(report)
            yield replace(report, review_images=None)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            total_bytes = totals.input_bytes, totals.output_bytes
            html = review.render_html(self.mode, total_bytes, omitted_counts, self.is_isolated)
            write_atomically(self.path, html, self._compute_access(jobs))
        except OSError as error:
            raise WriteError(f"cannot write {self.path}: {describe_error(error)}") from error

    def _compute_access(self, jobs: Sequence[Job]) -> Access | None:
        """Grant access only to users who may read every source and search its directories."""
        files = (job for job in jobs if job.source.path != STREAM)
        sources = {path.resolve() for job in files for path in (job.path, *job.other_sources)}
        directories = {parent for path in sources for parent in path.parents} - {*self.path.parents}
        limits = []
        for path in sorted(sources) + sorted(directories):
            with suppress(OSError):
                access = Access.from_file(path)
                mode = access.mode if path in sources else (access.mode & 0o111) * 7
                limits.append(access._replace(mode=mode))
        if not limits:
            return None
        first, *others = limits
        return reduce(Access.limit_to, others, first._replace(mode=first.mode & 0o066 | 0o600))


def _make_entry(job: Job, report: Report, settings: SettingsResolver) -> ReviewEntry:
    """Return the page's entry for `report`, with an exemption rule if the result is lossy."""
    has_loss = report.review_images or report.source_width
    return ReviewEntry(
        report.input,
        report.status,
        report.message or "",
        report.reason and report.reason.value,
        report.input_bytes or _get_source_size(job),
        report.output_bytes,
        report.quality,
        report.colors,
        (report.width or 0, report.height or 0),
        (report.source_width, report.source_height or 0) if report.source_width else None,
        report.review_images,
        _make_exemption(job, settings) if has_loss and job.source.path != STREAM else None,
    )


def _get_source_size(job: Job) -> int:
    return job.path.stat().st_size if job.source.path != STREAM and job.path.is_file() else 0


def _make_exemption(job: Job, settings: SettingsResolver) -> Exemption:
    """Return a rule that keeps the image lossless, for its settings file or a new one."""
    path, working_directory = job.path.resolve(), Path(job.working_directory).resolve()
    input_directory = path.parents[min(max(0, job.source.depth - 1), len(path.parents) - 1)]
    project_root = find_repository_root(path.parent) or (
        working_directory if path.is_relative_to(working_directory) else input_directory
    )
    file = job.settings_file or _find_settings_path(settings, path) or project_root / KMQ_TOML
    is_inside = path.is_relative_to(file.parent)
    pattern = make_literal_pattern(path.relative_to(file.parent) if is_inside else Path(path.name))
    is_same_drive = file.drive == working_directory.drive
    return Exemption(
        os.path.relpath(file, working_directory) if is_same_drive else str(file),
        "tool.kmq.rules" if file.name == PYPROJECT else "rules",
        json.dumps(pattern if is_inside else f"**{pattern}", ensure_ascii=False),
    )


def _find_settings_path(settings: SettingsResolver, image: Path) -> Path | None:
    """Return the file that would govern `image`, for a run that read no settings."""
    with suppress(OptionError):
        return (file := settings.find_nearest(image.parent)) and file.path
    return None
