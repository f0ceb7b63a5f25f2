"""The settings of a training run, and the trainer that they describe."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax

from labeldp_jax import augment, errors
from labeldp_jax.training.adapters import Model, as_module
from labeldp_jax.training.trainer import Loss, Trainer, decayed


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train a network.

    Attributes:
      epochs: The most passes over the rows.
      optimizer: "adamw", with a short warm-up and a cosine decay. Or "sgd", as in ALIBI's
        paper: Nesterov momentum 0.9, a warm-up over 15% of the steps, and a fifth of
        the rate after each 30%.
      batch_size: Rows a step. Each epoch drops its last, partial batch.
      learning_rate: The peak rate.
      weight_decay: For AdamW, decoupled and of parameters with two or more axes. For SGD,
        added to the gradient of all.
      ema_decay: See `Trainer`.
      flip: Whether to mirror images at random.
      crop: The farthest that images are shifted at random, in pixels.
      mixup: Mixup's alpha; 0 turns it off.
      validation_fraction: The share of rows held out to choose the epoch.
      patience: Stop after this many epochs without a new best; 0 never stops.
      bfloat16: See `Trainer`.
    """

    epochs: int
    optimizer: str = "adamw"
    batch_size: int = 64
    learning_rate: float = 2e-3
    weight_decay: float = 0.05
    ema_decay: float = 0.998
    flip: bool = False
    crop: int = 0
    mixup: float = 0.0
    validation_fraction: float = 0.1
    patience: int = 0
    bfloat16: bool = False

    def __post_init__(self) -> None:
        if self.optimizer not in ("adamw", "sgd"):
            raise errors.SettingsError(
                f"optimizer must be adamw or sgd, got {self.optimizer!r}."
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

    def steps_per_epoch(self, rows: int) -> int:
        """Returns the number of whole batches, which is at least one."""
        return max(1, rows // self.batch_size)

    def _augment(self, key: jax.Array, x: jax.Array) -> jax.Array:
        flip_key, crop_key = jax.random.split(key)
        if self.flip:
            x = augment.random_flip(flip_key, x)
        if self.crop:
            x = augment.random_crop(crop_key, x, padding=self.crop)
        return x

    def _optimizer(self, steps: int) -> optax.GradientTransformation:
        peak = self.learning_rate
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
        """Returns the trainer for a run over `rows` rows."""
        optimizer = self._optimizer(self.epochs * self.steps_per_epoch(rows))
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
