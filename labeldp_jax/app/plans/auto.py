"""`auto`: picks a method from the rows, kind of label, shape, epsilon and delta alone."""

import dataclasses

from labeldp_jax import features, mechanisms, options
from labeldp_jax.app.plans import central, local, numbers
from labeldp_jax.app.plans.base import (
    ALL_KINDS,
    Context,
    DataInfo,
    Method,
    Outcome,
    Plan,
    refuse,
)
from labeldp_jax.app.plans.choosing import Spec
from labeldp_jax.app.plans.from_head import refuse_settings
from labeldp_jax.app.plans.held_out import cell_variance
from labeldp_jax.app.plans.mixing import best_pipelines
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.mechanisms.cluster_counts import contrast_variance
from labeldp_jax.mechanisms.counts import MIN_EPSILON, noise_variance
from labeldp_jax.methods.cluster_counts import how_many

_BY_TOTALS = {"features": "label-sums", "clusters": "cluster-counts"}
_MIN_FOR_SINGLE_NUMBERS = 3.5
_LITTLE_NOISE_FOR_TREES = 0.15
_LITTLE_NOISE = 0.05  # Variance of one cell of one row's unbiased one-hot.


def _has_plain_encoder(spec: Spec) -> bool:
    """Tells whether the user named an encoder that no head can be fitted to totals on."""
    if spec.encoder is None or spec.names_additive:
        return False
    return not features.featurizer(spec.encoder).ranked


def _by_settings(own: options.Alibi, spec: Spec) -> tuple[str, str] | None:
    """Returns the method and the reason for it, if the user's settings leave only one."""
    if isinstance(own.mechanism, mechanisms.Totals):
        over = mechanisms.checked_totals(own.mechanism).over
        return _BY_TOTALS[over], "you named a mechanism"
    if own.mechanism is not None:
        return "alibi", "you named a mechanism"
    if own.post_processing is not None:
        return (
            "alibi",
            "you named a post-processing, which needs a release for each row",
        )
    if _has_plain_encoder(spec):
        return "subset", "the other methods need a fitted encoder"
    return None


def choose(budget: RunBudget, info: DataInfo) -> tuple[str, str]:
    """Returns the method with the least noise, and the reason for it."""
    epsilon = budget.gaussian() if budget.delta else budget.pure()
    subset = mechanisms.SubsetSelection(epsilon=epsilon, num_classes=info.num_classes)
    randomized = cell_variance(subset)
    if randomized <= _LITTLE_NOISE:
        return "subset", (
            f"at epsilon {epsilon:g} with {info.num_classes} classes a randomized label "
            "is little worse than a true one, and it keeps all detail"
        )
    if budget.delta:
        return "label-sums", (
            "a delta allows Gaussian noise, added once to sums over all rows in place "
            "of noise on every label"
        )
    if epsilon < MIN_EPSILON:
        return "subset", "epsilon is too small for counts"
    size = info.rows / how_many(info.rows, info.num_classes, noise_variance(epsilon))
    noise = contrast_variance(epsilon, info.num_classes)
    pooled = noise * (1 - 1 / info.num_classes) / size
    # Counts blur the rows of a cluster together, so they must win by a margin.
    if randomized <= 1.5 * pooled:
        return "subset", (
            f"counting in clusters of about {size:.0f} rows would remove too little noise "
            "to pay for the detail that it loses"
        )
    return "cluster-counts", (
        f"counts in clusters of about {size:.0f} rows carry {randomized / pooled:.1f} times "
        "less noise variance than randomized labels, under pure DP"
    )


def _choose_for_table(budget: RunBudget, info: DataInfo) -> tuple[str, str]:
    """Returns the method for a table and the reason for it. A delta gains it nothing."""
    epsilon = budget.pure()
    subset = mechanisms.SubsetSelection(epsilon=epsilon, num_classes=info.num_classes)
    if cell_variance(subset) <= _LITTLE_NOISE_FOR_TREES or epsilon < MIN_EPSILON:
        return (
            "subset",
            f"at epsilon {epsilon:g} counts would gain nothing on single labels",
        )
    return "staged-counts", (
        f"at epsilon {epsilon:g} counts in small bags of a table carry less noise than "
        "randomized labels"
    )


