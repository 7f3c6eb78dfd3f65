"""Checks what travels as JSON: OpenAI-style messages and tools, and schemas."""

import json
from collections.abc import Mapping
from typing import Any, cast, get_args

from exo_jupyter.config.schema_limits import check_schema
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.requests import Conversation, ReasoningEffort

MAX_CHARACTERS = 2**23
# Those of `conversation_of`.
TEMPLATE_OPTIONS = ("tools", "thinking", "reasoning_effort", "template_options", "continue_final_message")
_MAX_MESSAGES = 100_000
_MAX_TOOLS, _LONGEST_NAME = 1024, 128
_MAX_SCHEMA_CHARACTERS = 2**20
_DEEPEST = 64
_TOOL = 'like {"type": "function", "function": {"name": ..., "description": ..., "parameters": {...}}}'
_CALL = 'like {"id": ..., "type": "function", "function": {"name": ..., "arguments": "{...}"}}'

_check = Checks(RequestError)


def conversation_of(
    messages: object,
    tools: object = None,
    thinking: object = None,
    reasoning_effort: object = None,
    template_options: object = None,
    continue_final_message: object = None,
) -> Conversation:
    offered, checked = checked_tools(tools), checked_messages(messages)
    if continue_final_message is not None and _check.flag("continue_final_message", continue_final_message):
        if checked[-1]["role"] != "assistant":
            raise RequestError(
                "continue_final_message needs the last message to be the assistant's, with the beginning of "
                "its answer. Add one, or leave the option out."
            )
        checked[-1]["continue"] = True
    if reasoning_effort is not None:
        _check.choice("reasoning_effort", reasoning_effort, get_args(ReasoningEffort))
    return Conversation(
        json_text("The conversation", checked, MAX_CHARACTERS),
        _tools_text(offered) if offered else "",
        None if thinking is None else _check.flag("thinking", thinking),
        reasoning_effort=cast(ReasoningEffort | None, reasoning_effort),
        template_options="" if template_options is None else _variables_text(template_options),
    )


def _variables_text(variables: object) -> str:
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        _check.refuse("template_options", 'like {"name": value}', variables)
    return json_text("template_options", dict(variables), MAX_CHARACTERS) if variables else ""


def schema_text(schema: object) -> str:
    if not isinstance(schema, Mapping):
        _check.refuse("schema", 'a JSON Schema, such as {"type": "object"}', schema)
    text = json_text("schema", dict(schema), _MAX_SCHEMA_CHARACTERS)
    check_schema("The schema", json.loads(text), is_compiled=True)
    return text


def _tools_text(tools: list[dict[str, Any]]) -> str:
    text = json_text("tools", tools, _MAX_SCHEMA_CHARACTERS)
    for function in (tool["function"] for tool in json.loads(text)):
        check_schema(f"The tool {function['name']!r}", function["parameters"], is_compiled=False)
    return text


def checked_messages(messages: object) -> list[dict[str, Any]]:
    """Checks OpenAI-style messages.

    Each has a string for `content`, and no key whose value is None: templates test for the keys.
    """
    items = _check.items("The conversation", messages, "a list of messages", _MAX_MESSAGES)
    return [_message(*numbered) for numbered in enumerate(items)]


def checked_tools(tools: object) -> list[dict[str, Any]]:
    """The tools in OpenAI's nested form, with `description` and `parameters`, on which templates rely."""
    items = [] if tools is None else _check.items("tools", tools, "a list of tools", _MAX_TOOLS)
    functions: dict[str, Any] = {}
    for function in (_function(*numbered) for numbered in enumerate(items)):
        if functions.setdefault(function["name"], function) is not function:
            raise RequestError(f"Two tools are named {function['name']!r}. Rename one.")
    return [{"type": "function", "function": function} for function in functions.values()]


def json_text(name: str, value: object, longest: int) -> str:
    _check_extent(name, value, longest)
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise RequestError(f"{name} may hold only what JSON can: {error}") from None
    return _check.text(name, text, longest)


def _check_extent(name: str, value: object, longest: int) -> None:
    """Refuses a cycle, or a part that is shared many times over, which would make encoding endless."""
    level, size = [value], 0
    for _ in range(_DEEPEST + 1):
        below: list[object] = []
        for item in level:
            size += len(item) if isinstance(item, str | dict | list | tuple) else 0
            if size > longest:
                raise RequestError(f"{name} has more than the limit of {longest:,} characters. Shorten it.")
            if isinstance(item, dict | list | tuple):
                below += item.values() if isinstance(item, dict) else item
        if not (level := below):
            return
    raise RequestError(f"{name} is too deeply nested: the limit is {_DEEPEST} levels. Flatten it.")


def _message(index: int, message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        _check.refuse(f"Message {index}", 'like {"role": "user", "content": "Hello"}', message)
    given = {key: value for key, value in message.items() if value is not None}
    for key in ("reasoning_content", "tool_call_id", "name"):
        if not isinstance(given.get(key, ""), str):
            _check.refuse(f"The {key} of message {index}", "a string", given[key])
    if calls := _calls(index, given.pop("tool_calls", [])):
        given["tool_calls"] = calls
    content = given.get("content", "" if calls or "reasoning_content" in given else None)
    return {**given, "content": _content(index, content)}


def _content(index: int, content: object) -> str:
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        return "".join(part["text"] for part in content)  # most templates take only a string
    if not isinstance(content, str):
        _check.refuse(f"The content of message {index}", "a string or a list of text parts", content)
    return content


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _calls(index: int, calls: object) -> list[dict[str, Any]]:
    items = _check.items(f"The tool_calls of message {index}", calls, "a list", _MAX_MESSAGES)
    for call in items:
        function = call.get("function") if isinstance(call, Mapping) else None
        if not (
            isinstance(function, Mapping)
            and isinstance(call.get("id", ""), str)
            and isinstance(function.get("name"), str)
            and isinstance(function.get("arguments", "{}"), str | dict)
        ):
            _check.refuse(f"Each tool call of message {index}", _CALL, call)
    return [{"type": "function", **call, "function": _called(call["function"])} for call in items]


def _called(function: Mapping[str, Any]) -> dict[str, Any]:
    return {"name": function["name"], "arguments": function.get("arguments", "{}")}


def _function(index: int, tool: object) -> dict[str, Any]:
    is_function = isinstance(tool, Mapping) and tool.get("type", "function") == "function"
    function = tool.get("function", tool) if isinstance(tool, Mapping) and is_function else None
    if not isinstance(function, Mapping) or "name" not in function:
        _check.refuse(f"Tool {index}", _TOOL, tool)
    name = _check.label(f"The name of tool {index}", function["name"], _LONGEST_NAME)
    description = function.get("description") or ""
    parameters = function.get("parameters") or {}
    if not isinstance(description, str):
        _check.refuse(f"The description of the tool {name!r}", "a string", description)
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        _check.refuse(f"The parameters of the tool {name!r}", "the JSON Schema of an object", parameters)
    defaults = {"type": "object", "properties": {}}
    parameters = {key: value for key, value in defaults.items() if key not in parameters} | dict(parameters)
    strict = _check.flag(f"strict, of the tool {name!r},", function.get("strict") or False)
    # The keys keep their order, which shows in the prompt.
    given = {
        key: value for key, value in function.items() if key not in ("type", "strict") and value is not None
    }
    described = given | {"name": name, "description": description, "parameters": parameters}
    return described | {"strict": True} if strict else described
