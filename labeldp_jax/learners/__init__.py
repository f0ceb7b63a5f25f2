"""Learners, which fit a predictor to public features and a release, and never see a true label.

A learner is any object with `fit(key, x, targets)`. The methods take one as an argument.
"""

from labeldp_jax import training
from labeldp_jax.learners import additive
from labeldp_jax.learners.base import Features, Fitted, Learner, Predictor
from labeldp_jax.learners.linear_head import LinearLearner
from labeldp_jax.learners.minibatch import NetworkLearner
from labeldp_jax.learners.releases import targets_of
from labeldp_jax.learners.targets import Targets
from labeldp_jax.predictors.network import Mixture, Network

__all__ = [
    "Learner",
    "Predictor",
    "Targets",
    "linear",
    "network",
    "targets_of",
    "trees",
]


def linear() -> Learner[Fitted]:
    """Returns a learner of a linear head, which takes any `Targets`.

    It solves by L-BFGS, and chooses the strength of its prior from the release alone. It
    expects float[rows, columns] of centred, uncorrelated features with the strongest first,
    as the encoders "whiten", "kernel" and "patches" give.
    """
    return LinearLearner()


def trees() -> Learner[Fitted]:
    """Returns the learner of tables: boosted trees, blended with a sparse linear model.

    It takes the `Targets` of every method but `label_sums`.
    """
    return additive.AdditiveLearner()


def network(model: training.Model, recipe: training.Recipe) -> Learner[Fitted]:
    """Returns a learner that trains `model` on minibatches, and keeps the best epoch.

    It takes the `Targets` of labels that were each randomized, and not those of totals.
    """
    return NetworkLearner(model=training.as_module(model), recipe=recipe)
