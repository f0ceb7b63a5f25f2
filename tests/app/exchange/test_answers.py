"""The holder of the labels trusts nothing in a request."""

import dataclasses
import functools
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from scipy import stats

import labeldp_jax as ldp
from labeldp_jax import errors, storage
from labeldp_jax.app.exchange.messages import Answer, Query, Request
from labeldp_jax.data.tables import labels

POST = Path("post")
TWO, RANGE = {"classes": [0, 1]}, {"range": [0.0, 1.0]}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def query(ids, bags=None, epsilon=1.0, kind="counts", **changes):
    hashes = labels.identifiers(pa.chunked_array([[*ids]]), "id")
    bags = np.zeros(len(hashes)) if bags is None else np.asarray(bags)
    order = np.argsort(hashes)
    lows = np.zeros(int(bags.max()) + 1)
    asked = Query(kind, epsilon, hashes[order], bags[order].astype(np.int32), lows)
    return dataclasses.replace(asked, **changes)


def answered(*queries, table=None, space=TWO, **options):
    """Returns the release of each query."""
    table = table or {"id": [*range(100)], "y": [0, 1] * 50}
    request = Request(space, queries)
    request.write(POST)
    options = {"id": "id", "ledger": "ledger.json", "budget": 1, **space} | options
    try:
        (done,) = ldp.answer(POST, table, **options)
        return [Answer.read(done.path).releases[request.digest_of(q)] for q in queries]
    finally:
        shutil.rmtree(POST)


def spent():
    return storage.read_json(Path("ledger.json"), "ledger")["spent"]["epsilon"]


def test_the_same_request_gets_the_same_answer_whatever_has_changed():
    asked = query(range(100), range(100))
    (first,) = answered(asked)
    (again,) = answered(asked, table={"id": [7], "y": [0]})
    assert (first == again).all() and spent() == 1


def test_a_row_of_totals_is_found_in_a_table_of_several_parts():
    amounts = np.arange(1, 41) / 100
    Path("parts").mkdir()
    for part, y in enumerate([amounts[:20], [*amounts[20:], amounts.sum()]]):
        table = pa.table({"id": 20 * part + np.arange(len(y)), "y": y})
        parquet.write_table(table, f"parts/{part}.parquet")
    asked = query(range(41))
    with pytest.raises(errors.DataError, match="row 41 is the sum"):
        answered(asked, table="parts", space=RANGE)


def test_a_lost_answer_is_not_drawn_again():
    answered(asked := query(range(100)))
    shutil.rmtree("ledger.json.answers")
    with pytest.raises(errors.StorageError, match="drawn"):
        answered(asked)


@pytest.mark.parametrize(
    "second",
    [
        [query(range(50), np.arange(50) % 2, 0.6)],
        [query([49], epsilon=0.5)],
        [query(range(49, 100), epsilon=0.5)],
        [query(range(50, 60), epsilon=0.6), query([59], epsilon=0.6)],
        [query([99], epsilon=1e4)],
    ],
    ids=["other bags", "a bag of one", "one id again", "two queries", "a huge epsilon"],
)
def test_no_id_pays_more_than_the_budget(second):
    answered(query(range(50), epsilon=0.6))
    with pytest.raises(errors.BudgetExceededError):
        answered(*second)
    answered(query(range(50, 100)), query(range(50), epsilon=0.4))
    assert spent() == 1


def test_a_person_pays_for_each_of_their_rows():
    table = {"id": [*range(6)], "y": [0, 1] * 3, "who": [*"aaabbc"]}
    options = {"table": table, "group": "who"}
    answered(query([0, 1, 3], epsilon=0.4), **options)
    assert spent() == pytest.approx(0.8)
    with pytest.raises(errors.BudgetExceededError):
        answered(query([2], epsilon=0.4), **options)
    with pytest.raises(errors.SettingsError, match="for each user-labels"):
        answered(query([5], epsilon=0.1), table=table)
    answered(query([4, 5], epsilon=0.6), **options)
    assert spent() == pytest.approx(1)


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        (query([1, 2, 1], [0, 1, 2]), "an id twice"),
        (query([1, 2], [0, -1], lows=np.zeros(1)), "numbers its bags"),
        (query([1], [10**6]), "numbers its bags"),
        (query([1], epsilon=-1.0), "no usable number"),
        (query([1], epsilon=float("inf")), "damaged"),
        (query([1], kind="sums"), "do not have"),
        (query([1], kind="labels"), "do not have"),
        (query([1], lows=np.zeros(1, np.float32)), "wrong type"),
        (query([100]), "1 of the 1 ids .* --absent"),
    ],
)
def test_a_faulty_request_is_refused_and_costs_nothing(asked, cause):
    with pytest.raises(errors.LabelDPError, match=cause):
        answered(asked)
    assert not Path("ledger.json").exists()


def test_the_labels_must_be_those_of_the_request():
    with pytest.raises(errors.SettingsError, match="Agree on them"):
        answered(query([1]), classes=3)
    with pytest.raises(errors.SettingsError, match="Agree on them"):
        answered(query([1], kind="sums"), space=RANGE, range=(0, 2))


