"""`dp_sgd` and `pd_sgd`, in a training loop of one's own."""

import functools
import pickle

import chex
import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import blobs, chacha_key
from scipy import stats

import labeldp_jax as ldp
from labeldp_jax import array_ops
from labeldp_jax.accounting import Budget, Ledger, SampledGaussianEvent
from labeldp_jax.methods.dp_sgd import clipping, exact_sum

X, Y = blobs(60)
KEY = jax.random.key(0)
MODEL = ldp.models.Linear(3)


@functools.cache
def dp_sgd(model=MODEL, **options):
    usual = {"steps": 4, "batch_size": 15, "clip_norm": 1.0, "noise_multiplier": 1.0}
    return ldp.methods.dp_sgd(model, optax.sgd(0.1), **usual | options)


@functools.cache
def pd_sgd(model=MODEL, **options):
    usual = {"sigma": 0.5, "gamma": 3.0, "threshold": 1, "batch_size": 15}
    return ldp.methods.pd_sgd(model, optax.sgd(0.1), **usual | options)


DP, PD = dp_sgd(), pd_sgd()
BOTH = pytest.mark.parametrize("method", [DP, PD], ids=["dp", "pd"])


def run(method, state, steps):
    for _ in range(steps):
        state, _ = method.step(state, X, Y)
    return state


def words(state):
    return np.asarray(jax.random.key_data(state.noise_key)).tobytes()


@BOTH
def test_a_scan_is_the_loop_which_is_traced_once_and_keeps_its_input(method):
    first, traces = method.init(KEY, chacha_key(0), X, Y), []

    @jax.jit
    def step(state, _):
        traces.append(None)
        return method.step(state, X, Y)

    looped = first
    for _ in range(3):
        looped, _ = step(looped, None)
    scanned, _ = jax.lax.scan(step, first, length=3)
    assert len(traces) == 1 and first.taken == 0 and scanned.taken == 3
    chex.assert_trees_all_close(scanned.train, looped.train, atol=1e-6)
    assert not method.logits(first, X).any() and method.logits(looped, X).any()


def test_steps_past_the_paid_ones_change_nothing_and_the_key_is_gone():
    first = DP.init(KEY, chacha_key(0), X, Y)
    assert first.ledger.entries == ((SampledGaussianEvent(1.0, 0.25, False), 4),)
    last, info = DP.step(run(DP, first, 3), X, Y)
    assert info[:2] == (True, 0) and words(last) != words(first)
    after, info = DP.step(last, X, Y)
    assert info[:2] == (False, 0) and words(after) == words(last)
    chex.assert_trees_all_equal((after.train, after.taken), (last.train, 4))
    assert after.guarantee(1e-5) == first.ledger.guarantee(1e-5)


def test_every_step_has_fresh_noise_of_the_scale_that_was_charged():
    model = nn.Dense(1, use_bias=False, kernel_init=nn.initializers.zeros)
    method = dp_sgd(model, noise_multiplier=3.0, loss=lambda logits, y: logits * y["a"])
    x, y = np.zeros((60, 4000), np.float32), {"a": np.ones(60, np.float32)}
    state = method.init(KEY, chacha_key(0), x, y)
    for _ in range(4):
        state, info = method.step(state, x, y)
    assert info.figures["noise_norm"] == pytest.approx(3 * 4000**0.5 / 15)
    assert info.figures["gradient_norm"] == pytest.approx(3 * 4000**0.5 / 15, rel=0.05)
    noise = np.ravel(state.train.variables["params"]["kernel"]) * 15 / 0.1
    right, wrong = (stats.kstest(noise / s, "norm").pvalue for s in (6.0, 7.0))
    assert right > 1e-3 > wrong


