"""Groups of ranks on a transport, without a Manager."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

from exo_jupyter.agent.programs import confined, prepare_ranks
from exo_jupyter.agent.scratch import private_directory
from exo_jupyter.cluster.ranks.credentials import new_credentials
from exo_jupyter.cluster.ranks.launchers import mpirun_command
from exo_jupyter.cluster.ranks.transport_choice import can_confine
from exo_jupyter.protocol.transports import Place
from exo_jupyter.rank.distributed.transports.base import peers_of
from exo_jupyter.rank.distributed.transports.connecting import Connector
from exo_jupyter.rank.distributed.transports.sockets import SocketTransport


@contextmanager
def scratch_folder():
    folder = private_directory()
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def in_thread(function, *arguments):
    """Unlike a pool's, a thread that hangs does not keep the test run from ending."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def in_threads(function, items):
    return [future.result(120) for future in [in_thread(function, item) for item in items]]


def connectors(hosts, scratch, credentials=None):
    """One for each rank. Hosts are only names: ranks on different ones talk by TLS, over loopback."""
    places, credentials = [Place(host, "127.0.0.1") for host in hosts], credentials or new_credentials()
    return [Connector(rank, places, credentials, scratch) for rank in range(len(hosts))]


def joined(connector, rank, endpoints):
    peers = peers_of(rank, len(endpoints), "tensor")
    transport = SocketTransport(rank, len(endpoints), peers)
    for peer, connected in connector.connect(peers, endpoints):
        transport.attach(peer, connected)
    return transport


def encrypted_group(hosts):
    with scratch_folder() as scratch:
        waiting = connectors(hosts, scratch)
        endpoints = [connector.endpoint for connector in waiting]
        return in_threads(lambda rank: joined(waiting[rank], rank, endpoints), range(len(hosts)))


def under_mpirun(ranks, module, *arguments, transport="mpi", variables=None, changes=None, first=":"):
    """Runs `module` on each rank, confined where that can be.

    `changes` replaces words of the command, and `first` is a shell command to run before it.
    """
    with scratch_folder() as scratch:
        command = mpirun_command(
            ["localhost"] * ranks, {"localhost": sys.executable}, None, scratch, transport
        )
        command = [(changes or {}).get(word, word) for word in command[: command.index(sys.executable)]]
        command += [sys.executable, "-m", "mpi4py", "-m", module, *map(os.fspath, arguments)]
        command = ["sh", "-c", f'{first}; exec "$@"', "sh", *command]
        environment = prepare_ranks(scratch, b"", 1) | {"PYTHONPATH": str(Path(__file__).parents[2])}
        subprocess.run(
            confined(command) if can_confine() else command,
            env=environment | (variables or {}),
            check=True,
            timeout=280,
        )
