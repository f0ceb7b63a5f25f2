import importlib.metadata
import importlib.util
import re
import subprocess
import sys
import tomllib
from importlib.machinery import ModuleSpec
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "colabs"
NAMES = sorted(path.stem for path in FOLDER.glob("*.ipynb"))
GIT = "git+https://example.org/labeldp.git@main"


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


def first_cell(name):
    return next(cell.source for cell in read(name).cells if cell.cell_type == "code")


def install(name, source=""):
    """Runs a notebook's first cell as if its field held `source`."""
    field = 'SOURCE = ""  # @param {type:"string"}'
    assert first_cell(name).count(field) == 1
    names = {}
    exec(first_cell(name).replace(field, f"SOURCE = {source!r}"), names)
    return names


@pytest.fixture
def pip(monkeypatch):
    """The commands that would have been run. Those that name "broken" fail."""
    commands = []

    def run(command, **_):
        commands.append(command)
        return subprocess.CompletedProcess(command, "broken" in command[4], "", "why")

    monkeypatch.setattr(subprocess, "run", run)
    return commands


@pytest.fixture
def hidden(monkeypatch):
    """What `find_spec` finds in place of some modules; at first, no library."""
    specs, find = {"labeldp_jax": None}, importlib.util.find_spec

    def find_spec(name, package=None):
        return specs[name] if name in specs else find(name, package)

    monkeypatch.setattr(importlib.util, "find_spec", find_spec)
    return specs


def test_the_first_cells_differ_only_in_their_extras():
    assert len({re.sub(r"(?m)^EXTRAS = .*", "", first_cell(n)) for n in NAMES}) == 1


@pytest.mark.parametrize("name", NAMES)
def test_nothing_is_installed_twice_and_the_extras_name_their_modules(name, pip):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extra, modules in install(name, GIT)["EXTRAS"].items():
        required = project["optional-dependencies"][extra]
        assert modules == [r.split(">")[0].replace("-", "_") for r in required]
    assert not pip


@pytest.mark.parametrize("source", ["", " "])
@pytest.mark.parametrize("found", [None, ModuleSpec("a_clone", None, is_package=True)])
def test_an_empty_field_stops_with_what_to_put_there(source, found, hidden, pip):
    hidden["labeldp_jax"] = found
    with pytest.raises(SystemExit, match=r"labeldp_jax.*SOURCE.*git\+.*wheel.*folder"):
        install("alibi", source)
    assert not pip


@pytest.mark.parametrize(
    ("name", "source", "requirement"),
    [
        ("alibi", GIT, f"labeldp-jax @ {GIT}"),
        ("hot_pate", f" {GIT} ", f"labeldp-jax[text] @ {GIT}"),
        ("pate", "/my files/a.whl", "labeldp-jax @ file:///my%20files/a.whl"),
        ("pretrained", "..", f"labeldp-jax[pretrained] @ {ROOT.resolve().as_uri()}"),
    ],
    ids=["git", "git with an extra", "wheel", "folder with an extra"],
)
def test_the_install_keeps_jax(name, source, requirement, hidden, pip, monkeypatch):
    monkeypatch.chdir(FOLDER)
    install(name, source)
    pins = [f"{n}=={importlib.metadata.version(n)}" for n in ("jax", "jaxlib")]
    assert pip == [[sys.executable, "-m", "pip", "install", requirement, *pins]]


def test_a_jax_that_is_absent_is_not_pinned(hidden, pip):
    hidden.update(jax=None, jaxlib=None)
    install("alibi", GIT)
    assert pip[0][4:] == [f"labeldp-jax @ {GIT}"]


def test_a_missing_extra_is_installed(hidden, pip):
    del hidden["labeldp_jax"]
    hidden["tokenizers"] = None
    install("pretrained", GIT)
    assert pip[0][4] == f"labeldp-jax[pretrained] @ {GIT}"


def test_a_failed_install_stops_with_what_pip_said(hidden, pip):
    with pytest.raises(SystemExit, match=r"(?s)could not install broken.*why"):
        install("alibi", "broken")


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_is_stored_without_outputs(name):
    assert not any(cell.get("outputs") for cell in read(name).cells)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_a_notebook_runs_and_draws_its_plots(name, monkeypatch):
    monkeypatch.setenv("LABELDP_SMALL", "1")
    notebook = read(name)
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=FOLDER)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 3
