"""Writes replies, models and errors as OpenAI's JSON."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from exo_jupyter.protocol.llm.requests import CalledTool, Token
from exo_jupyter.server.base import RouteError
from exo_jupyter.server.v1.choices import Choice, ChoiceDelta
from exo_jupyter.server.v1.completion_request import (
    CompletionRequest,
    read_chat_request,
    read_completion_request,
)
from exo_jupyter.server.v1.served_models import Served

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # OpenAI's logprob for it: JSON has no infinity
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class RouteFormat(NamedTuple):
    """How the two generating routes differ."""

    read: Callable[[bytearray], CompletionRequest]
    prefix: str
    whole_kind: str
    chunk_kind: str
    whole: Callable[[ChoiceDelta], Json]
    chunk: Callable[[ChoiceDelta], Json]
    opening: Json | None  # each choice's first chunk
    logprobs: Callable[[ChoiceDelta], Json]


def usage(choices: Sequence[Choice], n: int) -> Json:
    """The counts of tokens. A prompt counts once, however many choices it has."""
    prompt = sum(choice.prompt_tokens for choice in choices[::n])
    completion = sum(choice.completion_tokens for choice in choices)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in choices[::n])},
    }


def model(served: Served) -> Json:
    """Describes a model. No model's files say when it was created, but clients insist on a number."""
    info = served.info
    ours = {"source": info.source, "status": info.status, "context_length": info.context or None}
    if served.adapter is not None:  # `parent` is vLLM's
        own = (served.deployment.options.adapters or {}).get(served.adapter)
        ours |= {"source": own or info.base or info.source, "parent": info.name}
    return {"id": served.id, "object": "model", "created": 0, "owned_by": "exo-jupyter", **ours}


def error(refusal: RouteError) -> Json:
    status = refusal.status_code
    kind = _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": refusal.message, "type": kind, "param": refusal.param, "code": refusal.code}}


def _message(part: ChoiceDelta) -> Json:
    content = part.text or (None if part.calls else "")
    fields = _fields(part, [_call(call) for _, call in part.calls])
    return {"message": {"role": "assistant", "content": content, "refusal": None, **fields}}


def _delta(part: ChoiceDelta) -> Json:
    return {"delta": _fields(part, [{"index": index, **_call(call)} for index, call in part.calls])}


def _fields(part: ChoiceDelta, calls: list[Json]) -> Json:
    fields = {
        "content": part.text,
        "reasoning_content": part.reasoning,
        "tool_calls": calls,
        "tool_call_errors": "".join(f"{call.error}\n" for call in part.broken),  # text, so that deltas add up
    }
    return {name: value for name, value in fields.items() if value}


def _call(call: CalledTool) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _chat_logprobs(part: ChoiceDelta) -> Json:
    def entry(token: Token) -> Json:
        whole = "\ufffd" not in token.piece  # the bytes of a part of a character are unknown here
        encoded = list(token.piece.encode()) if whole else None
        return {"token": token.piece, "logprob": _logprob(token), "bytes": encoded}

    content = [
        {**entry(token), "top_logprobs": [*map(entry, token.alternatives)]} for token, _ in part.tokens
    ]
    return {"content": content, "refusal": None}


def _text(part: ChoiceDelta) -> Json:
    return {"text": part.text}


def _text_logprobs(part: ChoiceDelta) -> Json:
    def likeliest(token: Token) -> dict[str, float | None] | None:
        if _logprob(token) is None:
            return None
        found: dict[str, float | None] = {}
        for each in (*token.alternatives, token):
            found.setdefault(each.piece, _logprob(each))  # parts of characters look alike
        return found

    return {
        "tokens": [token.piece for token, _ in part.tokens],
        "token_logprobs": [_logprob(token) for token, _ in part.tokens],
        "top_logprobs": [likeliest(token) for token, _ in part.tokens],
        "text_offset": [offset for _, offset in part.tokens],
    }


def _logprob(token: Token) -> float | None:
    return None if math.isnan(token.logprob) else max(_IMPOSSIBLE, token.logprob)


_OPENING = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
CHAT = RouteFormat(
    read_chat_request,
    "chatcmpl",
    "chat.completion",
    "chat.completion.chunk",
    _message,
    _delta,
    _OPENING,
    _chat_logprobs,
)
TEXT = RouteFormat(
    read_completion_request, "cmpl", "text_completion", "text_completion", _text, _text, None, _text_logprobs
)
