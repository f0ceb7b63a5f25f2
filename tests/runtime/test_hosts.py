import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from runtime import host

import labeldp_jax as ldp
from labeldp_jax.cli import main


@contextlib.contextmanager
def two_hosts(folder, phase):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    with contextlib.ExitStack() as stack:
        processes = [
            subprocess.Popen(
                [sys.executable, host.__file__, port, index, phase],
                cwd=folder,
                env=os.environ | {"JAX_PLATFORMS": "cpu"},
                stdout=stack.enter_context(Path(folder, f"out-{index}").open("w")),
            )
            for index in "01"
        ]
        for process in processes:
            stack.callback(process.wait)
            stack.callback(process.kill)
        yield processes


@pytest.mark.slow
def test_two_hosts_make_one_release_and_survive_a_kill(tmp_path):
    with two_hosts(tmp_path, "killed") as processes:
        assert processes[1].wait(300) == -9
    kept = {p: p.read_bytes() for p in tmp_path.glob("run.private/*.safetensors")}
    charged = json.loads((tmp_path / "ledger.json").read_text())
    assert tmp_path / "run.private/teachers-2.safetensors" in kept

    with two_hosts(tmp_path, "resumed") as processes:
        assert [process.wait(300) for process in processes] == [0, 0]
    first, second = (
        json.loads((tmp_path / f"found-{i}.json").read_text()) for i in "01"
    )
    assert (first["trained"], second["trained"]) == ([4, 6], [5, 7])
    assert all(path.read_bytes() == content for path, content in kept.items())
    releases = json.loads((tmp_path / "ledger.json").read_text())["releases"]
    assert releases.keys() == charged["releases"].keys()
    assert [release["epsilon"] for release in releases.values()] == [8]
    assert (
        json.loads((tmp_path / "out-0").read_text())
        == ldp.load(tmp_path / "run").report
    )
    assert not (tmp_path / "out-1").read_text()

    x, y = ldp.data.read("digits").train
    for name, options in {"alibi": host.ALIBI, "dp-sgd": host.DP_SGD}.items():
        with jax.default_device(jax.devices("cpu")[0]):
            alone = ldp.fit(x, y, classes=10, noise_seed=0, **options).predict_proba(
                x[:20]
            )
        np.testing.assert_allclose(first[f"{name} 0"], alone, atol=1e-4)
        assert first[f"{name} None"] == second[f"{name} None"]
        assert not np.allclose(first[f"{name} None"], alone, atol=1e-3)

    assert (
        second["keys"][0] != first["keys"][0] == first["keys"][1] == second["keys"][1]
    )
    assert second["bfloat16"] == 3
    causes = [
        ("hosts differ", "differ in their labels"),
        ("Host 1 cannot start", "each row needs one"),
        ("Move the folder",) * 2,
        ("past its budget", "Host 0 cannot start"),
    ]
    for pair, *messages in zip(
        causes, first["refusals"], second["refusals"], strict=True
    ):
        assert all(
            cause in message for cause, message in zip(pair, messages, strict=True)
        )


@pytest.mark.parametrize(
    "flags",
    [
        "--hosts 2",
        "--coordinator 127.0.0.1:1",
        "--coordinator 127.0.0.1:1 --hosts 2 --host 2",
    ],
)
def test_an_incomplete_launch_is_refused(flags, tmp_path, capsys):
    assert main(f"train --epsilon 1 --out {tmp_path}/run {flags}".split()) == 2
    assert "host" in capsys.readouterr().err and not [*tmp_path.iterdir()]
