"""Chooses a pipeline from the user's settings and from public facts about the data."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

import flax.linen as nn

from labeldp_jax import features, labels, models, options, training
from labeldp_jax.app.plans.base import DataInfo
from labeldp_jax.app.plans.pipeline import Pipeline
from labeldp_jax.errors import SettingsError
from labeldp_jax.learners import additive, search
from labeldp_jax.learners.additive import trees
from labeldp_jax.learners.linear_head import LinearLearner
from labeldp_jax.models.additive import Additive
from labeldp_jax.runtime import devices

FEW_ROWS = 5_000  # Below this a network mostly fits the noise.
_MAX_ADDITIVE_CLASSES = 100
_FAST_CNN_IMAGES = 600_000
_FOR_ANY_SOLVER = ("epochs", "validation_fraction", "bfloat16")


def default_encoder(info: DataInfo) -> str:
    """Returns patches for images that are large enough to have parts, else kernel.

    Pretrained embeddings need no more than a linear map.
    """
    if info.is_embedded:
        return "whiten"
    return "patches" if info.is_image and min(info.shape[:2]) >= 16 else "kernel"


def _default_model(info: DataInfo, rows: int) -> str:
    if rows < FEW_ROWS:
        return "linear"
    return "cnn" if info.is_image else "mlp"


def _for_fast_cnn(usual: training.Recipe, rows: int, effort: int) -> training.Recipe:
    """Returns the speed records' recipe, for about 600,000 images times `effort`."""
    epochs = min(max(round(_FAST_CNN_IMAGES / rows), 4), 24)
    return usual.replace(
        optimizer="muon",
        epochs=epochs * effort,
        batch_size=256 if rows >= FEW_ROWS else 64,
        learning_rate=0.09,
        weight_decay=0.0,
        ema_decay=0.0,
    )


def _default_recipe(kind: str, rows: int, effort: int) -> training.Recipe:
    """Returns about 9,000 steps, in 3 to 40 epochs, times `effort`."""
    batch_size = 64 if rows <= 200_000 else 256
    epochs = min(max(math.ceil(9_000 * batch_size / rows), 3), 40)
    return training.Recipe(
        epochs=epochs * effort,
        batch_size=batch_size,
        learning_rate=3e-3 if kind in ("linear", "cnn") else 1e-3,
        validation_fraction=0.05 if rows >= 40_000 else 0.1,
        bfloat16=kind in ("cnn", "fast-cnn", "resnet18", "wrn")
        and not devices.on_cpu(),
    )


def check_ranked(encoder: str | None) -> None:
    """Raises unless `encoder` is left open, or gives uncorrelated columns, strongest first."""
    if encoder is not None and not features.featurizer(encoder).ranked:
        ranked = [name for name, kind in features.FEATURIZERS.items() if kind.ranked]
        raise SettingsError(f"This method needs a fitted encoder: {', '.join(ranked)}.")


def check_augmentation(
    recipe: training.Recipe, featurizer: features.ArrayFeaturizer, info: DataInfo
) -> None:
    """Raises if the recipe would flip or shift rows that are not images."""
    batch = featurizer.example(info.shape, info.dtype)
    if (recipe.flip or recipe.crop) and batch.ndim < 3:
        raise SettingsError("flip and crop need images, as they are; leave them out.")


