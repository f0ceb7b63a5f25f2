import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import blobs

from labeldp_jax import models, training
from labeldp_jax.app.run.store import open_store
from labeldp_jax.errors import SettingsError

LOSS = optax.softmax_cross_entropy_with_integer_labels
X, Y = blobs()
KEY = jax.random.key(0)


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x, *, deterministic):
        x = nn.BatchNorm(use_running_average=deterministic, momentum=0.5)(x)
        return nn.Dense(3)(nn.Dropout(0.5, deterministic=deterministic)(x))


def run(recipe, model=None, **options):
    trainer = recipe.trainer(model or Normed(), LOSS, len(X))
    return training.train(trainer, recipe, KEY, X, Y, rows=np.arange(len(X)), **options)


def test_one_step_by_hand():
    trainer = training.Trainer(models.Linear(3), optax.sgd(0.5), LOSS, ema_decay=0.9)
    state, info = trainer.step(trainer.init(KEY, X), X, Y)
    kernel = 0.5 * X.T @ (np.eye(3)[Y] - 1 / 3) / len(X)
    assert info.loss == pytest.approx(np.log(3), rel=1e-5)
    np.testing.assert_allclose(
        state.variables["params"]["Dense_0"]["kernel"], kernel, atol=1e-5
    )
    # The decay warms up from 1/10.
    np.testing.assert_allclose(
        state.average["params"]["Dense_0"]["kernel"], 0.9 * kernel, atol=1e-5
    )


def test_batch_norm_and_dropout_follow_the_mode():
    trainer = training.Trainer(Normed(), optax.sgd(0.0), LOSS)
    step = jax.jit(trainer.step)
    state, first = step(trainer.init(KEY, X), X, Y)
    mean = state.variables["batch_stats"]["BatchNorm_0"]["mean"]
    np.testing.assert_allclose(mean, X.mean(0) / 2, atol=1e-5)
    assert step(state, X, Y)[1].loss != first.loss
    np.testing.assert_allclose(
        trainer.logits(state, X)[:1], trainer.logits(state, X[:1]), atol=1e-5
    )


def test_mixup_mixes_the_targets_as_it_mixes_the_inputs():
    def mix(key, x):
        return 0.7 * x + 0.3 * jnp.roll(x, 1, axis=0), jnp.full(len(x), 0.7)

    trainer = training.Trainer(models.Linear(3), optax.sgd(1.0), LOSS, mix=mix)
    state, _ = trainer.step(trainer.init(KEY, X), X, Y)
    x, targets = (mix(None, array)[0] for array in (X, np.eye(3)[Y]))
    kernel = state.variables["params"]["Dense_0"]["kernel"]
    np.testing.assert_allclose(kernel, x.T @ (targets - 1 / 3) / len(X), atol=1e-5)


def test_the_step_is_traced_once():
    traces = []

    def loss(logits, labels):
        traces.append(1)
        return LOSS(logits, labels)

    recipe = training.Recipe(epochs=3)
    trainer = recipe.trainer(Normed(), loss, len(X))
    training.train(trainer, recipe, KEY, X, Y, rows=np.arange(len(X)))
    assert len(traces) == 1


def test_early_stopping_returns_the_best_epoch():
    seen = []

    def validate(variables):
        seen.append(jax.tree.map(np.array, variables))
        return {"validation_loss": [3, 1, 2, 2, 0][len(seen) - 1]}

    trained = run(training.Recipe(epochs=5, patience=2), validate=validate)
    assert (trained.epoch, len(trained.history)) == (2, 4)
    chex.assert_trees_all_equal(trained.variables, seen[1])


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    recipe, losses = training.Recipe(epochs=4), iter([1.0, 1.0])
    with open_store(tmp_path, {}) as store:
        with pytest.raises(StopIteration):
            run(
                recipe,
                validate=lambda _: {"validation_loss": next(losses)},
                workspace=store,
            )
        resumed = run(
            recipe, validate=lambda _: {"validation_loss": 0.0}, workspace=store
        )
    assert [entry["validation_loss"] for entry in resumed.history] == [1, 1, 0, 0]
    chex.assert_trees_all_equal(resumed.variables, run(recipe).variables)


def test_divergence_is_an_error():
    with pytest.raises(SettingsError, match="diverged"):
        run(training.Recipe(epochs=1, learning_rate=1e30), models.MLP(3))


def test_sgd_follows_the_schedule_of_alibis_paper():
    recipe = training.Recipe(
        epochs=200, optimizer="sgd", learning_rate=0.1, weight_decay=0
    )
    optimizer = recipe.trainer(models.Linear(2), None, recipe.batch_size).optimizer

    def step(state, _):
        update, state = optimizer.update(1.0, state, 0.0)
        return state, -update

    sizes = jax.lax.scan(step, optimizer.init(0.0), length=200)[1]
    epochs = np.arange(200)
    rates = np.where(epochs < 30, 0.1 * (epochs + 1) / 30, 0.1 * 0.2 ** (epochs // 60))
    np.testing.assert_allclose(
        sizes, rates * (1 - 0.9 ** (epochs + 2)) / 0.1, rtol=1e-4
    )


@pytest.mark.parametrize(
    "given",
    [
        {"workspace": "folder"},
        {"workspace": {}},
        {"progress": print},
        {"progress": True},
    ],
)
def test_a_workspace_or_progress_of_the_wrong_type_is_refused(given):
    message = f"{next(iter(given))} must be a training"
    with pytest.raises(SettingsError, match=message):
        run(training.Recipe(epochs=1), models.Linear(3), **given)
    with pytest.raises(SettingsError, match=message):
        own = X[None], Y[None]
        training.train_ensemble(training.members.ridge(3), KEY, own, X, **given)


def test_a_step_gives_the_means_of_what_is_measured():
    trainer = training.Trainer(models.Linear(3), optax.sgd(0.5), LOSS)

    def measure(logits, labels):
        return {"first": logits.argmax(-1) == labels}

    _, info = trainer.step(trainer.init(KEY, X), X, Y, measure=measure)
    assert info.figures == {"first": pytest.approx(np.mean(Y == 0))}
