"""Runs the kernels on an engine's threads, and completes the all-reduces that they leave to Python."""

import threading
import weakref
from queue import SimpleQueue

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.base import Peers
from exo_jupyter.engines.cpu.native import Kernels
from exo_jupyter.engines.cpu.records import COUNTERS, LINE_BYTES, Exchange, KernelStep, address, packed, words
from exo_jupyter.protocol.arrays import Floats

# The arguments of a run, and the owners of the memory that they point to.
_Job = tuple[tuple[int, int, int, int], object]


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
    """Runs operations on the calling thread and `size - 1` helpers, which sleep between distant runs."""

    def __init__(self, kernels: Kernels, size: int) -> None:
        self.size = size
        self._kernels = kernels
        self._runs, self._begun = 0, words([(0,)])
        self._inboxes: list[SimpleQueue[_Job | None]] = [SimpleQueue() for _ in range(size - 1)]
        for thread, inbox in enumerate(self._inboxes, 1):
            arguments = (kernels, inbox, thread, size)
            threading.Thread(target=_help, args=arguments, name=f"cpu-engine-{thread}", daemon=True).start()
            weakref.finalize(self, inbox.put, None)

    def run(
        self, operations: NDArray[np.void], step: KernelStep, owners: object, sums: AllReduces | None = None
    ) -> None:
        """Run `operations` in order. A slice's need `sums`.

        `owners` holds all that the addresses point to. Helpers keep it alive, because one may arrive
        after the run has ended, or go on after an interrupt has taken the caller away.
        """
        self._runs += 1
        record = words([step._replace(number=self._runs, begun=address(self._begun))])
        counters = words([(0,)]) * (len(operations) * COUNTERS)
        arguments = (address(operations), len(operations), address(record), address(counters))
        for inbox in self._inboxes:
            inbox.put((arguments, (operations, record, counters, self._begun, owners)))
        done = self._kernels.run(*arguments, 0, self.size)
        while done < len(operations):
            assert sums
            sums.complete()
            counters[done * COUNTERS] = 1
            rest = arguments[0] + done * operations.itemsize, len(operations) - done
            done += self._kernels.run(*rest, arguments[2], arguments[3] + done * LINE_BYTES, 0, self.size)


def _help(kernels: Kernels, inbox: SimpleQueue[_Job | None], thread: int, threads: int) -> None:
    while job := inbox.get():
        kernels.run(*job[0], thread, threads)
        del job  # or its memory would be held until the next run
