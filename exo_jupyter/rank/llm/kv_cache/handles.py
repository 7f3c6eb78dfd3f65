"""The KV caches that clients hold. Requests take turns at each, and a change is whole or not at all."""

import functools
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple

import msgspec
import numpy as np

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import CACHE_FREED, RequestError
from exo_jupyter.protocol.llm.cache_history import (
    Appended,
    CacheHistory,
    Change,
    Cut,
    Evicted,
    Rewound,
    Untraceable,
    Written,
)
from exo_jupyter.protocol.llm.interventions import Probes
from exo_jupyter.protocol.llm.kv_cache import Changed, Decide, Reverted, Revocable
from exo_jupyter.protocol.llm.requests import Finished
from exo_jupyter.protocol.messages.step import Begin, EvictRows, Measure, Values, Write
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.command_stream import CommandStream, Consumer, OutOfRoom, Result, SequenceRun
from exo_jupyter.rank.llm.kv_cache.contents import CacheContents
from exo_jupyter.rank.llm.scheduling.kv_cache_manager import Claim
from exo_jupyter.rank.llm.scheduling.prefix_cache import Prefix
from exo_jupyter.rank.llm.scheduling.scheduler import Entry
from exo_jupyter.rank.llm.scheduling.task import Task
from exo_jupyter.rank.runtime.futures import Failed, Future, Request

MAX_CACHES = 10_000
_RANK_LOST = "a rank that held it was lost"
UNRECORDED = CacheHistory((Untraceable("its changes are not recorded"),))


@dataclass
class _Decision:
    keep: Future[bool] = field(default_factory=Future)
    carried_out: Future[None] = field(default_factory=Future)


class _Place(NamedTuple):
    request: Request
    turn: Future[None]
    is_looking: bool


@dataclass(eq=False)
class CacheHandle:
    """Rank 0's record of one held cache."""

    key: int  # the client's name for it
    sequence: int
    adapter: str  # that makes all its rows; empty for the base model
    contents: CacheContents = field(default_factory=CacheContents)
    history: CacheHistory = field(default_factory=CacheHistory)
    logits: Tensor | None = None  # [vocab], after the last token; None once a change has outdated them
    missing: str = ""  # why the ranks do not have it, as a clause
    # While a reply is being added: the contents so far, and whether the ranks have run ahead of them.
    live: Callable[[], tuple[CacheContents, bool]] | None = None
    queue: list[_Place] = field(default_factory=list)  # the first has its turn
    undecided: dict[int, _Decision] = field(default_factory=dict)  # by change_id
    uncut: Cut | None = None  # recorded, but the ranks keep the rows until it is decided
    backup: int | None = None  # a sequence to go back to, until an extension is decided
    check: Future[Result] | None = None  # of the last cut, for which nobody has waited

    def record(self, change: Change, logits: Tensor | None = None) -> None:
        self.contents, self.history = self.contents.after(change), self.history.after(change)
        self.logits = logits

    def show(self, live: Callable[[], tuple[CacheContents, bool]]) -> None:
        """Let those look who would otherwise wait for the reply that has the turn."""
        self.live = live
        for place in takewhile(lambda place: place.is_looking, self.queue[1:]):
            place.turn.settle(None)

    def changed(self, *changes: Change) -> Changed:
        """What tells the Manager of changes that have been recorded."""
        told = self.history.changes if self.history.why_untraceable else changes
        return Changed(self.key, told, self.contents.revision, self.adapter)

    def claim(self, more: int = 0) -> Claim:
        """The memory that it needs with this many more tokens."""
        return Claim(self.contents.rows, self.contents.length + more)

    def entry(self, request: Request, claim: Claim | None = None) -> Entry:
        """A place in the scheduler for work on it."""
        return Entry(request, self.sequence, claim or self.claim(), adapter=self.adapter, is_held=True)

    def claim_after(self, change: Cut) -> Claim:
        """For a change that has been recorded. It ends the sharing of the rows that it touches, and moves."""
        first = change.positions[0] if isinstance(change, Evicted) else 0
        return self.claim() if isinstance(change, Rewound) else replace(self.claim(), shared=first)

    def cut(self, commands: CommandStream, change: Cut) -> None:
        """Have the ranks carry out a change that has been recorded."""
        match change:
            case Evicted(positions, heads):
                commands.broadcast(EvictRows(self.sequence, positions, heads))
            case Rewound(length):
                commands.rewind(self.sequence, length)
            case Written(layer, tensors):
                commands.broadcast(Write(self.sequence, layer, tensors))
        commands.memory.settle(self.sequence, self.claim_after(change))


