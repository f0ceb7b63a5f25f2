"""Training in one call: `fit` reads the data, plans and runs a method, and saves the result."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from labeldp_jax import accounting, array_ops, errors, mechanisms, randomness, training
from labeldp_jax.app import inputs, reading, reporting, result, updating
from labeldp_jax.app.exchange import answering
from labeldp_jax.app.exchange.asking import AskedLabels
from labeldp_jax.app.inputs import Inputs
from labeldp_jax.app.plans.base import Context, MethodFunction, Outcome, Plan, refuse
from labeldp_jax.app.progress import ConsoleProgress
from labeldp_jax.app.run import folders, migrations, people, private_run
from labeldp_jax.app.run.budget import PlannedGuarantee
from labeldp_jax.app.run.history import History
from labeldp_jax.app.run.labels import Records, RunLabels
from labeldp_jax.app.run.ledger_file import LedgerFile
from labeldp_jax.app.run.private_run import PrivateRun
from labeldp_jax.app.run.store import RunStore, has_run
from labeldp_jax.app.settings import Settings
from labeldp_jax.app.updating import Earlier
from labeldp_jax.app.weighting import PerRow
from labeldp_jax.base import Json, Progress
from labeldp_jax.labels.class_values import Classes
from labeldp_jax.refusals import Allowed
from labeldp_jax.runtime import hosts

_STOP_AFTER_CHECKS = "stop after checks"


class _Checked(Exception):
    """Leaves `fit` with its `Inputs`, before anything is drawn or written."""


class _Update(NamedTuple):
    """The releases that a run keeps, and bool[rows] of the rows that none of them has seen."""

    earlier: Earlier
    is_new: np.ndarray

    def paying(self, data: Inputs) -> Inputs:
        """Returns the rows that the run is charged for."""
        assert data.ids is not None
        return data._replace(
            x=array_ops.take(data.x, np.flatnonzero(self.is_new)),
            y=data.y[self.is_new],
            groups=None if data.groups is None else data.groups[self.is_new],
            table=None if data.table is None else data.table.filter(self.is_new),
            fingerprints={},
            ids=data.ids.of_rows(self.is_new),
        )


def _private_run(
    settings: Settings,
    plan: Plan,
    data: Inputs,
    ledger_file: LedgerFile | None,
    group: object,
    progress: ConsoleProgress,
) -> PrivateRun:
    """Describes the cost of training on true labels. `group` is the user's argument."""
    details: Json = {"method": settings.method, "mu": plan.planned.mu}
    if ledger_file is not None:
        features = data.comparable()["features"]
        details |= people.ledger_fields(group, data.groups, features)
    noise_seed = settings.noise_seed
    if noise_seed is None and plan.releases == ():
        noise_seed = settings.seed  # A run with nothing to hide can repeat exactly.
    return PrivateRun(
        command="train",
        planned=plan.planned,
        # Each host has a key of its own, and only what the leader draws is kept or used.
        noise_key=randomness.noise_key(noise_seed),
        history=History.of(
            data.x if data.table is None else data.table,
            data.y,
            data.space,
            data.origin.label,
            looks_back=progress.enabled and hosts.is_leader(),
        ),
        ledger_file=ledger_file,
        details=details,
        ids=None if data.hides_features else data.ids,  # The total is published.
        progress=progress,
    )


def _row_order(
    noise_key: jax.Array, data: Inputs, cap: int | None, update: _Update | None
) -> np.ndarray:
    """Returns the places of the rows to use, in an order that says nothing of the input's."""
    order_key = randomness.named_key(noise_key, "order")
    order = array_ops.canonical_order(order_key, data.x, data.sparse_x)
    if update is not None:
        assert data.ids is not None
        order = order[(update.is_new | update.earlier.is_in_a_bag(data.ids))[order]]
    if data.groups is None:
        return order
    cap_key = randomness.named_key(noise_key, "cap")
    return order[people.within_cap(cap_key, data.groups[order], cap or 1)]


