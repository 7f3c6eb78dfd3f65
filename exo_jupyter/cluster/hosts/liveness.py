"""The port at which agents open the idle connections that show them that the Manager is still there."""

import asyncio
import contextlib
import secrets
import socket
from collections import defaultdict

from exo_jupyter.protocol.hosts import MAX_HOSTS
from exo_jupyter.protocol.messages.agent import LABEL_BYTES

_MOST_FROM_ONE_ADDRESS = 32  # so that a flood cannot use up this process's descriptors


class LivenessPort:
    """Sends every caller a label of its own, which an agent repeats over its authenticated link.

    A label is thus no secret, and nothing is read from a caller, so a stranger has nothing to forge or to
    hold up. Whoever makes one must `close` it, which turns away all that were not claimed.
    """

    def __init__(self, address: str) -> None:
        self._listener = socket.create_server((address, 0), backlog=4 * MAX_HOSTS)
        self._listener.setblocking(False)
        self.number: int = self._listener.getsockname()[1]
        self._callers: dict[str, dict[bytes, socket.socket]] = defaultdict(dict)  # by address, then by label
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._listener, self._accept)

    def claim(self, label: bytes) -> socket.socket | None:
        """The connection with that label, which the caller must then close."""
        return next((callers.pop(label) for callers in self._callers.values() if label in callers), None)

    def close(self) -> None:
        self._loop.remove_reader(self._listener)
        self._listener.close()
        for callers in self._callers.values():
            for caller in callers.values():
                caller.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):  # it has hung up already
            caller, (address, _) = self._listener.accept()
            callers, label = self._callers[address], secrets.token_bytes(LABEL_BYTES)
            callers[label] = caller
            if len(callers) > _MOST_FROM_ONE_ADDRESS:
                callers.pop(next(iter(callers))).close()
            caller.send(label)
