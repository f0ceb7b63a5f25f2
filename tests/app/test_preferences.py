"""Preferences: reward models, and a layout that must not leak."""

import json
import pickle
import re
from decimal import Decimal
from pathlib import Path

import flax.linen as nn
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from flax import nnx
from helpers import hold_releases, published
from pyarrow import parquet
from scipy import special

import labeldp_jax as ldp
from labeldp_jax import cli, errors
from labeldp_jax.data.tables import writing

WORDS = {"good": 2, "fine": 1, "plain": 0, "dull": -1, "bad": -2, "é": 0}
LAYOUT = {"chosen": "chosen", "rejected": "rejected"}
PAIR = {"y": "best", "pair": ("a", "b")}


def judged(rows=1000, seed=0):
    """The better of two texts mostly wins. A few are equal, or would run in a spreadsheet."""
    rng = np.random.default_rng(seed)
    words = rng.choice([*WORDS], (rows, 2, 5))
    rewards = np.vectorize(WORDS.get)(words).sum(-1)
    texts = np.apply_along_axis(lambda w: np.array(" ".join(w), object), -1, words)
    texts[:3, 1] = texts[:3, 0]
    texts[3:9, 0] = "=" + texts[3:9, 0]
    is_b = rng.random(rows) < special.expit(rewards[:, 1] - rewards[:, 0])
    table = pd.DataFrame(texts, columns=["a", "b"]).assign(
        best=np.where(is_b, "b", "a")
    )
    return table.assign(prompt=[f"question {n % 7}" for n in range(rows)])


def laid_out(table, is_b=None):
    is_b = table.best == "b" if is_b is None else is_b
    sides = {
        "chosen": table.a.mask(is_b, table.b),
        "rejected": table.b.mask(is_b, table.a),
    }
    return pd.DataFrame({"prompt": table.prompt, **sides})


TEST = judged(500, 1)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ldp, "setup", lambda: None)


@pytest.mark.parametrize(
    "options", [{}, {"encoder": "whiten"}, {"model": "mlp", "epochs": 4}], ids=str
)
def test_a_reward_model_treats_both_sides_alike(options):
    ldp.fit(judged(), **PAIR, epsilon=2, noise_seed=0, test=TEST, out="run", **options)
    result = ldp.load("run")
    chances = result.predict_proba(TEST)
    assert (
        result.predict_proba(TEST.assign(a=TEST.b, b=TEST.a))[:, ::-1] == chances
    ).all()
    accuracy = np.mean(result.predict(TEST) == TEST.best)
    assert 0.7 < accuracy == pytest.approx(result.report["test_accuracy"], abs=0.01)
    a, b = (result.reward(TEST[["prompt", side]]) for side in "ab")
    assert special.expit(b - a) == pytest.approx(chances[:, 1], abs=1e-4)
    applied = result.apply(result.params, result.features(TEST[:4]))
    assert np.exp(applied) == pytest.approx(chances[:4], abs=1e-4)


