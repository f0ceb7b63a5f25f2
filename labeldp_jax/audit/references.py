"""Reference models: many trained by one method, each on its own rows, for an audit."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from labeldp_jax import randomness, training
from labeldp_jax.app import fitting
from labeldp_jax.app.inputs import Inputs
from labeldp_jax.app.plans.base import Plan
from labeldp_jax.app.run.store import RunStore
from labeldp_jax.app.settings import Settings
from labeldp_jax.base import Progress


def plan(inputs: Inputs, rows: int, options: dict[str, Any]) -> Plan:
    """Returns the plan of `fit(**options)` on so many of the rows."""
    return Settings.of(options).plan(dataclasses.replace(inputs.info(), rows=rows))


def fit_many(
    inputs: Inputs,
    rows: np.ndarray,
    x: np.ndarray,
    options: dict[str, Any],
    store: RunStore,
    progress: Progress,
    *,
    together: bool,
) -> np.ndarray:
    """Returns [models, len(x), classes] of logits, for each line of `rows`.

    Args:
      together: Train them as one ensemble, if the method can. Otherwise each is a call
        of `fit`, with its own seed and noise.
    """
    lineup = plan(inputs, rows.shape[1], options).lineup
    noise_seed = options.get("noise_seed")
    if together and lineup is not None:
        progress.say(f"training {len(rows)} models together")
        ensemble = lineup(inputs.x, inputs.y, rows, randomness.noise_key(noise_seed))
        return training.train_ensemble(
            ensemble.member,
            jax.random.key(options["seed"]),
            ensemble.own,
            ensemble.encoder(x),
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
        result = fitting.fit(
            inputs.x[model_rows],
            inputs.y[model_rows],
            classes=inputs.space.outputs,
            public=inputs.public,
            **options | seeds,
        )
        return np.log(np.maximum(result.predict_proba(x), 1e-300))

    models = (
        functools.partial(logits, number, model_rows)
        for number, model_rows in enumerate(rows)
    )
    return np.stack([store.once(f"model-{n}", model) for n, model in enumerate(models)])
