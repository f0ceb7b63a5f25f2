"""`fit`: from arrays to a result, by any method."""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import pyarrow as pa

from labeldp_jax import accounting, data, mechanisms, storage, training
from labeldp_jax.api import inputs, reading, reporting, result
from labeldp_jax.api.settings import Settings, settings_from
from labeldp_jax.data.tables.files import key as column_key
from labeldp_jax.methods import registry
from labeldp_jax.randomness import named_key
from labeldp_jax.runs import folders, groups, job
from labeldp_jax.runs import ledger_file as spending
from labeldp_jax.runs.job import Job, Plan
from labeldp_jax.runs.people import People
from labeldp_jax.runtime import hosts

_Claim = Callable[[str, np.ndarray | None], None]


def _charge(
    book: spending.LedgerFile | None,
    cost: accounting.Guarantee,
    about: dict[str, Any],
    workspace: storage.Workspace,
    progress: training.Progress,
) -> _Claim:
    """Charges the run, and returns its `Job.claim`. A resume has the same name and is free."""
    if book is None:
        return lambda *_: None

    def token(kept_as: str) -> np.ndarray:
        return workspace.once(
            kept_as, lambda: np.frombuffer(secrets.token_bytes(8), np.uint8)
        )

    name = token("name").tobytes().hex()
    salt = token("salt")
    hosts.by_leader(lambda: progress.say(f"ledger: {book.charge(name, cost, about)}"))

    def claim(release_name: str, release: np.ndarray | None) -> None:
        mark = None if release is None else storage.digest(salt, release)[:16]
        hosts.by_leader(lambda: book.claim(name, release_name, mark))

    return claim


def _about(method: str, plan: Plan, given: inputs.Inputs, group: Any) -> dict[str, Any]:
    """Returns what a ledger file keeps of the run, beside its guarantee."""
    name = group if isinstance(group, str) else getattr(group, "name", None)
    name = column_key(name) if isinstance(name, str) else None
    about = {"command": "train", "method": method, "group": name, "mu": plan.mu}
    if given.groups is None:
        return about
    people = People.of(name, given.groups, given.x)._asdict()
    del people["name"]
    return about | {"people": people}


def _note_overlaps(given: inputs.Inputs, workspace: storage.Workspace) -> None:
    """A warning would tell of the private records, so it goes to the private folder."""
    if given.hides_features and workspace.folder and (found := given.overlaps()):
        text = "".join(f"{line}\n" for line in found)
        storage.write_bytes(
            workspace.folder / "warnings.txt", text.encode(), private=True
        )


def _job(
    settings: Settings,
    plan: Plan,
    given: inputs.Inputs,
    workspace: storage.Workspace,
    progress: training.Progress,
    claim: _Claim,
) -> Job:
    key = jax.random.key(settings.seed)
    # The workspace has checked that all hosts have the same data and settings.
    noise_key = hosts.leaders_key(job.noise_key(settings.noise_seed))
    if settings.method == "none" and settings.noise_seed is None:
        noise_key = job.noise_key(settings.seed)

    def ordered() -> np.ndarray:
        order = data.canonical_order(named_key(noise_key, "order"), given.x)
        if given.groups is None:
            return order
        cap_key = named_key(noise_key, "cap")
        return order[
            groups.capped(cap_key, given.groups[order], settings.max_rows_per_group)
        ]

    order = workspace.once("order", ordered)
    x = storage.take(given.x, order)
    pool = x if given.public is None else given.public
    return Job(
        x,
        given.y[order],
        key,
        noise_key,
        workspace,
        progress,
        plan.releases,
        pool,
        order,
        claim,
    )


def _result(
    settings: Settings,
    plan: Plan,
    given: inputs.Inputs,
    outcome: job.Outcome,
    private: Path | None,
    start: float,
) -> result.Result:
    spent = dataclasses.replace(
        outcome.guarantee, secret_noise=plan.guarantee.secret_noise
    )
    if spent != plan.guarantee:
        raise RuntimeError(f"The run spent {outcome.guarantee}, not what it planned.")
    return result.Result(
        outcome.guarantee,
        given.classes,
        given.x.shape[1:],
        reporting.build(settings, given, plan, outcome, start),
        given.x.dtype.name,
        outcome.network,
        given.schema,
        private and private.resolve(),
    )


