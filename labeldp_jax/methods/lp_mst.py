"""The methods that give RRWithPrior a prior: from a model, or from cluster counts."""

import dataclasses
import math
from fractions import Fraction

import numpy as np
from scipy import special

from labeldp_jax import accounting, errors, mechanisms, storage, training
from labeldp_jax.api.settings import Settings, describe_mechanism
from labeldp_jax.learners import choosing as learner
from labeldp_jax.learners import defaults
from labeldp_jax.learners.predictor import Mixture, Network
from labeldp_jax.methods.common import clusters as cluster_release
from labeldp_jax.methods.common import held_out
from labeldp_jax.runs.job import Facts, Job, Outcome, Plan, empty_ledger, stated

_FIRST_SHARE = 0.4
_PRIOR_SHARE = 0.2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of `lp-mst`."""

    stages: int = 2


def lp_mst(settings: Settings, facts: Facts) -> Plan:
    """Multi-stage training (Ghazi et al., 2021): each model is the next rows' prior.

    The stages take disjoint rows, so each label is randomized once. A later model
    replaces an earlier one only if it is better on the held-out rows.
    """
    settings.refuse("mechanism", "post_processing")
    stages = errors.integer("stages", Options(**settings.options).stages, 2, 20)
    epsilon = settings.needed_epsilon
    mechanism = mechanisms.RRWithPrior(epsilon=epsilon, num_classes=facts.num_classes)
    subset = mechanisms.SubsetSelection(epsilon=epsilon, num_classes=facts.num_classes)
    planned = learner.plan(settings, facts, prefer_head=True)
    fraction = planned.recipe.validation_fraction
    if facts.rows * (1 - fraction) < 5 * stages or facts.rows * fraction < 1:
        raise errors.DataError(
            f"lp-mst needs five rows a stage and one to hold out; got {facts.rows} rows."
        )
    empty = empty_ledger(settings)

    def run(job: Job) -> Outcome:
        encoder, x = planned.encode(job)
        rows, judges = job.split(fraction)
        rows = job.public_rng("stages").permutation(rows)
        ends = (np.linspace(1, _FIRST_SHARE, stages)[::-1] * len(rows)).astype(int)
        likelihood = np.zeros((len(x), facts.num_classes), np.float32)

        # With a uniform prior, subset selection says more than RRWithPrior does.
        first = np.concatenate([judges, rows[: ends[0]]])
        release, ledger = job.release(subset, empty, rows=first, name="stage-1")
        likelihood[first], ledgers = subset.log_likelihood(release), [ledger]
        validation = learner.Validation(judges, release[: len(judges)], subset)

        fits: list[learner.Fitted] = []
        losses: list[float] = []
        for stage, end in enumerate(ends, 1):
            job.progress.say(f"stage {stage} of {stages}")
            if fits:
                part, best = rows[ends[stage - 2] : end], fits[int(np.argmin(losses))]
                logits = training.predict_logits(
                    planned.model, best.variables, storage.take(x, part)
                )
                prior = special.softmax(logits, axis=-1)
                release, ledger = job.release(
                    mechanism, empty, rows=part, name=f"stage-{stage}", prior=prior
                )
                likelihood[part] = mechanism.log_likelihood(release)
                ledgers.append(ledger)
            name = f"checkpoint-{stage}"
            fits.append(
                planned.fit(
                    job,
                    learner.Task(
                        x, mechanisms.marginal_loss, likelihood, rows[:end], validation
                    ),
                    name=name,
                )
            )
            losses.append(validation.score(fits[-1].held_out_logits)["validation_loss"])

        kept = int(np.argmin(losses))
        about = {
            "mechanism": describe_mechanism(mechanism),
            "stages": stages,
            "kept_stage": kept + 1,
        }
        network = Network(encoder, planned.model, fits[kept].variables)
        report = learner.report(fits[kept], validation, about)
        return Outcome(Mixture((network,)), stated(settings, *ledgers), report)

    promise = stated(settings, empty.add(mechanism.event, secret_noise=True))
    return Plan(promise, tuple(f"stage-{i + 1}" for i in range(stages)), run)


def _split_epsilon(epsilon: float) -> tuple[float, float]:
    """Returns the prior's share and the rest, whose exact sum is at most epsilon."""
    first = float(f"{_PRIOR_SHARE * epsilon:.3g}")
    room = Fraction(repr(epsilon)) - Fraction(repr(first))
    rest = float(room)
    return first, rest if Fraction(repr(rest)) <= room else math.nextafter(rest, 0)


def cluster_prior(settings: Settings, facts: Facts) -> Plan:
    """Spends a fifth of epsilon on cluster counts, the prior of RRWithPrior."""
    settings.refuse("mechanism", "post_processing")
    first, rest = _split_epsilon(settings.needed_epsilon)
    cluster_release.check(first, facts)
    mechanism = mechanisms.RRWithPrior(epsilon=rest, num_classes=facts.num_classes)
    planned = learner.plan(settings, facts, prefer_head=True)
    settings.need_fitted_encoder(planned.encoder)
    holding = held_out.of_fraction(planned.recipe.validation_fraction, settings, facts)
    empty = empty_ledger(settings)
    both = empty.add(accounting.DpEvent(first), secret_noise=True).add(
        mechanism.event, secret_noise=True
    )
    promise = stated(settings, both, *holding.promised(empty))

    def run(job: Job) -> Outcome:
        encoder, x = planned.encode(job)
        rows, kept = job.split(holding.fraction)
        count = defaults.num_clusters(len(rows), facts.num_classes, first / 2)
        counter, clusters, counts, ledger = cluster_release.release(
            job,
            x,
            rows,
            empty,
            epsilon=first,
            facts=facts,
            count=count,
        )
        prior = np.asarray(counter.prior(counts))[clusters]
        release, ledger = job.release(mechanism, ledger, rows=rows, prior=prior)
        likelihood = np.zeros((len(x), facts.num_classes), np.float32)
        likelihood[rows] = mechanism.log_likelihood(release)
        # Where the prior is sure RRWithPrior reveals nothing, so the counts must teach
        # the model themselves.
        likelihood[rows] += np.log(0.99 * prior + 0.01 / facts.num_classes)
        validation, ledgers = holding.release(job, kept, empty)
        if validation is not None:
            likelihood[kept] = holding.mechanism.log_likelihood(validation.release)
        fitted = planned.fit(
            job, learner.Task(x, mechanisms.marginal_loss, likelihood, rows, validation)
        )
        about = {
            "mechanism": describe_mechanism(mechanism),
            "prior": describe_mechanism(counter),
        }
        network = Network(encoder, planned.model, fitted.variables)
        report = learner.report(fitted, validation, about)
        return Outcome(Mixture((network,)), stated(settings, ledger, *ledgers), report)

    return Plan(promise, ("counts", "release", "validation"), run)
