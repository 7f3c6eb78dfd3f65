"""Finds the SHA-256 of this host's files, and remembers each for as long as its file stays untouched."""

import contextlib
import hashlib
import os
from pathlib import Path

from exo_jupyter.protocol.atomic_write import write_whole
from exo_jupyter.protocol.files import own_cache


def sha256(path: Path) -> str:
    """A file's digest. It is read only if it has changed since it was last read."""
    stamp = _stamp(path)
    with contextlib.suppress(OSError, ValueError):
        then, digest = _record(path).read_text().split()
        if then == stamp:
            return digest
    digest = read_sha256(path)
    remember(path, digest, stamp)  # with the earlier stamp, so that a write during the reading counts
    return digest


def read_sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def remember(path: Path, digest: str, stamp: str | None = None) -> None:
    """Keep a digest for the file as it was at `stamp`; by default, as it is now."""
    with contextlib.suppress(OSError):  # the file is then read again next time
        write_whole(_record(path), f"{stamp or _stamp(path)} {digest}".encode())


def _stamp(path: Path) -> str:
    """A program can set the modification time back, but not the time of the inode's change."""
    found = path.stat()
    return f"{found.st_ino}-{found.st_size}-{found.st_mtime_ns}-{found.st_ctime_ns}"


def _record(path: Path) -> Path:
    return own_cache() / "checksums" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
