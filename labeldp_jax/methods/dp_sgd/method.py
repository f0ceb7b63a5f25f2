"""`dp-sgd`: protects whole records, or on request a label."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from labeldp_jax import accounting, errors, training
from labeldp_jax.api.settings import Settings
from labeldp_jax.learners import choosing as learner
from labeldp_jax.learners.predictor import Mixture, Network
from labeldp_jax.methods.common import gradients as setup
from labeldp_jax.methods.dp_sgd.step import DpSgd
from labeldp_jax.methods.dp_sgd.trainable import DpSgdMethod, DpSgdState
from labeldp_jax.runs.job import Facts, Job, Outcome, Plan, empty_ledger, stated
from labeldp_jax.runtime import devices


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of `dp-sgd`.

    Attributes:
      protect: "record" (added or removed), or "label" (replaced; the features are public).
      clip_norm: The bound on one row's gradient.
      noise_multiplier: The noise over that bound. By default it follows from epsilon.
      microbatch_size: The rows whose gradients are held at once.
    """

    protect: str = "record"
    clip_norm: float = 0.1
    noise_multiplier: float | None = None
    microbatch_size: int = 32


def protects_records(settings: Settings) -> bool:
    """Tells whether the features are private."""
    return settings.options.get("protect", "record") == "record"


def calibrated(
    planned: learner.Learner,
    rows: int,
    options: Options,
    *,
    epsilon: float | None,
    delta: float | None,
    replaces: bool,
) -> tuple[DpSgd, int]:
    """Returns the step for so many rows, and how many to take."""
    if not delta:
        raise errors.SettingsError("DP-SGD needs a delta, such as --delta 1e-5.")
    recipe, noise = planned.recipe, options.noise_multiplier
    steps, size = (
        recipe.epochs * recipe.steps_per_epoch(rows),
        min(recipe.batch_size, rows),
    )
    if noise is None:
        if epsilon is None:
            raise errors.SettingsError("DP-SGD needs an epsilon, such as --epsilon 3.")
        noise = accounting.calibrate_sampled(
            epsilon=epsilon,
            delta=delta,
            rate=size / rows,
            steps=steps,
            replaces=replaces,
        )
    event = accounting.SampledGaussianEvent(noise, size / rows, replaces)
    trainer = recipe.trainer(planned.model, setup.LOSS, rows)
    return DpSgd(
        trainer, event, options.clip_norm, size, options.microbatch_size
    ), steps


def dp_sgd(settings: Settings, facts: Facts) -> Plan:
    """Nothing is held out, and no loss is reported: either would read the records."""
    options = Options(**settings.options)
    if options.protect not in ("record", "label"):
        raise errors.SettingsError(
            f"protect must be record or label, got {options.protect!r}."
        )
    for_records = protects_records(settings)
    if facts.public_rows is not None and not for_records:
        raise errors.SettingsError(
            "When a label is protected all features are public; leave out --public."
        )
    planned = setup.plan(
        settings,
        facts,
        can_fit=facts.public_rows is not None or not for_records,
        epochs=10 * settings.effort_factor,
        batch_size=int(np.clip(facts.rows // 15, 64, 4096)),
        learning_rate=1e-2,
        ema_decay=0.98,
    )
    stepper, steps = calibrated(
        planned,
        facts.rows,
        options,
        epsilon=settings.epsilon,
        delta=settings.delta,
        replaces=not for_records,
    )
    if options.noise_multiplier is None:
        noise = facts.begun.at_least(
            "weights", "noise_multiplier", stepper.event.noise_multiplier
        )
        event = dataclasses.replace(stepper.event, noise_multiplier=noise)
        stepper = dataclasses.replace(stepper, event=event)
    empty = (
        empty_ledger(settings, "record", "add-remove")
        if for_records
        else empty_ledger(settings)
    )
    promise = stated(settings, empty.add(stepper.event, count=steps, secret_noise=True))
    replaced = dataclasses.replace(stepper.event, replaces=True)
    other = accounting.Ledger("record", "replace-one").add(
        replaced, count=steps, secret_noise=True
    )
    others = (
        (other.guarantee(settings.delta),) if for_records and replaced.mu <= 10 else ()
    )
    about = dataclasses.asdict(stepper.event) | {
        "steps": steps,
        "clip_norm": options.clip_norm,
    }

    def run(job: Job) -> Outcome:
        ledger = job.charge(empty, stepper.event, steps)
        encoder, x, y = setup.encode(job, planned)
        first = jax.jit(stepper.trainer.init)(
            job.public_key("weights"), np.zeros_like(x[:2])
        )
        unravel: Any = ravel_pytree(first.average)[1]

        team = devices.Team.of_all()
        method = DpSgdMethod(
            trainer=stepper.trainer,
            steps=steps,
            batch_size=int(stepper.batch_size),
            clip_norm=stepper.clip_norm,
            noise_multiplier=stepper.event.noise_multiplier,
            protect=options.protect,
            microbatch_size=stepper.microbatch_size,
        )
        step = team.jit(lambda *arguments: method.step(*arguments)[0].train)

        def train(key: jax.Array) -> jax.Array:
            start = DpSgdState(
                train=first,
                noise_key=key,
                taken=np.int32(0),
                rows=len(x),
                steps=np.int32(steps),
                event=stepper.event,
                ledger=ledger,
            )
            start, *data = team.copy((start, x, y))
            # Only `train` is checkpointed. Steps that a kill loses were never seen, so
            # a resume may take them afresh.
            state, _ = training.run_steps(
                lambda train, n: (
                    step(start.replace(train=train, taken=n), *data),
                    0.0,
                ),
                first,
                steps,
                team=team,
                workspace=job.workspace,
                progress=job.progress,
            )
            return ravel_pytree(state.average)[0]

        weights = job.draw_once("weights", about, train)
        network = Network(encoder, planned.model, jax.device_get(unravel(weights)))
        report: dict[str, Any] = {
            "validation": None,
            "chosen": {"mechanism": about, **setup.chosen(planned)},
            "history": [],
        }
        return Outcome(Mixture((network,)), stated(settings, ledger), report)

    return Plan(promise, ("weights",), run, other_guarantees=others)
