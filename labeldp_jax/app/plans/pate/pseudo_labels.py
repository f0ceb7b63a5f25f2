"""A network that learns the pool's images from another model's surest predictions.

A short run of FixMatch from a few noisy answers would confirm its own first guesses. Here the
pseudo-labels are fixed for a round, and the first are those of a linear head. Only the public
pool and the answers are read, so it spends nothing.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import special

from labeldp_jax import array_ops, models, training
from labeldp_jax.app.plans.base import Context
from labeldp_jax.app.plans.pate import protocol, views
from labeldp_jax.app.plans.pipeline import Pipeline
from labeldp_jax.learners import Network
from labeldp_jax.methods.alibi_learner import RoundProgress

# Of the pool, in each round. They add up to 1, so an epoch of each costs one of the pool.
_SHARES = (0.4, 0.6)
_LATER_RATE = 2 / 3
_PSEUDO_COUNT = 30  # Of each class, since the frequencies of a few answers are noisy.


def surest(logits: np.ndarray, answers: np.ndarray, share: float) -> np.ndarray:
    """Returns int[n, 2] of rows and their pseudo-labels, for `share` of [rows, classes] of logits.

    Each class takes the rows where it is likeliest, as many as its frequency in `answers`
    calls for. So a class that the model neglects keeps its size.

    >>> surest(np.array([[9, 0], [3, 0], [1, 0], [5, 0]]), np.array([0, 1]), 0.5).tolist()
    [[0, 0], [2, 1]]
    """
    rows, num_classes = logits.shape
    counts = np.bincount(answers, minlength=num_classes) + _PSEUDO_COUNT
    quotas = np.ceil(share * rows * counts / counts.sum()).astype(int)
    surprise = -special.log_softmax(logits.astype(float), axis=-1)
    ranked = np.argsort(surprise, axis=0, kind="stable")
    places, labels = np.nonzero(np.arange(rows)[:, None] < quotas)
    return np.column_stack([ranked[places, labels], labels])


def _train_round(
    context: Context,
    network: Network,
    recipe: training.Recipe,
    viewer: views.Views,
    examples: np.ndarray,
    name: str,
    number: int,
) -> tuple[Network, training.History]:
    """Trains on int[n, 2] of rows and labels, from the network's variables if it has any."""
    encoder, key = network.encoder, context.public_key(name)

    def augment(key: jax.Array, images: jax.Array) -> jax.Array:
        # Strong views alone would skew the batch statistics that predictions use.
        weak_key, strong_key = jax.random.split(key)
        half = len(images) // 2
        weak = viewer.weak(weak_key, images[:half])
        strong = viewer.strong(strong_key, images[half:])
        arrays = jax.tree.map(jnp.asarray, encoder.arrays)
        return encoder.traced(arrays, jnp.concatenate([weak, strong]))

    rows, labels = examples.T
    loss = optax.softmax_cross_entropy_with_integer_labels
    trainer = recipe.trainer(network.module, loss, len(rows))
    trainer = dataclasses.replace(trainer, augment=augment)
    state = jax.jit(trainer.init)(key, encoder(np.asarray(context.pool[:2])))
    if network.variables:
        state = state.starting_from(network.variables)
    before = (number - 1) * recipe.epochs
    steps = recipe.epochs * recipe.steps_per_epoch(len(rows))
    title = f"round {number}/{len(_SHARES)}"
    trained = training.train(
        trainer,
        recipe,
        key,
        array_ops.take(context.pool, rows),
        labels.astype(np.int32),
        rows=np.arange(len(rows)),
        state=state,
        workspace=context.store,
        name=name,
        progress=RoundProgress(context.progress, title, before, 0, steps),
    )
    history = [e | {"epoch": e["epoch"] + before} for e in trained.history]
    return dataclasses.replace(network, variables=trained.variables), history


def train(
    context: Context,
    pipeline: Pipeline,
    viewer: views.Views,
    head: protocol.Student,
    head_logits: np.ndarray,
    answered: tuple[np.ndarray, np.ndarray],
    name: str,
) -> protocol.Student:
    """Trains the pipeline's network in rounds, each on the surest guesses of the last model.

    Args:
      head_logits: [rows, classes]: its predictions for the pool.
      answered: The rows of the pool that have an answer, and the answers. They are in
        every round.
    """
    network = Network(pipeline.featurizer.fit(context.pool), pipeline.model, {})
    recipe = pipeline.recipe
    history: training.History = []
    for number, share in enumerate(_SHARES, 1):

        def choose(last: Network = network, share: float = share) -> np.ndarray:
            logits = last.logits(context.pool) if last.variables else head_logits
            guesses = surest(logits, answered[1], share)
            is_open = ~np.isin(guesses[:, 0], answered[0])
            return np.concatenate([guesses[is_open], np.column_stack(answered)])

        own = f"{name}-round-{number}"
        examples = context.store.once(f"{own}-labels", choose)
        network, epochs = _train_round(
            context, network, recipe, viewer, examples, own, number
        )
        history += epochs
        recipe = recipe.replace(learning_rate=_LATER_RATE * recipe.learning_rate)
    chosen = {
        "encoder": network.encoder.kind,
        "model": models.describe(network.module),
        "recipe": pipeline.recipe.describe(),
        "epoch": history[-1]["epoch"],
        "pseudo_labels": {"shares": [*_SHARES], "first_from": head.chosen},
    }
    return protocol.Student(network, chosen, history)
