"""Work on the caches that clients hold. A client names each with a random number of its own."""

import secrets
from typing import Literal

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.llm.cache_history import CacheHistory, Change
from exo_jupyter.protocol.llm.interventions import EditSpec
from exo_jupyter.protocol.wire import Message, Record

Policy = Literal["recent", "sinks", "key_norm", "attention", "snapkv"]


class Compression(Record, frozen=True):
    """Which rows stay when a cache is compressed."""

    policy: Policy | None  # None: by the scores that come with it
    keep: tuple[int, ...]  # rows in each head: one number, or one for each layer
    sinks: int = 0  # the first rows, and the last, that stay whatever their scores
    recent: int = 0
    window: int = 0  # SnapKV's last tokens, whose attention decides
    every: int | None = None  # for a budget: the rows that a reply adds between compressions

    def interval(self, context: int) -> int:
        """The tokens between a budget's compressions."""
        keep = max(self.keep)
        return self.every or max(1, min(keep // 8, 128, context - keep - 1))

    @property
    def is_by_head(self) -> bool:
        return self.policy in (None, "snapkv") or len(set(self.keep)) > 1


def new_revision() -> int:
    """Names one state of a cache. It is random, so that no later rank repeats it, and fits in JavaScript."""
    return secrets.randbits(53)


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
    layers: tuple[int, ...] | None = None  # None: all
    heads: tuple[int, ...] | None = None  # of keys and values
    change_id: int = 0


class Compress(OnCache, frozen=True):
    compression: Compression
    scores: Tensor | None = None  # float32 [layers, kv_heads, rows]
    change_id: int = 0


class Overwrite(OnCache, frozen=True):
    """Replaces all that a layer holds, given as ReadLayer gives it."""

    layer: int
    tensors: dict[str, Tensor]
    revision: int  # refuse if the cache has changed since
    change_id: int = 0


Revocable = Extend | Rewind | RewindTo | Evict | Compress | Overwrite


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
    """Reads one layer. Answered by a Found for each array, as the engines give it."""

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
    heads: Tensor | None = None  # as in Examined
    adapter: str = ""  # likewise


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
    | Compress
    | Overwrite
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
    """Tells the Manager's cache log of changes. It comes together with the request's ending."""

    cache: int
    changes: tuple[Change, ...]
    revision: int  # that the cache has now
    adapter: str = ""  # counts in a cache's first news, since it never changes


class Copied(Message, frozen=True):
    """Tells the cache log that `cache` is now what `source` is."""

    cache: int
    source: int


class Reverted(Message, frozen=True):
    """Tells the cache log that `cache` has gone back to this history."""

    cache: int
    history: CacheHistory
    revision: int


CacheNews = Changed | Copied | Reverted


class Examined(Message, frozen=True):
    """How a cache stands. It ends all work that reads one."""

    tokens: tuple[int, ...]  # of the rows held
    positions: tuple[int, ...]
    length: int  # the position of the next token
    rank_bytes: tuple[int, ...]
    revision: int  # differs after every change, and only then: it outlasts the ranks
    heads: Tensor | None = None  # a packed HeadMask of those that hold each row; None if all hold all
    adapter: str = ""  # that made its rows; empty for the base model


class ListedCache(Record, frozen=True):
    kind: Literal["handle", "prefix"]
    tokens: tuple[int, ...]
    rank_bytes: tuple[int, ...]
    cache: int | None = None  # a handle's key


class CacheList(Message, frozen=True):
    caches: tuple[ListedCache, ...]


CacheEnding = Examined | CacheList
