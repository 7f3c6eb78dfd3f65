"""Messages between the Manager and the processes that it starts."""

from exo_jupyter.protocol.description import Description
from exo_jupyter.protocol.errors import Failure
from exo_jupyter.protocol.files import Manifest
from exo_jupyter.protocol.llm.cache_history import CacheHistory
from exo_jupyter.protocol.llm.interventions import HookCode
from exo_jupyter.protocol.llm.provenance import Provenance
from exo_jupyter.protocol.llm.requests import Output, Work
from exo_jupyter.protocol.messages.agent import Done
from exo_jupyter.protocol.model_spec import (
    CacheBudget,
    Dtype,
    Layer,
    Portion,
    Strategy,
    SurveyedAdapters,
)
from exo_jupyter.protocol.plans import PlannedDraft
from exo_jupyter.protocol.surveys import Surveyed
from exo_jupyter.protocol.transports import Endpoint, Place, TransportName
from exo_jupyter.protocol.wire import Message, Record


class Rendezvous(Record, frozen=True, kw_only=True):
    """What a rank needs to reach its Manager and its peers. It is in a 0600 file, on no command line."""

    address: str
    manager_key: bytes
    public_key: bytes
    secret_key: bytes
    transport: TransportName = "encrypted"
    places: tuple[Place, ...] = ()  # of each rank
    credentials: bytes = b""  # for TLS between hosts


class Limits(Record, frozen=True, kw_only=True):
    """What rank 0 holds all ranks to."""

    context: int  # the most rows that a head may hold
    positions: int  # how far a sequence may go on, if it evicts rows
    vocab_size: int
    chunk: int  # the most prompt tokens in a step
    budgets: tuple[CacheBudget, ...]  # for each rank
    strategy: Strategy = "pipeline"


class DraftShard(Record, frozen=True):
    """The draft model that rank 0 is to load."""

    folder: str
    description: Description
    plan: PlannedDraft


class AdapterFolder(Record, frozen=True):
    """An adapter, on the host that is to read it."""

    name: str
    folder: str
    is_default: bool  # the model was loaded from it
    headers: str | None = None  # as in a Manifest


class Assign(Message, frozen=True, kw_only=True):
    """Tells a rank which shard to load, and how to reach its peers."""

    folder: str
    description: Description
    start: int  # layers, half-open
    stop: int
    engine: str
    threads: int
    dtype: Dtype
    trust_remote_code: bool
    limits: Limits
    sampling: dict[str, int | float]  # the defaults on the model's card
    bits: int | None = None  # to quantise to while loading
    cache_bits: int | None = None
    step_timeout: float
    portion: Portion | None = None  # in a tensor split
    endpoints: tuple[Endpoint, ...] = ()  # of each rank
    draft: DraftShard | None = None
    adapters: tuple[AdapterFolder, ...] = ()


class Serve(Message, frozen=True):
    """Tells rank 0 to begin serving, once every rank has loaded its shard."""

    layers: tuple[Layer, ...]
    provenance: Provenance


class Adopt(Message, frozen=True):
    """A cache that lost ranks held. It is made again when it is next used."""

    cache: int
    history: CacheHistory
    revision: int
    adapter: str = ""


class Start(Message, frozen=True):
    request: int
    work: Work
    resumed: tuple[int, ...] = ()  # the tokens that lost ranks had already emitted for it
    client: int = 0  # clients take turns
    paused: bool = False
    suspect: bool = False  # ranks were lost while they had it: see Attempting


class Pause(Message, frozen=True):
    """Stops a request's steps, or lets them go on."""

    request: int
    paused: bool


class Attempting(Message, frozen=True):
    """Rank 0 says whose work alone the ranks will do, and waits for Noted. So a second loss has a culprit.

    It is sent before the first commands of a suspect request, and with None when they have all returned.
    """

    request: int | None


class Noted(Message, frozen=True):
    pass


class Cancel(Message, frozen=True):
    request: int


class WantHooks(Message, frozen=True):
    request: int


class Hooks(Message, frozen=True):
    codes: tuple[HookCode, ...]  # none if the request has ended


class Rebudget(Message, frozen=True):
    rooms: tuple[int, ...]  # for the caches of each rank, now that other models have come or gone


class Shutdown(Message, frozen=True):
    pass


ManagerCommand = Assign | Serve | Adopt | Start | Pause | Cancel | Hooks | Noted | Rebudget | Shutdown


class Hello(Message, frozen=True):
    size: int  # of the group that it was really started in
    pid: int
    version: str
    endpoint: Endpoint


class Progress(Message, frozen=True):
    """Loading. `done` and `total` are bytes, or 0 where there is nothing to count."""

    activity: str
    done: int = 0
    total: int = 0


class ShardReady(Message, frozen=True):
    weight_bytes: int
    has_chat_template: bool  # known to rank 0 only
    layers: tuple[Layer, ...]
    adapters: dict[str, str] = {}  # the digest of each, from rank 0 only


class Heartbeat(Message, frozen=True, kw_only=True):
    progress: int = 0  # grows whenever the rank gets anything done
    busy: bool = False  # it is loading or computing
    expecting: bool = False  # rank 0 has steps in flight
    requests: tuple[int, ...] = ()  # those that it is busy with
    unheard_rank: int = 0  # the peer that has been silent for longest
    unheard_seconds: float = 0.0
    steps: int = 0
    compute_seconds: float = 0.0
    wait_seconds: float = 0.0
    cache_bytes: int = 0
    memory: int = 0
    peak_memory: int = 0


class Produced(Record, frozen=True):
    """All that one step yields for a request comes together, so a loss never falls between its parts."""

    request: int
    outputs: tuple[Output, ...]


class OutputBatch(Message, frozen=True):
    """A step's requests share one, since every message wakes threads that may want a rank's core."""

    parts: tuple[Produced, ...]


ReportBody = Hello | Progress | ShardReady | Heartbeat | WantHooks | Attempting | OutputBatch | Failure


class Report(Record, frozen=True):
    """Carries any message from a rank to the Manager. A Failure is its last word."""

    rank: int
    body: ReportBody


class Copying(Message, frozen=True):
    host: str
    progress: Progress


class Preflight(Record, frozen=True, kw_only=True):
    """Asks a helper to check a model's files. Answered by Done."""

    model: Manifest
    draft: Manifest | None
    adapters: tuple[AdapterFolder, ...]
    description: Description
    vocab_size: int
    trust_remote_code: bool


class AdapterSurvey(Record, frozen=True, kw_only=True):
    """Asks a helper to check adapters against their base. Answered by SurveyedAdapters."""

    model: Manifest
    description: Description
    n_layers: int
    adapters: tuple[AdapterFolder, ...]
    trust_remote_code: bool


HelperReport = Progress | Copying | Manifest | Surveyed | SurveyedAdapters | Done | Failure
