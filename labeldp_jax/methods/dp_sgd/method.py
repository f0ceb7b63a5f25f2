"""`dp-sgd`: protects whole records, or on request a label."""

import dataclasses

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from labeldp_jax import accounting, errors, learners, options, training
from labeldp_jax.app.run.allowance import Allowance, Cost
from labeldp_jax.app.run.vault import Vault
from labeldp_jax.methods.base import BUDGET, Facts, Method, Outcome, Plan
from labeldp_jax.methods.common import gradients
from labeldp_jax.methods.dp_sgd.trainable import DpSgdMethod, DpSgdState
from labeldp_jax.runtime import devices, hosts


def calibrated(
    learner: learners.Learner,
    facts: Facts,
    rows: int,
    own: options.DpSgd,
    allowance: Allowance,
    *,
    replaces: bool,
) -> DpSgdMethod:
    """Returns DP-SGD for the learner's recipe on so many rows, with its noise settled."""
    if not allowance.delta:
        raise errors.SettingsError("DP-SGD needs a delta, such as --delta 1e-5.")
    recipe = learner.recipe
    steps = recipe.epochs * recipe.steps_per_epoch(rows)
    batch_size = min(recipe.batch_size, rows)
    noise = own.noise_multiplier
    if noise is None:
        if allowance.epsilon is None:
            raise errors.SettingsError("DP-SGD needs an epsilon, such as --epsilon 3.")
        least = accounting.calibrate_sampled(
            epsilon=allowance.epsilon,
            delta=allowance.delta,
            rate=batch_size / rows,
            steps=steps,
            replaces=replaces,
        )
        noise = facts.begun.at_least("weights", "noise_multiplier", least)
    return DpSgdMethod(
        trainer=recipe.trainer(learner.model, facts.space.loss, rows),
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
    """Returns what a run for added or removed records promises for a replaced one."""
    replaced = dataclasses.replace(event, replaces=True)
    if event.replaces or replaced.mu > 10:
        return ()
    ledger = accounting.Ledger("record", "replace-one")
    return (ledger.add(replaced, count=steps, secret_noise=True).guarantee(delta),)


def _train(
    context: learners.Context,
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
        workspace=context.workspace,
        progress=context.progress,
    )
    return ravel_pytree(last.average)[0]


def plan(
    own: options.DpSgd, allowance: Allowance, facts: Facts, spec: learners.Spec
) -> Plan:
    """Nothing is held out, and no loss is reported: either would read the records."""
    for_records = _hides_features(own)
    has_pool = facts.public_rows is not None
    if has_pool and not for_records:
        raise errors.SettingsError(
            "When a label is protected all features are public; leave out --public."
        )
    usual = training.Recipe(
        epochs=10 * spec.effort,
        batch_size=int(np.clip(facts.rows // 15, 64, 4096)),
        learning_rate=1e-2,
        ema_decay=0.98,
    )
    learner = gradients.choose(spec, facts, usual, can_fit=has_pool or not for_records)
    method = calibrated(
        learner, facts, facts.rows, own, allowance, replaces=not for_records
    )
    ledger = method.empty_ledger()
    event = method.event(facts.rows, ledger.neighbours)
    cost = Cost(((event, method.steps),))
    promise = allowance.promise(
        cost, protects=ledger.protects, neighbours=ledger.neighbours
    )
    about = dataclasses.asdict(event) | {
        "steps": method.steps,
        "clip_norm": own.clip_norm,
    }

    def run(context: learners.Context, vault: Vault) -> Outcome:
        access = vault.open(cost)
        start = gradients.Start.of(context, access, learner, method.trainer)

        def train(key: jax.Array) -> jax.Array:
            key = hosts.leaders_key(key)  # All hosts sample and add noise as one.
            state = method.begin(start.train, key, facts.rows, ledger)
            return _train(context, method, state, start.x, start.y)

        return start.outcome(access.draw("weights", about, train), mechanism=about)

    others = _if_replaced(event, method.steps, allowance.delta)
    return Plan(promise, ("weights",), run, other_guarantees=others)


METHOD = Method(
    plan,
    options.DpSgd,
    (*BUDGET, *gradients.TAKES),
    _hides_features,
    kinds=("classes", "numbers"),
)
