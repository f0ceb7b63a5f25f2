"""Private evaluation: `evaluate` measures a model's quality when the test labels are secret."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from labeldp_jax import (
    accounting,
    array_ops,
    errors,
    mechanisms,
    metrics,
    randomness,
    storage,
)
from labeldp_jax.app import candidates, reading, scored
from labeldp_jax.app.evaluation import Evaluation, check_out, write
from labeldp_jax.app.progress import ConsoleProgress
from labeldp_jax.app.run import folders, history, people, private_run
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import Records
from labeldp_jax.app.run.ledger_file import LedgerFile
from labeldp_jax.app.run.private_run import PrivateRun
from labeldp_jax.app.run.store import RunStore, has_run
from labeldp_jax.base import Json
from labeldp_jax.data.sources import name_of
from labeldp_jax.labels.class_values import Classes
from labeldp_jax.metrics.sources import Summands
from labeldp_jax.private_labels import Events
from labeldp_jax.refusals import Allowed
from labeldp_jax.runtime import hosts

_RELEASE = "scores"


def _evaluation(
    rows: scored.Scored,
    estimates: list[Json],
    guarantee: accounting.Guarantee,
    fields: Json,
) -> Evaluation:
    """Builds the report from each model's `estimates` and the further `fields`."""
    described = rows.space.describe()
    report = {
        **storage.header("evaluation"),
        "date": history.today(),
        "label": rows.label,
        "guarantee": dataclasses.asdict(guarantee),
        "rows": len(rows.y),
        **{name: described.get(name) for name in ("classes", "range", "pair")},
        **fields,
        **estimates[0],
        "models": [
            {"name": name, **of_model}
            for name, of_model in zip(rows.scores, estimates, strict=True)
        ],
    }
    return Evaluation(guarantee, report)


def _identity(rows: scored.Scored, **settings: float | None) -> Json:
    """Returns what a resumed evaluation must find unchanged. It is private."""
    return {
        "command": "evaluate",
        **settings,
        **rows.space.describe(),
        "labels": array_ops.digest(rows.y),
        "scores": array_ops.digest(*rows.scores.values()),
        "groups": None if rows.groups is None else array_ops.digest(rows.groups),
        "releases": [_RELEASE],
    }


def _of_secret_labels(
    rows: scored.Scored,
    mechanism: mechanisms.BoundedSums,
    run: PrivateRun,
    store: RunStore,
    fields: Json,
    threshold_of: scored.Threshold,
) -> Evaluation:
    """Scores all the models from one release of noisy sums over the labels."""
    if (groups := rows.groups) is not None:
        key = randomness.named_key(run.noise_key, "cap")
        cap = run.planned.rows_per_person or 1
        is_kept = store.once("cap", lambda: people.within_cap(key, groups, cap))
        rows = rows.of_rows(is_kept)
    totals = None

    # It pays only here, since the metrics may still refuse before they ask for the sums.
    def release(summands: Summands) -> np.ndarray:
        nonlocal totals
        paid = run.pay(store)
        totals = paid.totals
        labels = paid.labels(Records(rows.labels), [_RELEASE])
        return labels.release_sums(_RELEASE, mechanism, None, summands)

    source = metrics.Summed(mechanism, release)
    of_models = rows.model_metrics(threshold_of, mechanism.epsilon)
    estimates = metrics.judge(source, of_models, rows.groups)
    fields = {"labels": "secret", "ledger": totals, **fields}
    return _evaluation(rows, estimates, run.guarantee, fields)


def _threshold_of(asked: float | None, rows: scored.Scored) -> scored.Threshold:
    """Returns the user's threshold for every model, or else the usual one of a rare event."""
    if asked is None:
        return metrics.usual_threshold
    if rows.space.outputs != 2:
        raise errors.SettingsError("threshold is for two classes; leave it out.")
    if not (isinstance(asked, numbers.Real) and math.isfinite(asked)):
        raise errors.SettingsError(f"threshold must be a finite number, got {asked!r}.")
    return lambda _: float(asked)


def _check_folders(
    out: Path, private: Path | None, inputs: Sequence[object], *, is_resume: bool
) -> None:
    """Raises unless the evaluation can be written to `out`, apart from its private folder."""
    check_out(out, may_resume=is_resume, inputs=inputs)
    if private is not None:
        folders.check_apart(out, private)


