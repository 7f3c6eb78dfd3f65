"""Finds out what a template does with messages, by rendering made-up histories and reading them back."""

import re
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from exo_jupyter.text.chat_messages import Json
from exo_jupyter.text.parsing.splitter import Splitter, states_of
from exo_jupyter.text.prompting.rewriting import calls_as_text, with_parts, with_string_arguments
from exo_jupyter.text.reasoning_formats import ReasoningFormat
from exo_jupyter.text.tools.formats import FORMATS, GRANITE, HERMES, PYTHONIC, SMOLLM2, ToolFormat
from exo_jupyter.text.tools.plain import read_json
from exo_jupyter.text.tools.values import ParsedCall

Attempt = Callable[[Sequence[Json], Sequence[Json]], str]  # messages and tools; empty if it fails

QUESTION = {"role": "user", "content": "trial-question"}
_SYSTEM = {"role": "system", "content": "trial-system"}
ANSWER = {"role": "assistant", "content": "trial-answer"}
NEXT = {"role": "user", "content": "trial-next"}
_PARAMETERS = {"parameter_name": {"type": "string", "description": "A text."}}
TOOL = {
    "type": "function",
    "function": {
        "name": "tool_name",
        "description": "trial-tool",
        "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["parameter_name"]},
    },
}
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_TAGGED_JSON = re.compile(rf"({_TAG})\s*\[?\s*\{{[^<>]*\}}\s*\]?\s*({_TAG})?")


@dataclass(frozen=True)
class TemplateBehavior:
    """What a template does by itself. The rest has to be written into the messages."""

    calls: ToolFormat
    example: str  # of a call
    lists_tools: bool
    writes_calls: bool
    shows_results: bool
    has_system: bool
    shows_plain_turns: bool  # where user and assistant take turns
    wants_strings: bool = False  # for arguments
    takes_parallel_calls: bool = True
    needs_system: bool = False  # it lists tools only within a system message


def find_behavior(
    attempt: Attempt, tags: ReasoningFormat | None, source: str, vocabulary: Container[str]
) -> TemplateBehavior:
    lists_alone, lists_in_system = (_lists_tools(attempt, each) for each in ([QUESTION], [_SYSTEM, QUESTION]))
    lists_tools, asked = lists_alone or lists_in_system, attempt([QUESTION], [TOOL])
    plain = attempt([QUESTION, ANSWER, NEXT], [])
    behavior = partial(
        TemplateBehavior,
        lists_tools=lists_tools,
        has_system=_SYSTEM["content"] in attempt([_SYSTEM, QUESTION], []),
        shows_plain_turns=all(each["content"] in plain for each in (QUESTION, ANSWER, NEXT)),
        needs_system=lists_in_system and not lists_alone,
    )
    keeping = []  # the spellings of arguments with which a call stays in the history
    for wants_strings in (False, True):
        one, two = (round_of_calls(count, wants_strings) for count in (1, 2))
        later = attempt([*one, ANSWER, NEXT], [TOOL])
        if not _shows(later, 1):
            continue
        own = partial(
            behavior,
            writes_calls=True,
            shows_results=True,
            wants_strings=wants_strings,
            takes_parallel_calls=_shows(attempt(two, [TOOL]), 2),
        )
        if found := _written_call(attempt(one, [TOOL]), asked, tags):
            return own(*found)
        keeping.append(own)
    calls = _for_any_template(tags, source, vocabulary)
    assert calls.write
    example = calls.write([_call(0)._asdict()])
    if lists_tools and keeping:  # the model has a format of its own, though we cannot read it
        return keeping[0](calls, example)
    history = list(calls_as_text(round_of_calls(1), calls.write))
    shows_results = lists_tools and _shows(attempt(history, [TOOL]), 1)
    return behavior(calls, example, writes_calls=False, shows_results=shows_results)