class Own(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(1)(nn.BatchNorm(use_running_average=not train)(x))


@pytest.mark.parametrize("model", [Own(), nnx.Linear(3, 1, rngs=nnx.Rngs(0))], ids=type)
def test_ones_own_network_learns_from_an_array_of_pairs(model):
    x = np.random.default_rng(0).normal(size=(1500, 2, 3)).astype(np.float32)
    y = x[..., 0].argmax(1)
    options = {"epochs": 10, "learning_rate": 0.03, "noise_seed": 0, "out": "run"}
    ldp.fit(x, y, pair=True, epsilon=2, model=model, **options)
    result = ldp.load("run", model=model)
    assert np.mean(result.predict(x) == y) > 0.9
    assert np.corrcoef(result.reward(x[:, 1]), x[:, 1, 0])[0, 1] > 0.95
    assert result.own_model() is not None


def layouts(kind, rows=200):
    """Yields the same pairs under other preferences, and in other orders."""
    table, rng = judged(rows), np.random.default_rng(0)
    for is_b in (table.best == "b", table.a > table.b, rng.random(rows) < 0.5):
        own = laid_out(table, is_b)
        if kind == "nested":
            own[[*LAYOUT]] = own[[*LAYOUT]].map(
                lambda t: [{"role": "bot", "content": t}]
            )
        if kind == "numbers":  # A column's type then depends on the items that it got.
            own[[*LAYOUT]] = own[[*LAYOUT]].map(
                lambda t: len(t) + 0.5 * (t == table.a[9])
            )
            own = own.convert_dtypes()
        yield own


def saved(table, kind):
    if kind == "csv":
        table.to_csv(path := "in.csv", index=False)
    elif kind == "nested":
        table.to_json(path := "in.jsonl", orient="records", lines=True)
    else:
        table.to_parquet(path := "in.parquet")
    return path


@pytest.mark.parametrize("kind", ["csv", "nested", "numbers"])
def test_with_the_release_fixed_training_tells_nothing_of_the_layout(monkeypatch, kind):
    hold_releases(monkeypatch)
    monkeypatch.setattr("labeldp_jax.features.encoder._WORTH_CACHING", 0)
    seen = []
    for n, table in enumerate(layouts(kind)):
        monkeypatch.setenv("LABELDP_CACHE", str(Path(f"cache{n}").resolve()))
        path = saved(table.sample(frac=1, random_state=n), kind)
        encoder = "whiten" if kind == "csv" else None
        ldp.fit(path, **LAYOUT, epsilon=3, encoder=encoder, noise_seed=0, out=f"run{n}")
        cached = {
            p.name: p.read_bytes() for p in Path(f"cache{n}").rglob("*.safetensors")
        }
        assert bool(cached) == bool(encoder)
        seen.append((published(Path(f"run{n}")), cached))
    assert seen == [seen[0]] * 3


def test_nor_does_training_on_arrays(monkeypatch):
    hold_releases(monkeypatch)
    x = np.random.default_rng(0).normal(size=(200, 2, 3))
    for n, own in enumerate((x, x[:, ::-1])):
        ldp.fit(own, np.zeros(200, int), pair=True, epsilon=3, noise_seed=0, out=f"{n}")
    assert published(Path("0")) == published(Path("1"))


@pytest.mark.filterwarnings("ignore::labeldp_jax.errors.DataWarning")
@pytest.mark.parametrize(
    ("kind", "out"), [("csv", "csv"), ("nested", "jsonl"), ("numbers", "parquet")]
)
def test_nor_does_randomize(monkeypatch, capsys, kind, out):
    monkeypatch.setattr(
        ldp.mechanisms, "randomize_rows", lambda _, __, y: np.arange(len(y)) % 2
    )
    seen = []
    for table in layouts(kind):
        monkeypatch.setenv("LABELDP_STATE", f"state{len(seen)}")
        flags = "--chosen chosen --rejected rejected --epsilon 1 --noise-seed 0"
        line = f"randomize --data {saved(table, kind)} {flags} --out out/pairs.{out}"
        assert cli.main(line.split()) == 0
        files = {path.name: path.read_bytes() for path in Path("out").iterdir()}
        in_memory = ldp.randomize(table, **LAYOUT, epsilon=1, noise_seed=0)
        seen.append((files, capsys.readouterr(), pickle.dumps(in_memory.table)))
        Path("out").rename(f"out{len(seen)}")
    assert seen == [seen[0]] * 3 and "flip chance:  0.268941" in seen[0][1].out
    assert f'loss_type="robust", label_smoothing={1 / (1 + np.e):.6f}' in seen[0][1].out


@pytest.mark.filterwarnings("ignore::labeldp_jax.errors.DataWarning")
@pytest.mark.filterwarnings("error::labeldp_jax.errors.PrivacyWarning")
@pytest.mark.parametrize("out", ["out.csv", "out.jsonl"])
def test_a_release_has_the_flip_chance_that_it_states(out):
    table = judged(3000)
    options = {"label": "best", "pair": ("a", "b"), "noise_seed": 0, "keep_order": True}
    release = ldp.randomize(table, epsilon=1, out=out, **options)
    theirs = pd.read_csv(out) if out == "out.csv" else pd.read_json(out, lines=True)
    assert [*theirs] == ["prompt", "chosen", "rejected"]
    swapped = np.mean(theirs.chosen != laid_out(table).chosen)
    assert swapped == pytest.approx(1 / (1 + np.e), abs=0.025)

    result = ldp.fit(out, test=laid_out(TEST))
    assert (
        result.guarantee == release.guarantee and result.report["test_accuracy"] > 0.78
    )
    with pytest.raises(errors.DataError, match="not the ones"):
        ldp.fit(laid_out(table), manifest=release.manifest)
    scored = ldp.evaluate(result, laid_out(TEST), epsilon=1e3).measure("accuracy")
    assert scored.value == pytest.approx(result.report["test_accuracy"], abs=0.01)


def test_conversations_keep_their_form():
    table = next(layouts("nested", 30)).assign(turn=1.5, note="7")
    ldp.randomize(saved(table, "nested"), **LAYOUT, epsilon=1, out="out.jsonl")
    ldp.randomize(table, **LAYOUT, epsilon=1, out="out.parquet")
    lines = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]

    def unordered(rows):
        for row in rows:
            sides = (json.dumps(row.pop(side), sort_keys=True) for side in LAYOUT)
            row["sides"] = sorted(sides)
        return sorted(json.dumps(row, sort_keys=True) for row in rows)

    expected = unordered(pa.table(table).to_pylist())
    assert unordered(lines) == expected
    assert unordered(parquet.read_table("out.parquet").to_pylist()) == expected


