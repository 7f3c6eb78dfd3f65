"""Writes a file so that no reader, and no crash, ever sees a part of it."""

import contextlib
import errno
import fcntl
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_TEMPORARIES = ".exo-" + "[0-9a-f]" * 16


@contextlib.contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """What is written becomes `path` once it is whole, and never if the block fails.

    Unless it is `private`, a file keeps its permissions. Of several writers, the last one wins.
    """
    if path.exists():
        _check_replaceable(path)
    _clear_abandoned(path.parent)
    with _temporary(path.parent, 0o600 if private else 0o666) as (temporary, file):
        if path.exists() and not private:
            temporary.chmod(stat.S_IMODE(path.stat().st_mode))
        yield file
        file.flush()
        os.fsync(file.fileno())
        temporary.replace(path)


def write_whole(path: Path, data: bytes, *, private: bool = False) -> None:
    """Replaces `path` with `data`, and makes its folder if need be."""
    path.parent.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)
    with replacing(path, private=private) as file:
        file.write(data)


def _check_replaceable(path: Path) -> None:
    """Refuses a read-only file. A rename asks only for the folder's permissions, and root for none."""
    if not path.is_file():
        raise OSError("it is not a file")
    if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, "it is read-only")


@contextlib.contextmanager
def _temporary(folder: Path, mode: int) -> Iterator[tuple[Path, BinaryIO]]:
    """A new file in `folder`, which is locked for as long as its writer lives."""
    while True:
        temporary = folder / f".exo-{secrets.token_hex(8)}"
        try:
            with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                with contextlib.suppress(OSError):  # on a file system without locks, none is cleared
                    fcntl.flock(file, fcntl.LOCK_EX)
                if temporary.exists():  # else another writer cleared it before it was locked
                    yield temporary, file
                    return
        finally:
            temporary.unlink(missing_ok=True)


def _clear_abandoned(folder: Path) -> None:
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
    for temporary in folder.glob(_TEMPORARIES):
        with contextlib.suppress(OSError), open(os.open(temporary, flags), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            temporary.unlink()
