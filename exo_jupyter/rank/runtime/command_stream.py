"""Turns what requests want of the ranks into one ordered stream, and hands each its results."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from exo_jupyter.protocol.errors import Failure
from exo_jupyter.protocol.llm.interventions import Found
from exo_jupyter.protocol.messages.rank import Limits
from exo_jupyter.protocol.messages.step import (
    Alteration,
    Begin,
    Command,
    Conclude,
    Outcome,
    Query,
    Sampled,
    Shorten,
    Slice,
    StepResult,
    Values,
)
from exo_jupyter.rank.interventions.hooks import HOOK_CHUNK
from exo_jupyter.rank.llm.scheduler import Scheduler, Task
from exo_jupyter.rank.runtime.futures import Failed, Pending, Request


class Result(NamedTuple):
    outcome: Sampled | Values | None
    found: tuple[Found, ...]


Consumer = Callable[[Slice, Result], bool | None]  # true ends the task early


@dataclass
class _Feeding:
    consume: Consumer
    done: Pending[None]


class Dispatch:
    def __init__(self, limits: Limits, *, run_ahead: bool = False) -> None:
        self.limits = limits
        self._scheduler = Scheduler(limits, run_ahead=run_ahead)
        self._outbox: list[tuple[Command, Pending[Result] | None]] = []
        self._expected: deque[Pending[Result] | None] = deque()  # None for a step
        self._feeding: dict[int, _Feeding] = {}
        self._sequences = itertools.count()

    @property
    def expecting(self) -> bool:
        return bool(self._expected)

    def new_sequence(self) -> int:
        return next(self._sequences)

    def tell(self, command: Begin | Alteration) -> None:
        self._outbox.append((command, None))

    def ask(self, query: Query) -> Pending[Result]:
        """Awaiting it raises Failed if any rank failed."""
        pending: Pending[Result] = Pending()
        self._outbox.append((query, pending))
        return pending

    def feed(self, sequence: int, task: Task, consume: Consumer) -> Pending[None]:
        """The caller must `stop` it once the wait is over, before any more commands are issued."""
        self._scheduler.add(sequence, task)
        self._feeding[sequence] = _Feeding(consume, Pending())
        return self._feeding[sequence].done

    def added(self, sequence: int) -> int:
        return self._scheduler.added(sequence)

    def stop(self, sequence: int) -> None:
        del self._feeding[sequence]
        self._scheduler.remove(sequence)

    def next_commands(self) -> list[Command]:
        """What to issue now, with at most one step, so that the caller hears of cancellations in between."""
        commands = [command for command, _ in self._outbox]
        self._expected += [pending for _, pending in self._outbox if pending]
        self._outbox.clear()
        if step := self._scheduler.next_step():
            self._expected.append(None)
            commands.append(step)
        return commands

    def deliver(self, result: StepResult) -> None:
        if pending := self._expected.popleft():
            pending.settle(_result(result, 0))
            return
        for index, part in self._scheduler.complete(result):
            feeding, its = self._feeding[part.sequence], _result(result, index)
            if isinstance(sample := result.outcomes[index], Sampled) and len(sample.further) < part.drafted:
                self.tell(Shorten(part.sequence, part.start + 1 + len(sample.further)))
            try:
                if isinstance(its, Failed):
                    feeding.done.settle(its)
                elif feeding.consume(part, its) or self._scheduler.is_complete(part.sequence):
                    feeding.done.settle(None)
            except Exception as error:  # a model's tokenizer may be its own code
                feeding.done.settle(error)


class Run:
    """One request's steps on a sequence. Leaving the `with` block concludes it."""

    def __init__(self, dispatch: Dispatch, request: Request, begin: Begin, length: int = 0) -> None:
        self._dispatch = dispatch
        self._request = request
        # A hook that hangs takes no other request with it, and sees the same chunks every time.
        self._own_steps = HOOK_CHUNK if begin.probes.has_hook else 0
        self._conclusion: Pending[Result] | None = None
        self.sequence = begin.sequence
        self._length = length  # before the task in progress
        dispatch.tell(begin)

    @property
    def length(self) -> int:
        """The sequence's, once all that has been issued has run."""
        return self._length + self._dispatch.added(self.sequence)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.conclude()

    async def feed(self, task: Task, consume: Consumer = lambda *_: None, *, shielded: bool = False) -> None:
        """A task that is no reread goes on from `length`. Unless it is `shielded`, a cancel ends it."""
        start = task.start if task.reread else self.length
        task = replace(task, start=start, own_steps=task.own_steps or self._own_steps)
        done = self._dispatch.feed(self.sequence, task, consume)
        try:
            await (done if shielded else self._request.wait(done))
        finally:
            self._length = self.length
            self._dispatch.stop(self.sequence)

    def conclude(self, *, logits: bool = False) -> Pending[Result]:
        self._conclusion = self._conclusion or self._dispatch.ask(Conclude(self.sequence, logits))
        return self._conclusion


def _result(result: StepResult, index: int) -> Result | Failed:
    outcome: Outcome = result.outcomes[index]
    if isinstance(outcome, Failure):
        return Failed(outcome)
    return Result(outcome, result.found[index] if result.found else ())
