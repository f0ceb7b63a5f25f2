"""`pate-fm`: teachers and student that learn by FixMatch (Malek et al., 2021)."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from labeldp_jax import errors, models, options, training
from labeldp_jax.app.plans.base import (
    BUDGET,
    STEPS,
    Context,
    DataInfo,
    Method,
    Plan,
    refuse,
)
from labeldp_jax.app.plans.choosing import Spec
from labeldp_jax.app.plans.pate import design, protocol, pseudo_labels, views
from labeldp_jax.app.plans.pate.supervised import teacher_rows
from labeldp_jax.app.plans.pipeline import Pipeline
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import PaidRecords
from labeldp_jax.augment.views import check_images
from labeldp_jax.learners import Network
from labeldp_jax.runtime import devices
from labeldp_jax.training import members

_TEACHER_LENGTH = 12.0  # Of a head's rows: enough for it to grow sure in a short run.
_STUDENT_RATE = 1 / 7  # The encoder's rows are longer than that.
_MAX_TEACHERS = 1000
_RULE = ("threshold", "sigma1", "sigma2")


class Preset(NamedTuple):
    """Defaults: of `options.PateFm`, of both models, of `FixMatch`, and the student's epochs."""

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


def _begun_otherwise(preset: Preset, info: DataInfo) -> set[str]:
    """Returns the preset's settings of the aggregator that a begun run has other values for."""
    begun = info.begun.noise
    about = begun.get("shards") or begun.get("answers-1")
    if not about:
        return set()
    rule = about["aggregator"]
    rule = {"sigma2": rule.get("sigma", rule.get("scale")), **rule}
    return {name for name in _RULE if rule.get(name) != preset.options.get(name)}


def _with_fixed_noise(
    own: options.PateFm, budget: RunBudget, info: DataInfo
) -> options.PateFm:
    """Makes the aggregator an object, whose open caps then follow from the epsilon."""
    teachers = info.teachers or own.teachers
    once = dataclasses.replace(own, teachers=teachers, max_queries=1, max_answers=1)
    unbounded = dataclasses.replace(budget, epsilon=None)
    rule = design.choose(
        once, unbounded, rows=info.rows, pool=1, classes=info.num_classes
    ).aggregator
    return dataclasses.replace(
        own, aggregator=rule, threshold=None, sigma1=None, sigma2=None
    )


def _with_preset(
    own: options.PateFm,
    preset: Preset,
    budget: RunBudget,
    info: DataInfo,
    epochs: int | None,
) -> options.PateFm:
    """Fills in the preset's values, but for those that the user's settings replace.

    Args:
      epochs: Those that the user gave for a student that learns by FixMatch.
    """
    dropped = {name for name in preset.options if getattr(own, name) is not None}
    dropped |= _begun_otherwise(preset, info)
    if own.aggregator in ("gnmax", "lnmax"):
        dropped |= {"threshold", "sigma1"}
    if design.is_given(own.aggregator):
        dropped |= {*_RULE}
    if (info.teachers or own.teachers) not in (None, preset.options.get("teachers")):
        # They suit the preset's number of teachers alone, and an epsilon can replace them.
        dropped |= {"threshold"} if budget.epsilon is None else {*_RULE}
    if own.teacher_epochs:
        refuse("With teacher_epochs", teacher_steps=own.teacher_steps)
        dropped.add("teacher_steps")
    if epochs is not None:
        refuse("With epochs", steps=own.steps)
        dropped.add("steps")
    kept = {
        name: value for name, value in preset.options.items() if name not in dropped
    }
    if budget.epsilon is None or kept.keys().isdisjoint(("sigma1", "sigma2")):
        return dataclasses.replace(own, **kept)
    kept |= {"max_queries": own.max_queries, "max_answers": own.max_answers}
    return _with_fixed_noise(dataclasses.replace(own, **kept), budget, info)


