"""Writes a response's body, whole or as server-sent events."""

import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable

import msgspec

from exo_jupyter.server.base import RouteError
from exo_jupyter.server.v1 import openai_json
from exo_jupyter.server.v1.choices import Choice, ChoiceDelta
from exo_jupyter.server.v1.completion_request import CompletionRequest
from exo_jupyter.server.v1.openai_json import Json, RouteFormat
from exo_jupyter.server.v1.output_queue import Batch

_DONE = b"data: [DONE]\n\n"
# JSON may hold these as they are, but clients that use str.splitlines would cut an event at them.
_LINE_BREAKS = {mark.encode(): f"\\u{ord(mark):04x}".encode() for mark in "\x85\u2028\u2029"}


class ResponseBuilder:
    def __init__(self, route_format: RouteFormat, completion: CompletionRequest, model: str) -> None:
        self._route_format = route_format
        self._completion = completion
        self._envelope = {
            "id": f"{route_format.prefix}-{secrets.token_hex(12)}",
            "object": route_format.chunk_kind if completion.stream else route_format.whole_kind,
            "created": int(time.time()),
            "model": model,
        }
        self._choices = [Choice(completion, index) for index in range(len(completion.generations))]

    async def whole(self, batches: AsyncIterable[Batch]) -> bytes:
        parts: list[list[ChoiceDelta]] = [[] for _ in self._choices]
        async for batch in batches:
            for index, part in self._parts(batch):
                parts[index].append(part)
        choices = [self._choice(index, ChoiceDelta.joined(each)) for index, each in enumerate(parts)]
        return msgspec.json.encode({**self._envelope, "choices": choices, "usage": self._usage()})

    async def events(self, batches: AsyncIterable[Batch]) -> AsyncIterator[bytes]:
        """Yields the server-sent events. Raises RouteError only before it has yielded anything."""
        begun = False
        try:
            async for batch in batches:
                choices = [
                    *(() if begun else self._openings()),
                    *(self._choice(*p) for p in self._parts(batch)),
                ]
                begun = True
                yield b"".join(map(self._chunk, choices))
        except RouteError as refusal:
            if not begun:
                raise
            yield _event(openai_json.error(refusal)) + _DONE
        else:
            usage = _event({**self._envelope, "choices": [], "usage": self._usage()})
            yield usage + _DONE if self._completion.include_usage else _DONE

    def _parts(self, batch: Batch) -> Iterable[tuple[int, ChoiceDelta]]:
        return ((index, part) for index, output in batch for part in self._choices[index].advance(output))

    def _openings(self) -> list[Json]:
        opening = self._route_format.opening
        return [{"index": index, **opening} for index in range(len(self._choices))] if opening else []

    def _choice(self, index: int, part: ChoiceDelta) -> Json:
        form, is_stream = self._route_format, self._completion.stream
        content = form.chunk(part) if is_stream else form.whole(part)
        logprobs = (
            form.logprobs(part) if self._completion.logprobs and (part.tokens or not is_stream) else None
        )
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": part.finish}

    def _chunk(self, choice: Json) -> bytes:
        usage = {"usage": None} if self._completion.include_usage else {}
        return _event({**self._envelope, "choices": [choice], **usage})

    def _usage(self) -> Json:
        return openai_json.usage(self._choices, self._completion.n)


def _event(body: Json) -> bytes:
    data = msgspec.json.encode(body)
    for mark, escaped in _LINE_BREAKS.items():
        data = data.replace(mark, escaped)
    return b"data: " + data + b"\n\n"
