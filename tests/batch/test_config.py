"""Settings files, git ignore rules, and the result cache."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import (
    make_screenshot,
    posix_only,
    requires_program,
    run_expecting_error,
    run_git,
    run_kmq,
    to_rgba,
    write_file,
)

import kmq
from kmq.batch.in_place import InPlaceJob

SCREENSHOT_PNG = make_screenshot()
SETTINGS = """quality = "70-75"
exclude = ["/vendor", "*.raw.png"]

[[rules]]
paths = ["art/**"]
quality = 100

[[rules]]
paths = ["draft*"]
quality = false
colors = 32
"""


def write_screenshots(*names):
    for name in names:
        write_file(name, SCREENSHOT_PNG)


def check_files(inputs=".", **options):
    """Run a check, and return a map from relative input path to report."""
    reports = kmq.compress_files(inputs, check=True, **options)
    return {Path(os.path.relpath(report.input)).as_posix(): report for report in reports}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("kmq.toml", SETTINGS),
        ("kmq.toml", "\ufeff" + SETTINGS.replace("\n", "\r\n")),
        ("pyproject.toml", "[tool.kmq]\n" + SETTINGS.replace("[[", "[[tool.kmq.")),
    ],
)
def test_rules_apply_in_order_to_explicit_and_discovered_files(tmp_cwd, monkeypatch, name, text):
    names = "a.png", "art/a.png", "art/draft.png", "docs/vendor/a.png"
    write_screenshots(*names, "vendor/deep/a.png", "docs/b.raw.png")
    write_file(name, text.encode())
    write_file("vendor/deep/kmq.toml", b"")
    write_file("docs/pyproject.toml", b"not even TOML")
    reports = check_files()
    assert sorted(reports) == sorted(names)
    assert (
        reports["a.png"].output_bytes
        == check_files("a.png", isolated=True, quality="70-75")["a.png"].output_bytes
    )
    assert reports["art/a.png"].quality == 100
    assert reports["art/draft.png"].colors <= 32
    explicit_reports = check_files([str(path) for path in tmp_cwd.rglob("*.png")])
    assert {key: report.output_bytes for key, report in explicit_reports.items()} == {
        key: report.output_bytes for key, report in reports.items()
    }
    monkeypatch.chdir("art")
    assert check_files()["a.png"].quality == 100
    assert check_files(quality=80)["a.png"].quality < 100


def test_nearest_settings_file_applies_unless_overridden(tmp_cwd):
    write_screenshots("a.png", "inner/a.png")
    write_file("kmq.toml", b"quality = 100\nstrip = true")
    write_file("inner/kmq.toml", b"")
    write_file("other.toml", b'exclude = ["/inner"]')
    assert [report.quality == 100 for report in check_files().values()] == [True, False]
    assert [report.quality == 100 for report in check_files(config="other.toml").values()] == [
        False
    ]
    assert check_files(isolated=True)["a.png"].quality < 100
    assert kmq.compress_files("a.png", "b.png")[0].quality < 100
    assert "no such file" in run_expecting_error(
        "compress", ".", "--check", "--config", "none.toml", code=2
    )


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("qualty = 80", "'qualty'; did you mean 'quality'"),
        ("max_size = 80", "max-size"),
        ('output = "x"', "'output'"),
        ('review = "x.html"', "'review'"),
        ('quality = "high"', "quality: must be"),
        ("quality = true", "quality must be"),
        ("quality = 80-85", "line 1"),
        ("colors = 300", "colors"),
        ('strip = "yes"', "strip must be true or false"),
        ('content = "art"', "content"),
        ('resize = "50%"', "resize"),
        ('palette = "none.gpl"', "palette"),
        ("palette = [{}]", "palette"),
        ('exclude = "vendor"', "exclude must be a list"),
        ("exclude = [1]", "exclude"),
        ("[[rules]]\nquality = 9", "rule 1: paths"),
        ('[[rules]]\npaths = []\nexclude = ["a"]', "above the first"),
        ("[tool.kmq]", "pyproject.toml"),
        ("quality = [true, true]", "quality: must not contain true or false"),
        ("palette = [[true, 0, 0]]", "palette: must not contain true or false"),
        *(
            pytest.param(f"{key} = {'9' * 400}", f"{key}: ", id=f"400-digit-{key}")
            for key in ("quality", "colors", "dither", "max-size")
        ),
        pytest.param("a" + ".a" * 20_000 + " = 1", "16 dotted parts", id="dotted-key"),
        pytest.param("[a" + ' . "a"' * 20_000 + "]", "16 dotted parts", id="dotted-table"),
        pytest.param("x = {a" + ".a" * 20_000 + " = 1}", "16 dotted parts", id="dotted-inline"),
        pytest.param(f"exclude = {['a'] * 10_001}", "10,000 patterns", id="pattern-count"),
        ('exclude = ["*a*a*a*a*a*a*a*a*a*a*b"]', "limit of 10 * wildcards"),
        (r"exclude = ['art\raw']", "separate directories with /"),
        ('exclude = ["*.{png,gif}"]', "list each alternative"),
        (
            '[[rules]]\npaths = ["a[1.png"]',
            "rule 1: paths: the pattern 'a[1.png' has an unclosed [",
        ),
        ('method = "classic"\ndither = 1', "dither"),
    ],
)
def test_invalid_setting_is_reported_before_any_change(tmp_cwd, text, expected_message):
    write_screenshots("a.png")
    write_file("kmq.toml", text.encode())
    with pytest.raises(kmq.OptionError, match=r"^kmq\.toml") as error_info:
        kmq.compress_files(".", in_place=True)
    assert expected_message in str(error_info.value)
    assert Path("a.png").read_bytes() == SCREENSHOT_PNG


@pytest.mark.parametrize("pattern", ["vendor", "/pk/b/vendor", "**/x.png", "pk/*/vendor/*.png"])
@pytest.mark.parametrize("nested", [b"", b'exclude = ["!vendor", "!x.png"]'])
def test_exclude_of_every_ancestor_holds_below_nested_settings(
    tmp_cwd, monkeypatch, pattern, nested
):
    write_screenshots("pk/b/vendor/x.png", "pk/b/a.png")
    write_file("kmq.toml", f'exclude = ["{pattern}"]'.encode())
    write_file("pk/pyproject.toml", b"[tool.kmq]")
    write_file("pk/b/kmq.toml", nested)
    assert list(check_files()) == list(check_files(list(tmp_cwd.rglob("*.png")))) == ["pk/b/a.png"]
    monkeypatch.chdir("pk/b")
    assert list(check_files()) == ["a.png"]


@posix_only
@pytest.mark.parametrize("name", ["kmq.toml", "pyproject.toml"])
@pytest.mark.parametrize("kind", ["broken symlink", "symlink loop", "directory", "pipe"])
def test_unreadable_settings_file_stops_the_run(tmp_cwd, name, kind):
    write_screenshots("a.png")
    if "symlink" in kind:
        os.symlink(name if "loop" in kind else "missing", name)
    else:
        (os.mkdir if kind == "directory" else os.mkfifo)(name)
    assert f"{name}: it is a broken symlink" in run_expecting_error(
        "compress", ".", "--in-place", code=2
    )
    assert Path("a.png").read_bytes() == SCREENSHOT_PNG


@pytest.mark.parametrize(
    "glob", ["*.{png,gif}", "x[[:digit:]].png", *["art\\*.png"] * (os.sep == "/")]
)
def test_exclude_option_rejects_syntax_that_would_match_nothing(tmp_cwd, glob):
    write_screenshots("x1.png")
    assert "the pattern" in run_expecting_error(
        "compress", ".", "--in-place", "--exclude", glob, code=2
    )


@posix_only
@pytest.mark.parametrize(("depth", "code"), [(200, 1), (300, 3)])
@pytest.mark.parametrize("is_named", [False, True])
def test_directory_depth_is_limited(tmp_cwd, depth, code, is_named):
    write_screenshots(path := "d/" * depth + "a.png")
    stderr = run_kmq("compress", path if is_named else ".", "--check", code=code).stderr
    assert (b"limit of 256 nested directories" in stderr) == (code == 3)


@pytest.mark.parametrize(
    "options",
    [{"quality": "10-20"}, {"resize": "50x"}, {"max_size": 300}, {"colors": 2, "dither": 1}],
    ids=str,
)
def test_lossless_rule_overrides_the_command_line(tmp_cwd, options):
    write_screenshots("a.png")
    write_file("kmq.toml", b'max-size = 200\n[[rules]]\npaths = ["a.png"]\nlossless = true')
    (report,) = kmq.compress_files(".", in_place=True, **options)
    assert (report.status, report.quality) == ("written", 100)
    assert (to_rgba("a.png") == to_rgba(SCREENSHOT_PNG)).all()


@posix_only
def test_symlink_does_not_bypass_a_rule(tmp_cwd):
    write_screenshots("art/a.png", "vendor/b.png")
    write_file("kmq.toml", SETTINGS.encode())
    Path("a.png").symlink_to("art/a.png")
    Path("b.png").symlink_to("vendor/b.png")
    assert [report.quality for report in check_files(["a.png", "b.png"]).values()] == [100]


def test_exclude_with_leading_slash_is_anchored(tmp_cwd):
    write_screenshots("vendor/a.png", "docs/vendor/a.png")
    for inputs in ".", ["vendor/a.png", "docs/vendor/a.png"], ["vendor", "docs"]:
        assert list(check_files(inputs, exclude=["/vendor"])) == ["docs/vendor/a.png"]


@requires_program("git")
def test_directory_walk_selects_the_same_files_as_a_git_hook(tmp_cwd):
    tracked = ["a.png", ".github/a.png", "site/forced.png"]
    ignored = ["site/a/b.png", "new/b.tmp.png", "x/node_modules/p/a.png", "inner/out/a.png"]
    write_screenshots(*tracked, *ignored, "new/a.png", ".cache/a.png", "inner/a.png")
    write_file(".gitignore", b"/site\n*.tmp.png")
    write_file("inner/.gitignore", b"out")
    run_git("init")
    run_git("init", "inner")
    run_git("add", "-f", *tracked, ignored[2])
    expected = {*tracked, "new/a.png", "inner/a.png"}
    assert set(check_files()) == expected
    assert set(check_files([*tracked, ignored[2]])) == {*tracked}
    assert set(check_files(no_ignore=True)) == expected | {*ignored}
    assert set(check_files("site")) == {"site/forced.png", "site/a/b.png"}
    assert set(check_files(["site/a", "x/node_modules/p"])) == {"site/a/b.png", ignored[2]}
    assert b"4 ignored paths" in run_kmq("compress", ".", "--check", code=1).stdout


@pytest.fixture
def processed_names(tmp_cwd, monkeypatch):
    """Return a list that collects the names of files processed after a cache miss."""
    names, process_file = [], InPlaceJob.process_file
    monkeypatch.setattr(
        InPlaceJob,
        "process_file",
        lambda job, *arguments: names.append(job.path.name) or process_file(job, *arguments),
    )
    write_screenshots("a.png", "b.png")
    kmq.compress_files(".", in_place=True)
    names.clear()
    return names


def test_cache_stores_no_op_results_by_content_and_options(processed_names):
    expected = check_files()
    assert sorted(expected) == ["a.png", "b.png"]
    processed_names.clear()
    assert check_files() == expected
    assert processed_names == []
    write_screenshots("b.png")
    assert [check_files()["b.png"].status for _ in range(2)] == ["would-change"] * 2
    assert processed_names == ["b.png"] * 2
    for options in {"no_cache": True}, {"quality": 100}, {"strip": True}, {"resize": "100x"}:
        processed_names.clear()
        check_files("a.png", **options)
        assert processed_names == ["a.png"]


def test_cache_misses_after_a_file_moves_out_of_a_test_directory(tmp_cwd):
    write_screenshots("tests/a.png")
    assert check_files()["tests/a.png"].status == "skipped"
    Path("tests").rename("docs")
    assert check_files()["docs/a.png"].status == "would-change"


def test_corrupt_or_unwritable_cache_does_not_change_reports(
    processed_names, cache_directory, monkeypatch
):
    expected = check_files()
    assert sorted(expected) == ["a.png", "b.png"]
    (file,) = cache_directory.iterdir()
    for corrupt_data in (
        b"junk" * 999,
        file.read_bytes()[:5000],
        file.read_bytes().replace(b"skipped", b"written"),
    ):
        file.write_bytes(corrupt_data)
        assert check_files() == expected
        processed_names.clear()
        assert (check_files(), processed_names) == (expected, [])
    monkeypatch.setenv("KMQ_CACHE_DIR", str(file / "subdirectory"))
    assert check_files() == expected


def test_cache_is_bounded_and_supports_concurrent_runs(processed_names, monkeypatch):
    with ThreadPoolExecutor(4) as pool:
        outputs = pool.map(lambda _: run_kmq("compress", ".", "--check").stdout, range(4))
    assert len(set(outputs)) == 1
    monkeypatch.setattr("kmq.batch.cache._MAX_ENTRY_COUNT", 1)
    check_files(effort="fast")
    processed_names.clear()
    check_files(effort="fast")
    assert len(processed_names) == 1