def _train(
    settings: Settings,
    plan: Plan,
    data: Inputs,
    run: PrivateRun | None,
    store: RunStore,
    progress: Progress,
    begun: migrations.Begun,
    update: _Update | None,
    exchange: Path | None,
    overruled: Sequence[str],
) -> tuple[Outcome, accounting.Guarantee, Json | None]:
    """Pays for the run and carries out its plan.

    Args:
      run: None for labels with a manifest, which were paid for when they were randomized,
        and for those that another party answers for in the folder `exchange`.

    Returns:
      What the method made, the guarantee of all that it drew, and any ledger's totals.
    """
    paid = run.pay(store) if run else None
    noise_key = run.noise_key if run else randomness.noise_key(settings.noise_seed)
    cap = settings.max_rows_per_group
    order = store.once("order", lambda: _row_order(noise_key, data, cap, update))
    if data.groups is not None:
        progress.say(
            f"groups: {len(order):,} of the {len(data.y):,} labels are within the cap"
        )
    x = array_ops.take(data.x, order)
    y = data.y[order]
    sparse_x = None if data.sparse_x is None else data.sparse_x[order]
    pool = x
    if data.hides_features:
        blank = np.zeros((1, *x.shape[1:]), x.dtype)
        pool = blank if data.public is None else data.public
    groups = None
    if data.groups is not None and not (data.hides_features or begun.is_of_first_plans):
        groups = people.numbered(data.groups[order])
    of_rows = {name: values[order] for name, values in data.weighted_by.items()}
    context = Context(
        pool,
        len(x),
        jax.random.key(settings.seed),
        store,
        progress,
        sparse_x=sparse_x,
        groups=groups,
        weights=of_rows.get("weight"),
        offsets=data.exposure and data.exposure.offsets(of_rows["exposure"]),
    )
    if data.manifest is not None:
        progress.say(data.manifest.paid)
        context = dataclasses.replace(context, handed_over=y)
        no_labels = RunLabels(Records(y[:0]), PlannedGuarantee(), (), noise_key)
        return plan.run(context, no_labels), data.manifest.guarantee, None

    ids = np.zeros(0, np.uint64) if data.ids is None else data.ids.hashes[order]
    if update is not None:
        is_new = update.is_new[order]
        earlier = update.earlier.released(ids)
        progress.say(
            f"update: {is_new.sum():,} new rows, beside {len(earlier.rows):,} released"
        )
        context = dataclasses.replace(
            context, earlier=earlier, new_rows=np.flatnonzero(is_new)
        )
        # The other labels have been paid for once, and no release may read them.
        y = y * is_new
    if paid is None:
        assert exchange is not None
        described = answering.described(data.space)
        labels: RunLabels = AskedLabels(
            exchange, ids, described, plan.planned, plan.releases, noise_key, store
        )
    else:
        records = Records(y, x if data.hides_features else None, order)
        labels = paid.labels(records, plan.releases)
    outcome, guarantee = plan.run(context, labels), labels.guarantee()
    if update is not None and not update.earlier.guarantee.secret_noise:
        guarantee = dataclasses.replace(guarantee, secret_noise=False)
    if data.ids is not None and outcome.released is not None and store.is_lasting:
        about, seen = updating.seen_with(data.ids, update.earlier if update else None)
        about |= updating.terms_of(guarantee, cap, data.space.describe())
        about["method"] = outcome.chosen.get("method", settings.method)
        about["allowed"] = overruled
        about["guarantee"] = dataclasses.asdict(guarantee)
        updating.keep(store, about, seen, outcome.released, ids)
    return outcome, guarantee, paid.totals if paid else None


