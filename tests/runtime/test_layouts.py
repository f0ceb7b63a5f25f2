"""A TPU may give the host an array that is laid out by columns. No result depends on that."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import wedges

import labeldp_jax as ldp

X, Y = wedges(400)
TABLE = pd.DataFrame(X.round(3)).add_prefix("x").assign(label=Y)


def by_columns(monkeypatch):
    """Lays out whatever comes back from the device by columns, unless an order is asked for."""
    converted = []

    def forcing(convert):
        def forced(value, *arguments, **options):
            array = convert(value, *arguments, **options)
            if (
                not isinstance(value, jax.Array)
                or array.ndim < 2
                or options.get("order")
            ):
                return array
            converted.append(array.shape)
            return np.asfortranarray(array)

        return forced

    for name in ("asarray", "array"):
        monkeypatch.setattr(np, name, forcing(getattr(np, name)))
    get = jax.device_get
    on_host = forcing(get)
    monkeypatch.setattr(jax, "device_get", lambda tree: jax.tree.map(on_host, tree))
    return converted


def trained(folder, **options):
    ldp.fit(X, Y, classes=3, epsilon=4, noise_seed=0, out=folder, **options)
    return ldp.load(folder).predict_proba(X)


def randomized(folder):
    options = {"mechanism": "laplace", "allow": ["second-release"], "noise_seed": 0}
    release = ldp.randomize(TABLE, label="label", classes=3, epsilon=1, **options)
    return release.table.to_pandas().select_dtypes("number").to_numpy()


@pytest.mark.parametrize(
    ("run", "options"),
    [
        (trained, {}),
        (trained, {"method": "alibi", "model": "mlp", "epochs": 1}),
        (trained, {"method": "cluster-prior", "encoder": "whiten"}),
        (trained, {"method": "pate", "encoder": "whiten", "delta": 1e-5}),
        (randomized, {}),
    ],
    ids=["auto", "alibi", "cluster-prior", "pate", "randomize"],
)
def test_results_are_the_same_by_columns(run, options, tmp_path, monkeypatch):
    by_rows = run(tmp_path / "a", **options)
    converted = by_columns(monkeypatch)
    np.testing.assert_allclose(run(tmp_path / "b", **options), by_rows, atol=1e-3)
    assert converted or run is randomized  # That asks for each array by rows.
