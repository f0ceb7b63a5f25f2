"""Llama teachers: many prompts that continue one response, in chunks over devices."""

import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np

from labeldp_jax.models import llama

_TOKENS_PER_CHUNK = 24_000


def _chunk_size(prompts: int, length: int, devices: int) -> int:
    """Returns the prompts in a chunk, from public numbers alone. Devices get equally many."""
    rounds = math.ceil(prompts * length / (_TOKENS_PER_CHUNK * devices))
    return math.ceil(prompts / (rounds * devices))


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Returns the length of the longest prefix that both have."""
    agreements = (a == b for a, b in zip(first, second, strict=False))
    return sum(itertools.takewhile(bool, agreements))


class LlamaTeachers:
    """The `Teachers` of a Llama model. A chunk's caches and logits stay on its device.

    Args:
      copies: The weights, on each device.
      before: The tokens that all prompts start with.
      prompts: The rest of each, of at most `length` tokens.
      room: The most tokens in a response.
    """

    def __init__(
        self,
        shape: llama.Shape,
        copies: Sequence[llama.Weights],
        before: Sequence[int],
        prompts: Sequence[Sequence[int]],
        length: int,
        room: int,
    ) -> None:
        self._shape = shape
        self._length = length
        self._weights: list[llama.Weights] = []
        self._states: list[llama.Prompts] = []
        self._first: list[jax.Array] = []
        self._cached: list[int] = []
        size = _chunk_size(len(prompts), length, len(copies))
        homes = [(copy, llama.read_prefix(shape, copy, before)) for copy in copies]
        starts = range(0, len(prompts), size)
        for start, (weights, prefix) in zip(starts, itertools.cycle(homes)):
            chunk = prompts[start : start + size]
            logits, state = llama.read_prompts(
                shape, weights, prefix, chunk, length, room
            )
            self._weights.append(weights)
            self._states.append(state)
            self._first.append(logits)

    def _read(self, token: int, place: int) -> list[jax.Array]:
        """Returns each chunk's logits after one more token, without waiting for a device."""
        chunk_logits = []
        for index, weights in enumerate(self._weights):
            state = self._states[index]
            tokens = np.full((len(state.padding), 1), token)
            logits, self._states[index] = llama.extend(
                self._shape, weights, state, tokens, self._length + place
            )
            chunk_logits.append(logits)
        return chunk_logits

    def __call__(self, response: Sequence[int]) -> list[jax.Array]:
        logits = self._first
        known = shared_length(self._cached, response[:-1])
        for place in range(known, len(response)):
            logits = self._read(response[place], place)
        self._cached = [*response]
        return logits
