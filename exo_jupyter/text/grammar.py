"""The grammar, in llguidance's Lark, of a reply whose answer follows a JSON Schema."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.text.dialect import Turn
from exo_jupyter.text.frames import Frame

# Given free whitespace, a small model may never end. These replace any that a schema brings along.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_BREAKS = r"/\n{1,2}/?"


def grammar_of(schema: str, turn: Turn | None, specials: Mapping[str, int]) -> str:
    """Reasoning is free. With tools, a call may replace the answer.

    `turn` is None for a raw prompt. `specials` are the tokens that a grammar can name only by their ids.
    """
    rules = {"json": f"%json {json.dumps(json.loads(schema) | {'x-guidance': _OPTIONS})}"}
    rules |= _turn_rules(turn, _Spelling(specials)) if turn else {"start": '" "? json'}
    return "\n".join(f"{name}: {body}" for name, body in rules.items())


@dataclass(frozen=True)
class _Spelling:
    specials: Mapping[str, int]

    def __call__(self, marker: str) -> str:
        inside = sorted(self.within(marker), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, inside))})", marker) if inside else [marker]
        return " ".join(f"<[{self.specials[p]}]>" if p in inside else json.dumps(p) for p in parts if p)

    def within(self, marker: str) -> list[str]:
        return [token for token in self.specials if token in marker]


def _turn_rules(turn: Turn, spell: _Spelling) -> dict[str, str]:
    if turn.place == "text" and turn.is_continued:
        raise RequestError("An answer that has begun cannot be held to a schema. Leave out one of the two.")
    frame = turn.frame
    lead = spell(frame.answer) if frame and turn.place != "text" else ""
    calls = (f"{spell(opening)} /(?s:.*)/" for opening in _call_openings(turn))  # a token may reach beyond it
    rules = {"answer": " | ".join([f"{lead} json", *calls])}
    if not frame or turn.place == "text" or (turn.place == "start" and not turn.may_think):
        return rules | {"start": "answer"}
    thought = f"thought {spell(frame.restart) or _BREAKS}"
    start = thought if turn.place == "reasoning" else f"({spell(frame.think)} {thought})?"
    return rules | _thought_rules(frame, spell) | {"start": f"{start} answer"}


def _thought_rules(frame: Frame, spell: _Spelling) -> dict[str, str]:
    """Replies are read as text, so the closing marker must not be spelt out of other tokens unnoticed."""
    if not spell.within(frame.close):
        return {"thought[lazy]": f"/(?s:.*)/ {spell(frame.close)}"}
    return {
        "thought": f"FREE? {spell(frame.close)}",
        "FREE": f"/(?s:.+)/ & ~(/(?s:.*)/ {json.dumps(frame.close)} /(?s:.*)/)",
    }


def _call_openings(turn: Turn) -> list[str]:
    if not (calls := turn.calls):
        return []
    if calls.bare or (turn.frame and turn.frame.trailers) or (not calls.open and turn.place == "text"):
        raise RequestError(
            f"With this model's format ({calls.name}), a call begins like an answer, so tools and a schema "
            "cannot go together. Let it use the tools first, then ask again with the schema alone."
        )
    if calls.frame and calls.frame.call:
        return [calls.frame.call.format(name=tool["function"]["name"]) for tool in turn.tools]
    return calls.openings
