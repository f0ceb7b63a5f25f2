"""`lp-mst`: multi-stage training (Ghazi et al., 2021). Each model is the next rows' prior.

The stages take disjoint rows, so each label is randomized once. A later model replaces an
earlier one only if it is better on the held-out rows.
"""

import numpy as np
from scipy import special

from labeldp_jax import (
    array_ops,
    errors,
    features,
    learners,
    mechanisms,
    options,
)
from labeldp_jax.app.plans.base import DataInfo, Method, Outcome, Plan
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.private_labels import Events

_FIRST_SHARE = 0.4


def plan(
    own: options.LpMst, budget: RunBudget, info: DataInfo, spec: learners.Spec
) -> Plan:
    """Begins with subset selection, which says more than RRWithPrior under a uniform prior."""
    epsilon = budget.pure()
    subset = mechanisms.SubsetSelection(epsilon=epsilon, num_classes=info.num_classes)
    with_prior = mechanisms.RRWithPrior(epsilon=epsilon, num_classes=info.num_classes)
    learner = spec.any_kind(info, prefer_head=True)
    fraction = learner.recipe.validation_fraction
    if info.rows * (1 - fraction) < 5 * own.stages or info.rows * fraction < 1:
        raise errors.DataError(
            f"lp-mst needs five rows a stage and one to hold out; got {info.rows} rows."
        )
    releases = tuple(f"stage-{stage + 1}" for stage in range(own.stages))

    def run(context: learners.Context, vault: RunLabels) -> Outcome:
        encoder, x = learner.encode(context)
        rows, judges = context.split(fraction)
        rows = context.public_rng("stages").permutation(rows)
        ends = (np.linspace(1, _FIRST_SHARE, own.stages)[::-1] * len(rows)).astype(int)

        first = np.concatenate([judges, rows[: ends[0]]])
        release = vault.release(releases[0], subset, first)
        likelihood = np.zeros((len(x), info.num_classes), np.float32)
        likelihood[first] = subset.log_likelihood(release)
        validation = learners.Validation(judges, release[: len(judges)], subset)

        fits: list[learners.Fitted] = []
        losses: list[float] = []
        for stage, end in enumerate(ends):
            context.progress.say(f"stage {stage + 1} of {own.stages}")
            if fits:
                part = rows[ends[stage - 1] : end]
                best = fits[int(np.argmin(losses))]
                network = best.network(features.Encoder(), learner.model)
                logits = network.logits(
                    array_ops.take(x, part), context.sparse_of(part)
                )
                prior = special.softmax(logits, axis=-1)
                release = vault.release(releases[stage], with_prior, part, prior)
                likelihood[part] = with_prior.log_likelihood(release)
            task = learners.Task(
                x,
                mechanisms.marginal_loss,
                likelihood,
                rows[:end],
                validation,
                sparse_x=context.sparse_x,
            )
            fits.append(learner.fit(context, task, name=f"checkpoint-{stage + 1}"))
            losses.append(validation.score(fits[-1].held_out_logits)["validation_loss"])

        kept = int(np.argmin(losses))
        about = {
            "mechanism": mechanisms.describe(with_prior),
            "stages": own.stages,
            "kept_stage": kept + 1,
        }
        best = fits[kept]
        return Outcome(
            learners.Mixture((best.network(encoder, learner.model),)),
            about | best.chosen,
            validation.report(best.held_out_logits),
            best.history,
            validation.quality(best.held_out_logits),
        )

    planned = budget.plan(Events.of(subset), Events.of(with_prior))
    return Plan(planned, releases, run, reads_sparse=learner.reads_sparse)


METHOD = Method(plan, options.LpMst)
