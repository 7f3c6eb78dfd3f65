"""Reads the bodies of the routes under exo/api. It waits for the disk, so call it from a thread."""

import os
from dataclasses import dataclass
from typing import Any

import msgspec

from exo_jupyter.config.hostfile import normalised
from exo_jupyter.config.load_options import load_options
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import NO_SUCH_SOURCE, ExoError, LoadError
from exo_jupyter.protocol.hosts import Host
from exo_jupyter.protocol.load_options import LoadOptions
from exo_jupyter.server.base import RouteError

_check = Checks(LoadError)


@dataclass(frozen=True)
class LoadBody:
    """What a caller wants loaded or planned.

    Attributes:
        replace: Whether it may take the name of any model, or the id of the one that it may replace.
        shown: The body as any reader may see it. None if that would leave out some of a host's settings.
        folders: Where a relative `source` was looked for.
    """

    options: LoadOptions
    replace: bool | str
    shown: dict[str, Any] | None
    folders: tuple[str, ...]

    def explain(self, error: ExoError) -> str:
        """The error's message. If the source was taken for a Hub id in vain, also where else it is not."""
        where = f" It was looked for as a folder under {' and '.join(self.folders)}."
        return f"{error}{where * (error.code == NO_SUCH_SOURCE)}"


def read_load(body: bytearray, root: str) -> LoadBody:
    given = _object(body, '{"source": "HuggingFaceTB/SmolLM2-135M-Instruct", "ranks": 2}')
    replace, folders = given.pop("replace", False), tuple(dict.fromkeys([root, os.getcwd()]))
    try:
        if not (isinstance(replace, bool) or (isinstance(replace, str) and replace.isalnum())):
            _check.refuse("replace", "true, false or a model's id", replace)
        options = load_options(given, folders)
    except LoadError as error:
        raise RouteError(400, error) from None
    has_settings = any(isinstance(host, dict) for host in given.get("hosts") or ())
    return LoadBody(options, replace, None if has_settings else given, folders)


def read_host(body: bytearray) -> Host:
    """A host from plain fields only: ssh's options can run any command."""
    given = _object(body, '{"host": "me@studio.local", "port": 22}')
    try:
        _check.known_options(given, ("host", "port", "python"))
        port, python = given.get("port"), given.get("python")
        host = Host(
            _check.label("host", given.get("host"), 320).strip(),
            python=None if python is None else _check.label("python", python, 4096),
            ssh_options=() if port is None else ("-p", str(_check.whole("port", port, 1, 65535))),
        )
    except LoadError as error:
        raise RouteError(400, error) from None
    return normalised(host)


def _object(body: bytearray, example: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise RouteError(400, f"The body must be a JSON object such as {example} ({error}).") from None
