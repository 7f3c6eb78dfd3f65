"""Describes a Python type as a JSON Schema, and makes values of that type from JSON data."""

import copy
import json
import re
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from exo_jupyter.protocol.errors import RequestError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames", "not")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_JSON_TYPES = {str: "string", int: "integer", bool: "boolean", float: "number"}
_KEY_ORDER = (
    *("type", "anyOf", "description", "enum", "properties", "required", "propertyNames"),
    *("format", "additionalProperties", "minItems", "maxItems", "prefixItems", "items"),
)
_QUOTED = re.compile(r"null|true|false|-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?")
_NEVER = (("bool_type", str), ("date_type", int), ("date_type", float))
_MOST_COMPLAINTS = 5
_MOST_INLINED = 200  # references; each copy of a definition may hold more of them


@dataclass(frozen=True)
class Shape:
    schema: Mapping[str, Any]
    convert: Callable[[Any], Any]  # raises whatever the type's validators do


def answer_shape(schema: object) -> Shape:
    """The schema and the conversion for the option `schema`."""
    if isinstance(schema, Mapping):
        return Shape(schema, lambda data: data)
    if not isinstance(schema, type) and typing.get_origin(schema) is None:
        raise RequestError(
            "schema must be a JSON Schema as a dict, or a class such as a dataclass or a pydantic model, "
            f"not an instance of {type(schema).__name__}."
        )
    return shape_of(schema, "schema")


def shape_of(kind: Any, name: str) -> Shape:
    """The schema and the conversion for a type. `name` says in an error where `kind` was met."""
    try:
        adapter = _adapter(kind)
        schema = adapter.json_schema()
    except Exception as error:  # annotations are code, and may raise anything
        raise RequestError(
            f"{name} has the type {getattr(kind, '__name__', kind)}, which JSON cannot describe "
            f"({str(error).partition('. ')[0]}). Use strings, numbers, lists, dicts, Literals, Enums, "
            "dataclasses or pydantic models."
        ) from None
    return Shape(_Simplifier(schema).simplified(), partial(_convert, adapter))


