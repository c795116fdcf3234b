"""`kmq restore`: replaces rewritten files with their originals from the backup store."""

import io
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from kmq.batch.discovery import IMAGE_SUFFIXES, STREAM, FileSearch
from kmq.batch.job import Job
from kmq.batch.plan import IoOptions
from kmq.batch.report import Report
from kmq.errors import OptionError, ReadError
from kmq.files.atomic import find_write_restriction, replace_if_unchanged
from kmq.files.paths import get_backup_directory
from kmq.formats.reader import REWRITABLE_FORMATS, detect_format, has_lossy_marker
from kmq.optimize.backup import BackupStore, compute_digest, compute_path_digest
from kmq.optimize.data_paths import REPOSITORY_MARKERS


def run_restore(io_options: IoOptions) -> tuple[Iterator[Report], int, Counter[str]]:
    """Return a lazy iterator of reports, their count, and the counts of omitted paths."""
    if STREAM in io_options.inputs:
        raise OptionError("restore takes files and directories, not standard input")
    store = BackupStore(get_backup_directory())
    entries = list(store.iter_entries())
    make_job = partial(
        RestoreJob,
        keep_times=io_options.keep_times,
        store=store,
        original_digests=frozenset(entry.original_digest for entry in entries),
        path_digests=frozenset(entry.path_digest for entry in entries),
    )
    search = _RestoreSearch(IMAGE_SUFFIXES, io_options.exclude, None)
    files = search.find_unique_targets(io_options.inputs)
    jobs = [make_job(file, os.getcwd(), file.path) for file in files]
    return (job.run(thread_count=1) for job in jobs), len(jobs), search.omitted_counts


class _RestoreSearch(FileSearch):
    """Also enters hidden and ignored directories, since they can hold rewritten files."""

    def classify_entry(self, entry: os.DirEntry[str]) -> str | None:
        if entry.is_dir(follow_symlinks=False) and entry.name not in REPOSITORY_MARKERS:
            return None
        return super().classify_entry(entry)


@dataclass(frozen=True, slots=True, kw_only=True)
class RestoreJob(Job):
    store: BackupStore
    original_digests: frozenset[str]
    path_digests: frozenset[str]  # both sets cover all entries of the store

    def process_file(self, file: IO[bytes], size: int) -> Report:
        """Restore the backup stored under the digest of `file`, so a moved file matches too."""
        path, stat_result = self.path.resolve(), self.path.stat()
        contents = file.read() if _is_rewritable(file) else b""  # no other format has a backup
        file.close()  # Windows cannot replace an open file
        entry = self.store.find_entry(path, digest := compute_digest(contents))
        # One file's original can equal the replacement of another file.
        if not entry or (digest in self.original_digests and not entry.may_belong_to(path)):
            return self._report_no_backup(path, contents, digest)
        if restriction := find_write_restriction(stat_result):
            return self.make_report("unmet", str(restriction))
        original = entry.read_original()
        replace_if_unchanged(path, original, contents, stat_result, self.keep_times)
        return self.make_report("restored", output_bytes=len(original))

    def _report_no_backup(self, path: Path, contents: bytes, digest: str) -> Report:
        """Report a file without a backup: `unmet` if it was edited, is lossy or was an input."""
        if digest in self.original_digests:
            return self.make_report("unchanged", "it is the original already")
        if compute_path_digest(path) in self.path_digests:
            message = "it was edited after kmq backed it up, so it is left as is"
        elif has_lossy_marker(io.BytesIO(contents)):
            message = "it is a lossy rewrite, but the backup store has no original"
        elif self.source.is_named:
            message = "it has no backup"
        else:
            return self.make_report("skipped", "it has no backup")
        return self.make_report("unmet", message)


def _is_rewritable(file: IO[bytes]) -> bool:
    with suppress(ReadError):
        return detect_format(file) in REWRITABLE_FORMATS
    return False