def _check_exchange(settings: Settings, private: Path | None, ledger: object) -> None:
    """Raises if a run whose labels are another party's has a setting that it cannot honour."""
    if private is None:
        raise errors.SettingsError(
            "A run that waits for answers needs --out or --private-dir."
        )
    refuse(
        "With --exchange",
        ledger=ledger,
        mechanism=settings.own.get("mechanism"),
        post_processing=settings.own.get("post_processing"),
        validation_fraction=settings.recipe.get("validation_fraction") or None,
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
    start = time.perf_counter()
    private = folders.private_path(out, private_dir)
    begun = migrations.begun(private)
    begun_with = reading.begun_with(private)
    console = ConsoleProgress(progress, callback)
    stops_after_checks = options.pop(_STOP_AFTER_CHECKS, False)
    with hosts.all_or_none():
        common = {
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
            "max_rows_per_group": people.check_cap(group, max_rows_per_group),
        }
        earlier = None if update is None else Earlier.read(update)
        if earlier is not None:
            if method not in ("auto", earlier.about["method"]):
                raise errors.SettingsError(
                    "An update has its run's method; leave it out."
                )
            common["method"] = earlier.about["method"]
            common["epsilon"] = earlier.about["epsilon"] if epsilon is None else epsilon
        settings = Settings.of(common | options)
        if exchange is not None:
            hosts.check_alone("A run with an exchange")
            _check_exchange(settings, private, ledger)
        if callback is not None and settings.method in ("dp-sgd", "pd-sgd"):
            raise errors.SettingsError(
                f"The method {settings.method} publishes no figure of its steps, so it "
                "takes no callback."
            )
        allowed = Allowed.of(allow)
        hosts.check_joined(allowed)
        ledger_file = LedgerFile.at(ledger, budget, composition, allowed)
        manifest = reading.find_manifest(x, manifest, epsilon)
        how_to_read = reading.Reading(
            range=range,
            loss=loss,
            pair=pair,
            chosen=chosen,
            rejected=rejected,
            ignore=ignore,
            categorical=categorical,
            text=text,
            encoding=encoding,
            decimal=decimal,
            id=id,
            group=group,
            weight=weight,
            exposure=exposure,
            allow_unlabelled=allow_unlabelled,
            image_size=image_size,
            private_features=settings.hides_features,
            is_protected=settings.method != "none",
            is_remote=exchange is not None,
            needs_ids=exchange is not None or update is not None,
            allow=allowed.names,
            **begun_with,
        ).with_encoder(encoder, options.get("bfloat16"), console)
        data = inputs.check(
            x,
            y,
            classes,
            how_to_read,
            test=test,
            public=public,
            votes=votes,
            manifest=manifest,
            test_manifest=test_manifest,
        )
        info = data.info(settings.max_rows_per_group)
        info = dataclasses.replace(info, begun=begun, is_remote=exchange is not None)
        updated = None
        if earlier is not None:
            assert data.ids is not None
            updated = _Update(earlier, earlier.is_new(data.ids, allowed))
            info = dataclasses.replace(info, new_rows=int(updated.is_new.sum()))
        plan = settings.plan(info)
        if earlier is not None:
            cap = settings.max_rows_per_group
            earlier.check(
                updating.terms_of(plan.planned.guarantee, cap, data.space.describe())
            )
        private = folders.private_folder(out, private_dir, [ledger])
        is_resume = has_run(private)
        if not is_resume:
            people.check_default_cap(data.groups, max_rows_per_group)
        if plan.planned.guarantee.epsilon is not None:
            data.check_overlaps(allowed)
        concerns = reporting.concerns(plan.planned.guarantee, settings, data)
        run = None
        if data.manifest is None and exchange is None:
            paying = updated.paying(data) if updated else data
            run = _private_run(settings, plan, paying, ledger_file, group, console)
            concerns += run.check(
                data.public_columns, "--ignore", may_be_paid=is_resume
            )
        data = data._replace(table=None)
        pa.default_memory_pool().release_unused()  # A large table is no longer needed.
        data.say_columns(console)
        if settings.method == "auto" and encoder is None:
            data.suggest_encoder(console)
        if not plan.reads_sparse:
            data.warn_of_dense_use()
        data.warn_of_unnamed_test()
        private_run.warn(concerns)

    if stops_after_checks:
        raise _Checked(data)
    identity = settings.describe() | data.space.describe() | begun.identity
    identity["releases"] = plan.releases or ()
    if private is not None or hosts.are_many():
        identity |= data.digests()
    if how_to_read.needs_ids and data.ids is not None:
        identity["ids"] = array_ops.digest(data.ids.hashes)
        identity["update"] = earlier and earlier.digest
        identity["exchange"] = exchange is not None
    hosts.check_same(
        {
            "ledger": ledger_file is None,
            "out": out is None,
            "versions": reporting.versions(),
            "guarantee": dataclasses.asdict(plan.planned.guarantee),
        }
    )
    check_out = functools.partial(folders.check_out, may_resume=is_resume)
    with private_run.open_folders(out, check_out, private, identity) as store:
        inherited = earlier.about["allowed"] if earlier else ()
        overruled = [*dict.fromkeys([*inherited, *allowed.names])]
        folder = None if exchange is None else Path(exchange)
        outcome, guarantee, totals = _train(
            settings, plan, data, run, store, console, begun, updated, folder, overruled
        )
        if not console.recorded:
            for figures in outcome.history or ():
                console.record(figures)
        report = reporting.build(
            settings, data, plan, outcome, guarantee, totals, start
        )
        report |= {"exchange": exchange is not None, "new_rows": info.new_rows}
        fitted = result.Result(
            guarantee=guarantee,
            classes=result.classes_of(data.space),
            input_shape=outcome.predictor.input_shape(data.x.shape[1:]),
            report=report | {"allowed": overruled, "warnings": concerns},
            _input_dtype=data.x.dtype.name,
            _network=outcome.predictor.in_numpy(),
            _schema=data.schema,
            _private_dir=private and private.resolve(),
            _space=data.space,
            _embedder=data.embedder,
            _exposure=data.exposure,
        )
        if out is not None:
            hosts.by_leader(lambda: result.write(fitted, Path(out)))
    return fitted


def check(x: object, y: ArrayLike | None, **options: Any) -> Inputs:
    """Makes every check that `fit` would before it spends, and returns the data as it read them."""
    options[_STOP_AFTER_CHECKS] = True
    try:
        fit(x, y, **options)
    except _Checked as checked:
        return checked.args[0]
    raise AssertionError("fit went past its checks.")
