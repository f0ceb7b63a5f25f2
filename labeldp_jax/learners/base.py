"""What a learner is given and what it returns. All of it is public, or is a release."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import chex
import flax.linen as nn
import jax
import numpy as np
from scipy import sparse

from labeldp_jax import features, labels, mechanisms, metrics, training
from labeldp_jax.base import Progress, Store
from labeldp_jax.learners.predictor import Network
from labeldp_jax.randomness import named_key
from labeldp_jax.training.trainer import Loss

if TYPE_CHECKING:
    from labeldp_jax.learners.additive import Evidence

Json = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Problem:
    """The number of labelled rows, what a label is, and the shape and type of a row.

    Attributes:
      columns: Where the features come from, if from a table or a pretrained encoder.
    """

    rows: int
    space: labels.LabelSpace
    shape: tuple[int, ...]
    dtype: str
    columns: features.ColumnMap | None = None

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
    """The public inputs and services of one run, which a learner may use freely.

    Attributes:
      pool: The public features. Under label DP they are those of the labelled rows, in
        canonical order. Where records are protected they are other rows, or one blank row.
      rows: The number of labelled rows.
      key: The public key, from the seed.
      workspace: Keeps checkpoints, and what a resume must find unchanged.
      handed_over: The release of each row, if the labels came randomized already.
      terms: The sparse features of the pool's rows, if it has ids or text.
    """

    pool: np.ndarray
    rows: int
    key: jax.Array
    workspace: Store
    progress: Progress
    handed_over: np.ndarray | None = None
    sparse_x: sparse.csr_array | None = None

    def sparse_of(self, rows: np.ndarray) -> sparse.csr_array | None:
        """Returns the sparse features of these rows of the pool, if there are any."""
        return None if self.sparse_x is None else self.sparse_x[rows]

    def public_key(self, name: str) -> jax.Array:
        """Returns the public key for the use `name`."""
        return named_key(self.key, name)

    def public_rng(self, name: str) -> np.random.Generator:
        """Returns a NumPy generator for the public use `name`."""
        seed = jax.random.bits(self.public_key(name), (2,))
        return np.random.default_rng(np.asarray(seed))

    def split(self, fraction: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows to train on and to hold out, chosen without labels.

        They are stored: under another generator a resume would read a label on both sides.
        """
        order = self.workspace.once(
            "split", lambda: self.public_rng("split").permutation(self.rows)
        )
        held_out = int(len(order) * fraction)
        return np.sort(order[held_out:]), np.sort(order[:held_out])


class Validator(Protocol):
    """Scores a model's outputs on held-out rows, using only those rows' noisy labels."""

    @property
    def rows(self) -> np.ndarray: ...

    def score(self, logits: np.ndarray) -> dict[str, float]:
        """Returns the `validation_loss` in nats a row, and any further figures."""

    def report(self, logits: np.ndarray) -> Json | None:
        """Returns the report's `validation`."""

    def quality(self, logits: np.ndarray) -> Json | None:
        """Returns the report's `quality`."""


class Validation(NamedTuple):
    """A `Validator` of classes: held-out rows, their release, and what released it."""

    rows: np.ndarray
    release: np.ndarray
    mechanism: mechanisms.Likelihood

    def score(self, logits: np.ndarray) -> dict[str, float]:
        """Returns the loss and, if the mechanism allows, the accuracy estimate."""
        likelihood = self.mechanism.log_likelihood(self.release)
        losses = np.asarray(jax.jit(mechanisms.marginal_loss)(logits, likelihood))
        scores = {"validation_loss": float(losses.mean(dtype=float))}
        if hasattr(self.mechanism, "unbiased_one_hot"):
            unbiased = self.mechanism.unbiased_one_hot(self.release)
            estimate = mechanisms.estimate_accuracy(logits.argmax(-1), unbiased)
            scores |= estimate._asdict()
        return scores

    def report(self, logits: np.ndarray) -> Json | None:
        """Returns the report's `validation`; None without rows."""
        if not len(self.rows):
            return None
        scores = self.score(logits)
        estimate = {name: scores.get(name) for name in ("accuracy", "low", "high")}
        return {**estimate, "rows": len(self.rows), "loss": scores["validation_loss"]}

    @property
    def source(self) -> metrics.Randomized | None:
        """What it says of the true labels, if it has rows and the mechanism allows."""
        if not (len(self.rows) and hasattr(self.mechanism, "unbiased_one_hot")):
            return None
        one_hot = self.mechanism.unbiased_one_hot(self.release)
        return metrics.Randomized(np.asarray(one_hot, float))

    def quality(self, logits: np.ndarray) -> Json | None:
        """Returns the report's `quality`, if it has a `source`."""
        source = self.source
        return source and metrics.quality(source, logits, "held-out")


class Task(NamedTuple):
    """A learner's job: train on `rows` of `x` and `targets`, and select by `validation`.

    Attributes:
      flat: Whether the loss takes noisy targets as they are, unlike a likelihood.
      terms: Sparse features of the rows of `x`, for a learner that can use them.
      evidence: Maps some rows' targets to their loss in the form that boosting needs, unless
        it is one of classes.
    """

    x: np.ndarray
    loss: Loss
    targets: chex.ArrayTree
    rows: np.ndarray
    validation: Validator | None = None
    flat: bool = False
    sparse_x: sparse.csr_array | None = None
    evidence: "Callable[[Any], Evidence] | None" = None

    @property
    def judge(self) -> Validator | None:
        """The validation, if it has any rows."""
        return (
            self.validation if self.validation and len(self.validation.rows) else None
        )


class Unseen(NamedTuple):
    """The rows that cross-validation held out, and their out-of-fold logits."""

    rows: np.ndarray
    logits: np.ndarray


class Fitted(NamedTuple):
    """A fitted model, its logits on the held-out rows, and its part of the report."""

    variables: training.Variables
    held_out_logits: np.ndarray
    chosen: Json
    history: training.History
    sparse_weights: np.ndarray | None = None
    unseen: Unseen | None = None
    predictor: type[Network] = Network

    def network(self, encoder: features.Encoder, model: nn.Module) -> Network:
        """Returns it as a predictor."""
        return self.predictor(encoder, model, self.variables, self.sparse_weights)


class Learner(Protocol):
    """Fits a model, behind an encoder of the public features, to a release."""

    @property
    def featurizer(self) -> features.ArrayFeaturizer: ...

    @property
    def model(self) -> nn.Module: ...

    @property
    def recipe(self) -> training.Recipe: ...

    @property
    def reads_sparse(self) -> bool: ...

    def encode(self, context: Context) -> tuple[features.Encoder, np.ndarray]:
        """Fits the encoder to the public features, and encodes them."""

    def fit(self, context: Context, task: Task, *, name: str = "checkpoint") -> Fitted:
        """Carries the task out; `name` is that of its checkpoint."""
