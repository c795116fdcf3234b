"""Plans and runs the job for `inspect --plot`."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import IO

from kmq.batch.discovery import InputFile
from kmq.batch.inspection import InspectJob
from kmq.batch.job import Job
from kmq.batch.plan import IoOptions, Output, check_output_conflicts
from kmq.batch.report import Report
from kmq.errors import OptionError

_CREATOR_MARKER = "kmq inspect --plot"


def plan_plot(io_options: IoOptions, files: list[InputFile], against: str | None) -> list[Job]:
    if io_options.is_batch:
        raise OptionError("--plot takes one image")
    output = io_options.output
    if not output or Path(output).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise OptionError("--plot needs a file name that ends in .png, .svg or .pdf")
    if not find_spec("matplotlib"):
        raise OptionError(
            '--plot needs matplotlib: run pip install ".[plot]" in a clone of kmq '
            "(for kmq[plot]), or pip install matplotlib"
        )
    check_output_conflicts([Output(file, output) for file in files], [against] if against else [])
    # An earlier plot may be overwritten without --force, but no other file.
    path = Path(output)
    force = io_options.force or (path.is_file() and _CREATOR_MARKER.encode() in path.read_bytes())
    return [PlotJob(file, os.getcwd(), output, force=force, against=against) for file in files]


class PlotJob(InspectJob):
    __slots__ = ()

    @property
    def other_sources(self) -> list[Path]:
        return [Path(self.working_directory, self.against)] if self.against else []

    def process_file(self, file: IO[bytes], size: int) -> Report:
        from kmq.cli.figure import render_figure

        inspection = self.inspect(file)
        format = Path(self.output or "").suffix[1:].lower()
        self.write_output(render_figure(inspection, format, _CREATOR_MARKER))
        return inspection.report
