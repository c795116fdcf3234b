"""Argument parsing and point loading shared by the two 2-D examples."""

import argparse
from pathlib import Path

import numpy as np


def create_parser(description, figure_name):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "points",
        nargs="?",
        type=Path,
        help="an m×2 array: a .npy file, or X in a .mat file (needs scipy). Default: generated",
    )
    parser.add_argument("-o", "--output", type=Path, default=Path(figure_name))
    return parser


def load_points(path):
    if path.suffix.lower() == ".mat":
        from scipy.io import loadmat

        points = loadmat(str(path))["X"]
    elif path.suffix.lower() == ".npy":
        points = np.load(path)
    else:
        raise SystemExit(f"{path}: expected a .npy or .mat file")
    if points.ndim != 2 or points.shape[1] != 2:
        raise SystemExit(f"{path}: expected m×2 points, not {points.shape}")
    return points