def _as_begun(budget: RunBudget, info: DataInfo, spec: Spec) -> tuple[str, str]:
    """Returns the choice, unless another version began the run and chose otherwise."""
    is_table = spec.names_additive or spec.leans_additive(info)
    if info.is_remote:
        name = "staged-counts" if is_table else "cluster-counts"
        return name, "the holder of the labels answers counts in bags"
    # Sums give a network no posteriors, and a head does about as well on counts.
    is_deep = spec.at_its_effort(info).may_keep_head
    usable = dataclasses.replace(budget, delta=0.0) if is_deep else budget
    name, reason = (_choose_for_table if is_table else choose)(usable, info)
    earlier = info.begun.method
    if earlier and earlier != name and (budget.delta or earlier != "label-sums"):
        return earlier, "the run was begun with it"
    return name, reason


_Choice = tuple[str, str, Plan]
"""A method's name, the reason for it, and its plan."""


def _randomized(
    usual: str, own: options.Alibi, budget: RunBudget, info: DataInfo, spec: Spec
) -> Plan:
    asked = usual if own.mechanism is None else own.mechanism
    mechanism = local.randomizer(asked, budget, info)
    pipelines = best_pipelines(spec, info)
    return local.randomizing(mechanism, budget, info, pipelines, spec, own)


def _for_classes(
    own: options.Alibi, budget: RunBudget, info: DataInfo, spec: Spec
) -> _Choice:
    name, reason = _by_settings(own, spec) or _as_begun(budget, info, spec)
    if name in _BY_TOTALS.values():
        refuse("With totals", post_processing=own.post_processing)
    if name != "label-sums":
        spec = spec.at_its_effort(info, own.post_processing)
    if name == "staged-counts":
        refuse_settings(own)
        chosen = central.STAGED_COUNTS.plan(options.Nothing(), budget, info, spec)
    elif name == "label-sums":
        refuse_settings(own)
        of_sums = options.Central(mechanism=own.mechanism)
        chosen = central.LABEL_SUMS.plan(of_sums, budget, info, spec)
    elif name == "cluster-counts":
        of_counts = options.Counts(
            mechanism=own.mechanism, prior=own.prior, rounds=own.rounds
        )
        chosen = central.CLUSTER_COUNTS.plan(of_counts, budget, info, spec)
    else:
        usual = "subset" if name == "subset" else "laplace"
        chosen = _randomized(usual, own, budget, info, spec)
    return name, reason, chosen


def _for_numbers(
    own: options.Alibi, budget: RunBudget, info: DataInfo, spec: Spec
) -> _Choice:
    refuse("For numbers", post_processing=own.post_processing)
    refuse_settings(own)
    if own.mechanism is not None:
        reason = "you named a mechanism"
    elif _has_plain_encoder(spec):
        reason = "sums need a fitted encoder"
    elif (epsilon := budget.pure()) >= _MIN_FOR_SINGLE_NUMBERS and not info.is_remote:
        reason = f"at epsilon {epsilon:g} sums would gain nothing on single labels"
    else:
        reason = (
            f"at epsilon {epsilon:g} sums in small bags carry less noise than "
            "randomized labels"
        )
        return "staged-sums", reason, central.for_numbers(budget, info, spec)
    asked = options.OfNumbers(mechanism=own.mechanism)
    return "unbiased", reason, numbers.UNBIASED.plan(asked, budget, info, spec)


def _for_preferences(
    own: options.Alibi, budget: RunBudget, info: DataInfo, spec: Spec
) -> _Choice:
    chosen = _randomized("rr", own, budget, info, spec)
    if own.mechanism is not None:
        return "alibi", "you named a mechanism", chosen
    return "rr", "a preference is one bit, which is best flipped at random", chosen


_BY_KIND = {
    "classes": _for_classes,
    "numbers": _for_numbers,
    "preferences": _for_preferences,
}


def plan(own: options.Alibi, budget: RunBudget, info: DataInfo, spec: Spec) -> Plan:
    """Plans the chosen method, and records the choice."""
    if info.is_remote and _has_plain_encoder(spec):
        refuse("With --exchange", **{f"encoder {spec.encoder}": True})
    name, reason, chosen = _BY_KIND[info.space.kind](own, budget, info, spec)

    def run(context: Context, secret: RunLabels) -> Outcome:
        context.progress.say(f"auto chose {name}: {reason}")
        if spec.effort == 1 and spec.could_go_deep(info):
            context.progress.say(
                "--effort high trains a deep network too, which is often more accurate "
                "and takes about 20 times as long"
            )
        outcome = chosen.run(context, secret)
        return outcome._replace(
            chosen={"method": name, "reason": reason, **outcome.chosen}
        )

    return chosen._replace(run=run)


METHOD = Method(plan, options.Alibi, kinds=ALL_KINDS)
