"""General training tools for any model and loss. They add no noise, and account for none."""

from labeldp_jax.base import Progress, Store
from labeldp_jax.training import members, parallel
from labeldp_jax.training.adapters import Model, Variables, as_module, own_form
from labeldp_jax.training.ensemble import train_ensemble
from labeldp_jax.training.fixmatch import FixMatch
from labeldp_jax.training.forward import (
    abstract_variables,
    check_logits,
    eval_logits,
    predict_logits,
)
from labeldp_jax.training.linear import LinearSolver, linear_logits, linear_variables
from labeldp_jax.training.loop import History, train
from labeldp_jax.training.recipe import Recipe
from labeldp_jax.training.shapes import check_rows, count_rows, example_batch
from labeldp_jax.training.steps import run_steps
from labeldp_jax.training.trainer import StepInfo, Trainer, TrainState
from labeldp_jax.training.vectorized import Member

__all__ = [
    "FixMatch",
    "Member",
    "Progress",
    "Recipe",
    "StepInfo",
    "Store",
    "TrainState",
    "Trainer",
    "as_module",
    "count_rows",
    "example_batch",
    "members",
    "own_form",
    "predict_logits",
    "train",
    "train_ensemble",
]
