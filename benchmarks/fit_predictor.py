"""Fits the ScorePredictor coefficients in kmq/encode/schedule.py on the corpus's tuning split.

Run it after changing kmq/tuning.py. A poor prediction costs search time, but not output bytes.
"""

import math
from itertools import cycle

import corpus
import numpy as np
from scipy.optimize import least_squares

from kmq.encode.schedule import GRAPHIC_PREDICTOR, PHOTO_PREDICTOR, Features, ScorePredictor
from kmq.encode.still import StillEncoder
from kmq.errors import UnmetError
from kmq.formats.reader import read_still
from kmq.options import Options, QualityRange


def iter_samples(paths, is_photo, qualities):
    """Yield (log loss, sample weight, *features) for each image and target in `qualities`.

    A loss is 100 minus the score. Only images whose class matches `is_photo` are used.
    """
    generator = np.random.default_rng(0)
    for path, format in zip(paths, cycle(("png", "png", "kmq"))):
        options = Options(quality=QualityRange(0, 80), format=format)
        try:
            encoder = StillEncoder(read_still(path), options, "")
        except UnmetError:
            continue
        factory = encoder.make_factory()
        for quality in qualities if encoder.stats.is_photo == is_photo else ():
            prior = factory.schedule.predict_log_losses(quality)
            log_lambda = prior.invert(math.log(100 - quality)) + generator.uniform(-0.7, 0.7)
            log_lambda = min(max(0, log_lambda), prior.xs[-1])
            features = factory.schedule.extract_features(np.array([log_lambda]), quality)
            if (
                0
                < (score := factory.create_for_target(log_lambda, QualityRange(0, quality)).score)
                < 98
            ):
                weight = (encoder.stats.non_repeated_count + 1) ** 0.25
                yield math.log(100 - score), weight, *np.hstack(features)


def fit_predictor(name, initial, samples):
    """Fit a ScorePredictor to `samples` from `initial`, and print it as the constant `name`."""
    log_losses, weights, *features = np.array([*samples]).T

    def compute_residuals(coefficients):
        predicted = ScorePredictor(*coefficients).predict_log_losses(Features(*features))
        residuals = weights / weights.mean() * (predicted - log_losses)
        return np.append(residuals, 1e-3 * np.array(coefficients))  # zeroes an unused coefficient

    lower_bounds = ScorePredictor(0, 0, 0, 0, 0, size_power=-1, kmq_factor=0)
    fitted = least_squares(
        compute_residuals, initial, bounds=(lower_bounds, np.inf), loss="soft_l1", f_scale=0.1
    ).x
    initial_error, fitted_error = (
        np.abs(compute_residuals(coefficients)).mean() for coefficients in (initial, fitted)
    )
    print(
        f"{name} = ScorePredictor{tuple(fitted.round(2).tolist())}"
        f"  # mean error {fitted_error:.1%}, previously {initial_error:.1%}"
    )


if __name__ == "__main__":
    graphics = [
        path
        for name in ("websites", "docs", "sprites")
        for path in corpus.select_split(corpus.get_corpus_directory() / name, held_out=False)
    ]
    photo_samples = iter_samples(corpus.list_photos(held_out=False), True, (50, 65, 78))
    fit_predictor("PHOTO_PREDICTOR", PHOTO_PREDICTOR, photo_samples)
    fit_predictor("GRAPHIC_PREDICTOR", GRAPHIC_PREDICTOR, iter_samples(graphics, False, (70, 85)))
