"""Reads the agent's requests, and ends the agent when whoever sends them is gone or cut off."""

import contextlib
import os
import queue
import select
import signal
import socket
import threading
import time

import psutil

from exo_jupyter.protocol.errors import LoadError, cause_of
from exo_jupyter.protocol.messages.agent import LABEL_BYTES, Tether, Tethered
from exo_jupyter.protocol.timeouts import timeouts
from exo_jupyter.protocol.wire import FRAME_HEADER

_CONNECT_SECONDS = 3
_TIDY_SECONDS = 0.5


class Lifeline:
    """Hands the agent its requests, and watches for a partition, which sshd can take hours to notice.

    At first it expects an empty frame every second. Once tethered it relies on TCP's probes instead, which
    the Jupyter machine's kernel answers: a Manager that is only busy or suspended then keeps its ranks.

    Attributes:
        broken: Set when the input has closed, or the other end can no longer be reached.
        holding: While this is set, the main thread itself ends what it has started, and then exits.
    """

    def __init__(self, remote: bool) -> None:
        self.broken = threading.Event()
        self.holding = False
        self.remote = remote
        self._silence = timeouts().silence
        self._tether: socket.socket | None = None
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._watch, daemon=True).start()

    def receive(self) -> bytes:
        if not (request := self._requests.get()):
            raise EOFError
        return request

    def tether(self, request: Tether) -> Tethered:
        try:
            link = socket.create_connection((request.address, request.port), _CONNECT_SECONDS)
            link.settimeout(self._silence)
            with link.makefile("rb") as incoming:
                if len(label := incoming.read(LABEL_BYTES)) < LABEL_BYTES:
                    raise ConnectionError("the connection closed")
        except OSError as error:
            raise LoadError(f"cannot connect to {request.address} ({cause_of(error)})") from None
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        # macOS calls the first TCP_KEEPALIVE. Together they give up after `_silence` seconds.
        probes = max(1, round(self._silence) - 2)
        for name, value in {"KEEPIDLE": 2, "KEEPALIVE": 2, "KEEPINTVL": 1, "KEEPCNT": probes}.items():
            if option := getattr(socket, f"TCP_{name}", None):
                link.setsockopt(socket.IPPROTO_TCP, option, value)
        self._tether = link
        return Tethered(label)

    def _watch(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                (length,) = FRAME_HEADER.unpack(self._read(FRAME_HEADER.size))
                if length:
                    self._requests.put(self._read(length))
        self.broken.set()
        self._requests.put(b"")
        # The main thread may be waiting for a child, or for ssh to take a reply that it never will.
        for number in (signal.SIGINT, signal.SIGKILL):  # the first lets them remove their temporary files
            if self.holding:
                return
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.send_signal(number)
            time.sleep(_TIDY_SECONDS)
        os._exit(1)

    def _read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            tether = self._tether
            patience = self._silence if self.remote and not tether else None
            # Nothing follows its label on a tether, so it turns readable only as it breaks.
            ready = select.select([0, tether.fileno()] if tether else [0], [], [], patience)[0]
            if tether is not self._tether:
                continue
            if ready != [0] or not (piece := os.read(0, min(count - len(data), 2**20))):
                raise EOFError
            data += piece
        return bytes(data)
