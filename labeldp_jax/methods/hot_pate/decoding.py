"""Autoregressive decoding: the loop that drives Hot PATE's step, one token after another."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from labeldp_jax import errors
from labeldp_jax.methods.hot_pate.language_models import LanguageModel, Logits, Teachers
from labeldp_jax.methods.hot_pate.step import HotPateMethod, HotPateState

_TRIES = 3  # For one token, when failures are retried.


class Token(NamedTuple):
    """One released token. All of it is paid for.

    Attributes:
      text_number: Which text it belongs to, from 0.
      token: Its place in the vocabulary.
      text: That text so far.
      is_private: Whether the teachers chose it. Under target charging, whether they
        overruled the public model; their agreement looks like their failure.
      left: The attempts, or under target charging the hits, that are still paid for.
    """

    text_number: int
    token: int
    text: str
    is_private: bool
    left: int


@dataclasses.dataclass(frozen=True, eq=False)
class Decoder:
    """Writes texts with a language model's teachers.

    The last of `teachers` has no records. It is the public model, and casts no vote.
    """

    model: LanguageModel
    teachers: Teachers
    method: HotPateMethod
    on_fail: str
    sharpen: Callable[[Logits, np.ndarray], jax.Array]

    def logits(self, response: list[int]) -> tuple[list[Logits], Logits]:
        """Returns the next token's sharpened logits: chunks of teachers', and the public row.

        A teacher's row depends on its own records, the public model and the response. The
        public model's is sharpened too, so it agrees with a teacher that has no records.
        """
        *chunks, last = self.teachers(response)
        public = np.asarray(last[-1])  # From the host it reaches any device.
        chunks = [self.sharpen(chunk, public) for chunk in chunks]
        last, sharpened_public = self._sharpen_last(last, public)
        return [*chunks, last], sharpened_public

    @functools.cached_property
    def _sharpen_last(
        self,
    ) -> Callable[[Logits, np.ndarray], tuple[jax.Array, jax.Array]]:
        """Sharpens the last chunk and splits off its public row, compiled as one."""

        def sharpen(chunk: Logits, public: np.ndarray) -> tuple[jax.Array, jax.Array]:
            return self.sharpen(chunk[:-1], public), self.sharpen(public, public)

        return jax.jit(sharpen)

    def _next_token(
        self, state: HotPateState, response: list[int]
    ) -> tuple[HotPateState, int, bool]:
        """Returns the new state, the next token, and whether the teachers chose it."""
        logits, public = self.logits(response)
        for _ in range(_TRIES if self.on_fail == "retry" else 1):
            state, answer = self.method.ask(state, logits, public)
            if answer.from_teachers or not state.left:
                break
        token = int(answer.labels)
        if not 0 <= token < self.model.size:
            raise errors.SettingsError(
                f"The aggregator must answer with NO_ANSWER or one of {self.model.size} tokens."
            )
        return state, token, bool(answer.from_teachers)

    def run(self, state: HotPateState, texts: int, max_tokens: int) -> Iterator[Token]:
        """Yields tokens until the texts are written or the budget is spent."""
        for number in range(texts):
            response: list[int] = []
            while state.left and len(response) < max_tokens:
                state, token, is_private = self._next_token(state, response)
                if not is_private and self.on_fail == "stop":
                    break
                is_end = token in self.model.ends
                if not is_end:
                    response.append(token)
                text = self.model.decode(response)
                yield Token(number, token, text, is_private, int(state.left))
                if is_end:
                    break
