"""The plans of the central methods, which release noisy totals over many rows.

All run alike: encode the features, hold some rows out, call the method on the others,
train a network if one was asked for, and score the model on the held-out rows. A network
learns from counts by ALIBI. Sums give a row no likelihood, so there it imitates their head.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from scipy import special

from labeldp_jax import accounting, labels, mechanisms, methods, options
from labeldp_jax.app.plans import choosing, held_out, numbers
from labeldp_jax.app.plans.base import (
    BUDGET,
    Context,
    DataInfo,
    Method,
    Outcome,
    Plan,
    refuse,
)
from labeldp_jax.app.plans.choosing import Spec
from labeldp_jax.app.plans.from_head import FromHead, refuse_settings
from labeldp_jax.app.plans.pipeline import Pipeline
from labeldp_jax.app.run.budget import PlannedGuarantee, RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.learners import Fitted, search
from labeldp_jax.learners.linear_head import LinearLearner
from labeldp_jax.learners.targets import CountTargets, RowTargets
from labeldp_jax.methods.banded_sums import BagTerms, ReleaseSums
from labeldp_jax.methods.base import (
    MethodResult,
    Say,
    as_fitted,
    checked_totals,
    what_is_left,
)
from labeldp_jax.methods.cluster_counts import counter_for
from labeldp_jax.methods.label_sums import gaussian_sums
from labeldp_jax.methods.staged_counts import RELEASES as COUNT_RELEASES
from labeldp_jax.methods.staged_sums import RELEASES as SUM_RELEASES
from labeldp_jax.methods.two_part import RELEASES as TWO_PART_RELEASES
from labeldp_jax.methods.two_part import check_epsilon
from labeldp_jax.predictors import links
from labeldp_jax.private_labels import Events

_Central = Callable[..., MethodResult[Fitted]]

# The epsilon of a count, times the rows, for a deviation of 0.02 in a share; and its largest part.
_FOR_THE_SHARE, _MAX_FOR_THE_SHARE = 70.0, 0.05
_MOSTLY_ZERO = 0.2  # The share of labels above zero, below which two parts do better.


def _student(spec: Spec, info: DataInfo) -> Pipeline | None:
    """Returns the pipeline of the model that the user asked for, unless that is a linear head."""
    if spec.model in (None, "linear") and not spec.wants_steps:
        return None
    return dataclasses.replace(spec, encoder=None).any_kind(info, prefer_head=False)


def _head_and_student(spec: Spec, info: DataInfo) -> tuple[Pipeline, Pipeline | None]:
    """Returns the linear head that is fitted to class totals, and any model to distil it into."""
    choosing.check_ranked(spec.encoder)
    head = spec.for_model(None).choose(info, prefer_head=True)
    student = _student(spec, info)
    passes = search.PASSES if student else spec.recipe.get("epochs", search.PASSES)
    return dataclasses.replace(head, solver=LinearLearner(passes=passes)), student


def _distil(
    context: Context, student: Pipeline, space: labels.LabelSpace, outputs: np.ndarray
) -> Outcome:
    """Fits the student to a head's [rows, outputs]."""
    context.progress.say("distilling the linear head into the model")
    encoder, x = student.encode(context)
    standard = None
    if isinstance(space, labels.NumberSpace):
        loss, values = space.loss, space.means(outputs).astype(np.float32)
        standard = links.Affine.standardising(space.family, values.mean(), values.var())
    else:
        loss, values = optax.softmax_cross_entropy, special.softmax(outputs, axis=-1)
    targets = RowTargets(
        np.arange(len(x)),
        space.outputs,
        loss,
        values,
        name="student",
        standard=standard,
    )
    fitted = student.learner(context).fit(context.public_key("student"), x, targets)
    return Outcome.of(fitted, encoder, {})


