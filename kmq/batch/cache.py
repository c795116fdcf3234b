"""Caches the reports of files that need no change, so that a later run only has to hash them.

The cache only saves time: after any failure in it, the jobs simply run again.
"""

import json
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cache
from hashlib import file_digest, sha256
from pathlib import Path

from kmq.batch.in_place import InPlaceJob
from kmq.batch.job import Job, RunJobs
from kmq.batch.report import Report
from kmq.files.paths import get_cache_directory
from kmq.optimize.policy import Reason

_MAX_ENTRY_COUNT = 200_000  # about 30 MB
_SAVE_INTERVAL_SECONDS = 5  # so that an interrupted run keeps most of its results
_DAY_SECONDS = 86_400
_LOCK_TIMEOUT_SECONDS = 2  # for a concurrent run
_DATABASE_NAME = "known.sqlite"
_CACHED_SUFFIXES = ".png", ".apng", ".gif"  # other files are checked by their headers alone
_CREATE_TABLE = "CREATE TABLE IF NOT EXISTS known (key BLOB PRIMARY KEY, report TEXT, day INTEGER)"


def run_uncached(jobs: Sequence[Job], run_jobs: RunJobs) -> Iterator[Report]:
    """Yield a report for each of `jobs`, and pass only the cache misses to `run_jobs`."""
    keys = [_compute_key(job) for job in jobs]
    cached_reports = _load_reports(jobs, keys)
    new_reports = run_jobs([job for index, job in enumerate(jobs) if index not in cached_reports])
    pending: list[tuple[bytes, Report]] = []
    last_save_time = time.monotonic()
    for index, (job, key) in enumerate(zip(jobs, keys, strict=True)):
        report = cached_reports.get(index) or next(new_reports)
        is_new = index not in cached_reports
        # The key is computed again, in case the file was edited meanwhile.
        if key and is_new and _is_cacheable(report) and _compute_key(job) == key:
            pending.append((key, report))
        is_due = time.monotonic() > last_save_time + _SAVE_INTERVAL_SECONDS
        if pending and (is_due or index == len(jobs) - 1):
            _store_reports(pending)
            pending, last_save_time = [], time.monotonic()
        yield report


def _is_cacheable(report: Report) -> bool:
    """Exclude a failure to keep the owner, which a write may be the first to reveal."""
    return report.status in ("kept", "skipped") and report.reason is not Reason.FOREIGN_OWNER


def _compute_key(job: Job) -> bytes | None:
    """Hash kmq's source, the file's contents and the job's options. None means uncacheable."""
    if not isinstance(job, InPlaceJob) or job.source.early_report:
        return None
    with suppress(OSError, ValueError):
        if job.path.is_file() and job.path.suffix.lower() in _CACHED_SUFFIXES:
            with job.path.open("rb") as file:
                content_digest = file_digest(file, "sha256").digest()
            conditions = ascii(job.cache_conditions).encode()
            return sha256(_hash_package_source() + content_digest + conditions).digest()
    return None


@cache
def _hash_package_source() -> bytes:
    """Return a digest of kmq's source, since two commits can share a version number."""
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return sha256(b"".join(path.read_bytes() for path in sources)).digest()


def _load_reports(jobs: Sequence[Job], keys: Sequence[bytes | None]) -> dict[int, Report]:
    """Return the cached reports by job index, and mark their entries as used today."""
    cached_reports: dict[int, Report] = {}

    def look_up(database: sqlite3.Connection, today: int) -> None:
        for index, key in enumerate(keys):
            for (row,) in database.execute("SELECT report FROM known WHERE key = ?", [key]):
                status, message, reason, input_bytes, output_bytes = json.loads(row)
                sizes = {"input_bytes": input_bytes, "output_bytes": output_bytes}
                cached_reports[index] = jobs[index].make_report(
                    status, message, reason=reason and Reason(reason), **sizes
                )
        usage_updates = [(today, keys[index], today) for index in cached_reports]
        database.executemany("UPDATE known SET day = ? WHERE key = ? AND day < ?", usage_updates)

    if any(keys):
        _run_transaction(look_up)
    return {index: report for index, report in cached_reports.items() if _is_cacheable(report)}


def _store_reports(reports: Sequence[tuple[bytes, Report]]) -> None:
    """Insert (key, report) pairs, and evict the least recently used entries over the limit."""

    def store(database: sqlite3.Connection, today: int) -> None:
        for key, report in reports:
            reason = report.reason and report.reason.value
            sizes = (report.input_bytes, report.output_bytes)
            row = json.dumps([report.status, report.message, reason, *sizes])
            database.execute("INSERT OR REPLACE INTO known VALUES (?, ?, ?)", [key, row, today])
        oldest = "SELECT rowid FROM known ORDER BY day DESC, rowid DESC LIMIT -1 OFFSET ?"
        database.execute(f"DELETE FROM known WHERE rowid IN ({oldest})", [_MAX_ENTRY_COUNT])

    _run_transaction(store)


def _run_transaction(transaction: Callable[[sqlite3.Connection, int], None]) -> None:
    """Run `transaction` with today's day number. Close at once, since workers are forked."""
    if not (directory := get_cache_directory()):
        return
    with suppress(OSError):
        directory.mkdir(0o700, parents=True, exist_ok=True)
        try:
            database = sqlite3.connect(directory / _DATABASE_NAME, _LOCK_TIMEOUT_SECONDS)
            with closing(database), database:
                database.execute("PRAGMA synchronous = OFF")
                database.execute(_CREATE_TABLE)
                transaction(database, int(time.time() // _DAY_SECONDS))
        except sqlite3.OperationalError:  # it is busy, or cannot be written
            pass
        except (sqlite3.DatabaseError, ValueError, TypeError):  # it is damaged
            (directory / _DATABASE_NAME).unlink()
