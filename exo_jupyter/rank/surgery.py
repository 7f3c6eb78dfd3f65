"""Requests that cut, copy or write a held cache without running the model."""

from bisect import bisect_left

from exo_jupyter.protocol.caches import (
    UNKNOWN_TOKEN,
    Copy,
    Evict,
    Import,
    Inherited,
    Rewind,
    RewindTo,
    WriteLayer,
)
from exo_jupyter.protocol.commands import Create, Fork, Write
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.histories import Evicted, Rewound, Untraceable, new_revision
from exo_jupyter.protocol.requests import Finished
from exo_jupyter.rank.admission import Admission
from exo_jupyter.rank.anatomy import Anatomy
from exo_jupyter.rank.contents import Contents, EditedSpan
from exo_jupyter.rank.dispatch import Dispatch
from exo_jupyter.rank.edits import resolve
from exo_jupyter.rank.shelf import Held, Shelf
from exo_jupyter.rank.waiting import Request


class Surgery:
    def __init__(self, admission: Admission, anatomy: Anatomy, dispatch: Dispatch, shelf: Shelf) -> None:
        self._admission = admission
        self._anatomy = anatomy
        self._dispatch = dispatch
        self._shelf = shelf

    def rewind(self, request: Request, held: Held, work: Rewind) -> None:
        positions = held.contents.positions
        if work.rows > len(positions):
            raise RequestError(f"The cache holds {len(positions):,} tokens, so it cannot drop {work.rows:,}.")
        if work.rows:
            length = positions[-work.rows] if work.rows < len(positions) else 0
            self._rewind(request, held, length)

    def rewind_to(self, request: Request, held: Held, work: RewindTo) -> None:
        contents = held.contents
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
            self._rewind(request, held, work.position)

    def evict(self, request: Request, held: Held, work: Evict) -> None:
        if why := self._anatomy.why_not("evict"):
            raise RequestError(f"Rows cannot be evicted from this model's caches: {why}.")
        if work.revision not in (None, held.contents.revision):
            raise RequestError("The cache changed while its rows were being chosen. Try again.")
        if positions := held.contents.find(work.positions):
            if len(positions) == len(held.contents.positions):
                raise RequestError(
                    "That would evict every row. Keep at least one, or use rewind() or free()."
                )
            self._shrink(request, held, Evicted(positions))

    async def copy(self, request: Request, work: Copy) -> None:
        async with (
            self._shelf.create(request, work.target) as copy,
            self._shelf.use(request, work.cache) as held,
        ):
            await self._shelf.reserve(request, copy, len(held.contents.positions))
            if held.contents.length:
                self._dispatch.tell(Fork(copy.sequence, held.sequence, held.contents.length))
                await self._shelf.confirm(copy)
            copy.contents, copy.history, copy.logits = held.contents, held.history, held.logits
            request.send(Inherited(copy.key, held.history, held.contents.revision), Finished("stop"))

    async def begin_import(self, request: Request, work: Import) -> None:
        self._check_import(work)
        length = len(work.all_tokens)
        edits = resolve(work.edits, self._anatomy, range(length))
        async with self._shelf.create(request, work.cache) as held:
            await self._shelf.reserve(request, held, len(work.positions))
            self._dispatch.tell(Create(held.sequence, length, work.positions))
            await self._shelf.confirm(held)
            change = Untraceable("it was restored from a file")
            edited = (EditedSpan(0, length, edits),)
            held.contents = Contents(
                work.all_tokens, work.positions, 0, edited, work.revision or new_revision()
            )
            held.record(change, work.logits)
            request.send(held.changed(change), Finished("stop"))

    async def write(self, held: Held, work: WriteLayer) -> None:
        self._dispatch.tell(Write(held.sequence, work.layer, work.tensors))
        await self._shelf.confirm(held)

    def _rewind(self, request: Request, held: Held, length: int) -> None:
        if length and (why := self._anatomy.why_fixed(held.contents.length)):
            raise RequestError(
                f"This cache cannot be rewound: {why}. Fork it before you extend it, or use "
                f"model.prefill(cache.tokens[:{bisect_left(held.contents.positions, length)}])."
            )
        self._shrink(request, held, Rewound(length))

    def _shrink(self, request: Request, held: Held, change: Evicted | Rewound) -> None:
        held.record(change)
        held.uncut = change
        request.send(held.changed(change), Finished("stop"))

    def _check_import(self, work: Import) -> None:
        vocabulary, context = self._admission.vocabulary, self._admission.context
        has_gaps = len(work.positions) < len(work.all_tokens)
        if why := self._anatomy.why_not("save") or (has_gaps and self._anatomy.why_not("evict")):
            raise RequestError(f"This cache cannot be restored on these engines: {why}.")
        held = set(work.positions)
        vocabulary.checked(
            [
                0 if token == UNKNOWN_TOKEN and at not in held else token
                for at, token in enumerate(work.all_tokens)
            ]
        )
        if len(work.all_tokens) > context:
            raise RequestError(
                f"The cache reaches position {len(work.all_tokens):,}, but the context holds {context:,}. "
                "Load the model with a larger context."
            )
        if work.logits and work.logits.shape != (vocabulary.size,):
            raise RequestError(f"Its logits have the shape {work.logits.shape}, not ({vocabulary.size},).")
