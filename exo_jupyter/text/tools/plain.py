"""Reads calls that are written as JSON, in Gemma's variant of it, or as Python."""

import ast
import json
import re
from dataclasses import dataclass
from typing import Any

from exo_jupyter.text.tools.values import JSON, ParsedCall, Signatures, expected, literal

_BETWEEN = re.compile(r"[\s;,]*")
_TRIPLED = "|".join(rf"{quote * 3}(?:\\.|(?!{quote * 3}).)*+(?:{quote * 3})?" for quote in "\"'")
_STRING = rf"""(?:{_TRIPLED}|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?)"""
_PYTHON_PART = re.compile(
    rf"""(?sx)
    (?<=[(,]) \s*+ (?P<parameter> {_STRING} | [^=,(){{}}"']++ ) \s*+ (?==)
    | (?:^|(?<=[\[,])) (?P<tool> [^=,()\[\]{{}}"']++ ) (?=\()
    | {_STRING}"""
)
_LIKE_A_CALL = re.compile(r'"(?:parameters|arguments)"\s*:')
_BARE_KEY = re.compile(r'(?<=[{,])\s*+([^\s{}\[\],:"][^{}\[\],:"]*+(?:\[[\w-]*\]|:[^\W\d][\w.-]*+)*):')
_NONE = re.compile(r"(?<=[:,\[])None(?=[,}\]])")  # what its templates make of null


def read_json(text: str, signatures: Signatures) -> list[ParsedCall]:
    """Reads objects with a name and arguments: one, a list, or several in a row."""
    calls: list[ParsedCall] = []
    at = _skip(text, 0)
    while True:
        value, at = JSON.raw_decode(text, at)
        calls += map(_call, value if isinstance(value, list) else [value])
        if (at := _skip(text, at)) == len(text):
            return calls


def read_bare_json(text: str, signatures: Signatures) -> list[ParsedCall]:
    """Reads JSON that nothing marks as a call, so an answer that is other JSON has to be told apart."""
    return read_json(text, signatures) if '"name"' in text and _LIKE_A_CALL.search(text) else []


@dataclass(frozen=True)
class NamedJsonReader:
    """Reads calls that are each a `head` with the name, a JSON object, and a `tail`. Both are patterns."""

    head: str
    tail: str = ""

    def __call__(self, text: str, signatures: Signatures) -> list[ParsedCall]:
        calls: list[ParsedCall] = []
        at = _skip(text, 0)
        while not calls or at < len(text):
            if not (head := re.compile(self.head).match(text, at)):
                raise expected("a tool's name", text, at)
            arguments, at = JSON.raw_decode(text, _skip(text, head.end()))
            if not (tail := re.compile(self.tail).match(text, _skip(text, at))):
                raise expected("the end of the call", text, at)
            calls.append(_call({"name": head[1], "arguments": arguments}))
            at = _skip(text, tail.end())
        return calls


@dataclass(frozen=True)
class GemmaReader:
    """Reads call:name{key:value}, with bare keys and a marker of its own around strings."""

    quote: str

    def __call__(self, text: str, signatures: Signatures) -> list[ParsedCall]:
        pieces = text.split(self.quote)
        if len(pieces) % 2 == 0:
            raise ValueError(f"a string lacks its closing {self.quote}")
        as_json = (json.dumps(piece) if index % 2 else _bare(piece) for index, piece in enumerate(pieces))
        return NamedJsonReader(r"call:([^\s{]+)")("".join(as_json), signatures)


def _bare(text: str) -> str:
    return _BARE_KEY.sub(lambda key: f"{json.dumps(key[1].strip())}:", _NONE.sub("null", text))


def read_python(text: str, signatures: Signatures) -> list[ParsedCall]:
    """Reads [name(key=value), ...], with real line breaks in strings, and names that Python would refuse."""
    names: dict[str, str] = {}  # by the identifier that stands in

    def as_python(part: re.Match[str]) -> str:
        if not (name := (part["parameter"] or part["tool"] or "").strip()):
            is_one_line = part[0][0] in "\"'" and part[0][:3] != part[0][0] * 3
            return part[0].replace("\n", "\\n") if is_one_line else part[0]
        stand_in = f"_{len(names)}"
        names[stand_in] = literal(name) if name[0] in "\"'" else name
        return stand_in

    try:
        tree = ast.parse(_PYTHON_PART.sub(as_python, text.strip()), mode="eval").body
    except (SyntaxError, MemoryError) as error:
        raise ValueError(f"it is not a list of Python calls ({error})") from None
    return [_python_call(node, names) for node in (tree.elts if isinstance(tree, ast.List) else [tree])]


def _python_call(node: ast.expr, names: dict[str, str]) -> ParsedCall:
    problem = ValueError("expected name(key=value), with every argument named")
    if not isinstance(node, ast.Call) or node.args or (tool := ast.unparse(node.func)) not in names:
        raise problem
    arguments: dict[str, Any] = {}
    for keyword in node.keywords:
        value = literal(keyword.value)
        given = {names.get(keyword.arg): value} if keyword.arg else value  # or **{"from": 1}
        if not isinstance(given, dict) or not all(isinstance(name, str) for name in given):
            raise problem
        arguments |= given
    return ParsedCall(names[tool], arguments)


def _call(value: Any) -> ParsedCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError('expected an object with a "name" and "arguments"')
    key = "parameters" if "arguments" not in value else "arguments"
    if key not in value and (others := set(value) - {"name", "type", "id"}):
        raise ValueError(f'expected "arguments", but found {min(others)!r}')
    arguments = value.get(key)
    arguments = JSON.decode(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict | None):
        raise ValueError("the arguments are not an object")
    return ParsedCall(value["name"], arguments or {})


def _skip(text: str, at: int) -> int:
    found = _BETWEEN.match(text, at)
    return found.end() if found else at