def evaluate(
    models: object,
    x: object = None,
    y: ArrayLike | None = None,
    *,
    epsilon: float | None = None,
    classes: Classes | None = None,
    range: tuple[float, float] | None = None,
    threshold: float | None = None,
    manifest: reading.ManifestOrPath | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    id: str | None = None,
    allow_unlabelled: bool = False,
    group: object = None,
    max_rows_per_group: int | None = None,
    ledger: folders.PathLike | None = None,
    budget: float | accounting.Budget | None = None,
    composition: str | None = None,
    allow: Sequence[str] = (),
    noise_seed: int | None = None,
    out: folders.PathLike | None = None,
    private_dir: folders.PathLike | None = None,
    progress: bool = False,
) -> Evaluation:
    """Measures the quality of models on secret test labels, with 95% confidence intervals.

    The figures have pure (delta = 0) label differential privacy. Every call on true labels draws
    new noise, and so spends `epsilon` again, unless it resumes another through its private
    folder. The models' scores are taken as public, so they must
    not depend on these labels, except through an earlier release whose epsilon you count. On
    labels from `randomize` it corrects for their noise, and spends nothing.

    >>> import numpy as np
    >>> scores = np.linspace(0, 1, 20_000)
    >>> y = np.random.default_rng(0).random(20_000) < scores
    >>> evaluation = evaluate(scores, y=y, classes=2, epsilon=1.0)
    >>> round(evaluation.measure("auc").value, 1)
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
      threshold: For two classes, the score from which a row counts as flagged, for precision and
        recall. By default only a rare event has one, which flags as many rows as the model
        expects to be positive.
      manifest: For labels from `randomize`, their `Manifest` or its path, if it is not beside the
        table's file.
      id: The column that names each row. A ledger then charges these rows alone.
      encoding: See `fit`, which also describes `decimal`, `allow_unlabelled`, `group`,
        `max_rows_per_group`, `ledger`, `budget`, `composition`, `allow`, `noise_seed` and
        `progress`.
      out: A folder for the figures, the plot and the statement; safe to share.
      private_dir: A folder that keeps the noisy sums, so that a call which fails to save them can
        be repeated at no cost. Never share it. With `out` it defaults to `out` + ".private".
    """
    allowed = Allowed.of(allow)
    hosts.check_alone("evaluate", allowed)
    cap = people.check_cap(group, max_rows_per_group)
    ledger_file = LedgerFile.at(ledger, budget, composition, allowed)
    manifest = reading.find_manifest(x, manifest, epsilon)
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
    private = None if manifest else folders.private_path(out, private_dir)
    is_resume = has_run(private)
    check = functools.partial(
        _check_folders, private=private, inputs=[x, ledger], is_resume=is_resume
    )
    if out is not None:
        check(Path(out))
    options = reading.Reading(
        range=range,
        encoding=encoding,
        decimal=decimal,
        id=id,
        needs_ids=True,
        group=group,
        allow_unlabelled=allow_unlabelled,
        allow=allowed.names,
    )
    rows = scored.read(
        candidates.named(models), x, y, options, classes=classes, manifest=manifest
    )
    threshold_of = _threshold_of(threshold, rows)
    fields: Json = {"data": name_of(x), "allowed": [*allowed.names], "warnings": []}
    console = ConsoleProgress(progress)
    if manifest is not None:
        console.say(manifest.paid)
        fields |= {"labels": "randomized", "ledger": None}
        persons = people.at_the_cap(len(rows.y), manifest.max_rows_per_group)
        estimates = rows._replace(groups=persons).measures_of_release(threshold_of)
        evaluation = _evaluation(rows, estimates, manifest.guarantee, fields)
        if out is not None:
            with folders.reserved(Path(out), lambda: check(Path(out))):
                write(evaluation, Path(out))
        return evaluation

    people.check_default_cap(rows.groups, max_rows_per_group)
    run_budget = RunBudget(epsilon, 0.0, cap)
    mechanism = mechanisms.BoundedSums(epsilon=run_budget.pure())
    first_scores = next(iter(rows.scores.values()))
    run = PrivateRun(
        command="evaluate",
        planned=run_budget.plan(Events.of(mechanism)),
        noise_key=randomness.noise_key(noise_seed),
        history=history.History.of(
            rows.features, rows.y, rows.space, rows.label, looks_back=progress
        ),
        ledger_file=ledger_file,
        details=people.ledger_fields(group, rows.groups, first_scores)
        if ledger_file
        else {},
        ids=rows.ids,
        progress=console,
    )
    fields["warnings"] = run.check(rows.columns, may_be_paid=is_resume)
    private_run.warn(fields["warnings"])
    identity = _identity(
        rows,
        epsilon=epsilon,
        max_rows_per_group=cap,
        noise_seed=noise_seed,
        threshold=None if threshold is None else float(threshold),
    )
    with private_run.open_folders(
        out, check, private, identity, is_alone=True
    ) as store:
        evaluation = _of_secret_labels(
            rows, mechanism, run, store, fields, threshold_of
        )
        if out is not None:
            write(evaluation, Path(out))
    return evaluation
