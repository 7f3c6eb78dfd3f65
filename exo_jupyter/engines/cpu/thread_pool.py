"""The threads of one engine."""

import threading
import weakref
from queue import SimpleQueue

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.cpu.all_reduce import AllReduces
from exo_jupyter.engines.cpu.native import Kernels
from exo_jupyter.engines.cpu.records import COUNTERS, LINE_BYTES, KernelStep, address, words

# The arguments of a run, and the owners of the memory that they point to.
_Job = tuple[tuple[int, int, int, int], object]


class ThreadPool:
    """The calling thread and `size - 1` helpers, which sleep if the next run is long in coming."""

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
