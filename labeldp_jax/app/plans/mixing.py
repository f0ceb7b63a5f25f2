"""Fits one or two pipelines to a release of each label, and mixes them by held-out loss."""

import dataclasses
from collections.abc import Callable
from typing import cast

import jax
import numpy as np

from labeldp_jax import (
    features,
    labels,
    learners,
    mechanisms,
    methods,
    options,
    training,
)
from labeldp_jax.app.plans import choosing, held_out
from labeldp_jax.app.plans.base import (
    AuditEnsemble,
    Context,
    DataInfo,
    Lineup,
    Outcome,
    refuse,
)
from labeldp_jax.app.plans.choosing import Spec
from labeldp_jax.app.plans.from_head import FromHead, refuse_settings
from labeldp_jax.app.plans.pipeline import Pipeline
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.app.run.store import RunStore
from labeldp_jax.base import Json
from labeldp_jax.learners import Fitted
from labeldp_jax.learners.releases import Moments, number_targets
from labeldp_jax.learners.targets import RowTargets
from labeldp_jax.mechanisms.post_processing import check_post_processing
from labeldp_jax.methods.alibi_learner import AlibiLearner
from labeldp_jax.models.additive import Additive
from labeldp_jax.predictors.network import mix

_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)


def best_pipelines(spec: Spec, info: DataInfo) -> list[Pipeline]:
    """Returns the model of a table; or a linear head, and a network where that earns its time."""
    first = spec.best_kind(info)
    is_open = spec.model is None and spec.encoder is None
    can_weigh = (
        info.rows >= choosing.FEW_ROWS and first.recipe.validation_fraction >= 0.01
    )
    is_quick = spec.effort > 1 or not (info.is_image or info.is_embedded)
    is_head = first.is_linear_head and not first.is_paired
    if not (is_open and is_head and can_weigh and is_quick):
        return [first]
    if info.is_embedded:  # An open model would be the head again.
        spec = dataclasses.replace(spec, model="mlp")
    return [first, spec.choose(info, prefer_head=False)]


