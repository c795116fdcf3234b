"""Input size limits, all well above what cameras and screens produce."""

import os

from kmq.errors import ReadError

MAX_COLORS = 256
MAX_DIRECTORY_DEPTH = 256
MAX_PIXELS = 250_000_000
MAX_SIDE_PIXELS = 1_000_000
MAX_PROFILE_BYTES = 16 << 20
MAX_STREAM_BYTES = 1 << 30  # a pipe is buffered in memory; fits MAX_PIXELS as uncompressed RGBA
MAX_CANVAS_PIXELS = 40_000_000  # per animation frame; an 8K screen has 33 million
MAX_FRAMES = 100_000
MAX_TOTAL_PIXELS = 20_000_000_000  # over five minutes of 1920×1080 at 30 frames per second


def check_image_size(width: int, height: int) -> None:
    if width < 1 or height < 1:
        raise ReadError(f"the image is empty ({width}×{height} pixels)")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE_PIXELS:
        raise ReadError(
            f"the image is too large: {width}×{height} pixels, and the limit is "
            f"{MAX_PIXELS // 10**6} megapixels and {MAX_SIDE_PIXELS:,} pixels per side"
        )


def check_directory_depth(absolute_path: str) -> None:
    if absolute_path.count(os.sep) > MAX_DIRECTORY_DEPTH:
        raise ReadError(
            f"{absolute_path[:80]}...: the path exceeds the limit of {MAX_DIRECTORY_DEPTH} "
            "nested directories"
        )


def check_profile_size(profile: bytes) -> None:
    if len(profile) > MAX_PROFILE_BYTES:
        raise ReadError(f"the ICC profile exceeds the limit of {MAX_PROFILE_BYTES >> 20} MiB")


def is_within_frame_limits(width: int, height: int, frame_count: int) -> bool:
    return frame_count <= MAX_FRAMES and frame_count * width * height <= MAX_TOTAL_PIXELS


def check_frame_limits(width: int, height: int, frame_count: int) -> None:
    check_image_size(width, height)
    if width * height > MAX_CANVAS_PIXELS:
        raise ReadError(
            f"the animation is too large: {width}×{height} pixels, and the limit is "
            f"{MAX_CANVAS_PIXELS // 10**6} megapixels per frame"
        )
    if not is_within_frame_limits(width, height, frame_count):
        raise ReadError(
            f"the animation is too long: the limit is {MAX_FRAMES:,} frames, "
            f"and {MAX_TOTAL_PIXELS // 10**9} gigapixels in total"
        )
