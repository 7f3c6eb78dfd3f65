"""The scheduler: it decides which tokens go into each step. It is pure, and sees no clock or socket."""

import math
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from exo_jupyter.protocol.messages.rank import Limits
from exo_jupyter.protocol.messages.step import Readout, Sampled, Step, StepResult, StepSegment
from exo_jupyter.rank.llm.speculative import DraftCost, NgramDrafter

MAX_LOGITS_PER_STEP = 2**23  # floats: bounds the last rank's working memory, and one message
_TARGET_SECONDS = 0.5  # bounds how long a cancel waits
_SMALLEST, _FIRST = 8, 16  # tokens


@dataclass(frozen=True)
class Task:
    """Tokens to run on a sequence, and what to read from them."""

    prompt: Sequence[int]
    readout: Readout = "logits"
    rows: Sequence[int] = ()  # ascending indices into the prompt, where logits are wanted
    targets: Sequence[int] = ()  # for "score": the token after each one of the prompt
    max_tokens: int = 0  # how many to sample
    start: int = 0  # the position of prompt[0]
    reread: bool = False
    most_rows: float = math.inf  # in one step
    exact: bool = False  # a sampled token is never run before rank 0 has seen it
    allowed: bytes = b""  # for its samples, as in StepSegment
    drafter: NgramDrafter | None = None  # it knows the sequence up to the end of the prompt
    # To run alone, unbatched: the fixed size of its prefill chunks, in tokens. With 0 it shares its steps.
    own_steps: int = 0
    # With steps of its own, tokens from this position on run one at a time, as a reply's do.
    reply_from: int | None = None


@dataclass(eq=False)
class _Running:
    task: Task
    issued: int = 0  # tokens that steps have been issued for
    in_flight: int = 0  # segments
    returned: int = 0  # samples that have come back
    newest: int = 0  # the last of them

    @property
    def prefilling(self) -> bool:
        return self.issued < len(self.task.prompt)

    @property
    def samples_issued(self) -> int:
        return self.issued - len(self.task.prompt) + 1

    @property
    def decoding(self) -> bool:
        return not self.prefilling and self.samples_issued < self.task.max_tokens

    def draft(self, cost: float) -> list[int]:
        drafter = self.task.drafter
        return drafter.draft(cost, self.task.max_tokens - self.samples_issued - 1) if drafter else []

    def receive(self, tokens: Sequence[int], drafted: int) -> None:
        self.issued -= drafted + 1 - len(tokens)
        self.returned += len(tokens)
        self.newest = tokens[-1]
        if drafter := self.task.drafter:
            for token in tokens:
                drafter.add(token)


_Candidates = list[tuple[int, _Running]]


