"""Implements `fit`, which reads the data, plans and runs a method, and saves the result."""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from labeldp_jax import accounting, errors, mechanisms, training
from labeldp_jax.app import inputs, reading, reporting, result, running
from labeldp_jax.app.plans.base import MethodFunction
from labeldp_jax.app.progress import ConsoleProgress
from labeldp_jax.app.run import caps, folders, migrations
from labeldp_jax.app.run.ledger_file import LedgerFile
from labeldp_jax.app.run.store import has_run, open_store
from labeldp_jax.app.settings import Settings
from labeldp_jax.labels.class_values import Classes
from labeldp_jax.refusals import Allowed
from labeldp_jax.runtime import hosts


def fit(
    x: Any,
    y: Any = None,
    *,
    classes: Classes | None = None,
    range: tuple[float, float] | None = None,
    loss: str | None = None,
    pair: Sequence[str] | bool | None = None,
    chosen: str | None = None,
    rejected: str | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    method: str | MethodFunction = "auto",
    mechanism: str
    | mechanisms.Randomizer
    | mechanisms.NumberRandomizer
    | mechanisms.Totals
    | None = None,
    post_processing: str | None = None,
    model: str | training.Model | None = None,
    encoder: str | Callable[[Any], Any] | None = None,
    effort: str | None = None,
    test: Any = None,
    public: Any = None,
    votes: Any = None,
    manifest: Any = None,
    test_manifest: Any = None,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    text: Sequence[str] = (),
    encoding: str | None = None,
    id: str | None = None,
    allow_unlabelled: bool = False,
    image_size: int | None = None,
    group: Any = None,
    max_rows_per_group: int | None = None,
    ledger: folders.PathLike | None = None,
    budget: float | accounting.Budget | None = None,
    composition: str | None = None,
    allow: Sequence[str] = (),
    seed: int = 0,
    noise_seed: int | None = None,
    out: folders.PathLike | None = None,
    private_dir: folders.PathLike | None = None,
    progress: bool = False,
    **options: Any,
) -> result.Result:
    """Trains a model with differential privacy for its training labels, and returns a `Result`.

    Every call draws new noise, so two calls on the same labels cost the sum of their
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
        a table, a list of dicts, or the name or path of a source.
      y: The private labels, or the name of their column. A source may have its own.
      classes: The public class set: a count N for 0 to N - 1, or a list. Do not
        compute it from `y`. A source's metadata may give it.
      range: In place of `classes`, the public bounds of labels that are numbers. Labels
        outside are clipped. Do not compute it from `y`.
      loss: For numbers, "squared" (default) or "poisson".
      pair: Two columns, of which the label names the preferred one; `classes` may give the
        label that stands for each. Or True, for `x` of the shape [rows, 2, ...] and labels 0 and 1.
      chosen: With `rejected`, in place of `pair` and a label: the column of preferred items.
      rejected: The column of the other items; see `chosen`.
      epsilon: The privacy budget; a smaller one is more private. It is required, except for the
        method "none", and for a mechanism object, whose own epsilon it then caps.
      delta: The delta that may be spent. A method that needs none still reports 0.
      method: "auto", "alibi", "rr", "subset", "lp-mst", "cluster-prior",
        "cluster-counts", "staged-counts", "label-sums", "pate", "pate-fm", "dp-sgd",
        "pd-sgd", or "none" for no privacy. For numbers: "auto", "staged-sums", "unbiased",
        "rr-on-bins", "dp-sgd" or "none". The names stand for Additive Laplace with Iterative
        Bayesian Inference (ALIBI), randomized response (rr), label-private multi-stage training
        (lp-mst), Private Aggregation of Teacher Ensembles (PATE, with FixMatch in "pate-fm"),
        and differentially private and plausibly deniable stochastic gradient descent.
        Or a function of your own, called as `methods.cluster_counts` is.
      mechanism: The noise to add. For "alibi": "laplace", "gaussian", "rr", "subset" or a
        `Randomizer`. For "cluster-counts" and "label-sums", a `Totals`. For numbers, "unbiased",
        "laplace" or a `GridLaplace`, `RROnBins` or `OptimalUnbiased`. "auto" takes any of these.
      post_processing: How noisy labels become training targets; one of
        `mechanisms.POST_PROCESSINGS`.
      model: "trees", "sparse-linear", "linear", "mlp", "cnn", "resnet18",
        "wrn-DEPTH-WIDTH", or your own that returns logits: a flax linen or NNX module,
        or a pair `(init, apply)`.
      encoder: The transform of the features before the model: "patches", "kernel", "whiten",
        "standardize", "scattering", "bytes" or "none", which your own module gets by default.
        Or for images and text, "pretrained:NAME" with a Hugging Face name or a folder, or any
        function from a batch to vectors.
      effort: "high" spends more time for a better accuracy; the default is "normal".
      test: Data that you declare public: a pair of features and labels, or as `x`. By
        default, the test split of a built-in data set. They are scored once, and never used for
        tuning.
      public: Unlabelled public features. With them PATE protects whole records.
      votes: For PATE, in place of `y`: [rows, classes] of the counts of votes that
        teachers trained elsewhere, on disjoint data, cast on `x`; or an .npy file.
      manifest: For labels from `randomize`, their `Manifest` or its path, if it is not beside the
        table's file. The labels then get no further noise, and nothing is spent. One that lies
        beside the file is refused together with `epsilon`.
      test_manifest: The same for `test`, whose scores are then corrected for the noise.
      ignore: Columns that are not features.
      categorical: Columns to read as categories, whatever they look like.
      text: Columns to read as free text, likewise.
      encoding: The encoding of text files without a byte order mark, such as "cp1251".
      id: The column that names each row; it is not a feature.
      allow_unlabelled: Leave out rows with an empty label. Which rows those are is public.
      image_size: The side to which a folder's images are scaled; for a pretrained encoder,
        any images.
      group: Each row's person, or the name of that column. The guarantee is then for
        all of a person's labels together.
      max_rows_per_group: The most rows to use of one person. The default, 1, is refused if it
        would leave most labels unused.
      ledger: A file that adds up the privacy cost of all runs, and refuses to pass its budget.
      budget: The total epsilon, or `Budget`, of a new ledger.
      composition: How a new ledger adds its releases up. "sum" takes any. "gaussian" takes only
        Gaussian noise, and charges less; it is the default if the first release has such noise.
      allow: The names of refusals to overrule, such as "column:notes". Each refusal gives its
        name, and the privacy statement lists them.
      seed: Fixes the weights, batches and splits, but not the noise.
      noise_seed: Fixes the noise, for research. The guarantee is then marked as not secret:
        whoever guesses the seed can remove the noise.
      out: A folder to save the result in; safe to share.
      private_dir: A folder for the release and the checkpoints, from which a killed
        run resumes. Never share it. With `out` it defaults to `out` + ".private".
      progress: Whether to report on standard error.
      **options: Fields of `training.Recipe`, such as `epochs`, and the method's own
        settings, such as `teachers`: the flags of `labeldp train`, with underscores.
        `optimizer` may be any of optax's, and `aggregator` your own `Aggregator`.

    Raises:
      ValueError: a subclass from `labeldp_jax.errors`, for bad input, before any
        noise is drawn or file written.
    """
    start = time.perf_counter()
    begun = migrations.begun(folders.private_path(out, private_dir))
    begun_with = reading.begun_with(folders.private_path(out, private_dir))
    shown = ConsoleProgress(progress)
    with hosts.all_or_none():
        named = {
            "method": method,
            "epsilon": epsilon,
            "delta": delta,
            "mechanism": mechanism,
            "post_processing": post_processing,
            "model": model,
            "encoder": encoder,
            "effort": effort,
            "seed": seed,
            "noise_seed": noise_seed,
            "max_rows_per_group": caps.check_cap(group, max_rows_per_group),
        }
        settings = Settings.of(named | options)
        allowed = Allowed.of(allow)
        hosts.check_joined(allowed)
        book = LedgerFile.at(ledger, budget, composition, allowed)
        manifest = reading.find_manifest(x, manifest, epsilon)
        how = reading.Reading(
            range=range,
            loss=loss,
            pair=pair,
            chosen=chosen,
            rejected=rejected,
            ignore=ignore,
            categorical=categorical,
            text=text,
            encoding=encoding,
            id=id,
            group=group,
            allow_unlabelled=allow_unlabelled,
            image_size=image_size,
            private_features=settings.hides_features,
            is_protected=settings.method != "none",
            allow=allowed.names,
            **begun_with,
        ).with_encoder(encoder, options.get("bfloat16"), shown)
        given = inputs.check(
            x,
            y,
            classes,
            how,
            test=test,
            public=public,
            votes=votes,
            manifest=manifest,
            test_manifest=test_manifest,
        )
        info = given.info(settings.max_rows_per_group)
        plan = settings.plan(dataclasses.replace(info, begun=begun))
        private = folders.private_folder(out, private_dir, [ledger])
        is_resume = has_run(private)
        if not is_resume:
            caps.check_use(given.groups, max_rows_per_group)
        if plan.planned.guarantee.epsilon is not None:
            given.check_overlaps(allowed)
        concerns = reporting.concerns(plan.planned.guarantee, settings, given)
        bill = None
        # Labels with a manifest were paid for when they were randomized.
        if given.manifest is None:
            bill = running.bill_of(settings, plan, given, book, group, shown)
            concerns += bill.check(
                given.public_columns, "--ignore", is_resume=is_resume
            )
        given = given._replace(table=None)
        pa.default_memory_pool().release_unused()  # A large table is no longer needed.
        given.say_columns(shown)
        if settings.method == "auto" and encoder is None:
            given.suggest_encoder(shown)
        if not plan.reads_sparse:
            given.warn_of_dense_use()
        given.warn_of_unnamed_test()
        for concern in concerns:
            warnings.warn(concern, errors.PrivacyWarning, stacklevel=2)

    identity = settings.describe() | given.space.describe()
    identity["releases"] = plan.releases or ()
    if private is not None or hosts.are_many():
        identity |= given.digests()
    hosts.check_same(
        {
            "ledger": book is None,
            "out": out is None,
            "versions": reporting.versions(),
            "guarantee": dataclasses.asdict(plan.planned.guarantee),
        }
    )
    with contextlib.ExitStack() as held:
        if out is not None:
            reserved = folders.reserved(
                Path(out), lambda: folders.check_out(Path(out), may_resume=is_resume)
            )
            hosts.by_leader(lambda: held.enter_context(reserved))
        workspace = held.enter_context(open_store(private, identity))
        outcome, guarantee, spent = running.run(
            settings, plan, given, bill, workspace, shown
        )
        fitted = result.Result(
            guarantee,
            result.classes_of(given.space),
            outcome.predictor.input_shape(given.x.shape[1:]),
            reporting.build(settings, given, plan, outcome, guarantee, spent, start)
            | {"allowed": [*allowed.names], "warnings": concerns},
            given.x.dtype.name,
            outcome.predictor,
            given.schema,
            private and private.resolve(),
            given.space,
            given.embedder,
        )
        if out is not None:
            hosts.by_leader(lambda: result.write(fitted, Path(out)))
    return fitted
