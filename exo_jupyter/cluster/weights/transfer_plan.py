"""Works out, from what each host holds, which files must go where."""

from collections.abc import Mapping
from pathlib import Path

from exo_jupyter.config.model_files import files_in
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.files import File, Manifest
from exo_jupyter.protocol.hosts import Host
from exo_jupyter.protocol.messages.agent import Stock
from exo_jupyter.protocol.units import size
from exo_jupyter.protocol.wire import Record

_HASH_BYTES_PER_SECOND = 20e6  # a slow disk


class FileTransfer(Record, frozen=True):
    file: File
    holders: tuple[str, ...]  # the hosts that have it whole; failing those, it comes from the Hub
    takers: dict[str, int]  # with the bytes that each already has


class TransferPlan(Record, frozen=True):
    """What the transfer helper is asked to do."""

    manifest: Manifest
    hosts: tuple[Host, ...]
    deliveries: tuple[FileTransfer, ...]


def deliveries(
    manifest: Manifest, needs: Mapping[str, set[str]], stocks: Mapping[str, Stock]
) -> list[FileTransfer]:
    """Earlier `stocks` are preferred as sources. Raises LoadError before a disk would fill."""
    require_unaltered(manifest)
    found = []
    for file in manifest.files:
        lacking = {host: stock.held[file.name] for host, stock in stocks.items() if file.name in stock.held}
        if takers := {host: held for host, held in lacking.items() if file.name in needs.get(host, ())}:
            found.append(FileTransfer(file, tuple(host for host in stocks if host not in lacking), takers))
    for host, stock in stocks.items():
        needed = sum(each.file.size - each.takers[host] for each in found if host in each.takers)
        if needed > stock.free_disk:
            raise LoadError(
                f"The disk of {host} is too full: the model needs {size(needed)} more in "
                f"{stock.folder}, where {size(stock.free_disk)} are free. Free some space, or move "
                "that cache to a larger disk."
            )
    return found


def hash_seconds(file: File) -> float:
    """How long a host may take to read `file` for its checksum."""
    return 120 + file.size / _HASH_BYTES_PER_SECOND


def altered_files(manifest: Manifest) -> list[File]:
    """The files of a folder's model that were written or removed, so that it cannot be launched again."""
    folder = Path(manifest.folder)
    return (
        [] if manifest.revision else [file for file in manifest.files if not file.is_at(folder / file.name)]
    )


def require_unaltered(manifest: Manifest) -> None:
    if altered := altered_files(manifest):
        raise LoadError(
            f"{altered[0].name} in {manifest.source} has changed or is gone since the model was loaded. To "
            "run what the folder holds now, load it again, with replace=True (--replace) if it is running."
        )


def changed_files(manifest: Manifest) -> set[str]:
    """The files of a folder's model that were written, added or removed since `manifest` was made."""
    folder = Path(manifest.folder)
    try:
        now = files_in(folder, with_code=any(file.is_code for file in manifest.files))
    except (LoadError, OSError):  # it is no longer a model that would load
        now = []
    # With trusted code, the manifest also has the folder's notes and results. Writing those changes no model.
    gone = {file.name for file in manifest.files if not now or not (folder / file.name).exists()}
    return gone | {file.name for file in now if file not in manifest.files}
