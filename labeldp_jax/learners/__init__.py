"""Fits a predictor to public features and a release. Nothing here can reach a true label."""

from labeldp_jax.learners.base import (
    Context,
    Fitted,
    Json,
    Learner,
    Problem,
    Task,
    Validation,
)
from labeldp_jax.learners.choosing import Spec
from labeldp_jax.learners.head import HeadLearner
from labeldp_jax.learners.network import NetworkLearner
from labeldp_jax.learners.predictor import Mixture, Network
