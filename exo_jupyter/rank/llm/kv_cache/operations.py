"""Handlers that change or read a held cache without adding tokens."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import Found, Probes
from exo_jupyter.protocol.llm.kv_cache import (
    UNKNOWN_TOKEN,
    CacheList,
    Copy,
    Evict,
    Evicted,
    Examined,
    Export,
    Import,
    Inherited,
    ListedCache,
    ReadLayer,
    ReadNorms,
    Rewind,
    RewindTo,
    Rewound,
    RowEdits,
    SumAttention,
    Untraceable,
    WriteLayer,
    new_revision,
)
from exo_jupyter.protocol.llm.requests import Finished
from exo_jupyter.protocol.messages.step import Begin, Create, Fork, Measure, Norms, Query, Read, Write
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.command_stream import CommandStream, SequenceRun
from exo_jupyter.rank.llm.input_processor import InputProcessor
from exo_jupyter.rank.llm.kv_cache.contents import CacheContents, EditedSpan
from exo_jupyter.rank.llm.kv_cache.handles import CacheHandle, CacheHandles
from exo_jupyter.rank.llm.kv_cache.manager import KVCacheManager
from exo_jupyter.rank.llm.scheduler import Task
from exo_jupyter.rank.llm.validate_edits import resolve
from exo_jupyter.rank.runtime.futures import Request

_QUERIES = 64  # that are run together. It is fixed, since after an eviction it has a slight effect on sums


@dataclass(frozen=True)
class CacheEditor:
    """Rewinds, evicts from, forks and restores held caches."""

    inputs: InputProcessor
    capabilities: ModelCapabilities
    commands: CommandStream
    handles: CacheHandles

    def rewind(self, request: Request, handle: CacheHandle, work: Rewind) -> None:
        positions = handle.contents.positions
        if work.rows > len(positions):
            raise RequestError(f"The cache holds {len(positions):,} tokens, so it cannot drop {work.rows:,}.")
        if work.rows:
            length = positions[-work.rows] if work.rows < len(positions) else 0
            self._rewind(request, handle, length)

    def rewind_to(self, request: Request, handle: CacheHandle, work: RewindTo) -> None:
        contents = handle.contents
        if work.position > contents.length:
            raise RequestError(
                f"The cache has only reached position {contents.length:,}, so it cannot go back to "
                f"{work.position:,}."
            )
        if work.position < contents.length:
            if work.position and not bisect_left(contents.positions, work.position):
                raise RequestError(
                    f"Every row before position {work.position:,} was evicted. Name a later one, or 0."
                )
            self._rewind(request, handle, work.position)

    def evict(self, request: Request, handle: CacheHandle, work: Evict) -> None:
        if why := self.capabilities.why_not("evict"):
            raise RequestError(f"Rows cannot be evicted from this model's caches: {why}.")
        if work.revision not in (None, handle.contents.revision):
            raise RequestError("The cache changed while its rows were being chosen. Try again.")
        if positions := handle.contents.find(work.positions):
            if len(positions) == len(handle.contents.positions):
                raise RequestError(
                    "That would evict every row. Keep at least one, or use rewind() or free()."
                )
            self._shrink(request, handle, Evicted(positions))

    async def copy(self, request: Request, work: Copy) -> None:
        async with (
            self.handles.create(request, work.target) as copy,
            self.handles.use(request, work.cache) as handle,
        ):
            await self.handles.reserve(request, copy, len(handle.contents.positions))
            if handle.contents.length:
                self.commands.broadcast(Fork(copy.sequence, handle.sequence, handle.contents.length))
                await self.handles.confirm(copy)
            copy.contents, copy.history, copy.logits = handle.contents, handle.history, handle.logits
            request.send(Inherited(copy.key, handle.history, handle.contents.revision), Finished("stop"))

    async def begin_import(self, request: Request, work: Import) -> None:
        self._check_import(work)
        length = len(work.all_tokens)
        edits = resolve(work.edits, self.capabilities, range(length))
        async with self.handles.create(request, work.cache) as handle:
            await self.handles.reserve(request, handle, len(work.positions))
            self.commands.broadcast(Create(handle.sequence, length, work.positions))
            await self.handles.confirm(handle)
            change = Untraceable("it was restored from a file")
            edited = (EditedSpan(0, length, edits),)
            handle.contents = CacheContents(
                work.all_tokens, work.positions, 0, edited, work.revision or new_revision()
            )
            handle.record(change, work.logits)
            request.send(handle.changed(change), Finished("stop"))

    async def write(self, handle: CacheHandle, work: WriteLayer) -> None:
        self.commands.broadcast(Write(handle.sequence, work.layer, work.tensors))
        await self.handles.confirm(handle)

    def _rewind(self, request: Request, handle: CacheHandle, length: int) -> None:
        if length and (why := self.capabilities.why_fixed(handle.contents.length)):
            raise RequestError(
                f"This cache cannot be rewound: {why}. Fork it before you extend it, or use "
                f"model.prefill(cache.tokens[:{bisect_left(handle.contents.positions, length)}])."
            )
        self._shrink(request, handle, Rewound(length))

    def _shrink(self, request: Request, handle: CacheHandle, change: Evicted | Rewound) -> None:
        handle.record(change)
        handle.uncut = change
        request.send(handle.changed(change), Finished("stop"))

    def _check_import(self, work: Import) -> None:
        vocabulary, context = self.inputs.vocabulary, self.inputs.context
        has_gaps = len(work.positions) < len(work.all_tokens)
        if why := self.capabilities.why_not("save") or (has_gaps and self.capabilities.why_not("evict")):
            raise RequestError(f"This cache cannot be restored on these engines: {why}.")
        held = set(work.positions)
        tokens = enumerate(work.all_tokens)
        vocabulary.checked(
            [0 if token == UNKNOWN_TOKEN and at not in held else token for at, token in tokens]
        )
        if len(work.all_tokens) > context:
            raise RequestError(
                f"The cache reaches position {len(work.all_tokens):,}, but the context holds {context:,}. "
                "Load the model with a larger context."
            )
        if work.logits and work.logits.shape != (vocabulary.size,):
            raise RequestError(f"Its logits have the shape {work.logits.shape}, not ({vocabulary.size},).")


@dataclass(frozen=True)
class CacheReader:
    """Reads held caches: their tensors, norms, attention and sizes."""

    capabilities: ModelCapabilities
    commands: CommandStream
    kv_cache: KVCacheManager
    handles: CacheHandles

    async def examine(self, request: Request, handle: CacheHandle, query: Query | None = None) -> None:
        """Ends the request with what `query` finds, and with how the cache stood at that very point."""
        contents = handle.live() if handle.live else handle.contents
        if query and not contents.length:
            raise RequestError("The cache is empty, so there is nothing to read. Extend it first.")
        asked = self.commands.gather(query) if query else None
        (sizes,) = await self._measure([handle.sequence])
        found = (await asked).found if asked else ()
        state = Examined(contents.held_tokens, contents.positions, contents.length, sizes, contents.revision)
        request.send(*found, state)

    async def read(self, request: Request, handle: CacheHandle, work: ReadLayer) -> None:
        await self.examine(request, handle, Read(handle.sequence, self.capabilities.index(work.layer)))

    async def norms(self, request: Request, handle: CacheHandle, work: ReadNorms) -> None:
        layers = self.capabilities.chosen(
            work.layers, "has no rows", lambda facts: f"it holds {facts.holds}" * (facts.rows == "none")
        )
        await self.examine(request, handle, Norms(handle.sequence, tuple(set(layers)), work.name))

    async def export(self, request: Request, handle: CacheHandle, work: Export) -> None:
        if why := self.capabilities.why_not("save"):
            raise RequestError(f"This model's caches cannot be saved: {why}.")
        contents = handle.contents
        tokens = contents.without_evicted if work.held_only else contents.tokens
        request.send(Found("all_tokens", 0, Tensor.of(np.array(tokens, np.int32))))
        # A Patch's array may spell an evicted token. Where that is known, a rewind can make it the last.
        edited = contents.positions if work.held_only else range(contents.length)
        request.send(RowEdits(contents.edits_at(edited)))
        if handle.logits:
            request.send(Found("logits", 0, handle.logits))
        await self.examine(request, handle)

    async def sum_attention(self, request: Request, handle: CacheHandle, work: SumAttention) -> None:
        contents, layers = handle.contents, self.capabilities.serving("attention", work.layers)
        queries = contents.positions if work.queries is None else contents.find(work.queries)
        if not queries:
            raise RequestError("There are no queries, so no attention is paid. Name at least one position.")
        probes = Probes(
            contents.edits_at(queries), positions=queries, summed=tuple(layers), keys=contents.positions
        )
        partial = "" if queries == (contents.length - 1,) else self.capabilities.why_partial(contents.length)
        if not (why := self.capabilities.why_not("reread") or partial):
            with SequenceRun(self.commands, request, Begin(handle.sequence, request.number, probes)) as run:
                for span in _spans(queries):
                    tokens = contents.tokens[span.start : span.stop]
                    await run.feed(Task(tokens, start=span.start, reread=True, own_steps=_QUERIES))
                conclusion = await run.conclude()
        elif contents.plain > queries[-1]:
            task = Task(contents.tokens[: queries[-1] + 1], own_steps=_QUERIES)
            conclusion = await self.kv_cache.run_once(request, task, lambda *_: None, probes)
        else:
            raise RequestError(
                f"Attention cannot be recomputed from this cache ({why}), nor from its tokens, since it was "
                "edited, pruned or restored. Use model.trace()."
            )
        request.send(*conclusion.found)
        await self.examine(request, handle)

    async def list_all(self, request: Request) -> None:
        handles, prefixes = list(self.handles.by_key.values()), list(self.kv_cache.prefixes)
        tokens = [(each.live() if each.live else each.contents).held_tokens for each in handles]
        sizes = await self._measure(
            [*(each.sequence for each in handles), *(each.sequence for each in prefixes)]
        )
        listed = [ListedCache("handle", *entry) for entry in zip(tokens, sizes, strict=False)]
        for prefix, size in zip(prefixes, sizes[len(handles) :], strict=True):
            listed.append(ListedCache("prefix", tuple(prefix.tokens.tolist()), size))
        request.send(CacheList(tuple(listed)))

    async def _measure(self, sequences: Sequence[int]) -> list[tuple[int, ...]]:
        """For each sequence, its bytes on each rank."""
        _, found = await self.commands.gather(Measure(tuple(sequences)))
        return list(zip(*(each.values.raw().tolist() for each in found), strict=True))


def _spans(positions: Sequence[int]) -> Iterator[range]:
    """Runs of consecutive positions, cut at every multiple of _QUERIES."""
    for _, run in groupby(enumerate(positions), lambda pair: (pair[1] - pair[0], pair[1] // _QUERIES)):
        members = [position for _, position in run]
        yield range(members[0], members[-1] + 1)
