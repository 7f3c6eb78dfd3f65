"""Splits a model's output into text, reasoning and calls as it arrives, by a table of states.

`states_of` builds the table from the model's formats of reasoning and of calls.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from exo_jupyter.text.parsing.stop_strings import partial_match
from exo_jupyter.text.reasoning_formats import HEADER_END, ReasoningFormat, Route
from exo_jupyter.text.tools.formats import ToolFormat
from exo_jupyter.text.tools.tagged import CallTags

PADDING = 4  # up to this many line breaks on each side of a marker belong to the marker

Kind = Literal["text", "reasoning", "call"]


class OutputPart(NamedTuple):
    kind: Kind  # a call comes whole, with its markers
    text: str


@dataclass(frozen=True)
class SplitterState:
    """What the output means until one of the markers in `exits` leads to another state.

    A "fork" looks only at what comes next, and otherwise gives way to `otherwise`. A "header" is read
    whole, and `route` names the state that it leads to; if that gives None, the header was only text.
    A state that `lapses` gives way to that other state at anything but white space.
    """

    kind: Kind | Literal["fork", "header"]
    exits: Mapping[str, str] = field(default_factory=dict)
    otherwise: str = "text"
    route: Callable[[str], str | None] | None = None
    lapses: str = ""

    @property
    def is_buffered(self) -> bool:
        return self.kind in ("call", "header")

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        markers = "|".join(map(re.escape, sorted(self.exits, key=len, reverse=True))) or "(?!)"
        space = "[ \n]" if self.kind == "fork" else "\n"
        return re.compile(f"{space}{{0,{0 if self.is_buffered else PADDING}}}({markers})")

    def undecided(self, text: str, at: int) -> int:
        """From where on `text[at:]` could still turn out to be a marker."""
        if self.kind == "fork":
            start = _past(text, at, " \n", PADDING)
            waiting = any(len(text) - start < len(m) and m.startswith(text[start:]) for m in self.exits)
            return at if waiting else len(text)
        start = min((partial_match(text, marker, at) for marker in self.exits), default=len(text))
        if self.is_buffered or not self.exits:
            return start
        before = text[max(at, start - PADDING) : start]
        return start - len(before) + len(before.rstrip("\n"))


class Splitter:
    """Follows one reply through the states, and yields its parts.

    The parts do not depend on how the output is cut, and each character is looked at a few times at most.

    Only markers and their padding are left out. Text or reasoning that goes on after a marker does so on a
    new line.

    Attributes:
        pending: The last few characters, which may begin a marker.
        unclosed: The pieces of the call or header that is being written. Each one has a new list.
    """

    def __init__(
        self, states: Mapping[str, SplitterState], first: str, *, after_marker: bool = False
    ) -> None:
        self._states = states
        self._state = states[first]
        self._padding = PADDING if after_marker else 0
        self._begun: set[str] = set()
        self._interrupted: set[str] = set()
        self.pending = ""
        self.unclosed: list[str] = []

    @property
    def kind(self) -> str:
        return self._state.kind

    def add(self, piece: str) -> list[OutputPart]:
        return [part for part in self._split(self.pending + piece, final=False) if part.text]

    def finish(self) -> list[OutputPart]:
        """Ends the output. What `unclosed` holds afterwards was never closed."""
        return [part for part in self._split(self.pending, final=True) if part.text]

    def held(self) -> OutputPart:
        """What `pending` would add to the text or the reasoning if the output ended here."""
        kind: Kind = "reasoning" if self.kind == "reasoning" else "text"
        if self._state.is_buffered or not self.pending:
            return OutputPart(kind, "")
        return OutputPart(kind, "\n" * (kind in self._interrupted) + self.pending)

    def _split(self, text: str, final: bool) -> Iterator[OutputPart]:
        at = 0
        while True:
            state, start = self._state, at
            at = _past(text, at, "\n", self._padding)
            self._padding = 0 if at < len(text) else self._padding - (at - start)
            undecided = len(text) if final else state.undecided(text, at)
            found = (state.pattern.match if state.kind == "fork" else state.pattern.search)(text, at)
            if state.lapses and text[at : min(found.start() if found else undecided, undecided)].strip():
                self._state = self._states[state.lapses]
            elif found and found.start() < undecided:
                yield self._take(text[at : found.start()])
                yield self._cross(found[1], found[0])
                at = found.end()
            elif state.kind == "fork" and at < undecided:
                self._state = self._states[state.otherwise]
            else:
                yield self._take(text[at:undecided])
                self.pending = text[undecided:]
                return

    def _take(self, text: str) -> OutputPart:
        if not text:
            return OutputPart("text", "")
        if self._state.is_buffered:
            self.unclosed.append(text)
            return OutputPart("text", "")
        return self._say("reasoning" if self.kind == "reasoning" else "text", text)

    def _say(self, kind: Kind, text: str) -> OutputPart:
        text = "\n" * (kind in self._interrupted) + text
        self._interrupted.discard(kind)
        self._begun.add(kind)
        return OutputPart(kind, text)

    def _cross(self, marker: str, padded: str) -> OutputPart:
        old = self._state
        name = old.route("".join(self.unclosed)) if old.route else old.exits[marker]
        new = self._state = self._states[name or old.otherwise]
        self._padding = 0 if new.is_buffered or not name else PADDING
        if new.kind == "call":
            self._interrupted |= self._begun
            self.unclosed.append(padded)
            return OutputPart("text", "")
        whole, self.unclosed = "".join(self.unclosed) + marker, []
        if not name:
            return self._say("text", whole)
        self._interrupted |= self._begun
        return OutputPart("call", whole if old.kind == "call" else "")


def _past(text: str, at: int, characters: str, most: int) -> int:
    ahead = text[at : at + most]
    return at + len(ahead) - len(ahead.lstrip(characters))


def states_of(
    tags: ReasoningFormat | None, calls: ToolFormat | None, *, verbatim: bool = False
) -> dict[str, SplitterState]:
    """The splitter's table.

    A turn begins in "start". With `verbatim`, nothing is a marker once the answer has begun.
    """
    answer = "plain" if verbatim else "text"
    opening = dict.fromkeys(calls.openings, "call") if calls else {}
    first = opening | ({calls.bare: "call"} if calls and calls.bare else {})
    states = {
        "start": SplitterState("fork", first, answer),
        "text": SplitterState("text", opening),
        "plain": SplitterState("text"),
    }
    if calls:
        states |= _call_states(calls)
    if tags and tags.route:
        states["start"] = SplitterState(
            "header", {HEADER_END: answer}, route=_router(tags.route, calls, answer)
        )
        states["reasoning"] = SplitterState("reasoning", {tags.close: "start"})
        states["text"] = SplitterState("text", opening | {tags.close: "start"})
    elif tags:
        first |= {tags.answer: answer} if tags.answer else {}
        # Reasoning can only come first, so that an answer is free to mention its marker.
        states["start"] = SplitterState("fork", first | {tags.think: "reasoning"}, answer)
        states["reasoning"] = SplitterState("reasoning", {tags.close: "thought"})
        states["thought"] = SplitterState("fork", first, answer)
        states["text"] = SplitterState("text", opening | dict.fromkeys(tags.trailers, "text"))
    return states


def _call_states(calls: ToolFormat) -> dict[str, SplitterState]:
    """The states inside a call, which tell its closing marker from the same characters in an argument."""
    if not calls.close:
        return {"call": SplitterState("call")}
    closing = {calls.close: "text" if calls.open else "start"}
    states = {
        quote: SplitterState("call", {quote: "call", f"\\{quote}": quote, "\\\\": quote})
        for quote in calls.quotes
    }
    if calls.raw_quote:
        states[calls.raw_quote] = SplitterState("call", {calls.raw_quote: "call"})
    exits = closing | {quote: quote for quote in states}
    if calls.tags:
        exits[calls.tags.argument_start] = "value"
        states |= _value_states(calls, calls.tags, closing)
    return states | {"call": SplitterState("call", exits)}


def _value_states(calls: ToolFormat, tags: CallTags, closing: dict[str, str]) -> dict[str, SplitterState]:
    """A value is over only if the call goes on after its closing tag. It may also quote a whole call."""
    start, end = tags.argument_start, tags.argument_end
    going_on = closing | {start: "value"} | ({tags.call_end: "call"} if tags.call_end else {})
    return {
        "value": SplitterState("call", {end: "after value"} | dict.fromkeys(calls.openings, "mention")),
        "after value": SplitterState("call", going_on, lapses="value"),
        "mention": SplitterState("call", {end: "after value", calls.close: "value", start: "quoted call"}),
        "quoted call": SplitterState("call", {calls.close: "value"}),
    }


def _router(route: Route, calls: ToolFormat | None, answer: str) -> Route:
    states = {"text": answer, "reasoning": "reasoning"} | (
        {"call": "call"} if calls and calls.reasoning_format else {}
    )
    return lambda header: states.get(route(header) or "")