def fit(
    x: Any,
    y: Any = None,
    *,
    classes: data.Classes | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    method: str = "auto",
    mechanism: str | mechanisms.Randomizer | None = None,
    post_processing: str | None = None,
    model: str | nn.Module | None = None,
    encoder: str | None = None,
    effort: str | None = None,
    test: Any = None,
    public: Any = None,
    votes: Any = None,
    manifest: Any = None,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    id: str | None = None,
    allow_unlabelled: bool = False,
    image_size: int | None = None,
    group: Any = None,
    max_rows_per_group: int | None = None,
    ledger: folders.PathLike | None = None,
    budget: float | accounting.Budget | None = None,
    seed: int = 0,
    noise_seed: int | None = None,
    out: folders.PathLike | None = None,
    private_dir: folders.PathLike | None = None,
    progress: bool = False,
    **options: Any,
) -> result.Result:
    """Trains a classifier whose training labels are differentially private.

    Every call is a new release: two calls on the same labels cost the sum of their
    epsilons, unless the second resumes the first through its private folder.

    >>> import labeldp_jax as ldp
    >>> x, y = ldp.data.read("digits").train
    >>> result = ldp.fit(x, y, classes=10, epsilon=4.0)
    >>> print(result.guarantee)
    epsilon = 4, delta = 0 for each label (replace-one)
    >>> result.predict_proba(x[:3]).shape
    (3, 10)

    Args:
      x: The public features: an array [rows, ...] (images have their channels last),
        a pandas or Arrow table, or the name or path of a source.
      y: The private labels, or the name of their column. A source may have its own.
      classes: The public class set: a count N for 0 to N - 1, or a list. Do not
        compute it from `y`. A source's metadata may give it.
      epsilon: The most to spend. Required, except for `none` and for a mechanism
        object, which it then caps.
      delta: The delta that may be spent. A pure mechanism still reports 0.
      method: "auto", "alibi", "rr", "subset", "lp-mst", "cluster-prior",
        "cluster-counts", "label-sums", "pate", "pate-fm", "dp-sgd", "pd-sgd", or
        "none" for no privacy.
      mechanism: For "alibi": "laplace", "gaussian", "rr", "subset" or a `Randomizer`.
      post_processing: One of `mechanisms.POST_PROCESSINGS`.
      model: "linear", "mlp", "cnn", "resnet18", "wrn-DEPTH-WIDTH", or a flax linen
        module that returns logits.
      encoder: "patches", "kernel", "whiten", "standardize", "scattering", "bytes" or
        "none", which your own module gets by default.
      effort: "high" buys accuracy with time; the default is "normal".
      test: Data that you declare public: a pair of features and labels, or as `x`. By
        default, the source's test split. They are scored once and choose nothing.
      public: Features that are public. With them PATE protects whole records.
      votes: For PATE, in place of `y`: [rows, classes] of the counts of votes that
        teachers trained elsewhere, on disjoint data, cast on `x`; or an .npy file.
      manifest: That of `randomize`, or its path, if it is not beside the table's file.
        The labels are then taken as released, and nothing is spent.
      ignore: Columns that are not features.
      categorical: Columns to read as categories, whatever they look like.
      id: The column that names each row; it is not a feature.
      allow_unlabelled: Leave out rows with an empty label. Which they are is public.
      image_size: The side to which a folder's images are scaled.
      group: Each row's person, or the name of that column. The guarantee is then for
        all of a person's labels together.
      max_rows_per_group: A person's further rows are left out. By default, 1.
      ledger: A file that adds up all releases, and refuses to pass its budget.
      budget: The total of a new ledger.
      seed: Fixes the weights, batches and splits, but not the noise.
      noise_seed: Fixes the noise, for research. The guarantee is then not secret.
      out: A folder to save the result in; safe to share.
      private_dir: A folder for the release and the checkpoints, from which a killed
        run resumes. Never share it. With `out` it defaults to `out` + ".private".
      progress: Whether to report on standard error.
      **options: Fields of `training.Recipe`, such as `epochs`, and the method's own
        settings, such as `teachers`: the flags of `labeldp train`, with underscores.

    Raises:
      ValueError: a subclass from `labeldp_jax.errors`, for bad input, before any
        noise is drawn or file written.
    """
    start = time.perf_counter()
    begun = storage.begun(folders.private_path(out, private_dir))
    with hosts.all_or_none():
        settings = settings_from(
            options,
            method=method,
            epsilon=epsilon,
            delta=delta,
            mechanism=mechanism,
            post_processing=post_processing,
            model=model,
            encoder=encoder,
            effort=effort,
            seed=seed,
            noise_seed=noise_seed,
            max_rows_per_group=groups.check_cap(group, max_rows_per_group),
        )
        book = spending.LedgerFile.at(ledger, budget)
        how = reading.Reading(
            ignore=ignore,
            categorical=categorical,
            id=id,
            group=group,
            allow_unlabelled=allow_unlabelled,
            image_size=image_size,
            private_features=registry.hides_features(settings),
        )
        given = inputs.check(
            x, y, classes, how, test=test, public=public, votes=votes, manifest=manifest
        )
        pa.default_memory_pool().release_unused()  # A large table is no longer needed.
        facts = given.facts(settings.max_rows_per_group)._replace(begun=begun)
        plan = groups.plan(settings, facts)
        private = folders.private_folder(out, private_dir)
        if given.manifest is not None:
            book = None  # Training on a release spends nothing.
        cost = dataclasses.replace(plan.guarantee, secret_noise=noise_seed is None)
        about = {} if book is None else _about(method, plan, given, group)
        is_resume = private is not None and (private / "run.json").exists()
        if book is not None and not is_resume and hosts.is_leader():
            book.priced("this run", cost, about)
        given.warn(plan.guarantee, settings.delta)

    identity = settings.describe() | {"classes": given.classes.tolist()}
    identity["releases"] = plan.releases
    if private is not None or hosts.are_many():
        identity |= given.digests()
    hosts.check_same(
        {
            "ledger": book is None,
            "out": out is None,
            "versions": reporting.versions(),
            "guarantee": dataclasses.asdict(cost),
        }
    )
    with contextlib.ExitStack() as held:
        if out is not None:
            reserved = folders.reserved(Path(out), may_resume=is_resume)
            hosts.by_leader(lambda: held.enter_context(reserved))
        workspace = held.enter_context(storage.open_workspace(private, identity))
        hosts.by_leader(lambda: _note_overlaps(given, workspace))
        reporter = training.Progress(progress)
        if given.hides_features and (given.test or given.public is not None):
            reporter.say(
                "public rows that repeat private ones are not protected; any such "
                "overlap is noted in the private folder alone"
            )
        claim = _charge(book, cost, about, workspace, reporter)
        outcome = plan.run(_job(settings, plan, given, workspace, reporter, claim))
        fitted = _result(settings, plan, given, outcome, private, start)
        if out is not None:
            hosts.by_leader(lambda: result.write(fitted, Path(out)))
    return fitted
