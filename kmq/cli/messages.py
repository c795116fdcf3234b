"""Formats reports, totals and hints as human-readable text."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from kmq.text import escape_unprintable, format_count, format_size_change

if TYPE_CHECKING:
    from kmq.batch.report import Report, Totals

SizeFormatter = Callable[[int, int], str]  # `format_saving` or `format_sizes`

_MAX_UNDO_OPERANDS = 10
_NO_SCORE_TEXT = "too unlike the source for a score"
_STATUS_COLORS = {
    "written": "green",
    "restored": "green",
    "would-change": "yellow",
    "unmet": "yellow",
    "error": "red",
}


def _format_status(status: str, width: int = 0) -> str:
    return click.style(status.ljust(width), fg=_STATUS_COLORS.get(status))


def _format_paths(report: Report) -> str:
    has_new_path = report.output not in (None, report.input)
    return escape_unprintable(f"{report.input} → {report.output}" if has_new_path else report.input)


def format_sizes(old_size: int, new_size: int) -> str:
    return f"{old_size:,} → {new_size:,} bytes"


def format_saving(old_size: int, new_size: int) -> str:
    text = format_sizes(old_size, new_size)
    return text if old_size == new_size else f"{text}, {format_size_change(old_size, new_size)}"


def _format_quality(report: Report) -> str:
    if report.psnr is None:
        is_lossless = report.quality == 100 and not report.message
        return "100 (lossless)" if is_lossless else f"{report.quality:g}"
    score = f"{report.quality:.1f}" if report.quality else _NO_SCORE_TEXT
    return f"{score}, PSNR {report.psnr:.1f} dB"


def _format_dimensions(report: Report) -> str:
    prefix = f"{report.source_width}×{report.source_height} → " if report.source_width else ""
    return f"{prefix}{report.width}×{report.height}"


def _format_duration(report: Report) -> str:
    return f"{format_count(report.frames or 0, 'frame')} in {report.duration:,.12g} s"


def format_undo_hint(paths: Sequence[str], inputs: Sequence[str], image_count: int) -> str:
    """Return the command that restores `paths`, the rewritten files among `image_count` images.

    A few files are listed by name, since restoring their directory would undo earlier runs too.
    """
    operands = paths
    if len(paths) > _MAX_UNDO_OPERANDS or len(paths) == image_count:
        rewritten = frozenset(paths)
        operands = [name for name in inputs if name in rewritten or os.path.isdir(name)]
    return escape_unprintable("to undo: kmq restore " + " ".join(map(_quote_path, operands)))


def _quote_path(path: str) -> str:
    if path.startswith("-"):
        path = os.path.join(os.curdir, path)
    return f'"{path}"' if os.name == "nt" else shlex.quote(path)


def format_indexed_hint(file_sizes: Sequence[int]) -> str:
    count, size = len(file_sizes), sum(file_sizes)
    files = format_count(count, "indexed or animated file")
    return f"skipped {files} of {size:,} bytes; --indexed includes {'them' if count > 1 else 'it'}"


def format_quality_hint(image_count: int, is_batch: bool) -> str:
    scope = f"in {format_count(image_count, 'image')}" if is_batch else "here"
    return f"16 colours look poor {scope}; --quality 0-80 takes as many as are needed"


def format_failure(report: Report) -> str:
    message = escape_unprintable(f"{report.input}: {report.message}")
    return f"kmq: {_format_status(report.status)}: {message}"


def format_line(report: Report, size_formatter: SizeFormatter) -> str:
    fields = []
    if report.input_bytes and report.output_bytes and (report.width or report.status == "restored"):
        fields.append(size_formatter(report.input_bytes, report.output_bytes))
    if report.source_width:
        fields.append(_format_dimensions(report))
    if report.duration:
        fields.append(_format_duration(report))
    if report.colors:
        fields.append(format_count(report.colors, "colour"))
    if report.quality is not None:
        fields.append(f"quality {report.quality:g}" if report.quality else _NO_SCORE_TEXT)
    if report.message:
        fields.append(escape_unprintable(report.message))
    return f"{_format_status(report.status, 12)} {_format_paths(report)}  ({'; '.join(fields)})"


def format_block(report: Report, use_color: bool, size_formatter: SizeFormatter) -> str:
    """Format `report` as a title and labelled rows, for a single image."""
    if report.width is None:
        return format_line(report, size_formatter)
    rows = {"image": _format_dimensions(report)}
    if report.colors:
        rows["image"] += f", {format_count(report.colors, 'colour')}"
    if report.bits_per_index and report.raw_bits and report.packed_bits:
        rows["image"] += f", {format_count(report.bits_per_index, 'bit')} an index"
        ratio = report.raw_bits / report.packed_bits
        rows["bits"] = f"{report.raw_bits:,} → {report.packed_bits:,} bits, {ratio:.1f}×"
    if report.duration:
        plays = (report.details or {}).get("plays")
        loop_text = {None: "", 0: ", for ever", 1: ", once"}.get(plays, f", {plays} times")
        rows["frames"] = _format_duration(report) + loop_text
    if report.input_bytes and report.output_bytes:
        rows["file"] = size_formatter(report.input_bytes, report.output_bytes)
    if report.quality is not None:
        rows["quality"] = _format_quality(report)
    if report.details:
        rows |= _format_details(report.details, report.input_bytes, use_color)
    if report.message:
        rows["note"] = escape_unprintable(report.message)
    paths = _format_paths(report)
    title = paths if report.details else f"{_format_status(report.status)} {paths}"
    return "\n".join([title, *(f"  {name:<8} {value}" for name, value in rows.items())])


def _format_details(details: dict[str, Any], size: int | None, use_color: bool) -> dict[str, str]:
    """Return the labelled rows for the inspection `details` of a file of `size` bytes."""
    rows = {"file": f"{size:,} bytes, {details['format']}"}
    if "coding" in details:
        coding = {"packed": "packed", "context": "context-coded"}[details["coding"]]
        rows["file"] += f", {coding}, checksum verified"
    profile_bytes = details["profile_bytes"]
    profile = [f"ICC profile of {profile_bytes:,} bytes"] if profile_bytes else []
    if color := profile + details["color_chunks"]:
        rows["colour"] = ", ".join(color)
    if details["dpi"]:
        rows["dpi"] = "{:g}×{:g}".format(*details["dpi"])
    if details["palette"]:
        width = max(len(entry["color"]) for entry in details["palette"])
        cells = [
            (_format_swatch(entry["color"]) if use_color else "")
            + f"{entry['color']:<{width}} {entry['share']:6.1%}"
            for entry in details["palette"]
        ]
        columns = 4 if width == 7 and not use_color else 3
        lines = ["   ".join(cells[i : i + columns]) for i in range(0, len(cells), columns)]
        rows["palette"] = ("\n" + " " * 11).join(lines)
    return rows


def _format_swatch(color: str) -> str:
    red, green, blue = bytes.fromhex(color[1:7])
    return click.style("  ", bg=(red, green, blue)) + " "


def format_totals(
    totals: Totals, omitted_counts: Mapping[str, int], size_formatter: SizeFormatter
) -> str:
    """Format the summary line of a batch. `omitted_counts` counts unprocessed files by kind."""
    counts, old_size, new_size = totals.status_counts, totals.input_bytes, totals.output_bytes
    statuses = ", ".join(f"{count:,} {status}" for status, count in sorted(counts.items()))
    images = format_count(sum(counts.values()), "image")
    parts = [f"{images}: {statuses}" if counts else images]
    if old_size:
        parts.append(size_formatter(old_size, new_size))
    if omitted := [format_count(count, reason) for reason, count in sorted(omitted_counts.items())]:
        parts.append(f"passed over {', '.join(omitted)}")
    return "; ".join(parts)
