"""What `randomize` publishes depends on the release alone, and appears whole or not at all."""

import errno
import json
import os
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import chacha_key
from pyarrow import parquet

import labeldp_jax as ldp
from labeldp_jax import errors, randomness
from labeldp_jax.cli import randomize as command
from labeldp_jax.data.tables import writing

ROWS = 90
FEATURES = {
    "x": pa.array([None if i == 70 else i * 37 % 91 for i in range(ROWS)]),
    "town": pa.array(["Ely", "Rye", "Wells"] * (ROWS // 3)),
}


@pytest.fixture
def fixed_release(monkeypatch):
    key = chacha_key(0)
    monkeypatch.setattr(randomness.keys, "secret_key", lambda: key)
    monkeypatch.setattr(
        ldp.mechanisms, "randomize_rows", lambda _, key, y: np.arange(len(y)) % 2
    )
    monkeypatch.setattr(writing, "ROWS_PER_BATCH", 32)


def run_command(**options):
    command.run(budget_delta=None, **options)


def labelled(cells, kind):
    return pa.table(FEATURES | {"y": pa.array(cells * (ROWS // len(cells)), kind)})


@pytest.mark.parametrize(
    ("classes", "kind"),
    [
        (2, pa.int64()),
        ([0, 1, 0.5], pa.float64()),
        (["0", "1", "4a"], pa.string()),
        ([False, True], pa.bool_()),
    ],
)
def test_the_released_type_follows_from_the_classes(tmp_path, classes, kind):
    is_truth = kind == pa.bool_()
    own = [pa.bool_()] if is_truth else [pa.int16(), pa.int64(), pa.float32()]
    cells = pa.array([False, True] if is_truth else [0, 1])
    for place, other in enumerate([*own, pa.string(), pa.large_string()]):
        table = pa.table({"y": cells.cast(other)})
        out = tmp_path / f"{place}.parquet"
        ldp.randomize(table, classes=classes, epsilon=1, out=out)
        assert parquet.read_schema(out).types == [kind]
        release = ldp.randomize(table, classes=classes, epsilon=1)
        assert release.table.schema.types == [kind]


@pytest.mark.parametrize("keep_order", [False, True])
def test_no_byte_depends_on_the_labels_or_how_they_were_stored(
    tmp_path, monkeypatch, capsys, fixed_release, keep_order
):
    plain = labelled([1, 2], pa.int16())
    field = pa.field("y", pa.int16(), nullable=False, metadata={"most": "2"})
    tables = [
        plain,
        plain.cast(plain.schema.set(2, field).with_metadata({"most": "2"})),
        pa.concat_tables([plain[:41], plain[41:]]),
        pa.concat_tables([plain, plain]).combine_chunks()[ROWS:],
        labelled([3.0], pa.float64()),
        labelled([" 4A", "01"], pa.large_string()),
        labelled(["4a", "3"], pa.dictionary(pa.int8(), pa.string())),
    ]
    options = {"classes": ["1", "2", "3", "4a"], "epsilon": 1, "keep_order": keep_order}
    options["allow"] = ["second-release", "row-order"]
    published = set()
    for place, table in enumerate(tables):
        (folder := tmp_path / str(place)).mkdir()
        monkeypatch.chdir(folder)
        monkeypatch.setenv("LABELDP_STATE", str(tmp_path / f"state {place}"))
        for out in ("out.parquet", "out.csv"):
            run_command(
                data=table, as_json=out == "out.csv", out=out, id=None, **options
            )
        files = [path.read_bytes() for path in sorted(folder.iterdir())]
        pickled = pickle.dumps(ldp.randomize(table, **options))
        published.add((*files, pickled, capsys.readouterr()))
    assert len(published) == 1


def test_the_manifest_does_not_depend_on_the_order(monkeypatch):
    monkeypatch.setattr(ldp.mechanisms, "randomize_rows", lambda _, key, y: y)
    monkeypatch.setattr(writing, "ROWS_PER_BATCH", 1000)
    rng = np.random.default_rng(0)
    cells = [*map(str, rng.normal(size=5997)), "unknown", "1e999", "-NaN"]
    table = pd.DataFrame({"x": cells, "y": rng.integers(2, size=6000)})
    first, second = (
        ldp.randomize(rows, classes=2, epsilon=1, noise_seed=0).manifest
        for rows in (table, table.sort_values("y"))
    )
    assert first.to_bytes() == second.to_bytes()


def test_row_samples_stay_out_of_what_people_read(tmp_path, capsys):
    table, out = labelled([0, 1], pa.int8()), tmp_path / "out.csv"
    run_command(data=table, as_json=True, out=out, classes=2, epsilon=1)
    assert "witnesses" not in json.loads(capsys.readouterr().out)
    manifest = ldp.methods.Manifest.read(f"{out}.manifest.json")
    assert manifest.witnesses and len(repr(manifest)) < 200


@pytest.mark.parametrize("good_calls", range(3))
def test_a_full_disk_leaves_neither_table_nor_manifest(
    tmp_path, monkeypatch, good_calls
):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def write_and_fill_the_disk(*arguments):
        write(*arguments)
        monkeypatch.setattr(os, "fsync", lambda file: next(calls, full)(file))

    calls, write = iter([os.fsync] * good_calls), writing.write
    monkeypatch.setattr(writing, "write", write_and_fill_the_disk)
    with pytest.raises(errors.StorageError, match="No space"):
        table = labelled([0, 1], pa.int8())
        ldp.randomize(table, classes=2, epsilon=1, out=tmp_path / "out.parquet")
    assert not [*tmp_path.iterdir()]
