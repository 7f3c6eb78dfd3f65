"""Starts one text worker, and exchanges messages with it without ever waiting."""

import os
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from exo_jupyter.protocol.wire import FRAME_HEADER, frame
from exo_jupyter.rank.text_worker.messages import Answer

_BUFFER_BYTES = 2**20  # macOS's default is 8 KiB, which is less than a mask
_ANSWER = msgspec.msgpack.Decoder(Answer)
# A job keeps to one core, and leaves the rest to the steps. glibc would keep freed memory for each thread.
_ENVIRONMENT = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}


class Child(NamedTuple):
    pid: int | None  # None for a thread
    kill: Callable[[], None]


Spawn = Callable[[socket.socket], Child]  # it takes over the worker's end of the connection


def spawn(connection: socket.socket) -> Child:
    with connection:
        command = [sys.executable, "-P", "-u", "-m", "exo_jupyter.rank.text_worker"]
        process = subprocess.Popen(command, stdin=connection.fileno(), env=os.environ | _ENVIRONMENT)
    threading.Thread(target=process.wait, name="text-worker", daemon=True).start()  # so it leaves no zombie
    return Child(process.pid, process.kill)


class WorkerProcess:
    """Rank 0's end of the connection to one worker."""

    def __init__(self, spawn: Spawn) -> None:
        self.socket, theirs = socket.socketpair()
        for end in (self.socket, theirs):
            for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
                with suppress(OSError):
                    end.setsockopt(socket.SOL_SOCKET, option, _BUFFER_BYTES)
        self.socket.setblocking(False)
        self.child = spawn(theirs)
        self._outgoing: deque[memoryview] = deque()
        self._header = bytearray(FRAME_HEADER.size)
        self._incoming, self._received = self._header, 0

    @property
    def is_sending(self) -> bool:
        return bool(self._outgoing)

    @property
    def is_receiving(self) -> bool:
        return self._incoming is not self._header

    def send(self, message: object) -> None:
        self._outgoing.append(memoryview(frame(message)))
        self._flush()

    def exchange(self) -> Iterator[Answer]:
        """Move what can be moved now. Raises EOFError if the worker has ended."""
        self._flush()
        while True:
            try:
                count = self.socket.recv_into(memoryview(self._incoming)[self._received :])
            except BlockingIOError:
                return
            except ConnectionError:
                count = 0
            if not count:
                raise EOFError
            self._received += count
            if self._received == len(self._incoming):
                whole, self._incoming, self._received = self._incoming, self._header, 0
                if whole is self._header:
                    self._incoming = bytearray(*FRAME_HEADER.unpack(whole))
                else:
                    yield _ANSWER.decode(whole)

    def end(self) -> None:
        self.child.kill()
        self.socket.close()

    def _flush(self) -> None:
        with suppress(BlockingIOError, ConnectionError):  # reading tells of a worker that has ended
            while self._outgoing:
                rest = self._outgoing[0] = self._outgoing[0][self.socket.send(self._outgoing[0]) :]
                if not rest:
                    self._outgoing.popleft()
