"""Training in one call: `fit` pays for a prepared run, carries it out, and saves the result."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from labeldp_jax import accounting, array_ops, mechanisms, randomness, training
from labeldp_jax.app import inputs, reading, reporting, result, updating
from labeldp_jax.app.exchange import answering
from labeldp_jax.app.exchange.asking import AskedLabels
from labeldp_jax.app.plans.base import Context, MethodFunction, Outcome
from labeldp_jax.app.preparing import Prepared, prepare
from labeldp_jax.app.run import folders, people, private_run
from labeldp_jax.app.run.budget import PlannedGuarantee
from labeldp_jax.app.run.labels import Records, RunLabels
from labeldp_jax.app.run.store import RunStore
from labeldp_jax.app.weighting import PerRow
from labeldp_jax.base import Json
from labeldp_jax.labels.class_values import Classes
from labeldp_jax.runtime import hosts


def _row_order(prepared: Prepared, noise_key: jax.Array) -> np.ndarray:
    """Returns the places of the rows to use, in an order that says nothing of the input's."""
    data = prepared.data
    order_key = randomness.named_key(noise_key, "order")
    order = array_ops.canonical_order(order_key, data.x, data.sparse_x)
    if prepared.update is not None:
        order = order[prepared.update.is_used[order]]
    if data.groups is None:
        return order
    cap_key = randomness.named_key(noise_key, "cap")
    cap = prepared.settings.max_rows_per_group or 1
    return order[people.within_cap(cap_key, data.groups[order], cap)]


def _context(
    prepared: Prepared, order: np.ndarray, x: np.ndarray, store: RunStore
) -> Context:
    """Returns the public inputs of the plan, for the rows in `order`, whose features are `x`."""
    data, progress = prepared.data, prepared.progress
    pool, groups = x, None
    if data.hides_features:
        blank = np.zeros((1, *x.shape[1:]), x.dtype)
        pool = blank if data.public is None else data.public
    if data.groups is not None:
        progress.say(
            f"groups: {len(order):,} of the {len(data.y):,} labels are within the cap"
        )
        if not (data.hides_features or prepared.begun.is_of_first_plans):
            groups = people.numbered(data.groups[order])
    earlier = new_rows = None
    if (update := prepared.update) is not None:
        earlier = update.earlier.released(update.ids.hashes[order])
        new_rows = np.flatnonzero(update.is_new[order])
        progress.say(
            f"update: {len(new_rows):,} new rows, beside {len(earlier.rows):,} released"
        )
    of_rows = {name: values[order] for name, values in data.weighted_by.items()}
    return Context(
        pool,
        len(x),
        jax.random.key(prepared.settings.seed),
        store,
        progress,
        handed_over=None if data.manifest is None else data.y[order],
        sparse_x=None if data.sparse_x is None else data.sparse_x[order],
        groups=groups,
        weights=of_rows.get("weight"),
        offsets=data.exposure and data.exposure.offsets(of_rows["exposure"]),
        earlier=earlier,
        new_rows=new_rows,
    )


