import dataclasses
import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from labeldp_jax import models, training
from labeldp_jax.app.run.store import RunStore
from labeldp_jax.errors import SettingsError

LOSS = optax.softmax_cross_entropy_with_integer_labels
KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(12, 4)).astype(np.float32)
Y = np.arange(12) % 3
GRADIENT = -X.T @ (np.eye(3)[Y] - 1 / 3) / len(X)  # Of the kernel, at zero.


def first_step(optimizer):
    recipe = training.Recipe(epochs=1, optimizer=optimizer)
    trainer = recipe.trainer(models.Linear(3), LOSS, len(X))
    state, _ = jax.jit(trainer.step)(trainer.init(KEY, X), X, Y)
    return state.variables["params"]["Dense_0"]


def test_ones_own_optimizer_is_used_as_it_is():
    found = first_step(optax.sgd(0.7))["kernel"]
    np.testing.assert_allclose(found, -0.7 * GRADIENT, atol=1e-6)


def test_polyaks_step_gets_the_loss():
    found = first_step(optax.polyak_sgd(max_learning_rate=100))["kernel"]
    rate = np.log(3) / (GRADIENT**2).sum()
    np.testing.assert_allclose(found, -rate * GRADIENT, rtol=1e-4)


def test_a_line_search_gets_the_objective():
    layer = first_step(optax.lbfgs())
    assert LOSS(X @ layer["kernel"] + layer["bias"], Y).mean() < np.log(3) - 0.05


def test_a_bare_gradient_is_refused_by_an_optimizer_that_needs_the_loss():
    trainer = training.Trainer(models.Linear(3), optax.polyak_sgd(), LOSS)
    state = trainer.init(KEY, X)
    with pytest.raises(SettingsError, match="needs 'value'"):
        trainer.update(state, state.variables["params"], {})


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.noisy_sgd(0.1, key=1),
        optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau(patience=1)),
        optax.MultiSteps(optax.adam(0.1), 3),
        optax.adam(0.1, mu_dtype=jnp.bfloat16),
    ],
    ids=["key", "plateau", "accumulating", "bfloat16"],
)
def test_any_optimizers_state_survives_a_checkpoint(optimizer, tmp_path):
    def run(epochs, store=None):
        recipe = training.Recipe(epochs=epochs, batch_size=6, optimizer=optimizer)
        trainer = recipe.trainer(models.Linear(3), LOSS, len(X))
        rows = np.arange(len(X))
        return training.train(trainer, recipe, KEY, X, Y, rows=rows, workspace=store)

    run(1, RunStore(tmp_path))
    resumed = run(3, RunStore(tmp_path))
    chex.assert_trees_all_equal(resumed.variables, run(3).variables)


def test_a_rate_that_would_be_ignored_is_refused():
    own = optax.sgd(0.1)
    tuned = training.Recipe(epochs=1, learning_rate=0.5)
    assert tuned.replace(optimizer=own).optimizer is own
    with pytest.raises(SettingsError, match="weight_decay would have no effect"):
        tuned.replace(optimizer=own, weight_decay=0.05)
    with pytest.raises(SettingsError, match="learning_rate would have no effect"):
        training.Recipe(epochs=1, optimizer=own, learning_rate=0.5)
    with pytest.raises(SettingsError, match="optax optimiser"):
        training.Recipe(epochs=1, optimizer=optax.adam)


def test_a_recipe_is_described_in_json():
    named = training.Recipe(epochs=2, optimizer="sgd")
    assert named.describe() == dataclasses.asdict(named)
    own = json.loads(json.dumps(named.replace(optimizer=optax.sgd(0.1)).describe()))
    assert (own["optimizer"], own["learning_rate"], own["epochs"]) == (
        "custom",
        None,
        2,
    )
