"""Lists a user's running servers, with a file for each, so that `exo.connect` can find them.

An entry holds no secret. It says where the Manager's socket is, and only that socket tells whether the server
still runs, since a pid may have gone to another process.
"""

import contextlib
import os
import socket
import stat
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from exo_jupyter.protocol.atomic_write import write_whole
from exo_jupyter.protocol.errors import cause_of
from exo_jupyter.protocol.files import own_config

_VERSION = 1
_LARGEST_FILE = 64 * 1024
_KNOCK_SECONDS = 2

ServerKind = Literal["serve", "jupyter"]


class _Versioned(msgspec.Struct, frozen=True):
    version: int = _VERSION


class ServerEntry(_Versioned, frozen=True, kw_only=True):
    kind: ServerKind
    url: str  # with its base_url, and a slash at the end
    port: int  # 0 if it serves HTTP on a Unix socket
    pid: Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
    hostname: str  # several machines may share a home
    socket: Annotated[str, msgspec.Meta(pattern=r"^/[^\x00]*\Z")]
    key_file: str

    def __str__(self) -> str:
        program = "`exo-jupyter serve`" if self.kind == "serve" else "the Jupyter server"
        return f"{program} at {self.url} (process {self.pid})"


class ServerList(NamedTuple):
    running: list[ServerEntry]
    problems: list[str]  # a sentence for each other entry


def servers_folder() -> Path:
    return own_config() / "servers"


def add_server(entry: ServerEntry) -> Path:
    """List a server until the returned file is deleted. This also clears the entries of killed servers."""
    for path in servers_folder().glob("*.json"):
        with contextlib.suppress(OSError, ValueError):
            if _has_ended(_read(path)):
                path.unlink()
    path = servers_folder() / f"{Path(entry.socket).parent.name}.json"
    write_whole(path, msgspec.json.encode(entry) + b"\n", private=True)
    return path


def read_servers() -> ServerList:
    found = ServerList([], [])
    for path in sorted(servers_folder().glob("*.json")):
        try:
            entry = _read(path)
        except FileNotFoundError:  # it has just stopped
            continue
        except (OSError, ValueError) as error:
            found.problems.append(f"{path} is ignored: {cause_of(error)}.")
            continue
        try:
            reach(entry.socket).close()
            found.running.append(entry)
        except OSError as error:
            found.problems.append(_absence(entry, error))
    found.running.sort(key=lambda entry: entry.port)
    return found


def answers(path: str) -> bool:
    with contextlib.suppress(OSError), reach(path):
        return True
    return False


def reach(path: str) -> socket.socket:
    """A connection to a Manager's socket. Once that has ended, anyone could put another at its path."""
    if not is_private(folder := Path(path).parent):
        raise PermissionError(f"{folder} is not private to you")
    link = socket.socket(socket.AF_UNIX)
    try:
        link.settimeout(_KNOCK_SECONDS)
        link.connect(path)
    except OSError:
        link.close()
        raise
    return link


def is_private(folder: Path) -> bool:
    """Whether this is a folder, and no link to one, that only this user can enter."""
    found = folder.lstat()
    return (found.st_uid, found.st_mode & ~stat.S_ISGID) == (os.getuid(), stat.S_IFDIR | 0o700)


def _read(path: Path) -> ServerEntry:
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
        found = os.fstat(file.fileno())
        if found.st_uid != os.getuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError("another user could have written it")
        data = file.read(_LARGEST_FILE) or b""
    try:
        if (version := msgspec.json.decode(data, type=_Versioned).version) == _VERSION:
            return msgspec.json.decode(data, type=ServerEntry)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise ValueError("it is damaged") from None
    raise ValueError(f"it has version {version}, which needs a newer exo-jupyter")


def _has_ended(entry: ServerEntry) -> bool:
    """Whether that is certain. A socket that is only missing may be in another machine's /tmp."""
    try:
        reach(entry.socket).close()
    except ConnectionRefusedError:
        return True
    except FileNotFoundError:
        return entry.hostname == socket.gethostname() and not _is_our_process(entry.pid)
    except OSError:
        pass
    return False


def _is_our_process(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # sends nothing
    except OSError:
        return False
    return True


def _absence(entry: ServerEntry, error: OSError) -> str:
    if _has_ended(entry):
        return f"There was {entry}, but it was killed or has crashed."
    if entry.hostname != socket.gethostname():
        return f"There may be {entry} on {entry.hostname}, which only that machine can reach."
    return f"There was {entry}, but its socket cannot be reached ({cause_of(error)})."
