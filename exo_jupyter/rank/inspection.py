"""Requests that read caches, and change none."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.caches import (
    CacheList,
    Examined,
    Export,
    Listed,
    ReadLayer,
    ReadNorms,
    RowEdits,
    SumAttention,
)
from exo_jupyter.protocol.commands import Begin, Measure, Norms, Query, Read
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.probes import Found, Probes
from exo_jupyter.rank.anatomy import Anatomy
from exo_jupyter.rank.dispatch import Dispatch, Run
from exo_jupyter.rank.prompts import Prompts
from exo_jupyter.rank.scheduler import Task
from exo_jupyter.rank.shelf import Held, Shelf
from exo_jupyter.rank.space import Space
from exo_jupyter.rank.waiting import Request

_QUERIES = 64  # that are run together. It is fixed, since after an eviction it has a slight effect on sums


class Inspection:
    def __init__(
        self, anatomy: Anatomy, dispatch: Dispatch, space: Space, shelf: Shelf, prompts: Prompts
    ) -> None:
        self._anatomy = anatomy
        self._dispatch = dispatch
        self._space = space
        self._shelf = shelf
        self._prompts = prompts

    async def examine(self, request: Request, held: Held, query: Query | None = None) -> None:
        """Ends the request with what `query` finds, and with how the cache stood at that very point."""
        contents = held.live() if held.live else held.contents
        if query and not contents.length:
            raise RequestError("The cache is empty, so there is nothing to read. Extend it first.")
        asked = self._dispatch.ask(query) if query else None
        (sizes,) = await self._measure([held.sequence])
        found = (await asked).found if asked else ()
        state = Examined(contents.held_tokens, contents.positions, contents.length, sizes, contents.revision)
        request.send(*found, state)

    async def read(self, request: Request, held: Held, work: ReadLayer) -> None:
        await self.examine(request, held, Read(held.sequence, self._anatomy.index(work.layer)))

    async def norms(self, request: Request, held: Held, work: ReadNorms) -> None:
        layers = self._anatomy.chosen(
            work.layers, "has no rows", lambda facts: f"it holds {facts.holds}" * (facts.rows == "none")
        )
        await self.examine(request, held, Norms(held.sequence, tuple(set(layers)), work.name))

    async def export(self, request: Request, held: Held, work: Export) -> None:
        if why := self._anatomy.why_not("save"):
            raise RequestError(f"This model's caches cannot be saved: {why}.")
        contents = held.contents
        tokens = contents.without_evicted if work.held_only else contents.tokens
        request.send(Found("all_tokens", 0, Tensor.of(np.array(tokens, np.int32))))
        # A Patch's array may spell an evicted token. Where that is known, a rewind can make it the last.
        edited = contents.positions if work.held_only else range(contents.length)
        request.send(RowEdits(contents.edits_at(edited)))
        if held.logits:
            request.send(Found("logits", 0, held.logits))
        await self.examine(request, held)

    async def sum_attention(self, request: Request, held: Held, work: SumAttention) -> None:
        contents, layers = held.contents, self._anatomy.serving("attention", work.layers)
        queries = contents.positions if work.queries is None else contents.find(work.queries)
        if not queries:
            raise RequestError("There are no queries, so no attention is paid. Name at least one position.")
        probes = Probes(
            contents.edits_at(queries), positions=queries, summed=tuple(layers), keys=contents.positions
        )
        partial = "" if queries == (contents.length - 1,) else self._anatomy.why_partial(contents.length)
        if not (why := self._anatomy.why_not("reread") or partial):
            with Run(self._dispatch, request, Begin(held.sequence, request.number, probes)) as run:
                for span in _spans(queries):
                    tokens = contents.tokens[span.start : span.stop]
                    await run.feed(Task(tokens, start=span.start, reread=True, own_steps=_QUERIES))
                conclusion = await run.conclude()
        elif contents.plain > queries[-1]:
            task = Task(contents.tokens[: queries[-1] + 1], own_steps=_QUERIES)
            conclusion = await self._prompts.once(request, task, lambda *_: None, probes)
        else:
            raise RequestError(
                f"Attention cannot be recomputed from this cache ({why}), nor from its tokens, since it was "
                "edited, pruned or restored. Use model.trace()."
            )
        request.send(*conclusion.found)
        await self.examine(request, held)

    async def list_all(self, request: Request) -> None:
        held, prefixes = list(self._shelf.held.values()), list(self._space.prefixes)
        tokens = [(each.live() if each.live else each.contents).held_tokens for each in held]
        sizes = await self._measure(
            [*(each.sequence for each in held), *(each.sequence for each in prefixes)]
        )
        listed = [Listed("handle", *entry) for entry in zip(tokens, sizes, strict=False)]
        for prefix, size in zip(prefixes, sizes[len(held) :], strict=True):
            listed.append(Listed("prefix", tuple(prefix.tokens.tolist()), size))
        request.send(CacheList(tuple(listed)))

    async def _measure(self, sequences: Sequence[int]) -> list[tuple[int, ...]]:
        """For each sequence, its bytes on each rank."""
        _, found = await self._dispatch.ask(Measure(tuple(sequences)))
        return list(zip(*(each.values.raw().tolist() for each in found), strict=True))


def _spans(positions: Sequence[int]) -> Iterator[range]:
    """Runs of consecutive positions, cut at every multiple of _QUERIES."""
    for _, run in groupby(enumerate(positions), lambda pair: (pair[1] - pair[0], pair[1] // _QUERIES)):
        members = [position for _, position in run]
        yield range(members[0], members[-1] + 1)
