"""PCA of 2-D points: the principal axes, and the projection onto the first."""

import numpy as np
from matplotlib.figure import Figure
from points import create_parser, load_points

from kmq import pca


def generate_correlated_points():
    return np.random.default_rng(3).multivariate_normal([4, 5], [[1.4, 0.9], [0.9, 1.0]], 50)


def main():
    arguments = create_parser(__doc__, "pca_points.png").parse_args()
    points = load_points(arguments.points) if arguments.points else generate_correlated_points()
    figure = Figure(figsize=(11, 5), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True, sharey=True, subplot_kw={"aspect": "equal"})

    full_model = pca.fit(points, 2)
    left.scatter(*points.T, s=18)
    for axis, variance in zip(full_model.components, full_model.variances, strict=True):
        endpoint = full_model.mean + 2 * np.sqrt(variance) * axis
        left.annotate(
            "", endpoint, full_model.mean, arrowprops={"arrowstyle": "-|>", "linewidth": 2}
        )
    left.set_title("The principal axes, two standard deviations long")

    reduced_model = pca.fit(points, 1)
    recovered = reduced_model.recover(reduced_model.project(points))
    right.plot(
        *np.stack([points, recovered]).transpose(2, 0, 1), color="0.7", linewidth=1, zorder=0
    )
    right.scatter(*points.T, s=18, label="points")
    right.scatter(*recovered.T, s=18, label="recovered from one number each")
    right.set_title(f"The first axis keeps {reduced_model.variance_retained:.0%} of the variance")
    right.legend()
    figure.savefig(arguments.output, dpi=80)
    print(f"one component keeps {reduced_model.variance_retained:.1%}; wrote {arguments.output}")


if __name__ == "__main__":
    main()
