"""Times unusual inputs and each option through every interface, and scaling with input size."""

import os
from itertools import chain
from shlex import quote

import numpy as np
from common import ROOT, find_program, list_images, print_table, time_interleaved
from PIL import Image, ImageSequence
from speed import (
    KMQ,
    copy_to_directory,
    count_pixels,
    make_compress_command,
    make_pngquant_batch_command,
    make_pngquant_command,
    measure_peak_megabytes,
)

import kmq

SAMPLES, CLIP_SAMPLES = ROOT / "sample_images", ("screenshot", "cat")


def make_icons(directory, count):
    """Write `count` 48×48 icons with partial alpha: photo crops masked by the logo's alpha."""
    directory.mkdir()
    shape = Image.open(SAMPLES / "logo.png").resize((48, 48)).getchannel("A")
    photo = Image.open(SAMPLES / "cat.png")
    for index in range(count):
        left, top = index * 7 % 350, index * 13 % 200
        icon = photo.crop((left, top, left + 96, top + 96)).reduce(2)
        icon.putalpha(shape)
        icon.save(directory / f"{index}.png")
    return directory


def make_inputs(temp_directory):
    """Write synthetic stress-test images, and yield (description, path) for each."""
    screenshot = np.asarray(Image.open(SAMPLES / "screenshot.png"))
    arrays = {
        "tall screenshot, 800×20,000": np.vstack(
            [np.roll(screenshot, 3 * n, 1) for n in range(40)]
        ),
        "noise, 4 MP": np.random.default_rng(0).integers(0, 256, (2000, 2000, 3), np.uint8),
        "flat, 16 MP": np.full((4000, 4000, 3), 200, np.uint8),
    }
    logo = Image.open(SAMPLES / "logo.png").resize((2000, 2000), Image.Resampling.LANCZOS)
    arrays["soft alpha, 4 MP"] = np.asarray(logo)
    for index, (name, array) in enumerate(arrays.items()):
        Image.fromarray(array).save(temp_directory / f"input{index}.png")
        yield name, temp_directory / f"input{index}.png"


def make_clip(path, frame_count):
    """Write a GIF of the sample screenshot with a panning crop of the photo inset."""
    screenshot, photo = (
        Image.open(SAMPLES / f"{name}.png").convert("RGB") for name in CLIP_SAMPLES
    )
    frames = [screenshot.copy() for _ in range(frame_count)]
    for index, frame in enumerate(frames):
        left = index * 5 % 250
        frame.paste(photo.crop((left, 60, left + 200, 200)), (400, 200))
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=50)
    return path


def format_flags(options):
    """Return the keyword `options` of the Python API as command-line flags."""
    return " ".join(
        f"--{key.replace('_', '-')} {'' if value is True else quote(str(value))}"
        for key, value in options.items()
    )


def format_median_times(tasks, round_count):
    """Time `tasks`, and return the median of each as text."""
    return [f"{time:.2f} s" for time in np.median(time_interleaved(tasks, round_count), axis=0)]


def measure_file_row(name, path, temp_directory, round_count, peer_command=None, **options):
    """Return a row timing the peer, the CLI, a pipe and the Python API on `path`."""
    flags = format_flags(options)
    format = options.get("format", "kmq")
    tasks = [
        peer_command
        or make_pngquant_command(path, options.get("colors", 16), temp_directory, "--nofs"),
        make_compress_command(path, temp_directory / f"out.{format}", flags),
        f"cat {quote(str(path))} | {KMQ} compress - -q {flags}",
        lambda: kmq.compress(path, **options).to_bytes(),
    ]
    return name, *format_median_times(tasks, round_count)


def measure_directory_row(name, directory, temp_directory, round_count, **options):
    """Return a row timing pngquant, the CLI and the Python API on `directory`."""
    tasks = [
        make_pngquant_batch_command(directory, 16, temp_directory, "--nofs", files_per_process=100),
        make_compress_command(directory, temp_directory / "mirror", format_flags(options)),
        lambda: kmq.compress_files(
            directory, temp_directory / f"mirror-{os.urandom(4).hex()}", **options
        ),
    ]
    peer_time, command_time, python_time = format_median_times(tasks, round_count)
    return name, peer_time, command_time, "", python_time


def measure_decoding_row(name, path, temp_directory, round_count):
    """Return a row timing the decoding of `path` as .kmq, by CLI, pipe and Python API."""
    kmq_path = temp_directory / "encoded.kmq"
    kmq.compress(path).save(kmq_path)
    tasks = [
        f"{KMQ} decompress {quote(str(kmq_path))} -o {quote(str(temp_directory / 'back.png'))} -qf",
        f"cat {quote(str(kmq_path))} | {KMQ} decompress - -q",
        lambda: [frame.load() for frame in ImageSequence.Iterator(kmq.decompress(kmq_path))],
    ]
    return name, "", *format_median_times(tasks, round_count)


