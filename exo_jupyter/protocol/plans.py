"""A plan, as clients see it. Sizes are in bytes."""

from exo_jupyter.protocol.model_spec import Portion
from exo_jupyter.protocol.transports import TransportPlan
from exo_jupyter.protocol.wire import Message, Record


class PlannedRankInfo(Record, frozen=True, kw_only=True):
    rank: int
    host: str
    start: int  # layers, half-open
    stop: int
    engine: str
    threads: int
    weight_bytes: int
    cache_bytes: int  # of one sequence that fills the context
    memory: int  # the two above, working space and the process itself
    portion: Portion | None = None  # in a tensor split, where every rank has all layers
    gpu: str = ""  # the kind that it runs on, if any


class PlannedDraft(Record, frozen=True, kw_only=True):
    """A draft model. Rank 0's `memory` includes all of it, and its `weight_bytes` the weights."""

    source: str
    n_layers: int
    vocab_size: int
    engine: str
    declined: str  # why rank 0's engine does not run it, if it does not
    bits: int | None  # to quantise to while loading
    context: int  # the most tokens in one of its caches
    caches: int  # how many there may be
    weight_bytes: int
    cache_bytes: int  # of all of them
    work_bytes: int


class PlannedHostInfo(Record, frozen=True, kw_only=True):
    host: str
    total_memory: int = 0  # 0 if it could not be reached
    usable_memory: int = 0
    planned_memory: int = 0
    left_out: str = ""  # why it holds no layers


class PlanInfo(Message, frozen=True, kw_only=True):
    model_type: str
    n_layers: int
    ranks: tuple[PlannedRankInfo, ...]  # if nothing fits, the placement that comes closest
    hosts: tuple[PlannedHostInfo, ...]
    context: int
    tokens_per_second: float  # of one stream with a short context; 0 if no speed was measured
    problem: str  # why it does not fit, and what would; empty if it fits
    engine_note: str
    source: str = ""
    revision: str | None = None
    warning: str = ""
    transport: TransportPlan = TransportPlan()
    draft: PlannedDraft | None = None
    adapters: tuple[str, ...] = ()  # their names. The ranks' `weight_bytes` include them
    base: str | None = None  # where `source` is an adapter alone, the model under it
