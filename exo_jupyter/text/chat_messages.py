"""Brings OpenAI-style messages, whose form the sender has checked, into the renderers' one shape."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from exo_jupyter.config.chat_messages import MAX_CHARACTERS, json_text
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.requests import Conversation

Json = dict[str, Any]


@dataclass(frozen=True)
class ChatMessages:
    """A conversation, ready to be rendered.

    Arguments are dicts. Results follow their calls, in the same order, and name their tool.
    """

    messages: list[Json]
    tools: list[Json]
    unfinished: Json | None  # the assistant's turn that is to be continued

    @classmethod
    def of(cls, conversation: Conversation) -> "ChatMessages":
        messages = [_message(each) for each in json.loads(conversation.messages)]
        unfinished = messages.pop() if messages and messages[-1].get("continue") else None
        if any(message.get("continue") for message in messages) or (
            unfinished and (unfinished["role"] != "assistant" or "tool_calls" in unfinished)
        ):
            raise RequestError("Only the last message can be continued: an assistant's, without tool calls.")
        if not messages:
            raise RequestError("There is no message to answer. Pass at least one.")
        return cls(list(_paired(messages)), json.loads(conversation.tools or "[]"), unfinished)

    @property
    def described_tools(self) -> list[Json]:
        """For the prompt: `strict` only says how a call is read."""
        functions = ({k: v for k, v in tool["function"].items() if k != "strict"} for tool in self.tools)
        return [{"type": "function", "function": function} for function in functions]


def calls_of(message: Json) -> list[Json]:
    """The tool calls of a message, each with a "name" and "arguments"."""
    return [call["function"] for call in message.get("tool_calls", ())]


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _message(message: Json) -> Json:
    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(_call, calls))} if calls else message


def _call(call: Json) -> Json:
    # A call that could not be read has no name, which some templates refuse.
    name, arguments = call["function"]["name"] or "unknown", call["function"]["arguments"] or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise RequestError(f"The arguments of an earlier call of {name!r} must be a JSON object.")
    json_text(f"An earlier call of {name!r}", arguments, MAX_CHARACTERS)  # in a string, they were not checked
    return {"id": call.get("id", ""), "type": "function", "function": {"name": name, "arguments": arguments}}


def _paired(messages: Sequence[Json]) -> Iterator[Json]:
    calls: list[Json] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        yield from _in_order(run, calls) if are_results else run
        calls = run[-1].get("tool_calls", [])


def _in_order(results: list[Json], calls: list[Json]) -> Iterator[Json]:
    """Sorts results as their calls are.

    Most formats have no ids, so the model has only the order to go by.
    """
    if len(results) != len(calls):
        raise RequestError(
            f"{len(results)} tool result(s) follow a message with {len(calls)} tool call(s). Put one result "
            "for each call right after the assistant's message that has the tool_calls."
        )
    places = {call["id"]: place for place, call in enumerate(calls)}
    given = [result.get("tool_call_id", "") for result in results]
    if len(places) == len(calls) and all(places) and all(given):
        if set(given) != set(places):
            raise RequestError(f"The tool results have the ids {given}, but the calls have {list(places)}.")
        results = sorted(results, key=lambda result: places[result["tool_call_id"]])
    for result, call in zip(results, calls, strict=True):
        yield result | {"tool_call_id": call["id"], "name": call["function"]["name"]}