@dataclasses.dataclass(frozen=True)
class Spec:
    """The user's settings for a learner. Whatever is left open is chosen to suit the data.

    Attributes:
      effort: Multiplies the size of an encoder and the epochs of a network.
      recipe: The fields of `training.Recipe` that were given.
      may_keep_head: Whether `fit` chose the network, so that a linear head may take its place.
    """

    model: str | nn.Module | None = None
    encoder: str | None = None
    effort: int = 1
    recipe: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    may_keep_head: bool = False

    @classmethod
    def of(cls, model: options.Part, encoder: str | None, effort: int) -> "Spec":
        """Returns the spec of a name, or of a model of any kind that training takes."""
        named = model if isinstance(model, str | None) else training.as_module(model)
        return cls(named, encoder, effort)

    def for_model(self, model: options.Part) -> "Spec":
        """Returns the spec of a second model, such as a teacher, behind the same encoder."""
        return Spec.of(model, self.encoder, self.effort)

    def with_recipe(self, **fields: object) -> "Spec":
        """Returns it with these fields of the recipe given."""
        return dataclasses.replace(self, recipe={**self.recipe, **fields})

    def could_go_deep(self, info: DataInfo) -> bool:
        """Tells whether the model is open, and the rows are many images that a network suits."""
        is_open = self.model is None and self.encoder is None
        is_large = info.rows >= FEW_ROWS and default_encoder(info) == "patches"
        return is_open and is_large and info.space.kind == "classes"

    def at_its_effort(
        self, info: DataInfo, post_processing: str | None = None
    ) -> "Spec":
        """Returns it with `fast-cnn` as the model, where `auto` at a high effort tries that."""
        is_posterior = post_processing in (None, "posterior")
        if self.effort == 1 or not (is_posterior and self.could_go_deep(info)):
            return self
        return dataclasses.replace(self, model="fast-cnn", may_keep_head=True)

    @property
    def wants_steps(self) -> bool:
        """Whether the user gave a setting that only minibatch training can honour."""
        others = self.recipe.keys() - _FOR_ANY_SOLVER
        return bool(others or self.recipe.get("bfloat16"))

    def choose(
        self, info: DataInfo, *, prefer_head: bool, rows: int | None = None
    ) -> Pipeline:
        """Chooses the encoder, model and recipe, and checks that they fit the data.

        Args:
          prefer_head: Whether a user who names neither a model nor an encoder gets a
            linear head on a fitted encoder, or a network on standardised features.
          rows: The labelled rows that this model gets, if not all.
        """
        if self.names_additive:
            raise SettingsError(
                f"This method trains a network, and not {self.model}. Use auto, or a "
                "method that randomizes or counts the labels."
            )
        if info.weighted_by:
            raise SettingsError(
                f"Only the models of tables take {' or '.join(info.weighted_by)}. Use auto on a "
                "table, and leave out --model, --encoder and the settings of training."
            )
        rows = rows or info.rows
        encoder = self.encoder
        may_be_head = self.model in (None, "linear") and not self.wants_steps
        if encoder is None and (prefer_head or info.is_embedded) and may_be_head:
            encoder = default_encoder(info)
        model = self._model(info, rows, encoder)
        kind = models.describe(model)["kind"]
        featurizer = features.featurizer(
            encoder or ("none" if kind == "custom" else "standardize")
        )
        featurizer.check(info.shape)
        recipe = _default_recipe(kind, rows, self.effort)
        is_fast = kind == "fast-cnn"
        if is_fast and self.recipe.get("optimizer", "muon") == "muon":
            recipe = _for_fast_cnn(recipe, rows, self.effort)
        # A number, such as a place or an angle, may well change with a shift or a mirror.
        is_augmented = is_fast and info.is_image and info.space.kind == "classes"
        if is_augmented:
            recipe = recipe.replace(crop=max(1, min(info.shape[:2]) // 14))
        if self.recipe.get("optimizer") == "sgd":
            recipe = recipe.replace(learning_rate=0.1, weight_decay=1e-4)
        recipe = recipe.replace(**self.recipe)

        batch = featurizer.example(info.shape, info.dtype)
        training.check_logits(model, batch, info.num_classes)
        recipe.check_model(model)
        check_augmentation(recipe, featurizer, info)
        solver = None
        if kind == "linear" and featurizer.ranked and not self.wants_steps:
            solver = LinearLearner(passes=self.recipe.get("epochs", search.PASSES))
        is_named = self.model == "fast-cnn"
        if is_named:
            model = model.clone(mirror=recipe.flip, shift=recipe.crop > 0)
        may_mirror = is_named and is_augmented and "flip" not in self.recipe
        return Pipeline(
            featurizer, self.effort, model, recipe, solver, may_mirror=may_mirror
        )

    @property
    def names_additive(self) -> bool:
        """Whether the user named trees or the sparse linear model."""
        return isinstance(self.model, str) and self.model in additive.PARTS

    def leans_additive(self, info: DataInfo) -> bool:
        """Tells whether trees and a sparse linear model are the default for such data.

        Many plain numbers, as pixels and embeddings are, do better under a kernel.
        """
        is_open = self.model is None and self.encoder is None
        has_recipe = self.recipe.keys() - {"validation_fraction"}
        if not is_open or has_recipe or len(info.shape) > 1:
            return False
        if info.weighted_by:
            return True
        if info.is_embedded or info.num_classes > _MAX_ADDITIVE_CLASSES:
            return False
        width = info.shape[0]
        columns = info.columns or features.ColumnMap.numbered(width)
        is_plain = len(columns.names) == width and not len(columns.of_sparse)
        return not is_plain or width < (256 if info.num_classes <= 2 else 32)

    def for_table(self, info: DataInfo) -> Pipeline:
        """Returns the additive model's named part; by default both, as far as they run here."""
        if not (self.model is None or self.names_additive):
            raise SettingsError(
                f"This method takes the model {' or '.join(additive.PARTS)}."
            )
        if unused := self.recipe.keys() - {"validation_fraction"}:
            raise SettingsError(
                f"The model {self.model} takes no {min(unused)}; leave it out."
            )
        parts = (str(self.model),) if self.model else additive.PARTS
        if "trees" in parts and (cause := trees.missing()):
            if self.model:
                raise SettingsError(cause)
            warnings.warn(f"Fitting a linear model alone. {cause}", stacklevel=2)
            parts = ("sparse-linear",)
        featurizer = features.featurizer(self.encoder or "none")
        featurizer.check(info.shape)
        recipe = _default_recipe("linear", info.rows, self.effort)
        return Pipeline(
            featurizer,
            self.effort,
            Additive(info.num_classes),
            recipe.replace(**self.recipe),
            additive.AdditiveLearner(parts=parts, effort=self.effort),
            info.columns if featurizer.name == "none" else None,
        )

    def for_sums(self, info: DataInfo) -> Pipeline:
        """Returns a linear head on a ranked encoder, which can learn from sums of numbers."""
        featurizer = features.featurizer(self.encoder or default_encoder(info))
        featurizer.check(info.shape)
        solver = additive.AdditiveLearner(
            parts=("sparse-linear",), effort=self.effort, is_straight=True
        )
        recipe = _default_recipe("linear", info.rows, self.effort)
        return Pipeline(
            featurizer, self.effort, Additive(info.num_classes), recipe, solver
        )

    def any_kind(self, info: DataInfo, *, prefer_head: bool) -> Pipeline:
        """Returns the additive model if the user named it, and else what `choose` does."""
        return self._pipeline(info, prefer_head=prefer_head, may_lean=False)

    def best_kind(self, info: DataInfo) -> Pipeline:
        """Returns the additive model where it is named or suits the data; else a linear head."""
        return self._pipeline(info, prefer_head=True, may_lean=True)

    def _pipeline(
        self, info: DataInfo, *, prefer_head: bool, may_lean: bool
    ) -> Pipeline:
        is_paired = isinstance(info.space, labels.PairSpace)
        if is_paired:
            if self.recipe.get("flip") or self.recipe.get("crop"):
                raise SettingsError("Pairs take no flip or crop; leave them out.")
            reward = labels.NumberSpace(0, 1)
            info = dataclasses.replace(info, space=reward, shape=info.shape[1:])
        leans = (may_lean or info.weighted_by) and self.leans_additive(info)
        if self.names_additive or leans:
            pipeline = self.for_table(info)
        else:
            pipeline = self.choose(info, prefer_head=prefer_head)
        return dataclasses.replace(pipeline, is_paired=is_paired)

    def _model(self, info: DataInfo, rows: int, encoder: str | None) -> nn.Module:
        if isinstance(self.model, nn.Module):
            return self.model
        is_flat = encoder is not None and features.featurizer(encoder).flat
        usual = "linear" if is_flat else _default_model(info, rows)
        return models.build(
            usual if self.model is None else self.model, info.num_classes
        )
