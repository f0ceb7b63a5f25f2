"""How columns are read is settled once, and whatever is not used is named."""

import datetime
import warnings

import numpy as np
import pyarrow as pa
import pytest

from labeldp_jax import features
from labeldp_jax.app import inputs
from labeldp_jax.app.progress import ConsoleProgress
from labeldp_jax.app.reading import Reading
from labeldp_jax.data.tables import files
from labeldp_jax.data.tables.columns import FIRST_RULES
from labeldp_jax.data.tables.schema import Schema
from labeldp_jax.errors import DataError, DataWarning

pytestmark = pytest.mark.filterwarnings("error::labeldp_jax.errors.DataWarning")
ROWS = np.arange(40)


def fitted(cells, **options):
    table = pa.table({"a": cells, "z": np.arange(len(cells))})
    return Schema.fit(table, ignore=[], **options)


def read(schema, cells):
    return schema.features(pa.table({"a": cells, "z": [0] * len(cells)}))[:, :-1]


@pytest.mark.parametrize("rules", [1, 2])
def test_the_saved_style_holds_whatever_other_columns_show(rules):
    columns = {
        "dose": ["1,5", "1,125"],
        "k": ["0.25", "0.5"],
        "seen": ["25/12/2023", "01/02/2024"],
        "sent": ["12/25/2023", "02/01/2024"],
    }
    schema = Schema.fit(pa.table(columns), ignore=[], rules=rules)
    new = {"dose": "1,125", "k": "0.75", "seen": "01/02/2024", "sent": "12/25/2023"}
    assert schema.features(files.read(new))[0, :3].tolist() == [1.125, 0.75, 38]


def test_a_contradicted_style_stops_all_but_a_released_model():
    with pytest.raises(DataError, match=r"'1,5' in row 1 .* decimal point"):
        read(fitted(["0.5", "2"]), ["1,5", "1.200"])
    released = fitted(["0.5", "2"], rules=FIRST_RULES)
    assert read(released, ["1,5", "1.200"]).tolist() == [[1.5], [1200]]


@pytest.mark.parametrize(
    ("cells", "reading", "new", "value"),
    [
        ([f"{1000 + i}.30 EUR" for i in ROWS], "number in eur", "EUR 7.5", 7.5),
        ([f"{i},5kg" for i in ROWS], "number in kg", "3", 3),
        ([f"08:{i:02}" for i in ROWS], "time", "1:30 PM", 13.5),
        ([datetime.time(8, i) for i in ROWS], "time", "12:15:00 am", 0.25),
        (["1/10/23", "1/19/23"], "date with the month first", "1/2/23", -8),
        (["31.12.99", "01.01.00"], "date", "2000-01-02", 2),
    ],
)
def test_units_times_and_short_years_are_read(cells, reading, new, value):
    schema = fitted(cells)
    assert schema.readings["a"].startswith(reading) and not schema.concerns
    assert read(schema, [new])[0, 0] == value


def test_another_unit_is_refused():
    with pytest.raises(DataError, match=r"'5 USD' .* not a number in eur"):
        read(fitted([f"{i} EUR" for i in ROWS]), ["5 USD"])


@pytest.mark.parametrize(
    ("cells", "concern"),
    [
        ([f"{i}.5" if i % 4 else "unknown" for i in ROWS], "10 of the 40 cells (25%)"),
        ([f"room {i}" for i in ROWS], "not used: its 40 cells"),
        ([f"{i} {'kg' if i % 2 else 'g'}" for i in ROWS], "not used: its 40 cells"),
        (["01/02/24", "03/04/24"] * 2, "two ways"),
        (["", "NA"], "all 2 of its cells are missing"),
        ([7, 7], "all 2 of its cells are the same"),
        ([f"v{min(i, 8)}" for i in ROWS], "8 of the 40 cells (20%)"),
    ],
)
def test_what_is_not_used_is_counted_whatever_the_order(cells, concern):
    table = pa.table({"a": cells, "z": np.arange(len(cells))})
    with pytest.warns(DataWarning) as caught:
        schema = features.Columns(ignore=[]).fit(table).schema
    (message,) = (str(warning.message) for warning in caught)
    assert concern in message and "'a'" in message
    backwards = fitted(cells[::-1])
    assert (backwards, backwards.concerns) == (schema, schema.concerns)


