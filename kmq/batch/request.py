"""Turns the arguments of `kmq compress` or `kmq.compress_files` into a plan."""

import os
import re
from collections.abc import Sequence
from typing import Any

from kmq.batch.convert import AnimateJob, CompressJob
from kmq.batch.discovery import IMAGE_SUFFIXES, OTHER_IMAGE_SUFFIXES, STREAM, InputFile
from kmq.batch.plan import BatchPlan, IoOptions, Output, check_output_conflicts, make_output_jobs
from kmq.encode.arguments import make_options
from kmq.errors import OptionError, ReadError, check_choice
from kmq.formats.reader import is_animated
from kmq.options import AUTO, CONTENT_TYPES, Options


def plan_compression(
    io_options: IoOptions,
    *,
    in_place: bool,
    check: bool,
    shared: bool,
    review: str | None,
    config: str | None,
    isolated: bool,
    no_ignore: bool,
    no_cache: bool,
    no_backup: bool,
    **options: Any,
) -> BatchPlan:
    """Validate the arguments. An option that is None is left to the settings or its default."""
    arguments = {name: value for name, value in options.items() if value is not None}
    if in_place or check:
        from kmq.batch.config import SettingsResolver
        from kmq.batch.project import plan_in_place

        if io_options.is_joined:
            raise OptionError("--animate needs -o FILE, and cannot work in place")
        if shared:
            raise OptionError(
                "--shared needs -o, since in place some files would keep their colours"
            )
        arguments |= {"keep_times": True} if io_options.keep_times else {}
        settings = SettingsResolver(config, isolated)
        batch_plan = plan_in_place(io_options, arguments, check, settings, no_ignore, no_backup)
        batch_plan = batch_plan._replace(uses_cache=not no_cache)
    elif arguments.get("indexed") or config is not None:
        raise OptionError(f"--{'config' if config else 'indexed'} needs --in-place or --check")
    else:
        batch_plan = _plan_new_files(io_options, shared, arguments)
    if review is None:
        return batch_plan
    from kmq.batch.review_writer import ReviewWriter

    mode = "check" if check else "in-place" if in_place else "output"
    writer = ReviewWriter.from_path(review, mode, io_options.force, batch_plan.jobs, isolated)
    return batch_plan.replace_job_fields(is_reviewed=True)._replace(review=writer)


def _plan_new_files(io_options: IoOptions, shared: bool, arguments: dict[str, Any]) -> BatchPlan:
    """Plan a compression that writes new files, and leaves its inputs unchanged."""
    if shared and STREAM in io_options.inputs:
        raise OptionError("--shared reads each input twice, so it cannot take standard input")
    check_choice("content", content := arguments.get("content", "auto"), CONTENT_TYPES)
    option_names = arguments.keys() - {"content", "strip", "indexed"}
    format = io_options.resolve_format(arguments.get("format"), "kmq")
    options = make_options(**{name: arguments[name] for name in option_names} | {"format": format})
    if shared and options.fixed_palette:
        raise OptionError("--shared has nothing to learn beside --palette; add --colors for more")
    palette = arguments.get("palette")
    protected_paths = [os.fspath(palette)] if isinstance(palette, str | os.PathLike) else []
    if shared and (io_options.is_joined or options.resize == AUTO):
        raise OptionError("--shared cannot be combined with --animate or --resize auto")
    if io_options.is_joined:
        return _plan_animation(io_options, options, protected_paths)
    if io_options.has_directory and io_options.output is None and format != "kmq":
        raise OptionError(
            f"compressing a directory to {format} needs -o DIR (or --in-place, for PNGs)"
        )
    files, omitted_counts = io_options.find_files(IMAGE_SUFFIXES, OTHER_IMAGE_SUFFIXES)
    jobs = make_output_jobs(CompressJob, io_options, files, options, protected_paths, content)
    return BatchPlan(jobs, omitted_counts, shared_options=options if shared else None)


def _plan_animation(
    io_options: IoOptions, options: Options, protected_paths: Sequence[str]
) -> BatchPlan:
    """Plan the one job of --animate. Its output may not overwrite a frame or `protected_paths`."""
    if not io_options.output or io_options.writes_to_directory or STREAM in io_options.inputs:
        raise OptionError("--animate takes files or a directory, and needs -o FILE")
    files, omitted_counts = io_options.find_files(IMAGE_SUFFIXES)
    output = os.path.realpath(io_options.output)
    # Skip an earlier run's output among the frames. A non-animated image with that name is a frame.
    files = [
        file
        for file in files
        if os.path.realpath(file.path) != output or not _is_earlier_output(file)
    ]
    if not files:
        raise ReadError("there are no images to animate")
    for file in files:
        if file.early_report:
            raise ReadError(f"{file.path}: {file.early_report[1]}")
    paths = tuple(sorted((file.path for file in files), key=_make_natural_sort_key))
    first_input = InputFile(paths[0], paths[0])
    if io_options.output != STREAM:
        check_output_conflicts([Output(first_input, io_options.output)], [*paths, *protected_paths])
    job = AnimateJob(
        first_input,
        os.getcwd(),
        io_options.output,
        options,
        io_options.keep_times,
        force=io_options.force,
        frame_paths=paths,
    )
    return BatchPlan([job], omitted_counts)


def _is_earlier_output(file: InputFile) -> bool:
    """Return True for an animation that a directory walk found, not one given as an input."""
    with open(file.path, "rb") as stream:
        return is_animated(stream) and not file.is_named


def _make_natural_sort_key(path: str) -> tuple[list[str | int], str]:
    """Return a sort key that compares digit runs as numbers, so f2 precedes f10."""
    parts = re.split(r"(\d+)", path.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path
