"""The model, encoder and recipe of a method that treats the features as private."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from labeldp_jax import features, learners, models, training
from labeldp_jax.app.plans import choosing
from labeldp_jax.app.plans.base import STEPS, Context, DataInfo, Outcome, refuse
from labeldp_jax.app.plans.choosing import Spec
from labeldp_jax.app.plans.pipeline import Pipeline
from labeldp_jax.app.run.labels import PaidRecords
from labeldp_jax.base import Json
from labeldp_jax.errors import SettingsError
from labeldp_jax.methods.keyed_state import check_variables

TAKES = (*STEPS, "optimizer", "public")


def check_model(pipeline: Pipeline, info: DataInfo) -> None:
    """Raises if the model keeps statistics of its batches, or is in half precision."""
    batch = pipeline.featurizer.example(info.shape, info.dtype)
    check_variables(training.abstract_variables(pipeline.model, batch)[0])


def without_dropout(pipeline: Pipeline, spec: Spec) -> Pipeline:
    """Returns a named model without its dropout, since the noise regularises enough."""
    if not isinstance(spec.model, str | None) or not hasattr(pipeline.model, "dropout"):
        return pipeline
    return dataclasses.replace(pipeline, model=pipeline.model.clone(dropout=0.0))


def _encoder(spec: Spec, info: DataInfo, can_fit: bool) -> str | None:
    if spec.encoder is not None:
        if features.featurizer(spec.encoder).reads_data and not can_fit:
            fixed = [
                n for n, kind in features.FEATURIZERS.items() if not kind.reads_data
            ]
            raise SettingsError(
                f"The encoder {spec.encoder} is fitted to the features, which are private "
                f"here. Give public rows with --public, or use {', '.join(fixed)}."
            )
        return spec.encoder
    if info.is_image and spec.model in (None, "linear") and min(info.shape[:2]) >= 16:
        return "scattering"
    if can_fit:
        return None
    return (
        "bytes"
        if info.dtype == "uint8" and isinstance(spec.model, str | None)
        else "none"
    )


def choose(
    spec: Spec, info: DataInfo, usual: training.Recipe, *, can_fit: bool
) -> Pipeline:
    """Chooses as `Spec.choose` does. Nothing is held out, and no weight decays by default.

    Args:
      usual: The method's defaults.
      can_fit: Whether there are public features to fit an encoder to.
    """
    refuse("On single rows' gradients", bfloat16=spec.recipe.get("bfloat16") or None)
    plain = Spec(spec.model or "linear", _encoder(spec, info, can_fit), spec.effort)
    pipeline = without_dropout(plain.choose(info, prefer_head=True), spec)
    check_model(pipeline, info)
    recipe = usual.replace(weight_decay=0.0, validation_fraction=0.0).replace(
        **spec.recipe
    )
    recipe.check_model(pipeline.model)
    choosing.check_augmentation(recipe, pipeline.featurizer, info)
    return dataclasses.replace(pipeline, recipe=recipe)


class Start(NamedTuple):
    """The encoded rows and their labels, which are private, and the first weights."""

    pipeline: Pipeline
    encoder: features.Encoder
    x: np.ndarray
    y: np.ndarray
    train: training.TrainState

    @classmethod
    def of(
        cls,
        context: Context,
        access: PaidRecords,
        pipeline: Pipeline,
        trainer: training.Trainer,
    ) -> "Start":
        """Encodes the rows, and initialises the model without reading one."""
        encoder, pool = pipeline.encode(context)
        x = access.encoded(encoder, pool.dense)
        train = jax.jit(trainer.init)(
            context.public_key("weights"), np.zeros_like(x[:2])
        )
        y = access.labels()
        y = y.astype(np.float32 if y.dtype.kind == "f" else np.int32)
        return cls(pipeline, encoder, x, y, train)

    def outcome(self, weights: np.ndarray, **about: Json) -> Outcome:
        """Returns the model that has these flat weights, which are the run's release."""
        variables = jax.device_get(
            ravel_pytree(self.train.average)[1](jax.device_put(weights))
        )
        network = learners.Network(self.encoder, self.pipeline.model, variables)
        chosen = {
            **about,
            "encoder": self.encoder.kind,
            "model": models.describe(self.pipeline.model),
            "recipe": self.pipeline.recipe.describe(),
        }
        return Outcome(learners.Mixture((network,)), chosen)
