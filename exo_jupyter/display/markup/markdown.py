"""A model's Markdown as HTML that can neither run nor fetch anything.

Front ends disagree on what is code, so no filtered Markdown is safe in all of them. The text is therefore
parsed once, here, by a parser that has no rule for HTML, links or images, and these stay the text that the
model wrote. Every tag in the result is ours, and no attribute holds the model's words.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import groupby
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token
from pygments import lexers, token  # type: ignore[import-untyped]

from exo_jupyter.display.markup import maths
from exo_jupyter.display.markup.direction import START, Direction, direction_of, has_right_to_left
from exo_jupyter.display.markup.elements import escape, escape_code

_BLOCK_RULES = ["blockquote", "code", "fence", "heading", "hr", "lheading", "list", "table"]
_INLINE_RULES = ["backticks", "emphasis", "entity", "escape", "newline", "strikethrough"]
_CODE_BLOCK = "margin:0.75em 0;padding:8px 12px;overflow-x:auto;background-color:rgba(128,128,128,0.1)"
_LIST = "padding-left:2em;padding-right:2em"  # its items may have their markers on either side
_MIRRORED = {
    "blockquote": "border-left:none;border-right:5px solid rgba(128,128,128,0.3)",
    "table": "margin-left:auto;margin-right:0",
}
_LONGEST_CODE = 20_000  # characters; some lexers take quadratic time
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


def render(text: str) -> str:
    return str(_parser().render(text))


@cache
def _parser() -> MarkdownIt:
    parser = MarkdownIt("zero", {"breaks": True, "maxNesting": 100}).enable(_BLOCK_RULES + _INLINE_RULES)
    parser.inline.ruler.before("escape", "formula", maths.inline_rule)
    parser.block.ruler.after("fence", "formula", maths.block_rule, {"alt": ["paragraph"]})
    parser.core.ruler.push("direction", _direct_blocks)
    for kind in ("text", "code_inline", "code_block", "fence", "formula"):
        parser.add_render_rule(kind, _leaf)
    return parser


def _direct_blocks(state: StateCore) -> None:
    """Gives each block the direction of its words, if any of them run from right to left."""
    words = [
        "".join(each.content if each.type == "text" else " " for each in token.children or ())
        for token in state.tokens
    ]
    if not any(map(has_right_to_left, words)):
        return
    opened: list[int] = []
    closer: dict[int, int] = {}
    for index, each in enumerate(state.tokens):
        if each.nesting > 0:
            opened.append(index)
        elif each.nesting < 0:
            closer[opened.pop()] = index
    around: list[Direction] = ["ltr"]
    for index, each in enumerate(state.tokens):
        if each.nesting < 0:
            around.pop()
        elif each.nesting > 0:
            is_row = each.tag in ("thead", "tbody", "tr")  # the table alone orders its columns
            around.append(direction_of("" if is_row else " ".join(words[index : closer[index]]), around[-1]))
            _direct(each, around[-1])


def _direct(block: Token, direction: Direction) -> None:
    styles = [
        str(block.attrGet("style") or f"text-align:{START[direction]}"),  # a table may align its columns
        _LIST * (block.tag in ("ul", "ol")),
        _MIRRORED.get(block.tag, "") * (direction == "rtl"),
    ]
    block.attrs |= {"dir": direction, "style": ";".join(filter(None, styles))}


def _leaf(renderer: Any, tokens: Sequence[Token], index: int, *context: Any) -> str:
    """Renders each kind of token that holds the model's words."""
    token = tokens[index]
    match token.type:
        case "text":
            return escape(token.content)
        case "code_inline":
            return f'<code dir="ltr">{escape_code(token.content)}</code>'
        case "formula":
            return _formula(token)
    code = highlight(token.content, next(iter(token.info.split()), ""))
    inside = f'<code style="background-color:transparent">{code}</code>'
    return f'<pre dir="ltr" style="text-align:left;{_CODE_BLOCK}">{inside}</pre>\n'


def _formula(token: Token) -> str:
    if not maths.is_plain(token.content):
        return f'<code dir="ltr">{escape_code(token.markup)}</code>'
    opener, closer = (r"\[", r"\]") if token.block else (r"\(", r"\)")
    return f'<span dir="ltr">{opener}{escape_code(token.content)}{closer}</span>'


@lru_cache(maxsize=64)  # a streaming answer is rendered many times
def highlight(code: str, language: str) -> str:
    """`code` in the colours of JupyterLab's editor. Where its variables are missing, the code is plain."""
    lexer = _lexer(language.lower()) if len(code) <= _LONGEST_CODE else None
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
