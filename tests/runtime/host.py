"""One of the two processes of test_hosts.py: PORT INDEX PHASE, in the test's folder."""

import json
import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import labeldp_jax as ldp
from labeldp_jax import cli
from labeldp_jax.app.run.store import RunStore
from labeldp_jax.features import spectrum
from labeldp_jax.runtime import hosts
from labeldp_jax.training import layout, vectorized

PATE = (
    "train --method pate --teachers 8 --teacher-model linear --encoder standardize --model linear "
    "--epochs 2 --epsilon 8 --delta 1e-5 --ledger ledger.json --budget 8 "
    "--budget-delta 1e-5 --composition sum --out run --json"
)
ALIBI = {
    "method": "alibi",
    "epsilon": 2,
    "epochs": 2,
    "encoder": "whiten",
    "batch_size": 64,
}
DP_SGD = {"method": "dp-sgd", "epsilon": 2, "delta": 1e-5, "epochs": 1}


def refusal(x, y, **options):
    try:
        ldp.fit(x, y, classes=10, **options)
    except ValueError as error:
        return str(error)


def main(port, index, phase):
    trained, start, put = [], vectorized.Program.start, RunStore.put

    def noting(program, indices):
        trained.extend(indices.tolist())
        return start(program, indices)

    def put_and_die(store, name, arrays):
        put(store, name, arrays)
        if (index, phase, name) == ("1", "killed", "teachers-2"):
            os.kill(os.getpid(), signal.SIGKILL)

    def other_axes(*arguments):
        mean, variances, axes = components(*arguments)
        return mean, variances, -axes

    if index == "1":  # As another machine's eigenvectors may be.
        components, spectrum.components = spectrum.components, other_axes
    vectorized.Program.start, RunStore.put = noting, put_and_die
    layout.choose = lambda *arguments: layout.Layout(arguments[-1], 1, 1, 25)
    assert not cli.main(
        f"{PATE} --coordinator 127.0.0.1:{port} --hosts 2 --host {index}".split()
    )

    x, y = ldp.data.read("digits").train
    found = {"trained": trained[:]}
    for name, options in {"alibi": ALIBI, "dp-sgd": DP_SGD}.items():
        for seed in (None, 0):
            result = ldp.fit(x, y, classes=10, noise_seed=seed, **options)
            found[f"{name} {seed}"] = result.predict_proba(x[:20]).tolist()
    keys = [ldp.secret_key()]
    keys.append(hosts.leaders_key(keys[0]))
    found["keys"] = [jax.random.key_data(key).tolist() for key in keys]
    if not hosts.is_leader():
        Path("mine").mkdir()
        Path("mine/run.json").touch()
    found["refusals"] = [
        refusal(x, np.roll(y, int(index)), **ALIBI),
        refusal(x, y[int(index) :], **ALIBI),
        refusal(x, y, private_dir=["absent", "mine"][int(index)], **ALIBI),
        refusal(x, y, ledger="ledger.json", **ALIBI),
    ]
    found["bfloat16"] = float(hosts.leaders(jax.numpy.bfloat16(3 + int(index))))
    if not hosts.is_leader():
        with pytest.raises(ValueError, match="host 0 alone"):
            ldp.randomize("absent.csv", classes=2, epsilon=1)
    Path(f"found-{index}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
