"""Makes the connections of the `encrypted` transport: Unix sockets within a host, TLS between hosts.

Every rank has the launch's certificate and its key, shows the one, and accepts no other. A rank listens only
until its peers have connected.
"""

import contextlib
import queue
import select
import socket
import ssl
import struct
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.transports import Endpoint, Place

_INTRODUCTION = struct.Struct("!HH")  # the rank that speaks, and the one that it means to reach
_HANDSHAKE_SECONDS = 10
_RETRY_SECONDS = 0.5
_POLL_SECONDS = 0.005
_BACKLOG = 512
_LOCAL_BUFFER_BYTES = 2**21  # macOS gives a Unix socket 8 KiB


class Connector:
    """Connects a rank to its peers. Once made it listens at `endpoint`. `scratch` is private to the user."""

    def __init__(self, rank: int, places: Sequence[Place], credentials: bytes, scratch: Path) -> None:
        self._rank, self._places = rank, places
        self._listeners: list[socket.socket] = []
        self._made: queue.SimpleQueue[tuple[int, socket.socket]] = queue.SimpleQueue()
        own, path, port = places[rank], "", 0
        callers = {place.host for place in places[rank + 1 :]}  # a rank calls those before it
        if own.host in callers:
            path = str(scratch / f"rank-{rank}")
            self._listeners.append(socket.create_server(path, family=socket.AF_UNIX, backlog=_BACKLOG))
        if callers - {own.host}:
            try:
                self._listeners.append(socket.create_server((own.address, 0), backlog=_BACKLOG))
            except OSError as error:
                raise LoadError(
                    f"It cannot listen at {own.address} ({error.strerror}). Choose a network with interface=."
                ) from None
            port = self._listeners[-1].getsockname()[1]
        if any(place.host != own.host for place in places):
            self._server = _context(ssl.PROTOCOL_TLS_SERVER, credentials, scratch)
            self._client = _context(ssl.PROTOCOL_TLS_CLIENT, credentials, scratch)
        self.endpoint = Endpoint(path, port)

    def connect(
        self, peers: Sequence[int], endpoints: Sequence[Endpoint]
    ) -> Iterator[tuple[int, socket.socket]]:
        """Each connection as it is made. Each has a thread, so that neither a stranger nor a peer that cannot
        be reached holds up the others. It has no time limit: the Manager notices a peer that stays silent."""
        for peer in peers:
            if peer < self._rank:
                threading.Thread(target=self._call, args=(peer, endpoints[peer]), daemon=True).start()
        missing = set(peers)
        while missing:
            for listener in select.select(self._listeners, [], [], _POLL_SECONDS)[0]:
                listener.setblocking(False)
                with contextlib.suppress(OSError):  # the caller has left again
                    threading.Thread(target=self._admit, args=(listener.accept()[0],), daemon=True).start()
            while not self._made.empty():
                peer, connected = self._made.get()
                if peer in missing:
                    missing.remove(peer)
                    yield peer, connected
        for listener in self._listeners:
            listener.close()

    def _call(self, peer: int, endpoint: Endpoint) -> None:
        own, far, told = self._places[self._rank], self._places[peer], False
        near = own.host == far.host
        while True:
            link = socket.socket(socket.AF_UNIX if near else socket.AF_INET)
            try:
                _tune(link)
                if near:
                    link.connect(endpoint.path)
                else:
                    link.bind((own.address, 0))
                    link.connect((far.address, endpoint.port))
                    link = self._client.wrap_socket(link)
                link.sendall(_INTRODUCTION.pack(self._rank, peer))
                if self._introduced(link) != peer:
                    raise ConnectionError("another rank answered")
            except OSError as error:
                link.close()
                if not told:
                    told = True
                    print(f"Rank {peer} cannot be reached at {far.address}: {error}", file=sys.stderr)
                time.sleep(_RETRY_SECONDS)
            else:
                self._made.put((peer, link))
                return

    def _admit(self, link: socket.socket) -> None:
        try:
            _tune(link)
            if link.family != socket.AF_UNIX:
                link = self._server.wrap_socket(link, server_side=True)
            peer = self._introduced(link)
            link.sendall(_INTRODUCTION.pack(self._rank, peer))
        except OSError:
            link.close()
        else:
            self._made.put((peer, link))

    def _introduced(self, link: socket.socket) -> int:
        """The rank at the other end. All share a certificate, so this is what stops crossed connections."""
        said = b""
        while len(said) < _INTRODUCTION.size and (piece := link.recv(_INTRODUCTION.size - len(said))):
            said += piece
        if len(said) < _INTRODUCTION.size or _INTRODUCTION.unpack(said)[1] != self._rank:
            raise ConnectionError("it did not ask for this rank")
        return int(_INTRODUCTION.unpack(said)[0])


def _tune(link: socket.socket) -> None:
    link.settimeout(_HANDSHAKE_SECONDS)
    if link.family == socket.AF_UNIX:
        for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            link.setsockopt(socket.SOL_SOCKET, option, _LOCAL_BUFFER_BYTES)
    else:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _context(side: int, credentials: bytes, scratch: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    with tempfile.NamedTemporaryFile(dir=scratch) as file:  # ssl takes a key only from a file
        file.write(credentials)
        file.flush()
        context.load_cert_chain(file.name)
        context.load_verify_locations(file.name)
    if side == ssl.PROTOCOL_TLS_SERVER:
        context.num_tickets = 0
    return context