def _plan(
    method: _Central,
    releases: tuple[str, ...],
    planned: PlannedGuarantee,
    holding: held_out.HeldOut,
    pipeline: Pipeline,
    student: Pipeline | FromHead | None,
) -> Plan:
    """Returns the plan that runs a public `method`, whose own settings are bound."""

    def run(context: Context, secret: RunLabels) -> Outcome:
        encoder, x = pipeline.encode(context)
        rows, kept = context.split(holding.fraction)
        learner = pipeline.learner(context)
        kept_from = {} if context.earlier is None else {"earlier": context.earlier}
        say = context.progress.say
        result = method(
            context.key, secret, x, learner, rows=rows, say=say, **kept_from
        )
        fitted = as_fitted(result)
        outcome = Outcome.of(fitted, encoder, result.info)
        if isinstance(student, FromHead):
            assert isinstance(result.targets, CountTargets)
            outcome = student.fit(context, fitted, encoder, x, result.targets)
            outcome = outcome._replace(chosen=result.info | outcome.chosen)
        elif student is not None:
            distilled = _distil(context, student, holding.space, result.logits(x))
            outcome = outcome._replace(
                predictor=distilled.predictor,
                chosen=outcome.chosen | {"student": distilled.chosen},
            )
        outcome = outcome._replace(released=result.released)
        return holding.scored(outcome, context, secret, kept)

    reads_sparse = (student if isinstance(student, Pipeline) else pipeline).reads_sparse
    return Plan(planned, (*releases, holding.name), run, reads_sparse=reads_sparse)


def _of_class_totals(
    method: _Central,
    release: str,
    priced_as: mechanisms.Totals,
    budget: RunBudget,
    info: DataInfo,
    spec: Spec,
    own: options.Posteriors,
) -> Plan:
    student: Pipeline | FromHead | None
    head, student = _head_and_student(spec, info)
    if student is not None and student.solver is None and priced_as.over == "clusters":
        student = FromHead.plan(student, priced_as, own, info, spec)
        student = dataclasses.replace(student, head=head)
    else:
        refuse_settings(own)
    is_gaussian = isinstance(priced_as.event, accounting.GaussianEvent)
    holding = held_out.for_sums(spec, budget, info, beside_gaussian=is_gaussian)
    planned = budget.plan(Events.of(priced_as), *holding.events)
    method = functools.partial(method, num_classes=info.num_classes)
    return _plan(method, (release,), planned, holding, head, student)


def _cluster_counts(
    own: options.Counts, budget: RunBudget, info: DataInfo, spec: Spec
) -> Plan:
    """The noise is the user's own, or integer Laplace."""
    priced_as: mechanisms.Totals
    if own.mechanism is None:
        kind = info.begun.counter
        priced_as = counter_for(budget.pure(), info.num_classes, kind=kind)
        method = functools.partial(
            methods.cluster_counts, epsilon=budget.pure(), mechanism=kind
        )
    else:
        priced_as = checked_totals(own.mechanism, "clusters", info.num_classes)
        method = functools.partial(methods.cluster_counts, mechanism=priced_as)
    return _of_class_totals(method, "counts", priced_as, budget, info, spec, own)


def _label_sums(
    own: options.Central, budget: RunBudget, info: DataInfo, spec: Spec
) -> Plan:
    """The noise is the user's own, or Gaussian."""
    mechanism: mechanisms.Totals
    if own.mechanism is None:
        mechanism = gaussian_sums(budget.gaussian(), budget.delta, info.num_classes)
    else:
        mechanism = checked_totals(own.mechanism, "features", info.num_classes)
    method = functools.partial(methods.label_sums, mechanism=mechanism)
    return _of_class_totals(
        method, "sums", mechanism, budget, info, spec, options.Posteriors()
    )


def _staged_counts(
    _: options.Nothing, budget: RunBudget, info: DataInfo, spec: Spec
) -> Plan:
    """Each row is in one stage, or is held out to score the model."""
    pipeline = spec.for_table(info)
    epsilon = budget.pure()
    counter = counter_for(epsilon, info.num_classes)
    holding = held_out.for_sums(spec, budget, info)
    planned = budget.plan(Events.of(counter), *holding.events)
    method = functools.partial(
        methods.staged_counts, epsilon=epsilon, num_classes=info.num_classes
    )
    return _plan(method, COUNT_RELEASES, planned, holding, pipeline, None)


