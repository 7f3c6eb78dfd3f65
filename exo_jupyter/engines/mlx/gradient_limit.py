"""Estimates the longest prompt whose gradient neither exhausts a rank's memory nor holds it up for long."""

from bisect import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import psutil
from mlx.utils import tree_flatten

from exo_jupyter.engines.mlx.dataflow import Dataflow
from exo_jupyter.protocol.model_spec import LayerFacts

_MOST_TOKENS = 8192
# How many float32 copies a backward pass holds at its peak, as measured.
_OUTPUT_COPIES, _SCORE_COPIES, _STATE_COPIES = 12, 20, 8
_ACTIVE_EXPERTS = 8  # few models choose more
# Multiplications in one block's forward pass. On a CPU, either is about 20 s with its backward pass.
_MOST_IN_MATRICES, _MOST_IN_ATTENTION = 2e11, 5e9


class LayerCost(NamedTuple):
    """What the backward pass of a layer takes, for each token or for each pair of tokens."""

    token_bytes: int
    pair_bytes: int
    token_products: int
    pair_products: int

    @classmethod
    def of(cls, module: Any, layer: int, facts: LayerFacts, flow: Dataflow, routed: bool) -> "LayerCost":
        """`routed`: with a probe at the router, for which all experts run."""
        active = facts.experts if routed and facts.experts else _ACTIVE_EXPERTS
        matrices = [
            w for name, w in tree_flatten(module.parameters()) if name.endswith("weight") and w.ndim > 1
        ]
        outputs = sum(w.shape[-2] * (min(len(w), active) if w.ndim > 2 else 1) for w in matrices)
        state = sum(use.cost.fixed for use in flow.caches if layer in use.layers)
        return cls(
            4 * _OUTPUT_COPIES * outputs + _STATE_COPIES * state,
            4 * _SCORE_COPIES * facts.heads,
            outputs * facts.hidden,
            2 * facts.heads * facts.head_dim,
        )


def longest_prompt(blocks: Sequence[Sequence[LayerCost]], kept_bytes: int) -> int:
    """In tokens, with half of the memory that is free now. `kept_bytes` is what each token leaves."""
    costs = {LayerCost(*map(sum, zip(*block, strict=True))) for block in blocks}
    room, is_slow = _free_bytes() // 2, mx.default_device() == mx.cpu

    def exceeds(cost: LayerCost, tokens: int) -> bool:
        if tokens * (kept_bytes + cost.token_bytes + tokens * cost.pair_bytes) > room:
            return True
        share = cost.token_products / _MOST_IN_MATRICES + tokens * cost.pair_products / _MOST_IN_ATTENTION
        return is_slow and tokens * share > 1

    lengths = range(1, _MOST_TOKENS + 1)
    return bisect(lengths, False, key=lambda tokens: any(exceeds(cost, tokens) for cost in costs))


def _free_bytes() -> int:
    """A Mac's GPU has none of its own."""
    free = psutil.virtual_memory().available
    return int(min(free, mx.device_info().get("free_memory", free)))
