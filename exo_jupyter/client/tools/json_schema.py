"""Describes a Python type as a JSON Schema, in the plain form that a model is shown."""

import sys
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from exo_jupyter.client.tools.conversion import JSON_TYPES, convert
from exo_jupyter.config import string_formats
from exo_jupyter.protocol.errors import RequestError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames", "not")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_KEY_ORDER = (
    *("type", "anyOf", "description", "enum", "properties", "required", "propertyNames"),
    *("format", "additionalProperties", "minItems", "maxItems", "prefixItems", "items"),
)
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
    return shape_of(schema, "schema", is_answer=True)


def shape_of(kind: Any, name: str, *, is_answer: bool = False) -> Shape:
    """The schema and the conversion for a type. `name` says in an error where `kind` was met.

    A model reads the schema of a tool's argument, but is only held to that of an answer.
    """
    # Only now, since a chat without typed tools has no need of pydantic.
    from exo_jupyter.client.tools.pydantic_schemas import AnswerSchema, ToolSchema

    try:
        adapter = _adapter_of(kind)
        schema = adapter.json_schema(schema_generator=ToolSchema)
        used = adapter.json_schema(schema_generator=AnswerSchema) if is_answer else schema
    except Exception as error:  # annotations are code, and may raise anything
        raise RequestError(
            f"{name} has the type {getattr(kind, '__name__', kind)}, which JSON cannot describe "
            f"({str(error).partition('. ')[0]}). Use strings, numbers, lists, dicts, Literals, Enums, "
            "dataclasses or pydantic models."
        ) from None
    return Shape(_Simplifier(used, is_answer).simplified(), partial(convert, adapter, schema))


def _adapter_of(kind: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    if sys.version_info < (3, 12):
        from pydantic._internal import _generate_schema

        # Else it refuses typing's TypedDict, for lack of a way to find the pydantic settings of its bases.
        _generate_schema._SUPPORTS_TYPEDDICT = True  # noqa: SLF001
    return TypeAdapter(kind)


class _Simplifier:
    """Inlines references, which templates and small models do not follow, and puts a `type` on everything."""

    def __init__(self, schema: Mapping[str, Any], is_answer: bool) -> None:
        self._is_answer = is_answer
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
        tag = {}
        if self._is_answer:
            node = _without_unknown_format(node)
            if isinstance(chosen_by := node.get("discriminator"), dict):
                tag = {"discriminator": {"propertyName": chosen_by.get("propertyName")}}
        node = {key: value for key, value in node.items() if key not in ("title", "discriminator")} | tag
        node |= {key: self._node(node[key], within) for key in _ONE_SCHEMA if key in node}
        node |= {
            key: [self._node(each, within) for each in node[key]] for key in _SCHEMA_LISTS if key in node
        }
        if "properties" in node:
            node["properties"] = {key: self._node(each, within) for key, each in node["properties"].items()}
            node.setdefault("required", [])
            node.setdefault("additionalProperties", False)  # or a model may invent fields without end
        return _plain(node)


def _without_unknown_format(node: dict[str, Any]) -> dict[str, Any]:
    """The type itself checks what a grammar cannot."""
    known = (*string_formats.STANDARD, *string_formats.PYDANTIC)
    if (names := node.get("propertyNames")) and names.get("format", "path") not in string_formats.OF_NAMES:
        node = {key: value for key, value in node.items() if key != "propertyNames"}
    return {key: value for key, value in node.items() if key != "format" or value in known}


def _plain(node: dict[str, Any]) -> dict[str, Any]:
    """One schema as models are shown it: the type first, and nothing that goes without saying."""
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if values := node.get("enum"):
        if all(type(value) in JSON_TYPES for value in values):
            node["enum"] = sorted(values, key=lambda value: (type(value).__name__, value))
        if len(kinds := {JSON_TYPES.get(type(value)) for value in values}) == 1 and None not in kinds:
            node["type"] = kinds.pop()
    if "prefixItems" in node and node.get("minItems") == len(node["prefixItems"]) == node.get("maxItems"):
        node["items"] = False
    if "properties" not in node and node.get("additionalProperties") is True:
        del node["additionalProperties"]
    kept = {
        key: value for key, value in node.items() if (key, value) not in (("items", {}), ("format", "path"))
    }
    return {key: kept[key] for key in _KEY_ORDER if key in kept} | kept
