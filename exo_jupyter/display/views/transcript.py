"""A whole conversation."""

from exo_jupyter.client.chat.history import Entry, History
from exo_jupyter.client.chat.truncation import left_out_note
from exo_jupyter.display.markup.elements import (
    WARNING,
    View,
    alert,
    escape,
    framed,
    joined,
    muted,
    note,
    remark,
)
from exo_jupyter.display.views.answer import (
    ENDINGS,
    Presentation,
    ShownAnswer,
    body_view,
    is_json,
    result_view,
    verbatim,
)
from exo_jupyter.protocol.units import counted

_SPEECH = "margin-top:10px"
_BUBBLE = "padding:6px 10px;border-radius:6px;background-color:rgba(128,128,128,0.12)"


def transcript_view(history: History, model: str) -> View:
    turns = counted(len(history.starts), "turn")
    title = View(f"<div><b>Chat</b> {muted(f'· {joined(model, turns)}')}</div>", joined("Chat", model, turns))
    roles = ["", *(entry.role for entry in history.entries)]
    parts = [_entry_view(entry, before) for entry, before in zip(history.entries, roles, strict=False)]
    if history.left_out:
        parts.insert(
            history.starts[history.left_out], alert(left_out_note(history), f"font-size:12px;{WARNING}")
        )
    return framed([title, *parts, remark(_hint(history))])


def _entry_view(entry: Entry, before: str) -> View:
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


def _hint(history: History) -> str:
    if history.pending:
        return f"{counted(len(history.pending), 'call')} in `chat.pending` without a result."
    return "" if history.starts else 'Begin with `chat.send("Hello")`.'
