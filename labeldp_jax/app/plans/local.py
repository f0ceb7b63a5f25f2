"""Shared code of the local methods, which randomize each label once and learn from that."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from labeldp_jax import learners, mechanisms, options, training
from labeldp_jax.app.plans.base import DataInfo, LineUp, Lineup, Method, Outcome, Plan
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.learners import choosing, predictor
from labeldp_jax.methods.common import teaching
from labeldp_jax.private_labels import Events

_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)


@dataclasses.dataclass(frozen=True, eq=False)
class Course:
    """Trains on noisy labels with one learner, or with two that are mixed by held-out loss."""

    teaching: teaching.Teaching
    learner: learners.Learner
    second: learners.Learner | None = None

    def learn(self, context: learners.Context, release: np.ndarray) -> Outcome:
        """Fits the learners to the release of every row."""
        split = context.split(self.learner.recipe.validation_fraction)
        task = self.teaching.task(release, *split)
        validation = task.validation
        assert validation is not None

        def fit(
            learner: learners.Learner, name: str
        ) -> tuple[learners.Network, learners.Fitted]:
            encoder, x = learner.encode(context)
            own = task._replace(x=x, sparse_x=context.sparse_x)
            fitted = learner.fit(context, own, name=name)
            return fitted.network(encoder, learner.model), fitted

        network, fitted = fit(self.learner, "checkpoint")
        mixture = learners.Mixture((network,))
        logits = fitted.held_out_logits
        chosen = self.teaching.describe() | fitted.chosen
        if self.second is not None:
            other_network, other = fit(self.second, "checkpoint-2")
            both = (logits, other.held_out_logits)
            mixes = {
                share: predictor.mix(both, (1 - share, share)) for share in _SHARES
            }
            share = min(
                mixes, key=lambda s: validation.score(mixes[s])["validation_loss"]
            )
            mixture = learners.Mixture.of((network, other_network), (1 - share, share))
            logits = mixes[share]
            chosen["averaged_with"] = {"weight": share, **other.chosen}
        unseen = fitted.unseen
        quality = (
            validation.quality(logits)
            if unseen is None
            else self.teaching.cross_validated(release[unseen.rows], unseen.logits)
        )
        return Outcome(
            mixture, chosen, validation.report(logits), fitted.history, quality
        )

    def lineup(
        self, randomize: Callable[[jax.Array, np.ndarray], np.ndarray]
    ) -> LineUp | None:
        """Returns the plan's `lineup`, if it trains one network for all its epochs."""
        learner, taught = self.learner, self.teaching
        if not isinstance(taught, teaching.OfClasses):
            return None
        if self.second or not isinstance(learner, learners.NetworkLearner):
            return None
        if learner.featurizer.costly or learner.recipe.patience:
            return None

        def line_up(
            x: np.ndarray, y: np.ndarray, rows: np.ndarray, key: jax.Array
        ) -> Lineup:
            used, places = np.unique(rows, return_inverse=True)
            places = places.reshape(rows.shape).astype(np.int32)
            release = randomize(key, y[rows].ravel())
            release = release.reshape(*rows.shape, *release.shape[1:])
            member = training.members.by_recipe(
                learner.model,
                learner.recipe,
                mechanisms.release_loss(taught.mechanism, taught.post_processing),
                mechanisms.release_loss(taught.mechanism, "posterior"),
                rows.shape[1],
            )
            encoder = learner.featurizer.fit(x[used])
            return Lineup(
                member, (places, (release, places)), encoder(x[used]), encoder
            )

        return line_up


def best_learners(spec: learners.Spec, info: DataInfo) -> list[learners.Learner]:
    """Returns the learner of a table; or a linear head, and a network where that earns its time."""
    first = spec.best_kind(info)
    is_open = spec.model is None and spec.encoder is None
    can_weigh = (
        info.rows >= choosing.FEW_ROWS and first.recipe.validation_fraction >= 0.01
    )
    is_quick = spec.effort > 1 or not (info.is_image or info.is_embedded)
    if is_open and isinstance(first, learners.HeadLearner) and can_weigh and is_quick:
        return [first, spec.choose(info, prefer_head=False)]
    return [first]


def plan(
    own: options.Local,
    budget: RunBudget,
    info: DataInfo,
    mechanism: mechanisms.Randomizer | mechanisms.NumberRandomizer,
    *chosen: learners.Learner,
) -> Plan:
    """Releases every label through `mechanism`, for one or two learners."""
    planned = budget.plan(Events.of(mechanism))
    course = Course(teaching.of(mechanism, info.space, own.post_processing), *chosen)
    about = {"mechanism": mechanisms.describe(mechanism)}

    def run(context: learners.Context, vault: RunLabels) -> Outcome:
        outcome = course.learn(context, vault.release("release", mechanism))
        return outcome._replace(chosen=outcome.chosen | about)

    lineup = course.lineup(functools.partial(mechanisms.randomize_rows, mechanism))
    return Plan(planned, ("release",), run, lineup, reads_sparse=chosen[0].reads_sparse)


def method_of(kind: Callable[..., mechanisms.Randomizer]) -> Method:
    """Returns the method that trains a network on the release of a pure randomizer."""

    def plan_it(
        own: options.Local, budget: RunBudget, info: DataInfo, spec: learners.Spec
    ) -> Plan:
        mechanism = kind(epsilon=budget.pure(), num_classes=info.num_classes)
        learner = spec.any_kind(info, prefer_head=False)
        return plan(own, budget, info, mechanism, learner)

    return Method(plan_it, options.Local, kinds=("classes", "preferences"))
