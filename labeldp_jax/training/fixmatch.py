"""FixMatch (Sohn et al., 2020): learns from a few labels and many images without."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from labeldp_jax import errors
from labeldp_jax.runtime import devices
from labeldp_jax.training import forward, shapes
from labeldp_jax.training.adapters import Model, Variables, as_module
from labeldp_jax.training.trainer import StepInfo, Trainer, TrainState, decayed


class Views(NamedTuple):
    """One step's inputs: weak views of labelled rows, and both views of other rows."""

    labelled: jax.Array
    weak: jax.Array
    strong: jax.Array


def consistency_loss(weak: jax.Array, strong: jax.Array, threshold: float) -> jax.Array:
    """Returns each strong view's loss against its pseudo-label, where that is confident."""
    guess = jax.nn.softmax(jax.lax.stop_gradient(weak))
    losses = optax.softmax_cross_entropy_with_integer_labels(strong, guess.argmax(-1))
    return jnp.where(guess.max(-1) >= threshold, losses, 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FixMatch:
    """The settings and the pure training step of FixMatch, a semi-supervised method.

    FixMatch (Sohn et al., 2020) takes a confident prediction on a weakly augmented
    image as the label of a strongly augmented copy. The defaults are the paper's.

    Attributes:
      steps: The length of the run, over which the rate falls as cos(7 pi t / 16).
      batch_size: Labelled rows a step.
      unlabelled_batch_size: Rows without labels a step; 0 is supervised training.
      learning_rate: The first rate of SGD with Nesterov momentum 0.9.
      weight_decay: Added to the gradient of parameters with two or more axes.
      threshold: The confidence from which a guess serves as a label.
      ema_decay: The decay of the moving average of the weights, which predictions use.
      warm_ema: Whether that decay starts low, as a short run needs.
      bfloat16: See `Trainer`.
    """

    steps: int
    batch_size: int = 64
    unlabelled_batch_size: int = 448
    learning_rate: float = 0.03
    weight_decay: float = 5e-4
    threshold: float = 0.95
    ema_decay: float = 0.999
    warm_ema: bool = False
    bfloat16: bool = False

    def __post_init__(self) -> None:
        errors.integer("steps", self.steps, 1)
        errors.integer("batch_size", self.batch_size, 1)
        errors.integer("unlabelled_batch_size", self.unlabelled_batch_size, 0)
        errors.positive("learning_rate", self.learning_rate)
        errors.non_negative("weight_decay", self.weight_decay)
        errors.fraction("threshold", self.threshold)

    def trainer(self, model: Model) -> Trainer:
        """Returns a `Trainer` for `model`, whose `init` and `logits` go with `step`."""
        optimizer = optax.chain(
            optax.add_decayed_weights(self.weight_decay, decayed),
            optax.sgd(
                lambda t: (
                    self.learning_rate * jnp.cos(7 * jnp.pi / 16 * t / self.steps)
                ),
                momentum=0.9,
                nesterov=True,
            ),
        )
        return Trainer(
            as_module(model),
            optimizer,
            optax.softmax_cross_entropy_with_integer_labels,
            self.ema_decay,
            warm_ema=self.warm_ema,
            average_statistics=False,
            bfloat16=self.bfloat16,
        )

    def step(
        self, trainer: Trainer, state: TrainState, views: Views, labels: jax.Array
    ) -> tuple[TrainState, StepInfo]:
        """Takes one optimiser step on the supervised loss plus the consistency loss.

        `views` is a named tuple of three batches: `labelled`, the weak views of the
        rows with `labels`; and `weak` and `strong`, the two views of the unlabelled
        rows.
        """
        shapes.common_length("The labelled views and labels", (views.labelled, labels))
        if len(views.weak) or len(views.strong):
            shapes.common_length("The weak and strong views", views[1:])
        keys = jax.random.split(trainer.step_key(state), 3)

        def logits(variables: Variables) -> tuple[list[Any], Variables]:
            def apply(key: jax.Array, x: jax.Array) -> tuple[jax.Array, Variables]:
                return forward.train_logits(
                    trainer.model,
                    variables,
                    key,
                    devices.by_rows(x),
                    bfloat16=trainer.bfloat16,
                )

            if len(variables) > 1:  # Batch statistics are taken over all three views.
                joined, updated = apply(keys[0], jnp.concatenate(views))
                first = len(views.labelled)
                return jnp.split(joined, [first, first + len(views.weak)]), updated
            # Apart, the weak view needs no backward pass, and teachers can share it.
            return [
                apply(key, view)[0] if len(view) else None
                for key, view in zip(keys, views, strict=True)
            ], {}

        def objective(params: optax.Params) -> tuple[jax.Array, Variables]:
            (supervised, weak, strong), updated = logits(
                {**state.variables, "params": params}
            )
            loss = trainer.loss(supervised, labels).mean()
            if len(views.weak):
                loss += consistency_loss(weak, strong, self.threshold).mean()
            return loss, updated

        return trainer.descend(state, objective)
