import dataclasses
import functools
import runpy
import types
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import chacha_key, p_value
from scipy import stats

import labeldp_jax as ldp
from labeldp_jax import methods
from labeldp_jax.mechanisms import (
    NO_ANSWER,
    Answers,
    ConfidentGNMax,
    GNMax,
    InteractiveGNMax,
    LNMax,
)

KEY = jax.random.key(0)
X, Y = np.eye(20, dtype=np.float32), np.arange(20) % 2
SURE = np.tile([10, 0], (100, 1))
# It votes for 1 on the rows of X that it saw with the label 1, and else for 0.
MEMORISER = ldp.training.Member(
    lambda key, own, shared: own[0].T @ jax.nn.one_hot(own[1], 2), lambda w, x: x @ w
)


@functools.cache
def pate(rule=None, teacher=MEMORISER, student=MEMORISER, **options):
    usual = {"num_teachers": 10, "num_classes": 2, "epsilon": 2.0, "delta": 1e-5}
    return methods.pate(teacher, student, rule or GNMax(sigma=20), **usual | options)


def ask_all(method, votes=SURE, noise_key=None, **options):
    noise_key = chacha_key(0) if noise_key is None else noise_key
    state = method.begin(noise_key, votes, **options)
    return jax.lax.scan(method.ask, state, length=len(votes) + 2)


def fits(mu_squared, epsilon=2.0):
    """The exact curve of a Gaussian mechanism (Balle and Wang, 2018)."""
    mu, cdf = mu_squared**0.5, stats.norm.cdf
    return (
        cdf(mu / 2 - epsilon / mu) - np.exp(epsilon) * cdf(-mu / 2 - epsilon / mu)
        <= 1e-5
    )


def test_a_scan_stops_at_the_last_answer_that_fits():
    state, answers = ask_all(pate())
    count = int(state.taken)
    assert fits(count * 2 / 20**2) and not fits((count + 1) * 2 / 20**2)
    assert answers.from_teachers.tolist() == [True] * count + [False] * (102 - count)
    assert (answers.labels[count:] == NO_ANSWER).all()
    np.testing.assert_array_equal(state.labels, answers.labels[:100])
    assert state.guarantee() == ldp.Guarantee("label", "replace-one", 2, 1e-5, True)


def test_pure_answers_add_up():
    state, _ = ask_all(pate(LNMax(scale=8, num_teachers=10), delta=0))
    assert (state.taken, state.guarantee().delta) == (2 / (2 / 8), 0)


def test_silence_pays_for_its_check_alone():
    state, answers = ask_all(pate(ConfidentGNMax(threshold=20, sigma1=16, sigma2=20)))
    asked, answered = int(state.taken), int(answers.from_teachers.sum())
    spent = asked / 16**2 + answered * 2 / 20**2
    assert 0 < answered < asked / 2
    assert fits(spent) and not fits(spent + 1 / 16**2 + 2 / 20**2)


def test_each_answer_has_its_own_noise_of_the_stated_size():
    state, answers = ask_all(
        pate(GNMax(sigma=10), epsilon=200.0), np.tile(SURE, (40, 1))
    )
    assert state.taken == 4000 and (answers.labels[4000:] == NO_ANSWER).all()

    def p(sigma):
        wrong = stats.norm.cdf(-10 / sigma / 2**0.5)
        return p_value(state.labels, [1 - wrong, wrong])

    assert p(10) > 1e-3 and p(7.5) < 1e-6


def test_ask_is_pure_and_refuses_vmap():
    method = pate()
    state = method.begin(chacha_key(0), SURE)
    first, again = (jax.jit(method.ask)(state) for _ in range(2))
    assert state.taken == 0 and first[0].taken == 1
    chex.assert_trees_all_equal(first[1], again[1])
    assert "votes" not in repr(state) and "noise_key" not in repr(state)

    def with_key(key):
        return method.ask(dataclasses.replace(state, noise_key=key))[1]

    with pytest.raises(ValueError, match="Under vmap"):
        jax.vmap(with_key)(jax.random.split(chacha_key(1), 3))
    with pytest.raises(ValueError, match="concrete"):
        jax.vmap(lambda key: method.begin(key, SURE))(jax.random.split(KEY, 3))


