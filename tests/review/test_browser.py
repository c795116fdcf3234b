"""The review page, rendered in Chromium."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from animations import TYPING
from helpers import (
    LOGO,
    SCREENSHOT,
    encode_image,
    insert_chunks,
    make_indexed_pixels,
    make_screenshot,
    requires_program,
    run_git,
    run_kmq,
    to_rgba,
    write_file,
)

import kmq

pytestmark = requires_program("chromium")
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}
NOISE = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)
MARKUP_NAME = "<img src=x onerror=alert(1)>[a]{b,c}*\"'.png"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def open_review(browser, tmp_cwd):
    """Return a function that opens review.html, which must raise no error and fetch nothing."""
    page, errors, urls = browser.new_page(viewport=DESKTOP), [], []
    for event in "pageerror", "console", "dialog":
        page.on(event, lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))

    def open_page(viewport=DESKTOP):
        page.set_viewport_size(viewport)
        page.goto(Path("review.html").resolve().as_uri())
        return page

    yield open_page
    page.close()
    assert errors == []
    assert urls
    assert all(url.startswith("data:") or url.endswith("/review.html") for url in urls)


@pytest.fixture
def four_cards(tmp_cwd):
    for index in range(4):
        write_file(f"{'a_long_directory_name/' * index}{index}.png", SCREENSHOT.read_bytes())
    write_file("broken.png", b"text")
    write_file("tests/expected.png", NOISE)
    kmq.compress_files(".", check=True, review="review.html", effort="fast")


def get_section_text(page, heading):
    return page.locator(f"h2:text-is('{heading}') + details").text_content()


def is_uncovered(locator):
    """Return True if the element's centre is in the viewport with nothing on top of it."""
    return locator.evaluate(
        """element => {
            const {x, y, width, height} = element.getBoundingClientRect();
            return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
        }"""
    )


def test_cards_are_sorted_and_keys_change_the_view(open_review):
    write_file(MARKUP_NAME, LOGO.read_bytes())
    write_file("typing.gif", TYPING.read_bytes())
    write_file("tests/expected.png", make_indexed_pixels(0, 9, (30, 30)))
    reports = kmq.compress_files(".", check=True, indexed=True, review="review.html")
    page = open_review()
    lossy = sorted((report for report in reports if report.psnr), key=lambda report: report.quality)
    assert lossy
    assert page.locator("h3").all_text_contents() == [report.input for report in lossy]
    assert "its worst" in page.locator("article", has_text="typing").text_content()
    assert "a test's image" in get_section_text(page, "Left alone")

    def get_style(selector, name):
        return page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{name}")

    assert get_style(".whole .before", "opacity") == "0"
    page.keyboard.press("f")
    assert get_style(".whole .before", "opacity") == "1"
    page.locator(".crop").first.click()
    assert get_style(".whole .before", "opacity") == "0"
    page.keyboard.press("b")
    assert get_style(".crop", "backgroundColor") == "rgb(17, 17, 17)"


@pytest.mark.parametrize(
    ("settings_name", "settings", "options"),
    [
        ("kmq.toml", None, {"quality": "70-80"}),
        ("kmq.toml", 'exclude = ["x"]\nmax-size = 4000', {}),
        ("pyproject.toml", "[tool.kmq]\nindexed = true", {"resize": "100x"}),
        ("site/kmq.toml", "", {"colors": 200, "strip": True, "content": "picture"}),
    ],
    ids=["quality", "max-size", "resize", "colors"],
)
@requires_program("git")
def test_suggested_settings_keep_images_lossless_under_the_same_options(
    open_review, tmp_cwd, monkeypatch, settings_name, settings, options
):
    run_git("init")
    if settings is not None:
        write_file(settings_name, settings.encode())
    originals = {MARKUP_NAME: make_screenshot(), "noise.png": encode_image(NOISE)}
    for name, data in originals.items():
        write_file(f"site/images/{name}", data)
    monkeypatch.chdir("site/images")
    kmq.compress_files(".", check=True, review="review.html", **options)
    page = open_review()
    assert page.locator("input").count() > 0
    for checkbox in page.locator("input").all():
        checkbox.check()
    lines = page.locator("#lines").input_value()
    path = Path(re.match("# In (.*)", lines)[1])
    assert path.resolve() == tmp_cwd / settings_name
    with path.open("a", encoding="utf-8") as file:
        file.write(lines)
    assert kmq.compress_files(".", in_place=True, **options)[0].status == "written"
    assert all(np.array_equal(to_rgba(name), to_rgba(data)) for name, data in originals.items())


def test_resized_images_show_both_sizes_and_are_not_labelled_lossless(open_review):
    write_file("palette.png", make_screenshot())
    write_file("truecolor.png", NOISE)
    kmq.compress_files(".", check=True, resize="100x", review="review.html")
    page = open_review()
    assert "resized from 300×120 to 100×40" in page.locator("article").text_content()
    assert "resized from 120×90 to 100×75" in get_section_text(page, "Resized")
    assert "Every pixel stays" not in page.locator("main").text_content()


def test_totals_equal_those_of_the_command(open_review):
    write_file("changed.png", make_screenshot())
    write_file("kept.png", NOISE)
    totals = run_kmq("compress", ".", "--check", "--review", "review.html", code=1).stdout.decode()
    page = open_review()
    sizes, change = (
        page.locator("dd[title]").get_attribute("title"),
        page.locator(".gain").inner_text(),
    )
    assert f"1 kept, 1 would-change; {sizes}, {change}" in totals


def test_failures_come_first_and_a_stripped_file_counts_as_changed(open_review):
    write_file("fits.png", make_screenshot())
    write_file("stripped.png", insert_chunks(encode_image(NOISE), (b"tEXt", b"Author\0name")))
    kmq.compress_files(".", in_place=True, strip=True, max_size=4000, review="review.html")
    page = open_review()
    assert page.locator(".totals div").first.inner_text().split()[:2] == ["Failed", "1"]
    assert page.locator("h2").all_text_contents() == [
        "Failed",
        "Changed with loss, worst first",
        "Changed without loss",
    ]
    for heading in "Failed", "Changed without loss":
        assert "stripped.png" in get_section_text(page, heading)


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_keys_act_on_the_card_in_view(four_cards, open_review, viewport):
    page = open_review(viewport)
    cards = page.locator("article")
    cards.first.locator("h3").click()
    cards.nth(2).evaluate("card => card.scrollIntoView()")
    for key in "xzf":
        page.keyboard.press(key)
    assert [checkbox.is_checked() for checkbox in page.locator("input").all()] == [
        False,
        False,
        True,
        False,
    ]
    assert is_uncovered(cards.nth(2).locator("h3"))
    label = page.locator("#side b")
    assert is_uncovered(label)
    assert label.evaluate("e => getComputedStyle(e, '::before').content") == '"Before"'


def test_nothing_is_covered_or_overflows_at_phone_width(four_cards, open_review):
    page = open_review(PHONE)
    assert page.locator("h3").count() == 4
    for heading in page.locator("h3").all():
        page.keyboard.press("j")
        assert is_uncovered(heading)
    overflowing = page.locator("html, details, summary, .totals div").evaluate_all(
        """elements => elements
            .filter(e => e.scrollWidth > e.clientWidth ||
                (e.tagName != "HTML" && e.scrollHeight > e.clientHeight))
            .map(e => e.outerHTML.slice(0, 80))"""
    )
    assert overflowing == []
