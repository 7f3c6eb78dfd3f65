"""Hosts the Manager in the Jupyter server, so that models outlive kernels and are shared by them."""

import asyncio
import os

from jupyter_server.extension.application import ExtensionApp
from jupyter_server.serverapp import ServerApp

from exo_jupyter.cluster.service import Service
from exo_jupyter.protocol.api_key import KEY_FILE_VARIABLE, key_path
from exo_jupyter.protocol.messages.client import SOCKET_VARIABLE
from exo_jupyter.server.actions import Actions
from exo_jupyter.server.events import SnapshotFeed
from exo_jupyter.server.handlers import ROUTES
from exo_jupyter.server.notebooks import Notebooks
from exo_jupyter.server.v1.handlers import routes


class ExoExtension(ExtensionApp):
    name = "exo_jupyter"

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

    def current_activity(self) -> bool:
        """A model that is loading or answering holds off an idle shutdown."""
        return self._service.manager.is_busy()

    async def stop_extension(self) -> None:
        os.environ.pop(SOCKET_VARIABLE, None)
        os.environ.pop(KEY_FILE_VARIABLE, None)
        self._feed.close()
        await asyncio.wrap_future(self._service.close())
