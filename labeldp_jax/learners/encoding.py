"""The part of every learner that encodes the public features."""

import dataclasses

import numpy as np

from labeldp_jax import features, storage
from labeldp_jax.learners.base import Context
from labeldp_jax.runtime import hosts


@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """A featurizer, and the `effort` that multiplies the size of its encoder."""

    featurizer: features.ArrayFeaturizer
    effort: int

    def encode(self, context: Context) -> tuple[features.Encoder, np.ndarray]:
        """Fits the encoder to the public features, and encodes them."""
        if not self.featurizer.costly:
            encoder = self.featurizer.fit(context.pool)
            return encoder, encoder(context.pool)
        context.progress.say(f"encoding the features ({self.featurizer.name})")
        # Another machine may find other eigenvectors, which no resume or other host may use.
        if (arrays := context.workspace.get("encoder")) is None:
            own = self.featurizer.fit(
                context.pool, effort=self.effort, cache=storage.cached
            )
            arrays = hosts.by_leader(lambda: own.arrays) or {}
            context.workspace.put("encoder", arrays)
        encoder = features.Encoder(self.featurizer.name, arrays)
        return encoder, encoder(context.pool, cache=storage.cached)
