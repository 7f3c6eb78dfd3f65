"""A Python type as a JSON Schema, and JSON data as a value of that type."""

import json
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import msgspec

from exo_jupyter.protocol.errors import RequestError

_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames", "not")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_JSON_TYPES = {str: "string", int: "integer", bool: "boolean", float: "number"}
_MOST_INLINED = 200  # references; each copy of a definition may hold more of them


@dataclass(frozen=True)
class Shape:
    schema: Mapping[str, Any]
    convert: Callable[[Any], Any]  # raises whatever the type's validators do


def answer_shape(schema: object) -> Shape:
    """For the option `schema`."""
    if isinstance(schema, Mapping):
        return Shape(schema, lambda data: data)
    if not isinstance(schema, type) and typing.get_origin(schema) is None:
        raise RequestError(
            "schema must be a JSON Schema as a dict, or a class such as a dataclass or a pydantic model, "
            f"not an instance of {type(schema).__name__}."
        )
    return shape_of(schema, "schema")


def shape_of(kind: Any, name: str) -> Shape:
    """`name` says in an error where `kind` was met."""
    try:
        shape = _by_pydantic(kind) if _uses_pydantic(kind, set()) else _by_msgspec(kind)
    except Exception as error:  # annotations are code, and may raise anything
        raise RequestError(
            f"{name} has the type {getattr(kind, '__name__', kind)}, which JSON cannot describe "
            f"({str(error).partition('. ')[0]}). Use strings, numbers, lists, dicts, Literals, Enums, "
            "dataclasses or pydantic models."
        ) from None
    return Shape(_Simplifier(shape.schema).simplified(), shape.convert)


def _by_msgspec(kind: Any) -> Shape:
    def describe(custom: type) -> dict[str, Any]:
        if not issubclass(custom, PurePath):
            raise TypeError(f"it has no form for {custom.__name__}")
        return {"type": "string"}

    def convert(data: Any) -> Any:  # not strictly, since small models put quotes around numbers
        return msgspec.convert(
            data, kind, strict=False, str_keys=True, dec_hook=lambda path, text: path(text)
        )

    return Shape(msgspec.json.schema(kind, schema_hook=describe), convert)


def _by_pydantic(kind: Any) -> Shape:
    from pydantic import TypeAdapter  # no dependency: whoever passes such a type has it

    adapter = TypeAdapter(kind)
    return Shape(adapter.json_schema(), lambda data: adapter.validate_json(json.dumps(data)))


def _uses_pydantic(kind: Any, seen: set[int]) -> bool:
    if hasattr(kind, "__pydantic_core_schema__") or hasattr(kind, "__get_pydantic_core_schema__"):
        return True
    if type(kind).__module__.partition(".")[0] in ("pydantic", "annotated_types"):
        return True
    parts = list(typing.get_args(kind))
    if isinstance(kind, type) and id(kind) not in seen:
        seen.add(id(kind))
        parts += typing.get_type_hints(kind, include_extras=True).values()
    return any(_uses_pydantic(part, seen) for part in parts)


class _Simplifier:
    """Chat templates and small models follow no references, and look for a `type` on everything."""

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
            node.setdefault("additionalProperties", False)  # or a model may invent fields without end
        kinds = {_JSON_TYPES.get(type(value)) for value in node.get("enum", ())}
        return {"type": kinds.pop(), **node} if len(kinds) == 1 and None not in kinds else node
