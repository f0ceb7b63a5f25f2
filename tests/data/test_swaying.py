"""No label or private record decides a header, an encoding, a type or a warning."""

import datetime
import io
import warnings

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

import labeldp_jax as ldp
from labeldp_jax.app import reading
from labeldp_jax.data import records
from labeldp_jax.data.label_readers import ClassReader, NumberReader
from labeldp_jax.data.tables import files, writing
from labeldp_jax.errors import DataError, DataWarning


def randomize(table, **options):
    return ldp.randomize(table, **{"classes": 2, "epsilon": 1} | options)


def said(call, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*arguments, **options)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("first", ["no", "yes"])
def test_r_row_names_are_found_whatever_the_first_label(tmp_path, first):
    rows = [f'"p{c}","w{c}","{first if c == "a" else "no"}"' for c in "abcd"]
    (path := tmp_path / "a.csv").write_text("\n".join(['"note","ill"', *rows]))
    assert files.read(path).column_names == ["", "note", "ill"]


def test_a_header_that_is_one_name_short_is_not_skipped(tmp_path):
    (path := tmp_path / "a.csv").write_text("smoker,label\n1,y,n\n2,n,y\n3,n,\n")
    with pytest.raises(DataError, match=r"Line 1 .* 2 cells and the rows have 3"):
        files.read(path)


@pytest.mark.filterwarnings("ignore::labeldp_jax.errors.DataWarning")
@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_the_label_is_not_guessed_under_a_skipped_line(tmp_path, name):
    rows = [["", "", "ill", ""], ["a", "y", "1", "b"], ["c", "0", "1", "d"]]
    path = tmp_path / name
    if name == "a.csv":
        path.write_text("\n".join(map(",".join, rows)))
    else:
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    with pytest.raises(DataError, match="not guessed"):
        randomize(path)
    with pytest.raises(DataError, match="not guessed"):
        ClassReader(np.arange(2)).find(files.read(path), None)


