"""What a sequence's KV cache takes on each rank. Pure."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.protocol.llm.held_rows import HeldRows
from exo_jupyter.protocol.messages.rank import Limits
from exo_jupyter.protocol.model_spec import CacheBudget, CacheCost, LayerFacts

Bytes = NDArray[np.int64]  # on each rank


class CacheCosts:
    """Counts memory as the engines take it: in whole blocks of each head's rows."""

    def __init__(self, limits: Limits, layers: Sequence[LayerFacts]) -> None:
        self._chunk = limits.chunk
        self.fixed = np.array(
            [sum(cost.fixed for cost in budget.costs) for budget in limits.budgets], np.int64
        )
        shape = (len(limits.budgets), len(layers), max(1, *(facts.kv_heads for facts in layers)))
        # For each kind of cache, the bytes of one row: [ranks, layers, kv_heads].
        self._rows: dict[CacheCost, NDArray[np.float64]] = defaultdict(lambda: np.zeros(shape))
        for rank, budget in enumerate(limits.budgets):
            for layer, cost in zip(budget.layers, budget.costs, strict=True):
                heads = _kv_heads(budget, layers[layer])
                kind = CacheCost(0, cost.window, 0, cost.block, cost.is_shared)
                self._rows[kind][rank, layer, heads.start : heads.stop] += cost.per_token / len(heads)
        self._all_heads = {kind: each.sum(axis=(1, 2)) for kind, each in self._rows.items()}
        self.per_row = sum(self._all_heads.values(), np.zeros(len(limits.budgets)))

    def total(self, rows: HeldRows, length: int) -> Bytes:
        if not length:
            return 0 * self.fixed
        counts, total = rows.counts(length), self.fixed
        for kind in self._rows:
            held = np.minimum(counts, kind.most_rows(self._chunk)) if kind.window else counts
            total = total + self._bytes(kind, -(-held // kind.block))
        return total

    def shared(self, rows: HeldRows, position: int) -> Bytes:
        """The part that a fork at `position` need not copy. A window moves on, and is not counted."""
        counts = rows.counts(position)
        kinds = (kind for kind in self._rows if kind.is_shared and not kind.window)
        return sum((self._bytes(kind, counts // kind.block) for kind in kinds), 0 * self.fixed)

    def _bytes(self, kind: CacheCost, blocks: NDArray[np.int64]) -> Bytes:
        if blocks.size == 1:
            each = self._all_heads[kind] * blocks.item()
        else:
            each = (self._rows[kind] * blocks).sum(axis=(1, 2))
        return np.asarray(np.rint(each * kind.block), np.int64)


def _kv_heads(budget: CacheBudget, facts: LayerFacts) -> range:
    """Those that a rank holds. Ranks of a tensor split that outnumber them share them."""
    count = max(1, facts.kv_heads)
    if budget.heads is None:
        return range(count)
    start, stop, whole = budget.heads
    return range(start * count // whole, -(-stop * count // whole))
