"""Finds the JSON types that a tool's schema allows for a parameter, however indirectly it states them."""

import json
from collections.abc import Iterable, Iterator
from functools import cached_property, reduce
from typing import Any

from exo_jupyter.text.chat_messages import Json

Types = frozenset[str]  # empty if the schema does not say

TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_ONLY_FOR_STRINGS = {"pattern", "minLength", "maxLength"}


class Parameters:
    def __init__(self, schema: str) -> None:
        """`schema` is JSON, and is read when it is first needed: most tools are never called."""
        self._text = schema
        self._known: dict[tuple[int, str | None], Types] = {}

    @cached_property
    def _schema(self) -> Any:
        return json.loads(self._text)

    @cached_property
    def _resolver(self) -> Any:
        from referencing import Registry  # only now, or every rank would
        from referencing.jsonschema import DRAFT202012

        # With a registry of its own, no reference is fetched.
        return Registry().with_resource("", DRAFT202012.create_resource(self._schema)).resolver()

    def types_of(self, name: str) -> Types:
        return self._types(self._schema, name)

    def _types(self, schema: Any, name: str | None = None) -> Types:
        """The types of a value that follows `schema` or, with `name`, of that property of it."""
        if not isinstance(schema, dict):
            return Types()
        if (key := (id(schema), name)) not in self._known:
            self._known[key] = Types()  # a reference back to this schema adds nothing
            own = _stated(schema) if name is None else [self._types(_property(schema, name))]
            parts = [self._referred(schema), *_listed(schema.get("allOf"))]
            choices = (
                Types().union(*(self._types(each, name) for each in _listed(schema.get(keyword))))
                for keyword in ("anyOf", "oneOf")
            )
            types = _common([*own, *(self._types(part, name) for part in parts), *choices])
            self._known[key] = types | {"null"} if types and not name and schema.get("nullable") else types
        return self._known[key]

    def _referred(self, schema: Json) -> Any:
        if "$ref" not in schema:
            return None
        from referencing.exceptions import Unresolvable

        try:
            return self._resolver.lookup(schema["$ref"]).contents
        except (Unresolvable, AttributeError, TypeError, ValueError):  # nobody has checked the schema
            return None


def _property(schema: Json, name: str) -> Any:
    properties = schema.get("properties")
    if isinstance(properties, dict) and name in properties:
        return properties[name]
    return None if schema.get("patternProperties") else schema.get("additionalProperties")


def _stated(schema: Json) -> Iterator[Types]:
    named = schema.get("type", "string" if _ONLY_FOR_STRINGS & schema.keys() else None)
    types = Types(each for each in _listed(named) or [named] if isinstance(each, str))
    yield types | {"integer"} if "number" in types else types
    values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
    yield Types(TYPE_NAMES[type(value)] for value in values)


def _common(constraints: Iterable[Types]) -> Types:
    """The types that all constraints allow. Where they contradict each other, the first counts."""
    return reduce(lambda types, other: types & other or types or other, constraints, Types())


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
