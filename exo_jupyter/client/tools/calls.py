"""What a model asks of a tool, and what it is told in return."""

import json
from dataclasses import dataclass, field
from typing import Any

from exo_jupyter.client.presenter import DisplayedAsHtml
from exo_jupyter.protocol.llm.requests import CalledTool


@dataclass(frozen=True)
class ToolCall(DisplayedAsHtml):
    """A model's request to run a tool.

    Attributes:
        id: What the result refers to, as `tool_call_id`.
        name: The tool that the model named, which may not exist.
        arguments: As the model gave them; checked against the schema only if the tool is `strict`.
        raw: The call as the model wrote it.
        error: Why `raw` could not be read as a call, or None. Never run a call that has one.
    """

    id: str
    name: str
    arguments: dict[str, Any]
    raw: str = ""
    error: str | None = None

    def __repr__(self) -> str:
        what = f"error={self.error!r}, raw={self.raw!r}" if self.error else f"arguments={self.arguments!r}"
        return f"ToolCall(id={self.id!r}, name={self.name!r}, {what})"


@dataclass(frozen=True)
class ToolResult(DisplayedAsHtml):
    """What a Chat tells the model of a call. If `failed`, `content` says why there is no value."""

    call: ToolCall = field(repr=False)
    content: str
    failed: bool = False


def tool_call(called: CalledTool) -> ToolCall:
    try:
        arguments = json.loads(called.arguments)
    except (ValueError, RecursionError):
        arguments = None
    if isinstance(arguments, dict):
        return ToolCall(called.id, called.name, arguments, called.raw, called.error or None)
    error = called.error or "Its arguments are no JSON object."
    return ToolCall(called.id, called.name, {}, called.raw, error)
