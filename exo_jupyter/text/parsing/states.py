"""Builds the states that a reply goes through, from its model's formats of reasoning and of calls."""

from exo_jupyter.text.parsing.splitter import SplitterState
from exo_jupyter.text.reasoning_formats import HEADER_END, ReasoningFormat, Route
from exo_jupyter.text.tools.formats import ToolFormat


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
    closing = {calls.close: "text" if calls.open else "start"} if calls.close else {}
    if not calls.has_json:
        return {"call": SplitterState("call", closing)}
    string = SplitterState("call", {'"': "call", '\\"': "string", "\\\\": "string"})
    return {"call": SplitterState("call", closing | {'"': "string"}), "string": string}


def _router(route: Route, calls: ToolFormat | None, answer: str) -> Route:
    states = {"text": answer, "reasoning": "reasoning"} | (
        {"call": "call"} if calls and calls.reasoning_format else {}
    )
    return lambda header: states.get(route(header) or "")
