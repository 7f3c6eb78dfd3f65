"""Turns what the steps return into a client's outputs: a reply's text, or logits, scores and captures."""

import dataclasses
import time
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.held_text import HeldText
from exo_jupyter.protocol.llm.interventions import Probes
from exo_jupyter.protocol.llm.requests import (
    Emitted,
    Ending,
    Finished,
    Generate,
    Output,
    Prefilled,
    Rows,
    Token,
)
from exo_jupyter.protocol.llm.sampling_params import Filters, Sampling
from exo_jupyter.protocol.messages.step import Begin, Sampled, StepSegment, Values
from exo_jupyter.rank.llm.command_stream import Result, SequenceRun
from exo_jupyter.rank.llm.scheduling.task import Task
from exo_jupyter.rank.llm.strict_calls import StrictCalls
from exo_jupyter.rank.runtime.futures import Request
from exo_jupyter.rank.text_worker.supervisor import RemoteMatcher, TextWorker
from exo_jupyter.text.decoding import TokenDecoder
from exo_jupyter.text.detokenizer import Detokenizer
from exo_jupyter.text.parsing.reply_reader import ReplyReader

_SHORTEST_ROOM = 256  # tokens: with less memory left, a reply of open length is refused and not cut short
_MAX_LOGITS_BYTES = 4 * 2**30
_READ_AT_ONCE = 128  # tokens of a reply so far, between two turns of the event loop


@dataclass(frozen=True)
class Generation:
    """What has to run for a reply."""

    prompt: Sequence[int]  # it ends with the reply so far, if lost ranks had begun one
    sampling: Sampling
    max_tokens: int  # that are still to come
    filters: Filters
    exact: bool = False  # it has a grammar, so rank 0 has to know each token before the next is chosen
    # The request's max_tokens and stop strings, or else the model's, for its record.
    limit: int | None = None
    stop: tuple[str, ...] = ()

    @property
    def looks_back(self) -> bool:
        """Whether its sampler has to know the tokens so far."""
        is_penalised = self.sampling.repetition_penalty not in (None, 1) or self.sampling.counts_reply
        return is_penalised or self.filters.looks_back

    def begin(self, sequence: int, request: int, probes: Probes) -> Begin:
        prompt = tuple(self.prompt) if self.looks_back else ()
        return Begin(sequence, request, probes, self.sampling, prompt, self.filters)


