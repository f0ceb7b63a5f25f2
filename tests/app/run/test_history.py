"""What has been released is remembered, with or without a ledger."""

import shutil
import stat
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import labeldp_jax as ldp
from labeldp_jax import errors, storage
from labeldp_jax.app.run import history
from labeldp_jax.cli import main

pytestmark = pytest.mark.usefixtures("seeded_secret_keys")
SAMPLES = Path(__file__).parents[2] / "samples"


def people(rows=1000, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": rng.permutation(rows) + seed * 10**6,
            "x": rng.normal(size=rows),
            "age": rng.integers(18, 90, rows),
            "town": rng.choice([*"abc"], rows),
            "label": rng.integers(2, size=rows),
        }
    )


def export(table, **options):
    return ldp.randomize(table, **{"classes": 2, "epsilon": 1} | options)


def by_id(release):
    return release.table.to_pandas().set_index("id").label.sort_index()


@pytest.mark.parametrize(
    "options", [{}, {"group": "age", "max_rows_per_group": 3}, {"drop": ["x"]}]
)
def test_the_same_table_gets_the_same_noisy_labels(options, tmp_path):
    people().to_parquet(tmp_path / "people.parquet")
    first = export(people(), **options)
    again = export(tmp_path / "people.parquet", **options)
    assert by_id(first).equals(by_id(again))
    assert (first.reused, again.reused) == (0, first.manifest.rows)
    fresh = export(people(), allow=["second-release"], **options)
    assert (
        not by_id(first).equals(by_id(fresh)) and "`second-release`" in fresh.statement
    )


def shuffled(table):
    return table.sample(frac=1, random_state=0)


CHANGES = {
    "reordered": shuffled,
    "a part": lambda t: shuffled(t)[:100],
    "rows added": lambda t: shuffled(pd.concat([t, people(5000, 1)])),
    "a column added": lambda t: shuffled(t.assign(z=1)),
    "a column dropped": lambda t: shuffled(t.drop(columns="x")),
    "new ids": lambda t: shuffled(t).assign(id=range(len(t))),
    "the label renamed": lambda t: shuffled(t).rename(columns={"label": "y"}),
    "one label changed": lambda t: t.assign(label=t.label ^ (t.index == 7)),
    "other features": lambda t: t[["label"]].assign(z=t.x * 2),
}


@pytest.mark.parametrize("name", CHANGES)
def test_any_other_export_of_the_labels_is_refused(name, tmp_path):
    export(people())
    with pytest.raises(errors.BudgetExceededError, match="handed over on 2"):
        export(CHANGES[name](people()), out=tmp_path / "out.csv")
    assert not [*tmp_path.iterdir()]


def test_other_noise_is_refused_and_other_people_are_not():
    export(people())
    with pytest.raises(errors.BudgetExceededError, match="at epsilon 1"):
        export(people(), epsilon=2)
    assert export(people(seed=1)).reused == 0


def test_rows_that_are_alike_are_known_by_their_counts():
    alike = people()[["town", "label"]]
    export(alike)
    with pytest.raises(errors.BudgetExceededError):
        export(shuffled(pd.concat([alike, people(200, 1)[["town", "label"]]])))
    assert export(people(300, 2)[["town", "label"]]).reused == 0


def test_a_ledger_permits_what_it_counts_and_no_more(tmp_path):
    ledger = {"ledger": tmp_path / "a.json", "budget": 3}
    first, second = (export(people(), **ledger) for _ in range(2))
    assert not by_id(first).equals(by_id(second)) and "epsilon 2 of 3" in second.balance
    (tmp_path / "a.json").unlink()
    with pytest.raises(errors.BudgetExceededError, match="handed over"):
        export(people(), epsilon=0.5, **ledger)


def test_a_new_ledger_takes_over_the_noisy_labels_of_the_same_table(tmp_path):
    first = by_id(export(people()))
    ledger = {"id": "id", "ledger": tmp_path / "a.json", "budget": 1}
    assert by_id(export(people(), **ledger)).equals(first)
    grown = export(pd.concat([people(), people(500, 1)]), **ledger)
    assert by_id(grown)[first.index].equals(first) and grown.reused == 1000


def test_an_export_that_cannot_be_written_is_charged_once(tmp_path, monkeypatch):
    options = {"ledger": tmp_path / "a.json", "budget": 1, "out": tmp_path / "out.csv"}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("labeldp_jax.data.tables.writing.write", lambda *_: 1 / 0)
        export(people(), **options)
    assert "epsilon 1 of 1" in export(people(), **options).balance


