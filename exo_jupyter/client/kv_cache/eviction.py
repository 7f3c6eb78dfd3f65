"""Decides which rows a cache keeps when it is compressed. It is pure."""

from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError

Policy = Literal["recent", "sinks", "key_norm", "attention"]

_SINKS = 4  # as in Xiao et al. (2023)
_LARGEST = 10**12

_check = Checks(RequestError)


def protected(policy: object, keep: object, sinks: object, recent: object) -> tuple[int, int, int]:
    """How many rows are kept in all, and how many of the first and of the last whatever their scores."""
    _check.choice("policy", policy, get_args(Policy))
    keep = _check.whole("keep", keep, 1, _LARGEST)
    if policy == "recent" and sinks:
        raise RequestError('The policy "recent" keeps no sinks. Use "sinks" for that.')
    if sinks is None:
        sinks = min(_SINKS, keep - 1) if policy == "sinks" else 0
    first = _check.whole("sinks", sinks, 0, keep)
    if policy in ("recent", "sinks"):
        if recent is not None:
            raise RequestError(
                f"With the policy {policy!r}, keep decides how many recent rows stay. Drop recent=."
            )
        return keep, first, keep - first
    last = (keep - first) // 2 if recent is None else recent
    return keep, first, _check.whole("recent", last, 0, keep - first)


def scores_of(summary: Floats) -> Floats:
    """Each row's mean over [layers, heads, rows]. One that has left every window is worth nothing."""
    counts = (~np.isnan(summary)).sum(axis=(0, 1))
    means = np.nansum(summary, axis=(0, 1)) / np.maximum(counts, 1)
    return np.where(counts, means, -np.inf).astype(np.float32)


def rows_to_evict(scores: Floats, keep: int, first: int, last: int) -> NDArray[np.intp]:
    """The indices of the rows to evict: those with the lowest `scores`, the older first among equals."""
    candidates = np.arange(first, len(scores) - last)
    return candidates[np.argsort(scores[candidates], kind="stable")[: max(0, len(scores) - keep)]]