@dataclass(eq=False)
class CacheHandles:
    """Gives requests their turns at held caches, undoes failed changes, and rebuilds lost caches."""

    _capabilities: ModelCapabilities
    _commands: CommandStream
    by_key: dict[int, CacheHandle] = field(default_factory=dict)

    def adopt(self, cache: int, history: CacheHistory, revision: int, adapter: str) -> None:
        if earlier := self.by_key.get(cache):  # its last change, which lost ranks made, has been taken back
            self._discard(earlier)
        contents = replace(
            functools.reduce(CacheContents.after, history.changes, CacheContents()), revision=revision
        )
        self.by_key[cache] = CacheHandle(
            cache, self._commands.new_sequence(), adapter, contents, history, missing=_RANK_LOST
        )

    @asynccontextmanager
    async def create(self, request: Request, cache: int, adapter: str) -> AsyncIterator[CacheHandle]:
        """Make an empty cache. Nothing is left of it if the block fails."""
        if len(self.by_key) >= MAX_CACHES:
            raise RequestError(f"The model holds {MAX_CACHES:,} caches, its limit. Free some.")
        handle = self.by_key[cache] = CacheHandle(cache, self._commands.new_sequence(), adapter)
        async with self._turn(request, handle):
            try:
                yield handle
            except Exception:
                self._remove(handle)
                raise

    @asynccontextmanager
    async def use(self, request: Request, cache: int, *, looking: bool = False) -> AsyncIterator[CacheHandle]:
        """Wait for the request's turn. One that is only `looking` does not wait for a reply to end."""
        handle = self._find(cache)
        reply = handle.queue[0].request if looking and handle.live else None
        is_next = all(place.is_looking for place in handle.queue[1:])
        if reply and (reply.is_halted or (is_next and not reply.cancelled)):
            yield handle
            return
        async with self._turn(request, handle, looking):
            if not looking:
                self._commands.memory.prefixes.withdraw(handle.sequence)
            if check := handle.check:
                handle.check = None
                with suppress(Failed):  # it is then missing
                    await self._confirmed(handle, check)
            if self._find(cache).missing:
                with request.urgent():
                    await self._rebuild(request, handle)
            yield handle

    @asynccontextmanager
    async def changing(self, request: Request, work: Revocable) -> AsyncIterator[CacheHandle]:
        """Like `use`, but the turn outlasts the request, until the client keeps the change or not."""
        handle = self._find(work.cache)
        decision = handle.undecided[work.change_id] = _Decision()
        try:
            async with self.use(request, work.cache):
                before = replace(handle)
                yield handle
                request.send(Finished("stop"))
                if not await decision.keep:
                    self._take_back(handle, before)
                elif handle.uncut:
                    handle.cut(self._commands, handle.uncut)
                    handle.check = self.check(request, handle)
        finally:
            del handle.undecided[work.change_id]
            decision.carried_out.settle(None)

    async def decide(self, request: Request, work: Decide) -> None:
        if (handle := self.by_key.get(work.cache)) and (decision := handle.undecided.get(work.change_id)):
            decision.keep.settle(work.keep)
            if not work.keep:
                await decision.carried_out
                request.send(Reverted(handle.key, handle.history, handle.contents.revision), Finished("stop"))

    async def release(self, request: Request, cache: int) -> None:
        if handle := self.by_key.get(cache):
            for place in handle.queue:
                place.request.cancel()
            for decision in handle.undecided.values():  # its client may be gone
                decision.keep.settle(True)
            async with self._turn(request, handle):
                self._remove(handle)

    @contextmanager
    def growing(
        self, request: Request, handle: CacheHandle, entry: Entry, begin: Begin
    ) -> Iterator[SequenceRun]:
        """Run steps on the cache. If the block fails, what it has added is undone."""
        begin = msgspec.structs.replace(begin, keep_at=handle.contents.length)
        try:
            with SequenceRun(self._commands, request, entry, begin, handle.contents.length) as run:
                yield run
        except Exception:
            self._undo(handle, run.length, has_evicted=entry.claim.rows is not handle.contents.rows)
            raise

    def back_up(self, handle: CacheHandle, reach: int, *, evicts: bool = False) -> None:
        """Fork a cache that could be neither cut back from `reach` nor rebuilt, if there is room."""
        memory, claim = self._commands.memory, handle.claim()
        if (
            claim.length
            and handle.history.why_untraceable
            and (evicts or self._capabilities.why_fixed(reach))
        ):
            backup, claim = (
                self._commands.new_sequence(),
                replace(claim, source=handle.sequence, shared=claim.length),
            )
            if memory.fits(backup, claim, memory.prefixes.sequences):
                memory.grant(backup, claim)
                handle.backup = backup

    async def append(
        self,
        request: Request,
        handle: CacheHandle,
        entry: Entry,
        change: Appended,
        task: Task,
        consume: Consumer = lambda *_: None,
    ) -> None:
        """Run the change's tokens for an admitted request. `task` must read the last one's logits."""
        begin = Begin(handle.sequence, request.number, Probes(change.edits))
        with self.growing(request, handle, entry, begin) as run:
            await run.feed(task, consume)
            handle.record(change, await last_logits(run))

    async def prepare(self, request: Request, handle: CacheHandle, change: Cut) -> None:
        """Record a change, once there is memory for the rows that it makes the cache stop sharing."""
        after = replace(handle)
        after.record(change)
        if self._commands.memory.grows(handle.sequence, claim := after.claim_after(change)):
            try:
                async with self._commands.admitted(request, handle.entry(request, claim)):
                    pass
            except OutOfRoom as error:
                raise OutOfRoom(
                    "This cache shares rows with others, and would need its own copy of them, for which "
                    "there is no room. Free its forks, or keep fewer rows: model.caches() lists them.",
                    code=error.code,
                ) from None
        handle.contents, handle.history, handle.logits = after.contents, after.history, None

    async def confirm(self, request: Request, handle: CacheHandle) -> None:
        """Wait until every rank has carried out what it was told."""
        await self._confirmed(handle, self.check(request, handle))

    def check(self, request: Request, handle: CacheHandle) -> Future[Result]:
        """Ask whether every rank has carried out what it was told."""
        return self._commands.gather(request, Measure((), checked=handle.sequence))

    async def _confirmed(self, handle: CacheHandle, check: Future[Result]) -> None:
        try:
            await check
        except Failed:
            self._discard(handle)
            raise

    def _find(self, cache: int) -> CacheHandle:
        if cache not in self.by_key:
            raise RequestError(
                "This cache has been freed, or its model has been loaded again since. "
                "Make another with model.prefill().",
                code=CACHE_FREED,
            )
        return self.by_key[cache]

    @asynccontextmanager
    async def _turn(
        self, request: Request, handle: CacheHandle, looking: bool = False
    ) -> AsyncIterator[None]:
        place = _Place(request, Future(), looking)
        handle.queue.append(place)
        try:
            if len(handle.queue) > 1:
                await request.wait(place.turn)
            yield
        finally:
            was_first = handle.queue[0] is place
            handle.queue.remove(place)
            if was_first:
                self._settle(handle)
                if handle.queue:
                    handle.queue[0].turn.settle(None)

    def _settle(self, handle: CacheHandle) -> None:
        """Give back what a turn has claimed and not used, and offer the cache as a prefix."""
        memory, contents = self._commands.memory, handle.contents
        if handle.backup is not None:
            memory.free(handle.backup)
        handle.uncut = handle.backup = handle.live = None
        if not handle.missing and handle.sequence not in memory.prefixes:
            memory.settle(handle.sequence, handle.claim())
            can_rewind = not self._capabilities.why_fixed(contents.length)
            if can_rewind or contents.plain == contents.length:
                tokens = np.array(contents.tokens[: contents.plain], np.int32)
                memory.prefixes.lend(Prefix(handle.sequence, tokens, can_rewind, handle.adapter))

    def _take_back(self, handle: CacheHandle, before: CacheHandle) -> None:
        reached = handle.contents.length
        handle.contents, handle.history, handle.logits = before.contents, before.history, before.logits
        if not handle.uncut:
            self._undo(handle, reached)

    def _undo(self, handle: CacheHandle, reached: int, *, has_evicted: bool = False) -> None:
        length = handle.contents.length
        if reached == length and not has_evicted:
            return
        if handle.backup is not None:
            self._commands.memory.free(handle.sequence)
            handle.sequence, handle.backup = handle.backup, None
        elif has_evicted or (length and self._capabilities.why_fixed(reached)):
            self._discard(handle)
        else:
            self._commands.rewind(handle.sequence, length)

    def _discard(self, handle: CacheHandle) -> None:
        self._commands.memory.free(handle.sequence)
        handle.missing = handle.missing or "a change to it was cut short, and could not be undone"

    def _remove(self, handle: CacheHandle) -> None:
        self._discard(handle)
        self.by_key.pop(handle.key, None)

    async def _rebuild(self, request: Request, handle: CacheHandle) -> None:
        context, why = self._commands.limits.context, handle.history.why_untraceable
        copy = CacheHandle(handle.key, handle.sequence, handle.adapter, history=UNRECORDED)
        try:
            for change in handle.history.changes:
                if isinstance(change, Appended) and copy.contents.fullest + len(change.tokens) > context:
                    why = f"the model came back with a context of only {context:,} tokens"
                if why:
                    raise RequestError(
                        f"This cache is gone: {handle.missing}. It cannot be rebuilt, since {why}. "
                        "Make it again."
                    )
                await self._replay(request, copy, change)
        except Exception:
            self._discard(handle)
            raise
        handle.missing, handle.logits = "", copy.logits

    async def _replay(self, request: Request, handle: CacheHandle, change: Change) -> None:
        if isinstance(change, Cut):
            handle.record(change)
            handle.cut(self._commands, change)
            await self.confirm(request, handle)
        elif isinstance(change, Appended) and (tokens := change.tokens):
            async with self._commands.admitted(
                request, handle.entry(request, handle.claim(len(tokens)))
            ) as entry:
                await self.append(request, handle, entry, change, Task(tokens, rows=[len(tokens) - 1]))


async def last_logits(run: SequenceRun) -> Tensor:
    outcome, _ = await run.conclude(logits=True)
    assert isinstance(outcome, Values)
    return outcome.values
