"""Speculative decoding: what the scheduler asks of a drafter, and prompt lookup. Pure."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

LONGEST_DRAFT = 10
# How often a guess is right after a match of 1, 2, ... tokens, until the reply itself has shown better.
_PRIORS = (0.15, 0.3, 0.45, 0.55, 0.65, 0.75, 0.8, 0.85)
_LEARNING = 0.15
LEAST_GAIN = 1.1  # a margin for what is not measured, such as taking rejected tokens back


class Drafter(Protocol):
    """Proposes one sequence's next tokens, when that is likely to pay. A wrong guess only costs time."""

    def add(self, token: int) -> None:
        """Take the sequence's next token, which the model has confirmed."""

    def draft(self, cost: float, most: int, assumed: Sequence[int] = ()) -> list[int]:
        """Up to `most` guesses at what follows the confirmed tokens and then `assumed`; none if none pays.

        `assumed` are earlier guesses, which are in flight. `cost` is what a guess adds to a step, as a share
        of the step's time. Asking commits to nothing, and the same question may be asked again.
        """


def best_length(rates: Iterable[float], cost: float, chance: float = 1.0) -> tuple[int, float]:
    """The length of the draft that yields most tokens for its time, and by what factor; 0 if none pays.

    Each guess is right at its rate if those before it are, and all that they follow is right by `chance`.
    """
    best, best_gain, expected = 0, LEAST_GAIN, 1.0
    for length, rate in enumerate(rates, 1):
        chance *= rate
        expected += chance
        if (gain := expected / (1 + cost * length)) > best_gain:
            best, best_gain = length, gain
    return best, best_gain


class _Match(NamedTuple):
    source: int  # the index of the guess
    length: int  # how many tokens before it agree with the last ones; 0 if there is no guess


class NgramDrafter:
    """Drafts by prompt lookup: from where the same tokens stood before.

    Every token shows whether the guess for it was right, so it learns even while it drafts nothing.
    """

    def __init__(self, history: Sequence[int], limit: int) -> None:
        """`limit` is the length that a draft may take the sequence to."""
        self._tokens = np.array(history, np.int64)  # past `_count`, it is room to work in
        self._count = len(history)
        self._limit = limit
        self._rates = list(_PRIORS)
        self._match = self._search(self._count)

    def add(self, token: int) -> None:
        source, matched = self._match
        if matched:
            right = bool(self._tokens[source] == token)
            self._rates[matched - 1] += (right - self._rates[matched - 1]) * _LEARNING
        self._match = self._follow(self._match, self._count, token)
        self._count += 1

    def draft(self, cost: float, most: int, assumed: Sequence[int] = ()) -> list[int]:
        return self.propose(cost, most, assumed)[0]

    def propose(self, cost: float, most: int, assumed: Sequence[int]) -> tuple[list[int], float]:
        """Its `draft`, and the gain that another would have to exceed."""
        match, count, chance = self._match, self._count, 1.0
        for token in assumed:  # what follows them counts only if they are right
            if match.length and self._tokens[match.source] == token:
                chance *= self._rates[match.length - 1]
            match, count = self._follow(match, count, token), count + 1
        longest = min(most, LONGEST_DRAFT, self._limit - count) if match.length else 0
        rates = (self._rates[min(match.length + index, len(_PRIORS)) - 1] for index in range(longest))
        best, gain = best_length(rates, cost, chance)
        period = count - match.source  # a guess that runs into the present goes round again
        return [int(self._tokens[match.source + index % period]) for index in range(best)], gain

    def _follow(self, match: _Match, count: int, token: int) -> _Match:
        """Put `token` after the first `count`, whose match is `match`, and return the match with it."""
        if count == len(self._tokens):
            self._tokens = np.concatenate([self._tokens, self._tokens])
        self._tokens[count] = token
        if match.length and self._tokens[match.source] == token:
            return _Match(match.source + 1, min(match.length + 1, len(_PRIORS)))
        return self._search(count + 1)

    def _search(self, count: int) -> _Match:
        """Find the longest match of the last of `count` tokens; of equals, the latest."""
        tokens, match = self._tokens[:count], _Match(0, 0)
        ends = np.flatnonzero(tokens[:-1] == tokens[-1])
        while len(ends) and match.length < len(_PRIORS):
            match = _Match(int(ends[-1]) + 1, match.length + 1)
            ends = ends[ends >= match.length]
            ends = ends[tokens[ends - match.length] == tokens[-1 - match.length]]
        return match
