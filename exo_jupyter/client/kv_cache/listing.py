"""Descriptions of what the ranks hold."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class CacheLayer:
    """What one layer keeps in a cache.

    Attributes:
        holds: In words, such as "keys and values of the last 16 tokens".
        rows: What it keeps for each token: "keys" (and values), a "latent", or "none".
        window: It keeps only the rows of this many last positions; None for all.
    """

    layer: int
    holds: str
    rows: Literal["keys", "latent", "none"]
    window: int | None
    heads: int
    kv_heads: int


@dataclass(frozen=True, repr=False)
class HeldCache:
    """One entry of `Model.caches`.

    Attributes:
        kind: "handle" for some kernel's KVCache; "prefix" for one that is kept for reuse while there is room.
        rank_bytes: The memory that it takes on each rank.
    """

    kind: Literal["handle", "prefix"]
    tokens: list[int]
    rank_bytes: list[int]

    @property
    def nbytes(self) -> int:
        return sum(self.rank_bytes)

    def __repr__(self) -> str:
        return f"<HeldCache {self.kind}, {len(self.tokens):,} tokens, {self.nbytes:,} bytes>"
