"""Teachers' votes, and what every aggregator of them provides.

`votes` is int[queries, classes], or int[classes] for one query. Every teacher casts one
vote a query, so a neighbour moves at most one vote in each row.
"""

import dataclasses
import inspect
import math
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from labeldp_jax import errors
from labeldp_jax.accounting.events import Charges, charges_of
from labeldp_jax.runtime import devices

NO_ANSWER = -1


class Answers(NamedTuple):
    """The noisy answers that an aggregator of teachers' votes gives to some queries.

    Attributes:
      labels: A class for each query, or `NO_ANSWER`.
      from_teachers: Which queries the teachers answered.
    """

    labels: jax.Array | np.ndarray
    from_teachers: jax.Array | np.ndarray

    def capped(self, most: int | jax.Array) -> "Answers":
        """Returns what is released if querying stops after `most` answers by the teachers."""
        so_far = self.from_teachers.cumsum().reshape(self.from_teachers.shape)
        asked = so_far - self.from_teachers < most
        return Answers(
            jnp.where(asked, self.labels, NO_ANSWER), self.from_teachers & asked
        )


@runtime_checkable
class Aggregator(Protocol):
    """The protocol of an aggregator, which turns teachers' vote counts into noisy answers.

    Any object with these two methods will do.

    >>> from labeldp_jax import accounting, randomness
    >>> class NoisyArgmax:
    ...     def aggregate(self, key, votes):
    ...         noisy = votes + 40 * randomness.normal(key, votes.shape)
    ...         return Answers(noisy.argmax(-1), jnp.ones(votes.shape[:-1], bool))
    ...     def charges(self, queries, answers):
    ...         return [(accounting.GaussianEvent(40, 2**0.5), queries)]
    >>> isinstance(NoisyArgmax(), Aggregator)
    True
    """

    def aggregate(self, key: jax.Array, votes: jax.Array) -> Answers:
        """Answers each row of int[queries, classes] independently, with fresh noise.

        It must be pure.
        """

    def charges(self, queries: int, answers: int) -> Charges:
        """Returns the privacy cost of `queries` queries, of which `answers` are answered.

        The cost is a list of (event, count) pairs, which must hold when one vote moves
        in every row. Whether a query is answered is released too, so that cost belongs
        with `queries`. Charge `answers` only for a later step with noise of its own.
        """


def check_aggregator(
    aggregator: object, num_classes: int | None = None, *, needs_noise: bool = True
) -> None:
    """Raises unless `aggregator` follows the `Aggregator` protocol. It draws no noise.

    >>> check_aggregator("gnmax")  # doctest: +IGNORE_EXCEPTION_DETAIL
    Traceback (most recent call last):
    SettingsError: An aggregator is an object with methods aggregate and charges.

    Args:
      num_classes: If given, `aggregate(key, votes)` is also traced, to check what it returns.
      needs_noise: Whether that must use its key. An audit finds out for itself.
    """
    if not isinstance(aggregator, Aggregator) or isinstance(aggregator, type):
        raise errors.SettingsError(
            "An aggregator is an object with methods aggregate(key, votes) and "
            f"charges(queries, answers); got {aggregator!r}."
        )
    name = type(aggregator).__name__
    if not charges_of(aggregator, 1, 1):
        raise errors.SettingsError(f"{name}.charges must state a cost for an answer.")
    if num_classes is None:
        return
    queries = num_classes + 1  # So that the two axes cannot be mistaken.
    votes = jax.ShapeDtypeStruct((queries, num_classes), jnp.int32)
    try:
        traced, answers = jax.make_jaxpr(
            lambda *arguments: aggregator.aggregate(*arguments), return_shape=True
        )(jax.random.key(0), votes)
    except TypeError as error:
        cause = str(error).partition("\n")[0]
        raise errors.SettingsError(
            f"{name}.aggregate(key, votes) must work under jax.jit: {cause}"
        ) from error
    if not (
        isinstance(answers, Answers)
        and np.shape(answers.labels) == np.shape(answers.from_teachers) == (queries,)
        and jnp.issubdtype(answers.labels.dtype, jnp.signedinteger)
        and answers.from_teachers.dtype == bool
    ):
        raise errors.SettingsError(
            f"{name}.aggregate must return Answers(int[queries], bool[queries])."
        )
    key = traced.jaxpr.invars[0]
    is_used = any(value is key for step in traced.eqns for value in step.invars)
    if needs_noise and not is_used:
        raise errors.SettingsError(
            f"{name}.aggregate must draw its noise from its key. Under jit, any other "
            "generator gives every query the same noise."
        )