def _train(
    prepared: Prepared, store: RunStore
) -> tuple[Outcome, accounting.Guarantee, Json | None]:
    """Pays for the run and carries out its plan.

    Returns:
      What the method made, the guarantee of all that it drew, and any ledger's totals.
    """
    settings, data, plan = prepared.settings, prepared.data, prepared.plan
    run, earlier = prepared.run, prepared.earlier
    paid = run.pay(store) if run else None
    noise_key = run.noise_key if run else randomness.noise_key(settings.noise_seed)
    order = store.once("order", lambda: _row_order(prepared, noise_key))
    x, y = array_ops.take(data.x, order), data.y[order]
    context = _context(prepared, order, x, store)
    if data.manifest is not None:
        prepared.progress.say(data.manifest.paid)
        no_labels = RunLabels(Records(y[:0]), PlannedGuarantee(), (), noise_key)
        return plan.run(context, no_labels), data.manifest.guarantee, None

    if prepared.update is not None:
        # These labels have been paid for once, and no release may read them.
        y[~prepared.update.is_new[order]] = 0
    if paid is None:
        assert prepared.exchange is not None and data.ids is not None
        labels: RunLabels = AskedLabels(
            prepared.exchange,
            data.ids.hashes[order],
            answering.described(data.space),
            plan.planned,
            plan.releases,
            noise_key,
            store,
        )
    else:
        records = Records(y, x if data.hides_features else None, order)
        labels = paid.labels(records, plan.releases)
    outcome, guarantee = plan.run(context, labels), labels.guarantee()
    if earlier is not None and not earlier.guarantee.secret_noise:
        guarantee = dataclasses.replace(guarantee, secret_noise=False)
    # Every host must take this branch or none, though only the leader's store has the folder.
    if prepared.private and data.ids is not None and outcome.released is not None:
        updating.keep(
            store,
            data,
            order,
            outcome.released,
            earlier,
            method=outcome.chosen.get("method", settings.method),
            guarantee=guarantee,
            cap=settings.max_rows_per_group,
            allowed=prepared.allowed,
        )
    return outcome, guarantee, paid.totals if paid else None


def _result(prepared: Prepared, store: RunStore, start: float) -> result.Result:
    """Trains, and reports on the run that began at the clock's `start`."""
    data, update, progress = prepared.data, prepared.update, prepared.progress
    outcome, guarantee, totals = _train(prepared, store)
    if not progress.recorded:
        for figures in outcome.history or ():
            progress.record(figures)
    report = reporting.build(
        prepared.settings, data, prepared.plan, outcome, guarantee, totals, start
    )
    report |= {
        "exchange": prepared.exchange is not None,
        "new_rows": None if update is None else int(update.is_new.sum()),
        "allowed": prepared.allowed,
        "warnings": prepared.concerns,
    }
    return result.Result(
        guarantee=guarantee,
        classes=result.classes_of(data.space),
        input_shape=outcome.predictor.input_shape(data.x.shape[1:]),
        report=report,
        _input_dtype=data.x.dtype.name,
        _network=outcome.predictor.in_numpy(),
        _schema=data.schema,
        _private_dir=prepared.private and prepared.private.resolve(),
        _space=data.space,
        _embedder=data.embedder,
        _exposure=data.exposure,
    )


