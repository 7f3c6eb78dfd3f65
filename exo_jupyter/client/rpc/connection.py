"""This process's connection to a Manager: its server's if it has one, else its own."""

import atexit
import contextlib
import contextvars
import itertools
import os
import queue
import socket
import threading
import warnings
from collections.abc import Callable, Container
from typing import BinaryIO, TypeVar

import msgspec

from exo_jupyter.client.rpc.inbox import Inbox
from exo_jupyter.client.rpc.introduction import introduction
from exo_jupyter.protocol.build import build
from exo_jupyter.protocol.errors import ExoError, Failure, RestartWarning
from exo_jupyter.protocol.llm.requests import Notice
from exo_jupyter.protocol.messages.client import (
    SOCKET_VARIABLE,
    Abandon,
    ManagerCall,
    ManagerReply,
    Question,
    Response,
    SetPaused,
)
from exo_jupyter.protocol.wire import frame, read_frame

_GREETING_SECONDS = 30
_CLOSE_SECONDS = 10
_MANAGER_GONE = Failure(
    "rank",
    "The Manager is gone, and its models with it: its server has stopped. Once that runs again, load the "
    "model again.",
)

Expected = TypeVar("Expected")
Receiver = Callable[[Response, bool], None]  # an answer, and whether it is the last


class Outbox(queue.SimpleQueue[bytes | None]):
    """The frames that wait for the writer's thread.

    `outbox << data` is `outbox.put(data)`, with no moment at which an interrupt can be raised: Python looks
    for signals after a call, but not after an operator, nor when a function returns.
    """

    __lshift__ = queue.SimpleQueue.put


class Call:
    """Steers a question until its last answer. It takes no lock, since the garbage collector may use it."""

    def __init__(self, number: int, unanswered: Container[int], outbox: Outbox) -> None:
        self._number, self._unanswered, self._outbox = number, unanswered, outbox

    def cancel(self) -> None:
        self._send(Abandon())

    def set_paused(self, paused: bool) -> None:
        self._send(SetPaused(paused))

    def _send(self, body: Abandon | SetPaused) -> None:
        if self._number in self._unanswered:
            self._outbox.put(frame(ManagerCall(self._number, body)))


