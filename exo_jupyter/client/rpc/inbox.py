"""Hands what the reader's thread receives to callers who wait for it, in threads or in coroutines."""

import asyncio
import contextlib
import itertools
import math
import queue
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")

_SIGNAL_SECONDS = 0.1  # a signal that reaches another thread does not end the main thread's wait


class Inbox(Generic[Item]):
    """The answers to one call, in order, for any number of readers.

    Reading takes nothing away, and no lock is held: an interrupt at any point loses nothing.
    """

    def __init__(self) -> None:
        self.items: list[Item] = []
        self.closed = False
        self._wakers: dict[Callable[[], object], float] = {}  # with the count that each waits for

    def put(self, item: Item, last: bool) -> None:
        self.items.append(item)
        self.closed = last
        for wake, count in self._wakers.copy().items():
            if self._has(count):
                wake()

    def wait(self, count: float = math.inf, timeout: float = math.inf) -> None:
        """Wait until there are `count` items, or no more will come, or `timeout` seconds have passed."""
        deadline = time.monotonic() + timeout
        signal: queue.SimpleQueue[None] = queue.SimpleQueue()
        with self._waking(lambda: signal.put(None), count):
            while not self._has(count) and (left := deadline - time.monotonic()) > 0:
                with contextlib.suppress(queue.Empty):
                    signal.get(timeout=min(left, _SIGNAL_SECONDS))

    async def wait_async(self, count: float) -> None:
        loop, signal = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # its loop has closed
                loop.call_soon_threadsafe(signal.set)

        with self._waking(wake, count):
            while not self._has(count):
                await signal.wait()
                signal.clear()

    def follow(self) -> Iterator[Item]:
        """Every item, as it arrives."""
        for index in itertools.count():
            self.wait(index + 1)
            if index >= len(self.items):
                return
            yield self.items[index]

    def _has(self, count: float) -> bool:
        return self.closed or len(self.items) >= count

    @contextlib.contextmanager
    def _waking(self, wake: Callable[[], object], count: float) -> Iterator[None]:
        self._wakers[wake] = count
        try:
            yield
        finally:
            del self._wakers[wake]
