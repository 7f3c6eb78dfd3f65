"""Explains why a user's code on a rank cannot reach the network, if the job has a private one."""

import errno
import os
import socket

from exo_jupyter.protocol.messages.agent import CONFINED_VARIABLE

_DEEPEST_CAUSE = 20


def network_remedy(error: BaseException | None) -> str:
    """A line to add to its traceback; empty for an error of another kind."""
    for _ in range(_DEEPEST_CAUSE if CONFINED_VARIABLE in os.environ else 0):
        if isinstance(error, socket.gaierror) or (
            isinstance(error, OSError) and error.errno in (errno.ENETUNREACH, errno.ECONNREFUSED)
        ):
            return "\nThese ranks are confined to a private network. Load with transport='encrypted'."
        error = error and (error.__cause__ or error.__context__)
    return ""
