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
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.input_processor import InputProcessor
from exo_jupyter.rank.llm.kv_cache.extend import CacheExtender
from exo_jupyter.rank.llm.kv_cache.handles import CacheHandle, CacheHandles
from exo_jupyter.rank.llm.kv_cache.manager import KVCacheManager
from exo_jupyter.rank.llm.kv_cache.operations import CacheEditor, CacheReader
from exo_jupyter.rank.llm.prompts import PromptHandlers
from exo_jupyter.rank.llm.scheduler import MAX_LOGITS_PER_STEP
from exo_jupyter.rank.runtime.command_stream import CommandStream
from exo_jupyter.rank.runtime.futures import Failed, Request


class RequestHandlers:
    def __init__(self, inputs: InputProcessor, commands: CommandStream, outline: Outlined) -> None:
        capabilities = ModelCapabilities([layer.facts for layer in outline.layers])
        self._vocabulary = inputs.vocabulary
        self._commands = commands
        self._outline = outline
        self.kv_cache = kv_cache = KVCacheManager(commands, capabilities)
        self.handles = handles = CacheHandles(capabilities, commands, kv_cache)
        self._prompts = PromptHandlers(inputs, capabilities, commands, kv_cache, handles.lent)
        self._extender = CacheExtender(inputs, capabilities, commands, kv_cache, handles)
        self._editor = CacheEditor(inputs, capabilities, commands, handles)
        self._reader = CacheReader(capabilities, commands, kv_cache, handles, self._prompts)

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
                async with self.handles.use(request, cache) as handle:
                    await self._extender.generate(request, handle, work, resumed)
            case requests.Generate():
                await self._prompts.generate(request, work, resumed)
            case requests.Logits():
                await self._prompts.logits(request, work)
            case requests.Score():
                await self._prompts.score(request, work)
            case requests.TraceRequest():
                await self._prompts.trace(request, work)
            case requests.LensRequest():
                await self._lens(request, work)
            case requests.Prefill():
                await self._extender.prefill(request, work)
            case kv_cache.Copy():
                await self._editor.copy(request, work)
            case kv_cache.Import():
                await self._editor.begin_import(request, work)
            case kv_cache.Release(cache):
                await self.handles.release(request, cache)
            case kv_cache.ListCaches():
                await self._reader.list_all(request)
            case kv_cache.ClearPrefixes():
                for prefix in list(self.kv_cache.prefixes):
                    self.kv_cache.prefixes.drop(prefix)
            case kv_cache.Decide():
                await self.handles.decide(request, work)
            case kv_cache.Extend() | kv_cache.Rewind() | kv_cache.RewindTo() | kv_cache.Evict():
                async with self.handles.changing(request, work) as handle:
                    await self._serve_held(request, handle, work)
            case kv_cache.OnCache(cache):
                async with self.handles.use(
                    request, cache, looking=isinstance(work, kv_cache.Look)
                ) as handle:
                    await self._serve_held(request, handle, work)

    async def _serve_held(self, request: Request, handle: CacheHandle, work: kv_cache.OnCache) -> None:
        match work:
            case kv_cache.Extend():
                await self._extender.extend(request, handle, work)
            case kv_cache.NextLogits():
                await self._extender.send_next_logits(request, handle)
            case kv_cache.Rewind():
                self._editor.rewind(request, handle, work)
            case kv_cache.RewindTo():
                self._editor.rewind_to(request, handle, work)
            case kv_cache.Evict():
                self._editor.evict(request, handle, work)
            case kv_cache.WriteLayer():
                await self._editor.write(handle, work)
            case kv_cache.Examine():
                await self._reader.examine(request, handle)
            case kv_cache.ReadLayer():
                await self._reader.read(request, handle, work)
            case kv_cache.ReadNorms():
                await self._reader.norms(request, handle, work)
            case kv_cache.SumAttention():
                await self._reader.sum_attention(request, handle, work)
            case kv_cache.Export():
                # A file holds neither a hook's code nor an evicted token to work the logits out with.
                if Probes(handle.contents.last_edits).has_hook or handle.contents.ends_evicted:
                    with contextlib.suppress(Failed, RequestError):  # whoever asks for them later is told why
                        await self._extender.next_logits(request, handle)
                await self._reader.export(request, handle, work)

    async def _lens(self, request: Request, work: requests.LensRequest) -> None:
        residuals, most = work.residuals.raw(), max(1, MAX_LOGITS_PER_STEP // self._vocabulary.size)
        for start in range(0, len(residuals), most):
            query = Unembed(Tensor.of(residuals[start : start + most]), work.top_k)
            _, found = await request.wait(self._commands.gather(query))
            rows = tuple(range(start, start + query.residuals.shape[0]))
            request.send(*(replace(each, positions=rows) for each in found))
