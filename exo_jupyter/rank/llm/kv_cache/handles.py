"""The KV caches that clients hold. Requests take turns at each, and a change is whole or not at all."""

import functools
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, replace

import msgspec

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import Probes
from exo_jupyter.protocol.llm.kv_cache import (
    Appended,
    CacheHistory,
    Change,
    Changed,
    Decide,
    Evicted,
    Inherited,
    Revocable,
    Rewound,
    Untraceable,
    extended,
)
from exo_jupyter.protocol.llm.requests import Finished
from exo_jupyter.protocol.messages.step import Begin, EvictRows, Fork, Free, Measure, Values
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.command_stream import CommandStream, Consumer, Result, SequenceRun
from exo_jupyter.rank.llm.kv_cache.contents import CacheContents
from exo_jupyter.rank.llm.kv_cache.manager import KVCacheManager
from exo_jupyter.rank.llm.kv_cache.prefix_cache import Prefix
from exo_jupyter.rank.llm.scheduler import Task
from exo_jupyter.rank.runtime.futures import Failed, Future, Request

MAX_CACHES = 10_000
_RANK_LOST = "a rank that held it was lost"


@dataclass
class _Decision:
    keep: Future[bool] = field(default_factory=Future)
    carried_out: Future[None] = field(default_factory=Future)


@dataclass(eq=False)
class CacheHandle:
    """Rank 0's record of one held cache."""

    key: int  # the client's name for it
    sequence: int
    contents: CacheContents = field(default_factory=CacheContents)
    history: CacheHistory = ()
    logits: Tensor | None = None  # [vocab], after the last token; None once a change has outdated them
    missing: str = ""  # why the ranks do not have it, as a clause
    live: Callable[[], CacheContents] | None = None  # while a reply is being added
    queue: list[tuple[Request, Future[None]]] = field(default_factory=list)  # the first has its turn
    undecided: dict[int, _Decision] = field(default_factory=dict)  # by change_id
    uncut: Evicted | Rewound | None = None  # recorded, but the ranks keep the rows until it is decided
    backup: int | None = None  # a sequence to go back to, until an extension is decided
    check: Future[Result] | None = None  # of the last cut, for which nobody has waited

    def record(self, change: Change, logits: Tensor | None = None) -> None:
        self.contents, self.history = self.contents.after(change), extended(self.history, change)
        self.logits = logits

    def changed(self, change: Change) -> Changed:
        """What tells the Manager of a change that has been recorded."""
        return Changed(self.key, change, self.contents.revision)


