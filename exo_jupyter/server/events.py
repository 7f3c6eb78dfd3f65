"""Serves exo/api/events: a snapshot of the models and hosts, whenever it has changed."""

import asyncio
import contextlib
import time
from concurrent.futures import Future
from typing import Any, cast

import msgspec
from jupyter_server.auth.decorator import authorized, ws_authenticated
from jupyter_server.base.handlers import JupyterHandler
from jupyter_server.base.websocket import WebSocketMixin
from tornado.websocket import WebSocketClosedError, WebSocketHandler

from exo_jupyter.cluster.service import Service, StoppingError
from exo_jupyter.server.base import RouteError
from exo_jupyter.server.notebooks import Notebooks

MOST_LISTENERS = 256
_TICK_SECONDS = 0.25
_HEARTBEAT, _HEARTBEAT_SECONDS = b"{}", 3.0


class SnapshotFeed:
    """Takes snapshots for its listeners, and only while it has some. A snapshot asks nothing of the ranks."""

    def __init__(self, service: Service, notebooks: Notebooks) -> None:
        self._service = service
        self._notebooks = notebooks
        self.is_closed = False
        self._ticking: asyncio.Task[None] | None = None
        self._watching: Future[None] | None = None
        self.listeners: set[EventsHandler] = set()

    def add(self, listener: "EventsHandler") -> None:
        self.listeners.add(listener)
        self._ticking = self._ticking or asyncio.create_task(self._tick())
        self._watch_hosts()

    def remove(self, listener: "EventsHandler") -> None:
        self.listeners.discard(listener)
        if self._ticking and not self.listeners:
            self._ticking.cancel()
            self._ticking = None
        self._watch_hosts()

    def close(self) -> None:
        self.is_closed = True
        for listener in list(self.listeners):
            self.remove(listener)
            listener.close(1001, "The server is stopping.")

    def _watch_hosts(self) -> None:
        """Each look at a host is a log-in, so there is none unless a listener shows the hosts."""
        if not self.is_closed and any(listener.wants_hosts for listener in self.listeners):
            self._watching = self._watching or self._service.submit(self._service.manager.monitor.run())
        elif self._watching:
            self._watching.cancel()
            self._watching = None

    async def _tick(self) -> None:
        while True:
            paths = await self._notebooks.paths()
            snapshot = await asyncio.wrap_future(self._service.submit(self._snapshot(paths)))
            for listener in list(self.listeners):
                listener.offer(snapshot)
            await asyncio.sleep(_TICK_SECONDS)

    async def _snapshot(self, notebooks: dict[str, str]) -> bytes:
        self._service.manager.name_owners(notebooks)
        return msgspec.json.encode(self._service.manager.snapshot())


class EventsHandler(WebSocketMixin, WebSocketHandler, JupyterHandler):
    auth_resource = "exo"
    max_message_size = 1024  # listeners have nothing to say

    wants_hosts = True
    _sent = b""
    _sent_at = 0.0
    _wants_heartbeat = False
    _writing: asyncio.Future[None] | None = None

    @property
    def feed(self) -> SnapshotFeed:
        return cast(SnapshotFeed, self.settings["exo_feed"])

    @ws_authenticated
    @authorized
    async def get(self, *arguments: Any) -> None:
        if self.feed.is_closed:
            raise RouteError(503, StoppingError())
        self._wants_heartbeat = self.get_query_argument("heartbeat", "") == "1"
        self.wants_hosts = self.get_query_argument("hosts", "") != "0"
        if len(self.feed.listeners) >= MOST_LISTENERS:
            raise RouteError(429, f"There are {MOST_LISTENERS} listeners, the limit. Close some.")
        await super().get(*arguments)

    def open(self, *arguments: Any, **keywords: Any) -> None:
        super().open(*arguments, **keywords)
        self.feed.add(self)

    def on_message(self, message: str | bytes) -> None:
        pass

    def on_close(self) -> None:
        self.feed.remove(self)

    def offer(self, snapshot: bytes) -> None:
        """Sends a new snapshot unless one is on its way, so a slow reader skips some and costs no memory."""
        if self._writing and not self._writing.done():
            return
        if snapshot != self._sent:
            self._sent, self._writing = snapshot, asyncio.ensure_future(self._write(snapshot))
        elif self._wants_heartbeat and time.monotonic() >= self._sent_at + _HEARTBEAT_SECONDS:
            # From here and not from a timer, so that it stops too if the Manager no longer answers.
            self._writing = asyncio.ensure_future(self._write(_HEARTBEAT))

    async def _write(self, message: bytes) -> None:
        self._sent_at = time.monotonic()
        with contextlib.suppress(WebSocketClosedError):
            await self.write_message(message)
