"""The `mpi` and `ucx` transports. Importing this module starts MPI, with whichever layer mpirun named.

Nothing here blocks inside MPI, which would spin.
"""

import ctypes
import time
from collections import deque
from functools import cache

import numpy as np
from mpi4py import MPI

from exo_jupyter.engines.base import PreparedSum
from exo_jupyter.protocol.model_spec import Strategy
from exo_jupyter.rank.distributed.transports.base import SPIN_SECONDS, Channel, Payload, Transport, peers_of

_LONGEST_SLEEP = 0.01  # nothing wakes a sleeper
_CHANNELS = tuple(map(int, Channel))  # as tags
_PREPARED_TAG = len(_CHANNELS)
_STATUS_INTS = 16  # more than an MPI_Status takes


class MpiTransport(Transport):
    def __init__(self, strategy: Strategy) -> None:
        self._world, self._status = MPI.COMM_WORLD, MPI.Status()
        self._outgoing: deque[tuple[MPI.Request, Payload]] = deque()
        self._incoming: dict[tuple[int, int], deque[tuple[MPI.Request, bytearray]]] = {}  # none is empty
        self._prepared: PreparedSum | None = None
        self._persistent: list[MPI.Prequest] = []  # its requests
        rank, size = self._world.Get_rank(), self._world.Get_size()
        super().__init__(rank, size, peers_of(rank, size, strategy))

    def prepare_sum(self, shape: tuple[int, ...]) -> PreparedSum | None:
        """Make persistent requests. Native code cannot take the lock, so MPI must allow pings beside it."""
        if MPI.Query_thread() != MPI.THREAD_MULTIPLE:
            return None
        if self._prepared and self._prepared.terms.shape[1:] == shape:
            return self._prepared
        for request in self._persistent:
            request.Free()
        world, terms, peers = self._world, np.zeros((self.size, *shape), np.float32), list(self._unheard)
        requests = self._persistent = [
            *(world.Recv_init([terms[peer], MPI.BYTE], peer, _PREPARED_TAG) for peer in peers),
            *(world.Send_init([terms[self.rank], MPI.BYTE], peer, _PREPARED_TAG) for peer in peers),
        ]
        handles = np.array([request.handle for request in requests], np.uintp)
        state = np.zeros(2 + _STATUS_INTS * len(handles), np.int32)

        def arrived() -> bool:
            if state[0]:
                raise MPI.Exception(int(state[0]))
            return MPI.Request.Testall(requests)

        start, test = _address("MPI_Startall"), _address("MPI_Testall")
        self._prepared = PreparedSum(start, test, handles, state, terms, arrived)
        return self._prepared

    @property
    def sending(self) -> bool:
        return bool(self._outgoing)

    @property
    def _receiving(self) -> bool:
        return bool(self._incoming)

    def _send(self, peer: int, channel: Channel, data: Payload) -> None:
        request = self._world.Isend([data, MPI.BYTE], peer, channel)
        if not request.Test():
            self._outgoing.append((request, data))

    def _advance(self) -> None:
        while self._outgoing and self._outgoing[0][0].Test():
            self._outgoing.popleft()
        for channel in _CHANNELS:  # not any tag, which would take a prepared sum's terms
            while (found := self._world.Improbe(MPI.ANY_SOURCE, channel, self._status)) is not None:
                peer, data = self._status.Get_source(), bytearray(self._status.Get_count(MPI.BYTE))
                self._hear(peer)
                request = found.Irecv([data, MPI.BYTE])
                self._incoming.setdefault((peer, channel), deque()).append((request, data))
        for source, parts in list(self._incoming.items()):
            while parts and parts[0][0].Test():
                self._deliver(*source, parts.popleft()[1])
            if not parts:
                del self._incoming[source]

    def _sleep(self, seconds: float) -> None:
        time.sleep(min(seconds, SPIN_SECONDS if self._outgoing or self._incoming else _LONGEST_SLEEP))

    def _close(self) -> None:
        MPI.Request.Waitall([request for request, _ in self._outgoing])
        MPI.Finalize()


@cache
def _address(function: str) -> int:
    """In whichever library mpi4py has loaded."""
    return ctypes.cast(getattr(ctypes.CDLL(MPI.__file__), function), ctypes.c_void_p).value or 0
