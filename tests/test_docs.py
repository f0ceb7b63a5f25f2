import re
from pathlib import Path

import build_api
import pytest
import surface

import labeldp_jax as ldp

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
INDEX = ROOT / "experiments/README.md"


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(python_blocks, PAGES)], ids=lambda p: p.name)
def test_the_examples_run_and_use_secret_noise(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(python_blocks(page)), names)
    found = [v for v in names.values() if isinstance(v, ldp.Result | ldp.Guarantee)]
    assert all(getattr(value, "guarantee", value).secret_noise for value in found)


@pytest.mark.parametrize("page", [*PAGES, INDEX], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    def headings(path):
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {
            re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
        }

    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in headings(target)), (
            name,
            anchor,
        )


@pytest.mark.parametrize("name", ["privacy.md", "architecture.md"])
def test_the_code_that_a_page_names_exists(name):
    sources = [*ROOT.glob("labeldp_jax/**/*.py"), *ROOT.glob("tests/**/*.py")]
    paths = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / name).read_text())
    assert paths
    assert [p for p in paths if not any(source.match(p) for source in sources)] == []


def test_the_flags_that_the_manual_names_exist():
    manual = "".join(
        p.read_text() for p in ROOT.glob("docs/*.md") if p.name != "results.md"
    )
    code = " ".join(re.findall(r"`([^`\n]+)`", manual))
    named = {*re.findall(r"(?<![\w=-])--[a-z][\w-]*", code)}
    known = {flag for flags in surface.flags().values() for flag in flags}
    assert named - known == {"--preload"}  # That one is gunicorn's.


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_commands_stand_in_the_blocks_that_are_run(page):
    others = re.sub(r"```sh\n.*?```", "", page.read_text(), flags=re.DOTALL)
    assert re.findall(r"(?m)^[ $]*labeldp [a-z].*", others) == []


def test_the_reference_follows_the_docstrings():
    assert build_api.PAGE.read_text() == build_api.reference(), "run: make reference"
