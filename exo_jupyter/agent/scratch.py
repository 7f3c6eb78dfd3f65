"""Makes private directories for sockets, keys and Open MPI's own files."""

import os
import re
import tempfile
from pathlib import Path

# A Unix socket's whole path must fit in 104 bytes on macOS, and mpirun splits paths at spaces and colons.
_PLAIN_PATH = re.compile(r"[\w./+-]{1,60}", re.ASCII)


def private_directory(*, lasting: bool = False) -> Path:
    """A new 0700 directory with a short path; in memory where the system offers that.

    A `lasting` one is for what must be found later. It avoids the places that systemd empties when the user
    logs out, even if their services go on.
    """
    for parent in ("/dev/shm", tempfile.gettempdir()):
        if lasting and any(map(Path(parent).is_relative_to, ("/dev/shm", "/run/user"))):
            continue
        if _PLAIN_PATH.fullmatch(parent) and os.access(parent, os.W_OK):
            return Path(tempfile.mkdtemp(prefix="exo-", dir=parent))
    return Path(tempfile.mkdtemp(prefix="exo-", dir="/tmp"))
