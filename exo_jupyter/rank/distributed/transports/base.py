"""The interface under the pipeline and the tensor split: ordered messages between pairs of ranks."""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum

from exo_jupyter.engines.base import PreparedSum
from exo_jupyter.protocol.model_spec import Strategy
from exo_jupyter.protocol.timeouts import timeouts

Payload = bytes | memoryview

SPIN_SECONDS = 0.0002  # a wait does not sleep before this: waking costs about 0.1 ms in a virtual machine
PING_SECONDS = timeouts().heartbeat
_PUMP_SECONDS = 0.002
_DUE_SHARE, _DUE_SECONDS = 0.15, 0.002  # how near to the last wait's length a message is due, at most


class Channel(IntEnum):
    """Keeps kinds of message apart. Each keeps its order within a channel."""

    MESSAGE = 0
    SUM = 1
    PING = 2


def peers_of(rank: int, size: int, strategy: Strategy) -> list[int]:
    """The ranks that `rank` talks to: its neighbours in a pipeline's ring, or all in a tensor split."""
    others = range(size) if strategy == "tensor" else ((rank - 1) % size, (rank + 1) % size)
    return sorted(set(others) - {rank})


class Transport(ABC):
    """Carries messages between this rank and its peers. Only `wait`, `pause` and `close` wait.

    A thread of its own pings the peers, since the Manager may well hear two ranks that no longer reach each
    other. A lost peer raises nothing here: it falls silent, and the Manager ends the job.
    """

    def __init__(self, rank: int, size: int, peers: Sequence[int]) -> None:
        """A subclass calls this last, as it starts the thread."""
        self.rank, self.size = rank, size
        self._lock = threading.Lock()  # held around `_send` and `_advance`
        self._arrived: defaultdict[tuple[int, int], deque[bytearray]] = defaultdict(deque)
        self._unheard = dict.fromkeys(peers, 0.0)  # seconds
        self._computing = threading.Event()
        self._closing = False
        self._last_wait = 0.0  # seconds
        threading.Thread(target=self._pump, name="transport", daemon=True).start()

    def send(self, peer: int, data: Payload, channel: Channel = Channel.MESSAGE) -> None:
        """Begin to send. `data` must stay as it is while `sending`."""
        with self._lock:
            self._send(peer, channel, data)

    def poll(self, peer: int, channel: Channel = Channel.MESSAGE) -> bytearray | None:
        """The next message from `peer`, if all of it has come."""
        with self._lock:
            arrived = self._arrived[peer, channel]
            if not arrived:
                self._advance()
            return arrived.popleft() if arrived else None

    def flush(self) -> bool:
        """Move what can be moved now, and return whether everything has left."""
        with self._lock:
            if self.sending:
                self._advance()
            return not self.sending

    def wait(self, peer: int, waited: float) -> bytearray | None:
        """`pause`, and `poll`. Steps come at a steady pace, so it stays awake when the next one is due."""
        began, margin = time.perf_counter() - waited, min(_DUE_SHARE * self._last_wait, _DUE_SECONDS)
        if abs(waited - self._last_wait) > margin:
            self.pause(waited)
            data = self.poll(peer)
        else:
            until = began + self._last_wait + margin
            while (data := self.poll(peer)) is None and time.perf_counter() < until:
                os.sched_yield()  # ranks may share a core
        if data is not None and waited > SPIN_SECONDS:  # else it came on the heels of another
            self._last_wait = time.perf_counter() - began
        return data

    def pause(self, waited: float) -> None:
        """Sleep for a hundredth of the wait so far: a busy rank answers at once, and an idle one is cheap."""
        if waited > SPIN_SECONDS:
            self._sleep(waited / 100)

    @contextmanager
    def moving(self, large: bool) -> Iterator[None]:
        """Keep transfers going during a computation: a large message moves only while both ends tend it.

        Small messages leave at once, so decoding is spared the second thread unless a transfer is under way.
        """
        if large or self.sending or self._receiving:
            self._computing.set()
        try:
            yield
        finally:
            self._computing.clear()

    def longest_silence(self) -> tuple[int, float]:
        """The peer that has gone unheard for longest, and for how many seconds."""
        return max(self._unheard.items(), key=lambda item: item[1])

    def prepare_sum(self, shape: tuple[int, ...]) -> PreparedSum | None:
        """An all-reduce for native code to repeat, if this transport has one."""
        return None

    def close(self) -> None:
        """Return once all that was sent has arrived, and the peers have closed too."""
        with self._lock:
            self._closing = True
        self._close()

    @property
    @abstractmethod
    def sending(self) -> bool:
        """Whether a message is still on its way out, and needs `poll` or `flush` to be called."""

    @property
    @abstractmethod
    def _receiving(self) -> bool:
        """Whether a part of a message has come."""

    @abstractmethod
    def _send(self, peer: int, channel: Channel, data: Payload) -> None: ...

    @abstractmethod
    def _advance(self) -> None:
        """Move what can be moved without waiting. Call `_hear` for any sign of life, and `_deliver`."""

    @abstractmethod
    def _sleep(self, seconds: float) -> None:
        """For about that long at most."""

    @abstractmethod
    def _close(self) -> None: ...

    def _hear(self, peer: int) -> None:
        self._unheard[peer] = 0.0

    def _deliver(self, peer: int, channel: int, data: bytearray) -> None:
        if channel != Channel.PING:
            self._arrived[peer, channel].append(data)

    def _pump(self) -> None:
        pinged = time.monotonic()
        while True:
            if self._computing.wait(PING_SECONDS):
                time.sleep(_PUMP_SECONDS)
            with self._lock:
                if self._closing:
                    return
                if time.monotonic() - pinged >= PING_SECONDS:
                    pinged = time.monotonic()
                    for peer in self._unheard:
                        self._unheard[peer] += PING_SECONDS  # counted, so that time asleep is left out
                        self._send(peer, Channel.PING, b"")
                self._advance()