def roles_wanting_parts(attempt: Attempt) -> frozenset[str]:
    """The roles whose content the template reads only as a list of parts, as many for images do."""
    conversations = {
        "user": [QUESTION],
        "system": [_SYSTEM, QUESTION],
        "assistant": [QUESTION, ANSWER, NEXT],
        "tool": round_of_calls(1),
    }
    roles: set[str] = set()
    for role, messages in conversations.items():
        text = next(each["content"] for each in messages if each["role"] == role)
        tools = [TOOL] if role == "tool" else []
        as_text, as_parts = (attempt(with_parts(messages, each), tools) for each in (roles, {*roles, role}))
        if text not in as_text and text in as_parts:
            roles.add(role)
    return frozenset(roles | {"developer"} if "system" in roles else roles)


def _lists_tools(attempt: Attempt, messages: Sequence[Json]) -> bool:
    offered, plain = attempt(messages, [TOOL]), attempt(messages, [])
    return any(text in offered and text not in plain for text in ("trial-tool", "tool_name"))


def _for_any_template(tags: ReasoningFormat | None, source: str, vocabulary: Container[str]) -> ToolFormat:
    if PYTHONIC.open in vocabulary or PYTHONIC.open in source or "<|tool_list_start|>" in source:
        return PYTHONIC
    if GRANITE.open in source and "<|start_of_role|>" in source:
        return GRANITE
    is_smollm2 = "assistant named SmolLM," in source and not tags  # its successors think, and call otherwise
    return SMOLLM2 if is_smollm2 else HERMES


def _call(number: int) -> ParsedCall:
    return ParsedCall("tool_name", {"parameter_name": f"value {number + 1}"})


def round_of_calls(count: int, as_strings: bool = False) -> list[Json]:
    ids = [f"call{number:05}" for number in range(count)]
    calls = [{"id": id, "type": "function", "function": _call(n)._asdict()} for n, id in enumerate(ids)]
    results = [
        {"role": "tool", "tool_call_id": id, "name": "tool_name", "content": f"trial-result-{number}"}
        for number, id in enumerate(ids)
    ]
    messages: list[Json] = [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
    return with_string_arguments(messages) if as_strings else messages


def _shows(prompt: str, count: int) -> bool:
    return all(f"value {n + 1}" in prompt and f"trial-result-{n}" in prompt for n in range(count))


def _written_call(rendered: str, asked: str, tags: ReasoningFormat | None) -> tuple[ToolFormat, str] | None:
    """The format that reads back the call in `rendered`, and that call's text."""
    turn, opening = (text.rpartition(QUESTION["content"])[2] for text in (rendered, asked))
    turn = turn.partition("trial-result")[0]
    for form in (*FORMATS, *_tagged_json(turn, opening)):
        if form.reasoning_format in (None, tags):
            # Only a format without an opening marker needs to know where the model takes over.
            own = turn if form.open and not form.bare else turn.removeprefix(opening)
            if raw := _read_back(own, form):
                return form, raw
    return None


def _tagged_json(turn: str, opening: str) -> Iterator[ToolFormat]:
    """Formats to try, since many families write Hermes's JSON between tags of their own."""
    for first, last in _TAGGED_JSON.findall(turn):
        if first not in opening:
            first_name, last_name = (re.sub(r"(?i)start|begin|end|[\W_]", "", tag) for tag in (first, last))
            yield ToolFormat("JSON", first, last if last_name == first_name else "", read_json)


def _read_back(turn: str, form: ToolFormat) -> str | None:
    splitter = Splitter(
        states_of(form.reasoning_format, form), "start" if form.bare or not form.open else "text"
    )
    closed = [part.text for part in splitter.add(turn) + splitter.finish() if part.kind == "call"]
    # A call that ends with the turn is followed by the template's own markers.
    text = closed[0] if closed else "".join(splitter.unclosed)
    ends = ('"}', '"}}', '"}]', "</atem:function_calls>")
    for raw in (text, *(text[: text.find(end) + len(end)] for end in ends)):
        try:
            if form.read(raw, {}) == [_call(0)] and '\\"' not in raw:
                return raw.strip()
        except ValueError:
            continue
    return None
