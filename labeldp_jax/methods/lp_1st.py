"""LP-1ST, label-private training in one stage (Ghazi et al., 2021).

Each label is randomized once, and a learner is fitted to the release.
"""

import jax
import numpy as np

from labeldp_jax import errors, learners, mechanisms
from labeldp_jax.labels import NumberSpace
from labeldp_jax.learners import Features, Learner
from labeldp_jax.learners.base import Inputs, PredictorT
from labeldp_jax.learners.releases import number_targets
from labeldp_jax.learners.targets import RowTargets
from labeldp_jax.mechanisms.post_processing import check_post_processing
from labeldp_jax.methods import base
from labeldp_jax.methods.base import MethodResult
from labeldp_jax.private_labels import PrivateLabels


def lp_1st(
    key: jax.Array,
    labels: PrivateLabels,
    x: Inputs,
    learner: Learner[PredictorT],
    *,
    mechanism: mechanisms.Randomizer | mechanisms.NumberRandomizer,
    validation_fraction: float = 0.1,
    post_processing: str = "posterior",
    loss: str | None = None,
    rows: np.ndarray | None = None,
) -> MethodResult[PredictorT]:
    """Randomizes every label with `mechanism`, and fits `learner` to the noisy labels.

    With `RandomizedResponse` or `SubsetSelection` it is the method "rr" or "subset" of `fit`.
    With `OptimalUnbiased` or `RROnBins` it is "unbiased" or "rr-on-bins". The first four
    arguments are those of `cluster_counts`.

    Args:
      mechanism: A `Randomizer` of classes. Or one of numbers, whose grid runs from 0 to 1,
        for labels that you have scaled to that range.
      validation_fraction: The share of the noisy labels that is held out to choose a model.
      post_processing: For classes, one of `mechanisms.POST_PROCESSINGS`.
      loss: For numbers, "squared" (default) or "poisson".
      rows: int[n] of the rows to train and choose by; by default, all. The others are randomized
        too, so their release can score the result.
    """
    base.check_arguments(key, labels, x, learner, RowTargets)
    space = None
    if isinstance(mechanism, mechanisms.NumberRandomizer):
        space = NumberSpace.of((0, 1), loss)
        if not np.allclose([mechanism.grid[0], mechanism.grid[-1]], [0, 1], atol=1e-6):
            raise errors.SettingsError(
                "Scale the labels and the grid to run from 0 to 1."
            )
        if post_processing != "posterior":
            raise errors.SettingsError(
                "post_processing is for classes; leave it out for numbers."
            )
    elif loss is not None:
        raise errors.SettingsError("loss is for numbers; leave it out for classes.")
    else:
        check_post_processing(post_processing, mechanisms.checked_randomizer(mechanism))

    rows, held_out = base.split_for_validation(
        key, labels, validation_fraction, Features.of(x).groups, rows
    )
    release = labels.release("release", mechanism)
    if isinstance(mechanism, mechanisms.NumberRandomizer):
        assert space is not None
        targets = number_targets(mechanism, release, space, held_out, rows)
    else:
        targets = learners.targets_of(
            mechanism,
            release,
            held_out=held_out,
            rows=rows,
            post_processing=post_processing,
        )
    info = {"mechanism": mechanisms.describe(mechanism)}
    return MethodResult(learner.fit(key, x, targets), targets, info, space=space)
