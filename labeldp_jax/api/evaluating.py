"""Implements `evaluate`, which measures a model's quality when the test labels are secret."""

import dataclasses
import secrets
from pathlib import Path
from typing import Any

import numpy as np

from labeldp_jax import (
    accounting,
    data,
    errors,
    evaluation,
    mechanisms,
    randomness,
    runs,
    storage,
)
from labeldp_jax.api import candidates, reading, running, scored
from labeldp_jax.api.evaluation import Evaluation, check_out
from labeldp_jax.evaluation.sources import Summands
from labeldp_jax.runs import caps, folders
from labeldp_jax.runs.ledger_file import LedgerFile
from labeldp_jax.runtime import hosts

_RELEASE = "scores"


def _result(
    given: scored.Scored,
    measures: list[evaluation.Json],
    guarantee: accounting.Guarantee,
    labels: str,
    ledger: dict[str, Any] | None,
) -> Evaluation:
    described = given.space.describe()
    report = {
        **storage.header("evaluation"),
        "guarantee": dataclasses.asdict(guarantee),
        "labels": labels,
        "rows": len(given.y),
        **{name: described.get(name) for name in ("classes", "range", "pair")},
        "ledger": ledger,
        **measures[0],
        "models": [
            {"name": name, **own}
            for name, own in zip(given.scores, measures, strict=True)
        ],
    }
    return Evaluation(guarantee, report)


def _of_secret_labels(
    given: scored.Scored,
    allowance: runs.Allowance,
    book: LedgerFile | None,
    group: object,
    noise_seed: int | None,
) -> Evaluation:
    """Scores all the models from one release of noisy sums over the labels."""
    mechanism = mechanisms.BoundedSums(epsilon=allowance.pure())
    promise = allowance.promise(runs.Cost.of(mechanism))
    key = randomness.noise_key(noise_seed)
    about: dict[str, Any] = {"command": "evaluate"}
    if book is not None:
        first = next(iter(given.scores.values()))
        about |= running.about_people(group, given.groups, first)
    if given.groups is not None:
        cap_key = randomness.named_key(key, "cap")
        cap = allowance.rows_per_person or 1
        given = given.of_rows(caps.capped(cap_key, given.groups, cap))
    rubrics = given.rubrics(mechanism.epsilon)

    vault = runs.Vault(runs.Records(given.labels), promise, [_RELEASE], key)
    spent = None

    def release(summands: Summands) -> np.ndarray:
        nonlocal spent
        if book is not None:
            spent = book.charge(secrets.token_hex(8), vault.guarantee, about)
        return vault.release_sums(_RELEASE, mechanism, None, summands)

    measures = evaluation.judge(evaluation.Summed(mechanism, release), rubrics)
    return _result(given, measures, vault.guarantee, "secret", spent)


def evaluate(
    models: Any,
    x: Any = None,
    y: Any = None,
    *,
    epsilon: float | None = None,
    classes: data.Classes | None = None,
    range: tuple[float, float] | None = None,
    manifest: Any = None,
    encoding: str | None = None,
    allow_unlabelled: bool = False,
    group: Any = None,
    max_rows_per_group: int | None = None,
    ledger: folders.PathLike | None = None,
    budget: float | accounting.Budget | None = None,
    noise_seed: int | None = None,
    out: folders.PathLike | None = None,
) -> Evaluation:
    """Measures the quality of models on secret test labels, with 95% confidence intervals.

    The figures have pure (delta = 0) label differential privacy. Every call on true labels draws
    new noise, and so spends `epsilon` again. The models' scores are taken as public, so they must
    not depend on these labels, except through an earlier release whose epsilon you count. On
    labels from `randomize` it corrects for their noise, and spends nothing.

    >>> import numpy as np
    >>> scores = np.linspace(0, 1, 20_000)
    >>> y = np.random.default_rng(0).random(20_000) < scores
    >>> found = evaluate(scores, y=y, classes=2, epsilon=1.0)
    >>> round(found.measure("auc").value, 1)
    0.8

    Args:
      models: A `Result` or a run's folder; the name of a column of scores, or a tuple with
        one for each class; an array of scores; or an estimator. A single score is for the second
        of two classes. A list or a dict of models shares `epsilon` equally.
      x: The features, as `fit` takes them. Of a source with two splits, the test split is used.
      y: The secret labels, or the name of their column.
      epsilon: The privacy budget that this call spends.
      classes: The public class set, unless a run, a manifest or the source gives it.
      range: In place of `classes`, the public bounds of labels that are numbers, unless a
        run or a manifest gives them. Labels outside are clipped.
      manifest: For labels from `randomize`, their `Manifest` or its path, if it is not beside the
        table's file.
      encoding: See `fit`, which also describes `allow_unlabelled`, `group`, `max_rows_per_group`,
        `ledger`, `budget` and `noise_seed`.
      out: A folder for the figures, the plot and the statement; safe to share.
    """
    hosts.check_alone("evaluate")
    cap = caps.check_cap(group, max_rows_per_group)
    book = LedgerFile.at(ledger, budget)
    manifest = reading.find_manifest(x, manifest)
    if manifest is not None:
        reading.check_paid(manifest, epsilon, noise_seed)
        if group is not None:
            raise errors.SettingsError("manifest and group cannot be used together.")
    elif epsilon is None:
        raise errors.SettingsError(
            "Scoring secret labels spends an epsilon; give one, such as --epsilon 1. For "
            "labels that are randomized already, give --manifest."
        )
    else:
        epsilon = errors.positive("epsilon", epsilon)
    if out is not None:
        check_out(Path(out), [x, ledger])

    how = reading.Reading(
        range=range, encoding=encoding, group=group, allow_unlabelled=allow_unlabelled
    )
    given = scored.read(
        candidates.named(models),
        x,
        y,
        how,
        classes=classes,
        manifest=manifest,
    )
    if manifest is None:
        allowance = runs.Allowance(epsilon, 0.0, cap)
        result = _of_secret_labels(given, allowance, book, group, noise_seed)
    else:
        measures = given.measures_of_release()
        result = _result(given, measures, manifest.guarantee, "randomized", None)
    if out is not None:
        result.save(out)
    return result
