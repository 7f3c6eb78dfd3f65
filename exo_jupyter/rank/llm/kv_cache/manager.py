"""The KV cache manager: it gives a request memory on the ranks, and the longest cached prefix."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import Probes
from exo_jupyter.protocol.messages.step import Begin, Fork, Free, RewindSequence
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.command_stream import CommandStream, Consumer, Result, SequenceRun
from exo_jupyter.rank.llm.kv_cache.allocator import CacheAllocator
from exo_jupyter.rank.llm.kv_cache.prefix_cache import Match, Prefix, PrefixCache, common_length
from exo_jupyter.rank.llm.scheduler import Task
from exo_jupyter.rank.runtime.futures import Future, Request

_SNAPSHOT_STRIDE = 64  # tokens
_WORTH_WAITING = 32  # tokens that need not be run, if a request waits for another to read them


class CacheAllocation(NamedTuple):
    """A new sequence, and how much of its prompt is already cached."""

    prompt: Sequence[int]  # empty if it is not to be shared
    rows: int  # that the sequence may come to hold
    sequence: int
    cached: int  # tokens that it has run
    pauses: list[int]  # the lengths at which a snapshot is worth taking


@dataclass
class _Leader:
    """A running request, whose prompt others may copy once it has been read."""

    prefix: Prefix
    is_read: bool = False
    followers: list[Future[None]] = field(default_factory=list)

    def announce(self) -> None:
        self.is_read = True
        while self.followers:
            self.followers.pop(0).settle(None)


class KVCacheManager:
    """Starts sequences, within the allocator's budget and from what the prefix cache has.

    Every key that has asked for room must be settled in the end, whatever the answer was.
    """

    def __init__(self, commands: CommandStream, capabilities: ModelCapabilities) -> None:
        self._commands = commands
        self._capabilities = capabilities
        self._allocator = CacheAllocator(commands.limits)
        self.prefixes = PrefixCache(self._allocator, lambda sequence: commands.broadcast(Free(sequence)))
        self._leaders: dict[int, _Leader] = {}  # by sequence
        self.settle = self._allocator.settle

    def set_rooms(self, rooms: Sequence[int]) -> None:
        self._allocator.set_rooms(rooms)
        self.prefixes.trim()

    async def reserve(self, request: Request, key: int, least: int, most: int = 0) -> int:
        """Wait until `key` may hold `most` rows, or at any rate `least`. Returns how many."""
        rows = await self._wait(request, key, least, most)
        self.prefixes.trim()
        return rows

    async def open(
        self,
        request: Request,
        key: int,
        prompt: Sequence[int],
        rows: tuple[int, int],
        lent: Callable[[], Iterable[Prefix]],
        *,
        returns: bool,
    ) -> CacheAllocation:
        """Reserve from `rows[0]` to `rows[1]`, for a sequence that starts with the longest prefix there is.

        Args:
            lent: Other caches that may be copied.
            returns: Whether the sequence will become a prefix itself, so that it may use one up.
        """
        granted = await self._wait(request, key, *rows)
        prefix, usable, shared = await self._match(request, prompt, lent)
        grows = returns and prefix and prefix.can_rewind and usable == len(prefix.tokens)
        if prefix and prefix in self.prefixes and (grows or not self.prefixes.can_stay(prefix)):
            self.prefixes.take(prefix)
            self.prefixes.trim()
            sequence = prefix.sequence
            if usable < prefix.length:
                self._commands.broadcast(RewindSequence(sequence, usable))
        else:
            self.prefixes.trim()
            sequence = self._commands.new_sequence()
            if prefix:
                self._commands.broadcast(Fork(sequence, prefix.sequence, usable))
        return CacheAllocation(
            prompt, granted, sequence, usable, self._pauses(len(prompt), granted, usable, shared)
        )

    async def run_once(self, request: Request, task: Task, consume: Consumer, probes: Probes) -> Result:
        """Run a task on a temporary sequence, from position 0. Returns its conclusion."""
        sequence = self._commands.new_sequence()
        try:
            await self.reserve(request, request.number, len(task.prompt))
            with SequenceRun(self._commands, request, Begin(sequence, request.number, probes)) as run:
                await run.feed(task, consume)
        finally:
            self._commands.broadcast(Free(sequence))
            self.settle(request.number, 0)
        return await run.conclude()

    @contextmanager
    def leading(self, allocation: CacheAllocation) -> Iterator[Callable[[], None]]:
        """Let prompts that arrive meanwhile share this one. Call the function once it has been read."""
        leader = _Leader(self.prefix(allocation.sequence, allocation.prompt, allocation.rows))
        self._leaders[allocation.sequence] = leader
        try:
            yield leader.announce
        finally:
            self._leaders.pop(allocation.sequence).announce()

    def keep(self, sequence: int, tokens: Sequence[int], length: int) -> Prefix:
        """Offer a sequence of `length` as a prefix. It began with `tokens`, and no edit has touched it."""
        prefix = self.prefix(sequence, tokens[:length], length)
        self.prefixes.add(prefix)
        return prefix

    def snapshot(self, source: int, tokens: Sequence[int]) -> None:
        if self.prefixes.make_room(len(tokens)):
            sequence = self._commands.new_sequence()
            self._commands.broadcast(Fork(sequence, source, len(tokens)))
            self.keep(sequence, tokens, len(tokens))

    def prefix(self, sequence: int, tokens: Sequence[int], length: int) -> Prefix:
        return Prefix(sequence, np.array(tokens, np.int64), length, not self._capabilities.why_fixed(length))

    async def _match(
        self, request: Request, prompt: Sequence[int], lent: Callable[[], Iterable[Prefix]]
    ) -> Match:
        """Find the longest prefix. Of prompts that come together and begin alike, one prefills for all."""
        tokens = np.array(prompt, np.int64)
        while True:
            read = [leader.prefix for leader in self._leaders.values() if leader.is_read]
            match = self.prefixes.match(prompt, [*read, *lent()] if prompt else ())
            for leader in (leader for leader in self._leaders.values() if not leader.is_read):
                common = common_length(leader.prefix.tokens, tokens)
                if common - match.usable >= _WORTH_WAITING and 2 * common >= len(leader.prefix.tokens):
                    leader.followers.append(Future())
                    await request.wait(leader.followers[-1])
                    break
            else:
                return match

    async def _wait(self, request: Request, key: int, least: int, most: int) -> int:
        granted: Future[int] = Future()
        self._allocator.allocate(key, least, max(least, most), granted.settle)
        if (rows := await request.wait(granted)) < least:
            raise RequestError(
                f"This needs a cache of {least:,} tokens, but the caches that are held leave room for "
                f"{rows:,}. Free or compress some: model.caches() lists them."
            )
        return rows

    def _pauses(self, prompt: int, rows: int, cached: int, shared: int) -> list[int]:
        """The lengths at which to copy a cache that cannot be shortened, and so serves only as a whole.

        They are where later prompts are likely to part from this one: where an earlier one did, a little
        before its end (another question on the same text), and at its end (another reply).
        """
        if not self._capabilities.why_fixed(rows):
            return []
        last = prompt - 1
        near_end = last // _SNAPSHOT_STRIDE * _SNAPSHOT_STRIDE
        earlier = [shared, near_end] if self._capabilities.why_fixed(last) else []
        return sorted({length for length in (*earlier, last) if length > cached})
