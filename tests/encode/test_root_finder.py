"""`RootFinder` on synthetic functions."""

import math

import numpy as np
import pytest

from kmq.encode.root_finder import Point, PriorCurve, RootFinder, find_bracket

CURVES = {
    "line": lambda x: x,
    "steep": lambda x: 4 * x - 15,
    "shallow": lambda x: 0.3 * x + 3.5,
    "bent": lambda x: x**2 / 5,
    "steps": lambda x: 2 * math.floor(x / 2) + 0.5,
    "plateau": lambda x: min(x, 2) + 2 * max(0, x - 7),
}


def solve(curve, target_value, initial_x=5.0, use_values=True):
    """Return the points that the root finder evaluates to solve `curve(x) == target_value`."""
    root_finder = RootFinder(
        PriorCurve.from_slope(0, 10, 1), target_value if use_values else None, 0.05, 1.5
    )
    points, x = [], initial_x
    while x is not None:
        assert len(points) < 60 and 0 <= x <= 10
        value = curve(x)
        points.append(Point(x, value, value > target_value, min_step=0.02 * 2 ** len(points)))
        x = root_finder.choose_next_x(points)
    return points


@pytest.mark.parametrize("use_values", [True, False])
@pytest.mark.parametrize("name", CURVES)
def test_root_finder_brackets_root_without_repeating_points(name, use_values):
    curve = CURVES[name]
    for target_value in 3.7, 4.9, 6.1:
        points = solve(curve, target_value, use_values=use_values)
        lower, upper = find_bracket(points)
        assert curve(lower) <= target_value < curve(upper) and upper - lower <= 0.05
        assert len({point.x for point in points}) == len(points) <= 14


@pytest.mark.parametrize("name", ["line", "steep", "shallow", "bent"])
def test_root_finder_converges_in_three_steps_on_smooth_function(name):
    assert min(abs(point.value - 5.4) for point in solve(CURVES[name], 5.4)[:3]) < 0.05


@pytest.mark.parametrize("seed", range(20))
def test_root_finder_converges_on_noisy_function(seed):
    generator = np.random.default_rng(seed)
    points = solve(lambda x: x + generator.uniform(-0.3, 0.3), 3, generator.uniform(0, 10))
    assert abs(find_bracket(points)[0] - 3) <= 0.35


@pytest.mark.parametrize("use_values", [True, False])
def test_root_finder_stops_at_bound_if_target_is_unreachable(use_values):
    assert solve(CURVES["line"], -5, use_values=use_values)[-1].x == 0
    assert solve(CURVES["line"], 99, use_values=use_values)[-1].x == 10


def test_bisection_result_is_monotonic_in_target_on_non_monotonic_function():
    def evaluate_non_monotonic(x):
        return x + math.sin(40 * x)

    roots = [
        find_bracket(solve(evaluate_non_monotonic, target_value, use_values=False))[0]
        for target_value in np.linspace(1, 9, 200)
    ]
    assert roots == sorted(roots)
