"""Reads calls that put a tag around each argument."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from exo_jupyter.text.chat_messages import Json
from exo_jupyter.text.tools.parameters import Parameters, Types
from exo_jupyter.text.tools.values import JSON, ParsedCall, Signatures, expected, typed


@dataclass(frozen=True)
class CallTags:
    """The tags of a call. Nothing in a value is escaped, so a value may hold these tags itself.

    The first group of `call` and of `argument` is a name. A second group of `argument`, if it takes part,
    says the type: "true" or "string" for a string.
    """

    call: str  # a pattern
    call_end: str  # empty: it ends with the format's closing marker
    argument_start: str
    argument: str  # a pattern for the rest of that tag
    argument_end: str
    unwrap: Callable[[str], str] = str
    whole: tuple[str, str] | None = None  # a pattern and a marker around all the arguments as one object
    trailer: str = ""  # a pattern for what may follow `call_end`

    @property
    def opening(self) -> str:
        return re.escape(self.argument_start) + self.argument

    @property
    def ending(self) -> str:
        return re.escape(self.call_end) + self.trailer if self.call_end else r"\Z"


def read_tagged(tags: CallTags, close: str, text: str, signatures: Signatures) -> list[ParsedCall]:
    """Reads the calls that came before the closing marker `close`."""
    return _Reading(tags, close, text.rstrip()).calls(signatures)


class _Reading:
    def __init__(self, tags: CallTags, close: str, text: str) -> None:
        self._tags, self._close, self._text = tags, close, text
        self._at = 0
        self._may_nest = True  # until a search for the end of a value has run through the whole text

    def calls(self, signatures: Signatures) -> list[ParsedCall]:
        calls: list[ParsedCall] = []
        while not calls or self._at < len(self._text):
            if not (head := self._take(self._tags.call)):
                raise expected("a tool's name", self._text, self._at)
            name = head[1].strip()
            arguments = self._arguments(signatures.get(name) or Parameters("{}"))
            if not self._take(self._tags.ending):
                raise expected("an argument or the end of the call", self._text, self._at)
            calls.append(ParsedCall(name, arguments))
        return calls

    def _arguments(self, parameters: Parameters) -> Json:
        tags = self._tags
        if tags.whole and self._take(tags.whole[0]):
            if not isinstance(whole := JSON.decode(self._up_to(tags.whole[1])), dict):
                raise ValueError("the arguments are not an object")
            return whole
        arguments = {}
        while tag := self._take(tags.opening):
            name, stated = tag[1].strip(), tag[2] if tag.lastindex == 2 else None
            value = tags.unwrap(self._up_to(tags.argument_end, self._nested_end()))
            if lost := next(
                (each for each in self._unclosed(value) if each != name and parameters.types_of(each)), None
            ):
                raise ValueError(f"{name!r} lacks its {tags.argument_end} before {lost!r}")
            arguments[name] = _value(value, stated, parameters.types_of(name))
        return arguments

    def _unclosed(self, value: str) -> list[str]:
        """The names in the tags that `value` opens, and does not close."""
        names: list[str] = []
        for tag in re.finditer(f"{self._tags.opening}|{re.escape(self._tags.argument_end)}", value):
            names[-1:] = [] if tag[1] is None else [*names[-1:], tag[1].strip()]
        return names

    def _nested_end(self) -> int | None:
        """The first closing tag that closes no tag inside the value, and after which the call goes on."""
        tags, depth = self._tags, 0
        goes_on = re.compile(rf"\s*+(?:{tags.opening}|{tags.ending}\s*+(?:\Z|{tags.call}))")
        either = re.compile(f"(?P<end>{re.escape(tags.argument_end)})|{tags.opening}")
        for tag in either.finditer(self._text, self._at) if self._may_nest else ():
            if tag["end"] and not depth and goes_on.match(self._text, tag.end()):
                return tag.start()
            depth = max(0, depth - 1) if tag["end"] else depth + 1
        self._may_nest = False
        return None

    def _up_to(self, marker: str, end: int | None = None) -> str:
        """The text before the `marker` at `end`, or else before the next one in this call."""
        if end is None:
            if (end := self._text.find(marker, self._at)) < 0:
                raise expected(marker, self._text, len(self._text))
            if (closed := self._text.find(self._close, self._at, end)) >= 0:
                raise expected(marker, self._text, closed)
        value, self._at = self._text[self._at : end], end + len(marker)
        return value

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(rf"\s*+(?:{pattern})").match(self._text, self._at):
            self._at = found.end()
        return found


def own_lines(value: str) -> str:
    return value.removeprefix("\n").removesuffix("\n")


def cdata(value: str) -> str:
    wrapped = value.startswith("<![CDATA[") and value.endswith("]]>")
    return value.removeprefix("<![CDATA[").removesuffix("]]>") if wrapped else value


def _value(text: str, stated: str | None, types: Types) -> Any:
    if stated is None:
        return typed(text, types)
    return text if stated in ("true", "string") else JSON.decode(text)
