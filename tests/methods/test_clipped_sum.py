"""One row moves DP-SGD's sum by at most 1, where rounding is at its worst: alike rows."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import chacha_key

import labeldp_jax as ldp
from labeldp_jax.accounting import SampledGaussianEvent
from labeldp_jax.methods.dp_sgd import exact_sum


class Elementwise(nn.Module):
    """A linear model whose gradient is not factored."""

    @nn.compact
    def __call__(self, x):
        return (x * self.param("kernel", nn.initializers.zeros, x.shape[1:])).sum(
            -1, keepdims=True
        )


DENSE = nn.Dense(1, use_bias=False, kernel_init=nn.initializers.zeros)
MODELS = pytest.mark.parametrize(
    "model", [DENSE, Elementwise()], ids=["dense", "other"]
)


@functools.cache
def stepper(model, microbatch_size=32):
    """A row's gradient is the row, and a step subtracts the noisy sum from the weights."""
    trainer = ldp.training.Trainer(
        model, optax.sgd(1), lambda logits, _: logits.sum(-1)
    )
    event = SampledGaussianEvent(0.1, 1.0, False)
    return ldp.methods.DpSgd(trainer, event, 1.0, 1, microbatch_size)


def flat(params):
    return np.asarray(params["kernel"], float).ravel()


@MODELS
@pytest.mark.parametrize("rows", [16_384, 60_000, 250_000])
def test_one_row_moves_a_whole_batchs_sum_by_at_most_1(model, rows):
    dp_sgd = stepper(model)
    params = model.init(jax.random.key(0), np.zeros((1, 2)))["params"]
    clipped_sum = jax.jit(dp_sgd.clipped_sum)
    moves = []
    for angle in np.linspace(0, np.pi / 4, 8):
        x = np.tile(np.float32([5 * np.cos(angle), 5 * np.sin(angle)]), (rows, 1))
        sums = [
            flat(clipped_sum(jax.random.key(0), params, x, x, np.arange(rows) < out))
            for out in range(4)
        ]
        moves.extend(np.linalg.norm(np.diff(sums, axis=0), axis=1))
    assert 0.93 < min(moves) <= max(moves) <= 1


def test_a_row_of_a_million_alike_entries_is_clipped_to_1():
    x = np.full((1, 1_000_003), 0.7, np.float32)
    params = {"kernel": np.zeros(x.shape[1], np.float32)}
    found = jax.jit(stepper(Elementwise()).clipped_sum)(
        jax.random.key(0), params, x, x[:, 0], np.zeros(1, bool)
    )
    assert np.linalg.norm(flat(found)) == pytest.approx(1 / 1.001, abs=1e-4)


@MODELS
@pytest.mark.parametrize("driver", ["step", "member"])
@pytest.mark.parametrize("microbatch_size", [100, 60_000])
def test_a_large_sum_reaches_the_noise_unrounded(model, driver, microbatch_size):
    """With the same noise, the result is the exact one, rounded once."""
    dp_sgd, key, rows = stepper(model, microbatch_size), chacha_key(0), 60_000
    x = jnp.tile(jnp.float32([3, 4]), (rows, 1))
    member = dp_sgd.member(1)
    member_step = jax.jit(member.step)

    def stepped(x):
        state = dp_sgd.trainer.init(jax.random.key(0), x[:2])
        if driver == "step":
            state = dp_sgd.step(key, state, x, x[:, 0])
        else:
            (state, _), _ = member_step((state, key), 0, (x, x[:, 0]), None)
        return flat(state.variables["params"])

    noise = stepped(0 * x)
    total = noise - stepped(x)
    # Every row is rounded alike, by a few parts in 2**24.
    np.testing.assert_allclose(total, rows * np.array([0.6, 0.8]) / 1.001, rtol=5e-7)
    one_less = noise - stepped(x.at[7].set(0))
    spacing = np.spacing(np.float32(total))
    assert (np.abs(total - one_less - np.array([0.6, 0.8]) / 1.001) <= spacing).all()


def test_blocks_are_added_exactly():
    units = np.random.default_rng(0).integers(-(2**17), 2**19, (100_001, 3))
    total = exact_sum.zeros_like(np.zeros(3)).add_rows(jnp.float32(units * 2.0**-19))
    whole, fraction = np.asarray(total.parts(np.float32), float)
    assert (whole + fraction == units.sum(0) * 2.0**-19).all()


@pytest.mark.parametrize("stddev", [0.1, 3.0, 5000.0])
def test_the_noisy_sum_depends_on_the_exact_sum_plus_the_noise_alone(stddev):
    key, count = chacha_key(0), 10_000
    large = np.full(count, 250_001, np.float32)
    small = np.random.default_rng(0).random(count, np.float32)
    found = np.asarray(exact_sum.add_noise(key, large, small, stddev))
    noise = stddev * np.asarray(ldp.randomness.normal(key, (count,)), float)
    grid = ldp.randomness.noise_grid(stddev)
    exact = np.rint((large.astype(float) + small + noise) / grid) * grid
    assert np.mean(found != exact.astype(np.float32)) < 1e-3