@dataclass(eq=False)
class CacheHandles:
    """Gives requests their turns at held caches, undoes failed changes, and rebuilds lost caches."""

    _capabilities: ModelCapabilities
    _commands: CommandStream
    _kv_cache: KVCacheManager
    by_key: dict[int, CacheHandle] = field(default_factory=dict)

    def adopt(self, cache: int, history: CacheHistory, revision: int) -> None:
        if earlier := self.by_key.get(cache):  # its last change, which lost ranks made, has been taken back
            self._discard(earlier)
            self._settle(earlier)
        contents = replace(functools.reduce(CacheContents.after, history, CacheContents()), revision=revision)
        self.by_key[cache] = CacheHandle(
            cache, self._commands.new_sequence(), contents, history, missing=_RANK_LOST
        )

    def lent(self) -> Iterator[Prefix]:
        for handle in self.by_key.values():
            if not (handle.queue or handle.missing):
                tokens = handle.contents.tokens
                yield self._kv_cache.prefix(handle.sequence, tokens[: handle.contents.plain], len(tokens))

    @asynccontextmanager
    async def create(self, request: Request, cache: int) -> AsyncIterator[CacheHandle]:
        """Make an empty cache. Nothing is left of it if the block fails."""
        if len(self.by_key) >= MAX_CACHES:
            raise RequestError(f"The model holds {MAX_CACHES:,} caches, its limit. Free some.")
        handle = self.by_key[cache] = CacheHandle(cache, self._commands.new_sequence())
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
        if looking and handle.live and len(handle.queue) == 1 and not handle.queue[0][0].cancelled:
            yield handle
            return
        async with self._turn(request, handle):
            if check := handle.check:
                handle.check = None
                with suppress(Failed):  # it is then missing
                    await self._confirmed(handle, check)
            if self._find(cache).missing:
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
                try:
                    yield handle
                    request.send(Finished("stop"))
                    rows, earlier = len(handle.contents.positions), len(before.contents.positions)
                    self._kv_cache.settle(
                        handle.key, max(rows, earlier) if handle.backup is None else rows + earlier
                    )
                    if not await decision.keep:
                        self._take_back(handle, before)
                    elif handle.uncut:
                        handle.check = self._cut(handle, handle.uncut)
                finally:
                    if handle.backup is not None:
                        self._commands.broadcast(Free(handle.backup))
                    handle.uncut = handle.backup = None
        finally:
            del handle.undecided[work.change_id]
            decision.carried_out.settle(None)

    async def decide(self, request: Request, work: Decide) -> None:
        if (handle := self.by_key.get(work.cache)) and (decision := handle.undecided.get(work.change_id)):
            decision.keep.settle(work.keep)
            if not work.keep:
                await decision.carried_out
                request.send(
                    Inherited(handle.key, handle.history, handle.contents.revision), Finished("stop")
                )

    async def release(self, request: Request, cache: int) -> None:
        if handle := self.by_key.get(cache):
            for other, _ in handle.queue:
                other.cancel()
            for decision in handle.undecided.values():  # its client may be gone
                decision.keep.settle(True)
            async with self._turn(request, handle):
                self._remove(handle)

    @contextmanager
    def growing(self, request: Request, handle: CacheHandle, begin: Begin) -> Iterator[SequenceRun]:
        """Run steps on the cache. If the block fails, what it has added is undone."""
        begin = msgspec.structs.replace(begin, keep_at=handle.contents.length)
        try:
            with SequenceRun(self._commands, request, begin, handle.contents.length) as run:
                yield run
        except Exception:
            self._undo(handle, run.length)
            raise
        finally:
            handle.live = None

    async def reserve(self, request: Request, handle: CacheHandle, least: int, most: int = 0) -> int:
        """Reserve memory for more rows, until the request's turn is over. Returns for how many."""
        rows = len(handle.contents.positions)
        return await self._kv_cache.reserve(request, handle.key, rows + least, rows + most) - rows

    async def reserve_revocably(self, request: Request, handle: CacheHandle, count: int) -> None:
        """Reserve, and back up a cache that could be neither cut back nor rebuilt, if there is room."""
        length, rows = handle.contents.length, len(handle.contents.positions)
        is_unique = any(isinstance(change, Untraceable) for change in handle.history[:1])
        spare = rows if is_unique and self._capabilities.why_fixed(length + count) else 0
        if await self.reserve(request, handle, count, count + spare) >= count + spare and spare:
            handle.backup = self._commands.new_sequence()
            self._commands.broadcast(Fork(handle.backup, handle.sequence, length))

    async def append(
        self,
        request: Request,
        handle: CacheHandle,
        change: Appended,
        task: Task,
        consume: Consumer = lambda *_: None,
    ) -> None:
        """Run the change's tokens in reserved memory. `task` must read the last one's logits."""
        begin = Begin(handle.sequence, request.number, Probes(change.edits))
        with self.growing(request, handle, begin) as run:
            await run.feed(task, consume)
            handle.record(change, await last_logits(run))

    async def confirm(self, handle: CacheHandle) -> None:
        """Wait until every rank has carried out what it was told."""
        await self._confirmed(handle, self._check(handle))

    def _cut(self, handle: CacheHandle, change: Evicted | Rewound) -> Future[Result]:
        if isinstance(change, Evicted):
            self._commands.broadcast(EvictRows(handle.sequence, change.positions))
        else:
            self._commands.rewind(handle.sequence, change.length)
        return self._check(handle)

    def _check(self, handle: CacheHandle) -> Future[Result]:
        return self._commands.gather(Measure((), checked=handle.sequence))

    async def _confirmed(self, handle: CacheHandle, check: Future[Result]) -> None:
        try:
            await check
        except Failed:
            self._discard(handle)
            raise

    def _find(self, cache: int) -> CacheHandle:
        if cache not in self.by_key:
            raise RequestError("This cache has been freed. Make another with model.prefill().")
        return self.by_key[cache]

    @asynccontextmanager
    async def _turn(self, request: Request, handle: CacheHandle) -> AsyncIterator[None]:
        place: tuple[Request, Future[None]] = request, Future()
        handle.queue.append(place)
        try:
            if len(handle.queue) > 1:
                await request.wait(place[1])
            yield
        finally:
            was_first = handle.queue[0] is place
            handle.queue.remove(place)
            if was_first:
                self._settle(handle)
                if handle.queue:
                    handle.queue[0][1].settle(None)

    def _settle(self, handle: CacheHandle) -> None:
        self._kv_cache.settle(handle.key, 0 if handle.missing else len(handle.contents.positions))

    def _take_back(self, handle: CacheHandle, before: CacheHandle) -> None:
        reached = handle.contents.length
        handle.contents, handle.history, handle.logits = before.contents, before.history, before.logits
        if not handle.uncut:
            self._undo(handle, reached)

    def _undo(self, handle: CacheHandle, reached: int) -> None:
        length = handle.contents.length
        if reached == length:
            return
        if handle.backup is not None:
            self._commands.broadcast(Free(handle.sequence))
            handle.sequence, handle.backup = handle.backup, None
        elif length and self._capabilities.why_fixed(reached):
            self._discard(handle)
        else:
            self._commands.rewind(handle.sequence, length)

    def _discard(self, handle: CacheHandle) -> None:
        self._commands.broadcast(Free(handle.sequence))
        handle.missing = handle.missing or "a change to it was cut short, and could not be undone"

    def _remove(self, handle: CacheHandle) -> None:
        self._discard(handle)
        self.by_key.pop(handle.key, None)

    async def _rebuild(self, request: Request, handle: CacheHandle) -> None:
        context = self._commands.limits.context
        why = next((change.why for change in handle.history if isinstance(change, Untraceable)), "")
        if handle.contents.length > context:
            why = f"the model came back with a context of only {context:,} tokens"
        if why:
            raise RequestError(
                f"This cache is gone: {handle.missing}. It cannot be rebuilt, since {why}. Make it again."
            )
        copy = CacheHandle(handle.key, handle.sequence)
        try:
            for change in handle.history:
                await self._replay(request, copy, change)
        except Exception:
            self._discard(handle)
            raise
        handle.missing, handle.logits = "", copy.logits

    async def _replay(self, request: Request, handle: CacheHandle, change: Change) -> None:
        if isinstance(change, Evicted | Rewound):
            await self._confirmed(handle, self._cut(handle, change))
            handle.record(change)
        elif isinstance(change, Appended) and (tokens := change.tokens):
            await self.reserve(request, handle, len(tokens))
            await self.append(request, handle, change, Task(tokens, rows=[len(tokens) - 1]))
        self._settle(handle)


async def last_logits(run: SequenceRun) -> Tensor:
    outcome, _ = await run.conclude(logits=True)
    assert isinstance(outcome, Values)
    return outcome.values
