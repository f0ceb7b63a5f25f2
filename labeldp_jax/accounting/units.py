"""Exact arithmetic on shares of a budget, in int32, which JAX has on every device.

A budget is `WHOLE` units. An amount is four digits in base 2**24, the least first.
Only the last digit has a sign, so it alone tells whether an amount is negative.
"""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np

DIGITS = 4
_BITS = 24
_MASK = (1 << _BITS) - 1
WHOLE = 1 << (DIGITS * _BITS - 4)


def rounded_up(share: Fraction) -> int:
    """Returns the units that cover a share of the budget."""
    return math.ceil(share * WHOLE)


def digits(amount: int) -> np.ndarray:
    """Returns int32[DIGITS]. All amounts past the budget are alike, so none overflows."""
    amount = min(amount, WHOLE + 1)
    return np.array([amount >> (_BITS * i) & _MASK for i in range(DIGITS)], np.int32)


def times(amount: int, count: jax.Array, most: int) -> jax.Array:
    """Returns `amount` times a count of up to `most`, as digits that `minus` accepts."""
    powers = range(max(most.bit_length(), 1))
    doubled = np.stack([digits(amount << power) for power in powers])
    bits = count >> np.array(powers, np.int32) & 1
    return (bits[:, None] * doubled).sum(0, dtype=jnp.int32)


@jax.jit
def minus(first: jax.Array, second: jax.Array) -> jax.Array:
    """Returns the difference, with each borrow carried to the last digit."""
    difference = list(first - second)
    for i in range(DIGITS - 1):
        difference[i + 1] += difference[i] >> _BITS
        difference[i] &= _MASK
    return jnp.stack(difference)


def covers(amount: jax.Array, price: int) -> jax.Array:
    """Tells whether `amount` is at least `price`."""
    return minus(amount, digits(price))[-1] >= 0


def share(amount: jax.Array) -> jax.Array:
    """Returns an amount as a floating-point share of the budget."""
    worth = [(1 << _BITS * i) / WHOLE for i in range(DIGITS)]
    return (amount * jnp.array(worth, jnp.float32)).sum()