class OutputProcessor:
    """Turns one reply's sampled tokens into text, reasoning and calls, and decides when it ends."""

    def __init__(
        self,
        generation: Generation,
        vocabulary: TokenDecoder,
        reader: ReplyReader,
        worker: TextWorker,
        matcher: RemoteMatcher | None,
        *,
        written: int,
        continues_prompt: bool,
        end_tokens: Collection[int],
        arrived: float,
        reports_end: bool = False,
    ) -> None:
        """The last `written` tokens of the prompt are the reply so far. Call `catch_up` to read them."""
        self.generation = generation
        self.prompt_tokens = len(generation.prompt) - written
        self._vocabulary = vocabulary
        self._reader = reader
        self._worker = worker
        self._matcher = matcher
        context = generation.prompt[: self.prompt_tokens] if continues_prompt else ()
        self._detokenizer = Detokenizer(vocabulary.decode, context, vocabulary.known)
        self._held = HeldText()
        self._owed: Emitted | None = None  # what the reply so far says, until it is emitted
        self._end_tokens = end_tokens
        self._reports_end = reports_end
        self._remaining = generation.max_tokens
        self._previous = arrived
        self._is_matched = False  # the grammar is a token ahead of the reader
        self.preemptions = self.drafted = self.accepted = 0  # since the last Emitted

    async def catch_up(self, request: Request, *, is_delivered: bool) -> None:
        """Read the reply so far, whose text the client may have, and start its grammar."""
        matcher, matched, deltas = self._matcher, [], []
        for count, token in enumerate(self.generation.prompt[self.prompt_tokens :], 1):
            if self._matcher:
                matched.append(token)
            deltas.append(self._read(token))
            self._held.follow(deltas[-1])
            if not count % _READ_AT_ONCE:
                deltas = [_joined(deltas)]
                await self._worker.give_way(request)
        self._owed = _joined(deltas) if deltas and not is_delivered else None
        if matcher:
            await matcher.consume(request, matched)

    @property
    def allowed(self) -> bytes:
        """The tokens that may come next, as in StepSegment."""
        return self._matcher.mask.allowed if self._matcher else b""

    async def match(self, request: Request, token: int) -> None:
        """Take the grammar, if there is one, past the token that `advance` gets next."""
        if self._matcher and token not in self._end_tokens and not self._is_over:
            await self._matcher.consume(request, [token])
            self._is_matched = True

    def outlet(self, request: Request) -> StrictCalls:
        """What its outputs have to go through."""
        return StrictCalls(request, self._worker, self._reader.strict_tools)

    def release(self) -> None:
        """Let the text worker forget the grammar."""
        self._matcher = None

    def advance(self, outcome: Sampled) -> list[Output]:
        """The outputs for one more token. The last is Finished if the reply is complete."""
        is_matched, self._is_matched = self._is_matched, False
        is_end = outcome.token in self._end_tokens
        if is_end or (self._is_over and not is_matched):  # given tokens may end it
            token = self._token(outcome) if is_end and self._reports_end else None
            return [self._emit(self._flush(cut=False), token), self._finished()]
        self._remaining -= 1
        emitted = self._emit(self._read(outcome.token), self._token(outcome))
        if self._is_over:
            return [emitted, *self.finish(), self._finished()]
        if self._remaining:
            return [emitted]
        return [emitted, *self.finish(), self._finished() if self._reader.stopped else Finished("length")]

    def finish(self) -> list[Output]:
        """The last output of a reply that has no end token, unless that would change nothing."""
        rest = self._flush(cut=True)
        # Even with nothing to add, it withdraws held text that has turned out to be a stop string.
        return [self._emit(rest, None)] if rest != Emitted() or self._owed or self._held.release() else []

    def _token(self, outcome: Sampled) -> Token:
        def spelt(token: int, logprob: float, alternatives: tuple[Token, ...] = ()) -> Token:
            piece, fragment = self._vocabulary.piece(token), self._vocabulary.fragment(token)
            return Token(token, piece, logprob, alternatives, token in self._end_tokens, fragment)

        return spelt(outcome.token, outcome.logprob, tuple(spelt(*other) for other in outcome.alternatives))

    def _flush(self, cut: bool) -> Emitted:
        """Ends the reader's input: what it held back is settled, and half a character is given up on."""
        return self._reader.finish(self._detokenizer.flush(), cut=cut)

    @property
    def _is_over(self) -> bool:
        return self._reader.stopped or bool(self._matcher and self._matcher.mask.is_complete)

    def _read(self, token: int) -> Emitted:
        delta = self._reader.add(self._detokenizer.add(token))
        if self._matcher and self._reader.is_calling:  # instead of answering, so the grammar has no more say
            self.release()
        return delta

    def _finished(self) -> Finished:
        return Finished("tool_calls" if self._reader.has_calls else "stop")

    def _emit(self, delta: Emitted, token: Token | None) -> Emitted:
        if self._owed:
            delta, self._owed = _joined([self._owed, delta]), None
        now = time.perf_counter()
        seconds, self._previous = now - self._previous, now
        self._held.follow(delta)
        counts = {"preemptions": self.preemptions, "drafted": self.drafted, "accepted": self.accepted}
        self.preemptions = self.drafted = self.accepted = 0
        return replace(delta, token=token, seconds=seconds, **counts)


def _joined(deltas: Sequence[Emitted]) -> Emitted:
    text, reasoning = "".join(each.text for each in deltas), "".join(each.reasoning for each in deltas)
    calls = tuple(call for each in deltas for call in each.calls)
    return replace(deltas[-1], text=text, reasoning=reasoning, calls=calls)