def fit(
    x: object,
    y: ArrayLike | None = None,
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
    test: object = None,
    public: object = None,
    votes: inputs.Votes | None = None,
    manifest: reading.ManifestOrPath | None = None,
    test_manifest: reading.ManifestOrPath | None = None,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    text: Sequence[str] = (),
    encoding: str | None = None,
    decimal: str | None = None,
    id: str | ArrayLike | None = None,
    update: folders.PathLike | None = None,
    exchange: folders.PathLike | None = None,
    allow_unlabelled: bool = False,
    image_size: int | None = None,
    group: object = None,
    max_rows_per_group: int | None = None,
    weight: PerRow | None = None,
    exposure: PerRow | None = None,
    ledger: folders.PathLike | None = None,
    budget: float | accounting.Budget | None = None,
    composition: str | None = None,
    allow: Sequence[str] = (),
    seed: int = 0,
    noise_seed: int | None = None,
    out: folders.PathLike | None = None,
    private_dir: folders.PathLike | None = None,
    progress: bool = False,
    callback: Callable[[Json], object] | None = None,
    **options: object,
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
        "pd-sgd", or "none" for no privacy. For numbers: "auto", "staged-sums", "two-part",
        "unbiased", "rr-on-bins", "dp-sgd" or "none". The names stand for Additive Laplace with
        Iterative Bayesian Inference (ALIBI), randomized response (rr), label-private multi-stage
        training (lp-mst), Private Aggregation of Teacher Ensembles (PATE, with FixMatch in
        "pate-fm"), and differentially private and plausibly deniable stochastic gradient descent.
        Or a function of your own, called as `methods.cluster_counts` is.
      mechanism: The noise to add. For "alibi": "laplace", "gaussian", "rr", "subset" or a
        `Randomizer`. For "cluster-counts" and "label-sums", a `Totals`. For numbers, "unbiased",
        "laplace" or a `GridLaplace`, `RROnBins` or `OptimalUnbiased`. "auto" takes any of these.
      post_processing: How noisy labels become training targets; one of
        `mechanisms.POST_PROCESSINGS`.
      model: "trees", "sparse-linear", "linear", "mlp", "cnn", "fast-cnn", "resnet18",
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
      test_manifest: The manifest of `test`, whose scores are then corrected for the noise.
      ignore: Columns that are not features.
      categorical: Columns to read as categories, whatever they look like.
      text: Columns to read as free text, whatever they look like.
      encoding: The encoding of text files without a byte order mark, such as "cp1251".
      decimal: The decimal mark, "." or ",", of cells such as 1.234 that can be read with either.
      id: The column that names each row, which is then no feature; "file" for a folder of images;
        or the ids themselves. A ledger then charges these rows alone.
      update: The `out` or the private folder of an earlier run with `id`. Its releases are kept,
        and only the rows that it has not seen are released. `x` holds the old rows and the new.
      exchange: A folder for requests to another party, who holds the labels and calls `answer`.
        While an answer is missing, this raises `errors.WaitingError`; repeat the call then.
      allow_unlabelled: Leave out rows with an empty label. Which rows those are is public.
      image_size: The side to which a folder's images are scaled; for a pretrained encoder,
        any images.
      group: Each row's person, or the name of that column. The guarantee is then for
        all of a person's labels together.
      max_rows_per_group: The most rows to use of one person. The default, 1, is refused if it
        would leave most labels unused.
      weight: How much each row counts in training, or the name of that column. Weights are
        public, so they must not depend on the labels. Only the models of tables take them.
      exposure: For numbers from 0 up: a public size of each row, such as the years that a policy
        ran, or the name of that column. It multiplies the prediction, and sets the loss "poisson".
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
      callback: Gets a dictionary of figures after each epoch: those of the report's `history`,
        which the guarantee covers. A model without epochs, such as trees, gives its history
        once it is fitted. DP-SGD and PD-SGD have no such figures.
      **options: Fields of `training.Recipe`, such as `epochs`, and the method's own
        settings, such as `teachers`: the flags of `labeldp train`, with underscores.
        `optimizer` may be any of optax's, and `aggregator` your own `Aggregator`.

    Raises:
      ValueError: a subclass from `labeldp_jax.errors`, for bad input, before any
        noise is drawn or file written.
    """
    arguments: dict[str, Any] = {**locals()}
    start = time.perf_counter()
    further = arguments.pop("options")
    prepared = prepare(**arguments, **further)
    pa.default_memory_pool().release_unused()  # A large table is no longer needed.
    data, plan = prepared.data, prepared.plan
    data.say_columns(prepared.progress)
    if prepared.settings.method == "auto" and encoder is None:
        data.suggest_encoder(prepared.progress)
    if not plan.reads_sparse:
        data.warn_of_dense_use()
    data.warn_of_unnamed_test()
    private_run.warn(prepared.concerns)

    hosts.check_same(
        {
            "ledger": ledger is None,
            "out": out is None,
            "versions": reporting.versions(),
            "guarantee": dataclasses.asdict(plan.planned.guarantee),
        }
    )
    check_out = functools.partial(folders.check_out, may_resume=prepared.is_resume)
    identity = prepared.identity()
    with private_run.open_folders(out, check_out, prepared.private, identity) as store:
        fitted = _result(prepared, store, start)
        if out is not None:
            hosts.by_leader(lambda: result.write(fitted, Path(out)))
    return fitted


def check(x: object, y: ArrayLike | None, **options: Any) -> inputs.Inputs:
    """Makes every check that `fit` would before it spends, and returns the data as it read them."""
    return prepare(x, y, **options).data
