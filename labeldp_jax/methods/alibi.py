"""ALIBI, Additive Laplace with Iterative Bayesian Inference (Malek et al., 2021).

1. Randomize, once: release o = one_hot(y) + Laplace noise, for each label y.
2. At each step, take the model's own prediction as the prior p(y = c), and infer the
   posterior p(y = c | o), in proportion to p(o | y = c) p(y = c).
3. Descend on the cross-entropy against that posterior.

`Alibi.init` is the first step and `Alibi.step` the other two. The gradient of that
cross-entropy is that of -log sum_c p(o | c) p(c), which is `mechanisms.marginal_loss`.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from labeldp_jax import accounting, array_ops, mechanisms, randomness, training
from labeldp_jax.accounting.ledger import charge
from labeldp_jax.errors import DataError, SettingsError
from labeldp_jax.labels.class_values import encode_labels
from labeldp_jax.private_labels import PrivateLabels
from labeldp_jax.runtime import hosts
from labeldp_jax.training.trainer import Augment, Mix


class AlibiState(NamedTuple):
    """The state of an `alibi` run: the train state, the noisy labels and their ledger.

    It holds no true label and no secret key.
    """

    train: training.TrainState
    release: jax.Array
    ledger: accounting.Ledger | None


@dataclasses.dataclass(frozen=True, eq=False)
class Alibi:
    """The method that `alibi` returns: `init` randomizes the labels, and `step` trains on them."""

    trainer: training.Trainer
    mechanism: mechanisms.Randomizer

    def init(
        self,
        key: jax.Array,
        noise_key: jax.Array,
        x: np.ndarray | jax.Array,
        y: np.ndarray | jax.Array,
        *,
        ledger: accounting.Ledger | None = None,
    ) -> AlibiState:
        """Randomizes the labels, once, and initialises the model.

        To train several models on one release, vmap over `key` alone.

        Args:
          key: The public key of weights, dropout and augmentation.
          noise_key: A fresh `secret_key()`. Any other key makes the run repeatable
            and marks the guarantee as not secret.
          x: The features. Their order is treated as public, like their values.
          y: The labels, from 0 to `num_classes - 1`.
          ledger: What these labels have cost so far, and any budget.
        """
        num_classes = self.mechanism.num_classes
        if len(x) != len(y) or len(y) == 0:
            raise DataError(f"Got {len(x)} rows of features and {len(y)} labels.")
        if any(isinstance(value, jax.core.Tracer) for value in (noise_key, x, y)):
            raise SettingsError(
                "init releases the labels, and under vmap or scan the ledger would "
                "count many releases as one. Pass it a concrete noise key and data."
            )
        hosts.check_alone("init")
        array_ops.check_features(x)
        y = encode_labels(y, num_classes)
        training.check_logits(self.trainer.model, x[:2], num_classes)
        ledger = ledger or accounting.Ledger("label", "replace-one")
        if ledger.protects != "label":
            raise SettingsError(f"ALIBI protects a label, not a {ledger.protects}.")

        randomness.check_public(key)

        # A release that continues a ledger must not repeat the noise of an earlier one.
        name = f"release after {ledger.entries}" if ledger.entries else "release"
        secret = randomness.is_secret(noise_key)
        ledger = charge(ledger, self.mechanism.event, secret_noise=secret)
        # The key and the labels are concrete, so even a vmap or a jit makes one release.
        with jax.ensure_compile_time_eval():
            release = jnp.asarray(
                PrivateLabels(y, noise_key).release(name, self.mechanism)
            )
        return AlibiState(jax.jit(self.trainer.init)(key, x[:2]), release, ledger)

    def step(
        self, state: AlibiState, x: jax.Array, rows: jax.Array
    ) -> tuple[AlibiState, training.StepInfo]:
        """Trains on the batch `x`, which is `rows` of the features given to `init`."""
        self._check_release(state.ledger)
        training.check_rows(rows, len(state.release))
        train, info = self.trainer.step(state.train, x, (state.release[rows], rows))
        return state._replace(train=train), info

    def logits(self, state: AlibiState, x: jax.Array) -> jax.Array:
        """Returns the model's logits in evaluation mode."""
        return self.trainer.logits(state.train, x)

    def _check_release(self, ledger: accounting.Ledger | None) -> None:
        """Raises if the ledger shows that another mechanism made the release."""
        if ledger is None:  # A checkpoint that holds no ledger states no guarantee.
            return
        events = [event for event, _ in ledger.entries]
        if self.mechanism.event not in events:
            raise SettingsError(
                f"This state's ledger holds {events}, and not the mechanism's "
                f"{self.mechanism.event}. Use the mechanism that made the release."
            )


def alibi(
    model: training.Model,
    optimizer: optax.GradientTransformation,
    mechanism: mechanisms.Randomizer,
    *,
    post_processing: str = "posterior",
    ema_decay: float = 0.0,
    augment: Augment | None = None,
    mix: Mix | None = None,
    bfloat16: bool = False,
) -> Alibi:
    """Builds ALIBI, which trains a model on labels that were each randomized once.

    ALIBI is Additive Laplace with Iterative Bayesian Inference (Malek et al., 2021). By
    default the target at each step is the posterior over the true class, given the
    noisy label and the model's own prediction. `mechanism` may be any `Randomizer`.

    `post_processing` is one of `mechanisms.POST_PROCESSINGS`; the other keywords
    are those of `training.Trainer`.

    >>> import labeldp_jax as ldp
    >>> x, y = ldp.data.read("digits").train
    >>> method = alibi(ldp.models.MLP(10), optax.adamw(1e-3),
    ...                ldp.mechanisms.Laplace(epsilon=2.0, num_classes=10))
    >>> state = method.init(jax.random.key(0), ldp.secret_key(), x, y)
    >>> rows = jnp.arange(64)
    >>> state, info = jax.jit(method.step)(state, x[rows], rows)
    >>> print(state.ledger.guarantee())
    epsilon = 2, delta = 0 for each label (replace-one)
    """
    mechanisms.checked_randomizer(mechanism)
    loss = mechanisms.release_loss(mechanism, post_processing)
    return Alibi(
        training.Trainer(
            training.as_module(model),
            optimizer,
            loss,
            ema_decay,
            augment,
            mix,
            bfloat16=bfloat16,
        ),
        mechanism,
    )
