"""Compares --in-place --quality 100 with oxipng at level 2, on files where oxipng saves 5%."""

import shutil
import subprocess
import sys

import oxipng
from common import compute_speedup, find_program, print_table, time_interleaved

# oxipng uses all cores for each file; this script also processes one file per core.
OXIPNG_SCRIPT = """
import concurrent.futures, oxipng, pathlib, sys
with concurrent.futures.ProcessPoolExecutor() as pool:
    list(pool.map(oxipng.optimize, pathlib.Path(sys.argv[1]).iterdir()))
"""


def is_reducible_by_oxipng(path):
    data = path.read_bytes()
    return len(oxipng.optimize_from_memory(data, level=2)) <= 0.95 * len(data)


def measure_row(name, paths, temp_directory, round_count):
    """Optimize copies of `paths` with both tools; return a row of size ratios and speedup."""
    originals, kmq_directory, oxipng_directory = (
        temp_directory / name / subdirectory for subdirectory in ("originals", "ours", "theirs")
    )
    originals.mkdir(parents=True)
    for path in paths:
        shutil.copyfile(path, originals / path.name)

    def run_on_copy(directory, *command):
        shutil.copytree(originals, directory, dirs_exist_ok=True)
        subprocess.run([*command, directory], check=True)

    kmq_command = (
        find_program("kmq"),
        "compress",
        "--in-place",
        "--quality",
        "100",
        "--quiet",
        "--no-cache",
    )
    tasks = (
        lambda: run_on_copy(oxipng_directory, sys.executable, "-c", OXIPNG_SCRIPT),
        lambda: run_on_copy(kmq_directory, *kmq_command),
    )
    times = time_interleaved(tasks, round_count)
    sizes = [
        [(directory / path.name).stat().st_size for path in paths]
        for directory in (kmq_directory, oxipng_directory)
    ]
    total_ratio, max_ratio = (
        sum(sizes[0]) / sum(sizes[1]),
        max(kmq_size / oxipng_size for kmq_size, oxipng_size in zip(*sizes, strict=True)),
    )
    oxipng_time = f"{times[:, 0].min():.2f} s"
    return (
        name,
        len(paths),
        f"{total_ratio:.3f}",
        f"{max_ratio:.3f}",
        oxipng_time,
        f"{compute_speedup(times):.2f}×",
    )


def run(image_sets, temp_directory, round_count):
    reducible_sets = {
        name: [*filter(is_reducible_by_oxipng, image_sets[name])]
        for name in ("repository", "sprites", "large")
    }
    print_table(
        "Lossless, in place",
        ["Images", "Files", "Share of oxipng's bytes", "Worst file", "oxipng", "kmq's speed"],
        (
            measure_row(name, paths, temp_directory, round_count)
            for name, paths in reducible_sets.items()
            if paths
        ),
    )
