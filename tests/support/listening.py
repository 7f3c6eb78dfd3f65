"""The ports at which processes listen, in whichever network namespace they are."""

import contextlib
import os
import socket
import sys

import psutil

_LISTENING = {"tcp": "0A", "udp": "07"}  # states, as /proc has them


def listening(processes, network_of):
    """(protocol, address, port) for those of `processes`' sockets that are in that process's network."""
    if sys.platform != "linux":
        links = (link for process in processes for link in process.net_connections("inet") if not link.raddr)
        return {("tcp" if link.type == socket.SOCK_STREAM else "udp", *link.laddr) for link in links}
    owned = {target for process in processes for target in _descriptors(process)}
    found = set()
    for table in ("tcp", "tcp6", "udp", "udp6"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/{network_of}/net/{table}") as rows:
            for fields in map(str.split, rows.readlines()[1:]):
                if fields[3] == _LISTENING[table[:3]] and f"socket:[{fields[9]}]" in owned:
                    address, port = fields[1].split(":")
                    found.add((table[:3], _address(address), int(port, 16)))
    return found


def _descriptors(process: psutil.Process):
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{process.pid}/fd"):
            with contextlib.suppress(OSError):
                yield os.readlink(f"/proc/{process.pid}/fd/{name}")


def _address(digits):
    words = (int(digits[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(digits), 8))
    return socket.inet_ntop(socket.AF_INET if len(digits) == 8 else socket.AF_INET6, b"".join(words))
