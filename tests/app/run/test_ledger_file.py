"""The ledger file neither undercounts nor wastes."""

import itertools
import json
import shutil
from pathlib import Path

import dp_accounting
import numpy as np
import pandas as pd
import pytest
from helpers import blobs

import labeldp_jax as ldp
from labeldp_jax import errors

X, Y = blobs(100)
GAUSSIAN = {"mechanism": "gaussian", "delta": 1e-5}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(x=X, y=Y, **options):
    usual = {
        "classes": 3,
        "epsilon": 1.0,
        "method": "alibi",
        "encoder": "whiten",
        "epochs": 1,
    }
    ledger = {"ledger": "ledger", "budget": ldp.accounting.Budget(20, 1e-3)}
    if "group" in options:
        usual["max_rows_per_group"] = 1
    return ldp.fit(x, y, **usual | ledger | options)


def spent():
    return json.loads(Path("ledger").read_text())["spent"]


def gaussian_epsilon(noise_over_sensitivity, delta, count=1):
    event = dp_accounting.GaussianDpEvent(noise_over_sensitivity)
    return dp_accounting.pld.PLDAccountant().compose(event, count).get_epsilon(delta)


def test_gaussian_runs_compose_and_any_other_run_is_refused():
    for runs, options in enumerate(
        [GAUSSIAN, {"method": "label-sums", "delta": 1e-5}], 1
    ):
        fit(**options)
        expected = gaussian_epsilon(3.7306, runs * 1e-5, runs)
        assert spent()["epsilon"] == pytest.approx(expected, abs=2e-3)
    assert (round(spent()["epsilon"], 2), spent()["delta"]) == (1.40, 2e-5)
    # Beside Gaussian sums, the scores of held-out rows get Gaussian noise too.
    fit(method="label-sums", delta=1e-5, validation_fraction=0.2)
    expected = gaussian_epsilon(3.7306, 3e-5, 3)
    assert spent()["epsilon"] == pytest.approx(expected, abs=2e-3)
    with pytest.raises(errors.SettingsError, match="Gaussian noise alone"):
        fit()


@pytest.mark.parametrize("cap", [2, 10])
def test_a_persons_rows_under_gaussian_noise_cost_all_that_is_stated(cap):
    options = {"group": np.arange(100) // 10, "max_rows_per_group": cap, "epsilon": 4.0}
    for runs in (1, 2):
        result = fit(**GAUSSIAN, **options)
        relative = result.report["chosen"]["mechanism"]["stddev"] / (2 * cap) ** 0.5
        expected = gaussian_epsilon(relative, runs * 1e-5, runs)
        assert spent()["epsilon"] == pytest.approx(expected, rel=1e-3)
    assert (
        result.guarantee.epsilon
        == 4
        == pytest.approx(gaussian_epsilon(relative, 1e-5), rel=1e-3)
    )


def test_groups_given_as_arrays_must_be_the_same_people():
    person, order = np.arange(100) // 10, np.argsort(Y)
    fit(group=person)
    for x, other in itertools.product(
        (X, X[:, :2]), (np.arange(100), np.arange(100) % 10)
    ):
        with pytest.raises(errors.SettingsError, match="groups differ"):
            fit(x, group=other)
    fit(X[order], Y[order], group=person[order] + 7)
    assert spent()["epsilon"] == 2


def test_a_name_vouches_for_people_in_other_rows_but_not_in_the_same():
    person = pd.Series(np.arange(100) // 10, name="person")
    fit(X[:50], Y[:50], group=person[:50])
    fit(group=person)
    with pytest.raises(errors.SettingsError, match="groups differ"):
        fit(group=pd.Series(np.arange(100), name="person"))


def test_copies_of_a_private_folder_cannot_each_draw_on_one_charge(monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ldp.mechanisms, "randomize_rows", die)
        fit(private_dir="a")
    shutil.copytree("a", "b")
    shutil.copytree("a", "c")
    fit(private_dir="a")
    with pytest.raises(errors.StorageError, match="copy of this private folder"):
        fit(private_dir="b")
    # A copy that drew at the same time has noise of its own by now.
    fit(private_dir="c", ledger=None, budget=None)
    with pytest.raises(errors.StorageError, match="copy of this private folder"):
        fit(private_dir="c")
    shutil.copytree("a", "d")
    fit(private_dir="d")
    assert spent()["epsilon"] == 1


def test_a_stored_ledger_goes_on():
    sample = Path(__file__).parents[2] / "samples/v2-ledger/ledger.json"
    shutil.copy(sample, "ledger")
    with pytest.raises(errors.SettingsError, match="groups differ"):
        fit(group=np.arange(100) % 10, **GAUSSIAN)
    fit(group=np.arange(100) // 10, **GAUSSIAN)
    assert round(spent()["epsilon"], 2) == 1.40


@pytest.mark.parametrize("options", [{"group": "person"}, {"drop": "person"}], ids=str)
def test_a_cut_cell_cannot_carry_a_person_into_another_row(options):
    Path("a.csv").write_text(
        'person,note,label\nann,"cut\nbob,pipe 5",yes\nbob,fine,yes\n'
    )
    with pytest.raises(errors.DataError, match="line 2"):
        ldp.randomize("a.csv", classes=["no", "yes"], epsilon=1, **options)
    with pytest.raises(errors.DataError, match="line 2"):
        fit("a.csv", None, classes=["no", "yes"], group="person")
