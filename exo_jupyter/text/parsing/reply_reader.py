"""Reads a reply as it arrives: reasoning, text up to a stop string, and calls."""

import hashlib
import json
from collections.abc import Iterable, Sequence

from exo_jupyter.config.chat_messages import MAX_CHARACTERS, json_text
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.requests import CalledTool, Emitted
from exo_jupyter.protocol.wire import Record
from exo_jupyter.text.parsing.drafted_calls import DraftedCalls
from exo_jupyter.text.parsing.splitter import OutputPart, Splitter, SplitterState
from exo_jupyter.text.parsing.stop_strings import StopStrings
from exo_jupyter.text.tools.formats import ToolFormat
from exo_jupyter.text.tools.parameters import Parameters
from exo_jupyter.text.tools.values import ParsedCall


class OfferedTool(Record, frozen=True):
    name: str
    parameters: str  # JSON, which is read only if the tool is called
    strict: bool


class CallReader:
    """Reads one reply's tool calls. Their ids follow from `salt` and their order, so a replay repeats them.

    Markers with no call between them are text or, if `meant`, an error.

    Attributes:
        strict: The schemas of the tools whose calls the caller still has to check, by name.
    """

    def __init__(
        self, form: ToolFormat, tools: Sequence[OfferedTool], salt: bytes, meant: bool = False
    ) -> None:
        self._meant = meant
        self.format = form
        self._signatures = {tool.name: Parameters(tool.parameters) for tool in tools}
        self.strict = {tool.name: tool.parameters for tool in tools if tool.strict}
        self._salt = salt
        self.count = 0

    def read(self, raw: str) -> list[CalledTool]:
        try:
            calls = self.format.read(raw, self._signatures)
            if self._meant and not calls:
                raise ValueError("it names no tool")
            # JSON can spell what no message can carry: NaN, half of a surrogate pair, endless nesting.
            json_text("it", calls, MAX_CHARACTERS)
        except (ValueError, TypeError, RecursionError, RequestError) as error:
            problem = str(error).rstrip(".").encode(errors="replace").decode()
            return [self._made(ParsedCall("", {}), raw, f"The call cannot be read: {problem}.")]
        return [self._made(call, raw, self._objection(call)) for call in calls]

    def is_readable(self, raw: str) -> bool:
        try:
            return bool(self.format.read(raw, self._signatures))
        except (ValueError, TypeError, RecursionError):
            return False

    def _objection(self, call: ParsedCall) -> str:
        if call.name in self._signatures:
            return ""
        return f"There is no tool {call.name!r}. The tools are: {', '.join(self._signatures)}."

    def _made(self, call: ParsedCall, raw: str, error: str) -> CalledTool:
        self.count += 1
        name = hashlib.sha256(self._salt + str(self.count).encode()).hexdigest()[:24]
        arguments = json.dumps({} if error else call.arguments, ensure_ascii=False)
        return CalledTool(f"call_{name}", call.name, arguments, raw, error)


class ReplyReader:
    """Sorts a reply's pieces into text, reasoning and calls. Without a `splitter`, all is text."""

    def __init__(
        self, stops: Sequence[str] = (), splitter: Splitter | None = None, calls: CallReader | None = None
    ) -> None:
        self._stops = StopStrings(stops)
        self._splitter = splitter or Splitter({"text": SplitterState("text")}, "text")
        self._calls = calls
        self._drafts = DraftedCalls(calls.format) if calls and calls.format.openings else None
        self._unclosed = self._splitter.unclosed
        self._told = self._told_length = 0  # of the unclosed call: pieces, and their characters

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    @property
    def strict_tools(self) -> dict[str, str]:
        return self._calls.strict if self._calls else {}

    @property
    def has_calls(self) -> bool:
        return bool(self._calls and self._calls.count)

    @property
    def is_calling(self) -> bool:
        """Whether a call has been begun."""
        return self.has_calls or self._splitter.kind == "call"

    def add(self, piece: str) -> Emitted:
        """What `piece` adds to the reply, and what is now held back."""
        text, reasoning, calls = self._gather(self._without_drafts(self._splitter.add(piece)))
        if self.stopped:
            return Emitted(text, reasoning=reasoning, calls=calls)
        kind, held = self._splitter.held()
        unclosed, unclosed_at = self._unclosed_news()
        return Emitted(
            text,
            held=self._stops.held + (held if kind == "text" else ""),
            reasoning=reasoning,
            calls=calls,
            held_reasoning="" if kind == "text" else held,
            unclosed=unclosed,
            unclosed_at=unclosed_at,
            unclosed_is_reasoning=kind == "reasoning" and bool(unclosed or unclosed_at),
        )

    def finish(self, piece: str = "", *, cut: bool) -> Emitted:
        """Ends the reply. If the model was `cut` short, an open call is only text: it may lack arguments."""
        parts = self._without_drafts(self._splitter.add(piece) + self._splitter.finish())
        if self._drafts and self._calls:
            rest = self._drafts
            parts += (
                [OutputPart("reasoning", rest.release())] if cut else rest.end_turn(self._calls.is_readable)
            )
        unclosed = "".join(self._splitter.unclosed)
        if unclosed and not cut:
            parts.append(OutputPart("call" if self._splitter.kind == "call" else "text", unclosed))
        text, reasoning, calls = self._gather(parts)
        text += self._stops.flush() + (unclosed if cut and not self.stopped else "")
        return Emitted(text, reasoning=reasoning, calls=calls)

    def _without_drafts(self, parts: list[OutputPart]) -> list[OutputPart]:
        """`parts` without the calls that open reasoning ends with."""
        if not self._drafts:
            return parts
        reasoning = "".join(self._drafts.add(text) for kind, text in parts if kind == "reasoning")
        if self._splitter.kind != "reasoning":
            reasoning += self._drafts.release()
        return [OutputPart("reasoning", reasoning), *(part for part in parts if part.kind != "reasoning")]

    def _gather(self, parts: Iterable[OutputPart]) -> tuple[str, str, tuple[CalledTool, ...]]:
        text, reasoning, calls = [], [], []
        for kind, content in parts:
            if self.stopped:
                break
            if kind == "reasoning":
                reasoning.append(content)
            elif kind == "call" and self._calls and (found := self._calls.read(content.lstrip())):
                calls += found
            else:
                text.append(self._stops.add(content))
        return "".join(text), "".join(reasoning), tuple(calls)

    def _unclosed_news(self) -> tuple[str, int]:
        splitter = self._splitter
        if splitter.kind in ("call", "header"):
            pieces, pending = splitter.unclosed, splitter.pending
        elif splitter.kind == "reasoning" and self._drafts:
            pieces, pending = self._drafts.held, ""
        else:
            return "", 0
        if pieces is not self._unclosed:
            self._unclosed, self._told, self._told_length = pieces, 0, 0
        new, at = "".join(self._unclosed[self._told :]), self._told_length
        self._told, self._told_length = len(self._unclosed), at + len(new)
        return new + pending, at
