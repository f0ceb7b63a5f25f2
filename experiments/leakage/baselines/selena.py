"""SELENA (Tang et al., 2022): label each row by models that never saw it, then distil."""

import functools

import jax
import jax.numpy as jnp

from experiments.leakage.baselines import plain


@functools.partial(jax.jit, static_argnames=("setup", "models", "absent"))
def soft_labels(setup: plain.Setup, key, x, y, models: int = 25, absent: int = 10):
    """Split-AI: each row is `absent` from so many models, whose mean answer it gets."""
    index_key, train_key = jax.random.split(key)
    is_absent = jax.random.permutation(
        index_key,
        jnp.tile(jnp.arange(models)[:, None] < absent, len(x)),
        independent=True,
    )

    def answers(key, allowed):
        variables = plain.train(setup, key, x, jnp.eye(setup.classes)[y], allowed)
        return jax.nn.softmax(setup.model.apply(variables, x))

    every = jax.lax.map(
        lambda pair: answers(*pair), (jax.random.split(train_key, models), ~is_absent)
    )
    return jnp.where(is_absent[..., None], every, 0).sum(0) / absent


def selena(setup: plain.Setup, key, x, y, models: int = 25, absent: int = 10):
    """Returns the variables of the distilled model, which is all that is released."""
    label_key, train_key = jax.random.split(key)
    return plain.train(
        setup, train_key, x, soft_labels(setup, label_key, x, y, models, absent)
    )
