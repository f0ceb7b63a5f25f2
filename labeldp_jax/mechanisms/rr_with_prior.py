"""Randomized response among the classes that a prior favours (Ghazi et al., 2021)."""

import dataclasses
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import randomness
from labeldp_jax.accounting import DpEvent
from labeldp_jax.mechanisms import protocol, tables

_LEFT_OUT, _CANDIDATE, _ANSWER = range(3)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RRWithPrior:
    """A randomizer that runs randomized response (RR) among the classes that a prior favours.

    It answers from each row's k likeliest classes, with k chosen so that the true label
    is kept most often (Ghazi et al., 2021).

    The release is a byte a class: 0 for a class that was left out, 1 for a
    candidate and 2 for the answer, so its likelihood needs no prior.

    >>> mechanism = RRWithPrior(epsilon=1.0, num_classes=3)
    >>> int(mechanism.num_candidates(jnp.array([0.6, 0.3, 0.1])))
    2
    """

    epsilon: float
    num_classes: int

    def __post_init__(self) -> None:
        protocol.check_fields(self, "epsilon")
        tables.redraw_thresholds(self.epsilon, self.num_classes)

    @property
    def event(self) -> DpEvent:
        """The privacy cost of one call of `randomize`, when one label is replaced."""
        return DpEvent(self.epsilon)

    def _keep_rate(self, k: jax.Array) -> jax.Array:
        return 1 / (1 + (k - 1) * math.exp(-self.epsilon))

    def num_candidates(self, prior: jax.Array) -> jax.Array:
        """Returns the k at which a label drawn from `prior` is kept most often."""
        mass = -jnp.sort(-prior, axis=-1).cumsum(-1)
        return 1 + (mass * self._keep_rate(jnp.arange(1, self.num_classes + 1))).argmax(
            -1
        )

    def randomize(
        self, key: jax.Array, labels: jax.Array, prior: jax.Array | None = None
    ) -> jax.Array:
        """Returns the noisy labels, uint8[rows, classes], of int[rows] labels.

        `prior` is [classes] or [rows, classes]; by default it is uniform.

        A row's prior must not depend on its label, except through a release that
        has been paid for.
        """
        chex.assert_type(labels, int)
        key = randomness.unshared(key, (labels, prior))
        prior = jnp.ones(self.num_classes) if prior is None else jnp.asarray(prior)
        prior = jnp.broadcast_to(prior, (*labels.shape, self.num_classes))
        ranks = jnp.argsort(jnp.argsort(-prior, axis=-1), axis=-1)
        k = self.num_candidates(prior)[..., None]
        true_rank = jnp.take_along_axis(
            ranks, labels.astype(int)[..., None], -1, mode="clip"
        )

        high, low, pick = jax.random.bits(key, (3, *k.shape), jnp.uint32)
        limits = jnp.asarray(tables.redraw_thresholds(self.epsilon, self.num_classes))
        limit_high, limit_low = limits[0][k - 1], limits[1][k - 1]
        redraw = (high < limit_high) | ((high == limit_high) & (low <= limit_low))
        drawn = (pick % k.astype(jnp.uint32)).astype(true_rank.dtype)
        answer = jnp.where(redraw | (true_rank >= k), drawn, true_rank)
        return (ranks < k).astype(jnp.uint8) + (ranks == answer)

    def log_likelihood(self, release: jax.Array | np.ndarray) -> jax.Array:
        """Returns log P(release | class), [rows, classes]."""
        chex.assert_axis_dimension(release, -1, self.num_classes)
        k = (release != _LEFT_OUT).sum(-1, keepdims=True)
        kept = jnp.log(self._keep_rate(k))
        inside = kept - min(self.epsilon, 1e4) * (release == _CANDIDATE)
        return jnp.where(release == _LEFT_OUT, -jnp.log(k), inside)
