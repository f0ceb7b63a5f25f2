"""A ledger as a part of a JAX state: in checkpoints, and under transformations."""

import copy
import dataclasses
import pickle
from pathlib import Path

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from labeldp_jax import errors, mechanisms
from labeldp_jax.accounting import (
    Budget,
    DpEvent,
    GaussianEvent,
    Ledger,
    SampledGaussianEvent,
    records,
)

# Float32 holds none of these figures, and int32 does not hold the count.
SAVED = Ledger(
    "record",
    "add-remove",
    Budget(
        1e6 / 3, 1e-12
    ),  # The sample has 1e-50, which opens as the finest that holds.
    (
        (DpEvent(0.1 + 0.2, 1e-60), 3),
        (GaussianEvent(1e9 / 7, 2**0.5), 2**40 + 1),
        (SampledGaussianEvent(1.1, 0.01, False), 1),
    ),
    secret_noise=False,
)
EMPTY = Ledger("label", "replace-one")
TEMPLATE = EMPTY.add(DpEvent(0.1), secret_noise=True)
FOUR = EMPTY.add(DpEvent(4), secret_noise=False)
EIGHT = jnp.arange(8.0)


def add_one(ledger):
    return ledger.add(DpEvent(1), secret_noise=True)


def by_orbax(checkpointer):
    def restore(saved, template, path):
        with checkpointer() as files:
            files.save(path, saved)
        with checkpointer() as files:
            return files.restore(path, template)

    return restore


def by_bytes(saved, template, path):
    return flax.serialization.from_bytes(template, flax.serialization.to_bytes(saved))


def by_leaves(saved, template, path=None):
    return jax.tree.unflatten(jax.tree.structure(template), jax.tree.leaves(saved))


@pytest.mark.parametrize(
    "restore",
    [
        by_orbax(ocp.StandardCheckpointer),
        by_orbax(ocp.PyTreeCheckpointer),
        by_bytes,
        by_leaves,
    ],
    ids=["standard", "pytree", "bytes", "leaves"],
)
@pytest.mark.parametrize(
    "prepare",
    [
        lambda tree: tree,
        jax.jit(lambda tree: tree),
        lambda tree: jax.eval_shape(lambda: tree),
        lambda tree: jax.tree.map(jnp.zeros_like, tree),
    ],
    ids=["plain", "jitted", "abstract", "zeros"],
)
@pytest.mark.filterwarnings("ignore:Sharding info")
def test_a_restored_ledger_is_the_saved_one(restore, prepare, tmp_path):
    template = prepare({"ledger": TEMPLATE})
    restored = restore({"ledger": SAVED}, template, tmp_path / "state")["ledger"]
    assert jax.jit(lambda ledger: ledger)(restored) == SAVED
    assert jax.jit(add_one)(restored) == add_one(restored) == add_one(SAVED)
    assert restored == SAVED


def test_the_first_stored_form_opens():
    stored = (Path(__file__).parents[1] / "samples/v1-ledger.msgpack").read_bytes()
    assert flax.serialization.from_bytes(TEMPLATE, stored) == SAVED


def test_a_later_stored_form_is_refused():
    record = records.write(records.Record.of({"format_version": 2}))
    with pytest.raises(errors.StorageError, match="Upgrade"):
        by_leaves(record, TEMPLATE).guarantee()


def test_a_long_ledger_is_kept_whole():
    ledger = EMPTY.add_all(((DpEvent(n), 1) for n in range(200)), secret_noise=True)
    assert by_bytes(ledger, TEMPLATE, None).guarantee().epsilon == 199 * 200 / 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: jnp.where(record == ord("4"), ord("1"), record),
        lambda record: record[:50],
        lambda record: record * jnp.nan,
        jnp.zeros_like,
        lambda record: jnp.stack([jnp.zeros_like(record), record]),
        lambda record: record.at[-110].add(1),
    ],
)
def test_a_damaged_ledger_states_nothing(damage):
    ledger = by_leaves(jax.tree.map(damage, FOUR), TEMPLATE)
    assert repr(ledger) == "Ledger(<unreadable>)"
    for use in (Ledger.guarantee, add_one, pickle.dumps, dataclasses.replace):
        with pytest.raises(errors.StorageError, match="damaged"):
            use(jax.jit(lambda ledger: ledger)(ledger))


def test_leaves_put_into_a_template_under_jit_never_take_its_figure():
    assert jax.jit(by_leaves)(FOUR, TEMPLATE) == FOUR
    ledger = jax.jit(lambda saved: add_one(by_leaves(saved, TEMPLATE)))(FOUR)
    with pytest.raises(errors.StorageError):
        ledger.guarantee()


@pytest.mark.parametrize(
    "carry",
    [
        lambda ledger: pickle.loads(pickle.dumps(ledger)),
        copy.deepcopy,
        dataclasses.replace,
        jax.device_get,
        lambda ledger: jax.tree.map(lambda x: x.astype(jnp.bfloat16), ledger),
        lambda ledger: jax.tree.map(lambda a, b: (a + b) / 2, ledger, SAVED),
        lambda ledger: jax.vmap(lambda _: ledger)(EIGHT),
        lambda ledger: jax.lax.scan(lambda c, x: (c, x), ledger, EIGHT)[0],
    ],
)
def test_it_stays_a_value(carry):
    ledger = carry(jax.jit(lambda ledger: ledger)(SAVED))
    assert (ledger, hash(ledger), repr(ledger)) == (SAVED, hash(SAVED), repr(SAVED))


