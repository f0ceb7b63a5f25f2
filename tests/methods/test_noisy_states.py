"""States that hold a noise key: on several devices, in sweeps, and in checkpoints."""

import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from chex import assert_trees_all_close, assert_trees_all_equal
from helpers import blobs, chacha_key
from jax.sharding import PartitionSpec as P

import labeldp_jax as ldp
from labeldp_jax import methods
from labeldp_jax.accounting import Budget, DpEvent, Ledger
from labeldp_jax.errors import BudgetExceededError, DataError, SettingsError
from labeldp_jax.methods import stack, unstack
from labeldp_jax.methods.dp_sgd.exact_sum import ExactSum

X, Y = blobs(60)
KEY, SECRET = jax.random.key(0), chacha_key(0)
MODEL, SGD = ldp.models.Linear(3), optax.sgd(0.1)
RIDGE, RULE = (
    ldp.training.members.ridge(3),
    ldp.mechanisms.LNMax(scale=8, num_teachers=4),
)
VOTES, LOGITS = np.tile([2, 1, 1], (8, 1)), np.zeros((200, 4), np.float32)
MESH = jax.make_mesh((4,), ("d",))
PATE = {"num_teachers": 4, "num_classes": 3, "epsilon": 2.0}


def dp_sgd(model=MODEL, **options):
    usual = {"steps": 4, "batch_size": 30, "clip_norm": 1.0, "noise_multiplier": 1.0}
    return methods.dp_sgd(model, SGD, microbatch_size=4, **usual | options)


def pd_sgd(model=MODEL, **options):
    usual = {"sigma": 5.0, "gamma": 1.0, "threshold": 3, "batch_size": 6}
    return methods.pd_sgd(model, SGD, **usual | options)


def pate(student=MODEL, **options):
    return methods.pate(RIDGE, student, RULE, **PATE | options)


DP, PD, ASKER = dp_sgd(), pd_sgd(), pate()
HOT = methods.hot_pate(
    num_teachers=200, vocabulary=4, attempts=8, epsilon=4, delta=1e-5
)
BOTH = pytest.mark.parametrize("make", [dp_sgd, pd_sgd])


def answered(method=ASKER, noise_key=SECRET, **options):
    return jax.lax.scan(
        method.ask, method.begin(noise_key, VOTES, **options), length=8
    )[0]


def copies(tree, count=4):
    return jax.tree.map(lambda array: jnp.stack([array] * count), tree)


def lane(tree, index):
    return jax.tree.map(lambda array: array[index], tree)


def words(state):
    return np.asarray(jax.random.key_data(state.noise_key)).tobytes()


NOISY_STEPS = {
    "dp": lambda: (DP.init(KEY, SECRET, X, Y), lambda s: DP.step(s, X, Y)),
    "pd": lambda: (PD.init(KEY, SECRET, X, Y), lambda s: PD.step(s, X, Y)),
    "pate": lambda: (ASKER.begin(SECRET, VOTES), ASKER.ask),
    "hot": lambda: (HOT.init(KEY, SECRET), lambda s: HOT.ask(s, LOGITS)),
}


@pytest.mark.parametrize("name", NOISY_STEPS)
def test_devices_never_repeat_a_noise_even_in_a_cached_step(name):
    state, step = NOISY_STEPS[name]()
    step = jax.jit(step)
    step.trace(state)
    sharded = jax.shard_map(step, mesh=MESH, in_specs=P(), out_specs=P())
    for call in (
        lambda: jax.pmap(step)(copies(state)),
        lambda: jax.pmap(lambda _: step(state))(jnp.arange(4)),
        lambda: jax.jit(sharded)(state),
    ):
        with pytest.raises(SettingsError, match="charged as one"):
            call()


def test_a_bare_step_is_refused_on_several_devices():
    state = DP.init(KEY, SECRET, X, Y)
    for step in (
        lambda _: DP.stepper(state.event).step(SECRET, state.train, X, Y),
        lambda _: PD.stepper.step(SECRET, state.train, PD.test, X, Y),
    ):
        with pytest.raises(SettingsError, match="axis_name"):
            jax.pmap(step)(jnp.arange(4))


