"""What an accelerator would run, traced, lowered or simulated on the CPU."""

import re
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import blobs

import labeldp_jax as ldp
from labeldp_jax import array_ops, features, models, training
from labeldp_jax.features import encoder, spectrum
from labeldp_jax.learners import totals
from labeldp_jax.methods.dp_sgd import exact_sum
from labeldp_jax.runtime import devices, sums
from labeldp_jax.training import layout, members

X, Y = blobs(64)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "platform", lambda: "gpu")


@pytest.fixture
def precisions(monkeypatch):
    """Collects the precision that each matrix product is traced with."""
    seen, bind = [], jax.lax.dot_general_p.bind

    def noting(*operands, **options):
        seen.append(options["precision"])
        return bind(*operands, **options)

    monkeypatch.setattr(jax.lax.dot_general_p, "bind", noting)
    return seen


def solve(x):
    solver = training.LinearSolver(x, 3, lambda z, t: optax.l2_loss(z, t).sum(1))
    solver.loss(solver.solve(x[:, :3], scale=1, curvature=50, passes=2), x[:, :3])


@pytest.mark.parametrize(
    "work",
    [
        solve,
        lambda x: spectrum.components(x, 2),
        lambda x: features.fit_encoder("kernel", x)(x),
        lambda x: features.cluster(np.random.default_rng(0), x, 5),
        lambda x: jax.make_jaxpr(members.ridge(3).init)(None, (x, Y[: len(x)]), None),
    ],
    ids=["L-BFGS", "PCA", "encoder", "k-means", "ridge"],
)
def test_solvers_and_encoders_multiply_in_full_precision(work, precisions, monkeypatch):
    monkeypatch.setattr(spectrum, "_WORTH_COMPILING", 0)
    monkeypatch.setattr("labeldp_jax.features.vectors._WAVES", 8)
    # No other test has this shape, so all of the work is traced here.
    work(np.random.default_rng(0).normal(size=(53, 17)).astype("f"))
    assert set(precisions) == {(jax.lax.Precision.HIGHEST,) * 2}


def test_the_gradient_on_totals_has_no_scatter_of_floats():
    given = totals.Measurements(np.ones((4, 3)), np.ones(4), np.ones(64), Y)
    gradient = jax.jit(jax.grad(lambda z: totals.misfit(z, given).sum()))
    text = gradient.lower(np.ones((64, 3), "f")).as_text()
    results = re.findall(r"stablehlo\.scatter.*?\}\) : .*?-> (\S+)", text, re.DOTALL)
    assert results and all(result.endswith("xi32>") for result in results)


def test_a_segment_sum_is_the_same_in_any_order_and_has_its_gradient():
    rng = np.random.default_rng(0)
    values, segments = (
        rng.normal(size=(5000, 2)).astype("f"),
        rng.integers(3, size=5000),
    )
    order = rng.permutation(5000)
    found = sums.segment_sum(values, segments, 4)
    assert (found == sums.segment_sum(values[order], segments[order], 4)).all()
    wanted = [values[segments == segment].sum(0, float) for segment in range(4)]
    np.testing.assert_allclose(found, wanted, atol=1e-3)
    slopes = jax.grad(lambda v: jnp.square(sums.segment_sum(v, segments, 4)).sum())
    np.testing.assert_allclose(slopes(values), 2 * found[segments])


def test_threads_keep_the_callers_default_device():
    def place(_):
        return threading.get_ident(), devices.local()

    with jax.default_device(chosen := jax.devices("cpu")[2]):
        ((thread, found),) = array_ops.prefetched(place, [0])
    assert thread != threading.get_ident() and found == [chosen]


def test_the_default_device_and_not_the_default_backend_picks_the_form(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    model, images = models.CNN(3), np.ones((16, 8, 8, 1), "f")

    def convolves():
        trace = jax.make_jaxpr(
            lambda: training.forward.init_variables(model, key, images)
        )
        return "conv_general_dilated" in str(trace())

    key = jax.random.key(0)
    assert not convolves()
    monkeypatch.setattr(
        devices, "local", lambda: [types.SimpleNamespace(platform="gpu")]
    )
    assert convolves()


def test_batches_are_dispatched_before_earlier_ones_are_fetched():
    begun = []
    results = devices.fetched(begun.append(n) or jnp.int32(n) for n in range(20))
    assert next(results) == 0 and 1 < len(begun) < 20
    assert [*results] == [*range(1, 20)]


def test_an_accelerator_encodes_larger_batches_to_the_same_rows(monkeypatch):
    x = np.random.default_rng(0).normal(size=(40, 2**14)).astype("f")
    fitted, sizes, apply = features.fit_encoder("standardize", x), [], encoder._apply
    wanted = fitted(x)
    monkeypatch.setattr(devices, "platform", lambda: "gpu")
    monkeypatch.setattr(
        encoder, "_apply", lambda *a: sizes.append(len(a[2])) or apply(*a)
    )
    np.testing.assert_array_equal(fitted(x), wanted)
    assert sizes[1:] == [48]  # The first call only finds the shape.


def test_blocks_that_are_added_together_give_the_same_bits(monkeypatch):
    rows = np.random.default_rng(0).uniform(-1, 1, (1100, 4)).astype("f")
    rows[:, 0], rows[:, 1] = 1 - 2**-24, -1  # The largest fractions and sums.
    rows[:, 2:] = np.round(rows[:, 2:] * 2**19) / 2**19  # Any order adds these exactly.
    empty = exact_sum.zeros_like(np.zeros(4))
    wanted = empty.add_rows(rows)
    monkeypatch.setattr(devices, "platform", lambda: "gpu")
    np.testing.assert_array_equal(empty.add_rows(rows), wanted)


def test_dp_sgd_takes_more_rows_at_once_on_an_accelerator(as_on_a_gpu):
    x, y = blobs(2000)

    def stepped(**options):
        method = ldp.methods.dp_sgd(
            models.Linear(3),
            optax.sgd(1.0),
            steps=1,
            batch_size=700,
            clip_norm=1.0,
            noise_multiplier=1.0,
            **options,
        )
        state = method.init(jax.random.key(0), jax.random.key(1), x, y)
        trace = str(jax.make_jaxpr(method.step)(state, x, y))
        after = method.step(state, x, y)[0].train.variables["params"]
        return f"f32[512,{x.shape[1]}]" in trace, after["Dense_0"]["kernel"]

    (is_wide, found), (is_told_wide, wanted) = stepped(), stepped(microbatch_size=32)
    assert is_wide and not is_told_wide
    np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_a_cards_width_follows_from_live_memory_and_not_from_all_values():
    side = 256
    matrix = 4 * side * side

    def step(state, own, _):
        for _ in range(30):  # Each product is dead after the next.
            state = jnp.tanh(state @ own)
        return state

    own = np.zeros((5, side, side), "f")
    work = layout.Work(
        lambda own, _: 2 * own, step, lambda s, x: x @ s, own, None, own[0]
    )
    assert 3 * matrix <= layout.peak_bytes(work) <= 6 * matrix
    memory = {"bytes_limit": 1100 * matrix, "bytes_in_use": 100 * matrix}
    card = types.SimpleNamespace(platform="gpu", memory_stats=lambda: memory)
    assert 800 // 6 <= layout.choose(work, [card]).width <= 800 // 3
