"""The methods in which a trusted trainer releases totals over many rows, once."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from scipy import special

from labeldp_jax import accounting, features, mechanisms, models, storage, training
from labeldp_jax.api.settings import Settings, describe_mechanism
from labeldp_jax.learners import choosing as learner
from labeldp_jax.learners import defaults
from labeldp_jax.learners import search as head
from labeldp_jax.learners import totals as moments
from labeldp_jax.learners.predictor import Mixture, Network
from labeldp_jax.methods.common import clusters as cluster_release
from labeldp_jax.methods.common import held_out
from labeldp_jax.runs.job import (
    Facts,
    Job,
    Outcome,
    Plan,
    empty_ledger,
    gaussian_mu,
    stated,
)


class _Measured(NamedTuple):
    """The arguments of `moments.fit`, the ledger, and a description."""

    points: np.ndarray
    totals: moments.Totals
    precision: Any
    ledger: accounting.Ledger
    about: dict[str, Any]


_MOST_POINTS = 500_000

_Measure = Callable[[Job, np.ndarray, np.ndarray, accounting.Ledger], _Measured]
"""Releases totals of the given rows, from the encoded features of all rows."""


def _student(settings: Settings, facts: Facts) -> learner.Learner | None:
    """Returns the network to distil the head into, if the user asked for one."""
    if settings.model in (None, "linear") and not settings.wants_sgd:
        return None
    return learner.plan(
        dataclasses.replace(settings, encoder=None), facts, prefer_head=False
    )


def _distil(
    job: Job, student: learner.Learner, logits: np.ndarray
) -> tuple[Network, learner.Fitted]:
    job.progress.say("distilling the linear head into the network")
    encoder, x = student.encode(job)
    targets = special.softmax(logits, axis=-1)
    task = learner.Task(x, optax.softmax_cross_entropy, targets, np.arange(len(x)))
    fitted = student.fit(job, task, name="student")
    return Network(encoder, student.model, fitted.variables), fitted


def _plan(
    settings: Settings,
    facts: Facts,
    name: str,
    event: accounting.Event,
    measure: _Measure,
) -> Plan:
    settings.refuse("mechanism", "post_processing")
    settings.need_fitted_encoder(settings.encoder)
    student = _student(settings, facts)
    plain = dataclasses.replace(settings, model=None, recipe={})
    teacher = learner.plan(plain, facts, prefer_head=True)
    passes = head.PASSES if student else settings.recipe.get("epochs", head.PASSES)

    holding, empty = held_out.plan(settings, facts), empty_ledger(settings)
    promised = (empty.add(event, secret_noise=True), *holding.promised(empty))
    promise = stated(settings, *promised)

    def run(job: Job) -> Outcome:
        encoder, x = teacher.encode(job)
        rows, kept = job.split(holding.fraction)
        measured = measure(job, x, rows, empty)
        choice = moments.fit(
            job.public_rng("fission"),
            measured.points,
            measured.totals,
            precision=measured.precision,
            passes=passes,
            progress=job.progress,
        )
        network = Network(
            encoder, teacher.model, training.linear_variables(choice.weights)
        )
        chosen = {
            "mechanism": measured.about,
            "encoder": teacher.encoder,
            "model": models.describe(teacher.model),
            "prior_scale": choice.prior_scale,
            "gain": choice.gain,
        }
        if student is not None:
            logits = training.linear_logits(choice.weights, x)
            network, fitted = _distil(job, student, logits)
            chosen["student"] = fitted.chosen
        validation, ledgers = holding.report(job, kept, empty, network)
        report = {"validation": validation, "chosen": chosen, "history": choice.history}
        return Outcome(
            Mixture((network,)), stated(settings, measured.ledger, *ledgers), report
        )

    return Plan(promise, (name, "validation"), run, mu=gaussian_mu(settings, *promised))


def cluster_counts(settings: Settings, facts: Facts) -> Plan:
    """Counts the classes in small clusters of rows, under pure DP."""
    epsilon = settings.needed_epsilon
    cluster_release.check(epsilon, facts)

    def measure(
        job: Job, x: np.ndarray, rows: np.ndarray, ledger: accounting.Ledger
    ) -> _Measured:
        count = defaults.num_clusters(len(rows), facts.num_classes, epsilon)
        mechanism, cells, counts, ledger = cluster_release.release(
            job,
            x,
            rows,
            ledger,
            epsilon=epsilon,
            facts=facts,
            count=count,
        )
        sizes = np.bincount(cells).astype(np.float32)
        variances = mechanism.coupling * (
            mechanism.variance + moments.label_variance(facts.num_classes) * sizes
        )
        # Of very many rows a sample from each cluster predicts its counts well enough.
        kept = np.flatnonzero(
            job.public_rng("points").random(len(rows)) * len(rows) < _MOST_POINTS
        )
        kept = np.union1d(kept, np.unique(cells, return_index=True)[1])
        x, cells = x[rows[kept]], cells[kept]
        design = (sizes / np.bincount(cells))[cells].astype(np.float32)
        if x.size * facts.num_classes > head.MAX_WORK:
            x, design = features.cluster_means(x, cells, len(sizes)), sizes
            cells = np.arange(len(sizes), dtype=np.int32)
        totals = moments.Totals(counts.astype(np.float32), variances, design, cells)
        about = describe_mechanism(mechanism)
        return _Measured(x, totals, float((sizes**2 / variances).sum()), ledger, about)

    return _plan(settings, facts, "counts", accounting.DpEvent(epsilon), measure)


def _sum_rows(x: np.ndarray, columns: int) -> np.ndarray:
    """Returns the strongest columns, nearly whitened, and a constant; length <= 1."""
    rows = x[:, :columns] / (x[:, :columns].std(0) + 1e-6) ** 0.8
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    # Short rows waste the sensitivity, so all but the shortest reach the bound.
    rows *= 0.97 / np.maximum(lengths, np.quantile(lengths, 0.2) + 1e-6)
    return np.column_stack([rows, np.full(len(x), 0.24, np.float32)])


def label_sums(settings: Settings, facts: Facts) -> Plan:
    """Sums the encoded rows of each class, with Gaussian noise."""
    noise = mechanisms.Gaussian.calibrated(
        epsilon=settings.needed_epsilon,
        delta=settings.delta or 0.0,
        num_classes=facts.num_classes,
    )
    mechanism = mechanisms.LabelSums(noise)

    def measure(
        job: Job, x: np.ndarray, rows: np.ndarray, ledger: accounting.Ledger
    ) -> _Measured:
        x = x[rows]
        design = _sum_rows(
            x, defaults.num_summed_columns(len(x), facts.num_classes, noise.stddev)
        )
        about = describe_mechanism(mechanism) | {"columns": design.shape[1]}
        ledger = job.charge(ledger, mechanism.event)

        def draw(key: jax.Array) -> np.ndarray:
            return mechanism.release(key, job.true_labels[rows], design)

        sums = job.draw_once("sums", about | {"rows": storage.digest(rows)}, draw)
        squares = np.square(design).sum(0)
        variances = (
            noise.stddev**2 + moments.label_variance(facts.num_classes) * squares
        )
        measured = len(x) * squares / variances
        unmeasured = np.full(x.shape[1] + 1 - len(measured), measured[-2] / 10)
        precision = np.concatenate([measured[:-1], unmeasured, measured[-1:]])
        if x.size * facts.num_classes > head.MAX_WORK:
            count = head.MAX_WORK // (x.shape[1] * facts.num_classes)
            groups = cluster_release.find_clusters(
                job, x, slice(None), count, facts.num_classes
            )
            sizes = np.bincount(groups).astype(np.float32)
            design = features.cluster_means(design, groups, len(sizes)) * sizes[:, None]
            x = features.cluster_means(x, groups, len(sizes))
        totals = moments.Totals(sums.astype(np.float32), variances, design)
        return _Measured(x, totals, precision, ledger, about)

    return _plan(settings, facts, "sums", mechanism.event, measure)
