"""Tool calls and their results."""

import json

from exo_jupyter.client.tools.calls import ToolCall
from exo_jupyter.display.markup.elements import BAD, BUSY, View, escape, escape_code, folded, mark
from exo_jupyter.protocol.units import counted

_SHORT = 300  # characters; more is folded
_RULE = "margin:4px 0;padding-left:10px;border-left:2px solid rgba(128,128,128,0.4)"
_CODE = "padding:0;white-space:pre-wrap;background-color:transparent"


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