@pytest.mark.parametrize(("low", "width"), [(0.0, 1e-300), (-1e300, 1.0), (0.0, 1e4)])
@pytest.mark.parametrize("kind", ["sums", "sums of squares", "sums of signs"])
def test_no_interval_lets_a_label_move_a_sum_by_more_than_one(kind, low, width):
    asked = query([1], kind=kind, lows=np.array([low]), width=width)
    sums = [
        answered(
            asked,
            table={"id": [1], "y": [y]},
            space=RANGE,
            ledger=f"{y}.json",
            noise_seed=0,
        )
        for y in (0, 1)
    ]
    assert abs(sums[0][0] - sums[1][0]) <= 1


@pytest.mark.parametrize(
    ("kind", "space", "decay"),
    [
        ("counts", TWO, 1),
        ("counts", {"classes": [0, 1, 2]}, 0.5),
        ("counts above zero", RANGE, 1),
    ],
)
def test_counts_have_the_noise_of_the_epsilon_that_is_charged(kind, space, decay):
    table = {"id": [*range(3000)], "y": [1] * 3000}
    asked = query(range(3000), range(3000), kind=kind)
    (counts,) = answered(asked, table=table, space=space, noise_seed=0)
    observed = np.bincount(np.clip(counts[:, 1] - 1, -3, 3) + 3)

    def fit_to(rate):
        ends = np.r_[0, stats.dlaplace(rate).cdf(np.arange(-3, 3)), 1]
        return stats.chisquare(observed, 3000 * np.diff(ends)).pvalue

    assert spent() == 1 and fit_to(decay) > 0.01 > 1e-3 > fit_to(1.2 * decay)


@pytest.mark.parametrize(("kind", "space"), [("counts", TWO), ("sums", RANGE)])
def test_an_attack_on_bags_of_one_finds_the_stated_epsilon_and_no_more(kind, space):
    y = np.arange(8000) % 2
    table = {"id": [*range(8000)], "y": y}
    asked = query(range(8000), range(8000), kind=kind)
    (release,) = answered(asked, table=table, space=space, noise_seed=0)
    is_flagged = release.reshape(8000, -1)[:, -1] >= 1
    found = np.log(is_flagged[y == 1].mean() / is_flagged[y == 0].mean())
    assert found == pytest.approx(1, abs=0.08)


def test_who_is_in_the_table_changes_nothing_but_the_noisy_counts(monkeypatch, capsys):
    monkeypatch.setattr(
        ldp.mechanisms.BinaryCounts,
        "release",
        lambda self, *_: np.ones((2, 2), np.int32),
    )
    request, seen = Request(TWO, (query(range(10), np.arange(10) % 2),)), []
    for place, buyers in enumerate(["", "3\n", "500\n9\n4\n"]):
        (table := Path(f"{place}.csv")).write_text(f"id\n{buyers}")
        request.write(folder := Path(f"post{place}"))
        options = {"id": "id", "absent": 0, "ledger": f"{place}.json", "budget": 1}
        (done,) = ldp.answer(folder, table, **TWO, **options)
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        seen.append((files, done.guarantee, done.balance, capsys.readouterr()))
    assert seen == [seen[0]] * 3


def test_nothing_private_may_lie_in_the_folder_that_is_passed():
    with pytest.raises(errors.StorageError, match="shared"):
        answered(query([1]), ledger=POST / "ledger.json")
    with pytest.raises(errors.SettingsError, match="Give the person as --id"):
        answered(query([1]), absent=0, group="who")


@pytest.mark.parametrize(
    ("kind", "classes"), [("counts", 2), ("counts", 3), ("sums", 1)]
)
def test_the_mechanism_of_a_query_passes_its_audit(kind, classes):
    mechanism = query(range(4), kind=kind).mechanism(classes)
    found = ldp.audit.mechanism(mechanism, trials=4000, key=jax.random.key(0))
    assert not found.violated and found.epsilon_lower_bound > 0.5


@pytest.mark.parametrize("order", [(None, 0), (0, None)])
def test_answers_that_hide_presence_share_no_ledger_with_others(order):
    answered(query([1], epsilon=0.1), absent=order[0])
    for asked in (1, 2):
        with pytest.raises(errors.SettingsError, match="a ledger of their own"):
            answered(query([asked], epsilon=0.2), absent=order[1])


def test_no_other_command_publishes_the_total_of_a_ledger_that_hides_presence():
    answered(query([1], epsilon=0.1), absent=0)
    table = {"id": [1, 2], "score": [0.2, 0.7], "label": [0, 1]}
    options = {"classes": 2, "epsilon": 0.1, "id": "id", "ledger": "ledger.json"}
    for command in (ldp.fit, ldp.randomize, functools.partial(ldp.evaluate, "score")):
        with pytest.raises(errors.SettingsError, match="a ledger of their own"):
            command(pa.table(table), **options)
    answered(query([2], epsilon=0.2), absent=0)
    assert spent() == 0.2


