"""`predict` gives a row for each row, and leaves the user's text and files alone."""

import copy
import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from helpers import kept

import labeldp_jax as ldp
from labeldp_jax.cli import main
from labeldp_jax.errors import DataError, LabelDPError, StorageError

SAMPLES = Path(__file__).parents[1] / "samples"
RUN = SAMPLES / "v1-table/run"
ROW = {"age": 58, "region": "south", "seen": "2024-03-10"}
TEXT = "age,region,seen\n58,south,2024-03-10\n"


@pytest.fixture(scope="module")
def result():
    return ldp.load(RUN)


def rows(path):
    return [*csv.reader(path.read_text().splitlines())]


def predict(data, out, *flags):
    return main(["predict", str(RUN), "--data", str(data), "--out", str(out), *flags])


def test_an_empty_row_gets_a_prediction(result, tmp_path, capsys):
    (data := tmp_path / "new.csv").write_text(f"{TEXT},,\n22,north,2024-01-11\n")
    assert predict(data, tmp_path / "out.csv") == 0
    assert len(rows(tmp_path / "out.csv")) == 1 + 3
    assert "1 of the 3 cells (33.3%) in the column 'region'" in capsys.readouterr().err
    with pytest.warns(ldp.errors.DataWarning):
        assert len(result.predict(data)) == 3


def test_dicts_are_rows(result):
    expected = result.predict_proba(pa.Table.from_pylist([ROW]))
    np.testing.assert_allclose(result.predict_proba(ROW), expected)
    np.testing.assert_allclose(result.predict_proba([ROW, ROW])[1:], expected, 1e-5)


def test_an_id_goes_out_as_it_came_and_inert(result, tmp_path):
    out = tmp_path / "out.csv"
    cases = [("=2+2", "'=2+2"), (12345678901234.0, "12345678901234"), ("007", "007")]
    for cell, written in cases:
        result.write_predictions(ROW | {"=id": cell}, out, id="=id")
        assert [row[-1] for row in rows(out)] == ["'=id", written]
    for name, cell in (("Prediction", 1), ("p_yes", 1), ("tags", [1])):
        table = pa.Table.from_pylist([ROW | {name: cell}])
        with pytest.raises(DataError, match=name):
            result.write_predictions(table, out, id=name)
    result.write_predictions(table, tmp_path / "out.parquet", id="tags")


@pytest.mark.parametrize("name", ["out.csv", "out.tsv.gz", "out.parquet"])
def test_only_earlier_predictions_are_replaced(result, tmp_path, name):
    (data := tmp_path / "new.csv").write_text(TEXT)
    (train := tmp_path / "train.csv").write_text(TEXT)
    for flags in (["--id", "age"], [], []):
        assert predict(data, tmp_path / name, *flags) == 0
    for path in (data, train):
        assert predict(data, path) == 2
        with pytest.raises(StorageError):
            result.write_predictions(data, path)
        assert path.read_text() == TEXT


@pytest.mark.parametrize("name", ["out.jsonl", "out.json.gz", "out.xlsx"])
def test_no_csv_is_written_under_the_name_of_another_format(result, tmp_path, name):
    with pytest.raises(StorageError, match="End the name"):
        result.write_predictions(ROW, tmp_path / name)
    assert not [*tmp_path.iterdir()]


def test_an_encoding_reaches_training_and_prediction(tmp_path, capsys):
    lines = ["город,y", *(f"{('Тверь', 'Омск')[i % 2]},{i % 2}" for i in range(40))]
    (data := tmp_path / "a.csv").write_text("\n".join(lines), "cp1251")
    run, flags = str(tmp_path / "run"), ["--data", str(data), "--encoding", "cp1251"]
    train = ["--classes", "2", "--method", "none", "--model", "linear", "--out", run]
    assert main(["train", *flags, *train]) == 0
    assert "category: город" in capsys.readouterr().err
    assert ldp.load(run).report["columns_read"] == {"город": "category"}
    out = tmp_path / "out.csv"
    assert main(["predict", run, *flags, "--id", "город", "--out", str(out)]) == 0
    assert rows(out)[1][-1] == "Тверь"


def places(node, path=()):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield (*path, key)
            yield from places(node[key], (*path, key))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::labeldp_jax.errors.DataWarning")
@pytest.mark.parametrize("value", ["absent", None, "x", -1, 3, 1e400, [], {}, [[1]]])
def test_no_edit_of_a_model_gives_a_traceback(tmp_path, value):
    run = shutil.copytree(RUN, tmp_path / "run")
    saved = json.loads((run / "model.json").read_text())
    for *parents, last in places(saved):
        node = edited = copy.deepcopy(saved)
        for key in parents:
            node = node[key]
        node[last] = value
        if value == "absent":
            del node[last]
        (run / "model.json").write_text(json.dumps(edited))
        try:
            result = ldp.load(run)
            str(result.guarantee)
            result.features(ROW)
        except LabelDPError:
            continue
        if parents[:1] != ["table"]:
            result.write_predictions(ROW, tmp_path / "out.csv")


@pytest.mark.parametrize(
    ("old", "new"), [('"date"', '"day"'), ("45.0", '"x"'), ('"no",', '"no", "maybe",')]
)
def test_an_edited_model_is_called_damaged(tmp_path, old, new):
    path = shutil.copytree(RUN, tmp_path / "run") / "model.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(StorageError, match="damaged"):
        ldp.load(path.parent)


@pytest.mark.filterwarnings("ignore::labeldp_jax.errors.DataWarning")
@pytest.mark.parametrize("sample", ["v1-table-begun", "v1-table-rules-2"])
@pytest.mark.usefixtures("no_new_noise")
def test_a_table_run_finishes_on_its_stored_noise(tmp_path, sample):
    sample = SAMPLES / sample
    private = shutil.copytree(sample / "begun", tmp_path / "private")
    stored = ldp.load(sample / "run")
    data, settings = sample / "data.csv", stored.report["settings"]
    result = ldp.fit(data, classes=2, private_dir=private, **settings)
    assert kept(sample / "begun", private) and result.guarantee == stored.guarantee
    np.testing.assert_allclose(result.features(data), stored.features(data), atol=1e-6)
