import concurrent.futures
import csv
import json
import math

import numpy as np
import pandas as pd
import pytest
from helpers import chacha_key, p_value
from pyarrow import parquet
from scipy import stats

import labeldp_jax as ldp
from labeldp_jax import errors, randomness, storage
from labeldp_jax.app.run.ledger_file import LedgerFile
from labeldp_jax.data.tables import writing

CLASSES = ["no", "yes", "=maybe"]


def people(rows=600):
    """Sorted by label, with ids that do not show it."""
    rng = np.random.default_rng(0)
    label = np.sort(rng.integers(3, size=rows))
    ids = rng.permutation(rows)
    return pd.DataFrame(
        {
            "id": ids,
            "x": 3 * label + rng.normal(size=rows),
            "ill": np.array(CLASSES)[label],
            "person": ids // 4,
        }
    )


def randomize(table, **options):
    return ldp.randomize(
        table, **{"label": "ill", "classes": CLASSES, "epsilon": 1.0} | options
    )


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def seeded(monkeypatch):
    key = chacha_key(0)
    monkeypatch.setattr(randomness.keys, "secret_key", lambda: key)


def test_rr_has_its_law_in_every_batch_and_the_order_is_lost(seeded, monkeypatch):
    monkeypatch.setattr(writing, "ROWS_PER_BATCH", 10_000)
    table = people(30_000)
    release = randomize(table)
    out = release.table.to_pandas().merge(table, on="id", suffixes=("", "_true"))
    offsets = (out.ill.map(CLASSES.index) - out.ill_true.map(CLASSES.index)).astype(
        int
    ) % 3
    assert (
        p_value(offsets, np.exp([1, 0, 0]))
        > 1e-3
        > 1e-5
        > p_value(offsets, np.exp([1.1, 0, 0]))
    )
    assert release.manifest.expected_changed == pytest.approx(2 / (math.e + 2))
    assert release.guarantee == ldp.Guarantee("label", "replace-one", 1, 0, True)
    assert (
        abs(stats.spearmanr(out.index, out.ill_true.map(CLASSES.index).astype(int))[0])
        < 0.02
    )
    in_order = offsets.set_axis(out.id)[table.id].to_numpy().reshape(3, -1)
    assert np.mean(in_order[0] == in_order[1]) < 0.5  # No batch reuses a key.


def test_other_cells_are_unchanged_and_the_labels_spelling_is_gone(tmp_path):
    rows = [
        ["note", "ill", "pay"],
        ['a;"b"\nc', " YES", "1,50"],
        ["=1+1", "=MAYBE", " 007 "],
        ["", "", "é"],
    ]
    with open("in.csv", "w", newline="", encoding="utf8") as file:  # noqa: PTH123
        csv.writer(file, delimiter=";").writerows(rows)
    with pytest.warns(errors.PrivacyWarning, match="practically unchanged"):
        randomize(
            "in.csv", epsilon=40, out="out.csv", keep_order=True, allow_unlabelled=True
        )
    rows[1][1], rows[2][:2] = "yes", ["'=1+1", "'=maybe"]
    with (tmp_path / "out.csv").open(newline="", encoding="utf8") as file:
        assert list(csv.reader(file, delimiter=";")) == rows
    with pytest.raises(errors.StorageError, match="exists"):
        randomize("in.csv", out="out.csv")
    with pytest.raises(errors.StorageError, match="exists") as refusal:
        randomize("in.csv", out="in.csv")
    assert "hand" not in str(refusal.value).lower()


@pytest.mark.parametrize("out", ["out.csv.gz", "out.parquet"])
def test_with_the_release_fixed_no_byte_depends_on_the_labels(
    tmp_path, monkeypatch, seeded, out
):
    monkeypatch.setattr(
        ldp.mechanisms,
        "randomize_rows",
        lambda _, key, labels: np.arange(len(labels)) % 3,
    )
    table, written = people(), []
    for name, labels in [("a", table.ill), ("b", "  NO")]:
        table.assign(ill=labels).astype({"ill": "category"}).set_axis(
            table.id
        ).to_parquet("data.parquet")
        randomize("data.parquet", out=tmp_path / name / out, allow=["second-release"])
        written.append(
            [path.read_bytes() for path in sorted((tmp_path / name).iterdir())]
        )
    assert written[0] == written[1] and len(written[0]) == 3
    if out == "out.parquet":
        assert parquet.read_schema(tmp_path / "a" / out).names == [*table]