class Connection:
    """Carries any number of calls to a Manager at once, and routes the answers to their callers.

    Only its own two threads touch the socket, so an interrupt can never cut a message in half.

    Attributes:
        is_embedded: Whether the Manager lives in this process.
        reopen: After `connect`, makes the one that takes its place after a fork or a server's restart.
    """

    def __init__(
        self,
        link: socket.socket,
        *,
        is_embedded: bool = False,
        server: str = "the server",
        reopen: Callable[[], "Connection"] | None = None,
    ) -> None:
        self.is_embedded, self.reopen = is_embedded, reopen
        self._socket = link
        self._pid = os.getpid()
        self._ids = itertools.count()
        self._receivers: dict[int, Receiver] = {}
        self._outbox = Outbox()
        self._closed = False
        incoming = self._greet(server)
        threading.Thread(target=self._read, args=(incoming,), name="exo-reader", daemon=True).start()
        threading.Thread(target=self._write, name="exo-writer", daemon=True).start()
        self.start(introduction(), lambda *_: None)

    @property
    def is_open(self) -> bool:
        return not self._closed and self._pid == os.getpid()  # a forked child has neither thread

    def start(self, question: Question, receiver: Receiver) -> Call:
        """Send `question`. `receiver` gets its answers, on the reader's thread."""
        if self._pid != os.getpid():
            raise RuntimeError("A model's handle cannot be used after a fork. Use threads instead.")
        number = next(self._ids)
        call, data = Call(number, self._receivers, self._outbox), frame(ManagerCall(number, question))
        self._receivers[number] = receiver
        try:
            self._outbox.put(data)
            if self._closed:
                self._fail(number)
        except BaseException:  # an interrupt, after which nobody else could cancel it
            call.cancel()
            raise
        return call

    def conclude(self, work: Callable[[], object], success: Question, failure: Question) -> None:
        """Run `work`, and then send `success` if this call returns, or `failure` if it raises.

        That holds wherever an interrupt lands. No answer is waited for.
        """
        call = next(self._ids)
        succeeded, failed = frame(ManagerCall(call, success)), frame(ManagerCall(call, failure))
        self._receivers[call] = lambda *_: None
        try:
            work()
        except BaseException:
            self._outbox << failed
            raise
        self._outbox << succeeded

    def ask(
        self,
        question: Question,
        expected: type[Expected],
        consume: Callable[[Response], None] = lambda _: None,
        *,
        cancel_seconds: float = 0,
    ) -> Expected:
        """Send `question`, and wait for its last answer.

        `consume` gets each answer on this thread, after which it is dropped, so nothing is in memory twice.
        An interrupt cancels the call, and waits up to `cancel_seconds` for the Manager to confirm that.
        """
        inbox: Inbox[Response | None] = Inbox()
        call = self.start(question, inbox.put)
        try:
            for index, response in enumerate(inbox.follow()):
                assert response
                warn_of(response)
                consume(last := response)
                inbox.items[index] = None
            return expect(last, expected)
        finally:
            call.cancel()
            if cancel_seconds:
                inbox.wait(timeout=cancel_seconds)

    def close(self) -> None:
        """Leave the Manager, which cancels this connection's requests and frees its caches."""
        with contextlib.suppress(OSError):  # it has left first
            self._socket.shutdown(socket.SHUT_RDWR)

    def _greet(self, server: str) -> BinaryIO:
        self._socket.settimeout(_GREETING_SECONDS)
        incoming = self._socket.makefile("rb")
        try:
            version = msgspec.msgpack.decode(read_frame(incoming))
        except (OSError, EOFError):
            problem = f"The Manager of {server} does not answer. If it is not suspended, restart the server."
        else:
            if version == build():
                self._socket.settimeout(None)
                return incoming
            problem = (
                f"This process has exo-jupyter {build()}, but {server} runs {version}. After an update, "
                "restart the server. If they have separate environments, install the same version in both."
            )
        incoming.close()
        self._socket.close()
        raise ExoError(problem)

    def _read(self, incoming: BinaryIO) -> None:
        decoder = msgspec.msgpack.Decoder(ManagerReply)
        try:
            with contextlib.suppress(OSError, EOFError):
                while True:
                    self._route(decoder.decode(read_frame(incoming)))
        finally:
            self._closed = True
            self._outbox.put(None)
            incoming.close()
            self._socket.close()
            for call in list(self._receivers):
                self._fail(call)

    def _route(self, answer: ManagerReply) -> None:
        receiver = self._receivers.pop(answer.id) if answer.last else self._receivers[answer.id]
        receiver(answer.body, answer.last)

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the reader notices too, and tells the callers
            while data := self._outbox.get():
                self._socket.sendall(data)

    def _fail(self, call: int) -> None:
        if receiver := self._receivers.pop(call, None):
            receiver(_MANAGER_GONE, True)


# False on a widget's own threads: it shows a restart itself, and a warning would land in some other cell.
WARNS_OF_RESTARTS = contextvars.ContextVar("warns_of_restarts", default=True)


def warn_of(response: object) -> None:
    """Warn if `response` tells of a restart. On the caller's thread, the warning shows in their cell."""
    if isinstance(response, Notice) and WARNS_OF_RESTARTS.get():
        warnings.warn_explicit(response.message, RestartWarning, "exo_jupyter", 0)


def expect(response: Response, expected: type[Expected]) -> Expected:
    if isinstance(response, Failure):
        raise response.error()
    assert isinstance(response, expected)
    return response


_lock = threading.Lock()
_shared: Connection | None = None


def shared_connection() -> Connection:
    global _shared
    with _lock:
        if _shared is None or not _shared.is_open:
            if _shared and _shared.reopen:
                _shared = _shared.reopen()
            else:
                server = _reach_server()
                _shared = Connection(server or _embed_manager(), is_embedded=server is None)
        return _shared


def open_connection() -> Connection | None:
    """The shared connection, if there is one already."""
    return _shared if _shared and _shared.is_open else None


def share(connection: Connection) -> None:
    """Make this the shared connection. Handles that have the earlier one go on with it."""
    global _shared
    with _lock:
        _shared = connection


def _reach_server() -> socket.socket | None:
    if not (path := os.environ.get(SOCKET_VARIABLE)):
        return None
    link = socket.socket(socket.AF_UNIX)
    try:
        link.connect(path)
    except OSError as error:
        link.close()
        warnings.warn(
            f"The server's Manager cannot be reached at {path} ({error}). "
            "Models will belong to this process, and end with it.",
            stacklevel=4,
        )
        return None
    return link


def _embed_manager() -> socket.socket:
    from exo_jupyter.cluster.service import Service  # a server's kernels never need it

    service, owner = Service(), os.getpid()

    @atexit.register
    def close() -> None:
        if os.getpid() == owner:
            with contextlib.suppress(TimeoutError):  # the reapers end whatever is left
                service.close().result(_CLOSE_SECONDS)

    return service.connect()
