"""The report on one image, and the totals of a batch."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal

from kmq.optimize.policy import Reason

if TYPE_CHECKING:
    from kmq.review.images import ReviewImages

Status = Literal[
    "written", "unchanged", "kept", "skipped", "would-change", "unmet", "error", "ok", "restored"
]


@dataclass(frozen=True, slots=True)
class Report:
    """The fields of one line of `--json`. Those that do not apply are None."""

    input: str
    output: str | None
    status: Status
    message: str | None = None
    width: int | None = None
    height: int | None = None
    colors: int | None = None
    bits_per_index: int | None = None
    raw_bits: int | None = None
    packed_bits: int | None = None
    input_bytes: int | None = None
    output_bytes: int | None = None
    psnr: float | None = None
    quality: float | None = None
    details: dict[str, Any] | None = None  # the additional fields of `inspect`
    frames: int | None = None
    duration: float | None = None  # of one play, in seconds
    source_width: int | None = None  # the source size is set only after a resize
    source_height: int | None = None
    # The remaining fields are internal.
    reason: Reason | None = field(default=None, repr=False)
    review_images: ReviewImages | None = field(default=None, repr=False)
    is_backed_up: bool = field(default=False, repr=False)
    backup_error: str | None = field(default=None, repr=False)

    @property
    def exit_code(self) -> int:
        return {"error": 3, "unmet": 1, "would-change": 1}.get(self.status, 0)

    def to_dict(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.repr}
        details = values.pop("details") or {}
        return values | details


@dataclass
class Totals:
    """The sums over a batch, shared by the console and the review page."""

    status_counts: Counter[str] = field(default_factory=Counter)
    input_bytes: int = 0  # of the files that have both sizes, so not of skipped files or errors
    output_bytes: int = 0

    def add(self, report: Report) -> None:
        self.status_counts[report.status] += 1
        if report.input_bytes and report.output_bytes:
            self.input_bytes += report.input_bytes
            self.output_bytes += report.output_bytes


def format_backup_warning(cause: str) -> str:
    return (
        f"cannot store backups: {cause}; files are rewritten without one "
        "(set KMQ_BACKUP_DIR to a writable directory)"
    )