def _views(info: DataInfo, preset: Preset, given: Mapping[str, Any]) -> views.Views:
    if info.is_embedded:
        refuse(
            "With a pretrained encoder", flip=given.get("flip"), crop=given.get("crop")
        )
        return views.Views.of_embeddings()
    check_images(info.shape, info.dtype)
    shift = 4 if preset.model else min(2, min(info.shape[:2]) // 8)
    return views.Views.of_images(given.get("flip", True), given.get("crop", shift))


def _pseudo_labelled(preset: Preset, info: DataInfo, spec: Spec) -> Pipeline | None:
    """Returns the student, if it is fast-cnn and so learns from a linear head's guesses."""
    is_fast = spec.model == "fast-cnn" or isinstance(spec.model, models.FastCNN)
    if preset.model or not is_fast:
        return None
    pool = info.public_rows or info.rows
    spec = spec.with_recipe(flip=spec.recipe.get("flip", True), validation_fraction=0.0)
    return spec.choose(info, prefer_head=False, rows=pool)


def _train_student(
    context: Context,
    network: Network,
    recipe: training.FixMatch,
    source: views.Source,
    examples: tuple[np.ndarray, np.ndarray],
    name: str,
) -> protocol.Student:
    member = members.fixmatch(
        network.module, recipe, weak=source.weak, strong=source.strong
    )
    first = jax.jit(member.init)(context.public_key(name), examples, source.shared)
    team = devices.Team.of_all()
    examples, shared = team.copy((examples, source.shared))
    step = team.jit(member.step, donate_argnums=0)  # type: ignore[arg-type]
    state, losses = training.run_steps(
        lambda state, number: step(state, number, examples, shared),
        first,
        recipe.steps,
        team=team,
        workspace=context.store,
        name=name,
        progress=context.progress,
    )
    if not np.isfinite([*losses.values()]).all():
        raise errors.SettingsError(
            "The student diverged. A new run needs a lower learning rate."
        )
    chosen = {
        "encoder": network.encoder.kind,
        "model": models.describe(network.module),
        "recipe": dataclasses.asdict(recipe),
        "step": recipe.steps,
    }
    history = [{"step": end, "train_loss": loss} for end, loss in losses.items()]
    trained = dataclasses.replace(network, variables=state.average)
    return protocol.Student(trained, chosen, history)


def plan(own: options.PateFm, budget: RunBudget, info: DataInfo, spec: Spec) -> Plan:
    """Every teacher sees all of the pool without labels, and so does the student."""
    protocol.check_teachers_are_ours(own, info, teacher_steps=own.teacher_steps)
    if (preset := PRESETS.get(own.preset or "small")) is None:
        raise errors.SettingsError(
            f"Unknown preset {own.preset!r}; use {', '.join(PRESETS)}."
        )
    viewer = _views(info, preset, spec.recipe)
    network = _pseudo_labelled(preset, info, spec)
    given = spec.recipe
    if network is not None:  # The rest of the recipe is the network's.
        given = {name: given[name] for name in given.keys() & {"bfloat16"}}
    own = _with_preset(own, preset, budget, info, given.get("epochs"))
    pool = info.public_rows or info.rows

    def planned(model: options.Part) -> Pipeline:
        return spec.for_model(preset.model if model is None else model).choose(
            info, prefer_head=True
        )

    def recipe(
        who: Pipeline,
        steps: int | None,
        epochs: int | None,
        *,
        rate: float = 1.0,
    ) -> training.FixMatch:
        names = ("batch_size", "learning_rate", "weight_decay", "ema_decay")
        usual = training.FixMatch(
            steps=1, **preset.recipe | {n: given[n] for n in names if n in given}
        )
        ratio = 7 if own.unlabelled_ratio is None else own.unlabelled_ratio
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

    teacher = planned(own.teacher_model)
    student = planned(spec.model if network is None else None)
    teacher_recipe = recipe(teacher, own.teacher_steps, own.teacher_epochs)
    student_recipe = recipe(
        student,
        own.steps,
        given.get("epochs", preset.epochs),
        rate=_STUDENT_RATE if student.featurizer.ranked else 1.0,
    )

    def build_models(context: Context) -> protocol.Models:
        pipelines = {who.featurizer.name: who for who in (teacher, student)}
        fitted = {}
        for kind, pipeline in pipelines.items():
            encoder, encoded = pipeline.encode(context)
            fitted[kind] = encoder, encoded.dense
        source_of = functools.cache(lambda kind: viewer.source(context, *fitted[kind]))

        def teachers(
            access: PaidRecords, shards: np.ndarray, queries: np.ndarray
        ) -> protocol.Teachers:
            encoder, their_pool = fitted[teacher.featurizer.name]
            source = source_of(teacher.featurizer.name)
            asked, rows = their_pool[queries], shards.ravel()
            if teacher.featurizer.ranked:
                scale = teacher_rows(their_pool, 64, 0.5)
                source = source.through(lambda x: _TEACHER_LENGTH * scale(x))
                asked = _TEACHER_LENGTH * scale(asked)
            x = source.labelled(
                np.asarray(access.features(context.pool, rows)),
                access.encoded(encoder, their_pool, rows),
            )
            member = members.fixmatch(
                teacher.model, teacher_recipe, weak=source.weak, strong=source.strong
            )
            x = x.reshape(*shards.shape, *x.shape[1:])
            return protocol.Teachers(member, context.key, x, asked, source.shared)

        def train_student(
            rows: np.ndarray, labels: np.ndarray, name: str
        ) -> protocol.Student:
            encoder, its_pool = fitted[student.featurizer.name]
            source = source_of(student.featurizer.name)
            x = source.labelled(context.pool[rows], its_pool[rows])
            blank = Network(encoder, student.model, {})
            examples = x, labels.astype(np.int32)
            first = _train_student(
                context, blank, student_recipe, source, examples, name
            )
            if network is None:
                return first
            variables = first.network.variables
            logits = training.predict_logits(student.model, variables, its_pool)
            return pseudo_labels.train(
                context, network, viewer, first, logits, (rows, labels), name
            )

        has_axes = teacher.featurizer.ranked
        return protocol.Models(
            fitted[teacher.featurizer.name][1] if has_axes else None,
            teachers,
            train_student,
        )

    prepared = protocol.Prepared(build_models)
    return protocol.plan(own, budget, info, spec, lambda _: prepared, _MAX_TEACHERS)


METHOD = Method(
    plan, options.PateFm, (*BUDGET, *STEPS, "validation_fraction", *protocol.INPUTS)
)
