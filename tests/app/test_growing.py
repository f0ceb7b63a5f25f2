"""A table that grows: each row pays for the releases that it was in, and is released once."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special

import labeldp_jax as ldp
from labeldp_jax import errors
from labeldp_jax.app.run.ids import Ids
from labeldp_jax.app.run.ledger_file import LedgerFile
from labeldp_jax.app.run.store import RunStore
from labeldp_jax.runtime import hosts

LEDGER = {"ledger": "ledger.json", "budget": 1}
TRAIN = {"classes": 2, "id": "id", "epsilon": 1, "model": "sparse-linear"}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cohort(week, rows=500):
    rng = np.random.default_rng(week)
    a, b = rng.normal(size=(2, rows))
    y = (a + rng.normal(0, 0.5, rows) > 0).astype(int)
    ids = [f"{week}-{n}" for n in rng.permutation(rows)]
    return pd.DataFrame({"id": ids, "a": a, "b": b, "y": y})


def alike(week):
    return cohort(week).round({"a": 0, "b": 0})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The private folder of a run on all of the first cohort."""
    folder = tmp_path_factory.mktemp("private")
    ldp.fit(cohort(0), **TRAIN, private_dir=folder, noise_seed=0, validation_fraction=0)
    return folder


def summary():
    return LedgerFile(Path("ledger.json").resolve(), None).summary()


def scored(table, epsilon=1, **options):
    options = {"classes": 2, "id": "id", **LEDGER} | options
    return ldp.evaluate(
        "p", table.assign(p=special.expit(table.b)), epsilon=epsilon, **options
    )


def test_other_rows_cost_nothing_more_of_the_old():
    ldp.fit(cohort(0), **TRAIN, **LEDGER)
    scored(cohort(1))
    ldp.randomize(cohort(2), classes=2, epsilon=1, id="id", **LEDGER)
    assert (summary()["left"], summary()["left_for_new_ids"]) == (0, 1)
    for week in range(3):
        with pytest.raises(errors.BudgetExceededError):
            scored(pd.concat([cohort(3), cohort(week)[:1]]), 0.1)


@pytest.mark.parametrize(
    ("again", "options"),
    [
        (cohort(0).assign(id=cohort(1).id), {}),
        (cohort(0).assign(id=cohort(1).id, a=0).drop(columns="a"), {}),
        (cohort(1).rename(columns={"id": "key"}), {"id": "key"}),
        (cohort(1), {"id": None}),
        (pd.concat([cohort(1), cohort(0)[:1].assign(id="other")]), {}),
    ],
    ids=[
        "new ids",
        "new ids and fewer columns",
        "another column",
        "no ids",
        "one new id",
    ],
)
def test_rows_that_may_be_the_same_are_charged_as_such(again, options):
    scored(cohort(0), 0.6)
    with pytest.raises(errors.BudgetExceededError):
        scored(again, 0.6, **options)


@pytest.mark.parametrize(("budget", "bound"), [(2, 1.5), (1.25, 1.25)])
def test_no_label_changes_a_published_total_through_an_ignored_column(budget, bound):
    exact, published = [], []
    for label in (0, 1):
        # A new row has the features of an old one. Its amount says whether it looks the same.
        twin = cohort(0)[:1].assign(id="twin", y=label)
        tables = cohort(0), pd.concat([cohort(1), twin]), cohort(2), cohort(3)
        first, second, third, fourth = (t.assign(amount=9 * t.y) for t in tables)
        book = {"ledger": f"{label}.json", "budget": budget}
        scored(first, 0.5, **book)
        scored(second, 0.5, **book)
        evaluation = scored(third, 0.25, **book)
        options = {"classes": 2, "id": "id", "drop": ["amount"]}
        release = ldp.randomize(fourth, epsilon=0.25, **options, **book)
        published.append((evaluation.report["ledger"], release.balance))
        exact.append(LedgerFile.at(book["ledger"], None).summary()["spent"]["epsilon"])
    assert sorted(exact) == [0.5, 1]
    assert published[0] == published[1]
    assert release.balance.startswith(f"epsilon {bound} of {budget}")
    assert "or less" in release.balance


def test_a_release_whose_ids_are_lost_counts_for_everyone():
    scored(cohort(0), 0.6)
    shutil.rmtree("ledger.json.ids")
    with pytest.raises(errors.BudgetExceededError):
        scored(cohort(1), 0.6)


