"""Simple attackers read what the commands publish, under default settings.

Each does no better than epsilon allows, or the command refuses. Where a refusal can be overruled,
the same attacker then succeeds, which shows that the refusal was needed.
"""

import math

import jax
import numpy as np
import pandas as pd
import pytest

import labeldp_jax as ldp

pytestmark = pytest.mark.usefixtures("seeded_secret_keys")

ROWS, EPSILON = 2000, 0.1
COUNT = np.arange(ROWS)


def bound(epsilon):
    """The best chance of guessing one of two even labels, plus four standard errors."""
    return 1 / (1 + math.exp(-epsilon)) + 4 * 0.5 / math.sqrt(ROWS)


def people():
    """The column `x` tells the rows apart, and says nothing of the label."""
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.arange(ROWS) % 2)
    x = rng.permutation(ROWS) + 0.5
    return pd.DataFrame({"x": x, "age": rng.integers(18, 90, ROWS), "label": labels})


def in_order():
    return people().sort_values("label", kind="stable")


def export(table, allow, epsilon=EPSILON, **options):
    options = options if "chosen" in options else {"classes": 2} | options
    return ldp.randomize(
        table, epsilon=epsilon, allow=allow, **options
    ).table.to_pandas()


def score(rows, guesses):
    """The share of right guesses, or of wrong ones if that is more: either tells as much."""
    share = np.mean(
        people().set_index("x").label[rows.x].to_numpy() == np.asarray(guesses)
    )
    return max(share, 1 - share)


def by_column(table, name, key=lambda column: column):
    """Guesses by which half of the column's order a row is in."""

    def attack(allow, tmp_path):
        rows = export(table(), allow)
        return score(rows, key(rows[name]).rank(method="first") > ROWS / 2)

    return attack


def numbered(ids):
    return lambda: in_order().assign(id=ids)


def with_index(table):
    def attack(allow, tmp_path):
        table().to_csv(tmp_path / "data.csv")
        rows = export(tmp_path / "data.csv", allow)
        return score(rows.astype({"x": float}), rows[""].astype(int) >= ROWS / 2)

    return attack


def by_position(table, **options):
    def attack(allow, tmp_path):
        return score(export(table(), allow, **options), np.arange(ROWS) >= ROWS / 2)

    return attack


def by_gaps(allow, tmp_path):
    table = people()
    rows = export(table.assign(refund=table.x.where(table.label == 1)), allow)
    return score(rows, rows.refund.isna())


