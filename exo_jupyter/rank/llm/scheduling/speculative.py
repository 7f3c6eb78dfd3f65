"""Speculative decoding by prompt lookup: drafts come from where the same tokens stood before. Pure."""

from collections.abc import Sequence

import numpy as np

LONGEST_DRAFT = 10
# How often a guess is right after a match of 1, 2, ... tokens, until the reply itself has shown better.
_PRIORS = (0.15, 0.3, 0.45, 0.55, 0.65, 0.75, 0.8, 0.85)
_LEARNING = 0.15
_USUAL_SHARE = 0.25
_LEAST_GAIN = 1.1  # a margin for what is not measured, such as taking rejected tokens back


class DraftCost:
    """What one more token adds to a step, as a share of the step's time."""

    def __init__(self) -> None:
        self._single_seconds = 0.0
        self._share = _USUAL_SHARE

    def observe(self, tokens: int, seconds: float) -> None:
        """Learn from a step that only decoded."""
        if tokens == 1:
            self._single_seconds += (seconds - self._single_seconds) * (0.25 if self._single_seconds else 1)
            if self._share > _USUAL_SHARE:  # or a few slow steps would end drafts, and measuring, for good
                self._share += (_USUAL_SHARE - self._share) / 500
        elif self._single_seconds:
            share = (seconds / self._single_seconds - 1) / (tokens - 1)
            self._share += (min(max(share, 0.02), 2) - self._share) / 8

    def per_token(self, streams: int) -> float:
        """A draft token's cost, as a share of one stream's part in a step. A full step gains little."""
        return self._share * streams / (1 + self._share * (streams - 1))


class NgramDrafter:
    """Proposes one sequence's next tokens, when that is likely to pay.

    Every token shows whether the guess for it was right, so it learns even while it drafts nothing.
    """

    def __init__(self, history: Sequence[int], limit: int) -> None:
        """`limit` is the length that a draft may take the sequence to."""
        self._tokens = np.array([*history, 0], np.int64)
        self._count = len(history)
        self._limit = limit
        self._rates = list(_PRIORS)
        self._source = self._matched = 0  # the index of the guess, and how many tokens before it agree
        self._search()

    def add(self, token: int) -> None:
        if self._count == len(self._tokens):
            self._tokens = np.concatenate([self._tokens, self._tokens])
        self._tokens[self._count] = token
        self._count += 1
        if self._matched:
            right = bool(self._tokens[self._source] == token)
            self._rates[self._matched - 1] += (right - self._rates[self._matched - 1]) * _LEARNING
            if right:
                self._source, self._matched = self._source + 1, min(self._matched + 1, len(_PRIORS))
                return
        self._search()

    def draft(self, cost: float, most: int) -> list[int]:
        """The draft that yields most tokens for the time that it takes; none if it would not pay."""
        best, best_gain, chance, expected = 0, _LEAST_GAIN, 1.0, 1.0
        longest = min(most, LONGEST_DRAFT, self._limit - self._count) if self._matched else 0
        for length in range(1, longest + 1):
            chance *= self._rates[min(self._matched + length - 1, len(_PRIORS)) - 1]
            expected += chance
            if (gain := expected / (1 + cost * length)) > best_gain:
                best, best_gain = length, gain
        period = self._count - self._source  # a guess that runs into the present goes round again
        return [int(self._tokens[self._source + index % period]) for index in range(best)]

    def _search(self) -> None:
        """Find the longest match of the last tokens; of equals, the latest."""
        tokens = self._tokens[: self._count]
        ends, self._matched = np.flatnonzero(tokens[:-1] == tokens[-1]), 0
        while len(ends) and self._matched < len(_PRIORS):
            self._source, self._matched = int(ends[-1]) + 1, self._matched + 1
            ends = ends[ends >= self._matched]
            ends = ends[tokens[ends - self._matched] == tokens[-1 - self._matched]]