class OfTree(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        hidden = nn.Dense(4)(jnp.where(x["mask"], x["values"], 0))
        return nn.Dense(3)(nn.Dropout(0.3, deterministic=not train)(hidden))


TREE = {"values": X, "mask": X > -1}


@BOTH
def test_devices_take_one_devices_step_whatever_the_others_hold(make):
    alone, shared = make(OfTree()), make(OfTree(), axis_name="d")
    shapes = jax.eval_shape(lambda: TREE)
    state = shared.init(KEY, SECRET, shapes, Y)
    expected, info = alone.step(state, TREE, Y)
    assert expected.train.step == 1

    step = jax.shard_map(shared.step, mesh=MESH, in_specs=P(), out_specs=P())
    found = jax.jit(step)(state, TREE, Y)
    assert_trees_all_close(
        (found[0].train, found[1]), (expected.train, info), atol=1e-6
    )

    other = shared.init(jax.random.key(1), chacha_key(1), TREE, Y)
    labels = np.stack([Y, *[Y[::-1]] * 3])
    step = jax.pmap(shared.step, "d", in_axes=(0, None, 0))
    found, _ = step(stack([state, other, other, other]), TREE, labels)
    assert_trees_all_close(found.train, copies(expected.train), atol=1e-6)

    with pytest.raises(DataError, match="on every device"):
        step(copies(state), lane(TREE, slice(15)), Y.reshape(4, 15))


def test_a_loss_that_mixes_devices_is_refused():
    method = dp_sgd(axis_name="d", loss=lambda z, _: jax.lax.pmean(z.sum(-1), "d") ** 2)
    state = method.init(KEY, SECRET, X, Y)
    with pytest.raises(SettingsError, match="Leave out its psum"):
        jax.pmap(lambda s: method.step(s, X, Y), "d")(copies(state))


def test_the_sums_of_many_devices_are_added_exactly():
    whole, fraction = np.random.default_rng(0).integers(
        2**24, size=(2, 500), dtype="i4"
    )
    whole = whole % 100 - 70
    add = jax.vmap(
        lambda total: total.over_devices(("d",)), out_axes=None, axis_name="d"
    )
    expected = divmod(sum(whole.tolist()) * 2**24 + sum(fraction.tolist()), 2**24)
    assert add(ExactSum(whole, fraction)) == expected


@pytest.mark.parametrize(
    "lanes",
    [(DP, dp_sgd(noise_multiplier=5.0)), (PD, pd_sgd(sigma=9.0))],
    ids=["dp", "pd"],
)
def test_each_lane_of_a_sweep_trains_as_it_does_alone_and_copies_do_not(lanes):
    states = [m.init(jax.random.key(i), SECRET, X, Y) for i, m in enumerate(lanes)]
    step = jax.jit(jax.vmap(lanes[0].step, (0, None, None)))
    sweep, _ = step(stack(states), X, Y)
    for method, state, found in zip(lanes, states, unstack(sweep), strict=True):
        assert found.train.step == 1
        assert_trees_all_close(
            found.train, method.step(state, X, Y)[0].train, atol=1e-6
        )
        assert found.guarantee(1e-5) == state.guarantee(1e-5)
    if lanes[0] is DP:
        assert dict(sweep.ledger.entries) == {state.event: 4 for state in states}

    twins, _ = step(sweep.replace(noise_key=copies(states[0].noise_key, 2)), X, Y)
    assert np.isnan(jax.tree.leaves(twins.train.average)[0]).all()
    assert twins.train.step.tolist() == [1, 1]
    with pytest.raises(SettingsError, match="charged as one"):
        jax.vmap(lambda y: lanes[0].step(states[0], X, y))(np.stack([Y, Y[::-1]]))


def test_lanes_that_were_paid_for_once_do_not_step_with_other_keys():
    state = DP.init(KEY, SECRET, X, Y)
    twins = stack([state, state.replace(noise_key=chacha_key(1))])
    assert not jax.vmap(DP.step, (0, None, None))(twins, X, Y)[1].stepped.any()
    with pytest.raises(SettingsError, match="states of one method"):
        stack([state, dp_sgd(batch_size=15).init(KEY, SECRET, X, Y)])


def test_students_stack_and_pay_once_for_each_run_of_queries():
    first, second = answered(), answered(pate(epsilon=3.0), chacha_key(1))
    runs = enumerate([first, first, second])
    students = [ASKER.init_student(jax.random.key(i), run, X) for i, run in runs]
    sweep, _ = jax.vmap(ASKER.step)(stack(students))
    assert sweep.guarantee().epsilon == 5
    assert [student.guarantee().epsilon for student in unstack(sweep)] == [2, 2, 3]
    assert_trees_all_close(
        lane(sweep.train, 2), ASKER.step(students[2])[0].train, atol=1e-6
    )


def by_flax(state, template, _):
    saved = flax.serialization.to_bytes(state)
    assert "noise_key" not in flax.serialization.msgpack_restore(saved)
    return flax.serialization.from_bytes(template, saved)


def by_orbax(state, template, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        assert checkpointer.restore(folder / "state").get("noise_key") is None
        return checkpointer.restore(folder / "state", template)


SHAPES = jax.eval_shape(lambda: (X, Y))
TEMPLATES = {
    "dp": lambda: DP.init(KEY, SECRET, *SHAPES),
    "pd": lambda: PD.init(KEY, SECRET, *SHAPES),
    "pate": lambda: ASKER.init(KEY, SECRET, *SHAPES, queries=np.arange(8)),
    "hot": lambda: HOT.init(jax.random.key(1), SECRET),
}


@pytest.mark.parametrize("through", [by_flax, by_orbax])
@pytest.mark.parametrize("name", NOISY_STEPS)
def test_a_checkpoint_holds_all_but_the_key_which_is_never_used_again(
    name, through, tmp_path
):
    first, step = NOISY_STEPS[name]()
    state, _ = step(first)
    keys = {words(state)}
    for number, template in enumerate([TEMPLATES[name](), first]):
        restored = through(state, template, tmp_path / str(number))
        assert ldp.randomness.is_secret(restored.noise_key)
        keys.add(words(restored))
        assert restored.guarantee(1e-5) == state.guarantee(1e-5)
        assert_trees_all_equal(
            *(jax.tree.leaves(s.replace(noise_key=None)) for s in (restored, state))
        )
    assert len(keys) == 3 and step(restored)[0].taken == 2


@pytest.mark.parametrize("through", [by_flax, by_orbax])
def test_a_seeded_run_and_a_student_go_on_as_they_were(through, tmp_path):
    first = DP.init(KEY, KEY, X, Y)
    assert words(through(first, first, tmp_path / "seeded")) == words(first)
    earlier = Ledger("label", "replace-one").add(DpEvent(1.0), secret_noise=True)
    student, _ = ASKER.step(ASKER.init_student(KEY, answered(ledger=earlier), X))
    template = ASKER.init_student(KEY, TEMPLATES["pate"](), SHAPES[0])
    with pytest.raises(SettingsError, match="template"):
        ASKER.step(template)
    restored = through(student, template, tmp_path / "student")
    assert restored.guarantee().epsilon == 3
    assert_trees_all_equal(ASKER.step(restored)[0].train, ASKER.step(student)[0].train)


@pytest.mark.parametrize("name", ["dp", "pd", "pate"])
def test_a_template_takes_no_step(name):
    with pytest.raises(SettingsError, match="template"):
        NOISY_STEPS[name]()[1](TEMPLATES[name]())


def test_earlier_spending_adds_up():
    alibi = methods.alibi(
        MODEL, SGD, ldp.mechanisms.Laplace(epsilon=1.0, num_classes=3)
    )
    empty = Ledger("label", "replace-one", Budget(3.0))
    first = answered(ledger=alibi.init(KEY, SECRET, X, Y, ledger=empty).ledger)
    second = alibi.init(KEY, SECRET, X, Y, ledger=answered(ledger=empty).ledger)
    assert first.guarantee().epsilon == second.ledger.guarantee().epsilon == 3
    with pytest.raises(BudgetExceededError):
        ASKER.init(KEY, SECRET, X, Y, ledger=second.ledger)
    with pytest.raises(SettingsError, match="no epsilon"):
        PD.init(KEY, SECRET, X, Y, ledger=empty)


def test_hot_pate_answers_only_with_the_noise_of_its_own_run():
    quiet = methods.hot_pate(
        num_teachers=200, vocabulary=4, attempts=2, epsilon=4, delta=1e-5
    )
    first = quiet.init(KEY, SECRET, ledger=Ledger("record", "add-remove"))
    second = HOT.init(KEY, SECRET, ledger=first.ledger)
    assert 4 * 2**0.5 < second.guarantee(1e-5).epsilon < 8
    with pytest.raises(SettingsError, match="has not paid"):
        quiet.ask(second, LOGITS)
    assert jax.jit(quiet.ask)(second, LOGITS)[0].taken == 0


@pytest.mark.parametrize(
    ("build", "setting"),
    [
        (methods.pate, {"steps": 999}),
        (methods.pate, {"teacher_steps": 200}),
        (methods.pate, {"batch_size": 8}),
        (methods.pate, {"optimizer": SGD}),
        (methods.pate, {"axis_name": "d"}),
        (methods.pate_fm, {"recipe": ldp.training.FixMatch(steps=1)}),
        (methods.pate_fm, {"teacher_recipe": ldp.training.FixMatch(steps=1)}),
        (methods.pate_fm, {"weak": ldp.augment.weak_view}),
        (methods.pate_fm, {"strong": ldp.augment.weak_view}),
    ],
)
def test_a_setting_that_a_member_would_ignore_is_refused(build, setting):
    (name,) = setting
    with pytest.raises(SettingsError, match=f"{name} would have no effect"):
        build(RIDGE, RIDGE, RULE, **PATE, **setting)


def test_teachers_share_a_seed_that_follows_the_key_and_take_pytrees():
    teacher = ldp.training.Member(
        lambda _, own, shared: jax.random.normal(
            jax.random.key(shared["seed"]), (5, 3)
        ),
        lambda weights, x: x["values"] @ weights,
    )
    method = methods.pate(teacher, OfTree(), RULE, **PATE)
    first, second = (
        method.init(jax.random.key(seed), SECRET, TREE, Y) for seed in (0, 1)
    )
    assert (first.votes.max(1) == 4).all()
    assert (first.votes.sum(0) != second.votes.sum(0)).any()
    assert words(first) != words(second)
    student = method.init_student(KEY, method.ask(first)[0], TREE)
    assert_trees_all_equal(student.examples[0], lane(TREE, first.queries[:1]))


def test_a_stack_pays_for_each_call_of_add():
    empty = Ledger("label", "replace-one")
    ledgers = [empty.add(DpEvent(1.0), secret_noise=True) for _ in range(4)]
    assert stack(ledgers).guarantee().epsilon == 4
    assert stack(ledgers[:1] * 4).guarantee().epsilon == 1


def test_runs_that_went_on_apart_from_one_state_do_not_stack():
    first = DP.init(KEY, SECRET, X, Y)
    with pytest.raises(SettingsError, match="only one was paid for"):
        stack(DP.step(first, x, Y)[0] for x in (X, -X))


def test_a_template_neither_drops_a_ledger_nor_lends_a_secret_run_its_seed():
    with pytest.raises(SettingsError, match="holds a ledger"):
        by_flax(answered(), answered().replace(ledger=None), None)
    restored = by_flax(PD.init(KEY, SECRET, X, Y), PD.init(KEY, KEY, X, Y), None)
    assert ldp.randomness.is_secret(restored.noise_key)


def test_hot_pate_repeats_no_noise_under_another_seed():
    states = [HOT.init(jax.random.key(seed), SECRET) for seed in (0, 1)]
    assert words(states[0]) != words(states[1])