def _of_numbers(
    method: _Central,
    releases: tuple[str, ...],
    _: options.Nothing,
    budget: RunBudget,
    info: DataInfo,
    spec: Spec,
) -> Plan:
    """The method shares epsilon among its releases as it goes, and no row may pay more."""
    space = numbers.space_of(info)
    if spec.names_additive or spec.leans_additive(info):
        pipeline, student = spec.for_table(info), None
    else:
        choosing.check_ranked(spec.encoder)
        student = _student(spec, info)
        if student is None:
            refuse("With a linear head", epochs=spec.recipe.get("epochs"))
        pipeline = spec.for_sums(info)
    epsilon = budget.pure()
    holding = held_out.for_sums(spec, budget, info)
    in_all = Events.of(mechanisms.BoundedSums(epsilon=epsilon))
    planned = budget.plan(in_all, *holding.events)

    def bound(*arguments: Any, **how: Any) -> MethodResult[Fitted]:
        # The labels were scaled as they were read, and the report is in the user's units.
        result = method(
            *arguments, epsilon=epsilon, range=(0, 1), loss=space.loss_name, **how
        )
        for stage in result.info["stages"]:
            if "band" in stage:
                stage["band"] *= space.span
        return result

    return _plan(bound, releases, planned, holding, pipeline, student)


def _two_part(
    own: options.Nothing, budget: RunBudget, info: DataInfo, spec: Spec
) -> Plan:
    check_epsilon(budget.pure())
    return _of_numbers(methods.two_part, TWO_PART_RELEASES, own, budget, info, spec)


def _by_share_above_zero(
    key: jax.Array,
    secret: RunLabels,
    *arguments: Any,
    epsilon: float,
    rows: np.ndarray,
    say: Say,
    **how: Any,
) -> MethodResult[Fitted]:
    """Pays for a rough count of the labels above zero, and runs the method that suits it."""
    counter = mechanisms.BoundedSums(epsilon=_FOR_THE_SHARE / len(secret))
    release = ReleaseSums(secret, labels.NumberSpace(0, 1))
    signs = BagTerms.of_all("sums of signs", len(rows))
    (count,) = release.of_bags("above-zero", counter, rows, signs)
    how |= {"epsilon": what_is_left(epsilon, counter.epsilon), "rows": rows, "say": say}
    if count > _MOSTLY_ZERO * len(rows):
        return methods.staged_sums(key, secret, *arguments, **how)
    reason = "a noisy count shows that most labels are zero"
    say(f"taking two-part in its place: {reason}")
    result = methods.two_part(key, secret, *arguments, **how)
    choice = {"method": "two-part", "reason": reason}
    return dataclasses.replace(result, info=choice | result.info)


def for_numbers(budget: RunBudget, info: DataInfo, spec: Spec) -> Plan:
    """Plans `staged-sums`, or `two-part` in its place where that may suit and is cheap to see."""
    is_cheap = _FOR_THE_SHARE / info.rows <= _MAX_FOR_THE_SHARE * budget.pure()
    if numbers.space_of(info).low or not is_cheap or info.begun.is_of_first_plans:
        return STAGED_SUMS.plan(options.Nothing(), budget, info, spec)
    check_epsilon((1 - _MAX_FOR_THE_SHARE) * budget.pure())
    releases = tuple(dict.fromkeys(["above-zero", *SUM_RELEASES, *TWO_PART_RELEASES]))
    return _of_numbers(
        _by_share_above_zero, releases, options.Nothing(), budget, info, spec
    )


CLUSTER_COUNTS = Method(_cluster_counts, options.Counts)
LABEL_SUMS = Method(_label_sums, options.Central)
STAGED_COUNTS = Method(_staged_counts, takes=(*BUDGET, "validation_fraction", "weight"))
STAGED_SUMS = Method(
    functools.partial(_of_numbers, methods.staged_sums, SUM_RELEASES),
    kinds=("numbers",),
)
TWO_PART = Method(_two_part, kinds=("numbers",))