def test_a_column_without_a_name_is_named_unless_it_is_empty():
    table = pa.table([["1", "2"], ["5", "6"], ["", " "]], ["a", "", ""])
    (concern,) = Schema.fit(table, ignore=[]).concerns
    assert concern.startswith("Column 2 has no name")


@pytest.mark.parametrize("cells", [["x", "y"], [1, 1], ["x", "x"], [None, None]])
def test_a_table_with_no_usable_feature_is_refused(cells):
    with pytest.raises(DataError, match=r"no column to learn from.*'a'"):
        Schema.fit(pa.table({"a": cells, "y": [0, 1]}), ignore=["y"])


def test_codes_match_without_their_zeros_unless_training_had_both():
    schema = fitted(["02134", "00501"] * 2, categorical=["a"])
    assert read(schema, [2134, 501]).tolist() == [[0, 1], [1, 0]]
    twins = fitted(["01", "01", "2", "2", "1"], categorical=["a"])
    with pytest.warns(DataWarning, match=r"1 of the 2 cells \(50%\) .* never saw"):
        assert read(twins, ["1", "01"]).tolist() == [[0, 0], [1, 0]]


def test_only_an_empty_cell_is_a_missing_category():
    cells = ["NA", "None", "-", "", "ZA"]
    x = read(fitted(cells * 2), cells)
    assert x.sum(0).tolist() == x.sum(1).tolist() == [1] * 5
    assert read(fitted(cells * 2), [np.nan]).tolist() == x[3:4].tolist()
    assert read(fitted(cells * 2, rules=FIRST_RULES), cells).sum(0).tolist() == [4, 1]


def test_a_small_spread_far_from_zero_survives_float32():
    cells = 1_700_000_000 + ROWS
    assert np.diff(read(fitted(cells), cells)[:, 0]).tolist() == [1] * 39


def test_durations_have_one_unit():
    schema = fitted(pa.array([1, 86_400], pa.duration("s")))
    assert read(schema, pa.array([86_400 * 10**6], pa.duration("us"))) == 86_400


def test_a_word_in_a_column_of_yes_and_no_is_missing():
    with pytest.warns(DataWarning, match="1 of the 2 cells .* count as missing"):
        x = read(fitted(["yes", "no", "yes", ""]), ["no", "Unknown"])
    assert x.tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize("cells", [["2024-01-02", "2024-01-05"], ["8:00", "9:00"]])
def test_a_column_of_none_is_missing(cells):
    assert read(fitted([*cells, ""]), [None])[0, -1] == 1


def test_a_field_without_the_later_attributes_has_the_first_rules():
    saved = {"name": "a", "kind": "category", "categories": ["", "x"]}
    assert Schema.restore([saved]).features(pa.table({"a": ["NA"]})).tolist() == [
        [1, 0]
    ]


def test_nothing_that_is_said_depends_on_a_private_record(capsys):
    public = pa.table({"a": ["1", "2", "3"], "b": ["x", "x", "rare"]})
    said = []
    for a, b in (("1", "x"), ("refused", "secret")):
        private = pa.table({"a": ["2", a], "b": ["x", b], "y": [0, 1]})
        others = {"test": None, "votes": None, "manifest": None}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            checked = inputs.check(private, "y", 2, Reading(), public=public, **others)
        checked.say_columns(ConsoleProgress(True))
        said.append(([str(w.message) for w in caught], capsys.readouterr().err))
    assert said[0] == said[1] and len(said[0][0]) == 1 and "number: a" in said[0][1]
