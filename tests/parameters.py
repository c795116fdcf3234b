"""Parametrization for randomized tests."""

import pytest


def parametrize_seeds(seed_count, **parameters):
    """Return a mark that runs a test once for each `seed` in `range(seed_count)`.

    Each keyword names another parameter, which cycles through its list of values. Unlike stacked
    `parametrize` marks, this adds no runs and gives every case its own seed. Lists of coprime
    lengths cover all combinations.
    """
    cases = []
    for seed in range(seed_count):
        values = {name: options[seed % len(options)] for name, options in parameters.items()}
        case_id = ",".join(f"{name}={value}" for name, value in {"seed": seed, **values}.items())
        cases.append(pytest.param(seed, *values.values(), id=case_id))
    return pytest.mark.parametrize(("seed", *parameters), cases)
