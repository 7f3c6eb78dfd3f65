"""Finds the notebook of each kernel. A kernel knows only the name that its notebook had when it started."""

import math
import time

from jupyter_server.services.sessions.sessionmanager import SessionManager

_FRESH_SECONDS = 1.0  # a gateway's sessions cost a request each


class Notebooks:
    def __init__(self, sessions: SessionManager) -> None:
        self._sessions = sessions
        self._paths: dict[str, str] = {}
        self._read_at = -math.inf

    async def paths(self) -> dict[str, str]:
        """By kernel id. Of the documents that share a kernel, a notebook comes before a console."""
        if time.monotonic() > self._read_at + _FRESH_SECONDS:
            self._read_at = time.monotonic()
            try:
                listed = await self._sessions.list_sessions()
            except Exception as error:  # names are not worth a snapshot
                self._sessions.log.debug("The sessions cannot be listed: %s", error)
            else:
                self._paths = {
                    each["kernel"]["id"]: each["path"] if each["type"] == "notebook" else each["name"]
                    for each in sorted(listed, key=lambda each: each["type"] == "notebook")
                }
        return self._paths
