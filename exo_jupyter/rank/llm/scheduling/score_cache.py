"""Remembers the logprobs of recent prompts, so that an echo can start from a prefix too. Pure.

A harness asks for every token's logprob in each of a question's answers, and all share their beginning.
"""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.rank.llm.scheduling.prefix_cache import Prefix, PrefixCache, Tokens

_MOST_PROMPTS, _MOST_BYTES = 256, 2**25


class Scores(NamedTuple):
    """A row for each token of a prompt but the first."""

    logprobs: NDArray[np.float32]  # [rows, 1 + count]: the token's, then those of the likeliest
    alternatives: NDArray[np.int32]  # [rows, count]: their ids

    def first(self, rows: int) -> "Scores":
        return Scores(self.logprobs[:rows], self.alternatives[:rows])


class ScoreCache:
    """Scores serve only prompts with the same adapter, and the same count of alternatives."""

    def __init__(self) -> None:
        self._index = PrefixCache()
        self._scores: dict[int, Scores] = {}
        self._numbers = itertools.count()

    def known(self, prompt: Tokens, adapter: str, count: int) -> Scores:
        """The first rows of the prompt's scores, as far as they are known, but never the last."""
        match = self._index.match(prompt, f"{count} {adapter}")
        if match.sequence is None:
            return Scores(np.zeros((0, 1 + count), np.float32), np.zeros((0, count), np.int32))
        return self._scores[match.sequence].first(match.usable - 1)

    def keep(self, prompt: Tokens, adapter: str, scores: Scores) -> None:
        self._scores[number := next(self._numbers)] = scores
        kind = f"{scores.alternatives.shape[1]} {adapter}"
        for useless in self._index.keep(Prefix(number, prompt, True, kind)):
            self._forget(useless)
        while len(self._scores) > _MOST_PROMPTS or self._nbytes > _MOST_BYTES:
            self._forget(self._index.sequences[0])

    def clear(self) -> None:
        for number in self._index.sequences:
            self._forget(number)

    @property
    def _nbytes(self) -> int:
        return sum(2 * scores.logprobs.nbytes for scores in self._scores.values())

    def _forget(self, number: int) -> None:
        self._index.withdraw(number)
        del self._scores[number]
