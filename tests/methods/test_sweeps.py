"""Stacks of ALIBI's states: each lane's result and guarantee, and the total."""

import dataclasses
import functools
import pickle

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import blobs, chacha_key

import labeldp_jax as ldp
from labeldp_jax import mechanisms
from labeldp_jax.accounting import Budget, DpEvent, Ledger
from labeldp_jax.methods import stack, unstack

X, Y = blobs(60)
ROWS = np.arange(16)


@functools.cache
def build(epsilon=1.0, kind=mechanisms.Laplace, **options):
    noise = "stddev" if kind is mechanisms.Gaussian else "epsilon"
    mechanism = kind(**{noise: epsilon}, num_classes=6)
    return ldp.methods.alibi(ldp.models.Linear(6), optax.sgd(0.1), mechanism, **options)


def start(noise, epsilon=1.0, seed=0, *, y=Y, ledger=None):
    keys = jax.random.key(seed), chacha_key(noise)
    return build(epsilon).init(*keys, X, y, ledger=ledger)


def by_hand(states):
    return jax.tree.map(lambda *lanes: jnp.stack(lanes), *states)


@functools.partial(jax.jit, static_argnums=0)
def step_all(method, sweep):
    return jax.vmap(method.step, (0, None, None))(sweep, X[ROWS], ROWS)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        (mechanisms.Laplace, "posterior"),
        (mechanisms.SubsetSelection, "debiased"),
        (mechanisms.Gaussian, "softmax"),
    ],
)
def test_each_lane_gets_the_result_and_the_guarantee_that_it_gets_alone(kind, mode):
    methods = [build(e, kind, post_processing=mode) for e in (1.0, 2.0, 2.0)]
    states = [
        method.init(jax.random.key(i), chacha_key(i), X, Y)
        for i, method in enumerate(methods)
    ]
    sweep, infos = step_all(methods[1], stack(states))
    steps = {method: jax.jit(method.step) for method in methods}
    for i, lane in enumerate(unstack(sweep)):
        alone, info = steps[methods[i]](states[i], X[ROWS], ROWS)
        chex.assert_trees_all_close(
            (lane, jax.tree.map(lambda a, i=i: a[i], infos)), (alone, info), atol=1e-5
        )
        assert lane.guarantee(1e-5) == alone.guarantee(1e-5)
    charges = [(method.mechanism.event, 1) for method in methods]
    assert sweep.ledger == Ledger("label", "replace-one").add_all(
        charges, secret_noise=True
    )


def restored(sweep):
    shapes = (jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (X, Y))
    template = stack([build().init(jax.random.key(0), None, *shapes)] * 3)
    return flax.serialization.from_bytes(template, flax.serialization.to_bytes(sweep))


@pytest.mark.parametrize("join", [stack, by_hand, jax.jit(by_hand)])
def test_no_call_states_less_than_every_release(join):
    sweep = join([start(0), start(1), start(1, seed=1)])
    for state in (
        sweep,
        step_all(build(), sweep)[0],
        restored(sweep),
        pickle.loads(pickle.dumps(sweep)),
        jax.tree.map(lambda a: jnp.stack([a, a]), sweep),
    ):
        assert state.guarantee().epsilon == state.ledger.guarantee().epsilon == 2
    assert dataclasses.replace(sweep.ledger).guarantee().epsilon == 2
    assert start(5, ledger=sweep.ledger).guarantee().epsilon == 3


def test_a_restored_sweep_keeps_each_lanes_epsilon():
    sweep = stack([start(0), start(1, 2.0), start(2, 2.0)])
    expected = step_all(build(), sweep)
    for copy in (restored(sweep), pickle.loads(pickle.dumps(sweep))):
        chex.assert_trees_all_equal(step_all(build(), copy), expected)


def test_a_sweep_takes_a_batch_on_a_mesh_with_explicit_axes():
    sweep = stack([start(0), start(1, 2.0), start(2, 2.0)])
    expected = step_all(build(), sweep)
    step = jax.jit(jax.vmap(build().step, (0, None, None)))
    with jax.set_mesh(jax.make_mesh((4,), ("rows",))):
        result = step(sweep, *jax.device_put((X[ROWS], ROWS), jax.P("rows")))
    chex.assert_trees_all_close(*jax.device_get((result, expected)), atol=1e-5)


