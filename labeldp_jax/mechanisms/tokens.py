"""Hot PATE's votes and aggregators (Cohen et al., arXiv 2312.02132).

Both aggregators add noise to the count of every token in the vocabulary. That is the
whole release, and the rest is post-processing.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

from labeldp_jax import errors, randomness
from labeldp_jax.accounting.events import Charges
from labeldp_jax.accounting.moved_vote import MovedVoteEvent
from labeldp_jax.mechanisms import counts
from labeldp_jax.mechanisms.aggregators import GNMax
from labeldp_jax.mechanisms.voting import NO_ANSWER, Answers, as_votes, cast_votes

_STRAY = 0.01  # The chance that noise passes `noise_bound` on some token.


@jax.jit
def coordinated_votes(
    key: jax.Array, logits: jax.Array, temperature: float = 1.0
) -> jax.Array:
    """Samples a token from each row of [teachers, vocabulary], all with the same noise.

    Each vote has its teacher's law, yet like teachers agree. Give chunks of teachers the
    same key, and each attempt a new one. The key may be public.
    """
    return cast_votes(logits / temperature + jax.random.gumbel(key, logits.shape[-1:]))


@jax.jit
def independent_votes(
    key: jax.Array, logits: jax.Array, temperature: float = 1.0
) -> jax.Array:
    """Samples each teacher's token by itself. Give each chunk of teachers its own key."""
    # Drawing a block of tokens and then one of those has the same law as one draw among
    # all of them, and needs far fewer random numbers.
    *teachers, vocabulary = logits.shape
    side = math.isqrt(vocabulary - 1) + 1
    scaled = jnp.where(jnp.isnan(logits), -jnp.inf, logits / temperature)
    filling = [(0, 0)] * len(teachers) + [(0, side * side - vocabulary)]
    blocks = jnp.pad(scaled, filling, constant_values=-jnp.inf)
    blocks = blocks.reshape(*teachers, side, side)
    block_noise, token_noise = jax.random.gumbel(key, (2, *teachers, side))
    block = cast_votes(jax.nn.logsumexp(blocks, -1) + block_noise)
    within = jnp.take_along_axis(blocks, block[..., None, None], -2)[..., 0, :]
    return block * side + cast_votes(within + token_noise)


def noise_bound(
    vocabulary: int, *, sigma: float | None = None, epsilon: float | None = None
) -> float:
    """Returns what the noise on no token is likely to pass."""
    if sigma is not None:
        return sigma * math.sqrt(2 * math.log(2 * vocabulary / _STRAY))
    return 2 / errors.positive("epsilon", epsilon or 0) * math.log(vocabulary / _STRAY)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Histogram:
    threshold: float
    num_teachers: int
    sigma: float | None = None
    epsilon: float | None = None

    def __post_init__(self) -> None:
        errors.positive("threshold", self.threshold)
        errors.integer("num_teachers", self.num_teachers, 1)
        if (self.sigma is None) == (self.epsilon is None):
            raise errors.SettingsError(
                "Give sigma for Gaussian noise, or epsilon for Laplace noise."
            )
        self.charges(1, 1)

    def charges(self, queries: int, answers: int) -> Charges:
        """Returns the cost of so many attempts. One that fails costs as much as any."""
        if self.epsilon is None:
            return GNMax(sigma=self.sigma or 0).charges(queries, queries)
        counts.check(errors.positive("epsilon", self.epsilon), self.num_teachers)
        return [(MovedVoteEvent(self.epsilon), queries)]

    def _noisy(self, key: jax.Array, votes: jax.Array) -> jax.Array:
        votes = as_votes(votes)
        if self.epsilon is None:
            key = randomness.unshared(key, votes)
            return votes + self.sigma * randomness.normal(key, votes.shape)
        return counts.add_noise(key, votes, self.epsilon, self.num_teachers)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Homogeneous(_Histogram):
    """Releases the noisy argmax if its noisy count reaches `threshold`.

    It is for teachers that are alike. Give `sigma` for Gaussian noise, or an attempt's
    `epsilon` for Laplace noise.
    """

    def aggregate(self, key: jax.Array, votes: jax.Array) -> Answers:
        """Answers or fails on each row of int[attempts, vocabulary]."""
        noisy = self._noisy(key, votes)
        passed = noisy.max(-1) >= self.threshold
        return Answers(
            jnp.where(passed, noisy.argmax(-1), NO_ANSWER).astype(jnp.int32), passed
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Heterogeneous(_Histogram):
    """Releases a token whose noisy count reaches `threshold`, with that count over the teachers.

    It keeps what only a minority of the teachers know. The noise is as in `Homogeneous`.
    """

    def aggregate(self, key: jax.Array, votes: jax.Array) -> Answers:
        """Answers or fails on each row of int[attempts, vocabulary]."""
        noise_key, pick_key = jax.random.split(key)
        noisy = self._noisy(noise_key, votes)
        running = jnp.where(noisy >= self.threshold, noisy, 0).cumsum(-1)
        total = jnp.maximum(running[..., -1:], self.num_teachers)
        is_past = jax.random.uniform(pick_key, total.shape) * total < running
        passed = is_past[..., -1]
        return Answers(
            jnp.where(passed, is_past.argmax(-1), NO_ANSWER).astype(jnp.int32), passed
        )
