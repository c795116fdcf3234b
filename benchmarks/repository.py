"""Compares default --in-place with pngquant followed by oxipng, on whole sets of PNG files."""

import os
import shutil
import subprocess
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import oxipng
from common import find_program, print_table, time_interleaved

EFFORTS = "normal", "fast"


def count_bytes(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


def run_kmq(originals, directory, effort):
    shutil.copytree(originals, directory, dirs_exist_ok=True)
    options = "--in-place", "--quiet", "--no-cache", "--effort", effort
    subprocess.run([find_program("kmq"), "compress", directory, *options], check=True)


def run_peers(originals, directory, files_per_process):
    shutil.copytree(originals, directory, dirs_exist_ok=True)
    paths = sorted(directory.iterdir())
    xargs = "xargs", "-0", f"-P{os.cpu_count()}", f"-n{files_per_process}"
    options = "--quality", "80-100", "--skip-if-larger", "--force", "--ext", ".png"
    command = [*xargs, find_program("pngquant"), *options]
    subprocess.run(command, input=b"\0".join(map(bytes, paths)), check=False)
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(oxipng.optimize, level=2), paths, chunksize=files_per_process))


def measure_set(name, paths, temp_directory, round_count):
    """Return a table row with kmq's share of the peers' bytes and its speedup, at each effort."""
    originals, peer_directory, *directories = (
        temp_directory / name / part for part in ("originals", "peers", *EFFORTS)
    )
    originals.mkdir(parents=True)
    for index, path in enumerate(paths):
        shutil.copyfile(path, originals / f"{index}-{path.name}")
    tasks = [partial(run_peers, originals, peer_directory, 50 if name == "icons" else 1)]
    tasks += [partial(run_kmq, originals, *job) for job in zip(directories, EFFORTS, strict=True)]
    times = time_interleaved(tasks, round_count)
    speedups = np.median(times[:, :1] / times[:, 1:], axis=0)
    peer_bytes = count_bytes(peer_directory)
    return (
        name,
        len(paths),
        f"{count_bytes(originals):,}",
        f"{peer_bytes:,}, {np.median(times[:, 0]):.1f} s",
        *(
            f"{count_bytes(directory) / peer_bytes:.3f}, {speedup:.2f}×"
            for directory, speedup in zip(directories, speedups, strict=True)
        ),
    )


def run(image_sets, temp_directory, round_count):
    print_table(
        "Default `--in-place`: share of the bytes, and speed",
        ["Images", "Files", "Bytes before", "pngquant, oxipng", "kmq", "`--effort fast`"],
        (
            measure_set(name, image_sets[name], temp_directory, round_count)
            for name in ("websites", "all websites", "repository", "icons")
            if image_sets.get(name)
        ),
    )
