"""Messages between a client and the Manager.

The Manager's first frame is its version alone, so that any two releases can tell that they differ.
"""

from typing import Literal

from exo_jupyter.protocol.cards import CatalogInfo, ModelCard
from exo_jupyter.protocol.diagnosis import Diagnosis
from exo_jupyter.protocol.hosts import Advertised, Host, Hosts
from exo_jupyter.protocol.llm.interventions import HookCode
from exo_jupyter.protocol.llm.requests import Output, Work
from exo_jupyter.protocol.load_options import LoadOptions
from exo_jupyter.protocol.messages.rank import Progress
from exo_jupyter.protocol.plans import PlanInfo
from exo_jupyter.protocol.status import LogLine, ModelInfo
from exo_jupyter.protocol.storage import StorageInfo
from exo_jupyter.protocol.wire import Message, Record

SOCKET_VARIABLE = "EXO_JUPYTER_SOCKET"

Replace = Literal["never", "if nothing is lost", "always"]


class ModelRef(Record, frozen=True):
    """One load of a model or, without `id`, whatever now has the name."""

    name: str
    id: str | None = None
    identity: str = ""  # of a kernel's handle, which goes on with a later load that has the same


class Introduce(Message, frozen=True):
    """A client's first call, which says whose its requests and caches are."""

    name: str  # a notebook's or a script's
    kernel: str  # Jupyter's id of it; empty if it is none


class Load(Message, frozen=True):
    options: LoadOptions
    replace: Replace
    hub_settings: dict[str, str]  # the caller's HF_* variables: a notebook may set them after it starts


class MakePlan(Message, frozen=True):
    options: LoadOptions
    hub_settings: dict[str, str]


class FitCards(Message, frozen=True):
    """Asks which models would fit the hosts. The caller reads the cards, as it does for a load."""

    cards: tuple[ModelCard, ...]
    problems: tuple[str, ...]
    hosts: Hosts | None  # None: this machine and the saved ones
    hub_settings: dict[str, str]


class Unload(Message, frozen=True):
    target: ModelRef
    if_unshared: bool = False  # refuse if another client uses it


class Describe(Message, frozen=True):
    target: ModelRef


class Watch(Message, frozen=True):
    """Asks for a model's Availability, now and at each change, until the call is cancelled."""

    target: ModelRef


class ListModels(Message, frozen=True):
    pass


class ReadLogs(Message, frozen=True):
    target: ModelRef


class Submit(Message, frozen=True):
    """Passes work to a model's rank 0, whose outputs are the answers."""

    target: ModelRef
    work: Work
    hooks: tuple[HookCode, ...] = ()
    ticket: str = ""  # by which a route can cancel it; by default, the Manager chooses
    paused: bool = False


class BeginMap(Message, frozen=True):
    """Until it is abandoned, the Submits with this ticket are shown and cancelled as one."""

    target: ModelRef
    ticket: str
    total: int  # prompts


class Abandon(Message, frozen=True):
    """Cancels the call with the same id, which still gets its last answer."""


class SetPaused(Message, frozen=True):
    """Pauses or resumes the Submit with the same id. It gets no answer of its own."""

    paused: bool


class ListHosts(Message, frozen=True):
    pass


class AddHost(Message, frozen=True):
    host: Host


class RemoveHost(Message, frozen=True):
    address: str


class Discover(Message, frozen=True):
    pass


class Diagnose(Message, frozen=True):
    hosts: Hosts | None  # None: this machine and the saved ones
    interface: str | None
    hub_settings: dict[str, str]
    self_test: bool = False  # it sends Progress for each of its loads


class SetUp(Message, frozen=True):
    """Asks to install this build on a host. Progress answers it any number of times, and then Installed."""

    host: Host
    engines: tuple[str, ...] | None = None  # beside those of a plain install; None: all that are here


class ListStorage(Message, frozen=True):
    hosts: Hosts | None  # None: this machine and the saved ones
    hub_settings: dict[str, str]


class RemoveStorage(Message, frozen=True):
    names: tuple[str, ...]  # what was typed, and what it may stand for. The first that is stored goes
    hosts: Hosts | None
    hub_settings: dict[str, str]


HostQuestion = ListHosts | AddHost | RemoveHost | Discover | Diagnose | SetUp | ListStorage | RemoveStorage
Question = (
    Introduce
    | Load
    | MakePlan
    | FitCards
    | Unload
    | Describe
    | Watch
    | ListModels
    | ReadLogs
    | Submit
    | BeginMap
    | Abandon
    | SetPaused
    | HostQuestion
)


class ManagerCall(Record, frozen=True):
    """A question on the wire. Every ManagerReply to it has the same `id`."""

    id: int
    body: Question


class Described(Message, frozen=True):
    info: ModelInfo
    started: bool = False  # by this call


class Availability(Message, frozen=True):
    """Whether a handle's model can serve it. widgets/shared/liveness.ts shows these states."""

    state: Literal["current", "updating", "gone"]
    note: str = ""  # why it is not current
    load_id: str = ""  # of the load that serves the handle, if one does
    offers: tuple[ModelRef, ...] = ()  # once it is gone: other models that are ready


class Listing(Message, frozen=True):
    models: tuple[ModelInfo, ...]


class Logs(Message, frozen=True):
    lines: tuple[LogLine, ...]


class SavedHosts(Message, frozen=True):
    hosts: tuple[Host, ...]


class Discovered(Message, frozen=True):
    machines: tuple[Advertised, ...]


class Installed(Message, frozen=True):
    python: str  # its path on the host


HostResponse = SavedHosts | Discovered | Diagnosis | Progress | Installed | StorageInfo
Response = Described | Availability | Listing | Logs | PlanInfo | CatalogInfo | Output | HostResponse


class ManagerReply(Record, frozen=True):
    id: int
    body: Response
    last: bool
