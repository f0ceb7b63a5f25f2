"""The plans of the local methods, which randomize each label, and of training without noise."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import mechanisms, methods, options
from labeldp_jax.app.plans import choosing, held_out
from labeldp_jax.app.plans.base import (
    ALL_KINDS,
    EPOCHS,
    WEIGHTS,
    Context,
    DataInfo,
    Method,
    Outcome,
    Plan,
)
from labeldp_jax.app.plans.choosing import Spec
from labeldp_jax.app.plans.mixing import FromRandomized, best_pipelines
from labeldp_jax.app.plans.pipeline import Pipeline
from labeldp_jax.app.run.budget import PlannedGuarantee, RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.errors import SettingsError
from labeldp_jax.learners import Fitted
from labeldp_jax.methods.base import MethodResult, as_fitted
from labeldp_jax.methods.cluster_counts import counter_for
from labeldp_jax.methods.cluster_prior import split_epsilon
from labeldp_jax.methods.lp_mst import check_rows, stage_mechanisms
from labeldp_jax.private_labels import Events


def randomizer(
    asked: options.Part, budget: RunBudget, info: DataInfo
) -> mechanisms.Randomizer:
    """Returns the user's randomizer, or the named one at the user's epsilon."""
    if not isinstance(asked, str):
        return mechanisms.checked_randomizer(asked, info.num_classes)
    if asked in mechanisms.PURE:
        return mechanisms.PURE[asked](
            epsilon=budget.pure(), num_classes=info.num_classes
        )
    if asked != "gaussian":
        raise SettingsError(
            f"Unknown mechanism {asked!r}; use {', '.join(mechanisms.PURE)} or gaussian."
        )
    least = mechanisms.Gaussian.calibrated(
        epsilon=budget.gaussian(apart=True),
        delta=budget.delta,
        num_classes=info.num_classes,
    )
    stddev = info.begun.at_least("release", "stddev", least.stddev)
    return dataclasses.replace(least, stddev=stddev)


def randomizing(
    mechanism: mechanisms.Randomizer | mechanisms.NumberRandomizer,
    budget: RunBudget,
    info: DataInfo,
    pipelines: list[Pipeline],
    spec: Spec,
    own: options.Local = options.Local(),  # noqa: B008  It is frozen.
) -> Plan:
    """Returns the plan that releases every label through `mechanism`."""
    planned = budget.plan(Events.of(mechanism))
    training = FromRandomized.plan(mechanism, pipelines, own, info, spec)
    return Plan(
        planned,
        ("release",),
        training.release_and_learn,
        training.lineup(functools.partial(mechanisms.randomize_rows, mechanism)),
        reads_sparse=pipelines[0].reads_sparse,
    )


def _alibi(
    usual: str, own: options.Local, budget: RunBudget, info: DataInfo, spec: Spec
) -> Plan:
    """Trains a network on the release of the user's randomizer, or else of the `usual` one."""
    asked = getattr(own, "mechanism", None)
    mechanism = randomizer(usual if asked is None else asked, budget, info)
    pipelines = [spec.any_kind(info, prefer_head=False)]
    return randomizing(mechanism, budget, info, pipelines, spec, own)


def _in_stages(
    method: Callable[..., MethodResult[Fitted]],
    releases: tuple[str, ...],
    planned: PlannedGuarantee,
    holding: held_out.HeldOut,
    pipeline: Pipeline,
) -> Plan:
    """Returns the plan of a `method` that randomizes only the rows that it is given."""

    def run(context: Context, secret: RunLabels) -> Outcome:
        encoder, x = pipeline.encode(context)
        rows, kept = context.split(holding.fraction)
        result = method(
            context.key,
            secret,
            x,
            pipeline.learner(context),
            num_classes=holding.space.outputs,
            validation_fraction=pipeline.recipe.validation_fraction,
            rows=rows,
            say=context.progress.say,
        )
        outcome = Outcome.of(as_fitted(result), encoder, result.info)
        return holding.scored(outcome, context, secret, kept)

    releases += holding.releases
    return Plan(planned, releases, run, reads_sparse=pipeline.reads_sparse)


def _lp_mst(own: options.LpMst, budget: RunBudget, info: DataInfo, spec: Spec) -> Plan:
    """Each row is in one stage."""
    epsilon = budget.pure()
    first, later = stage_mechanisms(epsilon, info.num_classes)
    pipeline = spec.any_kind(info, prefer_head=True)
    check_rows(info.rows, own.stages, pipeline.recipe.validation_fraction)
    holding = held_out.for_release(spec, info, first)._replace(mechanism=first)
    method = functools.partial(methods.lp_mst, epsilon=epsilon, stages=own.stages)
    releases = tuple(f"stage-{stage + 1}" for stage in range(own.stages))
    planned = budget.plan(Events.of(first), Events.of(later))
    return _in_stages(method, releases, planned, holding, pipeline)


