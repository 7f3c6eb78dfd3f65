"""Messages between the Jupyter machine and a host's agent, as frames on the agent's standard streams.

The agent first prints GREETING and its build on a line, since a login script may have printed anything.
It then answers each request once, in order. An empty frame only shows that the sender is still there.
"""

from exo_jupyter.protocol.errors import Failure
from exo_jupyter.protocol.facts import EngineName
from exo_jupyter.protocol.files import File, Manifest
from exo_jupyter.protocol.wire import Message, Record

GREETING = "exo-jupyter agent "
LABEL_BYTES = 16  # of a tether's label
TICKET_VARIABLE = "EXO_JUPYTER_TICKET"  # the path of a rank's ticket
TMPDIR_VARIABLE = "EXO_JUPYTER_TMPDIR"  # the host's usual temporary directory
MEASURE_SECONDS = 120  # for an answer to MeasureSpeed: the first on a host compiles the kernels


class Interface(Record, frozen=True):
    name: str
    address: str  # IPv4 with its prefix, such as "10.0.0.2/24"


class HostReport(Message, frozen=True):
    hostname: str
    platform: str  # such as "Linux x86_64"
    python: str  # its path
    python_version: str
    packages: dict[str, str]  # the version of each that matters and is installed
    gpu: bool
    cores: int
    total_memory: int
    free_memory: int  # what models could take now, with some left for the system
    free_disk: int  # where the model cache is
    interfaces: tuple[Interface, ...]  # those that are up, less loopback
    ssh_addresses: tuple[str, ...]  # the two ends of the ssh connection: the Jupyter machine's, then its own

    @property
    def has_cpu_engine(self) -> bool:
        return "numba" in self.packages and self.platform.startswith("Linux")


class Inspect(Message, frozen=True):
    """Answered by a HostReport."""


class Ping(Message, frozen=True):
    """Answered by Done."""


class MeasureSpeed(Message, frozen=True):
    engine: EngineName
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


class LinkSpeed(Message, frozen=True):
    round_trip: float  # seconds
    bytes_per_second: float  # from the peer to this host


class Tether(Message, frozen=True):
    """Connect to the Manager, and end everything if that connection ever breaks."""

    address: str
    port: int


class Tethered(Message, frozen=True):
    label: bytes  # what the Manager sent on that connection, by which it tells it from a stranger's


class TakeStock(Message, frozen=True):
    """Also chooses the model that later requests about files refer to."""

    manifest: Manifest


class Stock(Message, frozen=True):
    folder: str
    held: dict[str, int]  # for each file that is not whole here, the bytes that an earlier transfer left
    free_disk: int


class Read(Message, frozen=True):
    file: File
    offset: int
    length: int


class Data(Message, frozen=True):
    data: bytes


class Write(Message, frozen=True):
    file: File
    offset: int
    data: bytes


class Hash(Message, frozen=True):
    """Answered by Digest."""

    file: File


class Digest(Message, frozen=True):
    sha256: str


class Commit(Message, frozen=True):
    """Put a written file in place if it has this digest, and discard it if not. Answered by its Digest."""

    file: File
    sha256: str  # empty if nobody states one


class Run(Message, frozen=True):
    """The last request. It is answered when the command's whole process tree is gone: by itself, or killed
    because the agent's input closed or its tether broke."""

    daemon_arguments: tuple[str, ...] | None  # for Open MPI's daemon; None starts a single rank, without MPI
    ticket: bytes
    threads: int


class Exited(Message, frozen=True):
    code: int | None  # minus its signal; None if the agent ended it


class Done(Message, frozen=True):
    pass


Request = (
    Inspect
    | Ping
    | MeasureSpeed
    | TryMpi
    | Listen
    | TimeLink
    | Tether
    | TakeStock
    | Read
    | Write
    | Hash
    | Commit
    | Run
)
Reply = (
    HostReport
    | Speed
    | MpiWorks
    | Listening
    | LinkSpeed
    | Tethered
    | Stock
    | Data
    | Digest
    | Exited
    | Done
    | Failure
)
