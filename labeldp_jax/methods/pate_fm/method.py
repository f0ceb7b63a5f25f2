"""`pate-fm`: teachers and student that learn by FixMatch (Malek et al., 2021)."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from labeldp_jax import errors, features, models, training
from labeldp_jax.api.settings import Settings
from labeldp_jax.augment.views import check_images
from labeldp_jax.learners import choosing as learner
from labeldp_jax.learners.predictor import Network
from labeldp_jax.methods.pate import design, protocol
from labeldp_jax.methods.pate import method as supervised
from labeldp_jax.methods.pate_fm import views
from labeldp_jax.runs.job import Facts, Job, Plan
from labeldp_jax.runtime import devices
from labeldp_jax.training import members

_TEACHER_LENGTH = 12.0  # Of a head's rows: enough for it to grow sure in a short run.
_STUDENT_RATE = 1 / 7  # The encoder's rows are longer than that.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(design.Options):
    """The settings of `pate-fm`. An epoch is as many steps as the pool has batches.

    Attributes:
      preset: "small" (the default), or the paper's "cifar10" or "cifar100".
      teacher_steps: In place of `teacher_epochs`.
      steps: The student's, in place of `epochs`.
      unlabelled_ratio: Rows without labels in a step, for each row with one.
    """

    preset: str | None = None
    teacher_steps: int | None = None
    steps: int | None = None
    unlabelled_ratio: int | None = None


class Preset(NamedTuple):
    """Defaults: of `Options`, of both models, of `FixMatch`, and the student's epochs."""

    options: dict[str, Any]
    model: str | None
    recipe: dict[str, Any]
    epochs: int | None = None


PRESETS = {
    "small": Preset(
        {"teacher_steps": 200, "steps": 3000, "unlabelled_ratio": 3},
        None,
        {"warm_ema": True},
    ),
    "cifar10": Preset(
        {
            "aggregator": "confident",
            "teachers": 800,
            "threshold": 400.0,
            "sigma1": 800.0,
            "sigma2": 500.0,
            "max_queries": 500,
            "max_answers": 250,
            "teacher_epochs": 40,
        },
        "wrn-28-4",
        {},
        200,
    ),
    "cifar100": Preset(
        {
            "aggregator": "confident",
            "teachers": 100,
            "max_queries": 2000,
            "max_answers": 1000,
            "teacher_epochs": 125,
        },
        "wrn-28-8",
        {"weight_decay": 1e-3},
        125,
    ),
}


def _with_preset(settings: Settings, facts: Facts) -> tuple[Options, Preset]:
    given = settings.options
    if (preset := PRESETS.get(given.get("preset", "small"))) is None:
        raise errors.SettingsError(
            f"Unknown preset {given['preset']!r}; use {', '.join(PRESETS)}."
        )
    dropped: set[str] = set()
    if settings.epsilon is not None:
        dropped |= {"sigma1", "sigma2"}
    if given.get("aggregator") in ("gnmax", "lnmax"):
        dropped |= {"threshold", "sigma1"}
    if "teachers" in given or facts.teachers:
        dropped.add("threshold")
    if "teacher_epochs" in given:
        settings.refuse("teacher_steps")
        dropped.add("teacher_steps")
    if "epochs" in settings.recipe:
        settings.refuse("steps")
        dropped.add("steps")
    kept = {
        name: value for name, value in preset.options.items() if name not in dropped
    }
    return Options(**kept | given), preset


def _teach(
    job: Job,
    network: Network,
    recipe: training.FixMatch,
    source: views.Source,
    own: Any,
    name: str,
) -> protocol.Taught:
    member = members.fixmatch(
        network.model, recipe, weak=source.weak, strong=source.strong
    )
    first = jax.jit(member.init)(job.public_key(name), own, source.shared)
    team = devices.Team.of_all()
    own, shared = team.copy((own, source.shared))
    step = team.jit(member.step, donate_argnums=0)  # type: ignore[arg-type]
    state, losses = training.run_steps(
        lambda state, number: step(state, number, own, shared),
        first,
        recipe.steps,
        team=team,
        workspace=job.workspace,
        name=name,
        progress=job.progress,
    )
    if not np.isfinite([*losses.values()]).all():
        raise errors.SettingsError(
            "The student diverged. A new run needs a lower learning rate."
        )
    chosen = {
        "encoder": network.encoder.kind,
        "model": models.describe(network.model),
        "recipe": dataclasses.asdict(recipe),
        "step": recipe.steps,
    }
    history = [{"step": end, "train_loss": loss} for end, loss in losses.items()]
    return protocol.Taught(
        dataclasses.replace(network, variables=state.average),
        chosen,
        history,
    )