def iter_option_rows(photo, icons, temp_directory, round_count):
    yield measure_directory_row(
        "1,000 icons with alpha, as a folder", icons, temp_directory, round_count
    )
    yield measure_directory_row(
        "the same, shared palette", icons, temp_directory, round_count, shared=True
    )
    for name, path in make_inputs(temp_directory):
        yield measure_file_row(name, path, temp_directory, round_count)
        yield measure_file_row(
            "the same → PNG, 256 colours",
            path,
            temp_directory,
            round_count,
            format="png",
            colors=256,
        )
    yield measure_file_row(
        f"{photo.name}, {count_pixels(photo) / 1e6:.1f} MP", photo, temp_directory, round_count
    )
    for name, options in {
        "→ PNG": {"format": "png"},
        "→ GIF": {"format": "gif"},
        "→ WebP": {"format": "webp"},
        "→ PNG, fast effort": {"format": "png", "effort": "fast"},
        "classic": {"method": "classic"},
        "fixed palette, dithered": {"palette": "#000,#fff,#c00", "dither": 1},
        "→ PNG, quality 0-55": {"format": "png", "quality": "0-55"},
        "→ PNG, at most 2 MB": {"format": "png", "max_size": "2MB"},
        "→ PNG, resized to 800 across": {"format": "png", "resize": "800x"},
    }.items():
        yield measure_file_row(f"the same, {name}", photo, temp_directory, round_count, **options)
    yield measure_decoding_row("the same, decoding its .kmq", photo, temp_directory, round_count)
    clip = make_clip(temp_directory / "clip.gif", 30)
    gifsicle = f"{quote(find_program('gifsicle'))} -O3 --no-warnings --lossy=20 {quote(str(clip))}"
    for name, format in ("GIF", "gif"), ("APNG", "png"), ("WebP", "webp"), (".kmq", "kmq"):
        name = f"30 frames of 800×500 → {name}, quality 0-80"
        yield measure_file_row(
            name, clip, temp_directory, round_count, gifsicle, format=format, quality="0-80"
        )
    yield measure_decoding_row("the same, decoding its .kmq", clip, temp_directory, round_count)


def iter_repository_rows(paths, temp_directory, round_count):
    """Yield rows that time `--check`, which leaves the input of the next row unchanged."""
    directory = copy_to_directory(paths, temp_directory / "repository")
    os.environ["KMQ_CACHE_DIR"] = str(temp_directory / "cache")
    settings = temp_directory / "settings.toml"
    settings.write_text('quality = "80-85"\n[[rules]]\npaths = ["art/**"]\nquality = 100\n')

    def measure_check_row(name, **options):
        tasks = [
            f"{KMQ} compress {quote(str(directory))} --check -q {format_flags(options)}",
            lambda: kmq.compress_files(directory, check=True, **options),
        ]
        command_time, python_time = format_median_times(tasks, round_count)
        return name, "", command_time, "", python_time

    yield measure_check_row(f"{len(paths)} PNGs of a manual, `--check`", no_cache=True)
    yield measure_check_row("the same, with a settings file", no_cache=True, config=settings)
    yield measure_check_row(
        "the same, with a review page", no_cache=True, review=temp_directory / "review.html"
    )
    yield measure_check_row("the same, without loss", no_cache=True, quality=100)
    kmq.compress_files(directory, in_place=True)
    kmq.compress_files(directory, check=True)  # fills the cache
    yield measure_check_row("the same once shrunk, with the cache")


def iter_scaling_rows(photo, icons, temp_directory):
    """Yield time and peak memory for increasing pixel, frame and file counts."""
    tile = np.asarray(Image.open(photo).convert("RGB"))
    for width, height in (2000, 1200), (6000, 4000), (20_000, 12_000):
        padding = (0, max(0, height - len(tile))), (0, max(0, width - tile.shape[1])), (0, 0)
        path = temp_directory / "tiled.jpg"
        Image.fromarray(np.pad(tile, padding, "symmetric")[:height, :width]).save(path, quality=90)
        yield measure_scaling_row(
            f"{width * height / 1e6:g} MP JPEG",
            make_compress_command(path, temp_directory / "out.kmq"),
        )
    for frame_count in 30, 300:
        clip = make_clip(temp_directory / "clip.gif", frame_count)
        command = make_compress_command(clip, temp_directory / "out.gif", "--quality 0-80")
        yield measure_scaling_row(f"{frame_count} frames → GIF, quality 0-80", command)
    for directory in icons, make_icons(temp_directory / "more-icons", 10_000):
        name = f"{len(list_images(directory)):,} icons"
        yield measure_scaling_row(
            name, make_compress_command(directory, temp_directory / f"mirror-{directory.name}")
        )


def measure_scaling_row(name, command):
    peaks = []
    time = time_interleaved([lambda: peaks.append(measure_peak_megabytes(command))], 1).item()
    return name, f"{time:.2f} s", f"{peaks[0]:.0f} MB"


def run(image_sets, temp_directory, round_count):
    photo = min(image_sets["large"], key=lambda path: abs(count_pixels(path) - 10e6))
    icons = make_icons(temp_directory / "icons", 1000)
    print_table(
        "Other inputs and options",
        ["Work", "Peer", "Command", "Pipe", "Python"],
        chain(
            iter_option_rows(photo, icons, temp_directory, round_count),
            iter_repository_rows(image_sets["repository"], temp_directory, round_count),
        ),
    )
    print_table(
        "Growth",
        ["Input", "Time", "Peak of one process"],
        iter_scaling_rows(photo, icons, temp_directory),
    )
