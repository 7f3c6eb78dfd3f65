"""Finds the markers with which a template closes the assistant's turn. Configs do not always list them."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.text.chat_messages import Json
from exo_jupyter.text.prompting.chat_format import ChatFormat, own_markers
from exo_jupyter.text.prompting.template_behavior import ANSWER, NEXT, QUESTION, TOOL, round_of_calls

_LIKE_A_MARKER = re.compile(r"\s*(<[^<>\s|_]*[|_][^<>\s]*>)")


@dataclass(frozen=True)
class EndMarkers:
    """The markers that close an answer and a turn of calls. Each is empty if the template has none."""

    answer: str = ""
    calls: str = ""
    spelt: str = ""  # one that the vocabulary lacks, so that the model writes it in several tokens


def find_end_markers(chat_format: ChatFormat, markers: Collection[str]) -> EndMarkers:
    """The first of the `markers` after the assistant's words that the model does not write within a turn."""
    tags, calls = chat_format.reasoning_format, chat_format.calls
    if tags and tags.ends:  # its template closes an earlier turn otherwise than the model does
        return EndMarkers()
    within, after_calls = _turn_with_calls(chat_format)
    within += " ".join(own_markers(chat_format))

    def first(text: str) -> str:
        found = [marker for marker in markers if marker in text and marker not in within]
        return min(found, key=lambda marker: (text.index(marker), -len(marker)), default="")

    answered = _after_question(chat_format, [ANSWER, NEXT], ())
    gap = answered.partition(ANSWER["content"])[2].partition(NEXT["content"])[0]
    spelt = found[1] if (found := _LIKE_A_MARKER.match(gap)) else ""
    return EndMarkers(
        first(gap),
        first(after_calls.partition(calls.close)[2] if calls.close else after_calls),
        "" if spelt in markers or spelt in within else spelt,
    )


def _turn_with_calls(chat_format: ChatFormat) -> tuple[str, str]:
    """A turn with reasoning, text and two calls: up to the last of its words, and from there to a result."""
    _, calling, *results = round_of_calls(2)
    calling |= ANSWER | {"reasoning_content": "trial-thought"}
    asked, whole = (_after_question(chat_format, rest, [TOOL]) for rest in ([], [calling, *results]))
    header = os.path.commonprefix([asked, whole])  # noqa: RUF071 (these are no paths)
    turn = whole.removeprefix(header).partition("trial-result")[0]
    end = max((found.end() for found in re.finditer(r"trial-answer|value \d", turn)), default=0)
    return (turn[:end], turn[end:]) if end else ("", "")


def _after_question(chat_format: ChatFormat, rest: Sequence[Json], tools: Sequence[Json]) -> str:
    try:
        return chat_format.render([QUESTION, *rest], tools, None).rpartition(QUESTION["content"])[2]
    except RequestError:
        return ""
