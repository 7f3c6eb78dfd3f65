"""Runs a Manager on a thread of its own, in the Jupyter server or in any other process."""

import asyncio
import concurrent.futures
import socket
import threading
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, TypeVar

from exo_jupyter.agent.awake import awake_while
from exo_jupyter.cluster.client_socket import ClientSocket
from exo_jupyter.cluster.manager import Manager
from exo_jupyter.cluster.session import Session
from exo_jupyter.protocol.build import build

Result = TypeVar("Result")


class Service:
    """With its own event loop, the Manager neither waits for its host nor holds it up."""

    def __init__(self) -> None:
        build()  # now, since the files may be updated while this process runs the old code
        self.manager = Manager()
        self._sessions: set[asyncio.Task[Any]] = set()
        self._socket: ClientSocket | None = None
        self._loop = asyncio.SelectorEventLoop()
        self._awake = self._loop.create_task(awake_while(self.manager.is_busy))
        threading.Thread(target=self._run, name="exo-manager", daemon=True).start()

    def submit(self, coroutine: Coroutine[Any, Any, Result]) -> concurrent.futures.Future[Result]:
        """Run `coroutine` on the Manager's loop, from any thread."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def connect(self) -> socket.socket:
        """A connection for a client in this process."""
        ours, theirs = socket.socketpair()

        async def serve() -> None:
            await self._serve(*await asyncio.open_unix_connection(sock=ours))

        self.submit(serve())
        return theirs

    async def listen(self) -> Path:
        """Accept this user's other processes at the returned Unix socket. Run it through `submit`."""
        self._socket = ClientSocket(self._serve)
        return await self._socket.open()

    def close(self) -> concurrent.futures.Future[None]:
        """Unload every model, and end the thread."""
        closed = self.submit(self._close())
        closed.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
        return closed

    def _run(self) -> None:
        self._loop.run_forever()
        self._loop.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.current_task()
        assert task
        self._sessions.add(task)
        try:
            await Session(self.manager, writer).serve(reader)
        except asyncio.CancelledError:
            pass  # asyncio would log a cancelled connection handler as an error
        finally:
            self._sessions.discard(task)

    async def _close(self) -> None:
        if self._socket:
            await self._socket.close()
        await self.manager.close()
        self._awake.cancel()
        await asyncio.wait([self._awake])
        for session in self._sessions:
            session.cancel()
        await asyncio.gather(*self._sessions)