def test_a_person_with_new_rows_pays_again():
    first = cohort(0).assign(who=[f"p{n}" for n in range(500)])
    scored(first, 0.6, group="who")
    with pytest.raises(errors.BudgetExceededError):
        scored(
            cohort(1).assign(who=[f"p{n}" for n in range(499, 999)]), 0.6, group="who"
        )
    with pytest.raises(errors.BudgetExceededError):
        scored(first.assign(who=[f"q{n}" for n in range(500)]), 0.6, group="who")
    scored(cohort(1).assign(who=[f"p{n}" for n in range(500, 1000)]), 0.6, group="who")


def test_a_row_that_changes_its_person_within_a_release_makes_it_everyones():
    book = LedgerFile.at("ledger.json", 1)
    cost = ldp.Guarantee("user-labels", "replace-one", 0.6, 0.0, True)

    def charge(name, row, person):
        ids = Ids("id", *np.uint64([[row], [person]]))
        book.charge(name, cost, {"group": "who"}, ids)

    charge("series", row=1, person=1)
    charge("series", row=1, person=2)
    with pytest.raises(errors.BudgetExceededError):
        charge("scores", row=2, person=2)


def test_groups_without_a_name_leave_nothing_more_for_new_ids():
    scored(cohort(0), 0.75, group=np.arange(500))
    assert summary()["left_for_new_ids"] == 0.25


@pytest.mark.parametrize("seed", range(5))
def test_the_total_is_that_of_the_dearest_row(seed):
    rng = np.random.default_rng(seed)
    book = LedgerFile.at("ledger.json", ldp.accounting.Budget(100, 0.5))
    epsilons, deltas = np.zeros((2, 30))
    for number in range(8):
        rows = rng.choice(30, 6, replace=False)
        epsilon, delta = rng.random(), 1e-3 * rng.integers(2)
        epsilons[rows] += epsilon
        deltas[rows] += delta
        cost = ldp.Guarantee("label", "replace-one", epsilon, delta, True)
        spent = book.charge(str(number), cost, {}, Ids("id", rows.astype(np.uint64)))[
            "spent"
        ]
        assert (
            spent["epsilon"] >= epsilons.max() - 1e-12
            and spent["delta"] >= deltas.max() - 1e-12
        )
        assert deltas.any() or spent["epsilon"] == pytest.approx(epsilons.max())


@pytest.mark.usefixtures("seeded_secret_keys")
def test_weekly_updates_spend_one_epsilon_and_learn_from_all():
    table, result = cohort(0, 100), None
    for week in range(3):
        earlier = f"run{week - 1}" if week else None
        result = ldp.fit(table, **TRAIN, **LEDGER, update=earlier, out=f"run{week}")
        table = pd.concat([cohort(week + 1), table])
    assert result.guarantee.epsilon == summary()["spent"]["epsilon"] == 1
    assert [release["ids"] for release in summary()["releases"]] == [100, 500, 500]
    assert sum(stage["rows"] for stage in result.report["chosen"]["stages"]) > 950
    assert np.mean(result.predict(cohort(9)) == cohort(9).y) > 0.82


def test_an_update_reads_no_old_label(run):
    predictions = []
    for old in (cohort(0), cohort(0).assign(y=lambda t: 1 - t.y)):
        both = pd.concat([old, cohort(1)])
        result = ldp.fit(both, **TRAIN, update=run, noise_seed=0)
        predictions.append(
            (result.predict_proba(both).tolist(), result.report["quality"])
        )
    assert predictions[0] == predictions[1]


def test_a_person_who_was_released_is_not_released_again():
    first = cohort(0).assign(who=range(500))
    ldp.fit(first, **TRAIN, group="who", out="run", noise_seed=0, allow="column:a")
    both = pd.concat([first, cohort(1).assign(who=range(300, 800))])
    with pytest.warns(errors.DataWarning, match="200 rows with new ids are left out"):
        result = ldp.fit(both, **TRAIN, group="who", update="run", out="next")
    assert result.report["allowed"] == ["column:a"]
    assert result.report["new_rows"] == 300 and not result.guarantee.secret_noise


def test_no_ignored_column_chooses_the_rows_of_an_update():
    old, new = (alike(week).assign(amount=lambda t: 9 * t.y) for week in (0, 1))
    options = {**TRAIN, "ignore": ["amount"]}
    ldp.fit(old, **options, out="run", validation_fraction=0)
    both = pd.concat([old[1:], new])
    with pytest.raises(errors.DataError, match="earlier rows that have gone"):
        ldp.fit(both, **options, update="run")
    with pytest.warns(errors.DataWarning, match="missing"):
        result = ldp.fit(both, **options, update="run", allow="new-ids")
    assert result.report["new_rows"] == 500


