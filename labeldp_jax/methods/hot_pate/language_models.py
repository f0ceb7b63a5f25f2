"""Language models: the protocol that Hot PATE needs, and an adapter for any function."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from labeldp_jax import errors

Logits = jax.Array | np.ndarray

Teachers = Callable[[Sequence[int]], Sequence[Logits]]
"""Maps the response so far to the next token's logits, in chunks of [prompts, vocabulary]."""


class Prompt(NamedTuple):
    """The public text around a teacher's records, and the limits on lengths in tokens."""

    before: str
    after: str
    record_tokens: int
    max_tokens: int


class LanguageModel(Protocol):
    """The protocol of a language model, whose logits for one prompt depend on no other."""

    @property
    def size(self) -> int:
        """The number of tokens in the vocabulary."""

    @property
    def ends(self) -> tuple[int, ...]:
        """The tokens that end a text."""

    def framed(self, message: str, *, chat: bool) -> str:
        """Returns the whole prompt for a user's message."""

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the text of some tokens."""

    def teachers(self, prompt: Prompt, records: Sequence[str]) -> Teachers:
        """Returns the teachers whose prompts each hold one text of `records`."""


@dataclasses.dataclass(frozen=True, eq=False)
class FunctionModel:
    """Any language model, as a function from prefixes to the next token's probabilities.

    The function sees the records, so a hosted model's provider does too. The guarantee
    takes on trust that it treats each text by itself, and that no record makes it raise.

    Attributes:
      function: Maps a list of texts to [texts, vocabulary], or to a mapping for each from
        its likeliest tokens, as texts or positions, to their probabilities.
      vocabulary: Every token's text. It must be public; other tokens are dropped.
      end: The token that ends a text.
      batch_size: The most texts in one call.
    """

    function: Callable[[list[str]], Any]
    vocabulary: Sequence[str]
    end: str | None = None
    batch_size: int = 256

    @property
    def size(self) -> int:
        return len(self.vocabulary)

    @property
    def ends(self) -> tuple[int, ...]:
        return tuple(
            place for place, token in enumerate(self.vocabulary) if token == self.end
        )

    def framed(self, message: str, *, chat: bool) -> str:
        return message

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.vocabulary[token] for token in tokens)

    @functools.cached_property
    def _places(self) -> dict[str | int, int]:
        places: dict[str | int, int] = {}
        for place, token in enumerate(self.vocabulary):
            places[token] = places[place] = place
        return places

    @np.errstate(all="ignore")  # A warning about one prefix would reveal its records.
    def _logits(self, prefixes: list[str]) -> np.ndarray:
        rows = self.function(prefixes)
        if len(rows) and isinstance(rows[0], Mapping):
            tops = rows
            # The last column takes the tokens that are not in the vocabulary.
            rows = np.zeros((len(tops), self.size + 1), np.float32)
            for row, top in zip(rows, tops, strict=True):
                row[[self._places.get(token, -1) for token in top]] = [*top.values()]
            rows = rows[:, :-1]
        if np.shape(rows) != (len(prefixes), self.size):
            raise errors.SettingsError(
                f"The model must return {self.size} probabilities for each prefix."
            )
        return np.log(np.asarray(rows, np.float32))

    def teachers(self, prompt: Prompt, records: Sequence[str]) -> Teachers:
        """Returns the teachers whose prompts each hold one text of `records`.

        The tokenizer is not known, so records are cut to four characters a token.
        """

        def logits(response: Sequence[int]) -> list[Logits]:
            ending = prompt.after + self.decode(response)
            texts = [
                prompt.before + shard[: 4 * prompt.record_tokens] + ending
                for shard in records
            ]
            return [
                self._logits(texts[i : i + self.batch_size])
                for i in range(0, len(texts), self.batch_size)
            ]

        return logits
