"""The loop that turns teachers' logits into released tokens."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from labeldp_jax import errors, mechanisms
from labeldp_jax.methods.hot_pate.design import Design
from labeldp_jax.methods.hot_pate.language_models import LanguageModel, Teachers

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
    """The last of the teachers has no records. It is the public model, and casts no vote."""

    model: LanguageModel
    teachers: Teachers
    design: Design
    coordinated: bool
    temperature: float
    on_fail: str
    charges_hits: bool
    sharpen: Callable[[jax.Array, np.ndarray], jax.Array]

    def logits(self, response: list[int]) -> list[jax.Array]:
        """Returns the sharpened logits of the next token, in chunks of teachers.

        A teacher's row depends on its own records, the public model and the response. The
        public model's is sharpened too, so it agrees with a teacher that has no records.
        """
        chunks = self.teachers(response)
        public = np.asarray(chunks[-1][-1])  # From the host it reaches any device.
        return [self.sharpen(chunk, public) for chunk in chunks]

    @functools.cached_property
    def _aggregate(self) -> Callable[[jax.Array, np.ndarray], jax.Array]:
        return jax.jit(
            lambda key, votes: self.design.aggregator.aggregate(key, votes).labels[0]
        )

    def attempt(
        self, key: jax.Array, noise_key: jax.Array, logits: list[jax.Array]
    ) -> tuple[int | None, int]:
        """Returns the teachers' token if they gave one, and the public model's."""
        votes = np.concatenate(
            [
                mechanisms.coordinated_votes(key, chunk, self.temperature)
                if self.coordinated
                else mechanisms.independent_votes(
                    jax.random.fold_in(key, index), chunk, self.temperature
                )
                for index, chunk in enumerate(logits)
            ]
        )
        counts = np.bincount(votes[:-1], minlength=self.model.size).astype(np.int32)
        token = int(self._aggregate(noise_key, counts[None]))
        if not mechanisms.NO_ANSWER <= token < self.model.size:
            raise errors.SettingsError(
                f"The aggregator must answer with NO_ANSWER or one of {self.model.size} tokens."
            )
        public = int(votes[-1])
        is_miss = token == mechanisms.NO_ANSWER or (
            self.charges_hits and token == public
        )
        return None if is_miss else token, public

    def run(
        self, key: jax.Array, noise_key: jax.Array, texts: int, max_tokens: int
    ) -> Iterator[Token]:
        """Yields tokens until the texts are written or the allowance is spent."""
        left = self.design.allowance
        numbers = itertools.count()
        for text in range(texts):
            response: list[int] = []
            while left and len(response) < max_tokens:
                logits = self.logits(response)
                for _ in range(min(left, _TRIES if self.on_fail == "retry" else 1)):
                    number = next(numbers)
                    token, public = self.attempt(
                        jax.random.fold_in(key, number),
                        jax.random.fold_in(noise_key, number),
                        logits,
                    )
                    left -= token is not None or not self.charges_hits
                    if token is not None:
                        break
                if token is None and self.on_fail == "stop":
                    break
                chosen = public if token is None else token
                is_end = chosen in self.model.ends
                response += [] if is_end else [chosen]
                yield Token(
                    text, chosen, self.model.decode(response), token is not None, left
                )
                if is_end:
                    break
