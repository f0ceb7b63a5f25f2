import functools
from pathlib import Path

import chex
import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from helpers import Erasure, blobs, chacha_key
from scipy import special, stats

import labeldp_jax as ldp

X, Y = blobs(600)
LAPLACE = ldp.mechanisms.Laplace(epsilon=3.0, num_classes=3)
KEY = jax.random.key(0)
ROWS = np.arange(16)


@functools.cache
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
    class Silent(ldp.mechanisms.Laplace):
        def randomize(self, key, labels):
            return super().randomize(key, 0 * labels)

    alibi = build(Silent(epsilon=3.0, num_classes=3))
    chex.assert_trees_all_equal(
        *(alibi.init(KEY, chacha_key(0), X, y) for y in (Y, Y[::-1]))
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


@functools.cache
def jitted(alibi):
    return jax.jit(alibi.step)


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
    for step in (other.step, jitted(other)):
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
    state, _ = jitted(alibi)(state, X[ROWS], ROWS)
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


def shapes(*trees):
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), trees)


@pytest.mark.parametrize("restore", [through_orbax, through_flax])
def test_a_template_needs_no_data_and_serves_only_to_restore(restore, tmp_path):
    alibi = build()
    template = alibi.init(KEY, None, *shapes(X, Y))
    for use in (
        template.guarantee,
        lambda: alibi.step(template, X[ROWS], ROWS),
        lambda: jitted(alibi)(template, X[ROWS], ROWS),
    ):
        with pytest.raises(ValueError, match="template"):
            use()
    saved = alibi.init(KEY, chacha_key(0), *shapes(X), Y)
    chex.assert_trees_all_equal(saved, alibi.init(KEY, chacha_key(0), X, Y))
    state = restore(saved, template, tmp_path)
    chex.assert_trees_all_equal(state, saved)
    assert jitted(alibi)(state, X[ROWS], ROWS)[0].guarantee().epsilon == 3


def test_a_checkpoint_of_the_first_version_goes_on():
    stored = (Path(__file__).parents[1] / "samples/v1-alibi.msgpack").read_bytes()
    template = build().init(KEY, None, *shapes(X[ROWS], Y[ROWS]))
    state = flax.serialization.from_bytes(template, stored)
    state, info = jitted(build())(state, X[ROWS], ROWS)
    assert np.isfinite(info.loss) and state.guarantee().epsilon == 3


@pytest.mark.parametrize("row", [600, 2**31 - 1, -1, -601])
def test_a_row_out_of_range_is_never_clamped(row):
    alibi, state = start(3.0, chacha_key(0))
    rows = np.append(ROWS[1:], row)
    with pytest.raises(ValueError, match="from 0 to 599"):
        alibi.step(state, X[ROWS], rows)
    state, info = jitted(alibi)(state, X[ROWS], rows)
    assert np.isnan(info.loss) and np.isnan(alibi.logits(state, X)).all()


@functools.cache
def by_sgd(axis_name):
    model = ldp.models.Linear(3)
    return ldp.methods.alibi(model, optax.sgd(0.1), LAPLACE, axis_name=axis_name)


def on_mesh(kind):
    def run(step, state, *batch):
        mesh = jax.make_mesh((4,), ("rows",), axis_types=(kind,))
        batch = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("rows")))
        return jax.jit(step)(state, *batch)

    return run


def by_shard_map(step, *arguments):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "rows")
    specs = (jax.P(), jax.P("rows"), jax.P("rows"))
    mapped = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=jax.P())
    return jax.jit(mapped)(*arguments)


def by_pmap(step, state, *batch):
    shares = [a.reshape(4, -1, *a.shape[1:]) for a in batch]
    replicas, info = jax.pmap(step, "rows", in_axes=(None, 0, 0))(state, *shares)
    assert replicas.guarantee() == state.guarantee()
    return jax.tree.map(lambda a: np.asarray(a)[3], (replicas, info))


