"""A plan: what a method of `fit` commits to from public facts, before it reads a label."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import chex
import jax
import numpy as np
from scipy import sparse

from labeldp_jax import (
    accounting,
    errors,
    features,
    labels,
    learners,
    mechanisms,
    options,
    training,
)
from labeldp_jax.app.run.budget import PlannedGuarantee, RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.app.run.migrations import Begun
from labeldp_jax.app.run.store import RunStore
from labeldp_jax.base import Json, Progress
from labeldp_jax.methods.base import Released, hold_out
from labeldp_jax.randomness import named_key

if TYPE_CHECKING:
    from labeldp_jax.app.plans.choosing import Spec

BUDGET = ("epsilon", "delta", "group")
STEPS = (
    *("epochs", "batch_size", "learning_rate", "weight_decay", "ema_decay"),
    *("flip", "crop", "bfloat16"),
)
"""The settings of any training by steps."""
EPOCHS = (*STEPS, "optimizer", "mixup", "validation_fraction", "patience")
"""The settings of a learner that validates each epoch."""
WEIGHTS = ("weight", "exposure")
"""The inputs of a method that can train the additive model."""
ALL_KINDS = ("classes", "numbers", "preferences")


class HandedOver(NamedTuple):
    """Describes labels that arrived already randomized: their mechanism and guarantee."""

    name: str
    randomizer: mechanisms.Randomizer | mechanisms.NumberRandomizer
    guarantee: accounting.Guarantee
    rows_per_person: int = 1


@dataclasses.dataclass(frozen=True)
class DataInfo:
    """The public facts about a data set, which are all that a plan may know.

    Attributes:
      rows: The number of labelled rows.
      space: What a label is.
      shape: That of one row.
      columns: Where the features come from, if from a table or a pretrained encoder.
      public_rows: The size of the public pool. With one, the features are private too.
      teachers: How many there are, if their votes take the place of the labels.
      handed_over: The release, if one takes their place.
      begun: What an earlier attempt chose. A resume must finish on that noise.
      weighted_by: Those of the `WEIGHTS` that the rows have.
      new_rows: For an update, how many of the rows no release has seen.
      is_remote: Whether another party holds the labels.
    """

    rows: int
    space: labels.LabelSpace
    shape: tuple[int, ...]
    dtype: str
    columns: features.ColumnMap | None = None
    public_rows: int | None = None
    teachers: int | None = None
    handed_over: HandedOver | None = None
    begun: Begun = dataclasses.field(default_factory=Begun)
    weighted_by: tuple[str, ...] = ()
    new_rows: int | None = None
    is_remote: bool = False

    @property
    def num_classes(self) -> int:
        return self.space.outputs

    @property
    def is_embedded(self) -> bool:
        """Whether all features come from a pretrained encoder."""
        return self.columns is not None and bool(self.columns.is_embedding.all())

    @property
    def is_image(self) -> bool:
        """Whether a row is [height, width] or [height, width, up to 4 channels]."""
        return features.is_planar(self.shape) and min(self.shape[:2]) >= 8


@dataclasses.dataclass(frozen=True, eq=False)
class Context:
    """The public inputs and the services of one run. Nothing here leads to a true label.

    Attributes:
      pool: The public features. Under label DP they are those of the labelled rows, in
        canonical order. Where records are protected they are other rows, or one blank row.
      rows: The number of labelled rows.
      key: The public key, from the seed.
      store: Keeps checkpoints, and what a resume must find unchanged.
      handed_over: The release of each row, if the labels came randomized already.
      sparse_x: The sparse features of the pool's rows, if it has ids or text.
      groups: The person of each of the pool's rows, as `learners.Features` has it.
      weights: Likewise their weights.
      offsets: Likewise the logarithms of their exposures.
      earlier: For an update, the releases that it keeps.
      new_rows: For an update, the rows that it may release.
    """

    pool: np.ndarray
    rows: int
    key: jax.Array
    store: RunStore
    progress: Progress
    handed_over: np.ndarray | None = None
    sparse_x: sparse.csr_array | None = None
    groups: np.ndarray | None = None
    weights: np.ndarray | None = None
    offsets: np.ndarray | None = None
    earlier: Released | None = None
    new_rows: np.ndarray | None = None

    def groups_of(self, rows: np.ndarray) -> np.ndarray | None:
        """Returns the persons of these rows, if there are groups."""
        return None if self.groups is None else self.groups[rows]

    def public_key(self, name: str) -> jax.Array:
        """Returns the public key for the use `name`."""
        return named_key(self.key, name)

    def split(
        self, fraction: float, rows: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows to train on and those to hold out, as a method's own split is."""
        if self.new_rows is not None:
            rows, fraction = self.new_rows, fraction * len(self.new_rows) / self.rows
        return hold_out(
            self.key, self.rows, fraction, self.store.once, self.groups, rows
        )


class Outcome(NamedTuple):
    """What a run returns: the model, and its fields of the report. They are published.

    Attributes:
      unscored: Why it has no `quality`, if it has none.
      released: What an update would keep. It alone stays in the private folder.
    """

    predictor: learners.Mixture
    chosen: Json
    history: training.History | None = None
    quality: Json | None = None
    unscored: str | None = "this method holds no labels out"
    released: Released | None = None

    @classmethod
    def of(
        cls, fitted: learners.Fitted, encoder: features.Encoder, info: Json
    ) -> "Outcome":
        """Returns the outcome of one model, which the method describes by `info`."""
        chosen = {**info, "encoder": encoder.kind, **fitted.chosen}
        return cls(learners.Mixture((fitted.behind(encoder),)), chosen, fitted.history)


class AuditEnsemble(NamedTuple):
    """What an audit needs to train many runs of a method at once, by `train_ensemble`."""

    member: training.Member
    own: chex.ArrayTree
    shared: chex.ArrayTree
    encoder: features.Encoder


Lineup = Callable[[np.ndarray, np.ndarray, np.ndarray, jax.Array], AuditEnsemble]
"""Maps features, labels, [runs, rows] of indices and a noise key to their ensemble."""


class Plan(NamedTuple):
    """What a method commits to before it sees data.

    Attributes:
      planned: The guarantee. The run's labels refuse any release that would break it.
      releases: The names of all that the run may draw; None if they are not known.
      run: Builds the public method, and drives it.
      lineup: For an audit, if many runs can be trained together.
      other_guarantees: Further guarantees that hold, if the noise is secret.
      reads_sparse: Whether its model reads a table's sparse features.
    """

    planned: PlannedGuarantee
    releases: tuple[str, ...] | None
    run: Callable[[Context, RunLabels], Outcome]
    lineup: Lineup | None = None
    other_guarantees: tuple[accounting.Guarantee, ...] = ()
    reads_sparse: bool = False


class Method(NamedTuple):
    """An entry of the registry.

    Attributes:
      plan: Maps an instance of `options`, the budget, the data's facts and what is asked of
        the learner to a `Plan`.
      options: The dataclass of its own settings.
      takes: The common settings and the further inputs that it honours. Others are refused.
      hides_features: Tells from its options whether the features are private even
        without a public pool.
      kinds: The kinds of `LabelSpace` that it learns.
    """

    plan: Callable[[Any, RunBudget, DataInfo, "Spec"], Plan]
    options: type = options.Nothing
    takes: tuple[str, ...] = (*BUDGET, *EPOCHS, *WEIGHTS)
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


MethodFunction = Callable[..., learners.Predictor]
"""A user's own method, which is called as `methods.cluster_counts` is."""
