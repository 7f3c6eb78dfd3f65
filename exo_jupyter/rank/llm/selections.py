"""Turns the positions that a user has chosen into those of one request. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import ENDLESS, PositionSlice, Selection, positions_of


class Extent(NamedTuple):
    """The positions that a request runs."""

    prompt: range  # of the tokens that it is given
    reach: int = 0  # the length that its reply may take the sequence to; 0 if it has none

    @property
    def stop(self) -> int:
        return max(self.reach, self.prompt.stop)

    def resolved(self, given: Selection) -> Selection:
        """Nothing in it is negative, or a word. A list keeps its order. What would never run is refused."""
        match given:
            case None:
                return None
            case "prompt":
                return PositionSlice(self.prompt.start, self.prompt.stop)
            case "reply" if self.reach:
                return PositionSlice(self.prompt.stop)
            case PositionSlice():
                return self._slice(given)
            case tuple():
                return tuple(map(self._position, given))
        raise RequestError(
            'This call has no reply, so the positions "reply" would never be run. Use them with generate(), '
            "or name the tokens, as with slice(10, None)."
        )

    def listed(self, resolved: Selection) -> Sequence[int]:
        """The positions of a resolved selection that may run."""
        every = positions_of(resolved)
        if isinstance(every, range):
            return range(max(every.start, self.prompt.start), min(every.stop, self.stop), every.step)
        return every

    def _slice(self, given: PositionSlice) -> PositionSlice:
        """As in Python, an end beyond the sequence is no mistake."""
        start, stop = (
            max(0, end + self.prompt.stop) if end < 0 else end
            for end in (self.prompt.start if given.start is None else given.start, given.stop)
        )
        if not self.prompt.start <= start < min(stop, self.stop):
            shown = f"slice({given.start}, {None if given.stop == ENDLESS else given.stop})"
            what = "begins before them" if start < self.prompt.start else "has none of them"
            raise RequestError(f"{self._runs.capitalize()}, and {shown} {what}. Choose among those.")
        return PositionSlice(start, stop, given.step)

    def _position(self, given: int) -> int:
        position = given + self.prompt.stop if given < 0 else given
        if not self.prompt.start <= position < self.stop:
            raise RequestError(
                f"Position {given} would never be run: {self._runs}. Use one of those, or a negative one to "
                "count from the end of the prompt."
            )
        return position

    @property
    def _runs(self) -> str:
        return f"this request runs positions {self.prompt.start} to {self.stop - 1}"
