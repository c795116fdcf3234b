"""The scripts in examples/ run and draw a figure."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, make_photo, write_file
from PIL import Image


def run_example(name, *arguments):
    """Run examples/`name`.py, assert that its figure is not blank, and return its stdout."""
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *arguments, "-o", "figure.png"]
    output = subprocess.check_output(command, text=True)
    assert np.asarray(Image.open("figure.png")).std() > 10
    return output


@pytest.mark.parametrize(
    ("name", "expected_output"),
    [
        ("kmeans_points", "steps to distortion"),
        ("pca_points", "keeps"),
        ("eigenfaces", "instead of 1,638,400"),
    ],
)
def test_example_runs_on_generated_data(tmp_cwd, name, expected_output):
    assert expected_output in run_example(name)


def test_examples_accept_input_files(tmp_cwd):
    np.save("line.npy", np.arange(40).reshape(20, 2))
    assert "keeps 100.0%" in run_example("pca_points", "line.npy")
    for seed in range(5):
        write_file(f"faces/{seed}.png", make_photo(seed, 16))
    assert "5 components keep 100.0%" in run_example("eigenfaces", "faces")


def test_examples_reproduce_the_course_results(tmp_cwd, corpus):
    assert "distortion 0.8889" in run_example("kmeans_points", corpus / "course" / "ex7data2.mat")
    assert "36 components keep 8" in run_example("eigenfaces", corpus / "course" / "faces")
