"""Work on the caches that clients hold. A client names each with a random number of its own."""

import secrets
from typing import Literal

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.llm.interventions import EditSpec, Probes
from exo_jupyter.protocol.wire import Message, Record

MAX_CHANGES = 10_000


class Appended(Message, frozen=True):
    tokens: tuple[int, ...]
    edits: tuple[EditSpec, ...] = ()  # in rank 0's form


class Evicted(Message, frozen=True):
    positions: tuple[int, ...]


class Rewound(Message, frozen=True):
    length: int


class Untraceable(Message, frozen=True):
    why: str  # completes "It cannot be made again, since ..."


Change = Appended | Evicted | Rewound | Untraceable
CacheHistory = tuple[Change, ...]  # an Untraceable stands alone


def new_revision() -> int:
    """Names one state of a cache. It is random, so that no later rank repeats it, and fits in JavaScript."""
    return secrets.randbits(53)


def extended(history: CacheHistory, change: Change) -> CacheHistory:
    """Adds a change. Those that amount to one become one, so that a loop of them keeps the history short."""
    match history[-1:], change:
        case _, Rewound(0):
            return ()
        case (Untraceable(),), _:
            return history
        case _, Untraceable():
            return (change,)
        case _, Appended(_, edits) if Probes(edits).has_hook:
            return (Untraceable("a Hook ran in it, and would have to run again"),)
        case (Appended(earlier, ()),), Appended(later, ()):
            return (*history[:-1], Appended(earlier + later))
        case (Appended(tokens, ()),), Rewound(length) if len(history) == 1:
            return (Appended(tokens[:length]),)
    if len(history) >= MAX_CHANGES:
        return (Untraceable(f"it has been changed over {MAX_CHANGES:,} times"),)
    return (*history, change)


MAX_READ_BYTES = 2_000_000_000  # of one layer or summary: an MPI message has fewer than 2**31 bytes
UNKNOWN_TOKEN = -1  # stands for an evicted one in a file, and in a cache that was restored from it


class OnCache(Message, frozen=True):
    cache: int


class Extend(OnCache, frozen=True):
    """Appends text or tokens. Answered by Rows."""

    addition: str | tuple[int, ...]
    readout: Literal["last", "logits", "score"]
    edits: tuple[EditSpec, ...] = ()
    reply_from: int | None = None  # as in Prefill
    change_id: int = 0  # see Decide


class NextLogits(OnCache, frozen=True):
    """Asks for the logits of the next token. Answered by Rows."""


class Rewind(OnCache, frozen=True):
    rows: int
    change_id: int = 0


class RewindTo(OnCache, frozen=True):
    position: int  # of the next token
    change_id: int = 0


class Evict(OnCache, frozen=True):
    positions: tuple[int, ...]
    revision: int | None = None  # refuse if the cache has changed since
    change_id: int = 0


Revocable = Extend | Rewind | RewindTo | Evict


class Decide(OnCache, frozen=True):
    """Keeps a change or takes it back. It follows every Revocable, whose turn at the cache lasts until then.

    An interrupt may reach the caller when the change has long been made. It is then taken back.
    """

    change_id: int
    keep: bool


class Copy(OnCache, frozen=True):
    target: int


class Release(OnCache, frozen=True):
    """Frees the cache, and cancels all other work on it."""


class Look(OnCache, frozen=True):
    """Work that changes nothing. It waits for earlier work on the cache, but not for a running generation."""


class Examine(Look, frozen=True):
    pass


class ReadLayer(Look, frozen=True):
    """Reads one layer. Answered by a Found for each array."""

    layer: int


class ReadNorms(Look, frozen=True):
    """Reads the norms of keys or values. Answered by a Found for each layer that has rows."""

    name: Literal["keys", "values"]
    layers: tuple[int, ...] | None


class SumAttention(OnCache, frozen=True):
    """Sums the attention that each row receives. Answered by a Found, [heads, rows], for each layer."""

    layers: tuple[int, ...] | None
    queries: tuple[int, ...] | None


class Export(OnCache, frozen=True):
    """Reads all of a cache file but its layers: RowEdits, Found "all_tokens" and, if known, "logits"."""

    held_only: bool = False  # whether to leave out the ids and the edits of evicted tokens


class RowEdits(Message, frozen=True):
    """The edits that made a cache's rows, in rank 0's form. Each names its positions."""

    edits: tuple[EditSpec, ...]


class Import(OnCache, frozen=True):
    """Begins a cache whose layers are then written, in order."""

    all_tokens: tuple[int, ...]
    positions: tuple[int, ...]
    logits: Tensor | None
    edits: tuple[EditSpec, ...] = ()  # as in RowEdits
    revision: int | None = None  # of a cache that was only set aside


class WriteLayer(OnCache, frozen=True):
    layer: int
    tensors: dict[str, Tensor]


class ListCaches(Message, frozen=True):
    pass


class ClearPrefixes(Message, frozen=True):
    pass


CacheWork = (
    Extend
    | NextLogits
    | Rewind
    | RewindTo
    | Evict
    | Decide
    | Copy
    | Release
    | Examine
    | ReadLayer
    | ReadNorms
    | SumAttention
    | Export
    | Import
    | WriteLayer
    | ListCaches
    | ClearPrefixes
)


class Changed(Message, frozen=True):
    """Tells the Manager's cache log of a change. It comes together with the request's ending."""

    cache: int
    change: Change
    revision: int  # that the cache has now


class Inherited(Message, frozen=True):
    """Tells the cache log that `cache` is a copy of one with this history, or has gone back to it."""

    cache: int
    history: CacheHistory
    revision: int


class Examined(Message, frozen=True):
    """How a cache stands. It ends all work that reads one."""

    tokens: tuple[int, ...]  # of the rows held
    positions: tuple[int, ...]
    length: int  # the position of the next token
    rank_bytes: tuple[int, ...]
    revision: int  # differs after every change, and only then: it outlasts the ranks


class ListedCache(Record, frozen=True):
    kind: Literal["handle", "prefix"]
    tokens: tuple[int, ...]
    rank_bytes: tuple[int, ...]


class CacheList(Message, frozen=True):
    caches: tuple[ListedCache, ...]


CacheEnding = Examined | CacheList
