"""A language model that computes no prompt's logits twice, for runs that share records."""

import functools

import corpora

import labeldp_jax as ldp

_RESPONSES = 48  # The logits of one take 50 MB with 256 teachers.


class Remembering(ldp.methods.LlamaModel):
    """Runs with one `noise_seed` deal their records alike, and so share their teachers."""

    def __init__(self) -> None:
        super().__init__(corpora.MODEL, bfloat16=True)
        self._last = None, None

    def teachers(self, prompt, records):
        if self._last[0] != (prompt, records):
            self._last = None, None  # Frees the old caches first.
            cached = functools.lru_cache(_RESPONSES)(super().teachers(prompt, records))
            self._last = (prompt, records), cached
        cached = self._last[1]
        return lambda response: cached(tuple(response))
