"""The `encrypted` transport: framed messages on one connection to each peer, which `connecting` makes."""

import errno
import selectors
import socket
import ssl
import struct
import sys
from collections import deque
from collections.abc import Iterator, Sequence

from exo_jupyter.rank.distributed.transports.base import Channel, Payload, Transport

_HEADER = struct.Struct("!BQ")  # the channel, and the number of bytes that follow
_GOODBYE = 255  # in place of a channel
_JOINED_BYTES = 2**16  # up to here, copying a message behind its header costs less than a second packet
_LONGEST_SLEEP = 0.05  # whatever arrives ends a sleep, unless the pump's thread takes it first
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class _Connection:
    """What is on its way to and from one peer."""

    def __init__(self, peer: int) -> None:
        self.peer = peer
        self.socket: socket.socket | None = None  # None until it is made, and again once it has ended
        self.outgoing: deque[memoryview] = deque()
        self.events = selectors.EVENT_READ
        self.said_goodbye = False
        self.channel: int | None = None  # of the message that is coming in; None while its header is
        self._incoming, self._filled = bytearray(_HEADER.size), 0

    def queue(self, channel: int, data: Payload) -> None:
        header = _HEADER.pack(channel, len(data))
        parts = [header + data] if len(data) <= _JOINED_BYTES else [header, data]
        self.outgoing += map(memoryview, parts)

    def write(self) -> None:
        """Until all has left, or one of _NOT_NOW is raised."""
        while self.socket and self.outgoing:
            if rest := self.outgoing[0][self.socket.send(self.outgoing[0]) :]:
                self.outgoing[0] = rest
            else:
                self.outgoing.popleft()

    def read(self) -> Iterator[tuple[int, bytearray]]:
        """Until one of _NOT_NOW is raised. TLS may hold bytes back that no `select` would show."""
        while self.socket:
            if self._filled < len(self._incoming):
                if not (count := self.socket.recv_into(memoryview(self._incoming)[self._filled :])):
                    raise ConnectionError("it was closed")
                self._filled += count
            elif self.channel is None:
                self.channel, length = _HEADER.unpack(self._incoming)
                self._incoming, self._filled = bytearray(length), 0
            else:
                message = self.channel, self._incoming
                self.channel, self._incoming, self._filled = None, bytearray(_HEADER.size), 0
                yield message


class SocketTransport(Transport):
    """Sends over sockets. A peer counts as silent from the start, so one that never connects is noticed."""

    def __init__(self, rank: int, size: int, peers: Sequence[int]) -> None:
        self._connections = {peer: _Connection(peer) for peer in peers}
        self._selector = selectors.DefaultSelector()
        super().__init__(rank, size, peers)

    def attach(self, peer: int, connected: socket.socket) -> None:
        connected.setblocking(False)
        with self._lock:
            connection = self._connections[peer]
            connection.socket = connected
            self._selector.register(connected, connection.events, connection)
            self._write(connection)

    @property
    def sending(self) -> bool:
        return any(connection.outgoing for connection in self._connections.values())

    @property
    def _receiving(self) -> bool:
        return any(connection.channel is not None for connection in self._connections.values())

    def _send(self, peer: int, channel: Channel, data: Payload) -> None:
        connection = self._connections[peer]
        connection.queue(channel, data)
        self._write(connection)

    def _advance(self) -> None:
        for key, events in self._selector.select(0):
            if events & selectors.EVENT_READ:
                self._read(key.data)
            if events & selectors.EVENT_WRITE:
                self._write(key.data)

    def _sleep(self, seconds: float) -> None:
        self._selector.select(min(seconds, _LONGEST_SLEEP))

    def _close(self) -> None:
        """A socket that is closed with a ping unread is reset, which may discard what it sent last."""
        connections = self._connections.values()
        for connection in connections:
            connection.queue(_GOODBYE, b"")
            self._write(connection)
        while any(each.socket and (each.outgoing or not each.said_goodbye) for each in connections):
            self._sleep(_LONGEST_SLEEP)
            self._advance()
        for connection in connections:
            self._end(connection)
        self._selector.close()

    def _read(self, connection: _Connection) -> None:
        try:
            for channel, data in connection.read():
                if channel == _GOODBYE:
                    connection.said_goodbye = True
                else:
                    self._deliver(connection.peer, channel, data)
        except _NOT_NOW:
            self._hear(connection.peer)  # also for a part of a message: on a slow link, pings wait behind it
        except OSError as error:
            self._end(connection, error)

    def _write(self, connection: _Connection) -> None:
        try:
            connection.write()
        except _NOT_NOW:
            pass
        except OSError as error:
            if error.errno != errno.ENOBUFS:  # with which macOS may also mean "not now"
                self._end(connection, error)
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if connection.outgoing else 0)
        if connection.socket and events != connection.events:
            connection.events = events
            self._selector.modify(connection.socket, events, connection)

    def _end(self, connection: _Connection, error: OSError | None = None) -> None:
        """It is never made again, since what was in flight is lost."""
        if connection.socket:
            self._selector.unregister(connection.socket)
            connection.socket.close()
            connection.socket = None
            if error and not connection.said_goodbye:
                print(f"The connection to rank {connection.peer} has ended: {error}", file=sys.stderr)
