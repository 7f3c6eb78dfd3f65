"""Runs a Manager on a thread of its own, in the Jupyter server or in any other process."""

import asyncio
import concurrent.futures
import contextlib
import logging
import shutil
import socket
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any, TypeVar

from exo_jupyter.agent.awake import awake_while
from exo_jupyter.agent.scratch import private_directory
from exo_jupyter.cluster.manager import Manager
from exo_jupyter.cluster.session import Session
from exo_jupyter.protocol.build import build
from exo_jupyter.protocol.server_list import is_private

Result = TypeVar("Result")
_CHECK_SECONDS = 0.5  # less than a kernel takes to start

_logger = logging.getLogger(__name__)


class StoppingError(Exception):
    def __init__(self) -> None:
        super().__init__("The server is stopping. Try again once it has been started again.")


class Service:
    """Gives a Manager its own event loop, so that it neither waits for its host nor holds it up."""

    def __init__(self) -> None:
        build()  # now, since the files may be updated while this process runs the old code
        self.manager = Manager()
        self._callers: set[asyncio.Task[Any]] = set()  # sessions, and the work of `call`
        self._is_closing = False
        self._socket: ClientSocket | None = None
        self._loop = asyncio.SelectorEventLoop()
        self._awake = self._loop.create_task(awake_while(self.manager.is_busy))
        threading.Thread(target=self._run, name="exo-manager", daemon=True).start()

    def submit(self, coroutine: Coroutine[Any, Any, Result]) -> concurrent.futures.Future[Result]:
        """Run `coroutine` on the Manager's loop, from any thread."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def call(self, work: Callable[[], Awaitable[Result]]) -> Result:
        """Await `work` on the Manager's loop, from the loop that will `close`, which ends it too.

        Raises StoppingError from then on.
        """

        async def run() -> Result:
            with self._until_closed():
                return await work()

        if self._is_closing:
            raise StoppingError
        try:
            return await asyncio.wrap_future(self.submit(run()))
        except (Exception, asyncio.CancelledError):
            if self._is_closing:
                raise StoppingError from None
            raise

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
        self._is_closing = True
        closed = self.submit(self._close())
        closed.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
        return closed

    def _run(self) -> None:
        self._loop.run_forever()
        self._loop.close()

    @contextlib.contextmanager
    def _until_closed(self) -> Iterator[None]:
        """Within this, `close` cancels the current task, and waits for it."""
        task = asyncio.current_task()
        assert task
        self._callers.add(task)
        try:
            yield
        finally:
            self._callers.discard(task)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # asyncio would log a cancelled connection handler as an error.
        with self._until_closed(), contextlib.suppress(asyncio.CancelledError):
            await Session(self.manager, writer).serve(reader)

    async def _close(self) -> None:
        if self._socket:
            await self._socket.close()
        await self.manager.close()
        self._awake.cancel()
        await asyncio.wait([self._awake])
        for caller in self._callers:
            caller.cancel()
        await asyncio.gather(*self._callers, return_exceptions=True)


class ClientSocket:
    """The Unix socket at which kernels find the Manager.

    Running kernels have its path in their environment, so it is made again there if something deletes it.
    """

    def __init__(
        self, serve: Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]
    ) -> None:
        self._serve = serve
        self._path = private_directory(lasting=True) / "manager"

    async def open(self) -> Path:
        self._server = await asyncio.start_unix_server(self._serve, self._path)
        self._watching = asyncio.create_task(self._watch())
        return self._path

    async def close(self) -> None:
        self._watching.cancel()
        await asyncio.wait([self._watching])
        self._server.close()
        shutil.rmtree(self._path.parent, ignore_errors=True)

    async def _watch(self) -> None:
        """Bring the socket back whenever it is gone: cleaners of temporary files delete what looks old."""
        reported = False
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            try:
                if not self._path.exists():
                    await self._reopen()
                reported = False
            except OSError as error:
                if not reported:
                    _logger.error("New kernels cannot reach the Manager (%s). Restart the server.", error)
                reported = True

    async def _reopen(self) -> None:
        folder = self._path.parent
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not is_private(folder):
            raise PermissionError(f"{folder} was deleted, and what has its name now is not private")
        self._server.close()  # its connections stay open
        self._server = await asyncio.start_unix_server(self._serve, self._path)
