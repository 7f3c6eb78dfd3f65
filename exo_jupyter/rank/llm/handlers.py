"""What rank 0 does for each kind of request."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm import kv_cache, requests
from exo_jupyter.protocol.llm.interventions import Probes
from exo_jupyter.protocol.llm.requests import (
    Accepted,
    Generate,
    Logits,
    Outlined,
    Score,
    TraceRequest,
    Tracing,
    Work,
)
from exo_jupyter.protocol.messages.step import Unembed
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.command_stream import CommandStream, SequenceRun
from exo_jupyter.rank.llm.input_processor import InputProcessor
from exo_jupyter.rank.llm.kv_cache.extend import CacheExtender
from exo_jupyter.rank.llm.kv_cache.handles import CacheHandle, CacheHandles
from exo_jupyter.rank.llm.kv_cache.manager import CacheAllocation, KVCacheManager
from exo_jupyter.rank.llm.kv_cache.operations import CacheEditor, CacheReader
from exo_jupyter.rank.llm.kv_cache.prefix_cache import Prefix
from exo_jupyter.rank.llm.output_processor import Generation, ReplySender, RowSender, check_logits, row_order
from exo_jupyter.rank.llm.scheduler import MAX_LOGITS_PER_STEP, Task
from exo_jupyter.rank.llm.speculative import NgramDrafter
from exo_jupyter.rank.llm.validate_edits import plan_captures, resolve
from exo_jupyter.rank.runtime.futures import Cancelled, Failed, Request, ending_for


class RequestHandlers:
    """Routes a request to its handler: here for a prompt, and in kv_cache/ for a held cache."""

    def __init__(self, inputs: InputProcessor, commands: CommandStream, outline: Outlined) -> None:
        capabilities = ModelCapabilities([layer.facts for layer in outline.layers])
        self._inputs, self._vocabulary = inputs, inputs.vocabulary
        self._commands = commands
        self._outline = outline
        self.kv_cache = manager = KVCacheManager(commands, capabilities)
        self.handles = handles = CacheHandles(capabilities, commands, manager)
        self._prompts = PromptHandlers(inputs, capabilities, commands, manager, handles.lent)
        self._extender = CacheExtender(inputs, capabilities, commands, manager, handles)
        self._editor = CacheEditor(inputs, capabilities, commands, handles)
        self._reader = CacheReader(capabilities, commands, manager, handles)

    async def serve(self, request: Request, work: Work, resumed: Sequence[int]) -> None:
        """Do the work. If its handler has not ended the request, the caller does."""
        match work:
            case requests.Tokenize() | requests.Detokenize() | requests.Spell():
                request.send(await self._inputs.convert(request, work))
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
                looking = isinstance(work, kv_cache.Look)
                async with self.handles.use(request, cache, looking=looking) as handle:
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


@dataclass(frozen=True)
class PromptHandlers:
    """Runs a prompt on a sequence of its own, to generate, score, read logits or trace."""

    inputs: InputProcessor
    capabilities: ModelCapabilities
    commands: CommandStream
    kv_cache: KVCacheManager
    lent: Callable[[], Iterable[Prefix]]

    async def generate(self, request: Request, work: Generate, resumed: Sequence[int]) -> None:
        processor = await self.inputs.generate(request, work, resumed, self.inputs.context)
        generation = processor.generation
        prompt, reach = generation.prompt, len(generation.prompt) + generation.max_tokens - 1
        probes = Probes(resolve(work.edits, self.capabilities, range(processor.prompt_tokens), reach))
        reuse = work.reuse and not work.edits
        reply = ReplySender(request, processor)
        if work.confirm:
            request.send(Accepted())
        known, rows = prompt if reuse else (), reply.lengths(work)
        try:
            allocation = await self.kv_cache.open(
                request, request.number, known, rows, self.lent, returns=True
            )
        except Exception as error:
            self.kv_cache.settle(request.number, 0)
            reply.finish(ending_for(error))
            return
        if allocation.cached:
            reply.report(allocation.cached)
        begin = generation.begin(allocation.sequence, request.number, probes)
        with SequenceRun(self.commands, request, begin, allocation.cached) as run:
            try:
                await self._sample(run, allocation, work, generation, reply)
                reply.finish()
                worth = run.length
            except Exception as error:
                reply.finish(ending_for(error))
                # What a cancelled request has added is freed. The prefix that it used up is given back.
                undoable = isinstance(error, Cancelled) and not self.capabilities.why_fixed(run.length)
                worth = allocation.cached if undoable else 0
        self.kv_cache.settle(request.number, 0)
        await self._retire(run, [*prompt, *reply.sampled], worth if reuse else 0)

    async def logits(self, request: Request, work: Logits) -> None:
        prompt = await self.inputs.encode(request, work.prompt)
        order = row_order(work.positions, len(prompt))
        check_logits(len(order), self.inputs.vocabulary.size, "Choose some with positions=, or use score().")
        rows = sorted(set(order))
        probes = Probes(resolve(work.edits, self.capabilities, range(len(prompt))))
        # A hook gets the whole prompt, as it does in a trace.
        tokens = prompt if probes.has_hook else prompt[: rows[-1] + 1]
        await self.kv_cache.run_once(request, Task(tokens, "logits", rows), RowSender(request, order), probes)

    async def score(self, request: Request, work: Score) -> None:
        prompt = await self.inputs.encode(request, work.prompt)
        probes = Probes(resolve(work.edits, self.capabilities, range(len(prompt))))
        if rows := range(len(prompt) - 1):
            task = Task(prompt if probes.has_hook else prompt[:-1], "score", rows, prompt[1:])
            await self.kv_cache.run_once(request, task, RowSender(request, rows), probes)

    async def trace(self, request: Request, work: TraceRequest) -> None:
        prompt, vocabulary = await self.inputs.encode(request, work.prompt), self.inputs.vocabulary
        order = tuple(row_order(work.positions, len(prompt)))
        edits = resolve(work.edits, self.capabilities, range(len(prompt)))
        captures = plan_captures(work, self.capabilities, len(prompt), len(order), vocabulary.size)
        pieces, n_layers = tuple(map(vocabulary.piece, prompt)), len(self.capabilities.layers)
        request.send(Tracing(tuple(prompt), pieces, order, captures.layers, n_layers, captures.unserved))
        rows = tuple(sorted(set(order)))
        task = Task(prompt, "logits", rows, most_rows=captures.most_rows)
        probes = Probes(edits, captures.points, rows)
        await self.kv_cache.run_once(request, task, RowSender(request, order), probes)

    async def _retire(self, run: SequenceRun, tokens: Sequence[int], length: int) -> None:
        """Keep the sequence's first `length` positions as a prefix."""
        if length < run.length or not length:
            self.commands.rewind(run.sequence, length)
        if length:
            # At once: the next turn may come sooner than the news that a step still in flight has failed.
            prefix = self.kv_cache.keep(run.sequence, tokens, length)
            try:
                await run.conclude()
            except Failed:
                self.kv_cache.prefixes.drop(prefix)

    def _drafter(self, work: Generate, generation: Generation, rows: int) -> NgramDrafter | None:
        """None without speculation: a hook would see wrong guesses, and a schema needs each token first."""
        limit = self.capabilities.longest_unfixed(rows)
        able = limit > len(generation.prompt) and not (generation.exact or Probes(work.edits).has_hook)
        return NgramDrafter(generation.prompt, limit) if work.speculate and able else None

    async def _sample(
        self,
        run: SequenceRun,
        allocation: CacheAllocation,
        work: Generate,
        generation: Generation,
        reply: ReplySender,
    ) -> None:
        prompt = generation.prompt
        with self.kv_cache.leading(allocation) as announce:
            for pause in allocation.pauses:
                await reply.sample(run, Task(prompt[run.length : pause]))
                self.kv_cache.snapshot(run.sequence, prompt[:pause])
            rest = prompt[run.length :]
            task = Task(
                rest,
                "sample",
                [len(rest) - 1],
                max_tokens=allocation.rows - len(prompt),
                exact=generation.exact,
                drafter=self._drafter(work, generation, allocation.rows),
                reply_from=reply.prompt_tokens,
            )
            await reply.sample(run, task, announce)
