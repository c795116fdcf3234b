"""Compression of a still or an animation, after resizing to a fixed or an automatic scale."""

import io
import math
from dataclasses import replace

import numpy as np

from kmq.encode.result import Result
from kmq.encode.still import compress_still
from kmq.errors import UnmetError
from kmq.formats import get_format
from kmq.formats.reader import read_animation
from kmq.image import Animation, RgbaImage
from kmq.metrics.quality_metric import QualityMetric
from kmq.options import AUTO, Options, Resize
from kmq.parallel import reuse_thread_pools
from kmq.srgb import convert_frames_to_srgb, convert_image_to_srgb, is_convertible
from kmq.transform import apply_transforms
from kmq.transform.resize import resample_pixels

_SCALE_STEP = 0.78  # the ratio of consecutive scales
_MIN_SIDE = 8  # pixels
_SUFFICIENT_QUALITY = 85  # if reached at full size, no smaller scale is tried
_SAMPLE_COUNT = 5  # frames at which an animation is compared
_MAX_MISSES = 2  # consecutive scales without a better score


@reuse_thread_pools()
def compress_image(image: RgbaImage | Animation, options: Options, name: str = "") -> Result:
    """Transform and compress `image`. `name` is for formats that store an identifier."""
    image = _convert_for_format(image, options)
    if options.resize == AUTO:
        return _search_scale(image, options, name)
    source_size, image = (image.width, image.height), apply_transforms(image, options)
    if isinstance(image, RgbaImage):
        result = compress_still(image, options, name)
    else:
        from kmq.animation.pipeline import compress_animation

        result = compress_animation(image, options)
    result.source_width, result.source_height = source_size
    return result


def _convert_for_format(image: RgbaImage | Animation, options: Options) -> RgbaImage | Animation:
    """Convert `image` to sRGB if the writer would, so that the metrics see the written colours."""
    metadata = image.metadata
    is_hdr = metadata.has_light_levels or not is_convertible(metadata)  # the writer reports these
    if options.palette or is_hdr or get_format(options.format).stores_color_space(metadata):
        return image
    if isinstance(image, RgbaImage):
        return convert_image_to_srgb(image)
    return convert_frames_to_srgb(image) if metadata.profile or metadata.chunks else image


def _search_scale(image: RgbaImage | Animation, options: Options, name: str) -> Result:
    """Compress at decreasing scales, and return the result that scores best when upscaled."""
    sources = _sample_frames(apply_transforms(image, replace(options, resize=None)))
    metrics = [QualityMetric(source) for source in sources]
    target = min(_SUFFICIENT_QUALITY, options.quality.target_quality if options.quality else 100)
    best, best_score, miss_count, last_error = None, -math.inf, 0, None
    step_count = math.log(_MIN_SIDE / max(image.width, image.height), _SCALE_STEP)
    for scale in (_SCALE_STEP**step for step in range(max(0, int(step_count)) + 1)):
        size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        if best and _score_lossless(metrics, size) <= best_score:
            break
        try:
            result = compress_image(image, replace(options, resize=Resize(scale=scale)), name)
        except UnmetError as error:
            last_error = error
            continue
        if scale == 1 and result.quality >= target:
            return result
        if (score := _score_upscaled(metrics, _decode_samples(result, image))) > best_score:
            best, best_score, miss_count = result, score, 0
        elif (miss_count := miss_count + (result.quality > 0)) == _MAX_MISSES:
            break
    if best:
        return best
    assert last_error
    raise last_error


def _sample_frames(image: RgbaImage | Animation) -> list[RgbaImage]:
    """Return a still itself, or the frames at the midpoints of `_SAMPLE_COUNT` equal intervals."""
    if isinstance(image, RgbaImage):
        return [image]
    end_times = np.array(image.durations, float).cumsum()
    times = (np.arange(_SAMPLE_COUNT) + 0.5) / _SAMPLE_COUNT * end_times[-1]
    indices, frames = np.searchsorted(end_times, times).tolist(), enumerate(image.iter_images())
    return [frame for index, frame in frames for _ in range(indices.count(index))]


def _decode_samples(result: Result, source: RgbaImage | Animation) -> list[RgbaImage]:
    if isinstance(source, RgbaImage):
        return [result._image.to_rgba_image()]
    return _sample_frames(read_animation(io.BytesIO(result.to_bytes())))


def _score_lossless(metrics: list[QualityMetric], size: tuple[int, int]) -> float:
    """Return the score after only downscaling to `size`: an upper bound for any encoding."""
    images = [RgbaImage(resample_pixels(metric.source.pixels, size)) for metric in metrics]
    return _score_upscaled(metrics, images)


def _score_upscaled(metrics: list[QualityMetric], images: list[RgbaImage]) -> float:
    """Return the mean score of `images`, each upscaled to the size of its metric's source."""
    scores = []
    for metric, image in zip(metrics, images, strict=True):
        size = metric.source.width, metric.source.height
        scores.append(metric.score(RgbaImage(resample_pixels(image.pixels, size))))
    return float(np.mean(scores))
