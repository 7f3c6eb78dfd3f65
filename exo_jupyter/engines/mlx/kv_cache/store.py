"""All the sequences of one shard: which of them lie in the lanes of a batch, and what memory they take."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from weakref import WeakKeyDictionary, WeakSet

import mlx.core as mx

from exo_jupyter.engines.mlx.kv_cache.grouping import Claim, Group, grouped
from exo_jupyter.engines.mlx.kv_cache.lanes import Lanes
from exo_jupyter.engines.mlx.kv_cache.rows import Cache
from exo_jupyter.engines.mlx.kv_cache.sequence_caches import CachePlan, SequenceCaches, arrays_of

# Steps after which a batch that has not run gives up its padding. In a pipeline, batches take turns.
_MOST_IDLE = 32


class CacheStore:
    """Hands out each sequence's caches, to be read or to be changed, and arranges decode batches."""

    def __init__(self, make_caches: Callable[[], list[Cache]], plan: CachePlan) -> None:
        self._make_caches, self._plan = make_caches, plan
        self._sequences: dict[int, SequenceCaches] = {}
        self._lanes: dict[int, Lanes] = {}  # by member
        self._vacated: WeakSet[Lanes] = WeakSet()
        self._idle: WeakKeyDictionary[Lanes, int] = WeakKeyDictionary()  # steps since each has run
        # These are lazy copies, which keep the buffers of their sources alive until they are computed.
        self._forks: dict[int, WeakSet[SequenceCaches]] = {}  # by source
        self._moved: WeakSet[SequenceCaches | Lanes] = WeakSet()
        self._sizes: dict[int, int] = {}  # bytes
        self._total = 0
        self._unmeasured: set[int] = set()

    def new_caches(self) -> SequenceCaches:
        return SequenceCaches(self._make_caches(), self._plan)

    def length(self, sequence: int) -> int:
        return self._sequences[sequence].length if sequence in self._sequences else 0

    def is_by_head(self, sequence: int) -> bool:
        return self._sequences[sequence].is_by_head

    def to_read(self, sequence: int) -> SequenceCaches:
        self._take_out(sequence)
        return self._sequences[sequence]

    def to_change(self, sequence: int) -> SequenceCaches:
        caches = self.to_read(sequence)
        _compute(self._forks.pop(sequence, ()))
        self._unmeasured.add(sequence)
        return caches

    def add(self, sequence: int, caches: SequenceCaches) -> None:
        if sequence in self._sequences:
            self.free(sequence)
        self._sequences[sequence] = caches
        self._unmeasured.add(sequence)

    def fork(self, source: int, target: int, length: int) -> None:
        """The fork's rows stay uncomputed until it runs, or its source is changed or freed."""
        caches = self.to_read(source).copy(own_states=True)
        caches.rewind(length, tight=length < caches.length)
        self.add(target, caches)
        self._forks.setdefault(source, WeakSet()).add(caches)

    def free(self, sequence: int) -> None:
        self._sequences.pop(sequence, None)
        if sequence in self._lanes:
            self._lanes[sequence].drop(sequence)
            self._vacated.add(self._lanes.pop(sequence))
        self._unmeasured.discard(sequence)
        self._total -= self._sizes.pop(sequence, 0)
        _compute(self._forks.pop(sequence, ()))
        self.release()

    def nbytes(self, sequence: int | None = None) -> int:
        """It visits only the sequences that have changed since it was last asked."""
        while self._unmeasured:
            changed = self._unmeasured.pop()
            lanes = self._lanes.get(changed)
            size = lanes.lane_bytes if lanes else self._sequences[changed].nbytes
            self._total += size - self._sizes.get(changed, 0)
            self._sizes[changed] = size
        return self._total if sequence is None else self._sizes.get(sequence, 0)

    def arrange(self, running: Iterable[int], spares: Mapping[int, int]) -> list[Lanes]:
        """The batches of a step. Of the `running` sequences, those with `spares` may be in one."""
        claims = {each: Claim(self._sequences[each].capacities(), spare) for each, spare in spares.items()}
        batches = [self._lanes_for(group) for group in grouped(claims) if len(group.sequences) > 1]
        for sequence in running:
            if self._lanes.get(sequence) not in batches:
                self._take_out(sequence)
        self._dissolve_idle(batches)
        self.compact()
        return batches

    def compact(self, vacant_share: float = 0) -> None:
        """Release vacant lanes, where they are at least this share. Call it before memory is taken."""
        if not (self._vacated or self._moved):
            return
        for sequence in [
            each for lanes in self._vacated if len(lanes.members) == 1 for each in lanes.members
        ]:
            self._take_out(sequence)
        for lanes in [each for each in self._vacated if each.members]:
            if lanes.vacant >= vacant_share * (lanes.vacant + len(lanes.members)):
                self._rebuild(lanes, {}, lanes.capacities)
        _compute(self._moved)
        self._moved.clear()
        mx.clear_cache()

    def release(self) -> None:
        """Return unused memory to the system. Many lanes are often freed in a row, so a few may wait."""
        self.compact(0.5)
        mx.clear_cache()

    def _lanes_for(self, group: Group) -> Lanes:
        """The batch that already has most of them, rebuilt only if it must be."""
        counts = Counter(self._lanes[each] for each in group.sequences if each in self._lanes)
        lanes = counts.most_common(1)[0][0] if counts else Lanes(self._make_caches(), self._plan)
        for sequence in lanes.members.keys() - group.sequences:
            self._take_out(sequence)
        joining = {each: self.to_change(each) for each in group.sequences if each not in lanes.members}
        if joining or lanes.vacant or lanes.capacities != group.capacities:
            self._rebuild(lanes, joining, group.capacities)
        return lanes

    def _dissolve_idle(self, running: list[Lanes]) -> None:
        self._idle.update(dict.fromkeys(running, 0))
        for lanes in list(self._idle):
            self._idle[lanes] += 1
            for sequence in list(lanes.members) if self._idle[lanes] > _MOST_IDLE else ():
                self._take_out(sequence)

    def _rebuild(
        self, lanes: Lanes, joining: Mapping[int, SequenceCaches], capacities: tuple[int, ...]
    ) -> None:
        lanes.rebuild(joining, capacities)
        self._lanes |= dict.fromkeys(joining, lanes)
        self._unmeasured.update(lanes.members)
        self._vacated.discard(lanes)
        self._moved.add(lanes)

    def _take_out(self, sequence: int) -> None:
        if lanes := self._lanes.pop(sequence, None):
            lanes.take_out(sequence)
            self._vacated.add(lanes)
            self._moved.add(self._sequences[sequence])
            self._unmeasured.add(sequence)


def _compute(holders: Iterable[SequenceCaches | Lanes]) -> None:
    """Layer by layer, so that each buffer that they are copied from goes before the next is copied."""
    for caches in zip(*(each.single for each in holders), strict=True):
        mx.eval(arrays_of(caches))
