import tempfile
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from helpers import blobs
from pyarrow import parquet

import labeldp_jax as ldp
from labeldp_jax import array_ops
from labeldp_jax.data.tables import schema

X, Y = blobs(400)


def write(folder, name):
    if name.endswith(".npz"):
        save = np.savez_compressed if "zipped" in name else np.savez
        save(
            folder / name,
            x=np.asfortranarray(X) if "columns" in name else X.astype(float),
            y=Y,
        )
    else:
        columns = {
            "a": X[:, 0],
            "b": pa.array(X[:, 1], mask=X[:, 2] > 3),
            "kind": (X[:, 3] > 0).astype(str),
        }
        parquet.write_table(pa.table(columns | {"label": Y}), folder / name)
    return folder / name


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.npz", {"method": "alibi", "epochs": 2}),
        ("zipped.npz", {"method": "cluster-counts", "encoder": "whiten", "epochs": 2}),
        ("columns.npz", {"method": "dp-sgd", "delta": 1e-5, "epochs": 1}),
        ("a.parquet", {"method": "alibi", "epochs": 2}),
    ],
)
def test_streaming_changes_no_result(name, options, tmp_path, monkeypatch):
    path = write(tmp_path, name)

    def run():
        result = ldp.fit(path, classes=3, epsilon=4, noise_seed=0, **options)
        return result.predict_proba(path)

    held = run()
    monkeypatch.setenv("LABELDP_STREAM_MB", "0")
    monkeypatch.setattr(schema, "_VALUES_PER_BATCH", 500)
    np.testing.assert_allclose(run(), held, atol=1e-5)


def test_a_mapped_array_is_never_copied_whole(tmp_path, monkeypatch):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (4000, 10_000))
    x[:, :5], y = np.tile(X, (10, 1)) + 100, np.tile(Y, 10)
    monkeypatch.setenv("LABELDP_STREAM_MB", "1")
    monkeypatch.setattr(array_ops.rows, "_VALUES_PER_CHUNK", 2**17)
    options = {"method": "alibi", "epsilon": 4, "epochs": 1, "batch_size": 16}
    tracemalloc.start()
    result = ldp.fit(x, y, classes=3, private_dir=tmp_path / "private", **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.75 * x.nbytes and np.mean(result.predict(x[:400]) == Y) > 0.8


def test_damage_and_lack_of_room_get_clear_errors(tmp_path, monkeypatch):
    monkeypatch.setenv("LABELDP_STREAM_MB", "0")
    content = bytearray((path := write(tmp_path, "a.npz")).read_bytes())
    content[9000] ^= 1
    path.write_bytes(content)
    with pytest.raises(ldp.errors.DataError, match="damaged"):
        ldp.data.read(path)
    monkeypatch.setattr(array_ops.rows, "_VALUES_PER_CHUNK", 100)
    with pytest.raises(ldp.errors.DataError, match="in row 399"):
        ldp.fit(np.vstack([X[1:], np.nan * X[:1]]), Y, classes=3, epsilon=1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    for name in ("a.parquet", "zipped.npz"):
        with pytest.raises(ldp.errors.StorageError, match="TMPDIR"):
            ldp.data.read(write(tmp_path, name))
