"""Features that give the labels away are refused, and strong ones are not."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import datasets, dummy, linear_model

import labeldp_jax as ldp
from labeldp_jax.errors import DataError, SettingsError

ROWS = 3000
RNG = np.random.default_rng(0)
NOISE = RNG.random((3, ROWS))
TWO, THREE = (NOISE[0] < 0.3).astype(int), (NOISE[0] * 3).astype(int)
AMOUNT = np.where(NOISE[0] < 0.6, 0, np.round(1000 * NOISE[1], 2))
WORDS = np.array(["well", "ill", "dead"])
FAST = {"epsilon": 1, "noise_seed": 0}


def table(labels, **columns):
    return pd.DataFrame({"x": NOISE[2], **columns, "label": labels})


def space(labels):
    return {"range": (0, 1000)} if labels is AMOUNT else {"classes": labels.max() + 1}


LEAKS = {
    "words": (TWO, WORDS[TWO]),
    "other spellings": (
        TWO,
        np.where(NOISE[1] < 0.5, WORDS[TWO], np.char.upper(WORDS[TWO])),
    ),
    "a few slips": (TWO, np.where(NOISE[1] < 0.003, 1 - TWO, TWO)),
    "mostly blank": (TWO, np.where(NOISE[1] < 0.7, None, WORDS[TWO])),
    "finer codes": (
        TWO,
        [f"c{2 * code + y}" for code, y in zip(NOISE[1] * 50 // 1, TWO, strict=True)],
    ),
    "a date of leaving": (
        TWO,
        np.where(TWO, [f"day {n}" for n in range(ROWS)], "never"),
    ),
    "one of three classes": (THREE, THREE == 2),
    "a rare label": ((NOISE[0] < 0.005).astype(int), NOISE[0] < 0.005),
    "another currency": (AMOUNT, [f"${1.1 * amount:,.2f}" for amount in AMOUNT]),
    "bands": (AMOUNT, np.ceil(AMOUNT / 250)),
    "a count that is zero with it": (
        AMOUNT,
        np.where(AMOUNT, 1 + NOISE[2] * 5 // 1, 0),
    ),
}


@pytest.mark.parametrize("name", LEAKS)
def test_every_command_refuses_a_column_that_holds_the_labels(name, tmp_path):
    labels, column = LEAKS[name]
    data, options = table(labels, Note=column), FAST | space(labels)
    with pytest.raises(DataError, match=r"'Note'.*--drop Note.*--allow column:Note"):
        ldp.randomize(data, out=tmp_path / "out.csv", **options)
    with pytest.raises(DataError, match=r"'Note'.*--ignore Note"):
        ldp.fit(data, "label", out=tmp_path / "run", **options)
    with pytest.raises(DataError, match="'Note'"):
        ldp.fit(data.drop(columns="label"), labels, **options)
    assert not [*tmp_path.iterdir()]
    assert ldp.randomize(data, drop=["note"], **options).unprotected == ["x"]


def test_estimators_audits_and_evaluations_make_the_same_check():
    x, regression = (
        table(TWO, copy=1.0 - TWO).drop(columns="label"),
        linear_model.LogisticRegression(),
    )
    with pytest.raises(DataError, match="'copy'"):
        ldp.LabelDPClassifier(2, epsilon=1, estimator=regression).fit(x, TWO)
    with pytest.raises(DataError, match="'1' of the array"):
        ldp.fit(x.to_numpy(), TWO, classes=2, **FAST)
    with pytest.raises(DataError, match="'copy'"):
        ldp.audit.canaries(x, TWO, classes=2, epsilon=1)
    model = ldp.fit(
        x, TWO, classes=2, model="sparse-linear", allow="column:copy", **FAST
    )
    assert "The column `copy` was taken as public" in model.statement
    with pytest.raises(DataError, match="'copy'"):
        ldp.evaluate(model, x, TWO, **FAST)


def test_a_column_that_no_model_reads_does_not_stop_an_evaluation():
    data = table(TWO, note=WORDS[TWO])
    model = ldp.fit(data, classes=2, ignore=["note"], model="sparse-linear", **FAST)
    assert ldp.evaluate(model, data, **FAST).report["rows"] == ROWS


def test_labels_may_share_only_their_name_with_a_feature():
    x = table(TWO).drop(columns="label")
    labels = (x.x + NOISE[1] > 1).rename("x")
    model = ldp.fit(x, labels, classes=[False, True], model="sparse-linear", **FAST)
    assert [*model.report["columns"]] == ["x"]


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits"])
def test_real_tables_with_strong_features_go_out(name):
    data = getattr(datasets, f"load_{name}")(as_frame=True).frame
    release = ldp.randomize(data, classes=data.target.max() + 1, **FAST)
    assert len(release.table) == len(data)


def test_a_feature_that_is_right_97_times_in_100_goes_out():
    data = table(TWO, test=np.where(NOISE[1] < 0.03, 1 - TWO, TWO))
    assert ldp.randomize(data, classes=2, **FAST).unprotected == ["x", "test"]


def test_a_measurement_that_parts_the_classes_may_be_learnt_but_not_handed_over():
    data = table((NOISE[2] > 0.5).astype(int))
    assert (
        ldp.fit(data, classes=2, model="sparse-linear", **FAST).report["rows"] == ROWS
    )
    with pytest.raises(DataError, match="'x' gives the labels away"):
        ldp.randomize(data, classes=2, **FAST)


def by_region():
    data = table(TWO, region=NOISE[1] * 60 // 1).sort_values(["region", "label"])
    return data.reset_index(drop=True).reset_index()


def appended():
    extra = table(1)[:600].assign(x=lambda t: t.x + 1e-9)
    return pd.concat([table(TWO), extra], ignore_index=True).reset_index()


def numbered_apart():
    parts = [rows.reset_index(drop=True) for _, rows in table(TWO).groupby("label")]
    return pd.concat(parts).reset_index()


@pytest.mark.parametrize("data", [by_region, appended, numbered_apart])
def test_an_index_that_tells_some_of_the_labels_is_refused(data):
    with pytest.raises(DataError, match="'index' numbers the rows"):
        ldp.randomize(data(), classes=2, **FAST)


def test_a_persons_rows_may_share_a_label_where_the_guarantee_is_for_people():
    person = np.arange(ROWS) // 5
    data = table(TWO[person], person=person, row=np.arange(ROWS))
    with pytest.raises(DataError, match="'person'"):
        ldp.randomize(data, classes=2, **FAST)
    release = ldp.randomize(
        data, classes=2, group="person", max_rows_per_group=5, **FAST
    )
    assert release.manifest.rows == ROWS


def test_pairs_go_out_if_repeats_tell_nothing():
    pair = {"chosen": "chosen", "rejected": "rejected"}
    prompts = np.arange(ROWS) // 3
    stars = pd.DataFrame(
        {"chosen": -1 - prompts, "rejected": range(ROWS), "prompt": prompts}
    )
    with pytest.raises(DataError, match="recurs"):
        ldp.fit(stars, **pair, **FAST)
    one_each = ldp.randomize(
        stars, group="prompt", max_rows_per_group=1, **pair, **FAST
    )
    ranked = 3 * prompts + np.tile([[0, 0, 1], [1, 2, 2]], ROWS // 3)
    all_pairs = ldp.randomize(dict(zip(pair, ranked, strict=True)), **pair, **FAST)
    assert (len(one_each.table), len(all_pairs.table)) == (ROWS // 3, ROWS)


def test_the_side_that_won_is_checked_like_any_label():
    winner = np.where(TWO, "a", "b")
    data = pd.DataFrame({"a": NOISE[1], "b": NOISE[2], "left": TWO, "winner": winner})
    with pytest.raises(DataError, match="'left' gives the labels away"):
        ldp.fit(data, "winner", pair=["a", "b"], **FAST)
    with pytest.raises(DataError, match="'left' gives the labels away"):
        ldp.randomize(data, pair=["a", "b"], label="winner", **FAST)


@pytest.mark.parametrize("form", [float, "float32", "{:.6e}".format])
def test_rounded_items_are_refused(form):
    ids = pd.Series(np.arange(50) * 977 + 2**60)
    rounded = ids.astype(form) if form in (float, "float32") else ids.map(form)
    with pytest.raises(DataError, match="'b' have been rounded"):
        ldp.fit(
            pd.DataFrame({"a": ids + 5, "b": rounded}), chosen="a", rejected="b", **FAST
        )


def test_an_id_with_several_rows_needs_a_group():
    data = table(TWO, patient=np.arange(ROWS) // 2)
    options = {"classes": 2, "id": "patient", "model": "sparse-linear", **FAST}
    with pytest.raises(DataError, match=r"Rows 1 and 2 have the same patient.*--group"):
        ldp.fit(data, **options)
    assert ldp.fit(data, group="patient", **options).guarantee.protects == "user-labels"
    assert (
        "`repeated-ids`" in ldp.fit(data, allow=["repeated-ids"], **options).statement
    )


def test_the_user_chooses_a_cap_that_leaves_most_labels_unused():
    data = table(TWO, clinic=np.arange(ROWS) % 100)
    options = {"classes": 2, "group": "clinic", **FAST}
    for command in (ldp.fit, ldp.randomize, lambda *a, **k: ldp.evaluate("x", *a, **k)):
        with pytest.raises(
            SettingsError, match=r"--max-rows-per-group.*30 keeps 3,000"
        ):
            command(data, **options)
    assert ldp.randomize(data, max_rows_per_group=1, **options).manifest.rows == 100


def test_an_unknown_name_overrules_nothing():
    with pytest.raises(SettingsError, match="allow takes column:NAME"):
        ldp.randomize(table(TWO), classes=2, allow=["everything"], **FAST)


def test_groups_do_not_hide_a_sorted_order_or_a_copy():
    data = table(TWO, person=np.arange(ROWS) % 100).sort_values(
        "label", ignore_index=True
    )
    options = {"classes": 2, "group": "person", "max_rows_per_group": 30, **FAST}
    with pytest.raises(DataError, match="'index' numbers the rows"):
        ldp.randomize(data.reset_index(), **options)
    with pytest.raises(DataError, match="--allow row-order"):
        ldp.randomize(data, keep_order=True, **options)
    with pytest.raises(DataError, match="'note' gives"):
        ldp.fit(data.assign(note=WORDS[data.label]), **options)


@pytest.mark.parametrize(
    "cell",
    [
        lambda y, n: {"n": n, "text": WORDS[y]},
        lambda y, n: [y, 1 - y],
        lambda y, n: bytes([y]),
    ],
    ids=["a record", "a list", "bytes"],
)
def test_a_copy_is_found_in_a_cell_of_any_type(cell):
    data = {"x": NOISE[2], "about": [*map(cell, TWO.tolist(), NOISE[1])], "label": TWO}
    with pytest.raises(DataError, match="'about' gives"):
        ldp.randomize(data, classes=2, **FAST)


def test_an_exact_copy_of_a_few_positives_is_no_chance():
    labels = (np.arange(ROWS) % 997 == 5).astype(int)
    with pytest.raises(DataError, match="'note' gives"):
        ldp.randomize(table(labels, note=WORDS[labels]), classes=2, **FAST)


@pytest.mark.parametrize(
    "sizes", [np.full(700, 4), 2 + (NOISE[0, :700] * 6).astype(int)]
)
def test_a_click_that_comes_first_in_each_query_is_an_order(sizes):
    query = np.arange(700).repeat(sizes)
    data = pd.DataFrame({"query": query, "label": np.r_[1, np.diff(query)]})
    with pytest.raises(DataError, match="'index' numbers the rows"):
        ldp.randomize(data.reset_index(), classes=2, **FAST)
    assert ldp.randomize(data, classes=2, **FAST).unprotected == ["query"]


@pytest.mark.parametrize("form", [np.ndarray.tolist, sparse.csr_matrix])
def test_a_copy_is_found_in_any_form_of_array(form):
    with pytest.raises(DataError, match="'1' of the array"):
        ldp.fit(form(np.c_[NOISE[2], TWO]), TWO, classes=2, **FAST)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_no_rows_get_an_error_and_no_warning():
    model = ldp.LabelDPClassifier(2, epsilon=1, estimator=dummy.DummyClassifier())
    with pytest.raises(DataError):
        model.fit(np.zeros((0, 3)), TWO[:0])


def test_a_wrapped_estimator_takes_frames_that_our_readers_would_not():
    x = pd.DataFrame(
        {"a": NOISE[1], "A": NOISE[2], "b": pd.arrays.SparseArray(NOISE[1])}
    )
    model = ldp.LabelDPClassifier(2, epsilon=1, estimator=dummy.DummyClassifier())
    assert model.fit(x, TWO).n_features_in_ == 3
