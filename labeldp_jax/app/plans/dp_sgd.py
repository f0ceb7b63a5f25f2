"""`dp-sgd`: protects whole records, or on request a label."""

import dataclasses

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from labeldp_jax import accounting, errors, options, training
from labeldp_jax.app.plans import gradients
from labeldp_jax.app.plans.base import BUDGET, Context, DataInfo, Method, Outcome, Plan
from labeldp_jax.app.plans.choosing import Spec
from labeldp_jax.app.plans.pipeline import Pipeline
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.methods.dp_sgd.trainable import DpSgdMethod, DpSgdState
from labeldp_jax.private_labels import Events
from labeldp_jax.runtime import devices, hosts

_BIAS_SPEED = 20.0


def _with_a_quick_bias(
    optimizer: optax.GradientTransformation,
) -> optax.GradientTransformation:
    """Returns it with longer steps for the bias of a model's one output.

    That bias starts in the middle of the range, and the usual steps are too few to reach a mean
    near either end. Only noisy gradients come here, so this has no bearing on privacy.
    """

    def update(
        gradients: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
    ) -> tuple[optax.Updates, optax.OptState]:
        updates, state = optimizer.update(gradients, state, params)
        sped = jax.tree.map(
            lambda u: _BIAS_SPEED * u if u.shape == (1,) else u, updates
        )
        return sped, state

    return optax.GradientTransformation(optimizer.init, update)


def calibrated(
    pipeline: Pipeline,
    info: DataInfo,
    rows: int,
    own: options.DpSgd,
    budget: RunBudget,
    *,
    replaces: bool,
) -> DpSgdMethod:
    """Returns DP-SGD for the pipeline's recipe on so many rows, with its noise settled."""
    if not budget.delta:
        raise errors.SettingsError("DP-SGD needs a delta, such as --delta 1e-5.")
    recipe = pipeline.recipe
    steps = recipe.epochs * recipe.steps_per_epoch(rows)
    batch_size = min(recipe.batch_size, rows)
    noise = own.noise_multiplier
    if noise is None:
        if budget.epsilon is None:
            raise errors.SettingsError("DP-SGD needs an epsilon, such as --epsilon 3.")
        least = accounting.calibrate_sampled(
            epsilon=budget.epsilon,
            delta=budget.delta,
            rate=batch_size / rows,
            steps=steps,
            replaces=replaces,
        )
        noise = info.begun.at_least("weights", "noise_multiplier", least)
    trainer = recipe.trainer(pipeline.model, info.space.loss, rows)
    if info.space.kind == "numbers" and isinstance(recipe.optimizer, str):
        optimizer = _with_a_quick_bias(trainer.optimizer)
        trainer = dataclasses.replace(trainer, optimizer=optimizer)
    return DpSgdMethod(
        trainer=trainer,
        steps=steps,
        batch_size=batch_size,
        clip_norm=own.clip_norm,
        noise_multiplier=noise,
        protect=own.protect,
        microbatch_size=own.microbatch_size,
    )


def _hides_features(own: options.DpSgd) -> bool:
    return own.protect == "record"


def _if_replaced(
    event: accounting.SampledGaussianEvent, steps: int, delta: float
) -> tuple[accounting.Guarantee, ...]:
    """Returns what a run for added or removed records guarantees for a replaced one."""
    replaced = dataclasses.replace(event, replaces=True)
    if event.replaces or replaced.mu > 10:
        return ()
    ledger = accounting.Ledger("record", "replace-one")
    return (ledger.add(replaced, count=steps, secret_noise=True).guarantee(delta),)


def _train(
    context: Context,
    method: DpSgdMethod,
    state: DpSgdState,
    x: np.ndarray,
    y: np.ndarray,
) -> jax.Array:
    """Takes all the steps, and returns the flat weights.

    Only `train` is checkpointed. Steps that a kill loses were never seen, so a resume may
    take them afresh.
    """
    team = devices.Team.of_all()
    step = team.jit(lambda *arguments: method.step(*arguments)[0].train)
    first = state.train
    state, *data = team.copy((state, x, y))
    last, _ = training.run_steps(
        lambda train, number: (
            step(state.replace(train=train, taken=number), *data),
            0.0,
        ),
        first,
        method.steps,
        team=team,
        workspace=context.store,
        progress=context.progress,
    )
    return ravel_pytree(last.average)[0]


def plan(own: options.DpSgd, budget: RunBudget, info: DataInfo, spec: Spec) -> Plan:
    """Nothing is held out, and no loss is reported: either would read the records."""
    for_records = _hides_features(own)
    has_pool = info.public_rows is not None
    if has_pool and not for_records:
        raise errors.SettingsError(
            "When a label is protected all features are public; leave out --public."
        )
    usual = training.Recipe(
        epochs=10 * spec.effort,
        batch_size=int(np.clip(info.rows // 15, 64, 4096)),
        learning_rate=1e-2,
        ema_decay=0.98,
    )
    pipeline = gradients.choose(spec, info, usual, can_fit=has_pool or not for_records)
    method = calibrated(
        pipeline, info, info.rows, own, budget, replaces=not for_records
    )
    ledger = method.empty_ledger()
    event = method.event(info.rows, ledger.neighbours)
    cost = Events(((event, method.steps),))
    planned = budget.plan(cost, protects=ledger.protects, neighbours=ledger.neighbours)
    about = dataclasses.asdict(event) | {
        "steps": method.steps,
        "clip_norm": own.clip_norm,
    }

    def run(context: Context, secret: RunLabels) -> Outcome:
        access = secret.open(cost)
        start = gradients.Start.of(context, access, pipeline, method.trainer)

        def train(key: jax.Array) -> jax.Array:
            key = hosts.leaders_key(key)  # All hosts sample and add noise as one.
            state = method.begin(start.train, key, info.rows, ledger)
            return _train(context, method, state, start.x, start.y)

        return start.outcome(access.draw("weights", about, train), mechanism=about)

    others = _if_replaced(event, method.steps, budget.delta)
    return Plan(planned, ("weights",), run, other_guarantees=others)


METHOD = Method(
    plan,
    options.DpSgd,
    (*BUDGET, *gradients.TAKES),
    _hides_features,
    kinds=("classes", "numbers"),
)
