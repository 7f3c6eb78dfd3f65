"""Handlers that run tokens on a held cache: prefill, extend and generate."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import EditSpec, Probes
from exo_jupyter.protocol.llm.kv_cache import UNKNOWN_TOKEN, Appended, Extend
from exo_jupyter.protocol.llm.requests import Finished, Generate, Prefill, Rows, TokenIds
from exo_jupyter.protocol.messages.step import Begin, Choose, Sampled, StepSegment, Values
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.command_stream import CommandStream, Result, SequenceRun
from exo_jupyter.rank.llm.input_processor import InputProcessor
from exo_jupyter.rank.llm.kv_cache.handles import CacheHandle, CacheHandles, last_logits
from exo_jupyter.rank.llm.kv_cache.manager import KVCacheManager
from exo_jupyter.rank.llm.output_processor import Generation, ReplySender, RowSender, check_logits
from exo_jupyter.rank.llm.sampler import log_softmax
from exo_jupyter.rank.llm.scheduler import Task
from exo_jupyter.rank.llm.validate_edits import not_repeated, resolve
from exo_jupyter.rank.runtime.futures import Cancelled, Request, ending_for


@dataclass(frozen=True)
class CacheExtender:
    """Adds tokens to held caches, and gives the logits after their last."""

    inputs: InputProcessor
    capabilities: ModelCapabilities
    commands: CommandStream
    kv_cache: KVCacheManager
    handles: CacheHandles

    async def prefill(self, request: Request, work: Prefill) -> None:
        prompt = tuple(await self.inputs.encode(request, work.prompt))
        edits = self._resolve(work, range(len(prompt)))
        known, rows = prompt if work.reuse and not edits else (), (len(prompt), len(prompt))
        async with self.handles.create(request, work.cache) as handle:
            allocation = await self.kv_cache.open(
                request, handle.key, known, rows, self.handles.lent, returns=False
            )
            handle.sequence, rest = allocation.sequence, prompt[allocation.cached :]
            if allocation.cached:
                handle.record(Appended(prompt[: allocation.cached]))
            task = Task(rest, rows=[len(rest) - 1], reply_from=work.reply_from)
            await self.handles.append(request, handle, Appended(rest, edits), task)
            request.send(handle.changed(Appended(prompt, edits)), Finished("stop"))

    async def extend(self, request: Request, handle: CacheHandle, work: Extend) -> None:
        tokens, start = await self._addition(request, handle, work.addition), handle.contents.length
        count, span = len(tokens), range(start, start + len(tokens))
        change = Appended(tokens, self._resolve(work, span))
        if work.readout == "score":
            logprobs = log_softmax(np, (await self.next_logits(request, handle)).floats())
            sender = RowSender(request, range(start - 1, span.stop - 1))
            request.send(*sender.rows([start - 1], Tensor.of(logprobs[[tokens[0]]])))
            # The last row is read for its logits.
            task = Task(tokens, "score", range(count), (*tokens[1:], 0))
        else:
            rows = range(count)[0 if work.readout == "logits" else -1 :]
            check_logits(len(rows), self.inputs.vocabulary.size, "Extend it in parts, or use score().")
            task = Task(tokens, "logits", rows, reply_from=work.reply_from)
            sender = RowSender(request, span[rows.start :])
        await self.handles.reserve_revocably(request, handle, count)
        await self.handles.append(request, handle, change, task, sender)
        request.send(handle.changed(change), Finished("stop"))

    async def send_next_logits(self, request: Request, handle: CacheHandle) -> None:
        request.send(Rows(1, (0,), Tensor.of((await self.next_logits(request, handle)).raw()[None])))

    async def next_logits(self, request: Request, handle: CacheHandle) -> Tensor:
        if handle.logits is None:
            begin = Begin(handle.sequence, request.number, Probes(handle.contents.last_edits))
            with SequenceRun(self.commands, request, begin) as run:
                handle.logits = await self._reread(run, handle)
        return handle.logits

    async def generate(
        self, request: Request, handle: CacheHandle, work: Generate, resumed: Sequence[int]
    ) -> None:
        if (start := self._length(handle)) >= self.inputs.context:
            raise RequestError(
                f"The cache has reached the end of the context, at position {start:,}, which leaves no room "
                "for a reply. Evicted positions count too. Rewind it, or prefill some of cache.tokens anew."
            )
        processor = await self.inputs.generate(
            request, replace(work, prompt=TokenIds(handle.contents.prompt)), resumed, self.inputs.context
        )
        generation = processor.generation
        reach = len(generation.prompt) + generation.max_tokens
        edits = resolve(work.edits, self.capabilities, range(start - 1, start), reach)
        reply = ReplySender(request, processor)
        reply.report(start)
        remembered = handle.contents.last_edits
        new = not_repeated(edits, remembered, range(start - 1, reach))
        # Known logits serve, unless the request has something to add at the last token.
        edited = any(edit.positions is None or start - 1 in edit.positions for edit in new)
        logits = None if edited else handle.logits
        begin = generation.begin(
            handle.sequence, request.number, Probes(new if logits else (*remembered, *new))
        )

        if begin.prompt:  # the sampler must not take a stand-in for a token that has occurred
            begin = replace(begin, prompt=handle.contents.tokens + begin.prompt[start:])

        def added() -> Appended:
            return Appended((*resumed, *reply.emitted), edits)

        try:
            with self.handles.growing(request, handle, begin) as run:
                handle.live = lambda: handle.contents.after(Appended(added().tokens[: run.length - start]))
                cancelled = await self._sample(request, handle, run, work, generation, logits, reply)
                if rest := added().tokens[run.length - start :]:
                    await run.feed(Task(rest, rows=[len(rest) - 1], reply_from=start), shielded=True)
                if added().tokens:
                    handle.record(added(), await last_logits(run))
        except Exception as error:
            return reply.finish(ending_for(error))
        changes = [handle.changed(added())] if added().tokens else []
        return reply.finish(Finished("cancelled") if cancelled else None, changes)

    async def _sample(
        self,
        request: Request,
        handle: CacheHandle,
        run: SequenceRun,
        work: Generate,
        generation: Generation,
        logits: Tensor | None,
        reply: ReplySender,
    ) -> bool:
        """Sample the reply, and return whether it was cancelled. Its last token may not have run."""
        start, (least, most) = run.length, reply.lengths(work)
        resumed = generation.prompt[start:]
        try:
            room = await self.handles.reserve(request, handle, least - start, most - start)
            if not resumed:
                logits = logits or await self._reread(run, handle)
                first, _ = await self.commands.gather(
                    Choose(handle.sequence, start - 1, logits, reply.allowed)
                )
                assert isinstance(first, Sampled)
                await reply.add(first)
            tokens = resumed or list(reply.emitted)
            if not reply.is_complete and room > len(tokens):
                rows, most = [len(tokens) - 1], room - len(tokens)
                task = Task(
                    tokens,
                    "sample",
                    rows,
                    max_tokens=most,
                    exact=True,
                    reply_from=start,
                )
                await reply.sample(run, task)
        except Cancelled:
            return True
        return False

    async def _reread(self, run: SequenceRun, handle: CacheHandle) -> Tensor:
        """The logits of the last token, as it reads what the cache now holds."""
        last = self._length(handle) - 1
        if why := self.capabilities.why_not("reread"):
            raise RequestError(
                f"This needs the cache's last token to run again, which this model cannot do: {why}. "
                f"Extend the cache first or, with edits, give them positions from {last + 1} on."
            )
        if handle.contents.tokens[last] == UNKNOWN_TOKEN:
            raise RequestError(
                f"This needs the cache's last token to run again, but that one, at position {last:,}, was "
                "evicted before the cache was saved, and a file holds no evicted token. Extend the cache "
                "first, or go back to a token that it holds: cache.rewind_to(cache.positions[-1] + 1)."
            )
        rows: list[Tensor] = []

        def keep(_: StepSegment, result: Result) -> None:
            assert isinstance(result.outcome, Values)
            rows.append(Tensor.of(result.outcome.values.raw()[0]))

        await run.feed(Task(handle.contents.tokens[last:], rows=[0], start=last, reread=True), keep)
        return rows[0]

    def _resolve(self, work: Prefill | Extend, span: range) -> tuple[EditSpec, ...]:
        if work.reply_from is None:
            return resolve(work.edits, self.capabilities, span)
        return resolve(work.edits, self.capabilities, range(work.reply_from), self.inputs.context)

    async def _addition(
        self, request: Request, handle: CacheHandle, addition: str | tuple[int, ...]
    ) -> tuple[int, ...]:
        vocabulary, context = self.inputs.vocabulary, self.inputs.context
        ids = (
            await self.inputs.continuation(request, addition, context - handle.contents.length)
            if isinstance(addition, str)
            else addition
        )
        tokens = vocabulary.checked(ids)
        if not tokens:
            raise RequestError("There is nothing to add: 0 tokens. Pass at least 1.")
        if handle.contents.length + len(tokens) > context:
            raise RequestError(
                f"The cache has reached position {handle.contents.length:,}, and {len(tokens):,} more tokens "
                f"would pass the context of {context:,}. Rewind it, or add fewer."
            )
        return tuple(tokens)

    @staticmethod
    def _length(handle: CacheHandle) -> int:
        if not handle.contents.length:
            raise RequestError("The cache is empty, so there is no next token to predict. Extend it first.")
        return handle.contents.length
