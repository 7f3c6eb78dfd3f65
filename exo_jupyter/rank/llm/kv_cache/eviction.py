"""Decides which rows a cache loses when it is compressed. Pure."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.llm.held_rows import HeadMask
from exo_jupyter.protocol.llm.kv_cache import Compression

_POOLED = 5  # rows over which SnapKV averages, so that it keeps whole phrases (Li et al., 2024)


def mean_of(summaries: Sequence[Floats]) -> Floats:
    """Each row's mean over some layers' [heads, rows]. One that has left every window is worth nothing."""
    counts = sum((~np.isnan(each)).sum(axis=0) for each in summaries)
    means = sum(np.nansum(each, axis=0) for each in summaries) / np.maximum(counts, 1)
    return np.where(counts, means, -np.inf).astype(np.float32)


def snapkv_scores(received: Floats, held: NDArray[np.bool_], window: int) -> Floats:
    """One layer's [kv_heads, rows], from the attention [heads, rows] that the last `window` tokens pay."""
    scores: Floats = received.reshape(len(held), -1, received.shape[-1]).mean(axis=1)
    for head, holds in enumerate(held):
        if len(earlier := np.flatnonzero(holds[:-window])):
            padded = np.pad(scores[head, earlier], _POOLED // 2)
            scores[head, earlier] = np.convolve(padded, np.ones(_POOLED) / _POOLED, "valid")
    return scores


def rows_to_keep(scores: Floats, held: HeadMask, compression: Compression) -> HeadMask:
    """Of the rows that each head holds, the first, the last and those with the highest `scores`.

    Among equals the newer stay. `scores` and `held` may have a single layer or head, which stands for all.
    """
    scores, held, keep = np.broadcast_arrays(scores, held, np.array(compression.keep)[:, None, None])
    kept = held.copy()
    for head in np.ndindex(held.shape[:2]):
        rows = np.flatnonzero(held[head])
        if (excess := len(rows) - int(keep[head][0])) > 0:
            rows = rows[compression.sinks : len(rows) - compression.recent]
            values = scores[head][rows]
            highest = np.partition(values, excess - 1)[excess - 1]  # of those that go
            lower = rows[values < highest]
            kept[head][lower] = kept[head][rows[values == highest][: excess - len(lower)]] = False
    return kept
