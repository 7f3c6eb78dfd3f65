"""Handlers that change or read a held cache without adding tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.cache_history import Cut, Rewound, Untraceable, Written
from exo_jupyter.protocol.llm.held_rows import HeldRows, pack_heads, unpack_heads
from exo_jupyter.protocol.llm.interventions import Found
from exo_jupyter.protocol.llm.kv_cache import (
    UNKNOWN_TOKEN,
    CacheList,
    Compress,
    Copied,
    Copy,
    Evict,
    Examined,
    Export,
    Import,
    ListedCache,
    Overwrite,
    ReadLayer,
    ReadNorms,
    Rewind,
    RewindTo,
    RowEdits,
    SumAttention,
    WriteLayer,
    new_revision,
)
from exo_jupyter.protocol.llm.requests import Finished
from exo_jupyter.protocol.messages.step import Create, Measure, Norms, Query, Read, Write
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.command_stream import CommandStream
from exo_jupyter.rank.llm.input_processor import InputProcessor
from exo_jupyter.rank.llm.kv_cache.compress import CacheCompressor
from exo_jupyter.rank.llm.kv_cache.contents import CacheContents, EditedSpan
from exo_jupyter.rank.llm.kv_cache.handles import CacheHandle, CacheHandles
from exo_jupyter.rank.llm.scheduling.kv_cache_manager import Claim
from exo_jupyter.rank.llm.selections import Extent
from exo_jupyter.rank.llm.validate_edits import resolve
from exo_jupyter.rank.runtime.futures import Request


@dataclass(frozen=True)
class CacheEditor:
    """Rewinds, evicts from, overwrites, forks and restores held caches."""

    inputs: InputProcessor
    capabilities: ModelCapabilities
    commands: CommandStream
    handles: CacheHandles
    compressor: CacheCompressor

    async def change(
        self, request: Request, handle: CacheHandle, work: Rewind | RewindTo | Evict | Compress | Overwrite
    ) -> None:
        """Record a change, which the ranks carry out once the client has decided to keep it."""
        change: Cut | None
        match work:
            case Rewind(rows=rows):
                change = self._rewind(handle.contents, _position_of(handle.contents, rows))
            case RewindTo(position=position):
                change = self._rewind(handle.contents, position)
            case Evict():
                change = self.compressor.evict(handle.contents, work)
            case Compress(compression=compression, scores=scores):
                change = await self.compressor.compress(request, handle, compression, scores)
            case Overwrite():
                change = self._overwrite(handle.contents, work)
        if change:
            await self.handles.prepare(request, handle, change)
            handle.uncut = change
            request.send(handle.changed(change), Finished("stop"))

    async def copy(self, request: Request, work: Copy) -> None:
        async with (
            self.handles.create(request, work.target, "") as copy,
            self.handles.use(request, work.cache) as handle,
        ):
            copy.adapter = handle.adapter
            if length := handle.contents.length:
                claim = replace(handle.claim(), source=handle.sequence, shared=length)
                async with self.commands.admitted(request, copy.entry(request, claim)):
                    await self.handles.confirm(request, copy)
            copy.contents, copy.history, copy.logits = handle.contents, handle.history, handle.logits
            request.send(Copied(copy.key, handle.key), Finished("stop"))

    async def begin_import(self, request: Request, work: Import) -> None:
        rows, length = self._check_import(work), len(work.all_tokens)
        edits = await self.commands.paced(
            request, resolve(work.edits, self.capabilities, Extent(range(length)))
        )
        async with (
            self.handles.create(request, work.cache, self.capabilities.adapter(work.adapter)) as handle,
            self.commands.admitted(request, handle.entry(request, Claim(rows, length))),
        ):
            self.commands.broadcast(Create(handle.sequence, length, work.positions, work.heads))
            await self.handles.confirm(request, handle)
            change = Untraceable("it was restored from a file")
            edited = (EditedSpan(0, length, edits),)
            handle.contents = CacheContents(work.all_tokens, rows, 0, edited, work.revision or new_revision())
            handle.record(change, work.logits)
            request.send(handle.changed(change), Finished("stop"))

    async def write(self, request: Request, handle: CacheHandle, work: WriteLayer) -> None:
        self.commands.broadcast(Write(handle.sequence, work.layer, work.tensors))
        await self.handles.confirm(request, handle)

    def _rewind(self, contents: CacheContents, length: int) -> Rewound | None:
        if length > contents.length:
            raise RequestError(
                f"The cache has only reached position {contents.length:,}, so it cannot go back to "
                f"{length:,}."
            )
        if length == contents.length:
            return None
        if length and not contents.rows.before(length):
            raise RequestError(f"Every row before position {length:,} was evicted. Name a later one, or 0.")
        if length and (why := self.capabilities.why_fixed(contents.length)):
            raise RequestError(
                f"This cache cannot be rewound: {why}. Fork it before you extend it, or use "
                f"model.prefill(cache.tokens[:{contents.rows.before(length)}])."
            )
        return Rewound(length)

    def _overwrite(self, contents: CacheContents, work: Overwrite) -> Written:
        if why := self.capabilities.why_not("save"):
            raise RequestError(f"This model's caches cannot be written: {why}.")
        if work.revision != contents.revision:
            raise RequestError("The cache changed while it was being written. Try again.")
        return Written(self.capabilities.index(work.layer), work.tensors)

    def _check_import(self, work: Import) -> HeldRows:
        vocabulary, limits, length = self.inputs.vocabulary, self.commands.limits, len(work.all_tokens)
        capabilities, count = self.capabilities, len(work.positions)
        why = capabilities.why_not("save") or (count < length and capabilities.why_not("evict"))
        if why := why or (bool(work.heads) and capabilities.why_not("evict_heads")):
            raise RequestError(f"This cache cannot be restored on these engines: {why}.")
        if work.heads and work.heads.shape != (shape := (*capabilities.heads.shape, -(-count // 8))):
            raise RequestError(f"Its mask of heads has the shape {work.heads.shape}, not {shape}.")
        rows = HeldRows.of(work.positions, length, unpack_heads(work.heads, count))
        if rows.before(length) != count:
            raise RequestError("It lists a row that no head holds. Use another copy, or make it again.")
        held = set(work.positions)
        tokens = enumerate(work.all_tokens)
        vocabulary.checked(
            [0 if token == UNKNOWN_TOKEN and at not in held else token for at, token in tokens]
        )
        if rows.fullest(length) > limits.context or length > limits.positions:
            raise RequestError(
                f"The cache holds {rows.fullest(length):,} rows and reaches position {length:,}, but the "
                f"context holds {limits.context:,}. Load the model with a larger context."
            )
        if work.logits and work.logits.shape != (vocabulary.size,):
            raise RequestError(f"Its logits have the shape {work.logits.shape}, not ({vocabulary.size},).")
        return rows


@dataclass(frozen=True)
class CacheReader:
    """Reads held caches: their tensors, norms, attention and sizes."""

    capabilities: ModelCapabilities
    commands: CommandStream
    handles: CacheHandles
    compressor: CacheCompressor

    async def examine(self, request: Request, handle: CacheHandle, query: Query | None = None) -> None:
        """Ends the request with what `query` finds, and with how the cache stood at that very point."""
        contents, has_guesses = handle.live() if handle.live else (handle.contents, False)
        if query and not contents.length:
            raise RequestError("The cache is empty, so there is nothing to read. Extend it first.")
        asked = self.commands.gather(request, query) if query else None
        (sizes,) = await self._measure(request, [handle.sequence])
        found = (await asked).found if asked else ()
        if has_guesses:
            found = tuple(_without_guesses(each, contents) for each in found)
        heads = pack_heads(contents.rows.by_head(contents.length))
        tokens, positions = contents.held_tokens, contents.positions
        state = Examined(tokens, positions, contents.length, sizes, contents.revision, heads, handle.adapter)
        request.send(*found, state)

    async def read(self, request: Request, handle: CacheHandle, work: ReadLayer) -> None:
        await self.examine(request, handle, Read(handle.sequence, self.capabilities.index(work.layer)))

    async def norms(self, request: Request, handle: CacheHandle, work: ReadNorms) -> None:
        layers = self.capabilities.with_rows(work.layers)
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
        request.send(*await self.compressor.attention(request, handle, layers, queries))
        await self.examine(request, handle)

    async def list_all(self, request: Request) -> None:
        handles, prefixes = list(self.handles.by_key.values()), list(self.commands.memory.prefixes)
        tokens = [(each.live()[0] if each.live else each.contents).held_tokens for each in handles]
        sequences = [*(each.sequence for each in handles), *(each.sequence for each in prefixes)]
        sizes = await self._measure(request, sequences)
        keys = (each.key for each in handles)
        listed = [ListedCache("handle", *entry) for entry in zip(tokens, sizes, keys, strict=False)]
        for prefix, size in zip(prefixes, sizes[len(handles) :], strict=True):
            listed.append(ListedCache("prefix", tuple(prefix.tokens.tolist()), size))
        request.send(CacheList(tuple(listed)))

    async def _measure(self, request: Request, sequences: Sequence[int]) -> list[tuple[int, ...]]:
        """For each sequence, its bytes on each rank."""
        _, found = await self.commands.gather(request, Measure(tuple(sequences)))
        return list(zip(*(each.values.raw().tolist() for each in found), strict=True))


def _position_of(contents: CacheContents, rows: int) -> int:
    """Where the next token goes once the last `rows` rows are dropped."""
    positions = (0, *contents.positions[1:], contents.length)
    if rows > (held := contents.rows.before(contents.length)):
        raise RequestError(f"The cache holds {held:,} tokens, so it cannot drop {rows:,}.")
    return positions[-1 - rows]


def _without_guesses(found: Found, contents: CacheContents) -> Found:
    """Leave out the rows of a reply's tokens that are still guesses. Ranks differ in how many they have."""
    counts = contents.rows.counts(contents.length)
    counts = counts[found.layer if len(counts) > 1 else 0]
    values = found.values.raw()[:, : counts.max()].copy()
    for head, count in zip(values, counts, strict=False):
        head[count:] = 0
    return structs.replace(found, values=Tensor.of(values, found.values.dtype))
