"""The click commands. Each imports its implementation lazily, which keeps --help fast."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import click

from kmq import __version__
from kmq.cli import messages, signals
from kmq.cli.console import Console, configure_output_encoding, print_line
from kmq.errors import KmqError, OptionError, describe_error
from kmq.formats import FORMATS
from kmq.options import CONTENT_TYPES, EFFORTS, FIT_MODES, METHODS
from kmq.text import escape_unprintable

if TYPE_CHECKING:
    from kmq.batch.job import Job
    from kmq.batch.plan import BatchPlan


def _expand_wildcards(_: click.Context, __: click.Parameter, names: Sequence[str]) -> list[str]:
    """Expand globs on Windows, whose shells do not. click would also expand --exclude patterns."""
    if sys.platform != "win32":
        return list(names)
    from glob import glob

    return [
        match
        for name in names
        for match in sorted(glob(name.replace("[", "[[]"), recursive=True)) or [name]
    ]


def _parse_dither(value: str) -> float | str:
    try:
        return float(value)
    except ValueError:
        return value


class _GroupedCommand(click.Command):
    """A command whose --help has headings, each keyed by the first option under it."""

    headings: ClassVar = {
        "output": "Output",
        "quality": "Quality and size",
        "resize": "Resizing and animating",
        "palette": "Palette and dither",
        "in_place": "Shrinking in place",
        "exclude": "Batches and reports",
    }

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: list[tuple[str, list[tuple[str, str]]]] = []
        for option in self.get_params(ctx):
            if option.name in self.headings:
                groups.append((self.headings[option.name], []))
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                groups[-1][1].append(record)
        for heading, records in groups:
            with formatter.section(heading):
                formatter.write_dl(records)


_PATH = click.Path(allow_dash=True, readable=False)
_flag = partial(click.option, is_flag=True)
_path_option = partial(click.option, type=_PATH, metavar="FILE")
_paths_argument = partial(
    click.argument, "inputs", nargs=-1, required=True, type=_PATH, callback=_expand_wildcards
)
_inputs = _paths_argument(metavar="INPUT...")
_output = _path_option(
    "-o", "--output", metavar="FILE|DIR|-", help="Output path. Default: next to the input."
)
_exclude = click.option(
    "--exclude", multiple=True, metavar="GLOB", help="Skip these files or directories. Repeatable."
)
_jobs = click.option(
    "-j", "--jobs", type=click.IntRange(1, 1024), metavar="N", help="Cores to use. Default: all."
)
_force = _flag("-f", "--force", help="Overwrite an existing output that differs.")
_keep_times = _flag("--keep-times", help="Copy the source's modification time to the output.")
_json = _flag("--json", "as_json", help="Print one JSON object per line.")
_quiet = _flag("-q", "--quiet", help="Report only failures.")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="kmq %(version)s")
def kmq() -> None:
    """Compress images by quantizing each to a small palette.

    \b
    Examples:
      kmq compress docs/ --in-place       compress the PNGs in place
      kmq restore docs/                   restore the originals
      kmq compress photo.jpg              write photo.kmq, with 16 colours
      kmq decompress photo.kmq -o back.png
      kmq inspect photo.kmq --against photo.jpg

    \b
    Exit codes: 0 success, 1 a check or limit was not met, 2 usage error,
    3 a file could not be read or written.
    """


@kmq.command(cls=_GroupedCommand)
@_inputs
@_output
@click.option("--format", type=click.Choice(FORMATS), help="Default: the suffix of -o, or kmq.")
@_flag("--packed", help="Store .kmq indices bit-packed, without entropy coding.")
@_force
@_keep_times
@click.option(
    "--quality",
    metavar="Q|MIN-MAX",
    help="Find the smallest file with this score: 70 is high, 80 very high, 90 visually lossless "
    "and 100 lossless. A range targets MAX and accepts MIN. With --colors, --palette or "
    "--max-size, a single Q is only the minimum score.",
)
@click.option("--max-size", metavar="SIZE", help="Maximize quality within SIZE, e.g. 50KB or 1MiB.")
@click.option("-k", "--colors", type=int, metavar="N", help="Use N colours, 1 to 256. Default: 16.")
@click.option("--effort", type=click.Choice(EFFORTS), help="Trade time for size. Default: normal.")
@click.option(
    "--resize",
    metavar="WxH|N%|auto",
    help="Downscale to fit 800x, x480, 800x480 or 50%; never upscale. With --max-size, auto "
    "selects the scale with the best quality.",
)
@click.option(
    "--fit", type=click.Choice(FIT_MODES), help="To fill WxH, crop (cover) or pad. Default: inside."
)
@click.option("--fps", metavar="N", help="Keep at most N frames per second.")
@_flag("--animate", help="Combine the inputs into one animation, at --fps or 10.")
@_path_option(
    "--palette",
    metavar="P",
    help="Use exactly these colours: '#000,#fff', a .gpl, .pal or .hex file, an image or a .kmq. "
    "With --colors, they come first and the rest are generated.",
)
@_flag("--shared", help="Generate one palette for all inputs.")
@click.option(
    "--dither",
    type=_parse_dither,
    metavar="0..1|ordered",
    help="Use error diffusion of that strength, or ordered dithering. By default, kmq dithers "
    "where banding would be visible; with --palette, it dithers all but text and lines.",
)
@click.option(
    "--method", type=click.Choice(METHODS), help="classic is plain k-means. Default: perceptual."
)
@_flag("--in-place", help="Overwrite the input PNGs, at quality 80-85 by default.")
@_flag("--check", help="Only list the files that would change, and exit 1 if there are any.")
@_path_option("--review", metavar="FILE.html", help="Write a comparison page. Also works with -o.")
@click.option("--indexed/--no-indexed", default=None, help="Include GIFs, APNGs and indexed PNGs.")
@click.option("--strip/--no-strip", default=None, help="Remove the metadata of every PNG.")
@click.option(
    "--content",
    type=click.Choice(CONTENT_TYPES),
    help="Content type of the files. Data, such as a normal map or a test fixture, is skipped. "
    "Default: auto, which detects it.",
)
@_path_option("--config", help="Use this settings file. Default: the nearest kmq.toml.")
@_flag("--isolated", help="Ignore all settings files.")
@_flag("--no-ignore", help="Include node_modules and files that git ignores.")
@_flag("--no-cache", help="Do not cache which files need no change.")
@_flag("--no-backup", help="Do not back up the originals for kmq restore.")
@_exclude
@_jobs
@_json
@_quiet
@_flag("-v", "--verbose", help="Log each candidate and decision; list files that pass --check.")
def compress(jobs: int | None, as_json: bool, quiet: bool, verbose: bool, **options: Any) -> int:
    """Quantize images and animations, or directories of them, to a palette.

    \b
    Examples:
      kmq compress photo.jpg -k 64
      kmq compress shot.png -o small.png --quality 85
      kmq compress scan.tif --palette '#000,#fff' -o scan.bin
      kmq compress sprites/ --shared -k 32 --format png -o indexed/
      kmq compress site/ -o mirror/ --format png --max-size 50KB
      kmq compress demo.mp4 -o demo.gif --resize 800x --fps 12 --max-size 2MB
      kmq compress . --check --review changes.html
      cat chart.png | kmq compress - > chart.kmq
    """
    from kmq.batch.plan import IoOptions
    from kmq.batch.request import plan_compression

    if verbose:
        from kmq.cli.log import enable_logging

        enable_logging()
    io_names = "inputs", "output", "exclude", "force", "keep_times", "animate"
    io_options = IoOptions.from_arguments(*map(options.pop, io_names))
    plan = plan_compression(io_options, **options)
    color_overrides = "colors", "quality", "max_size", "palette", "in_place", "check"
    console = Console(
        io_options,
        as_json,
        quiet,
        uses_default_colors=not any(options[name] for name in color_overrides),
        failures_only=options["check"] and io_options.is_batch and not verbose,
    )
    return _run_plan(plan, console, jobs)


@kmq.command()
@_paths_argument(metavar="PATH...")
@_exclude
@_keep_times
@_json
@_quiet
def restore(as_json: bool, quiet: bool, **io_arguments: Any) -> int:
    """Undo --in-place: restore the original bytes of files, or of directories of them.

    A file that was modified since, or that has no backup, is reported and left unchanged.

    \b
    Examples:
      kmq restore docs/logo.png
      kmq restore docs/ --json
    """
    from kmq.batch.plan import IoOptions
    from kmq.batch.restore import run_restore

    io_options = IoOptions.from_arguments(**io_arguments)
    console = Console(io_options, as_json, quiet, size_formatter=messages.format_sizes)
    return console.print_reports(*run_restore(io_options))


@kmq.command()
@_inputs
@_output
@click.option("--format", type=click.Choice(FORMATS[1:]), help="Default: the suffix of -o, or png.")
@_exclude
@_jobs
@_force
@_keep_times
@_json
@_quiet
def decompress(
    format: str | None, jobs: int | None, as_json: bool, quiet: bool, **io_arguments: Any
) -> int:
    """Decode .kmq files, or directories of them, to PNG, GIF, WebP or a device format.

    Overwriting a file requires both -o and --force, since it may be the original.

    \b
    Examples:
      kmq decompress photo.kmq -o restored.png
      kmq decompress mirror/ -o restored/ --format webp
      kmq decompress - < chart.kmq > chart.png
    """
    from kmq.batch import plan

    io_options = plan.IoOptions.from_arguments(**io_arguments)
    console = Console(io_options, as_json, quiet, size_formatter=messages.format_sizes)
    return _run_plan(plan.plan_decompression(io_options, format), console, jobs)


@kmq.command()
@_inputs
@_path_option("--against", metavar="ORIGINAL", help="Also report PSNR and quality.")
@_path_option("--plot", help="Write a figure: .png, .svg or .pdf.")
@_path_option("--save-palette", help="Write the palette: .gpl, .pal or .hex.")
@_exclude
@_jobs
@_flag("-f", "--force", help="Let --plot or --save-palette overwrite a file.")
@_json
def inspect(
    inputs: Sequence[str],
    against: str | None,
    plot: str | None,
    save_palette: str | None,
    exclude: Sequence[str],
    jobs: int | None,
    force: bool,
    as_json: bool,
) -> int:
    """Describe images and their palettes, and verify .kmq files.

    \b
    Examples:
      kmq inspect photo.kmq
      kmq inspect photo.kmq --against photo.jpg --plot report.png
      kmq inspect sprite.png --save-palette game.gpl
      kmq inspect mirror/ --json
    """
    from kmq.batch import runner
    from kmq.batch.discovery import IMAGE_SUFFIXES, KMQ_SUFFIXES, OTHER_IMAGE_SUFFIXES
    from kmq.batch.inspection import InspectJob
    from kmq.batch.plan import IoOptions

    io_options = IoOptions.from_arguments(inputs, plot, exclude, force)
    suffixes = IMAGE_SUFFIXES | KMQ_SUFFIXES
    files, omitted_counts = io_options.find_files(suffixes, OTHER_IMAGE_SUFFIXES)
    inspect_jobs: list[Job] = [InspectJob(file, os.getcwd(), against=against) for file in files]
    if plot is not None:
        from kmq.cli.plot import plan_plot

        inspect_jobs = plan_plot(io_options, files, against)
    if save_palette is not None:
        from kmq.batch.inspection import plan_save_palette

        if plot is not None:
            raise OptionError("--plot and --save-palette are mutually exclusive")
        palette_io = IoOptions.from_arguments(inputs, save_palette, exclude, force)
        inspect_jobs = plan_save_palette(palette_io, files, against)
    reports = runner.run_jobs(inspect_jobs, jobs, create_pool=signals.create_worker_pool)
    console = Console(io_options, as_json, stream=sys.stdout)
    return console.print_reports(reports, len(inspect_jobs), omitted_counts)


def _run_plan(plan: BatchPlan, console: Console, core_count: int | None) -> int:
    """Run the jobs of `plan`, print their reports, and return the exit code."""
    from kmq.batch import runner

    if console.io_options.writes_to_stream and sys.stdout.isatty() and not console.io_options.force:
        raise OptionError("standard output is a terminal; redirect it, or use -o FILE")
    plan = plan.replace_job_fields(quiet=True) if console.quiet and not console.as_json else plan
    reports = plan.run(
        partial(runner.run_jobs, cores=core_count, create_pool=signals.create_worker_pool)
    )
    return console.print_reports(reports, len(plan.jobs), plan.omitted_counts)


def run_cli(arguments: Sequence[str]) -> int:
    """Run the command line, and return its exit code with all output flushed."""
    signals.initialize_process()
    configure_output_encoding()
    try:
        exit_code: int = kmq.main(arguments, "kmq", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        print_line(error.format_message(), sys.stderr)
        return 2
    except click.UsageError as error:
        return _print_error(2, f"{error.format_message()} (see --help)")
    except OptionError as error:
        return _print_error(2, str(error))
    except (KmqError, OSError, MemoryError) as error:
        return _print_error(3, describe_error(error))
    except SystemExit as exit:  # raised by click for shell completion and for a closed pipe
        return 3 if exit.code else 0
    finally:
        signals.stop_workers()
    return exit_code


def _print_error(exit_code: int, message: str) -> int:
    with suppress(OSError):
        print_line(f"kmq: error: {escape_unprintable(message)}", sys.stderr)
    return exit_code