def test_training_refuses_a_header_that_is_a_class(tmp_path):
    (path := tmp_path / "a.csv").write_text("31,yes\n47,no\n58,yes\n")
    with pytest.raises(DataError, match="is a class"):
        ldp.fit(path, "yes", classes=["no", "yes"], epsilon=1)
    path.write_text("age,y\n47,n\n58,y\n")
    split = ldp.data.read(path).train
    space = ClassReader(np.array(["n", "y"]))
    assert reading.Reading().labels(split, "y", space).y.tolist() == [0, 1]
    with pytest.raises(DataError, match="is a class"):
        reading.Reading().labels(split, None, space)


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("hello\nthere".encode("utf-16-le"), None),
        (b"a\0b\0c\nthere\n", None),
        ("ÿþab\nthere\n\n".encode("cp1252"), "cp1252"),
    ],
)
def test_the_first_record_does_not_choose_the_encoding(tmp_path, content, encoding):
    (path := tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(DataError, match="--encoding"):
        records.read(path, encoding=encoding)


def at(hours):
    zone = datetime.timezone(datetime.timedelta(hours=hours))
    return datetime.datetime(2024, 1, 1, tzinfo=zone)


def as_columns(rows):
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


@pytest.mark.parametrize("form", [list, pd.DataFrame, as_columns])
def test_inferred_types_do_not_tell_the_first_row(form):
    rows = [
        {"at": at(hours), "m": {"in": [{key: 1, "at": at(hours)}], key: 2}}
        for hours, key in ((2, "b"), (-5, "a"))
    ]
    one, other = (files.read(form(order)) for order in (rows, rows[::-1]))
    assert one.schema == other.schema
    assert one["at"].to_pylist() == [at(2), at(-5)]
    assert one["m"][0]["in"][0].as_py() == {"a": None, "at": at(2), "b": 1}


def test_declared_types_stay_and_mixed_times_are_refused():
    frame = pd.DataFrame({"at": pd.to_datetime([0]).tz_localize("Asia/Tokyo")})
    assert files.read(frame).schema.types[0].tz == "Asia/Tokyo"
    times = [at(2), at(2).replace(tzinfo=None)]
    for order in (times, times[::-1]):
        with pytest.raises(DataError, match="'at' mixes"):
            files.read(pd.DataFrame({"at": order}))


def test_merged_structs_do_not_tell_the_first_part(tmp_path):
    for label, key in enumerate("ba"):
        (folder := tmp_path / f"y={label}").mkdir()
        parquet.write_table(pa.table({"m": [[{key: 1}]]}), folder / "0.parquet")
    column = files.read(tmp_path)["m"]
    assert column.type.value_type.names == ["a", "b"]
    assert column.to_pylist() == [[{"a": None, "b": 1}], [{"a": 1, "b": None}]]


def first_label(source):
    space = NumberReader.of((0, 1e5))
    encoded = space.encode_cells(
        files.read(source, decimal=","), "y", allow_empty=False
    )
    return space.unscaled(encoded.astype(float))[0]


@pytest.mark.parametrize("other", [datetime.timedelta(seconds=3), 3.5, "3,5"])
def test_a_duration_in_a_sheet_is_its_seconds_whatever_the_other_labels(
    tmp_path, other
):
    book = openpyxl.Workbook()
    for row in (["x", "y"], [1, datetime.timedelta(seconds=12.345)], [2, other]):
        book.active.append(row)
    book.save(path := tmp_path / "a.xlsx")
    with warnings.catch_warnings(action="error"):
        assert first_label(path) == pytest.approx(12.345)


@pytest.mark.parametrize("other", [2.5, "2,5"])
def test_a_float_stays_one_behind_a_column_that_is_dropped(other):
    columns = {"__index_level_0__": [0, 1], "y": [1.125, other]}
    assert first_label(columns) == pytest.approx(1.125)


def test_the_label_that_keeps_pandas_from_parsing_respells_no_other():
    def parsed(*cells):
        lines = ["x;y", *(f"0;{cell}" for cell in cells)]
        return pd.read_csv(io.StringIO("\n".join(lines)), sep=";")

    assert first_label(parsed("1.125", "2")) == pytest.approx(1.125)
    with pytest.raises(DataError, match="Convert it to numbers"):
        first_label(parsed("1.125", "2,5"))
    assert first_label(parsed("1.125,5", "2,5")) == pytest.approx(1125.5)


def test_labels_apart_from_their_table_take_the_named_mark():
    space = NumberReader.of((0, 1e5))
    encoded = space.encode(["1.125", "2,5"], decimal=",")
    assert space.unscaled(encoded.astype(float)) == pytest.approx([1125, 2.5])


def released_pairs(table):
    return ldp.randomize(table, chosen="a", rejected="b", epsilon=1, noise_seed=0).table


@pytest.mark.parametrize("last", ["1,z", "z,1"])
def test_one_preference_respells_no_item_in_a_dict_of_series(last):
    frame = pd.read_csv(io.StringIO(f"a,b\n7.0,x\n8.0,y\n{last}"))
    table = released_pairs(dict(frame.items()))
    assert {*table["a"].to_pylist(), *table["b"].to_pylist()} == {*"781xyz"}


def test_one_preference_does_not_choose_the_type_of_the_items(tmp_path):
    def saved(fields, is_swapped):
        def item(text, count):
            return [dict.fromkeys(fields[:count], text)]

        last = [item("r", 3), item("s", 2)][:: -1 if is_swapped else 1]
        columns = {"a": [item("p", 3), last[0]], "b": [item("q", 2), last[1]]}
        parquet.write_table(pa.table(columns), path := tmp_path / "a.parquet")
        return path

    one, other = (released_pairs(saved("klm", swap)) for swap in (False, True))
    assert str(one.schema) == str(other.schema)
    assert released_pairs(saved("mlk", True))["a"].type.value_type.names == [*"mlk"]
    with pytest.raises(DataError, match="different types"):
        released_pairs(saved("mlk", False))


def test_a_table_that_was_read_before_still_has_its_hidden_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in (["x", "y"], [1, 0], [2, 1]):
        book.active.append(row)
    book.active.row_dimensions[2].hidden = True
    book.save(path := tmp_path / "a.xlsx")
    with pytest.raises(DataError, match="hidden-rows"):
        randomize(ldp.data.read(path).train.x)


def test_a_partitioned_folder_warns_alike_whatever_the_labels(tmp_path):
    messages = set()
    for case, y in enumerate(([0] * 19 + [1] * 41, [0] * 60, [2, 1, 0] * 20)):
        folder = tmp_path / str(case)
        pd.DataFrame({"id": range(60), "y": y}).to_parquet(folder, partition_cols=["y"])
        for part in [*folder.iterdir()]:
            (folder / f"{part.name}_$folder$").touch()
            (part / "done.txt").touch()
        texts = said(
            randomize, folder, classes=3, allow=["column:id", "second-release"]
        )
        messages.add("".join(texts).replace(str(folder), ""))
    assert len(messages) == 1
    assert "other files" in messages.pop()


def test_a_test_split_counts_only_its_own_files(tmp_path):
    for name in ("train", "test"):
        (folder := tmp_path / name / "0").mkdir(parents=True)
        Image.new("L", (8, 8)).save(folder / "0.png")
        (folder / "0.xml").touch()
    with pytest.warns(DataWarning, match="Files skipped: 1"):
        ldp.data.read(tmp_path).split()


def test_a_name_made_inert_is_the_same_name():
    assert files.find(["-log(p)"], writing.inert("-log(p)")) == "-log(p)"
