"""PATE's stages as plain functions, which `fit` and `methods.pate` both run.

None keeps an account: their callers pay.
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import errors, mechanisms, randomness, training
from labeldp_jax.base import Progress, Store
from labeldp_jax.mechanisms.aggregators import StudentView


def shuffle(rows: np.ndarray, noise_key: jax.Array) -> np.ndarray:
    """Returns `rows` in a secret order.

    If rows come sorted by their features, replacing a record can move them all. Under
    a secret shuffle the shards have the same law in any order, and one teacher changes.
    """
    return rows[randomness.permutation(noise_key, len(rows))]


def cut(order: np.ndarray, teachers: int) -> np.ndarray:
    """Returns [teachers, shard] of disjoint rows; the remainder is unused."""
    return order[: len(order) // teachers * teachers].reshape(teachers, -1)


def check_logits(logits: jax.Array, rows: int, num_classes: int) -> None:
    """Raises unless there is one for each row and class."""
    if logits.shape != (rows, num_classes):
        raise errors.SettingsError(
            f"A teacher or student must return logits of shape {(rows, num_classes)} "
            f"for this batch, but returns {logits.shape}."
        )


def vote(
    teacher: training.Member,
    key: jax.Array,
    own: chex.ArrayTree,
    asked: np.ndarray,
    num_classes: int,
    shared: chex.ArrayTree = None,
    workspace: Store | None = None,
    progress: Progress | None = None,
) -> np.ndarray:
    """Trains a teacher on each shard of `own`, and counts their votes on `asked`."""

    def one_vote(state: chex.ArrayTree, x: jax.Array) -> jax.Array:
        logits = teacher.output(state, x)
        check_logits(logits, len(x), num_classes)
        return mechanisms.cast_votes(logits)

    predictions = training.train_ensemble(
        teacher._replace(output=one_vote),
        key,
        own,
        asked,
        shared=shared,
        workspace=workspace,
        progress=progress,
    )
    return np.asarray(mechanisms.count_votes(predictions, num_classes))


def check_aggregator(
    aggregator: mechanisms.Aggregator, teachers: int, num_classes: int
) -> None:
    """Raises unless `aggregator` can be priced, and fits such votes."""
    needs_view = isinstance(aggregator, mechanisms.InteractiveGNMax)
    mechanisms.check_aggregator(aggregator, None if needs_view else num_classes)
    if (built_for := getattr(aggregator, "num_teachers", teachers)) != teachers:
        raise errors.SettingsError(
            f"The aggregator is for {built_for} teachers, but there are {teachers}."
        )


def answer(
    aggregator: mechanisms.Aggregator,
    noise_key: jax.Array,
    votes: jax.Array,
    view: StudentView | None,
    most: int | jax.Array,
) -> mechanisms.Answers:
    """Answers rows of votes until the teachers have answered `most`, and drops the rest."""
    if isinstance(aggregator, mechanisms.InteractiveGNMax):
        if view is None:
            raise errors.SettingsError(
                "Interactive-GNMax needs aggregator.view(probabilities, num_teachers)."
            )
        return aggregator.aggregate(noise_key, votes, view).capped(most)
    if view is not None:
        raise errors.SettingsError("Only Interactive-GNMax takes the student's view.")
    labels, from_teachers = aggregator.aggregate(noise_key, votes)
    # A label that is not marked in from_teachers would not be charged, so it is dropped.
    labels = jnp.where(from_teachers, labels, mechanisms.NO_ANSWER)
    return mechanisms.Answers(labels, from_teachers).capped(most)


def answered(
    queries: np.ndarray, labels: np.ndarray, num_classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns what a student learns from: the queries that have a label, and the labels."""
    if labels.min() < mechanisms.NO_ANSWER or labels.max() >= num_classes:
        raise errors.SettingsError(
            f"The aggregator must answer with NO_ANSWER or one of {num_classes} classes."
        )
    known = labels != mechanisms.NO_ANSWER
    return queries[known], labels[known]