class ReplySender:
    """Sends a reply to its client as the steps return. It keeps the last outputs back until `finish`.

    Attributes:
        sampled: Every token that has come back, an end token too.
        emitted: Those that belong to the reply.
    """

    def __init__(self, request: Request, processor: OutputProcessor) -> None:
        self._request = request
        self._processor = processor
        self._outlet = processor.outlet(request)
        self.prompt_tokens = processor.prompt_tokens
        self._last: list[Output] = []
        self._cached = 0
        self.sampled: list[int] = []
        self.emitted: list[int] = []
        self.report(0)

    @property
    def is_complete(self) -> bool:
        return bool(self._last)

    def lengths(self, work: Generate) -> tuple[int, int]:
        """The least length that its sequence must have room for, and the most that it can use."""
        prompt, most = len(self._processor.generation.prompt), self._processor.generation.max_tokens
        return prompt + (most if work.max_tokens else min(most, _SHORTEST_ROOM)), prompt + most

    def report(self, cached: int) -> None:
        self._cached = min(cached, self.prompt_tokens)
        self._outlet.send([Prefilled(self._cached, self.prompt_tokens, self._cached)])

    @property
    def allowed(self) -> bytes:
        """The tokens that may come next, as in StepSegment."""
        return self._processor.allowed

    def note_preemption(self) -> None:
        self._processor.preemptions += 1

    async def sample(self, run: SequenceRun, task: Task) -> None:
        """Feed the task's prompt, and sample until the reply is complete or the task has its `max_tokens`."""
        exact, unread = self._processor.generation.exact, list[Sampled]()

        def consume(part: StepSegment, result: Result) -> bool:
            outputs: list[Output] = [*result.found]
            if part.tokens and part.start < (total := self.prompt_tokens):
                outputs.append(Prefilled(min(part.start + len(part.tokens), total), total, self._cached))
            if isinstance(result.outcome, Sampled):
                if not exact:
                    self._count_guesses(part, result.outcome, run)
                    self._add(result.outcome, outputs)
                    return self.is_complete
                unread.append(result.outcome)
            self._outlet.send(outputs)
            return False

        if not (exact and task.max_tokens):
            await run.feed(task, consume)
            await self._outlet.wait()
            return
        for _ in range(task.max_tokens):
            await run.feed(
                dataclasses.replace(task, max_tokens=1, allowed=self.allowed, drafter=None), consume
            )
            await self.add(sample := unread.pop())
            if self.is_complete:
                return
            task = dataclasses.replace(task, prompt=[sample.token], rows=[0])

    def send_found(self, _: StepSegment, result: Result) -> None:
        """Pass on the captures of a step that samples nothing."""
        if result.found:
            self._outlet.send(result.found)

    def _count_guesses(self, part: StepSegment, sample: Sampled, run: SequenceRun) -> None:
        """Of a void step only the first guess counts, and only if all before it were right."""
        is_next_wrong = len(sample.further) == part.drafted and run.has_void_steps
        self._processor.drafted += part.assumed + part.drafted + is_next_wrong
        self._processor.accepted += part.assumed

    async def add(self, sample: Sampled) -> None:
        """Take one token, which was chosen from among those `allowed`."""
        await self._processor.match(self._request, sample.token)
        self._add(sample)
        await self._outlet.wait()

    def _add(self, sample: Sampled, before: Sequence[Output] = ()) -> None:
        outputs = [*before]
        for index, each in enumerate((sample, *sample.further)):
            self._processor.accepted += index < len(sample.further)  # or sampling would have stopped there
            outputs += self._processor.advance(each)
            self.sampled.append(each.token)
            if isinstance(outputs[-1], Finished):
                break
        tokens = (each.token for each in outputs if isinstance(each, Emitted))
        self.emitted += [token.id for token in tokens if token and not token.ends]
        if isinstance(outputs[-1], Finished):
            self._last = outputs
            self._outlet.check(outputs)
        else:
            self._outlet.send(outputs)

    def finish(self, ending: Ending | None = None, extra: Sequence[Output] = ()) -> None:
        """Ends the reply. Without `ending`, it ended by itself or used up the memory that it was given."""
        *outputs, own = self._last or [*self._processor.finish(), Finished("length")]
        self._processor.release()
        self._outlet.finish([*outputs, *extra, ending or own])


class RowSender:
    """Passes logits, scores and captures on to a client as the steps return them.

    `positions` has the position of each row; it may repeat and be unsorted.
    """

    def __init__(self, request: Request, positions: Sequence[int]) -> None:
        self._request = request
        self._rows = sorted((position, row) for row, position in enumerate(positions))

    def __call__(self, part: StepSegment, result: Result) -> None:
        outputs: list[Output] = [*result.found]
        if isinstance(result.outcome, Values):
            outputs += self.rows([part.start + row for row in part.rows], result.outcome.values)
        self._request.send(*outputs)

    def rows(self, positions: Sequence[int], values: Tensor) -> list[Rows]:
        first, last = bisect_left(self._rows, (positions[0],)), bisect_left(self._rows, (positions[-1] + 1,))
        wanted = self._rows[first:last]
        if len(wanted) != len(positions):
            values = Tensor.of(values.raw()[np.searchsorted(positions, [position for position, _ in wanted])])
        return [Rows(len(self._rows), tuple(row for _, row in wanted), values)] if wanted else []


def row_order(given: Sequence[int] | None, length: int) -> Sequence[int]:
    """The positions that a caller has chosen in a prompt of `length`, none of them negative."""
    for position in given or ():
        if not -length <= position < length:
            raise RequestError(
                f"Position {position} is outside the prompt, which has {length:,} tokens. "
                f"Use 0 to {length - 1}, or a negative one to count from the end."
            )
    return range(length) if given is None else [position % length for position in given]


def check_logits(rows: int, vocab_size: int, remedy: str) -> None:
    if (size := 4 * rows * vocab_size) > _MAX_LOGITS_BYTES:
        raise RequestError(
            f"The logits of {rows:,} positions would take {size / 2**30:.1f} GiB, and the limit is "
            f"{_MAX_LOGITS_BYTES // 2**30} GiB. {remedy}"
        )
