"""Selects the files of --in-place and --check by settings and git, and resolves their options."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from kmq.batch.config import SettingsResolver, to_display_path
from kmq.batch.discovery import IMAGE_SUFFIXES, STREAM, FileSearch
from kmq.batch.git import Checkout
from kmq.batch.in_place import InPlaceJob
from kmq.batch.job import Job
from kmq.batch.plan import BatchPlan, IoOptions
from kmq.encode.arguments import make_options
from kmq.errors import OptionError, check_choice
from kmq.files.paths import get_backup_directory
from kmq.limits import check_directory_depth
from kmq.optimize.backup import BackupStore
from kmq.options import CONTENT_TYPES, Resize

_NODE_MODULES = "node_modules"
_JOB_FIELDS = "strip", "indexed", "keep_times", "content"


def plan_in_place(
    io_options: IoOptions,
    arguments: Mapping[str, Any],
    check: bool,
    settings: SettingsResolver,
    no_ignore: bool,
    no_backup: bool,
) -> BatchPlan:
    """Plan one job per selected file. The explicit `arguments` override any settings file."""
    if io_options.output is not None:
        raise OptionError("-o cannot be combined with --in-place or --check")
    if arguments.get("format", "png") != "png" or STREAM in io_options.inputs:
        raise OptionError(f"--{'check' if check else 'in-place'} works on PNG files only")
    search = _ProjectSearch(io_options.exclude, settings, no_ignore)
    default_fields, working_directory = _make_job_fields(arguments), os.getcwd()
    store = None if check or no_backup else BackupStore(get_backup_directory())
    make_job = partial(InPlaceJob, check=check, backup_store=store)
    fields_by_rules: dict[tuple[Path, tuple[int, ...]], dict[str, Any]] = {}

    def resolve_fields(image: Path) -> dict[str, Any]:
        """Return the job fields for `image`, built once per settings file and matching rules."""
        if not (file := settings.find_nearest(image.parent)):
            return default_fields
        rules = file.match_rules(image)
        if (key := (file.path, rules)) not in fields_by_rules:
            try:
                fields = _make_job_fields({**file.merge_values(rules), **arguments})
            except OptionError as error:
                location = f"{to_display_path(file.path)}, for {to_display_path(image)}"
                raise OptionError(f"{location}: {error}") from error
            fields_by_rules[key] = fields | {"settings_file": file.path}
        return fields_by_rules[key]

    jobs: list[Job] = [
        make_job(file, working_directory, file.path, **resolve_fields(_resolve_path(file.path)))
        for file in search.find_unique_targets(io_options.inputs)
    ]
    return BatchPlan(jobs, search.omitted_counts, backup_store=store)


def _resolve_path(path: str) -> Path:
    """Resolve symlinks, so that a link cannot bypass the settings of its target."""
    check_directory_depth(resolved := os.path.realpath(path))
    return Path(resolved)


def _make_job_fields(values: Mapping[str, Any]) -> dict[str, Any]:
    """Validate `values`, and return them as keyword arguments for `InPlaceJob`."""
    check_choice("content", values.get("content", "auto"), CONTENT_TYPES)
    option_values = {name: value for name, value in values.items() if name not in _JOB_FIELDS}
    if option_values.pop("lossless", False):  # overrides every option that could change a pixel
        option_values = {"quality": 100, "effort": option_values.get("effort", "normal")}
    options = make_options(**option_values | {"format": "png"})
    is_box = isinstance(options.resize, Resize) and not options.resize.scale
    if (options.resize and not is_box) or options.fit != "inside" or options.fps:
        raise OptionError(
            "in place, resize is a largest size such as 1600x; N%, auto, --fit and --fps need -o"
        )
    return {"options": options} | {name: values[name] for name in _JOB_FIELDS if name in values}


class _ProjectSearch(FileSearch):
    """Selects the files that a git hook would receive, so that the hook and a walk agree."""

    def __init__(self, exclude: Sequence[str], settings: SettingsResolver, no_ignore: bool) -> None:
        super().__init__(IMAGE_SUFFIXES, exclude, None)
        self.settings, self.no_ignore = settings, no_ignore
        self.checkouts: dict[str, tuple[Path, Checkout]] = {}  # resolved path and git state

    def classify_named_path(self, input_path: str) -> str | None:
        """Also omit inputs that settings exclude, and named files in node_modules."""
        is_directory, path = os.path.isdir(input_path), _resolve_path(input_path)
        link_path = _resolve_path(os.path.dirname(input_path)) / os.path.basename(input_path)
        if self.settings.is_excluded(path, is_directory) or (
            os.path.islink(input_path) and self.settings.is_excluded(link_path, is_directory)
        ):
            return "excluded path"
        if is_directory:
            checkout = Checkout(path, not self.no_ignore)
            self.checkouts[_normalize_directory(input_path)] = path, checkout
        elif _NODE_MODULES in self.get_matchable_path(input_path).parts and not self.no_ignore:
            return "ignored path"
        return super().classify_named_path(input_path)

    def classify_entry(self, entry: os.DirEntry[str]) -> str | None:
        """Also omit excluded and ignored paths and submodules. Enter tracked hidden directories."""
        directory, checkout = self.checkouts[_normalize_directory(os.path.dirname(entry.path))]
        is_directory, reason = entry.is_dir(follow_symlinks=False), super().classify_entry(entry)
        if reason and not (is_directory and directory / entry.name in checkout.tracked_directories):
            return reason
        path = directory / entry.name
        if self.settings.is_excluded(path, is_directory):
            return "excluded path"
        if not self.no_ignore and (entry.name == _NODE_MODULES or path in checkout.ignored_paths):
            return "ignored path"
        if is_directory:
            if path in checkout.submodules:
                return "submodule"
            if os.path.lexists(path / ".git"):
                checkout = Checkout(path, not self.no_ignore)
            self.checkouts[_normalize_directory(entry.path)] = path, checkout
        return None


def _normalize_directory(directory: str) -> str:
    return directory.rstrip("/" + os.sep)
