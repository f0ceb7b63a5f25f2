"""The plan of a user's own method, which `fit` gets as a function."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping

from labeldp_jax import accounting, labels, options
from labeldp_jax.app.plans.base import (
    BUDGET,
    EPOCHS,
    Context,
    DataInfo,
    Method,
    MethodFunction,
    Outcome,
    Plan,
)
from labeldp_jax.app.plans.choosing import Spec
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.app.run.store import RunStore
from labeldp_jax.errors import SettingsError
from labeldp_jax.learners import Fitted
from labeldp_jax.methods.base import MethodResult, as_fitted
from labeldp_jax.private_labels import Events


def _plan(
    function: MethodFunction,
    _: options.Nothing,
    budget: RunBudget,
    info: DataInfo,
    spec: Spec,
) -> Plan:
    """States the whole budget, since the function's releases are not known beforehand."""
    epsilon = budget.pure()
    planned = budget.plan(Events(((accounting.DpEvent(epsilon, budget.delta), 1),)))
    pipeline = spec.best_kind(info)
    keywords: dict[str, object] = {"epsilon": epsilon}
    if budget.delta:
        keywords["delta"] = budget.delta
    if isinstance(info.space, labels.NumberSpace):
        keywords |= {"range": (0, 1), "loss": info.space.loss_name}
    else:
        keywords["num_classes"] = info.num_classes
    _check_signature(function, keywords)

    def run(context: Context, secret: RunLabels) -> Outcome:
        encoder, x = pipeline.encode(context)
        # Two of its fits could share a checkpoint's name, so none is kept.
        learner = pipeline.learner(dataclasses.replace(context, store=RunStore()))
        result = function(context.key, secret, x, learner, **keywords)
        if isinstance(result, Fitted):
            return Outcome.of(result, encoder, {})
        if isinstance(result, MethodResult) and isinstance(result.predictor, Fitted):
            return Outcome.of(as_fitted(result), encoder, result.info)
        raise SettingsError(
            "Your method must return what the given learner's fit returned, or a "
            "MethodResult of that, since no other model can be saved."
        )

    return Plan(planned, None, run, reads_sparse=pipeline.reads_sparse)


def _check_signature(function: MethodFunction, keywords: Mapping[str, object]) -> None:
    try:
        inspect.signature(function).bind("key", "labels", "x", "learner", **keywords)
    except TypeError as error:
        raise SettingsError(
            f"Your method must take (key, labels, x, learner, *, {', '.join(keywords)}): {error}."
        ) from None


def method(function: MethodFunction) -> Method:
    """Returns the registry's entry for a user's function."""
    return Method(
        functools.partial(_plan, function),
        takes=tuple(
            name for name in (*BUDGET, *EPOCHS) if name != "validation_fraction"
        ),
        kinds=("classes", "numbers"),
    )