@pytest.mark.parametrize("deleted", [0, 500, 995])
@pytest.mark.parametrize("columns", [["x", "age", "town"], ["age", "town"]])
def test_row_numbers_that_have_shifted_are_refused(deleted, columns, tmp_path):
    ledger = {"id": "index", "ledger": tmp_path / "a.json", "budget": 1}
    table = people()[[*columns, "label"]]
    export(table.reset_index(), **ledger)
    with pytest.raises(errors.DataError, match="other ids now"):
        export(table.drop(deleted).reset_index(drop=True).reset_index(), **ledger)
    assert export(table.drop(deleted).reset_index(), **ledger).reused == 999


def test_rows_may_change_come_and_go_under_stable_ids(tmp_path):
    ledger = {"id": "id", "ledger": tmp_path / "a.json", "budget": 1}
    export(people(), **ledger)
    older = people()[300:].assign(age=lambda t: t.age + 1)
    assert export(pd.concat([older, people(400, 1)]), **ledger).reused == 700
    assert export(people(400, 2), **ledger).reused == 0


def test_every_command_says_the_total(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    people().to_csv("a.csv", index=False)
    people(seed=1).to_csv("b.csv", index=False)
    commands = {
        "train --data a.csv --epsilon 1 --out run --model sparse-linear": "1 for each label, in 1",
        "randomize --data a.csv --epsilon 2 --out r.csv": "3 for each label, in 2",
        "randomize --data a.csv --epsilon 2 --out again.csv": "3 for each label, in 2",
        "evaluate run --data a.csv --epsilon 0.5": "3.5 for each label, in 3",
        "evaluate run --data b.csv --epsilon 0.5": "0.5 for each label, in 1",
    }
    for command, total in commands.items():
        assert main([*command.split(), "--classes", "2"]) == 0
        assert f"on this machine: epsilon {total} release" in capsys.readouterr().err
    assert main(["evaluate", "run", "--data", "r.csv"]) == 0
    assert (
        "nothing more; these labels were released at epsilon 2"
        in capsys.readouterr().err
    )


def test_a_total_counts_a_replaced_record_as_two_changes():
    added = ldp.Guarantee("record", "add-remove", 1.0, 1e-6, True)
    label = ldp.Guarantee("label", "replace-one", 0.5, 0.0, True)
    # Group privacy for two changes: (2 epsilon, (1 + e^epsilon) delta).
    assert history._total([added, label]).startswith("epsilon 2.5 at delta 3.719e-06")


def test_the_history_is_its_owners_alone():
    export(people())
    paths = [history.folder(), *(p for p in history.folder().rglob("*") if p.is_file())]
    assert len(paths) > 3
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths)


