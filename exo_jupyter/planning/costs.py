"""Works out what any run of layers would cost a rank's slot, in memory and in time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.planning.draft import Draft
from exo_jupyter.planning.slots import RankSlot
from exo_jupyter.plugins.registry import declaration_of
from exo_jupyter.protocol.model_spec import CacheCost, ModelFacts, Portion, cache_bytes

Table = NDArray[np.float64]  # [edge, edge]: for the layers from the first edge up to the second

TOKENIZER_BYTES = 130e6  # rank 0's text worker, with transformers and a tokenizer
STEP_SECONDS = 0.0007  # the executor's and the transport's own time on each rank
# Of the head's bytes, in a cut. All would balance the ranks in decoding, and none in prefill, which skips it.
_HEAD_SHARE = 3 / 4


class PlacedShard(NamedTuple):
    slot: RankSlot
    span: tuple[int, int]  # an index into the tables of `Costs`
    portion: Portion | None = None  # in a tensor split


class Footprint(NamedTuple):
    """What a shard takes, in bytes."""

    weights: int
    cache: int  # of one sequence that fills the context
    memory: int
    caches: tuple[tuple[CacheCost, ...], ...]  # for each of its layers


def smallest_rank(facts: ModelFacts) -> float:
    """A host with less memory than this can be of no use."""
    return min(map(_process_bytes, facts.engines)) + min(layer.nbytes for layer in facts.layers)


def _process_bytes(engine: str) -> int:
    return int(declaration_of(engine).costs.process_bytes)


class Costs:
    """Holds the costs of pipeline parallelism, as tables over every run of layers that a rank could hold.

    Attributes:
        edges: The layers at which a rank may start, and then their number.
        chunk: The most prompt tokens in a step. A CPU gains nothing from more than a few hundred.
    """

    def __init__(
        self, facts: ModelFacts, all_gpus: bool, weight_scale: float = 1.0, draft: Draft | None = None
    ) -> None:
        self._draft = draft
        self.edges = np.array([0, *facts.structure.cuts, facts.structure.n_layers])
        self.chunk = 2048 if all_gpus else 512
        self._facts, self._weight_scale = facts, weight_scale
        self._caches: dict[tuple[str, int], Table] = {}
        self._first, self._last = np.zeros((2, len(self.edges), len(self.edges)))
        self._first[0, :] = self._last[:, -1] = 1
        embeds = 1 if facts.structure.all_embed else self._first
        ends = facts.embedding.nbytes * embeds, facts.head.nbytes * self._last
        self._weights = self._spans([layer.nbytes for layer in facts.layers])
        self._weights += np.maximum(*ends) if facts.description.tied else np.add(*ends)
        self._weights *= weight_scale
        self._adapters = self._spans(list(facts.adapter_bytes) or [0] * facts.structure.n_layers)
        self._work = self._spans([layer.nbytes for layer in facts.layers])
        self._work += _HEAD_SHARE * facts.head.read_bytes * self._last
        self._reads = self._spans([layer.read_bytes for layer in facts.layers])
        self._reads += facts.head.read_bytes * self._last

    def weights(self, slot: RankSlot) -> Table:
        return self._weights * slot.weight_scale(self._facts) + self._adapters

    def work(self) -> Table:
        """As a share of the whole, with many requests: they reach every expert, and embedding is free."""
        return self._work / float(self._work.max() + 1)

    def pace(self, slot: RankSlot) -> float:
        """How fast it does that work. An engine that holds wider weights has more bytes to read."""
        return slot.shared_speed / slot.weight_scale(self._facts)

    def cache(self, slot: RankSlot, context: int) -> Table:
        key = slot.engine, context
        if key not in self._caches:
            layers = self._facts.engines[slot.engine].caches
            self._caches[key] = self._spans([cache_bytes(costs, context, self.chunk) for costs in layers])
        return self._caches[key]

    def memory(self, slot: RankSlot, context: int) -> Table:
        first, later = (self.overhead(slot, context, first=each) for each in (True, False))
        return self.weights(slot) + self.cache(slot, context) + np.where(self._first, first, later)

    def overhead(self, slot: RankSlot, context: int, *, first: bool) -> float:
        """Working space, and the process itself; on the `first` rank, also the draft model."""
        working = self._facts.work_bytes * min(context, self.chunk) + self._facts.index_bytes
        if first and self._draft:
            draft = self._draft.plan(slot, context)
            working += draft.weight_bytes + draft.cache_bytes + draft.work_bytes
            working += _process_bytes(draft.engine) * (draft.engine != slot.engine)
        return working + _process_bytes(slot.engine) + TOKENIZER_BYTES * first

    def footprint(self, shard: PlacedShard, context: int) -> Footprint:
        slot, span, _ = shard
        tables = self.weights(slot), self.cache(slot, context), self.memory(slot, context)
        weights, cache, memory = (int(table[span]) for table in tables)
        layers = self._facts.engines[slot.engine].caches[self.edges[span[0]] : self.edges[span[1]]]
        return Footprint(weights, cache, memory, layers)

    def spare(self, shards: Sequence[PlacedShard], context: int) -> dict[str, int]:
        """The memory that they leave on each of their hosts."""
        spare = {shard.slot.machine.host: shard.slot.machine.usable_memory for shard in shards}
        for shard in shards:
            spare[shard.slot.machine.host] -= self.footprint(shard, context).memory
        return spare

    def latency(self, shards: Sequence[PlacedShard]) -> float:
        """Seconds for one token to pass through all of them; 0 if a speed was not measured."""
        if not all(shard.slot.speed for shard in shards):
            return 0.0
        return sum(float(self.seconds(shard.slot)[shard.span]) for shard in shards)

    def seconds(self, slot: RankSlot) -> Table:
        """For one token, which is bound by reading the weights."""
        reads = self._reads * slot.weight_scale(self._facts)
        # A token leaves each machine once, unless one rank holds every layer.
        travel = slot.machine.latency / slot.sharers * (1 - self._first * self._last)
        return reads / slot.speed + STEP_SECONDS + travel

    def _spans(self, by_layer: list[int]) -> Table:
        before: Table = np.cumsum([0.0, *by_layer])[self.edges]
        return before[None, :] - before[:, None]
