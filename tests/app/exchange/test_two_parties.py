"""One party has the features and the other the labels, and only files pass between them."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import labeldp_jax as ldp
from labeldp_jax import cli, errors
from labeldp_jax.app.exchange import messages

pytestmark = pytest.mark.filterwarnings("ignore::labeldp_jax.errors.DataWarning")
CLASSES = {"classes": ["no", "yes"]}
QUICK = {"model": "sparse-linear"}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def people(rows, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"a": rng.normal(size=rows), "b": rng.normal(size=rows)})
    signal = table.a + rng.normal(0, 0.5, rows)
    return table.assign(
        id=[f"p{seed}-{n}" for n in rng.permutation(rows)],
        bought=np.where(signal > 0.5, "yes", "no"),
        spend=(40 + 15 * signal).clip(0, 100),
        rare=np.where(signal > 1.7, 60.0, 0.0),
    )


def exchanged(x, held, label, kind, *, out="run", holder=None, **options):
    """Runs both parties to the end, and returns the result with the number of rounds."""
    holder = {"ledger": "ledger.json", "budget": 1, "noise_seed": 0, **kind} | (
        holder or {}
    )
    options = {"id": "id", "epsilon": 1, **kind} | options
    for rounds in range(4):
        try:
            return ldp.fit(x, exchange="post", out=out, **options), rounds
        except errors.WaitingError:
            assert len(ldp.answer("post", held, label, id="id", **holder)) == 1
    raise AssertionError("It took more than three rounds.")


def test_the_commands_take_turns_and_learn(capsys):
    table = people(2000)
    table[["id", "a", "b"]].to_csv("features.csv", index=False)
    table.query("bought == 'yes'")[["id"]].to_csv("buyers.csv", index=False)
    train = "train --data features.csv --id id --classes no,yes --epsilon 1 --model sparse-linear"
    answer = "answer post --data buyers.csv --id id --classes yes,no --absent no"
    statuses = []
    while not statuses or statuses[-1] == 3:
        statuses.append(cli.main(f"{train} --exchange post --out run".split()))
        assert cli.main(f"{answer} --ledger spent.json --budget 1".split()) == 0
    assert statuses == [3, 3, 0]
    assert cli.main(["ledger", "spent.json"]) == 0
    said = capsys.readouterr()
    assert "labeldp: waiting: Send post/request-" in said.err
    assert "left:   epsilon 0, and 1 for ids that are new" in said.out
    assert "for 400 ids" in said.out and "for 1,600 ids" in said.out

    result, new = ldp.load("run"), people(1000, 1)
    assert np.mean(result.predict(new) == new.bought) > 0.82
    assert (
        str(result.guarantee) == "epsilon = 1, delta = 0 for each label (replace-one)"
    )
    assert "which of them share a bag" in " ".join(result.statement.split())
    theirs = " ".join(Path("spent.json.privacy-statement.md").read_text().split())
    assert "in the table at all" in theirs and "Who is in the data" not in theirs


@pytest.mark.parametrize(
    ("label", "method"), [("spend", "staged-sums"), ("rare", "two-part")]
)
def test_numbers_take_three_rounds(label, method):
    table, new = people(4000), people(2000, 1)
    result, rounds = exchanged(
        table[["id", "a", "b"]], table, label, {"range": (0, 100)}, **QUICK
    )
    assert (rounds, result.report["chosen"]["method"]) == (3, method)
    predicted = result.predict(new)
    assert predicted.mean() == pytest.approx(new[label].mean(), abs=1.5)
    assert np.corrcoef(predicted, new[label])[0, 1] > 0.5
    assert not result.guarantee.secret_noise


def test_images_are_known_by_their_files():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=150)
    Path("photos").mkdir()
    for place, label in enumerate(y):
        pixels = rng.integers(60, size=(8, 8)) + 90 * label
        Image.fromarray(pixels.astype(np.uint8)).save(f"photos/{place:03}.png")
    held = {"id": [f"{place:03}.png" for place in range(150)], "y": y}
    options = {"id": "file", "epsilon": 4, "encoder": "whiten", "holder": {"budget": 4}}
    result, rounds = exchanged("photos", held, "y", {"classes": 3}, **options)
    assert rounds == 1 and np.mean(result.predict("photos") == y) > 0.9


def test_a_request_tells_neither_the_order_of_the_rows_nor_a_feature():
    table = people(300)[["id", "a", "b"]]
    options = {"id": "id", "epsilon": 1, "noise_seed": 0, **CLASSES}
    for name, rows in (("first", table), ("second", table[::-1])):
        with pytest.raises(errors.WaitingError):
            ldp.fit(rows, exchange=name, out=f"{name}-run", **options)
    (first,), (second,) = (messages.unanswered(Path(n)) for n in ("first", "second"))
    assert first.read_bytes() == second.read_bytes()
    (query,) = messages.Request.read(first).queries
    firsts = np.unique(query.bags, return_index=True)[1]
    assert len(firsts) > 3 and (np.diff(firsts) > 0).all()
    assert not query.lows.any() and query.about == {
        "kind": "counts",
        "epsilon": 1,
        "width": 1,
    }


def test_a_finished_round_outlives_the_folder_of_the_exchange():
    table = people(500)
    first, _ = exchanged(table[["id", "a"]], table, "bought", CLASSES, **QUICK)
    for folder in ("post", "run"):
        shutil.rmtree(folder)
    again, rounds = exchanged(table[["id", "a"]], table, "bought", CLASSES, **QUICK)
    assert rounds == 0 and again.guarantee == first.guarantee
    np.testing.assert_allclose(again.predict_proba(table), first.predict_proba(table))


def test_an_update_asks_only_for_new_ids():
    old, new = people(600), people(400, 1)
    both = pd.concat([new, old])
    exchanged(old[["id", "a"]], old, "bought", CLASSES, **QUICK)
    result, rounds = exchanged(
        both[["id", "a"]], both, "bought", CLASSES, out="next", update="run", **QUICK
    )
    assert (rounds, result.report["new_rows"], result.guarantee.epsilon) == (1, 400, 1)
    assert sum(stage["rows"] for stage in result.report["chosen"]["stages"]) == 1000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"id": None}, "give --id"),
        ({"out": None}, "needs --out"),
        ({"y": "b"}, "other party's"),
        ({"method": "alibi"}, "needs the labels themselves"),
        ({"classes": None, "range": (0, 1), "weight": np.ones(100)}, "take no weight"),
        ({"mechanism": "rr"}, "takes no mechanism"),
        ({"ledger": "l.json", "budget": 1}, "takes no ledger"),
        ({"encoder": "none", "model": "mlp"}, "takes no encoder none"),
    ],
)
def test_what_cannot_be_asked_is_refused(options, message):
    usual = {"id": "id", "epsilon": 1, "out": "run", "exchange": "post", **CLASSES}
    with pytest.raises(errors.LabelDPError, match=message):
        ldp.fit(people(100)[["id", "a", "b"]], **usual | options)
    assert not [*Path().iterdir()]
