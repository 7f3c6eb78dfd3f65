"""A rank's progress, time and memory, which its heartbeats report to the Manager."""

import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

from exo_jupyter.protocol.messages.rank import Heartbeat


@dataclass
class Timing:
    seconds: float = 0.0


class Vitals:
    """The counters behind a heartbeat. The main thread writes them, and the heartbeat's thread reads."""

    def __init__(self) -> None:
        self.longest_silence: Callable[[], tuple[int, float]] = lambda: (0, 0.0)  # a peer, and seconds
        self.text_worker: Callable[[], int | None] = lambda: None  # its pid
        self.device_memory: Callable[[], tuple[int, int]] = lambda: (0, 0)  # the engine's, once it is loaded
        self._peak_memory = 0
        self.warm = False  # whether the warm-up is over
        self.requests: tuple[int, ...] = ()
        self._waiting_since: float | None = None
        self._wait_seconds = self._held_up_seconds = 0.0
        self.progress = 0
        self.busy = False
        self.held_up = False  # by another rank of a tensor split, which is then the one to blame for a stall
        self.expecting = False
        self.steps = 0
        self.cache_bytes = self.draft_cache_bytes = 0
        self._compute_seconds = 0.0
        self._process = psutil.Process()

    @contextmanager
    def working(self, requests: tuple[int, ...] = ()) -> Iterator[None]:
        """Mark the rank as busy: time inside this block without progress counts as its stall."""
        self.busy, self.requests = True, requests
        try:
            yield
        finally:
            self.busy = False
            self.progress += 1

    @contextmanager
    def computing(self, requests: tuple[int, ...]) -> Iterator[Timing]:
        """Time a step. From its end the rank counts as waiting, until it computes again or rests."""
        self._stop_waiting()
        timing, began, self._held_up_seconds = Timing(), time.perf_counter(), 0.0
        with self.working(requests):
            yield timing
        self._waiting_since = time.perf_counter()
        timing.seconds = self._waiting_since - began
        self._compute_seconds += timing.seconds - self._held_up_seconds
        self._wait_seconds += self._held_up_seconds

    def go_on(self, waited: float) -> None:
        """Note that the other ranks no longer hold this one up."""
        self.held_up = False
        self._held_up_seconds += waited

    def rest(self) -> None:
        """Note that no request is running. The first was the warm-up, whose times are left out."""
        self._stop_waiting()
        if not self.warm:
            self.warm, self._compute_seconds, self._wait_seconds = True, 0.0, 0.0

    def _stop_waiting(self) -> None:
        if self._waiting_since is not None:
            self._wait_seconds += time.perf_counter() - self._waiting_since
            self._waiting_since = None

    def heartbeat(self) -> Heartbeat:
        # A GPU's buffers need not show in the resident size.
        on_device, device_peak = self.device_memory()
        worker = resident_bytes(self.text_worker())
        memory = max(self._process.memory_info().rss, on_device) + worker
        own_peak = max(_peak_resident_bytes(), device_peak)
        self._peak_memory = max(self._peak_memory, memory, own_peak + worker)
        unheard_rank, unheard_seconds = self.longest_silence()
        return Heartbeat(
            progress=self.progress,
            busy=self.busy and not self.held_up,
            expecting=self.expecting or (self.busy and self.held_up),
            requests=self.requests,
            unheard_rank=unheard_rank,
            unheard_seconds=unheard_seconds,
            wait_seconds=self._wait_seconds if self.warm else 0.0,
            steps=self.steps,
            compute_seconds=self._compute_seconds if self.warm else 0.0,
            cache_bytes=self.cache_bytes + self.draft_cache_bytes,
            memory=memory,
            peak_memory=self._peak_memory,
        )


def resident_bytes(pid: int | None) -> int:
    """The memory of a process, or 0 if there is none."""
    try:
        return int(psutil.Process(pid).memory_info().rss) if pid else 0
    except psutil.Error:
        return 0


def _peak_resident_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
