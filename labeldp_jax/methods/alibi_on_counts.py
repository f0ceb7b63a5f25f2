"""ALIBI on noisy class counts, which makes `cluster_counts` trainable for any network.

1. Release, once: the count of each class in each small bag of similar rows, plus noise.
2. At each step, subtract from a bag's counts what the model last predicted for its other rows.
   What is left gives the row a likelihood, and with the model's prediction a posterior.
3. Descend on the cross-entropy against that posterior, and note the new predictions.
"""

import dataclasses
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from labeldp_jax import accounting, errors, features, mechanisms, training
from labeldp_jax.accounting.ledger import blank, lane_kinds
from labeldp_jax.errors import DataError, SettingsError
from labeldp_jax.mechanisms import count_likelihood
from labeldp_jax.mechanisms.counts import noise_variance
from labeldp_jax.methods import alibi_parts
from labeldp_jax.methods.cluster_counts import counter_for, how_many
from labeldp_jax.training import parallel
from labeldp_jax.training.trainer import Augment, Mix

_Targets = tuple[jax.Array, jax.Array, jax.Array]
"""For each row: its log-likelihood, the logits of its prior, and their weight."""


class AlibiOnCountsState(NamedTuple):
    """The state of an `alibi_on_counts` run. It holds no true label and no secret key.

    Attributes:
      release: [bags, classes] of noisy counts.
      bags: int[rows]: the bag of each row.
      predictions: float[rows, classes]: the latest probabilities of each row.
      moments: float[bags, 2, classes]: the mean and variance of the counts that they imply.
    """

    train: training.TrainState
    release: jax.Array
    bags: jax.Array
    predictions: jax.Array
    moments: jax.Array
    ledger: accounting.Ledger | None

    def guarantee(self, delta: float | None = None) -> accounting.Guarantee:
        """Returns the guarantee of the ledger: for a `stack`, of all its lanes together."""
        return alibi_parts.guarantee(self.ledger, delta)

    def replace(self, **fields: object) -> "AlibiOnCountsState":
        """Returns a copy with these fields changed."""
        return self._replace(**fields)  # type: ignore[arg-type]

    def with_predictions(self, logits: ArrayLike) -> "AlibiOnCountsState":
        """Returns it with [rows, classes] of logits, such as a prior's, as the latest ones."""
        logits = jnp.asarray(logits, jnp.float32)
        shape = (len(self.bags), self.release.shape[1])
        alibi_parts.check_prior(logits, shape)
        predictions = jax.nn.softmax(jnp.broadcast_to(logits, shape))
        count = len(self.release)
        moments = count_likelihood.bag_moments(predictions, self.bags, count)
        return self._replace(predictions=predictions, moments=moments)


def first_state(
    train: training.TrainState,
    counts: ArrayLike,
    bags: ArrayLike,
    ledger: accounting.Ledger | None,
) -> AlibiOnCountsState:
    """Returns the state of a release, in which every prediction is uniform."""
    counts, bags, unset = (
        jnp.asarray(counts),
        jnp.asarray(bags, jnp.int32),
        jnp.zeros(0),
    )
    state = AlibiOnCountsState(train, counts, bags, unset, unset, ledger)
    return state.with_predictions(jnp.zeros(counts.shape[1]))


def _posterior(logits: jax.Array, targets: _Targets) -> jax.Array:
    log_likelihood, prior_logits, weights = targets
    log_prior = alibi_parts.blend(logits, prior_logits, weights)
    return jax.lax.stop_gradient(mechanisms.posterior(log_prior, log_likelihood))


def loss(logits: jax.Array, targets: _Targets) -> jax.Array:
    """Returns each row's cross-entropy against its posterior."""
    return optax.softmax_cross_entropy(logits, _posterior(logits, targets))


def _figures(logits: jax.Array, targets: _Targets) -> dict[str, jax.Array]:
    return {"entropy": jax.scipy.special.entr(_posterior(logits, targets)).sum(-1)}


def _noted(
    state: AlibiOnCountsState, rows: jax.Array, probabilities: jax.Array
) -> AlibiOnCountsState:
    """Returns the state with these rows' new predictions, in time that the batch bounds."""
    predictions = state.predictions.at[rows].set(probabilities)
    new, old = (
        count_likelihood.row_moments(p[rows]) for p in (predictions, state.predictions)
    )
    repeats = (rows[:, None] == rows).sum(1)
    change = (new - old) / repeats[:, None, None].astype(new.dtype)
    moments = state.moments.at[state.bags[rows]].add(change)
    return state._replace(predictions=predictions, moments=moments)