@dataclasses.dataclass(frozen=True, eq=False)
class FromRandomized:
    """Training on labels that `mechanism` has each randomized, by one or two pipelines.

    Attributes:
      holding: The rows that score the result.
      from_head: A network that takes over from the one pipeline, which is its head.
    """

    mechanism: mechanisms.Randomizer | Moments
    holding: held_out.HeldOut
    pipelines: list[Pipeline]
    post_processing: str | None = None
    from_head: FromHead | None = None

    @classmethod
    def plan(
        cls,
        mechanism: mechanisms.Randomizer | mechanisms.NumberRandomizer,
        pipelines: list[Pipeline],
        own: options.Local,
        info: DataInfo,
        spec: Spec,
    ) -> "FromRandomized":
        """Returns the training of `pipelines`, after a linear head where a network gains by one."""
        holding = held_out.for_release(spec, info, mechanism)
        plain = cls(mechanism, holding, pipelines, own.post_processing)
        network = pipelines[0]
        is_posterior = own.post_processing in (None, "posterior")
        is_of_classes = info.space.kind == "classes"
        if not (network.solver is None and is_of_classes and is_posterior):
            refuse_settings(own)
            return plain
        from_head = FromHead.plan(network, mechanism, own, info, spec)
        if not (from_head.has_prior or from_head.may_keep_head):
            return plain
        return dataclasses.replace(
            plain, pipelines=[from_head.head], from_head=from_head
        )

    def __post_init__(self) -> None:
        if isinstance(self.space, labels.NumberSpace):
            refuse("For numbers", post_processing=self.post_processing)
        else:
            check_post_processing(self._post_processing, self._randomizer)

    @property
    def space(self) -> labels.LabelSpace:
        return self.holding.space

    @property
    def _post_processing(self) -> str:
        return self.post_processing or "posterior"

    @property
    def _randomizer(self) -> mechanisms.Randomizer:
        return cast(mechanisms.Randomizer, self.mechanism)

    def _learner(
        self, context: Context, pipeline: Pipeline
    ) -> learners.Learner[Fitted]:
        if self.from_head is not None:  # The run's checkpoints are the network's.
            context = dataclasses.replace(context, store=RunStore())
        by_alibi = AlibiLearner(model=pipeline.model, recipe=pipeline.recipe)
        return pipeline.learner(context, by_alibi)

    def release_and_learn(self, context: Context, secret: RunLabels) -> Outcome:
        """Randomizes the labels, and learns from them."""
        first = self.pipelines[0]
        encoder, x = first.encode(context)
        rows, kept = context.split(self.holding.fraction)
        result = methods.lp_1st(
            context.key,
            secret,
            x,
            self._learner(context, first),
            mechanism=self._randomizer,
            validation_fraction=first.recipe.validation_fraction,
            post_processing=self._post_processing,
            loss=getattr(self.space, "loss_name", None),
            rows=rows,
        )
        targets = cast(RowTargets, result.targets)
        outcome = self._outcome(
            context, targets, encoder, x, result.predictor, result.info
        )
        release = secret.releases["release"][kept]
        return self.holding.scored_on(outcome, context, kept, self.mechanism, release)

    def learn(self, context: Context, release: np.ndarray, info: Json) -> Outcome:
        """Learns from a release that needs no drawing."""
        first = self.pipelines[0]
        encoder, x = first.encode(context)
        rows, kept = context.split(self.holding.fraction)
        rows, validation = context.split(first.recipe.validation_fraction, rows)
        if isinstance(self.space, labels.NumberSpace):
            moments = cast(Moments, self.mechanism)
            targets = number_targets(moments, release, self.space, validation, rows)
        else:
            targets = learners.targets_of(
                self._randomizer,
                release,
                held_out=validation,
                rows=rows,
                post_processing=self._post_processing,
            )
        fitted = self._learner(context, first).fit(context.key, x, targets)
        outcome = self._outcome(context, targets, encoder, x, fitted, info)
        return self.holding.scored_on(
            outcome, context, kept, self.mechanism, release[kept]
        )

    def _outcome(
        self,
        context: Context,
        targets: RowTargets,
        encoder: features.Encoder,
        x: learners.Features,
        fitted: Fitted,
        info: Json,
    ) -> Outcome:
        if not isinstance(self.space, labels.NumberSpace):
            info = {"post_processing": self._post_processing, **info}
        if self.from_head is not None:
            outcome = self.from_head.fit(context, fitted, encoder, x, targets)
            return outcome._replace(chosen=info | outcome.chosen)
        outcome = Outcome.of(fitted, encoder, info)
        return self._mixed(context, targets, outcome, fitted.held_out_logits)

    def _mixed(
        self, context: Context, targets: RowTargets, first: Outcome, logits: np.ndarray
    ) -> Outcome:
        """Fits any second pipeline, and mixes it in. `logits` are the first's, held out."""
        # Taking whole persons can leave no row to choose the weights by.
        if len(self.pipelines) == 1 or (validation := targets.validator) is None:
            return first
        pipeline, name = self.pipelines[1], "checkpoint-2"
        encoder, x = pipeline.encode(context)
        second = self._learner(context, pipeline).fit(
            context.public_key(name), x, dataclasses.replace(targets, name=name)
        )
        both = (logits, second.held_out_logits)
        mixes = {share: mix(both, (1 - share, share)) for share in _SHARES}
        share = min(mixes, key=lambda s: validation.score(mixes[s])["validation_loss"])
        networks = (*first.predictor.networks, second.behind(encoder))
        described = {"weight": share, "encoder": encoder.kind, **second.chosen}
        return first._replace(
            predictor=learners.Mixture.of(networks, (1 - share, share)),
            chosen=first.chosen | {"averaged_with": described},
        )

    def lineup(
        self, randomize: Callable[[jax.Array, np.ndarray], np.ndarray]
    ) -> Lineup | None:
        """Returns the plan's `lineup`, if it trains one network of classes for all its epochs."""
        pipeline, *others = self.pipelines
        is_one_network = not (others or isinstance(pipeline.model, Additive))
        if not is_one_network or self.space.kind != "classes":
            return None
        keeps_best = not (pipeline.recipe.patience or pipeline.recipe.keeps_last)
        if pipeline.featurizer.costly or pipeline.may_mirror or not keeps_best:
            return None

        def line_up(
            x: np.ndarray, y: np.ndarray, rows: np.ndarray, key: jax.Array
        ) -> AuditEnsemble:
            used, places = np.unique(rows, return_inverse=True)
            places = places.reshape(rows.shape).astype(np.int32)
            release = randomize(key, y[rows].ravel())
            release = release.reshape(*rows.shape, *release.shape[1:])
            member = training.members.by_recipe(
                pipeline.model,
                pipeline.recipe,
                mechanisms.release_loss(self._randomizer, self._post_processing),
                mechanisms.release_loss(self._randomizer, "posterior"),
                rows.shape[1],
            )
            encoder = pipeline.featurizer.fit(x[used])
            return AuditEnsemble(
                member, (places, (release, places)), encoder(x[used]), encoder
            )

        return line_up
