"""Compares kmq's SSIMULACRA2 scores with those of libjxl's `ssimulacra2` program on PATH."""

import subprocess
import tempfile
from pathlib import Path

import corpus
import numpy as np
from common import find_program, print_table
from PIL import Image

import kmq
from kmq.formats.reader import read_still
from kmq.metrics.quality_metric import QualityMetric

IMAGES_PER_SET = 7
QUALITIES = {"photos": (50, 70, 80), "screens": (70, 80, 90)}


def measure_scores(source_path, result_path):
    """Return kmq's unrounded score and the reference program's score for two PNG files."""
    command = [find_program("ssimulacra2"), source_path, result_path]
    reference_score = float(subprocess.run(command, capture_output=True, check=True).stdout)
    return QualityMetric(read_still(source_path)).score(read_still(result_path)), reference_score


def write_result(source_path, quality, result_path):
    """Compress to `quality`. With None, change only the centre pixel's green by one level."""
    if quality:
        kmq.compress(source_path, quality=(0, quality), format="png").save(result_path)
        return
    pixels = np.array(Image.open(source_path).convert("RGB"))
    pixels[pixels.shape[0] // 2, pixels.shape[1] // 2, 1] ^= 1
    Image.fromarray(pixels).save(result_path)


def measure_rows(result_path):
    image_sets = {"photos": corpus.list_photos(True), "screens": corpus.list_screens(True)}
    all_gaps = []
    for name, paths in image_sets.items():
        for quality in (*QUALITIES[name], None):
            scores = []
            for path in paths[:: len(paths) // IMAGES_PER_SET][:IMAGES_PER_SET]:
                write_result(path, quality, result_path)
                scores.append(measure_scores(path, result_path))
            kmq_scores, reference_scores = np.transpose(scores)
            gaps = reference_scores - kmq_scores
            all_gaps += [*gaps] if quality else []
            ranges = map(format_range, (kmq_scores, reference_scores, gaps))
            yield name, quality or "one pixel", *ranges
    yield f"all {len(all_gaps)} outputs", "", "", "", format_range(all_gaps)


def format_range(values):
    return f"{np.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main():
    if not find_program("ssimulacra2"):
        raise SystemExit("ssimulacra2 is not on PATH; Debian 13 has it in libjxl-devtools")
    with tempfile.TemporaryDirectory() as temp_directory:
        print_table(
            "SSIMULACRA2 scores: median (minimum to maximum)",
            ["Images", "Quality", "kmq", "libjxl", "libjxl − kmq"],
            measure_rows(Path(temp_directory, "result.png")),
        )


if __name__ == "__main__":
    main()
