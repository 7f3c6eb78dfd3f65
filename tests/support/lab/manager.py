"""A real Manager in a process of its own, as a Jupyter server would hold it. Also that process's script."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock


@dataclass
class RunningManager:
    process: subprocess.Popen
    socket: Path


@contextlib.contextmanager
def manager_on(machine, environment):
    from exo_jupyter.client.rpc import connection
    from exo_jupyter.protocol.messages.client import SOCKET_VARIABLE

    process = machine.popen(
        *(machine.python, "-P", __file__),
        environment=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # so that it lives to tidy up when the whole test run is killed
    )
    with contextlib.ExitStack() as stack:
        machine.fixtures.add(process.pid)
        stack.callback(machine.fixtures.discard, process.pid)
        running = stack.enter_context(contextlib.ExitStack())  # unwinds after the process has ended
        stack.callback(_stop, process)
        socket = process.stdout.readline().strip()
        assert socket, "The Manager did not start; stderr says why."
        running.callback(shutil.rmtree, Path(socket).parent, ignore_errors=True)  # a killed Manager leaves it
        stack.callback(_restore_variable, SOCKET_VARIABLE, os.environ.get(SOCKET_VARIABLE))
        os.environ[SOCKET_VARIABLE] = socket
        stack.enter_context(mock.patch.object(connection, "_shared", None))
        yield RunningManager(process, Path(socket))


def _restore_variable(name, value):
    os.environ.pop(name, None)
    if value is not None:
        os.environ[name] = value


def _stop(process):
    with process:
        process.stdin.close()
        process.send_signal(signal.SIGCONT)  # a test may have frozen it
        try:
            process.wait(60)
        finally:
            process.kill()


def _serve():
    from exo_jupyter.cluster.service import Service

    service = Service()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        print(service.submit(service.listen()).result(), flush=True)
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # nobody reads the pipe any more
        sys.stdin.read()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        service.close().result()


if __name__ == "__main__":
    _serve()
