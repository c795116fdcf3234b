"""Prints comparisons of kmq with other tools as Markdown. docs/benchmarks.md gives the method."""

import argparse
import os
import tempfile
from importlib import import_module
from pathlib import Path

import corpus

PARTS = (
    "size",
    "repository",
    "lossless",
    "lossy",
    "speed",
    "budget",
    "wide",
    "coder",
    "clustering",
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "directories", nargs="*", type=Path, help="default: the held-out third of $KMQ_CORPUS"
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    image_sets = (
        corpus.classify_images(arguments.directories)
        if arguments.directories
        else corpus.get_held_out_sets()
    )
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as temp_directory:
            os.environ["KMQ_BACKUP_DIR"] = os.path.join(temp_directory, "backups")
            import_module(part).run(image_sets, Path(temp_directory), arguments.rounds)


if __name__ == "__main__":
    main()