def test_a_row_counter_is_refused_and_can_be_dropped():
    table = people().assign(row=range(600))
    with pytest.raises(errors.DataError, match="'row' numbers the rows"):
        randomize(table)
    assert randomize(table, drop=["Row"]).unprotected == ["id", "x", "person"]


@pytest.mark.parametrize("mechanism", ["rr", "subset", "laplace"])
def test_a_partner_filters_joins_and_trains_without_noise(
    mechanism, monkeypatch, seeded
):
    table = people()
    release = randomize(table, epsilon=3.0, mechanism=mechanism, out="out.csv")
    theirs = pd.read_csv("out.csv").query("id % 5 > 0").assign(region="north")
    theirs[theirs.columns[::-1]].to_csv("out.csv", index=False)
    monkeypatch.setattr(ldp.mechanisms, "randomize_rows", None)
    result = ldp.fit(
        "out.csv",
        ignore=["id", "person", "region"],
        encoder="whiten",
        test=table.assign(x=table.x + 1e-3),
    )
    assert result.guarantee == release.guarantee
    assert [*result.report["columns"]] == ["x"]
    assert result.report["test_accuracy"] > 0.8


def test_laplace_states_how_often_another_class_comes_first(seeded):
    release = randomize(
        people(20_000).assign(ill="no"), mechanism="laplace", epsilon=2.0
    )
    cells = release.table.to_pandas()[release.manifest.columns].to_numpy()
    wins = (cells[:, 0] == cells.max(1)) / (cells == cells.max(1, keepdims=True)).sum(1)
    assert release.manifest.expected_changed == pytest.approx(1 - wins.mean(), abs=0.01)


def test_a_manifest_does_not_vouch_for_true_labels_or_another_epsilon(tmp_path, seeded):
    table = people().assign(ill="no")
    randomize(table, out="out.csv")
    with pytest.raises(errors.DataError, match="not the ones"):
        ldp.fit(table, manifest="out.csv.manifest.json")
    with pytest.raises(errors.SettingsError, match="released at epsilon 1"):
        ldp.fit("out.csv", manifest="out.csv.manifest.json", epsilon=0.5)
    path = tmp_path / "out.csv.manifest.json"
    path.write_text(path.read_text().replace('"epsilon": 1.0', '"epsilon": 0.1', 1))
    with pytest.raises(errors.StorageError, match="damaged"):
        ldp.fit("out.csv")


def test_noise_that_costs_more_than_the_manifest_states_is_never_drawn(monkeypatch):
    dearer = ldp.accounting.DpEvent(1.5)
    monkeypatch.setattr(ldp.mechanisms.RandomizedResponse, "event", dearer)
    monkeypatch.setattr(ldp.mechanisms, "randomize_rows", None)
    with pytest.raises(errors.BudgetExceededError, match=r"epsilon to 1\.5"):
        randomize(people())


def spent(tmp_path):
    return json.loads((tmp_path / "ledger").read_text())["spent"]["epsilon"]


def test_the_ledger_adds_up_both_commands_once_and_refuses_the_rest(tmp_path):
    table, options = (
        people(),
        {
            "classes": CLASSES,
            "epsilon": 1.5,
            "method": "rr",
            "epochs": 1,
            "ledger": "ledger",
        },
    )
    with pytest.raises(errors.StorageError, match="--budget"):
        randomize(table, ledger="ledger")
    randomize(table, ledger="ledger", budget=3)
    for _ in range(2):  # The second is a resume.
        ldp.fit(table, "ill", private_dir="private", **options)
    assert spent(tmp_path) == 2.5
    before = set(tmp_path.iterdir())
    with pytest.raises(errors.BudgetExceededError):
        randomize(table, ledger="ledger", out="more.csv")
    with pytest.raises(errors.BudgetExceededError):
        ldp.fit(table, "ill", out="more", **options)
    with pytest.raises(errors.SettingsError, match="cannot change"):
        randomize(table, ledger="ledger", budget=9)
    assert set(tmp_path.iterdir()) == before and spent(tmp_path) == 2.5


def test_writers_at_once_cannot_pass_the_budget(tmp_path):
    ledger_file = LedgerFile.at("ledger", 1.0)
    cost = ldp.Guarantee("label", "replace-one", 0.1, 0.0, True)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        tries = [
            pool.submit(ledger_file.charge, str(name), cost, {}) for name in range(30)
        ]
    assert sum(one.exception() is None for one in tries) == 10 and spent(tmp_path) == 1


