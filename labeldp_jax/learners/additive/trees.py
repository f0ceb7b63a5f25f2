"""Gradient boosting on any likelihood. LightGBM grows the trees, but predicting needs none."""

import importlib
from typing import Any, NamedTuple

import numpy as np

from labeldp_jax import training
from labeldp_jax.learners.additive.folds import Folds
from labeldp_jax.learners.likelihoods import BagLikelihood
from labeldp_jax.predictors.models import Trees

_MAX_ROUNDS = 400
_MIN_ROUNDS = 5
_PATIENCE = 20
_RATE = 0.2
_ROWS_FOR_THREADS = 200_000
# A release with less says nothing, and LightGBM fails on curvatures that it rounds to 0.
_MIN_INFORMATION = 1e-6


def missing() -> str | None:
    """Returns why trees cannot be grown on this machine, if they cannot."""
    try:
        importlib.import_module("lightgbm")
    except OSError:
        return (
            "Trees need the OpenMP library: run brew install libomp on macOS, or "
            "apt install libgomp1 on Debian."
        )
    return None


class Boosted(NamedTuple):
    """The mean of the folds' trees, each fold's outputs, and each column's importance."""

    trees: Trees
    outputs: np.ndarray
    importance: np.ndarray
    history: training.History


def _settings(
    information: float, x: np.ndarray, effort: int, bushiness: int
) -> dict[str, object]:
    """Sizes the trees by the release's Fisher information: about 0.2 for each true label."""
    return {
        "num_leaves": int(np.clip(round(bushiness * (information / 60) ** 0.5), 4, 31)),
        "learning_rate": _RATE / effort,
        "lambda_l2": min(1.0, information / 10),
        "min_sum_hessian_in_leaf": min(0.1, information / 200),
        "min_data_in_leaf": 0,
        "feature_fraction": max(0.3, min(1.0, 4 / x.shape[1])),
        "feature_pre_filter": False,
        "use_missing": False,
        "max_bin": 127,
        "objective": "none",
        "metric": "none",
        "verbose": -1,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": 0 if len(x) >= _ROWS_FOR_THREADS else 1,
    }


def _rounded_down(threshold: float) -> np.float32:
    """Returns the float32 that parts float32 values as `threshold` does."""
    rounded = np.float32(threshold)
    return rounded if float(rounded) <= threshold else np.nextafter(rounded, -np.inf)


def _copy(node: dict[str, Any], tree: Trees, first_leaf: int) -> int:
    """Writes one of LightGBM's nodes into the arrays of one tree. Returns its leaves."""
    if "leaf_value" in node:
        tree.values[first_leaf] = node["leaf_value"]
        return 1
    left = _copy(node["left_child"], tree, first_leaf)
    split = node["split_index"]
    tree.columns[split] = node["split_feature"]
    tree.thresholds[split] = _rounded_down(node["threshold"])
    tree.left_leaves[split] = (2**left - 1) << first_leaf
    return left + _copy(node["right_child"], tree, first_leaf + left)


def exported(dump: dict[str, Any], width: int, folds: int) -> Trees:
    """Returns the mean of the folds in LightGBM's `dump_model`."""
    found = dump["tree_info"]
    leaves = max([2, *(tree["num_leaves"] for tree in found)])
    trees = Trees.blank(width, len(found) // width, leaves)
    for number, tree in enumerate(found):
        own = Trees(*(array[number % width, number // width] for array in trees))
        _copy(tree["tree_structure"], own, 0)
    return trees._replace(values=trees.values / folds)


def boost(
    rng: np.random.Generator,
    x: np.ndarray,
    likelihood: BagLikelihood,
    folds: Folds,
    base: np.ndarray,
    effort: int,
    *,
    bushiness: int = 1,
) -> Boosted:
    """Adds trees to the constant outputs `base` until the held-out loss stops falling.

    One booster takes each output of each fold for a class, so all share the binned columns.
    `bushiness` multiplies the leaves of a tree.
    """
    import lightgbm

    shape = (folds.count, likelihood.width, len(x))
    best_outputs = np.zeros(shape, np.float32)
    history: training.History = []
    blank = Trees.blank(likelihood.width)
    no_trees = Boosted(blank, best_outputs, np.zeros(x.shape[1]), history)
    if not np.ptp(x, axis=0).any():
        return no_trees
    information = (
        likelihood(base + best_outputs[:1]).curvatures.sum() / likelihood.width
    )
    if information < _MIN_INFORMATION:
        return no_trees
    settings = _settings(float(information), x, effort, bushiness)
    settings |= {"num_class": shape[0] * shape[1], "seed": int(rng.integers(2**31))}
    booster = lightgbm.Booster(settings, lightgbm.Dataset(x, params=settings))
    best_loss = np.inf
    best_round = 0

    def objective(scores: np.ndarray, _: object) -> tuple[np.ndarray, np.ndarray]:
        nonlocal best_loss, best_round, best_outputs
        outputs = scores.T.astype(np.float32).reshape(shape)
        slopes = likelihood(base + outputs)
        loss = folds.held_out_loss(slopes.losses)
        history.append({"trees": rounds, "validation_loss": loss / folds.held_out})
        if loss < best_loss or rounds <= _MIN_ROUNDS:
            best_loss = loss
            best_round = rounds
            best_outputs = outputs
        gradients = (slopes.gradients * folds.row_weights).reshape(-1, len(x))
        curvatures = (slopes.curvatures * folds.row_weights).reshape(-1, len(x))
        return gradients.T.reshape(scores.shape), curvatures.T.reshape(scores.shape)

    for rounds in range(_MAX_ROUNDS * effort):
        found_no_split = booster.update(fobj=objective)
        if found_no_split or rounds - best_round >= _PATIENCE * effort:
            break
    if not best_round:
        return no_trees
    trees = exported(booster.dump_model(best_round), likelihood.width, folds.count)
    importance = booster.feature_importance("gain", best_round)
    return Boosted(trees, best_outputs, importance, history)
