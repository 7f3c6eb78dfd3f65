"""The control socket is the Manager's end of the connections from one job's ranks."""

import asyncio
from collections.abc import Callable

import msgspec
import zmq
import zmq.utils.z85
from zmq.utils.monitor import parse_monitor_message

from exo_jupyter.cluster.curve_gate import admit, open_gate
from exo_jupyter.protocol.messages.rank import Hello, ManagerCommand, Rendezvous, Report
from exo_jupyter.protocol.wire import encode

_MOST_AT_ONCE = 200  # messages, before other work on the event loop gets its turn


class ControlSocket:
    """Carries commands to the ranks and their reports back, encrypted with this job's own keys."""

    def __init__(
        self, address: str, on_report: Callable[[Report], None], on_disconnect: Callable[[int], None]
    ) -> None:
        self._on_report = on_report
        self._on_disconnect = on_disconnect
        self._decoder = msgspec.msgpack.Decoder(Report)
        self._routes: dict[int, bytes] = {}  # by rank
        self._ranks: dict[int, int] = {}  # by the descriptor of its connection
        self._loop = asyncio.get_running_loop()
        self._context = zmq.Context()  # its own, since a context has one authenticator
        self._gate = open_gate(self._context)
        self._socket = self._context.socket(zmq.ROUTER)
        manager_key, self._socket.curve_secretkey = zmq.curve_keypair()
        self._socket.curve_server = True
        self._socket.zap_domain = b"ranks"
        self._socket.sndhwm = self._socket.rcvhwm = 0
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._socket.bind(address)
        bound = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        public_key, secret_key = zmq.curve_keypair()
        self.rendezvous = Rendezvous(
            address=bound, manager_key=manager_key, public_key=public_key, secret_key=secret_key
        )
        # Reports come before disconnections, so that a rank's last word is heard first.
        self._handlers = {self._gate: self._admit, self._socket: self._hear, self._monitor: self._note_loss}
        for socket in self._handlers:
            self._loop.add_reader(socket.fileno(), self._drain)
        self._loop.call_soon(self._drain)

    def send(self, rank: int, command: ManagerCommand) -> None:
        self._socket.send_multipart([self._routes[rank], encode(command)])
        self._loop.call_soon(self._drain)  # sending can swallow the signal that something has arrived

    def close(self) -> None:
        for socket in self._handlers:
            self._loop.remove_reader(socket.fileno())
        self._handlers = {}
        self._socket.disable_monitor()
        self._context.destroy(linger=0)

    def _drain(self) -> None:
        """Read every socket until it is empty, since a ZeroMQ descriptor signals only a change."""
        for _ in range(_MOST_AT_ONCE):
            ready = next(
                (socket for socket in self._handlers if int(socket.get(zmq.EVENTS)) & zmq.POLLIN), None
            )
            if ready is None:
                return
            self._handlers[ready]()
        self._loop.call_soon(self._drain)

    def _admit(self) -> None:
        admit(self._gate, zmq.utils.z85.decode(self.rendezvous.public_key))

    def _hear(self) -> None:
        route, data = self._socket.recv_multipart(copy=False)
        report = self._decoder.decode(data.buffer)
        if isinstance(report.body, Hello):
            self._routes[report.rank] = route.bytes
            self._ranks[int(data.get(zmq.SRCFD))] = report.rank
        self._on_report(report)

    def _note_loss(self) -> None:
        descriptor = parse_monitor_message(self._monitor.recv_multipart())["value"]
        if (rank := self._ranks.pop(descriptor, None)) is not None:
            self._on_disconnect(rank)
