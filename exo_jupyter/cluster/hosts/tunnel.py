"""The Jupyter machine's end of the tunnel to an agent on a Slurm node: what ssh is for another host.

    python -m exo_jupyter.cluster.hosts.tunnel JOB NODE PYTHON

Its standard input is a socket, which it joins to the agent's streams. It is a process of its own so that,
like ssh, it keeps the connection alive while the Manager is busy or suspended.
"""

import contextlib
import os
import re
import select
import socket
import subprocess
import sys
import time

import zmq
import zmq.utils.z85
from zmq.utils.monitor import recv_monitor_message

from exo_jupyter.agent.programs import python_module
from exo_jupyter.agent.tunnel import MARK, Watchers, curve_socket, deliver, forward
from exo_jupyter.cluster.curve_gate import admit, open_gate
from exo_jupyter.cluster.hosts import slurm
from exo_jupyter.cluster.hosts.errors import SlurmError

_EXIT_SECONDS, _ABRUPT_SECONDS = 5.0, 0.5  # for srun, after the stream has ended or has broken
_OFFER = re.compile(rf"^{MARK}([0-9a-f]{{80}}) (\S+)\n".encode(), re.MULTILINE)


class _Tunnel:
    def __init__(self, job: int, node: str, python: str) -> None:
        self._node = node
        self._deadline = time.monotonic() + slurm.START_SECONDS
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._gate = open_gate(context)
        self._link, public_key = curve_socket(context)
        self._link.curve_server = True
        self._link.zap_domain = b"node"
        self._node_key = b""
        task = python_module("exo_jupyter.agent.tunnel", public_key, python=python)
        self._srun = slurm.start_step(job, node, task)
        assert self._srun.stdout
        self._output = self._srun.stdout.fileno()

    def run(self, local: socket.socket) -> int:
        """Returns srun's status."""
        try:
            ended = self._listen() and self._serve(local)
            if ended:
                self._link.close()  # which lets the node's end exit
            code = self._srun.wait(_EXIT_SECONDS if ended else _ABRUPT_SECONDS)
        except subprocess.TimeoutExpired:
            raise SlurmError("it stopped answering", slurm.node_advice(self._node)) from None
        finally:
            self._srun.kill()
            self._srun.wait()
        if code < 0:
            raise SlurmError(f"its srun was killed by signal {-code}", "Try again.")
        return code

    def _listen(self) -> bool:
        """On the one address at which the node sees this machine. False if the step has ended instead."""
        printed = b""  # a site's task prolog may print anything
        while not (offer := _OFFER.search(printed)):
            if not select.select([self._output], [], [], self._time_left())[0]:
                continue
            if not (piece := os.read(self._output, 2**16)):
                return False
            printed += piece
        self._node_key, address = zmq.utils.z85.decode(bytes.fromhex(offer[1].decode())), offer[2].decode()
        try:
            port = self._link.bind_to_random_port(f"tcp://{address}")
        except zmq.ZMQError:
            raise SlurmError(
                f"it sees this machine as {address}, which is none of this machine's IPv4 addresses",
                "Start Jupyter on a node of the job, and outside any container that has its own network.",
            ) from None
        assert self._srun.stdin
        with contextlib.suppress(BrokenPipeError):
            os.write(self._srun.stdin.fileno(), b"%d\n" % port)
        return True

    def _serve(self, local: socket.socket) -> bool:
        """Returns whether the agent's stream ended in good order."""
        while not self._link.poll(0):
            ready = zmq.select([self._link, self._gate, self._output], [], [], self._time_left())[0]
            if self._gate in ready:
                self._admit()
            if self._output in ready and self._step_has_ended():
                return False
        first = self._link.recv(copy=False)
        descriptor = first.get(zmq.SRCFD)
        # Only from now on, since a stranger who has left may have had the same descriptor.
        losses = self._link.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        watchers: Watchers = {
            self._gate: self._admit,
            self._output: self._step_has_ended,
            losses: lambda: recv_monitor_message(losses)["value"] == descriptor,
        }
        return deliver(first.bytes, local) or forward(self._link, local, watchers, until_its_end=True)

    def _admit(self) -> bool:
        admit(self._gate, self._node_key)
        return False

    def _step_has_ended(self) -> bool:
        return not os.read(self._output, 2**16)

    def _time_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            problem = f"Slurm started nothing there within {slurm.START_SECONDS} s"
            raise SlurmError(problem, slurm.node_advice(self._node))
        return left


def main() -> None:
    job, node, python = int(sys.argv[1]), sys.argv[2], sys.argv[3]
    local = socket.socket(fileno=0)
    try:
        try:
            code = _Tunnel(job, node, python).run(local)
        except SlurmError:
            slurm.read_node(job, node)  # the end of the job would be the better explanation
            raise
        if code:
            slurm.read_node(job, node)
    except SlurmError as error:
        sys.exit(slurm.as_line(error))
    sys.exit(code)


if __name__ == "__main__":
    main()
