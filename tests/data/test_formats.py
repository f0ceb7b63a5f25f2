"""Every format and encoding gives its cells as they are, and no cell sways another."""

import csv
import datetime
import json
import time

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet

import labeldp_jax as ldp
from labeldp_jax.app.handover.manifest import Manifest
from labeldp_jax.data import records
from labeldp_jax.data.tables import files, quotes, writing
from labeldp_jax.errors import DataError, DataWarning, SettingsError, StorageError
from labeldp_jax.refusals import NOTHING

pytestmark = pytest.mark.filterwarnings("error::labeldp_jax.errors.DataWarning")


@pytest.fixture
def saved(tmp_path):
    def save(content, name="a.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def read(source, **options):
    return ldp.data.read(source, **options).train.x.to_pydict()


def randomize(table, **options):
    return ldp.randomize(table, **{"classes": 2, "epsilon": 1} | options)


@pytest.mark.parametrize(
    "text", ["c,y\nSpaß,1\n", "Spaß,y\na,1\n", "c,y\n" + "a,1\n" * 999 + "ß,0"]
)
def test_a_file_that_is_not_utf_8_needs_its_encoding_named(saved, text):
    path = saved(text.encode("cp1252"))
    with pytest.raises(DataError, match=r"UTF-8.*--encoding cp1252"):
        read(path)
    assert read(path, encoding="cp1252") == read(saved(text, "b.csv"))


@pytest.mark.parametrize("encoding", ["cp1251", "shift_jis", "utf-16-be", "utf-8-sig"])
def test_every_reader_takes_a_named_encoding(saved, encoding):
    texts = {
        "a.csv": "text,y\nЮлия,1\n",
        "a.jsonl": '{"text": "Юлия", "y": 1}\n',
        "a.txt": "Юлия\n",
    }
    for name, text in texts.items():
        path = saved(text.encode(encoding), name)
        assert records.read(path, encoding=encoding).texts == ["Юлия"]
        if name != "a.txt":
            assert randomize(path, encoding=encoding).table["text"][0].as_py() == "Юлия"
    with pytest.raises(SettingsError, match="Unknown encoding"):
        records.read(path, encoding="base64")


def test_utf_16_needs_its_mark_or_its_name(saved):
    assert read(saved("é,y\nü,1\n".encode("utf-16"))) == {"é": ["ü"], "y": ["1"]}
    with pytest.raises(DataError, match="--encoding utf-16-le"):
        read(saved("é,y\nü,1\n".encode("utf-16-le")))


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.jsonl"])
def test_private_records_never_fall_back(saved, monkeypatch, name):
    monkeypatch.setattr(quotes, "BLOCK_BYTES", 16)
    path = saved(b'"text"\n' * 9 + b'"caf\xe9"\n', name)
    with pytest.raises(DataError, match=r"UTF-8.*--encoding"):
        records.read(path)


@pytest.mark.parametrize("block_bytes", [5, 6, 7, 2**22])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_empty_rows_are_kept_on_request(saved, monkeypatch, block_bytes, end):
    monkeypatch.setattr(quotes, "BLOCK_BYTES", block_bytes)
    path = saved("a,k\n1,2\n,\n\n3,1\n\n".replace("\n", end))
    assert read(path)["a"] == ["1", "3"]
    assert read(path, keep_empty_rows=True)["a"] == ["1", "", "3"]
    path = saved('a\n1\n\n""\n3\n'.replace("\n", end))
    assert read(path)["a"] == ["1", "3"]
    assert read(path, keep_empty_rows=True)["a"] == ["1", "", "", "3"]


def test_a_ragged_row_is_named_by_its_line(saved):
    with pytest.raises(DataError, match=r"Line 7 .* 3 cells"):
        read(saved(b'a,y\n"b\nc",1\n\nd,1\ne,1\nf,2,1\n'))


def test_quotes_that_do_not_enclose_a_cell_are_part_of_it(saved, tmp_path):
    cells = ['"Fine" is what I said', '"a" "b"', '5" pipe', '"" x']
    rows = "".join(f"{cell}\t0\n" for cell in cells)
    path = saved(f'"A" note\ty\n{rows}"b ""c"" d"\t1\n', "a.tsv")
    randomize(path, out=tmp_path / "b.tsv", keep_order=True)
    assert read(tmp_path / "b.tsv")['"A" note'] == [*cells, 'b "c" d']


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (",,age,y\na,7,31,0\na,8,45,1\n", ["", "", "age", "y"]),
        (",,town,y\na,p,Ulm,no\na,q,Bonn,yes\n", ["", "", "town", "y"]),
        ('"age","y"\n"1",31,0\n"2",45,1\n', ["", "age", "y"]),
    ],
)
def test_a_header_may_leave_its_index_unnamed(saved, text, names):
    table = files.read(saved(text))
    assert (table.column_names, len(table)) == (names, 2)


