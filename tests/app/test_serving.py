"""A table's model or a linear head loads and predicts without JAX, and no model hangs in a fork."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import labeldp_jax as ldp
from labeldp_jax.data.tables import files
from labeldp_jax.data.tables.schema import Schema

SAMPLES = Path(__file__).parents[1] / "samples"


def run(code):
    command = [
        sys.executable,
        "-W",
        "ignore",
        "-c",
        f"import labeldp_jax as ldp\n{code}",
    ]
    done = subprocess.run(
        command, cwd=SAMPLES, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_loading_and_predicting_import_no_jax():
    said = run("""
import glob, sys
for name in ("jax", "jaxlib", "flax", "optax", "chex", "lightgbm", "matplotlib", "rich"):
    sys.modules[name] = None
for name in ("v1-trees", "v1-counts", "v2-two-part", "v2-exposure", "v2-pairs", "v2-table-rules-3"):
    result = ldp.load(f"{name}/run")
    print(len(result.predict(*glob.glob(f"{name}/data.*"))) > 1, result.guarantee is not None)
try:
    ldp.load("v1-cnn/run")
except ldp.errors.SettingsError as error:
    print(error)
""")
    assert said.count("True True") == 6 and "Install labeldp-jax with all" in said


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system does not fork.")
def test_a_forked_worker_predicts_or_says_why_not():
    said = run("""
import os
models = {name: ldp.load(f"{name}/run") for name in ("v1-counts", "v1-cnn")}
def predict():
    for name, result in models.items():
        try:
            print(name, result.predict(f"{name}/data.npz").ndim, flush=True)
        except ldp.errors.SettingsError as error:
            print(name, error, flush=True)
predict()
if not (child := os.fork()):
    predict()
    os._exit(0)
os.waitpid(child, 0)
""").splitlines()
    assert (
        said[:3] == ["v1-counts 1", "v1-cnn 1", "v1-counts 1"] and "forked" in said[3]
    )


def rows(count, seed=0):
    rng = np.random.default_rng(seed)
    towns = ["Ulm", "New York", "São Paulo", "NA", ""]
    return [
        {
            "Age": 1e9 + rng.integers(90).item(),
            "town": str(rng.choice(towns)),
            "ill": n % 2 == 0,
        }
        for n in range(count)
    ]


@pytest.mark.filterwarnings("ignore::labeldp_jax.errors.DataWarning")
@pytest.mark.parametrize("rules", [1, 2, 3])
def test_one_dict_has_the_features_of_a_table_or_goes_the_long_way(rules):
    schema = Schema.fit(files.read(rows(60)), ignore=[], rules=rules)
    changes = [{}, {"Age": 7}, {"town": " NEW YORK "}, {"ill": 0.5}, {"note": [1]}]
    odd = [{"Age": "7"}, {"Age": np.nan}, {"Age": None}, {"town": "Bonn"}, {"age": 1}]
    for change in changes:
        row = {"Age": 1e9 + 3, "town": "Ulm", "ill": True} | change
        assert (schema.plain_row(row) == schema.features(files.read([row]))).all()
    assert [schema.plain_row(row | change) for change in odd] == [None] * len(odd)
    for row in rows(20, 1):
        plain = schema.plain_row(row)
        assert plain is None or (plain == schema.features(files.read([row]))).all()


@pytest.mark.parametrize(
    "options", [{"model": "trees"}, {"model": "linear", "encoder": "kernel"}]
)
def test_numpy_and_jax_give_one_prediction(options):
    x = np.random.default_rng(0).normal(size=(400, 3)).astype(np.float32)
    y = (x[:, 0] * x[:, 1] > 0).astype(int) + (x[:, 2] > 1)
    result = ldp.fit(x, y, classes=3, method="none", **options)
    by_numpy = result.predict_proba(x)
    assert np.mean(by_numpy.argmax(1) == y) > 0.7
    np.testing.assert_allclose(
        np.exp(result.apply(result.params, x)), by_numpy, atol=1e-4
    )
