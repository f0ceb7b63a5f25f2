"""Files that earlier versions wrote. Add to `samples/`; never change what is there."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import kept

import labeldp_jax as ldp
from labeldp_jax import storage

SAMPLES = sorted(Path(__file__).parent.glob("samples/*/"))
REFITTED = (
    1e-2  # Another processor rounds otherwise, so L-BFGS stops a little elsewhere.
)
# Today's search for a head's prior chooses otherwise on their stored noise.
REFITTED_OTHERWISE = "v1-cluster-prior", "v1-counts", "v1-group-gaussian", "v1-lp-mst"


def expected(sample):
    _, *rows = csv.reader((sample / "predictions.csv").read_text().splitlines())
    return np.array([row[1:] or row for row in rows], float)


def predicted(result, x):
    """Returns the probabilities, or a column of numbers."""
    return (
        result.predict_proba(x) if len(result.classes) else result.predict(x)[:, None]
    )


@pytest.mark.filterwarnings("ignore::labeldp_jax.errors.DataWarning")
@pytest.mark.parametrize(
    "sample", [s for s in SAMPLES if (s / "run").exists()], ids=lambda p: p.name
)
def test_a_stored_model_predicts_what_it_did(sample):
    result, x = ldp.load(sample / "run"), next(sample.glob("data.*"))
    np.testing.assert_allclose(predicted(result, x), expected(sample), atol=1e-3)
    assert result.guarantee == ldp.Guarantee(**result.report["guarantee"])
    has_exposure = "exposure" in result.report.get("weighted_by", ())
    exposure = pd.read_csv(x).years.to_numpy()[:3] if has_exposure else None
    applied = result.apply(result.params, result.features(x)[:3], exposure=exposure)
    applied = np.exp(applied) if len(result.classes) else applied[:, None]
    np.testing.assert_allclose(applied, expected(sample)[:3], atol=1e-3)


@pytest.mark.parametrize(
    "sample", [s for s in SAMPLES if (s / "private").exists()], ids=lambda p: p.name
)
@pytest.mark.usefixtures("no_new_noise")
def test_a_stored_private_folder_resumes(sample, tmp_path):
    private = shutil.copytree(sample / "private", tmp_path / "private")
    report, (x, y) = (
        ldp.load(sample / "run").report,
        ldp.data.read(sample / "data.npz").train,
    )
    with np.load(sample / "data.npz") as arrays:
        options = report["settings"] | {"group": arrays.get("group")}
    options |= {name: report.get(name) for name in ("classes", "range", "loss")}
    result = ldp.fit(x, y, private_dir=private, **options)
    assert (
        result.guarantee.epsilon is None
        or result.guarantee.epsilon <= report["guarantee"]["epsilon"]
    )
    assert kept(sample / "private", private)
    if sample.name not in REFITTED_OTHERWISE:
        np.testing.assert_allclose(
            predicted(result, x), expected(sample), atol=REFITTED
        )


@pytest.mark.parametrize("name", ["v2-numbers/release.csv", "v2-pairs/release.jsonl"])
def test_a_stored_release_is_known_and_its_true_table_is_not(name):
    release = Path(__file__).parent / "samples" / name
    result = ldp.fit(release, model="sparse-linear")
    assert result.guarantee.epsilon == 2 and result.report["rows"] == 80
    with pytest.raises(ldp.errors.DataError, match="rue labels need --epsilon"):
        ldp.fit(
            next(release.parent.glob("data.*")), manifest=f"{release}.manifest.json"
        )


def test_a_stored_release_and_its_ledger_still_serve(tmp_path):
    sample = shutil.copytree(Path(__file__).parent / "samples/v1-table", tmp_path / "a")
    result = ldp.fit(sample / "release.csv", id="id", encoder="whiten")
    stored = ldp.load(sample / "run")
    assert (result.guarantee, result.report["rows"]) == (
        stored.guarantee,
        stored.report["rows"],
    )
    options = {
        "label": "ill",
        "classes": ["no", "yes"],
        "epsilon": 2,
        "ledger": sample / "ledger.json",
    }
    ldp.randomize(
        sample / "data.csv",
        mechanism="laplace",
        id="id",
        out=sample / "again.csv",
        **options,
    )
    first, again = (
        (sample / name).read_text().splitlines()
        for name in ("release.csv", "again.csv")
    )
    assert sorted(first) == sorted(again)
    with pytest.raises(ldp.errors.BudgetExceededError):
        ldp.randomize(sample / "data.csv", **options)


def test_a_stored_model_on_a_pretrained_encoder_predicts_what_it_did():
    tests = Path(__file__).parent
    sample = tests / "samples/v1-pretrained"
    encoder = f"pretrained:{tests / 'reference/encoders/bert'}"
    found = ldp.load(sample / "model", encoder=encoder).predict_proba(
        sample / "data.csv"
    )
    np.testing.assert_allclose(found, expected(sample), atol=1e-3)


def test_a_ledger_of_version_2_keeps_its_labels_its_total_and_its_secret(tmp_path):
    sample = shutil.copytree(
        Path(__file__).parent / "samples/v2-series", tmp_path / "a"
    )
    options = {"epsilon": 1, "ledger": sample / "ledger.json"}
    again = sample / "again.csv"
    release = ldp.randomize(
        sample / "data.csv", classes=2, id="id", out=again, **options
    )
    assert {*again.read_text().split()} == {
        *(sample / "release.csv").read_text().split()
    }
    assert "epsilon 2 of 3" in release.balance
    with pytest.raises(ldp.errors.DataError, match="'label' is a secret"):
        ldp.fit(sample / "data.csv", "age", range=(0, 100), id="id", **options)


def test_a_stored_evaluation_keeps_its_figures_and_its_statement():
    path = Path(__file__).parent / "samples/v2-series/scores/evaluation.json"
    report = storage.read_json(path, "evaluation")
    found = ldp.Evaluation(ldp.Guarantee(**report["guarantee"]), report)
    assert found.measure("auc").value == report["auc"]["value"]
    assert "epsilon 2 of 3" in found.statement


@pytest.mark.filterwarnings("ignore::labeldp_jax.errors.DataWarning")
def test_a_stored_exchange_is_answered_alike_and_its_run_is_updated(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(
        shutil.copytree(Path(__file__).parent / "samples/v1-exchange", tmp_path / "a")
    )
    answers = {path: path.read_bytes() for path in Path("post").glob("answer-*")}
    for path in answers:
        path.unlink()
    agreed = {"id": "id", "classes": 2}
    again = ldp.answer("post", "labels.csv", ledger="ledger.json", **agreed)
    assert {
        one.path: one.path.read_bytes() for one in again if one.is_repeated
    } == answers
    with pytest.raises(ldp.errors.WaitingError):
        ldp.fit("features.csv", exchange="post", update="first", out="next", **agreed)
    (new,) = ldp.answer("post", "labels.csv", ledger="ledger.json", **agreed)
    assert new.balance.startswith("epsilon 1 of 1")
    result = ldp.fit(
        "features.csv", exchange="post", update="first", out="next", **agreed
    )
    assert result.report["new_rows"] == 20
