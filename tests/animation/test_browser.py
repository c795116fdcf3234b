"""Chromium decodes kmq's animations to the same frames as their sources."""

import base64
import json
import os
import re
import subprocess
from itertools import product

import numpy as np
from animations import (
    decode_frames,
    encode_apng,
    encode_layers,
    make_pan_frames,
    make_random_layers,
    make_recording,
    sample_frames,
)
from helpers import make_photo, requires_program

import kmq

PAGE = """<body><script type=module>
const results = [];
for (const [type, text] of FILES) {
  const data = Uint8Array.from(atob(text), character => character.charCodeAt(0));
  const decoder = new ImageDecoder({data, type: "image/" + type});
  await decoder.tracks.ready;
  await decoder.completed;
  const {frameCount, repetitionCount} = decoder.tracks.selectedTrack, frames = [];
  for (let frameIndex = 0; frameIndex < frameCount; frameIndex++) {
    const {image} = await decoder.decode({frameIndex});
    const {displayWidth: width, displayHeight: height} = image;
    const context = new OffscreenCanvas(width, height).getContext("2d");
    context.drawImage(image, 0, 0);
    frames.push([new Uint8Array(context.getImageData(0, 0, width, height).data).toBase64(),
                 image.duration / 1000]);
    image.close();
  }
  results.push([String(repetitionCount), frames]);
}
console.log("RESULT" + JSON.stringify(results) + "END");
window.close();
</script>"""
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --enable-logging=stderr"
)


def decode_in_chromium(files, directory):
    """Return (repetition count, frames) for each (format, data) in `files`."""
    encoded_files = [(format, base64.b64encode(data).decode()) for format, data in files]
    (directory / "page.html").write_text(PAGE.replace("FILES", json.dumps(encoded_files)))
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    flags = [
        *FLAGS.split(),
        *["--no-sandbox"] * is_root,
        f"--user-data-dir={directory / 'profile'}",
    ]
    command = ["chromium", *flags, (directory / "page.html").as_uri()]
    log = subprocess.run(command, capture_output=True, text=True, timeout=25, check=True).stderr
    return [
        (
            repetition_count,
            [
                (np.frombuffer(base64.b64decode(text), np.uint8), duration_ms)
                for text, duration_ms in frames
            ],
        )
        for repetition_count, frames in json.loads(re.search(r"RESULT(\[.*)END", log)[1])
    ]


def iter_nonconforming_gifs():
    """Yield GIFs that the specification forbids or leaves undefined."""
    first, second, *rest = layers = make_random_layers(5, "gif")
    out_of_range_layer = second._replace(indices=second.indices + 2)
    yield encode_layers("gif", [first, out_of_range_layer, *rest])
    yield encode_layers("gif", [first, second._replace(left=20, top=15), *rest])
    yield encode_layers("gif", [first._replace(left=20, top=15), second, *rest])
    restore_previous_gif = encode_layers(
        "gif", [layer._replace(disposal="previous") for layer in layers]
    )
    yield restore_previous_gif.replace(b"!\xf9\4\x0d", b"!\xf9\4\x11")  # disposal 4
    yield encode_layers("gif", layers, 3).replace(b"NETSCAPE2.0", b"ANIMEXTS1.0")


@requires_program("chromium")
def test_lossless_output_matches_source_in_chromium(tmp_path):
    formats, files = ["gif", "png", "webp"], []
    for seed, (play_count, format) in enumerate(product(range(4), formats)):
        source = encode_layers(format, make_random_layers(seed, format), play_count)
        files += [(format, source)] + [
            (output_format, kmq.compress(source).to_bytes(output_format))
            for output_format in formats
        ]
    for source in iter_nonconforming_gifs():
        files += [("gif", source)] + [
            (output_format, kmq.compress(source).to_bytes(output_format))
            for output_format in formats
        ]
    decoded = decode_in_chromium(files, tmp_path)
    assert len(decoded) == len(files)
    for index, (repetition_count, frames) in enumerate(decoded):
        source_repetition_count, source_frames = decoded[
            index - index % 4
        ]  # each source precedes its 3 outputs
        assert frames, index
        assert repetition_count == source_repetition_count, index
        assert np.array_equal(sample_frames(frames), sample_frames(source_frames)), index


@requires_program("chromium")
def test_lossy_output_in_chromium_matches_pillow(tmp_path):
    frames_with_holes = make_pan_frames()
    for frame_index, frame in enumerate(frames_with_holes):
        frame[10 * frame_index :][:30, :40] = 0
    files = [
        (format, kmq.compress(source, quality="0-80", format=format).to_bytes())
        for source in (
            encode_apng(make_recording(noise=3)),
            encode_apng(frames_with_holes),
            make_photo(size=250),
        )
        for format in ("gif", "png", "webp")
    ]
    for (_, data), (_, frames) in zip(files, decode_in_chromium(files, tmp_path), strict=True):
        for (pixels, _), (expected, _) in zip(frames, decode_frames(data), strict=True):
            assert np.array_equal(pixels, expected.ravel())