def pate_fm(settings: Settings, facts: Facts) -> Plan:
    """Every teacher sees all of the pool without labels, and so does the student."""
    settings.refuse("mixup", "optimizer")
    check_images(facts.shape, facts.dtype)
    options, preset = _with_preset(settings, facts)
    given, pool = settings.recipe, facts.public_rows or facts.rows

    def planned(model: Any) -> learner.Learner:
        plain = dataclasses.replace(settings, model=model or preset.model, recipe={})
        return learner.plan(plain, facts, prefer_head=True)

    def recipe(
        who: learner.Learner,
        steps: int | None,
        epochs: int | None,
        *,
        rate: float = 1.0,
    ) -> training.FixMatch:
        names = ("batch_size", "learning_rate", "weight_decay", "ema_decay")
        usual = training.FixMatch(
            steps=1, **preset.recipe | {n: given[n] for n in names if n in given}
        )
        ratio = 7 if options.unlabelled_ratio is None else options.unlabelled_ratio
        return dataclasses.replace(
            usual,
            steps=(epochs or 1) * max(1, pool // usual.batch_size)
            if steps is None
            else steps,
            unlabelled_batch_size=usual.batch_size
            * errors.integer("unlabelled_ratio", ratio, 0),
            learning_rate=usual.learning_rate * rate,
            weight_decay=usual.weight_decay / rate,
            bfloat16=given.get("bfloat16", who.recipe.bfloat16),
        )

    teacher, student = planned(options.teacher_model), planned(settings.model)
    teacher_recipe = recipe(teacher, options.teacher_steps, options.teacher_epochs)
    student_recipe = recipe(
        student,
        options.steps,
        given.get("epochs", preset.epochs),
        rate=_STUDENT_RATE if student.encoder in features.SPECTRAL else 1.0,
    )
    shift = 4 if preset.model else min(2, min(facts.shape[:2]) // 8)
    viewer = views.Views(given.get("flip", True), given.get("crop", shift))

    def open_school(job: Job) -> protocol.School:
        encoded = {who.encoder: who for who in (teacher, student)}
        fitted = {kind: who.encode(job) for kind, who in encoded.items()}
        source_of = functools.cache(lambda kind: viewer.source(job, *fitted[kind]))

        def predict(shards: np.ndarray, queries: np.ndarray) -> np.ndarray:
            (encoder, their_pool), source = (
                fitted[teacher.encoder],
                source_of(teacher.encoder),
            )
            asked, rows = their_pool[queries], shards.ravel()
            if teacher.encoder in features.SPECTRAL:
                scale = supervised.teacher_rows(their_pool, 64, 0.5)
                source = source.through(lambda x: _TEACHER_LENGTH * scale(x))
                asked = _TEACHER_LENGTH * scale(asked)
            # The shards' order is secret, so their views stay out of the cache.
            x = source.labelled(
                job.x[rows], job.encoded_rows(encoder, their_pool, rows), False
            )
            member = members.fixmatch(
                teacher.model, teacher_recipe, weak=source.weak, strong=source.strong
            )
            return training.train_ensemble(
                protocol.voting(member),
                job.public_key("teachers"),
                (x.reshape(*shards.shape, *x.shape[1:]), job.true_labels[shards]),
                asked,
                shared=source.shared,
                workspace=job.workspace,
                progress=job.progress,
            )

        def teach(rows: np.ndarray, labels: np.ndarray, name: str) -> protocol.Taught:
            (encoder, its_pool), source = (
                fitted[student.encoder],
                source_of(student.encoder),
            )
            own = (
                source.labelled(job.pool[rows], its_pool[rows], False),
                labels.astype(np.int32),
            )
            return _teach(
                job,
                Network(encoder, student.model, {}),
                student_recipe,
                source,
                own,
                name,
            )

        has_axes = teacher.encoder in features.SPECTRAL
        return protocol.School(
            fitted[teacher.encoder][1] if has_axes else None, predict, teach
        )

    return protocol.plan(
        settings,
        facts,
        options,
        lambda _: protocol.Prepared(open_school),
        most_teachers=1000,
    )
