"""The job that rewrites a PNG or a GIF in place."""

import io
import os
from dataclasses import dataclass, replace
from typing import IO, Any

from kmq.batch.job import Job
from kmq.batch.report import Report, Status
from kmq.errors import ReadError, WriteError, describe_error
from kmq.files.access import OwnerError
from kmq.files.atomic import find_write_restriction, replace_if_unchanged
from kmq.formats.ancillary_metadata import read_header
from kmq.formats.reader import detect_format, has_lossy_marker
from kmq.optimize.backup import BackupStore
from kmq.optimize.data_paths import detect_data_by_path
from kmq.optimize.policy import INDEXED_HINT, Reason
from kmq.optimize.rewrite import rewrite_until_stable
from kmq.optimize.source_file import SourceFile, check_byte_limit, describe_dimension_violation
from kmq.options import Resize

_NOT_A_PNG = "it is not a PNG file"
_CHECKED_FORMATS = "gif", "jpeg", "webp", "avif"  # whose limits are checked from the headers
CHECKED_SUFFIXES = ".gif", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".avif"


@dataclass(frozen=True, slots=True)
class InPlaceJob(Job):
    """Rewrites a file in place, or with `check`, only reports whether it would."""

    check: bool = False
    strip: bool = False
    indexed: bool = False  # also rewrite GIFs, APNGs and indexed PNGs
    backup_store: BackupStore | None = None

    def process_file(self, file: IO[bytes], size: int) -> Report:
        """Rewrite a PNG or GIF until it is stable. Only check the limits of other formats."""
        format = self._detect_format(file)
        if format != "png" and not (format == "gif" and self.indexed and not self._has_png_suffix):
            return self._report_other_format(file, format, size)
        status, original = self.path.stat(), file.read()
        file.close()  # Windows cannot replace an open file
        source = SourceFile(
            io.BytesIO(original),
            replace(self.options, format=format),
            self.paths_in_project,
            self.content,
            in_place=True,
            strip=self.strip,
            indexed=self.indexed,
        )
        if restriction := self._find_restriction(status):
            return self._report_restriction(restriction, source)
        data, report = self._rewrite(source)
        if data is None or self.check:
            return report
        try:
            return self._replace_file(data, original, status, report)
        except OwnerError as error:
            return self._report_restriction(error, source)

    @property
    def cache_conditions(self) -> object:
        """Everything but the file's contents that determines the report."""
        request = self.options, self.strip, self.indexed, self.content
        restriction = self._find_restriction(self.path.stat())
        return request, self.paths_in_project, restriction, restriction and self.check

    @property
    def _has_png_suffix(self) -> bool:
        return self.path.suffix.lower() == ".png"

    def _detect_format(self, file: IO[bytes]) -> str:
        """Return "unknown" for an unreadable file, unless its suffix means it must be checked."""
        try:
            return detect_format(file)
        except ReadError:
            has_limit = self.options.max_size or self.options.resize or self.strip
            if self._has_png_suffix or (has_limit and self.path.suffix.lower() in CHECKED_SUFFIXES):
                raise
            return "unknown"

    def _report_other_format(self, file: IO[bytes], format: str, size: int) -> Report:
        """Report a file that is not rewritten: `unmet` if it violates a limit, else `skipped`."""
        violations = self._check_limits(file, size) if format in _CHECKED_FORMATS else []
        reason, notes = Reason.OTHER_FORMAT, [_NOT_A_PNG]
        if self._has_png_suffix:
            notes = [f"it is a {format.upper()} file, despite its name"]
        elif format == "gif" and (violations or not has_lossy_marker(file)):
            reason, notes = Reason.NEEDS_INDEXED, [_NOT_A_PNG, INDEXED_HINT]
        elif violations:
            notes = [f"kmq does not rewrite {format.upper()} files"]
        status: Status = "unmet" if violations else "skipped"
        return self.make_report(status, *violations, *notes, reason=reason)

    def _check_limits(self, file: IO[bytes], size: int) -> list[str]:
        """Return a description of each violation of `max_size`, `resize` and `strip`."""
        resize = self.options.resize
        is_data = resize and detect_data_by_path(self.paths_in_project, self.content)
        max_dimensions = resize if isinstance(resize, Resize) and not is_data else None
        violations = [check_byte_limit(size, self.options.max_size)]
        if max_dimensions or self.strip:
            width, height, metadata_kinds = read_header(file)
            if max_dimensions and not max_dimensions.contains(width, height):
                violations.append(describe_dimension_violation(width, height))
            if self.strip and metadata_kinds:
                violations.append(f"it has metadata: {', '.join(sorted(metadata_kinds))}")
        return list(filter(None, violations))

    def _find_restriction(self, status: os.stat_result) -> WriteError | None:
        # A check must not pass just because CI runs as another user than the checkout's owner.
        return find_write_restriction(status, check_owner=not self.check)

    def _report_restriction(self, restriction: WriteError, source: SourceFile) -> Report:
        """Report an unreplaceable file: `unmet` if it violates a limit, else `skipped`."""
        note = "its metadata stays" if source.stripped_data else ""
        violation = replace(source, strip=False).limit_violation
        status: Status = "unmet" if violation or (note and self.check) else "skipped"
        is_foreign = isinstance(restriction, OwnerError)
        reason = Reason.FOREIGN_OWNER if is_foreign else Reason.NOT_WRITABLE
        return self.make_report(status, violation, str(restriction), note, reason=reason)

    def _rewrite(self, source: SourceFile) -> tuple[bytes | None, Report]:
        """Return the new contents, or None if the file is stable already, and the report."""
        status: Status = "would-change" if self.check else "written"
        strip_note = ""
        if source.stripped_data:
            strip_note = f"its metadata {'would be' if self.check else 'was'} stripped"
        data, rewritten, final, (reason, message, is_skipped) = rewrite_until_stable(source)
        if violation := final.limit_violation:
            fields: dict[str, Any] = {"output_bytes": data and len(data), "reason": reason}
            return data, self.make_report("unmet", violation, message, strip_note, **fields)
        if rewritten:
            return data, self.report_rewritten(status, rewritten, strip_note)
        if data:
            fields = {"width": final.container.width, "height": final.container.height}
            fields |= {"output_bytes": len(data), "quality": 100.0}
            return data, self.make_report(
                status, strip_note, f"its pixels stay: {message}", **fields
            )
        if is_skipped:
            return None, self.make_report("skipped", message, reason=reason)
        return None, self.make_report("kept", message, output_bytes=final.size, reason=reason)

    def _replace_file(
        self, data: bytes, original: bytes, status: os.stat_result, report: Report
    ) -> Report:
        """Back up `original`, write `data`, and return `report` with the result of the backup."""

        def save_backup(temporary_path: str) -> None:
            nonlocal report
            if self.backup_store:
                try:
                    self.backup_store.save(self.path.resolve(), original, data, temporary_path)
                    report = replace(report, is_backed_up=True)
                except OSError as error:
                    report = replace(report, backup_error=describe_error(error))

        replace_if_unchanged(self.path, data, original, status, self.keep_times, save_backup)
        return report
