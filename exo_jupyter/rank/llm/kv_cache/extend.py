"""Handlers that run given tokens on a held cache: prefill, extend, and the logits after its last."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import CONTEXT_LENGTH_EXCEEDED, RequestError
from exo_jupyter.protocol.llm.cache_history import Appended
from exo_jupyter.protocol.llm.interventions import EditSpec, Probes
from exo_jupyter.protocol.llm.kv_cache import UNKNOWN_TOKEN, Extend
from exo_jupyter.protocol.llm.requests import Finished, Prefill, Rows
from exo_jupyter.protocol.messages.step import Begin, StepSegment, Values
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.command_stream import CommandStream, Consumer, Result, SequenceRun, counting
from exo_jupyter.rank.llm.input_processor import InputProcessor
from exo_jupyter.rank.llm.kv_cache.contents import CacheContents
from exo_jupyter.rank.llm.kv_cache.handles import CacheHandle, CacheHandles
from exo_jupyter.rank.llm.output_processor import RowSender, check_logits
from exo_jupyter.rank.llm.sampler import log_softmax
from exo_jupyter.rank.llm.scheduling.task import Task
from exo_jupyter.rank.llm.selections import Extent
from exo_jupyter.rank.llm.validate_edits import resolve
from exo_jupyter.rank.runtime.futures import Request


@dataclass(frozen=True)
class CacheExtender:
    """Adds tokens to held caches, and gives the logits after their last."""

    inputs: InputProcessor
    capabilities: ModelCapabilities
    commands: CommandStream
    handles: CacheHandles

    async def prefill(self, request: Request, work: Prefill) -> None:
        async with self.handles.create(
            request, work.cache, self.capabilities.adapter(work.adapter)
        ) as handle:
            prompt = tuple(await self.inputs.encode(request, work.prompt))
            edits = await self.commands.paced(request, self._resolve(work, range(len(prompt))))
            known = np.array(prompt if work.reuse and not edits else (), np.int32)
            entry = replace(handle.entry(request, handle.claim(len(prompt))), prompt=known)
            async with self.commands.admitted(request, entry):
                if cached := entry.match.usable:
                    handle.record(Appended(prompt[:cached]))
                rest = prompt[cached:]
                task = Task(rest, rows=[len(rest) - 1], reply_from=work.reply_from)
                count = counting(request, len(prompt), cached=cached)
                await self.handles.append(request, handle, entry, Appended(rest, edits), task, count)
            request.send(handle.changed(Appended(prompt, edits)), Finished("stop"))

    async def extend(self, request: Request, handle: CacheHandle, work: Extend) -> None:
        tokens, start = await self.addition(request, handle.contents, work.addition), handle.contents.length
        count, span = len(tokens), range(start, start + len(tokens))
        change = Appended(tokens, await self.commands.paced(request, self._resolve(work, span)))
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
        async with self.commands.admitted(request, handle.entry(request, handle.claim(count))) as entry:
            self.handles.back_up(handle, span.stop)
            await self.handles.append(request, handle, entry, change, task, counting(request, count, sender))
        request.send(handle.changed(change), Finished("stop"))

    async def send_next_logits(self, request: Request, handle: CacheHandle) -> None:
        request.send(Rows(1, (0,), Tensor.of((await self.next_logits(request, handle)).raw()[None])))

    async def next_logits(self, request: Request, handle: CacheHandle) -> Tensor:
        if handle.logits is None:
            begin = Begin(handle.sequence, request.number, Probes(handle.contents.last_edits))
            async with self.commands.admitted(request, handle.entry(request)) as entry:
                with SequenceRun(self.commands, request, entry, begin) as run:
                    handle.logits = await self.reread(run, handle)
        return handle.logits

    def room(self, contents: CacheContents) -> tuple[int, str]:
        """How many more tokens a cache can take, and what stops it there, with the remedy."""
        limits = self.commands.limits
        if limits.positions - contents.length <= limits.context - contents.fullest:
            return limits.positions - contents.length, (
                f"The cache has reached position {contents.length:,}, and the model takes "
                f"{limits.positions:,}, evicted ones too. Rewind it, or prefill some of cache.tokens anew."
            )
        return limits.context - contents.fullest, (
            f"The cache holds {contents.fullest:,} rows, and the context {limits.context:,}. Compress it, "
            "evict some, or rewind it."
        )

    async def reread(
        self, run: SequenceRun, handle: CacheHandle, consume: Consumer = lambda *_: None
    ) -> Tensor:
        """The logits of the last token, as it reads what the cache now holds."""
        last = length_of(handle) - 1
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

        def keep(segment: StepSegment, result: Result) -> None:
            consume(segment, result)
            assert isinstance(result.outcome, Values)
            rows.append(Tensor.of(result.outcome.values.raw()[0]))

        await run.feed(Task(handle.contents.tokens[last:], rows=[0], start=last, reread=True), keep)
        return rows[0]

    def _resolve(self, work: Prefill | Extend, span: range) -> Iterator[EditSpec]:
        if work.reply_from is None:
            return resolve(work.edits, self.capabilities, Extent(span))
        whole = Extent(range(work.reply_from), self.commands.limits.positions)
        edits = resolve(work.edits, self.capabilities, whole, may_read=True)
        return (edit for edit in edits if edit.kind != "Read")  # the reply has had what they return

    async def addition(
        self, request: Request, contents: CacheContents, addition: str | tuple[int, ...]
    ) -> tuple[int, ...]:
        """The ids of what is to follow a cache, if it has room for them."""
        room, limit = self.room(contents)
        ids: Sequence[int] = (
            await self.inputs.continuation(request, addition, self.inputs.context)
            if isinstance(addition, str)
            else addition
        )
        if not ids:
            raise RequestError("There is nothing to add: 0 tokens. Pass at least 1.")
        if len(ids) > room:
            raise RequestError(
                f"{len(ids):,} more tokens would pass the context of this cache, which has room for {room:,} "
                f"more. {limit}",
                code=CONTEXT_LENGTH_EXCEEDED,
            )
        return tuple(self.inputs.vocabulary.checked(ids))


def length_of(handle: CacheHandle) -> int:
    """The length of a cache from which the next token is to be predicted."""
    if not handle.contents.length:
        raise RequestError("The cache is empty, so there is no next token to predict. Extend it first.")
    return handle.contents.length
