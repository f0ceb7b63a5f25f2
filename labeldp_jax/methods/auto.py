"""`auto`: picks a method from the rows, classes, shape, epsilon and delta alone."""

import dataclasses

from labeldp_jax import mechanisms
from labeldp_jax.api.settings import Settings
from labeldp_jax.learners import defaults
from labeldp_jax.mechanisms.cluster_counts import contrast_variance
from labeldp_jax.mechanisms.counts import MIN_EPSILON
from labeldp_jax.methods.common import central
from labeldp_jax.methods.common import local as one_release
from labeldp_jax.runs.job import Facts, Job, Outcome, Plan

_PLANS = {
    "subset": one_release.best_local,
    "alibi": one_release.best_local,
    "label-sums": central.label_sums,
    "cluster-counts": central.cluster_counts,
}
_DRAWN_BY = {
    "release": ("subset", "alibi"),
    "sums": ("label-sums",),
    "counts": ("cluster-counts",),
}
_LITTLE_NOISE = 0.05  # Variance of one cell of one row's unbiased one-hot.


def choose(settings: Settings, facts: Facts) -> tuple[str, str]:
    """Returns the method and the reason for it."""
    if settings.mechanism is not None:
        return "alibi", "you named a mechanism"
    epsilon = settings.needed_epsilon
    if settings.post_processing is not None:
        return (
            "alibi",
            "you named a post-processing, which needs a release for each row",
        )
    if settings.encoder in ("none", "standardize"):
        return "subset", "the other methods need a fitted encoder"

    subset = mechanisms.SubsetSelection(epsilon=epsilon, num_classes=facts.num_classes)
    local = defaults.cell_variance(subset)
    if local <= _LITTLE_NOISE:
        return "subset", (
            f"at epsilon {epsilon:g} with {facts.num_classes} classes a randomized label "
            "is little worse than a true one, and it keeps all detail"
        )
    if settings.delta:
        return "label-sums", (
            "a delta allows Gaussian noise, added once to sums over all rows in place "
            "of noise on every label"
        )
    if epsilon < MIN_EPSILON:
        return "subset", "epsilon is too small for counts"
    size = facts.rows / defaults.num_clusters(facts.rows, facts.num_classes, epsilon)
    # Counts blur the rows of a cluster together, so they must win by a margin.
    noise = contrast_variance(epsilon, facts.num_classes)
    pooled = noise * (1 - 1 / facts.num_classes) / size
    if local <= 1.5 * pooled:
        return "subset", (
            f"counting in clusters of about {size:.0f} rows would remove too little noise "
            "to pay for the detail that it loses"
        )
    return "cluster-counts", (
        f"counts in clusters of about {size:.0f} rows carry {local / pooled:.1f} times less "
        "noise variance than randomized labels, under pure DP"
    )


def _could(settings: Settings, name: str) -> bool:
    """Tells whether any version could have chosen the method under these settings."""
    is_local = settings.mechanism is not None or settings.post_processing is not None
    return not is_local and (name != "label-sums" or bool(settings.delta))


def auto(settings: Settings, facts: Facts) -> Plan:
    """Plans the chosen method, and records the choice."""
    name, reason = choose(settings, facts)
    for release, methods in _DRAWN_BY.items():
        if (
            release in facts.begun.releases
            and name not in methods
            and _could(settings, methods[0])
        ):
            name, reason = methods[0], "the run was begun with it"
    if name == "subset":
        settings = dataclasses.replace(settings, mechanism="subset")
    plan = _PLANS[name](settings, facts)

    def run(job: Job) -> Outcome:
        job.progress.say(f"auto chose {name}: {reason}")
        outcome = plan.run(job)
        chosen = {"method": name, "reason": reason, **outcome.report["chosen"]}
        return outcome._replace(report={**outcome.report, "chosen": chosen})

    return plan._replace(run=run)