def step(
    trainer: training.Trainer,
    noise: count_likelihood.CountNoise,
    state: AlibiOnCountsState,
    x: chex.ArrayTree,
    rows: jax.Array,
    prior_logits: jax.Array | None,
    prior_weight: ArrayLike,
) -> tuple[AlibiOnCountsState, training.StepInfo]:
    """Takes the step of `AlibiOnCounts`, for counts with any `noise`."""
    rows = rows.astype(int)
    bags = state.bags[rows]
    others = state.moments[bags] - count_likelihood.row_moments(state.predictions[rows])
    log_likelihood = count_likelihood.log_likelihood_given_others(
        noise, state.release[bags], others
    )
    log_likelihood *= alibi_parts.nan_unless_in_range(rows, len(state.bags))
    prior = alibi_parts.prior_of_rows(prior_logits, prior_weight, log_likelihood.shape)
    train, info = trainer.step(
        state.train, x, (log_likelihood, *prior), measure=_figures, keep_logits=True
    )
    figures = dict(info.figures)
    logits = figures.pop("logits")
    if trainer.mix is not None:  # Those logits are of blends, and not of these rows.
        logits = parallel.all_rows(trainer.logits(train, x), trainer.axis_name)
    rows, prior = parallel.all_rows((rows, prior), trainer.axis_name)
    latest = jax.nn.softmax(alibi_parts.blend(logits, *prior)).astype(jnp.float32)
    state = _noted(state._replace(train=train), rows, latest)
    return state, training.StepInfo(info.loss, figures)


@dataclasses.dataclass(frozen=True, eq=False)
class AlibiOnCounts:
    """The method that `alibi_on_counts` returns: `init` counts, and `step` trains on that."""

    trainer: training.Trainer
    epsilon: float
    num_classes: int

    def init(
        self,
        key: jax.Array,
        noise_key: jax.Array,
        x: chex.ArrayTree,
        y: np.ndarray | jax.Array | jax.ShapeDtypeStruct,
        *,
        bags: ArrayLike | None = None,
        ledger: accounting.Ledger | None = None,
    ) -> AlibiOnCountsState:
        """Releases the noisy counts, once, and initialises the model.

        The other arguments are those of `Alibi.init`.

        Args:
          bags: int[rows]: each row's bag, from 0. They must be made without the labels.
            By default they are `find_bags` of the whitened features.
        """
        train, rows = alibi_parts.first_train_state(
            self.trainer, self.num_classes, key, noise_key, x, y
        )
        bags = _checked_bags(self._usual_bags(x) if bags is None else bags, rows)
        mechanism = counter_for(self.epsilon, self.num_classes, bags)
        if isinstance(y, jax.ShapeDtypeStruct):
            zeros = jnp.zeros((mechanism.num_clusters, self.num_classes), jnp.int32)
            return first_state(train, zeros, bags, blank("label", "replace-one"))
        _check_not_the_labels(bags, np.asarray(y), self.num_classes)
        counts, ledger = alibi_parts.release(mechanism, noise_key, y, ledger, bags)
        return first_state(train, counts, bags, ledger)

    def find_bags(self, points: ArrayLike) -> np.ndarray:
        """Returns int[rows] of k-means clusters, as small as the noise allows.

        `points` is float[rows, columns] of public features with the strongest columns
        first, as the encoders "patches", "kernel" and "whiten" give.
        """
        points = np.asarray(points)
        if points.ndim != 2:
            raise DataError(
                f"Give points of shape [rows, columns]; got {points.shape}."
            )
        variance = noise_variance(self.epsilon)
        count = how_many(len(points), self.num_classes, variance)
        rng = np.random.default_rng(0)
        return features.cluster_strongest(rng, points, count, self.num_classes)

    def _usual_bags(self, x: chex.ArrayTree) -> np.ndarray:
        if not isinstance(x, np.ndarray | jax.Array):
            raise SettingsError(
                "Bags are found from one array of features. Give bags=, for example "
                "method.find_bags(points)."
            )
        flat = np.asarray(x).reshape(len(x), -1)
        with jax.ensure_compile_time_eval():
            return self.find_bags(features.featurizer("whiten").fit(flat)(flat))

    def step(
        self,
        state: AlibiOnCountsState,
        x: chex.ArrayTree,
        rows: jax.Array,
        *,
        prior_logits: jax.Array | None = None,
        prior_weight: ArrayLike = 1.0,
    ) -> tuple[AlibiOnCountsState, training.StepInfo]:
        """Trains on the batch `x`, which is `rows` of the features, as `Alibi.step` does.

        With a prior, first give the state all its logits by `with_predictions`.
        """
        alibi_parts.check_single(state.train)
        noise = counter_for(self.epsilon, self.num_classes)
        if state.ledger is not None:
            if lane_kinds(state.ledger)[0]:
                raise SettingsError("The lanes of this method must share one epsilon.")
            alibi_parts.check_paid(state.ledger, noise)
        training.check_rows(rows, len(state.bags))
        arrays = jax.tree.map(jnp.asarray, state._replace(ledger=None))
        arrays, info = parallel.step_on_any_mesh(
            lambda *batch: step(self.trainer, noise, *batch),
            arrays,
            x,
            jnp.asarray(rows),
            prior_logits,
            prior_weight,
        )
        return arrays._replace(ledger=state.ledger), info

    def logits(self, state: AlibiOnCountsState, x: chex.ArrayTree) -> jax.Array:
        """Returns the model's logits in evaluation mode."""
        return self.trainer.logits(state.train, x)


