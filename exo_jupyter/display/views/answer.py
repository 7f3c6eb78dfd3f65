"""Views of a model's answer, whole or in part, with its tool calls and their results."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from exo_jupyter.client.reply import Reply
from exo_jupyter.client.tools.calls import ToolCall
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
    joined,
    mark,
    muted,
    note,
    printable,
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
_RULE = "margin:4px 0;padding-left:10px;border-left:2px solid rgba(128,128,128,0.4)"
_CODE = "padding:0;white-space:pre-wrap;background-color:transparent"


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
    alerts = "".join(alert(notice, f"font-size:12px;{WARNING}").html for notice in notices)
    return View(
        block(f"{body.html}{alerts}{note(joined(presentation.caption, state))}"),
        printable("\n\n".join([body.text, *notices])),
    )


def body_view(answer: ShownAnswer, presentation: Presentation) -> View:
    calls = stacked(map(call_view, answer.calls))
    html = f"{_reasoning(answer)}<div>{_text(answer.text, presentation)}</div>{calls.html}"
    return View(html, "\n".join(filter(None, [answer.text, calls.text])))


def thinking_line(reasoning: str) -> str:
    """A redrawn output folds up again, so the newest words show in the line that stays visible."""
    return f"Thinking… {' '.join(reasoning[-_TAIL:].split()[len(reasoning) > _TAIL :])}"


def _reasoning(answer: ShownAnswer) -> str:
    if not answer.reasoning.strip():
        return ""
    is_thinking = answer.is_live and not answer.text and not answer.calls
    title = thinking_line(answer.reasoning) if is_thinking else "Reasoning"
    return (
        f'<div style="margin-bottom:6px;opacity:0.7">{folded(title, quoted(answer.reasoning.strip()))}</div>'
    )


def _text(text: str, presentation: Presentation) -> str:
    from exo_jupyter.display.markup import (
        highlight,
        markdown,  # slow to import, and a script never needs them
    )

    if presentation.is_json:
        return f'<pre style="{PREFORMATTED}">{highlight.highlight(text, "json")}</pre>'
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
    return f'<div style="white-space:pre-wrap">{escape(text)}</div>'


def quoted(text: str) -> str:
    return f'<div style="{_RULE}">{verbatim(text)}</div>'


def call_view(call: ToolCall) -> View:
    if call.error:
        return _line("✕", BAD, f"{call.raw.strip()}\n{call.error}")
    arguments = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in call.arguments.items())
    return _line("→", BUSY, f"{call.name}({', '.join(arguments)})")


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
