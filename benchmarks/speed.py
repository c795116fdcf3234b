"""Compares whole-process time and peak memory with pngquant's."""

import os
import shutil
import subprocess
import sys
from functools import partial
from itertools import product
from shlex import quote

import numpy as np
from common import find_program, list_images, print_table, time_interleaved
from corpus import ICON_DIRECTORY
from PIL import Image

KMQ, PNGQUANT = quote(find_program("kmq")), quote(find_program("pngquant"))
IMPORT_COMMAND = f"{quote(sys.executable)} -c 'import numpy, click, PIL.Image'"


def count_pixels(path):
    width, height = Image.open(path).size
    return width * height


def make_compress_command(source, output, options=""):
    # Removing the output first times a write, not the comparison of an unchanged file.
    source, output = quote(str(source)), quote(str(output))
    return f"rm -rf {output}; {KMQ} compress {source} -o {output} -q {options}"


def make_pngquant_command(source, color_count, temp_directory, options=""):
    output = quote(str(temp_directory / "peer.png"))
    return f"{PNGQUANT} {options} {color_count} -f -o {output} {quote(str(source))}"


def make_pngquant_batch_command(
    directory, color_count, temp_directory, options="", files_per_process=1
):
    """Return a shell command that runs pngquant on `directory` through xargs.

    pngquant accepts no directories, and writes beside its inputs, so it is given symlinks.
    """
    links = temp_directory / f"links-{directory.name}"
    if not links.exists():
        links.mkdir()
        for index, path in enumerate(list_images(directory)):
            (links / f"{index}.in").symlink_to(path.resolve())
    command = (
        f"xargs -P{os.cpu_count()} -n{files_per_process} {PNGQUANT} {options} {color_count} -f"
    )
    return f"cd {quote(str(links))}; ls *.in | {command}"


def copy_to_directory(paths, directory):
    directory.mkdir()
    for index, path in enumerate(paths):
        shutil.copyfile(path, directory / f"{index}.png")
    return directory


def compare_with_pngquant(
    name, source, make_peer_command, color_count, temp_directory, round_count
):
    """Return a row of kmq's speedups over the faster of pngquant's two dithering modes."""
    commands = [
        make_peer_command(source, color_count, temp_directory, options)
        for options in ("", "--nofs")
    ]
    for effort, format in product(("normal", "fast"), ("png", "kmq")):
        output = temp_directory / ("mirror" if source.is_dir() else f"out.{format}")
        commands.append(
            make_compress_command(
                source, output, f"-k {color_count} --format {format} --effort {effort}"
            )
        )
    times = time_interleaved(commands, round_count)
    peer_times = times[:, np.median(times[:, :2], axis=0).argmin()]
    speedups = np.median(peer_times[:, None] / times[:, 2:], axis=0).reshape(2, 2)
    return (
        name,
        color_count,
        f"{np.median(peer_times):.2f} s",
        *("{:.1f} / {:.1f}".format(*pair) for pair in speedups),
    )


def compare_times(name, command, baseline_name, baseline, round_count):
    """Return a table row with the median time of `command` and its ratio to `baseline`."""
    times = time_interleaved([baseline, command], round_count)
    ratio = np.median(times[:, 1] / times[:, 0])
    return name, f"{np.median(times[:, 1]):.3f} s", baseline_name, f"{ratio:.2f}"


def iter_relative_time_rows(path, temp_directory, round_count):
    """Yield rows that time kmq's searches and decoding relative to its plain compression."""
    output = temp_directory / "out.png"
    baseline = make_compress_command(path, output, "-k 256")
    subprocess.run(baseline, shell=True, check=True)
    size_option = f"--max-size {output.stat().st_size // 2}"
    search_command = make_compress_command(path, output, "--quality 0-70")
    yield compare_times(
        f"{path.name} → PNG, `--quality 0-70`", search_command, "`-k 256`", baseline, round_count
    )
    name = f"{path.name} → PNG, `{size_option}`"
    yield compare_times(
        name,
        make_compress_command(path, output, size_option),
        "`--quality 0-70`",
        search_command,
        round_count,
    )
    kmq_path = quote(str(temp_directory / "out.kmq"))
    baseline = make_compress_command(path, temp_directory / "out.kmq", "--effort fast")
    for command in f"decompress {kmq_path} -o - -q", f"inspect {kmq_path}":
        name = f"{path.name}, `{command.split()[0]}`"
        yield compare_times(
            name, f"{KMQ} {command}", "`compress --effort fast`", baseline, round_count
        )


def measure_peak_megabytes(command):
    """Return the peak RSS of `command`, run from a small process as children inherit the peak."""
    script = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1], shell=True, check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = int(subprocess.check_output([sys.executable, "-c", script, command]))
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def run(image_sets, temp_directory, round_count):
    largest = max(image_sets["large"], key=count_pixels)
    typical_photo = min(image_sets["photos"], key=lambda path: abs(count_pixels(path) - 768 * 512))
    photos = copy_to_directory(image_sets["photos"], temp_directory / "photos")
    cases = [
        (f"{path.stem}, {count_pixels(path) / 1e6:.0f} MP", path, make_pngquant_command)
        for path in image_sets["large"]
    ]
    cases.append((f"{len(image_sets['photos'])} photos", photos, make_pngquant_batch_command))
    cases = [(*case, color_count) for case in cases for color_count in (16, 256)]
    if icons := sorted(ICON_DIRECTORY.rglob("*.png")):
        directory = copy_to_directory(icons[:: len(icons) // 1000][:1000], temp_directory / "icons")
        cases.append(
            (
                "1,000 icons",
                directory,
                partial(make_pngquant_batch_command, files_per_process=100),
                256,
            )
        )
    print_table(
        "Speed as a multiple of pngquant's, to PNG / to .kmq",
        ["Work", "Colours", "pngquant", "Default effort", "`--effort fast`"],
        (compare_with_pngquant(*case, temp_directory, round_count) for case in cases),
    )

    def iter_rows():
        for options in "", "--effort fast":
            command = make_compress_command(typical_photo, temp_directory / "out.kmq", options)
            name = f"{typical_photo.name} {options and f'`{options}`'}"
            yield compare_times(name, command, "bare imports", IMPORT_COMMAND, 5 * round_count)
        yield from iter_relative_time_rows(typical_photo, temp_directory, round_count)
        yield from iter_relative_time_rows(
            min(image_sets["large"], key=count_pixels), temp_directory, 1
        )

    print_table("Time, as a share of other work", ["Work", "Time", "Beside", "Ratio"], iter_rows())

    source, limit_megabytes = largest, 60 + 8e-6 * count_pixels(largest)
    commands = {
        "kmq → .kmq": make_compress_command(source, temp_directory / "out.kmq"),
        "kmq → PNG, 256 colours": make_compress_command(
            source, temp_directory / "out.png", "-k 256"
        ),
        "kmq `--quality 0-70`": make_compress_command(
            source, temp_directory / "out.png", "--quality 0-70"
        ),
        "pngquant": make_pngquant_command(source, 16, temp_directory, "--nofs"),
    }
    print_table(
        f"Peak memory on {largest.name} (60 MB + 8 bytes a pixel is {limit_megabytes:.0f} MB)",
        ["Work", "Peak"],
        ((name, f"{measure_peak_megabytes(command):.0f} MB") for name, command in commands.items()),
    )
