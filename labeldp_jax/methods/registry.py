"""The methods by name."""

import dataclasses
from typing import NamedTuple

from labeldp_jax.api.settings import RECIPE_FIELDS, Settings
from labeldp_jax.errors import SettingsError
from labeldp_jax.methods import auto
from labeldp_jax.methods import lp_mst as stages
from labeldp_jax.methods.common import central
from labeldp_jax.methods.common import local as one_release
from labeldp_jax.methods.dp_sgd import method as dp_sgd
from labeldp_jax.methods.pate import method as supervised
from labeldp_jax.methods.pate_fm import method as semi_supervised
from labeldp_jax.methods.pd_sgd import method as pd_sgd
from labeldp_jax.runs.job import Facts, Method, Plan


class Entry(NamedTuple):
    """A method, the dataclass of its own settings, and the further inputs it takes."""

    plan: Method
    options: type | None = None
    takes: tuple[str, ...] = ()

    @property
    def option_names(self) -> list[str]:
        return (
            [f.name for f in dataclasses.fields(self.options)] if self.options else []
        )


METHODS = {
    "auto": Entry(auto.auto),
    "alibi": Entry(one_release.alibi),
    "rr": Entry(one_release.named),
    "subset": Entry(one_release.named),
    "lp-mst": Entry(stages.lp_mst, stages.Options),
    "cluster-prior": Entry(stages.cluster_prior),
    "cluster-counts": Entry(central.cluster_counts),
    "label-sums": Entry(central.label_sums),
    "pate": Entry(supervised.pate, supervised.Options, ("public", "votes")),
    "pate-fm": Entry(
        semi_supervised.pate_fm, semi_supervised.Options, ("public", "votes")
    ),
    "dp-sgd": Entry(dp_sgd.dp_sgd, dp_sgd.Options, ("public",)),
    "pd-sgd": Entry(pd_sgd.pd_sgd, pd_sgd.Options, ("public",)),
    "none": Entry(one_release.none),
}


def hides_features(settings: Settings) -> bool:
    """Tells whether the features are private even without a public pool."""
    return settings.method in ("dp-sgd", "pd-sgd") and dp_sgd.protects_records(settings)


def plan(settings: Settings, facts: Facts) -> Plan:
    """Returns the named method's plan, having refused whatever it would ignore."""
    if settings.method not in METHODS:
        raise SettingsError(
            f"Unknown method {settings.method!r}; use {', '.join(METHODS)}."
        )
    if facts.manifest is not None:
        return one_release.handed_over(settings, facts)
    inputs = {"public": facts.public_rows, "votes": facts.teachers}
    for name in [*settings.options, *(n for n in inputs if inputs[n] is not None)]:
        takers = [m for m, e in METHODS.items() if name in (*e.option_names, *e.takes)]
        if not takers:
            raise SettingsError(
                f"Unknown setting {name!r}; training takes {', '.join(RECIPE_FIELDS)}."
            )
        if settings.method not in takers:
            raise SettingsError(
                f"The method {settings.method} takes no {name}; it is for {', '.join(takers)}."
            )
    return METHODS[settings.method].plan(settings, facts)
