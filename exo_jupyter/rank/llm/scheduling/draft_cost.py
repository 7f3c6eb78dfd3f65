"""Learns what a draft adds to a step, so that speculation is used where it pays. Pure."""

import math
from typing import NamedTuple

from exo_jupyter.rank.llm.scheduling.speculative import LONGEST_DRAFT

_USUAL_SHARE = 0.25
_USUAL_RUN = 24  # tokens between two changes to a text that is being rewritten


class Pace(NamedTuple):
    """How quickly the model decodes without drafts."""

    seconds: float  # of one stream's part in a step; 0 until that is known
    streams: int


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
            # While every step has a draft, nothing else would correct a single step that was slow.
            self._single_seconds += min(0, seconds - self._single_seconds) / 2
            share = (seconds / self._single_seconds - 1) / (tokens - 1)
            self._share += (min(max(share, 0.02), 2) - self._share) / 8

    def pace(self, streams: int, depth: int) -> Pace:
        """With up to `depth` steps in flight, among which the streams are shared."""
        in_step = -(-streams // depth)
        step_seconds = self._single_seconds * (1 + self._share * (in_step - 1))  # on one rank of `depth`
        return Pace(step_seconds * depth / streams, streams)

    def per_token(self, streams: int) -> float:
        """A draft token's cost, as a share of one stream's part in a step. A full step gains little."""
        return self._share * streams / (1 + self._share * (streams - 1))

    def width(self, streak: int, depth: int) -> int:
        """The tokens for one of `depth` steps of guesses in flight, after `streak` right ones.

        It grows to what gets soonest through a usual run, or this one again. That takes `run / width` steps
        and wastes `depth - 1/2` at its end, each of `1 + share * (width - 1)`.
        """
        best = math.sqrt(max(_USUAL_RUN, streak) * max(0, 1 / self._share - 1) / (depth - 0.5))
        return min(max(round(best), 1), 1 + 2 * streak, LONGEST_DRAFT)
