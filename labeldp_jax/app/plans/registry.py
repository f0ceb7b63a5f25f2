"""The methods by name."""

from collections.abc import Mapping

from labeldp_jax import learners, options
from labeldp_jax.app.plans import alibi, auto, dp_sgd, handed_over, none, pd_sgd
from labeldp_jax.app.plans.base import DataInfo, Method, Plan
from labeldp_jax.app.plans.pate import fixmatch as pate_fm
from labeldp_jax.app.plans.pate import supervised as pate
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.errors import SettingsError
from labeldp_jax.methods import (
    cluster_counts,
    cluster_prior,
    label_sums,
    lp_mst,
    rr,
    rr_on_bins,
    staged_counts,
    subset,
    unbiased,
)
from labeldp_jax.methods.staged_sums import method as staged_sums

METHODS: dict[str, Method] = {
    "auto": auto.METHOD,
    "alibi": alibi.METHOD,
    "rr": rr.METHOD,
    "subset": subset.METHOD,
    "lp-mst": lp_mst.METHOD,
    "cluster-prior": cluster_prior.METHOD,
    "cluster-counts": cluster_counts.METHOD,
    "staged-counts": staged_counts.METHOD,
    "label-sums": label_sums.METHOD,
    "staged-sums": staged_sums.METHOD,
    "unbiased": unbiased.METHOD,
    "rr-on-bins": rr_on_bins.METHOD,
    "pate": pate.METHOD,
    "pate-fm": pate_fm.METHOD,
    "dp-sgd": dp_sgd.METHOD,
    "pd-sgd": pd_sgd.METHOD,
    "none": none.METHOD,
}
_FEW = 4  # Methods that are worth listing in a message.


def _named(name: str) -> Method:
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


def hides_features(name: str, given: Mapping[str, object]) -> bool:
    """Tells whether the features are private even without a public pool."""
    method = _named(name)
    return method.hides_features(_own_options(method, given))


def plan(
    name: str,
    given: Mapping[str, object],
    budget: RunBudget,
    info: DataInfo,
    spec: learners.Spec,
) -> Plan:
    """Returns the named method's plan, having refused whatever it would ignore.

    Args:
      given: Every setting that the user gave, but for those that all methods take.
    """
    method, title = _named(name), f"The method {name}"
    if info.handed_over is not None:
        method, title = handed_over.method(name), "Training on a release"
    if (kind := info.space.kind) not in method.kinds:
        able = [name for name, other in METHODS.items() if kind in other.kinds]
        raise SettingsError(f"{title} does not learn {kind}; use {', '.join(able)}.")
    inputs = {
        "public": info.public_rows,
        "votes": info.teachers,
        "group": budget.rows_per_person,
    }
    for setting in [*given, *(n for n, size in inputs.items() if size is not None)]:
        _check_taken(method, title, setting)
    return method.plan(_own_options(method, given), budget, info, spec)
