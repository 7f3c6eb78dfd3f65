"""The models on the hosts' disks."""

import hashlib
from pathlib import Path
from typing import Literal

from exo_jupyter.protocol.wire import Message, Record

StoredKind = Literal["hub", "copy"]  # in the Hugging Face cache, or our copy of a folder
Contents = Literal["whole", "partial", "other"]  # "other": weights that are no checkpoint for us


class Stored(Record, frozen=True):
    """One model on one host's disk, with all its revisions."""

    name: str  # a Hub id, or a copy's `own_name`
    kind: StoredKind
    path: str
    bytes: int
    contents: Contents
    in_use: bool


class HostStorage(Message, frozen=True):
    """After a removal, `models` are those that are gone, with the bytes that were freed."""

    models: tuple[Stored, ...] = ()
    free_disk: int | None = None  # where the Hugging Face cache is; None if the host could not be asked
    problem: str = ""


class StorageInfo(Message, frozen=True):
    hosts: dict[str, HostStorage]

    @property
    def problems(self) -> list[str]:
        return [f"{host} is left out: {each.problem}" for host, each in self.hosts.items() if each.problem]


def own_name(source: str, *key: str) -> str:
    """What we call a folder of ours that stands for the user's folder `source`."""
    digest = hashlib.sha256("\0".join([source, *key]).encode()).hexdigest()[:12]
    return f"{Path(source).name[:100]}-{digest}"