def test_rows_that_are_much_alike_are_updated_at_one_epsilon():
    ldp.fit(old := alike(0), **TRAIN, **LEDGER, out="run")
    both = pd.concat([old, alike(1)])
    # The first row takes a new id, and leaves its own to a row that is unlike it.
    swapped = pd.concat([both, old[:1].assign(a=-5, b=-5)])
    swapped["id"] = ["other", *swapped.id[1:]]
    with pytest.raises(errors.DataError, match="earlier rows that have gone"):
        ldp.fit(swapped, **TRAIN, update="run")
    with pytest.raises(errors.BudgetExceededError):
        ldp.fit(both, **TRAIN, **LEDGER, update="run", allow="new-ids")
    ldp.fit(both, **TRAIN, **LEDGER, update="run")
    assert [release["ids"] for release in summary()["releases"]] == [500, 500]


def test_every_host_stores_as_often_as_the_leader(monkeypatch):
    stored, options = [], {**TRAIN, "noise_seed": 0, "validation_fraction": 0}
    monkeypatch.setattr(RunStore, "put", lambda _, name, arrays: stored.append(name))
    ldp.fit(cohort(0), **options, private_dir="first")
    by_the_leader, stored[:] = [*stored], []
    monkeypatch.setattr(hosts, "is_leader", lambda: False)
    ldp.fit(cohort(0), **options, private_dir="second")
    assert stored == by_the_leader and "released" in stored


def test_bags_that_lack_a_row_are_left_out(run):
    with pytest.warns(
        errors.DataWarning, match="1 rows of the earlier run are missing"
    ):
        result = ldp.fit(
            pd.concat([cohort(0)[1:], cohort(1)]), **TRAIN, update=run, noise_seed=0
        )
    assert 450 < result.report["chosen"]["stages"][0]["rows"] < 500


def test_an_update_that_would_release_a_label_twice_is_refused(run):
    old = cohort(0)
    renamed = old.assign(id=np.r_[old.id[:100], cohort(2).id[100:]])
    one_renamed = old.assign(id=["other", *old.id[1:]])
    cases = {
        "other ids now": (renamed, {}),
        "as happens to row numbers": (pd.concat([one_renamed, cohort(1)]), {}),
        "have other ids": (pd.concat([one_renamed, cohort(1)]).drop(columns="b"), {}),
        "there again": (pd.concat([old, renamed[100:150], cohort(1)]), {}),
        "earlier rows too": (pd.concat([old[:1], cohort(1)]), {}),
        "No id is among": (cohort(1), {}),
        "no row that": (old, {}),
        "needs the epsilon": (pd.concat([old, cohort(1)]), {"epsilon": 2}),
        "needs the labels": (pd.concat([old, cohort(1)]), {"classes": [1, 0]}),
        "cannot be updated": (old, {"update": "nowhere"}),
    }
    for cause, (table, options) in cases.items():
        with pytest.raises(errors.LabelDPError, match=cause):
            ldp.fit(table, **TRAIN | {"update": run, "out": "next"} | options)
    assert not Path("next.private").exists()


@pytest.mark.parametrize(
    "name", ["cluster_counts", "staged_counts", "staged_sums", "two_part"]
)
def test_a_method_adds_new_rows_to_what_it_released(name):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 2)).astype(np.float32)
    y = (x[:, 0] + rng.normal(0, 0.5, 3000) > 1).astype(int)
    kind = {"num_classes": 2} if "counts" in name else {"range": (0, 1)}
    method, learner = getattr(ldp.methods, name), ldp.learners.linear()
    labels = ldp.PrivateLabels(y, jax.random.key(1))
    common = jax.random.key(0), labels, x, learner
    first = method(*common, epsilon=1.0, rows=np.arange(1500), **kind)
    second = method(*common, epsilon=1.0, earlier=first.released, **kind)
    assert (
        labels.guarantee().epsilon == pytest.approx(1)
        and labels.guarantee().epsilon <= 1
    )
    assert sorted(second.targets.rows) == [*range(3000)]
    means = (
        special.softmax(second.logits(x), 1)[:, 1]
        if "counts" in name
        else second.predict(x)
    )
    assert means.mean() == pytest.approx(y.mean(), abs=0.03)
