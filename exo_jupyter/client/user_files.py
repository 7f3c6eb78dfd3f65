"""Finds, measures and writes the files that users name."""

import os
import stat
from pathlib import Path

from exo_jupyter.protocol.errors import ExoError

PathLike = str | os.PathLike[str]


def located(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ExoError(f"path must be the name of a file, not {type(path).__name__}.")
    return Path(os.path.realpath(os.path.expanduser(path)))


def file_size(path: Path) -> int:
    """The size in bytes. Anything but a file raises OSError, since opening a pipe could wait for ever."""
    found = path.stat()
    if not stat.S_ISREG(found.st_mode):
        raise OSError("it is not a file")
    return found.st_size


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    """Write all of `data`. A disk that is nearly full takes a part, and fails only at the next try."""
    rest = memoryview(data)
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[written:], offset + written