@pytest.mark.parametrize(
    ("first", "second"), [("bought", "returned"), ("label", "target")]
)
def test_the_same_bags_of_another_column_get_its_own_counts(first, second):
    table = {"id": [*range(4)], first: [1, 1, 1, 0], second: [1, 0, 0, 0]}
    asked = query(range(4), epsilon=50.0)
    counts = [
        answered(asked, table=table, label=label, budget=100)[0].tolist()
        for label in (first, second, first, second)
    ]
    assert counts == [[[1, 3]], [[3, 1]]] * 2 and spent() == 100


def test_columns_that_are_found_by_their_names_get_their_own_counts():
    asked, ids = query(range(4), epsilon=50.0), [*range(4)]
    (first,) = answered(asked, table={"id": ids, "label": [1, 1, 1, 0]}, budget=100)
    (second,) = answered(asked, table={"id": ids, "target": [1, 0, 0, 0]}, budget=100)
    assert (first.tolist(), second.tolist()) == ([[1, 3]], [[3, 1]])


def test_a_repeated_answer_does_not_make_presence_a_secret_afterwards():
    answered(asked := query(range(100)))
    (page,) = Path().glob("ledger.json.*.md")
    before = page.read_text()
    answered(asked, absent=0)
    assert page.read_text() == before


def scored_twice(label, **options):
    """Returns a table whose halves were scored at 0.5. `label` decides who paid for the second."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"id": [*range(1000)], "a": rng.random(1000), "y": [0, 1] * 500}
    )
    rows["who"] = rows.id
    # A new row has the features of an old one. Its amount says whether it looks the same.
    twin = rows[:1].assign(id=1000, y=label)
    book = {"classes": 2, "id": "id", "ledger": "ledger.json", "budget": 1.25}
    for table in (rows[:500], pd.concat([rows[500:], twin])):
        table = table.assign(amount=9 * table.y, b=table.a)
        ldp.evaluate("a", table, epsilon=0.5, **book, **options)
    return {name: rows[name].tolist() for name in ("id", "y", "who")}


@pytest.mark.parametrize("label", [0, 1])
def test_no_label_decides_a_refusal_through_an_ignored_column(label):
    table = scored_twice(label)
    assert spent() == (0.5 if label else 1)
    with pytest.raises(errors.BudgetExceededError):
        answered(query([5], epsilon=0.5), table=table, budget=1.25)
    second_half = {name: column[500:] for name, column in table.items()}
    with pytest.raises(errors.DataError, match="No id in the table"):
        answered(query([505], epsilon=0.25), table=second_half, budget=1.25)
    answered(query([5], epsilon=0.25), table=table, budget=1.25)


@pytest.mark.parametrize("label", [0, 1])
def test_no_label_decides_a_refusal_through_a_changed_person(label):
    table = scored_twice(label, group="who")
    table["who"][505] = 2000
    options = {"table": table, "budget": 1.25, "group": "who"}
    answered(query([505], epsilon=0.25), **options)
    with pytest.raises(errors.BudgetExceededError):
        answered(query([6], epsilon=0.25), **options)


@pytest.mark.parametrize("buyers", [0, 1])
def test_a_repeated_request_does_not_tell_whether_the_table_is_empty(buyers):
    asked = query(range(4))
    (first,) = answered(asked, table={"id": [0], "label": [1]}, absent=0)
    Path("buyers.csv").write_text("id,target\n" + "2,1\n" * buyers)
    (again,) = answered(asked, table="buyers.csv", absent=0)
    assert (first == again).all() and spent() == 1


def test_a_table_whose_label_is_not_named_is_not_taken_for_a_list_of_buyers():
    with pytest.raises(errors.DataError, match="--label"):
        answered(query([1]), table={"id": [1, 2], "bought": [0, 1]}, absent=0)


def test_the_ledger_knows_a_secret_column_that_was_found_by_its_name():
    answered(query([1]))
    table = pa.table({"y": [0, 0], "other": [0, 1]})
    with pytest.raises(errors.DataError, match="'y' is a secret"):
        ldp.randomize(table, "other", classes=2, epsilon=1, ledger="ledger.json")


def test_the_same_labels_under_other_ids_are_not_taken_for_new():
    answered(query(range(100)))
    renamed = {"id": [*range(100, 200)], "y": [0, 1] * 50}
    with pytest.raises(errors.DataError, match="--allow new-ids"):
        answered(query(range(100, 200)), table=renamed)


def test_a_faulty_request_holds_up_no_other():
    Request("labels", (query([1], kind="sums"),)).write(POST)
    Request(TWO, (query([1], epsilon=2.0),)).write(POST)
    sound = Request(TWO, (query([1]),))
    sound.write(POST)
    with pytest.raises(errors.LabelDPError) as refusal:
        ldp.answer(
            POST, {"id": [1], "y": [0]}, id="id", ledger="l.json", budget=1, **TWO
        )
    assert sound.path(POST, "answer").exists()
    for part in (
        "lacks some of its parts",
        "past its budget",
        "Send back post/answer-",
    ):
        assert part in str(refusal.value)
