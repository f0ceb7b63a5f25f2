import math
from fractions import Fraction
from types import SimpleNamespace

import dp_accounting
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import chacha_key

import labeldp_jax as ldp
from labeldp_jax import errors, mechanisms
from labeldp_jax.accounting import (
    Account,
    Accountant,
    Budget,
    DpEvent,
    GaussianEvent,
    PrivateCost,
    SampledGaussianEvent,
    calibrate_gaussian,
    units,
)


def labels(epsilon, delta=0.0, **options):
    return Accountant("label", "replace-one", Budget(epsilon, delta), **options)


PURE = labels(1.0)
GAUSSIAN = labels(1.0, 1e-5)
RENYI = labels(1.0, 1e-5, composition="renyi")
# Balle and Wang's curve gives (1, 1e-5) at this noise, for sensitivity 1.
UNIT_SIGMA = 3.7306316
# A check takes 1.01% of the Gaussian budget, and an answer 10.1%.
CONFIDENT = mechanisms.ConfidentGNMax(
    threshold=500, sigma1=UNIT_SIGMA / 0.0101**0.5, sigma2=UNIT_SIGMA / 0.0505**0.5
)


def affords_exactly(accountant, rule, count):
    fits = [
        accountant.can_afford(accountant.init(), rule, count=n)
        for n in (count, count + 1)
    ]
    return fits == [True, False]


def answered(*flags):
    return mechanisms.Answers(np.zeros(len(flags), int), np.array(flags, bool))


@pytest.mark.parametrize("epsilon", [0.3, 1.0, 5.0])
def test_a_budget_cut_into_n_affords_n(epsilon):
    pure = labels(epsilon)
    gaussian = labels(epsilon, 1e-5)
    for n in [*range(1, 30), 1000, 12_345_678]:
        sigma = calibrate_gaussian(
            epsilon=epsilon, delta=1e-5, l2_sensitivity=2**0.5, count=n
        )
        assert affords_exactly(gaussian, mechanisms.GNMax(sigma=sigma), n)
        assert affords_exactly(pure, DpEvent(epsilon / n), n)
        assert affords_exactly(pure, DpEvent(2 / (2 * n / epsilon)), n)
        assert affords_exactly(pure, DpEvent(epsilon / n * (1 + 2e-15)), n - 1)


def test_millions_of_tiny_charges_stop_at_the_budget():
    event = DpEvent(1 / 2_000_000)

    def ask(_, carry):
        spent, asked = carry
        go = PURE.can_afford(spent, event)
        return PURE.spend(spent, event, where=go), asked + go

    spent, asked = jax.lax.fori_loop(0, 2_000_100, ask, (PURE.init(), 0))
    assert asked == 2_000_000
    assert PURE.guarantee(spent).epsilon == 1


def test_units_agree_with_exact_integers():
    rng = np.random.default_rng(0)
    for most in (1, 1000, 2**31 - 1):
        for _ in range(20):
            count = int(rng.integers(most + 1))
            amount = units.rounded_up(Fraction(rng.random()) / 3 / most)
            product = units.times(amount, jnp.int32(count), most)
            left = units.minus(units.digits(units.WHOLE), product)
            assert left.tolist() == units.digits(units.WHOLE - amount * count).tolist()


def test_a_scan_pays_for_what_was_answered_stops_and_is_traced_once():
    traces = []

    @jax.jit
    def run(spent, keys, votes):
        traces.append(None)

        def ask(spent, query):
            key, votes = query
            go = GAUSSIAN.can_afford(spent, CONFIDENT)
            answer = CONFIDENT.aggregate(key, votes)
            return GAUSSIAN.spend(spent, CONFIDENT, answer, key=key, where=go), go

        return jax.lax.scan(ask, spent, (keys, votes))

    keys = jax.random.split(chacha_key(0), 100)
    split = np.full((100, 10), 100)
    agreed = np.eye(10, dtype=int)[[3] * 100] * 1000
    spent, asked = run(GAUSSIAN.init(), keys, agreed)
    assert asked.sum() == 9
    assert run(spent, keys, split)[1].sum() == 0
    spent, asked = run(GAUSSIAN.init(), keys, split)
    assert asked.sum() == 89  # It keeps room for an answer that never comes.
    assert GAUSSIAN.share_left(spent) == pytest.approx(1 - 89 * 0.0101, rel=1e-4)
    assert GAUSSIAN.guarantee(spent) == ldp.Guarantee(
        "label", "replace-one", 1, 1e-5, True
    )
    assert len(traces) == 1


