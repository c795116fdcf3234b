"""Tunes the parameters in kmq/tuning.py on the tuning split of the corpus.

    python benchmarks/tune.py photos png                       measure the current values
    python benchmarks/tune.py photos png --try masking=0.2     also measure other values
    python benchmarks/tune.py screens kmq --tune luma_weight masking

--tune runs coordinate descent, and prints the values to copy into kmq/tuning.py. The loss uses
both metrics, but either can be overfitted: inspect the images before keeping a result.
"""

import argparse
import time
from ast import literal_eval
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest.mock import patch

import corpus
import numpy as np
from corpus import QUALITIES
from curves import compute_size_ratios, get_pngquant_points, measure_point

from kmq.encode import quantizer, still
from kmq.formats import get_format
from kmq.formats.reader import read_still
from kmq.options import Options, QualityRange
from kmq.parallel import thread_limit
from kmq.tuning import EffortParams, TuningParams, choose_params

# Penalty in log bytes per score point and per dB below pngquant at an equal colour count.
DEFICIT_PENALTIES = np.array([0.03, 0.3])
MARGIN_STANDARD_ERRORS = 3  # required margin over pngquant, so that it holds on unseen images
WORSE_METRIC_WEIGHT = 0.75  # below 1, or tuning would degrade the other metric at no cost
IMAGE_SETS = {"photos": corpus.list_photos, "screens": corpus.list_screens}


def override_fields(params, settings):
    """Return the named tuple `params` with those of `settings` that are its fields."""
    return params._replace(**{key: settings[key] for key in settings.keys() & params._fields})


def measure_images(arguments, settings):
    """Return an array with one `measure_image` row for each image and target."""
    paths = IMAGE_SETS[arguments.images](held_out=False)[:: arguments.stride]
    # Successive images cycle through the three quality or colour targets.
    cases = [
        (path, index + target_index)
        for index, path in enumerate(paths)
        for target_index in range(arguments.targets_per_image)
    ]
    with ProcessPoolExecutor() as pool:
        return np.array(
            [*pool.map(partial(measure_image, arguments, settings), *zip(*cases, strict=True))]
        )


def measure_image(arguments, settings, path, target_index):
    """Compress `path` under `settings`, and return a row of measurements.

    The columns are the log size ratios to pngquant at equal score and at equal PSNR, the score and
    PSNR margins at an equal colour count, the score, the log size, and the colour count or 0.
    """

    def choose_overridden_params(*selectors):
        return tuple(override_fields(params, settings) for params in choose_params(*selectors))

    thread_limit.set(1)
    color_count = arguments.colors and arguments.colors[target_index % len(arguments.colors)]
    quality = (
        None if color_count else QualityRange(0, QUALITIES[arguments.images][target_index % 3])
    )
    options = Options(color_count, quality, format=arguments.format, effort=arguments.effort)
    image = read_still(path)
    with patch.object(quantizer, "choose_params", choose_overridden_params):
        result = still.compress_still(image, options)
    point, pngquant_points = measure_point(image, result.to_bytes()), get_pngquant_points(path)
    margins = 0, 0
    if color_count:
        margins = (
            point.score - pngquant_points[color_count, False].score,
            point.psnr - pngquant_points[color_count, True].psnr,
        )
    size_ratios = compute_size_ratios(path, point)
    if arguments.verbose:
        labels = path.name[:24], color_count or quality.target_quality, result.colors
        print(*labels, *np.round(point, 1), *np.round(size_ratios, 3), *np.round(margins, 1))
    return [*np.log(size_ratios), *margins, point.score, np.log(point.size), color_count or 0]


def evaluate_loss(arguments, settings, label):
    """Print and return the loss of `settings`: the log size ratio plus the deficit penalties."""
    start_time = time.perf_counter()
    rows = measure_images(arguments, settings)
    means = rows.mean(0)
    by_colors = [rows[rows[:, -1] == count, 2:4] for count in np.unique(rows[:, -1])]
    margins = np.array([group.mean(0) for group in by_colors])
    required_margins = np.array(
        [MARGIN_STANDARD_ERRORS * group.std(0) / len(group) ** 0.5 for group in by_colors]
    )
    value = WORSE_METRIC_WEIGHT * means[:2].max() + (1 - WORSE_METRIC_WEIGHT) * means[:2].min()
    value += np.maximum(0, required_margins - margins).sum(0) @ DEFICIT_PENALTIES
    print(
        f"{np.exp(value):.4f}: {np.exp(means[0]):.3f} by score, {np.exp(means[1]):.3f} by PSNR,",
        *(f"margin {score:+.1f} {psnr_margin:+.2f} dB," for score, psnr_margin in margins if score),
        f"score {means[4]:.1f},",
        f"{np.exp(means[5]):.0f} bytes, {time.perf_counter() - start_time:.1f} s, {label}",
        flush=True,
    )
    return value


def tune(arguments, settings, best_loss):
    """Run one pass of coordinate descent over `arguments.tune`, updating `settings` in place."""
    tuning, effort = choose_params(
        "perceptual",
        arguments.effort,
        arguments.images == "photos",
        get_format(arguments.format).cost_model,
        not arguments.colors,
    )
    for name in arguments.tune:
        value = (tuning._asdict() | effort._asdict() | settings)[name]
        for factor in arguments.step, 1 / arguments.step:
            initial_value = value
            while True:
                # A decay factor must stay below 1, so scale its distance from 1 instead.
                is_decay = name.endswith("decay")
                candidate_value = float(
                    f"{max(0, 1 - (1 - value) * factor) if is_decay else value * factor:.2g}"
                )
                candidate_loss = evaluate_loss(
                    arguments, settings | {name: candidate_value}, f"{name}={candidate_value}"
                )
                if candidate_loss > best_loss - arguments.min_gain:
                    break
                best_loss, value, settings[name] = candidate_loss, candidate_value, candidate_value
            if value != initial_value:
                break
    print(", ".join(f"{name}={value}" for name, value in settings.items()))


def parse_settings(text):
    """Parse `NAME=VALUE,...` into a dict, rejecting unknown names."""
    settings = {
        key: literal_eval(value)
        for key, value in (part.split("=") for part in text.split(",") if part)
    }
    if unknown := settings.keys() - {*TuningParams._fields, *EffortParams._fields}:
        raise argparse.ArgumentTypeError(f"no such setting: {min(unknown)}")
    return settings


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("images", choices=QUALITIES)
    parser.add_argument("format")
    parser.add_argument("--effort", default="normal")
    parser.add_argument("--colors", type=int, nargs="+", help="instead of searching by quality")
    parser.add_argument("--stride", type=int, default=1, help="use every Nth image")
    parser.add_argument("--targets-per-image", type=int, default=1, help="from 1 to 3")
    parser.add_argument(
        "--set", type=parse_settings, default={}, help="NAME=VALUE,... to start from"
    )
    parser.add_argument("--try", type=parse_settings, nargs="+", default=[], dest="tries")
    parser.add_argument("--tune", nargs="+", default=[], metavar="NAME")
    parser.add_argument("--step", type=float, default=1.6, help="multiplicative step for --tune")
    parser.add_argument(
        "--min-gain", type=float, default=0.003, help="minimum loss decrease to accept"
    )
    parser.add_argument("--verbose", action="store_true")
    arguments = parser.parse_args()
    best_loss = evaluate_loss(arguments, arguments.set, "baseline")
    for settings in arguments.tries:
        evaluate_loss(arguments, arguments.set | settings, settings)
    if arguments.tune:
        tune(arguments, dict(arguments.set), best_loss)


if __name__ == "__main__":
    main()
