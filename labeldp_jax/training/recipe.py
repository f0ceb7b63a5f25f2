"""The settings of a training run, and the trainer that they describe."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from labeldp_jax import augment, errors, options
from labeldp_jax.models import FastCNN
from labeldp_jax.randomness import named_key
from labeldp_jax.training import optimizers
from labeldp_jax.training.adapters import Model, as_module
from labeldp_jax.training.trainer import Loss, Trainer, decayed

# The fields that only the named optimisers read, with their defaults.
_OF_NAMED_OPTIMIZERS = {
    "learning_rate": options.Training.learning_rate,
    "weight_decay": options.Training.weight_decay,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(options.Training):
    """The hyperparameters for training a network: epochs, optimiser, augmentation and stopping.

    Attributes:
      epochs: The most passes over the rows.
      optimizer: "adamw", with a short warm-up and a cosine decay. Or "sgd", as in ALIBI's
        paper: Nesterov momentum 0.9, a warm-up over 15% of the steps, and a fifth of
        the rate after each 30%. Or "muon", for `FastCNN` alone, with a rate that falls
        linearly to 0; it keeps the last epoch unless there is a `patience`. Or any optax
        optimiser, which is used as it is, so that `learning_rate` and
        `weight_decay` cannot be set.
      batch_size: Rows a step. Each epoch drops its last, partial batch.
      learning_rate: The peak rate.
      weight_decay: For AdamW, decoupled and of parameters with two or more axes. For SGD,
        added to the gradient of all; for Muon, to that of the last layer.
      ema_decay: See `Trainer`.
      flip: Whether to mirror images at random.
      crop: The farthest that images are shifted at random, in pixels.
      mixup: Mixup's alpha; 0 turns it off.
      validation_fraction: The share of rows held out to choose the epoch.
      patience: Stop after this many epochs without a new best; 0 never stops.
      bfloat16: See `Trainer`.

    >>> Recipe(epochs=5, optimizer=optax.lion(1e-4)).describe()["optimizer"]
    'custom'
    """

    def __post_init__(self) -> None:
        if optimizers.is_optimizer(self.optimizer):
            defaults = _OF_NAMED_OPTIMIZERS.items()
            changed = [name for name, value in defaults if getattr(self, name) != value]
            optimizers.refuse_beside_own(changed)
        elif self.optimizer not in ("adamw", "sgd", "muon"):
            raise errors.SettingsError(
                "optimizer must be adamw, sgd or muon, or from Python an optax optimiser such "
                f"as optax.adam(1e-3); got {self.optimizer!r}."
            )
        checked = {
            "epochs": errors.integer("epochs", self.epochs, 1),
            "batch_size": errors.integer("batch_size", self.batch_size, 1),
            "learning_rate": errors.positive("learning_rate", self.learning_rate),
            "weight_decay": errors.non_negative("weight_decay", self.weight_decay),
            "ema_decay": errors.fraction("ema_decay", self.ema_decay),
            "bfloat16": bool(self.bfloat16),
            "flip": bool(self.flip),
            "crop": errors.integer("crop", self.crop, 0),
            "mixup": errors.non_negative("mixup", self.mixup),
            "validation_fraction": errors.fraction(
                "validation_fraction", self.validation_fraction
            ),
            "patience": errors.integer("patience", self.patience, 0),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @classmethod
    def checked(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Validates the `given` fields, and returns them as plain values."""
        recipe = cls(epochs=1).replace(**given)
        return {name: getattr(recipe, name) for name in given}

    def replace(self, **given: Any) -> "Recipe":
        """Returns a copy with the `given` fields.

        With one's own optimiser, the old rate and decay are dropped, and new ones refused.
        """
        if not isinstance(given.get("optimizer", self.optimizer), str):
            optimizers.refuse_beside_own(
                [n for n in _OF_NAMED_OPTIMIZERS if n in given]
            )
            given |= _OF_NAMED_OPTIMIZERS
        return dataclasses.replace(self, **given)

    def describe(self) -> dict[str, str | float | None]:
        """Returns the fields as JSON. One's own optimiser is "custom", with no rate or decay."""
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        if isinstance(self.optimizer, str):
            return fields
        return fields | {"optimizer": "custom"} | dict.fromkeys(_OF_NAMED_OPTIMIZERS)

    @property
    def keeps_last(self) -> bool:
        """Whether the last epoch is kept, as a noisy validation would only choose worse."""
        return self.optimizer == "muon" and not self.patience

    def check_model(self, model: Model) -> None:
        """Raises if the optimiser does not suit `model`."""
        parts = (model, *getattr(model, "__dict__", {}).values())  # It may wrap one.
        if self.optimizer == "muon" and not any(isinstance(p, FastCNN) for p in parts):
            raise errors.SettingsError(
                "The optimizer muon is for the model fast-cnn. Use adamw or sgd."
            )

    def steps_per_epoch(self, rows: int) -> int:
        """Returns the number of whole batches in `rows` rows, which is at least one."""
        return max(1, rows // self.batch_size)

    def batches(self, key: jax.Array, rows: np.ndarray, epoch: int) -> np.ndarray:
        """Returns int[steps, batch_size]: `rows` as `train` shuffles them in `epoch`, from 1."""
        seed = np.asarray(jax.random.bits(named_key(key, "batches"), (2,))).tolist()
        order = np.random.default_rng([*seed, epoch]).permutation(rows)
        steps = self.steps_per_epoch(len(rows))
        return order[: steps * self.batch_size].reshape(steps, -1)

    def _augment(self, key: jax.Array, x: jax.Array) -> jax.Array:
        if (self.flip or self.crop) and not jax.tree_util.all_leaves([x]):
            raise errors.SettingsError(
                "flip and crop take one array of images. For a pytree of features, give "
                "the Trainer an augment of your own."
            )
        flip_key, crop_key = jax.random.split(key)
        if self.flip:
            x = augment.random_flip(flip_key, x)
        if self.crop:
            x = augment.random_crop(crop_key, x, padding=self.crop)
        return x

    def _optimizer(self, steps: int, rows: int) -> optax.GradientTransformation:
        if not isinstance(self.optimizer, str):
            return self.optimizer
        peak = self.learning_rate
        if self.optimizer == "muon":
            rate = optax.linear_schedule(peak, 0.0, steps)
            return optimizers.muon(rate, min(self.batch_size, rows), self.weight_decay)
        if self.optimizer == "adamw":
            rate = optax.warmup_cosine_decay_schedule(0.0, peak, steps // 20, steps)
            return optax.adamw(rate, weight_decay=self.weight_decay, mask=decayed)

        def stepped(step: jax.Array) -> jax.Array:
            warming = jnp.minimum((step + 1) / (0.15 * steps), 1)
            return peak * warming * 0.2 ** jnp.floor(step / (0.3 * steps))

        return optax.chain(
            optax.add_decayed_weights(self.weight_decay),
            optax.sgd(stepped, 0.9, nesterov=True),
        )

    def trainer(self, model: Model, loss: Loss, rows: int) -> Trainer:
        """Returns a `Trainer` with these settings, scheduled for a run over `rows` rows."""
        self.check_model(model)
        optimizer = self._optimizer(self.epochs * self.steps_per_epoch(rows), rows)
        mix = functools.partial(augment.mixup, alpha=self.mixup) if self.mixup else None
        return Trainer(
            as_module(model),
            optimizer,
            loss,
            self.ema_decay,
            self._augment,
            mix,
            bfloat16=self.bfloat16,
        )
