"""Sorts the arguments of `fit` into common settings, the recipe and the method's own."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from labeldp_jax import (
    errors,
    mechanisms,
    models,
    options,
    training,
)
from labeldp_jax.accounting.gaussian import check_delta
from labeldp_jax.app.plans import registry
from labeldp_jax.app.plans.base import DataInfo, MethodFunction, Plan
from labeldp_jax.app.plans.choosing import Spec
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.pretrained.choosing import is_embedder
from labeldp_jax.pretrained.embedding import Pretrained


def _described(name: str, value: object) -> object:
    """Returns a setting as JSON, which tells a part of the user's own from others."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Pretrained):
        return f"pretrained:{value.name}"
    if mechanisms.is_local(value) or isinstance(value, mechanisms.Totals):
        return mechanisms.describe(value)
    if isinstance(value, mechanisms.Aggregator):
        return mechanisms.describe_aggregator(value)
    return (
        models.describe(training.as_module(value))
        if name.endswith("model")
        else "custom"
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(options.Common):
    """The common settings, and whichever others were given.

    Attributes:
      recipe: Fields of `training.Recipe`.
      own: Settings that only some methods take.
      function: The user's own method, if `method` is "custom".
    """

    max_rows_per_group: int | None = None
    recipe: Mapping[str, Any]
    own: Mapping[str, object]
    function: MethodFunction | None = None

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Settings":
        """Sorts and checks arguments of `fit`. None stands for one that was not given."""
        given = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in arguments.items()
            if value is not None
        }

        def taken(*names: str) -> dict[str, Any]:
            return {name: given.pop(name) for name in names if name in given}

        common = taken(*options.names(options.Common), "max_rows_per_group")
        if callable(common.get("method")):
            common |= {"method": "custom", "function": common["method"]}
        recipe = training.Recipe.checked(taken(*options.names(options.Training)))
        settings = cls(**common, recipe=recipe, own=given)
        check_delta(settings.delta or 0.0)
        return settings

    @property
    def hides_features(self) -> bool:
        """Whether the features are private even without a public pool."""
        return registry.hides_features(self.function or self.method, self.own)

    def plan(self, info: DataInfo) -> Plan:
        """Returns what the method commits to for such data."""
        budget = RunBudget(self.epsilon, self.delta or 0.0, self.max_rows_per_group)
        effort = 2 if self.effort == "high" else 1
        encoder, recipe = self.encoder, dict(self.recipe)
        # An embedder ran while the data were read, and `bfloat16` was meant for it.
        if is_embedder(encoder):
            encoder = None
            recipe.pop("bfloat16", None)
        if not isinstance(encoder, str | None):
            raise errors.SettingsError(
                f"encoder is a name or a function, got {encoder!r}."
            )
        spec = Spec.of(self.model, encoder, effort).with_recipe(**recipe)
        asked = {"epsilon": self.epsilon, "delta": self.delta}
        given = {name: value for name, value in asked.items() if value is not None}
        if info.handed_over is not None and self.noise_seed is not None:
            raise errors.SettingsError(
                "Training on a release takes no noise_seed; leave it out."
            )
        return registry.plan(
            self.function or self.method,
            {**given, **recipe, **self.own},
            budget,
            info,
            spec,
        )

    def describe(self) -> dict[str, Any]:
        """Returns the settings as flat JSON, from which `fit` repeats the run."""
        names = (*options.names(options.Common), "max_rows_per_group")
        flat = {name: getattr(self, name) for name in names}
        flat |= {**self.recipe, **self.own}
        return {name: _described(name, value) for name, value in flat.items()}
