"""`cluster-prior`: spends a fifth of epsilon on cluster counts, the prior of RRWithPrior."""

import math
from fractions import Fraction

import numpy as np

from labeldp_jax import learners, mechanisms, options
from labeldp_jax.app.plans import central, held_out
from labeldp_jax.app.plans.base import DataInfo, Method, Outcome, Plan
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.methods.common import clusters
from labeldp_jax.private_labels import Events

_PRIOR_SHARE = 0.2


def _split_epsilon(epsilon: float) -> tuple[float, float]:
    """Returns the prior's share and the rest, whose exact sum is at most epsilon."""
    first = float(f"{_PRIOR_SHARE * epsilon:.3g}")
    room = Fraction(repr(epsilon)) - Fraction(repr(first))
    rest = float(room)
    return first, rest if Fraction(repr(rest)) <= room else math.nextafter(rest, 0)


def plan(
    _: options.Nothing, budget: RunBudget, info: DataInfo, spec: learners.Spec
) -> Plan:
    """Each training row pays for both releases, and each held-out row for one of its own."""
    first, rest = _split_epsilon(budget.pure())
    with_prior = mechanisms.RRWithPrior(epsilon=rest, num_classes=info.num_classes)
    learner = spec.choose(info, prefer_head=True)
    central.check_ranked(learner.featurizer.name)
    holding = held_out.randomized(
        learner.recipe.validation_fraction, budget.pure(), info
    )
    both = Events.of(clusters.counter(first, info), with_prior)

    def run(context: learners.Context, vault: RunLabels) -> Outcome:
        encoder, x = learner.encode(context)
        rows, kept = context.split(holding.fraction)
        count = clusters.how_many(len(rows), info.num_classes, first / 2)
        cells = clusters.find(context, x, rows, count, info.num_classes)
        counter = clusters.counter(first, info, cells)
        counts = clusters.release(vault, counter, rows, cells)
        prior = np.asarray(counter.prior(counts))[cells]
        release = vault.release("release", with_prior, rows, prior)
        likelihood = np.zeros((len(x), info.num_classes), np.float32)
        likelihood[rows] = with_prior.log_likelihood(release)
        # Where the prior is sure RRWithPrior reveals nothing, so the counts must teach
        # the model themselves.
        likelihood[rows] += np.log(0.99 * prior + 0.01 / info.num_classes)
        if (validation := holding.release(vault, kept)) is not None:
            likelihood[kept] = validation.mechanism.log_likelihood(validation.release)
        task = learners.Task(x, mechanisms.marginal_loss, likelihood, rows, validation)
        fitted = learner.fit(context, task)
        about = {
            "mechanism": mechanisms.describe(with_prior),
            "prior": mechanisms.describe(counter),
        }
        return Outcome(
            learners.Mixture(
                (learners.Network(encoder, learner.model, fitted.variables),)
            ),
            about | fitted.chosen,
            validation.report(fitted.held_out_logits) if validation else None,
            fitted.history,
            validation.quality(fitted.held_out_logits) if validation else None,
        )

    planned = budget.plan(both, *holding.costs)
    return Plan(planned, ("counts", "release", holding.name), run)


METHOD = Method(plan)
