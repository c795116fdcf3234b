"""The manual's examples run, and its output samples, option list and links are current."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from animations import make_pan_frames
from helpers import ROOT, SCREENSHOT, posix_only, requires_program, run_kmq, to_rgba, write_file

pytestmark = posix_only  # the manual is written for a POSIX shell
NUMBER_PATTERN = re.compile(r"\d+(?:[,.]\d+)*")


def extract_code_blocks(page, language):
    """Return the fenced `language` blocks of docs/`page`.md, which must have at least one."""
    text = (ROOT / "docs" / f"{page}.md").read_text("utf-8")
    blocks = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    assert blocks, f"{page}.md has no {language} block"
    return blocks


def parse_numbers(text):
    return [float(number.replace(",", "")) for number in NUMBER_PATTERN.findall(text)]


def run_script(command, script):
    """Run `script` with the interpreter `command` and kmq on PATH, and return the exit code."""
    Path("script").write_text(script, "utf-8")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run([*command, "script"], env=os.environ | {"PATH": path}).returncode


def assert_script_runs(script, is_shell):
    """Assert that `script` succeeds beside a copy of the samples, and creates a file."""
    shutil.copytree(ROOT / "sample_images", "sample_images")
    assert run_script(["sh", "-e"] if is_shell else [sys.executable], script) == 0
    assert len(os.listdir()) > 2


@pytest.mark.parametrize(
    ("page", "language"),
    [
        ("../README", "sh"),
        ("guides", "sh"),
        ("options", "sh"),
        ("usage", "sh"),
        ("in-place", "sh"),
        ("method", "sh"),
        ("quality", "sh"),
        ("displays", "sh"),
        ("animation", "sh"),
        ("python", "python"),
    ],
)
def test_documented_examples_run(tmp_cwd, page, language):
    if page == "guides":
        pytest.importorskip("av")
        from videos import write_video

        write_video("demo.mp4", make_pan_frames(6, 96))
    assert_script_runs("\n".join(extract_code_blocks(page, language)), is_shell=language == "sh")


@pytest.mark.parametrize(
    "script", sorted(ROOT.glob("tests/golden/examples/*/*.*")), ids=lambda path: path.name
)
def test_examples_of_earlier_releases_still_run(tmp_cwd, script):
    assert_script_runs(script.read_text("utf-8"), is_shell=script.suffix == ".sh")


@pytest.mark.parametrize("page", ["../README", "guides"])
def test_documented_output_matches_actual_output(tmp_cwd, page):
    """Numbers are compared with a tolerance, because other processors round differently."""
    shutil.copytree(ROOT / "sample_images", "sample_images")
    shutil.copytree(
        "sample_images", "images", ignore=shutil.ignore_patterns("cat*", "*.gif", "*.md", "*.py")
    )
    for session in extract_code_blocks(page, "console"):
        command, expected = session.removeprefix("$ ").split("\n", 1)
        assert run_script(["sh"], f"{command} > printed") == ("--check" in command)
        actual = Path("printed").read_text("utf-8")
        assert NUMBER_PATTERN.sub("", actual) == NUMBER_PATTERN.sub("", expected)
        assert parse_numbers(actual) == pytest.approx(parse_numbers(expected), rel=0.01, abs=0.1)


def test_options_page_lists_every_option():
    page = (ROOT / "docs" / "options.md").read_text("utf-8")
    for command in "compress", "decompress", "inspect", "restore":
        options = set(re.findall(r"--[a-z-]+", run_kmq(command, "--help").stdout.decode()))
        assert options
        assert options <= set(re.findall(r"--[a-z-]+", page))


def test_relative_links_and_anchors_resolve():
    link_count = 0
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text("utf-8")):
            link_count += 1
            target = page.parent / (name or page.name)
            assert target.exists(), (page, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                anchors = {
                    re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")
                    for heading in headings
                }
                assert anchor in anchors, (page, name, anchor)
    assert link_count > 0


@requires_program("git")
def test_documented_ci_setup_passes_after_the_hook_runs(tmp_cwd):
    """Run the published hook against this build of kmq instead of a fresh installation."""
    config, workflow = map(yaml.safe_load, extract_code_blocks("ci", "yaml"))
    *_, check, upload = workflow["jobs"]["check"]["steps"]
    published = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    (hook,) = config["repos"][0]["hooks"]
    hook |= next(entry for entry in published if entry["id"] == hook["id"]) | {"language": "system"}
    write_file(
        ".pre-commit-config.yaml",
        yaml.dump({"repos": [{"repo": "local", "hooks": [hook]}]}).encode(),
    )
    write_file("kmq.toml", extract_code_blocks("ci", "toml")[0].encode())
    for name in "a.png", "art/a.png", "vendor/a.png":
        write_file(name, SCREENSHOT.read_bytes())
    assert (
        run_script(["sh", "-e"], f"git init -q; git add .\n{extract_code_blocks('ci', 'sh')[0]}")
        == 0
    )
    for name in "-b.png", ".github/b.png", "art/b.png":
        write_file(name, SCREENSHOT.read_bytes())
    commit = f"git add .; PRE_COMMIT_HOME={tmp_cwd}/.git/hooks pre-commit run --all-files"
    assert [run_script(["sh"], step) for step in (check["run"], commit, commit, check["run"])] == [
        1,
        1,
        0,
        0,
    ]
    assert Path(upload["with"]["path"]).exists()
    assert Path("vendor/a.png").read_bytes() == SCREENSHOT.read_bytes()
    assert (to_rgba("art/b.png") == to_rgba(SCREENSHOT)).all()
