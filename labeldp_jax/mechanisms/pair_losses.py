"""Losses for preferences whose order was flipped at random."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def pair_loss(margin: ArrayLike, flip: ArrayLike) -> jax.Array:
    """Returns the negative log-likelihood of a noisy preference, under Bradley-Terry.

    Args:
      margin: The reward of the side that was released as chosen, less that of the other.
        For direct preference optimisation (DPO) it is beta times the difference of their
        log-ratios of policy to reference.
      flip: The chance that a pair was swapped, below 1/2: a manifest's `expected_changed`.

    >>> float(pair_loss(-100.0, 0.25))  # A flipped pair costs at most -log(flip).
    1.386...
    """
    margin = jnp.asarray(margin, float)
    kept = jnp.log1p(-jnp.asarray(flip)) + jax.nn.log_sigmoid(margin)
    return -jnp.logaddexp(kept, jnp.log(flip) + jax.nn.log_sigmoid(-margin))


def debiased_pair_loss(margin: ArrayLike, flip: ArrayLike) -> jax.Array:
    """Returns an unbiased estimate, from a noisy preference, of the loss on the true one.

    This is the loss of Chowdhury et al. (arXiv 2310.19733). It is convex in the margin, but
    unbounded below, so a flexible model needs early stopping. See `pair_loss`.
    """
    margin = jnp.asarray(margin, float)
    flip = jnp.asarray(flip)
    return jax.nn.softplus(-margin) - flip / (1 - 2 * flip) * margin
