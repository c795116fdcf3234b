"""Applies the policy's action to a file, and accepts the result only if it is an improvement.

A `Result` is lossy if its `psnr` is not None. Qualities are SSIMULACRA2 scores from 0 to 100.
"""

import io
import logging
from dataclasses import replace
from typing import Any, NamedTuple

from kmq.encode.report_fields import get_palette_fields, get_result_fields, get_size_fields
from kmq.encode.result import Result
from kmq.errors import QualityError, UnmetError, WriteError
from kmq.formats.decoded import make_palette
from kmq.formats.png.raster import Raster
from kmq.formats.png.rewrite import PngFile
from kmq.image import PaletteImage, RgbaImage
from kmq.optimize.lossless import encode_lossless_png, repack_png
from kmq.optimize.policy import Action, Reason, decide_action
from kmq.optimize.source_file import SourceFile
from kmq.options import Options, QualityRange
from kmq.pipeline import compress_image
from kmq.transform import apply_transforms

logger = logging.getLogger(__name__)

IN_PLACE_QUALITY = QualityRange(80, 85)
MIN_SAVED_PERCENT, MIN_SAVED_BYTES = 5, 256  # a smaller saving is not worth failing --check
MIN_SUGGESTED_QUALITY = 50  # below it the loss is obvious, so no message suggests it in place
_MAX_PASS_COUNT = 16
_SOURCE_SIZE_FIELDS = "source_width", "source_height"


class Rewritten(NamedTuple):
    data: bytes
    notes: tuple[str, ...]
    result: Result | dict[str, Any]  # the report's fields, if the rewrite has no `Result`
    message: str = ""  # why the rewrite is lossless


class Unchanged(NamedTuple):
    reason: Reason | None
    message: str
    is_skipped: bool = False


class StableFile(NamedTuple):
    data: bytes | None  # None if the source was stable already
    rewritten: Rewritten | None  # all passes combined; None if at most metadata was stripped
    final: SourceFile
    unchanged: Unchanged  # the outcome of the last pass


def rewrite_until_stable(source: SourceFile) -> StableFile:
    """Apply the in-place policy to its own output, in memory, until a pass changes nothing.

    The last pass is exactly the work of a second run, so one run is final by construction. It is
    cheap: a lossy result is skipped for its marker, and a lossless one hits the `PassCache`.
    """
    data, rewritten = None, None
    for _ in range(_MAX_PASS_COUNT):
        if isinstance(outcome := rewrite_file(source), Rewritten):
            rewritten = _combine_passes(rewritten, outcome) if rewritten else outcome
            data = outcome.data
        elif source.stripped_data:
            data = source.stripped_data
            rewritten = rewritten and rewritten._replace(data=data)
        else:
            return StableFile(data, rewritten, source, outcome)
        source = replace(source, file=io.BytesIO(data))
    raise WriteError(f"it still changes after {_MAX_PASS_COUNT} passes, and is left as it is")


def _combine_passes(first: Rewritten, second: Rewritten) -> Rewritten:
    """Merge two passes: the data of `second`, all notes, and the figures of the lossy one."""
    notes = tuple(dict.fromkeys(first.notes + second.notes))
    first_result, result = first.result, second.result
    if isinstance(first_result, Result) and first_result.psnr is not None:
        return first._replace(data=second.data, notes=notes)
    fields = get_result_fields(first_result) if isinstance(first_result, Result) else first_result
    if "source_width" in fields:
        if isinstance(result, Result):
            result.source_width, result.source_height = (fields[key] for key in _SOURCE_SIZE_FIELDS)
        else:
            result = result | {key: fields[key] for key in _SOURCE_SIZE_FIELDS}
    return second._replace(notes=notes, result=result)


def rewrite_file(source: SourceFile) -> Rewritten | Unchanged:
    """Run one pass. Raise `UnmetError` only for a new output that the source cannot replace."""
    action, reason, message = decide_action(source)
    logger.info("policy: %s%s", action.name.lower(), message and f", since {message}")
    if action in (Action.SKIP, Action.KEEP):
        return Unchanged(reason, message, action is Action.SKIP)
    if action in (Action.REPACK, Action.LOSSLESS):
        return _rewrite_lossless(source, message, keep_layout=action is Action.REPACK)
    if action is Action.RESIZE:
        return _rewrite_resized(source)
    return _rewrite_lossy_in_place(source) if source.in_place else _rewrite_lossy_copy(source)


def _rewrite_lossless(
    source: SourceFile, message: str = "", keep_layout: bool = False
) -> Rewritten | Unchanged:
    """Keep every pixel, and with `keep_layout` also the colour type and depth."""
    container, options = source.stripped_container, source.options
    if isinstance(container, PngFile) and not container.animated:
        compressed = repack_png(source, container, keep_layout)
        data, notes = container.replace_samples(compressed, source.in_place)
        rewritten = Rewritten(data, notes, _get_raster_fields(compressed.raster), message)
    elif source.truecolor_reason:
        return Unchanged(Reason.NEEDS_TRUECOLOR, message, is_skipped=True)
    else:
        quality = QualityRange(100, 100)
        options = Options(quality=quality, effort=options.effort, format=options.format)
        try:
            rewritten = _build_file(source, compress_image(source.image, options))
        except UnmetError as error:
            return Unchanged(Reason.QUALITY_UNMET, error.cause)
    return _check_saving(source, len(rewritten.data)) or rewritten