def test_a_batch_costs_what_its_queries_cost_one_by_one():
    flags = [1, 0, 0, 1, 1]
    spent = GAUSSIAN.init()
    for flag in flags:
        spent = GAUSSIAN.spend(spent, CONFIDENT, answered(flag))
    batch = GAUSSIAN.spend(GAUSSIAN.init(), CONFIDENT, answered(*flags))
    assert batch.left.tolist() == spent.left.tolist()
    assert GAUSSIAN.share_left(batch) == pytest.approx(1 - 0.0505 - 0.303, rel=1e-4)


@pytest.mark.parametrize(
    "release",
    [
        {"rule": GaussianEvent(1e-200, 1e200), "count": 2**31 - 1},
        {"rule": GaussianEvent(UNIT_SIGMA * 0.999, 1)},
        # These came out cheap, but with other noise they would have passed the budget.
        {"rule": CONFIDENT, "answers": answered(*[0] * 10)},
    ],
)
def test_an_overdrawn_account_never_gives_a_guarantee(release):
    tiny = GaussianEvent(1e9, 1)
    assert not GAUSSIAN.spend(GAUSSIAN.init(), **release, where=False).overdrawn
    spent = GAUSSIAN.spend(GAUSSIAN.spend(GAUSSIAN.init(), **release), tiny)
    assert not GAUSSIAN.can_afford(spent, tiny)
    assert GAUSSIAN.share_left(spent) == 0
    with pytest.raises(errors.BudgetExceededError, match="overdrawn"):
        GAUSSIAN.guarantee(spent)


def test_silence_is_never_free():
    rule = SimpleNamespace(charges=lambda _, answers: [(DpEvent(0.25), answers)])
    assert PURE.share_left(PURE.spend(PURE.init(), rule, answered(0, 0))) == 0.5


def test_a_randomizer_and_lnmax_are_priced_by_their_own_events():
    assert affords_exactly(PURE, mechanisms.Laplace(epsilon=0.25, num_classes=3), 4)
    assert affords_exactly(PURE, mechanisms.LNMax(scale=20, num_teachers=9), 10)


@pytest.mark.parametrize("order", [18.0, 9.0])
def test_renyi_dp_of_a_mixture_agrees_with_dp_accounting(order):
    accountant = Accountant("record", "add-remove", Budget(2, 1e-5), "renyi", order)
    spent = accountant.spend(accountant.init(), GaussianEvent(20, 1), count=3)
    step = SampledGaussianEvent(2.0, 0.01, replaces=False)

    def epsilon(steps):
        reference = dp_accounting.rdp.RdpAccountant([order])
        reference.compose(dp_accounting.GaussianDpEvent(20), 3)
        noise = dp_accounting.GaussianDpEvent(2.0)
        reference.compose(dp_accounting.PoissonSampledDpEvent(0.01, noise), steps)
        return reference.get_epsilon(1e-5)

    most = int((2 - epsilon(1)) / (epsilon(2) - epsilon(1))) + 1
    assert epsilon(most) <= 2 < epsilon(most + 1)
    assert accountant.can_afford(spent, step, count=most)
    assert not accountant.can_afford(spent, step, count=most + 1)


def test_renyi_dp_of_a_pure_event_is_that_of_randomized_response():
    order = RENYI.order
    p = 1 / (1 + math.exp(-0.01))
    each = math.log(
        p**order * (1 - p) ** (1 - order) + (1 - p) ** order * p ** (1 - order)
    )
    room = 1 - math.log1p(-1 / order) + math.log(1e-5 * order) / (order - 1)
    most = int(room * (order - 1) / each)
    assert most > 500 and affords_exactly(RENYI, DpEvent(0.01), most)