def test_a_stack_of_different_ledgers_is_their_total():
    leaves = jnp.stack(jax.tree.leaves((TEMPLATE, FOUR, FOUR)))
    ledger = pickle.loads(pickle.dumps(by_leaves(leaves, TEMPLATE)))
    assert ledger.guarantee().epsilon == 4.1 and not ledger.secret_noise
    assert add_one(ledger).guarantee().epsilon == 5.1
    with pytest.raises(errors.SettingsError, match="outside"):
        jax.jit(add_one)(ledger)
    with pytest.raises(errors.StorageError, match="no total"):
        by_leaves(jnp.stack(jax.tree.leaves((SAVED, FOUR))), TEMPLATE).guarantee()


def test_a_batched_ledger_keeps_its_axis():
    ledgers = pickle.loads(pickle.dumps(add_one(jax.vmap(lambda _: FOUR)(EIGHT))))
    assert jax.vmap(lambda ledger: ledger)(ledgers).guarantee().epsilon == 5


def test_steps_compile_once_read_nothing_and_leave_a_donated_ledger_usable(monkeypatch):
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(lambda ledger: ledger, 1), donate_argnums=0)
    first = step(by_leaves(FOUR, TEMPLATE))
    with monkeypatch.context() as patch:
        patch.delattr(records, "read")
        last = step(step(first))
    assert first == last == step(first) == step(FOUR) == FOUR


def sharded(body):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "rows")
    return jax.shard_map(body, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P())


REPEATS = {
    "vmap": lambda body: jax.vmap(body)(EIGHT),
    "unmapped": lambda body: jax.vmap(body, out_axes=None)(EIGHT),
    "jit-vmap": lambda body: jax.jit(jax.vmap(body))(EIGHT),
    "pmap": lambda body: jax.pmap(body)(EIGHT[:4]),
    "shard_map": lambda body: sharded(body)(EIGHT),
    "jit-shard_map": lambda body: jax.jit(sharded(body))(EIGHT),
    "map": lambda body: jax.lax.map(body, EIGHT),
    "scan": lambda body: jax.lax.scan(lambda c, x: (c, body(x)), 0, EIGHT),
    "fori": lambda body: jax.lax.fori_loop(0, 8, lambda *_: body(0.0), add_one(EMPTY)),
    "while": lambda body: jax.lax.while_loop(
        lambda c: c[0] < 8, lambda c: (c[0] + 1, body(0.0)), (0, add_one(EMPTY))
    ),
}


@pytest.mark.parametrize("repeat", REPEATS.values(), ids=REPEATS)
@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, jax.jit, lambda f: jax.jit(lambda x: jax.jit(lambda y: y)(f(x)))],
    ids=["plain", "jit", "nested"],
)
def test_a_charge_that_jax_would_repeat_is_refused(repeat, wrap):
    body = wrap(lambda _: add_one(EMPTY))
    for compiled_for in (0.0, EIGHT[0]):
        assert body(compiled_for).guarantee().epsilon == 1
    with pytest.raises(errors.SettingsError, match="count="):
        repeat(body)


@pytest.mark.parametrize("repeat", REPEATS.values(), ids=REPEATS)
def test_a_compiled_charge_is_refused_though_its_arguments_do_not_vary(repeat):
    add = jax.jit(add_one)
    assert add(EMPTY) == add(EMPTY)
    with pytest.raises(errors.SettingsError, match="count="):
        repeat(lambda _: add(EMPTY))


@pytest.mark.parametrize(
    "once",
    [
        jax.jit(add_one),
        jax.jit(jax.jit(add_one)),
        jax.checkpoint(add_one),
        lambda ledger: jax.lax.cond(True, add_one, add_one, ledger),
        lambda ledger: jax.grad(lambda x: (x, add_one(ledger)), has_aux=True)(0.0)[1],
        jax.jit(lambda x: jax.lax.scan(lambda *both: both, add_one(x), EIGHT)[0]),
    ],
)
def test_a_charge_that_runs_once_is_priced(once):
    ledger = once(once(Ledger("label", "replace-one", Budget(2))))
    assert ledger.guarantee().epsilon == 2
    # Copies look like the ledgers of eight such runs, so each is charged.
    assert jax.vmap(lambda _: ledger)(EIGHT).guarantee().epsilon == 8 * 2
    with pytest.raises(errors.BudgetExceededError):
        once(ledger)


def test_laplace_votes_keep_their_own_price_in_a_checkpoint():
    ((votes, _),) = mechanisms.LNMax(scale=10, num_teachers=5).charges(1, 1)
    empty = Ledger("label", "replace-one")
    cheap, dear = (
        empty.add(event, count=100, secret_noise=True)
        for event in (votes, DpEvent(0.2))
    )
    assert cheap.guarantee(1e-5).epsilon < 0.7 * dear.guarantee(1e-5).epsilon
    for saved, template in ((cheap, dear), (dear, cheap)):
        restored = jax.tree.unflatten(
            jax.tree.structure(template), jax.tree.leaves(saved)
        )
        assert restored.guarantee(1e-5) == saved.guarantee(1e-5)
