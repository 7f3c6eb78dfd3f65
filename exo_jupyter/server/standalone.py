"""A Jupyter server with our extension and nothing else, for `exo-jupyter serve`."""

import asyncio
import concurrent.futures
import contextlib
import logging
import os
import secrets
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

from jupyter_server.base.handlers import JupyterHandler
from jupyter_server.serverapp import ServerApp
from tornado import web
from tornado.httpserver import HTTPServer
from traitlets.config import Config


class _App(ServerApp):
    """It has no kernels, terminals or files, and reads no Jupyter config, which could expose it."""

    default_services = ("api",)  # type: ignore[assignment]

    def load_config_file(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def migrate_config(self) -> None:
        pass

    def init_signal(self) -> None:
        """Signals go to the main thread."""


class _ShutdownHandler(JupyterHandler):
    """Serves `jupyter server stop`. Jupyter's own handler would stop the loop behind `serving`'s back."""

    @web.authenticated
    def post(self) -> None:
        self.finish()
        os.kill(os.getpid(), signal.SIGTERM)


@contextlib.contextmanager
def serving(listener: socket.socket) -> Iterator[str]:
    """Serve on a thread while the block runs, and give it the URL. Its models end with the block."""
    loop = asyncio.SelectorEventLoop()
    started: concurrent.futures.Future[str] = concurrent.futures.Future()
    ending = asyncio.Event()

    def run() -> None:
        try:
            loop.run_until_complete(_serve(listener, started.set_result, ending))
        except BaseException as error:
            if started.done():
                raise
            started.set_exception(error)

    thread = threading.Thread(target=run, name="exo-http", daemon=True)
    thread.start()
    try:
        yield started.result()
    finally:
        loop.call_soon_threadsafe(ending.set)
        thread.join()
        loop.close()


async def _serve(listener: socket.socket, on_start: Callable[[str], None], ending: asyncio.Event) -> None:
    address, port = listener.getsockname()
    settings = {
        "ip": address,
        "port": port,
        "allow_remote_access": False,  # refuses a page whose name was pointed at loopback
        "allow_unauthenticated_access": False,
        "cookie_secret": secrets.token_bytes(32),
        "jpserver_extensions": {"exo_jupyter": True},
        "reraise_server_extension_failures": True,
        "log_level": logging.WARNING,
        "tornado_settings": {"exo_kind": "serve"},
    }
    token = os.environ.get("JUPYTER_TOKEN") or secrets.token_hex(24)
    app = _App(config=Config({"ServerApp": settings, "IdentityProvider": {"token": token}}))
    app.initialize([], find_extensions=False, new_httpserver=False)
    app.web_app.add_handlers(".*", [("/api/shutdown", _ShutdownHandler)])
    http = HTTPServer(app.web_app)
    try:
        await app.extension_manager.start_all_extensions()
        listener.setblocking(False)
        http.add_socket(listener)
        app.write_server_info_file()  # with mode 0600. `jupyter server list` reads the token there
        on_start(app.connection_url)
        await ending.wait()
    finally:
        http.stop()
        app.remove_server_info_file()
        await app.cleanup_extensions()
        await http.close_all_connections()