@pytest.mark.parametrize(
    ("protect", "neighbours", "noise"),
    [("record", "add-remove", 3.7306), ("label", "replace-one", 2 * 3.7306)],
)
def test_full_batches_are_calibrated_as_gaussian_noise(protect, neighbours, noise):
    # The Gaussian mechanism needs 3.7306 at (1, 1e-5), and four steps twice that.
    budget = {"epsilon": 1.0, "delta": 1e-5, "noise_multiplier": None}
    method = dp_sgd(batch_size=60, protect=protect, **budget)
    state = method.init(KEY, jax.random.key(1), X, Y)
    assert state.event.noise_multiplier == pytest.approx(2 * noise, rel=1e-3)
    found = state.guarantee()
    assert (found.protects, found.neighbours) == (protect, neighbours)
    assert 0.999 < found.epsilon <= 1 and not found.secret_noise
    with pytest.raises(ldp.errors.BudgetExceededError):
        method.init(KEY, chacha_key(0), X, Y, ledger=state.ledger)


def test_a_second_run_is_charged_again_and_has_other_noise():
    first = DP.init(KEY, chacha_key(0), X, Y)
    second = DP.init(KEY, chacha_key(0), X, Y, ledger=first.ledger)
    assert second.ledger.entries == ((first.event, 8),)
    assert words(second) != words(first)


@BOTH
def test_a_checkpoint_holds_no_key_and_goes_on_from_its_step(method):
    first = method.init(KEY, chacha_key(0), X, Y)
    state = run(method, first, 2)
    saved = flax.serialization.to_bytes(state)
    assert words(state) not in saved + pickle.dumps(state)
    assert "noise_key" not in repr(state)
    restored = flax.serialization.from_bytes(first, saved)
    restored = restored.replace(noise_key=state.noise_key)
    chex.assert_trees_all_equal(
        run(method, restored, 2).train, run(method, state, 2).train
    )
    keyless = state.replace(noise_key=None)
    keyless = array_ops.unflatten(keyless, array_ops.flatten(keyless))
    with pytest.raises(ValueError, match="no noise key"):
        method.step(keyless, X, Y)
    assert run(method, keyless.replace(noise_key=chacha_key(1)), 1).taken == 3


def test_a_restored_state_cannot_step_beyond_what_its_ledger_says():
    state = run(DP, DP.init(KEY, chacha_key(0), X, Y), 4)
    saved = flax.serialization.to_bytes(state)

    def restored_step(method, noise_key):
        template = method.init(KEY, noise_key, X, Y)
        restored = flax.serialization.from_bytes(template, saved)
        assert restored.ledger == state.ledger
        return DP.step(restored, X, Y)[1]

    assert not restored_step(dp_sgd(steps=100), chacha_key(1)).stepped
    with pytest.raises(ValueError, match="has not paid"):
        restored_step(dp_sgd(noise_multiplier=0.5), chacha_key(1))
    with pytest.raises(ValueError, match="not secret"):
        restored_step(DP, jax.random.key(1))


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(3)(nn.BatchNorm(not train)(x))


@pytest.mark.parametrize("make", [dp_sgd, pd_sgd])
def test_what_would_void_the_protection_is_refused(make):
    method, secret = make(), chacha_key(0)
    state = method.init(KEY, secret, X, Y)
    half = nn.Dense(3, param_dtype=jnp.bfloat16)
    for remedy, call in [
        ("GroupNorm", lambda: make(Normed()).init(KEY, secret, X, Y)),
        ("float32", lambda: make(half).init(KEY, secret, X, Y)),
        ("first key is public", lambda: method.init(secret, secret, X, Y)),
        ("outside", lambda: jax.jit(lambda k: method.init(KEY, k, X, Y))(secret)),
        ("outside", lambda: jax.jit(lambda k: method.init(k, secret, X, Y))(KEY)),
        ("label", lambda: method.init(KEY, secret, X, Y + 1)),
        ("batch.size", lambda: make(batch_size=61).init(KEY, secret, X, Y)),
        ("same rows", lambda: method.step(state, X[:30], Y[:30])),
        ("one label a row", lambda: method.step(state, X, Y[:30])),
    ]:
        with pytest.raises(ldp.errors.LabelDPError, match=remedy):
            call()


