"""The public functions of the `kmq` package."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from kmq.batch import plan, runner
from kmq.batch.report import Report, format_backup_warning
from kmq.batch.request import plan_compression
from kmq.encode.arguments import make_options
from kmq.encode.result import Result
from kmq.files import write_atomically
from kmq.formats.kmq import container
from kmq.formats.reader import File, Source, create_animation, open_image, read_kmq_bytes
from kmq.options import Dither, QualityLike, ResizeLike
from kmq.palette.fixed import PaletteSource, load_palette, unpack_palette
from kmq.pipeline import compress_image

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from PIL import Image

PathName: TypeAlias = "str | os.PathLike[str]"


def compress(
    image: Source | list[Source],
    colors: int | None = None,
    *,
    quality: QualityLike | None = None,
    max_size: int | str | None = None,
    palette: PaletteSource | None = None,
    dither: Dither | None = None,
    method: str = "perceptual",
    effort: str = "normal",
    format: str = "kmq",
    packed: bool = False,
    resize: ResizeLike | None = None,
    fit: str = "inside",
    fps: float | str | None = None,
) -> Result:
    """Quantize `image`: a path, bytes, a binary file, a Pillow image or an array.

    A list of those becomes an animation, at `fps` or else 10 frames per second. The palette has 16
    colours unless `colors`, `quality`, `max_size` (bytes in `format`) or `palette` is set. With
    both `palette` and `colors`, the palette's entries come first and the rest are generated.
    Raise `OptionError`, `ReadError` or `UnmetError` on failure.
    """
    options = make_options(
        colors=colors,
        quality=quality,
        max_size=max_size,
        palette=palette,
        dither=dither,
        method=method,
        effort=effort,
        format=format,
        packed=packed,
        resize=resize,
        fit=fit,
        fps=fps,
    )
    if isinstance(image, list):
        names = [f"frame {number}" for number in range(1, len(image) + 1)]
        return compress_image(create_animation(image, names, options.fps), options)
    with open_image(image) as source:
        return compress_image(source, options)


def decompress(source: File) -> Image.Image:
    """Decode a .kmq path, bytes or binary file to a Pillow image of mode P.

    An animation has `n_frames` and `seek`.
    """
    data = read_kmq_bytes(source)
    if container.is_animated(data):
        from kmq.formats.kmq.image_file import open_animation

        return open_animation(data)
    return container.decode(data).to_pillow()


def save_palette(palette: PaletteSource, path: PathName) -> None:
    """Write `palette`, in any form that `compress` accepts, to a .gpl, .pal or .hex file."""
    from kmq.palette.palette_file import serialize_palette

    write_atomically(
        Path(path), serialize_palette(unpack_palette(load_palette(palette)), Path(path))
    )


def compress_files(
    inputs: PathName | Iterable[PathName],
    output: PathName | None = None,
    *,
    in_place: bool = False,
    check: bool = False,
    strip: bool | None = None,
    indexed: bool | None = None,
    shared: bool = False,
    animate: bool = False,
    content: str | None = None,
    review: PathName | None = None,
    config: PathName | None = None,
    isolated: bool = False,
    no_ignore: bool = False,
    no_cache: bool = False,
    no_backup: bool = False,
    exclude: Iterable[str] = (),
    force: bool = False,
    keep_times: bool = False,
    executor: Executor | None = None,
    **options: Any,
) -> list[Report]:
    """Run `kmq compress` with the `options` of `compress`, and return one report per image.

    `shared` generates one palette for all inputs. `content` is "picture" or "data", and overrides
    content detection. With `in_place`, a settings file supplies unset options, and originals are
    backed up unless `no_backup` is set. An invalid file gives an error report, not an exception.
    Jobs run on `executor`, or on threads by default.
    """
    io_options = plan.IoOptions.from_arguments(inputs, output, exclude, force, keep_times, animate)
    batch_plan = plan_compression(
        io_options,
        in_place=in_place,
        check=check,
        strip=strip,
        indexed=indexed,
        shared=shared,
        content=content,
        review=None if review is None else os.fspath(review),
        config=None if config is None else os.fspath(config),
        isolated=isolated,
        no_ignore=no_ignore,
        no_cache=no_cache,
        no_backup=no_backup,
        **options,
    )
    reports = list(batch_plan.run(partial(runner.run_jobs, executor=executor)))
    if backup_error := next(filter(None, (report.backup_error for report in reports)), None):
        warnings.warn(format_backup_warning(backup_error), RuntimeWarning, stacklevel=2)
    return reports


def restore_files(
    inputs: PathName | Iterable[PathName], *, exclude: Iterable[str] = (), keep_times: bool = False
) -> list[Report]:
    """Restore the originals of files that were rewritten in place, as `kmq restore` does.

    `inputs` are files or directories. Return one report per image; a file that was edited or has
    no backup is reported and left unchanged.
    """
    from kmq.batch.restore import run_restore

    io_options = plan.IoOptions.from_arguments(inputs, exclude=exclude, keep_times=keep_times)
    reports, _, _ = run_restore(io_options)
    return list(reports)


def decompress_files(
    inputs: PathName | Iterable[PathName],
    output: PathName | None = None,
    *,
    format: str | None = None,
    exclude: Iterable[str] = (),
    force: bool = False,
    keep_times: bool = False,
    executor: Executor | None = None,
) -> list[Report]:
    """Run `kmq decompress`, and return one report per image."""
    io_options = plan.IoOptions.from_arguments(inputs, output, exclude, force, keep_times)
    jobs = plan.plan_decompression(io_options, format).jobs
    return list(runner.run_jobs(jobs, executor=executor))
