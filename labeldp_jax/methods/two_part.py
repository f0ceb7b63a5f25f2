"""A two-part model of amounts that are mostly zero, as spend and claims are.

Under noise, such a label says far more about whether it is above zero than about its size. So
most of epsilon buys counts of the labels that are, from which a classifier is learnt. The rest
buys the labels' total, which turns the classifier's probabilities into amounts.
"""

import dataclasses
import math

import jax
import numpy as np
from scipy import special

from labeldp_jax import errors, mechanisms
from labeldp_jax.labels import NumberSpace
from labeldp_jax.learners import Features, Learner
from labeldp_jax.learners.base import Inputs, PredictorT
from labeldp_jax.learners.targets import CountTargets
from labeldp_jax.methods import base
from labeldp_jax.methods.banded_sums import ReleaseSums, Total, release_total
from labeldp_jax.methods.base import MethodResult
from labeldp_jax.methods.cluster_counts import counter_for
from labeldp_jax.methods.staged_counts import RELEASES as COUNT_RELEASES
from labeldp_jax.methods.staged_counts import staged_counts
from labeldp_jax.predictors import links
from labeldp_jax.private_labels import PrivateLabels

RELEASES = ("total", "total-2", *COUNT_RELEASES)

# Shares of epsilon: for a first total, and the most for a second, which the first sizes.
_FOR_A_FIRST_TOTAL, _MAX_FOR_A_TOTAL = 0.01, 0.1
_ROUNDING = 1e-12
_WANTED_ERROR = 0.014  # The deviation of the total's noise, relative to the total.


def two_part(
    key: jax.Array,
    labels: PrivateLabels,
    x: Inputs,
    learner: Learner[PredictorT],
    *,
    epsilon: float,
    range: tuple[float, float],
    loss: str | None = None,
    rows: np.ndarray | None = None,
    earlier: base.Released | None = None,
    say: base.Say = base.silent,
) -> MethodResult[PredictorT]:
    """Learns whether a number is above the low end of its range, and scales that by a noisy total.

    Each row is in the totals and in one count of `staged_counts`, which cost `epsilon` together,
    under pure DP. The learner is fitted to two classes, and the result's `predict` gives numbers.
    The arguments are those of `staged_sums`.
    """
    base.check_arguments(key, labels, x, learner, CountTargets)
    space = NumberSpace.of(range, loss)
    check_epsilon(epsilon)
    rows = base.new_rows(rows, len(x), earlier)
    if earlier is not None and (earlier.totals.ndim != 2 or earlier.mean is None):
        raise errors.SettingsError("The earlier release was not made by two_part.")
    weights, release = Features.of(x).weights_of(rows), ReleaseSums(labels, space)
    if earlier is None and not labels.is_remote:
        total, spent = _total(release, epsilon, rows, weights)
        for_counts = base.what_is_left(epsilon, *spent)
    else:
        for_counts = (1 - _MAX_FOR_A_TOTAL) * epsilon
        if earlier is not None:
            for_counts = _epsilon_of_counts(earlier.variances[0])
        spent = [base.what_is_left(epsilon, for_counts) - _ROUNDING * epsilon]
        with labels.with_the_next():
            mechanism = mechanisms.BoundedSums(epsilon=spent[0])
            total = release_total(release, "total", mechanism, rows, weights)
    result = staged_counts(
        key,
        labels,
        x,
        learner,
        epsilon=for_counts,
        num_classes=2,
        above=space.low,
        rows=rows,
        earlier=earlier,
        say=say,
    )
    assert result.released is not None
    if earlier is not None:
        total = total._replace(
            value=total.value + (earlier.mean or 0) * len(earlier.rows)
        )
        rows = np.concatenate([earlier.rows, rows])
        weights = Features.of(x).weights_of(rows)
    logits = np.asarray(result.predictor.logits(base.take(x, rows)), float)
    chances = special.expit(logits[:, 1] - logits[:, 0])
    exposures = np.exp(Features.of(x).offsets_of(rows))
    # Where noise has taken the total to nothing, its deviation is the better guess.
    amount = max(total.value, math.sqrt(total.variance) / 2) / (
        weights * exposures @ chances
    )
    return dataclasses.replace(
        result,
        info=result.info | {"epsilon_of_total": math.fsum(spent)},
        space=space,
        link=links.TwoPart(float(amount), space.loss_name),
        released=result.released._replace(mean=float(total.value / len(rows))),
    )


def _epsilon_of_counts(variance: float) -> float:
    """Returns the epsilon of the `BinaryCounts` whose noise has this variance."""
    return 2 * math.asinh((2 * variance) ** -0.5)


def check_epsilon(epsilon: float) -> None:
    """Raises if the totals could leave too little for the counts."""
    least = 1 - _FOR_A_FIRST_TOTAL - _MAX_FOR_A_TOTAL
    counter_for(least * errors.positive("epsilon", epsilon), 2)


def _total(
    release: ReleaseSums, epsilon: float, rows: np.ndarray, weights: np.ndarray
) -> tuple[Total, list[float]]:
    """Releases the weighted total, again if it is small, and returns it with the epsilons spent."""
    first = mechanisms.BoundedSums(epsilon=_FOR_A_FIRST_TOTAL * epsilon)
    rough = release_total(release, "total", first, rows, weights)
    deviation = math.sqrt(rough.variance)
    shortfall = deviation / (_WANTED_ERROR * max(rough.value, deviation))
    if shortfall <= 1:
        return rough, [first.epsilon]
    # A resumed run must find the same epsilon, whatever its processor rounds.
    wanted = float(f"{shortfall * first.epsilon:.2g}")
    second = mechanisms.BoundedSums(epsilon=min(wanted, _MAX_FOR_A_TOTAL * epsilon))
    fine = release_total(release, "total-2", second, rows, weights)
    return rough.combined(fine), [first.epsilon, second.epsilon]
