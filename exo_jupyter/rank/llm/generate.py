"""Generates a reply. A prompt and a held cache differ only in how their sequence begins and ends."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from msgspec import structs

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import CONTEXT_LENGTH_EXCEEDED, RequestError
from exo_jupyter.protocol.llm.cache_history import Appended, Change
from exo_jupyter.protocol.llm.interventions import Probes, positions_of
from exo_jupyter.protocol.llm.kv_cache import Compression
from exo_jupyter.protocol.llm.provenance import Provenance
from exo_jupyter.protocol.llm.requests import Accepted, Finished, Generate, Resolved, TokenIds
from exo_jupyter.protocol.messages.step import Choose, Sampled
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.command_stream import CommandStream, OutOfRoom, SequenceRun
from exo_jupyter.rank.llm.draft_model import DraftModel
from exo_jupyter.rank.llm.input_processor import InputProcessor
from exo_jupyter.rank.llm.kv_cache.compress import CacheCompressor
from exo_jupyter.rank.llm.kv_cache.contents import CacheContents
from exo_jupyter.rank.llm.kv_cache.extend import CacheExtender, length_of
from exo_jupyter.rank.llm.kv_cache.handles import UNRECORDED, CacheHandle, CacheHandles, last_logits
from exo_jupyter.rank.llm.output_processor import Generation, ReplySender
from exo_jupyter.rank.llm.plan_captures import CapturePlan, longest_reply, plan_captures
from exo_jupyter.rank.llm.scheduling.kv_cache_manager import Claim
from exo_jupyter.rank.llm.scheduling.prefix_cache import Prefix
from exo_jupyter.rank.llm.scheduling.scheduler import SHORT_REPLY, Entry
from exo_jupyter.rank.llm.scheduling.speculative import Drafter, NgramDrafter
from exo_jupyter.rank.llm.scheduling.task import Task
from exo_jupyter.rank.llm.selections import Extent
from exo_jupyter.rank.llm.validate_edits import resolve, with_remembered
from exo_jupyter.rank.runtime.futures import Cancelled, Failed, Request, ending_for

_SNAPSHOT_STRIDE = 64  # tokens


@dataclass(frozen=True)
class Generator:
    """Serves requests to generate."""

    inputs: InputProcessor
    capabilities: ModelCapabilities
    commands: CommandStream
    handles: CacheHandles
    extender: CacheExtender
    compressor: CacheCompressor
    draft: DraftModel | None
    provenance: Provenance

    async def generate(self, request: Request, work: Generate, resumed: Sequence[int]) -> None:
        async with contextlib.AsyncExitStack() as stack:
            # A cancel keeps the tokens that a held cache's reply had before the ranks were lost.
            with request.shielded(work.cache is not None and bool(resumed)):
                if work.cache is None:
                    held, adapter = None, self.capabilities.adapter(work.adapter)
                    cache = CacheHandle(0, self.commands.new_sequence(), adapter, history=UNRECORDED)
                else:
                    held = await stack.enter_async_context(self.handles.use(request, work.cache))
                    self.capabilities.adapter(work.adapter, held.adapter)
                    cache, work = replace(held), structs.replace(work, prompt=TokenIds(held.contents.prompt))
                    held.show(lambda: (cache.contents, False))  # it can be read while the reply waits
                longest = self._longest(work, held)
                affordable = partial(self._affordable, work, longest, is_held=bool(held))
                processor = await self.inputs.generate(request, work, resumed, longest, affordable)
            reply = ReplySender(request, processor)
            try:
                decoding = _Decoding(self, request, work, processor.generation, reply, cache, stack)
                await (self._from_cache(decoding, held) if held else self._from_prompt(decoding))
            except Exception as error:
                reply.finish(ending_for(error))

    def _longest(self, work: Generate, held: CacheHandle | None) -> int:
        """The length that the sequence may reach."""
        limits = self.commands.limits
        if not held:
            return limits.positions if work.budget else limits.context
        length, (room, limit) = length_of(held), self.extender.room(held.contents)
        if (room := limits.positions - length if work.budget else room) <= 0:
            raise RequestError(f"There is no room for a reply. {limit}", code=CONTEXT_LENGTH_EXCEEDED)
        return length + room

    def _affordable(self, work: Generate, longest: int, length: int, *, is_held: bool) -> int:
        """The most tokens that a reply without max_tokens may add to a prompt of `length`."""
        if not work.capture:
            return longest - length
        extent = Extent(range(length - 1 if is_held else 0, length), longest)
        return longest_reply(work.capture, self.capabilities, extent)

    async def _from_prompt(self, decoding: "_Decoding") -> None:
        """The sequence starts from the longest prefix that there is, and in the end becomes one."""
        request, work, reply, memory = decoding.request, decoding.work, decoding.reply, self.commands.memory
        prompt, reach, entry = decoding.generation.prompt, decoding.reach, decoding.entry()
        await decoding.attach(Extent(range(reply.prompt_tokens), reach if decoding.finds else reach - 1))
        if reuse := work.reuse and not (work.edits or work.budget or work.capture):
            entry.prompt, entry.lends = np.array(prompt, np.int32), not self.capabilities.why_fixed(reach)
        if work.confirm:
            request.send(Accepted())
        decoding.announce(prompt)
        begin = decoding.generation.begin(entry.sequence, request.number, decoding.probes)
        begin = structs.replace(begin, keep_at=0) if work.budget else begin
        try:
            async with self.commands.admitted(request, entry):
                if cached := entry.match.usable:
                    reply.report(cached)
                decoding.snapshots = self._snapshots(entry, reach) if reuse else []
                with SequenceRun(self.commands, request, entry, begin, cached) as run:
                    await decoding.sample(run)
                    if decoding.finds:
                        with contextlib.suppress(OutOfRoom):  # which has ended the reply
                            await decoding.run_rest(run)
        except Exception:
            memory.free(entry.sequence)
            raise
        reply.finish()
        if not reuse or memory.is_swapped(entry.sequence):
            return memory.free(entry.sequence)
        # At once: the next turn may come sooner than the news that a step still in flight has failed.
        tokens = np.array([*prompt, *reply.sampled][: run.length], np.int32)
        if len(tokens) < run.length:  # it ended within a draft
            run.rewind(len(tokens))
        can_rewind = not self.capabilities.why_fixed(run.length)
        memory.keep(Prefix(entry.sequence, tokens, can_rewind, entry.adapter))
        try:
            await run.conclude()
        except Failed:
            memory.free(entry.sequence)
        return None

    async def _from_cache(self, decoding: "_Decoding", held: CacheHandle) -> None:
        """The first token follows from the cache's logits, and the cache ends with the reply's last."""
        request, reply, generation = decoding.request, decoding.reply, decoding.generation
        start, reach, remembered = held.contents.length, decoding.reach, held.contents.last_edits
        await decoding.attach(Extent(range(start - 1, start), reach))
        decoding.announce((*held.contents.tokens, *generation.prompt[start:]), is_edited=bool(remembered))
        reply.report(start)
        merged = with_remembered(decoding.probes.edits, remembered, range(start - 1, reach))
        new = tuple(edit for edit in merged if edit.kept_at is None)
        # Known logits serve, unless the request has something to add or to see at the last token.
        chosen = [decoding.probes.positions, *(edit.positions for edit in new)]
        logits = None if any(start - 1 in positions_of(each) for each in chosen) else held.logits
        probes = structs.replace(decoding.probes, edits=new if logits else merged)
        begin = generation.begin(held.sequence, request.number, probes)
        if begin.prompt:  # the sampler must not take a stand-in for a token that has occurred
            begin = structs.replace(begin, prompt=held.contents.tokens + begin.prompt[start:])
        entry, is_resumed, ending = decoding.entry(is_held=True), len(generation.prompt) > start, None
        async with contextlib.AsyncExitStack() as stack:
            with request.shielded(is_resumed):
                await stack.enter_async_context(self.commands.admitted(request, entry))
            self.handles.back_up(held, reach, evicts=bool(decoding.budget))
            run = stack.enter_context(self.handles.growing(request, held, entry, begin))
            held.show(lambda: decoding.so_far(run))
            try:
                if not is_resumed:
                    logits = logits or await self.extender.reread(run, held, reply.send_found)
                    await self._choose_first(decoding, logits)
                await decoding.sample(run)
            except Cancelled:
                ending = Finished("cancelled")
            with request.shielded(), request.urgent():
                await decoding.complete(run)
        cache = decoding.cache
        held.check = self.handles.check(request, held) if decoding.budget else None  # of its last eviction
        held.contents, held.history, held.logits = cache.contents, cache.history, cache.logits
        reply.finish(ending, [held.changed(*decoding.changes)] if cache.contents.length > start else [])

    async def _choose_first(self, decoding: "_Decoding", logits: Tensor) -> None:
        cache = decoding.cache
        query = Choose(cache.sequence, cache.contents.length - 1, logits, decoding.reply.allowed)
        first, _ = await self.commands.gather(decoding.request, query)
        assert isinstance(first, Sampled)
        await decoding.reply.add(first)

    def _snapshots(self, entry: Entry, reach: int) -> list[int]:
        """The lengths at which to copy a cache that cannot be shortened, and so serves only as a whole.

        They are where later prompts are likely to part from this one: where an earlier one did, a little
        before its end (another question on the same text), and at its end (another reply).
        """
        if not self.capabilities.why_fixed(reach):
            return []
        last = len(entry.prompt) - 1
        near_end = last // _SNAPSHOT_STRIDE * _SNAPSHOT_STRIDE
        earlier = [entry.match.shared, near_end] if self.capabilities.why_fixed(last) else []
        return sorted({length for length in (*earlier, last) if length > entry.match.usable})


@dataclass(eq=False)
class _Decoding:
    """One reply's way through its sequence. It stops wherever that is to be copied or compressed.

    Those places follow from the positions alone, so a reply that is replayed sees the same rows.
    """

    generator: Generator
    request: Request
    work: Generate
    generation: Generation
    reply: ReplySender
    cache: CacheHandle  # a working copy, which is brought up to date at each compression and at the end
    ending: contextlib.AsyncExitStack  # closed when the request ends
    snapshots: list[int] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    _drafter: Drafter | None = None
    _plan: CapturePlan | None = None

    def __post_init__(self) -> None:
        self.reach = len(self.generation.prompt) + self.generation.max_tokens
        self.budget: Compression | None = None
        self._most_rows = 0  # that a budget lets the reply's cache hold
        if self.work.budget:
            self.budget = self.generator.compressor.checked_budget(self.work.budget, self.reach)
            self._most_rows = max(self.budget.keep) + (self.budget.every or 0)
        self._start = self.cache.contents.length
        self.probes = Probes()
        self.finds = bool(self.work.capture) or Probes(self.work.edits).finds

    async def attach(self, extent: Extent) -> None:
        """Check the request's edits and captures, and make `probes` of them."""
        capabilities = self.generator.capabilities
        edits = resolve(self.work.edits, capabilities, extent, may_read=True)
        self.probes = Probes(await self.generator.commands.paced(self.request, edits))
        if self.work.capture:
            self._plan = plan_captures(self.work.capture, self.probes.edits, capabilities, extent)
            self.probes = self._plan.probes

    def announce(self, prompt: Sequence[int], *, is_edited: bool = False) -> None:
        """Tell the client what runs, and what it captures. `is_edited`: the first row has a cache's edits."""
        generation = self.generation
        resolved = Resolved(
            self.generator.provenance,
            Tensor.of(np.array(prompt[: self.reply.prompt_tokens], np.int32)),
            self.cache.adapter,
            self._start,
            self.cache.contents.flaw,
            generation.sampling,
            generation.limit,
            generation.stop,
            self.budget,
        )
        self.request.send(resolved)
        if self._plan:
            header = self._plan.header(prompt, self.generator.inputs.vocabulary)
            adapter, shapes = self.cache.adapter, self._plan.shapes
            self.request.send(structs.replace(header, is_edited=is_edited, shapes=shapes, adapter=adapter))

    def entry(self, *, is_held: bool = False) -> Entry:
        """It is admitted for the tokens that it has, and refused if its reply could never fit."""
        contents, (least, most) = self.cache.contents, self.reply.lengths(self.work)
        commands = self.generator.commands
        if self.budget:
            prompt = min(self.reply.prompt_tokens - self._start, commands.limits.context)
            most = min(most, self._start + max(prompt, self._most_rows - contents.fullest))
        length = min(len(self.generation.prompt) + is_held, most)
        return Entry(
            self.request,
            self.cache.sequence,
            Claim(contents.rows, length, reserve=self._most_rows * (is_held or not commands.memory.can_swap)),
            least=min(least, most),
            promised=min(least, most) if self.work.max_tokens or not is_held else 0,
            most=most,
            adapter=self.cache.adapter,
            is_held=is_held,
            is_short=self.generation.max_tokens <= SHORT_REPLY,
            on_preempt=self.reply.note_preemption,
        )

    async def sample(self, run: SequenceRun) -> None:
        """Until the reply ends. Its last token may not have run, and tokens beyond that may have."""
        try:
            while not self.reply.is_complete:
                room, tokens = await self._room(run), self._tokens_from(run.length)
                await self.reply.sample(run, self._task(tokens, room))
                if run.length in self.snapshots:
                    self._snapshot(run.length)
        except OutOfRoom:
            if self.work.max_tokens or not self.reply.emitted:
                raise

    async def run_rest(self, run: SequenceRun) -> None:
        """Run the reply's tokens that have not run: its last, unless an end token has followed that."""
        while run.length < (end := len(self.generation.prompt) + len(self.reply.emitted)):
            room = await self._room(run)
            tokens = self._tokens_from(run.length)[: int(min(room, end))]
            task = Task(tokens, rows=[len(tokens) - 1], reply_from=self.reply.prompt_tokens)
            await run.feed(replace(task, most_tokens=self._most_tokens), self.reply.send_found)

    async def complete(self, run: SequenceRun) -> None:
        """Make a held cache end with the reply's last token, and within its budget."""
        end = len(self.generation.prompt) + len(self.reply.emitted)
        if end == self._start:
            return
        has_guessed = run.length > end or (run.length == end and self._drafter)
        if has_guessed and not self.generator.capabilities.why_fixed(run.length):
            run.rewind(end - 1)  # the last logits that the ranks have may be those of a guess
        await self.run_rest(run)
        self._record(self._added(run.length), await last_logits(run))
        if self.budget:
            await self._compress(run, self.budget)

    def so_far(self, run: SequenceRun) -> tuple[CacheContents, bool]:
        contents = self.cache.contents.after(self._added(run.length))
        return contents, run.length > contents.length

    @property
    def _most_tokens(self) -> float:
        return self._plan.most_tokens if self._plan else math.inf

    def _tokens_from(self, position: int) -> list[int]:
        prompt = self.generation.prompt
        return [*prompt[position:], *self.reply.emitted[max(0, position - len(prompt)) :]]

    def _task(self, tokens: list[int], room: float) -> Task:
        if len(tokens) > room:
            return Task(
                tokens[: int(room)], most_tokens=self._most_tokens, reply_from=self.reply.prompt_tokens
            )
        capabilities, has_hook = self.generator.capabilities, self.probes.has_hook
        # A hook or a capture would see wrong guesses, and a schema needs each token first.
        if self.work.speculate and not (self._drafter or has_hook or self.finds or self.generation.exact):
            known, limit = self._tokens_from(0), capabilities.longest_unfixed(self.reach)
            self._drafter = self._new_drafter(known, limit) if limit > len(known) else None
        # A held cache must be able to take back a token that ran ahead of the reply's end.
        is_final = self.work.cache is not None and (has_hook or bool(capabilities.why_fixed(self.reach)))
        return Task(
            tokens,
            "sample",
            [len(tokens) - 1],
            max_tokens=int(min(self.generation.max_tokens - len(self.reply.emitted), room - len(tokens) + 1)),
            most_tokens=self._most_tokens,
            exact=self.generation.exact or is_final or self.finds,
            drafter=self._drafter,
            reply_from=self.reply.prompt_tokens,
        )

    def _new_drafter(self, known: list[int], limit: int) -> Drafter:
        draft, pace = self.generator.draft, self.generator.commands.pace
        if draft is None or self.request.suspect:  # a suspect is not to be blamed for the draft's crash
            return NgramDrafter(known, limit)
        return self.ending.enter_context(draft.drafter(self.generation, known, limit, pace))

    async def _room(self, run: SequenceRun) -> float:
        """How many tokens may run before the next stop, once the cache is compressed if that is due."""
        length, prompt = run.length, self.reply.prompt_tokens
        if not self.budget:
            return next((stop - length for stop in self.snapshots if stop > length), math.inf)
        most = self.generator.commands.limits.context if length < prompt else self._most_rows
        if length == prompt or self.cache.contents.rows.fullest(length) >= most:
            self._record(self._added(length))
            await self._compress(run, self.budget)
        room = most - self.cache.contents.rows.fullest(length)
        return min(room, prompt - length) if length < prompt else room

    async def _compress(self, run: SequenceRun, budget: Compression) -> None:
        cache, commands, entry = self.cache, self.generator.commands, run.entry
        if change := await self.generator.compressor.compress(self.request, cache, budget, entry=entry):
            self._record(change)
            cache.cut(commands, change)
            entry.claim = replace(cache.claim(), reserve=entry.claim.reserve)
            commands.memory.settle(cache.sequence, entry.claim)

    def _added(self, length: int) -> Appended:
        """The tokens up to `length` that the working copy lacks. Hooks stay where the request began."""
        start = self.cache.contents.length
        changing = (edit for edit in self.probes.edits if edit.kind != "Read")
        touching = (edit for edit in changing if max(positions_of(edit.positions)[-1:], default=-1) >= start)
        edits = (
            structs.replace(edit, kept_at=self._start) if edit.kind == "Hook" else edit for edit in touching
        )
        return Appended(tuple(self._tokens_from(start)[: length - start]), tuple(edits))

    def _record(self, change: Change, logits: Tensor | None = None) -> None:
        if not isinstance(change, Appended) or change.tokens:
            self.cache.record(change, logits)
            self.changes += [] if self.cache.history.why_untraceable else [change]

    def _snapshot(self, length: int) -> None:
        commands = self.generator.commands
        memory, sequence = commands.memory, commands.new_sequence()
        claim = Claim(length=length, source=self.cache.sequence, shared=length)
        if memory.fits(sequence, claim, memory.prefixes.sequences):
            memory.grant(sequence, claim)
            can_rewind = not self.generator.capabilities.why_fixed(length)
            tokens = np.array(self.generation.prompt[:length], np.int32)
            memory.keep(Prefix(sequence, tokens, can_rewind, self.cache.adapter))
