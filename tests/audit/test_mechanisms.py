import dataclasses
from types import SimpleNamespace

import jax.numpy as jnp
import pytest
from helpers import Erasure, chacha_key

from labeldp_jax import accounting, audit
from labeldp_jax import mechanisms as m

ONE = {"epsilon": 1.0, "num_classes": 4}
SIGMA = accounting.calibrate_gaussian(epsilon=1, delta=1e-5, l2_sensitivity=2**0.5)
GAUSSIAN = m.Gaussian(stddev=SIGMA, num_classes=4)
CHECKED = {"threshold": 20, "sigma1": 3, "sigma2": 3}
PURE = [
    *(kind(**ONE) for kind in (*m.PURE.values(), m.RRWithPrior)),
    Erasure(4, 1.0),
    m.ClusterCounts(**ONE, num_clusters=1, max_rows=1),
    m.BinaryCounts(epsilon=1, num_classes=2, num_clusters=1, max_rows=1),
    m.BoundedSums(epsilon=1),
    *(
        kind(epsilon=1, grid=[-1, 0, 1, 2])
        for kind in (m.RROnBins, m.OptimalUnbiased, m.GridLaplace, m.GridCounts)
    ),
]
OTHERS = [
    GAUSSIAN,
    m.LabelSums(GAUSSIAN),
    m.GaussianSums(stddev=SIGMA / 2**0.5),
    m.LNMax(scale=2, num_teachers=9),
    m.GNMax(sigma=SIGMA),
    m.ConfidentGNMax(**CHECKED),
    m.ConfidentGNMax(**CHECKED, on_margin=True),
    m.InteractiveGNMax(**CHECKED),
    m.Homogeneous(threshold=20, num_teachers=41, sigma=3),
    m.Heterogeneous(threshold=20, num_teachers=41, epsilon=3),
]


def run(rule, **options):
    return audit.mechanism(rule, key=chacha_key(0), trials=8192, **options)


@pytest.mark.parametrize("rule", PURE + OTHERS, ids=lambda rule: type(rule).__name__)
def test_every_mechanism_keeps_its_claim(rule):
    found = run(rule, delta=0 if rule in PURE else 1e-5)
    assert not found.violated
    assert found.epsilon_lower_bound > (
        0.7 if rule in PURE else 0
    )  # The attack does bite.


def test_the_list_above_is_whole():
    shipped = {
        k
        for k in vars(m).values()
        if isinstance(k, type) and dataclasses.is_dataclass(k)
    }
    assert shipped - {m.NumberRandomizer} == {type(rule) for rule in PURE + OTHERS} - {
        Erasure
    }


@pytest.mark.parametrize(
    ("kind", "fields", "delta"),
    [(m.Laplace, {"epsilon": 4.0}, 0), (m.Gaussian, {"stddev": SIGMA / 4}, 1e-5)],
)
def test_a_quarter_of_the_noise_is_caught(kind, fields, delta):
    class Quiet(kind):
        event = GAUSSIAN.event if delta else accounting.DpEvent(1.0)

    assert run(Quiet(**fields, num_classes=4), delta=delta).violated


@pytest.mark.parametrize(
    "kind", [m.BoundedSums, m.RROnBins, m.OptimalUnbiased, m.GridLaplace, m.GridCounts]
)
def test_numbers_with_half_their_noise_are_caught(kind):
    class Quiet(kind):
        event = accounting.DpEvent(1.0)

    fields = {} if kind is m.BoundedSums else {"grid": [0, 1, 2]}
    assert run(Quiet(epsilon=2.0, **fields)).violated


def test_noise_drawn_again_each_epoch_is_caught():
    assert run(m.Laplace(**ONE), draws=5).violated


def test_an_aggregator_without_noise_is_caught():
    class Exact(m.GNMax):
        def aggregate(self, key, votes):
            return m.Answers(votes.argmax(-1), jnp.ones(len(votes), bool))

    class ExactCheck(m.ConfidentGNMax):
        def aggregate(self, key, votes):
            return (
                super()
                .aggregate(key, votes)
                ._replace(labels=jnp.where(votes.max(-1) >= 20, 0, -1))
            )

    for rule in (Exact(sigma=SIGMA), ExactCheck(**CHECKED)):
        assert "VIOLATED" in str(run(rule, delta=1e-5))


def test_any_object_is_audited_as_an_aggregator_on_all_that_it_releases():
    honest = m.GNMax(sigma=SIGMA)

    def telling(key, votes):
        return honest.aggregate(key, votes)._replace(from_teachers=votes[:, 0] > 0)

    def own(aggregate):
        return SimpleNamespace(
            aggregate=aggregate, charges=honest.charges, threshold=None
        )

    assert not run(own(honest.aggregate), delta=1e-5).violated
    assert run(own(telling), delta=1e-5).violated
    with pytest.raises(ValueError, match="must return Answers"):
        run(own(lambda _, votes: votes.argmax(-1)), delta=1e-5)
