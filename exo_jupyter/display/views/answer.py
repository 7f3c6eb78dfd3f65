"""Views of a model's answer, whole or in part, of its tool calls, and of a whole conversation."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from exo_jupyter.client.chat.history import Entry, History
from exo_jupyter.client.chat.truncation import left_out_note
from exo_jupyter.client.reply import Reply
from exo_jupyter.client.tools.calls import ToolCall
from exo_jupyter.display.markup.direction import START, by_direction, directed, direction_of
from exo_jupyter.display.markup.elements import (
    BAD,
    BUSY,
    PREFORMATTED,
    WARNING,
    View,
    alert,
    bar,
    block,
    escape,
    escape_code,
    folded,
    framed,
    joined,
    mark,
    muted,
    note,
    printable,
    remark,
    stacked,
    text_bar,
)
from exo_jupyter.protocol.llm.requests import Prefilled
from exo_jupyter.protocol.units import counted

ENDINGS: dict[str | None, str] = {
    "stop": "",
    "tool_calls": "",
    "length": "cut off at the token limit",
    "cancelled": "cancelled",
    None: "failed",
}
_TAIL = 80  # characters of the reasoning that show while it is folded
_SHORT = 300  # characters; more is folded
_RULE = "margin:4px 0;padding-{0}:10px;border-{0}:2px solid rgba(128,128,128,0.4)"
_CODE = "padding:0;white-space:pre-wrap;background-color:transparent"
_SMALL_WARNING = f"font-size:12px;{WARNING}"
_SPEECH = "margin-top:10px"
_BUBBLE = "padding:6px 10px;border-radius:6px;background-color:rgba(128,128,128,0.12)"


@dataclass(frozen=True)
class Presentation:
    caption: str = ""  # opens the footer
    raw: bool = False  # a continuation is not Markdown, and its spaces matter
    notices: Sequence[str] = ()
    is_json: bool = False


@dataclass(frozen=True)
class ShownAnswer:
    text: str
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()
    is_live: bool = False


def reply_view(reply: Reply, presentation: Presentation | None = None) -> View:
    style = presentation or Presentation(is_json=is_json(reply))
    if reply.parse_error:
        style = replace(style, notices=[*style.notices, reply.parse_error])
    return answer_view(ShownAnswer(reply.text, reply.reasoning, reply.tool_calls), summary(reply), style)


def is_json(reply: Reply) -> bool:
    return reply.parsed is not None or bool(reply.parse_error)


def answer_view(answer: ShownAnswer, state: str, presentation: Presentation) -> View:
    body, notices = body_view(answer, presentation), presentation.notices
    alerts = "".join(alert(notice, _SMALL_WARNING).html for notice in notices)
    return View(
        block(f"{body.html}{alerts}{note(joined(presentation.caption, state))}"),
        printable("\n\n".join([body.text, *notices])),
    )


def body_view(answer: ShownAnswer, presentation: Presentation) -> View:
    calls = stacked(map(call_view, answer.calls))
    html = f"{_reasoning(answer)}<div>{_text(answer.text, presentation)}</div>{calls.html}"
    return View(html, "\n".join(filter(None, [answer.text, calls.text])))


def thinking_line(reasoning: str) -> str:
    """The newest words of the reasoning, for the line that stays visible when a redrawn output folds up."""
    return f"Thinking… {_newest_words(reasoning)}"


def _newest_words(reasoning: str) -> str:
    words = reasoning[-_TAIL:].split()
    if len(reasoning) > _TAIL and words and len(words[0]) < _TAIL // 4:  # some scripts have no spaces
        del words[0]  # it may be cut
    return " ".join(words)


def _reasoning(answer: ShownAnswer) -> str:
    if not answer.reasoning.strip():
        return ""
    is_thinking = answer.is_live and not answer.text and not answer.calls
    title, newest = ("Thinking…", _newest_words(answer.reasoning)) if is_thinking else ("Reasoning", "")
    rule = _RULE.format(START[direction_of(answer.reasoning)])
    quoted = f'<div style="{rule}">{verbatim(answer.reasoning.strip())}</div>'
    return f'<div style="margin-bottom:6px;opacity:0.7">{folded(title, quoted, newest)}</div>'


def _text(text: str, presentation: Presentation) -> str:
    from exo_jupyter.display.markup import markdown  # slow to import, and a script never needs it

    if presentation.is_json:
        return f'<pre style="{PREFORMATTED}">{markdown.highlight(text, "json")}</pre>'
    return verbatim(text) if presentation.raw else markdown.render(text)


def prefill_view(progress: Prefilled) -> View:
    words = f"Reading the prompt: {progress.done:,} of {progress.total:,} tokens"
    return View(
        block(bar(progress.done, progress.total) + muted(words)),
        f"{text_bar(progress.done, progress.total)} {words}",
    )


def pace(tokens: int, tokens_per_second: float) -> str:
    speed = f"{tokens_per_second:,.{0 if tokens_per_second >= 10 else 1}f} tokens/s"
    return joined(counted(tokens, "token"), speed if tokens_per_second else "")


def summary(reply: Reply) -> str:
    return joined(pace(len(reply.tokens), reply.stats.generation_tps), ENDINGS[reply.finish_reason])


def verbatim(text: str) -> str:
    """`text` with its own spaces and line breaks. Each line runs in its own direction."""
    blocks = by_direction(re.findall(r".*\n|.+", text), str)
    return "".join(directed(escape("".join(lines)), way, "white-space:pre-wrap") for way, lines in blocks)


def call_source(call: ToolCall) -> str:
    """A call as Python would spell it or, if it could not be read, as the model wrote it."""
    arguments = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in call.arguments.items())
    return call.raw.strip() if call.error else f"{call.name}({', '.join(arguments)})"


def call_view(call: ToolCall) -> View:
    source = call_source(call)
    return _line("✕", BAD, f"{source}\n{call.error}") if call.error else _line("→", BUSY, source)


def result_view(content: str, failed: bool) -> View:
    return _line("←", BAD if failed else BUSY, content)


def _line(sign: str, style: str, text: str) -> View:
    head = "\n".join(text[:_SHORT].split("\n")[:4])
    html = _code(head)
    if head != text:
        html = _code(f"{head}…") + folded(f"All {counted(len(text), 'character')}", _code(text))
    gutter = f'<div style="float:left">{mark(sign, style)}</div>'
    return View(
        f'<div style="margin-top:2px">{gutter}<div style="margin-left:20px">{html}</div></div>',
        f"{sign} {text}",
    )


def _code(text: str) -> str:
    return f'<code style="{_CODE}">{escape_code(text) or " "}</code>'


def transcript_view(history: History, model: str) -> View:
    roles = ["", *(entry.role for entry in history.entries)]
    parts = [entry_view(entry, before) for entry, before in zip(history.entries, roles, strict=False)]
    if history.left_out:
        parts.insert(history.starts[history.left_out], left_out_view(history))
    return framed([transcript_title(history, model), *parts, transcript_hint(history)])


def transcript_title(history: History, model: str) -> View:
    turns = counted(len(history.starts), "turn")
    return View(f"<div><b>Chat</b> {muted(f'· {joined(model, turns)}')}</div>", joined("Chat", model, turns))


def left_out_view(history: History) -> View:
    return alert(left_out_note(history) if history.left_out else "", _SMALL_WARNING)


def entry_view(entry: Entry, before: str) -> View:
    """One message of a transcript. `before` is the role of the one that it follows."""
    content = entry.message["content"]
    if entry.role == "tool":
        result = result_view(content, failed=bool(entry.ending))
        return View(f'<div style="padding:0 10px">{result.html}</div>', result.text)
    if entry.role != "assistant":
        html = f'<div style="{_SPEECH};{_BUBBLE}">{_label(entry.role)}{verbatim(content)}</div>'
        return View(html, f"\n{entry.role}: {content}")
    answer = ShownAnswer(content, entry.message.get("reasoning_content", ""), entry.calls)
    body = body_view(answer, Presentation(is_json=bool(entry.reply and is_json(entry.reply))))
    ending = ENDINGS.get(entry.ending, entry.ending) if entry.ending else ""
    label = "" if before == "tool" else _label("assistant")
    return View(
        f'<div style="{_SPEECH};padding:0 10px">{label}{body.html}{ending and note(ending)}</div>',
        f"assistant: {body.text}{ending and f' [{ending}]'}",
    )


def _label(role: str) -> str:
    return f'<div style="font-size:12px;opacity:0.7">{escape(role.capitalize())}</div>'


def transcript_hint(history: History) -> View:
    if history.pending:
        return remark(f"{counted(len(history.pending), 'call')} in `chat.pending` without a result.")
    return remark("" if history.starts else 'Begin with `chat.send("Hello")`.')
