"""Fits any model by minibatch steps."""

import dataclasses

import flax.linen as nn
import numpy as np

from labeldp_jax import array_ops, models, training
from labeldp_jax.learners.base import Context, Fitted, Json, Task
from labeldp_jax.learners.encoding import Encoding


@dataclasses.dataclass(frozen=True, eq=False)
class NetworkLearner(Encoding):
    """A `Learner` that follows its recipe."""

    model: nn.Module
    recipe: training.Recipe
    num_classes: int

    @property
    def reads_sparse(self) -> bool:
        return False

    def describe(self) -> Json:
        """Returns the encoder and the model, for the report."""
        return {"encoder": self.featurizer.name, "model": models.describe(self.model)}

    def fit(self, context: Context, task: Task, *, name: str = "checkpoint") -> Fitted:
        """Trains for the recipe's epochs, and keeps the best."""
        judge = task.judge

        def held_out_logits(variables: training.Variables) -> np.ndarray:
            if judge is None:
                return np.empty((0, self.num_classes))
            held_out = array_ops.take(task.x, judge.rows)
            return training.predict_logits(self.model, variables, held_out)

        trained = training.train(
            self.recipe.trainer(self.model, task.loss, len(task.rows)),
            self.recipe,
            context.public_key(name),
            task.x,
            task.targets,
            rows=task.rows,
            validate=(lambda v: judge.score(held_out_logits(v))) if judge else None,
            workspace=context.workspace,
            name=name,
            progress=context.progress,
        )
        chosen = self.describe() | {
            "recipe": self.recipe.describe(),
            "epoch": trained.epoch,
        }
        return Fitted(
            trained.variables,
            held_out_logits(trained.variables),
            chosen,
            trained.history,
        )
