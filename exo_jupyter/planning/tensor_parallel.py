"""Places a tensor-parallel model: which slots are used, the slice that each holds, and what that costs."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from msgspec.structs import replace

from exo_jupyter.planning.costs import STEP_SECONDS, Costs, Footprint, PlacedShard
from exo_jupyter.planning.slots import RankSlot
from exo_jupyter.plugins.registry import declaration_of
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.model_spec import (
    CacheCost,
    EqualSlice,
    ModelFacts,
    Portion,
    TensorSplit,
    cache_bytes,
)

# On a GPU each all-reduce also waits for the device, which idles while Python builds the next part of the
# graph. An estimate: MLX's authors measure 0.15 to 0.2 ms for such a wait (ml-explore/mlx, pull 1773), and
# 0.1 ms is allowed for the 16 or so operations between two of them.
GPU_WAIT_SECONDS = 0.0003
_ALIKE = 1.2  # speeds within this factor differ by noise, and get equal slices
_VOCABULARY_STEP = 16


def check_count(facts: ModelFacts, slots: Sequence[RankSlot], ranks: int | None) -> None:
    """Refuse a number of ranks that cannot divide the model; without one, only if there are hosts to use."""
    split = _tensor_split(facts, slots)
    if ranks in split.counts or (ranks is None and (len(slots) == 1 or len(split.counts) > 1)):
        return
    *others, last = split.counts
    listed = f"1 to {last}" if last == len(others) + 1 > 3 else f"{', '.join(map(str, others))} or {last}"
    works = (
        f"Use {listed} ranks, or strategy='pipeline'." if others else "Use 1 rank, or strategy='pipeline'."
    )
    raise LoadError(
        f"This {facts.description.model_type} model has no tensor split over {ranks or 'several'} ranks: "
        f"{split.reason}. {works}"
    )


class TensorCosts(Costs):
    """Costs a tensor split, whose all-reduce after each attention and MLP waits for the slowest rank."""

    def place(self, slots: Sequence[RankSlot], ranks: int | None, context: int) -> list[PlacedShard]:
        """The quickest placement that fits, or else the one that overflows least."""
        counts = (
            [ranks] if ranks else [n for n in _tensor_split(self._facts, slots).counts if n <= len(slots)]
        )
        placements = []
        for count in counts:
            for merit in (lambda slot: slot.speed, _room):
                best = sorted(range(len(slots)), key=lambda index: -merit(slots[index]))[:count]
                chosen = [slots[index] for index in sorted(best)]
                placements += [self._by_speed(chosen), self._by_memory(chosen, context)]
        return min(placements, key=lambda each: (self._overflow(each, context), self.latency(each)))

    def footprint(self, shard: PlacedShard, context: int) -> Footprint:
        facts, (slot, _, portion) = self._facts, shard
        if portion is None:
            return super().footprint(shard, context)
        attention, mlp, ends = self._shares(shard)
        both = facts.embedding.nbytes, facts.head.nbytes
        weights = (attention + mlp) * sum(layer.nbytes for layer in facts.layers)
        weights += ends * (max(both) if facts.description.tied else sum(both))
        weights *= self._weight_scale * slot.weight_scale(facts)
        weights += sum(facts.adapter_bytes)  # at most: of each update, a slice has one factor whole
        caches = self._caches_of(shard)
        cache = sum(cache_bytes(costs, context, self.chunk) for costs in caches)
        memory = weights + cache + self.overhead(slot, context, first=portion.heads[0] == 0)
        return Footprint(int(weights), cache, int(memory), caches)

    def latency(self, shards: Sequence[PlacedShard]) -> float:
        facts, engine = self._facts, shards[0].slot.engine
        if not all(shard.slot.speed for shard in shards):
            return 0.0
        if len(shards) == 1:
            return super().latency(shards)
        layers = sum(layer.read_bytes for layer in facts.layers)
        devices = defaultdict(list)  # ranks on one GPU share its memory bus, so their times add up
        for rank, shard in enumerate(shards):
            slot = shard.slot
            times = [share * slot.weight_scale(facts) / slot.speed for share in self._shares(shard)]
            devices[slot.machine.host if slot.gpu else rank].append(times)
        slowest = np.max([np.sum(times, axis=0) for times in devices.values()], axis=0)
        reading = float(slowest @ (layers, layers, facts.head.read_bytes))
        delays = sorted(machine.latency for machine in {shard.slot.machine for shard in shards})
        exchange = declaration_of(engine).costs.all_reduce_seconds * (len(shards) - 1)
        exchange += sum(delays[-2:]) / 2 if len(delays) > 1 else 0.0
        exchange += GPU_WAIT_SECONDS if any(shard.slot.gpu for shard in shards) else 0.0
        all_reduces = _tensor_split(facts, [shards[0].slot]).all_reduces * len(facts.layers)
        # Beside the layers' all-reduces there are the command, the embedding and the logits.
        return reading + STEP_SECONDS + (all_reduces + 3) * exchange

    def _by_speed(self, slots: Sequence[RankSlot]) -> list[PlacedShard]:
        speeds = [slot.shared_speed for slot in slots]
        weights = speeds if 0 < _ALIKE * min(speeds) < max(speeds) else [1.0] * len(slots)
        return self._shards(slots, weights, weights)

    def _by_memory(self, slots: Sequence[RankSlot], context: int) -> list[PlacedShard]:
        """Heads come in large steps, so the MLP and the vocabulary make up for them."""
        rooms = [
            max(1.0, _room(slot) - self.overhead(slot, context, first=rank == 0))
            for rank, slot in enumerate(slots)
        ]
        shards = self._shards(slots, rooms, rooms)
        if len(slots) == 1 or not _tensor_split(self._facts, slots).constraints:
            return shards
        footprints = [self.footprint(shard, context) for shard in shards]
        whole = sum(each.weights + each.cache for each in footprints)
        left = []
        for shard, room in zip(shards, rooms, strict=True):
            assert shard.portion
            heads = self.footprint(
                shard._replace(portion=Portion(shard.portion.heads, (0, 0), (0, 0))), context
            )
            left.append(max(1.0, whole * room / sum(rooms) - heads.weights - heads.cache))
        return self._shards(slots, rooms, left)

    def _shards(
        self, slots: Sequence[RankSlot], for_heads: Sequence[float], for_rest: Sequence[float]
    ) -> list[PlacedShard]:
        span, split = (0, len(self.edges) - 1), _tensor_split(self._facts, slots)
        if len(slots) == 1:
            return [PlacedShard(slots[0], span)]
        if constraints := split.constraints:
            heads = _divided(split.heads, constraints.heads_step, for_heads)
            mlps = _divided(constraints.mlp, constraints.mlp_step, for_rest)
        else:
            for_rest = [1.0] * len(slots)
            heads, mlps = _divided(split.heads, 1, for_rest), [(0, 0)] * len(slots)
        vocab = self._facts.structure.vocab_size
        rows = _divided(vocab, _VOCABULARY_STEP if vocab >= _VOCABULARY_STEP * len(slots) else 1, for_rest)
        return [
            PlacedShard(slot, span, each)
            for slot, each in zip(slots, map(Portion, heads, mlps, rows), strict=True)
        ]

    def _shares(self, shard: PlacedShard) -> tuple[float, float, float]:
        """Its attention and its MLPs, as shares of all the layers' weights, and its share of the two ends."""
        split, portion = _tensor_split(self._facts, [shard.slot]), shard.portion
        assert portion
        if not (constraints := split.constraints):
            equal = _equal(split, portion)
            return equal.layers, 0.0, equal.ends
        return (
            constraints.attention * _length(portion.heads) / split.heads,
            (1 - constraints.attention) * _length(portion.mlp) / constraints.mlp,
            _length(portion.vocabulary) / self._facts.structure.vocab_size,
        )

    def _caches_of(self, shard: PlacedShard) -> tuple[tuple[CacheCost, ...], ...]:
        split, portion = _tensor_split(self._facts, [shard.slot]), shard.portion
        assert portion
        if not split.constraints:
            return _equal(split, portion).caches
        heads = _length(portion.heads)
        return tuple(
            tuple(replace(each, per_token=-(-each.per_token * heads // split.heads)) for each in layer)
            for layer in self._facts.engines[shard.slot.engine].caches
        )

    def _overflow(self, shards: Sequence[PlacedShard], context: int) -> float:
        return sum(max(0, -spare) for spare in self.spare(shards, context).values())


def _tensor_split(facts: ModelFacts, slots: Sequence[RankSlot]) -> TensorSplit:
    engine = slots[0].engine  # all slots have the same
    if not (split := facts.engines[engine].tensor_split):
        raise LoadError(f"The {engine} engine has no tensor parallelism. Use strategy='pipeline'.")
    return split


def _equal(split: TensorSplit, portion: Portion) -> EqualSlice:
    return next(each for each in split.equal if each.ranks * _length(portion.heads) == split.heads)


def _room(slot: RankSlot) -> float:
    return slot.machine.usable_memory / slot.sharers


def _length(span: tuple[int, int]) -> int:
    return span[1] - span[0]


def _divided(size: int, step: int, weights: Sequence[float]) -> list[tuple[int, int]]:
    """Spans of at least one step each, so that the largest is as small as it can be for its weight."""
    steps = -(-size // step)
    counts = [1 + int((steps - len(weights)) * weight / sum(weights)) for weight in weights]
    queue = [
        ((count + 1) / weight, index)
        for index, (count, weight) in enumerate(zip(counts, weights, strict=True))
    ]
    heapq.heapify(queue)
    for _ in range(steps - sum(counts)):
        index = queue[0][1]
        counts[index] += 1
        heapq.heapreplace(queue, ((counts[index] + 1) / weights[index], index))
    return list(pairwise(min(size, edge * step) for edge in accumulate(counts, initial=0)))