@pytest.mark.parametrize(
    ("accountant", "rule"),
    [
        (PURE, GaussianEvent(99, 1)),
        (PURE, DpEvent(0.1, 1e-9)),
        (GAUSSIAN, DpEvent(0.1)),
        (GAUSSIAN, SampledGaussianEvent(99, 0.1, True)),
        (RENYI, DpEvent(0.1, 1e-9)),
        (RENYI, SampledGaussianEvent(99, 0.1, False)),
        (RENYI, SimpleNamespace(mu=0.1)),
        (RENYI, mechanisms.GNMax),
        (PURE, SimpleNamespace(charges=lambda n, _: [(DpEvent(0.01), n * n)])),
        (
            Accountant("record", "add-remove", Budget(1)),
            mechanisms.Laplace(epsilon=0.1, num_classes=2),
        ),
    ],
)
def test_what_cannot_be_priced_is_refused(accountant, rule):
    for method in (accountant.can_afford, accountant.spend):
        with pytest.raises(errors.SettingsError):
            method(accountant.init(), rule, count=2)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: labels(1, composition="gaussian"), "delta"),
        (lambda: labels(1, composition="pld"), "must be pure"),
        (lambda: labels(1, 1e-5, order=8), "Only the renyi"),
        (lambda: labels(1, 1e-5, composition="renyi", order=1), "above 1"),
        (lambda: labels(1, 1e-5, composition="renyi", order=2), "affords nothing"),
        (
            lambda: PURE.spend(PURE.init(), DpEvent(1), where=np.ones(2, bool)),
            "one boolean",
        ),
        (lambda: PURE.spend(PURE.init(), DpEvent(1), count=-1), "count"),
        (lambda: PURE.spend(PURE.init(), DpEvent(1), answered(1)), "only for an agg"),
        (lambda: GAUSSIAN.spend(GAUSSIAN.init(), CONFIDENT, np.ones(2)), "Answers"),
        (lambda: jax.jit(PURE.guarantee)(PURE.init()), "outside"),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises(errors.SettingsError, match=cause):
        call()


def test_one_release_without_a_secret_key_marks_the_account():
    def is_secret(key, where=True):
        spent = PURE.spend(PURE.init(), DpEvent(0.1), key=key, where=where)
        spent = PURE.spend(spent, DpEvent(0.1), key=ldp.secret_key())
        return PURE.guarantee(spent).secret_noise

    assert is_secret(ldp.secret_key()) and is_secret(jax.random.key(0), where=False)
    assert not any(map(is_secret, [jax.random.key(0), jax.random.PRNGKey(0), None]))


def test_each_lane_is_its_own_account_and_a_batch_is_no_guarantee():
    def lane(go):
        return PURE.spend(PURE.init(), DpEvent(0.75), where=go)

    lanes = jax.vmap(lane)(jnp.array([True, False]))
    fits = jax.vmap(lambda spent: PURE.can_afford(spent, DpEvent(0.5)))(lanes)
    assert fits.tolist() == [False, True]
    assert PURE.guarantee(jax.tree.map(lambda x: x[0], lanes)).epsilon == 1
    with pytest.raises(errors.SettingsError, match="batch of accounts"):
        PURE.guarantee(lanes)


def by_flax(state, template, _):
    return flax.serialization.from_bytes(template, flax.serialization.to_bytes(state))


