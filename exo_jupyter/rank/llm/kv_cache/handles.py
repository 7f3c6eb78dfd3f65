"""The caches that clients hold. Requests take turns at each, and a change to one is whole or not at all."""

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
    Change,
    Changed,
    Decide,
    Evicted,
    History,
    Inherited,
    Revocable,
    Rewound,
    Untraceable,
    extended,
)
from exo_jupyter.protocol.llm.requests import Finished
from exo_jupyter.protocol.messages.step import Begin, Drop, Fork, Free, Measure, Shorten, Values
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.kv_cache.contents import CacheContents
from exo_jupyter.rank.llm.kv_cache.manager import KVCacheManager
from exo_jupyter.rank.llm.kv_cache.prefix_cache import Prefix
from exo_jupyter.rank.llm.scheduler import Task
from exo_jupyter.rank.runtime.command_stream import CommandStream, Consumer, Result, SequenceRun
from exo_jupyter.rank.runtime.futures import Failed, Future, Request

MAX_CACHES = 10_000
_RANK_LOST = "a rank that held it was lost"


@dataclass
class _Decision:
    keep: Future[bool] = field(default_factory=Future)
    carried_out: Future[None] = field(default_factory=Future)


@dataclass(eq=False)
class CacheHandle:
    key: int  # the client's name for it
    sequence: int
    contents: CacheContents = field(default_factory=CacheContents)
    history: History = ()
    logits: Tensor | None = None  # [vocab], after the last token; None once a change has outdated them
    missing: str = ""  # why the ranks do not have it, as a clause
    live: Callable[[], CacheContents] | None = None  # while a reply is being added
    queue: list[tuple[Request, Future[None]]] = field(default_factory=list)  # the first has its turn
    undecided: dict[int, _Decision] = field(default_factory=dict)  # by ticket
    uncut: Evicted | Rewound | None = None  # recorded, but the ranks keep the rows until it is decided
    backup: int | None = None  # a sequence to go back to, until an extension is decided
    check: Future[Result] | None = None  # of the last cut, for which nobody has waited

    def record(self, change: Change, logits: Tensor | None = None) -> None:
        self.contents, self.history = self.contents.after(change), extended(self.history, change)
        self.logits = logits

    def changed(self, change: Change) -> Changed:
        """What tells the Manager of a change that has been recorded."""
        return Changed(self.key, change, self.contents.revision)


