"""The commands that rank 0 issues in one ordered stream and every rank executes, and their results."""

from typing import Literal

from exo_jupyter.protocol.arrays import Boundary, Tensor
from exo_jupyter.protocol.errors import Failure
from exo_jupyter.protocol.llm.interventions import Found, Probes
from exo_jupyter.protocol.llm.sampling_params import Filters, Sampling
from exo_jupyter.protocol.llm.weights import MatrixRole, ReadMatrix, ReadTensor
from exo_jupyter.protocol.model_spec import Site
from exo_jupyter.protocol.wire import Message, Record

Readout = Literal["sample", "logits", "score"]


class StepSegment(Record, frozen=True):
    """One sequence's part in a step."""

    sequence: int
    start: int  # the position of its first token
    tokens: tuple[int, ...] | None  # None: the token that its previous step samples, which is not known yet
    readout: Readout  # what the last rank makes of the logits of `rows`
    rows: tuple[int, ...] = ()  # indices into `tokens`
    targets: tuple[int, ...] = ()  # for "score": the token that follows each row
    drafted: int = 0  # this many of the last tokens are guesses, and each row is sampled until one is wrong
    # The first token is a guess too, at the last sample of a step in flight. If that or an earlier guess
    # proves wrong, the last rank leaves the segment out, and rank 0 rewinds the others.
    assumed: bool = False
    reread: bool = False  # the sequence has run these tokens before, and its cache stays as it is
    allowed: bytes = b""  # for "sample": a bit for each token that may be chosen, lowest first; empty for all
    spare: int = 0  # as in `engines.base.Segment`
    depth: int | None = None  # likewise, in a Forward. A Step's follows from its Begin
    for_gradient: bool = False  # likewise
    alternatives: int = 0  # for "score": how many of the likeliest tokens to report for each row


class Begin(Message, frozen=True):
    """Begins a request's steps on a sequence. A Conclude ends them. Rereads may nest within them."""

    sequence: int
    request: int
    probes: Probes = Probes()
    sampling: Sampling | None = None
    prompt: tuple[int, ...] = ()  # empty unless a penalty or a filter needs it
    filters: Filters | None = None
    keep_at: int | None = None  # a held cache's length: the request's hooks stay with the rows from there on
    adapter: str = ""  # empty for the base model


class Step(Message, frozen=True):
    segments: tuple[StepSegment, ...]


class Fork(Message, frozen=True):
    sequence: int  # the new one
    source: int
    length: int


class RewindSequence(Message, frozen=True):
    """Cuts a sequence back to `length`. It also undoes a request that failed beyond that."""

    sequence: int
    length: int


class EvictRows(Message, frozen=True):
    sequence: int
    positions: tuple[int, ...]
    heads: Tensor | None = None  # a packed HeadMask, as in `SupportsCacheAccess.evict`


class Create(Message, frozen=True):
    sequence: int
    length: int
    positions: tuple[int, ...]
    heads: Tensor | None = None


class SwapOut(Message, frozen=True):
    sequence: int
    keep: int  # see `SupportsSwap`


class SwapIn(Message, frozen=True):
    sequence: int


class Write(Message, frozen=True):
    sequence: int
    layer: int
    tensors: dict[str, Tensor]


class Free(Message, frozen=True):
    sequence: int


class Exit(Message, frozen=True):
    pass


class Conclude(Message, frozen=True):
    """Ends a request's steps. Yields the attention that was summed, and its failure if it had one."""

    sequence: int
    logits: bool = False  # whether the outcome is the last row of logits that was read, [vocab]


class Choose(Message, frozen=True):
    """Sample from logits that an earlier request left."""

    sequence: int
    position: int
    logits: Tensor  # [vocab]
    allowed: bytes = b""  # as in StepSegment


class Measure(Message, frozen=True):
    """Asks what caches take. Each rank adds Found "bytes", [sequences], with its own number for a layer."""

    sequences: tuple[int, ...]
    checked: int | None = None  # it fails if this sequence is damaged