def _cluster_prior(
    _: options.Nothing, budget: RunBudget, info: DataInfo, spec: Spec
) -> Plan:
    """Each training row pays for both releases, and each held-out row for one of its own."""
    epsilon, num_classes = budget.pure(), info.num_classes
    for_prior, for_labels = split_epsilon(epsilon)
    with_prior = mechanisms.RRWithPrior(epsilon=for_labels, num_classes=num_classes)
    pipeline = spec.choose(info, prefer_head=True)
    choosing.check_ranked(pipeline.featurizer.name)
    events = [Events.of(counter_for(for_prior, num_classes), with_prior)]
    subset = mechanisms.SubsetSelection(epsilon=epsilon, num_classes=num_classes)
    holding = held_out.for_release(spec, info, subset)._replace(mechanism=subset)
    if holding.rows or int(pipeline.recipe.validation_fraction * info.rows):
        events.append(Events.of(subset))
    method = functools.partial(
        methods.cluster_prior, epsilon=epsilon, mechanism=info.begun.counter
    )
    releases = ("counts", "release", "validation")
    return _in_stages(method, releases, budget.plan(*events), holding, pipeline)


def _on_a_release(
    name: str, own: options.Local, budget: RunBudget, info: DataInfo, spec: Spec
) -> Plan:
    """Trains on labels that are randomized already. It draws nothing and spends nothing."""
    assert info.handed_over is not None
    mechanism_name, mechanism, guarantee, _ = info.handed_over
    if name not in ("auto", "alibi", mechanism_name):
        raise SettingsError(
            f"These labels are randomized already, so the method {name} does not apply."
        )
    if budget.epsilon is not None and budget.epsilon < (guarantee.epsilon or 0):
        raise SettingsError(
            f"These labels were released at epsilon {guarantee.epsilon:g}. Leave out --epsilon."
        )
    if name == "auto":
        spec = spec.at_its_effort(info, own.post_processing)
        pipelines = best_pipelines(spec, info)
    else:
        pipelines = [spec.any_kind(info, prefer_head=False)]
    training = FromRandomized.plan(mechanism, pipelines, own, info, spec)
    described = {
        "mechanism": mechanisms.describe(mechanism),
        "guarantee_from": "the manifest",
    }

    def run(context: Context, _: RunLabels) -> Outcome:
        assert context.handed_over is not None
        return training.learn(context, context.handed_over, described)

    planned = PlannedGuarantee(guarantee)
    return Plan(planned, (), run, reads_sparse=pipelines[0].reads_sparse)


def on_a_release(name: str) -> Method:
    """Returns what stands in for the named method, if the labels came with a manifest."""
    return Method(
        functools.partial(_on_a_release, name), options.Local, kinds=ALL_KINDS
    )


@dataclasses.dataclass(frozen=True)
class _Exact:
    """The likelihood and the moments of labels without noise."""

    num_classes: int
    variance: float = 0.0

    def moments(self, release: np.ndarray) -> np.ndarray:
        return np.column_stack([release, np.square(release), np.zeros(len(release))])

    def log_likelihood(self, release: jax.Array) -> jax.Array:
        return jnp.log(self.unbiased_one_hot(release))

    def unbiased_one_hot(self, release: jax.Array) -> jax.Array:
        return jax.nn.one_hot(release, self.num_classes)


def _none(_: options.Nothing, __: RunBudget, info: DataInfo, spec: Spec) -> Plan:
    """Takes the labels themselves as the release, for the models of `auto`. It has no guarantee."""
    pipelines = best_pipelines(spec.at_its_effort(info), info)
    exact = _Exact(info.num_classes)
    training = FromRandomized(exact, held_out.for_release(spec, info, exact), pipelines)

    def run(context: Context, secret: RunLabels) -> Outcome:
        return training.learn(context, secret.open(None).labels(), {})

    lineup = training.lineup(lambda _, labels: labels)
    return Plan(
        PlannedGuarantee(), (), run, lineup, reads_sparse=pipelines[0].reads_sparse
    )


_OF_CLASSES = ("classes", "preferences")
ALIBI = Method(functools.partial(_alibi, "laplace"), options.Alibi, kinds=_OF_CLASSES)
RR = Method(functools.partial(_alibi, "rr"), options.Local, kinds=_OF_CLASSES)
SUBSET = Method(functools.partial(_alibi, "subset"), options.Local, kinds=_OF_CLASSES)
LP_MST = Method(_lp_mst, options.LpMst)
CLUSTER_PRIOR = Method(_cluster_prior)
NONE = Method(_none, takes=(*EPOCHS, *WEIGHTS), kinds=ALL_KINDS)
