"""The Unix socket at which kernels find the Manager. It is made again if something deletes it."""

import asyncio
import logging
import os
import shutil
import stat
from collections.abc import Awaitable, Callable
from pathlib import Path

from exo_jupyter.agent.scratch import private_directory

_CHECK_SECONDS = 0.5  # less than a kernel takes to start

_logger = logging.getLogger(__name__)


class ClientSocket:
    """Running kernels have its path in their environment, so the path never changes."""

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
        """Cleaners of temporary files delete what looks old."""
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
        found = folder.lstat()
        if (found.st_uid, found.st_mode & ~stat.S_ISGID) != (os.getuid(), stat.S_IFDIR | 0o700):
            raise PermissionError(f"{folder} was deleted, and what has its name now is not private")
        self._server.close()  # its connections stay open
        self._server = await asyncio.start_unix_server(self._serve, self._path)
