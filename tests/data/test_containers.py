"""One table means the same in every container: its features, predictions and release agree."""

import csv
import datetime
import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet

import labeldp_jax as ldp
from labeldp_jax.data.tables import files
from labeldp_jax.data.tables.schema import Schema

pytestmark = pytest.mark.filterwarnings("ignore::labeldp_jax.errors.DataWarning")

ROWS = 90
WORDS = ["late", "fine", 'a "good" one', "café", "broken,\nsadly", "quick", "1,000"]
START = datetime.datetime(2023, 1, 1)


def sentence(rng):
    return " ".join(rng.choice(WORDS, 5).tolist())


def in_some_zone(rng):
    zone = datetime.timezone(
        datetime.timedelta(minutes=30 * int(rng.integers(-20, 20)))
    )
    return moment(rng).replace(tzinfo=zone)


def moment(rng):
    return START + datetime.timedelta(seconds=int(rng.integers(10**8)))


def conversation(rng):
    question = {"role": "user", "content": sentence(rng), "name": "Al"}
    return [question, {"role": "bot", "content": sentence(rng)}][: rng.integers(1, 3)]


# The kind that each column must be read as, and a maker of its cells.
COLUMNS = {
    "count": ("number", lambda rng: int(rng.integers(-5, 5000))),
    "dose": ("number", lambda rng: round(rng.uniform(1, 9), 3)),
    "share": ("number", lambda rng: int(rng.integers(1, 100)) / 100),
    "flag": ("number", lambda rng: bool(rng.integers(2))),
    "wait": ("number", lambda rng: moment(rng) - START + datetime.timedelta(1)),
    "day": ("date", lambda rng: moment(rng).date()),
    "local": ("date", moment),
    "zoned": ("date", in_some_zone),
    "clock": ("time", lambda rng: moment(rng).time()),
    "town": ("category", lambda rng: str(rng.choice(["Ulm", "São Paulo", "NA"]))),
    "tags": ("category", lambda rng: ["new", "gift"][: rng.integers(1, 3)]),
    "note": ("text", sentence),
    "review": ("text", lambda rng: "".join(rng.choice([*"这个东西很好不太行"], 9))),
    "talk": ("text", conversation),
    "embedding": ("vector", lambda rng: rng.normal(size=4).round(4).tolist()),
}


def made(seed):
    """Returns rows with nulls in every column but the label's."""
    rng = np.random.default_rng(seed)
    return [
        {
            name: None if rng.random() < 0.1 else make(rng)
            for name, (_, make) in COLUMNS.items()
        }
        | {"y": int(rng.integers(2))}
        for _ in range(ROWS)
    ]


def as_text(name, cell):
    if name == "share" and cell is not None:
        return f"{cell:.0%}"
    return json.dumps(cell) if isinstance(cell, list) else cell


def to_csv(rows):
    with (path := Path("a.csv")).open("w", newline="", encoding="utf8") as file:
        texts = ([*map(as_text, row, row.values())] for row in rows)
        csv.writer(file).writerows([rows[0], *texts])
    return path


def to_tsv_by_pandas(rows):
    pd.DataFrame(rows).to_csv(path := "a.tsv", sep="\t", index=False)
    return path


def to_xlsx(rows):
    book = openpyxl.Workbook()
    book.active.append([*rows[0]])
    for row in rows:
        texts = {
            n: row[n] and str(as_text(n, row[n]))
            for n in ("zoned", "tags", "talk", "embedding")
        }
        book.active.append([*(row | texts).values()])
    book.save(path := "a.xlsx")
    return path


def to_json_lines(rows):
    lines = (json.dumps(row, default=str) for row in rows)
    (path := Path("a.jsonl")).write_text("\n".join(lines))
    return path


def to_arrow(rows):
    batches = pa.Table.from_pylist(rows).to_batches(7)
    return pa.Table.from_batches(batches)


def to_parts(rows):
    (folder := Path("parts")).mkdir(exist_ok=True)
    for start in (0, 40, 80):
        part = to_arrow(rows).slice(start, 40)
        parquet.write_table(part, folder / f"{start}.parquet", row_group_size=16)
    return folder


def to_pandas(rows):
    frame = to_arrow(rows).to_pandas()
    return pd.concat([frame[:31], frame[31:]])


def to_polars(rows):
    table = to_arrow(rows)
    in_utc = table["zoned"].cast(pa.timestamp("us", "UTC"))
    place = table.column_names.index("zoned")
    return pl.from_arrow(table.set_column(place, "zoned", in_utc), rechunk=False)


def to_columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


