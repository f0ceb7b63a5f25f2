"""Fits a linear head on an encoder with ranked columns, by L-BFGS on the full batch."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import training
from labeldp_jax.learners import search, signal
from labeldp_jax.learners.base import Context, Fitted, Task
from labeldp_jax.learners.network import NetworkLearner

# In nats. Held-out rows that show less cannot choose a prior, so all rows do.
_TELLING_GAIN = 5.0
_NO_SCALE = 0.02


@dataclasses.dataclass(frozen=True, eq=False)
class HeadLearner(NetworkLearner):
    """A `Learner` that takes `passes` at each scale of its prior.

    A task that is too large for full batches is left to the recipe.
    """

    passes: int = search.PASSES

    def fit(self, context: Context, task: Task, *, name: str = "checkpoint") -> Fitted:
        """Chooses the prior and a temperature on the held-out rows, and then fits those too."""
        if len(task.rows) * task.x[0].size * self.num_classes > search.MAX_WORK:
            return super().fit(context, task, name=name)
        judge = task.judge
        used = task.rows if judge is None else np.concatenate([task.rows, judge.rows])
        seen = task.x[used]
        targets = jax.tree.map(lambda array: array[used], task.targets)
        solver = training.LinearSolver(
            seen,
            self.num_classes,
            lambda logits, both: both[0] * task.loss(logits, both[1]),
        )
        # The mean squared gradient at zero is the Fisher information of the release.
        zeros = jnp.zeros((len(used), self.num_classes))
        gradient = jax.jit(jax.grad(lambda z, t: task.loss(z, t).sum()))
        slopes = gradient(zeros, targets)
        information = min(float(np.square(slopes).mean()), 1 / self.num_classes)

        def solve(
            scale: float,
            start: np.ndarray | None,
            columns: int | None = None,
            counted: int = len(task.rows),
        ) -> np.ndarray:
            return solver.solve(
                (np.arange(len(used)) < counted, targets),
                scale=scale,
                curvature=0.3 * len(used) * information,
                passes=self.passes,
                start=start,
                columns=columns,
            )

        if judge is None:
            weights = solve(search.DEFAULT_SCALE, solve(search.DEFAULT_SCALE / 2, None))
            choice = search.Choice(search.DEFAULT_SCALE, 1.0, weights, [])
            return self.fitted(choice, np.empty((0, self.num_classes)))

        held_out = task.x[judge.rows]
        choice = search.search(
            solve,
            lambda weights: judge.score(training.linear_logits(weights, held_out)),
            seen,
            context.progress,
            flat=task.flat,
        )
        has_signal = True
        if not task.flat:
            constant = solve(1.0, None, 0)
            at_constant = training.linear_logits(constant, held_out)
            found = search.sharpen(choice.weights, choice.gain, seen)
            ours, theirs = (
                judge.score(logits)["validation_loss"]
                for logits in (training.linear_logits(found, held_out), at_constant)
            )
            if len(judge.rows) * (theirs - ours) < _TELLING_GAIN:
                logits = training.linear_logits(constant, seen)
                measured = signal.measure(seen, np.asarray(gradient(logits, targets)))
                has_signal = measured.is_found
                scale = measured.scale if has_signal else _NO_SCALE
                weights = solve(scale, constant)
                choice = search.Choice(scale, 1.0, weights, choice.history)
        if not has_signal:
            context.progress.say(signal.NO_SIGNAL)
        judged = search.sharpen(choice.weights, choice.gain, seen)
        weights = solve(choice.prior_scale, choice.weights, counted=len(used))
        final = choice._replace(weights=search.sharpen(weights, choice.gain, seen))
        fitted = self.fitted(final, training.linear_logits(judged, held_out))
        return fitted._replace(chosen=fitted.chosen | {"signal": has_signal})

    def fitted(self, choice: search.Choice, held_out_logits: np.ndarray) -> Fitted:
        """Returns a choice whose weights are final, as a learner's result."""
        chosen = self.describe() | choice.describe()
        variables = training.linear_variables(choice.weights)
        return Fitted(variables, held_out_logits, chosen, choice.history)
