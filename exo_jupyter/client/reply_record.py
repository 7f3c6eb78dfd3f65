"""Gives a reply its record: what was asked, what rank 0 made of that, and what came out."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from exo_jupyter.client.record import Json, recording
from exo_jupyter.client.reply import Reply
from exo_jupyter.protocol.llm.interventions import HookCode
from exo_jupyter.protocol.llm.requests import Emitted, Generate, Resolved


def with_record(
    reply: Reply, outputs: Sequence[object], request: Generate, hooks: Sequence[HookCode], schema: object
) -> Reply:
    first, is_answered, why = None, False, ""
    for output in outputs:  # after the loss of a rank, the prompt is read again
        if isinstance(output, Emitted):
            is_answered = True
        elif isinstance(output, Resolved) and not (first and is_answered):
            first = output
        elif isinstance(output, Resolved) and first and output.ids != first.ids:
            why = "a rank was lost in the middle of it, and its template then gave another prompt"
    if request.begun:
        why = "its first tokens were chosen, and not sampled"
    elif not reply.tokens and reply.finish_reason in (None, "cancelled"):
        why = "it was stopped before its first token"

    def outcome() -> Json:
        result = {"tokens": list(reply.tokens), "tool_calls": list(map(asdict, reply.tool_calls))}
        result |= {name: getattr(reply, name) for name in ("finish_reason", "text", "reasoning")}
        name = schema.__name__ if isinstance(schema, type) else None
        return {"schema_class": name, "result": result, "unreplayable": why}

    return replace(reply, _recording=recording("reply", request, hooks, first, outcome))
