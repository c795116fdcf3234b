"""k-means on 2-D points: the centroid trajectories per iteration, and distortion against k."""

import numpy as np
from matplotlib.figure import Figure
from points import create_parser, load_points

from kmq import kmeans


def generate_clusters():
    centers = np.repeat([[2, 5], [3, 1], [6, 3]], 100, axis=0)
    return centers + np.random.default_rng(1).normal(0, 0.65, centers.shape)


def draw_step(axes, points, history, step):
    paths = np.array([entry.centroids for entry in history[: step + 1]])
    labels = kmeans.assign(points, paths[-1])
    axes.scatter(*points.T, c=labels % 10, cmap="tab10", vmin=0, vmax=10, s=12, alpha=0.7)
    axes.plot(paths[..., 0], paths[..., 1], "k.-", linewidth=1)
    axes.plot(*paths[-1].T, "kX", markersize=12, markeredgecolor="white")
    title = f"After step {step}" if step else "The start"
    axes.set(title=f"{title}: distortion {history[step].distortion:.2f}", aspect="equal")


def main():
    parser = create_parser(__doc__, "kmeans_points.png")
    parser.add_argument("-k", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    points = load_points(arguments.points) if arguments.points else generate_clusters()

    result = kmeans.fit(points, arguments.k, init="random", seed=arguments.seed, restarts=3)
    last_step = len(result.history) - 1
    figure = Figure(figsize=(12, 7), layout="constrained")
    *panels, elbow = figure.subplots(2, 3).flat
    for axes, step in zip(panels, [0, 1, 2, 3, last_step], strict=True):
        draw_step(axes, points, result.history, min(step, last_step))

    cluster_counts = range(1, min(10, len(points)) + 1)
    distortions = [
        kmeans.fit(points, k, init="k-means++", restarts=10).distortion for k in cluster_counts
    ]
    elbow.plot(cluster_counts, distortions, "o-")
    elbow.set(title="The best of 10 runs", xlabel="k", ylabel="distortion", xticks=cluster_counts)
    figure.savefig(arguments.output, dpi=80)
    print(f"{last_step} steps to distortion {result.distortion:.4f}; wrote {arguments.output}")


if __name__ == "__main__":
    main()