class Scheduler:
    """Batches the running tasks continuously: a decode token for each that is ready, and chunked prefill.

    Up to one step for each rank is in flight. A sequence's prompt chunks may follow one another
    closely, since all ranks take steps in order; its next token must wait for the previous one. With
    `run_ahead` (one rank, whose engine is asynchronous) even that is issued a step early. In speculative
    decoding a token brings a draft of the next ones, and the caller drops those that prove wrong.
    """

    def __init__(self, limits: Limits, *, run_ahead: bool = False) -> None:
        self._ranks = 1 if limits.strategy == "tensor" else len(limits.budgets)  # a tensor split works as one
        self._run_ahead = run_ahead
        self._max_rows = max(1, MAX_LOGITS_PER_STEP // limits.vocab_size)
        self._sizer = ChunkSizer(limits.chunk)
        self._draft_cost = DraftCost()
        self._running: OrderedDict[int, _Running] = OrderedDict()  # the longest unserved first
        self._in_flight: deque[tuple[Step, list[_Running], int]] = deque()  # with its prompt tokens

    def add(self, sequence: int, task: Task) -> None:
        self._running[sequence] = _Running(task)

    def remove(self, sequence: int) -> None:
        """End a task. What its steps in flight bring back is dropped."""
        del self._running[sequence]

    def added(self, sequence: int) -> int:
        """How many tokens the steps issued for its task, if it has one, add to a sequence."""
        running = self._running.get(sequence)
        return running.issued if running and not running.task.reread else 0

    def is_complete(self, sequence: int) -> bool:
        running = self._running[sequence]
        return not (running.prefilling or running.decoding or running.in_flight)

    def next_step(self) -> Step | None:
        if not self._has_room():
            return None
        ready = [(s, r) for s, r in self._running.items() if r.prefilling or self._can_decode(r)]
        if not ready:
            return None
        ready = (
            ready[:1] if ready[0][1].task.own_steps else [(s, r) for s, r in ready if not r.task.own_steps]
        )
        decode = self._decode_segments([(s, r) for s, r in ready if not r.prefilling])
        prefill = self._prefill_segments([(s, r) for s, r in ready if r.prefilling])
        step = Step((*decode, *prefill))
        served = [self._running[segment.sequence] for segment in step.segments]
        for segment, running in zip(step.segments, served, strict=True):
            running.in_flight += 1
            self._running.move_to_end(segment.sequence)
        self._in_flight.append((step, served, sum(len(segment.tokens or ()) for segment in prefill)))
        return step

    def complete(self, result: StepResult) -> list[tuple[int, StepSegment]]:
        """Take the result of the oldest step in flight; return the segments still wanted, with indices."""
        step, served, prompt_tokens = self._in_flight.popleft()
        if not served[0].task.own_steps:  # a hook's time says nothing about the model's
            self._observe(step, prompt_tokens, result.seconds)
        wanted = []
        for index, (segment, running) in enumerate(zip(step.segments, served, strict=True)):
            running.in_flight -= 1
            if self._running.get(segment.sequence) is running:
                wanted.append((index, segment))
                if isinstance(outcome := result.outcomes[index], Sampled):
                    running.receive([sample.token for sample in (outcome, *outcome.further)], segment.drafted)
        return wanted

    def _observe(self, step: Step, prompt_tokens: int, seconds: float) -> None:
        drafted = sum(segment.drafted for segment in step.segments)
        if prompt_tokens or not drafted:
            self._sizer.observe(prompt_tokens, seconds)
        if not prompt_tokens:
            self._draft_cost.observe(len(step.segments) + drafted, seconds)

    def _has_room(self) -> bool:
        # A prompt chunk is computed before it returns, so issuing one early would only delay results.
        ahead = self._run_ahead and not any(running.prefilling for running in self._running.values())
        return len(self._in_flight) < self._ranks + ahead

    def _can_decode(self, running: _Running) -> bool:
        unknown = running.samples_issued - running.returned
        if running.decoding and unknown == 1 and self._run_ahead and not running.task.exact:
            # A draft needs the newest token, and where one is in sight it gains more than running ahead.
            return not running.draft(self._draft_cost.per_token(len(self._running)))
        return running.decoding and unknown == 0

    def _decode_segments(self, ready: _Candidates) -> list[StepSegment]:
        # An equal share for each step in flight keeps every rank at work.
        share = math.ceil(sum(running.decoding for running in self._running.values()) / self._ranks)
        segments = []
        for sequence, running in ready[:share]:
            known = running.samples_issued == running.returned
            draft = running.draft(self._draft_cost.per_token(share)) if known else []
            tokens, rows = (running.newest, *draft) if known else None, tuple(range(1 + len(draft)))
            start, allowed = running.task.start + running.issued, running.task.allowed
            segments.append(
                StepSegment(sequence, start, tokens, "sample", rows, drafted=len(draft), allowed=allowed)
            )
            running.issued += len(rows)
        return segments

    def _prefill_segments(self, ready: _Candidates) -> list[StepSegment]:
        tokens = self._sizer.budget(streams_waiting=any(each.decoding for each in self._running.values()))
        rows = self._max_rows
        segments = []
        for sequence, running in ready:
            if size := running.task.own_steps:
                if (reply_from := running.task.reply_from) is not None:
                    size = min(size, max(1, reply_from - running.task.start - running.issued))
                return [self._chunk(sequence, running, size, size)]
            if tokens > 0 and rows > 0:
                most = self._sizer.overlapping(len(running.task.prompt), self._ranks)
                segment = self._chunk(sequence, running, min(tokens, most), rows)
                tokens -= len(segment.tokens or ())
                rows -= len(segment.rows)
                segments.append(segment)
        return segments

    def _chunk(self, sequence: int, running: _Running, most_tokens: int, most_rows: int) -> StepSegment:
        task, begin = running.task, running.issued
        end, most_rows = min(len(task.prompt), begin + most_tokens), int(min(most_rows, task.most_rows))
        rows = task.rows[bisect_left(task.rows, begin) : bisect_left(task.rows, end)]
        if len(rows) > most_rows:
            rows, end = rows[:most_rows], rows[most_rows]
        running.issued = end
        return StepSegment(
            sequence,
            task.start + begin,
            tuple(task.prompt[begin:end]),
            task.readout,
            rows=tuple(row - begin for row in rows),
            targets=tuple(task.targets[row] for row in rows) if task.targets else (),
            reread=task.reread,
            allowed=task.allowed if rows else b"",
        )


class ChunkSizer:
    """Sizes prefill chunks by time, since a token can cost anything from microseconds to seconds."""

    def __init__(self, largest: int) -> None:
        self._largest = largest
        self.tokens = _FIRST
        self._decode_seconds = 0.0

    def budget(self, streams_waiting: bool) -> int:
        """Prompt tokens for the next step: fewer while it holds up other requests' next tokens."""
        return max(_SMALLEST, self.tokens // 4) if streams_waiting else self.tokens

    def overlapping(self, prompt_tokens: int, ranks: int) -> int:
        """The chunk that gets one prompt through a pipeline soonest.

        Every rank is idle for `ranks - 1` chunks, while the pipeline fills and drains. Against that, every
        chunk has a fixed cost. That is not measured, so that a prompt is cut alike from run to run.
        """
        if ranks == 1:
            return prompt_tokens
        fixed = self._largest / 128  # in tokens: 4 on a CPU, and 16 on a GPU
        best = math.sqrt(prompt_tokens * fixed / (ranks - 1))
        return _SMALLEST * math.ceil(max(best, 8 * fixed) / _SMALLEST)

    def observe(self, prompt_tokens: int, seconds: float) -> None:
        """Learn from a step that took `seconds` on its slowest rank."""
        if not prompt_tokens:
            self._decode_seconds += (seconds - self._decode_seconds) / 2
            return
        # Every step reads all the weights. Where that alone is slow, small chunks would mostly pay for it.
        target = max(_TARGET_SECONDS, 4 * self._decode_seconds)
        fitting = prompt_tokens * target / max(seconds, 1e-6)
        if seconds <= target:
            # A short chunk overstates the cost of a token, so one that was in time never lowers the size.
            # Attention's cost is quadratic, so no measurement is trusted beyond twice its length.
            fitting = max(self.tokens, min(fitting, 2 * prompt_tokens))
        # Powers of two repeat from run to run, and so does 16-bit rounding, which can depend on the shape.
        self.tokens = 1 << (int(min(max(fitting, _SMALLEST), self._largest)).bit_length() - 1)
