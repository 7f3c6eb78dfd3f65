"""Turns a conversation into a prompt, together with what is needed to read the reply and to find its end."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.requests import Conversation
from exo_jupyter.text.chat_messages import ChatMessages, Json
from exo_jupyter.text.parsing.reply_format import ReplyFormat, ReplyState
from exo_jupyter.text.parsing.reply_reader import OfferedTool
from exo_jupyter.text.prompting.dsml import Dsml
from exo_jupyter.text.prompting.special_tokens import SpecialTokenEscaper, markers_of
from exo_jupyter.text.prompting.template import Template
from exo_jupyter.text.prompting.template_behavior import ANSWER, NEXT, QUESTION, TOOL, round_of_calls
from exo_jupyter.text.prompting.template_options import TemplateOptions
from exo_jupyter.text.reasoning_formats import ReasoningFormat
from exo_jupyter.text.tools.formats import ToolFormat

_LIKE_A_MARKER = re.compile(r"\s*(<[^<>\s|_]*[|_][^<>\s]*>)")


class ChatFormat(Protocol):
    """Writes messages as one model's prompt: by its template, or by code where it has none."""

    @property
    def reasoning_format(self) -> ReasoningFormat | None: ...

    @property
    def calls(self) -> ToolFormat: ...

    @property
    def thinks(self) -> bool: ...

    def reads(self, variable: str) -> bool:
        """Whether a template option of this name can change the prompt."""

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json],
        options: TemplateOptions,
        *,
        opens_turn: bool = True,
    ) -> str:
        """The prompt: with `opens_turn`, up to where the assistant's turn begins.

        Raises RequestError rather than leave anything out.
        """


@dataclass(frozen=True)
class PromptedTurn:
    """The assistant's turn that a prompt leads up to."""

    prompt: str  # with a SEAM in each marker that a message only quotes
    reasoning_format: ReasoningFormat | None
    place: ReplyState  # where in the turn the prompt ends
    may_think: bool  # from "start"
    tools: Sequence[Json]
    calls: ToolFormat | None  # None if the reply is not read for calls
    is_continued: bool = False

    @property
    def ends(self) -> tuple[str, ...]:
        return (
            *(self.reasoning_format.ends if self.reasoning_format else ()),
            *(self.calls.ends if self.calls else ()),
        )

    def reply_format(self, salt: str = "") -> ReplyFormat:
        functions = [tool["function"] for tool in self.tools] if self.calls else []
        return ReplyFormat(
            self.reasoning_format.think if self.reasoning_format else None,
            (self.calls.name, self.calls.open, self.calls.close) if self.calls else None,
            self.place,
            self.is_continued,
            tuple(
                OfferedTool(f["name"], json.dumps(f["parameters"]), bool(f.get("strict"))) for f in functions
            ),
            hashlib.sha256(salt.encode(errors="replace")).digest(),
        )


def choose_chat_format(tokenizer: Any, model_type: str, vocabulary: Container[str]) -> ChatFormat | None:
    """The model's format, or None if it cannot take messages. Its name plays no part."""
    if "deepseek_v32" in (model_type, tokenizer.init_kwargs.get("chat_template_type")):
        return Dsml()
    has_own_code = not type(tokenizer).apply_chat_template.__module__.startswith("transformers.")
    return Template(tokenizer, model_type, vocabulary) if tokenizer.chat_template or has_own_code else None


def markers_in(chat_format: ChatFormat, tokenizer: Any) -> list[str]:
    return markers_of(tokenizer, " ".join([str(tokenizer.chat_template), *own_markers(chat_format)]))


def escaper_of(chat_format: ChatFormat, markers: Collection[str]) -> SpecialTokenEscaper:
    tags = chat_format.reasoning_format
    has_headers = tags and tags.route  # there, the assistant's markers end a whole message
    return SpecialTokenEscaper(markers, own=() if has_headers else own_markers(chat_format))


def own_markers(chat_format: ChatFormat) -> list[str]:
    tags, calls = chat_format.reasoning_format, chat_format.calls
    return [calls.open, calls.close, *((tags.think, tags.close) if tags else ())]


def transcript(chat_format: ChatFormat, escaper: SpecialTokenEscaper, conversation: Conversation) -> str:
    """The text of a conversation that is only read. No further turn is opened after the assistant's."""
    history = ChatMessages.of(conversation)
    if history.unfinished or history.messages[-1]["role"] != "assistant":
        return open_turn(chat_format, escaper, conversation).prompt
    options = TemplateOptions.of(conversation, escaper, chat_format.reads)
    return chat_format.render(*_quoted(history, escaper), options, opens_turn=False)


def open_turn(
    chat_format: ChatFormat, escaper: SpecialTokenEscaper, conversation: Conversation
) -> PromptedTurn:
    history, tags = ChatMessages.of(conversation), chat_format.reasoning_format
    options = TemplateOptions.of(conversation, escaper, chat_format.reads)
    prompt = chat_format.render(*_quoted(history, escaper), options)
    place = _place(prompt, tags)
    closed = tags is not None and prompt.rstrip().endswith(tags.close)
    may_think = chat_format.thinks and options.thinking is not False and not closed
    begun = ""
    if history.unfinished:
        begun, place = _begun(escaper.message(history.unfinished), tags, place, may_think)
    calls = chat_format.calls if history.tools and conversation.may_call else None
    return PromptedTurn(prompt + begun, tags, place, may_think, history.tools, calls, bool(begun))


def _quoted(history: ChatMessages, escaper: SpecialTokenEscaper) -> tuple[list[Json], list[Json]]:
    return list(map(escaper.message, history.messages)), escaper.data(history.described_tools)


def _place(prompt: str, tags: ReasoningFormat | None) -> ReplyState:
    if tags and prompt.rstrip().endswith(tags.think):
        return "reasoning"
    return "text" if tags and tags.answer and prompt.endswith(tags.answer) else "start"


def _begun(
    message: Json, tags: ReasoningFormat | None, place: ReplyState, may_think: bool
) -> tuple[str, ReplyState]:
    """The text of an unfinished turn, and where it ends: in the reasoning, unless there is content."""
    reasoning, content = message.get("reasoning_content", ""), message["content"]
    if reasoning and not (tags and may_think):
        raise RequestError("Reasoning cannot be continued, since the model is not thinking. Leave it out.")
    if not tags or place == "text":
        return content, "text" if content else place
    text = ""
    if reasoning or place == "reasoning":
        text, place = ("" if place == "reasoning" else tags.think) + reasoning, "reasoning"
    if not content:
        return text, place
    closing = tags.close + tags.restart if place == "reasoning" else ""
    return text + closing + tags.answer + content, "text"


@dataclass(frozen=True)
class EndMarkers:
    """The markers that close an answer and a turn of calls. Each is empty if the template has none.

    Configs do not always list them.
    """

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
        prompt = chat_format.render([QUESTION, *rest], tools, TemplateOptions())
        return prompt.rpartition(QUESTION["content"])[2]
    except RequestError:
        return ""
