"""Fits a model to a release that has a row for each example."""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import features, mechanisms, models, storage, training
from labeldp_jax.api.settings import Settings
from labeldp_jax.errors import SettingsError
from labeldp_jax.learners import defaults
from labeldp_jax.learners import search as head
from labeldp_jax.methods.alibi import check_logits
from labeldp_jax.runs.job import Facts, Job
from labeldp_jax.runtime import hosts
from labeldp_jax.training.trainer import Loss


class Validation(NamedTuple):
    """Held-out rows, their release, and what released it."""

    rows: np.ndarray
    release: np.ndarray
    mechanism: Any

    def score(self, logits: Any) -> dict[str, float]:
        """Returns the loss and, if the mechanism allows, the accuracy estimate."""
        likelihood = self.mechanism.log_likelihood(self.release)
        losses = np.asarray(jax.jit(mechanisms.marginal_loss)(logits, likelihood))
        scores = {"validation_loss": float(losses.mean(dtype=float))}
        if hasattr(self.mechanism, "unbiased_one_hot"):
            unbiased = self.mechanism.unbiased_one_hot(self.release)
            scores |= mechanisms.estimate_accuracy(
                logits.argmax(-1), unbiased
            )._asdict()
        return scores

    def report(self, logits: np.ndarray | None) -> dict[str, Any] | None:
        """Returns the report's `validation`."""
        if logits is None:
            return None
        scores = self.score(logits)
        estimate = {name: scores.get(name) for name in ("accuracy", "low", "high")}
        return {**estimate, "rows": len(self.rows), "loss": scores["validation_loss"]}


class Task(NamedTuple):
    """Train on `rows` of the encoded `x` and of `targets`, choosing by `validation`.

    Attributes:
      flat: Whether the loss takes noisy targets as they are, unlike a likelihood.
    """

    x: np.ndarray
    loss: Loss
    targets: Any
    rows: np.ndarray
    validation: Validation | None = None
    flat: bool = False


class Fitted(NamedTuple):
    """A fitted model, and its logits on rows that it had not seen, if any."""

    variables: dict[str, Any]
    held_out_logits: np.ndarray | None
    chosen: dict[str, Any]
    history: training.History


@dataclasses.dataclass(frozen=True, eq=False)
class Learner:
    """An encoder, a model and a way to fit it: by its recipe or, if `passes`, by L-BFGS."""

    encoder: str
    effort: int
    model: nn.Module
    recipe: training.Recipe
    passes: int | None
    num_classes: int

    def encode(self, job: Job) -> tuple[features.Encoder, np.ndarray]:
        """Fits the encoder to the public features, and encodes them."""
        if self.encoder not in features.SPECTRAL:
            encoder = features.fit_encoder(self.encoder, job.pool)
            return encoder, encoder(job.pool)
        job.progress.say(f"encoding the features ({self.encoder})")
        # Another machine may find other eigenvectors, which no resume or other host may use.
        if (arrays := job.workspace.get("encoder")) is None:
            own = features.fit_encoder(
                self.encoder, job.pool, effort=self.effort, cache=True
            )
            arrays = hosts.by_leader(lambda: own.arrays) or {}
            job.workspace.put("encoder", arrays)
        encoder = features.Encoder(self.encoder, arrays)
        return encoder, encoder(job.pool, cache=True)

    def fit(self, job: Job, task: Task, *, name: str = "checkpoint") -> Fitted:
        """Carries the task out; `name` is that of its checkpoint."""
        if task.validation is not None and not len(task.validation.rows):
            task = task._replace(validation=None)
        work = len(task.rows) * task.x[0].size * self.num_classes
        if self.passes and work <= head.MAX_WORK:
            fitted = self._solve(job, task, self.passes)
        else:
            fitted = self._descend(job, task, name)
        about = {"encoder": self.encoder, "model": models.describe(self.model)}
        return fitted._replace(chosen=about | fitted.chosen)

    def _descend(self, job: Job, task: Task, name: str) -> Fitted:
        x, loss, targets, rows, validation, _ = task

        def logits(variables: dict[str, Any], validation: Validation) -> np.ndarray:
            held_out = storage.take(x, validation.rows)
            return training.predict_logits(self.model, variables, held_out)

        trained = training.train(
            self.recipe.trainer(self.model, loss, len(rows)),
            self.recipe,
            job.public_key(name),
            x,
            targets,
            rows=rows,
            validate=None
            if validation is None
            else lambda v: validation.score(logits(v, validation)),
            workspace=job.workspace,
            name=name,
            progress=job.progress,
        )
        held_out = None if validation is None else logits(trained.variables, validation)
        chosen = {"recipe": dataclasses.asdict(self.recipe), "epoch": trained.epoch}
        return Fitted(trained.variables, held_out, chosen, trained.history)

    def _solve(self, job: Job, task: Task, passes: int) -> Fitted:
        x, loss, targets, rows, validation, flat = task
        used = rows if validation is None else np.concatenate([rows, validation.rows])
        seen, picked = x[used], jax.tree.map(lambda array: array[used], targets)
        solver = training.LinearSolver(
            seen, self.num_classes, lambda z, t: t[0] * loss(z, t[1])
        )
        # The mean squared gradient at zero is the Fisher information of the release.
        zeros = jnp.zeros((len(used), self.num_classes))
        slopes = jax.jit(jax.grad(lambda z, t: loss(z, t).sum()))(zeros, picked)
        curvature = (
            0.3 * len(used) * min(float(np.square(slopes).mean()), 1 / self.num_classes)
        )

        def solve(
            scale: float, start: Any, columns: int | None = None, counted: Any = None
        ) -> np.ndarray:
            counted = np.arange(len(used)) < len(rows) if counted is None else counted
            return solver.solve(
                (counted, picked),
                scale=scale,
                curvature=curvature,
                passes=passes,
                start=start,
                columns=columns,
            )

        if validation is None:
            weights = solve(head.DEFAULT_SCALE, solve(head.DEFAULT_SCALE / 2, None))
            chosen = {"prior_scale": head.DEFAULT_SCALE, "gain": 1.0}
            return Fitted(training.linear_variables(weights), None, chosen, [])

        held_out = x[validation.rows]
        choice = head.search(
            solve,
            lambda w: validation.score(training.linear_logits(w, held_out)),
            seen,
            job.progress,
            flat=flat,
        )
        before = head.sharpen(choice.weights, choice.gain, seen)
        # The held-out rows have done their job, and now join the fit.
        weights = solve(
            choice.prior_scale, choice.weights, None, np.ones(len(used), bool)
        )
        return Fitted(
            training.linear_variables(head.sharpen(weights, choice.gain, seen)),
            training.linear_logits(before, held_out),
            {"prior_scale": choice.prior_scale, "gain": choice.gain},
            choice.history,
        )


