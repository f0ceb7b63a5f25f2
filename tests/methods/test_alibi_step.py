import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from helpers import Erasure, blobs, chacha_key

import labeldp_jax as ldp

X, Y = blobs(600)
LAPLACE = ldp.mechanisms.Laplace(epsilon=3.0, num_classes=3)
KEY = jax.random.key(0)
ROWS = np.arange(16)


def build(mechanism=LAPLACE, **options):
    return ldp.methods.alibi(
        ldp.models.Linear(3), optax.adam(0.02), mechanism, **options
    )


@pytest.mark.parametrize(
    ("mechanism", "mode"),
    [
        (Erasure(3), "posterior"),
        *((LAPLACE, m) for m in ldp.mechanisms.POST_PROCESSINGS),
    ],
)
def test_it_learns_compiles_once_and_keeps_its_release(mechanism, mode):
    alibi = build(mechanism, post_processing=mode)
    first = state = alibi.init(KEY, chacha_key(0), X, Y)
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(alibi.step, 1))
    for rows in np.random.default_rng(0).integers(600, size=(150, 100)):
        state, _ = step(state, X[rows], rows)
    assert np.mean(alibi.logits(state, X).argmax(1) == Y) > 0.9
    np.testing.assert_array_equal(state.release, first.release)
    assert state.ledger.guarantee() == ldp.Guarantee("label", "replace-one", 3, 0, True)


def test_the_state_depends_on_the_labels_through_the_release_alone():
    first, second = (
        build().init(KEY, chacha_key(i), X, y) for i, y in enumerate([Y, Y[::-1]])
    )
    chex.assert_trees_all_equal(
        first._replace(release=None), second._replace(release=None)
    )


def test_a_plain_key_is_marked():
    state = build().init(KEY, jax.random.key(1), X, Y)
    assert not state.ledger.guarantee().secret_noise


def test_an_ensemble_may_share_a_release_but_not_hide_several():
    noise_key = chacha_key(0)
    states = jax.vmap(lambda key: build().init(key, noise_key, X, Y))(
        jax.random.split(KEY)
    )
    np.testing.assert_array_equal(*states.release)
    with pytest.raises(ValueError, match="many releases as one"):
        jax.vmap(lambda key: build().init(KEY, key, X, Y))(jax.random.split(noise_key))


def test_one_key_at_two_noise_levels_gives_independent_noise():
    first, second = (
        build(ldp.mechanisms.Gaussian(stddev=stddev, num_classes=3))
        .init(KEY, chacha_key(0), X, Y)
        .release.ravel()
        for stddev in (50, 100)
    )
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1


def test_a_second_release_is_a_second_expense():
    ledger = ldp.accounting.Ledger("label", "replace-one", ldp.accounting.Budget(7))
    for _ in range(2):
        ledger = build().init(KEY, ldp.secret_key(), X, Y, ledger=ledger).ledger
    assert ledger.guarantee().epsilon == 6
    with pytest.raises(ldp.errors.BudgetExceededError):
        build().init(KEY, ldp.secret_key(), X, Y, ledger=ledger)


def test_bad_arguments():
    with pytest.raises(ValueError, match="not among"):
        build().init(KEY, ldp.secret_key(), X, Y + 1)
    with pytest.raises(ValueError, match="first key is public"):
        build().init(ldp.secret_key(), KEY, X, Y)
    with pytest.raises(ValueError, match="log_likelihood"):
        build("laplace")


def start(epsilon, noise_key):
    alibi = build(ldp.mechanisms.Laplace(epsilon=epsilon, num_classes=3))
    return alibi, alibi.init(KEY, noise_key, X, Y)


def through_orbax(saved, template, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", template)


def through_flax(saved, template, folder):
    return flax.serialization.from_bytes(template, flax.serialization.to_bytes(saved))


@pytest.mark.parametrize("restore", [through_orbax, through_flax])
def test_a_checkpoint_keeps_its_guarantee_and_needs_its_mechanism(restore, tmp_path):
    alibi, saved = start(4.0, jax.random.key(1))
    other, template = start(0.1, ldp.secret_key())
    state = restore(saved, template, tmp_path)
    for step in (other.step, jax.jit(other.step)):
        with pytest.raises(ValueError, match="mechanism that made the release"):
            step(state, X[ROWS], ROWS)
    state, _ = jax.jit(alibi.step, donate_argnums=0)(state, X[ROWS], ROWS)
    assert state.ledger.guarantee() == ldp.Guarantee(
        "label", "replace-one", 4, 0, False
    )


@jax.tree_util.register_static
class Leafless:
    """Orbax writes it as it wrote a ledger that was not stored."""


@pytest.mark.parametrize("restore", [through_orbax, through_flax])
def test_a_checkpoint_without_a_ledger_opens_and_states_nothing(restore, tmp_path):
    alibi, saved = start(4.0, ldp.secret_key())
    saved = saved._replace(ledger=Leafless() if restore is through_orbax else None)
    _, template = start(0.1, ldp.secret_key())
    with pytest.raises(ValueError, match="ledger"):
        restore(saved, template, tmp_path / "refused")
    state = restore(saved, template._replace(ledger=None), tmp_path)
    state, _ = jax.jit(alibi.step)(state, X[ROWS], ROWS)
    np.testing.assert_array_equal(state.release, saved.release)
    assert state.ledger is None


def test_an_ensemble_trains_under_scan_on_one_charge():
    alibi = build()
    noise_key = chacha_key(0)

    def train(key):
        state = alibi.init(key, noise_key, X, Y)
        batches = jnp.arange(64).reshape(4, 16)
        return jax.lax.scan(
            lambda state, rows: alibi.step(state, jnp.asarray(X)[rows], rows),
            state,
            batches,
        )[0]

    states = jax.vmap(train)(jax.random.split(KEY))
    assert states.ledger.guarantee().epsilon == 3
    assert jax.tree.map(lambda x: x[1], states).ledger == states.ledger
