"""Turns the tokens that are sampled for a request into what its client receives."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from exo_jupyter.protocol.commands import Begin, Sampled
from exo_jupyter.protocol.probes import Probes
from exo_jupyter.protocol.requests import Emitted, Finished, Output, Sampling, Token
from exo_jupyter.protocol.sampling import Filters
from exo_jupyter.text.detokenizer import Detokenizer
from exo_jupyter.text.guide import Guide
from exo_jupyter.text.reader import Delta, ReplyReader
from exo_jupyter.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Generation:
    """What has to run for a reply."""

    prompt: Sequence[int]  # it ends with the reply so far, if lost ranks had begun one
    sampling: Sampling
    max_tokens: int  # that are still to come
    filters: Filters
    guide: Guide | None = None

    @property
    def exact(self) -> bool:
        """Whether rank 0 has to know each token before the next is chosen."""
        return self.guide is not None

    def allowed(self) -> bytes:
        """The tokens that may come next, as in Slice."""
        return self.guide.allowed if self.guide else b""

    def begin(self, sequence: int, request: int, probes: Probes) -> Begin:
        looks_back = self.sampling.repetition_penalty not in (None, 1) or self.filters.looks_back
        prompt = tuple(self.prompt) if looks_back else ()
        return Begin(sequence, request, probes, self.sampling, prompt, self.filters)


class TextAnswer:
    def __init__(
        self,
        generation: Generation,
        vocabulary: Vocabulary,
        reader: ReplyReader,
        *,
        written: int,
        is_delivered: bool,
        continues_prompt: bool,
        end_tokens: Collection[int],
        arrived: float,
    ) -> None:
        """The last `written` tokens of the prompt are the reply so far. The client may have their text."""
        self.generation = generation
        self.prompt_tokens = len(generation.prompt) - written
        self._vocabulary = vocabulary
        self._reader = reader
        self._guide = generation.guide
        context = generation.prompt[: self.prompt_tokens] if continues_prompt else ()
        self._detokenizer = Detokenizer(vocabulary.decode, context)
        self._latest = Delta()
        self._owed: Delta | None = None  # what the reply so far says, until it is emitted
        for token in generation.prompt[self.prompt_tokens :]:
            self._latest = self._read(token)
            if not is_delivered:
                self._owed = _joined(self._owed or Delta(), self._latest)
        self._end_tokens = end_tokens
        self._remaining = generation.max_tokens
        self._previous = arrived

    def advance(self, outcome: Sampled) -> list[Output]:
        """The outputs for one more token. The last is Finished if the reply is complete."""
        if outcome.token in self._end_tokens or self._is_over:  # the given tokens may have ended it
            return [self._emit(self._rest(cut=False), None), self._finished()]
        self._remaining -= 1
        piece = self._vocabulary.piece
        alternatives = tuple(
            Token(other, piece(other), logprob, ends=other in self._end_tokens)
            for other, logprob in outcome.alternatives
        )
        token = Token(outcome.token, piece(outcome.token), outcome.logprob, alternatives)
        emitted = self._emit(self._read(outcome.token), token)
        if self._is_over:
            return [emitted, *self.release(), self._finished()]
        if self._remaining:
            return [emitted]
        return [emitted, *self.release(), self._finished() if self._reader.stopped else Finished("length")]

    def release(self) -> list[Output]:
        """Whatever was held back, because the request is ending."""
        rest, latest = self._rest(cut=True), self._latest
        news = rest != Delta() or latest.held or latest.held_reasoning or latest.draft or latest.draft_at
        return [self._emit(rest, None)] if news or self._owed else []

    @property
    def _is_over(self) -> bool:
        return self._reader.stopped or bool(self._guide and self._guide.is_complete)

    def _read(self, token: int) -> Delta:
        if self._guide:
            self._guide.consume(token)
        delta = self._reader.add(self._detokenizer.add(token))
        if self._guide and self._reader.is_calling:  # instead of answering, so the schema has no more say
            self._guide.lift()
            self._guide = None
        return delta

    def _rest(self, cut: bool) -> Delta:
        return self._reader.finish(self._detokenizer.flush(), cut=cut)

    def _finished(self) -> Finished:
        return Finished("tool_calls" if self._reader.has_calls else "stop")

    def _emit(self, delta: Delta, token: Token | None) -> Emitted:
        if self._owed:
            delta, self._owed = _joined(self._owed, delta), None
        now = time.perf_counter()
        seconds, self._previous, self._latest = now - self._previous, now, delta
        return Emitted(token=token, seconds=seconds, **vars(delta))


def _joined(first: Delta, second: Delta) -> Delta:
    text, reasoning = first.text + second.text, first.reasoning + second.reasoning
    return replace(second, text=text, reasoning=reasoning, calls=(*first.calls, *second.calls))
