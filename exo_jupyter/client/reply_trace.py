"""Makes a reply's trace and reads from its outputs. Only its end tells how many rows they have."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from exo_jupyter.client.interventions.captures import CaptureCollector, in_order, reads_of
from exo_jupyter.client.interventions.trace import Trace
from exo_jupyter.client.interventions.trace_contents import TraceContents, TraceOrigin
from exo_jupyter.client.record import Recording
from exo_jupyter.client.reply import Reply, fragments
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.protocol.llm.interventions import READ_PREFIX, Found, HookCode
from exo_jupyter.protocol.llm.requests import Generate, TokenIds, TraceRequest, Tracing


def with_captures(
    reply: Reply, outputs: Sequence[object], model: ModelProxy, request: Generate, hooks: Sequence[HookCode]
) -> Reply:
    """`reply` with what its request has captured and read, of its prompt and of the tokens that it has."""
    found = [each for each in outputs if isinstance(each, Found)]
    prompt = reply.usage.prompt_tokens
    length = prompt + len(request.begun) + len(reply.tokens)
    reads = reads_of(request.edits, found, prompt, length)
    # A later header is of a replay, whose prompt has the reply so far.
    if not (request.capture and (first := next((x for x in outputs if isinstance(x, Tracing)), None))):
        return replace(reply, reads=reads)
    parts = [each for each in found if not each.name.startswith(READ_PREFIX)]
    captured = {at for part in parts for at in part.positions if at < length}
    header = structs.replace(
        first,
        tokens=(*first.tokens, *reply.tokens),
        pieces=(*first.pieces, *reply.pieces),
        positions=in_order(request.capture.positions, captured, prompt),
        fragments=first.fragments | fragments(reply),
    )
    captures = CaptureCollector(header)
    for part in parts:
        captures.place(part)
    again = None
    if request.cache is None and not request.budget:
        again = TraceRequest(
            TokenIds(header.tokens), request.capture, request.edits, reply_from=prompt, adapter=header.adapter
        )
    recording = Recording(lambda: reply.record | {"kind": "reply.trace"})
    origin = TraceOrigin(model, again, hooks)
    contents = TraceContents(header, dict(captures.arrays), reads, len(request.edits), recording, origin)
    return replace(reply, reads=reads, trace=Trace(contents))
