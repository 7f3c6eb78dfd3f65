"""`exo-jupyter serve`, which holds models for scripts, editors and HTTP clients."""

import contextlib
import errno
import os
import signal
import socket
import time
from collections.abc import Iterator
from typing import Any

from exo_jupyter.client import loading
from exo_jupyter.client.facade import inner
from exo_jupyter.commands import flags
from exo_jupyter.commands.commands import Subcommand
from exo_jupyter.commands.flags import Flag, Syntax, UsageError
from exo_jupyter.config.load_options import load_options
from exo_jupyter.display.markup.elements import printable
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import ExoError
from exo_jupyter.protocol.load_options import LoadOptions
from exo_jupyter.protocol.server_list import read_servers

_LOOPBACK, _PORT = "127.0.0.1", 8642
_SYNTAX = Syntax(
    "exo-jupyter serve",
    "Hold models for scripts, editors and HTTP clients, without JupyterLab.",
    "HuggingFaceTB/SmolLM2-135M-Instruct --port 8000",
    (
        Flag("source", "a model to load at once: a Hub id, a short name or a folder", "MODEL"),
        Flag("--port", f"on {_LOOPBACK}; 0 for any that is free (default: {_PORT})", "N", flags.whole),
        *flags.LOAD,
    ),
)


def _serve(given: dict[str, Any]) -> None:
    try:
        port = Checks(ExoError).whole("--port", given["port"], 0, 65535) if "port" in given else None
        options = _model_options(flags.pick(given, (flags.SOURCE, *flags.LOAD)))
    except ExoError as error:
        raise UsageError(str(error)) from None
    with _until_signalled(), _listen(port) as listener:
        from exo_jupyter.server.standalone import serving  # no other command needs Jupyter's server

        with serving(listener) as url:
            print(_directions(url, listener.getsockname()[1]), flush=True)
            if options:
                model = loading.start_and_show(options, "never")
                inner(model).connection.close()  # or it would count as a user of the model for good
                print(f"The model {printable(model.name)} is ready.", flush=True)
            while True:
                time.sleep(0.2)  # a signal that another thread receives would not end a longer wait


def _model_options(given: dict[str, Any]) -> LoadOptions | None:
    if given and "source" not in given:
        flag = next(each.name for each in flags.LOAD if each.option in given)
        raise ExoError(f"{flag} is for a model. Name one, as in `{_SYNTAX.name} smollm2-135m {flag} ...`.")
    return load_options(given) if given else None


def _listen(port: int | None) -> socket.socket:
    for each in read_servers().running:
        if each.kind == "serve" and port in (None, each.port):
            raise ExoError(
                f"There is already {each}. Use it with exo.connect(), or stop it with `kill {each.pid}`. "
                "To run a second one, give it a --port of its own."
            )
    port = _PORT if port is None else port
    try:
        return socket.create_server((_LOOPBACK, port), backlog=socket.SOMAXCONN)
    except OSError as error:
        cause = "another program has it" if error.errno == errno.EADDRINUSE else os.strerror(error.errno or 0)
        raise ExoError(f"Port {port} cannot be used ({cause}). Choose another with --port.") from None


@contextlib.contextmanager
def _until_signalled() -> Iterator[None]:
    """End the block at the first signal to stop. A second ends the process, and its reapers the models."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as nohup has it
        numbers.append(signal.SIGHUP)

    def stop(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a terminal that closes sends two
        raise KeyboardInterrupt

    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _directions(url: str, port: int) -> str:
    choice = f"port={port}" if len(read_servers().running) > 1 else ""
    return (
        f"Serving at {url}, to this machine only.\n"
        f"  From Python     exo.connect({choice})\n"
        f"  OpenAI clients  {url}exo/v1, with the key that `exo-jupyter key` prints\n"
        f"  To stop         Ctrl-C, or `kill {os.getpid()}`. Its models end with it."
    )


SERVE = Subcommand(_SYNTAX, _serve)
