"""Passes a reply on to its client as its tokens are sampled."""

from collections.abc import Sequence

from exo_jupyter.protocol.commands import Sampled, Slice
from exo_jupyter.protocol.requests import Emitted, Ending, Finished, Generate, Output, Prefilled
from exo_jupyter.rank.answers import TextAnswer
from exo_jupyter.rank.dispatch import Result
from exo_jupyter.rank.waiting import Request

_SHORTEST_ROOM = 256  # tokens: with less memory left, a reply of open length is refused and not cut short


class Replying:
    """A consumer of a task's results. It keeps the last outputs back until `finish`.

    Attributes:
        sampled: Every token that has come back, an end token too.
        emitted: Those that belong to the reply.
    """

    def __init__(self, request: Request, answer: TextAnswer) -> None:
        self._request = request
        self._answer = answer
        self._last: list[Output] = []
        self._cached = 0
        self.sampled: list[int] = []
        self.emitted: list[int] = []
        self.report(0)

    @property
    def is_complete(self) -> bool:
        return bool(self._last)

    @property
    def prompt_tokens(self) -> int:
        return self._answer.prompt_tokens

    def lengths(self, work: Generate) -> tuple[int, int]:
        """The least length that its sequence must have room for, and the most that it can use."""
        prompt, most = len(self._answer.generation.prompt), self._answer.generation.max_tokens
        return prompt + (most if work.max_tokens else min(most, _SHORTEST_ROOM)), prompt + most

    def report(self, cached: int) -> None:
        self._cached = min(cached, self._answer.prompt_tokens)
        self._request.send(Prefilled(self._cached, self._answer.prompt_tokens, self._cached))

    def __call__(self, part: Slice, result: Result) -> bool:
        outputs: list[Output] = []
        if part.tokens and part.start < (total := self._answer.prompt_tokens):
            outputs.append(Prefilled(min(part.start + len(part.tokens), total), total, self._cached))
        if isinstance(result.outcome, Sampled):
            self.add(result.outcome, outputs)
        else:
            self._request.send(*outputs)
        return self.is_complete

    def add(self, sample: Sampled, before: Sequence[Output] = ()) -> None:
        outputs = [*before]
        for each in sample, *sample.further:
            outputs += self._answer.advance(each)
            self.sampled.append(each.token)
            if isinstance(outputs[-1], Finished):
                break
        self.emitted += [each.token.id for each in outputs if isinstance(each, Emitted) and each.token]
        if isinstance(outputs[-1], Finished):
            self._last = outputs
        else:
            self._request.send(*outputs)

    def finish(self, ending: Ending | None = None, extra: Sequence[Output] = ()) -> None:
        """Without `ending`, it ended by itself or has used up the memory that it was given."""
        *outputs, own = self._last or [*self._answer.release(), Finished("length")]
        self._request.send(*outputs, *extra, ending or own)