def test_skipped_titles_are_named(saved):
    with pytest.warns(DataWarning, match=r"Line 2 .* header"):
        assert read(saved(",,Made on,Monday\na,b,c,y\n1,2,3,0\n"))["c"] == ["3"]


def test_a_long_cell_is_read_or_named(saved):
    assert read(saved(f"a,y\n{'x' * 200_000},1\n"))["a"] == ["x" * 200_000]
    for quote in ("", '"'):
        with pytest.raises(DataError, match=r"Line 2 .* longer than"):
            read(saved(f"a,y\n{quote}{'x' * 13_000_000}{quote},1\nb,0\n"))


def test_categories_of_polars_and_pandas_are_text():
    frame = pl.DataFrame(
        {
            "a": pl.Series(["p", None], dtype=pl.Categorical),
            "b": pl.Series(["q", "p"], dtype=pl.Enum(["p", "q"])),
            "c": pl.Series([["p"], []], dtype=pl.List(pl.Categorical)),
        }
    )
    assert read(frame) == frame.to_dict(as_series=False)
    assert len(randomize(frame.with_columns(y=1)).table) == 2
    bins = pd.DataFrame({"a": pd.cut([1, 15, 99], [0, 10, 20])})
    assert read(bins) == {"a": ["(0, 10]", "(10, 20]", None]}


def test_a_slice_of_records_with_an_empty_field_is_read():
    cells = [{"content": f"text {n}", "name": None} for n in range(6)]
    assert read(pa.table({"a": cells})[:3]) == {"a": cells[:3]}


def test_dicts_are_rows_or_columns():
    assert read({"a": 1.5, "b": "x"}) == {"a": [1.5], "b": ["x"]}
    assert read({"a": np.arange(2), "b": ["x", 2.0]}) == {"a": [0, 1], "b": ["x", "2"]}
    rows = [{"b": True}, {"a": 1, "b": 1.5}, {}]
    assert read(rows) == {"a": [None, 1, None], "b": ["True", "1.5", None]}
    assert records.read([{"text": "a"}, {"text": None}]).texts == ["a"]


@pytest.mark.parametrize("odd", [1, 0.5, "a", True, None, [1.5, {"a": "b"}]])
def test_a_json_cell_is_read_by_itself(saved, odd):
    lines = ['{"a": 12345678901234567891}', '{"a": 1.50}', json.dumps({"a": odd})]
    spelt = odd if odd in ("a", None) else json.dumps(odd)
    columns = read(saved("\n".join(lines), "a.jsonl"))
    assert columns == {"a": ["12345678901234567891", "1.50", spelt]}


def test_the_order_of_json_rows_does_not_order_the_columns(saved):
    lines = ['{"b": 1, "y": 0}', '{"a": 1, "y": 1}']
    for ordered in (lines, lines[::-1]):
        assert [*read(saved("\n".join(ordered), "a.jsonl"))] == ["a", "b", "y"]


def test_records_in_json_lines_are_strings_or_objects(saved):
    lines = ['"a"', '{"Text": "b\\ud800"}', "", '{"text": 1.50}', '{"text": ["c"]}']
    path = saved("\n".join(lines), "a.jsonl")
    assert records.read(path).texts == ["a", "b?", "1.5", '["c"]']
    with pytest.raises(DataError, match=r"Line 1 .* with text and user"):
        records.read(path, user="user")
    with pytest.raises(DataError, match=r"Line 2 .* not a JSON object"):
        records.read(saved('"a"\n7', "b.jsonl"))


def test_two_spellings_of_a_number_are_one_user(saved):
    lines = [f'{{"text": "a", "u": {user}}}' for user in ("1000", "1E3", "1000.0")]
    users = records.read(saved("\n".join(lines), "a.jsonl"), user="u").users
    assert len(users) == 3 and len(set(users)) == 1


