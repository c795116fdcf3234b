"""Compares --max-size with the quality search whose file it is given as the size."""

import json
import subprocess
import time

import numpy as np
from common import find_program, print_table
from corpus import QUALITIES


def run_search(path, output, *options):
    """Return the report of one command that compresses `path`, and its wall time in seconds."""
    output.unlink(missing_ok=True)
    start_time = time.perf_counter()
    command = [find_program("kmq"), "compress", path, "-o", output, "--json", *options]
    return json.loads(subprocess.check_output(command)), time.perf_counter() - start_time


def measure_set(name, paths, qualities, output):
    """Return a table row of time ratios and score gaps. Each image gets the next of `qualities`."""
    ratios, gaps = [], []
    for index, path in enumerate(paths):
        by_quality, quality_seconds = run_search(
            path, output, f"--quality=0-{qualities[index % 3]}"
        )
        if by_quality["status"] == "written":
            by_size, seconds = run_search(path, output, f"--max-size={by_quality['output_bytes']}")
            ratios.append(seconds / quality_seconds)
            gaps.append(by_quality["quality"] - by_size["quality"])
    return (
        name,
        len(ratios),
        f"{np.median(ratios):.1f} ({max(ratios):.1f})",
        f"{np.median(gaps):.1f} ({max(gaps):.1f})",
        sum(gap > 3 for gap in gaps),
    )


def run(image_sets, temp_directory, _round_count):
    photos, screens = QUALITIES["photos"], QUALITIES["screens"]
    qualities = {"photos": photos, "websites": screens, "sprites": screens, "large": (45, 50, 55)}
    print_table(
        "`--max-size` beside the quality search: median (worst)",
        ["Images", "Files", "Time ratio", "Points lost", "Over 3 points"],
        (
            measure_set(name, image_sets[name], qualities[name], temp_directory / "out.png")
            for name in qualities
            if image_sets.get(name)
        ),
    )
