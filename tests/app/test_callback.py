"""`fit` gives its callback the figures that it publishes, and no others."""

import runpy
from pathlib import Path

import pytest
from helpers import wedges

import labeldp_jax as ldp


def fit(**options):
    return ldp.fit(*wedges(600), classes=3, epsilon=2, noise_seed=0, **options)


@pytest.mark.parametrize("options", [{"method": "alibi", "epochs": 3}, {}], ids=str)
def test_it_gets_the_history_and_cannot_change_it(options):
    seen = []

    def take(figures):
        seen.append(dict(figures))
        figures.clear()

    assert fit(callback=take, **options).report["history"] == seen != []


def test_it_is_called_as_each_epoch_ends(tmp_path):
    def stop(figures):
        raise KeyboardInterrupt

    options = {"method": "alibi", "epochs": 3, "private_dir": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        fit(callback=stop, **options)
    seen = []
    fit(callback=seen.append, **options)
    assert [figures["epoch"] for figures in seen] == [2, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"progress": print}, "give fit a callback"),
        ({"callback": True}, "must be a function"),
        ({"callback": print, "method": "dp-sgd", "delta": 1e-5}, "no callback"),
    ],
)
def test_what_would_be_ignored_is_refused(options, message):
    with pytest.raises(ldp.errors.SettingsError, match=message):
        fit(**options)


def test_the_example_writes_events_for_tensorboard(tmp_path):
    example = runpy.run_path(Path(__file__).parents[2] / "examples/to_tensorboard.py")
    example["main"](str(tmp_path))
    (events,) = tmp_path.iterdir()
    assert events.read_bytes().count(b"validation_loss") == 5
