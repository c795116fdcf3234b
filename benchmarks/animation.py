"""Compares the size of kmq's animations with the better of gifski and gifsicle at equal score.

Usage: animation.py DIRECTORY [--tuning] [--gifski PROGRAM]. Requires gifsicle and gifski.
By default it reports the held-out split: every third file by name.
"""

import argparse
import io
import json
import resource
import subprocess
import tempfile
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path

import numpy as np
from common import compute_geometric_mean, find_program, get_cache_path, print_table
from corpus import select_split
from PIL import Image, ImageSequence

import kmq
import kmq.pillow
from kmq.image import RgbaImage
from kmq.metrics.quality_metric import QualityMetric

FORMATS = "gif", "png", "webp", "kmq"
QUALITIES = 78, 86
GIFSICLE_OPTIONS = ([], ["--lossy=20"], ["--lossy=80"], ["--lossy=20", "-k128"])
GIFSKI_QUALITIES = (100, 90, 80, 60)
SAMPLE_FRAME_COUNT = 5


def iter_frames(data):
    """Yield each RGBA frame as Pillow composites it, with its duration in milliseconds."""
    for frame in ImageSequence.Iterator(Image.open(io.BytesIO(data))):
        pixels = frame.convert("RGBA")
        yield pixels, frame.info["duration"] if frame.info["duration"] > 10 else 100


def run_gifsicle(path, options):
    command = [find_program("gifsicle"), "-O3", "--no-warnings", *options, path]
    return subprocess.run(command, capture_output=True, check=True).stdout


def run_gifski(path, quality, executable):
    """Return gifski's output. It needs a constant frame rate, so longer frames are repeated."""
    frames = list(iter_frames(path.read_bytes()))
    frame_interval = np.gcd.reduce([int(duration) for _, duration in frames])
    with tempfile.TemporaryDirectory() as directory:
        frame_paths = []
        for index, (pixels, duration) in enumerate(frames):
            pixels.save(frame_path := Path(directory, f"{index:05}.png"), compress_level=1)
            frame_paths += [frame_path] * int(duration // frame_interval)
        size = ["-W", str(pixels.width), "-H", str(pixels.height)]
        options = [
            "-q",
            "--no-sort",
            "-Q",
            str(quality),
            "--fps",
            str(1000 / frame_interval),
            *size,
        ]
        subprocess.run(
            [executable, *options, "-o", Path(directory, "out.gif"), *frame_paths], check=True
        )
        return Path(directory, "out.gif").read_bytes()


def iter_peer_outputs(path, gifski_program):
    """Yield the cached output path for each gifsicle and gifski setting."""
    encoders = {f"gifsicle {options}": (run_gifsicle, options) for options in GIFSICLE_OPTIONS}
    encoders |= {
        f"gifski {quality}": (run_gifski, quality, gifski_program) for quality in GIFSKI_QUALITIES
    }
    for name, (encode, *arguments) in encoders.items():
        cache_path = get_cache_path(path.read_bytes(), name.encode()).with_suffix(".gif")
        if not cache_path.exists():
            cache_path.write_bytes(encode(path, *arguments))
        yield cache_path


def sample_frames(data):
    """Return the frames at the midpoints of `SAMPLE_FRAME_COUNT` equal time intervals."""
    frames, durations = zip(*iter_frames(data), strict=True)
    end_times = list(accumulate(round(duration) for duration in durations))
    timestamps = (
        end_times[-1] * (2 * step + 1) // (2 * SAMPLE_FRAME_COUNT)
        for step in range(SAMPLE_FRAME_COUNT)
    )
    return [
        RgbaImage(np.asarray(frames[bisect_right(end_times, timestamp)]))
        for timestamp in timestamps
    ]


def compute_mean_score(metrics, data):
    """Return the mean score of the animation `data`, with one of `metrics` per sampled frame."""
    return float(
        np.mean(
            [
                metric.score(frame)
                for metric, frame in zip(metrics, sample_frames(data), strict=True)
            ]
        )
    )


def get_peer_frontier(path, metrics, gifski_program):
    """Return the scores and log sizes on the Pareto frontier of the peers' outputs."""
    cache_path = get_cache_path(path.read_bytes(), b"frontier").with_suffix(".json")
    if not cache_path.exists():
        files = [file.read_bytes() for file in iter_peer_outputs(path, gifski_program)]
        cache_path.write_text(
            json.dumps([(compute_mean_score(metrics, data), len(data)) for data in files])
        )
    points = json.loads(cache_path.read_text())
    frontier = sorted(p for p in points if not any(q[0] >= p[0] and q[1] < p[1] for q in points))
    return [score for score, _ in frontier], np.log([size for _, size in frontier])


def measure_cpu_seconds(command):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def iter_size_rows(paths, gifski_program):
    """Yield kmq's size ratios to the peers and its scores, for each format and quality."""
    metrics = {
        path: [QualityMetric(frame, True) for frame in sample_frames(path.read_bytes())]
        for path in paths
    }
    for format in FORMATS:
        for quality in QUALITIES:
            ratios, scores, min_scores = [], [], []
            for path in paths:
                result = kmq.compress(path, quality=(0, quality), format=format)
                scores.append(compute_mean_score(metrics[path], data := result.to_bytes()))
                peer_log_size = np.interp(
                    scores[-1], *get_peer_frontier(path, metrics[path], gifski_program)
                )
                ratios.append(len(data) / np.exp(peer_log_size))
                min_scores.append(result.quality)
            summary = compute_geometric_mean(ratios), max(ratios)
            yield (
                format,
                quality,
                *(f"{ratio:.2f}" for ratio in summary),
                f"{np.mean(scores):.1f}",
                min(min_scores),
            )


def iter_speed_rows(paths):
    """Yield the median, minimum and maximum CPU speedup over gifsicle for each quality."""
    for quality in QUALITIES:
        kmq_command = [
            find_program("kmq"),
            "compress",
            "-q",
            "--quality",
            f"0-{quality}",
            "--format",
            "gif",
        ]
        gifsicle_command = [find_program("gifsicle"), "-O3", "--no-warnings", "--lossy=20"]
        ratios = [
            measure_cpu_seconds([*gifsicle_command, path])
            / measure_cpu_seconds([*kmq_command, "-o", "-", path])
            for path in paths
        ]
        yield quality, *(f"{statistic(ratios):.2f}" for statistic in (np.median, min, max))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--tuning", action="store_true", help="use the tuning split")
    parser.add_argument("--gifski", default=find_program("gifski"))
    arguments = parser.parse_args()
    paths = select_split(arguments.directory, not arguments.tuning, {".gif"})
    header = "Format", "Quality", "Mean ratio", "Highest ratio", "Mean score", "Worst frame"
    print_table("Bytes over the better peer's", header, iter_size_rows(paths, arguments.gifski))
    header = "Quality", "Median", "Lowest", "Highest"
    print_table("To GIF: gifsicle's CPU time over kmq's", header, iter_speed_rows(paths))


if __name__ == "__main__":
    main()
