import json
import os

import numpy as np
import pytest

from labeldp_jax import array_ops, storage
from labeldp_jax.app.run.store import open_store
from labeldp_jax.errors import StorageError


def test_arrays_come_back_whole(tmp_path):
    arrays = {"scalar": np.int32(3), "strided": np.arange(12.0).reshape(3, 4).T}
    storage.write_arrays(tmp_path / "a", arrays)
    restored = storage.read_arrays(tmp_path / "a")
    for name, array in arrays.items():
        np.testing.assert_array_equal(restored[name], array, strict=True)


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-5], lambda b: b[:-1] + b"!", lambda b: b""]
)
def test_damage_is_noticed(tmp_path, damage):
    path = tmp_path / "a"
    storage.write_arrays(path, {"a": np.arange(9)})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StorageError, match="truncated or damaged"):
        storage.read_arrays(path)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    path = tmp_path / "a"
    path.write_text(json.dumps({"format": "labeldp_jax.model", "format_version": 99}))
    with pytest.raises(StorageError, match="Upgrade"):
        storage.read_json(path, "model")


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    storage.write_bytes(tmp_path / "a", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match="No space"):
        storage.write_bytes(tmp_path / "a", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_tree_of_other_shapes_is_refused():
    with pytest.raises(StorageError, match="a/b"):
        array_ops.unflatten({"a": {"b": np.zeros(2)}}, {"a/b": np.zeros(3)})


def test_once_draws_once_and_notices_a_loss(tmp_path):
    for value in (1, 2):
        with open_store(tmp_path, {}) as workspace:
            assert workspace.once("noise", lambda value=value: value) == 1
    (tmp_path / "noise.safetensors").unlink()
    with (
        open_store(tmp_path, {}) as workspace,
        pytest.raises(StorageError, match="lost"),
    ):
        workspace.once("noise", lambda: 3)


def test_two_runs_cannot_share_a_folder(tmp_path):
    with (
        open_store(tmp_path, {}),
        pytest.raises(StorageError, match="Another run"),
        open_store(tmp_path, {}),
    ):
        pass


def test_somebody_elses_folder_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").touch()
    tmp_path.chmod(0o755)
    with (
        pytest.raises(StorageError, match="other files"),
        open_store(tmp_path, {}),
    ):
        pass
    assert tmp_path.stat().st_mode & 0o777 == 0o755
