"""Keeps the key of exo/v1 in a file.

Clients make and replace it, and the server reads it for each request.
"""

import contextlib
import fcntl
import os
import secrets
from pathlib import Path
from typing import Annotated

import msgspec

from exo_jupyter.protocol.atomic_write import write_whole
from exo_jupyter.protocol.errors import ExoError, cause_of
from exo_jupyter.protocol.files import decode_text, own_config

KEY_FILE_VARIABLE = "EXO_JUPYTER_KEY_FILE"  # by which a server tells its kernels and terminals of its file
PREFIX = "exo-"
_VERSION = 1


class _Versioned(msgspec.Struct):
    version: int


class _File(_Versioned):
    key: Annotated[str, msgspec.Meta(pattern=rf"^{PREFIX}[A-Za-z0-9_-]{{32,}}\Z")]


def key_path() -> Path:
    return Path(os.environ.get(KEY_FILE_VARIABLE) or own_config() / "api-key.json")


def read_key(path: Path) -> str | None:
    """The key, or None if there is none yet. An error never quotes the file."""
    try:
        text = decode_text(path.read_bytes())
        if (version := msgspec.json.decode(text, type=_Versioned).version) == _VERSION:
            return msgspec.json.decode(text, type=_File).key
        cause = f"it has version {version}, which needs a newer exo-jupyter"
    except FileNotFoundError:
        return None
    except OSError as error:
        cause = cause_of(error)
    except (ValueError, msgspec.DecodeError, RecursionError):
        cause = "it is damaged"
    raise ExoError(
        f"The API key in {path} cannot be read ({cause}). `exo-jupyter key --rotate` makes another."
    )


def ensure_key(path: Path, *, rotate: bool) -> str:
    """The key, made if need be. Those who ask for the first at the same moment all get the same one."""
    if not rotate and (key := read_key(path)):
        return key
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            with contextlib.suppress(OSError):  # a file system without locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            if rotate or not (key := read_key(path)):
                key = PREFIX + secrets.token_hex(32)
                data = msgspec.json.encode(_File(_VERSION, key)) + b"\n"
                write_whole(Path(os.path.realpath(path)), data, private=True)
    except OSError as error:
        raise ExoError(
            f"The API key cannot be saved in {path} ({cause_of(error)}). Make it and its folder writable."
        ) from None
    return key
