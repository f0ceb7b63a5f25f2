"""What a teacher does to its own next-token distribution before it votes.

Each function treats every row of [..., vocabulary] by itself, so a record still reaches
one vote, and none of this costs privacy. None raises or warns on any value. They return
float32 logits that are finite or minus infinity, with some token finite in each row.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from labeldp_jax import errors

_MAX_CONTRAST = 100.0
_FLOOR = -1e30  # No weight that is allowed makes a difference of this size overflow.
_BITS_OF_ONE = int(np.float32(1).view(np.int32))


def _share(name: str, value: float) -> float:
    if errors.non_negative(name, value) > 1:
        raise errors.SettingsError(f"{name} must be from 0 to 1, got {value!r}.")
    return float(value)


def _weight(value: float) -> float:
    if errors.non_negative("contrast", value) > _MAX_CONTRAST:
        raise errors.SettingsError(
            f"contrast must be from 0 to {_MAX_CONTRAST:g}, got {value!r}."
        )
    return float(value)


def check(*, contrast: float, min_p: float, top_p: float) -> None:
    """Raises unless `sharpen` takes these settings."""
    _weight(contrast)
    _share("min_p", min_p)
    _share("top_p", top_p)


def _from_top(logits: ArrayLike) -> jax.Array:
    """Shifts each row so that its largest logit is 0.

    NaN counts as impossible. Infinite logits share all the mass, and in a row where nothing
    is possible everything is equally so.
    """
    logits = jnp.asarray(logits, jnp.float32)
    logits = jnp.where(jnp.isnan(logits), -jnp.inf, logits)
    top = logits.max(-1, keepdims=True)
    shifted = jnp.where(logits == top, 0, logits - top)
    return jnp.where(shifted < _FLOOR, -jnp.inf, shifted)


def _cut_below(logits: jax.Array, min_p: float) -> jax.Array:
    least = logits.max(-1, keepdims=True) + jnp.log(_share("min_p", min_p))
    return jnp.where(logits >= least, logits, -jnp.inf)


def keep_min_p(logits: ArrayLike, min_p: float) -> jax.Array:
    """Rules out the tokens that are less than `min_p` times as likely as the likeliest.

    >>> logits = jnp.log(jnp.array([0.6, 0.3, 0.1]))
    >>> jnp.isfinite(keep_min_p(logits, 0.25)).tolist()
    [True, True, False]
    """
    return _cut_below(_from_top(logits), min_p)


def keep_top_p(logits: ArrayLike, top_p: float) -> jax.Array:
    """Keeps the fewest likeliest tokens that hold `top_p` of the mass, and any tied with them.

    >>> logits = jnp.log(jnp.array([0.1, 0.6, 0.3]))
    >>> jnp.isfinite(keep_top_p(logits, 0.8)).tolist()
    [False, True, True]
    """
    logits = _from_top(logits)
    if _share("top_p", top_p) == 1:
        return logits
    odds = jnp.exp(logits)
    needed = top_p * odds.sum(-1, keepdims=True)
    # Positive floats are in the order of their bits. Finding the cut bit by bit is exact,
    # and takes 30 sums in place of a sort of the vocabulary.
    ranks = jax.lax.bitcast_convert_type(odds, jnp.int32)

    def settle(step: jax.Array, cut: jax.Array) -> jax.Array:
        higher = cut | (1 << (29 - step)).astype(jnp.int32)
        held = jnp.where(ranks >= higher, odds, 0).sum(-1, keepdims=True)
        is_enough = (held >= needed) & (higher <= _BITS_OF_ONE)
        return jnp.where(is_enough, higher, cut)

    cut = jax.lax.fori_loop(0, 30, settle, jnp.zeros(needed.shape, jnp.int32))
    return jnp.where(ranks >= cut, logits, -jnp.inf)


def contrast_with(logits: ArrayLike, public: ArrayLike, weight: float) -> jax.Array:
    """Returns z + `weight` (z - `public`), up to a constant for each row z of `logits`.

    It favours what a teacher's records made likelier. `public` is [vocabulary]: the logits
    of the model without records. It must not depend on any record, because it reaches every
    teacher. A token that it rules out counts as the least likely one that it allows.

    >>> teacher, public = jnp.log(jnp.array([[0.5, 0.5], [0.8, 0.2]]))
    >>> [f"{p:.2f}" for p in jax.nn.softmax(contrast_with(teacher, public, 1.0))]
    ['0.20', '0.80']
    """
    logits, public = _from_top(logits), _from_top(public)
    if public.shape != logits.shape[-1:]:
        raise errors.DataError(
            f"The public logits must be one row of {logits.shape[-1]}, "
            f"got the shape {list(public.shape)}."
        )
    if _weight(weight) == 0:
        return logits
    least = jnp.where(jnp.isfinite(public), public, 0).min()
    return logits + weight * (logits - jnp.maximum(public, least))


def sharpen(
    logits: ArrayLike,
    public: ArrayLike,
    *,
    contrast: float = 0.0,
    min_p: float = 0.0,
    top_p: float = 1.0,
) -> jax.Array:
    """Applies `contrast_with`, `keep_top_p` and `keep_min_p`, in that order.

    The settings are Python numbers, static under jit. The defaults change no distribution.
    """
    logits = contrast_with(logits, public, contrast)
    if _share("top_p", top_p) < 1:
        logits = keep_top_p(logits, top_p)
    return _cut_below(logits, min_p)
