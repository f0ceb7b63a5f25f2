"""The scripts in experiments/antipodes, on a few made-up images."""

import json
import sys

import numpy as np
import pytest
from scipy import special

import labeldp_jax as ldp
from experiments import recording
from experiments.antipodes import alibi, pate_fm, table

Y = np.arange(200) % 10


def images(labels, seed):
    """Each class is a brightness, and each pixel has a little noise."""
    noise = np.random.default_rng(seed).integers(10, size=(len(labels), 8, 8, 3))
    return (25 * labels[:, None, None, None] + noise).astype(np.uint8)


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Returns what sets the command line."""
    data = tmp_path / "data.npz"
    test = {"x_test": images(Y[:20], 1), "y_test": Y[:20]}
    np.savez(data, x=images(Y, 0), y=Y, classes=10, **test)
    monkeypatch.setattr(ldp, "setup", lambda: None)
    monkeypatch.setattr(recording, "RUNS", tmp_path)
    usual = f"script --data {data} --runs {tmp_path}/runs"
    return lambda flags: monkeypatch.setattr(sys, "argv", f"{usual} {flags}".split())


def test_jobs_share_the_runs_and_the_last_writes_the_table(
    command, tmp_path, monkeypatch, capsys
):
    made = []

    def fit(self, labels, run):
        made.append((run.settings["epsilon"], run.settings["prior"]))
        return None, {"guarantee": {"delta": 0}, "test_accuracy": 0.5}

    monkeypatch.setattr(table.Table, "fit", fit)
    main = alibi.main
    command("--epsilon 1 2 --jobs 2 --job 1")
    with pytest.raises(SystemExit) as ended:
        main()
    assert not ended.value.code and not (tmp_path / "alibi.png").exists()
    assert made == [(2, "head"), (2, "none")]
    command("--epsilon 1 2 --jobs 2 --job 0")
    main()
    command("--epsilon 1")
    main()
    assert made[2:] == [(1, "head"), (1, "none")]
    assert "| plain ALIBI | 50.0 |\n" in capsys.readouterr().out
    assert (tmp_path / "alibi.png").exists()


def test_students_of_the_same_teachers_go_to_one_job():
    methods = [("pate-fm", 0), ("pate-fm", 1), ("alibi", 0), ("pate-fm", 0)]
    runs = [table.Run("", {"method": name}, draw) for name, draw in methods]
    assert table.job_of_each(runs, 3) == [0, 1, 2, 0]


def test_the_papers_alibi_is_plain_and_augmented(command):
    command("--scale paper")
    settings = table.Table.begin("", "").alibi(1.0)
    assert (settings["flip"], settings["crop"], settings["prior"]) == (True, 4, "none")


@pytest.mark.parametrize("epsilon", [0.1, 0.29, 1.6])
def test_the_papers_noise_is_scaled_to_spend_the_epsilon(epsilon):
    noise = table.paper_noise(epsilon)
    assert noise["sigma1"] / noise["sigma2"] == pytest.approx(800 / 500)
    mu = np.sqrt(500 / noise["sigma1"] ** 2 + 2 * 250 / noise["sigma2"] ** 2)
    above, below = special.ndtr([mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu])
    assert 0.99e-5 < above - np.exp(epsilon) * below <= 1e-5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::labeldp_jax.errors.PrivacyWarning")
def test_pate_fm_trains_its_teachers_once(
    command, tmp_path, monkeypatch, capsys, seeded_secret_keys
):
    votes, vote = [], ldp.methods.PateMethod.vote

    def counted(self, key, x, y, asked, **more):
        votes.append(vote(self, key, x, y, asked, **more))
        return votes[-1]

    monkeypatch.setattr(ldp.methods.PateMethod, "vote", counted)
    monkeypatch.setitem(table.HEAD_TEACHERS, 10, 4)
    monkeypatch.setitem(table.PRESETS["small"].options, "steps", 20)
    command("--scale small --epsilon 50 100")
    pate_fm.main()
    assert len(votes) == 1
    assert "not safe to publish" in capsys.readouterr().out
    lines = [json.loads(path.read_text()) for path in tmp_path.glob("runs/*.json")]
    assert len(lines) == 2 and all(line["data_dependent_epsilon"] > 0 for line in lines)
    reports = [path.read_text() for path in tmp_path.glob("runs/*/report.json")]
    assert len(reports) == 2 and "data_dependent" not in "".join(reports)

    in_input_order = table.Table.begin("", "")._votes(Y, 0)
    assert np.mean(in_input_order.argmax(-1) == Y) > 0.3
