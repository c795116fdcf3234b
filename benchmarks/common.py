"""Shared benchmark utilities: locating images and programs, timing, and printing tables."""

import hashlib
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
CACHE_DIRECTORY = ROOT / "build" / "bench"
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".avif", ".bmp", ".tif", ".tiff"}


def find_program(name):
    """Return the path of `name`, preferring this Python's directory so no venv need be active."""
    return shutil.which(name, path=str(Path(sys.executable).parent)) or shutil.which(name)


def list_images(directory, suffixes=IMAGE_SUFFIXES):
    return sorted(path for path in Path(directory).iterdir() if path.suffix.lower() in suffixes)


def get_cache_path(*key):
    """Return the cache path for the byte strings `key`. The file may not exist yet."""
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    return CACHE_DIRECTORY / hashlib.sha256(b"".join(key)).hexdigest()[:24]


def convert_to_png(path):
    """Return `path` if it is a PNG, or else a cached PNG copy, since pngquant reads only PNG."""
    if path.suffix.lower() == ".png":
        return path
    copy_path = get_cache_path(path.read_bytes(), b"png") / f"{path.stem}.png"
    if not copy_path.exists():
        copy_path.parent.mkdir(exist_ok=True)
        image = Image.open(path)
        image.convert("RGBA" if image.has_transparency_data else "RGB").save(
            copy_path, icc_profile=None
        )
    return copy_path


def run_pngquant(path, color_count, *options):
    """Return the bytes of pngquant's output for `path`."""
    command = [find_program("pngquant"), *options, str(color_count), "-"]
    return subprocess.run(command, input=path.read_bytes(), capture_output=True, check=True).stdout


def measure_seconds(task):
    """Return the wall time of `task`, a shell command or a callable."""
    start_time = time.perf_counter()
    if callable(task):
        task()
    else:
        process = subprocess.run(task, shell=True, stdout=subprocess.DEVNULL, check=False)
        if process.returncode > 1:
            raise SystemExit(f"failed: {task}")
    return time.perf_counter() - start_time


def time_interleaved(tasks, round_count):
    """Return seconds as (rounds, tasks). Interleaving spreads load spikes over all tasks."""
    return np.array([[measure_seconds(task) for task in tasks] for _ in range(round_count)])


def compute_speedup(times):
    """Return the median speedup of the second column of `times` over the first."""
    return np.median(times[:, 0] / times[:, 1])


def compute_geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def print_table(title, header, rows):
    """Print a Markdown table, flushing each row as soon as `rows` yields it."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{' --- |' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
