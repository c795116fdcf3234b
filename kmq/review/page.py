"""Renders the review page: one HTML file that fetches nothing."""

import base64
import heapq
from collections import defaultdict
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import jinja2

from kmq.review.images import ImagePair, ReviewImages
from kmq.text import escape_unprintable, format_count, format_size_change

SIGNATURE = b'<!doctype html>\n<meta name="generator" content="kmq review">'
_MAX_PREVIEW_BYTES = 16_000_000  # in total; base64 adds a third, and the crops are small
_MAX_LISTED_FILES = 500  # per reason
_TEMPLATE_DIRECTORY = Path(__file__).parent


class Exemption(NamedTuple):
    """The settings rule that would keep an image lossless."""

    file: str  # the path of the settings file
    table: str
    pattern: str  # a quoted TOML string


class ReviewEntry(NamedTuple):
    name: str
    status: str
    message: str
    reason: str | None  # a description that files with different messages share
    before: int  # in bytes, like `after`
    after: int | None
    quality: float | None = None
    colors: int | None = None
    size: tuple[int, int] = 0, 0
    source_size: tuple[int, int] | None = None  # width and height before a resize
    images: ReviewImages | None = None
    exemption: Exemption | None = None

    @property
    def is_failure(self) -> bool:
        return self.status in ("error", "unmet")

    @property
    def is_changed(self) -> bool:
        """An `unmet` file has an output size if it was still stripped."""
        is_stripped = self.status == "unmet" and self.after is not None
        return is_stripped or self.status in ("written", "would-change", "unchanged")

    @property
    def is_lossless(self) -> bool:
        return not (self.images or self.source_size) and self.quality in (None, 100)


class ReviewPage:
    """Collects the entries, and keeps the previews of as many of the worst as fit the limit."""

    def __init__(self) -> None:
        self.entries: list[ReviewEntry] = []
        self._previews: list[tuple[float, int, ImagePair]] = []  # a max-heap by quality
        self._preview_bytes = 0
        self._eviction_quality = 101.0

    def add(self, entry: ReviewEntry) -> None:
        """Add `entry`, and evict the previews of the best images beyond the byte limit."""
        if entry.images and (preview := entry.images.preview):
            quality = entry.quality or 0
            if quality < self._eviction_quality and preview.size <= _MAX_PREVIEW_BYTES:
                heapq.heappush(self._previews, (-quality, -len(self.entries), preview))
                self._preview_bytes += preview.size
            while self._preview_bytes > _MAX_PREVIEW_BYTES:
                negative, _, dropped = heapq.heappop(self._previews)
                self._eviction_quality = -negative
                self._preview_bytes -= dropped.size
            entry = entry._replace(images=entry.images._replace(preview=None))
        self.entries.append(entry)

    def render_html(
        self,
        mode: str,
        total_bytes: tuple[int, int],
        omitted_counts: Mapping[str, int],
        is_isolated: bool,
    ) -> bytes:
        """Render the page. `mode` is "check", "in-place" or "output".

        `total_bytes` is the batch's size before and after, as the command reports it.
        """
        previews = {-negative: preview for _, negative, preview in self._previews}
        cards = [
            (entry, previews.get(index)) for index, entry in enumerate(self.entries) if entry.images
        ]
        changed = [entry for entry in self.entries if entry.is_changed]
        without_images = [entry for entry in changed if not (entry.images or entry.is_lossless)]
        failures = [entry for entry in self.entries if entry.is_failure]
        unchanged = [entry for entry in self.entries if not (entry.is_changed or entry.is_failure)]
        style, script = (
            (_TEMPLATE_DIRECTORY / name).read_text("utf-8") for name in ("page.css", "page.js")
        )
        page = _load_template().render(
            mode=mode,
            cards=sorted(cards, key=lambda card: card[0].quality or 0),
            preview_count=len(previews),
            is_isolated=is_isolated,
            failure_groups=_group_by_reason(failures),
            failure_count=len(failures),
            resized=[entry for entry in without_images if entry.source_size],
            converted=[entry for entry in without_images if not entry.source_size],
            exact=[entry for entry in changed if entry.is_lossless],
            unchanged_groups=_group_by_reason(unchanged),
            unchanged_count=len(unchanged),
            total=len(self.entries),
            changed=len(changed),
            before=total_bytes[0],
            after=total_bytes[1],
            omitted=[format_count(count, kind) for kind, count in sorted(omitted_counts.items())],
            max_listed_files=_MAX_LISTED_FILES,
            style=style,
            script=script,
            script_hash=_encode_base64(sha256(script.encode()).digest()),
        )
        return SIGNATURE + page.encode()


def _group_by_reason(entries: list[ReviewEntry]) -> list[tuple[str, str, list[ReviewEntry]]]:
    """Return (status, reason, entries) groups: errors first, then by descending size."""
    members_by_key = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: -entry.before):
        members_by_key[entry.status, entry.reason or entry.message].append(entry)
    groups = []
    for (status, reason), members in members_by_key.items():
        has_one_message = len({entry.message for entry in members}) == 1
        groups.append((status, members[0].message if has_one_message else reason, members))
    return sorted(
        groups, key=lambda group: (group[0] != "error", -sum(entry.before for entry in group[2]))
    )


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _format_bytes(size: int) -> str:
    if size < 1000:
        return f"{size} B"
    return f"{size / 1e3:.1f} KB" if size < 999_950 else f"{size / 1e6:,.1f} MB"


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {
        "base64": _encode_base64,
        "units": _format_bytes,
        "text": escape_unprintable,
    }
    environment.globals |= {"count_of": format_count, "change": format_size_change}
    return environment.from_string((_TEMPLATE_DIRECTORY / "page.html").read_text("utf-8"))