def test_a_kill_before_the_file_is_whole_leaves_it_charged_and_unwritten(
    tmp_path, monkeypatch
):
    def die(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(writing, "_lines", die)
    with pytest.raises(KeyboardInterrupt):
        randomize(people(), ledger="ledger", budget=3, out="out.csv")
    assert spent(tmp_path) == 1 and not list(tmp_path.glob("*out*"))


def test_rows_with_an_id_keep_their_noisy_label_and_cost_nothing_more(tmp_path):
    table, options = people(), {"id": "id", "ledger": "ledger", "budget": 1}
    first = randomize(table[::2], **options).table.to_pandas()
    second = randomize(table.astype({"id": float}), **options)
    both = first.merge(second.table.to_pandas(), on="id")
    assert second.reused == len(both) == 300 and (both.ill_x == both.ill_y).all()
    assert spent(tmp_path) == 1
    with pytest.raises(errors.SettingsError, match="another mechanism"):
        randomize(table, mechanism="subset", **options)
    with pytest.raises(errors.DataError, match="same id"):
        randomize(pd.concat([table, table[:1]]), **options)
    with pytest.raises(errors.DataError, match="other ids now"):
        randomize(table.assign(id=table.id + 1000), **options)
    next(tmp_path.glob("ledger.*.safetensors")).unlink()
    with pytest.raises(errors.StorageError, match="released twice"):
        randomize(table, **options)


def test_a_persons_cap_holds_across_exports_and_divides_epsilon(seeded):
    table = people(40_000).assign(ill="no")
    options = {
        "id": "id",
        "group": "person",
        "max_rows_per_group": 2,
        "ledger": "ledger",
        "budget": 2,
        "epsilon": 2.0,
    }
    randomize(table.query("id % 4 == 0"), **options)
    release = randomize(table, **options)
    out = release.table.to_pandas().dropna()
    assert release.guarantee == ldp.Guarantee("user-labels", "replace-one", 2, 0, True)
    assert (
        set(out.groupby("person").size()) == {2} and (out.id % 4 == 0).sum() == 10_000
    )
    drawn = out.ill.map(CLASSES.index).astype(int)
    assert (
        p_value(drawn, np.exp([1, 0, 0]))
        > 1e-3
        > 1e-5
        > p_value(drawn, np.exp([1.1, 0, 0]))
    )
    with pytest.raises(errors.SettingsError, match="each user-labels"):
        randomize(table, ledger="ledger")


@pytest.mark.parametrize(
    ("options", "field", "expected", "delta"),
    [
        ({"method": "rr", "delta": 1e-5}, "epsilon", 1 / 3, 0),
        # 3.7306 is the noise for sensitivity 1 at (1, 1e-5): Balle and Wang's curve.
        (
            {"method": "label-sums", "delta": 1e-5, "validation_fraction": 0.1},
            "stddev",
            3.7306 * 3 * 2**0.5,
            1e-5,
        ),
    ],
)
def test_training_protects_all_of_a_persons_labels(
    tmp_path, options, field, expected, delta
):
    table = people()
    result = ldp.fit(
        table,
        "ill",
        classes=CLASSES,
        epsilon=1,
        group="person",
        max_rows_per_group=3,
        encoder="whiten",
        out="run",
        **options,
    )
    assert result.guarantee == ldp.Guarantee(
        "user-labels", "replace-one", 1, delta, True
    )
    assert result.report["chosen"]["mechanism"][field] == pytest.approx(
        expected, rel=1e-4
    )
    used = storage.read_arrays(tmp_path / "run.private/order.safetensors")["value"]
    assert (
        set(table.person[used].value_counts()) == {3} and result.report["rows"] == 450
    )
    assert [*result.report["columns"]] == ["id", "x"]
    np.testing.assert_array_equal(
        ldp.load("run").predict(table[["x", "id"]]), result.predict(table)
    )


def test_the_labels_cannot_stay_among_the_features():
    table = people()
    for labels in (
        table.ill,
        table.ill.map(CLASSES.index).to_numpy(int),
        table[["ill"]],
    ):
        with pytest.raises(errors.DataError, match="'ill' gives the labels away"):
            ldp.fit(table, labels, classes=CLASSES, epsilon=1)
