"""The one ordered stream of commands that rank 0 issues and every rank executes."""

import itertools
import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeVar

from msgspec import structs

from exo_jupyter.protocol.errors import OUT_OF_ROOM, Failure, RequestError
from exo_jupyter.protocol.llm.interventions import Found, Probes
from exo_jupyter.protocol.llm.requests import Prefilled
from exo_jupyter.protocol.messages.rank import Limits
from exo_jupyter.protocol.messages.step import (
    Begin,
    CacheOperation,
    Command,
    Conclude,
    Free,
    Measure,
    Query,
    RewindSequence,
    Sampled,
    StepResult,
    StepSegment,
    Values,
)
from exo_jupyter.protocol.model_spec import LayerFacts
from exo_jupyter.rank.interventions.hooks import HOOK_CHUNK
from exo_jupyter.rank.llm.scheduling.kv_cache_manager import Claim, KVCacheManager
from exo_jupyter.rank.llm.scheduling.scheduler import Entry, Scheduler
from exo_jupyter.rank.llm.scheduling.task import Task
from exo_jupyter.rank.runtime.futures import Failed, Future, Request

Item = TypeVar("Item")
_ITEMS_AT_ONCE = 100
_SCORED_TOKENS = 64  # in one step with an edit of the scores, which holds them all


class OutOfRoom(RequestError):
    """The held caches leave a request too little memory."""


class Result(NamedTuple):
    outcome: Sampled | Values | None
    found: tuple[Found, ...]


Consumer = Callable[[StepSegment, Result], bool | None]  # true ends the task early


@dataclass
class _Pending:
    command: Command
    future: Future[Result] | None = None  # of a query
    suspect: int | None = None  # the request that it is for, if that may have killed a rank


class CommandStream:
    """Puts what the handlers want of the ranks in one order, and hands each handler its results.

    A handler can broadcast a cache operation, gather data from every rank, or hand tokens to the scheduler.
    """

    def __init__(
        self,
        limits: Limits,
        layers: Sequence[LayerFacts],
        attempting: Callable[[int | None], None],
        *,
        run_ahead: bool = False,
    ) -> None:
        """`attempting` tells the Manager whose work alone the ranks do from then on."""
        self.limits = limits
        self.memory = KVCacheManager(limits, layers, self.broadcast)
        self._scheduler = Scheduler(limits, self.memory, run_ahead=run_ahead)
        self.review = self._scheduler.review
        self.pace = self._scheduler.pace
        self._attempting = attempting
        self._attempted: int | None = None
        self._outbox: deque[_Pending] = deque()
        self._expected: deque[Future[Result] | None] = deque()  # None for a step
        self._waits: dict[Entry, Future[None]] = {}  # for admission, and then for each task
        self._consumers: dict[Entry, Consumer] = {}
        self._sequences = itertools.count()
        self._is_step_due = False

    @property
    def expecting(self) -> bool:
        return bool(self._expected)

    def new_sequence(self) -> int:
        return next(self._sequences)

    def broadcast(self, command: Begin | CacheOperation) -> None:
        self._outbox.append(_Pending(command))

    def rewind(self, sequence: int, length: int) -> None:
        """Cut a sequence back on every rank. At a length of 0, that frees it."""
        self.broadcast(RewindSequence(sequence, length) if length else Free(sequence))

    def gather(self, request: Request, query: Query) -> Future[Result]:
        """Put a query to every rank. Awaiting the result raises Failed if any of them failed."""
        future: Future[Result] = Future()
        # A Conclude computes nothing, and would only make the others wait.
        self._add(
            _Pending(query, future), request.number, request.suspect and not isinstance(query, Conclude)
        )
        return future

    async def paced(self, request: Request, items: Iterator[Item]) -> tuple[Item, ...]:
        """Take all from a lazy computation. If it is long, the other requests get their steps meanwhile."""
        taken = list(itertools.islice(items, _ITEMS_AT_ONCE))
        while more := list(itertools.islice(items, _ITEMS_AT_ONCE)):
            taken += more
            await self.gather(request, Measure((), None))  # of nothing: it only waits for its turn
        return tuple(taken)

    @asynccontextmanager
    async def admitted(self, request: Request, entry: Entry) -> AsyncIterator[Entry]:
        """Wait for a request's turn and for its claim, or raise OutOfRoom. The memory outlasts the block."""
        self._scheduler.add(entry)
        self._waits[entry] = Future()
        try:
            await request.wait(self._waits[entry])
            yield entry
        finally:
            del self._waits[entry]
            self._scheduler.remove(entry)

    async def run_once(
        self,
        request: Request,
        task: Task,
        consume: Consumer,
        probes: Probes,
        adapter: str,
        fork: Claim | None = None,
        then: Callable[[int], Awaitable[None]] | None = None,
    ) -> Result:
        """Run a task on a temporary sequence, which is empty or else `fork`. Returns its conclusion.

        `then` is given that sequence once the task has run.
        """
        before = fork or Claim()
        claim = replace(before, length=before.length + len(task.prompt))
        entry = Entry(request, self.new_sequence(), claim, least=claim.length, adapter=adapter)
        begin = Begin(entry.sequence, request.number, probes)
        try:
            async with self.admitted(request, entry):
                with SequenceRun(self, request, entry, begin, before.length) as run:
                    await run.feed(task, consume)
                    if then:
                        await then(entry.sequence)
        finally:
            self.memory.free(entry.sequence)
        return await run.conclude()

    def schedule(self, entry: Entry, task: Task, consume: Consumer) -> Future[None]:
        """Hand tokens to the scheduler. When the wait is over, `unschedule` them before any more commands."""
        self._scheduler.assign(entry, task)
        self._waits[entry], self._consumers[entry] = Future(), consume
        return self._waits[entry]

    def unschedule(self, entry: Entry) -> None:
        del self._consumers[entry]
        self._scheduler.assign(entry, None)

    def next_commands(self) -> list[Command]:
        """What to issue now, with at most one step, so that the caller hears of cancellations in between.

        It may wake coroutines. Call it again once they have run.
        """
        if not (commands := self._issuable()) and not self._outbox:
            answered = self._scheduler.admit()
            for entry in answered:
                self._waits[entry].settle(None if entry.room is None else _out_of_room(entry, entry.room))
            # Those that start may join this very step. But no stream of newcomers holds it up.
            self._is_step_due = bool(answered) and not self._is_step_due
            if not self._is_step_due and (step := self._scheduler.next_step()):
                first = next(
                    each for each in self._scheduler.running if each.sequence == step.segments[0].sequence
                )
                self._add(_Pending(step), first.request.number, first.is_suspect)
            commands = self._issuable()
        if not (commands or self._expected):
            self._attempt(None)
        return commands

    def deliver(self, result: StepResult) -> None:
        if future := self._expected.popleft():
            future.settle(_result(result, 0))
            return
        for place, entry, segment, rewind_to in self._scheduler.complete(result):
            done, its = self._waits[entry], _result(result, place)
            if rewind_to is not None:
                self.rewind(segment.sequence, rewind_to)
            try:
                if isinstance(its, Failed):
                    done.settle(its)
                elif self._consumers[entry](segment, its) or (entry.progress and entry.progress.is_complete):
                    done.settle(None)
            except Exception as error:  # a model's tokenizer may be its own code
                done.settle(error)

    def _add(self, pending: _Pending, request: int, is_suspect: bool) -> None:
        """The cache operations before a suspect's step or query are taken for its own too."""
        self._outbox.append(pending)
        for each in reversed(self._outbox) if is_suspect else ():
            if each is not pending and not isinstance(each.command, Begin | CacheOperation):
                break
            each.suspect = request

    def _issuable(self) -> list[Command]:
        """Take commands from the outbox. A suspect's are never on the ranks together with any others."""
        commands: list[Command] = []
        while self._outbox:
            if self._outbox[0].suspect != self._attempted and (commands or self._expected):
                break
            pending = self._outbox.popleft()
            self._attempt(pending.suspect)
            commands.append(pending.command)
            if not isinstance(pending.command, Begin | CacheOperation):
                self._expected.append(pending.future)
        return commands

    def _attempt(self, suspect: int | None) -> None:
        if suspect != self._attempted:
            self._attempting(suspect)
            self._attempted = suspect


