"""A rank's connection to its Manager."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
import zmq

from exo_jupyter.protocol.llm.interventions import HookCode
from exo_jupyter.protocol.messages.rank import (
    Attempting,
    Hooks,
    ManagerCommand,
    Noted,
    Rendezvous,
    Report,
    ReportBody,
    WantHooks,
)
from exo_jupyter.protocol.timeouts import timeouts
from exo_jupyter.protocol.wire import encode
from exo_jupyter.rank.runtime.vitals import Vitals

Expected = TypeVar("Expected")
_FLUSH_MILLISECONDS = 2000
_READABLE = int(zmq.POLLIN)  # as a flag, it would take longer than the poll itself


class ManagerLink:
    """Carries the Manager's messages to a rank, and the rank's reports and heartbeats back."""

    def __init__(self, rendezvous: Rendezvous, rank: int) -> None:
        self._rendezvous = rendezvous
        self._rank = rank
        self._context = zmq.Context()
        self._socket = self._open(self._context)
        self._socket.sndhwm = 100  # reports: a Manager that is frozen holds the rank up, and never bloats it
        self._socket.connect(rendezvous.address)
        self._decoder: msgspec.msgpack.Decoder[ManagerCommand] = msgspec.msgpack.Decoder(ManagerCommand)
        self._deferred: deque[ManagerCommand] = deque()

    def send(self, body: ReportBody) -> None:
        self._socket.send(encode(Report(self._rank, body)))

    def receive(self) -> ManagerCommand:
        return self._deferred.popleft() if self._deferred else self._decoder.decode(self._socket.recv())

    def poll(self) -> ManagerCommand | None:
        return self.receive() if self._deferred or int(self._socket.get(zmq.EVENTS)) & _READABLE else None

    def wait(self, others: Sequence[tuple[Any, int]], seconds: float) -> None:
        """Return when there is a message to `poll`, when another socket is ready, or after `seconds`."""
        if not self._deferred:
            milliseconds = math.ceil(seconds * 1000) if seconds < math.inf else -1
            zmq.zmq_poll([(self._socket, zmq.POLLIN), *others], milliseconds)

    def fetch_hooks(self, request: int) -> tuple[HookCode, ...]:
        return self._ask(WantHooks(request), Hooks).codes

    def tell_of_attempt(self, request: int | None) -> None:
        """Returns once the Manager knows, since the very next command may end this process."""
        self._ask(Attempting(request), Noted)

    def send_heartbeats(self, vitals: Vitals, is_owned: Callable[[], bool]) -> None:
        """Return when the Manager or the rank's owner is gone.

        Call it on a thread of its own, so that heartbeats go on during any step. It has its own socket, since
        a ZeroMQ socket belongs to one thread.
        """
        socket = self._open(zmq.Context())
        manager_gone = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
        try:
            socket.connect(self._rendezvous.address)
            while is_owned():
                socket.send(encode(Report(self._rank, vitals.heartbeat())))
                if manager_gone.poll(int(timeouts().heartbeat * 1000)):
                    return
        finally:  # or the garbage collector may end their context first, and wait for them for ever
            socket.disable_monitor()
            for each in (manager_gone, socket):
                each.close(linger=0)

    def close(self) -> None:
        """Wait until what was sent has left."""
        self._socket.close(linger=_FLUSH_MILLISECONDS)
        self._context.term()

    def _ask(self, question: ReportBody, expected: type[Expected]) -> Expected:
        self.send(question)
        while not isinstance(message := self._decoder.decode(self._socket.recv()), expected):
            self._deferred.append(message)
        return message

    def _open(self, context: zmq.SyncContext) -> zmq.SyncSocket:
        socket = context.socket(zmq.DEALER)
        socket.curve_serverkey = self._rendezvous.manager_key
        socket.curve_publickey = self._rendezvous.public_key
        socket.curve_secretkey = self._rendezvous.secret_key
        socket.sndhwm = socket.rcvhwm = 0  # never block and never drop: requests' own limits bound the queues
        return socket
