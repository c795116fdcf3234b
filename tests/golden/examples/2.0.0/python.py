import kmq

result = kmq.compress("sample_images/cat.png", colors=32)
print(result.palette.shape, result.indices.shape, result.psnr, result.quality)
result.save("cat.kmq")

image = kmq.decompress("cat.kmq")
small = kmq.compress(image.convert("RGB"), max_size="20KB", format="png").to_bytes()
assert len(small) <= 20_000

result = kmq.compress("sample_images/chart.png", quality=(70, 85), format="png")
print(result.quality, result.worst_place(85))

panel = kmq.compress("sample_images/cat.png", palette="#000,#fff", dither="ordered", format="raw")
assert len(panel.to_bytes()) == panel.height * ((panel.width + 7) // 8)
kmq.save_palette(result.palette, "chart.gpl")

clip = kmq.compress("sample_images/typing.gif", quality="0-85", format="webp")
print(clip.frames, clip.duration, clip.quality)
clip.save("typing.webp")

frames = kmq.decompress(clip.to_bytes("kmq"))
frames.seek(frames.n_frames - 1)
print(frames.info["duration"], frames.info["loop"])

import kmq.pillow
from PIL import Image

Image.open("sample_images/logo.png").save("logo.kmq", colors=64)
assert Image.open("logo.kmq").size == (256, 256)

reports = kmq.compress_files("sample_images", "mirror", quality=80)
failed = [report.input for report in reports if report.exit_code]
kmq.decompress_files("mirror", "restored", format="webp")

from dask.distributed import Client

if __name__ == "__main__":
    with Client(n_workers=2, threads_per_worker=1) as client:
        kmq.compress_files("sample_images", "by-cluster", executor=client.get_executor())

import numpy as np
from kmq import kmeans

points = np.random.default_rng(0).normal(size=(500, 2))
clustering = kmeans.fit(points, 3, init="k-means++", restarts=5)
labels = kmeans.assign(points, clustering.centroids)
assert np.allclose(kmeans.means(points, labels, 3), clustering.centroids)

from kmq import pca

model = pca.fit(points @ [[2, 1], [0, 0.3]], 0.95, standardize=True)
assert len(model.components) == 1
print(model.variance_retained, model.recover(model.project([1.0, 0.5])))
