"""Reads calls that put a tag around each argument."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from exo_jupyter.text.chat_messages import Json
from exo_jupyter.text.tools.parameters import Parameters, Types
from exo_jupyter.text.tools.values import JSON, ParsedCall, Signatures, expected, typed


@dataclass(frozen=True)
class TaggedReader:
    """Reads the calls of one format with tags.

    `call`, `call_end` and `argument` are patterns. The first group of `call` and `argument` is a name.

    A second group of `argument`, if it takes part, says the type: "true" or "string" for a string.
    """

    call: str
    call_end: str
    argument: str
    argument_end: str
    unwrap: Callable[[str], str] = str
    whole: tuple[str, str] | None = None  # a pattern and a marker around all the arguments as one object

    def __call__(self, text: str, signatures: Signatures) -> list[ParsedCall]:
        calls: list[ParsedCall] = []
        text, at = text.rstrip(), 0
        while not calls or at < len(text):
            if not (head := _match(self.call, text, at)):
                raise expected("a tool's name", text, at)
            name = head[1].strip()
            arguments, at = self._arguments(text, head.end(), signatures.get(name) or Parameters("{}"))
            if not (end := _match(self.call_end, text, at)):
                raise expected("an argument or the end of the call", text, at)
            calls.append(ParsedCall(name, arguments))
            at = end.end()
        return calls

    def _arguments(self, text: str, at: int, parameters: Parameters) -> tuple[Json, int]:
        if self.whole and (tag := _match(self.whole[0], text, at)):
            value, at = _until(self.whole[1], text, tag.end())
            if not isinstance(whole := JSON.decode(value), dict):
                raise ValueError("the arguments are not an object")
            return whole, at
        arguments = {}
        while tag := _match(self.argument, text, at):
            value, at = _until(self.argument_end, text, tag.end())
            name, stated = tag[1].strip(), tag[2] if tag.lastindex == 2 else None
            arguments[name] = _value(self.unwrap(value), stated, parameters.types_of(name))
        return arguments, at


def own_lines(value: str) -> str:
    return value.removeprefix("\n").removesuffix("\n")


def cdata(value: str) -> str:
    wrapped = value.startswith("<![CDATA[") and value.endswith("]]>")
    return value.removeprefix("<![CDATA[").removesuffix("]]>") if wrapped else value


def _value(text: str, stated: str | None, types: Types) -> Any:
    if stated is None:
        return typed(text, types)
    return text if stated in ("true", "string") else JSON.decode(text)


def _match(pattern: str, text: str, at: int) -> re.Match[str] | None:
    return re.compile(rf"\s*+(?:{pattern})").match(text, at)


def _until(marker: str, text: str, at: int) -> tuple[str, int]:
    if (end := text.find(marker, at)) < 0:
        raise expected(marker, text, len(text))
    return text[at:end], end + len(marker)
