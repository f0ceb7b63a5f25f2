import contextlib
import errno
import os
import signal
import subprocess
import sys

import pytest

from labeldp_jax import storage
from labeldp_jax.errors import StorageError
from labeldp_jax.storage import drafts

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs modes and signals")

KILLED = """
import os, signal, sys
from pathlib import Path
from labeldp_jax import storage

with storage.drafted(Path(sys.argv[1])) as file:
    file.write(b"labels")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def full(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def kill_a_writer(path):
    run = subprocess.run([sys.executable, "-c", KILLED, path], check=False)
    assert run.returncode == -signal.SIGKILL


@pytest.fixture(params=["links", "no links"])
def system(request, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    if "no links" in request.param:
        monkeypatch.setattr(os, "link", refuse)


@contextlib.contextmanager
def pair(folder, content):
    with drafts.drafted_with_sidecar(folder / "a", folder / "a.about") as files:
        for file in files:
            file.write(content)
        yield


def test_a_killed_writer_leaves_a_private_draft_until_a_later_write(tmp_path):
    kill_a_writer(tmp_path / "a[1]")
    (draft,) = tmp_path.iterdir()
    assert draft.stat().st_mode & 0o777 == 0o700
    (older := tmp_path / ".a[1].0123abcd.draft").touch()  # As earlier versions left it.
    for path in (*draft.iterdir(), draft, older):
        os.utime(path, (0, 0))
    storage.write_bytes(tmp_path / "a[1]", b"new")
    assert contents(tmp_path) == {"a[1]": b"new"}


def test_a_live_writers_draft_is_left_alone(tmp_path, system):
    with storage.drafted(tmp_path / "a") as file:
        file.write(b"last")
        storage.write_bytes(tmp_path / "a", b"first")
    assert contents(tmp_path) == {"a": b"last"}


@pytest.mark.parametrize(("private", "mode"), [(False, 0o640), (True, 0o600)])
def test_new_and_replaced_files_follow_the_umask(tmp_path, system, private, mode):
    before = os.umask(0o027)
    try:
        for _ in range(2):
            storage.write_bytes(tmp_path / "a", b"", private=private)
            assert (tmp_path / "a").stat().st_mode & 0o777 == mode
    finally:
        os.umask(before)


def test_of_two_pairs_at_once_one_is_refused_and_nothing_mixes(tmp_path, system):
    (tmp_path / "a.about").write_bytes(b"stale")
    with (
        pytest.raises(StorageError, match="exists"),
        pair(tmp_path, b"slow"),
        pair(tmp_path, b"quick"),
    ):
        pass
    assert contents(tmp_path) == {"a": b"quick", "a.about": b"quick"}


@pytest.mark.parametrize("good_calls", range(3))
def test_a_disk_that_fills_at_any_step_leaves_neither(
    tmp_path, system, monkeypatch, good_calls
):
    calls = iter([os.fsync] * good_calls)
    monkeypatch.setattr(os, "fsync", lambda file: next(calls, full)(file))
    with pytest.raises(StorageError, match="No space"), pair(tmp_path, b"new"):
        pass
    assert not contents(tmp_path)
