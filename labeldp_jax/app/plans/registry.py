"""The methods by name."""

from collections.abc import Mapping

from labeldp_jax import options
from labeldp_jax.app.plans import auto, central, custom, dp_sgd, local, numbers, pd_sgd
from labeldp_jax.app.plans.base import (
    Context,
    DataInfo,
    Method,
    MethodFunction,
    Outcome,
    Plan,
)
from labeldp_jax.app.plans.choosing import Spec
from labeldp_jax.app.plans.pate import fixmatch, supervised
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.errors import SettingsError
from labeldp_jax.learners.signal import NO_SIGNAL

METHODS: dict[str, Method] = {
    "auto": auto.METHOD,
    "alibi": local.ALIBI,
    "rr": local.RR,
    "subset": local.SUBSET,
    "lp-mst": local.LP_MST,
    "cluster-prior": local.CLUSTER_PRIOR,
    "cluster-counts": central.CLUSTER_COUNTS,
    "staged-counts": central.STAGED_COUNTS,
    "label-sums": central.LABEL_SUMS,
    "staged-sums": central.STAGED_SUMS,
    "two-part": central.TWO_PART,
    "unbiased": numbers.UNBIASED,
    "rr-on-bins": numbers.RR_ON_BINS,
    "pate": supervised.METHOD,
    "pate-fm": fixmatch.METHOD,
    "dp-sgd": dp_sgd.METHOD,
    "pd-sgd": pd_sgd.METHOD,
    "none": local.NONE,
}
OF_BAGS = ("staged-counts", "cluster-counts", "staged-sums", "two-part")
"""The methods that another party can answer, and whose runs can be updated."""
_FEW = 4  # Methods that are worth listing in a message.


def _named(name: str | MethodFunction) -> Method:
    if callable(name):
        return custom.method(name)
    if name not in METHODS:
        raise SettingsError(f"Unknown method {name!r}; use {', '.join(METHODS)}.")
    return METHODS[name]


def _check_taken(method: Method, title: str, setting: str) -> None:
    if method.accepts(setting):
        return
    takers = [name for name, other in METHODS.items() if other.accepts(setting)]
    if not takers:
        known = ", ".join(options.names(options.Training))
        raise SettingsError(f"Unknown setting {setting!r}; training takes {known}.")
    remedy = f"it is for {', '.join(takers)}" if len(takers) <= _FEW else "leave it out"
    raise SettingsError(f"{title} takes no {setting}; {remedy}.")


def _own_options(method: Method, given: Mapping[str, object]) -> object:
    """Returns the method's dataclass of options, filled in from the `given` settings."""
    own = given.keys() & options.names(method.options)
    return method.options(**{name: given[name] for name in own})


def hides_features(name: str | MethodFunction, given: Mapping[str, object]) -> bool:
    """Tells whether the features are private even without a public pool."""
    method = _named(name)
    return method.hides_features(_own_options(method, given))


def plan(
    name: str | MethodFunction,
    given: Mapping[str, object],
    budget: RunBudget,
    info: DataInfo,
    spec: Spec,
) -> Plan:
    """Returns the named method's plan, having refused whatever it would ignore.

    Args:
      given: Every setting that the user gave, but for those that all methods take.
    """
    method = _named(name)
    name = "of your own" if callable(name) else name
    title = f"The method {name}"
    if info.handed_over is not None:
        method, title = local.on_a_release(name), "Training on a release"
    if (kind := info.space.kind) not in method.kinds:
        able = [name for name, other in METHODS.items() if kind in other.kinds]
        raise SettingsError(f"{title} does not learn {kind}; use {', '.join(able)}.")
    inputs = {
        "public": info.public_rows,
        "votes": info.teachers,
        "group": budget.rows_per_person,
    }
    present = (name for name, size in inputs.items() if size is not None)
    for setting in [*given, *present, *info.weighted_by]:
        _check_taken(method, title, setting)
    if info.is_remote and name not in ("auto", *OF_BAGS):
        raise SettingsError(
            f"{title} needs the labels themselves. With --exchange, use auto, {', '.join(OF_BAGS)}."
        )
    if info.is_remote and kind == "numbers" and "weight" in info.weighted_by:
        raise SettingsError("With --exchange, numbers take no weight; leave it out.")
    chosen = method.plan(_own_options(method, given), budget, info, spec)

    def run(context: Context, secret: RunLabels) -> Outcome:
        outcome = chosen.run(context, secret)
        if outcome.chosen.get("signal") is False:
            context.progress.say(NO_SIGNAL)
        return outcome

    return chosen._replace(run=run)
