"""Lets only the holder of one key into a ZeroMQ context's sockets: CURVE alone admits any client."""

import zmq


def open_gate(context: zmq.Context[zmq.Socket[bytes]]) -> zmq.Socket[bytes]:
    """The socket on which ZeroMQ asks about each client. Call `admit` whenever it is readable."""
    gate = context.socket(zmq.REP)
    gate.bind("inproc://zeromq.zap.01")
    return gate


def admit(gate: zmq.Socket[bytes], public_key: bytes) -> None:
    """Let the waiting client in if it has this key, which is raw and not Z85, or else refuse it."""
    version, request, *_, mechanism, key = gate.recv_multipart()
    known = mechanism == b"CURVE" and key == public_key
    gate.send_multipart([version, request, b"200" if known else b"400", b"", b"", b""])
