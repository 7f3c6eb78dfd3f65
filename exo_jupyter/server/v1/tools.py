"""Reads `tools` and `tool_choice`.

A call that is demanded is made certain by a schema for the whole answer.
"""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from exo_jupyter.config.chat_messages import checked_tools
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.requests import CalledTool
from exo_jupyter.server.v1.parameters import check

_CHOICES = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'


class _Call(msgspec.Struct):
    name: str
    arguments: msgspec.Raw  # as written: 1e999 would not survive being a float


@dataclass(frozen=True)
class ToolChoice:
    tools: list[dict[str, Any]]  # those that the model is told of
    demanded: bool  # whether it has to call one

    def call_schema(self) -> dict[str, Any]:
        return {"anyOf": [_call_schema(index, tool["function"]) for index, tool in enumerate(self.tools)]}


def read_tool_choice(given: Mapping[str, Any]) -> ToolChoice:
    tools = {tool["function"]["name"]: tool for tool in checked_tools(given.get("tools"))}
    mode, names = _choice(given.get("tool_choice", "auto"), list(tools))
    if unknown := [name for name in names if name not in tools]:
        raise RequestError(f"tool_choice names {unknown[0][:200]!r}, which is not among tools. Add it there.")
    if mode == "required" and not names:
        raise RequestError("tool_choice demands a call, but there are no tools. Add some.")
    return ToolChoice([tools[name] for name in dict.fromkeys(names)], mode == "required")


def demanded_call(text: str) -> CalledTool:
    """Reads the call in `text`, which follows `ToolChoice.call_schema` unless it was cut short."""
    try:
        call = msgspec.json.decode(text, type=_Call)
    except (ValueError, RecursionError) as error:
        return CalledTool("", "", "{}", text, f"The call is cut short or unreadable: {error}")
    return CalledTool(f"call_{secrets.token_hex(12)}", call.name, bytes(call.arguments).decode(), text)


def _choice(choice: object, offered: list[str]) -> tuple[str, list[str]]:
    match choice:
        case "none":
            return "auto", []
        case "auto" | "required":
            return str(choice), offered
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*some]},
        }:
            return mode, [_named(tool) for tool in some]
    return "required", [_named(choice)]


def _named(tool: object) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    return check.refuse("tool_choice", _CHOICES, tool)


def _call_schema(index: int, function: Mapping[str, Any]) -> dict[str, Any]:
    parameters = function["parameters"]
    # Models invent arguments unless they are forbidden; but in a composed schema, that would forbid them all.
    closed = (
        {} if parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf"} else {"additionalProperties": False}
    )
    # With an id of their own, the parameters' references, such as "#/$defs/City", still lead into them.
    arguments = {"$id": f"urn:tool:{index}", **closed, **parameters}
    return {
        "type": "object",
        "properties": {"name": {"const": function["name"]}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }
