"""What ALIBI on labels and on counts share: the one release, its checks, and a given prior."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from labeldp_jax import accounting, array_ops, errors, mechanisms, randomness, training
from labeldp_jax.accounting.ledger import charge
from labeldp_jax.errors import DataError, SettingsError
from labeldp_jax.labels.class_values import encode_labels
from labeldp_jax.methods import sweeps
from labeldp_jax.methods.state import compiled_init
from labeldp_jax.private_labels import PrivateLabels
from labeldp_jax.runtime import hosts

_HANDOVER_SHARE = 2 / 3


def handover(steps: int) -> optax.Schedule:
    """Returns the `prior_weight` at each step of a run that has `steps` of them.

    It falls from 1 to 0 over the first two thirds, so the posterior starts from the given
    prior and ends with the network's own predictions.

    >>> [float(handover(300)(step)) for step in (0, 100, 250)]
    [1.0, 0.5, 0.0]
    """
    steps = errors.integer("steps", steps, 1)
    return optax.linear_schedule(1.0, 0.0, max(1, round(_HANDOVER_SHARE * steps)))


def blend(logits: jax.Array, prior_logits: jax.Array, weights: jax.Array) -> jax.Array:
    """Returns the logits of the weighted geometric mean of two predictions."""
    # A prior may rule a class out, which must not outlast its weight.
    return (1 - weights) * logits + jnp.where(weights > 0, weights * prior_logits, 0)


def check_prior(prior_logits: ArrayLike, shape: tuple[int, ...]) -> None:
    """Raises unless a prior has logits for each row and class, or for each class."""
    if np.shape(prior_logits) not in (shape, shape[1:]):
        raise SettingsError(
            f"The prior must return logits of shape {shape} or {shape[1:]}, but returns "
            f"{np.shape(prior_logits)}."
        )


def prior_of_rows(
    prior_logits: ArrayLike | None, weight: ArrayLike, shape: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """Returns the logits [rows, classes] and the weights [rows, 1] that `blend` takes."""
    if prior_logits is None:
        prior_logits, weight = jnp.zeros(shape[1:], jnp.float32), 0.0
    check_prior(prior_logits, shape)
    is_known = not isinstance(weight, jax.core.Tracer)
    if np.ndim(weight) or (is_known and not 0 <= float(np.asarray(weight)) <= 1):
        raise SettingsError(f"prior_weight is one number from 0 to 1, got {weight}.")
    weights = jnp.full((shape[0], 1), weight, jnp.float32)
    return jnp.broadcast_to(prior_logits, shape), weights


def nan_unless_in_range(rows: jax.Array, count: int) -> jax.Array:
    """Returns 1, or NaN if a row number is not below `count`, where `jit` allows no error."""
    return jnp.where(jnp.all((rows >= 0) & (rows < count)), 1.0, jnp.nan)


def guarantee(
    ledger: accounting.Ledger | None, delta: float | None
) -> accounting.Guarantee:
    """Returns the guarantee of a state's ledger, or raises if it records no release."""
    if ledger is None or not ledger.entries:
        raise SettingsError(
            "This state's ledger records no release, so it states no guarantee."
        )
    return ledger.guarantee(delta)


def _first_rows(features: np.ndarray | jax.ShapeDtypeStruct) -> chex.ArrayTree:
    """Checks one array of features, and returns two rows of it; of a mere shape, zeros."""
    if isinstance(features, jax.ShapeDtypeStruct):
        return training.example_batch(features)
    array_ops.check_features(features)
    return np.asarray(features)[[0, min(1, len(features) - 1)]]


def first_train_state(
    trainer: training.Trainer,
    num_classes: int,
    key: jax.Array,
    noise_key: jax.Array,
    x: chex.ArrayTree,
    y: np.ndarray | jax.Array | jax.ShapeDtypeStruct,
) -> tuple[training.TrainState, int]:
    """Checks the arguments of an `init`, and returns the train state and the number of rows."""
    data = jax.tree.leaves((noise_key, x, y))
    if any(isinstance(value, jax.core.Tracer) for value in data):
        raise SettingsError(
            "init releases the labels, and under vmap or scan the ledger would "
            "count many releases as one. Pass it a concrete noise key and data."
        )
    rows = training.count_rows(x)
    if np.shape(y)[:1] != (rows,):
        raise DataError(
            f"Got {rows} rows of features and labels of shape {np.shape(y)}."
        )
    batch = jax.tree.map(_first_rows, x)
    training.check_logits(trainer.model, batch, num_classes)
    randomness.check_public(key)
    return compiled_init(trainer)(key, batch), rows


def release(
    mechanism: mechanisms.Randomizer | mechanisms.Totals,
    noise_key: jax.Array,
    y: np.ndarray | jax.Array,
    ledger: accounting.Ledger | None,
    *public: np.ndarray,
    kind: str | None = None,
) -> tuple[jax.Array, accounting.Ledger]:
    """Returns the release of all labels, and the ledger that has paid for it.

    Args:
      public: The mechanism's further inputs.
      kind: What tells this run's settings from those of other lanes; see `charge`.
    """
    hosts.check_alone("init")
    y = encode_labels(y, mechanism.num_classes)
    ledger = ledger or accounting.Ledger("label", "replace-one")
    if ledger.protects != "label":
        raise SettingsError(f"ALIBI protects a label, not a {ledger.protects}.")
    event, secret = mechanism.event, randomness.is_secret(noise_key)
    charge(ledger, event, secret_noise=secret)  # A budget refuses before the draw.
    # A release that continues a ledger must not repeat the noise of an earlier one.
    name = f"release after {ledger.entries}" if ledger.entries else "release"
    # The key and the labels are concrete, so even a vmap or a jit makes one release.
    with jax.ensure_compile_time_eval():
        noisy = PrivateLabels(y, noise_key).release(name, mechanism, None, *public)
        released, run = jnp.asarray(noisy), sweeps.run_mark(noise_key, noisy, *public)
    return released, charge(ledger, event, secret_noise=secret, run=run, kind=kind)


def check_single(train: training.TrainState) -> None:
    """Raises if a state has lanes."""
    if np.ndim(train.step):
        raise SettingsError("This state is a stack; step it under vmap or pmap.")


def check_paid(ledger: accounting.Ledger, mechanism: mechanisms.Mechanism) -> None:
    """Raises unless the ledger records a release by `mechanism`."""
    events = [event for event, _ in ledger.entries]
    if not events:
        raise SettingsError("This state is a template; restore a checkpoint into it.")
    if mechanism.event not in events:
        raise SettingsError(
            f"This state's ledger holds {events}, and not the mechanism's "
            f"{mechanism.event}. Use the mechanism that made the release."
        )