def _adapter(kind: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter  # only now, since a chat without typed tools has no need of it

    if sys.version_info < (3, 12):
        from pydantic._internal import _generate_schema

        # Else it refuses typing's TypedDict, for lack of a way to find the pydantic settings of its bases.
        _generate_schema._SUPPORTS_TYPEDDICT = True  # noqa: SLF001
    return TypeAdapter(kind)


def _convert(adapter: "TypeAdapter[Any]", data: Any, strict: bool = True) -> Any:
    """Makes a value of the type. A number in quotes passes, since small models write so; true does not."""
    from pydantic import ValidationError

    try:
        value = adapter.validate_json(json.dumps(data), strict=strict or None)
    except ValidationError as error:
        if json.dumps(mended := _unquoted(data, error.errors())) != json.dumps(data):
            return _convert(adapter, mended)
        if strict and not any(map(_is_final, error.errors())):
            return _convert(adapter, data, strict=False)
        raise ValueError("; ".join(map(_complaint, error.errors()[:_MOST_COMPLAINTS]))) from None
    taken = adapter.dump_python(value, mode="json", by_alias=True, warnings=False, fallback=repr)
    if _has_bool_as_number(data, taken):
        raise ValueError("Expected `int`, got `bool`")  # a Literal or an IntEnum takes true for 1
    return value


def _is_final(problem: Mapping[str, Any]) -> bool:
    """Whether a refusal stands, where lax mode would take true for 1, "yes" for true, or 0 for a date."""
    return type(problem["input"]) is bool or (problem["type"], type(problem["input"])) in _NEVER


def _unquoted(data: Any, problems: Sequence[Mapping[str, Any]]) -> Any:
    """`data` without the quotes, or the fraction .0, of the plain values that have been refused."""
    root = [copy.deepcopy(data)]
    for problem in problems:
        parent, key, value = root, 0, root[0]
        for step in problem["loc"]:  # it also names the branches of unions, which lead nowhere
            steps = range(len(value)) if isinstance(value, list) and isinstance(step, int) else ()
            if step in (value if isinstance(value, dict) else steps):
                parent, key, value = value, step, value[step]
        if isinstance(value, str) and value == problem["input"] and _QUOTED.fullmatch(value.lower()):
            parent[key] = json.loads(value.lower())
        elif isinstance(value, float) and value == problem["input"] and value.is_integer():
            parent[key] = int(value)
    return root[0]


def _has_bool_as_number(given: Any, taken: Any) -> bool:
    if isinstance(given, dict) and isinstance(taken, dict):
        return any(_has_bool_as_number(each, taken.get(key)) for key, each in given.items())
    if isinstance(given, list) and isinstance(taken, list):
        return any(map(_has_bool_as_number, given, taken))
    return isinstance(given, bool) and type(taken) is int


def _complaint(problem: Mapping[str, Any]) -> str:
    """One line for a model to read, where pydantic's own text has several, and a web address."""
    wrong = re.fullmatch(r"(int|float|bool|string|list|dict)_(type|parsing|from_float)", problem["type"])
    what = f"Expected `{wrong[1]}`, got `{type(problem['input']).__name__}`" if wrong else problem["msg"]
    where = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"])
    return f"{what} - at `${where}`" if where else what


class _Simplifier:
    """Inlines references, which templates and small models do not follow, and puts a `type` on everything."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._root = {key: value for key, value in schema.items() if key != "$defs"}
        self._definitions = schema.get("$defs", {})
        self._inlined = 0
        self._needs_definitions = False

    def simplified(self) -> dict[str, Any]:
        root = self._node(self._root, ())
        if self._needs_definitions:
            self._inlined = _MOST_INLINED
            root["$defs"] = {name: self._node(each, ()) for name, each in self._definitions.items()}
        return typing.cast("dict[str, Any]", root)

    def _node(self, node: Any, within: tuple[str, ...]) -> Any:
        if not isinstance(node, dict):
            return node
        if (name := node.get("$ref", "").removeprefix("#/$defs/")) in self._definitions:
            if name not in within and self._inlined < _MOST_INLINED:
                self._inlined += 1
                beside = {key: value for key, value in node.items() if key != "$ref"}
                return self._node(self._definitions[name] | beside, (*within, name))
            self._needs_definitions = True
        node = {key: value for key, value in node.items() if key not in ("title", "discriminator")}
        node |= {key: self._node(node[key], within) for key in _ONE_SCHEMA if key in node}
        node |= {
            key: [self._node(each, within) for each in node[key]] for key in _SCHEMA_LISTS if key in node
        }
        if "properties" in node:
            node["properties"] = {key: self._node(each, within) for key, each in node["properties"].items()}
            node.setdefault("required", [])
            node.setdefault("additionalProperties", False)  # or a model may invent fields without end
        return _plain(node)


def _plain(node: dict[str, Any]) -> dict[str, Any]:
    """One schema as models are shown it: the type first, and nothing that goes without saying."""
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if values := node.get("enum"):
        if all(value is None or type(value) in _JSON_TYPES for value in values):
            node["enum"] = sorted(values, key=lambda value: (type(value).__name__, value))
        if len(kinds := {_JSON_TYPES.get(type(value)) for value in values}) == 1 and None not in kinds:
            node["type"] = kinds.pop()
    if "prefixItems" in node and node.get("minItems") == len(node["prefixItems"]) == node.get("maxItems"):
        node["items"] = False
    if "properties" not in node and node.get("additionalProperties") is True:
        del node["additionalProperties"]
    kept = {
        key: value for key, value in node.items() if (key, value) not in (("items", {}), ("format", "path"))
    }
    return {key: kept[key] for key in _KEY_ORDER if key in kept} | kept
