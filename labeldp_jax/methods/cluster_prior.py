"""RRWithPrior under priors from noisy cluster counts (Ghazi et al., 2021).

A fifth of epsilon buys the class counts of clusters. Those are each row's prior, under which
the rest of epsilon randomizes its label.
"""

import math
from fractions import Fraction

import jax
import numpy as np

from labeldp_jax import errors, mechanisms
from labeldp_jax.learners import Features, Learner
from labeldp_jax.learners.base import Inputs, PredictorT
from labeldp_jax.learners.targets import RowTargets
from labeldp_jax.learners.validation import ClassValidation
from labeldp_jax.mechanisms.counts import noise_variance
from labeldp_jax.methods import base
from labeldp_jax.methods.base import MethodResult
from labeldp_jax.methods.cluster_counts import (
    counter_for,
    find_clusters,
    how_many,
    release_counts,
)
from labeldp_jax.private_labels import PrivateLabels

_PRIOR_SHARE = 0.2


def split_epsilon(epsilon: float) -> tuple[float, float]:
    """Returns the prior's share and the rest, whose exact sum is at most epsilon."""
    first = float(f"{_PRIOR_SHARE * epsilon:.3g}")
    room = Fraction(repr(epsilon)) - Fraction(repr(first))
    rest = float(room)
    return first, rest if Fraction(repr(rest)) <= room else math.nextafter(rest, 0)


def cluster_prior(
    key: jax.Array,
    labels: PrivateLabels,
    x: Inputs,
    learner: Learner[PredictorT],
    *,
    epsilon: float,
    num_classes: int,
    validation_fraction: float = 0.1,
    mechanism: type[mechanisms.ClusterCounts] | None = None,
    rows: np.ndarray | None = None,
    say: base.Say = base.silent,
) -> MethodResult[PredictorT]:
    """Randomizes each label under a prior from its cluster's noisy counts, and fits `learner`.

    Each training row pays for both releases. The `validation_fraction` of rows that is held
    out is randomized without a prior, at the whole of `epsilon`. The other arguments are those
    of `cluster_counts`.
    """
    base.check_arguments(key, labels, x, learner, RowTargets)
    for_prior, for_labels = split_epsilon(errors.positive("epsilon", epsilon))
    with_prior = mechanisms.RRWithPrior(epsilon=for_labels, num_classes=num_classes)
    rows, held_out = base.split_for_validation(
        key, labels, validation_fraction, Features.of(x).groups, rows
    )

    count = how_many(len(rows), num_classes, noise_variance(for_prior / 2))
    clusters = find_clusters(key, labels, x, rows, count, num_classes, say)
    counter = counter_for(for_prior, num_classes, clusters, mechanism)
    counts = release_counts(labels, "counts", counter, rows, clusters).counts
    prior = np.asarray(counter.prior(counts))[clusters]

    release = labels.release("release", with_prior, rows, prior)
    log_likelihood = np.zeros((len(x), num_classes), np.float32)
    log_likelihood[rows] = with_prior.log_likelihood(release)
    # Where the prior is sure RRWithPrior reveals nothing, so the counts must teach too.
    log_likelihood[rows] += np.log(0.99 * prior + 0.01 / num_classes)

    validation = None
    if len(held_out):
        subset = mechanisms.SubsetSelection(epsilon=epsilon, num_classes=num_classes)
        release = labels.release("validation", subset, held_out)
        log_likelihood[held_out] = subset.log_likelihood(release)
        validation = ClassValidation(held_out, release, subset)

    targets = RowTargets(
        rows, num_classes, mechanisms.marginal_loss, log_likelihood, validation
    )
    info = {
        "mechanism": mechanisms.describe(with_prior),
        "prior": mechanisms.describe(counter),
    }
    return MethodResult(learner.fit(key, x, targets), targets, info)
