"""Colours code as JupyterLab's editor does. Where its variables are missing, the code is left plain."""

from functools import lru_cache
from itertools import groupby
from typing import Any

from pygments import lexers, token  # type: ignore[import-untyped]

from exo_jupyter.display.markup.elements import escape_code

_LONGEST = 20_000  # characters; some lexers take quadratic time
_ROLES = (
    (token.Comment, "comment"),
    (token.Keyword, "keyword"),
    (token.Operator.Word, "keyword"),
    (token.Operator, "operator"),
    (token.String, "string"),
    (token.Number, "number"),
    (token.Name.Builtin, "builtin"),
    (token.Name.Function, "def"),
    (token.Name.Class, "def"),
)


@lru_cache(maxsize=64)  # a streaming answer is rendered many times
def highlight(code: str, language: str) -> str:
    lexer = _lexer(language.lower()) if len(code) <= _LONGEST else None
    tokens = list(lexer.get_tokens_unprocessed(code)) if lexer else []
    if "".join(text for _, _, text in tokens) != code:
        return escape_code(code)
    runs = groupby(tokens, lambda each: next((role for kind, role in _ROLES if each[1] in kind), None))
    return "".join(_coloured("".join(text for _, _, text in run), role) for role, run in runs)


def _coloured(text: str, role: str | None) -> str:
    html = escape_code(text)
    return f'<span style="color:var(--jp-mirror-editor-{role}-color)">{html}</span>' if role else html


@lru_cache(maxsize=64)
def _lexer(language: str) -> Any:
    known = any(language in aliases for _, aliases, _, _ in lexers.get_all_lexers(plugins=False))
    return lexers.find_lexer_class_by_name(language)() if known else None
