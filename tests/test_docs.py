import re
from pathlib import Path

import build_api
import pytest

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


def test_the_code_that_the_privacy_page_names_exists():
    folders = ROOT, ROOT / "labeldp_jax"
    paths = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/privacy.md").read_text())
    assert (
        paths and [p for p in paths if not any((f / p).exists() for f in folders)] == []
    )


def test_the_reference_follows_the_docstrings():
    assert build_api.PAGE.read_text() == build_api.reference(), "run: make reference"
