"""`pd-sgd`: an empirical defence of membership. It has no guarantee, and reports none."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from labeldp_jax import errors, options, storage, training
from labeldp_jax.app.plans import gradients
from labeldp_jax.app.plans.base import Context, DataInfo, Method, Outcome, Plan
from labeldp_jax.app.plans.choosing import Spec
from labeldp_jax.app.run.budget import PlannedGuarantee, RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.app.run.store import RunStore
from labeldp_jax.mechanisms import PrivacyTest
from labeldp_jax.methods.pd_sgd import tuning
from labeldp_jax.methods.pd_sgd.step import PdSgd
from labeldp_jax.methods.pd_sgd.trainable import PdSgdMethod, PdSgdState
from labeldp_jax.runtime import devices, hosts


def _write_rejections(
    store: RunStore, test: PrivacyTest, rejected: float, updates: np.ndarray
) -> None:
    if store.folder is not None:
        content = {
            **test._asdict(),
            "rejection_rate": rejected,
            "accepted_updates": updates.tolist(),
        }
        storage.write_json(
            store.folder / "rejections.json", "rejections", content, private=True
        )


def _train(
    context: Context,
    method: PdSgdMethod,
    start: gradients.Start,
    steps: int,
    key: jax.Array,
) -> tuple[training.TrainState, np.ndarray]:
    """Returns the last state, and how many accepted updates each row was in."""
    team = devices.Team.of_all()

    @team.jit
    def step(
        state: PdSgdState, updates: jax.Array, x: jax.Array, y: jax.Array
    ) -> tuple[training.TrainState, jax.Array]:
        state, info = method.step(state, x, y)
        return state.train, updates.at[info.rows].add(info.accepted.astype(jnp.int32))

    rows = len(start.x)
    state, *data = team.copy((method.begin(start.train, key, rows), start.x, start.y))
    (last, updates), _ = training.run_steps(
        lambda kept, number: (
            step(state.replace(train=kept[0], taken=number), kept[1], *data),
            0.0,
        ),
        (start.train, jnp.zeros(rows, jnp.int32)),
        steps,
        team=team,
        workspace=context.store,
        progress=context.progress,
    )
    return last, np.asarray(updates)


def plan(own: options.PdSgd, _: RunBudget, info: DataInfo, spec: Spec) -> Plan:
    """Only the final weights are published: no tuned value, rejection or time."""
    batch_size = int(np.clip(info.rows // 16, 2, 256))
    usual = training.Recipe(
        epochs=int(np.clip(1000 * batch_size // info.rows, 3, 40)) * spec.effort,
        batch_size=batch_size,
        learning_rate=3e-3,
        ema_decay=0.98,
    )
    pipeline = gradients.choose(spec, info, usual, can_fit=info.public_rows is not None)
    recipe = pipeline.recipe
    others = max(info.rows // recipe.batch_size - 1, 0)
    least = own.threshold or 1
    if others < least or least % 1:
        raise errors.SettingsError(
            "The threshold must be a whole number of other batches, and there are "
            f"{others}. Lower it or the batch size."
        )
    stepper = PdSgd(
        recipe.trainer(pipeline.model, info.space.loss, info.rows), recipe.batch_size
    )
    steps = recipe.epochs * recipe.steps_per_epoch(info.rows)

    def run(context: Context, secret: RunLabels) -> Outcome:
        access = secret.open(None)
        start = gradients.Start.of(context, access, pipeline, stepper.trainer)

        def tune(key: jax.Array) -> np.ndarray:
            found = tuning.tune(
                hosts.leaders_key(key),
                stepper,
                steps,
                jnp.asarray(start.x),
                jnp.asarray(start.y),
                PrivacyTest(own.sigma, own.gamma, own.threshold),
                tolerance=own.tolerance,
                rejection=own.rejection,
                progress=context.progress,
            )
            return np.array(found, float)

        sigma, gamma, threshold = access.draw("test", {}, tune).tolist()
        test = PrivacyTest(sigma, gamma, int(threshold))

        def train(key: jax.Array) -> jax.Array:
            last, updates = _train(
                context,
                PdSgdMethod(stepper, test),
                start,
                steps,
                hosts.leaders_key(key),
            )
            rejected = 1 - int(last.step) / steps
            counts = access.in_input_order(updates)
            hosts.by_leader(
                lambda: _write_rejections(context.store, test, rejected, counts)
            )
            if not last.step:
                raise errors.SettingsError(
                    "Every step was rejected. Raise sigma or gamma, or leave them to the tuner."
                )
            return ravel_pytree(last.average)[0]

        return start.outcome(access.draw("weights", {}, train))

    return Plan(PlannedGuarantee(), ("test", "weights"), run)


METHOD = Method(plan, options.PdSgd, gradients.TAKES, hides_features=lambda _: True)
