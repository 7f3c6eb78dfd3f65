"""Rewrites a history into what a template can take, so that it drops nothing."""

import itertools
from collections.abc import Callable, Container, Iterator, Sequence

from exo_jupyter.text.chat_messages import Json, calls_of, to_json


def with_string_arguments(messages: Sequence[Json]) -> list[Json]:
    def as_string(call: Json) -> Json:
        return call | {"function": call["function"] | {"arguments": to_json(call["function"]["arguments"])}}

    return [
        each | {"tool_calls": list(map(as_string, each["tool_calls"]))} if "tool_calls" in each else each
        for each in messages
    ]


def with_parts(messages: Sequence[Json], roles: Container[str]) -> list[Json]:
    return [
        each | {"content": [{"type": "text", "text": each["content"]}]} if each["role"] in roles else each
        for each in messages
    ]


def with_ids(messages: Sequence[Json], identify: Callable[[str, int], str]) -> Iterator[Json]:
    counter = itertools.count()
    ids: Iterator[str] = iter(())
    for message in messages:
        if calls := message.get("tool_calls"):
            calls = [call | {"id": identify(call["function"]["name"], next(counter))} for call in calls]
            message, ids = message | {"tool_calls": calls}, iter([call["id"] for call in calls])
        yield message | {"tool_call_id": next(ids)} if message["role"] == "tool" else message


def one_call_a_turn(messages: Sequence[Json]) -> Iterator[Json]:
    """Splits a turn of several calls, so that each call is followed by its own result."""
    waiting: list[Json] = []
    for message in messages:
        if message["role"] != "tool":
            yield from waiting
            first, *others = message.get("tool_calls") or [None]
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in others]
            yield message | {"tool_calls": [first]} if first else message
        else:
            yield message
            if waiting:
                yield waiting.pop(0)
    yield from waiting


def calls_as_text(messages: Sequence[Json], write: Callable[[Sequence[Json]], str]) -> Iterator[Json]:
    for message in messages:
        if calls := calls_of(message):
            content = "\n".join(filter(None, [message["content"], write(calls)]))
            message = {key: value for key, value in message.items() if key != "tool_calls"} | {
                "content": content
            }
        yield message


def results_as_text(messages: Sequence[Json], write: Callable[[Sequence[Json]], str]) -> Iterator[Json]:
    """Has the user report the results, in one turn: some templates refuse two in a row by the same role."""
    for is_asking, group in itertools.groupby(messages, lambda message: message["role"] in ("tool", "user")):
        run = list(group)
        if is_asking and (results := [each for each in run if each["role"] == "tool"]):
            texts = [write(results), *(each["content"] for each in run if each["role"] == "user")]
            run = [{"role": "user", "content": "\n\n".join(texts)}]
        yield from run


def instructed(messages: Sequence[Json], instruction: str, *, has_system: bool) -> list[Json]:
    """Add to the system prompt or, where a template has none, put it all before the first message."""
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        instruction, messages = f"{first['content']}\n\n{instruction}", rest
    if has_system or not messages:
        return [{"role": "system", "content": instruction}, *messages]
    return [messages[0] | {"content": f"{instruction}\n\n{messages[0]['content']}"}, *messages[1:]]
