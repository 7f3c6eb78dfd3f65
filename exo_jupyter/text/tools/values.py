"""Reads the values in tool calls. Every reader raises ValueError for whatever it cannot read whole."""

import ast
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from exo_jupyter.text.chat_messages import Json
from exo_jupyter.text.tools.parameters import TYPE_NAMES, Parameters, Types


class ParsedCall(NamedTuple):
    name: str
    arguments: Json


Signatures = Mapping[str, Parameters]  # by the name of the tool
Reader = Callable[[str, Signatures], list[ParsedCall]]  # no calls: the text was not meant as one

JSON = json.JSONDecoder(strict=False)  # models put real line breaks into strings


def expected(what: str, text: str, at: int) -> ValueError:
    return ValueError(f"expected {what}, but found {repr(text[at : at + 30]) if text[at:] else 'the end'}")


def literal(source: str | ast.expr) -> Any:
    """A Python literal, in which JSON's true, false and null may stand too. Nothing is run."""
    try:
        node = ast.parse(source.strip(), mode="eval").body if isinstance(source, str) else source
        return ast.literal_eval(_JsonNames().visit(node))
    except (SyntaxError, ValueError, TypeError, MemoryError):
        raise ValueError("a value is not a literal") from None


def typed(text: str, types: Types) -> Any:
    """The value of `text`. Where a format quotes nothing, only the parameter's schema tells 7 from "7"."""
    if types == {"string"}:
        return text
    try:
        value = _parsed(text)
    except ValueError:
        if types and "string" not in types:
            raise ValueError(f"{text[:30]!r} is not of the type {' or '.join(sorted(types))}") from None
        return text
    return value if TYPE_NAMES.get(type(value)) in types - {"string"} or "string" not in types else text


def _parsed(text: str) -> Any:
    try:
        return JSON.decode(text)
    except ValueError:
        return literal(text)


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(json.loads(node.id)) if node.id in ("true", "false", "null") else node
