"""Disables one parameter of kmq/tuning.py at a time, to measure its contribution.

    python benchmarks/ablate.py                        every parameter that can be disabled
    python benchmarks/ablate.py masking flat_weight    only these
    python benchmarks/ablate.py --together masking rarity_penalty

Each cell is the change in bytes at equal quality on the tuning split, so it is positive for a
useful parameter. A parameter may also affect visual quality, which tests/encode checks.
"""

import argparse
from types import SimpleNamespace

import numpy as np
from common import print_table
from tune import WORSE_METRIC_WEIGHT, measure_images

from kmq.parallel import thread_limit

# The value that disables each parameter.
NEUTRAL_VALUES = {
    "smooth_extra_weight": 0, "gray_offset": 0, "min_lambda_factor": 0, "lambda_exponent": 0,
    "bits_per_doubling": 0, "smooth_neighbor_weight": 0, "masking": 0, "smooth_weight": 0,
    "fine_weight": 0, "repeat_power": 0, "error_correlation_weight": 0,
    "texture_chroma_factor": 0, "luma_error_decay": 0, "chroma_error_decay": 0,
    "cache_error_bits": 0, "rarity_penalty": 0, "new_entry_cost": 0, "lookahead_weight": 0,
    "dither_boost": 0, "luma_weight": 1, "flat_weight": 1, "weight_power": 1, "gray_weight": 1,
    "colorful_hue_error": 1e9, "max_rarity": 1e9, "max_lookahead_cost": 1e9,
    "is_perceptual": False,
}  # fmt: skip
CASES = [
    (set_name, format, color_counts)
    for set_name in ("photos", "screens")
    for format in ("png", "kmq")
    for color_counts in (None, [16, 64, 256])
]


def measure_log_size_ratio(case, settings, arguments):
    """Return the log size ratio to pngquant for `case` under `settings`, over both metrics."""
    set_name, format, color_counts = case
    stride = arguments.stride if set_name == "photos" else 1  # there are few screens
    run_arguments = SimpleNamespace(
        images=set_name, format=format, colors=color_counts, effort=arguments.effort, stride=stride
    )
    run_arguments.targets_per_image, run_arguments.verbose = 1, False
    log_ratios = measure_images(run_arguments, settings).mean(0)[:2]
    return WORSE_METRIC_WEIGHT * log_ratios.max() + (1 - WORSE_METRIC_WEIGHT) * log_ratios.min()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(NEUTRAL_VALUES), metavar="NAME")
    parser.add_argument("--together", action="store_true")
    parser.add_argument("--effort", default="normal")
    parser.add_argument("--stride", type=int, default=4, help="use every Nth photo")
    arguments = parser.parse_args()
    thread_limit.set(1)
    baseline = [measure_log_size_ratio(case, {}, arguments) for case in CASES]

    def measure_row(names):
        ablated = [
            measure_log_size_ratio(case, {name: NEUTRAL_VALUES[name] for name in names}, arguments)
            for case in CASES
        ]
        return [
            ", ".join(names),
            *(f"{change:+.1%}" for change in np.expm1(np.subtract(ablated, baseline))),
        ]

    titles = [
        f"{set_name} {format} by {'colours' if color_counts else 'quality'}"
        for set_name, format, color_counts in CASES
    ]
    groups = [arguments.names] if arguments.together else [[name] for name in arguments.names]
    print_table("Bytes without each setting", ["Setting", *titles], map(measure_row, groups))


if __name__ == "__main__":
    main()
