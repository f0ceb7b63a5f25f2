"""What the user asked for. `None` leaves the choice to the method."""

import dataclasses
from typing import Any

import flax.linen as nn
import numpy as np

from labeldp_jax import errors, features, mechanisms, models, training
from labeldp_jax.accounting import GaussianEvent
from labeldp_jax.mechanisms.gaussian import check_delta

RECIPE_FIELDS = tuple(field.name for field in dataclasses.fields(training.Recipe))
SGD_FIELDS = tuple(set(RECIPE_FIELDS) - {"epochs", "validation_fraction", "bfloat16"})
"""The fields that mean nothing to a full-batch solver."""

_EFFORTS = {None: 1, "normal": 1, "high": 2}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `fit` that shape the result; see there.

    Attributes:
      recipe: The fields of `training.Recipe` that were given.
      options: The method's own settings that were given.
      group_epsilon: With groups, the user's epsilon; `epsilon` is then one row's.
    """

    method: str = "auto"
    epsilon: float | None = None
    delta: float | None = None
    mechanism: str | mechanisms.Randomizer | None = None
    post_processing: str | None = None
    model: str | nn.Module | None = None
    encoder: str | None = None
    effort: str | None = None
    seed: int = 0
    noise_seed: int | None = None
    recipe: dict[str, Any]
    options: dict[str, Any]
    max_rows_per_group: int | None = None
    group_epsilon: float | None = None

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            "seed": errors.integer("seed", self.seed, 0, 2**32 - 1)
        }
        if self.epsilon is not None:
            checked["epsilon"] = errors.positive("epsilon", self.epsilon)
        if self.delta is not None:
            checked["delta"] = errors.fraction("delta", self.delta)
            check_delta(self.delta)
        if self.noise_seed is not None:
            checked["noise_seed"] = errors.integer(
                "noise_seed", self.noise_seed, 0, 2**32 - 1
            )
        if self.effort not in _EFFORTS:
            raise errors.SettingsError(
                f"effort must be normal or high, got {self.effort!r}."
            )
        if not isinstance(self.model, str | nn.Module | None):
            raise errors.SettingsError(
                f"model must be a name or a flax linen module, got {self.model!r}."
            )
        given = self.recipe
        recipe = training.Recipe(**{"epochs": 1, **given})
        checked["options"] = {
            n: v.item() if isinstance(v, np.generic) else v
            for n, v in self.options.items()
        }
        checked["recipe"] = {name: getattr(recipe, name) for name in given}
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def effort_factor(self) -> int:
        """What multiplies the size of an encoder and the epochs of a network."""
        return _EFFORTS[self.effort]

    @property
    def wants_sgd(self) -> bool:
        """Whether the user gave a setting that only minibatch training can honour."""
        return any(name in self.recipe for name in SGD_FIELDS) or bool(
            self.recipe.get("bfloat16")
        )

    @property
    def is_gaussian_by_row(self) -> bool:
        """Whether the user named a randomizer that adds Gaussian noise to each row."""
        event = getattr(self.mechanism, "event", None)
        return self.mechanism == "gaussian" or isinstance(event, GaussianEvent)

    @property
    def needed_epsilon(self) -> float:
        """Epsilon, for a method that cannot do without it."""
        if self.epsilon is None:
            raise errors.SettingsError(
                f"The method {self.method} needs an epsilon, such as --epsilon 1."
            )
        return self.epsilon

    def refuse(self, *names: str) -> None:
        """Raises if any of these settings, which the method would ignore, is given."""
        for name in names:
            if (self.recipe | self.options).get(
                name, getattr(self, name, None)
            ) is not None:
                raise errors.SettingsError(
                    f"The method {self.method} takes no {name}; leave it out."
                )

    def need_fitted_encoder(self, encoder: str | None) -> None:
        """Raises unless `encoder` is left open or gives uncorrelated columns."""
        if encoder not in (None, *features.SPECTRAL):
            raise errors.SettingsError(
                f"The method {self.method} needs a fitted encoder: {', '.join(features.SPECTRAL)}."
            )

    def describe(self) -> dict[str, Any]:
        """Returns the settings as flat JSON."""
        flat = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        flat |= flat.pop("recipe") | flat.pop("options")
        del flat["group_epsilon"]
        for name, value in flat.items():
            if isinstance(value, nn.Module):
                flat[name] = models.describe(value)
        if not isinstance(self.mechanism, str | None):
            flat["mechanism"] = describe_mechanism(self.mechanism)
        return flat


def settings_from(options: dict[str, Any], **more: Any) -> Settings:
    """Sorts arguments of `fit` into the common ones, the recipe's and the method's own."""
    given = {
        name: value for name, value in (options | more).items() if value is not None
    }
    names = {field.name for field in dataclasses.fields(Settings)} - {
        "recipe",
        "options",
        "group_epsilon",
    }
    common = {name: given.pop(name) for name in names & given.keys()}
    recipe = {name: given.pop(name) for name in RECIPE_FIELDS if name in given}
    return Settings(**common, recipe=recipe, options=given)


def describe_mechanism(mechanism: Any) -> dict[str, Any]:
    """Returns the mechanism's class, its numeric fields and its event as JSON."""
    fields = (
        getattr(mechanism, "__dict__", {})
        if dataclasses.is_dataclass(mechanism)
        else {}
    )
    numbers = {name: v for name, v in fields.items() if type(v) in (int, float)}
    return {
        "name": type(mechanism).__name__,
        **numbers,
        **dataclasses.asdict(mechanism.event),
    }
