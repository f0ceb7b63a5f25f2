import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import blobs, published

import labeldp_jax as ldp
from labeldp_jax.cli import main

X, Y = blobs()


@pytest.fixture(autouse=True)
def _in_a_folder_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", x=X, y=np.array(["a", "b", "c"])[Y])
    np.savez("unlabelled.npz", x=X[:7])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:900])


def labeldp(line):
    try:
        return main(line.split())
    except SystemExit as stop:
        return stop.code


def test_train_then_predict(tmp_path, capsys):
    line = (
        "train --data a.npz --classes c,b,a --epsilon 5 --noise-seed 0 --out run --json"
    )
    assert labeldp(line) == 0
    report = json.loads(capsys.readouterr().out)
    assert report == json.loads((tmp_path / "run/report.json").read_text())
    assert report["test_accuracy"] is None
    assert report["guarantee"] == {
        "protects": "label",
        "neighbours": "replace-one",
        "epsilon": 5,
        "delta": 0,
        "secret_noise": False,
    }

    assert labeldp("predict run --data unlabelled.npz --out p.csv") == 0
    header, *rows = csv.reader((tmp_path / "p.csv").read_text().splitlines())
    assert header == ["prediction", "p_c", "p_b", "p_a"]
    assert [row[0] for row in rows] == ["abc"[label] for label in Y[:7]]
    probabilities = np.array([row[1:] for row in rows], float)
    np.testing.assert_allclose(
        probabilities, ldp.load("run").predict_proba(X[:7]), rtol=1e-6
    )

    before = published(tmp_path / "run")
    assert labeldp(line) == 2
    assert labeldp("predict run --data a.npz --out run/model.json") == 2
    assert published(tmp_path / "run") == before


def test_the_summary_gives_accuracy_and_guarantee(capsys):
    line = "train --method alibi --encoder none --model linear --epsilon 4 --epochs 2"
    assert labeldp(f"{line} --out run") == 0
    summary = capsys.readouterr().out
    assert "epsilon = 4, delta = 0" in summary and "test:       accuracy" in summary


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --out run", "needs an epsilon"),
        ("train --epsilon nan --out run", "epsilon must"),
        ("train --epsilon one --out run", "invalid float"),
        ("train --epsilon 1", "--out"),
        ("train --epsilon 1 --out a.npz", "not a writable folder"),
        ("train --epsilon 1 --data a.npz --out run", "--classes"),
        ("train --epsilon 1 --data a.npz --classes a,b --out run", "not among"),
        ("train --epsilon 1 --data cut.npz --classes 3 --out run", "truncated"),
        ("train --epsilon 1 --data absent.npz --out run", "does not exist"),
        ("train --epsilon 1 --data unlabelled.npz --classes 3 --out run", "no labels"),
        ("predict run --data a.npz --out p.csv", "no model.json"),
    ],
)
def test_bad_input_gets_a_short_message_and_touches_nothing(
    tmp_path, capsys, line, message
):
    before = set(tmp_path.iterdir())
    assert labeldp(line) == 2
    printed = capsys.readouterr()
    assert message in printed.err and len(printed.err.splitlines()) <= 2
    assert not printed.out and set(tmp_path.iterdir()) == before


def test_help_imports_nothing_heavy():
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "labeldp_jax",
        "train",
        "--help",
    ]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--epsilon" in finished.stdout and "numpy" not in finished.stderr


def test_a_killed_run_resumes_with_the_same_noisy_labels(tmp_path, capsys):
    line = "train --data a.npz --classes a,b,c --method alibi --epsilon 1 --epochs 200 --out run"
    command = [sys.executable, "-m", "labeldp_jax", *line.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(text.startswith("epoch 1/") for text in process.stderr)
        process.kill()
    release = (tmp_path / "run.private/release.safetensors").read_bytes()
    assert labeldp(line) == 0
    assert "resuming after epoch" in capsys.readouterr().err
    assert (tmp_path / "run.private/release.safetensors").read_bytes() == release
    assert [entry["epoch"] for entry in ldp.load("run").report["history"]] == [
        *range(1, 201)
    ]


def test_account_marks_what_is_private_and_releases_on_request(tmp_path, capsys):
    np.save("votes.npy", np.tile([240, 10], (100, 1)))
    np.save("answered.npy", np.arange(100) % 2)
    line = "account --votes votes.npy --threshold 240 --sigma1 150 --sigma2 40 --delta 1e-5"
    assert labeldp(f"{line} --json --plot cost.png") == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["expected_answered"] == pytest.approx(50)
    assert summary["data_dependent_epsilon"] < summary["worst_case_epsilon"]
    assert "data_dependent_epsilon" in summary["private"]
    assert (tmp_path / "cost.png").stat().st_mode & 0o077 == 0
    assert labeldp(f"{line} --release-order 14") == 2
    assert labeldp(f"{line} --release-order 14 --answered answered.npy") == 0
    assert "released:" in capsys.readouterr().out


def test_randomize_then_train_then_predict_on_a_table(tmp_path, capsys):
    rows = [f"{a:.3f},{b:.3f},{'abc'[y]}" for (a, b, *_), y in zip(X, Y, strict=True)]
    (tmp_path / "a.csv").write_text("\n".join(["u,v,Label", *rows]))
    assert (
        labeldp(
            "randomize --data a.csv --classes a,b,c --epsilon 3 --noise-seed 0 --out b.csv"
        )
        == 0
    )
    assert "9.1% are expected" in capsys.readouterr().out
    assert labeldp("train --data b.csv --encoder whiten --out run") == 0
    assert "epsilon = 3," in (out := capsys.readouterr().out) and "NOT SECRET" in out
    assert labeldp("predict run --data a.csv --id label --out p.csv") == 0
    _, *predictions = csv.reader((tmp_path / "p.csv").read_text().splitlines())
    assert np.mean([row[0] == row[-1] for row in predictions]) > 0.85
