"""Coverage-guided fuzzing of the .kmq reader, with the checksum made valid. Run `make fuzz`."""

import sys
import zlib
from itertools import islice
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["kmq"]):
    import kmq
    from kmq.formats.kmq import container
    from kmq.formats.kmq.read import AnimationReader
    from kmq.image import PaletteImage


def check_input(body):
    # Large dimensions within the limit are only slow, and the limit has its own tests.
    """Decode `body` with a valid checksum appended; expect `ReadError` or in-range indices."""
    if 1 << 18 < int.from_bytes(body[8:12]) * int.from_bytes(body[12:16]) <= 250_000_000:
        return
    data = body + zlib.crc32(body).to_bytes(4)
    try:
        if body[4:5] == bytes([container.VERSION_ANIMATED]):
            for image in islice(AnimationReader(data).iter_images(), 20):
                assert image.indices.max() < image.color_count
            return
        image = container.decode(data)
    except kmq.ReadError:
        return
    assert image.indices.max() < image.color_count
    assert (container.decode(container.encode(image)).indices == image.indices).all()


def write_seed_corpus(directory):
    """Write the seed corpus, without checksums, to `directory`."""
    generator = np.random.default_rng(0)
    for color_count in 1, 2, 5, 16, 40, 256:
        for width in 1, 9, 70:
            palette = generator.integers(0, 256, (color_count, 4), np.uint8)
            indices = generator.integers(0, color_count, (12, width), np.uint8)
            indices[3:] *= generator.random((9, width)) < 0.03
            data = container.encode(PaletteImage(palette, indices))
            (directory / f"seed-{color_count}-{width}").write_bytes(data[:-4])
    for path in (Path(__file__).parent / "golden").glob("*.kmq"):
        (directory / path.stem).write_bytes(path.read_bytes()[:-4])


if __name__ == "__main__":
    write_seed_corpus(Path(sys.argv[1]))
    atheris.Setup(sys.argv, check_input)
    atheris.Fuzz()