def _checked_bags(bags: ArrayLike, rows: int) -> np.ndarray:
    if isinstance(bags, jax.core.Tracer):
        raise SettingsError("init releases the counts, so it needs concrete bags.")
    bags = np.asarray(bags)
    is_whole = bags.shape == (rows,) and bags.dtype.kind in "iu"
    if not is_whole or bags.min() < 0 or bags.max() >= rows:
        raise DataError(
            f"Give a bag for each of the {rows} rows, as an integer below {rows}."
        )
    return bags.astype(np.int32)


def _check_not_the_labels(bags: np.ndarray, y: np.ndarray, num_classes: int) -> None:
    """Raises if the bags are the classes under other numbers, since the state holds them."""
    used = len(np.unique(bags))
    if not 1 < used <= num_classes or y.ndim != 1:
        return
    classes, places = np.unique(y, return_inverse=True)
    if used == len(classes) == len(np.unique(np.stack([bags, places]), axis=1).T):
        raise DataError(
            "These bags are the classes themselves, and would give every label away. "
            "Make them from the features alone, for example with find_bags."
        )


def alibi_on_counts(
    model: training.Model,
    optimizer: optax.GradientTransformation,
    *,
    epsilon: float,
    num_classes: int,
    ema_decay: float = 0.0,
    augment: Augment | None = None,
    mix: Mix | None = None,
    bfloat16: bool = False,
    axis_name: str | tuple[str, ...] | None = None,
) -> AlibiOnCounts:
    """Builds the trainable form of `cluster_counts`: any network, on noisy counts in bags.

    The guarantee is pure. This is a central method: whoever runs `init` sees the labels.
    At a small epsilon it learns more than `alibi` does, as the rows of a bag share one noise.
    The last five keywords are those of `training.Trainer`.

    >>> import labeldp_jax as ldp
    >>> x, y = ldp.data.read("digits").train
    >>> method = alibi_on_counts(ldp.models.MLP(10), optax.adamw(1e-3),
    ...                          epsilon=1.0, num_classes=10)
    >>> state = method.init(jax.random.key(0), ldp.secret_key(), x, y)
    >>> rows = jnp.arange(64)
    >>> state, info = jax.jit(method.step)(state, x[rows], rows)
    >>> print(state.guarantee())
    epsilon = 1, delta = 0 for each label (replace-one)
    """
    counter = counter_for(
        errors.positive("epsilon", epsilon),
        errors.integer("num_classes", num_classes, 2),
    )
    trainer = training.Trainer(
        training.as_module(model),
        optimizer,
        loss,
        ema_decay,
        augment,
        mix,
        bfloat16=bfloat16,
        axis_name=axis_name,
    )
    return AlibiOnCounts(trainer, counter.epsilon, counter.num_classes)
