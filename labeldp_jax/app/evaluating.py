"""Implements `evaluate`, which measures a model's quality when the test labels are secret."""

import contextlib
import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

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
from labeldp_jax.app.run import bills, caps, folders, history
from labeldp_jax.app.run.budget import PlannedGuarantee, RunBudget
from labeldp_jax.app.run.labels import Records, RunLabels
from labeldp_jax.app.run.ledger_file import LedgerFile
from labeldp_jax.app.run.store import (
    RunStore,
    has_run,
    open_store,
)
from labeldp_jax.base import Progress
from labeldp_jax.data.sources import name_of
from labeldp_jax.labels.class_values import Classes
from labeldp_jax.metrics.sources import Summands
from labeldp_jax.private_labels import Events
from labeldp_jax.refusals import Allowed
from labeldp_jax.runtime import hosts

_RELEASE = "scores"


def _result(
    given: scored.Scored,
    measures: list[metrics.Json],
    guarantee: accounting.Guarantee,
    **about: Any,
) -> Evaluation:
    described = given.space.describe()
    report = {
        **storage.header("evaluation"),
        "date": history.today(),
        "label": given.label,
        "guarantee": dataclasses.asdict(guarantee),
        "rows": len(given.y),
        **{name: described.get(name) for name in ("classes", "range", "pair")},
        **about,
        **measures[0],
        "models": [
            {"name": name, **own}
            for name, own in zip(given.scores, measures, strict=True)
        ],
    }
    return Evaluation(guarantee, report)


def _identity(given: scored.Scored, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns what a resumed evaluation must find unchanged. It is private."""
    return {
        "command": "evaluate",
        **settings,
        **given.space.describe(),
        "labels": array_ops.digest(given.y),
        "scores": array_ops.digest(*given.scores.values()),
        "groups": None if given.groups is None else array_ops.digest(given.groups),
        "releases": [_RELEASE],
    }


def _of_secret_labels(
    given: scored.Scored,
    run_budget: RunBudget,
    bill: bills.Bill,
    noise_seed: int | None,
    workspace: RunStore,
    progress: Progress,
    **about: Any,
) -> Evaluation:
    """Scores all the models from one release of noisy sums over the labels."""
    mechanism = mechanisms.BoundedSums(epsilon=run_budget.pure())
    key = randomness.noise_key(noise_seed)
    if (groups := given.groups) is not None:
        cap_key = randomness.named_key(key, "cap")
        cap = run_budget.rows_per_person or 1
        given = given.of_rows(
            workspace.once("cap", lambda: caps.capped(cap_key, groups, cap))
        )
    rubrics = given.rubrics(mechanism.epsilon)
    spent = None

    def release(summands: Summands) -> np.ndarray:
        nonlocal spent
        claim, spent = bill.pay(workspace, progress)
        records = Records(given.labels)
        vault = RunLabels(
            records, _planned(run_budget), [_RELEASE], key, workspace, claim
        )
        return vault.release_sums(_RELEASE, mechanism, None, summands)

    measures = metrics.judge(metrics.Summed(mechanism, release), rubrics)
    return _result(given, measures, bill.cost, labels="secret", ledger=spent, **about)


def _planned(run_budget: RunBudget) -> PlannedGuarantee:
    return run_budget.plan(Events.of(mechanisms.BoundedSums(epsilon=run_budget.pure())))


def _bill(
    given: scored.Scored,
    run_budget: RunBudget,
    book: LedgerFile | None,
    group: object,
    noise_seed: int | None,
    progress: bool,
) -> bills.Bill:
    about: dict[str, Any] = {"command": "evaluate"}
    if book is not None:
        about |= bills.about_people(
            group, given.groups, next(iter(given.scores.values()))
        )
    past = history.History.of(
        given.features, given.y, given.space, given.label, looks_back=progress
    )
    cost = dataclasses.replace(
        _planned(run_budget).guarantee, secret_noise=noise_seed is None
    )
    return bills.Bill(cost, about, past, book)


def evaluate(
    models: Any,
    x: Any = None,
    y: Any = None,
    *,
    epsilon: float | None = None,
    classes: Classes | None = None,
    range: tuple[float, float] | None = None,
    manifest: Any = None,
    encoding: str | None = None,
    allow_unlabelled: bool = False,
    group: Any = None,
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
        `ledger`, `budget`, `composition`, `allow`, `noise_seed` and `progress`.
      out: A folder for the figures, the plot and the statement; safe to share.
      private_dir: A folder that keeps the noisy sums, so that a call which fails to save them can
        be repeated at no cost. Never share it. With `out` it defaults to `out` + ".private".
    """
    allowed = Allowed.of(allow)
    hosts.check_alone("evaluate", allowed)
    cap = caps.check_cap(group, max_rows_per_group)
    book = LedgerFile.at(ledger, budget, composition, allowed)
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

    def check() -> None:
        if out is not None:
            check_out(Path(out), may_resume=is_resume, inputs=[x, ledger])
        if out is not None and private is not None:
            folders.check_apart(Path(out), private)

    check()
    how = reading.Reading(
        range=range,
        encoding=encoding,
        group=group,
        allow_unlabelled=allow_unlabelled,
        allow=allowed.names,
    )
    given = scored.read(
        candidates.named(models), x, y, how, classes=classes, manifest=manifest
    )
    about: dict[str, Any] = {
        "data": name_of(x),
        "allowed": [*allowed.names],
        "warnings": [],
    }
    shown = ConsoleProgress(progress)
    with contextlib.ExitStack() as held:
        if out is not None:
            held.enter_context(folders.reserved(Path(out), check))
        if manifest is not None:
            shown.say(manifest.paid)
            measures = given.measures_of_release()
            about |= {"labels": "randomized", "ledger": None}
            result = _result(given, measures, manifest.guarantee, **about)
        else:
            caps.check_use(given.groups, max_rows_per_group)
            run_budget = RunBudget(epsilon, 0.0, cap)
            bill = _bill(given, run_budget, book, group, noise_seed, progress)
            about["warnings"] = bill.check(given.columns, is_resume=is_resume)
            for concern in about["warnings"]:
                warnings.warn(concern, errors.PrivacyWarning, stacklevel=2)
            settings = {
                "epsilon": epsilon,
                "max_rows_per_group": cap,
                "noise_seed": noise_seed,
            }
            opened = open_store(private, _identity(given, settings))
            workspace = held.enter_context(opened) if private else RunStore()
            result = _of_secret_labels(
                given, run_budget, bill, noise_seed, workspace, shown, **about
            )
        if out is not None:
            write(result, Path(out))
    return result
