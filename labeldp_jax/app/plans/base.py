"""The shape of every method: a plan from public facts, and then a run."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import numpy as np

from labeldp_jax import (
    accounting,
    errors,
    features,
    learners,
    mechanisms,
    options,
    training,
)
from labeldp_jax.app.run.budget import PlannedGuarantee, RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.app.run.migrations import Begun
from labeldp_jax.learners import Context as Context

BUDGET = ("epsilon", "delta", "group")
STEPS = (
    *("epochs", "batch_size", "learning_rate", "weight_decay", "ema_decay"),
    *("flip", "crop", "bfloat16"),
)
"""The settings of any training by steps."""
EPOCHS = (*STEPS, "optimizer", "mixup", "validation_fraction", "patience")
"""The settings of a learner that validates each epoch."""
ALL_KINDS = ("classes", "numbers", "preferences")


class HandedOver(NamedTuple):
    """Describes labels that arrived already randomized: their mechanism and guarantee."""

    name: str
    randomizer: mechanisms.Randomizer | mechanisms.NumberRandomizer
    guarantee: accounting.Guarantee


@dataclasses.dataclass(frozen=True)
class DataInfo(learners.Problem):
    """All that a method may know when it chooses its mechanism.

    Attributes:
      public_rows: The size of the public pool. With one, the features are private too.
      teachers: How many there are, if their votes take the place of the labels.
      handed_over: The release, if one takes their place.
      begun: What an earlier attempt chose. A resume must finish on that noise.
    """

    public_rows: int | None = None
    teachers: int | None = None
    handed_over: HandedOver | None = None
    begun: Begun = dataclasses.field(default_factory=Begun)


class Outcome(NamedTuple):
    """What a run returns: the model, and its fields of the report. All of it is published."""

    predictor: learners.Mixture
    chosen: learners.Json
    validation: learners.Json | None = None
    history: training.History | None = None
    quality: learners.Json | None = None


class Lineup(NamedTuple):
    """What an audit needs to train many runs of a method at once, by `train_ensemble`."""

    member: training.Member
    own: chex.ArrayTree
    shared: chex.ArrayTree
    encoder: features.Encoder


LineUp = Callable[[np.ndarray, np.ndarray, np.ndarray, jax.Array], Lineup]
"""Maps features, labels, [runs, rows] of indices and a noise key to their `Lineup`."""


class Plan(NamedTuple):
    """What a method commits to before it sees data.

    Attributes:
      promise: The guarantee. The vault refuses any release that would break it.
      releases: The names of all that the run may draw.
      run: Carries the plan out. It gets every label from the vault, and passes only the
        context and releases to its learners.
      lineup: For an audit, if many runs can be trained together.
      other_guarantees: Further guarantees that hold, if the noise is secret.
      reads_terms: Whether its model reads a table's sparse features.
    """

    planned: PlannedGuarantee
    releases: tuple[str, ...]
    run: Callable[[learners.Context, RunLabels], Outcome]
    lineup: LineUp | None = None
    other_guarantees: tuple[accounting.Guarantee, ...] = ()
    reads_sparse: bool = False


class Method(NamedTuple):
    """An entry of the registry.

    Attributes:
      plan: Maps an instance of `options`, the allowance, the facts and what is asked of
        the learner to a `Plan`.
      options: The dataclass of its own settings.
      takes: The common settings and the further inputs that it honours. Others are refused.
      hides_features: Tells from its options whether the features are private even
        without a public pool.
      kinds: The kinds of `LabelSpace` that it learns.
    """

    plan: Callable[[Any, RunBudget, DataInfo, learners.Spec], Plan]
    options: type = options.Nothing
    takes: tuple[str, ...] = (*BUDGET, *EPOCHS)
    hides_features: Callable[[Any], bool] = lambda _: False
    kinds: tuple[str, ...] = ("classes",)

    def accepts(self, name: str) -> bool:
        """Tells whether it honours a setting or an input."""
        return name in self.takes or name in options.names(self.options)


def refuse(when: str, **settings: object) -> None:
    """Raises if one of these settings, which a method would ignore `when` so, is given."""
    for name, value in settings.items():
        if value is not None:
            raise errors.SettingsError(
                f"{when}, the method takes no {name}; leave it out."
            )


MethodFunction = Callable[..., object]