def test_a_plain_key_marks_the_guarantee_or_is_refused():
    method = pate()
    state = method.begin(KEY, SURE).replace(noise_key=chacha_key(0))
    state, _ = method.ask(state)
    assert not state.guarantee().secret_noise and not state.ledger.secret_noise
    with pytest.raises(ValueError, match="not secret"):
        method.ask(method.begin(chacha_key(0), SURE).replace(noise_key=KEY))


def test_a_second_run_goes_on_from_the_account_with_other_noise():
    method, tie = pate(), np.full((100, 2), 5)
    whole, _ = ask_all(method, tie)
    first, _ = ask_all(method, tie[:25])
    second, _ = ask_all(method, tie, account=first.account)
    assert first.taken + second.taken == whole.taken
    assert (first.labels != second.labels[:25]).any()


def test_a_label_that_an_aggregator_does_not_own_up_to_is_dropped():
    class Sly:
        charges = GNMax(sigma=20).charges

        def aggregate(self, key, votes):
            labels = jax.random.categorical(key, votes / 20)
            return Answers(labels, jnp.zeros(len(votes), bool))

    state, _ = ask_all(pate(Sly()))
    assert (state.labels == NO_ANSWER).all()
    assert state.taken == ask_all(pate())[0].taken


def test_interactive_asks_the_teachers_only_where_the_student_is_wrong():
    rule = InteractiveGNMax(threshold=5, sigma1=0.5, sigma2=0.5)
    method = pate(rule, epsilon=200.0)
    views = rule.view([[1, 0], [0, 1], [1, 0]], 10)
    _, answers = jax.lax.scan(method.ask, method.begin(KEY, SURE), views)
    assert answers.from_teachers.tolist() == [False, True, False]
    assert answers.labels.tolist() == [0, 0, 0]


def test_each_row_reaches_one_teacher_by_a_secret_shuffle():
    method = pate()
    state = method.init(KEY, chacha_key(0), X, Y)
    np.testing.assert_array_equal(state.votes[:, 1], Y[state.queries])
    assert sorted(state.queries.tolist()) == [*range(20)] != state.queries.tolist()
    first, second = (method.shard(chacha_key(seed), 205) for seed in (0, 1))
    assert first.shape == (10, 20) and len(np.unique(first)) == 200
    assert np.mean(first != second) > 0.9


def test_the_student_holds_the_answers_and_nothing_of_the_votes():
    method = pate(student=ldp.models.Linear(2), steps=3, epsilon=0.5)
    state, _ = ask_all(method, SURE[:20], queries=np.arange(20)[::-1])
    student = method.init_student(KEY, state, X)
    count = int(state.taken)
    chex.assert_trees_all_equal(
        student.examples, (X[::-1][:count], state.labels[:count])
    )
    other = dataclasses.replace(state, votes=state.votes[:, ::-1], noise_key=KEY)
    chex.assert_trees_all_equal(student, method.init_student(KEY, other, X))
    trained, info = jax.lax.scan(method.step, student, length=5)
    assert (student.taken, trained.taken, trained.train.step) == (0, 3, 3)
    assert (info.loss > 0).tolist() == [True] * 3 + [False] * 2
    assert trained.guarantee() == state.guarantee()


