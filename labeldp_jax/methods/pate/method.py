"""`pate`: supervised teachers and a supervised student (Papernot et al., 2017)."""

import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np
import optax

from labeldp_jax import accounting, errors, features, mechanisms, training
from labeldp_jax.api.settings import Settings
from labeldp_jax.learners import choosing as learner
from labeldp_jax.learners.predictor import Network
from labeldp_jax.methods.common import gradients as setup
from labeldp_jax.methods.dp_sgd import method as dp_sgd
from labeldp_jax.methods.pate import design, protocol
from labeldp_jax.randomness import named_key
from labeldp_jax.runs.job import Facts, Job, Plan
from labeldp_jax.training import members

_WRONG_ANSWERS = 0.1  # The share that the student expects.
_MOST_NETWORKS = 250
_TEACHER_STEPS = 200


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(design.Options):
    """The settings of `pate`.

    Attributes:
      teacher_epsilon: Train the teachers by DP-SGD at this epsilon: a second guarantee.
    """

    teacher_epsilon: float | None = None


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
    teacher: learner.Learner, shard: int, epochs: int | None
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
    teacher: learner.Learner,
    facts: Facts,
    shard: int,
    options: Options,
    delta: float | None,
) -> tuple[training.Member, accounting.Guarantee]:
    """Returns a teacher that takes full batches of DP-SGD, and what all of them promise.

    A replaced row is in one shard, and the student is post-processing of the teachers.
    """
    setup.check_model(teacher, facts)
    recipe = training.Recipe(
        epochs=options.teacher_epochs or 20,
        batch_size=shard,
        learning_rate=0.03,
        weight_decay=0,
        ema_decay=0,
    )
    teacher = dataclasses.replace(
        setup.without_dropout(teacher, options.teacher_model), recipe=recipe
    )
    epsilon = errors.positive("teacher_epsilon", options.teacher_epsilon or 0)
    stepper, steps = dp_sgd.calibrated(
        teacher, shard, dp_sgd.Options(), epsilon=epsilon, delta=delta, replaces=True
    )
    ledger = accounting.Ledger(protocol.protects(facts), "replace-one")
    return stepper.member(steps), ledger.add(
        stepper.event, count=steps, secret_noise=True
    ).guarantee(delta)


def _teach(
    job: Job,
    student: learner.Learner,
    encoder: features.Encoder,
    x: np.ndarray,
    labels: np.ndarray,
    name: str,
) -> protocol.Taught:
    """Fits the student, which treats an answer as a label that is sometimes wrong."""
    classes = student.num_classes
    odds = (1 - _WRONG_ANSWERS) * (classes - 1) / _WRONG_ANSWERS
    errs = mechanisms.RandomizedResponse(epsilon=math.log(odds), num_classes=classes)
    judges = np.arange(len(x) // 5 if len(x) >= 100 and student.passes else 0)
    fitted = student.fit(
        job,
        learner.Task(
            x,
            mechanisms.marginal_loss,
            np.asarray(jax.jit(errs.log_likelihood)(labels)),
            np.arange(len(judges), len(x)),
            learner.Validation(judges, labels[judges], errs),
        ),
        name=name,
    )
    # Agreement with the answers is not accuracy, so it is left out of the curves.
    history = [
        {k: v for k, v in e.items() if k not in ("accuracy", "low", "high")}
        for e in fitted.history
    ]
    return protocol.Taught(
        Network(encoder, student.model, fitted.variables), fitted.chosen, history
    )


def pate(settings: Settings, facts: Facts) -> Plan:
    """Protects labels; or with a public pool, whole records."""
    options = Options(**settings.options)
    shared = {"bfloat16": False} if settings.recipe.get("bfloat16") is False else {}
    plain = dataclasses.replace(settings, model=options.teacher_model, recipe=shared)
    teacher = learner.plan(plain, facts._replace(rows=1), prefer_head=True)
    is_hybrid = options.teacher_epsilon is not None
    is_solved = bool(teacher.passes) and not is_hybrid
    if is_solved:
        settings.refuse("teacher_epochs")
    if is_hybrid:  # Held-out labels would fall outside the teachers' guarantee.
        settings.refuse("validation_fraction")
        settings = dataclasses.replace(
            settings, recipe=settings.recipe | {"validation_fraction": 0.0}
        )

    def prepare(chosen: design.Design) -> protocol.Prepared:
        student = learner.plan(
            settings, facts._replace(rows=chosen.max_answers), prefer_head=True
        )
        if "epochs" not in settings.recipe:
            steps = student.recipe.steps_per_epoch(chosen.max_answers)
            recipe = dataclasses.replace(
                student.recipe, epochs=math.ceil(1000 * student.effort / steps)
            )
            student = dataclasses.replace(student, recipe=recipe)

        member, shard = members.ridge(facts.num_classes), facts.rows // chosen.teachers
        others: tuple[accounting.Guarantee, ...] = ()
        if is_hybrid:
            member, guarantee = _private_teacher(
                teacher, facts, shard, options, settings.delta
            )
            others = (guarantee,)

        def open_school(job: Job) -> protocol.School:
            encoder, pool = student.encode(job)
            same = teacher.encoder == student.encoder or facts.teachers is not None
            their_encoder, their_pool = (encoder, pool) if same else teacher.encode(job)

            def predict(shards: np.ndarray, queries: np.ndarray) -> np.ndarray:
                x = job.encoded_rows(their_encoder, their_pool, shards.ravel())
                x, asked = x.reshape(*shards.shape, *x.shape[1:]), their_pool[queries]
                if teacher.passes:
                    scale = teacher_rows(their_pool)
                    x, asked = scale(x), scale(asked)
                each = member
                if not (is_solved or is_hybrid):
                    each = _network_teacher(
                        teacher, shards.shape[1], options.teacher_epochs
                    )
                return training.train_ensemble(
                    protocol.voting(each),
                    named_key(job.noise_key if is_hybrid else job.key, "teachers"),
                    (x, job.true_labels[shards]),
                    asked,
                    workspace=job.workspace,
                    progress=job.progress,
                )

            def teach(
                rows: np.ndarray, labels: np.ndarray, name: str
            ) -> protocol.Taught:
                return _teach(job, student, encoder, pool[rows], labels, name)

            is_fitted = their_encoder.kind in features.SPECTRAL
            return protocol.School(their_pool if is_fitted else None, predict, teach)

        return protocol.Prepared(open_school, others)

    limits = {} if is_solved else {"most_teachers": _MOST_NETWORKS}
    return protocol.plan(settings, facts, options, prepare, **limits)
