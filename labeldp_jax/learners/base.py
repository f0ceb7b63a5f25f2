"""The protocols of a learner and of its predictor, and what the built-in ones take and return."""

import dataclasses
from typing import ClassVar, Protocol, Self, TypeVar

import flax.linen as nn
import jax
import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from labeldp_jax import array_ops, errors, features, training
from labeldp_jax.base import Json, Progress, Store
from labeldp_jax.learners.targets import Targets
from labeldp_jax.predictors.links import Link
from labeldp_jax.predictors.network import Network
from labeldp_jax.randomness import named_key


@dataclasses.dataclass(frozen=True, eq=False)
class Features:
    """Public features that may have a sparse part, as a table with ids or text has.

    Indexing selects rows of both parts, and `np.asarray` gives the dense one.

    Attributes:
      dense: [rows, ...].
      sparse_x: [rows, sparse features].
      columns: The column of the table that each feature comes from.
      groups: int[rows] of each row's person, numbered from 0 in an order that is as good as
        random. Held-out rows and folds then take whole persons.
      weights: float[rows]: how much each row counts in the loss.
      offsets: float[rows]: the logarithm of each row's exposure, which adds to a model's output.
    """

    dense: np.ndarray
    sparse_x: sparse.csr_array | None = None
    columns: features.ColumnMap | None = None
    groups: np.ndarray | None = None
    weights: np.ndarray | None = None
    offsets: np.ndarray | None = None

    @classmethod
    def of(cls, x: "np.ndarray | Features") -> "Features":
        """Returns `x` as `Features`, which it may be already."""
        if isinstance(x, Features):
            return x
        return cls(x if isinstance(x, array_ops.Rows) else np.asarray(x))

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, rows: np.ndarray) -> "Features":
        sparse_x = None if self.sparse_x is None else self.sparse_x[rows]
        of_rows = (self.groups, self.weights, self.offsets)
        taken = (None if values is None else values[rows] for values in of_rows)
        return Features(
            array_ops.take(self.dense, rows), sparse_x, self.columns, *taken
        )

    def weights_of(self, rows: np.ndarray) -> np.ndarray:
        """Returns the weights of these rows, with a mean of 1."""
        if self.weights is None or not self.weights[rows].any():
            return np.ones(len(rows))
        return self.weights[rows] / self.weights[rows].mean()

    def offsets_of(self, rows: np.ndarray) -> np.ndarray:
        """Returns the offsets of these rows."""
        return np.zeros(len(rows)) if self.offsets is None else self.offsets[rows]

    def __array__(
        self, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> np.ndarray:
        return np.asarray(self.dense, dtype, copy=copy)

    @property
    def flat(self) -> np.ndarray:
        """The dense part as [rows, columns]."""
        return self.dense.reshape(len(self), -1)

    @property
    def is_direction(self) -> np.ndarray:
        """bool[columns]: which dense columns are parts of a vector, such as an embedding."""
        columns = self.columns or features.ColumnMap.numbered(self.flat.shape[1])
        return columns.is_direction


Inputs = np.ndarray | Features
"""Public features, [rows, ...]."""


class Predictor(Protocol):
    """The protocol of a fitted model."""

    def logits(self, x: Inputs) -> np.ndarray:
        """Returns float[rows, outputs]: a logit for each class, or one output for numbers."""


PredictorT = TypeVar("PredictorT", bound=Predictor)
_Predictor_co = TypeVar("_Predictor_co", bound=Predictor, covariant=True)


class Learner(Protocol[_Predictor_co]):
    """The protocol of a learner. Any object with this method will do."""

    def fit(self, key: jax.Array, x: Inputs, targets: Targets) -> _Predictor_co:
        """Returns a `Predictor` whose logits on `x[targets.rows]` have a low `targets.loss`.

        `key` is public, and `x` is what the method was given.
        """


@dataclasses.dataclass(frozen=True, eq=False)
class Fitted:
    """The `Predictor` of a built-in learner, with what it chose and how it did.

    Attributes:
      held_out_logits: [rows, outputs] for the rows of the targets' validation.
      chosen: Its part of the report.
      importance: float[columns]: the share of the model that rests on each column, if known.
      is_informative: Whether it predicts well enough for a method's next stage to go by.
      validated_variables: If it was fitted to the held-out rows too, those from before.
      link: What turns the model's outputs into one for a number, if they are not that.
    """

    model: nn.Module
    variables: training.Variables = dataclasses.field(repr=False)
    held_out_logits: np.ndarray = dataclasses.field(repr=False)
    chosen: Json
    history: training.History = dataclasses.field(repr=False)
    sparse_weights: np.ndarray | None = dataclasses.field(default=None, repr=False)
    importance: np.ndarray | None = dataclasses.field(default=None, repr=False)
    is_informative: bool = True
    kind: type[Network] = Network
    validated_variables: training.Variables | None = dataclasses.field(
        default=None, repr=False
    )
    link: Link | None = None

    def logits(self, x: Inputs) -> np.ndarray:
        """Returns float[rows, outputs] for features like those that it was fitted to."""
        x = Features.of(x)
        return self.behind(features.Encoder()).logits(x.dense, x.sparse_x)

    def shifted(self, offset: float) -> "Fitted":
        """Returns an additive model with `offset` added to its outputs."""
        if not offset:
            return self
        params = self.variables["params"]
        params = params | {"bias": params["bias"] + np.float32(offset)}
        return dataclasses.replace(self, variables=self.variables | {"params": params})

    def behind(self, encoder: features.Encoder) -> Network:
        """Returns it as a predictor of raw features, which `encoder` encodes."""
        return self.kind(
            encoder, self.model, self.variables, self.sparse_weights, self.link
        )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class BuiltIn:
    """The base of the built-in learners, to which `fit` gives a store and a terminal."""

    takes: ClassVar[tuple[type, ...]]
    """The kinds of `Targets` that it can learn from."""

    store: Store = dataclasses.field(default_factory=Store, repr=False)
    progress: Progress = dataclasses.field(default_factory=Progress, repr=False)

    def replace(self, **fields: object) -> Self:
        """Returns a copy with these fields changed."""
        return dataclasses.replace(self, **fields)  # type: ignore[arg-type]


def check_takes(learner: object, kind: type) -> None:
    """Raises unless `learner` can learn from such targets. Methods ask before they spend."""
    if not callable(getattr(learner, "fit", None)):
        raise errors.SettingsError(
            f"A learner needs a method fit(key, x, targets); got {learner!r}."
        )
    if isinstance(learner, BuiltIn) and not issubclass(kind, learner.takes):
        raise errors.SettingsError(
            "This learner cannot learn from this method's release. Use learners.linear(), "
            "or a learner of your own."
        )


def named_rng(key: jax.Array, name: str) -> np.random.Generator:
    """Returns a NumPy generator for one named use of a public key."""
    return np.random.default_rng(
        np.asarray(jax.random.bits(named_key(key, name), (2,)))
    )