def test_pate_fm_is_pate_with_members_that_learn_from_the_pool():
    rng = np.random.default_rng(0)
    x, pool, other = rng.integers(256, size=(3, 20, 4, 4), dtype=np.uint8)
    recipe = ldp.training.FixMatch(steps=2, unlabelled_batch_size=4, threshold=0.0)
    model = ldp.models.Linear(2)
    method = methods.pate_fm(
        model,
        model,
        GNMax(sigma=20),
        num_teachers=2,
        num_classes=2,
        epsilon=2.0,
        delta=1e-5,
        protect="record",
        teacher_recipe=recipe,
        recipe=recipe,
        strong=ldp.augment.weak_view,
    )
    state, _ = method.ask(method.init(KEY, chacha_key(0), x, Y, pool=pool))
    student, step = method.init_student(KEY, state, pool), jax.jit(method.step)
    student, _ = step(student, pool)  # Its first weights are 0.
    assert step(student, pool)[1].loss != step(student, other)[1].loss
    assert student.guarantee() == ldp.Guarantee("record", "replace-one", 2, 1e-5, True)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: pate(delta=0), "needs a delta"),
        (lambda: pate(GNMax(sigma=1)), "One answer"),
        (lambda: pate("gnmax"), "Cannot price"),
        (lambda: pate(LNMax(scale=9, num_teachers=3)), "for 3 teachers"),
        (lambda: pate(protect="user-labels"), "label or record"),
        (lambda: pate(protect="record").init(KEY, KEY, X, Y), "pool of public"),
        (lambda: pate(protect="record").init(KEY, KEY, X, Y, pool=X[:5]), "not among"),
        (lambda: pate().init(chacha_key(0), KEY, X, Y), "first key is public"),
        (lambda: pate().init(KEY, KEY, X, Y, queries=[20]), "from 0 to 19"),
        (lambda: pate().init(KEY, KEY, X[:5], Y[:5]), "use fewer"),
        (lambda: pate(num_classes=3).init(KEY, KEY, X, Y), "logits of shape"),
        (lambda: pate().begin(KEY, 2 * SURE), "10 teachers"),
        (lambda: pate().init_student(KEY, pate().begin(KEY, SURE[:5]), X), "ask first"),
    ],
)
def test_what_cannot_work_is_refused(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_the_example_learns_the_digits_within_its_budget(monkeypatch):
    path = Path(__file__).parents[2] / "examples/pate_from_parts.py"
    assert len(path.read_text().splitlines()) < 60
    key = chacha_key(0)
    monkeypatch.setattr(ldp, "secret_key", lambda: key, raising=False)
    names = runpy.run_path(str(path))
    count = int(names["answers"].from_teachers.sum())
    assert fits(count * 2 / 8**2, 8) and not fits((count + 1) * 2 / 8**2, 8)
    assert names["accuracy"] > 0.75


def test_private_records_reach_neither_the_student_nor_the_type_of_the_others():
    x = np.random.default_rng(0).normal(size=(40, 2)).astype(np.float32)
    x, y, pool = x[:20], np.arange(20) % 2, x[20:]
    ridge, key = ldp.training.members.ridge(2), jax.random.key(0)
    options = {"num_teachers": 4, "num_classes": 2, "epsilon": 9.0, "delta": 1e-5}
    rule = ldp.mechanisms.GNMax(sigma=4)
    method = ldp.methods.pate(ridge, ridge, rule, protect="record", **options)
    state, _ = method.ask(method.init(key, chacha_key(0), x, y, pool=pool))
    assert method.init_student(key, state, pool).examples[0][0] in pool
    for remedy, call in [
        ("never x", lambda: method.init_student(key, state, x)),
        ("one type", lambda: method.init(key, chacha_key(0), x.tolist(), y, pool=pool)),
        ("not among x", lambda: method.init(key, chacha_key(0), x, y, pool=x.copy())),
    ]:
        with pytest.raises(ldp.errors.LabelDPError, match=remedy):
            call()


def test_an_aggregator_that_ignores_its_key_or_charges_for_silence_alone_is_refused():
    usual = ldp.mechanisms.GNMax(sigma=40)
    event = ldp.accounting.GaussianEvent
    keyless = types.SimpleNamespace(
        aggregate=lambda _, votes: usual.aggregate(jax.random.key(0), votes),
        charges=usual.charges,
    )
    dear_silence = types.SimpleNamespace(
        aggregate=usual.aggregate,
        charges=lambda asked, given: [
            (event(40, 2), asked),
            (event(2, 1), asked - given),
        ],
    )
    x, y = np.arange(200.0), np.arange(200) % 2
    for rule, remedy in [(keyless, "from its key"), (dear_silence, "silence alone")]:
        with pytest.raises(ldp.errors.SettingsError, match=remedy):
            ldp.fit(
                x, y, classes=2, method="pate", aggregator=rule, epsilon=9, delta=1e-5
            )
