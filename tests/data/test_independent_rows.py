"""No record changes how another is read, and no order of the rows changes the schema."""

import datetime
import io
import itertools
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import labeldp_jax as ldp
from labeldp_jax.app.reading import Reading
from labeldp_jax.data import records
from labeldp_jax.data.label_readers import ClassReader, NumberReader
from labeldp_jax.data.tables import dialect, files, labels
from labeldp_jax.data.tables.fields import Field
from labeldp_jax.data.tables.schema import Schema
from labeldp_jax.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore::labeldp_jax.errors.DataWarning")


def parsed(cells):
    text = "\n".join(["code,other", *(f"{cell},1" for cell in cells)])
    return files.read(pd.read_csv(io.StringIO(text)))


def private_features(table, public, categorical):
    table, public = (
        t.append_column("row", pa.array(range(len(t)))) for t in (table, public)
    )
    layout = Reading(categorical=categorical).layout(
        table, public, [], ClassReader(np.arange(2))
    )
    return layout.rows(table, row_by_row=True)


@pytest.mark.parametrize("odd", ["", "0.5", "?", "oops"])
@pytest.mark.parametrize(
    "codes",
    [
        ["12345678901", "12345678902"],
        ["-10000000000", "7"],
        [str(2**53 - 1), str(2**53 - 2)],
        ["True", "False"],
    ],
)
def test_one_odd_cell_leaves_the_other_codes_alone(codes, odd):
    public = parsed(codes * 2)
    clean = private_features(parsed(codes), public, ["code"])
    changed = parsed([*codes, odd])
    assert clean[:, :2].sum(0).tolist() == [1, 1]
    np.testing.assert_array_equal(
        private_features(changed, public, ["code"])[:2], clean
    )


@pytest.mark.parametrize(
    ("public", "private"),
    [
        (["02134"] * 2, [2134]),
        ([2134] * 2, ["02134", "oops"]),
        (["1.50", "1.5"] * 2, [1.5]),
        ([True] * 2, [1.0, None]),
        (["2024-01-15"] * 2, [datetime.datetime(2024, 1, 15)]),
        (["NA", "1"] * 2, [1, None]),
        (["", "1"] * 2, ["1", "NA", "oops"]),
        ([2**60 + 1] * 2, [float(2**60), None]),
    ],
)
def test_a_category_that_a_columns_type_would_decide_is_refused(public, private):
    with pytest.raises(DataError, match="dtype=str"):
        private_features(pa.table({"a": private}), pa.table({"a": public}), ["a"])


def test_a_number_or_time_that_a_columns_type_would_decide_is_refused():
    with pytest.raises(DataError, match="two ways"):
        private_features(
            pa.table({"a": ["1.234", "?"]}), pa.table({"a": ["1,5", "2"]}), []
        )
    dates = pa.table({"a": ["25/12/2023", "01/02/2024"]})
    with pytest.raises(DataError, match="word among its dates"):
        private_features(pa.table({"a": ["01/02/2024", "soon"]}), dates, [])
    days = [datetime.date(2024, 1, 1), datetime.datetime(2024, 1, 1, 12)]
    with pytest.raises(DataError, match="one type"):
        files.read(pd.DataFrame({"a": days}))


def test_a_saved_category_in_a_floats_spelling_still_matches():
    schema = Schema((Field("a", "category", categories=["1.2345678901e+10", "7"]),))
    for cells in ([12345678901.0, 7.0], ["1.2345678901e+10", "7"], [12345678901, 7]):
        assert schema.features(pa.table({"a": cells})).tolist() == [[1, 0], [0, 1]]


def test_a_saved_column_of_no_known_kind_is_named():
    with pytest.raises(ValueError, match="'a' has no valid kind"):
        Schema.restore([{"name": "a", "kind": "colour"}])


def test_ids_and_texts_read_alike_as_integers_and_floats():
    whole = labels.identifiers(pa.chunked_array([[12345678901, 7]]), "id")
    mixed = labels.identifiers(pa.chunked_array([[12345678901, 7, 0.5]]), "id")
    assert mixed[:2].tolist() == whole.tolist()
    with pytest.raises(DataError, match="rounded"):
        labels.identifiers(pa.chunked_array([[2.0**60]]), "id")
    assert records.read(pd.DataFrame({"text": [5, None, 6]})).texts == ["5", "6"]


def test_a_record_cannot_become_the_header(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,user,,\nhi,ann,,\n")
    assert records.read(path).texts == ["hi"]
    path.write_text("text,user,,\nuser,text,a,b\nhi,ann,,\n")
    with pytest.raises(DataError, match="header"):
        records.read(path)


def test_the_labels_length_does_not_choose_the_header(tmp_path):
    header_lines = []
    for label in ("no", "no" + " " * 3000):
        rows = [f"1,{label},,"] * 150 + ["1,no,2,3"]
        (path := tmp_path / "a.csv").write_text("\n".join(["a,ill,,", *rows]))
        header_lines.append(dialect.sniff(path, "utf-8").skipped)
    assert header_lines[0] == header_lines[1]


def test_the_order_of_the_rows_does_not_reach_the_schema():
    described = {
        json.dumps(Schema.fit(pa.table({"a": [*cells]}), ignore=[]).describe())
        for cells in itertools.permutations(["-0.0", "0.0", "-0.0", "0.0", "1"])
    }
    assert len(described) == 1


def test_a_named_decimal_comma_does_not_let_one_record_respell_the_others():
    private = files.read(pd.DataFrame({"a": ["1.234", "unknown"]}), decimal=",")
    with pytest.raises(DataError, match="two ways"):
        private_features(private, pa.table({"a": [1.5, 2.0]}), [])


@pytest.mark.parametrize(("place", "row"), [(0, 1), (8, 9)])
def test_a_row_of_totals_is_refused(place, row):
    amounts = [0, 1.5, 0.25, 0, 2, 1, 0.5, 0]
    about = {"range": (0, 10), "epsilon": 1}

    def table(extra):
        return {"shop": [*"abcdefghi"], "label": np.insert(amounts, place, extra)}

    with pytest.raises(ldp.errors.DataError, match=f"row {row} is the sum"):
        ldp.randomize(table(5.25), **about)
    assert len(ldp.randomize(table(5.5), **about).table) == 9


def test_votes_of_both_signs_are_not_taken_for_their_total():
    votes = np.array([1, -1] * 50 + [1, 1])
    assert votes[0] == votes[1:].sum() and votes[-1] == votes[:-1].sum()
    space = NumberReader.of((-1, 1), None)
    np.testing.assert_array_equal(space.unscaled(space.encode(votes)), votes)
    with pytest.raises(DataError, match="row 103 is the sum"):
        space.encode(np.append(votes, 2))


def test_labels_apart_from_the_table_follow_the_decimal_mark():
    split = ldp.data.Split(np.zeros((2, 1)), np.array(["1,125", "2,5"]))
    space = NumberReader.of((0, 2000), None)
    read = Reading(decimal=",").labels(split, None, space)
    np.testing.assert_allclose(space.unscaled(read.y), [1.125, 2.5], rtol=1e-6)