class SequenceRun:
    """One admitted request's steps on its sequence. Leaving the `with` block concludes it."""

    def __init__(
        self, commands: CommandStream, request: Request, entry: Entry, begin: Begin, length: int = 0
    ) -> None:
        self._commands = commands
        self._request = request
        # A hook that hangs takes no other request with it, and sees the same chunks every time.
        self._own_steps = HOOK_CHUNK if begin.probes.has_hook else 0
        edits_scores = any(edit.site == "scores" for edit in begin.probes.edits)
        self._most_tokens = _SCORED_TOKENS if edits_scores and not self._own_steps else math.inf
        self._conclusion: Future[Result] | None = None
        self.entry = entry
        self._length = length  # before the task in progress
        commands.broadcast(structs.replace(begin, adapter=entry.adapter))

    @property
    def length(self) -> int:
        """The sequence's, once all that has been issued has run."""
        return self._length + (self.entry.progress.added if self.entry.progress else 0)

    @property
    def has_void_steps(self) -> bool:
        """Whether steps are in flight that go on from a wrong guess."""
        return bool(self.entry.progress and self.entry.progress.void)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.conclude()

    async def feed(self, task: Task, consume: Consumer = lambda *_: None) -> None:
        """Run a task, from `length` on unless it is a reread. A cancel ends it, and so may OutOfRoom."""
        start = task.start if task.reread else self.length
        most_tokens = min(task.most_tokens, self._most_tokens)
        task = replace(
            task, start=start, own_steps=task.own_steps or self._own_steps, most_tokens=most_tokens
        )
        done = self._commands.schedule(self.entry, task, consume)
        try:
            await self._request.wait(done)
        finally:
            self._length = self.length
            self._commands.unschedule(self.entry)

    def rewind(self, length: int) -> None:
        self._commands.rewind(self.entry.sequence, length)
        self._length = length

    def conclude(self, *, logits: bool = False) -> Future[Result]:
        query = Conclude(self.entry.sequence, logits)
        self._conclusion = self._conclusion or self._commands.gather(self._request, query)
        return self._conclusion


def counting(request: Request, total: int, consume: Consumer = lambda *_: None, cached: int = 0) -> Consumer:
    """Like `consume`, but it also reports how much of a prompt of `total` tokens has been read."""
    done = cached

    def count(segment: StepSegment, result: Result) -> bool | None:
        nonlocal done
        done += len(segment.tokens or ())
        request.send(Prefilled(done, total, cached))
        return consume(segment, result)

    request.send(Prefilled(done, total, cached))
    return count


def _out_of_room(entry: Entry, length: int) -> OutOfRoom:
    wanted, rows = max(entry.least, entry.claim.length, entry.reach()), entry.claim.rows
    return OutOfRoom(
        f"This needs a cache of {rows.fullest(wanted):,} tokens, but the caches that are held leave room for "
        f"{rows.fullest(length):,}. Free or compress some: model.caches() lists them.",
        code=OUT_OF_ROOM,
    )


def _result(result: StepResult, index: int) -> Result | Failed:
    outcome = result.outcomes[index]
    if isinstance(outcome, Failure):
        return Failed(outcome)
    return Result(outcome, result.found[index] if result.found else ())
