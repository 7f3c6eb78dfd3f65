"""Attaches this process to one of the user's running servers, whose models outlive it."""

import os
from dataclasses import dataclass
from functools import partial

from exo_jupyter.client.presenter import Displayed
from exo_jupyter.client.rpc.connection import Connection, open_connection, share
from exo_jupyter.protocol.api_key import KEY_FILE_VARIABLE
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import NO_SERVER, ExoError, cause_of
from exo_jupyter.protocol.messages.client import SOCKET_VARIABLE, Listing, ListModels
from exo_jupyter.protocol.server_list import (
    ServerEntry,
    ServerKind,
    answers,
    reach,
    read_servers,
    servers_folder,
)

_check = Checks(ExoError)


@dataclass(frozen=True, repr=False)
class Server(Displayed):
    """A server that holds models.

    Attributes:
        kind: "serve" for `exo-jupyter serve`, or "jupyter".
        url: Its address, which ends in a slash.
    """

    kind: ServerKind
    url: str
    port: int
    pid: int

    @property
    def openai_url(self) -> str:
        """What an OpenAI client takes as its `base_url`. `api_key()` opens it."""
        return f"{self.url}exo/v1"

    def __repr__(self) -> str:
        return f"<Server {self.kind!r} at {self.url}, process {self.pid}>"


def connect(*, port: int | None = None, pid: int | None = None) -> Server:
    """Use the models of `exo-jupyter serve`, or of a Jupyter server, that you run on this machine.

    From now on `load`, `get`, `models`, `api_key` and the magics go to that server, so a model outlives this
    process. Its caches and requests do not. With no options, a process that already has a server keeps it.

    Args:
        port: Chooses among several servers: the one that serves HTTP on this port.
        pid: Likewise, the one with this process id.

    Raises:
        ExoError: No server runs, several do, it runs another version, or this process has models of its own.
    """
    port = None if port is None else _check.whole("port", port, 0, 65535)
    entry = _choose(port, None if pid is None else _check.whole("pid", pid, 1, 2**31))
    current = open_connection()
    if current and current.is_embedded:
        _refuse_own_models(current)
    if current and not current.is_embedded and os.environ.get(SOCKET_VARIABLE) == entry.socket:
        # A second connection would count as another kernel that uses this one's models.
        current.reopen = partial(_attach_again, entry)
    else:
        share(_attach(entry))
    return Server(entry.kind, entry.url, entry.port, entry.pid)


def _choose(port: int | None, pid: int | None) -> ServerEntry:
    running, problems = read_servers()
    fitting = [each for each in running if port in (None, each.port) and pid in (None, each.pid)]
    if port is None and pid is None and (own := os.environ.get(SOCKET_VARIABLE)):
        fitting = [each for each in running if each.socket == own] or fitting
        if answers(own) and own not in [each.socket for each in running]:
            raise ExoError(
                f"This process already uses the server that started it, which is not in {servers_folder()}. "
                "Leave out exo.connect(), or restart that server with this version and this XDG_CONFIG_HOME."
            )
    if len(fitting) == 1:
        return fitting[0]
    if not running:
        remedy = (
            "No server of yours runs on this machine. Start one in a terminal with `exo-jupyter serve`, or "
            f"start Jupyter, or restart it if it is older than this exo-jupyter. Servers list themselves in "
            f"{servers_folder()}."
        )
        raise ExoError("\n".join([remedy, *problems]), code=NO_SERVER)
    choices = [f"  exo.connect({_choice(each, running)}) for {each}" for each in running]
    if fitting:
        raise ExoError("\n".join([f"{len(fitting)} servers of yours are running. Choose one:", *choices]))
    asked = " and ".join(f"{name} {n}" for name, n in (("port", port), ("pid", pid)) if n is not None)
    lines = [f"No server of yours has {asked}. Choose one that runs:", *choices, *problems]
    raise ExoError("\n".join(lines), code=NO_SERVER)


def _choice(entry: ServerEntry, running: list[ServerEntry]) -> str:
    """Its port, which survives a restart, unless another has that too."""
    is_unique = [each.port for each in running].count(entry.port) == 1
    return f"port={entry.port}" if is_unique else f"pid={entry.pid}"


def _refuse_own_models(connection: Connection) -> None:
    if names := [repr(info.name) for info in connection.ask(ListModels(), Listing).models]:
        raise ExoError(
            f"This process has loaded {', '.join(names)} by itself, and a model cannot move to a server. "
            "Call exo.connect() before exo.load(), or first run `for model in exo.models(): model.unload()`."
        )


def _attach(entry: ServerEntry) -> Connection:
    try:
        link = reach(entry.socket)
    except OSError as error:
        message = f"The socket of {entry} cannot be reached ({cause_of(error)}). Start that server again."
        raise ExoError(message, code=NO_SERVER) from None
    connection = Connection(link, server=str(entry), reopen=partial(_attach_again, entry))
    # As in a server's own kernels: `api_key` reads the second, and child processes inherit both.
    os.environ.update({SOCKET_VARIABLE: entry.socket, KEY_FILE_VARIABLE: entry.key_file})
    return connection


def _attach_again(earlier: ServerEntry) -> Connection:
    """To the server that now has that address. Models never fall back into a process that has connected."""
    if entry := next((each for each in read_servers().running if each.url == earlier.url), None):
        return _attach(entry)
    raise ExoError(
        f"This process was connected to {earlier}, which has stopped, and its models with it. Start it "
        "again, or call exo.connect() for another server.",
        code=NO_SERVER,
    )
