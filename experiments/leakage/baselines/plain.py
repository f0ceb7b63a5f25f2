"""Ordinary training, compiled once for any number of models."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import labeldp_jax as ldp


@dataclasses.dataclass(frozen=True)
class Setup:
    """The network and the schedule that all defences share."""

    widths: tuple[int, ...]
    steps: int
    batch_size: int = 50
    learning_rate: float = 3e-3
    classes: int = 10

    @property
    def model(self) -> nn.Module:
        return ldp.models.MLP(self.classes, self.widths, dropout=0.0)

    def trainer(
        self, loss=optax.softmax_cross_entropy, model=None
    ) -> ldp.training.Trainer:
        rate = optax.cosine_decay_schedule(self.learning_rate, self.steps)
        return ldp.training.Trainer(model or self.model, optax.adam(rate), loss)

    def predictor(self, variables):
        """Returns the function from features to probabilities that an audit takes."""
        return lambda x: jax.nn.softmax(
            ldp.training.predict_logits(self.model, variables, x)
        )


@functools.partial(jax.jit, static_argnames=("setup", "model"))
def train(setup: Setup, key, x, targets, allowed=None, model=None):
    """Returns the variables after training on soft `targets` of the `allowed` rows."""
    trainer, (init_key, batch_key) = setup.trainer(model=model), jax.random.split(key)
    chances = None if allowed is None else allowed / allowed.sum()
    batches = jax.random.choice(
        batch_key, len(x), (setup.steps, setup.batch_size), p=chances
    )
    state, _ = jax.lax.scan(
        lambda state, rows: trainer.step(state, x[rows], targets[rows]),
        trainer.init(init_key, x[:2]),
        batches,
    )
    return state.average


def undefended(setup: Setup, key, x, y):
    """Returns the variables of a model with no defence."""
    return train(setup, key, x, jnp.eye(setup.classes)[y])
