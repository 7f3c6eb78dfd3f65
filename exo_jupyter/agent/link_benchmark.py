"""Times the network between two hosts: one listens for a moment, and the other connects."""

import contextlib
import secrets
import selectors
import socket
import statistics
import threading
import time

from exo_jupyter.protocol.errors import LoadError, cause_of
from exo_jupyter.protocol.messages.agent import LinkSpeed, Listen, Listening, TimeLink

_PATIENCE, _QUICK_PATIENCE = 3.0, 1.5  # seconds; TCP sends a lost first packet again after 1
_OPEN_SECONDS = 2 * _PATIENCE
_MOST_CALLERS = 64  # that have yet to send a whole token; the oldest makes way
_PINGS, _PING_SECONDS, _QUICK_PING_SECONDS = 21, 0.3, 0.05
_FLOOD_SECONDS = 0.3
_BLOCK_BYTES = 2**18
_PING, _FLOOD = b"p", b"f"


def listen(request: Listen) -> Listening:
    """Open a port for `time_link`. It closes once a caller has sent the token, or after a few seconds."""
    try:
        listener = socket.create_server((request.address, 0))
    except OSError as error:
        raise LoadError(f"cannot listen at {request.address} ({error.strerror})") from None
    listening = Listening(request.address, listener.getsockname()[1], secrets.token_bytes(16))
    threading.Thread(target=_serve, args=(listener, listening.token), daemon=True).start()
    return listening


def time_link(request: TimeLink) -> LinkSpeed:
    peer, quick = request.peer, request.quick
    patience = _QUICK_PATIENCE if quick else _PATIENCE
    try:
        with socket.create_connection((peer.address, peer.port), patience, (request.address, 0)) as link:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.sendall(peer.token)
            if quick:
                return LinkSpeed(_round_trip(link, _QUICK_PING_SECONDS), 0.0)
            return LinkSpeed(_round_trip(link, _PING_SECONDS), _bandwidth(link))
    except OSError as error:
        raise LoadError(f"cannot reach {peer.address} ({cause_of(error)})") from None


def _serve(listener: socket.socket, token: bytes) -> None:
    with contextlib.suppress(OSError):  # the other end closes once it has measured enough, and reports
        with listener:
            link = _admit(listener, token)
        link.settimeout(_PATIENCE)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with link, link.makefile("rb") as incoming:
            while (asked := incoming.read(1)) == _PING:
                link.sendall(_PING)
            block = secrets.token_bytes(_BLOCK_BYTES)  # a VPN may compress
            while asked == _FLOOD:
                link.sendall(block)


def _admit(listener: socket.socket, token: bytes) -> socket.socket:
    """The caller that sends `token`. All are heard at once, so that a silent stranger delays nobody."""
    deadline = time.monotonic() + _OPEN_SECONDS
    callers: dict[socket.socket, bytes] = {}  # with what each has sent, the oldest first
    listener.setblocking(False)
    try:
        while (left := deadline - time.monotonic()) > 0:
            ready = _readable([listener, *callers], left)
            for caller in [each for each in callers if each in ready]:
                piece = b""
                with contextlib.suppress(OSError):
                    piece = caller.recv(len(token) - len(callers[caller]))
                callers[caller] += piece
                if piece and len(callers[caller]) < len(token):
                    continue
                if secrets.compare_digest(callers.pop(caller), token):
                    return caller
                caller.close()
            if listener in ready:
                with contextlib.suppress(BlockingIOError, ConnectionError):  # it has hung up already
                    callers[listener.accept()[0]] = b""
            if len(callers) > _MOST_CALLERS:
                del callers[oldest := next(iter(callers))]
                oldest.close()
        raise TimeoutError
    finally:
        for caller in callers:
            caller.close()


def _readable(sockets: list[socket.socket], seconds: float) -> set[object]:
    with selectors.DefaultSelector() as selector:
        for each in sockets:
            selector.register(each, selectors.EVENT_READ)
        return {key.fileobj for key, _ in selector.select(seconds)}


def _round_trip(link: socket.socket, seconds: float) -> float:
    link.sendall(_PING)  # not timed: its answer waits for the token to be checked, and a radio to wake
    _receive(link)
    trips: list[float] = []
    while len(trips) < _PINGS and sum(trips) < seconds:
        began = time.perf_counter()
        link.sendall(_PING)
        _receive(link)
        trips.append(time.perf_counter() - began)
    return statistics.median(trips)


def _bandwidth(link: socket.socket) -> float:
    """Counted where it arrives: a sender would count what only reached its own buffers."""
    link.sendall(_FLOOD)
    _receive(link)
    began, count = time.perf_counter(), 0
    while True:
        count += _receive(link)
        if (elapsed := time.perf_counter() - began) >= _FLOOD_SECONDS:
            return count / elapsed


def _receive(link: socket.socket) -> int:
    if not (data := link.recv(_BLOCK_BYTES)):
        raise ConnectionError("the connection closed")
    return len(data)
