"""Checks how a cache is to be compressed: once by `KVCache.compress`, or as it grows by a `Budget`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import get_args

import numpy as np
from msgspec.structs import replace

from exo_jupyter.config.validation import indices
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.kv_cache import Compression, Policy

Keep = int | Sequence[int]

_SINKS = 4  # as in Xiao et al. (2023)
_WINDOW = 16
_LARGEST = 10**12

_check = Checks(RequestError)


@dataclass(frozen=True, repr=False)
class Budget:
    """Compresses a reply's KV cache as it grows, so that the reply may run on past the context.

    The cache is cut to `keep` rows after the prompt, whenever it has grown by `every`, and, if it is a held
    one, at the end. The other arguments are those of `KVCache.compress`.

    Attributes:
        every: Default: an eighth of `keep`, and at most 128. With 1, every token sees exactly `keep` rows.
    """

    policy: Policy
    _: KW_ONLY
    keep: Keep
    sinks: int | None = None
    recent: int | None = None
    window: int | None = None
    every: int | None = None

    def __post_init__(self) -> None:
        budget_of(self)

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in list(vars(self).items())[1:] if value is not None)
        return f"Budget({self.policy!r}, {', '.join(given)})"


def budget_of(budget: object) -> Compression:
    if not isinstance(budget, Budget):
        _check.refuse("budget", 'a Budget, such as exo.Budget("sinks", keep=256)', budget)
    policy = _check.choice("policy", budget.policy, get_args(Policy))
    every = None if budget.every is None else _check.whole("every", budget.every, 1, _LARGEST)
    return replace(
        compression_of(policy, budget.keep, budget.sinks, budget.recent, budget.window), every=every
    )


def compression_of(
    policy: str | None, keep: object, sinks: object, recent: object, window: object
) -> Compression:
    """`policy` is None for the user's own scores."""
    known: Policy | None = None if policy is None else _check.choice("policy", policy, get_args(Policy))
    listed = indices("keep", keep) if isinstance(keep, list | tuple | range | np.ndarray) else [keep]
    counts = tuple(_check.whole("keep", each, 1, _LARGEST) for each in listed or [None])
    least = min(counts)
    if known == "recent" and sinks:
        raise RequestError('The policy "recent" keeps no sinks. Use "sinks" for that.')
    if known in ("recent", "sinks") and recent is not None:
        raise RequestError(
            f"With the policy {known!r}, keep decides how many recent rows stay. Drop recent=."
        )
    if known != "snapkv" and window is not None:
        raise RequestError('Only the policy "snapkv" has a window. Drop window=, or use recent=.')
    if sinks is None:
        sinks = min(_SINKS, least - 1) if known == "sinks" else 0
    first = _check.whole("sinks", sinks, 0, least)
    queries = 0
    if known == "snapkv":
        usual = max(1, min(_WINDOW, (least - first) // 2))
        queries = _check.whole("window", usual if window is None else window, 1, max(1, least - first))
    if recent is None:
        recent = (least - first) // 2 if known in ("key_norm", "attention") else queries
    return Compression(known, counts, first, _check.whole("recent", recent, queries, least - first), queries)
