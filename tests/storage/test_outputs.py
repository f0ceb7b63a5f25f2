import os

import numpy as np
import pytest
from matplotlib.figure import Figure

from labeldp_jax import cli, storage
from labeldp_jax.app.run import folders
from labeldp_jax.app.run.store import open_store
from labeldp_jax.errors import StorageError


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_known_under_another_name(tmp_path, link):
    (tmp_path / "in").write_text("mine")
    link(tmp_path / "in", tmp_path / "out")
    storage.check_replaceable(tmp_path / "out", [None, np.zeros(2)], lambda _: True)
    with pytest.raises(StorageError, match="is an input"):
        storage.check_replaceable(tmp_path / "out", [tmp_path / "in"], lambda _: True)


@pytest.mark.parametrize(
    "name",
    [
        *(f"run/{n}" for n in ("curves.png", "model.json", "model.safetensors")),
        *("run/report.json", "run/audit.json", "run/.lock"),
    ],
)
def test_a_run_replaces_no_file_of_the_users_even_when_it_resumes(tmp_path, name):
    (tmp_path / "run").mkdir()
    (tmp_path / name).write_text("mine")
    with (
        pytest.raises(StorageError),
        folders.reserved(
            out := tmp_path / "run", lambda: folders.check_out(out, may_resume=True)
        ),
    ):
        pass
    assert (tmp_path / name).read_text() == "mine"


def test_a_run_may_replace_its_own_curves_but_not_a_ledger_to_come(tmp_path):
    storage.write_figure(tmp_path / "run/curves.png", Figure())
    folders.private_folder(tmp_path / "run", None)
    with pytest.raises(StorageError, match="is an input"):
        folders.private_folder(tmp_path / "run", None, [tmp_path / "run/report.json"])


@pytest.mark.parametrize("name", ["lock", "run.json", "letter.draft"])
def test_a_folder_of_the_users_does_not_become_private(tmp_path, name):
    (tmp_path / name).write_text("{}")
    tmp_path.chmod(0o755)
    with pytest.raises(StorageError), open_store(tmp_path, {}):
        pass
    assert (tmp_path / name).read_text() == "{}"
    assert tmp_path.stat().st_mode & 0o777 == 0o755


def test_account_replaces_only_its_own_plot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("votes.npy", [[90, 10]] * 5)
    Figure().savefig("mine.png")
    storage.write_figure(tmp_path / "curves.png", Figure())
    command = [
        "account",
        "--votes",
        "votes.npy",
        "--delta",
        "1e-5",
        "--sigma2",
        "20",
        "--plot",
    ]
    names = ("plot.png", "plot.png", "mine.png", "curves.png")
    assert [cli.main([*command, name]) for name in names] == [0, 0, 2, 2]