class Read(Message, frozen=True):
    sequence: int
    layer: int


class Norms(Message, frozen=True):
    sequence: int
    layers: tuple[int, ...]
    name: Literal["keys", "values"]


class Unembed(Message, frozen=True):
    residuals: Tensor
    top_k: int
    adapter: str | None = None  # whose head it is


class CheckGradient(Message, frozen=True):
    """Fails unless every rank can pass a gradient back through a sequence of this length."""

    tokens: int
    routed: bool  # as in `SupportsGradients.check_gradient`


class Backward(Message, frozen=True):
    """Has the owner of `layer` pass a gradient back through it or, for some `rows`, through the head.

    It yields the sites' gradients, any part of the "metric", and Found "reached" with the layer that it has
    come to. At the start of its shard, it also yields what is "passed" to the shard before.
    """

    sequence: int
    layer: int
    rows: tuple[int, ...] = ()
    passed: tuple[Tensor, ...] = ()
    points: frozenset[tuple[Site, int]] = frozenset()  # of the probe, for the ranks of a tensor split


# A change that fails damages its sequence, and whatever next uses that sequence reports the failure.
CacheOperation = Fork | RewindSequence | EvictRows | Create | Write | SwapOut | SwapIn | Free
# Each has a StepResult, with one outcome.
Query = (
    Conclude | Choose | Measure | Read | Norms | Unembed | CheckGradient | Backward | ReadMatrix | ReadTensor
)
Command = Begin | Step | CacheOperation | Query | Exit


class ProbePoints(Record, frozen=True):
    """Where a segment's probe looks, as in `engines.base.Probe`."""

    points: frozenset[tuple[Site, int]]
    queries: tuple[int, ...]


class Forward(Message, frozen=True):
    """What is left of a Step for the ranks of a tensor split: no failed segments, and no sampling."""

    segments: tuple[StepSegment, ...]
    probes: tuple[ProbePoints | None, ...]  # for each segment
    adapters: tuple[str | None, ...]  # likewise
    requests: tuple[int, ...]
    timed: bool  # false during the warm-up


class MatrixRows(Message, frozen=True):
    """Asks each rank of a tensor split for those of these rows that it holds."""

    role: MatrixRole
    layer: int
    start: int
    stop: int
    adapter: str | None = None  # whose update is added


# In a tensor split, rank 0 passes on the commands that reach its engine.
WorkerCommand = (
    Forward | CacheOperation | Measure | Read | Norms | Unembed | CheckGradient | Backward | MatrixRows
)


class WorkerResult(Record, frozen=True):
    """A rank's answer to rank 0 in a tensor split, for one segment of a Forward or for one command."""

    failure: Failure | None = None
    tensors: dict[str, Tensor] = {}
    places: dict[str, tuple[int, ...]] = {}


class Hidden(Message, frozen=True):
    boundary: Boundary


class PipelineMessage(Message, frozen=True):
    """A command on its way from one rank to the next."""

    command: Command
    carried: tuple[Hidden | Failure, ...] = ()  # for each segment of a Step; an error replaces the tensor
    seconds: float = 0.0  # the longest that any rank so far spent on it
    found: tuple[tuple[Found, ...], ...] = ()  # for each segment, by the ranks so far; empty if none


class Sampled(Message, frozen=True):
    token: int
    logprob: float
    alternatives: tuple[tuple[int, float], ...] = ()  # the likeliest first
    further: tuple["Sampled", ...] = ()  # one for each token of the segment's draft that proved right


class Values(Message, frozen=True):
    values: Tensor  # logits [rows, vocab], or logprobs [rows]
    # With alternatives: their ids [rows, count], the likeliest first. `values` is then [rows, 1 + count].
    alternatives: Tensor | None = None


Outcome = Sampled | Values | Failure | None


class StepResult(Message, frozen=True):
    """Carries the outcomes of a step or a query from the last rank back to rank 0, in their order."""

    outcomes: tuple[Outcome, ...]  # for each segment
    seconds: float
    found: tuple[tuple[Found, ...], ...] = ()
