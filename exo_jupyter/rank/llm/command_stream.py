"""The one ordered stream of commands that rank 0 issues and every rank executes."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from exo_jupyter.protocol.errors import Failure
from exo_jupyter.protocol.llm.interventions import Found
from exo_jupyter.protocol.messages.rank import Limits
from exo_jupyter.protocol.messages.step import (
    Begin,
    CacheOperation,
    Command,
    Conclude,
    Free,
    Query,
    RewindSequence,
    Sampled,
    StepResult,
    StepSegment,
    Values,
)
from exo_jupyter.rank.interventions.hooks import HOOK_CHUNK
from exo_jupyter.rank.llm.scheduler import Scheduler, Task
from exo_jupyter.rank.runtime.futures import Failed, Future, Request


class Result(NamedTuple):
    outcome: Sampled | Values | None
    found: tuple[Found, ...]


Consumer = Callable[[StepSegment, Result], bool | None]  # true ends the task early


@dataclass
class _Scheduled:
    consume: Consumer
    done: Future[None]


class CommandStream:
    """Puts what the handlers want of the ranks in one order, and hands each handler its results.

    A handler can broadcast a cache operation, gather data from every rank, or hand tokens to the scheduler.
    """

    def __init__(self, limits: Limits, *, run_ahead: bool = False) -> None:
        self.limits = limits
        self._scheduler = Scheduler(limits, run_ahead=run_ahead)
        self._outbox: list[tuple[Command, Future[Result] | None]] = []
        self._expected: deque[Future[Result] | None] = deque()  # None for a step
        self._scheduled: dict[int, _Scheduled] = {}
        self._sequences = itertools.count()

    @property
    def expecting(self) -> bool:
        return bool(self._expected)

    def new_sequence(self) -> int:
        return next(self._sequences)

    def broadcast(self, command: Begin | CacheOperation) -> None:
        self._outbox.append((command, None))

    def rewind(self, sequence: int, length: int) -> None:
        """Cut a sequence back on every rank. At a length of 0, that frees it."""
        self.broadcast(RewindSequence(sequence, length) if length else Free(sequence))

    def gather(self, query: Query) -> Future[Result]:
        """Put a query to every rank. Awaiting the result raises Failed if any of them failed."""
        future: Future[Result] = Future()
        self._outbox.append((query, future))
        return future

    def schedule(self, sequence: int, task: Task, consume: Consumer) -> Future[None]:
        """Hand tokens to the scheduler. When the wait is over, `unschedule` them before any more commands."""
        self._scheduler.add(sequence, task)
        self._scheduled[sequence] = _Scheduled(consume, Future())
        return self._scheduled[sequence].done

    def added(self, sequence: int) -> int:
        return self._scheduler.added(sequence)

    def unschedule(self, sequence: int) -> None:
        del self._scheduled[sequence]
        self._scheduler.remove(sequence)

    def next_commands(self) -> list[Command]:
        """What to issue now, with at most one step, so that the caller hears of cancellations in between."""
        commands = [command for command, _ in self._outbox]
        self._expected += [future for _, future in self._outbox if future]
        self._outbox.clear()
        if step := self._scheduler.next_step():
            self._expected.append(None)
            commands.append(step)
        return commands

    def deliver(self, result: StepResult) -> None:
        if future := self._expected.popleft():
            future.settle(_result(result, 0))
            return
        for index, segment in self._scheduler.complete(result):
            scheduled, its = self._scheduled[segment.sequence], _result(result, index)
            sample = result.outcomes[index]
            if isinstance(sample, Sampled) and len(sample.further) < segment.drafted:
                self.rewind(segment.sequence, segment.start + 1 + len(sample.further))
            try:
                if isinstance(its, Failed):
                    scheduled.done.settle(its)
                elif scheduled.consume(segment, its) or self._scheduler.is_complete(segment.sequence):
                    scheduled.done.settle(None)
            except Exception as error:  # a model's tokenizer may be its own code
                scheduled.done.settle(error)


class SequenceRun:
    """One request's steps on a sequence. Leaving the `with` block concludes it."""

    def __init__(self, commands: CommandStream, request: Request, begin: Begin, length: int = 0) -> None:
        self._commands = commands
        self._request = request
        # A hook that hangs takes no other request with it, and sees the same chunks every time.
        self._own_steps = HOOK_CHUNK if begin.probes.has_hook else 0
        self._conclusion: Future[Result] | None = None
        self.sequence = begin.sequence
        self._length = length  # before the task in progress
        commands.broadcast(begin)

    @property
    def length(self) -> int:
        """The sequence's, once all that has been issued has run."""
        return self._length + self._commands.added(self.sequence)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.conclude()

    async def feed(self, task: Task, consume: Consumer = lambda *_: None, *, shielded: bool = False) -> None:
        """Run a task, from `length` on unless it is a reread. A cancel ends it, unless it is `shielded`."""
        start = task.start if task.reread else self.length
        task = replace(task, start=start, own_steps=task.own_steps or self._own_steps)
        done = self._commands.schedule(self.sequence, task, consume)
        try:
            await (done if shielded else self._request.wait(done))
        finally:
            self._length = self.length
            self._commands.unschedule(self.sequence)

    def conclude(self, *, logits: bool = False) -> Future[Result]:
        self._conclusion = self._conclusion or self._commands.gather(Conclude(self.sequence, logits))
        return self._conclusion


def _result(result: StepResult, index: int) -> Result | Failed:
    outcome = result.outcomes[index]
    if isinstance(outcome, Failure):
        return Failed(outcome)
    return Result(outcome, result.found[index] if result.found else ())
