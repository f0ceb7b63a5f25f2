import datetime
import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from labeldp_jax.data.tables import files, labels
from labeldp_jax.data.tables.schema import Schema
from labeldp_jax.errors import DataError

CLEAN = """\
age,pay,town,member,joined,ill
31,1200.5,Köln,true,2024-01-15,no
,-80.25,Bonn,false,2024-02-03,yes
47,3000,Köln,true,2023-12-25,no
58,7.5,Bonn,false,2024-02-03,yes
"""
# Age, and whether it is missing; days from the median date, and the weekday; member; pay; towns.
EXPECTED = [
    [31, 0, 0, 0, 1, 1200.5, 0, 1],
    [47, 1, 19, 5, 0, -80.25, 1, 0],
    [47, 0, -21, 0, 1, 3000, 0, 1],
    [58, 0, 19, 5, 0, 7.5, 1, 0],
]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def dated(form, text=CLEAN):
    for day in ("2024-01-15", "2024-02-03", "2023-12-25"):
        text = text.replace(day, datetime.date.fromisoformat(day).strftime(form))
    return text


SAVED = {
    "clean": CLEAN.encode(),
    "semicolons and decimal commas": dated("%d.%m.%Y", GERMAN).encode(),
    "thousands": GERMAN.replace("1200", "1.200").replace("3000", "3.000").encode(),
    "quoted thousands and money": CLEAN.replace("1200.5", '"$1,200.50"')
    .replace("-80.25", "(80.25)")
    .encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "titles": ("Export,,,,,\nMade on,Monday\n\n" + CLEAN).encode(),
    "sep line": ("sep=;\n" + GERMAN).encode(),
    "blank rows": CLEAN.replace("no\n", "no\n\n,,,,,\n  \n").encode(),
    "spaces": CLEAN.replace(",", " , ").encode(),
    "capitals": CLEAN.upper().encode(),
    "whole numbers with a point": CLEAN.replace("31,", "31.0,").encode(),
    "missing as text": CLEAN.replace("\n,", "\nN/A,").encode(),
    "trailing separator": CLEAN.replace("\n", ",\n").encode(),
    "yes and no": CLEAN.replace("true", "Yes").replace("false", "No").encode(),
    "day first": dated("%d/%m/%Y").encode(),
    "month first": dated("%m/%d/%Y").encode(),
    "month names": dated("%d %b %Y").encode(),
    "times": dated("%Y-%m-%dT00:00:00.000Z").encode(),
}


def check(source):
    table = files.read(source)
    x = Schema.fit(table, ignore=["ill"]).features(table)
    np.testing.assert_array_equal(np.delete(x, [4, 5], 1), EXPECTED)
    column = table[files.find(table.column_names, "ill")]
    assert labels.positions(column, ["no", "yes"], allow_empty=False).tolist() == [
        0,
        1,
        0,
        1,
    ]


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, way):
    (path := tmp_path / "a.csv").write_bytes(SAVED[way])
    check(path)


def test_gzip_parquet_pandas_and_arrow_read_as_the_clean_file(tmp_path):
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    frame = pd.read_csv(path, parse_dates=["joined"], dtype={"town": "category"})
    frame.set_axis([9, 3, 5, 1]).to_parquet(tmp_path / "a.parquet")
    for source in (path, frame, pa.table(frame), tmp_path / "a.parquet"):
        check(source)


def test_new_rows_are_matched_by_name_and_may_have_new_categories(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(SAVED["day first"])
    schema = Schema.restore(Schema.fit(files.read(path), ignore=["ill"]).describe())
    new = pa.table(
        {
            "Town": ["Ulm"],
            "x": [0],
            "PAY": ["1.5"],
            "age": [None],
            "member": [1],
            "joined": ["03/02/2024"],
        }
    )
    assert np.delete(schema.features(new), [4, 5]).tolist() == [
        47,
        1,
        19,
        5,
        1,
        1.5,
        0,
        0,
    ]
    with pytest.raises(DataError, match="no column 'pay'"):
        schema.features(new.drop_columns("PAY"))
    with pytest.raises(DataError, match="'1;5' in row 1"):
        schema.features(new.set_column(2, "PAY", [["1;5"]]), row_by_row=True)


MANY = "".join(f"{i},no\n" for i in range(20))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("a,ill\n", "no rows"),
        (f'a,ill\n{MANY}"x,no\ny,yes\nz",no\n', "swallow"),
        (f'a,ill\n{MANY}1,"no\n2,yes\n', "swallow"),
        ("a,A,ill\n1,2,no\n", "Two columns"),
        (f"a,ill\n{MANY}1,2,no\n", "Line 22 .* has 3 cells"),
        ("a,ill\n01/02/2024,no\n03/04/2024,no\n", "row 1 .* two ways"),
        ("a\till\n1,234\tno\n", "two ways"),
        (
            f"a,ill\n{MANY}12 kg,no\n",
            "'12 kg' in row 21 of the column 'a' is not a number",
        ),
        (f"a,ill\n{MANY}inf,no\n", "Row 21 .* infinite"),
        ("a,ill\n1,no\n2,maybe\n", "'maybe' in row 2"),
        ("a,ill\n1,no\n2, \n", "row 2 is empty.*--allow-unlabelled"),
    ],
)
def test_a_fault_is_named(tmp_path, text, cause):
    (path := tmp_path / "a.csv").write_text(text)
    with pytest.raises(DataError, match=cause):
        table = files.read(path)
        Schema.fit(table, ignore=["ill"]).features(table)
        labels.positions(table["ill"], ["no", "yes"], allow_empty=False)


def test_limits(monkeypatch):
    monkeypatch.setattr("labeldp_jax.data.tables.text_kinds.MAX_CATEGORIES", 1_000)
    with pytest.raises(DataError, match="the limit is 1,000"):
        Schema.fit(pa.table({"name": [f"n{i}" for i in range(1_001)]}), ignore=[])
    with pytest.raises(DataError, match="5,000 columns"):
        files.read(pa.table({str(i): [0] for i in range(5001)}))


def test_an_id_is_the_same_however_it_is_spelt():
    spellings = [["007", "A1", "10000000000"], [" 7.0", "a1 ", "10000000000"]]
    first, second = (labels.identifiers(pa.chunked_array([s]), "id") for s in spellings)
    assert first.tolist() == second.tolist() and len(set(first)) == 3
    assert (
        labels.identifiers(pa.chunked_array([[7.0, 1e10]]), "id").tolist()
        == first[::2].tolist()
    )


def test_no_dictionary_keeps_the_order_in_which_values_first_came():
    coded = pa.array(["b", "a"]).dictionary_encode()
    columns = {
        "list": pa.ListArray.from_arrays([0, 1, 2], coded),
        "struct": pa.StructArray.from_arrays([coded], ["x"]),
        "map": pa.MapArray.from_arrays([0, 1, 2], pa.array([1, 2]), coded),
    }
    table = files.read(pa.table(columns))
    assert "dictionary" not in str(table.schema)
    assert table.to_pylist() == pa.table(columns).to_pylist()