@pytest.mark.parametrize(
    ("options", "ledger", "remedy"),
    [
        ({"noise_multiplier": None}, None, "either"),
        ({"epsilon": 1.0, "delta": 1e-5}, None, "either"),
        ({"epsilon": 1.0, "noise_multiplier": None}, None, "delta"),
        ({"noise_multiplier": 0.01}, None, "at least 0.1"),
        ({"protect": "user"}, None, "record or label"),
        ({}, Ledger("label", "replace-one"), "agree"),
        ({}, Ledger("record", "add-remove", Budget(0.1, 1e-5)), "past the budget"),
    ],
)
def test_settings_that_cannot_be_priced_are_refused(options, ledger, remedy):
    with pytest.raises(ldp.errors.LabelDPError, match=remedy):
        dp_sgd(**options).init(KEY, chacha_key(0), X, Y, ledger=ledger)


def test_pd_sgd_states_no_guarantee_and_a_rejection_moves_on_to_another_batch():
    state = PD.init(KEY, chacha_key(0), X, Y)
    assert state.guarantee() == ldp.Guarantee()
    state = state.replace(test=state.test._replace(gamma=jnp.float32(0)))
    after, first = PD.step(state, X, Y)
    after, second = PD.step(after, X, Y)
    chex.assert_trees_all_equal(after.train, state.train)
    assert not first.accepted and set(first.rows.tolist()) != set(second.rows.tolist())


def test_the_bare_step_works_under_jit_and_keeps_its_input():
    stepper = ldp.methods.DpSgd(DP.trainer, SampledGaussianEvent(1, 0.25, False), 1, 15)
    state = DP.trainer.init(KEY, X[:2])
    plain = stepper.step(chacha_key(0), state, X, Y)
    chex.assert_trees_all_close(
        jax.jit(stepper.step)(chacha_key(0), state, X, Y), plain, atol=1e-6
    )


def test_a_dense_kernel_is_factored_wherever_it_lies_in_the_parameters():
    def loss(leaves, x):
        kernel, scale = leaves
        dense = nn.Dense(2, use_bias=False)
        return (scale * dense.apply({"params": {"kernel": kernel}}, x)).sum()

    leaves, x = [jnp.zeros((5, 2)), jnp.float32([3, 4])], X[:4, None]
    assert clipping._dense_kernels(loss, leaves, (x[0],)) == {(): 0}
    empty = exact_sum.zeros_like(leaves)
    total = clipping.add_clipped(empty, loss, leaves, (x,), jnp.ones(4), 1e-3)[0]
    directions = X[:4] / np.linalg.norm(X[:4], axis=1, keepdims=True)
    expected = np.outer(directions.sum(0), [0.6, 0.8])
    np.testing.assert_allclose(sum(total.parts(np.float32)), expected, atol=1e-5)


def test_a_second_run_cannot_be_restored_at_the_first_runs_noise():
    first = dp_sgd(steps=1).init(KEY, chacha_key(0), X, Y)
    noisier = dp_sgd(noise_multiplier=20.0)
    second = noisier.init(KEY, chacha_key(1), X, Y, ledger=first.ledger)
    restored = flax.serialization.from_bytes(first, flax.serialization.to_bytes(second))
    with pytest.raises(ValueError, match="has not paid"):
        noisier.step(restored, X, Y)
    assert not jax.jit(noisier.step)(restored, X, Y)[1].stepped


@BOTH
def test_init_is_refused_in_a_loop_that_closes_over_its_arguments(method):
    key = chacha_key(0)
    with pytest.raises(ValueError, match="Call it outside"):
        jax.lax.map(lambda _: method.init(KEY, key, X, Y).taken, jnp.arange(3))


def test_complex_parameters_are_refused():
    with pytest.raises(ValueError, match="float32 parameters"):
        dp_sgd(nn.Dense(3, param_dtype=jnp.complex64)).init(KEY, chacha_key(0), X, Y)


def test_a_delta_is_checked_whenever_it_is_given():
    with pytest.raises(ValueError, match="cannot promise"):
        dp_sgd(noise_multiplier=None, epsilon=9, delta=1e-30).init(
            KEY, chacha_key(0), X, Y
        )
    with pytest.raises(ValueError, match="cannot promise"):
        ledger = Ledger("record", "add-remove", Budget(99.0, 1e-20))
        DP.init(KEY, chacha_key(0), X, Y, ledger=ledger)
    with pytest.warns(ldp.errors.PrivacyWarning, match="1/rows"):
        DP.init(KEY, chacha_key(0), X, Y).guarantee(0.5)
