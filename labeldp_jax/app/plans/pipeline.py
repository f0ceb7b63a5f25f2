"""A pipeline: an encoder of the public features, and the learner that is fitted behind it."""

import dataclasses

import flax.linen as nn
import numpy as np

from labeldp_jax import features, storage, training
from labeldp_jax.app.plans.base import Context
from labeldp_jax.features import patches
from labeldp_jax.learners import Features, Fitted, Learner
from labeldp_jax.learners.additive import AdditiveLearner
from labeldp_jax.learners.linear_head import LinearLearner
from labeldp_jax.learners.minibatch import NetworkLearner
from labeldp_jax.learners.rewards import RewardLearner, items_of
from labeldp_jax.runtime import hosts


@dataclasses.dataclass(frozen=True, eq=False)
class Pipeline:
    """The encoder, the model and the training that `fit` has chosen.

    Attributes:
      effort: Multiplies the size of the encoder.
      solver: Fits the model in place of the recipe's steps.
      columns: Where the features come from, for a solver that reads a table's columns.
      is_paired: Whether a row is two items, each of which the model gives a reward.
      may_mirror: Whether a `FastCNN` mirrors its images if they look the same that way.
    """

    featurizer: features.ArrayFeaturizer
    effort: int
    model: nn.Module
    recipe: training.Recipe
    solver: LinearLearner | AdditiveLearner | None = None
    columns: features.ColumnMap | None = None
    is_paired: bool = False
    may_mirror: bool = False

    @property
    def is_linear_head(self) -> bool:
        return isinstance(self.solver, LinearLearner)

    @property
    def reads_sparse(self) -> bool:
        """Whether the model reads a table's ids and n-grams."""
        parts = self.solver.parts if isinstance(self.solver, AdditiveLearner) else ()
        return "sparse-linear" in parts and self.columns is not None

    def learner(
        self, context: Context, by_steps: NetworkLearner | None = None
    ) -> Learner[Fitted]:
        """Returns the learner, with the run's store and terminal.

        Args:
          by_steps: What trains the model by its recipe, if not the usual learner.
        """
        services = {"store": context.store, "progress": context.progress}
        by_steps = by_steps or NetworkLearner(model=self.model, recipe=self.recipe)
        if self.may_mirror and patches.looks_the_same_mirrored(context.pool):
            mirrored = self.model.clone(mirror=True)
            by_steps = by_steps.replace(
                model=mirrored, recipe=self.recipe.replace(flip=True)
            )
        learner: NetworkLearner | LinearLearner | AdditiveLearner
        learner = by_steps = by_steps.replace(**services)
        if isinstance(self.solver, LinearLearner):
            learner = self.solver.replace(**services, fallback=by_steps)
        elif self.solver is not None:
            learner = self.solver.replace(**services)
        return RewardLearner(of_items=learner) if self.is_paired else learner

    def encode(self, context: Context) -> tuple[features.Encoder, Features]:
        """Fits the encoder to the public features, and returns it with their encoding."""
        if self.is_paired:
            encoder, items = self._encode(context, items_of(context.pool))
            x = np.asarray(items).reshape(-1, 2, *items.shape[1:])
        else:
            encoder, x = self._encode(context, context.pool)
        columns = self.columns
        if isinstance(self.solver, AdditiveLearner) and self.solver.is_straight:
            columns = features.ColumnMap.numbered(x[0].size, is_embedding=True)
        sparse_x = context.sparse_x if self.reads_sparse else None
        return encoder, Features(
            x, sparse_x, columns, context.groups, context.weights, context.offsets
        )

    def _encode(
        self, context: Context, pool: np.ndarray
    ) -> tuple[features.Encoder, np.ndarray]:
        if not self.featurizer.costly:
            encoder = self.featurizer.fit(pool)
            return encoder, encoder(pool)
        context.progress.say(f"encoding the features ({self.featurizer.name})")
        # Another machine may find other eigenvectors, which no resume or other host may use.
        if (arrays := context.store.get("encoder")) is None:
            local = self.featurizer.fit(pool, effort=self.effort, cache=storage.cached)
            arrays = hosts.by_leader(lambda: local.arrays) or {}
            context.store.put("encoder", arrays)
        encoder = features.Encoder(self.featurizer.name, arrays)
        return encoder, encoder(pool, cache=storage.cached)
