"""Draws every sample image except cat.png into this directory. Requires matplotlib."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFilter, ImageFont

OUTPUT_DIRECTORY = Path(__file__).parent
FONT_DIRECTORY = Path(matplotlib.get_data_path(), "fonts", "ttf")
SERIES_COLORS = ["#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#17becf"]
MESSAGES = [
    ("Nightly build", "All 412 checks passed in 6 min 20 s"),
    ("Image budget", "Three screenshots could be smaller"),
    ("Release notes", "The draft for this week is ready to read"),
    ("Backups", "Last night's copy was verified and stored"),
    ("Status page", "No incidents in the past thirty days"),
    ("Dependencies", "Two updates are waiting for a review"),
]


def load_font(size, style=""):
    return ImageFont.truetype(FONT_DIRECTORY / f"DejaVuSans{style}.ttf", size)


def draw_screenshot():
    scale = 3  # supersampling factor, for antialiased edges
    shapes = Image.new("RGB", (800 * scale, 500 * scale), "white")
    draw = ImageDraw.Draw(shapes)

    def draw_box(left, top, width, height, fill, radius=0):
        corners = [
            scale * left,
            scale * top,
            scale * (left + width) - 1,
            scale * (top + height) - 1,
        ]
        draw.rounded_rectangle(corners, scale * radius, fill)

    draw_box(0, 0, 800, 48, "#24364b")
    draw_box(0, 48, 180, 452, "#f1f3f6")
    draw_box(10, 64, 160, 32, "#dbe7fb", 8)
    draw_box(668, 10, 116, 28, "#2f6fde", 14)
    draw_box(146, 74, 12, 12, "#e01b24", 3)
    for row in range(len(MESSAGES)):
        draw_box(204, 72 + 68 * row, 40, 40, "#8aa4c8", 20)
        draw_box(204, 126 + 68 * row, 572, 1, "#dde1e7")
    image = shapes.reduce(scale)
    draw = ImageDraw.Draw(image)
    draw.text((18, 13), "Mailbox", "white", load_font(18, "-Bold"))
    draw.text((726, 24), "New message", "white", load_font(13), anchor="mm")
    for row, name in enumerate(["Inbox", "Starred", "Sent", "Drafts", "Archive"]):
        draw.text((24, 72 + 36 * row), name, "#1d2633", load_font(14))
    for row, (sender, subject) in enumerate(MESSAGES):
        top = 72 + 68 * row
        draw.text((224, top + 20), sender[0], "white", load_font(18, "-Bold"), anchor="mm")
        draw.text((260, top + 2), sender, "#11161d", load_font(14, "-Bold"))
        draw.text((260, top + 22), subject, "#56606e", load_font(13))
        draw.text(
            (776, top + 2), f"{14 - row}:{7 * row + 10}", "#2f6fde", load_font(12), anchor="ra"
        )
    image.save(OUTPUT_DIRECTORY / "screenshot.png")


def draw_chart():
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    walks = np.random.default_rng(4).normal(0.2, 1, (len(SERIES_COLORS), 52)).cumsum(1) + 20
    for number, (walk, color) in enumerate(zip(walks, SERIES_COLORS, strict=True), 1):
        axes.plot(walk, color=color, linewidth=2, label=f"Series {number}")
    axes.set(title="Six random walks", xlabel="week", ylabel="value")
    axes.grid(color="0.9")
    axes.legend()
    figure.set_dpi(100)
    figure.savefig(OUTPUT_DIRECTORY / "chart.png")
    Image.open(OUTPUT_DIRECTORY / "chart.png").convert("RGB").save(OUTPUT_DIRECTORY / "chart.png")


def draw_logo():
    size = 1024
    shadow = Image.new("RGBA", (size, size))
    ImageDraw.Draw(shadow).ellipse([130, 170, 894, 934], (0, 0, 0, 130))
    image = shadow.filter(ImageFilter.GaussianBlur(36))
    ramp = np.linspace(0, 1, size)[:, None, None].repeat(size, 1)
    fill = Image.fromarray(((1 - ramp) * [255, 196, 40] + ramp * [240, 70, 60]).astype(np.uint8))
    disc = Image.new("L", (size, size))
    ImageDraw.Draw(disc).ellipse([120, 110, 904, 894], 255)
    image.paste(fill, mask=disc)
    ImageDraw.Draw(image).text((512, 490), "kmq", "white", load_font(270, "-Bold"), anchor="mm")
    image.reduce(4).save(OUTPUT_DIRECTORY / "logo.png")


def draw_typing_animation():
    """Draw a terminal recording with one palette per frame, as video converters produce."""
    command, scale = "kmq compress --in-place docs/", 2
    lines = [f"{title.lower().replace(' ', '-')}.png" for title, _ in MESSAGES]
    steps = [(character_count, 0) for character_count in range(0, len(command), 3)]
    steps += [(len(command), line_count) for line_count in range(len(lines) + 1)]
    frames = []
    for character_count, line_count in steps:
        ramp = np.linspace([70, 110, 190], [190, 120, 170], 400 * scale).astype(np.uint8)
        image = Image.fromarray(np.tile(ramp, (220 * scale, 1, 1)))
        draw, mono_font = ImageDraw.Draw(image), load_font(13 * scale, "Mono")
        draw.rounded_rectangle(np.multiply([14, 12, 386, 208], scale).tolist(), 16, "#1d2230")
        for index, color in enumerate(["#f0605a", "#f5bd4f", "#62c454"]):
            draw.circle(((30 + 17 * index) * scale, 27 * scale), 5 * scale, color)
        draw.text(
            (26 * scale, 44 * scale),
            f"$ {command[:character_count]}{'▌' * (not line_count)}",
            "white",
            mono_font,
        )
        for index, name in enumerate(lines[:line_count]):
            draw.text((26 * scale, (66 + 18 * index) * scale), name, "#b8c2d9", mono_font)
            draw.text((300 * scale, (66 + 18 * index) * scale), "written", "#62c454", mono_font)
        bar = [26, 186, 34 + 340 * line_count // len(lines), 194]
        draw.rounded_rectangle(np.multiply(bar, scale).tolist(), 8, SERIES_COLORS[5])
        frames.append(image.reduce(scale).quantize(255))
    durations = [120] * (len(frames) - 1) + [1500]
    frames[0].save(
        OUTPUT_DIRECTORY / "typing.gif", append_images=frames[1:], duration=durations, loop=0
    )


if __name__ == "__main__":
    draw_screenshot()
    draw_chart()
    draw_logo()
    draw_typing_animation()
