"""`pate`: supervised teachers and a supervised student (Papernot et al., 2017)."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import optax

from labeldp_jax import (
    accounting,
    errors,
    features,
    learners,
    mechanisms,
    options,
    training,
)
from labeldp_jax.app.plans import gradients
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
from labeldp_jax.app.plans.dp_sgd import calibrated
from labeldp_jax.app.plans.pate import design, protocol
from labeldp_jax.app.plans.pipeline import Pipeline
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import PaidRecords
from labeldp_jax.training import members

_WRONG_ANSWERS = 0.1  # The share that the student expects.
_MAX_NETWORKS = 250
_TEACHER_STEPS = 200


def teacher_rows(
    pool: np.ndarray, columns: int = 256, whitening: float = 0.75
) -> Callable[[np.ndarray], np.ndarray]:
    """Returns what prepares encoded rows for a head with few labels, row by row.

    It whitens further than one model would want: teachers then err more, but less alike.
    """
    scales = (pool[:, :columns].std(0) + 1e-6) ** -whitening

    def prepare(x: np.ndarray) -> np.ndarray:
        x = x[..., :columns] * scales
        return x / (np.linalg.norm(x, axis=-1, keepdims=True) + 1e-12)

    return prepare


def _network_teacher(
    teacher: Pipeline, shard: int, epochs: int | None
) -> training.Member:
    recipe = teacher.recipe
    epochs = epochs or max(
        10, math.ceil(_TEACHER_STEPS / recipe.steps_per_epoch(shard))
    )
    recipe = dataclasses.replace(recipe, epochs=epochs)
    loss = optax.softmax_cross_entropy_with_integer_labels
    return members.supervised(
        recipe.trainer(teacher.model, loss, shard),
        steps=epochs * recipe.steps_per_epoch(shard),
        batch_size=recipe.batch_size,
    )


def _private_teacher(
    teacher: Pipeline,
    info: DataInfo,
    shard: int,
    own: options.Pate,
    delta: float,
) -> tuple[training.Member, accounting.Guarantee]:
    """Returns a teacher that takes full batches of DP-SGD, and what all of them guarantee.

    A replaced row is in one shard, and the student is post-processing of the teachers.
    """
    gradients.check_model(teacher, info)
    recipe = training.Recipe(
        epochs=own.teacher_epochs or 20,
        batch_size=shard,
        learning_rate=0.03,
        weight_decay=0,
        ema_decay=0,
    )
    teacher = dataclasses.replace(teacher, recipe=recipe)
    epsilon = errors.positive("teacher_epsilon", own.teacher_epsilon or 0)
    budget = RunBudget(epsilon, delta)
    method = calibrated(teacher, info, shard, options.DpSgd(), budget, replaces=True)
    ledger = accounting.Ledger(protocol.protects(info), "replace-one")
    event = method.event(shard, ledger.neighbours)
    spent = ledger.add(event, count=method.steps, secret_noise=True)
    return method.stepper(event).member(method.steps), spent.guarantee(delta)


def _train_student(
    context: Context,
    student: Pipeline,
    encoder: features.Encoder,
    x: np.ndarray,
    labels: np.ndarray,
    classes: int,
    name: str,
) -> protocol.Student:
    """Fits the student, which treats an answer as a label that is sometimes wrong."""
    odds = (1 - _WRONG_ANSWERS) * (classes - 1) / _WRONG_ANSWERS
    errs = mechanisms.RandomizedResponse(epsilon=math.log(odds), num_classes=classes)
    held_out = np.arange(len(x) // 5 if len(x) >= 100 and student.is_linear_head else 0)
    targets = learners.targets_of(errs, labels, held_out=held_out)
    fitted = student.learner(context).fit(
        context.public_key(name), x, dataclasses.replace(targets, name=name)
    )
    # Agreement with the answers is not accuracy, so it is left out of the curves.
    history = [
        {k: v for k, v in e.items() if k not in ("accuracy", "low", "high")}
        for e in fitted.history
    ]
    chosen = {"encoder": encoder.kind, **fitted.chosen}
    return protocol.Student(fitted.behind(encoder), chosen, history)


def _student(spec: Spec, info: DataInfo, answers: int) -> Pipeline:
    """Returns a learner for so many answers; by default it takes about 1,000 steps."""
    student = spec.choose(info, prefer_head=True, rows=answers)
    if "epochs" in spec.recipe:
        return student
    epochs = math.ceil(1000 * spec.effort / student.recipe.steps_per_epoch(answers))
    return dataclasses.replace(
        student, recipe=dataclasses.replace(student.recipe, epochs=epochs)
    )


def plan(own: options.Pate, budget: RunBudget, info: DataInfo, spec: Spec) -> Plan:
    """Protects labels; or with a public pool, whole records."""
    protocol.check_teachers_are_ours(own, info, teacher_epsilon=own.teacher_epsilon)
    their_spec = spec.for_model(own.teacher_model)
    if spec.recipe.get("bfloat16") is False:
        their_spec = their_spec.with_recipe(bfloat16=False)
    teacher = their_spec.choose(info, prefer_head=True, rows=1)
    is_head = teacher.is_linear_head
    is_hybrid = own.teacher_epsilon is not None
    is_solved = is_head and not is_hybrid
    if is_solved:
        refuse("With linear heads as teachers", teacher_epochs=own.teacher_epochs)
    if is_hybrid:  # Held-out labels would fall outside the teachers' guarantee.
        refuse(
            "With teacher_epsilon",
            validation_fraction=spec.recipe.get("validation_fraction"),
        )
        spec = spec.with_recipe(validation_fraction=0.0)
        teacher = gradients.without_dropout(teacher, their_spec)

    def prepare(chosen: design.Design) -> protocol.Prepared:
        student = _student(spec, info, chosen.max_answers)
        member = members.ridge(info.num_classes)
        others: tuple[accounting.Guarantee, ...] = ()
        if is_hybrid:
            shard = info.rows // chosen.teachers
            member, guarantee = _private_teacher(
                teacher, info, shard, own, budget.delta
            )
            others = (guarantee,)

        def models(context: Context) -> protocol.Models:
            encoder, pool = student.encode(context)
            is_shared = (
                teacher.featurizer == student.featurizer or info.teachers is not None
            )
            their_encoder, their_pool = (
                (encoder, pool) if is_shared else teacher.encode(context)
            )

            def teachers(
                access: PaidRecords, shards: np.ndarray, queries: np.ndarray
            ) -> protocol.Teachers:
                x = access.encoded(their_encoder, their_pool.dense, shards.ravel())
                x = x.reshape(*shards.shape, *x.shape[1:])
                asked = their_pool.dense[queries]
                if is_head:
                    scale = teacher_rows(their_pool.dense)
                    x, asked = scale(x), scale(asked)
                if is_hybrid:  # Their own guarantee needs secret noise.
                    return protocol.Teachers(member, access.key("teachers"), x, asked)
                if is_solved:
                    return protocol.Teachers(member, context.key, x, asked)
                network = _network_teacher(teacher, shards.shape[1], own.teacher_epochs)
                return protocol.Teachers(network, context.key, x, asked)

            def train_student(
                rows: np.ndarray, labels: np.ndarray, name: str
            ) -> protocol.Student:
                x, classes = pool.dense[rows], info.num_classes
                return _train_student(
                    context, student, encoder, x, labels, classes, name
                )

            ranked = their_pool.dense if their_encoder.featurizer.ranked else None
            return protocol.Models(ranked, teachers, train_student)

        return protocol.Prepared(models, others)

    most_teachers = design.MAX_TEACHERS if is_solved else _MAX_NETWORKS
    return protocol.plan(own, budget, info, spec, prepare, most_teachers)


_RECIPE = (*STEPS, "optimizer", "mixup", "validation_fraction")
METHOD = Method(plan, options.Pate, (*BUDGET, *_RECIPE, *protocol.INPUTS))
