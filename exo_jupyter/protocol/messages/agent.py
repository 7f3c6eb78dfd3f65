"""Messages between the Jupyter machine and a host's agent, as frames on the agent's standard streams.

The agent first prints GREETING, with its build if it is remote, since a login script may print anything.
It then answers each request once, in order. An empty frame only shows that the sender is still there.
"""

from exo_jupyter.protocol.errors import Failure
from exo_jupyter.protocol.files import File, Manifest
from exo_jupyter.protocol.storage import HostStorage
from exo_jupyter.protocol.wire import Message, Record

GREETING = "exo-jupyter agent "
CANNOT_CONNECT = "it cannot connect back to"  # from a Slurm node's end of the tunnel
LABEL_BYTES = 16  # of a tether's label
RENDEZVOUS_VARIABLE = "EXO_JUPYTER_RENDEZVOUS"  # the path of a rank's rendezvous
RANK_VARIABLE = "EXO_JUPYTER_RANK"  # its number, unless mpirun started it
CONFINED_VARIABLE = "EXO_JUPYTER_CONFINED"  # set inside a private network
TMPDIR_VARIABLE = "EXO_JUPYTER_TMPDIR"  # the host's usual temporary directory
INSPECT_SECONDS = 120  # for an answer to InspectHost that names engines, each of which may ask its GPU
MEASURE_SECONDS = 120  # for an answer to MeasureSpeed: the first on a host compiles the kernels


def rank_tag(rank: int) -> str:
    """Begins a line of that rank's output on the agent's stderr. It has the form of mpirun's own tags."""
    return f"[0,{rank}]<stderr>: "


class Interface(Record, frozen=True):
    name: str
    address: str  # IPv4 with its prefix, such as "10.0.0.2/24"


class HostEngine(Record, frozen=True, kw_only=True):
    """How one engine stands on a host."""

    lack: str = ""  # why it cannot run there, as a clause
    remedy: str = ""  # for that, as a sentence, if there is one
    gpu: str = ""  # the kind that it would use, such as "CUDA"
    gpu_fault: str = ""  # what to do, if it is built for a GPU and has found none


class HostReport(Message, frozen=True, kw_only=True):
    hostname: str
    platform: str  # such as "Linux x86_64"
    python: str  # its path
    python_version: str
    packages: dict[str, str]  # the version of each that matters and is installed
    engines: dict[str, HostEngine]
    gpu_engines: frozenset[str]  # those whose GPU the figures of memory allow for
    cores: int
    total_memory: int
    free_memory: int  # what models could take now, with some left for the system
    free_disk: int  # where the model cache is
    interfaces: tuple[Interface, ...]  # those that are up, less loopback
    ssh_addresses: tuple[str, ...]  # the two ends of the ssh connection: the Jupyter machine's, then its own
    wired_limit: int = 0  # on a Mac: the bytes that Metal lets all programs keep in memory together

    @property
    def is_mac(self) -> bool:
        return self.platform.startswith("Darwin")

    @property
    def gpu(self) -> bool:
        return bool(self.gpu_engines)


class InspectHost(Message, frozen=True):
    """Answered by a HostReport. Asking an engine for its GPU's memory takes seconds, so few are asked."""

    engines: tuple[str, ...] = ()  # those whose memory is wanted; by default, the one that `auto` prefers


class Ping(Message, frozen=True):
    """Answered by Done."""


class MeasureSpeed(Message, frozen=True):
    engine: str
    threads: int
    fresh: bool = False  # even if a recent measurement is on file
    bits: int = 16  # of the weights: 4, 8 or 16


class Speed(Message, frozen=True):
    bytes_per_second: float  # of weights, while decoding


class TryMpi(Message, frozen=True):
    """Answered by MpiWorks."""


class MpiWorks(Message, frozen=True):
    library: str  # its name and version


class Listen(Message, frozen=True):
    """Wait a few seconds, at this address only, for a host that was asked to TimeLink."""

    address: str


class Listening(Message, frozen=True):
    address: str
    port: int
    token: bytes  # what the other host must send first


class TimeLink(Message, frozen=True):
    address: str  # this host's own, on the network that is timed
    peer: Listening
    quick: bool = False  # for a plan: the round trip alone, and little patience


class LinkSpeed(Message, frozen=True):
    round_trip: float  # seconds
    bytes_per_second: float  # from the peer to this host; 0 if it was not measured


class Tether(Message, frozen=True):
    """Open an idle connection (a tether) to the Manager, and end everything if it ever breaks."""

    address: str
    port: int


class Tethered(Message, frozen=True):
    label: bytes  # what the Manager sent on that connection, by which it tells it from a stranger's


class TakeStock(Message, frozen=True):
    """Say which of a model's files this host lacks. Later requests about files refer to that model."""

    manifest: Manifest
    prune: bool = False  # first delete the copies of a folder's earlier files


class Stock(Message, frozen=True):
    folder: str
    held: dict[str, int]  # for each file that is not whole here, the bytes that an earlier transfer left
    free_disk: int


class ReadFile(Message, frozen=True):
    file: File
    offset: int
    length: int


class Data(Message, frozen=True):
    data: bytes


class WriteFile(Message, frozen=True):
    file: File
    offset: int
    data: bytes


class Hash(Message, frozen=True):
    """Answered by Digest."""

    file: File


class Verify(Message, frozen=True):
    """Discard a file that this host holds unless it has this digest. Answered by its Digest."""

    file: File
    sha256: str


class Digest(Message, frozen=True):
    sha256: str


class Commit(Message, frozen=True):
    """Put a written file in place if it has this digest, and discard it if not. Answered by its Digest."""

    file: File
    sha256: str  # empty if nobody states one


class ListStored(Message, frozen=True):
    """Answered by HostStorage."""


class RemoveStored(Message, frozen=True):
    """Answered by a HostStorage of what is gone."""

    name: str  # as it was listed


class FindDownloads(Message, frozen=True):
    sources: tuple[str, ...]


class Downloads(Message, frozen=True):
    # By source and revision, the weight files that it lacks. A revision that lacks more is not there.
    lacking: dict[str, dict[str, tuple[str, ...]]]


class RunJob(Message, frozen=True, kw_only=True):
    """The last request. It is answered when the command's whole process tree is gone: by itself, or killed
    because the agent's input closed or its tether broke."""

    ranks: tuple[int, ...]  # those of this host
    rendezvous: bytes
    threads: int  # of each
    daemon_arguments: tuple[str, ...] | None = None  # for Open MPI's daemon, if that is to start the ranks


class Exited(Message, frozen=True):
    rank: int  # the first to end; for a daemon, the first of its host
    code: int | None  # minus its signal; None if the agent ended it


class Done(Message, frozen=True):
    pass


AgentRequest = (
    InspectHost
    | Ping
    | MeasureSpeed
    | TryMpi
    | Listen
    | TimeLink
    | Tether
    | TakeStock
    | ReadFile
    | WriteFile
    | Hash
    | Verify
    | Commit
    | ListStored
    | RemoveStored
    | FindDownloads
    | RunJob
)
AgentReply = (
    HostReport
    | Speed
    | MpiWorks
    | Listening
    | LinkSpeed
    | Tethered
    | Stock
    | Data
    | Digest
    | HostStorage
    | Downloads
    | Exited
    | Done
    | Failure
)