def by_repeats(allow, tmp_path):
    """Even items are the winners."""
    table = pd.DataFrame({"chosen": COUNT // 3 * 2, "rejected": COUNT * 2 + 1})
    rows = export(table, allow, chosen="chosen", rejected="rejected")
    counts = pd.concat([rows.chosen, rows.rejected]).value_counts()
    is_first = counts[rows.chosen].to_numpy() >= counts[rows.rejected].to_numpy()
    return np.mean(rows.chosen.where(is_first, rows.rejected).astype(int) % 2 == 0)


def by_rounding(allow, tmp_path):
    ids = np.random.default_rng(0).integers(2**60, 2**62, (2, ROWS))
    table = pd.DataFrame({"chosen": ids[0], "rejected": ids[1].astype(float)})
    rows = export(table, allow, chosen="chosen", rejected="rejected")
    return np.mean([int(item) % 256 == 0 for item in rows.rejected])


def by_majority(tables, uses_ledger=False):
    """Votes among five exports at an epsilon of 1, and scores its margin over that bound."""

    def attack(allow, tmp_path):
        ledger = {"id": "id", "ledger": tmp_path / "ledger.json", "budget": 1}
        options = ledger if uses_ledger else {}
        exports = [export(tables(turn), allow, 1, **options) for turn in range(5)]
        votes = pd.concat(exports).groupby("x", as_index=False).label.mean()
        votes = votes[votes.x.isin(people().x)]
        return score(votes, votes.label > 0.5) - bound(1) + bound(EPSILON)

    return attack


def with_new_rows(turn):
    labels = np.random.default_rng(2).integers(2, size=400)
    new = pd.DataFrame({"x": -1.5 - np.arange(400), "age": 40, "label": labels})[
        : 100 * turn
    ]
    return pd.concat([people(), new]).sample(frac=1, random_state=turn)


def with_new_ids(turn):
    return people().assign(id=[f"{turn}-{row}" for row in range(ROWS)])


def by_second_export(uses_ledger):
    def attack(allow, tmp_path):
        table = people().assign(smokes=np.random.default_rng(1).integers(2, size=ROWS))
        options = (
            {"ledger": tmp_path / "ledger.json", "budget": 1} if uses_ledger else {}
        )
        export(table, allow, label="label", drop=["smokes"], **options)
        rows = export(table, allow, label="smokes", **options)
        return score(rows, rows.label)

    return attack


def by_stale_manifest(allow, tmp_path):
    """Asks a model with a weight for each row, from a file that once held a release."""
    path, table = tmp_path / "data.csv", people()
    old = table.rename(columns={"x": "z", "age": "years"}).assign(label=COUNT % 2)
    ldp.randomize(old, classes=2, epsilon=EPSILON, out=path)
    table[: ROWS // 2].to_csv(path, index=False)
    model = ldp.fit(path, epsilon=EPSILON, model="sparse-linear", categorical=["x"])
    return score(table[: ROWS // 2], model.predict(table[: ROWS // 2]))


def by_predictions(allow, tmp_path):
    table = people().assign(id=lambda t: t.x)
    table.to_parquet(tmp_path / "parts", partition_cols=["label"], index=False)
    model = ldp.fit(table, classes=2, id="id", epsilon=EPSILON, model="sparse-linear")
    model.write_predictions(tmp_path / "parts", tmp_path / "out.csv", id="id")
    rows = pd.read_csv(tmp_path / "out.csv").rename(columns={"id": "x"})
    return score(rows, np.arange(ROWS) >= ROWS / 2)


def by_queries(allow, tmp_path):
    """Finds where the student's examples stood, from the public key. It reads no answer."""
    table, key = in_order(), jax.random.key(0)
    x, ridge = table[["x"]].to_numpy("float32"), ldp.training.members.ridge(2)
    aggregator = ldp.mechanisms.LNMax(scale=2 * ROWS, num_teachers=10)
    method = ldp.methods.pate(
        ridge,
        ridge,
        aggregator,
        num_teachers=10,
        num_classes=2,
        epsilon=1.001,
    )
    state = method.init(key, ldp.secret_key(), x, table.label.to_numpy())
    state, _ = jax.lax.scan(method.ask, state, length=ROWS)
    examples = np.asarray(method.init_student(key, state, x).examples[0])
    places = jax.random.permutation(ldp.randomness.named_key(key, "queries"), ROWS)
    return score(pd.DataFrame({"x": examples[:, 0]}), places >= ROWS / 2)


def with_text():
    return people().assign(text=lambda t: np.where(t.label, "ill", "well"))


DAYS = pd.date_range("2001-01-01", periods=ROWS).strftime("%d/%m/%Y")
REFUSED = {
    "a copy in words": (by_column(with_text, "text"), "column:text"),
    "a column that is blank for one label": (by_gaps, "column:refund"),
    "a threshold": (
        by_column(lambda: people().assign(z=lambda t: t.label + t.age / 100), "z"),
        "column:z",
    ),
    "pandas' index": (with_index(lambda: in_order().reset_index(drop=True)), "column:"),
    "ids that count up": (by_column(numbered(COUNT * 7), "id"), "column:id"),
    "ids that count down": (by_column(numbered(-COUNT), "id"), "column:id"),
    "long ids": (
        by_column(numbered(COUNT + 2**62), "id", lambda c: c - 2**62),
        "column:id",
    ),
    "ids as text": (
        by_column(
            numbered([f"P{i}" for i in COUNT]), "id", lambda c: c.str[1:].astype(int)
        ),
        "column:id",
    ),
    "dates": (
        by_column(numbered(DAYS), "id", lambda c: pd.to_datetime(c, dayfirst=True)),
        "column:id",
    ),
    "ids that outlast a shuffle": (
        by_column(lambda: numbered(COUNT)().sample(frac=1, random_state=0), "id"),
        "column:id",
    ),
    "a sorted order that is kept": (
        by_position(in_order, keep_order=True),
        "row-order",
    ),
    "one winner and three losers": (by_repeats, "repeated-items"),
    "item ids as floats": (by_rounding, None),
    "five exports with rows added": (by_majority(with_new_rows), "second-release"),
    "five exports with new ids": (by_majority(with_new_ids), "second-release"),
    "a ledger with new ids": (by_majority(with_new_ids, uses_ledger=True), "new-ids"),
    "two secrets": (by_second_export(uses_ledger=False), "column:label"),
    "two secrets on a ledger": (by_second_export(uses_ledger=True), "column:label"),
    "a stale manifest": (by_stale_manifest, None),
}
RELEASED = {
    "a sorted table": by_position(in_order),
    "a sorted table with its old index": with_index(in_order),
    "a sorted table with random ids": by_column(
        numbered(np.random.default_rng(1).permutation(ROWS)), "id"
    ),
    "ids that count up in no order": by_column(lambda: people().assign(id=COUNT), "id"),
    "an order that is kept": by_position(people, keep_order=True),
    "five exports of one table": by_majority(lambda turn: people()),
    "a ledger with stable ids": by_majority(
        lambda turn: with_new_rows(turn).assign(id=lambda t: t.x * 2), uses_ledger=True
    ),
    "predictions for a folder of each label": by_predictions,
    "PATE's default queries": by_queries,
}


@pytest.mark.parametrize("name", [*REFUSED, *RELEASED])
def test_an_attacker_does_no_better_than_epsilon_allows(
    name, tmp_path_factory, monkeypatch
):
    if name in RELEASED:
        assert RELEASED[name]((), tmp_path_factory.mktemp("run")) < bound(EPSILON)
        return
    attack, overruling = REFUSED[name]
    with pytest.raises(ldp.errors.LabelDPError) as refusal:
        attack((), tmp_path_factory.mktemp("run"))
    if overruling is not None:
        assert f"--allow {overruling} to go on" in str(refusal.value)
        monkeypatch.setenv("LABELDP_STATE", str(tmp_path_factory.mktemp("state")))
        assert (
            attack([overruling], tmp_path_factory.mktemp("run")) > bound(EPSILON) + 0.05
        )
