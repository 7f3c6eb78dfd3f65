"""Works out, from what each host needs and holds, which files must go where."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from exo_jupyter.cluster.weights.local_folder import require_unaltered
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.files import File, Manifest
from exo_jupyter.protocol.hosts import Host
from exo_jupyter.protocol.messages.agent import Stock
from exo_jupyter.protocol.model_spec import ModelFacts
from exo_jupyter.protocol.plans import PlannedRankInfo
from exo_jupyter.protocol.units import size
from exo_jupyter.protocol.wire import Record

_HASH_BYTES_PER_SECOND = 20e6  # a slow disk


class FileTransfer(Record, frozen=True):
    file: File
    holders: tuple[str, ...]  # the hosts that have it whole; failing those, it comes from the Hub
    receivers: dict[str, int]  # with the bytes that each already has


class TransferPlan(Record, frozen=True):
    """What the transfer helper is asked to do."""

    manifest: Manifest
    hosts: tuple[Host, ...]
    transfers: tuple[FileTransfer, ...]


def needed_files(
    manifest: Manifest, facts: ModelFacts, ranks: Sequence[PlannedRankInfo]
) -> dict[str, set[str]]:
    """The names of the files that each host's ranks read. Every host gets the small ones."""
    needs: dict[str, set[str]] = defaultdict(set)
    for rank in ranks:
        parts = list(facts.layers[rank.start : rank.stop])
        if rank.start == 0 or facts.structure.all_embed:
            parts.append(facts.embedding)
        if rank.stop == len(facts.layers) or facts.structure.all_embed:
            parts.append(facts.head)
        weights = {name for part in parts for name in part.files}
        if engine := facts.engines.get(rank.engine):
            weights.update(*engine.files[rank.start : rank.stop])
        needs[rank.host] |= {
            file.name for file in manifest.files if file.name in weights or not file.is_weights
        }
    return needs


def plan_transfers(
    manifest: Manifest, needs: Mapping[str, set[str]], stocks: Mapping[str, Stock]
) -> list[FileTransfer]:
    """The files to send, from earlier `stocks` by preference. Raises LoadError before a disk would fill."""
    require_unaltered(manifest)
    found = []
    for file in manifest.files:
        lacking = {host: stock.held[file.name] for host, stock in stocks.items() if file.name in stock.held}
        if receivers := {host: held for host, held in lacking.items() if file.name in needs.get(host, ())}:
            found.append(FileTransfer(file, tuple(host for host in stocks if host not in lacking), receivers))
    for host, stock in stocks.items():
        needed = sum(each.file.size - each.receivers[host] for each in found if host in each.receivers)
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