class CacheHandles:
    def __init__(
        self, capabilities: ModelCapabilities, commands: CommandStream, kv_cache: KVCacheManager
    ) -> None:
        self._capabilities = capabilities
        self._commands = commands
        self._kv_cache = kv_cache
        self.held: dict[int, CacheHandle] = {}

    def adopt(self, cache: int, history: History, revision: int) -> None:
        if earlier := self.held.get(cache):  # its last change, which lost ranks made, has been taken back
            self._discard(earlier)
            self._settle(earlier)
        contents = replace(functools.reduce(CacheContents.after, history, CacheContents()), revision=revision)
        self.held[cache] = CacheHandle(
            cache, self._commands.new_sequence(), contents, history, missing=_RANK_LOST
        )

    def lent(self) -> Iterator[Prefix]:
        for held in self.held.values():
            if not (held.queue or held.missing):
                tokens = held.contents.tokens
                yield self._kv_cache.prefix(held.sequence, tokens[: held.contents.plain], len(tokens))

    @asynccontextmanager
    async def create(self, request: Request, cache: int) -> AsyncIterator[CacheHandle]:
        """Nothing is left of it if the block fails."""
        if len(self.held) >= MAX_CACHES:
            raise RequestError(f"The model holds {MAX_CACHES:,} caches, its limit. Free some.")
        held = self.held[cache] = CacheHandle(cache, self._commands.new_sequence())
        async with self._turn(request, held):
            try:
                yield held
            except Exception:
                self._remove(held)
                raise

    @asynccontextmanager
    async def use(self, request: Request, cache: int, *, looking: bool = False) -> AsyncIterator[CacheHandle]:
        """Wait for the request's turn. One that is only `looking` does not wait for a reply to end."""
        held = self._find(cache)
        if looking and held.live and len(held.queue) == 1 and not held.queue[0][0].cancelled:
            yield held
            return
        async with self._turn(request, held):
            if check := held.check:
                held.check = None
                with suppress(Failed):  # it is then missing
                    await self._confirmed(held, check)
            if self._find(cache).missing:
                await self._rebuild(request, held)
            yield held

    @asynccontextmanager
    async def changing(self, request: Request, work: Revocable) -> AsyncIterator[CacheHandle]:
        """Like `use`, but the turn outlasts the request, until the client keeps the change or not."""
        held = self._find(work.cache)
        decision = held.undecided[work.ticket] = _Decision()
        try:
            async with self.use(request, work.cache):
                before = replace(held)
                try:
                    yield held
                    request.send(Finished("stop"))
                    rows, earlier = len(held.contents.positions), len(before.contents.positions)
                    self._kv_cache.settle(
                        held.key, max(rows, earlier) if held.backup is None else rows + earlier
                    )
                    if not await decision.keep:
                        self._take_back(held, before)
                    elif held.uncut:
                        held.check = self._cut(held, held.uncut)
                finally:
                    if held.backup is not None:
                        self._commands.broadcast(Free(held.backup))
                    held.uncut = held.backup = None
        finally:
            del held.undecided[work.ticket]
            decision.carried_out.settle(None)

    async def decide(self, request: Request, work: Decide) -> None:
        if (held := self.held.get(work.cache)) and (decision := held.undecided.get(work.ticket)):
            decision.keep.settle(work.keep)
            if not work.keep:
                await decision.carried_out
                request.send(Inherited(held.key, held.history, held.contents.revision), Finished("stop"))

    async def release(self, request: Request, cache: int) -> None:
        if held := self.held.get(cache):
            for other, _ in held.queue:
                other.cancel()
            for decision in held.undecided.values():  # its client may be gone
                decision.keep.settle(True)
            async with self._turn(request, held):
                self._remove(held)

    @contextmanager
    def growing(self, request: Request, held: CacheHandle, begin: Begin) -> Iterator[SequenceRun]:
        """If the block fails, what it has added is undone."""
        begin = msgspec.structs.replace(begin, keep_at=held.contents.length)
        try:
            with SequenceRun(self._commands, request, begin, held.contents.length) as run:
                yield run
        except Exception:
            self._undo(held, run.length)
            raise
        finally:
            held.live = None

    async def reserve(self, request: Request, held: CacheHandle, least: int, most: int = 0) -> int:
        """Room for more rows, until the request's turn is over. Returns for how many."""
        rows = len(held.contents.positions)
        return await self._kv_cache.reserve(request, held.key, rows + least, rows + most) - rows

    async def reserve_revocably(self, request: Request, held: CacheHandle, count: int) -> None:
        """A cache that could be neither cut back nor rebuilt is copied first, if there is room for that."""
        length, rows = held.contents.length, len(held.contents.positions)
        is_unique = any(isinstance(change, Untraceable) for change in held.history[:1])
        spare = rows if is_unique and self._capabilities.why_fixed(length + count) else 0
        if await self.reserve(request, held, count, count + spare) >= count + spare and spare:
            held.backup = self._commands.new_sequence()
            self._commands.broadcast(Fork(held.backup, held.sequence, length))

    async def append(
        self,
        request: Request,
        held: CacheHandle,
        change: Appended,
        task: Task,
        consume: Consumer = lambda *_: None,
    ) -> None:
        """`task` runs the change's tokens, and reads the last one's row among others. Room is reserved."""
        with self.growing(request, held, Begin(held.sequence, request.number, Probes(change.edits))) as run:
            await run.feed(task, consume)
            held.record(change, await last_logits(run))

    async def confirm(self, held: CacheHandle) -> None:
        """Wait until every rank has carried out what it was told."""
        await self._confirmed(held, self._check(held))

    def _cut(self, held: CacheHandle, change: Evicted | Rewound) -> Future[Result]:
        if isinstance(change, Evicted):
            self._commands.broadcast(Drop(held.sequence, change.positions))
        else:
            self._commands.broadcast(
                Shorten(held.sequence, change.length) if change.length else Free(held.sequence)
            )
        return self._check(held)

    def _check(self, held: CacheHandle) -> Future[Result]:
        return self._commands.ask(Measure((), checked=held.sequence))

    async def _confirmed(self, held: CacheHandle, check: Future[Result]) -> None:
        try:
            await check
        except Failed:
            self._discard(held)
            raise

    def _find(self, cache: int) -> CacheHandle:
        if cache not in self.held:
            raise RequestError("This cache has been freed. Make another with model.prefill().")
        return self.held[cache]

    @asynccontextmanager
    async def _turn(self, request: Request, held: CacheHandle) -> AsyncIterator[None]:
        place: tuple[Request, Future[None]] = request, Future()
        held.queue.append(place)
        try:
            if len(held.queue) > 1:
                await request.wait(place[1])
            yield
        finally:
            was_first = held.queue[0] is place
            held.queue.remove(place)
            if was_first:
                self._settle(held)
                if held.queue:
                    held.queue[0][1].settle(None)

    def _settle(self, held: CacheHandle) -> None:
        self._kv_cache.settle(held.key, 0 if held.missing else len(held.contents.positions))

    def _take_back(self, held: CacheHandle, before: CacheHandle) -> None:
        reached = held.contents.length
        held.contents, held.history, held.logits = before.contents, before.history, before.logits
        if not held.uncut:
            self._undo(held, reached)

    def _undo(self, held: CacheHandle, reached: int) -> None:
        length = held.contents.length
        if reached == length:
            return
        if held.backup is not None:
            self._commands.broadcast(Free(held.sequence))
            held.sequence, held.backup = held.backup, None
        elif length and self._capabilities.why_fixed(reached):
            self._discard(held)
        else:
            self._commands.broadcast(Shorten(held.sequence, length) if length else Free(held.sequence))

    def _discard(self, held: CacheHandle) -> None:
        self._commands.broadcast(Free(held.sequence))
        held.missing = held.missing or "a change to it was cut short, and could not be undone"

    def _remove(self, held: CacheHandle) -> None:
        self._discard(held)
        self.held.pop(held.key, None)

    async def _rebuild(self, request: Request, held: CacheHandle) -> None:
        context = self._commands.limits.context
        why = next((change.why for change in held.history if isinstance(change, Untraceable)), "")
        if held.contents.length > context:
            why = f"the model came back with a context of only {context:,} tokens"
        if why:
            raise RequestError(
                f"This cache is gone: {held.missing}. It cannot be rebuilt, since {why}. Make it again."
            )
        copy = CacheHandle(held.key, held.sequence)
        try:
            for change in held.history:
                await self._replay(request, copy, change)
        except Exception:
            self._discard(held)
            raise
        held.missing, held.logits = "", copy.logits

    async def _replay(self, request: Request, held: CacheHandle, change: Change) -> None:
        if isinstance(change, Evicted | Rewound):
            await self._confirmed(held, self._cut(held, change))
            held.record(change)
        elif isinstance(change, Appended) and (tokens := change.tokens):
            await self.reserve(request, held, len(tokens))
            await self.append(request, held, change, Task(tokens, rows=[len(tokens) - 1]))
        self._settle(held)


async def last_logits(run: SequenceRun) -> Tensor:
    outcome, _ = await run.conclude(logits=True)
    assert isinstance(outcome, Values)
    return outcome.values
