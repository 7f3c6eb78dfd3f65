"""An encrypted tunnel for an agent's stream under Slurm, and the node's end of it.

    python -m exo_jupyter.agent.tunnel JUPYTER_MACHINES_PUBLIC_KEY

srun carries a task's standard streams in clear, so they are used only to set the tunnel up. This end prints
its public key and the address at which it sees srun, and reads a port. It connects to that port with ZeroMQ's
CURVE, and then runs the agent as sshd would. `cluster.hosts.tunnel` is the other end.
"""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping

import zmq
from zmq.utils.monitor import recv_monitor_message

from exo_jupyter.agent.programs import python_module
from exo_jupyter.protocol.messages.agent import CANNOT_CONNECT
from exo_jupyter.protocol.timeouts import timeouts

MARK = "exo-jupyter tunnel "

_PIECE_BYTES = 2**16  # only a whole message counts as a sign of life, so each must cross a slow link quickly
_STREAM, _LOG = b"s", b"l"  # a message's first byte; with nothing after it, the first is the stream's end

Socket = zmq.Socket[bytes]
Watchers = Mapping[Socket | int, Callable[[], bool]]  # called when readable; true ends the wait


def curve_socket(context: zmq.Context[Socket]) -> tuple[Socket, str]:
    """With new keys, of which the public one is returned in hexadecimal."""
    link = context.socket(zmq.DEALER)
    public_key, link.curve_secretkey = zmq.curve_keypair()
    link.curve_publickey = public_key
    beat = round(1000 * timeouts().connection / 4)  # a silent peer is given up after four, as with ssh
    link.heartbeat_ivl, link.heartbeat_timeout = beat, 3 * beat
    link.maxmsgsize = 2 * _PIECE_BYTES
    # A full queue would hold up the heartbeats. Requests take turns, so no queue grows beyond one of them.
    link.sndhwm = link.rcvhwm = 0
    link.linger = 0
    return link, public_key.hex()


def forward(link: Socket, local: socket.socket, watchers: Watchers, *, until_its_end: bool) -> bool:
    """Copy both ways until a watcher says so, or (if asked) until the far stream ends, which returns True."""
    poller = zmq.Poller()
    for source in (link, local.fileno(), *watchers):
        poller.register(source, zmq.POLLIN)
    while True:
        ready = dict(poller.poll())
        if link in ready:  # before the watchers, so that a peer's last words are heard
            if deliver(link.recv(), local) and until_its_end:
                return True
        elif any(watcher() for source, watcher in watchers.items() if source in ready):
            return False
        if local.fileno() in ready:
            piece = b""
            with contextlib.suppress(ConnectionError):
                piece = local.recv(_PIECE_BYTES)
            _send(link, _STREAM + piece)
            if not piece:
                poller.unregister(local.fileno())


def deliver(message: bytes, local: socket.socket) -> bool:
    """Returns whether it is the end of the far stream."""
    kind, piece = message[:1], message[1:]
    with contextlib.suppress(OSError):  # the local stream has closed, as the next read finds
        if kind == _LOG:
            sys.stderr.buffer.write(piece)
            sys.stderr.buffer.flush()
        elif piece:
            local.sendall(piece)
        else:
            local.shutdown(socket.SHUT_WR)
    return message == _STREAM


def _send(link: Socket, message: bytes) -> None:
    with contextlib.suppress(zmq.Again):  # the peer is gone, as a watcher is about to learn
        link.send(message, zmq.DONTWAIT)


def main() -> None:
    link, public_key = curve_socket(zmq.Context())
    link.curve_serverkey = bytes.fromhex(sys.argv[1])
    link.reconnect_ivl = -1  # a stream cannot be resumed
    events = link.get_monitor_socket(
        zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
    )
    address = os.environ["SLURM_LAUNCH_NODE_IPADDR"]
    print(f"\n{MARK}{public_key} {address}", flush=True)
    if not (port := sys.stdin.readline().strip()):
        return
    link.connect(f"tcp://{address}:{port}")
    answered = events.poll(round(1000 * timeouts().connect))
    if not answered or recv_monitor_message(events)["event"] != zmq.EVENT_HANDSHAKE_SUCCEEDED:
        sys.exit(f"{CANNOT_CONNECT} {address}")

    with socket.socket(type=socket.SOCK_DGRAM) as probe:  # it sends nothing
        probe.connect((address, int(port)))
        # In sshd's words, from which the agent reports the network that is known to work.
        ends = {"SSH_CONNECTION": f"{address} {port} {probe.getsockname()[0]} 0"}
    ours, theirs = socket.socketpair()
    log, writing = os.pipe()  # a traceback or a hook may print a prompt, or activations
    with theirs:
        command, stream = python_module("exo_jupyter.agent", "--remote"), theirs.fileno()
        agent = subprocess.Popen(command, stdin=stream, stdout=stream, stderr=writing, env=os.environ | ends)

    def forward_log() -> bool:
        _send(link, _LOG + os.read(log, _PIECE_BYTES))
        return False

    with ours:
        forward(link, ours, {log: forward_log, events: lambda: True}, until_its_end=False)
    code = agent.wait()
    sys.exit(128 - code if code < 0 else code)


if __name__ == "__main__":
    main()
