"""Decides what to do with a PNG or GIF that keeps its format. docs/in-place.md lists the rules."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from kmq.optimize.source_file import SourceFile

INDEXED_HINT = "--indexed includes it"
_MARKER_MESSAGE = "kmq has finished it; to start again from its original, use kmq restore"
_DATA_MESSAGE = "detected as data ({}); use --content picture to override"


class Action(Enum):
    SKIP = auto()
    KEEP = auto()  # it already meets the options
    REPACK = auto()  # recompress with the same colour type and depth
    LOSSLESS = auto()  # recompress in the smallest colour type and depth
    RESIZE = auto()  # change its size or frame rate, even if the file grows
    LOSSY = auto()  # quantize; in place, fall back to LOSSLESS if no palette is good enough


class Reason(Enum):
    """Why a file's pixel data was not rewritten. Each value heads a group on the review page."""

    OTHER_FORMAT = "kmq does not rewrite its format"
    NOT_WRITABLE = "it cannot be replaced"
    FOREIGN_OWNER = "its owner cannot be kept"
    DEPENDENT_METADATA = "a rewrite would invalidate other contents of the file"
    ALREADY_LOSSY = "kmq has already rewritten it with loss"
    NEEDS_INDEXED = f"it is indexed or animated; {INDEXED_HINT}"
    DATA = "detected as data; use --content picture to override"
    NEEDS_TRUECOLOR = "a palette cannot represent it"
    WITHIN_LIMIT = "it is within the size limit already"
    OVER_LIMIT = "no result is within the size limit"
    QUALITY_UNMET = "no palette meets the options"
    SMALL_SAVING = "a rewrite would save too little"


class PolicyRule(NamedTuple):
    test: Callable[[SourceFile], object]
    action: Action
    reason: Reason | None = None
    message: str = ""  # formatted with the value that `test` returned
    in_place_only: bool = True


def _is_lossless_png_request(source: SourceFile) -> bool:
    return source.requests_lossless and source.is_still_png


def _find_indexed_requirement(source: SourceFile) -> str | None:
    """Return why the file needs --indexed, unless that was given or the rewrite is lossless."""
    return None if source.indexed or _is_lossless_png_request(source) else source.indexed_kind


def _should_resize(source: SourceFile) -> bool:
    return source.needs_transform and (
        source.container.has_lossy_marker or not _find_indexed_requirement(source)
    )


RULES = (
    PolicyRule(lambda source: source.skip_reason, Action.SKIP, Reason.DEPENDENT_METADATA, "{}"),
    PolicyRule(_should_resize, Action.RESIZE, in_place_only=False),
    PolicyRule(
        lambda source: _is_lossless_png_request(source) and source.data_kind,
        Action.REPACK,
        message="detected as data ({}), so its colour type and depth stay",
        in_place_only=False,
    ),
    PolicyRule(_is_lossless_png_request, Action.LOSSLESS, in_place_only=False),
    PolicyRule(
        lambda source: source.container.has_lossy_marker,
        Action.SKIP,
        Reason.ALREADY_LOSSY,
        _MARKER_MESSAGE,
    ),
    PolicyRule(_find_indexed_requirement, Action.SKIP, Reason.NEEDS_INDEXED, "{}; " + INDEXED_HINT),
    PolicyRule(lambda source: source.data_kind, Action.SKIP, Reason.DATA, _DATA_MESSAGE),
    PolicyRule(
        lambda source: source.truecolor_reason, Action.LOSSLESS, None, "{}, so it stays lossless"
    ),
    PolicyRule(lambda source: source.requests_lossless, Action.LOSSLESS, in_place_only=False),
    PolicyRule(
        lambda source: source.meets_max_size and source.lossless_image,
        Action.LOSSLESS,
        in_place_only=False,
    ),
    PolicyRule(
        lambda source: source.meets_max_size,
        Action.KEEP,
        Reason.WITHIN_LIMIT,
        "it fits the size already",
        in_place_only=False,
    ),
    PolicyRule(lambda source: source.has_default_options and source.is_drawing, Action.LOSSLESS),
)


def decide_action(source: SourceFile) -> tuple[Action, Reason | None, str]:
    """Return the action, the reason and the report's message of the first rule that matches."""
    for rule in RULES:
        if (source.in_place or not rule.in_place_only) and (value := rule.test(source)):
            return rule.action, rule.reason, rule.message.format(value)
    return Action.LOSSY, None, ""