@pytest.mark.parametrize(
    ("run", "axis_name"),
    [
        (by_pmap, "rows"),
        (by_shard_map, "rows"),
        (on_mesh(jax.sharding.AxisType.Explicit), None),
        (on_mesh(jax.sharding.AxisType.Auto), None),
    ],
    ids=["pmap", "shard_map", "explicit", "automatic"],
)
def test_four_devices_take_the_step_of_one(run, axis_name):
    one, four = by_sgd(None), by_sgd(axis_name)
    state = four.init(KEY, chacha_key(0), X, Y)
    expected = jitted(one)(state, X[ROWS], ROWS)
    result = run(four.step, state, X[ROWS], ROWS)
    chex.assert_trees_all_close(*jax.device_get((result, expected)), atol=1e-5)


@pytest.mark.parametrize("has_prior", [False, True])
def test_the_step_descends_toward_the_posterior_and_reports_its_entropy(has_prior):
    prior = (lambda logits, x: logits / 2 + x[:, :3]) if has_prior else None
    alibi = ldp.methods.alibi(nn.Dense(3), optax.sgd(1.0), LAPLACE, prior=prior)
    state = alibi.init(KEY, chacha_key(0), X, Y)
    logits = np.asarray(alibi.logits(state, X[ROWS]))
    log_prior = prior(logits, X[ROWS]) if prior else logits
    posterior = special.softmax(
        log_prior + LAPLACE.log_likelihood(state.release[ROWS]), axis=1
    )
    state, info = jitted(alibi)(state, X[ROWS], ROWS)
    bias = (posterior - special.softmax(logits, axis=1)).mean(0)
    np.testing.assert_allclose(alibi.logits(state, 0 * X[:1])[0], bias, atol=1e-5)
    entropy = stats.entropy(posterior, axis=1).mean()
    assert info.figures["entropy"] == pytest.approx(entropy, abs=1e-5)


class Policy(nn.Module):
    """Gives each of two responses its log-ratio of policy to reference."""

    @nn.compact
    def __call__(self, pair):
        unigram = nn.log_softmax(self.param("logits", nn.initializers.zeros, (8,)))
        return (unigram[pair["tokens"]] * pair["mask"]).sum(-1) - pair["reference"]


def test_a_dpo_loss_learns_from_randomized_preferences_in_a_pytree():
    rng = np.random.default_rng(0)
    tokens, mask = rng.integers(8, size=(600, 2, 5)), rng.random((600, 2, 5)) < 0.8
    pairs = {"tokens": tokens, "mask": mask, "reference": -np.log(8) * mask.sum(-1)}
    preferred = ((tokens - 3.5) * mask).sum(-1).argmax(-1)

    def dpo(log_ratios, log_likelihood):
        margin = 0.5 * (log_ratios[:, 1] - log_ratios[:, 0])
        sign = 2 * log_likelihood.argmax(-1) - 1
        return ldp.mechanisms.pair_loss(sign * margin, flip=1 / (1 + np.e))

    rr = ldp.mechanisms.RandomizedResponse(epsilon=1.0, num_classes=2)
    alibi = ldp.methods.alibi(Policy(), optax.adam(0.05), rr, loss=dpo)
    state = alibi.init(KEY, chacha_key(0), pairs, preferred)
    step = jax.jit(alibi.step)
    for _ in range(30):
        before = state
        state, info = step(state, pairs, np.arange(600))
    expected = dpo(alibi.logits(before, pairs), rr.log_likelihood(state.release))
    assert info.loss == pytest.approx(float(expected.mean()), abs=1e-5)
    assert np.mean(alibi.logits(state, pairs).argmax(-1) == preferred) > 0.8


def test_bad_losses_priors_and_features():
    with pytest.raises(ValueError, match="only one of"):
        build(loss=ldp.posterior_loss, post_processing="argmax")
    with pytest.raises(ValueError, match="as a function"):
        build(prior=(1, 1, 1))
    alibi = build(prior=lambda logits, x: logits[:, :1])
    with pytest.raises(ValueError, match="prior must return"):
        alibi.step(alibi.init(KEY, chacha_key(0), X, Y), X[ROWS], ROWS)
    with pytest.raises(ValueError, match="NaN"):
        build().init(KEY, chacha_key(0), {"a": X, "b": X * np.nan}, Y)
    with pytest.raises(ValueError, match="600 rows"):
        build().init(KEY, None, *shapes(X, Y[:9]))
