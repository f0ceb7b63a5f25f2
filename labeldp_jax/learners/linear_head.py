"""A linear head on features with ranked columns, fitted by L-BFGS on the full batch."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import features, models, training
from labeldp_jax.learners import additive, search, signal, totals
from labeldp_jax.learners.base import (
    BuiltIn,
    Features,
    Fitted,
    Inputs,
    check_takes,
    named_rng,
)
from labeldp_jax.learners.minibatch import NetworkLearner
from labeldp_jax.learners.targets import (
    BagTargets,
    CountTargets,
    LabelSumTargets,
    RowTargets,
    Targets,
)

# In nats. Held-out rows that show less cannot choose a prior, so all rows do.
_TELLING_GAIN = 5.0
_NO_SCALE = 0.02
_MAX_POINTS = 500_000


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class LinearLearner(BuiltIn):
    """A `Learner` of a linear head under a Gaussian prior, whose scale the release chooses.

    Attributes:
      passes: L-BFGS iterations at each scale of the prior.
      fallback: Takes over rows that are too many for full batches.
    """

    takes: ClassVar = (BagTargets, LabelSumTargets)

    passes: int = search.PASSES
    fallback: NetworkLearner | None = None

    def fit(self, key: jax.Array, x: Inputs, targets: Targets) -> Fitted:
        check_takes(self, type(targets))
        flat = Features.of(x).flat
        if isinstance(targets, CountTargets):
            return self._to_counts(key, flat, targets)
        if isinstance(targets, LabelSumTargets):
            return self._to_label_sums(key, flat, targets)
        if not isinstance(targets, RowTargets):
            head = additive.AdditiveLearner(parts=("sparse-linear",), is_straight=True)
            return head.fit(key, x, targets)
        work = len(targets.rows) * flat.shape[1] * targets.num_outputs
        if self.fallback is not None and work > search.MAX_WORK:
            return self.fallback.fit(key, x, targets)
        return self._to_rows(flat, targets)

    def _to_rows(self, x: np.ndarray, targets: RowTargets) -> Fitted:
        """Chooses the prior and a temperature on the held-out rows, and then fits those too."""
        num_outputs = targets.num_outputs
        validator = targets.validator
        used = (
            targets.rows
            if validator is None
            else np.concatenate([targets.rows, validator.rows])
        )
        seen = x[used]
        values = targets.values_of(used)
        solver = training.LinearSolver(
            seen,
            num_outputs,
            lambda logits, both: both[0] * targets.row_loss(logits, both[1]),
        )
        # The mean squared gradient at zero is the Fisher information of the release.
        zeros = jnp.zeros((len(used), num_outputs))
        gradient = jax.jit(jax.grad(lambda z, t: targets.row_loss(z, t).sum()))
        slopes = gradient(zeros, values)
        information = min(float(np.square(slopes).mean()), 1 / num_outputs)

        def solve(
            scale: float,
            start: np.ndarray | None,
            columns: int | None = None,
            counted: int = len(targets.rows),
        ) -> np.ndarray:
            return solver.solve(
                (np.arange(len(used)) < counted, values),
                scale=scale,
                curvature=0.3 * len(used) * information,
                passes=self.passes,
                start=start,
                columns=columns,
            )

        if validator is None:
            weights = solve(search.DEFAULT_SCALE, solve(search.DEFAULT_SCALE / 2, None))
            choice = search.Choice(search.DEFAULT_SCALE, 1.0, weights, [])
            return _fitted(choice)

        held_out = x[validator.rows]
        choice = search.search(
            solve,
            lambda weights: validator.score(training.linear_logits(weights, held_out)),
            seen,
            self.progress,
            flat=targets.is_flat,
        )
        has_signal = True
        if not targets.is_flat:
            constant = solve(1.0, None, 0)
            at_constant = training.linear_logits(constant, held_out)
            sharpened = search.sharpen(choice.weights, choice.gain, seen)
            ours, theirs = (
                validator.score(logits)["validation_loss"]
                for logits in (training.linear_logits(sharpened, held_out), at_constant)
            )
            if len(validator.rows) * (theirs - ours) < _TELLING_GAIN:
                logits = training.linear_logits(constant, seen)
                measured = signal.measure(seen, np.asarray(gradient(logits, values)))
                has_signal = measured.is_found
                scale = measured.scale if has_signal else _NO_SCALE
                weights = solve(scale, constant)
                choice = search.Choice(scale, 1.0, weights, choice.history)
        validated = search.sharpen(choice.weights, choice.gain, seen)
        weights = solve(choice.prior_scale, choice.weights, counted=len(used))
        final = choice._replace(weights=search.sharpen(weights, choice.gain, seen))
        fitted = _fitted(
            final, training.linear_logits(validated, held_out), signal=has_signal
        )
        variables = training.linear_variables(validated)
        return dataclasses.replace(fitted, validated_variables=variables)

    def _to_counts(
        self, key: jax.Array, x: np.ndarray, targets: CountTargets
    ) -> Fitted:
        """Matches each bag's counts, from a sample of its rows or else from their mean."""
        sizes = targets.sizes.astype(np.float32)
        bags = targets.bags
        of_labels = totals.label_variance(targets.num_outputs) * sizes
        variances = targets.coupling * (targets.variance + of_labels)
        # Of very many rows a sample from each bag predicts its counts well enough.
        draws = named_rng(key, "points").random(len(bags))
        sample = np.flatnonzero(draws * len(bags) < _MAX_POINTS)
        sample = np.union1d(sample, np.cumsum(targets.sizes) - targets.sizes)
        points, bags = x[targets.rows[sample]], bags[sample]
        design = (sizes / np.bincount(bags))[bags].astype(np.float32)
        if points.size * targets.num_outputs > search.MAX_WORK:
            points = features.cluster_means(points, bags, len(sizes))
            design = sizes
            bags = np.arange(len(sizes), dtype=np.int32)
        counts = targets.counts.astype(np.float32)
        measurements = totals.Measurements(counts, variances, design, bags)
        precision = float((sizes**2 / variances).sum())
        return self._to_totals(key, points, measurements, precision)

    def _to_label_sums(
        self, key: jax.Array, x: np.ndarray, targets: LabelSumTargets
    ) -> Fitted:
        """Matches the sums, from all rows or else from the means of clusters of them."""
        x, measurements = x[targets.rows], targets.measurements
        measured = len(x) * np.square(targets.design).sum(0) / measurements.variances
        unmeasured = np.full(x.shape[1] + 1 - len(measured), measured[-2] / 10)
        precision = np.concatenate([measured[:-1], unmeasured, measured[-1:]])
        if x.size * targets.num_outputs > search.MAX_WORK:
            count = search.MAX_WORK // (x.shape[1] * targets.num_outputs)
            self.progress.say(f"finding about {count:,} clusters")
            rng = named_rng(key, "clusters")
            bags = self.store.once(
                "clusters",
                lambda: features.cluster_strongest(rng, x, count, targets.num_outputs),
            )
            sizes = np.bincount(bags).astype(np.float32)
            design = features.cluster_means(targets.design, bags, len(sizes))
            measurements = measurements._replace(design=design * sizes[:, None])
            x = features.cluster_means(x, bags, len(sizes))
        return self._to_totals(key, x, measurements, precision)

    def _to_totals(
        self,
        key: jax.Array,
        points: np.ndarray,
        measurements: totals.Measurements,
        precision: float | np.ndarray,
    ) -> Fitted:
        choice = totals.fit(
            named_rng(key, "fission"),
            points,
            measurements,
            precision=precision,
            passes=self.passes,
            progress=self.progress,
        )
        return _fitted(choice)


def _fitted(
    choice: search.Choice, held_out_logits: np.ndarray | None = None, **chosen: bool
) -> Fitted:
    """Returns a choice whose weights are final, as a predictor."""
    num_outputs = choice.weights.shape[1]
    model = models.Linear(num_outputs)
    return Fitted(
        model,
        training.linear_variables(choice.weights),
        np.empty((0, num_outputs)) if held_out_logits is None else held_out_logits,
        {"model": models.describe(model), **choice.describe(), **chosen},
        choice.history,
    )
