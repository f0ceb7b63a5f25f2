"""Integer Laplace noise of any rational scale, with no table and no floating point.

The method is that of Canonne, Kamath and Steinke (2020, section 5). It runs on the host.
"""

import itertools
from collections.abc import Iterator
from fractions import Fraction

import jax
import numpy as np

_WORDS_PER_DRAW = 4096


def _words(key: jax.Array) -> Iterator[int]:
    for number in itertools.count():
        block = jax.random.fold_in(key, number)
        yield from jax.random.bits(block, (_WORDS_PER_DRAW,), np.uint32).tolist()


def _below(words: Iterator[int], bound: int) -> int:
    """Returns a uniform integer in [0, bound)."""
    bits = (bound - 1).bit_length()
    while True:
        value = 0
        for word in itertools.islice(words, -(-bits // 32)):
            value = value << 32 | word
        if (value := value % 2**bits) < bound:
            return value


def _survives(words: Iterator[int], numerator: int, denominator: int) -> bool:
    """Returns True with the chance exp(-numerator / denominator), for a ratio up to 1."""
    term = 1
    while _below(words, denominator * term) < numerator:
        term += 1
    return term % 2 == 1


def _geometric(words: Iterator[int], scale: int) -> int:
    """Returns k >= 0 with a chance in proportion to exp(-k / scale)."""
    remainder = _below(words, scale)
    while not _survives(words, remainder, scale):
        remainder = _below(words, scale)
    multiples = 0
    while _survives(words, 1, 1):
        multiples += 1
    return remainder + scale * multiples


def discrete_laplace(key: jax.Array, scale: Fraction, count: int) -> list[int]:
    """Returns integers k, each with a chance in exact proportion to exp(-|k| / scale)."""
    words = _words(key)
    drawn: list[int] = []
    while len(drawn) < count:
        size = _geometric(words, scale.numerator) // scale.denominator
        is_negative = _below(words, 2)
        if size or not is_negative:  # Zero has one sign, and must not count twice.
            drawn.append(-size if is_negative else size)
    return drawn
