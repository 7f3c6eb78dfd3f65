"""Runs a command in a network namespace of its own, where it has a loopback interface and nothing else.

    python -m exo_jupyter.agent.confinement [COMMAND...]

No option keeps mpirun from listening on every interface, so it is given none that others can reach. Unix
sockets on disk still lead out. Without a command, the exit status says whether this system allows it.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

from exo_jupyter.protocol.messages.agent import CONFINED_VARIABLE

_NEW_USER, _NEW_NETWORK = 0x10000000, 0x40000000  # CLONE_NEWUSER, CLONE_NEWNET
_SET_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS, IFF_UP
_INTERFACE_REQUEST = struct.Struct("16sH22x")  # struct ifreq, with its flags


def confine() -> None:
    """For a process with one thread, on Linux. Raises OSError where the system forbids it."""
    user, group = os.geteuid(), os.getegid()
    # Others need a user namespace for the right to do this. In one, root could not read other users' files.
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_NETWORK | (_NEW_USER if user else 0)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, _INTERFACE_REQUEST.pack(b"lo", _UP))


def main(command: list[str]) -> None:
    try:
        confine()
    except OSError as error:
        sys.exit(f"Cannot make a private network ({error.strerror}). Load with transport='encrypted'.")
    if command:
        try:
            os.execvpe(command[0], command, os.environ | {CONFINED_VARIABLE: "1"})
        except OSError as error:
            sys.exit(f"Cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    main(sys.argv[1:])
