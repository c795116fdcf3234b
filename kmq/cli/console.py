"""Prints reports to stdout or stderr as they arrive, with a progress bar and totals."""

from __future__ import annotations

import codecs
import io
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn, TextIO

import click

from kmq.cli import messages
from kmq.text import escape_unprintable

if TYPE_CHECKING:
    from tqdm import tqdm

    from kmq.batch.plan import IoOptions
    from kmq.batch.report import Report

_REFRESH_SECONDS = 0.5
_LOW_QUALITY = 70  # below "high" on the SSIMULACRA2 scale
_ASCII_FALLBACKS = str.maketrans({"→": "->", "×": "x", "λ": "lambda"})


def configure_output_encoding() -> None:
    """Make stdout and stderr replace unencodable characters with ASCII equivalents or escapes."""
    codecs.register_error("kmq", _replace_unencodable)
    # On Windows, a pipe or a log defaults to a legacy code page, which cannot encode most names.
    use_utf8 = sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8" if use_utf8 else None, errors="kmq")


def _replace_unencodable(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    replacement = error.object[error.start : error.end].translate(_ASCII_FALLBACKS)
    return replacement.encode("ascii", "backslashreplace").decode(), error.end


def _supports_color(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def print_line(message: str, stream: TextIO) -> None:
    click.echo(message, file=stream, color=_supports_color(stream))


class _ProgressBar:
    """A progress bar that appears only after the first refresh interval."""

    def __init__(self, total: int, is_enabled: bool) -> None:
        self.total, self.completed_count, self.is_enabled = total, 0, is_enabled
        self.bar: tqdm[NoReturn] | None = None
        self.frame_text = ""
        self.lock = threading.Lock()
        self.finished = threading.Event()

    def __enter__(self) -> _ProgressBar:
        if self.is_enabled:  # a thread keeps the elapsed time updating during a slow image
            from kmq.parallel import progress_callback

            progress_callback.set(self._set_frame)
            threading.Thread(target=self._refresh_periodically, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.finished.set()
            if self.bar is not None:
                self.bar.close()

    @contextmanager
    def advance(self) -> Iterator[None]:
        """Count one image, and hide the bar while the caller prints its report."""
        with self.lock:
            self.completed_count, self.frame_text = self.completed_count + 1, ""
            if self.bar is not None:
                self.bar.clear()
            yield
            if self.bar is not None:
                self.bar.n = self.completed_count
                self.bar.refresh()

    def _set_frame(self, frame_number: int, frame_count: int) -> None:
        self.frame_text = f"frame {frame_number:,} of {frame_count:,}"

    def _refresh_periodically(self) -> None:
        while not self.finished.wait(_REFRESH_SECONDS):
            with self.lock:
                if self.bar is not None:
                    self.bar.set_postfix_str(self.frame_text)
                elif not self.finished.is_set():
                    from tqdm import tqdm

                    tqdm.set_lock(threading.RLock())  # the default lock would leak on os._exit
                    self.bar = tqdm(
                        total=self.total, initial=self.completed_count, unit="image", leave=False
                    )


class Console:
    def __init__(
        self,
        io_options: IoOptions,
        as_json: bool,
        quiet: bool = False,
        *,
        uses_default_colors: bool = False,
        failures_only: bool = False,
        size_formatter: messages.SizeFormatter = messages.format_saving,
        stream: TextIO | None = None,
    ) -> None:
        """Create a console. `failures_only` is like `quiet`, but keeps the totals and progress."""
        self.io_options, self.as_json, self.quiet = io_options, as_json, quiet
        self.uses_default_colors, self.size_formatter = uses_default_colors, size_formatter
        self.failures_only, self.is_batch = failures_only or quiet, io_options.is_batch
        self.stream = stream or (sys.stderr if io_options.writes_to_stream else sys.stdout)

    def print_reports(
        self, reports: Iterable[Report], job_count: int, omitted_counts: Mapping[str, int]
    ) -> int:
        """Print every report, and return the highest exit code."""
        from kmq.batch.report import Totals, format_backup_warning
        from kmq.optimize.policy import Reason

        totals, exit_code, low_quality_count, has_warned = Totals(), 0, 0, False
        indexed_sizes: list[int] = []
        undo_paths: list[str] = []
        with _ProgressBar(job_count, is_enabled=not self.quiet and sys.stderr.isatty()) as progress:
            for report in reports:
                with progress.advance():
                    if report.backup_error and not has_warned:
                        warning = escape_unprintable(format_backup_warning(report.backup_error))
                        print_line(f"kmq: warning: {warning}", sys.stderr)
                        has_warned = True
                    self._print_report(report)
                totals.add(report)
                exit_code = max(exit_code, report.exit_code)
                low_quality_count += report.quality is not None and report.quality < _LOW_QUALITY
                if report.reason is Reason.NEEDS_INDEXED and report.status == "skipped":
                    indexed_sizes.append(report.input_bytes or 0)
                if report.is_backed_up:
                    undo_paths.append(report.input)
        if self.as_json or self.quiet:
            return exit_code
        if low_quality_count and self.uses_default_colors:
            print_line(messages.format_quality_hint(low_quality_count, self.is_batch), self.stream)
        totals_text = messages.format_totals(totals, omitted_counts, self.size_formatter)
        summary = [totals_text] if self.is_batch else []
        if self.is_batch and indexed_sizes:
            summary.append(messages.format_indexed_hint(indexed_sizes))
        if undo_paths:
            summary.append(messages.format_undo_hint(undo_paths, self.io_options.inputs, job_count))
        if summary:
            print_line("; ".join(summary), self.stream)
        return exit_code

    def _print_report(self, report: Report) -> None:
        """Print `report` as JSON, a line or a block. A failure goes to stderr."""
        has_failed = report.status in ("error", "unmet")
        if self.as_json:
            import json

            print_line(json.dumps(report.to_dict()), self.stream)
            if has_failed and self.stream is not sys.stderr:
                print_line(messages.format_failure(report), sys.stderr)
        elif has_failed:
            print_line(messages.format_failure(report), sys.stderr)
        elif self.failures_only and not report.exit_code:
            return
        elif (self.is_batch or self.quiet) and not report.details:
            print_line(messages.format_line(report, self.size_formatter), self.stream)
        else:
            block = messages.format_block(report, _supports_color(self.stream), self.size_formatter)
            print_line(block, self.stream)
