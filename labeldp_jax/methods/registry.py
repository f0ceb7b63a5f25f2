"""The methods by name."""

from collections.abc import Mapping

from labeldp_jax import learners, options
from labeldp_jax.app.run.allowance import Allowance
from labeldp_jax.errors import SettingsError
from labeldp_jax.methods import (
    auto,
    cluster_counts,
    cluster_prior,
    handed_over,
    label_sums,
    lp_mst,
    none,
    rr,
    rr_on_bins,
    staged_counts,
    subset,
    unbiased,
)
from labeldp_jax.methods.alibi import method as alibi
from labeldp_jax.methods.base import Facts, Method, Plan
from labeldp_jax.methods.dp_sgd import method as dp_sgd
from labeldp_jax.methods.pate import method as pate
from labeldp_jax.methods.pate_fm import method as pate_fm
from labeldp_jax.methods.pd_sgd import method as pd_sgd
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
    allowance: Allowance,
    facts: Facts,
    spec: learners.Spec,
) -> Plan:
    """Returns the named method's plan, having refused whatever it would ignore.

    Args:
      given: Every setting that the user gave, but for those that all methods take.
    """
    method, title = _named(name), f"The method {name}"
    if facts.handed_over is not None:
        method, title = handed_over.method(name), "Training on a release"
    if (kind := facts.space.kind) not in method.kinds:
        able = [name for name, other in METHODS.items() if kind in other.kinds]
        raise SettingsError(f"{title} does not learn {kind}; use {', '.join(able)}.")
    inputs = {
        "public": facts.public_rows,
        "votes": facts.teachers,
        "group": allowance.rows_per_person,
    }
    for setting in [*given, *(n for n, size in inputs.items() if size is not None)]:
        _check_taken(method, title, setting)
    return method.plan(_own_options(method, given), allowance, facts, spec)