def test_releases_are_told_apart_by_their_keys_and_by_their_values():
    exact = build(30.0, mechanisms.RandomizedResponse)
    same_values = [exact.init(jax.random.key(0), chacha_key(i), X, Y) for i in (0, 1)]
    np.testing.assert_array_equal(*(state.release for state in same_values))
    assert stack(same_values).guarantee().epsilon == 60
    assert stack([start(0), start(0, y=Y[::-1])]).guarantee().epsilon == 2


@pytest.mark.parametrize(
    "carry",
    [
        lambda ledger: pickle.loads(pickle.dumps(ledger)),
        lambda ledger: dataclasses.replace(ledger, budget=Budget(9)),
        jax.jit(dataclasses.replace),
        jax.jit(lambda ledger: ledger.add(DpEvent(0), secret_noise=True)),
    ],
)
def test_a_ledger_does_not_forget_its_release(carry):
    states = [start(0), start(1)]
    sweep = stack(state.replace(ledger=carry(state.ledger)) for state in states)
    assert sweep.guarantee().epsilon == 2


def test_earlier_spending_counts_once_and_later_spending_for_each_lane():
    before = Ledger("label", "replace-one").add(DpEvent(10), secret_noise=True)
    first, second = (start(noise, ledger=before) for noise in (0, 1))
    third = start(2, 2.0, ledger=second.ledger)
    assert stack([first, second]).guarantee().epsilon == 12
    assert stack([third, first, second]).guarantee().epsilon == 14
    assert stack([first, third]).guarantee().epsilon >= 14
    later = [
        state.replace(ledger=state.ledger.add(DpEvent(100), secret_noise=True))
        for state in (first, second)
    ]
    assert stack(later).guarantee().epsilon >= 212


def test_a_total_past_the_budget_is_stated_and_takes_no_more():
    before = Ledger("label", "replace-one", Budget(1.5))
    sweep = stack(start(noise, ledger=before) for noise in (0, 1))
    assert sweep.guarantee().epsilon == 2
    with pytest.raises(ldp.errors.BudgetExceededError):
        sweep.ledger.add(DpEvent(0.1), secret_noise=True)


def test_one_seeded_lane_marks_the_stack_but_no_other_lane():
    seeded = build().init(jax.random.key(0), jax.random.key(1), X, Y)
    sweep = stack([start(0), seeded])
    assert not sweep.guarantee().secret_noise
    assert [lane.guarantee().secret_noise for lane in unstack(sweep)] == [True, False]


def test_lanes_without_marks_are_each_charged():
    def unmarked(state):
        return jax.tree.map(
            lambda a: a.at[-128:].set(0) if a.shape == (4096,) else a, state
        )

    sweep = by_hand([unmarked(start(0)), unmarked(start(1))])
    assert step_all(build(), sweep)[0].guarantee().epsilon == 2
    with pytest.raises(ValueError, match="Step them apart"):
        step_all(build(), stack([unmarked(start(0)), unmarked(start(1, 2.0))]))


def test_new_noise_does_not_compile_the_step_again():
    chex.clear_trace_counter()
    step = jax.jit(jax.vmap(chex.assert_max_traces(build().step, 1), (0, None, None)))
    for noise in (0, 2):
        sweep = stack([start(noise), start(noise + 1, 2.0)])
        for _ in range(2):
            sweep, _ = step(sweep, X[ROWS], ROWS)
    assert sweep.train.step.tolist() == [2, 2]


def test_what_cannot_be_stacked_or_stepped_is_refused():
    lanes = [start(0), start(1, 2.0)]
    with pytest.raises(ValueError, match=r"methods\.stack"):
        by_hand(lanes)
    with pytest.raises(ValueError, match="one kind of mechanism"):
        step_all(build(1.0, mechanisms.SubsetSelection), stack(lanes))
    with pytest.raises(ValueError, match="under vmap"):
        build().step(stack(lanes), X[ROWS], ROWS)
    for states in ([], [lanes[0], lanes[1].replace(release=lanes[1].release[:9])]):
        with pytest.raises(ValueError, match="states of one method"):
            stack(states)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(stack)(lanes)
    with pytest.raises(ValueError, match="Give a stack"):
        unstack(lanes[0])
