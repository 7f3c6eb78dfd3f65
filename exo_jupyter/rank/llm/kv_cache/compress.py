"""Works out evictions: those that a user names, and those that a policy chooses by norms or by attention."""

from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.cache_history import Evicted
from exo_jupyter.protocol.llm.held_rows import HeadMask, held_in, pack_heads, spread
from exo_jupyter.protocol.llm.interventions import Found, Probes
from exo_jupyter.protocol.llm.kv_cache import Compression, Evict
from exo_jupyter.protocol.messages.step import Begin, Norms
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.command_stream import CommandStream, SequenceRun
from exo_jupyter.rank.llm.kv_cache import eviction
from exo_jupyter.rank.llm.kv_cache.contents import CacheContents
from exo_jupyter.rank.llm.kv_cache.handles import CacheHandle
from exo_jupyter.rank.llm.scheduling.scheduler import Entry
from exo_jupyter.rank.llm.scheduling.task import Task
from exo_jupyter.rank.runtime.futures import Request

_QUERIES = 64  # positions that are reread together
_LONGEST_GAP = 8  # of other tokens that are run along with them: about what a further step costs


@dataclass(frozen=True)
class CacheCompressor:
    """Turns a request to evict or compress into the rows that go. It changes nothing itself."""

    capabilities: ModelCapabilities
    commands: CommandStream

    def evict(self, contents: CacheContents, work: Evict) -> Evicted | None:
        capabilities = self.capabilities
        self._require_eviction(by_head=False)
        positions, chosen = contents.find(work.positions), np.zeros_like(capabilities.heads)
        for layer in capabilities.with_rows(work.layers):
            count = capabilities.layers[layer].kv_heads
            for head in range(count) if work.heads is None else work.heads:
                if not -count <= head < count:
                    raise RequestError(
                        f"There is no key-value head {head}: layer {layer} has {count}. Use 0 to {count - 1}."
                    )
                chosen[layer, head % count] = True
        return self._eviction(contents, positions, chosen[..., None])

    async def compress(
        self,
        request: Request,
        cache: CacheHandle,
        compression: Compression,
        given: Tensor | None = None,
        entry: Entry | None = None,
    ) -> Evicted | None:
        """`given` are the user's own scores. `entry` is the request's place, if it has one already."""
        self.check(compression)
        contents, is_shared = cache.contents, compression.policy not in (None, "snapkv")
        positions = contents.positions
        held = contents.rows.by_head(contents.length) if is_shared else self._held(contents)
        held = np.ones((1, 1, len(positions)), np.bool_) if held is None else held
        scores = None if given is None else _checked(given.floats(), held)
        if contents.fullest <= min(compression.keep):
            return None
        if scores is None:
            scores = await self._scores(request, cache, compression, entry)
        return self._eviction(contents, positions, ~eviction.rows_to_keep(scores, held, compression))

    def check(self, compression: Compression) -> None:
        self._require_eviction(compression.is_by_head)
        if len(compression.keep) not in (1, count := len(self.capabilities.layers)):
            raise RequestError(
                f"keep has {len(compression.keep)} numbers, but the model has {count} layers. Pass one "
                "number, or one for each layer."
            )

    def checked_budget(self, budget: Compression, reach: int) -> Compression:
        """A budget for a sequence that may reach this length, with its `every` filled in."""
        self.check(budget)
        keep, context = max(budget.keep), self.commands.limits.context
        every = budget.interval(context)
        if keep + every >= context:
            raise RequestError(
                f"This budget lets the cache grow to {keep + every:,} rows, which must be fewer than the "
                f"context of {context:,}. Keep fewer, or load the model with a larger context."
            )
        if budget.policy in ("attention", "snapkv") and (why := self.capabilities.why_partial(reach)):
            raise RequestError(
                f"The policy {budget.policy!r} runs tokens again, which cannot be done once {why}. Use "
                '"sinks" or "key_norm", or a max_tokens that stays within the window.'
            )
        return replace(budget, every=every)

    async def attention(
        self,
        request: Request,
        cache: CacheHandle,
        layers: Sequence[int],
        queries: tuple[int, ...],
        entry: Entry | None = None,
    ) -> Sequence[Found]:
        """The attention that each row receives from the tokens at `queries`: [heads, rows] for each layer."""
        contents, capabilities = cache.contents, self.capabilities
        probes = Probes(
            contents.edits_at(queries), positions=queries, summed=tuple(layers), keys=contents.positions
        )
        partial = "" if queries == (contents.length - 1,) else capabilities.why_partial(contents.length)
        # In a model that cannot evict, a group's tokens see each other afresh, and would miss a write.
        size = 1 if contents.plain < contents.length and capabilities.why_not("evict") else _QUERIES
        if not (why := capabilities.why_not("reread") or partial):
            async with AsyncExitStack() as stack:
                place = entry or await stack.enter_async_context(
                    self.commands.admitted(request, cache.entry(request))
                )
                begin, tokens = Begin(cache.sequence, request.number, probes), contents.prompt
                run = stack.enter_context(SequenceRun(self.commands, request, place, begin))
                for span in _spans(queries, size):
                    await run.feed(
                        Task(tokens[span.start : span.stop], start=span.start, reread=True, own_steps=size)
                    )
                return (await run.conclude()).found
        if contents.plain > queries[-1]:
            task = Task(contents.tokens[: queries[-1] + 1], own_steps=_QUERIES)
            return (await self.commands.run_once(request, task, lambda *_: None, probes, cache.adapter)).found
        raise RequestError(
            f"Attention cannot be recomputed from this cache ({why}), nor from its tokens, since it was "
            "edited, pruned or restored. Use model.trace()."
        )

    async def _scores(
        self, request: Request, cache: CacheHandle, compression: Compression, entry: Entry | None
    ) -> Floats:
        """[layers, kv_heads, rows], or [1, 1, rows] for a policy that treats all heads alike."""
        contents, capabilities, policy = cache.contents, self.capabilities, compression.policy
        positions, held = contents.positions, self._held(contents)
        if (
            policy in ("recent", "sinks")
            or min(compression.keep) == max(compression.keep) == compression.sinks + compression.recent
        ):
            return np.zeros((1, 1, len(positions)), np.float32)
        if policy == "key_norm":
            query = Norms(cache.sequence, tuple(capabilities.with_rows(None)), "keys")
            _, found = await self.commands.gather(request, query)
            norms = [spread(-each.values.raw(), held[each.layer, : each.values.shape[0]]) for each in found]
            return eviction.mean_of(norms)[None, None]
        if policy == "attention":
            layers = capabilities.serving("attention", None)
            sums = await self.attention(request, cache, layers, positions, entry)
            return eviction.mean_of([each.values.raw() for each in sums])[None, None]
        layers, scores = (
            capabilities.serving("attention", capabilities.with_rows(None)),
            np.zeros(held.shape, np.float32),
        )
        for each in await self.attention(request, cache, layers, positions[-compression.window :], entry):
            own = held[each.layer, capabilities.heads[each.layer]]
            scores[each.layer, : len(own)] = eviction.snapkv_scores(
                each.values.raw(), own, compression.window
            )
        return scores

    def _held(self, contents: CacheContents) -> HeadMask:
        """Which rows each head really has, within its window."""
        positions, heads = contents.rows.positions(contents.length), contents.rows.by_head(contents.length)
        held = np.zeros((*self.capabilities.heads.shape, len(positions)), np.bool_)
        for layer, facts in enumerate(self.capabilities.layers):
            own = None if heads is None else heads[layer]
            held[layer, : facts.kv_heads] = held_in(facts, own, positions, contents.length)
        return held

    def _eviction(self, contents: CacheContents, positions: Sequence[int], goes: HeadMask) -> Evicted | None:
        """`goes` says which heads lose each of `positions`. Any of its axes may be 1 long."""
        if goes.shape[:2] == (1, 1):
            heads, any_goes = None, np.broadcast_to(goes[0, 0], len(positions))
        else:
            goes = np.broadcast_to(goes, (*self.capabilities.heads.shape, len(positions)))
            heads = self.capabilities.completed(goes)
            any_goes = np.asarray(goes[self.capabilities.heads].any(axis=0))
        if not any_goes.any():
            return None
        self._require_eviction(by_head=heads is not None)
        evicted, heads = np.array(positions)[any_goes], None if heads is None else heads[..., any_goes]
        rows = contents.rows.without(evicted, heads, contents.length)
        if not rows.before(contents.length):
            raise RequestError("That would evict every row. Keep at least one, or use rewind() or free().")
        return Evicted(tuple(evicted.tolist()), pack_heads(heads), rows.fullest(contents.length))

    def _require_eviction(self, by_head: bool) -> None:
        if why := self.capabilities.why_not("evict"):
            raise RequestError(f"Rows cannot be evicted from this model's caches: {why}.")
        if by_head and (why := self.capabilities.why_not("evict_heads")):
            raise RequestError(
                f"This model's layers and heads must all hold the same rows: {why}. Evict from all of them, "
                'or compress by "sinks", "key_norm" or "attention" with one number for keep.'
            )


def _spans(queries: Sequence[int], size: int) -> Iterator[range]:
    """Runs of at most `size` positions that cover these ascending ones."""
    span = range(queries[0], queries[0])
    for query in queries:
        if query - span.stop > _LONGEST_GAP or query - span.start >= size:
            yield span
            span = range(query, query)
        span = range(span.start, query + 1)
    yield span


def _checked(scores: Floats, held: HeadMask) -> Floats:
    if scores.shape != held.shape:
        raise RequestError(
            f"The scores have the shape {scores.shape}, but the cache needs {held.shape}: "
            "[layers, kv_heads, rows], as from cache.key_norms()."
        )
    if (missing := np.argwhere(np.isnan(scores) & held)).size:
        raise RequestError(
            f"scores{missing[0].tolist()} is NaN, but that head holds that row. Give it a number, or -inf."
        )
    return scores
