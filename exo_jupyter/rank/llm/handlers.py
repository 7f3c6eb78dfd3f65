"""What rank 0 does for each kind of request."""

import contextlib
import hashlib
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.identity import config_digest, outline
from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm import kv_cache, requests
from exo_jupyter.protocol.llm.interventions import Probes
from exo_jupyter.protocol.llm.provenance import Provenance
from exo_jupyter.protocol.llm.requests import Logits, Work
from exo_jupyter.protocol.llm.weights import WeightWork
from exo_jupyter.protocol.messages.rank import AdapterFolder
from exo_jupyter.protocol.messages.step import Unembed
from exo_jupyter.protocol.model_spec import Layer
from exo_jupyter.rank.adapters import default_tokenizer
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.command_stream import CommandStream, counting
from exo_jupyter.rank.llm.draft_model import DraftModel
from exo_jupyter.rank.llm.generate import Generator
from exo_jupyter.rank.llm.input_processor import InputProcessor
from exo_jupyter.rank.llm.kv_cache.compress import CacheCompressor
from exo_jupyter.rank.llm.kv_cache.extend import CacheExtender
from exo_jupyter.rank.llm.kv_cache.handles import CacheHandle, CacheHandles
from exo_jupyter.rank.llm.kv_cache.operations import CacheEditor, CacheReader
from exo_jupyter.rank.llm.output_processor import RowSender, check_logits, row_order
from exo_jupyter.rank.llm.scheduling.scheduler import MAX_LOGITS_PER_STEP
from exo_jupyter.rank.llm.scheduling.task import Task
from exo_jupyter.rank.llm.score import Scorer
from exo_jupyter.rank.llm.selections import Extent
from exo_jupyter.rank.llm.trace import Tracer
from exo_jupyter.rank.llm.validate_edits import resolve
from exo_jupyter.rank.llm.weights import WeightHandler
from exo_jupyter.rank.runtime.futures import Failed, Request
from exo_jupyter.rank.text_worker.tokenizer import tokenizer_digest


class RequestHandlers:
    """Routes a request to its handler: here to read a prompt, and in kv_cache/ for a held cache."""

    def __init__(
        self,
        inputs: InputProcessor,
        commands: CommandStream,
        checkpoint: Checkpoint,
        layers: tuple[Layer, ...],
        provenance: Provenance,
        draft: DraftModel | None,
        adapters: Sequence[AdapterFolder],
    ) -> None:
        facts, names = [layer.facts for layer in layers], [each.name for each in adapters]
        default = next((each.name for each in adapters if each.is_default), "")
        self._capabilities = capabilities = ModelCapabilities(facts, inputs.vocabulary.size, names, default)
        compressor = CacheCompressor(capabilities, commands)
        self._inputs = inputs
        self._commands = commands
        folders = filter(None, (checkpoint.folder, default_tokenizer(adapters, checkpoint)))
        digests = {"tokenizer": tokenizer_digest(*folders), "generation": inputs.defaults.digest}
        self._outline = replace(outline(checkpoint, layers), **digests)
        weights = hashlib.sha256(" ".join(layer.digest for layer in layers).encode()).hexdigest()
        provenance = replace(provenance, weights=weights, config=config_digest(checkpoint), **digests)
        self._weights = WeightHandler(capabilities, commands, checkpoint.names)
        self.handles = handles = CacheHandles(capabilities, commands)
        self._scorer = Scorer(inputs, capabilities, commands)
        self._extender = CacheExtender(inputs, capabilities, commands, handles)
        self._tracer = Tracer(inputs, capabilities, commands, handles, self._extender, provenance)
        self._generator = Generator(
            inputs, capabilities, commands, handles, self._extender, compressor, draft, provenance
        )
        self._editor = CacheEditor(inputs, capabilities, commands, handles, compressor)
        self._reader = CacheReader(capabilities, commands, handles, compressor)

    async def serve(self, request: Request, work: Work, resumed: Sequence[int]) -> None:
        """Do the work. If its handler has not ended the request, the caller does."""
        match work:
            case requests.Tokenize() | requests.Detokenize() | requests.Spell():
                request.send(await self._inputs.convert(request, work))
            case requests.CheckPrompts():
                limits = self._commands.limits
                longest = limits.positions if work.has_budget else limits.context
                request.send(await self._inputs.check(request, work, longest))
            case requests.Outline():
                request.send(self._outline)
            case requests.Generate():
                await self._generator.generate(request, work, resumed)
            case requests.Logits():
                await self._logits(request, work)
            case requests.Score():
                await self._scorer.score(request, work)
            case requests.Echo():
                await self._scorer.echo(request, work)
            case requests.TraceRequest():
                await self._tracer.trace(request, work)
            case requests.LensRequest():
                await self._lens(request, work)
            case _ if isinstance(work, WeightWork):
                await self._weights.serve(request, work)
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
                self._scorer.cache.clear()
                for sequence in self._commands.memory.prefixes.sequences:
                    self._commands.memory.free(sequence)
            case kv_cache.Decide():
                await self.handles.decide(request, work)
            case kv_cache.Extend():
                async with self.handles.changing(request, work) as handle:
                    await self._extender.extend(request, handle, work)
            case _ if isinstance(work, kv_cache.Revocable):
                async with self.handles.changing(request, work) as handle:
                    await self._editor.change(request, handle, work)
            case kv_cache.OnCache(cache):
                looking = isinstance(work, kv_cache.Look)
                async with self.handles.use(request, cache, looking=looking) as handle:
                    await self._serve_held(request, handle, work)

    async def _serve_held(self, request: Request, handle: CacheHandle, work: kv_cache.OnCache) -> None:
        match work:
            case kv_cache.NextLogits():
                await self._extender.send_next_logits(request, handle)
            case kv_cache.WriteLayer():
                await self._editor.write(request, handle, work)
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

    async def _logits(self, request: Request, work: Logits) -> None:
        adapter = self._capabilities.adapter(work.adapter)
        prompt = await self._inputs.encode(request, work.prompt)
        order = row_order(work.positions, len(prompt))
        check_logits(len(order), self._inputs.vocabulary.size, "Choose some with positions=, or use score().")
        edits = resolve(work.edits, self._capabilities, Extent(range(len(prompt))))
        rows, probes = sorted(set(order)), Probes(await self._commands.paced(request, edits))
        # A hook gets the whole prompt, as it does in a trace.
        tokens = prompt if probes.has_hook else prompt[: rows[-1] + 1]
        consume = counting(request, len(prompt), RowSender(request, order))
        await self._commands.run_once(request, Task(tokens, "logits", rows), consume, probes, adapter)

    async def _lens(self, request: Request, work: requests.LensRequest) -> None:
        residuals, most = work.residuals.raw(), max(1, MAX_LOGITS_PER_STEP // self._inputs.vocabulary.size)
        top_k = work.top_k or self._inputs.vocabulary.size
        adapter = self._capabilities.adapter(work.adapter) or None
        for start in range(0, len(residuals), most):
            query = Unembed(Tensor.of(residuals[start : start + most]), top_k, adapter)
            _, found = await request.wait(self._commands.gather(request, query))
            if work.followed:
                columns = found[0].values.raw().argsort()[:, list(work.followed)]
                picked = (np.take_along_axis(each.values.raw(), columns, -1) for each in found)
                found = tuple(
                    replace(each, values=Tensor.of(x)) for each, x in zip(found, picked, strict=True)
                )
            rows = tuple(range(start, start + query.residuals.shape[0]))
            request.send(*(replace(each, positions=rows) for each in found))
