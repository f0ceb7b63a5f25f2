"""Features may be any pytree of arrays whose first axis is the rows."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from labeldp_jax import augment, training
from labeldp_jax.errors import DataError, SettingsError

LOSS = optax.softmax_cross_entropy_with_integer_labels
KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = {
    "tokens": RNG.integers(5, size=(20, 6)),
    "mask": RNG.random((20, 6)) < 0.7,
    "reference": RNG.normal(size=20),
}
Y = np.arange(20) % 3


def flat(x):
    counts = (jax.nn.one_hot(x["tokens"], 5) * x["mask"][..., None]).sum(1)
    return jnp.column_stack([counts, x["reference"]])


def init(key, _):
    return jax.random.normal(key, (6, 3))


OF_TREE = init, lambda weights, x: flat(x) @ weights
OF_MATRIX = init, lambda weights, x: x @ weights


def by_train(model, x):
    recipe = training.Recipe(epochs=2, batch_size=8)
    trainer = recipe.trainer(model, LOSS, 20)
    run = training.train(trainer, recipe, KEY, x, Y, rows=np.arange(20))
    return training.predict_logits(model, run.variables, x)


def by_ensemble(model, x):
    trainer = training.Trainer(model, optax.sgd(0.1), LOSS)
    member = training.members.supervised(trainer, steps=2, batch_size=4)
    own = jax.tree.map(lambda a: a.reshape(2, 10, *a.shape[1:]), (x, Y))
    return training.train_ensemble(member, KEY, own, x, devices=jax.devices()[:2])


@pytest.mark.parametrize("run", [by_train, by_ensemble])
def test_a_pytree_trains_as_the_same_numbers_in_a_matrix_do(run):
    wanted = run(OF_MATRIX, np.asarray(jax.jit(flat)(X)))
    np.testing.assert_allclose(run(OF_TREE, X), wanted, atol=1e-5)


def test_init_needs_only_shapes():
    like = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((10**9, *a.shape[1:]), a.dtype), X
    )
    trainer = training.Trainer(OF_TREE, optax.sgd(0.1), LOSS)
    assert training.count_rows(like) == 10**9
    chex.assert_trees_all_equal(trainer.init(KEY, like), trainer.init(KEY, X))


def test_arrays_of_different_lengths_are_refused():
    trainer = training.Trainer(OF_TREE, optax.sgd(0.1), LOSS)
    state, uneven = trainer.init(KEY, X), X | {"reference": np.ones(1)}
    with pytest.raises(DataError, match="one length"):
        trainer.step(state, uneven, Y)
    with pytest.raises(DataError, match="one length"):
        training.predict_logits(OF_TREE, state.average, uneven)


def test_mixup_blends_all_floats_alike_and_refuses_tokens():
    mix = jax.jit(functools.partial(augment.mixup, KEY, alpha=1.0))
    x = X["reference"]
    (first, second), share = mix((x, 2 * x[:, None]))
    np.testing.assert_allclose(
        first, share * x + (1 - share) * np.roll(x, 1), atol=1e-6
    )
    np.testing.assert_allclose(second[:, 0], 2 * first, atol=1e-6)
    with pytest.raises(DataError, match="tokens or masks"):
        mix(X)


def test_a_pytree_is_not_flipped():
    trainer = training.Recipe(epochs=1, flip=True).trainer(OF_TREE, LOSS, 20)
    with pytest.raises(SettingsError, match="one array of images"):
        trainer.step(trainer.init(KEY, X), X, Y)