def report(
    fitted: Fitted, validation: Validation | None, chosen: dict[str, Any]
) -> dict[str, Any]:
    """Returns a method's part of the report; `chosen` is added to the learner's."""
    return {
        "validation": validation and validation.report(fitted.held_out_logits),
        "chosen": chosen | fitted.chosen,
        "history": fitted.history,
    }


def example(encoder: str, facts: Facts) -> jax.ShapeDtypeStruct:
    """Returns a batch of about the shape that the encoder will give."""
    shape = (64,) if encoder in (*features.SPECTRAL, "scattering") else facts.shape
    return jax.ShapeDtypeStruct(
        (2, *shape), facts.dtype if encoder == "none" else "float32"
    )


def check_augmentation(recipe: training.Recipe, encoder: str, facts: Facts) -> None:
    """Raises if the recipe would flip or shift rows that are not images."""
    if (recipe.flip or recipe.crop) and example(encoder, facts).ndim < 3:
        raise SettingsError("flip and crop need images, as they are; leave them out.")


def plan(settings: Settings, facts: Facts, *, prefer_head: bool) -> Learner:
    """Chooses the encoder, model and recipe, and checks that they fit the data.

    Args:
      prefer_head: Whether a user who names neither a model nor an encoder gets a
        linear head on a fitted encoder, or a network on standardised features.
    """
    encoder, asked = settings.encoder, settings.model
    if (
        encoder is None
        and asked in (None, "linear")
        and prefer_head
        and not settings.wants_sgd
    ):
        encoder = defaults.encoder_name(facts)
    if asked is None:
        asked = (
            "linear"
            if encoder in (*features.SPECTRAL, "scattering")
            else defaults.model_name(facts)
        )
    model = (
        asked
        if isinstance(asked, nn.Module)
        else models.build(asked, facts.num_classes)
    )
    kind = models.describe(model)["kind"]
    encoder = encoder or ("none" if kind == "custom" else "standardize")
    features.check_encoder(encoder, facts.shape)
    recipe = defaults.recipe(kind, facts, settings.effort_factor)
    if settings.recipe.get("optimizer") == "sgd":
        recipe = dataclasses.replace(recipe, learning_rate=0.1, weight_decay=1e-4)
    recipe = dataclasses.replace(recipe, **settings.recipe)

    check_logits(model, example(encoder, facts), facts.num_classes)
    check_augmentation(recipe, encoder, facts)
    solves = (
        kind == "linear" and encoder in features.SPECTRAL and not settings.wants_sgd
    )
    passes = settings.recipe.get("epochs", head.PASSES) if solves else None
    return Learner(
        encoder, settings.effort_factor, model, recipe, passes, facts.num_classes
    )
