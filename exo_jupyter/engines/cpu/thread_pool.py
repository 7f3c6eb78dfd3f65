"""Runs the kernels on an engine's threads, and completes the all-reduces that they leave to Python."""

import threading
import weakref
from itertools import count
from queue import SimpleQueue

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.base import Peers
from exo_jupyter.engines.cpu.native import Kernels
from exo_jupyter.engines.cpu.records import (
    COUNTERS,
    DONE,
    NUMBER,
    Exchange,
    KernelStep,
    address,
    packed,
    words,
)
from exo_jupyter.protocol.arrays import Floats

# The addresses of a run's operations, step and counters, and the owners of all the memory that it uses.
_Job = tuple[tuple[int, int, int], object]


class AllReduces:
    """The all-reduces of one pass. They sum `values`, the columns of its table that every SUM names.

    Attributes:
        exchange: The address of the kernels' Exchange, or 0 if they must leave each sum to `complete`.
    """

    def __init__(self, peers: Peers, values: Floats) -> None:
        self._peers, self._values = peers, values
        self._prepared = prepared = peers.prepare(values.shape)
        self.exchange = 0
        if prepared:
            arrays = address(prepared.requests), address(prepared.state), address(prepared.terms)
            sizes = len(prepared.requests), peers.rank, peers.size
            self._record = packed([Exchange._make([prepared.start, prepared.test, *arrays, *sizes])])
            self.exchange = address(self._record)

    def complete(self) -> None:
        """Finish the all-reduce that the kernels have given up on."""
        if self._prepared:
            self._peers.finish(self._prepared, self._values)
        else:
            self._peers.all_reduce(self._values)


class ThreadPool:
    """The calling thread and `size - 1` helpers, which sleep between distant runs.

    Attributes:
        numbers: For the stretches of all its runs.
        begun: The number of the last one that thread 0 has begun.
    """

    def __init__(self, kernels: Kernels, size: int) -> None:
        self.kernels, self.size = kernels, size
        self.numbers, self.begun = count(1), words([(0,)])
        self.inboxes: list[SimpleQueue[_Job | None]] = [SimpleQueue() for _ in range(size - 1)]
        for thread, inbox in enumerate(self.inboxes, 1):
            arguments = (kernels, inbox, thread, size)
            threading.Thread(target=_help, args=arguments, name=f"cpu-engine-{thread}", daemon=True).start()
            weakref.finalize(self, inbox.put, None)


class Run:
    """Some operations on their way through a pool's threads, in one stretch or in several.

    `owners` holds all that the addresses point to. Helpers keep it alive, because one may arrive after the
    run has ended, or go on after an interrupt has taken the caller away. A slice's operations need `sums`.
    """

    def __init__(
        self,
        pool: ThreadPool,
        operations: NDArray[np.void],
        step: KernelStep,
        owners: object,
        sums: AllReduces | None = None,
    ) -> None:
        self._pool, self._count, self._sums = pool, len(operations), sums
        self._progress = progress = words([(0, 0, 0)])
        self._counters = counters = words([(0,)]) * (len(operations) * COUNTERS)
        record = words([step._replace(progress=address(progress), begun=address(pool.begun))])
        self._addresses = address(operations), address(record), address(counters)
        self._job = self._addresses, (operations, record, counters, progress, pool.begun, owners)

    def until(self, stop: int) -> None:
        """Go on until so many operations are done. The caller may then change the table, or do other runs."""
        pool, progress, (operations, step, counters) = self._pool, self._progress, self._addresses
        if progress[DONE] >= stop:
            return
        progress[NUMBER] = next(pool.numbers)
        for inbox in pool.inboxes:  # for those who have left since the last stretch
            inbox.put(self._job)
        pool.kernels.run(operations, stop, step, counters, 0, pool.size)
        while progress[DONE] < stop:
            assert self._sums
            self._sums.complete()
            self._counters[progress[DONE] * COUNTERS] = 1
            pool.kernels.run(operations, stop, step, counters, 0, pool.size)

    def finish(self) -> None:
        self.until(self._count)


def _help(kernels: Kernels, inbox: SimpleQueue[_Job | None], thread: int, threads: int) -> None:
    while job := inbox.get():
        if inbox.empty():  # or else that stretch is over
            operations, step, counters = job[0]
            kernels.run(operations, 0, step, counters, thread, threads)
        del job  # or its memory would be held until the next run
