"""`pd-sgd`: an empirical defence of membership. It has no guarantee, and reports none."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from labeldp_jax import accounting, errors, storage, training
from labeldp_jax.api.settings import Settings
from labeldp_jax.learners.predictor import Mixture, Network
from labeldp_jax.mechanisms import PrivacyTest
from labeldp_jax.methods.common import gradients as setup
from labeldp_jax.methods.pd_sgd import tuning as pd_tuning
from labeldp_jax.methods.pd_sgd.step import PdSgd
from labeldp_jax.methods.pd_sgd.trainable import PdSgdMethod, PdSgdState
from labeldp_jax.runs.job import Facts, Job, Outcome, Plan
from labeldp_jax.runtime import devices, hosts


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of `pd-sgd`. A field of `PrivacyTest` that is left open is tuned.

    Attributes:
      tolerance: The accuracy that the tuner may give up for a larger sigma.
      rejection: The share of steps that the tuner aims to reject.
    """

    sigma: float | None = None
    gamma: float | None = None
    threshold: float | None = None
    tolerance: float = 0.02
    rejection: float = 0.2

    def __post_init__(self) -> None:
        for name in ("sigma", "gamma", "threshold", "rejection"):
            if getattr(self, name) is not None:
                errors.positive(name, getattr(self, name))
        errors.fraction("tolerance", self.tolerance)
        errors.fraction("rejection", self.rejection)


def _file(
    workspace: storage.Workspace,
    test: PrivacyTest,
    rejected: float,
    updates: np.ndarray,
) -> None:
    if workspace.folder is not None:
        content = {
            **test._asdict(),
            "rejection_rate": rejected,
            "accepted_updates": updates.tolist(),
        }
        storage.write_json(
            workspace.folder / "rejections.json", "rejections", content, private=True
        )


def pd_sgd(settings: Settings, facts: Facts) -> Plan:
    """Only the final weights are published: no tuned value, rejection or time."""
    settings.refuse("epsilon", "delta")
    options, size = Options(**settings.options), int(np.clip(facts.rows // 16, 2, 256))
    planned = setup.plan(
        settings,
        facts,
        can_fit=facts.public_rows is not None,
        epochs=int(np.clip(1000 * size // facts.rows, 3, 40)) * settings.effort_factor,
        batch_size=size,
        learning_rate=3e-3,
        ema_decay=0.98,
    )
    recipe, threshold = planned.recipe, options.threshold
    others = facts.rows // recipe.batch_size - 1
    if others < (threshold or 1) or (threshold or 1) % 1:
        raise errors.SettingsError(
            "The threshold must be a whole number of other batches, and there are "
            f"{max(others, 0)}. "
            "Lower it or the batch size."
        )
    stepper = PdSgd(
        recipe.trainer(planned.model, setup.LOSS, facts.rows), recipe.batch_size
    )
    steps = recipe.epochs * recipe.steps_per_epoch(facts.rows)

    def run(job: Job) -> Outcome:
        encoder, x, y = setup.encode(job, planned)

        def tune(key: jax.Array) -> np.ndarray:
            given = PrivacyTest(options.sigma, options.gamma, threshold)
            aims = {"tolerance": options.tolerance, "rejection": options.rejection}
            return np.array(
                pd_tuning.tune(
                    key,
                    stepper,
                    steps,
                    jnp.asarray(x),
                    jnp.asarray(y),
                    given,
                    progress=job.progress,
                    **aims,
                ),
                float,
            )

        sigma, gamma, needed = job.draw_once("test", {}, tune).tolist()
        test = PrivacyTest(sigma, gamma, int(needed))
        first = jax.jit(stepper.trainer.init)(
            job.public_key("weights"), np.zeros_like(x[:2])
        )

        team = devices.Team.of_all()
        method = PdSgdMethod(stepper, test)

        @team.jit
        def step(
            state: PdSgdState, updates: jax.Array, x: jax.Array, y: jax.Array
        ) -> tuple[training.TrainState, jax.Array]:
            state, info = method.step(state, x, y)
            return state.train, updates.at[info.rows].add(info.accepted.astype(jnp.int32))

        def train(key: jax.Array) -> np.ndarray:
            start = PdSgdState(
                train=first, noise_key=key, taken=np.int32(0), rows=len(x), test=test
            )
            start, *data = team.copy((start, x, y))
            (state, updates), _ = training.run_steps(
                lambda kept, n: (
                    step(start.replace(train=kept[0], taken=n), kept[1], *data),
                    0.0,
                ),
                (first, jnp.zeros(len(x), jnp.int32)),
                steps,
                team=team,
                workspace=job.workspace,
                progress=job.progress,
            )
            rejected = 1 - int(state.step) / steps
            counts = np.asarray(updates)[np.argsort(job.order)]
            hosts.by_leader(lambda: _file(job.workspace, test, rejected, counts))
            if not state.step:
                raise errors.SettingsError(
                    "Every step was rejected. Raise sigma or gamma, or leave them to the tuner."
                )
            return np.asarray(ravel_pytree(state.average)[0])

        variables = ravel_pytree(first.average)[1](
            jnp.asarray(job.draw_once("weights", {}, train))
        )
        network = Network(encoder, planned.model, jax.device_get(variables))
        report: dict[str, Any] = {
            "validation": None,
            "chosen": setup.chosen(planned),
            "history": [],
        }
        return Outcome(Mixture((network,)), accounting.Guarantee(), report)

    return Plan(accounting.Guarantee(), ("test", "weights"), run)
