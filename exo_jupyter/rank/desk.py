"""Hands each kind of work to the part of rank 0 that does it."""

import contextlib
from collections.abc import Sequence

from msgspec.structs import replace

from exo_jupyter.protocol import caches, requests
from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.commands import Unembed
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.probes import Probes
from exo_jupyter.protocol.requests import Converted, Outlined, Work
from exo_jupyter.rank.admission import Admission
from exo_jupyter.rank.anatomy import Anatomy
from exo_jupyter.rank.dispatch import Dispatch
from exo_jupyter.rank.growth import Growth
from exo_jupyter.rank.inspection import Inspection
from exo_jupyter.rank.prompts import Prompts
from exo_jupyter.rank.scheduler import MAX_LOGITS_PER_STEP
from exo_jupyter.rank.shelf import Held, Shelf
from exo_jupyter.rank.space import Space
from exo_jupyter.rank.surgery import Surgery
from exo_jupyter.rank.waiting import Failed, Request


class Desk:
    def __init__(self, admission: Admission, dispatch: Dispatch, outline: Outlined) -> None:
        anatomy = Anatomy([layer.facts for layer in outline.layers])
        self._vocabulary = admission.vocabulary
        self._dispatch = dispatch
        self._outline = outline
        self.space = space = Space(dispatch, anatomy)
        self.shelf = shelf = Shelf(anatomy, dispatch, space)
        self._prompts = Prompts(admission, anatomy, dispatch, space, shelf.lent)
        self._growth = Growth(admission, anatomy, dispatch, space, shelf)
        self._surgery = Surgery(admission, anatomy, dispatch, shelf)
        self._inspection = Inspection(anatomy, dispatch, space, shelf, self._prompts)

    async def serve(self, request: Request, work: Work, resumed: Sequence[int]) -> None:
        """Work that has not ended when this returns is finished."""
        vocabulary = self._vocabulary
        match work:
            case requests.Tokenize(prompt):
                request.send(Converted(ids=tuple(vocabulary.encode(prompt))))
            case requests.Detokenize(ids):
                request.send(Converted(text=vocabulary.decode(vocabulary.checked(ids))))
            case requests.Spell(ids):
                request.send(Converted(pieces=tuple(map(vocabulary.piece, vocabulary.checked(ids)))))
            case requests.Outline():
                request.send(self._outline)
            case requests.Generate(cache=int(cache)):
                async with self.shelf.use(request, cache) as held:
                    await self._growth.generate(request, held, work, resumed)
            case requests.Generate():
                await self._prompts.generate(request, work, resumed)
            case requests.Logits():
                await self._prompts.logits(request, work)
            case requests.Score():
                await self._prompts.score(request, work)
            case requests.Trace():
                await self._prompts.trace(request, work)
            case requests.Lens():
                await self._lens(request, work)
            case requests.Prefill():
                await self._growth.prefill(request, work)
            case caches.Copy():
                await self._surgery.copy(request, work)
            case caches.Import():
                await self._surgery.begin_import(request, work)
            case caches.Release(cache):
                await self.shelf.release(request, cache)
            case caches.ListCaches():
                await self._inspection.list_all(request)
            case caches.ClearPrefixes():
                for prefix in list(self.space.prefixes):
                    self.space.prefixes.drop(prefix)
            case caches.Decide():
                await self.shelf.decide(request, work)
            case caches.Extend() | caches.Rewind() | caches.RewindTo() | caches.Evict():
                async with self.shelf.changing(request, work) as held:
                    await self._serve_held(request, held, work)
            case caches.OnCache(cache):
                async with self.shelf.use(request, cache, looking=isinstance(work, caches.Look)) as held:
                    await self._serve_held(request, held, work)

    async def _serve_held(self, request: Request, held: Held, work: caches.OnCache) -> None:
        match work:
            case caches.Extend():
                await self._growth.extend(request, held, work)
            case caches.NextLogits():
                await self._growth.send_next_logits(request, held)
            case caches.Rewind():
                self._surgery.rewind(request, held, work)
            case caches.RewindTo():
                self._surgery.rewind_to(request, held, work)
            case caches.Evict():
                self._surgery.evict(request, held, work)
            case caches.WriteLayer():
                await self._surgery.write(held, work)
            case caches.Examine():
                await self._inspection.examine(request, held)
            case caches.ReadLayer():
                await self._inspection.read(request, held, work)
            case caches.ReadNorms():
                await self._inspection.norms(request, held, work)
            case caches.SumAttention():
                await self._inspection.sum_attention(request, held, work)
            case caches.Export():
                # A file holds neither a hook's code nor an evicted token to work the logits out with.
                if Probes(held.contents.last_edits).has_hook or held.contents.ends_evicted:
                    with contextlib.suppress(Failed, RequestError):  # whoever asks for them later is told why
                        await self._growth.next_logits(request, held)
                await self._inspection.export(request, held, work)

    async def _lens(self, request: Request, work: requests.Lens) -> None:
        residuals, most = work.residuals.raw(), max(1, MAX_LOGITS_PER_STEP // self._vocabulary.size)
        for start in range(0, len(residuals), most):
            part = Unembed(Tensor.of(residuals[start : start + most]), work.top_k)
            _, found = await request.wait(self._dispatch.ask(part))
            rows = tuple(range(start, start + part.residuals.shape[0]))
            request.send(*(replace(each, positions=rows) for each in found))
