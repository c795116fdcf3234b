"""Unoptimized reference implementations of the quality metrics in docs/quality.md."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

# SSIMULACRA2's 108 weights, by Jon Sneyers (Cloudinary), as published in libjxl's
# tools/ssimulacra2.cc (the JPEG XL Project Authors; BSD 3-Clause), rounded to 8 decimal places.
# Six scales each of X, Y and B. A row is ordered as the result of `compute_plane_errors`.
WEIGHTS = np.array(
    [
        [0, 0.00073766, 0, 0, 0.00077935, 0],
        [0, 0.00043712, 0, 1.10417264, 0.00066285, 0.00015232],
        [0, 0.00164064, 0, 1.84224555, 11.4411726, 0],
        [0.00079891, 0.00017682, 0, 1.8787595, 10.94906991, 0],
        [0.00072893, 0.96779371, 0, 0.00014003, 0.9981767, 0.0003195],
        [0.0004551, 0, 0, 0.00136488, 0, 0],
        [0, 0, 0, 7.46689033, 0, 17.44583398],
        [0.00062356, 0, 0, 6.68367815, 0.00037724, 1.02788994],
        [225.20515301, 0, 0, 19.21323819, 0.00114015, 0.00123776],
        [176.39317598, 0, 0, 24.43301, 0.28520803, 0.00044854],
        [0, 0, 0, 34.77906344, 44.83562533, 0],
        [0, 0, 0, 0, 0, 0],
        [0, 0.00086806, 0, 0, 0, 0],
        [0, 0.00053132, 0, 0.00016534, 0, 0],
        [0, 0, 0, 0.00041792, 0.00172908, 0],
        [0.0020827, 0, 0, 8.82698276, 23.19243344, 0],
        [95.10804988, 0.9863978, 0.98343828, 0.00122864, 171.26672559, 0.98078589],
        [0, 0, 0, 0.00051301, 0, 0.00010854],
    ]
)
RGB_TO_LMS = np.array(
    [[0.3, 0.622, 0.078], [0.23, 0.692, 0.078], [0.24342269, 0.20476744, 0.55180987]]
)
RGB_TO_XYZ = np.array(
    [[0.4339, 0.3762, 0.1899], [0.2126, 0.7152, 0.0722], [0.0178, 0.1095, 0.8727]]
)
HALF_BLUR = [0.009414, 0.036011, 0.109335, 0.212929]
BLUR = np.outer(*[[*HALF_BLUR, 0.264622, *HALF_BLUR[::-1]]] * 2)
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114]) * 255


def composite_pair(source, result):
    """Yield [source, result] as RGB in 0..1, on each background (only one if both are opaque)."""
    opaque = min(source[..., 3].min(), result[..., 3].min()) == 255
    for background in (0.1, 0.9)[: 2 - opaque]:
        yield [
            background + (rgba[..., :3] / 255 - background) * rgba[..., 3:] / 255
            for rgba in (source, result)
        ]


def to_linear_rgb(rgb):
    return np.where(rgb > 0.04045, ((rgb.clip(0) + 0.055) / 1.055) ** 2.4, rgb / 12.92)


def to_xyb(linear_rgb):
    bias = 0.0037930733
    long, medium, short = (np.cbrt(linear_rgb @ RGB_TO_LMS.T + bias) - np.cbrt(bias)).transpose(
        2, 0, 1
    )
    y = (long + medium) / 2
    return [0.42 + 7 * (long - medium), 0.01 + y, 0.55 + short - y]


def downscale_by_two(linear_rgb):
    rows, columns = (
        np.minimum(np.arange(side + side % 2), side - 1) for side in linear_rgb.shape[:2]
    )
    return linear_rgb[rows][:, columns].reshape(len(rows) // 2, 2, -1, 2, 3).mean((1, 3))


def compute_plane_errors(source_plane, result_plane):
    """Return the 1-norms, then the 4-norms, of the SSIM, artefact and detail-loss maps."""

    def blur(plane):
        return ndimage.convolve(plane, BLUR, mode="constant")

    source_mean, result_mean = blur(source_plane), blur(result_plane)
    variances = (
        blur(source_plane * source_plane)
        - source_mean**2
        + blur(result_plane * result_plane)
        - result_mean**2
    )
    covariance = blur(source_plane * result_plane) - source_mean * result_mean
    ssim = (1 - (source_mean - result_mean) ** 2) * (2 * covariance + 0.0009) / (variances + 0.0009)
    edge_ratio = (1 + abs(result_plane - result_mean)) / (1 + abs(source_plane - source_mean)) - 1
    maps = np.maximum(0, [1 - ssim, edge_ratio, -edge_ratio])
    return [*maps.mean((1, 2)), *(maps**4).mean((1, 2)) ** 0.25]


def compute_score(source, result):
    """Return the SSIMULACRA2 score of RGBA `result`, minimized over the backgrounds."""
    scores = []
    for pair in composite_pair(source, result):
        scales = [[to_linear_rgb(rgb) for rgb in pair]]
        while len(scales) < 6 and min(scales[-1][0].shape[:2]) >= 8:
            scales.append([downscale_by_two(linear_rgb) for linear_rgb in scales[-1]])
        errors = [
            compute_plane_errors(to_xyb(source_rgb)[channel], to_xyb(result_rgb)[channel])
            for channel in range(3)
            for source_rgb, result_rgb in scales
        ]
        total = 0.9562382617 * (WEIGHTS[: len(errors)] * errors).sum()
        nonlinear = np.polyval([6.2484966e-5, -0.0208845212, 2.3267656429, 0], total)
        scores.append(100 - 10 * nonlinear**0.6276336468)
    return min(scores)


def to_cielab(rgb):
    xyz = to_linear_rgb(rgb) @ RGB_TO_XYZ.T
    nonlinear = np.where(xyz > 0.008856, np.cbrt(xyz), 16 / 116 + 7.787 * xyz)
    return nonlinear @ np.array([[0, 500, 0], [116, -500, 200], [0, 0, -200]])


def compute_roughness(rgb):
    """Return the local RMS of the high-pass luma, in 8-bit units."""
    luma = rgb @ LUMA_WEIGHTS
    return ndimage.gaussian_filter((luma - ndimage.gaussian_filter(luma, 1.2)) ** 2, 1.5) ** 0.5


def compute_mean_shifts(pair):
    """Yield the spot, patch and band errors: maximum CIELAB distances between window means."""
    for side in 3, 12, 7:
        before, after = (to_cielab(ndimage.uniform_filter(rgb, (side, side, 1))) for rgb in pair)
        distances = np.linalg.norm(before - after, axis=2)
        if side == 7:
            distances *= ndimage.maximum_filter(compute_roughness(pair[0]), 15) < 2
        yield distances.max()


def measure_line_loss(before, after):
    """Return the highest contrast of a 16-pixel horizontal line that lost over half of it."""
    if before.shape[0] < 5 or before.shape[1] < 16:
        return 0
    side_contrasts = np.array([before[2:-2] - before[:-4], before[2:-2] - before[4:]])
    remaining_contrast = after[2:-2] - (after[:-4] + after[4:]) / 2
    max_contrast = 0
    for sign in 1, -1:
        contrasts = sliding_window_view((sign * side_contrasts).min(0), 16, 1).min(2)
        margin = sliding_window_view(
            sign * (remaining_contrast - side_contrasts.mean(0) / 2), 16, 1
        ).sum(2)
        max_contrast = contrasts[margin < 0].max(initial=max_contrast)
    return max_contrast


def compute_detail_errors(pair):
    """Yield the dot, line and shade errors."""
    before, after = map(to_cielab, pair)
    source_lightness, result_lightness = before[..., 0], after[..., 0]
    near_flat = ndimage.maximum_filter(ndimage.morphological_gradient(source_lightness, 3) < 0.5, 9)
    yield (near_flat * np.sqrt((before - after) ** 2 @ [1, 0.25, 0.25])).max()
    mirrored = np.pad([source_lightness, result_lightness], [(0,), (16,), (16,)], "symmetric")
    yield max(measure_line_loss(*mirrored), measure_line_loss(*mirrored.swapaxes(1, 2)))
    noise_free = ndimage.maximum_filter(compute_roughness(pair[0]), 15) < 0.5
    yield (noise_free * abs(ndimage.uniform_filter(source_lightness - result_lightness, 5))).max()


def compute_local_errors(source, result):
    """Return the maximum spot, patch, band, dot, line and shade errors."""
    return np.max(
        [
            [*compute_mean_shifts(pair), *compute_detail_errors(pair)]
            for pair in composite_pair(source, result)
        ],
        0,
    )


def compute_local_quality(source, result):
    """Return the highest quality whose local error limits all hold."""
    return 100 - max(compute_local_errors(source, result) * [1, 3, 7.5, 1.5, 10, 20])


def compute_effective_quality(source, result):
    """Return the highest quality that both the score and the local error limits meet."""
    return min(compute_score(source, result), compute_local_quality(source, result))


def measure_stripes(source, result):
    """Return the ratio of vertical to horizontal error gradient energy in smooth regions."""
    before, after = next(composite_pair(source, result))
    error, smooth = (after - before) @ LUMA_WEIGHTS, compute_roughness(before)[1:, 1:] < 2
    dy, dx = error[1:, 1:] - error[:-1, 1:], error[1:, 1:] - error[1:, :-1]
    dy, dx = ((gradient[smooth] ** 2).sum() + error.size for gradient in (dy, dx))
    return dy / dx
