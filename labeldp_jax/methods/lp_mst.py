"""LP-MST, label-private multi-stage training (Ghazi et al., 2021).

The rows are split into stages. The best model so far gives each row of the next stage a prior,
under which RRWithPrior randomizes its label. Each label is randomized once.
"""

import functools

import jax
import numpy as np
from scipy import special

from labeldp_jax import errors, mechanisms
from labeldp_jax.learners import Features, Learner
from labeldp_jax.learners.base import Inputs, PredictorT, named_rng
from labeldp_jax.learners.targets import RowTargets
from labeldp_jax.learners.validation import ClassValidation
from labeldp_jax.methods import base
from labeldp_jax.methods.base import MethodResult
from labeldp_jax.private_labels import PrivateLabels
from labeldp_jax.randomness import named_key

_FIRST_SHARE = 0.4


def stage_mechanisms(
    epsilon: float, num_classes: int
) -> tuple[mechanisms.SubsetSelection, mechanisms.RRWithPrior]:
    """Returns the randomizer of the first stage, and that of the others.

    Without a prior, subset selection says more than RRWithPrior does.
    """
    return (
        mechanisms.SubsetSelection(epsilon=epsilon, num_classes=num_classes),
        mechanisms.RRWithPrior(epsilon=epsilon, num_classes=num_classes),
    )


def check_rows(rows: int, stages: int, validation_fraction: float) -> None:
    """Raises unless there are enough rows for the stages, and to choose among their models."""
    if rows * (1 - validation_fraction) < 5 * stages or rows * validation_fraction < 1:
        raise errors.DataError(
            f"lp-mst needs five rows a stage and one to hold out; got {rows} rows."
        )


def lp_mst(
    key: jax.Array,
    labels: PrivateLabels,
    x: Inputs,
    learner: Learner[PredictorT],
    *,
    epsilon: float,
    num_classes: int,
    stages: int = 2,
    validation_fraction: float = 0.1,
    rows: np.ndarray | None = None,
    say: base.Say = base.silent,
) -> MethodResult[PredictorT]:
    """Trains by LP-MST, in which each stage's model is the prior for the next stage's labels.

    The stages take disjoint rows, so all of them cost `epsilon` together. The other
    arguments are those of `cluster_counts`.

    Args:
      stages: The number of stages. The first has 40% of the rows.
      validation_fraction: The share of rows held out. They are randomized with the first
        stage, and choose among the stages' models.
    """
    base.check_arguments(key, labels, x, learner, RowTargets)
    count = base.rows_to_split(rows, len(x))
    check_rows(count, errors.integer("stages", stages, 1), validation_fraction)
    without_prior, with_prior = stage_mechanisms(epsilon, num_classes)
    split = functools.partial(
        base.split_for_validation, key, labels, validation_fraction, rows=rows
    )
    rows, held_out = split(Features.of(x).groups)
    if not len(held_out):  # One person has more rows than are held out.
        rows, held_out = split(None)
    rows = named_rng(key, "stages").permutation(rows)
    ends = (np.linspace(1, _FIRST_SHARE, stages)[::-1] * len(rows)).astype(int)

    first = np.concatenate([held_out, rows[: ends[0]]])
    release = labels.release("stage-1", without_prior, first)
    log_likelihood = np.zeros((len(x), num_classes), np.float32)
    log_likelihood[first] = without_prior.log_likelihood(release)
    validation = ClassValidation(held_out, release[: len(held_out)], without_prior)

    predictors: list[PredictorT] = []
    losses: list[float] = []
    for stage, end in enumerate(ends, 1):
        say(f"stage {stage} of {stages}")
        if predictors:
            new_rows = rows[ends[stage - 2] : end]
            best = predictors[np.argmin(losses)]
            prior = special.softmax(best.logits(base.take(x, new_rows)), axis=-1)
            release = labels.release(f"stage-{stage}", with_prior, new_rows, prior)
            log_likelihood[new_rows] = with_prior.log_likelihood(release)
        name = f"checkpoint-{stage}"
        targets = RowTargets(
            rows[:end],
            num_classes,
            mechanisms.marginal_loss,
            log_likelihood,
            validation,
            name=name,
        )
        predictors.append(learner.fit(named_key(key, name), x, targets))
        logits = base.held_out_logits(predictors[-1], x, held_out)
        losses.append(validation.score(logits)["validation_loss"])

    kept = int(np.argmin(losses))
    info = {
        "mechanism": mechanisms.describe(with_prior),
        "stages": stages,
        "kept_stage": kept + 1,
    }
    return MethodResult(predictors[kept], targets, info)
