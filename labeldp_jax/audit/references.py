"""Trains many models by one method, each on its own rows, for an audit."""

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


def plan(given: Inputs, rows: int, options: dict[str, Any]) -> Plan:
    """Returns the plan of `fit(**options)` on so many of the rows."""
    return Settings.of(options).plan(dataclasses.replace(given.info(), rows=rows))


def fit_many(
    given: Inputs,
    rows: np.ndarray,
    x: np.ndarray,
    options: dict[str, Any],
    workspace: RunStore,
    progress: Progress,
    *,
    together: bool,
) -> np.ndarray:
    """Returns [models, len(x), classes] of logits, for each line of `rows`.

    Args:
      together: Train them as one ensemble, if the method can. Otherwise each is a call
        of `fit`, with its own seed and noise.
    """
    lineup = plan(given, rows.shape[1], options).lineup
    seeded = options.get("noise_seed")
    if together and lineup is not None:
        progress.say(f"training {len(rows)} models together")
        found = lineup(given.x, given.y, rows, randomness.noise_key(seeded))
        return training.train_ensemble(
            found.member,
            jax.random.key(options["seed"]),
            found.own,
            found.encoder(x),
            shared=found.shared,
            workspace=workspace,
            name="models",
            progress=progress,
        )

    def logits(number: int, own: np.ndarray) -> np.ndarray:
        progress.say(f"training model {number + 1} of {len(rows)}")
        seeds = {
            "seed": options["seed"] + number,
            "noise_seed": None if seeded is None else (seeded + number) % 2**32,
        }
        result = fitting.fit(
            given.x[own],
            given.y[own],
            classes=given.space.outputs,
            public=given.public,
            **options | seeds,
        )
        return np.log(np.maximum(result.predict_proba(x), 1e-300))

    models = (functools.partial(logits, number, own) for number, own in enumerate(rows))
    return np.stack(
        [workspace.once(f"model-{n}", model) for n, model in enumerate(models)]
    )
