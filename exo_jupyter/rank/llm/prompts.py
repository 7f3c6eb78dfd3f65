"""Requests that run a prompt on a sequence of their own."""

from collections.abc import Callable, Iterable, Sequence

from exo_jupyter.protocol.llm.interventions import Probes
from exo_jupyter.protocol.llm.requests import Accepted, Generate, Logits, Score, TraceRequest, Tracing
from exo_jupyter.protocol.messages.step import Begin, Free, Shorten, StepSegment
from exo_jupyter.rank.interventions.validate import plan_captures, resolve
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.input_processor import InputProcessor
from exo_jupyter.rank.llm.kv_cache.manager import CacheAllocation, KVCacheManager
from exo_jupyter.rank.llm.kv_cache.prefix_cache import Prefix
from exo_jupyter.rank.llm.output_processor import Generation, ReplySender, RowSender, check_logits, row_order
from exo_jupyter.rank.llm.scheduler import Task
from exo_jupyter.rank.llm.speculative import NgramDrafter
from exo_jupyter.rank.runtime.command_stream import CommandStream, Consumer, Result, SequenceRun
from exo_jupyter.rank.runtime.futures import Cancelled, Failed, Request, ending_for


class PromptHandlers:
    def __init__(
        self,
        inputs: InputProcessor,
        capabilities: ModelCapabilities,
        commands: CommandStream,
        kv_cache: KVCacheManager,
        lent: Callable[[], Iterable[Prefix]],
    ) -> None:
        self._inputs = inputs
        self._capabilities = capabilities
        self._commands = commands
        self._kv_cache = kv_cache
        self._lent = lent

    async def generate(self, request: Request, work: Generate, resumed: Sequence[int]) -> None:
        answer = self._inputs.generate(work, resumed)
        generation = answer.generation
        prompt, reach = generation.prompt, len(generation.prompt) + generation.max_tokens - 1
        probes = Probes(resolve(work.edits, self._capabilities, range(answer.prompt_tokens), reach))
        reuse = work.reuse and not work.edits
        reply = ReplySender(request, answer)
        if work.confirm:
            request.send(Accepted())
        try:
            opening = await self._kv_cache.open(
                request,
                request.number,
                prompt if reuse else (),
                reply.lengths(work),
                self._lent,
                returns=True,
            )
        except Exception as error:
            self._kv_cache.settle(request.number, 0)
            reply.finish(ending_for(error))
            return
        if opening.cached:
            reply.report(opening.cached)
        begin = generation.begin(opening.sequence, request.number, probes)
        with SequenceRun(self._commands, request, begin, opening.cached) as run:
            try:
                await self._sample(run, opening, work, generation, reply)
                reply.finish()
                worth = run.length
            except Exception as error:
                reply.finish(ending_for(error))
                # What a cancelled request has added is freed. The prefix that it used up is given back.
                undoable = isinstance(error, Cancelled) and not self._capabilities.why_fixed(run.length)
                worth = opening.cached if undoable else 0
        self._kv_cache.settle(request.number, 0)
        await self._retire(run, [*prompt, *reply.sampled], worth if reuse else 0)

    async def logits(self, request: Request, work: Logits) -> None:
        prompt = self._inputs.encode(work.prompt)
        order = row_order(work.positions, len(prompt))
        check_logits(len(order), self._inputs.vocabulary.size, "Choose some with positions=, or use score().")
        rows = sorted(set(order))
        probes = Probes(resolve(work.edits, self._capabilities, range(len(prompt))))
        # A hook gets the whole prompt, as it does in a trace.
        tokens = prompt if probes.has_hook else prompt[: rows[-1] + 1]
        await self.once(request, Task(tokens, "logits", rows), RowSender(request, order), probes)

    async def score(self, request: Request, work: Score) -> None:
        prompt = self._inputs.encode(work.prompt)
        probes = Probes(resolve(work.edits, self._capabilities, range(len(prompt))))
        if rows := range(len(prompt) - 1):
            task = Task(prompt if probes.has_hook else prompt[:-1], "score", rows, prompt[1:])
            await self.once(request, task, RowSender(request, rows), probes)

    async def trace(self, request: Request, work: TraceRequest) -> None:
        prompt, vocabulary = self._inputs.encode(work.prompt), self._inputs.vocabulary
        order = tuple(row_order(work.positions, len(prompt)))
        edits = resolve(work.edits, self._capabilities, range(len(prompt)))
        captures = plan_captures(work, self._capabilities, len(prompt), len(order), vocabulary.size)
        pieces = tuple(map(vocabulary.piece, prompt))
        request.send(
            Tracing(
                tuple(prompt),
                pieces,
                order,
                captures.layers,
                len(self._capabilities.layers),
                captures.unserved,
            )
        )
        rows = tuple(sorted(set(order)))
        task = Task(prompt, "logits", rows, most_rows=captures.most_rows)
        await self.once(request, task, RowSender(request, order), Probes(edits, captures.points, rows))

    async def once(
        self, request: Request, task: Task, consume: Consumer, probes: Probes | None = None
    ) -> Result:
        """Run a task from position 0, and keep nothing. Returns its conclusion."""
        sequence = self._commands.new_sequence()
        try:
            await self._kv_cache.reserve(request, request.number, len(task.prompt))
            with SequenceRun(
                self._commands, request, Begin(sequence, request.number, probes or Probes())
            ) as run:
                await run.feed(task, consume)
        finally:
            self._commands.broadcast(Free(sequence))
            self._kv_cache.settle(request.number, 0)
        return await run.conclude()

    async def _retire(self, run: SequenceRun, tokens: Sequence[int], length: int) -> None:
        """Keep the sequence's first `length` positions as a prefix."""
        if length < run.length or not length:
            self._commands.broadcast(Shorten(run.sequence, length) if length else Free(run.sequence))
        if length:
            # At once: the next turn may come sooner than the news that a step still in flight has failed.
            prefix = self._kv_cache.keep(run.sequence, tokens, length)
            try:
                await run.conclude()
            except Failed:
                self._kv_cache.prefixes.drop(prefix)

    def _drafter(self, work: Generate, generation: Generation, rows: int) -> NgramDrafter | None:
        """A hook would see the wrong guesses too, and a schema has to know each token before the next."""
        limit = self._capabilities.longest_unfixed(rows)
        able = limit > len(generation.prompt) and not (generation.exact or Probes(work.edits).has_hook)
        return NgramDrafter(generation.prompt, limit) if work.speculate and able else None

    async def _sample(
        self,
        run: SequenceRun,
        opening: CacheAllocation,
        work: Generate,
        generation: Generation,
        reply: ReplySender,
    ) -> None:
        prompt = generation.prompt
        with self._kv_cache.leading(opening) as announce:
            for pause in opening.pauses:
                await run.feed(Task(prompt[run.length : pause]), reply)
                self._kv_cache.snapshot(run.sequence, prompt[:pause])
            rest = prompt[run.length :]
            task = Task(
                rest,
                "sample",
                [len(rest) - 1],
                max_tokens=opening.rows - len(prompt),
                exact=generation.exact,
                allowed=generation.allowed,
                drafter=self._drafter(work, generation, opening.rows),
                reply_from=reply.prompt_tokens,
            )

            def consume(part: StepSegment, result: Result) -> bool:
                if result.outcome:
                    announce()
                return reply(part, result)

            await run.feed(task, consume)
