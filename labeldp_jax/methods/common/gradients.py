"""The model, encoder and recipe of a method that treats the features as private."""

import dataclasses
from typing import Any

import numpy as np
import optax

from labeldp_jax import features, models, training
from labeldp_jax.api.settings import Settings
from labeldp_jax.errors import SettingsError
from labeldp_jax.learners import choosing as learner
from labeldp_jax.methods.dp_sgd.clipping import check_precision
from labeldp_jax.runs.job import Facts, Job

LOSS = optax.softmax_cross_entropy_with_integer_labels


def check_model(planned: learner.Learner, facts: Facts) -> None:
    """Raises if the model keeps statistics of its batches, or is in half precision."""
    variables = training.abstract_variables(
        planned.model, learner.example(planned.encoder, facts)
    )[0]
    check_precision(variables)
    if others := sorted(variables.keys() - {"params"}):
        raise SettingsError(
            f"The model keeps {others[0]}, which would carry rows past the noise. Replace batch "
            "norm by flax's GroupNorm or LayerNorm, or use linear, mlp or cnn."
        )


def without_dropout(planned: learner.Learner, asked: Any) -> learner.Learner:
    """Returns a named model without its dropout, since the noise regularises enough."""
    if not isinstance(asked, str | None) or not hasattr(planned.model, "dropout"):
        return planned
    return dataclasses.replace(planned, model=planned.model.clone(dropout=0.0))


def plan(
    settings: Settings, facts: Facts, *, can_fit: bool, **recipe: Any
) -> learner.Learner:
    """Chooses as `learner.plan` does.

    Args:
      can_fit: Whether there are public features to fit an encoder to.
      **recipe: The method's defaults.
    """
    settings.refuse(
        "mechanism",
        "post_processing",
        "mixup",
        "patience",
        "validation_fraction",
        "optimizer",
    )
    if settings.recipe.get("bfloat16"):
        settings.refuse("bfloat16")
    encoder, is_linear = settings.encoder, settings.model in (None, "linear")
    if not can_fit and encoder not in (None, *features.FIXED):
        raise SettingsError(
            f"The encoder {encoder} is fitted to the features, which are private here. Give "
            f"public rows with --public, or use {', '.join(features.FIXED)}."
        )
    if encoder is None and facts.is_image and is_linear and min(facts.shape[:2]) >= 16:
        encoder = "scattering"
    elif encoder is None and not can_fit:
        encoder = (
            "bytes"
            if facts.dtype == "uint8" and isinstance(settings.model, str | None)
            else "none"
        )
    plain = dataclasses.replace(
        settings, encoder=encoder, model=settings.model or "linear", recipe={}
    )
    planned = without_dropout(
        learner.plan(plain, facts, prefer_head=True), settings.model
    )
    check_model(planned, facts)
    usual: Any = {"weight_decay": 0.0, "validation_fraction": 0.0}
    chosen = training.Recipe(**usual | recipe | settings.recipe)
    learner.check_augmentation(chosen, planned.encoder, facts)
    return dataclasses.replace(planned, recipe=chosen)


def encode(job: Job, planned: learner.Learner) -> tuple[features.Encoder, Any, Any]:
    """Returns the encoder, and the job's encoded rows and labels."""
    encoder, pool = planned.encode(job)
    x = pool if job.pool is job.x else encoder(job.x)
    return encoder, np.asarray(x), job.true_labels.astype(np.int32)


def chosen(planned: learner.Learner) -> dict[str, Any]:
    """Returns the report's description of it."""
    return {
        "encoder": planned.encoder,
        "model": models.describe(planned.model),
        "recipe": dataclasses.asdict(planned.recipe),
    }
