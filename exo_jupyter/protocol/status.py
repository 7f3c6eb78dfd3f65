"""Snapshots of a model, for clients and for the REST routes."""

import secrets
from typing import Any, Literal

from exo_jupyter.protocol.model_spec import Dtype, Portion
from exo_jupyter.protocol.plans import PlannedHostInfo, PlannedRankInfo
from exo_jupyter.protocol.transports import TransportName
from exo_jupyter.protocol.wire import Record

Status = Literal["loading", "ready", "restarting", "failed", "stopped"]
Action = Literal["", "restarting", "unloading"]
FailedAction = Literal["load", "replace", "restart"]


def new_ticket() -> str:
    """An id for a request, which nobody can guess."""
    return secrets.token_hex(16)


class ProgressLine(Record, frozen=True):
    """One line of loading progress. `done` and `total` are bytes, or 0 where there is nothing to count."""

    label: str  # such as "plan", "download", "rank 0"
    activity: str
    done: int = 0
    total: int = 0
    finished: bool = False


class RankInfo(Record, frozen=True, kw_only=True):
    rank: int
    host: str
    pid: int | None  # None until it has started
    start: int  # layers, half-open
    stop: int
    engine: str
    threads: int
    weight_bytes: int = 0
    cache_bytes: int = 0
    memory: int = 0  # bytes that the process holds
    peak_memory: int = 0
    steps: int = 0
    compute_seconds: float = 0.0
    wait_seconds: float = 0.0  # for other ranks, while requests were running
    stalled_seconds: float = 0.0  # how long it has been at one step, once that is unusually long
    portion: Portion | None = None  # in a tensor split, where every rank has all layers


Placed = PlannedRankInfo | RankInfo


def held(rank: Placed) -> range:
    """The layers or heads that a rank holds."""
    return range(*rank.portion.heads) if rank.portion else range(rank.start, rank.stop)


class RequestInfo(Record, frozen=True, kw_only=True):
    """One request, or all those of one `Model.map`."""

    ticket: str
    kind: str  # "chat", "map", or the name of the work in lower case, such as "generate" or "trace"
    origin: Literal["kernel", "http"]
    owner: str = ""  # a notebook's path, a script's name, or "HTTP" with what the client says of itself
    seconds: int  # since it arrived
    prefilled: int  # tokens of the prompt
    prompt_tokens: int  # 0 until rank 0 has read it
    tokens: int  # generated
    max_tokens: int | None
    paused: bool  # by its caller, or because its outputs are not being read
    done: int = 0  # of a map's prompts
    total: int = 0


class AdapterInfo(Record, frozen=True, kw_only=True):
    name: str
    source: str  # a Hub id, or an absolute path
    revision: str | None
    digest: str  # of its weights and of how they apply: the same under any name, and from any folder
    rank: int  # the largest, of all its matrices
    nbytes: int  # in memory, on all ranks together
    is_default: bool = False  # it is the model's source, and so applies unless a call says otherwise


class ModelInfo(Record, frozen=True, kw_only=True):
    """A snapshot of one model. While it loads, what is not known yet is 0, empty or None."""

    name: str
    id: str  # tells this load from earlier and later ones under the same name
    source: str
    revision: str | None
    status: Status
    error: str | None  # why it failed
    model_type: str
    n_layers: int
    vocab_size: int
    context: int
    dtype: Dtype
    has_chat_template: bool
    engine_note: str  # why `auto` passed over the engines that it prefers
    ranks: tuple[RankInfo, ...]
    stages: tuple[ProgressLine, ...]  # only while loading or restarting
    requests: int  # running or waiting
    restarts: int = 0  # how often it has been relaunched
    last_loss: str | None = None  # what made that necessary
    slowest_rank: int | None = None  # if one clearly holds the others up
    left_out: tuple[PlannedHostInfo, ...] = ()  # hosts that hold no layers
    running: tuple[RequestInfo, ...] = ()  # the oldest requests
    more_running: int = 0  # how many rows `running` leaves out
    tokens_per_second: float = 0.0  # of all requests together, over the last seconds
    generated_tokens: int = 0  # since it was loaded
    held_caches: int = 0
    warning: str = ""  # where the checkpoint contradicts itself, and what was made of it
    bits: int | None = None  # as asked for at load
    cache_bits: int | None = None
    draft: str | None = None  # the source of its draft model
    paused: bool = False  # new requests wait, since its ranks are about to stop, or are starting
    transport: TransportName | None = None
    identity: str = ""  # equal for loads that give the same results; empty until it has been ready
    exposure: str = ""  # what its transport lets others on the network do; empty if nothing
    replaces: str | None = None  # while it loads, the id of the load whose name it will take
    action: Action = ""  # from the moment that it was asked for
    adapters: tuple[AdapterInfo, ...] = ()  # their digests are empty until it has been ready
    base: str | None = None  # where `source` is an adapter alone, the model under it
    base_revision: str | None = None

    def adapter(self, choice: str | None) -> AdapterInfo | None:
        """The one that a request's `AdapterChoice` means; None for the base model."""
        return next(
            (a for a in self.adapters if (a.is_default if choice is None else a.name == choice)), None
        )


class HostInfo(Record, frozen=True, kw_only=True):
    """Sizes are in bytes. What is not known is 0 or empty."""

    host: str
    health: Literal["checking", "up", "down", "unwatched"]  # the last: a model uses it, but it is not saved
    saved: bool = False  # whether the saved list has it, so that it can be removed
    port: int | None = None  # for ssh, if its entry gives one
    problem: str = ""
    platform: str = ""
    cores: int = 0
    gpu: bool = False
    total_memory: int = 0
    model_memory: int = 0  # that ranks hold
    usable_memory: int = 0  # for one more model


class FailureInfo(Record, frozen=True, kw_only=True):
    """An action that came through the routes and failed. It is kept until someone dismisses it."""

    id: str
    name: str  # of the model
    action: FailedAction
    message: str
    time: float  # seconds since the epoch
    options: dict[str, Any] | None  # a load's body, unless it gives more of a host than its name
    has_log: bool


class NameInUse(Record, frozen=True, kw_only=True):
    """The model that has the name which a planned load asks for."""

    id: str
    same: bool  # whether loading would only attach to it
    differences: tuple[str, ...]  # its values of the options that differ, such as "ranks=2"
    losses: tuple[str, ...]  # what replacing it would destroy, each as a clause


class Snapshot(Record, frozen=True):
    models: tuple[ModelInfo, ...]  # every load, so a name repeats while a replacement loads
    hosts: tuple[HostInfo, ...]
    problem: str  # why the saved hosts cannot be read
    failures: tuple[FailureInfo, ...] = ()  # oldest first


class LogLine(Record, frozen=True):
    time: float  # seconds since the epoch
    rank: int | None  # None for the Manager, its helpers and mpirun
    text: str
