"""Columns of free text and of many ids."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

from labeldp_jax.app import inputs
from labeldp_jax.app.reading import Reading
from labeldp_jax.data.tables import ngrams
from labeldp_jax.data.tables.schema import Schema
from labeldp_jax.errors import DataError

RNG = np.random.default_rng(0)
WORDS = ["good", "bad", "film", "plot", "très", "long", "fun", "a", "dull"]
TEXTS = [" ".join(RNG.choice(WORDS, 6)) for _ in range(300)]
IDS = [f"u{n}" for n in RNG.integers(250, size=600)]


def test_terms_have_the_inner_products_of_scikit_learns_tf_idf():
    distinct = sorted({*TEXTS})
    sparse_x = ngrams.tf_idf(ngrams.fit(pa.array(distinct)), pa.array(distinct))
    usual = {"min_df": 2, "sublinear_tf": True}
    words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+", **usual)
    characters = TfidfVectorizer(ngram_range=(2, 4), analyzer="char_wb", **usual)
    parts = [kind.fit_transform(distinct).toarray() for kind in (words, characters)]
    expected = 4.5 * sum(part @ part.T for part in parts)
    np.testing.assert_allclose((sparse_x @ sparse_x.T).toarray(), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("cells", "options", "kind"),
    [
        (TEXTS, {}, "text"),
        (TEXTS, {"categorical": ["a"]}, "category"),
        (["paid by card", "paid in cash"] * 150, {}, "category"),
        (IDS, {}, "category"),
        (IDS, {"text": ["A"]}, "text"),
    ],
)
def test_text_is_found_or_named(cells, options, kind):
    schema = Schema.fit(pa.table({"a": cells * 2}), ignore=[], **options)
    assert schema.fields[0].kind == kind


def test_every_id_has_a_sparse_feature_and_a_new_row_counts_itself():
    table = pa.table({"a": IDS})
    schema = Schema.fit(table, ignore=[])
    sparse_x = schema.sparse_x(table)
    np.testing.assert_array_equal(
        (sparse_x @ sparse_x.T).toarray(), np.equal.outer(IDS, IDS)
    )
    counts = np.array([IDS.count(one) for one in IDS])
    train_x = schema.features(table, row_by_row=True)
    np.testing.assert_allclose(train_x[:, -1], np.log(counts), rtol=1e-6)
    new = pa.table({"a": [IDS[0].upper(), "stranger"]})
    with pytest.warns(UserWarning, match="1 of the 2 cells"):
        new_x = schema.features(new)
    np.testing.assert_allclose(new_x[:, -1], [np.log(counts[0] + 1), 0], rtol=1e-6)
    assert schema.sparse_x(new).sum(1).tolist() == [1, 0]


def test_many_rare_ids_take_one_dense_feature():
    table = pa.table({"a": np.arange(200_000) // 2})
    schema = Schema.fit(table, ignore=[], categorical=["a"])
    assert (schema.width, schema.sparse_x(table).shape[1]) == (1, 100_000)


def test_neither_the_order_of_the_rows_nor_another_row_changes_a_text():
    table = pa.table({"a": TEXTS})
    schema, other = (Schema.fit(t, ignore=[]) for t in (table, table[::-1]))
    for name, array in schema.arrays().items():
        assert array.tobytes() == other.arrays()[name].tobytes()
    alone = schema.features(table[:1])
    assert alone.tobytes() == schema.features(table)[:1].tobytes()


def checked(private, public, **options):
    private = private.assign(y=np.arange(len(private)) % 2)
    sources = {"test": None, "public": public, "votes": None, "manifest": None}
    return inputs.check(private, "y", 2, Reading(**options), **sources)


@pytest.mark.parametrize("kind", ["categorical", "text"])
def test_private_codes_that_a_parser_has_respelt_are_refused(kind):
    codes = [f"{100 + n}.10" for n in range(100)]
    public = pd.DataFrame({"a": [*codes, "v1"] * 2})
    private = pd.read_csv(io.StringIO("\n".join(["a", *codes])))
    with pytest.raises(DataError, match="one record can cause"):
        checked(private, public, **{kind: ["a"]})


def test_a_resume_tells_private_texts_apart():
    public = pd.DataFrame({"a": TEXTS})
    one, other = (checked(public[at : at + 50], public).digests() for at in (0, 50))
    assert one["features"] != other["features"] and one["labels"] == other["labels"]
