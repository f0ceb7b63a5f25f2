"""FixMatch's augmented views, either made at each step or encoded beforehand."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import augment, features, storage
from labeldp_jax.app.plans.base import Context
from labeldp_jax.learners.base import named_rng
from labeldp_jax.training.members import View

_BANK_ROWS = 16_384
_ROWS_PER_CHUNK = 8192
_KEPT = 0.5

Augment = Callable[[jax.Array, Any], jax.Array]
Rows = Callable[[np.ndarray], np.ndarray]


class Source(NamedTuple):
    """The inputs of `members.fixmatch`, for one encoder.

    Attributes:
      labelled: Maps images and their plain encoding to the rows that `weak` takes.
        It caches nothing, since the images or their order may be secret.
    """

    shared: dict[str, Any]
    weak: View
    strong: View
    labelled: Callable[[np.ndarray, np.ndarray], np.ndarray]

    def through(self, change: Rows) -> "Source":
        """Returns a source of encoded views with `change` applied to each."""
        return self._replace(
            shared=self.shared | {"pool": change(self.shared["pool"])},
            labelled=lambda *arguments: change(self.labelled(*arguments)),
        )


def _as_it_is(key: jax.Array, rows: jax.Array) -> jax.Array:
    return rows


def _thinned(key: jax.Array, rows: jax.Array) -> jax.Array:
    return rows * jax.random.bernoulli(key, _KEPT, rows.shape) / _KEPT


@dataclasses.dataclass(frozen=True)
class Views:
    """The weak and the strong augmentation of a batch."""

    weak: Augment
    strong: Augment

    @classmethod
    def of_images(cls, flip: bool, padding: int) -> "Views":
        """Returns those of FixMatch."""
        both = augment.weak_view, augment.strong_view
        return cls(*(functools.partial(v, flip=flip, padding=padding) for v in both))

    @classmethod
    def of_embeddings(cls) -> "Views":
        """Takes dropout for the strong view, since each other view would be encoded anew."""
        return cls(_as_it_is, _thinned)

    def source(
        self, context: Context, encoder: features.Encoder, encoded: np.ndarray
    ) -> Source:
        """Returns the views of the run's pool, whose plain encoding is `encoded`."""
        if encoder.featurizer.costly:
            return self._stored(context, encoder, encoded)

        def live(view: Augment) -> View:
            def make(key: jax.Array, images: jax.Array, shared: Any) -> jax.Array:
                return encoder.traced(shared["scales"], view(key, images))

            return make

        shared = {"pool": np.asarray(context.pool), "scales": encoder.arrays}
        return Source(shared, live(self.weak), live(self.strong), lambda x, _: x)

    def _stored(
        self, context: Context, encoder: features.Encoder, encoded: np.ndarray
    ) -> Source:
        """An encoder is too slow to run at each step, so a row keeps a few views.

        They are the plain image, a weak view, and in the pool two strong ones.
        """

        def encode(
            view: Augment, name: str, images: np.ndarray, is_public: bool
        ) -> np.ndarray:
            make, key = jax.jit(view), context.public_key(name)
            cache, parts = storage.cached if is_public else None, []
            for start in range(0, len(images), _ROWS_PER_CHUNK):
                chunk = images[start : start + _ROWS_PER_CHUNK]
                viewed = make(jax.random.fold_in(key, start), chunk)
                parts.append(encoder(np.asarray(viewed), cache=cache))
            return np.concatenate(parts)

        def labelled(
            images: np.ndarray, plain: np.ndarray, is_public: bool = False
        ) -> np.ndarray:
            return np.stack([plain, encode(self.weak, "weak", images, is_public)], 1)

        def pick(first: int) -> View:
            def view(key: jax.Array, rows: jax.Array, _: Any) -> jax.Array:
                coins = jax.random.bernoulli(key, 0.5, (len(rows), 1))
                return jnp.where(coins, rows[:, first], rows[:, first + 1])

            return view

        context.progress.say("encoding weak and strong views")
        rows = named_rng(context.key, "views").permutation(len(encoded))[:_BANK_ROWS]
        images = context.pool[rows]
        strong = [
            encode(self.strong, f"strong-{i}", images, True)[:, None] for i in (1, 2)
        ]
        pool = np.concatenate([labelled(images, encoded[rows], True), *strong], 1)
        return Source({"pool": pool}, pick(0), pick(2), labelled)
