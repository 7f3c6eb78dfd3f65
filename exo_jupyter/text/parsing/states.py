"""The states that a reply goes through, given how its model frames reasoning and writes calls."""

from exo_jupyter.text.parsing.reasoning_formats import HEADER_END, Frame, Route
from exo_jupyter.text.parsing.splitter import State
from exo_jupyter.text.tools.formats import Format


def states_of(frame: Frame | None, calls: Format | None, *, verbatim: bool = False) -> dict[str, State]:
    """A turn begins in "start". With `verbatim`, nothing is a marker once the answer has begun."""
    answer = "plain" if verbatim else "text"
    opening = dict.fromkeys(calls.openings, "call") if calls else {}
    first = opening | ({calls.bare: "call"} if calls and calls.bare else {})
    states = {"start": State("fork", first, answer), "text": State("text", opening), "plain": State("text")}
    if calls:
        states |= _call_states(calls)
    if frame and frame.route:
        states["start"] = State("header", {HEADER_END: answer}, route=_router(frame.route, calls, answer))
        states["reasoning"] = State("reasoning", {frame.close: "start"})
        states["text"] = State("text", opening | {frame.close: "start"})
    elif frame:
        first |= {frame.answer: answer} if frame.answer else {}
        # Reasoning can only come first, so that an answer is free to mention its marker.
        states["start"] = State("fork", first | {frame.think: "reasoning"}, answer)
        states["reasoning"] = State("reasoning", {frame.close: "thought"})
        states["thought"] = State("fork", first, answer)
        states["text"] = State("text", opening | dict.fromkeys(frame.trailers, "text"))
    return states


def _call_states(calls: Format) -> dict[str, State]:
    closing = {calls.close: "text" if calls.open else "start"} if calls.close else {}
    if not calls.has_json:
        return {"call": State("call", closing)}
    string = State("call", {'"': "call", '\\"': "string", "\\\\": "string"})
    return {"call": State("call", closing | {'"': "string"}), "string": string}


def _router(route: Route, calls: Format | None, answer: str) -> Route:
    states = {"text": answer, "reasoning": "reasoning"} | ({"call": "call"} if calls and calls.frame else {})
    return lambda header: states.get(route(header) or "")
