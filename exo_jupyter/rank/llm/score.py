"""Serves the logprobs of given tokens: a prompt's, a continuation's, or an echo's with alternatives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec import structs

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import REPLY_TOO_LARGE, RequestError
from exo_jupyter.protocol.llm.interventions import Probes
from exo_jupyter.protocol.llm.requests import MOST_IN_ONE_BODY, Detokenize, Echo, Echoed, Score, Spell, Text
from exo_jupyter.protocol.messages.step import Begin, StepSegment, Values
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.command_stream import CommandStream, Consumer, Result, SequenceRun, counting
from exo_jupyter.rank.llm.input_processor import InputProcessor
from exo_jupyter.rank.llm.output_processor import RowSender
from exo_jupyter.rank.llm.readouts import NOT_FINITE
from exo_jupyter.rank.llm.scheduling.kv_cache_manager import Claim
from exo_jupyter.rank.llm.scheduling.prefix_cache import Prefix
from exo_jupyter.rank.llm.scheduling.scheduler import Entry
from exo_jupyter.rank.llm.scheduling.score_cache import ScoreCache, Scores
from exo_jupyter.rank.llm.scheduling.task import Task
from exo_jupyter.rank.llm.selections import Extent
from exo_jupyter.rank.llm.validate_edits import resolve
from exo_jupyter.rank.runtime.futures import Failed, Request


@dataclass(frozen=True)
class Scorer:
    """Runs tokens on a sequence of their own. It may start from a prefix for rows that need no logits."""

    inputs: InputProcessor
    capabilities: ModelCapabilities
    commands: CommandStream
    cache: ScoreCache = field(default_factory=ScoreCache)

    async def score(self, request: Request, work: Score) -> None:
        adapter = self.capabilities.adapter(work.adapter)
        is_continued = work.continuation is not None
        tokens = prompt = await self.inputs.encode(request, work.prompt, is_continued=is_continued)
        extent, first = Extent(range(len(prompt))), 0
        if work.continuation is not None:  # for edits, it is the reply
            tokens = await self.inputs.continued(request, prompt, work.continuation)
            extent, first = Extent(extent.prompt, len(tokens)), len(prompt) - 1
        probes = Probes(await self.commands.paced(request, resolve(work.edits, self.capabilities, extent)))
        if not (rows := range(first, len(tokens) - 1)):
            return
        sender = RowSender(request, rows)
        if is_continued and work.reuse and not (work.edits or self.capabilities.why_fixed(rows.stop)):
            await self._from_prefix(request, tokens, adapter, sender, lambda: first, first_row=first)
            return
        task = Task(tokens if probes.has_hook else tokens[:-1], "score", rows, tokens[1:])
        await self.commands.run_once(request, task, counting(request, len(tokens), sender), probes, adapter)

    async def echo(self, request: Request, work: Echo) -> None:
        adapter = self.capabilities.adapter(work.adapter)
        ids = tuple(await self.inputs.encode(request, work.prompt))
        text = (
            work.prompt
            if isinstance(work.prompt, Text)
            else await self.inputs.convert(request, Detokenize(ids))
        )
        echoed = Echoed(ids, text.text)
        if work.top_logprobs is not None:
            scores, cached = await self._scores(request, ids, adapter, work.top_logprobs)
            shown = tuple(np.union1d(ids, scores.alternatives).tolist())
            spelt = await self.inputs.convert(request, Spell(shown))
            echoed = structs.replace(
                echoed,
                cached=cached,
                logprobs=Tensor.of(scores.logprobs),
                alternatives=Tensor.of(scores.alternatives),
                pieces=dict(zip(shown, spelt.pieces, strict=True)),
                fragments=spelt.fragments,
            )
        request.send(echoed)

    async def _scores(
        self, request: Request, ids: Sequence[int], adapter: str, count: int
    ) -> tuple[Scores, int]:
        """A prompt's scores with `count` alternatives, and how many of its tokens did not have to run."""
        if len(ids) * (1 + count) > MOST_IN_ONE_BODY:
            raise RequestError(
                f"The echo would have more than {MOST_IN_ONE_BODY:,} tokens, counting the alternatives. Ask "
                "for fewer logprobs.",
                code=REPLY_TOO_LARGE,
            )
        prompt, count = np.array(ids, np.int32), min(count, self.inputs.vocabulary.size)
        parts = [self.cache.known(prompt, adapter, count)]
        if len(ids) == 1:
            return parts[0], 0

        def known_rows() -> int:  # it is asked until the request starts, and others may end meanwhile
            parts[0] = self.cache.known(prompt, adapter, count)
            return len(parts[0].logprobs)

        def collect(segment: StepSegment, result: Result) -> None:
            found = result.outcome
            assert isinstance(found, Values)
            rows, others = len(segment.rows), found.alternatives
            alternatives = others.raw() if others else np.zeros((rows, 0), np.int32)
            parts.append(Scores(found.values.floats().reshape(rows, -1), alternatives))

        def keep(cached: int) -> None:
            parts[:] = [Scores(*map(np.concatenate, zip(parts[0].first(cached), *parts[1:], strict=True)))]
            if np.isnan(parts[0].logprobs).any():
                raise RequestError(NOT_FINITE)
            self.cache.keep(prompt, adapter, parts[0])

        cached = await self._from_prefix(
            request, ids, adapter, collect, known_rows, alternatives=count, then=keep
        )
        return parts[0], cached

    async def _from_prefix(
        self,
        request: Request,
        tokens: Sequence[int],
        adapter: str,
        consume: Consumer,
        reusable: Callable[[], int],
        *,
        first_row: int = 0,
        alternatives: int = 0,
        then: Callable[[int], None] = lambda _: None,
    ) -> int:
        """Score the rows from `first_row` on that no prefix stands in for, and leave a prefix.

        Returns how many tokens came from a prefix. `then` gets that too, before any who wait for this start.
        """
        commands, length = self.commands, len(tokens) - 1  # the last token is only a target
        shared = np.array(tokens[: first_row + 1] if first_row else tokens, np.int32)
        entry = Entry(request, commands.new_sequence(), Claim(length=length), least=length, adapter=adapter)
        # Otherwise only a whole prefix would serve, and it would wait in vain for others that begin alike.
        if can_rewind := not self.capabilities.why_fixed(length):
            entry.prompt, entry.reusable = shared, reusable
        try:
            async with commands.admitted(request, entry):
                cached = entry.match.usable
                rows = range(max(first_row - cached, 0), length - cached)
                task = Task(tokens[cached:-1], "score", rows, tokens[cached + 1 :], alternatives=alternatives)
                with SequenceRun(
                    commands, request, entry, Begin(entry.sequence, request.number), cached
                ) as run:
                    await run.feed(task, counting(request, len(tokens), consume, cached))
            then(cached)
        except Exception:
            commands.memory.free(entry.sequence)
            raise
        if commands.memory.is_swapped(entry.sequence):
            commands.memory.free(entry.sequence)
        else:
            commands.memory.keep(Prefix(entry.sequence, np.array(tokens[:-1], np.int32), can_rewind, adapter))
        try:
            await run.conclude()
        except Failed:
            commands.memory.free(entry.sequence)
            raise
        return cached
