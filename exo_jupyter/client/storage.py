"""The models on the hosts' disks, and how to free one."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from exo_jupyter.client.facade import Facade
from exo_jupyter.client.loading import hub_settings
from exo_jupyter.client.presenter import DisplayedAsHtml, DisplayList, presenter
from exo_jupyter.client.rpc.connection import shared_connection
from exo_jupyter.config.hostfile import read_hosts
from exo_jupyter.config.model_cards import read_card_files
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import ExoError
from exo_jupyter.protocol.hosts import Host
from exo_jupyter.protocol.messages.client import ListStorage, RemoveStorage
from exo_jupyter.protocol.storage import Contents, StorageInfo, StoredKind, own_name
from exo_jupyter.protocol.units import size


@dataclass(frozen=True, repr=False)
class StoredModel(DisplayedAsHtml):
    """One model on one host's disk, with all its revisions.

    Attributes:
        name: Its Hub id. A folder's copy has the folder's name, and a digest of its path.
        kind: "hub" in the Hugging Face cache, or "copy" for a folder that was sent to this host.
        contents: "whole"; "partial" for an unfinished download or one shard's files; or "other" for weights
            that exo-jupyter does not load.
        in_use: Whether a model that is loaded or loading needs it.
    """

    host: str
    name: str
    kind: StoredKind
    path: str
    bytes: int
    contents: Contents
    in_use: bool

    def __repr__(self) -> str:
        return f"<StoredModel {self.name!r} on {self.host}: {size(self.bytes)}{', in use' * self.in_use}>"


class Storage(DisplayList[StoredModel], Facade[StorageInfo]):
    """A list of stored models, host by host and the largest first. `problems` names each host left out."""

    def __init__(self, info: StorageInfo) -> None:
        super().__init__(
            StoredModel(host, **msgspec.structs.asdict(model))
            for host, each in info.hosts.items()
            for model in sorted(each.models, key=lambda model: -model.bytes)
        )
        self._inner = info
        self.problems = info.problems

    def __str__(self) -> str:
        return presenter().bundle_of(self)["text/plain"]


class Removal(Storage):
    """What was removed from each host. The `bytes` of each are those that were freed."""


def storage(*, hosts: Sequence[str | Host] | str | os.PathLike[str] | None = None) -> Storage:
    """The models in each host's Hugging Face cache, and the copies of folders that were sent to it.

    Args:
        hosts: As for `load`. Those that cannot be reached are left out, and named in `problems`.
    """
    question = ListStorage(None if hosts is None else read_hosts(hosts), hub_settings())
    return Storage(_ask(question, "looking at the hosts' disks"))


def remove_stored(
    name: str | os.PathLike[str], *, hosts: Sequence[str | Host] | str | os.PathLike[str] | None = None
) -> Removal:
    """Delete a stored model, with all its revisions, and return what was freed on each host.

    Your other tools share the Hugging Face cache, so they lose it too.

    Args:
        name: One that `storage` lists, a short name from the catalog, or the path of a folder whose copies
            are to go. The folder itself always stays.
        hosts: As for `load`. Those that cannot be reached keep it, and are named in `problems`.

    Raises:
        ExoError: No host has it, or none can remove it. If a model uses it, `code` is "model_in_use".
    """
    question = RemoveStorage(_meanings(name), None if hosts is None else read_hosts(hosts), hub_settings())
    return Removal(_ask(question, f"removing {question.names[0]}"))


def _meanings(name: object) -> tuple[str, ...]:
    """What it may be stored as, the most literal first. As in a load, a folder comes before a short name."""
    text = Checks(ExoError).label("name", os.fspath(name) if isinstance(name, os.PathLike) else name, 4096)
    path = os.path.abspath(os.path.expanduser(text))
    if isinstance(name, os.PathLike):
        return path, own_name(path)
    card = None if os.path.isdir(path) else read_card_files().named(text)
    source = card.id if card else path
    return text, own_name(source) if os.path.isabs(source) else source


def _ask(question: ListStorage | RemoveStorage, doing: str) -> StorageInfo:
    return presenter().show_wait("Storage", doing, lambda: shared_connection().ask(question, StorageInfo))
