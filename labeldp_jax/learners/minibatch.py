"""Minibatch training of any model, on targets with a loss for each row."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, cast

import flax.linen as nn
import jax
import numpy as np

from labeldp_jax import array_ops, models, training
from labeldp_jax.learners.base import BuiltIn, Features, Fitted, Inputs, check_takes
from labeldp_jax.learners.rare_classes import RareClasses
from labeldp_jax.learners.targets import CountTargets, RowTargets, Targets
from labeldp_jax.predictors.links import Affine
from labeldp_jax.training.loop import Trained
from labeldp_jax.training.trainer import Loss

Validate = Callable[[training.Variables], dict[str, float]]


def _standardised(targets: RowTargets, link: Affine) -> RowTargets:
    return dataclasses.replace(
        targets,
        row_loss=lambda outputs, values: targets.row_loss(link(outputs), values),
        name=f"{targets.name}-standardised",
    )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class NetworkLearner(BuiltIn):
    """A `Learner` that trains its model for the recipe's epochs, and keeps the best."""

    takes: ClassVar[tuple[type, ...]] = (RowTargets,)

    model: nn.Module
    recipe: training.Recipe

    def fit(self, key: jax.Array, x: Inputs, targets: Targets) -> Fitted:
        check_takes(self, type(targets))
        assert isinstance(targets, RowTargets | CountTargets)
        dense = Features.of(x).dense
        validator = targets.validator
        link = self._link(targets)
        if link is not None:
            targets = _standardised(cast(RowTargets, targets), link)

        def held_out_logits(variables: training.Variables) -> np.ndarray:
            if validator is None:
                return np.empty((0, targets.num_outputs))
            held_out = array_ops.take(dense, validator.rows)
            outputs = training.predict_logits(self.model, variables, held_out)
            return outputs if link is None else link(outputs)

        trained = self._train(
            key,
            dense,
            targets,
            (lambda v: validator.score(held_out_logits(v))) if validator else None,
        )
        chosen = {
            "model": models.describe(self.model),
            "recipe": self.recipe.describe(),
            "epoch": trained.epoch,
        }
        logits = held_out_logits(trained.variables)
        return Fitted(
            self.model, trained.variables, logits, chosen, trained.history, link=link
        )

    def _link(self, targets: RowTargets | CountTargets) -> Affine | None:
        """Returns what standardises numbers, since steps cannot resolve a small part of a range.

        The outputs of a user's own module keep their meaning. So do those of a checkpoint under
        the targets' plain name, which was trained without a link: one with a link has another.
        """
        if not isinstance(targets, RowTargets) or targets.standard is None:
            return None
        is_own = models.describe(self.model)["kind"] == "custom"
        return None if is_own or self.store.get(targets.name) else targets.standard

    def _begin(
        self,
        key: jax.Array,
        x: np.ndarray,
        targets: RowTargets,
        loss: Loss | None = None,
    ) -> tuple[training.Trainer, training.TrainState]:
        """Returns the trainer and its first state. The `loss` is by default the targets'."""
        rare = RareClasses.of(targets)
        if loss is None:
            loss = rare.with_floors(targets.row_loss) if rare else targets.row_loss
        trainer = self.recipe.trainer(self.model, loss, len(targets.rows))
        state = jax.jit(trainer.init)(key, x[:2])
        return trainer, rare.at_base_rate(self.model, state) if rare else state

    def _train(
        self,
        key: jax.Array,
        x: np.ndarray,
        targets: RowTargets | CountTargets,
        validate: Validate | None,
    ) -> Trained:
        assert isinstance(targets, RowTargets)
        trainer, state = self._begin(key, x, targets)
        return training.train(
            trainer,
            self.recipe,
            key,
            x,
            targets.values,
            rows=targets.rows,
            state=state,
            validate=validate,
            workspace=self.store,
            name=targets.name,
            progress=self.progress,
        )