CONTAINERS = [
    *(to_csv, to_tsv_by_pandas, to_xlsx, to_json_lines, to_parts),
    *(to_arrow, to_pandas, to_polars, to_columns, list),
]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def encoded(schema, table):
    return schema.features(table), schema.sparse_x(table)


def assert_alike(found, expected):
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-6, atol=1e-6)
    assert abs(found[1] - expected[1]).max() < 1e-6


@pytest.mark.parametrize("seed", range(2))
def test_training_on_any_container_reads_every_other_alike(seed):
    rows = made(seed)
    tables = [files.read(save(rows)) for save in CONTAINERS]
    first = Schema.fit(tables[0], ignore=["y"])
    assert {f.name: f.kind for f in first.fields} == {
        name: kind for name, (kind, _) in COLUMNS.items()
    }
    expected = encoded(first, tables[0])
    for table in tables[1:]:
        assert_alike(encoded(first, table), expected)
    other = Schema.fit(tables[3 + 3 * seed], ignore=["y"])
    by_other = encoded(other, tables[0])
    assert_alike(by_other, encoded(other, tables[4]))
    np.testing.assert_allclose(by_other[0], expected[0], atol=1e-5)


def test_the_features_are_the_values():
    rows = [
        row for row in made(2) if row["embedding"] and row["share"] and row["zoned"]
    ]
    table = files.read(to_csv(rows)).select(["embedding", "share", "zoned"])
    x = Schema.fit(table, ignore=[]).features(table)
    np.testing.assert_allclose(x[:, :4], [row["embedding"] for row in rows], 1e-6)
    np.testing.assert_allclose(x[:, 4], [row["share"] for row in rows], 1e-6)
    in_utc = [row["zoned"].timestamp() / 86_400 % 1 for row in rows]
    np.testing.assert_allclose(x[:, -1], in_utc, atol=1e-6)


def test_predictions_agree_and_a_row_is_one_dict():
    rows = made(3)
    for row in rows:
        row["y"] = int((row["share"] or 0) + np.sum(row["embedding"] or 0) > 0.5)
    result = ldp.fit(to_xlsx(rows), classes=2, method="none", model="sparse-linear")
    expected = result.predict_proba(rows)
    assert np.ptp(expected[:, 1]) > 0.1
    for save in CONTAINERS:
        np.testing.assert_allclose(
            result.predict_proba(save(rows)), expected, atol=1e-5
        )
    np.testing.assert_allclose(result.predict_proba(rows[0]), expected[:1], atol=1e-5)


@pytest.fixture(scope="module")
def fitted():
    """Some rows, their schema, and their features."""
    rows = made(4)
    table = files.read(rows)
    schema = Schema.fit(table, ignore=["y"])
    return rows, schema, encoded(schema, table)


@pytest.mark.parametrize("out", ["out.csv", "out.jsonl", "out.parquet"])
def test_a_release_holds_the_same_table_and_is_verified(fitted, out):
    rows, schema, expected = fitted
    labels = set()
    for place, save in enumerate(CONTAINERS):
        path = f"{place}{out}"
        options = {"noise_seed": 0, "keep_order": True, "out": path}
        release = ldp.randomize(save(rows), "y", classes=2, epsilon=1, **options)
        table = files.read(path)
        assert_alike(encoded(schema, table), expected)
        labels.add(release.manifest.decode(table, ldp.refusals.NOTHING)[0].tobytes())
    assert len(labels) == 1


@pytest.mark.filterwarnings("ignore::labeldp_jax.errors.PrivacyWarning")
def test_json_keeps_its_types_through_parquet_and_back():
    names = ["count", "dose", "flag", "town", "tags", "embedding", "y"]
    rows = [{name: row[name] for name in names} for row in made(5)]
    options = {"classes": 2, "epsilon": 30, "noise_seed": 0, "keep_order": True}
    ldp.randomize(to_json_lines(rows), out="b.parquet", **options)
    assert parquet.read_table("b.parquet").to_pylist() == rows
    ldp.randomize("b.parquet", out="c.jsonl", **options)
    assert [*map(json.loads, Path("c.jsonl").read_text().splitlines())] == rows


def test_json_that_has_no_one_type_stays_json():
    for cells in ([{"a": 1.5}, {"a": True}], [[1], {"a": 1}], [{}, {}]):
        rows = [{"cell": cell, "y": 0} for cell in cells]
        options = {"classes": 2, "epsilon": 1, "noise_seed": 0, "keep_order": True}
        released = ldp.randomize(to_json_lines(rows), **options).table["cell"]
        assert [*map(json.loads, released.to_pylist())] == cells