def check_teachers(aggregator: Aggregator, teachers: int) -> None:
    """Raises if the aggregator was built for another number of teachers."""
    if (built_for := getattr(aggregator, "num_teachers", teachers)) != teachers:
        raise errors.SettingsError(
            f"The aggregator is for {built_for} teachers, but there are {teachers}."
        )


def describe_aggregator(aggregator: object) -> dict[str, str | float | None]:
    """Returns the name of an aggregator's class and its public numeric fields, for JSON.

    >>> from labeldp_jax.mechanisms import GNMax
    >>> describe_aggregator(GNMax(sigma=40))
    {'name': 'GNMax', 'sigma': 40.0}
    """
    if dataclasses.is_dataclass(aggregator):
        names = [field.name for field in dataclasses.fields(aggregator)]
    else:
        names = [
            name
            for name in dir(aggregator)
            if not isinstance(inspect.getattr_static(aggregator, name, None), property)
        ]
    described: dict[str, str | float | None] = {"name": type(aggregator).__name__}
    for name in names:
        if name.startswith("_") or name in described:
            continue
        value = getattr(aggregator, name, None)
        if isinstance(value, np.generic | np.ndarray | jax.Array) and not value.shape:
            is_key = devices.is_key(value)
            value = value if is_key else value.item()
        if value is None or isinstance(value, int):
            described[name] = value
        elif isinstance(value, float):
            described[name] = value if math.isfinite(value) else str(value)
    return described


def cast_votes(logits: ArrayLike) -> jax.Array:
    """Turns a teacher's logits into its votes: the class with the largest logit in each row.

    `logits` is [..., classes]. A tie goes to the first class, and a NaN never wins. A
    row that is all NaN votes for the first class.

    >>> cast_votes(jnp.array([[0.1, 0.9], [0.5, jnp.nan]])).tolist()
    [1, 0]
    """
    logits = jnp.asarray(logits)
    if not logits.ndim or not logits.shape[-1] or jnp.iscomplexobj(logits):
        raise errors.DataError(
            "Logits must be real numbers of shape [..., classes], "
            f"got {logits.dtype}{list(logits.shape)}."
        )
    return jnp.where(jnp.isnan(logits), -jnp.inf, logits).argmax(-1).astype(jnp.int32)


def count_votes(predictions: ArrayLike, num_classes: int) -> np.ndarray | jax.Array:
    """Counts the teachers' votes for each class, and returns int[queries, classes].

    `predictions` is int[teachers, queries] of class positions. One that is out of range
    is an error. Under jit, vmap or scan, where it cannot be seen, it counts for no
    class. Outside them the result is a NumPy array.

    >>> count_votes([[0, 2], [0, 1], [1, 1]], 3).tolist()
    [[2, 1, 0], [0, 2, 1]]
    """
    num_classes = errors.integer("num_classes", num_classes, 1)
    expected = f"Predictions must be [teachers, queries] of integers from 0 to {num_classes - 1}"
    predicted = _as_array(predictions)
    if predicted.ndim != 2 or not predicted.size or predicted.dtype.kind not in "iu":
        raise errors.DataError(
            f"{expected}, got {predicted.dtype}{list(predicted.shape)}."
        )
    queries = np.arange(predicted.shape[1])
    shape = (len(queries), num_classes)
    if isinstance(predicted, jax.Array):
        positions = predicted.astype(int)
        # A negative index would wrap around, so it is moved out of range.
        positions = jnp.where(positions < 0, num_classes, positions)
        return jnp.zeros(shape, jnp.int32).at[queries, positions].add(1, mode="drop")
    if predicted.min() < 0 or predicted.max() >= num_classes:
        raise errors.DataError(f"{expected}.")
    votes = np.zeros(shape, np.int32)
    for row in predicted:
        votes[queries, row] += 1
    return votes


def _as_array(values: ArrayLike) -> np.ndarray | jax.Array:
    """Returns a NumPy array, unless the values are being traced."""
    try:
        return np.asarray(values)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(values)


def as_votes(votes: ArrayLike) -> jax.Array:
    """Returns `votes` as int32, which no noise overflows, if they have the right form."""
    counts = jnp.asarray(votes)
    if (
        counts.ndim not in (1, 2)
        or not counts.shape[-1]
        or counts.dtype.kind not in "iu"
    ):
        raise errors.DataError(
            "Votes must be integer counts of shape [queries, classes] or [classes], got "
            f"{counts.dtype}{list(counts.shape)}. count_votes makes them from predictions."
        )
    return counts.astype(jnp.int32)
