"""The library's DP-SGD and PD-SGD on the shared network, each compiled once."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax

import labeldp_jax as ldp
from experiments.leakage.baselines import plain

LOSS = optax.softmax_cross_entropy_with_integer_labels


@functools.cache
def _dp_stepper(setup: plain.Setup, rows: int, noise: float, clip_norm: float):
    event = ldp.accounting.SampledGaussianEvent(noise, setup.batch_size / rows, False)
    return ldp.methods.DpSgd(
        setup.trainer(LOSS), event, clip_norm, setup.batch_size, 96
    )


def dp_sgd(setup: plain.Setup, key, x, y, noise: float, clip_norm: float):
    """Returns the variables. A step takes a quarter of the rows, so there are fewer steps."""
    setup = dataclasses.replace(setup, batch_size=len(x) // 4, steps=setup.steps // 4)
    stepper, x, y = (
        _dp_stepper(setup, len(x), noise, clip_norm),
        jnp.asarray(x),
        jnp.asarray(y),
    )
    state = stepper.trainer.init(key, x[:2])
    for number in range(setup.steps):
        state = stepper.step(jax.random.fold_in(key, number), state, x, y)
    return state.average


@functools.partial(jax.jit, static_argnames="setup")
def pd_sgd(setup: plain.Setup, key, x, y, test: ldp.mechanisms.PrivacyTest):
    """Returns the variables, and the share of steps that were rejected."""
    stepper = ldp.methods.PdSgd(setup.trainer(LOSS), setup.batch_size)
    state, info = jax.lax.scan(
        lambda state, key: stepper.step(key, state, test, x, y),
        stepper.trainer.init(key, x[:2]),
        jax.random.split(key, setup.steps),
    )
    return state.average, (~info.accepted).mean()
