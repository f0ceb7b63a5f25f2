"""Bradley-Terry reward models: a reward for each item, learnt from preferences between pairs."""

import dataclasses
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import models
from labeldp_jax.learners.additive.learner import AdditiveLearner, rows_to_learn
from labeldp_jax.learners.base import BuiltIn, Features, Fitted, Inputs
from labeldp_jax.learners.likelihoods import BagLikelihood, Slopes
from labeldp_jax.learners.linear_head import LinearLearner
from labeldp_jax.learners.minibatch import NetworkLearner
from labeldp_jax.learners.targets import RowTargets, Targets
from labeldp_jax.learners.validation import Validator
from labeldp_jax.predictors.models import as_logits
from labeldp_jax.predictors.network import PairNetwork
from labeldp_jax.training import modes


def items_of(pairs: np.ndarray) -> np.ndarray:
    """Returns [2 * rows, ...] from [rows, 2, ...]."""
    return np.asarray(pairs).reshape(-1, *pairs.shape[2:])


class _Margins(NamedTuple):
    """Turns the `BagLikelihood` of a pair's difference in reward into that of its two items."""

    of_leads: BagLikelihood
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
    learner: AdditiveLearner, key: jax.Array, x: Features, targets: RowTargets
) -> Fitted:
    rows, held_out = rows_to_learn(key, x.dense, targets)
    sparse_x = (
        None if x.sparse_x is None else x.sparse_x.reshape((2 * len(x), -1)).tocsr()
    )
    groups, weights = (
        None if v is None else v.repeat(2) for v in (x.groups, x.weights)
    )
    items = Features(items_of(x.dense), sparse_x, x.columns, groups, weights)
    item_rows = (2 * rows[:, None] + np.arange(2)).ravel()
    likelihood = _Margins(targets.likelihood_of(rows))
    fitted = learner.learn(key, items, item_rows, likelihood, 1, held_out)
    return dataclasses.replace(
        fitted, held_out_logits=fitted.held_out_logits.reshape(-1, 2)[:held_out]
    )


class _OfLeads(NamedTuple):
    """A `Validator` of the difference between two rewards, made from one that takes both."""

    of_both: Validator

    @property
    def rows(self) -> np.ndarray:
        return self.of_both.rows

    def losses(self, logits: np.ndarray) -> np.ndarray:
        return self.of_both.losses(as_logits(logits, 2))

    def score(self, logits: np.ndarray) -> dict[str, float]:
        return self.of_both.score(as_logits(logits, 2))


def _by_head(
    learner: LinearLearner, key: jax.Array, x: Features, targets: RowTargets
) -> Fitted:
    """Fits a linear reward, as a linear function of the difference between the two items."""
    of_differences = dataclasses.replace(
        targets,
        num_outputs=1,
        row_loss=lambda leads, values: targets.row_loss(as_logits(leads, 2), values),
        validation=targets.validation and _OfLeads(targets.validation),
    )
    fitted = learner.fit(key, x.dense[:, 1] - x.dense[:, 0], of_differences)
    logits = as_logits(fitted.held_out_logits, 2)
    return dataclasses.replace(fitted, held_out_logits=logits)


class _Paired(nn.Module):
    """Applies one network to both items."""

    item: nn.Module

    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        items = x.reshape(-1, *x.shape[2:])
        rewards = self.item(items, **modes.switches(self.item.__call__, train))
        return jnp.reshape(rewards, (-1, 2))


def _by_steps(
    learner: NetworkLearner, key: jax.Array, x: Features, targets: RowTargets
) -> Fitted:
    fitted = learner.replace(model=_Paired(learner.model)).fit(key, x, targets)
    return dataclasses.replace(
        fitted,
        model=learner.model,
        variables={name: paired["item"] for name, paired in fitted.variables.items()},
        chosen=fitted.chosen | {"model": models.describe(learner.model)},
    )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class RewardLearner(BuiltIn):
    """A `Learner` of preferences, [rows, 2, ...], that wraps a learner of one item's reward.

    The targets' loss takes a pair's two rewards for the logits of two classes.
    """

    takes: ClassVar = (RowTargets,)

    of_items: NetworkLearner | LinearLearner | AdditiveLearner

    def fit(self, key: jax.Array, x: Inputs, targets: Targets) -> Fitted:
        assert isinstance(targets, RowTargets)
        learner, x = self.of_items, Features.of(x)
        if isinstance(learner, AdditiveLearner):
            fitted = _by_trees(learner, key, x, targets)
        elif isinstance(learner, LinearLearner):
            fitted = _by_head(learner, key, x, targets)
        else:
            fitted = _by_steps(learner, key, x, targets)
        return dataclasses.replace(fitted, kind=PairNetwork)
