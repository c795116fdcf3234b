"""Shared test utilities: running the CLI, and building and reading images and PNG chunks."""

import io
import json
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import kmq

ROOT = Path(__file__).resolve().parent.parent
INPUTS = ROOT / "tests" / "inputs"
CAT, CHART, LOGO, SCREENSHOT = (
    ROOT / "sample_images" / f"{name}.png" for name in ("cat", "chart", "logo", "screenshot")
)
COMMAND = [sys.executable, "-m", "kmq"]


def run_kmq(*arguments, code=0, prefix=(), **options):
    """Run the CLI under the `prefix` command, and assert exit code `code` and no traceback."""
    process = subprocess.run(
        [*prefix, *COMMAND, *map(str, arguments)], capture_output=True, timeout=120, **options
    )
    assert b"Traceback" not in process.stderr, process.stderr.decode()
    assert process.returncode == code, (process.stdout, process.stderr)
    return process


def run_for_reports(command, *arguments, **options):
    """Run `command` with --json, and return the parsed reports."""
    lines = run_kmq(command, "--json", *arguments, **options).stdout.splitlines()
    return [json.loads(line) for line in lines]


def run_for_statuses(*arguments, **options):
    """Run a command with --json, and return a map from input file name to status."""
    return {
        Path(report["input"]).name: report["status"]
        for report in run_for_reports(*arguments, **options)
    }


def run_expecting_error(*arguments, code=3, **options):
    """Run a command that must exit with `code`, and return its single line of stderr."""
    process = run_kmq(*arguments, code=code, **options)
    assert process.stdout == b""
    (line,) = process.stderr.decode().splitlines()
    return line


posix_only = pytest.mark.skipif(os.name != "posix", reason="requires a POSIX shell or file system")


def require_platform(*platforms):
    """Skip the calling module unless on one of `platforms`; its import would fail elsewhere."""
    if sys.platform not in platforms:
        pytest.skip(f"requires {' or '.join(platforms)}", allow_module_level=True)


def requires_program(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def run_git(*arguments, **options):
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.com"
    command = ["git", *identity, "-c", "protocol.file.allow=always", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, **options).stdout


def read_files(directory="."):
    """Return a map from relative path to contents for every file under `directory`."""
    return {name: data for name, (data, _) in read_snapshot(directory).items()}


def make_screenshot():
    """Return a small PNG that default --in-place rewrites with loss."""
    return encode_image(to_rgba(SCREENSHOT)[40:160, 150:450], compress_level=1)


def requires_command(*command):
    """Return a marker that skips the test if `command` is missing or fails for this user."""
    process = shutil.which(command[0]) and subprocess.run(command, capture_output=True)
    return pytest.mark.skipif(
        not process or process.returncode != 0, reason=f"cannot run {command}"
    )


def to_rgba(source):
    """Decode a Result, image, bytes or path with Pillow to (H, W, 4), zeroing RGB at alpha 0."""
    if isinstance(source, kmq.Result):
        source = source.to_image()
    elif not isinstance(source, Image.Image):
        source = Image.open(
            io.BytesIO(source if isinstance(source, bytes) else Path(source).read_bytes())
        )
    pixels = np.array(source.convert("RGBA"))
    pixels[pixels[..., 3] == 0] = 0
    return pixels


def encode_image(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        file, format, **options
    )
    return file.getvalue()


def make_photo(seed=0, size=64):
    """Return a (size, size, 3) crop of the sample photo, at an offset derived from `seed`."""
    return to_rgba(CAT)[seed * 7 % 150 :, seed * 11 % 300 :, :3][:size, :size].copy()


def make_indexed_pixels(seed, colors, shape, alpha=False):
    """Return RGBA runs, repeats and noise with `colors` distinct colours, if `shape` holds them."""
    generator = np.random.default_rng(seed)
    palette = generator.integers(1, 256, (colors, 4), np.uint8)
    palette[:, 0] = generator.permutation(256)[:colors]
    palette[:, 3] |= 0 if alpha else 255
    tile = generator.integers(0, colors, (5, 7)).repeat(3, 0).repeat(generator.integers(1, 30), 1)
    indices = np.tile(tile, (shape[0] // 15 + 1, shape[1] // 7 + 1))[: shape[0], : shape[1]].copy()
    noisy = generator.random(shape) < generator.choice([0, 0.02, 0.3])
    indices[noisy] = generator.integers(0, colors, noisy.sum())
    indices.flat[:colors] = np.arange(colors)[: indices.size]
    return palette[indices]


def write_file(path, data):
    """Write bytes, or an image as PNG, creating parent directories, and return the path."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else encode_image(data))
    return path


def read_snapshot(directory):
    """Return a map from relative path to (contents, mtime in ns) for files under `directory`."""
    return {
        path.relative_to(directory).as_posix(): (path.read_bytes(), path.stat().st_mtime_ns)
        for path in Path(directory).rglob("*")
        if path.is_file()
    }


def append_checksum(body):
    """Return `body` followed by its big-endian CRC-32."""
    return bytes(body) + zlib.crc32(body).to_bytes(4)


def make_chunk(name, body):
    return len(body).to_bytes(4) + append_checksum(name + body)


def insert_chunks(png, *chunks):
    """Insert (type, body) chunks directly after IHDR."""
    return png[:33] + b"".join(make_chunk(*pair) for pair in chunks) + png[33:]


def parse_chunks(png):
    """Return a map from chunk type to the body of the last chunk of that type."""
    chunks, offset = {}, 8
    while b"IEND" not in chunks:
        length = int.from_bytes(png[offset : offset + 4])
        chunks[png[offset + 4 : offset + 8]] = png[offset + 8 : offset + 8 + length]
        offset += 12 + length
    return chunks


def make_exif_with_gps(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    exif.get_ifd(0x8825)[18] = "secret place"
    return exif
