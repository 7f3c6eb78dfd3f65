"""Hosts the Manager in the Jupyter server, so that models outlive kernels and are shared by them."""

import asyncio
import contextlib
import os
import socket
from pathlib import Path

from jupyter_server.extension.application import ExtensionApp
from jupyter_server.serverapp import ServerApp

from exo_jupyter.cluster.service import Service
from exo_jupyter.protocol.api_key import KEY_FILE_VARIABLE, key_path
from exo_jupyter.protocol.messages.client import SOCKET_VARIABLE
from exo_jupyter.protocol.server_list import ServerEntry, add_server
from exo_jupyter.server.actions import Actions
from exo_jupyter.server.events import SnapshotFeed
from exo_jupyter.server.handlers import ROUTES
from exo_jupyter.server.notebooks import Notebooks
from exo_jupyter.server.v1.handlers import routes


class ExoExtension(ExtensionApp):
    name = "exo_jupyter"
    _entry_file: Path | None = None

    def initialize_settings(self) -> None:
        self._service = self.settings["exo_service"] = Service()
        notebooks = self.settings["exo_notebooks"] = Notebooks(self.settings["session_manager"])
        self._feed = self.settings["exo_feed"] = SnapshotFeed(self._service, notebooks)
        self.settings["exo_actions"] = Actions(self._service.manager)
        self._key_path = self.settings["exo_key_path"] = key_path().absolute()

    def initialize_handlers(self) -> None:
        self.handlers.extend([*ROUTES, *routes()])

    async def _start_jupyter_server_extension(self, serverapp: ServerApp) -> None:
        # Kernels inherit this, and so find the Manager whatever the server's password, TLS and base_url.
        os.environ[SOCKET_VARIABLE] = str(self._service.submit(self._service.listen()).result())
        os.environ[KEY_FILE_VARIABLE] = str(self._key_path)  # a kernel may have another config folder
        entry = ServerEntry(
            kind=self.settings.get("exo_kind", "jupyter"),
            url=serverapp.connection_url,
            port=0 if serverapp.sock else serverapp.port,
            pid=os.getpid(),
            hostname=socket.gethostname(),
            socket=os.environ[SOCKET_VARIABLE],
            key_file=str(self._key_path),
        )
        try:
            self._entry_file = add_server(entry)
        except OSError as error:
            self.log.warning("exo.connect() will not find this server, since it cannot be listed: %s", error)

    def current_activity(self) -> bool:
        """A model that is loading or answering holds off an idle shutdown."""
        return self._service.manager.is_busy()

    async def stop_extension(self) -> None:
        if self._entry_file:
            with contextlib.suppress(OSError):
                self._entry_file.unlink()
        os.environ.pop(SOCKET_VARIABLE, None)
        os.environ.pop(KEY_FILE_VARIABLE, None)
        self._feed.close()
        await asyncio.wrap_future(self._service.close())