def by_orbax(state, template, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", {"spent": state})
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", {"spent": template})["spent"]


@pytest.mark.parametrize("restore", [by_flax, by_orbax])
def test_a_restored_account_serves_only_the_accountant_that_opened_it(
    restore, tmp_path
):
    smaller = labels(0.5)
    spent = restore(PURE.spend(PURE.init(), DpEvent(0.75)), smaller.init(), tmp_path)
    assert labels(1).share_left(spent) == 0.25
    assert not PURE.guarantee(spent).secret_noise
    for other in (smaller, GAUSSIAN, Accountant("record", "replace-one", Budget(1))):
        with pytest.raises(errors.SettingsError, match="another budget"):
            other.guarantee(spent)
    assert not jax.jit(lambda s: smaller.can_afford(s, DpEvent(0.01)))(spent)
    misspent = jax.jit(lambda s: smaller.spend(s, DpEvent(0.01)))(spent)
    for accountant in (smaller, PURE):
        with pytest.raises(errors.LabelDPError):
            accountant.guarantee(misspent)


def test_a_stored_account_keeps_its_meaning():
    stored = Account(
        left=np.array([0, 0, 0, 2**18], np.int32),
        overdrawn=np.array(False),
        secret_noise=np.array(True),
        terms=np.array([240473746, 82462908, -1053795481, 655837949], np.int32),
    )
    assert PURE.share_left(stored) == 0.25


CHECKED = {"threshold": 150, "sigma1": 30, "sigma2": 12}


@pytest.mark.parametrize(
    "rule",
    [
        mechanisms.LNMax(scale=20, num_teachers=250),
        mechanisms.GNMax(sigma=12),
        mechanisms.ConfidentGNMax(**CHECKED, on_margin=True),
        mechanisms.InteractiveGNMax(**CHECKED),
    ],
    ids=lambda rule: type(rule).__name__,
)
def test_the_running_private_cost_agrees_with_float64(rule):
    rng = np.random.default_rng(0)
    votes = rng.multinomial(250, rng.dirichlet([0.05] * 4, 200))
    has_student = isinstance(rule, mechanisms.InteractiveGNMax)
    student = rng.dirichlet([1] * 4, 200) if has_student else None
    view = [rule.view(student, 250)] if has_student else []
    flags = rng.random(200) < (0.5 if hasattr(rule, "threshold") else 1)
    answers = answered(*flags)

    def add(cost, query):
        cost = cost.add(rule, *query)
        return cost, cost.data_dependent_epsilon(1e-5)

    _, running = jax.lax.scan(add, PrivateCost(), (votes, answers, *view))
    analysis = ldp.account(votes, rule, delta=1e-5, answered=flags, student=student)
    np.testing.assert_allclose(running, analysis.epsilons, rtol=1e-3)
    assert running[-1] < 0.95 * analysis.worst_case_epsilon


def test_the_private_cost_keeps_small_terms_and_shows_no_figure():
    rule = mechanisms.GNMax(sigma=1000)
    tie = jnp.array([5, 5])

    def add(number, cost):
        return cost.add(rule, tie, answered(1), where=number % 2 == 0)

    large = PrivateCost(PrivateCost().private_renyi_dp + 64)
    cost = jax.lax.fori_loop(0, 4000, add, large)
    # A tie costs order / sigma^2, which at order 1.01 is below the last bit of 64.
    assert cost.private_renyi_dp[0] - 64 == pytest.approx(2000 * 1.01e-6, rel=0.01)
    assert repr(cost) == "PrivateCost()"


def test_only_an_analysed_aggregator_has_a_private_cost():
    class Leaky(mechanisms.GNMax):
        def aggregate(self, key, votes):
            return votes

    for rule in (
        Leaky(sigma=5),
        mechanisms.Homogeneous(threshold=5, num_teachers=9, sigma=5),
    ):
        with pytest.raises(errors.SettingsError, match="no data-dependent analysis"):
            PrivateCost().add(rule, np.array([9, 0]), answered(1))
    with pytest.raises(errors.DataError, match="one answer for each row"):
        PrivateCost().add(CONFIDENT, np.array([[9, 0]] * 2), answered(1))


@pytest.mark.parametrize(
    "unit", [("record", "add-remove"), ("user-labels", "replace-one")]
)
def test_the_price_of_totals_is_for_a_label_alone(unit):
    accountant = Accountant(*unit, Budget(1.0))
    counts = mechanisms.ClusterCounts(
        epsilon=1, num_classes=2, num_clusters=1, max_rows=9
    )
    with pytest.raises(ValueError, match="for one label"):
        accountant.spend(accountant.init(), counts)
