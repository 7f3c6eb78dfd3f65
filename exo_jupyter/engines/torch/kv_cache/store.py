"""All the sequences of one shard: which of them can run in one call, and what memory they take."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from exo_jupyter.engines.base import Segment
from exo_jupyter.engines.torch.attention import AttentionHook
from exo_jupyter.engines.torch.kv_cache.access import CacheAccess
from exo_jupyter.engines.torch.kv_cache.describe import describe
from exo_jupyter.engines.torch.kv_cache.layout import CacheLayout
from exo_jupyter.engines.torch.kv_cache.model_call import CachePlan, Lane, ModelCall
from exo_jupyter.engines.torch.kv_cache.positional_call import PositionalCall
from exo_jupyter.engines.torch.kv_cache.sequence_cache import SequenceCache
from exo_jupyter.engines.torch.loading.skeleton import Model
from exo_jupyter.protocol.llm.held_rows import HeadMask
from exo_jupyter.protocol.model_spec import LayerFacts

_LONGEST_BATCHED = 16  # tokens, as in a draft's guesses. Longer segments gain nothing from each other
_MOST_PACKED = 16_384  # rows of a batch, where a layer expands them all at once from their latents


class CacheStore:
    """Holds each sequence's cache, and hands it to the model."""

    def __init__(
        self,
        layout: CacheLayout,
        model: Model,
        held: range,
        device: torch.device | str = "cpu",
        cache_bits: int | None = None,
    ) -> None:
        self.plan = CachePlan(layout, model, held, torch.device(device), cache_bits)
        self._sequences: dict[int, SequenceCache] = {}
        self._sizes: dict[int, int] = {}  # bytes
        self._total = 0

    def __getitem__(self, sequence: int) -> SequenceCache:
        return self._sequences[sequence]

    def facts(self, layer: int) -> LayerFacts:
        """What a layer holds and cannot do. Its sites and their sizes are left to the caller."""
        return describe(self.plan.layout, layer)

    def length(self, sequence: int) -> int:
        return self._sequences[sequence].length if sequence in self._sequences else 0

    def nbytes(self, sequence: int | None = None) -> int:
        return self._total if sequence is None else self._sizes.get(sequence, 0)

    def batches(self, segments: Sequence[Segment]) -> list[list[Segment]]:
        """Groups that can each run in one call. Their members have equally many tokens."""
        groups: list[list[Segment]] = []
        joinable: dict[int, list[Segment]] = {}  # by number of tokens
        for each in segments:
            if not self._can_join(each):
                groups.append([each])
            elif (group := joinable.get(len(each.tokens))) and self._has_room(group, each):
                group.append(each)
            else:
                groups.append([each])
                joinable[len(each.tokens)] = groups[-1]
        return groups

    @contextmanager
    def extended(
        self, group: Sequence[Segment], hook: AttentionHook | None = None
    ) -> Iterator[dict[str, Any]]:
        """The model's keyword arguments for a group. If an exception passes through, no sequence has run."""
        first, tokens = group[0], len(group[0].tokens)
        lanes = [self._lane(each) for each in group]
        # Code that counts rows can only reread over the rows before the segment, and its own new ones.
        is_positional = len(lanes) > 1 or lanes[0].cache.has_gaps or (first.reread and tokens > 1)
        kind = PositionalCall if is_positional and self.plan.layout.by_position else ModelCall
        call = kind(self.plan, lanes, tokens, hook=hook, stores=not first.reread)
        try:
            with call.arguments() as arguments:
                yield arguments
        finally:
            for each in group:
                self._measure(each.sequence)

    def scratch(
        self, tokens: int, hook: AttentionHook | None = None
    ) -> AbstractContextManager[dict[str, Any]]:
        """The same for a whole sequence of which nothing is kept, in any of the shard's layers."""
        return ModelCall(self.plan, [Lane(SequenceCache(), 0)], tokens, hook=hook, stores=False).arguments()

    def free(self, sequence: int) -> None:
        if sequence in self._sequences:
            self._total -= self._sizes.pop(sequence)
            self._sequences.pop(sequence).release()

    def fork(self, source: int, target: int, length: int) -> None:
        twin = self._sequences[source].fork()
        try:
            twin.rewind(length)
        except Exception:
            twin.release()
            raise
        self._add(target, twin)

    def rewind(self, sequence: int, length: int) -> None:
        with self._changing(sequence) as cache:
            cache.rewind(length)

    def create(self, sequence: int, length: int, positions: Sequence[int], heads: HeadMask | None) -> None:
        cache = SequenceCache()
        CacheAccess(self.plan, cache).outline(length, positions, heads)
        self._add(sequence, cache)

    @contextmanager
    def access(self, sequence: int) -> Iterator[CacheAccess]:
        with self._changing(sequence) as cache:
            yield CacheAccess(self.plan, cache)

    def swap(self, sequence: int, *, out: bool) -> None:
        """If it fails, the sequence is freed."""
        try:
            with self._changing(sequence) as cache:
                (cache.swap_out if out else cache.swap_in)()
        except Exception:
            self.free(sequence)
            raise

    def _add(self, sequence: int, cache: SequenceCache) -> None:
        self.free(sequence)
        self._sequences[sequence] = cache
        self._measure(sequence)

    @contextmanager
    def _changing(self, sequence: int) -> Iterator[SequenceCache]:
        cache = self._sequences[sequence]
        try:
            yield cache
        finally:
            self._measure(sequence)

    def _can_join(self, segment: Segment) -> bool:
        """One that is amiss in any way must run, and fail, by itself."""
        return (
            self.plan.layout.by_position is not None
            and segment.probe is None
            and segment.depth is None
            and not (segment.reread or segment.for_gradient)
            and len(segment.tokens) <= _LONGEST_BATCHED
            and 0 < segment.start == self.length(segment.sequence)
        )

    def _has_room(self, group: Sequence[Segment], more: Segment) -> bool:
        is_packed = self.plan.layout.by_position == "packed"
        return not is_packed or sum(each.start for each in (*group, more)) <= _MOST_PACKED

    def _lane(self, segment: Segment) -> Lane:
        if segment.start == 0 and not segment.reread:
            self._add(segment.sequence, SequenceCache())
        length = self.length(segment.sequence)
        if segment.start + len(segment.tokens) > length if segment.reread else segment.start != length:
            raise ValueError(
                f"Sequence {segment.sequence} has run {length} tokens, "
                f"so it cannot go on at position {segment.start}."
            )
        return Lane(self._sequences[segment.sequence], segment.start)

    def _measure(self, sequence: int) -> None:
        size = self._sequences[sequence].nbytes
        self._total += size - self._sizes.get(sequence, 0)
        self._sizes[sequence] = size
