"""Learns a reward for single items from preferences between pairs, with any learner."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import features, training
from labeldp_jax.learners import additive
from labeldp_jax.learners.additive.evidence import Slopes
from labeldp_jax.learners.additive.learner import evidence_of, rows_to_learn
from labeldp_jax.learners.base import Context, Fitted, Json, Task, Unseen, Validator
from labeldp_jax.learners.head import HeadLearner
from labeldp_jax.learners.network import NetworkLearner
from labeldp_jax.learners.predictor import PairNetwork
from labeldp_jax.models.additive import as_logits
from labeldp_jax.training import modes


def _items(pairs: np.ndarray) -> np.ndarray:
    return np.asarray(pairs).reshape(-1, *pairs.shape[2:])


class _Margins(NamedTuple):
    """Turns the `Evidence` of a pair's difference in reward into that of its two items."""

    of_leads: additive.Evidence
    width: int = 1

    @property
    def sizes(self) -> np.ndarray:
        return 2 * self.of_leads.sizes

    def __call__(self, outputs: np.ndarray) -> Slopes:
        slopes = self.of_leads(outputs[..., 1::2] - outputs[..., ::2])
        gradients = np.stack([-slopes.gradients, slopes.gradients], -1)
        curvatures = np.repeat(2 * slopes.curvatures, 2, -1)
        return Slopes(slopes.losses, gradients.reshape(outputs.shape), curvatures)


def _by_trees(
    learner: additive.AdditiveLearner, context: Context, task: Task, name: str
) -> Fitted:
    rows, judged = rows_to_learn(context, task, name)
    items = _items(task.x)
    sparse_x = (
        None
        if task.sparse_x is None
        else task.sparse_x.reshape((len(items), -1)).tocsr()
    )
    item_rows = (2 * rows[:, None] + np.arange(2)).ravel()
    evidence = _Margins(evidence_of(task, rows, 2))
    fitted = learner.learn(
        context, items, sparse_x, item_rows, evidence, judged=judged
    ).fitted
    assert fitted.unseen is not None
    return fitted._replace(
        held_out_logits=fitted.held_out_logits.reshape(-1, 2)[:judged],
        unseen=Unseen(
            fitted.unseen.rows[::2] // 2, fitted.unseen.logits.reshape(-1, 2)
        ),
    )


def _from_leads(leads: np.ndarray) -> np.ndarray:
    return np.pad(leads, ((0, 0), (1, 0)))


class _OfLeads(NamedTuple):
    """A `Validator` of the difference between two rewards, made from one that takes both."""

    judge: Validator

    @property
    def rows(self) -> np.ndarray:
        return self.judge.rows

    def score(self, logits: np.ndarray) -> dict[str, float]:
        return self.judge.score(_from_leads(logits))

    def report(self, logits: np.ndarray) -> Json | None:
        return self.judge.report(_from_leads(logits))

    def quality(self, logits: np.ndarray) -> Json | None:
        return self.judge.quality(_from_leads(logits))


def _by_head(learner: HeadLearner, context: Context, task: Task, name: str) -> Fitted:
    """Fits a linear reward, as a linear function of the difference between the two items."""
    of_differences = task._replace(
        x=task.x[:, 1] - task.x[:, 0],
        loss=lambda leads, targets: task.loss(as_logits(leads, 2), targets),
        validation=task.validation and _OfLeads(task.validation),
    )
    fitted = learner.fit(context, of_differences, name=name)
    return fitted._replace(held_out_logits=_from_leads(fitted.held_out_logits))


class _Paired(nn.Module):
    """Applies one network to both items."""

    item: nn.Module

    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        items = x.reshape(-1, *x.shape[2:])
        rewards = self.item(items, **modes.switches(self.item.__call__, train))
        return jnp.reshape(rewards, (-1, 2))


def _by_steps(
    learner: NetworkLearner, context: Context, task: Task, name: str
) -> Fitted:
    paired = dataclasses.replace(learner, model=_Paired(learner.model), num_classes=2)
    fitted = paired.fit(context, task, name=name)
    variables = {name: own["item"] for name, own in fitted.variables.items()}
    chosen = fitted.chosen | learner.describe()
    return fitted._replace(variables=variables, chosen=chosen)


@dataclasses.dataclass(frozen=True, eq=False)
class RewardLearner:
    """A `Learner` of preferences, [rows, 2, ...], that wraps a learner of one item's reward."""

    of_items: NetworkLearner | additive.AdditiveLearner

    @property
    def featurizer(self) -> features.ArrayFeaturizer:
        return self.of_items.featurizer

    @property
    def model(self) -> nn.Module:
        return self.of_items.model

    @property
    def recipe(self) -> training.Recipe:
        return self.of_items.recipe

    @property
    def reads_sparse(self) -> bool:
        return self.of_items.reads_sparse

    def encode(self, context: Context) -> tuple[features.Encoder, np.ndarray]:
        """Fits one encoder to the items of both sides."""
        of_items = dataclasses.replace(context, pool=_items(context.pool))
        encoder, x = self.of_items.encode(of_items)
        return encoder, np.asarray(x).reshape(-1, 2, *x.shape[1:])

    def fit(self, context: Context, task: Task, *, name: str = "checkpoint") -> Fitted:
        """The task's loss takes the two rewards for the logits of two classes."""
        learner = self.of_items
        if isinstance(learner, additive.AdditiveLearner):
            fitted = _by_trees(learner, context, task, name)
        elif isinstance(learner, HeadLearner):
            fitted = _by_head(learner, context, task, name)
        else:
            fitted = _by_steps(learner, context, task, name)
        return fitted._replace(predictor=PairNetwork)
