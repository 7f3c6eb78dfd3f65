"""A transport between threads, with which tests run several ranks in one process."""

import threading
from collections import deque
from collections.abc import Sequence

from exo_jupyter.protocol.model_spec import Strategy
from exo_jupyter.rank.distributed.transports.base import Channel, Payload, Transport, peers_of

_LONGEST_SLEEP = 0.01


class _Mailbox:
    def __init__(self) -> None:
        self.messages: deque[tuple[int, Channel, bytearray]] = deque()  # each with its sender
        self.filled, self.closed = threading.Event(), threading.Event()


class MemoryTransport(Transport):
    sending = _receiving = False  # a message arrives whole, as it is sent

    def __init__(self, rank: int, mailboxes: Sequence[_Mailbox], strategy: Strategy) -> None:
        self._mailboxes, self._own = mailboxes, mailboxes[rank]
        super().__init__(rank, len(mailboxes), peers_of(rank, len(mailboxes), strategy))

    @classmethod
    def group(cls, size: int, strategy: Strategy) -> list["MemoryTransport"]:
        """One for each rank."""
        mailboxes = [_Mailbox() for _ in range(size)]
        return [cls(rank, mailboxes, strategy) for rank in range(size)]

    def _send(self, peer: int, channel: Channel, data: Payload) -> None:
        self._mailboxes[peer].messages.append((self.rank, channel, bytearray(data)))
        self._mailboxes[peer].filled.set()

    def _advance(self) -> None:
        self._own.filled.clear()
        while self._own.messages:
            peer, channel, data = self._own.messages.popleft()
            self._hear(peer)
            self._deliver(peer, channel, data)

    def _sleep(self, seconds: float) -> None:
        self._own.filled.wait(min(seconds, _LONGEST_SLEEP))

    def _close(self) -> None:
        self._own.closed.set()
        for peer in self._unheard:
            self._mailboxes[peer].closed.wait()
