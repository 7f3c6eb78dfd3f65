"""Hands each kind of work to the part of rank 0 that does it."""

import contextlib
from collections.abc import Sequence

from msgspec.structs import replace

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm import kv_cache, requests
from exo_jupyter.protocol.llm.interventions import Probes
from exo_jupyter.protocol.llm.requests import Converted, Outlined, Work
from exo_jupyter.protocol.messages.step import Unembed
from exo_jupyter.rank.llm.capabilities import Anatomy
from exo_jupyter.rank.llm.input_processor import Admission
from exo_jupyter.rank.llm.kv_cache.extend import Growth
from exo_jupyter.rank.llm.kv_cache.handles import Held, Shelf
from exo_jupyter.rank.llm.kv_cache.manager import Space
from exo_jupyter.rank.llm.kv_cache.operations import Inspection, Surgery
from exo_jupyter.rank.llm.prompts import Prompts
from exo_jupyter.rank.llm.scheduler import MAX_LOGITS_PER_STEP
from exo_jupyter.rank.runtime.command_stream import Dispatch
from exo_jupyter.rank.runtime.futures import Failed, Request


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
            case kv_cache.Copy():
                await self._surgery.copy(request, work)
            case kv_cache.Import():
                await self._surgery.begin_import(request, work)
            case kv_cache.Release(cache):
                await self.shelf.release(request, cache)
            case kv_cache.ListCaches():
                await self._inspection.list_all(request)
            case kv_cache.ClearPrefixes():
                for prefix in list(self.space.prefixes):
                    self.space.prefixes.drop(prefix)
            case kv_cache.Decide():
                await self.shelf.decide(request, work)
            case kv_cache.Extend() | kv_cache.Rewind() | kv_cache.RewindTo() | kv_cache.Evict():
                async with self.shelf.changing(request, work) as held:
                    await self._serve_held(request, held, work)
            case kv_cache.OnCache(cache):
                async with self.shelf.use(request, cache, looking=isinstance(work, kv_cache.Look)) as held:
                    await self._serve_held(request, held, work)

    async def _serve_held(self, request: Request, held: Held, work: kv_cache.OnCache) -> None:
        match work:
            case kv_cache.Extend():
                await self._growth.extend(request, held, work)
            case kv_cache.NextLogits():
                await self._growth.send_next_logits(request, held)
            case kv_cache.Rewind():
                self._surgery.rewind(request, held, work)
            case kv_cache.RewindTo():
                self._surgery.rewind_to(request, held, work)
            case kv_cache.Evict():
                self._surgery.evict(request, held, work)
            case kv_cache.WriteLayer():
                await self._surgery.write(held, work)
            case kv_cache.Examine():
                await self._inspection.examine(request, held)
            case kv_cache.ReadLayer():
                await self._inspection.read(request, held, work)
            case kv_cache.ReadNorms():
                await self._inspection.norms(request, held, work)
            case kv_cache.SumAttention():
                await self._inspection.sum_attention(request, held, work)
            case kv_cache.Export():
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
