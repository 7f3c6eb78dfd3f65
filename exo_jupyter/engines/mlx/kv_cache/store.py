"""All the sequences of one shard, and the memory that they take."""

from collections.abc import Iterable
from weakref import WeakSet

import mlx.core as mx

from exo_jupyter.engines.mlx.kv_cache.sequence_caches import SequenceCaches, arrays_of


class CacheStore:
    """Hands out each sequence's caches, to be read or to be changed."""

    def __init__(self) -> None:
        self._sequences: dict[int, SequenceCaches] = {}
        self._forks: dict[int, WeakSet[SequenceCaches]] = {}  # by source: those that may need its buffers
        self._sizes: dict[int, int] = {}  # bytes
        self._total = 0
        self._unmeasured: set[int] = set()

    def length(self, sequence: int) -> int:
        return self._sequences[sequence].length if sequence in self._sequences else 0

    def to_read(self, sequence: int) -> SequenceCaches:
        return self._sequences[sequence]

    def to_change(self, sequence: int) -> SequenceCaches:
        self._settle(self._forks.pop(sequence, ()))
        self._unmeasured.add(sequence)
        return self.to_read(sequence)

    def add(self, sequence: int, caches: SequenceCaches) -> None:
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
        if self._sequences.pop(sequence, None) is not None:
            self._unmeasured.discard(sequence)
            self._total -= self._sizes.pop(sequence, 0)
            self._settle(self._forks.pop(sequence, ()))
            mx.clear_cache()

    def nbytes(self, sequence: int | None = None) -> int:
        """It visits only the sequences that have changed since it was last asked."""
        while self._unmeasured:
            changed = self._unmeasured.pop()
            size = self._sequences[changed].nbytes
            self._total += size - self._sizes.get(changed, 0)
            self._sizes[changed] = size
        return self._total if sequence is None else self._sizes.get(sequence, 0)

    def _settle(self, sequences: Iterable[SequenceCaches]) -> None:
        """Layer by layer, so that each buffer that they are copied from goes before the next is copied."""
        for caches in zip(*(each.single for each in sequences), strict=True):
            mx.eval(arrays_of(caches))
