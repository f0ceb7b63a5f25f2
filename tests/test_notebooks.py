import importlib.metadata
import importlib.util
import json
import re
import subprocess
import sys
import tomllib
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "colabs"
NAMES = sorted(path.stem for path in FOLDER.glob("*.ipynb"))
GIT = "git+https://example.org/labeldp.git@main"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def count_plots(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs_of(notebook))


def first_cell(name):
    return next(cell.source for cell in read(name).cells if cell.cell_type == "code")


def install(name, source="", session=None):
    """Runs a notebook's first cell as if its field held `source`, and returns its names."""
    field = 'SOURCE = ""  # @param {type:"string"}'
    assert first_cell(name).count(field) == 1
    names = {} if session is None else session
    exec(first_cell(name).replace(field, f"SOURCE = {source!r}"), names)
    return names


@pytest.fixture
def pip(monkeypatch):
    """A pretend pip, which records `commands` and applies `upgrades` to `versions`.

    A command that names "broken" fails.
    """
    versions = {"jax": "0.11.1", "jaxlib": "0.11.1"}
    pip = SimpleNamespace(commands=[], versions=versions, upgrades={})

    def run(command, **_):
        pip.commands.append(command)
        versions.update(pip.upgrades)
        return subprocess.CompletedProcess(command, "broken" in command[4], "", "why")

    def version(name):
        if name not in versions:
            raise importlib.metadata.PackageNotFoundError(name)
        return versions[name]

    def packages():
        return {name: [name] for name in versions}

    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(importlib.metadata, "version", version)
    monkeypatch.setattr(importlib.metadata, "packages_distributions", packages)
    return pip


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
    for extra, modules in install(name, GIT)["EXTRAS"].items():
        required = PROJECT["optional-dependencies"][extra]
        assert modules == [r.split(">")[0].replace("-", "_") for r in required]
    assert not pip.commands


@pytest.mark.parametrize("source", ["", " "])
@pytest.mark.parametrize("found", [None, ModuleSpec("a_clone", None, is_package=True)])
def test_an_empty_field_stops_with_what_to_put_there(source, found, hidden, pip):
    hidden["labeldp_jax"] = found
    with pytest.raises(SystemExit, match=r"labeldp_jax.*SOURCE.*git\+.*wheel.*folder"):
        install("alibi", source)
    assert not pip.commands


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
    pins = ["jax==0.11.1", "jaxlib==0.11.1"]
    assert pip.commands == [
        [sys.executable, "-m", "pip", "install", requirement, *pins]
    ]


def test_the_first_cell_knows_the_oldest_jax_of_the_library(pip):
    assert f"jax>={install('alibi')['OLDEST_JAX']}" in PROJECT["dependencies"]


@pytest.mark.parametrize(
    ("versions", "jax"),
    [
        ({}, "jax"),
        ({"jax": "0.7.2"}, "jax"),
        ({"jax": "0.7.2", "jax-cuda12-plugin": "0.7.2"}, "jax[cuda12]"),
        ({"jax": "0.9.0", "jax-cuda13-plugin": "0.9.0"}, "jax[cuda13]"),
        ({"jax": "0.7.2", "libtpu": "0.0.21"}, "jax[tpu]"),
    ],
)
def test_an_old_jax_is_upgraded_with_its_accelerator(versions, jax, pip):
    pip.versions.clear()
    pip.versions.update(versions)
    install("alibi", GIT)
    assert pip.commands[0][5:] == [f"{jax}<0.12"]


def test_replacing_an_imported_package_stops_every_run_until_a_restart(pip):
    pip.versions["jax"] = "0.7.2"
    pip.upgrades["jax"] = "0.11.1"
    session = {}
    for _ in range(2):
        with pytest.raises(SystemExit, match=r"replaced jax, which.*Restart session"):
            install("alibi", GIT, session)
    install("alibi", GIT)
    assert len(pip.commands) == 1


def test_replacing_a_package_that_is_not_imported_needs_no_restart(hidden, pip, capsys):
    pip.versions["not_imported"] = "1"
    pip.upgrades["not_imported"] = "2"
    install("alibi", GIT)
    assert "No restart is needed" in capsys.readouterr().out


def test_a_missing_extra_is_installed(hidden, pip):
    del hidden["labeldp_jax"]
    hidden["tokenizers"] = None
    install("pretrained", GIT)
    assert pip.commands[0][4] == f"labeldp-jax[pretrained] @ {GIT}"


def test_a_failed_install_stops_with_what_pip_said(hidden, pip):
    with pytest.raises(SystemExit, match=r"(?s)could not install broken.*why"):
        install("alibi", "broken")


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_is_stored_with_the_outputs_of_one_clean_run(name):
    notebook = read(name)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == [*range(1, len(cells) + 1)]
    assert count_plots(notebook) >= 3
    assert len(json.dumps(notebook)) < 400_000
    for output in outputs_of(notebook):
        assert output.output_type != "error"
        assert output.get("name") != "stderr"
        output.get("data", {}).pop("image/png", None)
        assert not re.search(r"/(home|root|tmp|usr|Users)/", json.dumps(output))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_a_notebook_runs_and_draws_its_plots(name, monkeypatch):
    monkeypatch.setenv("LABELDP_SMALL", "1")
    notebook = read(name)
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=FOLDER)
    assert count_plots(notebook) >= 3