@pytest.mark.parametrize("name", ["score_chosen", "rejectedModel", "label", "messages"])
def test_a_column_that_tells_the_layout_is_refused(name):
    table = laid_out(judged(60))
    table[name] = "Q: " + table.chosen if name == "messages" else range(60)
    with pytest.raises(errors.DataError, match=f"{name}.*--drop"):
        ldp.randomize(table, **LAYOUT, epsilon=1)
    with pytest.raises(errors.DataError, match=f"{name}.*--ignore"):
        ldp.fit(table, **LAYOUT, epsilon=1)
    assert ldp.randomize(table, **LAYOUT, epsilon=1, drop=name).unprotected == [
        "prompt"
    ]


def test_pairs_past_a_cap_are_left_out_and_counted():
    with pytest.warns(errors.DataWarning, match="46 pairs"):
        release = ldp.randomize(
            laid_out(judged(60)),
            **LAYOUT,
            epsilon=2,
            group="prompt",
            max_rows_per_group=2,
        )
    assert len(release.table) == release.manifest.rows == 14


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pair": ("a", "A")}, "two different"),
        ({"chosen": "a"}, "go together"),
        ({"classes": ["a", "tie", "b"]}, "before any tie"),
        ({"y": "prompt"}, "not among the classes"),
        ({"ignore": "a"}, "side of the pair"),
        ({"method": "cluster-counts"}, "does not learn preferences"),
        ({"method": "dp-sgd", "delta": 1e-5}, "protected as labels"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(errors.LabelDPError, match=message):
        ldp.fit(judged(40), **PAIR | options, epsilon=1)


@pytest.mark.parametrize("kind", ["decimals", "csv", "jsonl", "keys", "fields"])
def test_the_form_of_a_column_does_not_stick_to_its_items(kind):
    """The chosen items' column has another type, or its writer another habit."""
    chosen, rejected = [7.5, *range(1, 30)], [*range(100, 130)]
    table = pd.DataFrame({"chosen": chosen, "rejected": rejected})
    if kind == "decimals":
        table = table.map(lambda item: Decimal(f"{item:g}"))
    elif kind == "keys":
        table.chosen = [{"role": "bot", "content": f"{n:g}"} for n in chosen]
        table.rejected = [{"content": f"{n:g}", "role": "bot"} for n in rejected]
    elif kind == "fields":
        table.chosen = [{"content": f"{n:g}", "name": None} for n in chosen]
        table.rejected = [{"content": f"{n:g}"} for n in rejected]
    if kind in ("csv", "jsonl", "keys"):
        table = saved(table, "csv" if kind == "csv" else "nested")
    released = ldp.randomize(table, **LAYOUT, epsilon=1).table
    items = [
        *map(str, released["chosen"].to_pylist() + released["rejected"].to_pylist())
    ]
    forms = [re.sub(r"\d+", "N", item) for item in items if "7.5" not in item]
    assert len(forms) == 59 and len({*forms}) == 1


@pytest.mark.parametrize("form", [str, lambda text: [{"role": "bot", "content": text}]])
def test_a_conversation_that_ends_in_the_chosen_item_is_refused(form):
    table = laid_out(judged(60))
    table[[*LAYOUT]] = 'Dear "Sam",\n' + table[[*LAYOUT]]
    table["talk"] = [
        [{"role": "user", "content": "Hi"}, {"role": "bot", "content": text}]
        for text in table.chosen
    ]
    table[[*LAYOUT]] = table[[*LAYOUT]].map(form)
    with pytest.raises(errors.DataError, match=r"talk.*repeats one item"):
        ldp.randomize(saved(table, "nested"), **LAYOUT, epsilon=1)


def test_an_id_keeps_its_preference_only_for_one_question_on_the_same_items():
    table = judged(50).assign(id=[f"r{n}" for n in range(50)], safe="a")
    options = {"pair": ("a", "b"), "epsilon": 1, "id": "id", "ledger": "l", "budget": 2}
    best = {"label": "best", "drop": "safe", **options}
    assert [ldp.randomize(table, **best).reused for _ in range(2)] == [0, 50]
    other = ldp.randomize(table, label="safe", drop="best", **options)
    assert other.reused == 0 and other.balance.startswith("epsilon 2 of 2")
    with pytest.raises(errors.DataError, match="have changed"):
        ldp.randomize(table.assign(a=table.a + "."), **best)


@pytest.mark.filterwarnings("ignore::labeldp_jax.errors.DataWarning")
def test_a_released_csv_is_read_whatever_its_items_hold():
    table = laid_out(judged(100))
    table[[*LAYOUT]] = "Dear Sam,\n" + table[[*LAYOUT]]
    release = ldp.randomize(table, **LAYOUT, epsilon=1, out="out.csv")
    assert ldp.fit("out.csv", model="sparse-linear").guarantee == release.guarantee


def released_items(table, out=None):
    release = ldp.randomize(table, **LAYOUT, epsilon=1, noise_seed=0, out=out)
    released = release.table or parquet.read_table(out)
    return sorted(
        released["chosen"].to_pylist() + released["rejected"].to_pylist(), key=str
    )


@pytest.mark.parametrize("kind", ["csv", "nested", "parquet"])
def test_answers_that_look_like_numbers_go_out_as_they_came(kind):
    items = ["10,00", "3.0", "no idea", "ask me later"]
    table = pd.DataFrame({"chosen": items[::2], "rejected": items[1::2]})
    assert released_items(saved(table, kind)) == sorted(items)


def test_a_spelling_that_only_one_column_has_is_refused():
    chosen, rejected = ([f"{n}{end}" for n in range(30)] for end in (".0", "00"))
    with pytest.raises(errors.DataError, match=r"'chosen' alone writes"):
        released_items({"chosen": chosen, "rejected": rejected})


def test_which_column_has_the_words_does_not_respell_the_numbers():
    numbers = [{"chosen": n, "rejected": f"{n + 100}.0"} for n in range(5)]
    words = [{"chosen": 50, "rejected": "one"}, {"chosen": 51, "rejected": "two"}]
    swapped = [words[0], {"chosen": "two", "rejected": 51}]
    assert released_items(numbers + words) == released_items(numbers + swapped)
    frames = (
        pd.read_csv(saved(pd.DataFrame(numbers + rest), "csv"))
        for rest in (words, swapped)
    )
    assert len({str(released_items(frame)) for frame in frames}) == 1


def test_conversations_cross_between_json_lines_and_parquet():
    table = next(layouts("nested", 400))
    expected = sorted([*table.chosen, *table.rejected], key=lambda t: t[0]["content"])
    items = released_items(saved(table, "nested"), "out.parquet")
    assert sorted(items, key=lambda t: t[0]["content"]) == expected
    parquet.write_table(pa.table(table), "in.parquet")
    ldp.randomize("in.parquet", **LAYOUT, epsilon=1, noise_seed=0, out="out.jsonl")
    assert {type(c) for c in pd.read_json("out.jsonl", lines=True).chosen} == {list}
    result = ldp.fit("out.jsonl", model="sparse-linear")
    row = table.iloc[0].to_dict()
    alike = [row, "in.parquet", "in.jsonl"]
    first, *others = (result.predict_proba(source)[0] for source in alike)
    np.testing.assert_allclose(others, [first] * 2, atol=1e-6)
    assert len(result.predict({n: [row[n]] for n in row})) == 1


@pytest.mark.filterwarnings("ignore::labeldp_jax.errors.PrivacyWarning")
def test_a_tie_goes_to_either_side_and_stays_secret():
    table = judged(2000).assign(best="tie")
    with pytest.raises(errors.DataError, match="--classes a,b,tie"):
        ldp.randomize(table, "best", pair=("a", "b"), epsilon=30)
    options = {"pair": ("a", "b"), "classes": ["a", "b", "tie"], "epsilon": 30}
    options |= {"noise_seed": 0, "keep_order": True}
    chosen = ldp.randomize(table, "best", **options).table["chosen"].to_pylist()
    assert len(chosen) == 2000
    assert np.mean(table.a == chosen) == pytest.approx(0.5, abs=0.04)
    mirrored = table.assign(a=table.b, b=table.a)
    assert (
        ldp.randomize(mirrored, "best", **options).table["chosen"].to_pylist() == chosen
    )


def test_long_items_go_out_in_small_batches_of_one_type(monkeypatch):
    monkeypatch.setattr(writing, "_TEXT_PER_BATCH", 100)
    chosen = [[{"content": f"good {n}"}] for n in range(30)]
    rejected = [
        [
            {"content": f"bad {n}"} | {"name": "Al"}
            if n > 25
            else {"content": f"bad {n}"}
        ]
        for n in range(30)
    ]
    items = released_items({"chosen": chosen, "rejected": rejected}, "out.parquet")
    assert {item[0]["content"] for item in items} == {
        i[0]["content"] for i in chosen + rejected
    }
    assert parquet.read_metadata("out.parquet").num_row_groups > 3