def test_without_a_history_no_table_goes_out_and_training_warns(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LABELDP_STATE", str(tmp_path / "file"))
    with pytest.raises(errors.StorageError, match="LABELDP_STATE"):
        export(people())
    with pytest.warns(UserWarning, match="LABELDP_STATE"):
        ldp.fit(people(), classes=2, epsilon=1, model="sparse-linear")


def test_a_ledger_knows_its_secret_columns_in_other_rows_too(tmp_path):
    ledger = {"ledger": tmp_path / "a.json", "budget": 5}
    export(people(), **ledger)
    others = people(seed=1)
    options = {"classes": [*"abc"], "epsilon": 1, **ledger}
    with pytest.raises(errors.DataError, match=r"'label' is a secret of a\.json"):
        ldp.fit(others, "town", **options)
    with pytest.warns(errors.PrivacyWarning, match="went out unprotected"):
        release = ldp.randomize(others, label="town", drop=["label"], **options)
    assert "went out unprotected" in release.statement


def test_a_stored_history_and_ledger_still_serve(tmp_path, monkeypatch):
    sample = shutil.copytree(SAMPLES / "v3-ledger", tmp_path / "sample")
    monkeypatch.setenv("LABELDP_STATE", str(sample))
    released = pd.read_csv(sample / "release.csv").set_index("id").label.sort_index()
    ledger = {"id": "id", "ledger": sample / "ledger.json"}
    table = pd.read_csv(sample / "data.csv")
    assert by_id(export(table)).equals(released)
    assert by_id(export(table[5:], **ledger)).equals(released.drop(table.id[:5]))
    with pytest.raises(errors.DataError, match="other ids now"):
        export(table.assign(id=table.id + 1000), **ledger)
    assert storage.read_json(sample / "ledger.json", "ledger")["spent"]["epsilon"] == 1


def test_an_older_series_refuses_ids_that_are_all_new(tmp_path):
    sample = shutil.copytree(SAMPLES / "v1-table", tmp_path / "sample")
    table = pd.read_csv(sample / "data.csv").assign(
        id=lambda t: "new" + t.id.astype(str)
    )
    options = {
        "label": "ill",
        "classes": ["no", "yes"],
        "epsilon": 2,
        "mechanism": "laplace",
    }
    with pytest.raises(errors.DataError, match="No id is among"):
        ldp.randomize(table, id="id", ledger=sample / "ledger.json", **options)


def test_two_ledgers_cannot_each_draw_for_the_same_new_rows(tmp_path):
    first, second = ({"id": "id", "ledger": tmp_path / n, "budget": 1} for n in "ab")
    for ledger in (first, second):
        export(people()[:300], **ledger)
    grown = by_id(export(people()[:700], **first))
    with pytest.raises(errors.BudgetExceededError, match="handed over"):
        export(people(), **second)
    assert by_id(export(people()[:700])).equals(grown)


def test_a_series_counts_once_in_the_total(tmp_path, capsys):
    for rows in (300, 700, 1000, 1000):
        export(people()[:rows], id="id", ledger=tmp_path / "a", budget=1, progress=True)
    assert capsys.readouterr().err.count("epsilon 1 for each label, in 1 release") == 4


def log(month):
    table = people(seed=month)[["town", "label"]]
    seconds = np.random.default_rng(month).choice(10**6, len(table), replace=False)
    return table.assign(
        time=pd.Timestamp(2024, month, 1) + pd.to_timedelta(seconds, "s")
    )


def test_times_tell_rows_apart(tmp_path):
    export(log(1))
    shuffled(log(1).query("town == 'a'")).to_csv(tmp_path / "part.csv", index=False)
    with pytest.raises(errors.BudgetExceededError):
        export(tmp_path / "part.csv")
    assert export(log(2)).reused == 0


@pytest.mark.parametrize(
    "table",
    [
        log(1)[["time", "label"]],
        people()[["label"]].assign(v=[[x] for x in people().x]),
    ],
)
def test_shifted_row_numbers_are_seen_by_times_and_lists(table, tmp_path):
    ledger = {"id": "index", "ledger": tmp_path / "a.json", "budget": 1}
    export(table.reset_index(), **ledger)
    with pytest.raises(errors.DataError, match="other ids now"):
        export(table[1:].reset_index(drop=True).reset_index(), **ledger)


def test_unrelated_tables_may_share_their_ids_and_their_labels_name():
    export(people()[["x", "label"]].reset_index())
    assert export(people(seed=1)[["age", "label"]].reset_index()).reused == 0


def test_a_secret_that_went_out_as_a_feature_gets_a_warning():
    export(people())
    with pytest.warns(errors.PrivacyWarning, match="went out unprotected"):
        export(people(), label="town", classes=[*"abc"], drop=["label"])


def test_a_small_table_is_known_by_its_labels_alone():
    export(people(60))
    with pytest.raises(errors.BudgetExceededError):
        export(people(60, 1).assign(label=people(60).label))


def alike(rows, seed=0):
    return people(2000, seed).assign(x=lambda t: t.x > 0, age=lambda t: t.age % 4)[
        :rows
    ]


def renumbered(table):
    return table.assign(id=range(len(table)))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (people(), people().assign(id=lambda t: t.id + 5000, x=0.0, age=1)),
        (alike(800), alike(2000).assign(id=lambda t: t.id + 5000)),
        (people(), renumbered(people(seed=1))),
        (renumbered(alike(1000)), renumbered(alike(1000)[150:])),
    ],
    ids=["new ids and cells", "new ids of rows alike", "other people", "a long shift"],
)
def test_ids_that_cannot_be_checked_are_refused(first, second, tmp_path):
    ledger = {"id": "id", "ledger": tmp_path / "a.json", "budget": 1}
    export(first, **ledger)
    with pytest.raises(errors.DataError, match="--allow new-ids"):
        export(second, **ledger)


def test_a_series_does_not_count_an_export_with_other_noise(tmp_path):
    first, second = ({"ledger": tmp_path / name, "budget": 2} for name in "ab")
    export(people()[:800], id="id", **first)
    export(people(), **first)
    export(people()[:800], id="id", **second)
    with pytest.raises(errors.BudgetExceededError, match="handed over"):
        export(people(), id="id", **second)


def test_a_series_that_draws_again_adds_to_the_total(tmp_path, capsys):
    first, second = ({"ledger": tmp_path / name, "budget": 2} for name in "ab")
    export(people()[:800], id="id", **first)
    export(people()[:800], **second)
    assert "2 of 2" in export(people(), id="id", progress=True, **second).balance
    assert "epsilon 2 for each label, in 2 releases" in capsys.readouterr().err
