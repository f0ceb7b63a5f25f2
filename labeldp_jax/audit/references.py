"""Reference models: many trained by one method, each on its own rows, for an audit."""

import dataclasses
import functools
import warnings
from typing import Any

import jax
import numpy as np

from labeldp_jax import errors, randomness, training
from labeldp_jax.app import fitting, label_reading
from labeldp_jax.app.inputs import Inputs
from labeldp_jax.app.plans.base import Plan
from labeldp_jax.app.reading import Reading
from labeldp_jax.app.run.store import RunStore
from labeldp_jax.app.settings import Settings
from labeldp_jax.base import Progress


def plan(inputs: Inputs, rows: int, options: dict[str, Any]) -> Plan:
    """Returns the plan of `fit(**options)` on so many of the rows."""
    return Settings.of(options).plan(dataclasses.replace(inputs.info(), rows=rows))


def reads_table(inputs: Inputs) -> bool:
    """Tells whether each fit gets rows of the table, whose ids and texts the array lacks.

    A pretrained encoder runs once for all fits, and private records have dense features alone.
    """
    return not (inputs.table is None or inputs.hides_features or inputs.embedder)


def _features(inputs: Inputs, rows: np.ndarray) -> object:
    if inputs.table is not None and reads_table(inputs):
        return inputs.table.take(rows)
    return inputs.x[rows]


def _reading_options(inputs: Inputs, reading: Reading) -> dict[str, Any]:
    """Returns the arguments with which `fit` reads `_features` as the audit read them all."""
    if not reads_table(inputs):
        return {"public": inputs.public, "allow": reading.allow}
    label = inputs.origin.label
    secret = label_reading.columns_named(inputs.table, [label] if label else [])
    return {
        "ignore": [*secret, *reading.unused],
        "categorical": reading.categorical,
        "text": reading.text,
        "allow": reading.allow,
    }


def fit_many(
    inputs: Inputs,
    reading: Reading,
    rows: np.ndarray,
    asked: np.ndarray,
    options: dict[str, Any],
    store: RunStore,
    progress: Progress,
    *,
    together: bool,
) -> np.ndarray:
    """Returns [models, len(asked), classes] of logits, for each line of `rows`.

    Args:
      asked: The places of the rows to predict.
      together: Train them as one ensemble, if the method can. Otherwise each is a call
        of `fit`, with its own seed and noise.
    """
    planned = plan(inputs, rows.shape[1], options)
    if not (planned.reads_sparse and reads_table(inputs)):
        inputs.warn_of_dense_use()
    lineup = planned.lineup
    noise_seed = options.get("noise_seed")
    if together and lineup is not None:
        progress.say(f"training {len(rows)} models together")
        ensemble = lineup(inputs.x, inputs.y, rows, randomness.noise_key(noise_seed))
        return training.train_ensemble(
            ensemble.member,
            jax.random.key(options["seed"]),
            ensemble.own,
            ensemble.encoder(inputs.x[asked]),
            shared=ensemble.shared,
            workspace=store,
            name="models",
            progress=progress,
        )

    def logits(number: int, model_rows: np.ndarray) -> np.ndarray:
        progress.say(f"training model {number + 1} of {len(rows)}")
        seeds = {
            "seed": options["seed"] + number,
            "noise_seed": None if noise_seed is None else (noise_seed + number) % 2**32,
        }
        # The audit has warned of the data as a whole.
        with warnings.catch_warnings(action="ignore", category=errors.DataWarning):
            result = fitting.fit(
                _features(inputs, model_rows),
                inputs.y[model_rows],
                classes=inputs.space.outputs,
                **_reading_options(inputs, reading),
                **options | seeds,
            )
            probabilities = result.predict_proba(_features(inputs, asked))
        return np.log(np.maximum(probabilities, 1e-300))

    models = (
        functools.partial(logits, number, model_rows)
        for number, model_rows in enumerate(rows)
    )
    return np.stack([store.once(f"model-{n}", model) for n, model in enumerate(models)])