def _rewrite_lossy_in_place(source: SourceFile) -> Rewritten | Unchanged:
    """Quantize the image, and fall back to a lossless rewrite if that is rejected."""
    rejection = _check_saving(source, source.stripped_container.metadata_size)
    if not rejection:
        try:
            result = _quantize_in_place(source)
        except UnmetError as error:
            message = str(error) if error.quality >= MIN_SUGGESTED_QUALITY else error.cause
            rejection = Unchanged(Reason.QUALITY_UNMET, message)
        else:
            if source.allows_lossless_fallback and source.lossless_image and result.psnr is None:
                return _rewrite_lossless(source)  # the palette holds exactly the image's colours
            rewritten = _build_file(source, result)
            if not (rejection := _check_saving(source, len(rewritten.data))):
                return rewritten
    if not source.allows_lossless_fallback:
        return rejection
    fallback = _rewrite_lossless(source, f"rewritten losslessly, since {rejection.message}")
    return fallback if isinstance(fallback, Rewritten) else rejection


def _rewrite_resized(source: SourceFile) -> Rewritten | Unchanged:
    """Resize and quantize. If no palette reaches the minimum quality, store it losslessly."""
    if not (source.requests_lossless and source.is_still_png):
        if not source.in_place:
            return _build_file(source, compress_image(source.load_image(), source.options))
        try:
            return _build_file(source, _quantize_in_place(source))
        except UnmetError as error:
            if not source.allows_lossless_fallback:
                return Unchanged(Reason.QUALITY_UNMET, error.cause)
    image = apply_transforms(source.load_image(), source.unrotated_options)
    assert isinstance(image, RgbaImage)
    data, notes = encode_lossless_png(image, source.options.effort), image.notes
    if source.in_place:
        container = source.stripped_container
        data, chunk_notes = container.replace_image(data, source.strip, lossy=False, in_srgb=False)
        notes += chunk_notes
    if len(data) > (source.options.max_size or len(data)):
        return Unchanged(Reason.OVER_LIMIT, f"the resized lossless file has {len(data):,} bytes")
    source_size = {"source_width": source.image.width, "source_height": source.image.height}
    return Rewritten(data, notes, get_size_fields(image) | source_size)


def _quantize_in_place(source: SourceFile) -> Result:
    """Quantize the image for the requested quality, or else for `IN_PLACE_QUALITY`.

    Raise `UnmetError` if its score, or the quality of its worst region, is below the minimum.
    """
    options = source.unrotated_options
    min_only = IN_PLACE_QUALITY._replace(target_quality=IN_PLACE_QUALITY.min_quality)
    quality = options.quality or (IN_PLACE_QUALITY if source.has_default_options else min_only)
    metadata_size = source.stripped_container.metadata_size
    max_size = options.max_size and max(1, options.max_size - metadata_size)
    options = replace(options, quality=quality, max_size=max_size)
    result = source.pass_cache.compress_image(source.load_image(), options)
    if (local_quality := result.worst_place(quality.min_quality)) < quality.min_quality:
        raise UnmetError(
            f"{result.colors} colours exceed the local-error limits: "
            f"its worst region has quality {local_quality:g}",
            f"use --quality {int(local_quality)}-{quality.target_quality:g} to allow that",
            local_quality,
        )
    return result


def _rewrite_lossy_copy(source: SourceFile) -> Rewritten | Unchanged:
    """Quantize for a new output, or return `Unchanged` if copying the source is no larger.

    With --palette, or with --colors below the image's colour count, the source is never copied.
    """
    try:
        result = compress_image(source.load_image(), source.options)
    except QualityError as error:
        if source.requests_palette or not (rejection := _check_saving(source, error.best_bytes)):
            raise
        return rejection
    rewritten = _build_file(source, result)
    if source.options.palette or (source.options.colors and result.psnr is not None):
        return rewritten
    return _check_saving(source, len(rewritten.data)) or rewritten


def _build_file(source: SourceFile, result: Result) -> Rewritten:
    """Serialize `result`; in place, add the source's metadata and kmq's marker."""
    if not source.in_place:
        return Rewritten(result.to_bytes(), (), result)
    data, notes = source.stripped_container.replace_image(
        result.to_bytes(), source.strip, result.psnr is not None, source.options.srgb
    )
    return Rewritten(data, notes, result)


def _check_saving(source: SourceFile, new_size: int) -> Unchanged | None:
    """Return a rejection unless `new_size` bytes improve on the source's size after stripping."""
    max_size = source.options.max_size
    if max_size and not source.is_within(max_size):
        message = f"the minimum is {new_size:,} bytes"
        return Unchanged(Reason.OVER_LIMIT, message) if new_size > max_size else None
    if source.in_place:
        min_saving = max(MIN_SAVED_BYTES, source.size * MIN_SAVED_PERCENT / 100)
        is_rejected = source.size - new_size < min_saving
        message = f"it would not shrink by {MIN_SAVED_PERCENT}% and {MIN_SAVED_BYTES} bytes"
    else:
        is_rejected = source.is_within(new_size)
        message = f"a new {source.options.format.upper()} would be no smaller"
    return Unchanged(Reason.SMALL_SAVING, message) if is_rejected else None


def _get_raster_fields(raster: Raster) -> dict[str, Any]:
    header = raster.header
    if not header.is_indexed:
        return {"width": header.width, "height": header.height, "frames": 1}
    palette = make_palette(*(chunk.body for chunk in raster.palette))
    return get_palette_fields(PaletteImage(palette, raster.samples[..., 0]))
