"""Serves a trace: one pass over a prompt, or over tokens on top of a held cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from msgspec import structs

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import CACHE_CHANGED, RequestError
from exo_jupyter.protocol.llm.provenance import Provenance
from exo_jupyter.protocol.llm.requests import Conversation, Resolved, Text, TraceRequest
from exo_jupyter.protocol.messages.step import CheckGradient
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.command_stream import CommandStream, counting
from exo_jupyter.rank.llm.gradients import backpropagate, plan_gradient
from exo_jupyter.rank.llm.input_processor import InputProcessor
from exo_jupyter.rank.llm.kv_cache.extend import CacheExtender
from exo_jupyter.rank.llm.kv_cache.handles import CacheHandle, CacheHandles
from exo_jupyter.rank.llm.output_processor import RowSender, row_order
from exo_jupyter.rank.llm.plan_captures import plan_captures
from exo_jupyter.rank.llm.scheduling.task import Task
from exo_jupyter.rank.llm.selections import Extent
from exo_jupyter.rank.llm.validate_edits import resolve
from exo_jupyter.rank.runtime.futures import Request


@dataclass(frozen=True)
class Tracer:
    """Runs a trace on a sequence of its own, no deeper than it must."""

    inputs: InputProcessor
    capabilities: ModelCapabilities
    commands: CommandStream
    handles: CacheHandles
    extender: CacheExtender
    provenance: Provenance

    async def trace(self, request: Request, work: TraceRequest) -> None:
        if work.cache is None:
            await self._run(request, work, await self.inputs.encode(request, work.prompt), None)
            return
        async with self.handles.use(request, work.cache) as held:
            if work.revision not in (None, held.contents.revision):
                raise RequestError("The cache has changed since this trace was made.", code=CACHE_CHANGED)
            assert not isinstance(work.prompt, Conversation)
            addition = work.prompt.text if isinstance(work.prompt, Text) else work.prompt.ids
            await self._run(
                request, work, await self.extender.addition(request, held.contents, addition), held
            )

    async def _run(
        self, request: Request, work: TraceRequest, tokens: Sequence[int], held: CacheHandle | None
    ) -> None:
        adapter = self.capabilities.adapter(work.adapter, held.adapter if held else None)
        if work.gradient and self.capabilities.why_not("probe"):  # name an engine that has both
            await request.wait(self.commands.gather(request, CheckGradient(len(tokens), routed=False)))
        before = held.contents.tokens if held else ()
        extent = edited = Extent(range(len(before), len(before) + len(tokens)))
        if work.reply_from is not None:
            edited = Extent(range(work.reply_from), self.commands.limits.positions)
        edits = await self.commands.paced(
            request, resolve(work.edits, self.capabilities, edited, may_read=True)
        )
        if isinstance(work.capture.positions, tuple):
            row_order(work.capture.positions, extent.stop)
        plan = plan_captures(
            work.capture,
            edits,
            self.capabilities,
            extent,
            with_logits=work.logits,
            with_gradients=bool(work.gradient),
        )
        if not (work.logits or plan.probes.finds or work.gradient):
            raise RequestError(
                "With logits=False and no capture, there is nothing to bring back. Name a site."
            )
        probes, then = structs.replace(plan.probes, depth=None if work.logits else plan.depth), None
        if work.gradient:
            if held:
                raise RequestError("A gradient needs the whole prompt. Use model.trace(), not a cache's.")
            gradient = plan_gradient(work.gradient, plan, self.capabilities, tokens, with_logits=work.logits)
            routed = "router" in {*(site for site, _ in gradient.points), *(edit.site for edit in edits)}
            await request.wait(self.commands.gather(request, CheckGradient(len(tokens), routed)))
            site, layer = gradient.metric.point
            depth = None if site == "logits" else probes.depth and max(probes.depth, layer + 1)
            probes = structs.replace(probes, gradient=gradient, depth=depth)
            then = partial(backpropagate, request, self.commands, gradient)
        header = plan.header([*before, *tokens], self.inputs.vocabulary, plan.order)
        ids, flaw = Tensor.of(np.array(header.tokens, np.int32)), held.contents.flaw if held else ""
        request.send(
            Resolved(self.provenance, ids, adapter, len(before), flaw),
            structs.replace(header, revision=held.contents.revision if held else None, adapter=adapter),
        )
        rows = sorted({position - len(before) for position in plan.order}) if work.logits else ()
        task = Task(tokens, "logits", rows, most_tokens=plan.most_tokens, reply_from=work.reply_from)
        fork = replace(held.claim(), source=held.sequence, shared=len(before)) if held and before else None
        consume = counting(request, len(tokens), RowSender(request, plan.order))
        await self.commands.run_once(request, task, consume, probes, adapter, fork, then)
