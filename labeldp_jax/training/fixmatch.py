"""FixMatch (Sohn et al., 2020): learns from a few labels and many images without."""

import dataclasses
import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from labeldp_jax import errors
from labeldp_jax.runtime import devices
from labeldp_jax.training import optimizers, parallel, shapes
from labeldp_jax.training.adapters import Model, Variables, as_module
from labeldp_jax.training.trainer import Figures, StepInfo, Trainer, TrainState, decayed


class Views(NamedTuple):
    """One step's inputs: weak views of labelled rows, and both views of other rows."""

    labelled: chex.ArrayTree
    weak: chex.ArrayTree
    strong: chex.ArrayTree


def consistency_loss(
    weak: jax.Array, strong: jax.Array, threshold: float
) -> tuple[jax.Array, jax.Array]:
    """Returns each strong view's loss against a confident pseudo-label, and which are so."""
    guess = jax.nn.softmax(jax.lax.stop_gradient(weak))
    losses = optax.softmax_cross_entropy_with_integer_labels(strong, guess.argmax(-1))
    is_confident = guess.max(-1) >= threshold
    return jnp.where(is_confident, losses, 0), is_confident


@dataclasses.dataclass(frozen=True, kw_only=True)
class FixMatch:
    """The settings and the pure training step of FixMatch, a semi-supervised method.

    FixMatch (Sohn et al., 2020) takes a confident prediction on a weakly augmented
    image as the label of a strongly augmented copy. The defaults are the paper's.

    Attributes:
      steps: The length of the run, over which the rate falls as cos(7 pi t / 16). Further
        steps change nothing.
      batch_size: Labelled rows a step.
      unlabelled_batch_size: Rows without labels a step; 0 is supervised training.
      learning_rate: The first rate of SGD with Nesterov momentum 0.9.
      weight_decay: Added to the gradient of parameters with two or more axes.
      threshold: The confidence from which a guess serves as a label.
      ema_decay: The decay of the moving average of the weights, which predictions use.
      warm_ema: Whether that decay starts low, as a short run needs.
      bfloat16: See `Trainer`.
      optimizer: Any of optax's, in place of that SGD. It is used as it is, so
        `learning_rate` and `weight_decay` cannot be set.
      axis_name: See `Trainer`. The batch sizes are those of all devices together.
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
    optimizer: optax.GradientTransformation | None = None
    axis_name: parallel.AxisName = None

    def __post_init__(self) -> None:
        errors.integer("steps", self.steps, 1)
        errors.integer("batch_size", self.batch_size, 1)
        errors.integer("unlabelled_batch_size", self.unlabelled_batch_size, 0)
        errors.positive("learning_rate", self.learning_rate)
        errors.non_negative("weight_decay", self.weight_decay)
        errors.fraction("threshold", self.threshold)
        parallel.names(self.axis_name)
        if self.optimizer is None:
            return
        if not optimizers.is_optimizer(self.optimizer):
            raise errors.SettingsError(
                "optimizer must be an optax optimiser such as optax.adam(1e-3); "
                f"got {self.optimizer!r}."
            )
        unused = ("learning_rate", "weight_decay")
        optimizers.refuse_beside_own(
            [name for name in unused if getattr(self, name) != getattr(FixMatch, name)]
        )

    def _sgd(self) -> optax.GradientTransformation:
        def rate(step: jax.Array) -> jax.Array:
            step = jnp.minimum(step, self.steps)  # Later, the cosine turns negative.
            return self.learning_rate * jnp.cos(7 * jnp.pi / 16 * step / self.steps)

        return optax.chain(
            optax.add_decayed_weights(self.weight_decay, decayed),
            optax.sgd(rate, momentum=0.9, nesterov=True),
        )

    def trainer(self, model: Model) -> Trainer:
        """Returns a `Trainer` for `model`, whose `init` and `logits` go with `step`."""
        return Trainer(
            as_module(model),
            self.optimizer or self._sgd(),
            optax.softmax_cross_entropy_with_integer_labels,
            self.ema_decay,
            warm_ema=self.warm_ema,
            average_statistics=False,
            bfloat16=self.bfloat16,
            axis_name=self.axis_name,
        )

    def step(
        self,
        trainer: Trainer,
        state: TrainState,
        views: tuple[chex.ArrayTree, chex.ArrayTree, chex.ArrayTree],
        labels: jax.Array,
    ) -> tuple[TrainState, StepInfo]:
        """Takes one optimiser step on the supervised loss plus the consistency loss.

        `views` is a tuple of three batches: the weak views of the rows with `labels`,
        and the weak and the strong views of the unlabelled rows. If there are such
        rows, `info.figures["confident"]` is the share of them that got a pseudo-label.
        After `steps` steps, the state is returned as it is.
        """
        if not isinstance(views, tuple | list) or len(views) != 3:
            raise errors.DataError(
                "views must be a tuple of three batches: (labelled, weak, strong)."
            )
        if self.axis_name not in (None, trainer.axis_name):
            raise errors.SettingsError(
                f"This FixMatch has axis_name={self.axis_name!r} and the trainer has "
                f"{trainer.axis_name!r}. Use the one that its method trainer returns."
            )
        views = Views(*views)
        shapes.common_length("The labelled views and labels", (views.labelled, labels))
        if any(shapes.lengths(views[1:])):
            shapes.common_length("The weak and strong views", views[1:])
        step = functools.partial(self._step, trainer)
        return parallel.step_on_any_mesh(step, state, views, labels)

    def _step(
        self, trainer: Trainer, state: TrainState, views: Views, labels: jax.Array
    ) -> tuple[TrainState, StepInfo]:
        own_key = parallel.own_key(trainer.step_key(state), trainer.axis_name)
        keys = jax.random.split(own_key, 3)
        sizes = [*map(shapes.count_rows_or_zero, views)]
        labelled, unlabelled, _ = sizes

        def logits(variables: Variables) -> tuple[list[Any], Variables]:
            def apply(key: jax.Array, x: chex.ArrayTree) -> tuple[jax.Array, Variables]:
                return trainer.train_logits(variables, key, devices.by_rows(x))

            if len(variables) > 1:  # Batch statistics are taken over all three views.
                x = jax.tree.map(lambda *parts: jnp.concatenate(parts), *views)
                joined, updated = apply(keys[0], x)
                return jnp.split(joined, [labelled, labelled + unlabelled]), updated
            # Apart, the weak view needs no backward pass, and teachers can share it.
            return [
                apply(key, view)[0] if size else None
                for key, view, size in zip(keys, views, sizes, strict=True)
            ], {}

        def objective(params: optax.Params) -> tuple[jax.Array, Variables, Figures]:
            variables = {**state.variables, "params": params}
            (supervised, weak, strong), updated = logits(variables)
            loss = trainer.loss(supervised, labels).mean()
            if not unlabelled:
                return loss, updated, {}
            losses, is_confident = consistency_loss(weak, strong, self.threshold)
            return loss + losses.mean(), updated, {"confident": is_confident.mean()}

        after, info = trainer.descend(state, objective)
        choose = functools.partial(jnp.where, state.step < self.steps)
        return jax.tree.map(choose, after, state), info
