"""Compares kmq with gifski on video frames to GIF: size at equal score, and time.

Usage: video.py DIRECTORY [--tuning] [--gifski PROGRAM]. Both encode the same PNG frames.
By default it reports the held-out split: every third file by name.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from animation import SAMPLE_FRAME_COUNT, compute_mean_score
from common import compute_geometric_mean, find_program, measure_seconds, print_table
from corpus import select_split
from PIL import Image

from kmq.encode.arguments import make_options
from kmq.formats.reader import open_image, read_still
from kmq.metrics.quality_metric import QualityMetric
from kmq.transform import apply_transforms

FPS, WIDTH = 10, 800
GIFSKI_QUALITIES, QUALITIES = (100, 90, 80, 60, 40), (70, 80)


def write_frames(video, directory):
    """Write `video` as PNGs at the constant rate `FPS`, which gifski needs; return the paths."""
    frame_paths, elapsed_seconds = [], 0
    with open_image(video) as source:
        for image, duration in apply_transforms(
            source, make_options(resize=f"{WIDTH}x", fps=FPS)
        ).iter_frames():
            elapsed_seconds += duration
            while len(frame_paths) < round(elapsed_seconds * FPS):
                frame_paths.append(directory / f"{len(frame_paths):05}.png")
                Image.fromarray(image.pixels).save(frame_paths[-1], compress_level=1)
    return frame_paths


def iter_video_rows(video, gifski, directory):
    """Yield (name, quality, score, bytes, size ratio, speedup) against gifski for each quality."""
    (frame_directory := directory / "frames").mkdir()
    frame_paths, output = write_frames(video, frame_directory), directory / "out.gif"
    frame_indices = (
        len(frame_paths) * (2 * step + 1) // (2 * SAMPLE_FRAME_COUNT)
        for step in range(SAMPLE_FRAME_COUNT)
    )
    metrics = [QualityMetric(read_still(frame_paths[index]), True) for index in frame_indices]
    width, height = Image.open(frame_paths[0]).size

    def measure_command(*command):
        time = measure_seconds(
            lambda: subprocess.run([*map(str, command), "-o", output], check=True)
        )
        return compute_mean_score(metrics, output.read_bytes()), output.stat().st_size, time

    gifski_points = [
        measure_command(
            gifski, "-q", "-Q", quality, "--fps", FPS, "-W", width, "-H", height, *frame_paths
        )
        for quality in GIFSKI_QUALITIES
    ]
    frontier = sorted(
        p for p in gifski_points if not any(q[0] >= p[0] and q[1] < p[1] for q in gifski_points)
    )
    scores, sizes, times = np.transpose(frontier)
    for quality in QUALITIES:
        options = "--animate", "--fps", FPS, "--quality", f"0-{quality}", "-q", "-f"
        score, size, time = measure_command(
            find_program("kmq"), "compress", frame_directory, *options
        )
        size_ratio = size / np.exp(np.interp(score, scores, np.log(sizes)))
        yield video.name, quality, score, size, size_ratio, np.interp(score, scores, times) / time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--tuning", action="store_true", help="use the tuning split")
    parser.add_argument("--gifski", default=find_program("gifski"))
    arguments = parser.parse_args()
    rows = []
    for video in select_split(
        arguments.directory, not arguments.tuning, {".mp4", ".mov", ".webm", ".mkv"}
    ):
        with tempfile.TemporaryDirectory() as directory:
            rows += iter_video_rows(video, arguments.gifski, Path(directory))
    means = [f"{compute_geometric_mean([row[column] for row in rows]):.2f}" for column in (4, 5)]
    cells = [
        (*row[:2], f"{row[2]:.1f}", f"{row[3]:,}", *(f"{ratio:.2f}" for ratio in row[4:]))
        for row in rows
    ]
    header = "Video", "Quality", "Score", "Bytes", "Share of gifski's", "Speed over gifski's"
    print_table("A video's frames to GIF", header, [*cells, ("Geometric mean", "", "", "", *means)])


if __name__ == "__main__":
    main()
