"""How the experiments resume, and write their tables into the results."""

import argparse
import importlib.util
import re
import sys

import pytest
from matplotlib.figure import Figure

from experiments import recording

BLOCKS = "a\n<!-- table: one -->\nold\n<!-- end -->\nb\n<!-- table: two -->\nkept\n<!-- end -->\n"


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "PAGE", tmp_path / "results.md")
    monkeypatch.setattr(recording, "RUNS", tmp_path / "runs")
    recording.PAGE.write_text(BLOCKS)
    return recording.PAGE


def test_a_table_takes_its_own_block_with_its_plot_command_and_hardware(
    page, monkeypatch
):
    monkeypatch.setattr(sys, "orig_argv", ["/some/python", "-m", "script", "a b"])
    table = recording.markdown([{"x": 1}, {"y": 2}])
    recording.publish(argparse.Namespace(write=False), "one", table, Figure())
    assert page.read_text() == BLOCKS and not page.with_name("one.png").exists()

    recording.publish(argparse.Namespace(write=True), "one", table, Figure(), "A plot")
    block = (
        "| x | y |\n| - | - |\n| 1 |  |\n|  | 2 |\n\n![A plot](one.png)\n\n"
        f"Measured on {recording.hardware()}, by:\n\n```sh\npython -m script 'a b'\n```"
    )
    assert page.read_text() == BLOCKS.replace("old", block)
    assert page.with_name("one.png").exists()


def test_a_run_is_kept_until_its_script_changes(page, monkeypatch):
    script, calls = page.with_name("script.py"), []
    monkeypatch.setattr(sys, "argv", [str(script)])

    @recording.resumable
    def doubled(number):
        calls.append(number)
        return 2 * number

    for source in ("first", "first", "second"):
        script.write_text(source)
        recording._code.cache_clear()
        assert [doubled(1), doubled(2), doubled(1)] == [2, 4, 2]
    assert calls == [1, 2, 1, 2]


def test_each_table_of_the_results_names_a_script_that_exists():
    blocks = re.findall(
        r"<!-- table: .*?<!-- end -->", recording.PAGE.read_text(), re.DOTALL
    )
    scripts = [re.search(r"python -m (\S+)", block)[1] for block in blocks]
    assert scripts and all(map(importlib.util.find_spec, scripts))
