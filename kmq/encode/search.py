"""The searches of a still for a target quality and for a maximum size.

Both vary `log_lambda` (see schedule.py), and select from the pool of candidates that they create.
To save memory, a pool keeps only the candidate selected so far. Loss is 100 − score.
"""

import logging
import math

import numpy as np

from kmq.encode.candidate import Candidate, select_for_quality, select_for_size
from kmq.encode.factory import REPAIRABLE_LOSS_FACTOR, CandidateFactory
from kmq.encode.root_finder import Point, PriorCurve, RootFinder, find_bracket
from kmq.options import QualityRange
from kmq.palette.pixel_statistics import ImageStats

logger = logging.getLogger(__name__)

_TARGET_LOSS_FRACTION = 0.97  # of the allowed loss
_MAX_STEP = 3  # in log_lambda
_MAX_QUALITY_CANDIDATES, _MAX_SECANT_CANDIDATES = 6, 4  # once a search has a result
_INITIAL_QUALITY = 70  # of a size search
_MAX_BISECTION_COST = 0.6  # see `estimate_cost`
_MIN_FILL = 0.97  # of the maximum size, which ends a secant search
_STARTUP_COST, _OVERHEAD_COST = 450_000, 3000  # in non-repeated pixels; the latter per candidate


def estimate_cost(stats: ImageStats) -> float:
    """Return the time of one candidate, as a multiple of the start-up time of the command."""
    return (stats.non_repeated_count + stats.pixel_count / 8 + _OVERHEAD_COST) / _STARTUP_COST


def search_quality(factory: CandidateFactory, quality: QualityRange) -> Candidate:
    """Return the smallest candidate that meets the target `quality`, or else the closest."""
    schedule, target = factory.schedule, quality.target_quality
    # Another candidate must save enough bytes to pay for its time, most of all in an icon.
    cost = estimate_cost(factory.quantizer.stats)
    min_saving = schedule.config.effort.min_saving * cost / (cost - _OVERHEAD_COST / _STARTUP_COST)
    min_step = min_saving / schedule.size_slope
    prior = schedule.predict_log_losses(target)
    target_value = math.log(_TARGET_LOSS_FRACTION * (100 - target))
    finder = RootFinder(prior, target_value, min_step / 2, _MAX_STEP)
    log_lambda: float | None = prior.invert(target_value)
    pool: list[Candidate] = []
    points: list[Point] = []
    while log_lambda is not None:
        candidate = factory.create_for_target(log_lambda, quality)
        if candidate.checked_quality or not log_lambda or target <= 0:  # else a later one is better
            pool = [select_for_quality([*pool, candidate], quality)]
        loss = max(100 - candidate.score, candidate.local_quality_deficit, 1e-3)
        if candidate.checked_quality < target:  # it was not worth a repair
            loss = max(loss, REPAIRABLE_LOSS_FACTOR * (100 - target))
        has_failed = not candidate.meets_quality(target)
        points.append(
            Point(
                log_lambda,
                math.log(loss),
                has_failed,
                has_failed * min_step * 2 ** (len(points) - 1),
            )
        )
        del candidate  # frees its indices before the next quantization
        log_lambda, last_passing = finder.choose_next_x(points), find_bracket(points)[0]
        is_worthwhile = (
            len(points) < _MAX_QUALITY_CANDIDATES and (log_lambda or 0) > last_passing + min_step
        )
        if last_passing > -math.inf and not is_worthwhile:
            log_lambda = None
        outcome = "misses" if has_failed else "meets"
        logger.info("it %s quality %g: %s", outcome, target, _describe_step(log_lambda, points))
    return pool[0]


def search_size(factory: CandidateFactory, max_size: int) -> Candidate:
    """Return the best candidate of at most `max_size` bytes, or else the smallest.

    Sizes are noisy, so the grid can miss a good candidate. As far as the image's cost allows, the
    pool also gets the results for the round target qualities near the grid's result.
    """
    cost = estimate_cost(factory.quantizer.stats)
    pool = [_search_grid(factory, max_size, use_secant=cost > _MAX_BISECTION_COST)]
    count, start = int(1 / cost) - 2, pool[0].effective_quality
    step = 2.5 if count > 3 else 5
    radius = count * step / 2
    for target in np.arange(step, 100, step).tolist():
        if count > 0 and start - radius < target <= max(0, pool[0].effective_quality) + radius:
            candidate = search_quality(factory, QualityRange(0, target))
            # A larger `max_size` that skips this target must have a better result from the grid.
            if candidate.effective_quality <= target + radius:
                pool = [select_for_size([*pool, candidate], max_size)]
    return pool[0]


def _search_grid(factory: CandidateFactory, max_size: int, use_secant: bool) -> Candidate:
    """Return the best candidate of the schedule's grid within `max_size`, or else the smallest.

    In bisection, `max_size` only selects the direction, and a candidate that is better than an
    oversized one is ignored. Hence a larger `max_size` never gives a worse result. A large image
    cannot afford that, but its size is smooth enough for the secant method.
    """
    schedule = factory.schedule
    grid = schedule.list_log_lambdas()
    prior = PriorCurve(np.arange(len(grid), dtype=float), schedule.size_slope * grid)
    finder = RootFinder(prior, *((-math.log(max_size), 1, 40) if use_secant else (None, 1, 16)))
    log_losses = schedule.predict_log_losses(_INITIAL_QUALITY, grid).values
    x: float | None = np.searchsorted(log_losses, math.log(100 - _INITIAL_QUALITY)).item()
    pool: list[Candidate] = []
    points: list[Point] = []
    ceiling, bias = math.inf, 0.0
    while x is not None:
        lower, upper = find_bracket(points)
        index = int(min(max(math.ceil(x), lower + 1), upper - 1, len(grid) - 1))
        candidate = factory.create_for_size(grid[index], 100 - math.exp(log_losses[index] + bias))
        bias = math.log(max(100 - candidate.score, 1e-3)) - log_losses[index]
        is_allowed = use_secant or index == len(grid) - 1 or candidate.effective_quality <= ceiling
        pool = [select_for_size(pool + [candidate] * is_allowed, max_size)]
        if not (fits := is_allowed and candidate.size <= max_size) and not use_secant:
            ceiling = min(ceiling, max(candidate.effective_quality, candidate.checked_quality))
        points.append(Point(index, -math.log(candidate.size), fits))
        fill = pool[0].size / max_size
        is_done = fill <= 1 and (fill > _MIN_FILL or len(points) >= _MAX_SECANT_CANDIDATES)
        x = None if use_secant and is_done else finder.choose_next_x(points)
        outcome = "fits" if fits else "exceeds" if is_allowed else "outranks a file that exceeds"
        logger.info("it %s %d bytes: %s", outcome, max_size, _describe_step(x, points))
    return pool[0]


def _describe_step(x: float | None, points: list[Point]) -> str:
    return "stop" if x is None else "raise λ" if x > points[-1].x else "lower λ"