def test_a_workbook_gives_its_first_sheet(tmp_path, saved):
    book = openpyxl.Workbook()
    day = datetime.date(2024, 2, 3)
    for row in (["zip", "day", "y"], ["007", day, 1], [], [2134, None, 0]):
        book.active.append(row)
    book.save(path := tmp_path / "a.xlsx")
    assert read(path) == {
        "zip": ["007", "2134"],
        "day": [str(day), ""],
        "y": ["1", "0"],
    }
    assert read(path, keep_empty_rows=True)["y"] == ["1", "", "0"]
    book.create_sheet("More")
    book.save(path)
    with pytest.warns(DataWarning, match="'More'"):
        assert records.read(path, column="zip").texts == ["007", "2134"]
    with pytest.raises(DataError, match="damaged"):
        read(saved("a,y\n1,0\n", "b.xlsx"))


def test_a_folder_of_parts_is_one_table(tmp_path):
    parts = {"k=007": {"a": [1]}, "k=a%2Fb": {"a": [0.5], "b": ["x"]}}
    for name, part in parts.items():
        (tmp_path / name).mkdir()
        parquet.write_table(pa.table(part), tmp_path / name / "0.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert read(tmp_path) == {"a": [1, 0.5], "b": [None, "x"], "k": ["007", "a/b"]}
    (tmp_path / "notes.txt").touch()
    with pytest.warns(DataWarning, match="other files than Parquet"):
        read(tmp_path)


def test_partitions_by_label_leak_through_neither_order_nor_path(tmp_path):
    table = pa.table({"a": np.arange(400) * 7 % 400 + 0.5, "y": np.arange(400) // 200})
    parquet.write_to_dataset(table, folder := tmp_path / "parts", ["y"])
    released = randomize(folder, noise_seed=0).table
    truth = dict(zip(*table.to_pydict().values(), strict=True))
    assert 0.3 < np.mean([truth[a] for a in released["a"][:200].to_pylist()]) < 0.7
    assert released.column_names == ["a", "y"] and not released.schema.metadata
    with pytest.raises(DataError, match="order of the rows follows"):
        randomize(folder, keep_order=True)
    with pytest.raises(StorageError, match="folder of the true labels"):
        randomize(folder, out=folder / "release.parquet")


FORMULAS = ["=1+1", "@SUM(A1)", "-2+3", "+cmd|' /C calc'!A0", "\t=A1", "-'f.xls'!A1"]
HARMLESS = ["+", "-", "=", "-1e+5", "-$5", "+1 (555) 123", "@ann", "-xK_9", "a=b"]


def test_only_formulas_are_changed():
    assert [*map(writing.inert, FORMULAS)] == [f"'{cell}" for cell in FORMULAS]
    assert [*map(writing.inert, HARMLESS)] == HARMLESS


@pytest.mark.parametrize("mechanism", ["rr", "subset"])
def test_a_release_with_formulas_is_inert_and_still_verified(tmp_path, mechanism):
    classes = ["+", "=no", "'tis"]
    table = {
        "=a": (FORMULAS + HARMLESS) * 4,
        "=y": sorted(classes * 5) * 2 + classes * 10,
    }
    options = {"label": "=y", "classes": classes, "mechanism": mechanism}
    with pytest.warns(DataWarning, match=r"24 in '=a'.*Parquet"):
        randomize(table, out=(out := tmp_path / "a.csv"), **options)
    with out.open(newline="") as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert cells >= {*HARMLESS} and all(writing.inert(cell) == cell for cell in cells)
    assert (
        Manifest.read(f"{out}.manifest.json").decode(files.read(out), NOTHING)[1].all()
    )
    randomize(table, out=tmp_path / "a.parquet", keep_order=True, **options)
    assert read(tmp_path / "a.parquet")["=a"] == table["=a"]


def test_a_release_replaces_no_file_but_its_own_stale_manifest(saved, tmp_path):
    table, out = saved("a,y\n1,0\n"), tmp_path / "b.csv"
    with pytest.raises(StorageError, match="is an input"):
        randomize(table, out=out, ledger=out, budget=1)
    beside = saved("mine", "b.csv.manifest.json")
    with pytest.raises(StorageError, match="earlier output"):
        randomize(table, out=out)
    beside.unlink()
    for _ in range(2):
        randomize(table, out=out)
        out.unlink()


def test_randomize_is_linear_in_the_columns(saved, tmp_path):
    def seconds(width):
        header = ",".join(f"c{i}" for i in range(width))
        path = saved(f"{header},y\n" + ("1," * width + "0\n") * 30)
        start = time.process_time()
        randomize(path, out=tmp_path / f"{width}.csv", noise_seed=0)
        return time.process_time() - start

    seconds(1)
    assert seconds(4800) < 20 * seconds(600)
